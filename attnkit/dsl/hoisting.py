"""Moves the terms of a score to where they cost least, once the whole kernel has been traced.

A term of the row leaves the loop, if nothing that it reads changes there. One of the column or the diagonal is computed
on a line. Either is placed as early as it can be, so that its loads run under the matrix product.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Container, Iterator
from typing import Any, Literal

from attnkit.dsl import ir
from attnkit.dsl.builder import current
from attnkit.dsl.ir import Node
from attnkit.dsl.terms import Terms, Varies, is_pure, moved
from attnkit.layout import Axis
from attnkit.targets import DType

Timing = Literal["first", "early", "in place"]
"""Lines are computed at the start of their step, once their operands are, or within the branch that uses them."""


@contextlib.contextmanager
def hoisting(rows: Axis, columns: Axis, timing: Timing = "early") -> Iterator[None]:
    """What the block computes over these axes may be moved."""
    builder = current()
    before = set(builder.blocks[-1])
    yield
    traced = [node for node in builder.blocks[-1] if node not in before and is_pure(node)]
    builder.hoistable.append((Terms(rows, columns), traced, timing))


def hoist_terms(kernel: ir.Kernel) -> None:
    """Replace each costly term that something other than a term uses. The kernel must be free of dead code."""
    marked, mover = {node: terms for terms, traced, _ in current().hoistable for node in traced}, _Mover(kernel)
    timings = {node: timing for _, traced, timing in current().hoistable for node in traced}
    nodes, users, replaced = list(ir.walk(kernel.body)), defaultdict[Node, list[Node]](list), dict[Node, Node]()
    for node in nodes:
        for arg in node.args:
            users[arg].append(node)
    for node in filter(marked.__contains__, nodes):
        terms = marked[node]
        varies = terms.varies(node)
        lines = terms.lines(node)
        if varies is Varies.FREELY or (lines and not lines.pays(kernel.target)) or not terms.is_costly(node):
            continue
        is_inner = all(user in marked and terms.varies(user) is varies for user in users[node])
        if is_inner or (lines and node.dtype.bytes < 4 and node.dtype is not DType.bool):
            continue
        timing = timings[node] if lines else "early"
        with mover.early(node, stays=timing == "in place"):
            at = lines.element(lines.axis(kernel.target)) if lines else {}
            also = {*marked, *mover.scalars_of_step(node)} if timing == "first" else marked
            copy = moved(node, {axis: tile._node for axis, tile in at.items()}, also)
        for user in users[node]:
            user.args = (copy,) if user.op == "any" else user.args
        if lines:
            copy = Node("expand", (copy,), {"lines": lines}, node.dtype, node.axes, node.origin, [])
            copy.low, copy.high = node.low, node.high
            mover.insert(copy, node)
        replaced[node] = copy
    terms, first, _ = current().hoistable[0]
    kernel.terms = _account(terms, [node for node in first if users[node]], replaced)
    for node in nodes:
        node.args = tuple(replaced.get(arg, arg) for arg in node.args)


def _account(terms: Terms, traced: list[Node], replaced: Container[Node]) -> dict[str, ir.Work]:
    """How often one tracing's work is done, leaving out its checks and what has no cost."""
    results, found = [node for node in traced if node.dtype.is_float], defaultdict[str, list[Node]](list)
    needed = set(ir.ancestors(results))
    last = [node for node in results if not any(node in other.args for other in traced)]
    in_place = set(ir.ancestors(last, lambda node: () if node in replaced else node.args))
    for node in traced:
        converts = node.op != "cast" or node.dtype.is_float != node.args[0].dtype.is_float
        if node in needed and node.axes and converts and node.op not in ("identity", "detach"):
            everywhere = len(node.axes) > 1 and node in in_place and node not in replaced
            if everywhere or terms.varies(node) is not Varies.FREELY:
                found[(Varies.FREELY if everywhere else terms.varies(node)).value].append(node)
    return {
        name: ir.Work(
            sum(node.op != "load" for node in nodes),
            tuple(node.attrs["tensor"].name for node in nodes if node.op == "load"),
            tuple(dict.fromkeys(node.origin for node in nodes)),
        )
        for name, nodes in found.items()
    }


class _Mover:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._kernel = kernel
        self._parents = {child: node for node in ir.walk(kernel.body) for child in node.body}
        self._known: dict[object, dict[Any, Node]] = defaultdict(dict)

    def _block(self, node: Node) -> list[Node]:
        return self._parents[node].body if node in self._parents else self._kernel.body

    def scalars_of_step(self, node: Node) -> list[Node]:
        """The pure ones of the loop that a node is in."""
        while node in self._parents and node.op != "loop":
            node = self._parents[node]
        return [each for each in node.body if node.op == "loop" and is_pure(each) and not each.axes]

    def insert(self, node: Node, beside: Node, after: bool = False) -> None:
        """Put a node just before another, or after it."""
        block = self._block(beside)
        block.insert(block.index(beside) + after, node)
        if beside in self._parents:
            self._parents[node] = self._parents[beside]

    @contextlib.contextmanager
    def early(self, user: Node, stays: bool) -> Iterator[None]:
        """Each node that the block traces goes just after its operands, but out of one loop at most, and of no role."""
        path = [user]
        while not stays and path[-1].op != "loop" and (outer := self._parents.get(path[-1])) and outer.op != "role":
            path.append(outer)
        traced: list[Node] = []
        with current().aside(traced, self._known[self._parents[user], None] if stays else self._known[path[-1]]):
            yield
        for node in traced:
            self._place(node, path)

    def _place(self, node: Node, path: list[Node]) -> None:
        for inner in path:
            if inner in node.args:  # a loop's index
                return self.insert(node, inner.body[0])
            if inner is path[-1] and inner.op == "loop":
                return self.insert(node, inner)
            block = self._block(inner)
            if operands := [each for each in block[: block.index(inner)] if each in node.args]:
                return self.insert(node, operands[-1], after=True)
        return self.insert(node, path[-1])
