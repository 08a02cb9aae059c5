"""Expressions that the host computes before a launch: the number of cubes, and the shapes of workspaces."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

from attnkit.dsl import evaluate, ir
from attnkit.dsl.builder import fail
from attnkit.dsl.ir import Node
from attnkit.targets import DType

HostFunction = Callable[[Mapping[str, tuple[int, ...]], Mapping[str, float], int], int]
"""Takes the tensors' shapes, the scalars and the number of processors."""

_Step = Callable[[list[Any]], Any]
_SHAPES, _SCALARS, _PROCESSORS = range(3)
_EXACT = (DType.bool, DType.int32, DType.int64)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq", "ne", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "select": lambda condition, a, b: a if condition else b,
    "identity": lambda a: a,
}


def host_function(node: Node) -> HostFunction:
    """A quick evaluator. Signed sums and products do not wrap, so that a caller can refuse what is too large."""
    places = {each: place for place, each in enumerate(ir.ancestors([node]), _PROCESSORS + 1)}
    steps = [_step(each, [places[arg] for arg in each.args]) for each in places]

    def function(shapes: Mapping[str, tuple[int, ...]], scalars: Mapping[str, float], processors: int) -> int:
        values: list[Any] = [shapes, scalars, processors]
        for step in steps:
            values.append(step(values))
        return int(values[-1])

    return function


def _step(node: Node, places: list[int]) -> _Step:
    op, dtype = node.op, node.dtype
    if op == "const":
        value = node.attrs["value"]
        return lambda values: value
    if op == "size":
        tensor, dim = node.attrs["tensor"].name, node.attrs["dim"]
        return lambda values: values[_SHAPES][tensor][dim]
    if op == "scalar":
        name, kind = node.attrs["name"], float if dtype.is_float else int
        return lambda values: kind(values[_SCALARS][name])
    if op == "processors":
        return operator.itemgetter(_PROCESSORS)
    if op not in ir.ELEMENTWISE:
        raise fail(
            "what the host computes may depend only on sizes, scalars and the number of processors.", node.origin
        )
    function = _function(node)
    if len(places) == 2:
        a, b = places
        return lambda values: function(values[a], values[b])
    return lambda values: function(*[values[place] for place in places])


def _function(node: Node) -> Callable[..., Any]:
    if all(each.dtype in _EXACT for each in (node, *node.args)):
        if node.op == "cast":
            return bool if node.dtype is DType.bool else int
        if node.op in _FUNCTIONS:
            return _FUNCTIONS[node.op]

    def as_the_kernel_would(*operands: Any) -> Any:
        arrays = [evaluate.convert(value, arg.dtype) for value, arg in zip(operands, node.args, strict=True)]
        return evaluate.apply(node.op, node.dtype, arrays).item()

    return as_the_kernel_would
