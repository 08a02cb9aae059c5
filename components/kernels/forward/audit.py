"""Finds out, on a GPU, whether a job's input is bad, and keeps that work out of its steps.

Most of what a score requires is the same for every key, follows from a clamp, or holds on an interval of keys that can
be solved for. Steps watch only the rest, and take no account of the mask. Where either leaves doubt, the job ends by
going over them again.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from attnkit import dsl
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.masks.walk import Walk
from attnkit.dsl import Tile
from attnkit.layout import Axis, Owner
from attnkit.traits import Site

_NO_STEP, _PARTIAL_STEPS, _EVERY_STEP = range(3)


class Audit:
    """The checks of one job, which takes `steps` of a walk's steps, from the `first` on."""

    def __init__(self, variant: Variant, walk: Walk, first: dsl.Value, steps: Tile) -> None:
        self._variant, self._walk, self._first, self._steps = variant, walk, first, steps
        self._needed = variant.request.target.vendor != "cpu"  # there the host has looked, and hooks raise

    def begin(self, rows: Site) -> None:
        """Check the sequence, and work out what the steps must watch."""
        self._rows, self._watched, self._by_score = rows, set[str](), False
        if not self._needed:
            return
        self._sound = self._variant.sequences.check(rows.b)
        self._query, self._key = dsl.symbol("held"), dsl.symbol("streamed")
        self._anywhere = rows.at(q_idx=self._query, kv_idx=self._key)
        with dsl.when(False):  # or the job's end would reuse these values, and the steps would have to hold them
            products = dsl.Variable("products", self._variant.dtype, *self._query.axes, *self._key.axes).get()
            required = self._of_score(self._anywhere, products)
            by_key = (each for each in required if dsl.depends_on(each.surely, self._key))
            self._watched = {each.message for each in by_key if not self._solve(each.holds).tight}
        self._by_score = any(dsl.depends_on(each.holds, products) for each in required)
        self._at_end = bool(required) and not self._by_score
        self._doubt = dsl.Variable.of("doubt", _NO_STEP)

    def watch(self, requirements: Sequence[dsl.Requirement], partial: dsl.Value) -> None:
        """Take note of what one step's scores required."""
        if self._by_score:  # the scores are gone by the job's end
            dsl.enforce(requirements)
            return
        (rows,), of_rows, on_lines = self._rows.q_idx.axes, list[Tile](), list[Tile]()
        for each in (each for each in requirements if each.message in self._watched):
            if dsl.is_on_lines(~each.surely, rows):  # where it can be, it is looked at once for all rows
                on_lines.append(~each.surely)
            else:
                within = dsl.rows_within(*each.lookup, rows) if each.lookup and len(each.surely.axes) > 1 else None
                of_rows.append(~(each.surely if within is None else within))
        inside = self._rows.q_idx < self._rows.q_len
        for suspect in on_lines + ([functools.reduce(operator.or_, of_rows) & inside] if of_rows else []):
            doubt = dsl.where(dsl.any_in_plane(suspect), dsl.where(partial, _PARTIAL_STEPS, _EVERY_STEP), _NO_STEP)
            self._doubt.set(dsl.maximum(self._doubt.get(), doubt))

    def failed(self, keys: Axis) -> Tile:
        """Finish the checks, and say whether any failed for this plane's rows."""
        if not self._needed:
            return dsl.failed()
        variant, rows = self._variant, self._rows
        if variant.selected or variant.request.signature.keys == "paged":
            for tokens in self._walk.samples(self._first, self._steps):
                variant.sequences.check_pages(rows.b, tokens)
        with dsl.postponed() as of_mask:
            visible = self._solve(variant.mask(self._anywhere)).may
        if of_mask:  # what the walk's own limits were solved from
            variant.mask(rows.at(kv_idx=dsl.minimum(visible[0], dsl.nonnegative(dsl.maximum(rows.kv_len - 1, 0)))))
        if self._at_end:
            self._check_scores(visible, keys.without(Owner.REGISTER))
        return dsl.failed() | self._walk.mask_failed() | ~dsl.as_tile(self._sound)

    def _of_score(self, site: Site, products: Tile) -> list[dsl.Requirement]:
        with dsl.postponed() as requirements:
            self._variant.score(site, products)
        return requirements

    def _solve(self, predicate: Tile) -> dsl.Intervals:
        """Over the keys, for each row."""
        rows = self._rows
        return dsl.intervals(predicate, self._key, rows.kv_len, self._query, (rows.q_idx, rows.q_idx))

    def _proven(self) -> tuple[Tile, Tile]:
        """For each row, the keys at which all holds that the steps did not watch."""
        rows, start, stop = self._rows, dsl.as_tile(0), self._rows.kv_len
        zero = dsl.full(0, self._variant.dtype)
        for each in self._of_score(self._anywhere, zero):
            if dsl.depends_on(each.holds, self._key) and each.message not in self._watched:
                must = self._solve(each.holds).must
                if not each.surely.axes:
                    must = dsl.where(each.surely, 0, must[0]), dsl.where(each.surely, rows.kv_len, must[1])
                start, stop = dsl.maximum(start, must[0]), dsl.minimum(stop, must[1])
        for each in self._of_score(rows.at(kv_idx=self._key), zero):
            if not dsl.depends_on(each.holds, self._key):
                stop = dsl.where(each.holds, stop, 0)
        return start, stop

    def _check_scores(self, visible: tuple[Tile, Tile], lanes: Axis) -> None:
        """Trace the score again, checked, and a lane's key at a time so that it takes few registers."""
        variant, walk, rows, proven = self._variant, self._walk, self._rows, self._proven()
        inside = rows.q_idx < rows.q_len

        def doubted(level: dsl.Value) -> dsl.Value:
            return bool(self._watched) and self._doubt.get() >= level

        def unproven(start: dsl.Value, stop: dsl.Value) -> Tile:
            start, stop = dsl.maximum(start, visible[0]), dsl.minimum(stop, visible[1])
            beyond = (start < proven[0]) | (stop > proven[1])
            return dsl.any_in_plane(beyond & (start < stop) & inside)

        with dsl.when(unproven(*visible) | doubted(_PARTIAL_STEPS), rare=True):
            for step in dsl.loop(self._first, self._first + self._steps):
                first, watched = walk.first(step), doubted(dsl.where(walk.partial(step), _PARTIAL_STEPS, _EVERY_STEP))
                with dsl.when(variant.selected is not None or unproven(first, first + walk.columns) | watched):
                    for ahead in dsl.loop(0, walk.columns, lanes.size):
                        site = rows.at(kv_idx=walk.keys_at(first + ahead + dsl.iota(lanes)))
                        variant.score(site, dsl.full(0, variant.dtype))
