"""Kernels that hold one score, mask, reader, writer or running state, and nothing else."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from attnkit import dsl
from attnkit._errors import InvalidInput
from attnkit.blueprint import Blueprint
from attnkit.blueprint.expansion import make_request
from attnkit.components.kernels.common.variant import Variant
from attnkit.dsl import Tile
from attnkit.layout import Axis, lane, register
from attnkit.ops.call.describe import describe_call
from attnkit.ops.captures.hooks import Hooks
from attnkit.ops.captures.tensors import Captures
from attnkit.runtime import interpreter
from attnkit.targets import DType
from attnkit.testing.launcher import Launcher, declared
from attnkit.traits import Fields, Rows, RunningState, Scores, Site

Inputs: TypeAlias = Mapping[str, Any] | None
Runs: TypeAlias = "int | tuple[Runs, Runs]"
"""A number of keys, or two runs that are merged: the earlier keys, and then the later."""
Role = Literal["query", "key", "value"]

_LANES_ACROSS = 2
"""Lanes that share a row, so that a state which forgets to exchange between them is found out."""
_COLUMNS = 16


def _trace_and_run(
    launcher: Launcher,
    blueprint: Blueprint,
    operands: tuple[Tensor, Tensor, Tensor],
    inputs: Inputs,
    own: Mapping[str, Tensor],
    body: Callable[[Variant, Site, Tile, Axis], None],
) -> None:
    """Give each cube some rows of a head of `own["result"]`, and trace `body(variant, site, first row, rows)`."""
    target, inputs = launcher.target, launcher.placed(inputs)
    q, k, v = (each.detach().to(launcher.device).contiguous() for each in operands)
    call, captured = describe_call(blueprint, q, k, v, inputs, 1.0), Hooks(blueprint).snapshot().tensors
    captures, rows = Captures(launcher.device), Axis("query", [lane(target.plane_size // _LANES_ACROSS, _LANES_ACROSS)])
    if launcher.executor == interpreter.executor(target):
        rows = Axis("query", [*rows.digits, register(8)])  # the interpreter's time goes by cubes, not by elements
    with captures.tracing(captured), dsl.kernel("component", target, 1) as kernel:
        variant = Variant(blueprint, make_request(target, call.signature.in_place, None))
        result, cube = declared("result", own["result"], writable=True), dsl.cube_index()
        heads, tiles = result.size(1), dsl.ceil_div(result.size(2), rows.size)
        dsl.launch(result.size(0) * heads * tiles)
        body(variant, variant.site(cube // tiles // heads, cube // tiles % heads), cube % tiles * rows.size, rows)
    given = {f"input_{name}": x for name, x in inputs.items()}
    tensors = {"query": q, "key": k, "value": v, **given, **launcher.placed(captures.tensors(captured)), **own}
    launcher.run([kernel], tensors, call)


def _stand_ins(scores: Tensor) -> tuple[Any, ...]:
    """Queries, keys and values that only give hooks their lengths."""
    return tuple(torch.zeros(*scores.shape[:2], scores.shape[dim], 1, dtype=scores.dtype) for dim in (2, 3, 3))


def _across(columns: int) -> Axis:
    return Axis("key", [lane(_LANES_ACROSS), register(-(-columns // _LANES_ACROSS))])


def _widened(launcher: Launcher, tensor: Tensor) -> Tensor:
    return tensor.detach().to(launcher.device, torch.promote_types(tensor.dtype, torch.float32)).contiguous()


def run_elementwise(launcher: Launcher, blueprint: Blueprint, given: Tensor, inputs: Inputs) -> Tensor:
    """The blueprint's one score, mask or writer, at every element of `given`."""
    operands = _stand_ins(given) if blueprint.writer is None else (given, given, given)
    given = _widened(launcher, given)
    result = launcher.result(*given.shape, dtype=given.dtype)

    def body(variant: Variant, site: Site, top: Tile, rows: Axis) -> None:
        source, across = declared("given", given), _across(_COLUMNS)
        for left in dsl.loop(0, source.size(3), across.size):
            row, column = top + dsl.iota(rows), left + dsl.iota(across)
            value, here = source.load(site.b, site.h, row, column, bounded=(2, 3)), site.at(q_idx=row, kv_idx=column)
            if blueprint.writer is not None:
                value = variant.written(site, value, row, column)
            else:
                value = variant.score(here, value) if blueprint.mask is None else variant.mask(here)
            declared("result", result, writable=True).store(value, site.b, site.h, row, column, bounded=(2, 3))

    _trace_and_run(launcher, blueprint, operands, inputs, {"given": given, "result": result}, body)
    return result.cpu()


def run_reader(launcher: Launcher, reader: Any, tensor: Tensor, role: Role, inputs: Inputs) -> Tensor:
    result = launcher.result(*tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32))

    def body(variant: Variant, site: Site, top: Tile, rows: Axis) -> None:
        columns = _across(variant.columns(role))
        tile, at = variant.read(role, site, top, rows, columns), (top + dsl.iota(rows), dsl.iota(columns))
        declared("result", result, writable=True).store(tile, site.b, site.h, *at, bounded=(2, 3))

    fields: dict[str, Any] = {f"{role}_reader": reader}
    _trace_and_run(launcher, Blueprint(**fields), (tensor, tensor, tensor), inputs, {"result": result}, body)
    return result.cpu()


def _length(runs: Runs) -> int:
    if isinstance(runs, int) and runs >= 0:
        return runs
    if not isinstance(runs, tuple) or len(runs) != 2:
        raise InvalidInput(f"runs: expected a number of keys, or a pair of runs; got {runs!r}.")
    return _length(runs[0]) + _length(runs[1])


def run_state(
    launcher: Launcher,
    state: RunningState,
    scores: Tensor,
    visible: Tensor,
    tile: int,
    runs: Runs,
    inputs: Inputs,
    unit: float = 1.0,
) -> tuple[Tensor, Tensor | None]:
    """The final weights and the LSE. The keys' loop is unrolled, so that every weight can meet its later factors."""
    if _length(runs) != (keys := scores.shape[3]):
        raise InvalidInput(f"runs: they cover {_length(runs)} keys, but there are {keys}.")
    given = _widened(launcher, scores)
    shown = visible.to(launcher.device).expand(scores.shape).to(torch.int32).contiguous()
    result, lse = (launcher.result(*shape, dtype=given.dtype) for shape in (scores.shape, scores.shape[:3]))

    def body(variant: Variant, site: Site, top: Tile, axis: Axis) -> None:
        at, across = (site.b, site.h, top + dsl.iota(axis)), _across(tile)
        rows = variant.rows(site.at(q_idx=at[2]), axis, across, dsl.full(unit, variant.dtype))

        def scores_of(first: int, stop: int) -> Scores:
            column = first + dsl.iota(across)
            seen = (declared("shown", shown).load(*at, column, bounded=(2, 3)) == 1) & (column < stop)
            values = declared("given", given).load(*at, column, bounded=(2, 3)) / unit

            def hide(tile: Tile, fill: float) -> Tile:
                return dsl.where(seen, tile, fill).broadcast(axis, across)

            return Scores(
                values=hide(values, math.nan),
                hide=hide,
                total=lambda tile: dsl.reduce_sum(hide(tile, 0), across, partial=True),
            )

        with dsl.valid_where(lambda: at[2] < site.q_len):
            fields, weights = _attend(state, rows, scores_of, tile, 0, runs)
            summary = state.finish(rows, fields)
        for (first, stop), each in _scaled(weights, summary.factor).items():
            column = first + dsl.iota(across)
            declared("result", result, writable=True).store(each, *at, column, where=column < stop, bounded=(2, 3))
        if summary.lse is not None:
            declared("lse", lse, writable=True).store(summary.lse, *at, bounded=(2,))

    own = {"given": given, "shown": shown, "result": result, "lse": lse}
    _trace_and_run(launcher, Blueprint(state=state), _stand_ins(scores), inputs, own, body)
    return result.cpu(), lse.cpu() if state.has_lse else None


_Weights: TypeAlias = dict[tuple[int, int], Tile]
"""By the range of keys."""


def _scaled(weights: _Weights, factor: dsl.Value | None) -> _Weights:
    return weights if factor is None else {span: each * factor for span, each in weights.items()}


def _attend(
    state: RunningState, rows: Rows, scores_of: Callable[[int, int], Scores], tile: int, start: int, runs: Runs
) -> tuple[Fields, _Weights]:
    initial = state.init(rows)

    def held(fields: Fields) -> Fields:
        """As a kernel's registers hold them."""
        return {name: dsl.full(fields[name], each.dtype, *each.axes) for name, each in initial.items()}

    if not isinstance(runs, int):
        far, far_weights = _attend(state, rows, scores_of, tile, start, runs[0])
        near, near_weights = _attend(state, rows, scores_of, tile, start + _length(runs[0]), runs[1])
        merged, near_factor, far_factor = state.merge(rows, near, far)
        return held(merged), _scaled(near_weights, near_factor) | _scaled(far_weights, far_factor)
    fields, weights = initial, _Weights()
    for first in reversed(range(start, start + runs, tile)):
        span = first, min(first + tile, start + runs)
        seen = state.observe(rows, fields, scores_of(*span))
        if seen.correction is not None:
            applied = dsl.full(True, DType.bool) if seen.changed is None else seen.changed
            weights = _scaled(weights, dsl.where(applied, seen.correction, 1))
        after, weights[span] = state.weights(rows, seen.state, seen.scores)
        fields = held(after)
    return fields, weights
