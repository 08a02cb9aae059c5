"""Makes a blueprint's hooks and state serve one chunk of queries against one chunk of keys, as part of a whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import attrs

from attnkit import dsl
from attnkit._errors import Unavailable
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import READERS
from attnkit.components import Softmax
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.state.wrapped import Wrapped
from attnkit.dsl import Tile
from attnkit.ops.ring.magnitudes import MAGNITUDE, Measured, fitting_unit
from attnkit.traits import (
    Fields,
    HookMembers,
    Input,
    Pullback,
    Rows,
    Site,
    StateMembers,
    Summary,
    inputs_taken_by,
)
from attnkit.traits.hooks import leaves, stacked

PLACE = ("ring_q_start", "ring_kv_start", "ring_q_len", "ring_kv_len")
"""The inputs that say where the two chunks lie, and how long the whole sequences are."""

Spans = tuple[tuple[str, tuple[bool, ...]], ...]
"""For each input that is declared over queries or keys, which of its dimensions it does not broadcast along."""


def over_tokens(wanted: Input) -> bool:
    """Whether a call would broadcast an input to the chunks' lengths, and not to the whole sequences'."""
    return not {"queries", "keys"}.isdisjoint(wanted.dims or ())


def placed(blueprint: Blueprint, spans: Spans, float16: bool) -> Blueprint:
    """The blueprint of a pair of chunks. It has no writer, since a pair does not finish its rows."""
    state: Any = blueprint.state or Softmax()
    state = Measured(state) if float16 and not StateMembers.of(state).bounds_weights else state
    readers: dict[str, Any] = {
        name: _PlacedReader(reader, spans, name == "query_reader")
        for name in READERS
        if not HookMembers.of(reader := getattr(blueprint, name)).verbatim
    }
    return attrs.evolve(
        blueprint,
        score=[_PlacedScore(each, spans) for each in blueprint.score],
        mask=None if blueprint.mask is None else _PlacedMask(blueprint.mask, spans),
        state=(_CarriedInOrder if is_ordered(state) else _Carried)(state, spans),
        writer=None,
        **readers,
    )


def placed_writer(blueprint: Blueprint, spans: Spans) -> Blueprint | None:
    """The blueprint that writes a chunk's finished rows, if there is anything to do."""
    if HookMembers.of(blueprint.writer).verbatim:
        return None
    return Blueprint(writer=_PlacedWriter(blueprint.writer, spans), deterministic=blueprint.deterministic)


def is_ordered(state: Any) -> bool:
    """Whether a state must meet its keys from the last to the first. One that does not say may need to."""
    return state is not None and StateMembers.of(state).ordered


@attrs.frozen
class _Broadcast:
    tensor: Any
    spans: tuple[bool, ...]

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        return self.tensor[tuple(each if spans else 0 for each, spans in zip(indices, self.spans, strict=True))]


def _declared(inputs: Iterable[Input], *more: str) -> dict[str, Input]:
    own = {each.name: attrs.evolve(each, dims=None) if over_tokens(each) else each for each in inputs}
    return own | {name: Input(name) for name in (*PLACE, *more)}


def _site(inputs: Mapping[str, Any], spans: Spans, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Site:
    """Where a place in the chunks lies in the whole."""
    q_start, kv_start, q_len, kv_len = (dsl.nonnegative(inputs[name]) for name in PLACE)
    return Site(
        b=b,
        h=h,
        q_len=q_len,
        kv_len=kv_len,
        inputs={**inputs, **{name: _Broadcast(inputs[name], each) for name, each in spans if name in inputs}},
        q_idx=None if q_idx is None else q_idx + q_start,
        kv_idx=None if kv_idx is None else kv_idx + kv_start,
    )


@attrs.frozen
class _Placed:
    hook: Any
    spans: Spans

    @property
    def members(self) -> HookMembers:
        """The hook's own, but for the shapes of inputs, which were checked against the whole sequences."""
        hooks = [leaf for each in stacked(self.hook) for leaf in leaves(each)]
        own, parts = HookMembers.of(self.hook), [*map(HookMembers.of, hooks)]
        blocks = [part.block for part in parts if part.block]
        return attrs.evolve(
            own,
            inputs=_declared(each for hook in hooks for each in inputs_taken_by(hook).values()),
            input_shapes=None,
            least_columns=max((part.least_columns for part in parts), default=0),
            block=(math.gcd(*(each[0] for each in blocks)), math.gcd(*(each[1] for each in blocks)))
            if blocks
            else None,
            # A chunk may start within a run of tokens that share a factor.
            gain_block=own.gain_block and (own.gain_block[0] and 1, own.gain_block[1]),
        )


@attrs.frozen
class _PlacedScore(_Placed):
    def __call__(self, score: Tile, b: Tile, h: Tile, q_idx: Tile, kv_idx: Tile, /, **inputs: Any) -> Any:
        site = _site(inputs, self.spans, b, h, q_idx, kv_idx)
        return site.call(self.hook, score, b, h, site.q_idx, site.kv_idx)


@attrs.frozen
class _PlacedMask(_Placed):
    def __call__(self, b: Tile, h: Tile, q_idx: Tile, kv_idx: Tile, /, **inputs: Any) -> Tile:
        return _site(inputs, self.spans, b, h, q_idx, kv_idx).visible(self.hook)


@attrs.frozen
class _PlacedWriter(_Placed):
    def __call__(self, value: Tile, b: Tile, h: Tile, token: Tile, column: Tile, /, **inputs: Any) -> Any:
        site = _site(inputs, self.spans, b, h, token, None)
        return site.call(self.hook, value, b, h, site.q_idx, column)


@attrs.frozen
class _PlacedReader(_Placed):
    of_queries: bool

    def __call__(self, load: Callable[..., Any], b: Tile, h: Tile, token: Tile, column: Tile, /, **inputs: Any) -> Any:
        site = _site(inputs, self.spans, b, h, *((token, None) if self.of_queries else (None, token)))
        position = site.q_idx if self.of_queries else site.kv_idx

        def load_own(row: Any, place: Any) -> Any:
            if row is not position:
                raise Unavailable(
                    f"the reader {self.hook!r} loads another token than its own, which may lie on another rank. "
                    "Apply it before sharding."
                )
            return load(token, place)

        return site.call(self.hook, load_own, b, h, position, column)


@attrs.frozen
class _Carried(Wrapped):
    """A state that ends by merging with what the earlier chunks of keys left, and leaves the same for the next.

    Beside the state's own, which after the last chunk are those of the whole row, it saves:

    - `ring_field_*`, the merged fields, to be stacked in order as the next chunk's input `ring_fields`;
    - `ring_keep`, the factor of the unfinished output so far;
    - `ring_unit`, by which this chunk's output exceeds its share of that sum, so that it fits a 16-bit float;
    - `ring_factor`, which finishes the sum.
    """

    spans: Spans

    ordered: ClassVar[bool] = False

    @property
    def members(self) -> StateMembers:
        own = StateMembers.of(self.state)
        inputs = _declared(own.inputs.values(), "ring_first", "ring_fields")
        return attrs.evolve(own, inputs=inputs, input_shapes=None, suspend=None)

    def seen(self, rows: Rows) -> Rows:
        site = rows.site
        return attrs.evolve(rows, site=_site(site.inputs, self.spans, site.b, site.h, site.q_idx, site.kv_idx))

    def finish(self, rows: Rows, state: Fields) -> Summary:
        site, first = rows.site, rows.site.inputs["ring_first"] != 0
        # A partial field stays partial, with a plane of `ring_fields` for each unit that shares the row.
        units = {name: next((a for a in field.axes if a.name == "key"), None) for name, field in state.items()}
        earlier, start = {}, 0
        for name, axis in units.items():
            plane = dsl.where(first, 0, start + (0 if axis is None else dsl.iota(axis)))
            loaded = site.inputs["ring_fields"][plane, site.b, site.h, site.q_idx]
            earlier[name] = loaded.to(state[name].dtype).broadcast(*state[name].axes)
            start += 1 if axis is None else axis.size
        both, of_earlier, of_own = self.merge(rows, earlier, state)
        merged = {name: dsl.where(first, field, both[name]) for name, field in state.items()}
        planes = []
        for name, axis in units.items():
            if axis is None:
                planes.append(merged[name])
            else:
                alone = (dsl.where(dsl.iota(axis) == unit, merged[name], 0) for unit in range(axis.size))
                planes += [dsl.reduce_sum(each, rows.keys) for each in alone]
        summary = self.state.finish(self.seen(rows), merged)
        factor = rows.full(1) * (1 if summary.factor is None else summary.factor)
        unit = fitting_unit(factor, summary.saved.get(MAGNITUDE))
        saved = {f"ring_field_{index}": plane.to(rows.dtype) for index, plane in enumerate(planes)}
        saved |= {"ring_keep": dsl.where(first, 0, rows.full(1) * of_earlier), "ring_unit": unit, "ring_factor": factor}
        return Summary(factor=dsl.where(first, unit, unit * of_own), lse=summary.lse, saved={**summary.saved, **saved})

    def prepare_gradient(self, rows: Rows, saved: Fields, delta: Tile, d_lse: Tile) -> tuple[Fields, Pullback]:
        own = {name: field for name, field in saved.items() if not name.startswith("ring_")}
        fields, pullback = self.state.prepare_gradient(self.seen(rows), own, delta, d_lse)
        # What belongs to a row, such as its sink, gets a gradient once and not for every chunk of keys.
        once = [dsl.where(rows.site.inputs["ring_first"] != 0, each, 0) for each in pullback.cotangents]
        return fields, attrs.evolve(pullback, cotangents=once)


@attrs.frozen
class _CarriedInOrder(_Carried):
    """The same, for a state whose backward pass carries fields from tile to tile. Here they go from chunk to chunk.

    Its backward kernels take these tensors, which all start with the queries' three dimensions:

    - `ring_before` and `ring_after`, the fields as the last chunk left them, and as this one does;
    - `ring_share`, in which a delta pass leaves this chunk's share of delta;
    - `ring_delta`, the sum of all the shares. It has no rows until that is known;
    - `ring_last`, likewise, the fields as the whole delta pass left them. A state that foresees reads this instead.
    """

    ordered: ClassVar[bool] = True

    @property
    def members(self) -> StateMembers:
        return attrs.evolve(super().members, suspend=self._suspend)

    def prepare_gradient(self, rows: Rows, saved: Fields, delta: Tile, d_lse: Tile) -> tuple[Fields, Pullback]:
        site, foreseen = rows.site, self.members.foreseen
        foresees = bool(foreseen) and not rows.coarse
        measured = dsl.Tensor("ring_last" if foresees else "ring_delta", rows.dtype, [None] * (3 + foresees))
        at, before = (site.b, site.h, site.q_idx), dsl.Tensor("ring_before", rows.dtype, [None] * 4)
        if not foresees:
            delta = dsl.where(measured.size(2) > 0, measured.load(*at, bounded=(2,)), delta)
        fields, pullback = super().prepare_gradient(rows, saved, delta, d_lse)
        if foresees:
            last = {name: measured.load(*at, index, bounded=(2,)) for index, name in enumerate(fields)}
            fields = {**fields, **{name: last[carried] for name, carried in foreseen.items() if carried in last}}
        return {
            name: dsl.where(site.inputs["ring_first"] != 0, field, before.load(*at, index, bounded=(2,)))
            for index, (name, field) in enumerate(fields.items())
        }, pullback

    def _suspend(self, variant: Variant, site: Site, fields: Fields, delta: Tile | None) -> None:
        after = dsl.Tensor("ring_after", variant.dtype, [None, None, None, len(fields)], writable=True)
        for index, field in enumerate(fields.values()):
            variant.sequences.write(after, "query", field, site.b, site.h, site.q_idx, index)
        if delta is not None:
            share = dsl.Tensor("ring_share", variant.dtype, [None] * 3, writable=True)
            variant.sequences.write(share, "query", delta, site.b, site.h, site.q_idx)
