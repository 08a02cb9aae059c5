"""Row programs and statistics: functions of a whole row of scores, written with reductions over its visible keys."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import attrs

from attnkit import dsl
from attnkit._errors import InvalidConfig
from attnkit.dsl import Tile, Value
from attnkit.dsl.builder import fail
from attnkit.dsl.pairs.graph import Graph
from attnkit.dsl.pairs.roots import solve
from attnkit.traits.hooks import Site, wrapper_members

RowProgram = Callable[..., Any]
"""`(score, row, b, h, q_idx, kv_idx) -> weight`. It may leave out any of the coordinates at the end."""


class Row:
    """A row program's second argument. Each reduction takes any expression, and sees the row's visible keys alone."""

    def __init__(self, graph: Graph, site: Site) -> None:
        self._graph, self.site, self.largest = graph, site, graph.largest
        self._watched: dict[object, Tile] = {}

    def _tile(self, value: Any) -> Tile:
        if isinstance(value, tuple):
            raise fail("this call has several products, and so a tuple of scores. Pick or combine them first.")
        return dsl.as_tile(value).to(self._graph.dtype)

    def sum(self, value: Value) -> Tile:
        """The sum. Booleans are counted."""
        return self._graph.reduce("sum", self._tile(value))

    def mean(self, value: Value) -> Tile:
        """The mean."""
        return self.sum(value) / self.sum(1)

    def max(self, value: Value, least: float = -math.inf) -> Tile:
        """The largest, or `least` if that is larger. One key that has it gets the gradient."""
        return self._graph.reduce("max", self._tile(value), float(least))

    def min(self, value: Value) -> Tile:
        """The smallest."""
        return -self.max(-self._tile(value))

    def cumsum(self, value: Value, *, reverse: bool = False) -> Tile:
        """At each key, the sum up to it and including it; from the last key if `reverse`, which takes one pass less."""
        tile = self._tile(value)
        return self._graph.later(tile) + tile if reverse else self.sum(tile) - self._graph.later(tile)

    def sum_after(self, value: Value) -> Tile:
        """At each key, the sum over the later ones."""
        return self._graph.later(self._tile(value))

    def softmax(self, value: Value) -> Tile:
        """Softmax, for values of any size."""
        terms, total, _ = self._exponentials(value)
        return terms * dsl.where(total == 0, 0, 1 / total)

    def logsumexp(self, value: Value) -> Tile:
        """The logarithm of the sum of the exponentials, for values of any size."""
        _, total, top = self._exponentials(value)
        return top + dsl.log(total)

    def _exponentials(self, value: Value) -> tuple[Tile, Tile, Tile]:
        tile = self._tile(value)
        tile = self._watched.setdefault(tile._node, dsl.watch(tile))  # rounded, as its maximum is
        top = self.max(tile, -self.largest).detach()
        terms = dsl.exp(tile - top)
        return terms, self.sum(terms), top

    def solve(self, function: Callable[[Tile], Value], low: Value, high: Value) -> Tile:
        """The number from `low` to `high` at which a monotone function, made of this row's reductions, is zero.

        If it has the same sign at both ends, the end at which it is nearer zero.
        """
        return solve(self._graph, function, low, high)


def coordinates_taken_by(hook: Callable[..., Any]) -> int:
    """How many of `b, h, q_idx, kv_idx` a hook takes, after two values."""
    parameters = inspect.signature(getattr(hook, "forward", hook)).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return 4
    count = sum(each.kind < each.KEYWORD_ONLY and each.default is each.empty for each in parameters)
    if not 2 <= count <= 6:
        raise InvalidConfig(
            f"{hook!r} takes {count} positional arguments. A row program takes (score, row) and a statistic "
            "(weight, score), and then as many as it needs of b, h, q_idx and kv_idx."
        )
    return count - 2


def call_with_coordinates(site: Site, hook: Callable[..., Any], first: Any, second: Any) -> Any:
    """Call such a hook at a site."""
    taken = coordinates_taken_by(hook)

    def call(_: Tile, *coordinates: Tile, **named: Any) -> Any:
        return hook(first, second, *coordinates[:taken], **named)

    vars(call)["members"] = wrapper_members(hook)
    return site.call(call, site.b, site.b, site.h, site.q_idx, site.kv_idx)


_NAMED: dict[str, Callable[..., Any]] = {
    "weight": lambda weight, score: weight,
    "score": lambda weight, score: score,
    "entropy": lambda weight, score: -weight * dsl.log(dsl.where(weight == 0, 1, weight)),
}


def _of(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if not callable(value) and value not in tuple(_NAMED):
        raise InvalidConfig(f'statistics: expected a function, "weight", "score" or "entropy"; got {value!r}.')


@attrs.frozen
class Statistic:
    """A reduction that a call can return beside its output. `RowSum`, `RowMax` and `KeySum` make one."""

    of: Literal["weight", "score", "entropy"] | Callable[..., Any] = attrs.field(default="weight", validator=_of)
    """`(weight, score, b, h, q_idx, kv_idx) -> value`, with as many coordinates as it needs, or a name for one."""
    bucket: Callable[..., Any] | None = attrs.field(default=None, kw_only=True)
    """`(b, h, q_idx, kv_idx) -> index`. With it, the result has one more dimension, of `size` buckets."""
    size: int | None = attrs.field(default=None, kw_only=True)
    kind: Literal["row_sum", "row_max", "key_sum"] = attrs.field(default="row_sum", kw_only=True)
    name: str = attrs.field(default="", kw_only=True)

    def __attrs_post_init__(self) -> None:
        sized = type(self.size) is int and self.size > 0 and callable(self.bucket)
        if not sized and (self.bucket, self.size) != (None, None):
            raise InvalidConfig(
                f"statistics: buckets need a function `bucket` and a positive `size`; got {self.bucket!r} and "
                f"{self.size!r}."
            )

    def value(self, site: Site, weight: Tile, score: Any) -> Tile:
        """What is reduced, at a site."""
        found = call_with_coordinates(site, _NAMED[self.of] if isinstance(self.of, str) else self.of, weight, score)
        if found is None or isinstance(found, tuple):
            raise InvalidConfig(f"statistics: {self.name!r} must have one value for each key; got {found!r}.")
        return dsl.as_tile(found).to(weight.dtype)

    @property
    def hooks(self) -> list[Callable[..., Any]]:
        return [each for each in (self.of, self.bucket) if callable(each)]


@attrs.frozen
class RowSum(Statistic):
    """For each query and head, a sum over its visible keys."""


@attrs.frozen
class RowMax(Statistic):
    """For each query and head, the largest value among its visible keys, or −∞."""

    of: Literal["weight", "score", "entropy"] | Callable[..., Any] = attrs.field(default="score", validator=_of)
    kind: Literal["row_max"] = attrs.field(default="row_max", init=False)


@attrs.frozen
class KeySum(Statistic):
    """For each key and query head, a sum over the queries that see it."""

    kind: Literal["key_sum"] = attrs.field(default="key_sum", init=False)


def named_statistics(given: Mapping[str, Statistic] | Iterable[Statistic] | None) -> tuple[Statistic, ...]:
    """A blueprint's, from a mapping of names to them."""
    named = given.items() if isinstance(given, Mapping) else [(getattr(x, "name", None), x) for x in given or ()]
    found: dict[str, Statistic] = {}
    for name, each in named:
        if not isinstance(each, Statistic) or not isinstance(name, str) or not name or name in found:
            raise InvalidConfig(
                f"statistics: expected distinct names, each with a RowSum, RowMax or KeySum; got {name!r}: {each!r}."
            )
        found[name] = Statistic(**{**attrs.asdict(each, recurse=False), "name": name})
    return tuple(found.values())
