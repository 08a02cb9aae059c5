"""The operations that have no effect but their result. A value is an array with one dimension for each axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from attnkit.dsl import evaluate, ir
from attnkit.dsl.ir import Node
from attnkit.layout import Axis, Owner

Values = dict[Node, np.ndarray]
Getter = Callable[[Values], np.ndarray]

_FOLDS: dict[str, np.ufunc] = {"sum": np.add, "max": np.fmax, "min": np.fmin}


def shape_of(node: Node) -> tuple[int, ...]:
    """The shape of a node's value."""
    return tuple(axis.size for axis in node.axes)


def aligned(node: Node, axes: Sequence[Axis]) -> Getter:
    """Fetches a node's value in a form that broadcasts over `axes`."""
    names, wanted = [axis.name for axis in node.axes], [axis.name for axis in axes]
    if names == wanted[len(wanted) - len(names) :]:
        return lambda values: values[node]
    order = [names.index(name) for name in wanted if name in names]
    spread = tuple(slice(None) if name in names else None for name in wanted)
    return lambda values: values[node].transpose(order)[spread]


def positions(node: Node) -> Callable[[Values], tuple[list[np.ndarray], np.ndarray]]:
    """Computes the indices and the mask of a global access."""
    access, shape = ir.Access.of(node), shape_of(node)
    offsets = [aligned(offset, node.axes) for offset in access.offsets]
    masks = [aligned(mask, node.axes) for mask in access.masks]

    def compute(values: Values) -> tuple[list[np.ndarray], np.ndarray]:
        mask = np.ones(shape, bool)
        for each in masks:
            mask &= each(values)
        pairs = zip(access.starts, offsets, strict=True)
        return [np.add(values[start], offset(values), dtype=np.int64) for start, offset in pairs], mask

    return compute


def computation(node: Node) -> Getter | None:
    """How to compute a node from its operands alone, if that can be done."""
    if node.op == "const":
        constant = evaluate.convert(node.attrs["value"], node.dtype)
        return lambda values: constant
    if node.op == "iota":
        return lambda values: np.arange(node.axes[0].size, dtype=np.int32)
    if node.op in ("read", "opaque"):
        return lambda values: values[node.args[0]]
    if node.op == "any":
        return lambda values: np.asarray(values[node.args[0]].any())
    if node.op == "reduce":
        return _reduction(node)
    if node.op == "scan":
        return _scan(node)
    if node.op in ("expand", "line_sums"):
        return _across_lines(node)
    if node.op not in ir.ELEMENTWISE:
        return None
    op, dtype, shape, operands = node.op, node.dtype, shape_of(node), [aligned(arg, node.axes) for arg in node.args]
    if op == "identity":
        return lambda values: np.broadcast_to(operands[0](values), shape)
    return lambda values: evaluate.apply(op, dtype, [operand(values) for operand in operands])


def _reduction(node: Node) -> Getter:
    (source,), axis, fold = node.args, node.attrs["axis"], _FOLDS[node.attrs["kind"]]
    left = next((each for each in node.axes if each.name == axis.name), None)
    kept = {digit.owner for digit in left.digits} if left else set[Owner]()
    dim, shape, digits = source.axes.index(axis), shape_of(source), axis.digits[::-1]
    split = (*shape[:dim], *(digit.size for digit in digits), *shape[dim + 1 :])
    folded = tuple(dim + place for place, digit in enumerate(digits) if digit.owner not in kept)
    dtype, result = evaluate.numpy_dtype(node.dtype), shape_of(node)
    return lambda values: np.reshape(fold.reduce(values[source].reshape(split), folded, dtype), result)


def _across_lines(node: Node) -> Getter:
    lines, (tile, line) = node.attrs["lines"], (node, node.args[0])[:: 1 if node.op == "expand" else -1]
    grids = dict(zip(tile.axes, np.indices(shape_of(tile), sparse=True), strict=True))
    row, plane, below = grids.get(lines.rows, 0), 0, 1
    for digit, stride in lines.rows.strides():
        if digit.owner is Owner.PLANE:
            count = row // stride % digit.size
            row, plane, below = row - count * stride, plane + count * below, below * digit.size
    number = lines.number(row, grids[lines.columns])
    places = tuple(np.broadcast_to(plane if axis in lines.planes else number, shape_of(tile)) for axis in line.axes)

    def sums(values: Values) -> np.ndarray:
        result = np.zeros(shape_of(line), evaluate.numpy_dtype(node.dtype))
        np.add.at(result, places, values[tile])
        return result

    return (lambda values: values[line][places]) if node.op == "expand" else sums


def _scan(node: Node) -> Getter:
    dim, step = node.axes.index(node.attrs["axis"]), -1 if node.attrs["reverse"] else 1

    def compute(values: Values) -> np.ndarray:
        terms = np.moveaxis(values[node.args[0]], dim, 0)[::step]
        sums = np.zeros_like(terms)
        sums[1:] = np.cumsum(terms[:-1], 0, terms.dtype)
        return np.moveaxis(sums[::step], 0, dim)

    return compute
