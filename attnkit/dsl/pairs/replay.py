"""Traces nodes of a graph again, in the kernel that is being traced and with that kernel's coordinates."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from attnkit.dsl import elementwise, ir
from attnkit.dsl.builder import current
from attnkit.dsl.checks import require_as
from attnkit.dsl.functions import Value, known, log2, where
from attnkit.dsl.hook_integers import kernel_integers
from attnkit.dsl.ir import Node
from attnkit.dsl.pairs.graph import Check, Graph
from attnkit.dsl.tensor import conjuncts, separate
from attnkit.dsl.tile import Tile, node_of
from attnkit.layout import Axis
from attnkit.targets import DType


class Replay:
    """`bound` gives some nodes their values, and `resolve` is asked for any other leaf, once."""

    def __init__(
        self, graph: Graph, bound: Mapping[Node, Value], resolve: Callable[[Node], Tile] | None = None
    ) -> None:
        self._graph, self._resolve = graph, resolve
        self._made = {node: node_of(value) for node, value in bound.items()}

    @staticmethod
    def pairing(symbols: Iterable[Tile], values: Iterable[Tile | None]) -> dict[Node, Tile]:
        """Bindings for those of a graph's symbols that have a value here."""
        return {symbol._node: value for symbol, value in zip(symbols, values, strict=True) if value is not None}

    def branched(self) -> Replay:
        """A copy, for what is traced within a branch."""
        return Replay(self._graph, {node: Tile(made) for node, made in self._made.items()}, self._resolve)

    def bind(self, node: Node, value: Tile) -> None:
        self._made[node] = value._node

    def __call__(self, node: Node) -> Tile:
        with kernel_integers():
            for each in ir.ancestors([node], self._operands):
                if each not in self._made:
                    self._made[each] = self._trace(each)
        return Tile(self._made[node])

    def access(self, load: Node) -> tuple[list[Tile], Tile]:
        """A load's indices, and where it is not masked."""
        starts, offsets, masks = ir.Access.of(load)
        indices = [self(start) + self(offset) for start, offset in zip(starts, offsets, strict=True)]
        return indices, functools.reduce(operator.and_, map(self, masks), Tile(node_of(True)))

    def invariants(self, nodes: Iterable[Node], fixed: Callable[[Node], bool]) -> dict[Node, Tile]:
        """Trace now whatever is `fixed` among what some nodes are computed from."""
        behind = self._graph.behind(nodes)
        for each in behind:
            if _is_scaled(each) and not fixed(each) and fixed(each.args[1]):
                1 / self(each.args[1])  # the division will find it
        return {each: self(each) for each in behind if fixed(each)}

    def _operands(self, node: Node) -> list[Node]:
        if node in self._made or node in self._graph.definitions:
            return []
        return [*node.args, *(each for each in node.attrs.values() if isinstance(each, Node))]

    def _trace(self, node: Node) -> Node:
        if node in self._graph.definitions:
            assert self._resolve is not None
            return self._resolve(node)._node
        builder, args = current(), [self._made[arg] for arg in node.args]
        facts: dict[str, Any] = {name: self._made[x] if isinstance(x, Node) else x for name, x in node.attrs.items()}
        if "tensor" in facts:
            facts["tensor"] = builder.kernel.tensors.setdefault(facts["tensor"].name, facts["tensor"])
        if node.op == "load":
            return _load(node, args, facts)
        if node.op in ("identity", "detach") and "bounds" not in facts:
            return args[0]
        if node.op == "log2" and (found := _logarithm(args[0])):
            return found
        if _is_scaled(node):
            return builder.emit("mul", [args[0], (1 / Tile(args[1]))._node], node.dtype, _joined(args))
        folds = args and (not args[-1].dtype.is_float or all(each.op == "const" for each in args))
        if folds and not facts and node.op not in ("cast", "bitcast"):
            return elementwise.make(node.op, args, node.dtype)
        made = builder.emit(node.op, args, node.dtype, _joined(args), **facts)
        made.origin = node.origin
        return made


class Predicate:
    """A mask that was traced into a graph, as a mask function again."""

    def __init__(self, graph: Graph, visible: Tile, checks: Sequence[Check]) -> None:
        self._graph, self.visible, self._checks = graph, visible._node, checks

    def __call__(self, b: Tile, h: Tile, q_idx: Tile, kv_idx: Tile, *, q_len: Tile, kv_len: Tile) -> Tile:
        graph, values = self._graph, [each.to(DType.int32) for each in (b, h, q_idx, kv_idx, q_len, kv_len)]
        replay = Replay(graph, Replay.pairing((graph.b, graph.h, graph.q_idx, graph.kv_idx, *graph.lengths), values))
        with kernel_integers():
            for holds, message in self._checks:
                require_as(replay(holds), message)
        return replay(self.visible)


def _is_scaled(node: Node) -> bool:
    """Whether it divides many numbers by one, so that a reciprocal serves."""
    return node.op == "div" and node.args[0].loose and len(node.args[0].axes) > len(node.args[1].axes)


def _logarithm(node: Node) -> Node | None:
    """log2 of a weight that is kept from zero, from its exponent. Special functions are the scarcest instructions."""
    if node.op != "select" or node.args[0].op != "eq" or node.args[0].args[0] is not (weight := node.args[2]):
        return None
    if known(Tile(node.args[0].args[1])) != 0 or weight.op != "mul" or weight.args[0].op != "exp2":
        return None
    exponent, factor = Tile(weight.args[0].args[0]), Tile(weight.args[1])
    if len(factor.axes) == len(exponent.axes):
        return None
    return where(Tile(node.args[0]), log2(Tile(node.args[1])), exponent + log2(factor))._node


def _joined(args: Iterable[Node]) -> tuple[Axis, ...]:
    return elementwise.join_axes(arg.axes for arg in args)


def _load(node: Node, args: list[Node], facts: dict[str, object]) -> Node:
    """What is a scalar here may not have been one in the graph, so each index is divided anew."""
    rank = len(node.attrs["tensor"].shape)
    parts = [separate((Tile(args[dim]) + Tile(args[rank + dim]))._node) for dim in range(rank)]
    masks = [part for mask in args[2 * rank :] for part in conjuncts(mask)]
    access = [*(start._node for start, _ in parts), *(offset._node for _, offset in parts), *masks]
    along = parts[-1][1].axes if parts else ()
    axes = tuple(sorted(_joined(access), key=lambda axis: axis in along))
    return current().emit("load", access, node.dtype, axes, **facts)


def alike(graph: Graph, load: Node, name: str) -> Node:
    """A load from the same places of another tensor, which has the same type and shape."""
    builder, old = graph.builder, load.attrs["tensor"]
    new = builder.kernel.tensors.setdefault(name, attrs.evolve(old, name=name))
    graph.origins[name] = graph.origins.get(old.name, old.name)
    moved: dict[Node, Node] = {}
    lengths = {each._node for each in graph.lengths}
    for node in (each for each in graph.behind([load]) if each not in lengths):
        args = [moved.get(arg, arg) for arg in node.args]
        if node is load or (node.op == "size" and node.attrs["tensor"] == old):
            moved[node] = builder.emit(node.op, args, node.dtype, node.axes, **{**node.attrs, "tensor": new})
        elif node not in graph.definitions and any(arg in moved for arg in node.args):
            moved[node] = builder.emit(node.op, args, node.dtype, node.axes, **node.attrs)
    if load in graph.boxes:
        graph.boxes[moved[load]] = graph.boxes[load]
    return moved[load]
