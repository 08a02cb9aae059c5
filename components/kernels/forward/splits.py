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
from attnkit.components.kernels.forward.teams import AT_ONCE, Teams, merging_planes
from attnkit.components.stage.layouts import extent
from attnkit.components.state.weight_range import within_range
from attnkit.dsl import Tile
from attnkit.layout import Axis, MemoryDigit, MemoryLayout, Owner, register
from attnkit.targets import DType
from attnkit.traits import Fields, Rows, RunningState, Site

_CUBES = 4
"""That merge, for each processor."""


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
    """Each team merges its run of splits. Then neighbours merge in pairs, until each row is left with one team."""
    state, teams, site = within_range(shape.config.state, variant.request), Teams(shape, variant), merge.site
    keys, team, unit = Axis("key", [register(partials.lanes)]), dsl.iota(teams.axis), shape.unit(variant, site)

    def rows_at(own: Tile, exists: dsl.Value = True) -> Rows:
        row = dsl.nonnegative(merge.first + own)
        q_idx = dsl.where((row < merge.stop) & exists, row // teams.per_token, site.q_len)
        h = site.h + row % teams.per_token if shape.blocks.heads_packed else site.h
        return variant.rows(site.at(h=h, q_idx=dsl.nonnegative(q_idx)), teams.axis, keys, unit)

    runs = teams.runs(merge.splits)
    length, rows = dsl.ceil_div(merge.splits, runs), rows_at(team // runs)
    start, examples = team % runs * length, state.init(rows)

    def extended(near: _Partial | None, first: dsl.Value) -> _Partial:
        numbers = [first + ahead for ahead in range(AT_ONCE)]
        splits = [dsl.where(each < length, start + each, merge.splits) for each in numbers]
        for split, far in [(each, partials.load(merge, rows, each, examples, teams.columns)) for each in splits]:
            near = near.then(state, rows, far, split < merge.splits) if near else far
        assert near is not None
        return near

    dsl.wait_for_leader()
    merged = _Held(extended(None, 0))
    for first in dsl.loop(AT_ONCE, length, AT_ONCE):
        merged.set(extended(merged.get(), first))
    if teams.axis.size > 1:
        for level in dsl.loop((dsl.bitcast(runs.to(DType.float32), DType.int32) >> 23) - 127):
            (near, far), left = _neighbours(merged.get(), teams.axis), dsl.maximum(runs >> level + 1, 1)
            exists = ((team & left - 1) * 2 + 1) * (length << level) < merge.splits
            merged.set(near.then(state, rows_at(team // left), far, exists))
    with dsl.when(~dsl.as_tile(sound), rare=True):
        merged.spoil()
    rows, result = rows_at(team, team * runs < teams.axis.size), merged.get()
    factor = close_rows(variant, state, rows, result.fields)
    store_output(variant, rows.site, result.output * (1 if factor is None else factor), dsl.iota(teams.columns))


class _Held:
    """A variable for a partial result."""

    def __init__(self, first: _Partial) -> None:
        self._fields = {name: dsl.Variable.of(name, value) for name, value in first.fields.items()}
        self._output = dsl.Variable.of("output", first.output)

    def get(self) -> _Partial:
        return _Partial({name: field.get() for name, field in self._fields.items()}, self._output.get())

    def set(self, partial: _Partial) -> None:
        for name, field in self._fields.items():
            field.set(partial.fields[name])
        self._output.set(partial.output)

    def spoil(self) -> None:
        for each in (each for each in (self._output, *self._fields.values()) if each.dtype.is_float):
            each.set(math.nan)


def _neighbours(partial: _Partial, teams: Axis) -> list[_Partial]:
    """For team n, the results of teams 2n and 2n + 1."""
    tiles, buffers, results = [*partial.fields.values(), partial.output], [], []
    dsl.barrier()
    for tile in tiles:
        other = next((extent(axis) for axis in tile.axes if axis != teams), None)
        layout = MemoryLayout.rows(extent(teams), other) if other else MemoryLayout((MemoryDigit(*extent(teams), 1),))
        word = tile.dtype if tile.dtype.bytes >= 4 else DType.float32 if tile.dtype.is_float else DType.int32
        buffers.append(dsl.SharedBuffer("run", word, layout)[0])
        buffers[-1].store(tile)
    dsl.barrier()
    for second in range(2):
        source = (dsl.iota(teams) * 2 + second) % teams.size
        *fields, output = (
            buffer.gather(*(source if axis == teams else dsl.iota(axis) for axis in tile.axes)).to(tile.dtype)
            for buffer, tile in zip(buffers, tiles, strict=True)
        )
        results.append(_Partial(dict(zip(partial.fields, fields, strict=True)), output))
    return results
