"""Gives a blueprint's hooks the positions of the whole sequence, when a sliding cache has dropped its oldest keys."""

from __future__ import annotations

from typing import Any

import attrs

from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import with_hooks_wrapped
from attnkit.traits import Input, Site, inputs_taken_by

DROPPED = "model_dropped_keys"


def after_dropped_keys(blueprint: Blueprint) -> Blueprint:
    """The same blueprint, with each sequence's `DROPPED` added to `kv_idx`, `kv_len` and `q_pos`."""
    return with_hooks_wrapped(blueprint, _shift)


def dropped_by_pages(positions: Any, cu_seqlens_q: Any, cu_seqlens_k: Any) -> Any:
    """For each sequence of a continuous batch: how far its last position is beyond the keys that were read."""
    return positions[0, (cu_seqlens_q[1:] - 1).clamp(min=0)] + 1 - cu_seqlens_k.diff()


def _shift(hook: Any, field: str) -> Any:
    # An input that is declared over the keys is as long as the keys that are left.
    if any("keys" in (each.dims or ()) for each in inputs_taken_by(hook).values()):
        return hook
    return _Shifted(hook, field)


@attrs.frozen
class _Shifted:
    hook: Any
    field: str
    """The blueprint's, which says what the hook's last two arguments are."""

    @property
    def inputs(self) -> dict[str, Input]:
        further = map(Input, ("q_len", "kv_len", DROPPED))
        return {each.name: each for each in (*inputs_taken_by(self.hook).values(), *further)}

    def __call__(self, *arguments: Any, **given: Any) -> Any:
        b, h, token, last = arguments[-4:]
        if self.field in ("score", "mask"):
            site = _site(given, b, h, token, last)
            return site.call(self.hook, *arguments[:-1], site.kv_idx)
        if self.field in ("query_reader", "writer"):
            return _site(given, b, h, token, None).call(self.hook, *arguments)
        site, load = _site(given, b, h, None, token), arguments[0]

        def load_kept(row: Any, place: Any) -> Any:
            return load(token if row is site.kv_idx else row - given[DROPPED][b], place)

        return site.call(self.hook, load_kept, b, h, site.kv_idx, last)


def _site(given: dict[str, Any], b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Site:
    kv_idx = None if kv_idx is None else kv_idx + given[DROPPED][b]
    kv_len = given["kv_len"] + given[DROPPED][b]
    return Site(b=b, h=h, q_len=given["q_len"], kv_len=kv_len, inputs=given, q_idx=q_idx, kv_idx=kv_idx)
