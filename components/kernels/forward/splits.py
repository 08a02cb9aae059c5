"""Split-KV: several cubes share a row's keys and leave partial results, which a further kernel merges."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import attrs

from attnkit import dsl
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.forward.epilogue import close_rows, store_output
from attnkit.components.kernels.forward.jobs import Cut, Jobs, Merge
from attnkit.components.kernels.forward.scales import Scales
from attnkit.components.kernels.forward.shapes import Shape
from attnkit.components.kernels.forward.work_list import merging_planes
from attnkit.components.stage.layouts import pick
from attnkit.components.state.weight_range import within_range
from attnkit.dsl import Tile
from attnkit.layout import Axis, MemoryDigit, MemoryLayout, Owner, lane, plane, register
from attnkit.targets import DType
from attnkit.traits import Fields, Rows, RunningState, Site

_AT_ONCE = 4
"""Splits whose loads are in flight together, while merging."""
_CUBES = 8
"""That merge, for each processor."""
_Variables = dict[str, dsl.Variable]


class Partials:
    """The workspaces of partial results. A sequence's slots hold [heads, queries, splits]."""

    def __init__(self, shape: Shape, variant: Variant, jobs: Jobs) -> None:
        self._variant, self._suffix, self._slots = variant, shape.suffix, jobs.slots
        self.lanes = shape.config.stage_config.keys.without(Owner.REGISTER).size
        """Those that share a row. A partial field stays partial, with a column for each."""

    def _workspace(self, name: str, dtype: DType, columns: int, alignment: int = 1) -> dsl.Tensor:
        return dsl.Tensor.workspace(f"partial_{name}{self._suffix}", dtype, [self._slots, columns], alignment=alignment)

    def _output(self) -> dsl.Tensor:
        dtype = self._variant.request.dtype("accumulator")
        return self._workspace("output", dtype, -(-self._variant.columns("value") // 4) * 4, 16 // dtype.bytes)

    def _field(self, name: str, example: Tile) -> dsl.Tensor:
        return self._workspace(f"field_{name}", example.dtype, self.lanes if _key_axis(example) else 1)

    def store_fields(self, cut: Cut, rows: Site, fields: Fields) -> None:
        """Leave one split's state."""
        slot, exists = _slot(cut, rows, cut.split)
        for name, value in fields.items():
            keys = _key_axis(value)
            self._field(name, value).store(value, slot, dsl.iota(keys) if keys else 0, where=exists, bounded=(0,))

    def store_output(self, cut: Cut, rows: Site, output: Tile, columns: Axis) -> None:
        """Leave its output, not yet normalised."""
        slot, exists = _slot(cut, rows, cut.split)
        self._output().store(output, slot, dsl.iota(columns), where=exists, bounded=(0, 1))

    def load(self, merge: Merge, rows: Rows, split: Tile, examples: Fields, columns: Axis) -> _Partial:
        """Read one back; zeros if there is none."""
        slot, exists = _slot(merge, rows.site, split)
        fields = {
            name: self._field(name, each).load(
                slot, dsl.iota(rows.keys) if _key_axis(each) else 0, where=exists, bounded=(0,)
            )
            for name, each in examples.items()
        }
        return _Partial(fields, self._output().load(slot, dsl.iota(columns), where=exists, bounded=(0, 1)))


def _slot(of: Cut | Merge, rows: Site, split: Tile) -> tuple[Tile, Tile]:
    """That of some rows' split, and whether they have it."""
    slot = of.slot + (rows.h * rows.q_len + rows.q_idx) * of.splits + split
    return slot, (rows.q_idx < rows.q_len) & (split < of.splits)


def _key_axis(field: Tile) -> Axis | None:
    return next((axis for axis in field.axes if axis.name == "key"), None)


@attrs.frozen(eq=False)
class _Partial:
    """The state and the unnormalised output of some consecutive splits."""

    fields: Fields
    output: Tile

    def then(self, state: RunningState, rows: Rows, far: _Partial, exists: Tile) -> _Partial:
        """With the next splits' merged in, if there are any."""
        both, of_near, of_far = state.merge(rows, self.fields, far.fields)
        fields = {name: dsl.where(exists, both[name], near) for name, near in self.fields.items()}
        return _Partial(fields, self.output * dsl.where(exists, of_near, 1) + far.output * dsl.where(exists, of_far, 0))


def merge_kernels(shapes: Sequence[Shape]) -> list[dsl.Kernel]:
    """One kernel serves both shapes, unless only one multiplies 8-bit codes: they then declare tensors differently."""
    groups = itertools.groupby(shapes, key=lambda shape: shape.config.request.precision)
    return [_merge_kernel(list(group)) for _, group in groups if shapes[0].config.request.signature.splits]


def _merge_kernel(shapes: Sequence[Shape]) -> dsl.Kernel:
    """Merges the rows that are split, nearest keys first, with the state's own `merge`."""
    target = shapes[0].config.request.target
    with dsl.kernel(f"merge_splits{shapes[0].suffix}", target, merging_planes(target), overlap="follows") as kernel:
        most = dsl.as_tile(0)
        for shape in shapes:
            variant = Variant(shape.config.blueprint, shape.config.request)
            jobs = Jobs(shape, variant)
            most, partials = dsl.maximum(most, jobs.most_merges), Partials(shape, variant, jobs)
            # Bad offsets may leave any row's listers without a job, and so its partial results unwritten.
            sound = not variant.request.signature.selection.by_blocks or variant.sequences.check_all()
            for merge in jobs.merges():
                _merge(shape, Scales(variant, merge.site).variant, partials, merge, sound)
        dsl.wait_for_leader()
        dsl.launch(dsl.minimum(most, dsl.processors() * _CUBES))
    return kernel


def _merge(shape: Shape, variant: Variant, partials: Partials, merge: Merge, sound: dsl.Value) -> None:
    """Each plane takes a row, or else a run of the one row's splits."""
    request, planes, site = variant.request, dsl.plane_count(), merge.site
    state, lanes = within_range(shape.config.state, request), request.target.plane_size
    keys, vector = Axis("key", [register(partials.lanes)]), 1 if request.target.vendor == "cpu" else 4
    columns = Axis("value", [register(vector), lane(lanes), register(-(-variant.columns("value") // (vector * lanes)))])
    runs, unit = Axis("query", [plane(planes)]), shape.unit(variant, site)
    own, together = dsl.iota(runs), merge.rows == 1
    length = dsl.where(together, dsl.ceil_div(merge.splits, planes), merge.splits)
    rows = variant.rows(site.at(q_idx=merge.first + dsl.where(together, 0, own)), runs, keys, unit)
    dsl.wait_for_leader()
    fields, output = _merge_run(state, rows, partials, merge, dsl.where(together, own * length, 0), length, columns)
    if planes > 1:
        with dsl.when(together):
            merged, *others = _gather(_get(fields, output), runs)
            for number, far in enumerate(others, 1):
                merged = merged.then(state, rows, far, number * length < merge.splits)
            _set(fields, output, merged)
    rows = attrs.evolve(rows, site=site.at(q_idx=dsl.where(own < merge.rows, merge.first + own, site.q_len)))
    with dsl.when(~dsl.as_tile(sound), rare=True):
        for each in (each for each in (output, *fields.values()) if each.dtype.is_float):
            each.set(math.nan)
    factor = close_rows(variant, state, rows, _get(fields, output).fields)
    store_output(variant, rows.site, output.get() * (1 if factor is None else factor), dsl.iota(columns))


def _get(fields: _Variables, output: dsl.Variable) -> _Partial:
    return _Partial({name: field.get() for name, field in fields.items()}, output.get())


def _set(fields: _Variables, output: dsl.Variable, partial: _Partial) -> None:
    for name, field in fields.items():
        field.set(partial.fields[name])
    output.set(partial.output)


def _merge_run(
    state: RunningState, rows: Rows, partials: Partials, merge: Merge, start: Tile, length: Tile, columns: Axis
) -> tuple[_Variables, dsl.Variable]:
    """Each plane merges `length` splits from its own `start`. The row axis counts the planes."""
    examples = state.init(rows)

    def load(number: dsl.Value) -> _Partial:
        return partials.load(merge, rows, start + number, examples, columns)

    nearest = load(0)
    fields = {name: dsl.Variable.of(name, value) for name, value in nearest.fields.items()}
    output = dsl.Variable.of("output", nearest.output)
    for first in dsl.loop(1, length, _AT_ONCE):
        merged = _get(fields, output)
        for number, far in [(first + ahead, load(first + ahead)) for ahead in range(_AT_ONCE)]:
            merged = merged.then(state, rows, far, (number < length) & (start + number < merge.splits))
        _set(fields, output, merged)
    return fields, output


def _gather(partial: _Partial, runs: Axis) -> list[_Partial]:
    """Every plane's result, in every plane."""
    stacked = Axis(runs.name, [register(runs.size)])
    tiles = [*partial.fields.values(), partial.output]
    buffers = []
    dsl.barrier()
    for tile in tiles:
        other = next(((axis.name, axis.size) for axis in tile.axes if axis != runs), None)
        layout = (
            MemoryLayout.rows((runs.name, runs.size), other)
            if other
            else MemoryLayout((MemoryDigit(runs.name, runs.size, 1),))
        )
        buffers.append(dsl.SharedBuffer("run", tile.dtype, layout)[0])
        buffers[-1].store(tile)
    dsl.barrier()
    loaded = [
        buffer.load(*(stacked if axis == runs else axis for axis in tile.axes))
        for buffer, tile in zip(buffers, tiles, strict=True)
    ]
    results = []
    for index in range(runs.size):
        *fields, output = (picked.broadcast(runs, *picked.axes) for picked in (pick(x, stacked, index) for x in loaded))
        results.append(_Partial(dict(zip(partial.fields, fields, strict=True)), output))
    return results
