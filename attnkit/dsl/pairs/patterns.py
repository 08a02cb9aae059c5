"""What a graph's exponentials and thresholds amount to, however they were written."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from attnkit.dsl import ir
from attnkit.dsl.builder import current
from attnkit.dsl.composite import composite
from attnkit.dsl.functions import full, known, where
from attnkit.dsl.ir import Node
from attnkit.dsl.pairs.graph import KEY, Dot, Graph, Reduction, Scan
from attnkit.dsl.pairs.replay import Replay
from attnkit.dsl.tile import Tile

_LOW = -30
"""Below a threshold near 1, but not so far that an exponential underflows."""


def bare(node: Node) -> Node:
    """The same value, without the marks that only derivatives heed."""
    return bare(node.args[0]) if node.op in ("identity", "detach") else node


def exponent_of(value: Tile) -> Tile | None:
    """If a value is exp(x), that x."""
    rule = current().rules.get(node := value._node)
    is_exp = rule and node.op == "identity" and current().marks.get(("exp", rule.operands)) == node.attrs["mark"]
    return Tile(rule.operands[0]) if rule and is_exp else None


def stabilised(graph: Graph, node: Node) -> Node | None:
    """If a node is exp(x - max x), that maximum."""
    node = bare(node)
    if node.op != "exp2" or node.args[0].op != "mul":
        return None
    difference, rate = node.args[0].args
    if difference.op != "sub" or rate.op != "const" or abs(rate.attrs["value"] - math.log2(math.e)) > 1e-7:
        return None
    value, top = map(bare, difference.args)
    match graph.definitions.get(top):
        case Reduction("max", reduced) if bare(reduced) is value:
            return top
    return None


def softmax_in(graph: Graph, weights: Tile) -> tuple[Node, Node] | None:
    """If weights are the softmax of what has no reductions, and are differentiated as such: its maximum and its sum."""
    if weights._node.op not in ("mul", "div"):
        return None
    terms, total = weights._node.args
    if weights._node.op == "mul":
        total = _inverted(total)
    top = stabilised(graph, terms)
    if top is None or graph.definitions.get(total) != Reduction("sum", terms):
        return None
    value = top.args[0]
    leaves = [graph.definitions[node] for node in graph.behind([value]) if node in graph.definitions]
    detached = [x for x in ir.ancestors([terms], lambda x: () if x in (value, top) else x.args) if x.op == "detach"]
    plain = all(isinstance(each, Dot) for each in leaves) and all(bare(each) is top for each in detached)
    return (top, total) if plain and graph.reduction(top).least <= -graph.largest else None


def _inverted(node: Node) -> Node:
    """What a node is the reciprocal of, if need be with zero for zero; or else the node itself."""
    inverse = node
    if node.op == "select" and known(Tile(node.args[1])) == 0 and node.args[0].op == "eq":
        tested, inverse = node.args[0].args, node.args[2]
        if known(Tile(tested[1])) != 0 or tested[0] is not inverse.args[-1]:
            return node
    return inverse.args[1] if inverse.op == "div" and known(Tile(inverse.args[0])) == 1 else node


def thresholded(graph: Graph, addends: Sequence[Node], trial: Node) -> Node | None:
    """The one value through which some addends depend on the key, if they seem to vanish where it is low.

    One point is tried, so the answer is fit only to guide a guess.
    """
    moving, given = {trial}, dict[Node, None]()
    for node in graph.behind(addends):
        if node not in graph.definitions and not moving.isdisjoint(node.args):
            moving.add(node)
            given |= dict.fromkeys(arg for arg in node.args if arg not in moving and arg.op != "const")
    of_keys = [each for each in given if KEY in each.axes]
    scans = any(isinstance(graph.definitions.get(each), Scan) for each in graph.behind(of_keys))
    plain = all(each.op in ir.ELEMENTWISE for each in moving - {trial}) and moving.issuperset(addends)
    if not plain or scans or len(of_keys) != 1:
        return None
    probe = Replay(graph, {each: full(_LOW if each in of_keys else 1, each.dtype) for each in (trial, *given)})
    return of_keys[0] if all(known(probe(each)) == 0 for each in addends) else None


def is_mixture(graph: Graph, node: Node, parts: Collection[Node]) -> bool:
    """Whether a node is a sum of these parts, each times a number of the row that needs no reduction."""

    def scaled(part: Node, factor: Node) -> bool:
        plain = KEY not in factor.axes and graph.definitions.keys().isdisjoint(graph.behind([factor]))
        return plain and is_mixture(graph, part, parts)

    if node in parts:
        return True
    if node.op in ("add", "sub", "neg"):
        return all(is_mixture(graph, each, parts) for each in node.args)
    if node.op in ("mul", "fma", "div"):
        a, b, *rest = node.args
        return (scaled(a, b) or (node.op != "div" and scaled(b, a))) and all(is_mixture(graph, x, parts) for x in rest)
    return False


def is_same(value: Tile, other: object) -> bool:
    return isinstance(other, Tile) and bare(value._node) is bare(other._node)


def is_proportional(value: Tile, factor: Tile) -> bool:
    """Whether a value is a factor times what does not depend on that."""
    node, wanted = bare(value._node), bare(factor._node)
    if node is wanted:
        return True
    dependent = [arg for arg in node.args if wanted in ir.ancestors([arg])]
    scales = node.op in ("mul", "neg") or (node.op == "div" and dependent == [node.args[0]])
    if node.op == "select":
        scales = node.args[0] not in dependent and any(known(Tile(each)) == 0 for each in node.args[1:])
    return scales and len(dependent) == 1 and is_proportional(Tile(dependent[0]), factor)


def without_nan(weights: Tile) -> Tile:
    """The same weights. One that has underflowed passes no gradient on, whatever its logarithm makes of it."""
    return composite("weight", weights, [weights], lambda g: where((weights == 0) & ~(abs(g) < math.inf), 0, g))
