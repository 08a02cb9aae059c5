"""Gives a blueprint's hooks the positions of the whole sequence, when a sliding cache has dropped its oldest keys."""

from __future__ import annotations

from typing import Any

import attrs

from attnkit.blueprint import Blueprint
from attnkit.traits import Input, Site, inputs_taken_by
from attnkit.traits.hooks import All, AnyOf, Not, stacked

DROPPED = "model_dropped_keys"


def after_dropped_keys(blueprint: Blueprint) -> Blueprint:
    """The same blueprint, with each sequence's `DROPPED` added to `kv_idx`, `kv_len` and `q_pos`."""
    return attrs.evolve(
        blueprint,
        score=[_shift(each, _Scored) for each in blueprint.score],
        mask=_shift(blueprint.mask, _Scored),
        query_reader=[_shift(each, _OfQueries) for each in stacked(blueprint.query_reader)],
        key_reader=[_shift(each, _OfKeys) for each in stacked(blueprint.key_reader)],
        value_reader=[_shift(each, _OfKeys) for each in stacked(blueprint.value_reader)],
        writer=_shift(blueprint.writer, _OfQueries),
    )


def dropped_by_pages(positions: Any, cu_seqlens_q: Any, cu_seqlens_k: Any) -> Any:
    """For each sequence of a continuous batch: how far its last position is beyond the keys that were read."""
    return positions[0, (cu_seqlens_q[1:] - 1).clamp(min=0)] + 1 - cu_seqlens_k.diff()


def _shift(hook: Any, wrapper: type[_Shifted]) -> Any:
    if isinstance(hook, Not):
        return Not(_shift(hook.mask, wrapper))
    if isinstance(hook, All | AnyOf):
        return type(hook)(_shift(each, wrapper) for each in hook.masks)
    # An input that is declared over the keys is as long as the keys that are left.
    if hook is None or any("keys" in (each.dims or ()) for each in inputs_taken_by(hook).values()):
        return hook
    return wrapper(hook)


@attrs.frozen
class _Shifted:
    hook: Any

    @property
    def inputs(self) -> dict[str, Input]:
        further = map(Input, ("q_len", "kv_len", DROPPED))
        return {each.name: each for each in (*inputs_taken_by(self.hook).values(), *further)}


def _site(given: dict[str, Any], b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Site:
    kv_idx = None if kv_idx is None else kv_idx + given[DROPPED][b]
    kv_len = given["kv_len"] + given[DROPPED][b]
    return Site(b=b, h=h, q_len=given["q_len"], kv_len=kv_len, inputs=given, q_idx=q_idx, kv_idx=kv_idx)


@attrs.frozen
class _Scored(_Shifted):
    """A score or a mask."""

    def __call__(self, *arguments: Any, **given: Any) -> Any:
        site = _site(given, *arguments[-4:])
        return site.call(self.hook, *arguments[:-1], site.kv_idx)


@attrs.frozen
class _OfQueries(_Shifted):
    def __call__(self, source: Any, b: Any, h: Any, token: Any, column: Any, /, **given: Any) -> Any:
        return _site(given, b, h, token, None).call(self.hook, source, b, h, token, column)


@attrs.frozen
class _OfKeys(_Shifted):
    def __call__(self, load: Any, b: Any, h: Any, token: Any, column: Any, /, **given: Any) -> Any:
        site = _site(given, b, h, None, token)

        def load_kept(row: Any, place: Any) -> Any:
            return load(token if row is site.kv_idx else row - given[DROPPED][b], place)

        return site.call(self.hook, load_kept, b, h, site.kv_idx, column)
