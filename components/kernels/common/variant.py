"""A blueprint's hooks, traced at logical coordinates. Every kernel gets its mathematics from here."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from attnkit import dsl
from attnkit.blueprint import Blueprint
from attnkit.components.kernels.common.dropout import boost, kept
from attnkit.components.readers import float8
from attnkit.components.readers.direct import DirectReader
from attnkit.components.readers.sequences import Sequences, Side
from attnkit.components.writers.direct import DirectWriter
from attnkit.dsl import Tile
from attnkit.layout import Axis
from attnkit.targets import DType
from attnkit.traits import SPOILT, HookMembers, InputSpec, InvalidConfig, Request, Rows, Site


class OnDemand(Mapping[str, Any]):
    """Values by name, each traced only when it is asked for."""

    def __init__(self, names: Collection[str], trace: Callable[[str], Any]) -> None:
        self._names, self._trace = names, trace

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        return self._trace(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _declare_input(spec: InputSpec) -> Tile | dsl.Indexed:
    name = f"input_{spec.name}"
    if spec.ndim is None:
        return dsl.scalar(name, DType.int32 if spec.dtype is DType.bool else spec.dtype).to(spec.dtype)
    if spec.spoilable and dsl.target().vendor != "cpu":
        return dsl.Indexed.of_flags(dsl.Tensor(name, DType.uint8, [None] * spec.ndim), SPOILT)
    return dsl.Indexed(dsl.Tensor(name, spec.dtype, [None] * spec.ndim), spec.repeats)


class Variant:
    """What one kernel computes."""

    def __init__(self, blueprint: Blueprint, request: Request, held: Side = "query") -> None:
        self.blueprint, self.request, self.dtype = blueprint, request, request.dtype("scores")
        self.sequences = Sequences(request.signature, held, [*filter(request.coded, ("query", "key", "value"))])
        self.selected = dsl.Tensor("selected", DType.int32, [None] * 4) if request.signature.selected else None
        """[outer, groups, queries, places]."""
        self.longest_walk = self.sequences.longest_key
        """The most keys that a query may meet."""
        self.together: dsl.Value = self.sequences.group
        """How many neighbouring query heads meet the same keys."""
        if self.selected:
            selection = request.signature.selection
            self.longest_walk, self.together = dsl.nonnegative(self.selected.size(3) * selection.block), selection.heads
        bounds = {"low": 2.0**-20, "high": 2.0**20} if request.signature.positive_scale else {}
        self.scale = dsl.scalar("scale", self.dtype, **bounds)
        specs = {spec.name: spec for spec in request.signature.inputs}
        self._inputs = OnDemand(specs, lambda name: _declare_input(specs[name]))
        self.readers = {
            role: HookMembers.of(blueprint.reader(role, request.signature)) for role in ("query", "key", "value")
        }
        self.has_writer = not HookMembers.of(blueprint.writer).verbatim
        self.dropout = blueprint.dropout if request.signature.dropout else 0.0

    def site(self, b: Tile, h: Tile) -> Site:
        """Where a query head of a sequence is traced."""
        q_len, kv_len = self.sequences.lengths(b)
        return Site(b=b, h=h, q_len=q_len, kv_len=kv_len, inputs=self._inputs, position=self.sequences.position)

    def inside(self, site: Site) -> Tile:
        """Where both indices lie within their sequences."""
        return (site.q_idx < site.q_len) & (site.kv_idx < site.kv_len)

    def mask(self, site: Site) -> Tile:
        """What the blueprint's mask says; outside the sequences, anything."""
        with dsl.valid_where(lambda: self.inside(site)):
            return site.visible(self.blueprint.mask)

    def score(self, site: Site, products: Tile, *, checked: bool = True) -> Tile:
        """Scale and modify Q·Kᵀ."""
        score = products * self.scale
        with dsl.valid_where(lambda: self.inside(site) & self.mask(site) if checked else dsl.full(False, DType.bool)):
            for modify in self.blueprint.score:
                score = self._result(modify, site.call(modify, score, site.b, site.h, site.q_idx, site.kv_idx))
        return score

    def factored_score(self, site: Site, products: Tile) -> Tile:
        """The score in multiples of `unit`."""
        return dsl.factor(self.score(site, products))[0].broadcast(*products.axes)

    def unit(self, site: Site) -> Tile:
        """The positive scalar that every score ends by being multiplied by, which a state can fold into its own."""
        somewhere = site.at(q_idx=dsl.symbol("query"), kv_idx=dsl.symbol("key"))
        if self.selected:  # tiles mix heads, and every pass must find the same unit
            somewhere = somewhere.at(h=dsl.symbol("head"))
        products = dsl.Variable("products", self.dtype, *somewhere.q_idx.axes, *somewhere.kv_idx.axes).get()
        return dsl.factor(self.score(somewhere, products, checked=False))[1]

    def rows(self, site: Site, queries: Axis, keys: Axis, unit: Tile | None = None) -> Rows:
        """What a running state is told of the rows at a site."""
        unit = self.unit(site) if unit is None else unit
        weights = self.request.dtype("weights")
        coarse, ceiling = weights.bytes <= 2, weights.float8.largest if weights.float8 else math.inf
        return Rows(axis=queries, keys=keys, dtype=self.dtype, unit=unit, coarse=coarse, site=site, ceiling=ceiling)

    def apply_dropout(self, site: Site, tile: Tile, *, boosted: bool = True) -> Tile:
        """Apply dropout to weights, or to their gradient."""
        if not self.dropout:
            return tile
        if not boosted:
            return dsl.where(kept(site, self.dropout), tile, 0)
        return tile * dsl.where(kept(site, self.dropout), dsl.full(boost(self.dropout), tile.dtype), 0)

    def verbatim(self, role: str) -> bool:
        """Whether queries, keys or values are used as they are stored."""
        return self.readers[role].verbatim and self.request.signature.stored(role) is None

    def read(self, role: str, site: Site, first: Tile, tokens: Axis, columns: Axis) -> Tile:
        """A tile of consecutive queries, keys or values."""
        return self.read_at(role, site, first + dsl.iota(tokens), dsl.iota(columns)).broadcast(tokens, columns)

    def read_at(self, role: str, site: Site, token: Tile, column: Tile) -> Tile:
        """Queries, keys or values, through their reader and divided by `gain`; zero outside the sequence and head."""
        if self.request.coded(role) and not self.request.rounded(role):
            return self.sequences.load(role, site.b, self._head(role, site)[0], token, column)
        tile, gain = self._read(role, site, token, column)
        # A scale that varies in general may be one number in a narrow tile, and `gain` has not left that one out.
        return tile * gain if dsl.known(gain) != 1 and dsl.known(self.gain(role, site)) == 1 else tile

    def gain(self, role: str, site: Site, token: Tile | None = None, column: Tile | None = None) -> dsl.Value:
        """What `read_at` has left for the scores or the output to be multiplied by, or else 1.

        For codes that are multiplied as they are, that is their scales, and zero where those vary and nothing is
        there. Of other quantised keys and values, one scalar scale is left too, which saves a product and a rounding.
        """
        if self.request.signature.stored(role) is None:
            return 1
        if self.request.coded(role):
            return self._scales(role, site, token, column)
        with dsl.valid_where(lambda: False):
            return self._read(role, site, dsl.symbol("token"), dsl.symbol("column"))[1]

    def _head(self, role: str, site: Site) -> tuple[Tile, Tile]:
        """The head of a role's own tensor, and its sequence's length."""
        return (site.h, site.q_len) if role == "query" else (site.h // self.sequences.group, site.kv_len)

    def _scales(self, role: str, site: Site, token: Tile | None, column: Tile | None) -> dsl.Value:
        reader, zero = self.blueprint.reader(role, self.request.signature) or DirectReader(), dsl.full(0, DType.int32)
        (h, length), (tokens, columns) = self._head(role, site), self.readers[role].gain_block or (1, 1)
        # A tile that lies within one block then has a scalar for its scale.
        token = zero if tokens is None or token is None else dsl.divide(token, tokens)[0] * tokens
        column = zero if columns is None or column is None else column
        inside = (token < length) & (column < self.columns(role))
        here = site.at(q_idx=token, kv_idx=None) if role == "query" else site.at(q_idx=None, kv_idx=token)
        with dsl.valid_where(lambda: inside & self.sequences.exists(site.b)):
            scales = self._result(
                reader, here.call(reader, lambda *_: dsl.full(1, self.dtype), site.b, h, token, column)
            )
        return scales if dsl.known(scales) == 1 else dsl.where(inside, scales, 0)

    def _read(self, role: str, site: Site, token: Tile, column: Tile) -> tuple[Tile, dsl.Value]:
        reader = self.blueprint.reader(role, self.request.signature) or DirectReader()
        stored, verbatim = self.request.signature.stored(role), self.verbatim(role)
        h, length = self._head(role, site)

        def load(token: Any, column: Any) -> Tile:
            tile = self.sequences.load(role, site.b, h, dsl.as_tile(token), dsl.as_tile(column))
            if stored and stored.format.startswith("float8"):
                tile = float8.decode(tile, stored.format, signed_zero=HookMembers.of(reader).gain_block is None)
            return tile if verbatim else tile.to(self.dtype if tile.dtype.is_float else DType.int32)

        inside = (token < length) & (column < self.columns(role))
        here = site.at(q_idx=token, kv_idx=None) if role == "query" else site.at(q_idx=None, kv_idx=token)
        with dsl.valid_where(lambda: inside & self.sequences.exists(site.b)), dsl.postponed() as required:
            tile = here.at(columns=self.columns(role)).call(reader, load, site.b, h, token, column)
        passed = dsl.enforce(required)
        if verbatim:
            return tile, 1
        tile = self._result(reader, tile)
        if stored and role != "query":
            codes, (rest, gain) = load(token, column).to(self.dtype), dsl.factor(tile, positive=False)
            if dsl.depends_on(rest, codes) and dsl.depends_on(codes, rest):  # they are one value
                for each in (each for each in required if not each.holds.axes):
                    gain = dsl.where(each.holds | (length == 0), gain, math.nan)
                return codes, gain
            if self.request.signature.shared_values and self.readers[role].gain_block == (None, None):
                return codes, self._scales(role, site, None, None)  # one tile of codes must serve both products
        # Other planes may use the tile, so it carries a failed check with it.
        return dsl.where(inside & passed, tile, dsl.where(inside, math.nan, 0) if required else 0), 1

    def written(self, site: Site, value: Tile, token: Tile, column: Tile) -> Tile:
        """The output, through its writer."""
        writer = self.blueprint.writer or DirectWriter()
        exists = self.sequences.exists(site.b) if self.has_writer else True
        valid = dsl.valid_where(lambda: (token < site.q_len) & (column < self.columns("value")) & exists)
        with valid, dsl.postponed() as required:
            result = site.at(q_idx=token, kv_idx=None).call(writer, value, site.b, site.h, token, column)
        if result is value:
            return result
        # A choice for each element would be printed as a branch round the writer's arithmetic.
        return dsl.where(exists, self._result(writer, result), 0) * dsl.where(dsl.enforce(required), 1, math.nan)

    def columns(self, role: str) -> int:
        """The head size of queries, keys, values or the output."""
        return self.sequences.columns(role)

    def _result(self, hook: object, value: Any) -> Tile:
        if value is None:
            raise InvalidConfig(f"{hook!r} returned None. It must return the new value.")
        return dsl.as_tile(value).to(self.dtype)
