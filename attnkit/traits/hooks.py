"""Scores, masks, readers and writers: the mathematics of one element, in logical coordinates.

Each is any callable. Its keyword-only parameters ask for further coordinates (`COORDINATES`) or, by any other name,
for run-time inputs. `HookMembers` lists what else it may declare.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs

from attnkit._errors import InvalidConfig
from attnkit.dsl import Tile, as_tile, full, valid_where, where
from attnkit.dsl.builder import fail
from attnkit.dsl.capture import user_code
from attnkit.dsl.hook_integers import kernel_integers
from attnkit.dsl.ir import Origin
from attnkit.targets import DType
from attnkit.traits.defaults import HookMembers
from attnkit.traits.inputs import Input
from attnkit.traits.widening import call_widened

Score = Callable[..., Any]
"""`(score, b, h, q_idx, kv_idx) -> score`."""
MaskFunction = Callable[..., Any]
"""`(b, h, q_idx, kv_idx) -> visible`."""
Reader = Callable[..., Any]
"""`(load, b, h, token, column) -> value`, where `load(token, column)` reads the tensor, and gives zero outside it."""
Writer = Callable[..., Any]
"""`(value, b, h, token, column) -> value`, applied to the output before it is stored."""

COORDINATES = ("q_len", "kv_len", "q_pos", "q_token", "kv_token")


class Mask:
    """A base class that gives a mask `&`, `|` and `~`. `Mask.of(function)` does so for a plain function."""

    __slots__ = ()

    @staticmethod
    def of(mask: MaskFunction | Mask) -> Mask:
        """The same mask, with operators."""
        return mask if isinstance(mask, Mask) else All((mask,))

    def __and__(self, other: MaskFunction | Mask) -> Mask:
        return All((*_members(self, All), *_members(other, All)))

    def __rand__(self, other: MaskFunction) -> Mask:
        return Mask.of(other) & self

    def __or__(self, other: MaskFunction | Mask) -> Mask:
        return AnyOf((*_members(self, AnyOf), *_members(other, AnyOf)))

    def __ror__(self, other: MaskFunction) -> Mask:
        return AnyOf((other, *_members(self, AnyOf)))

    def __invert__(self) -> Mask:
        return Not(self)

    def __bool__(self) -> bool:
        raise InvalidConfig("mask: `and`, `or` and `not` cannot combine masks. Write &, | and ~.")


def _as_tuple(masks: Iterable[MaskFunction | Mask]) -> tuple[MaskFunction | Mask, ...]:
    return tuple(masks)


@attrs.frozen
class All(Mask):
    """Visible where every member says so."""

    masks: tuple[MaskFunction | Mask, ...] = attrs.field(converter=_as_tuple)


@attrs.frozen
class AnyOf(Mask):
    """Visible where some member says so."""

    masks: tuple[MaskFunction | Mask, ...] = attrs.field(converter=_as_tuple)


@attrs.frozen
class Not(Mask):
    """Visible where the member hides."""

    mask: MaskFunction | Mask


def _members(mask: MaskFunction | Mask, kind: type[All | AnyOf]) -> tuple[MaskFunction | Mask, ...]:
    if not callable(mask) and not isinstance(mask, Mask):
        raise InvalidConfig(f"mask: a mask combines with masks and functions; got {mask!r}.")
    return mask.masks if isinstance(mask, kind) else (mask,)


def leaves(mask: MaskFunction | Mask | None) -> Iterator[MaskFunction]:
    """The functions that a combined mask is made of."""
    if isinstance(mask, All | AnyOf | Not):
        for member in (mask.mask,) if isinstance(mask, Not) else mask.masks:
            yield from leaves(member)
    elif callable(mask):
        yield mask


@attrs.frozen
class Stack:
    """Readers, each of which is given the one before as its `load`. A list of readers in a blueprint makes one."""

    readers: tuple[Reader, ...]

    @property
    def verbatim(self) -> bool:
        return all(HookMembers.of(reader).verbatim for reader in self.readers)

    @property
    def columns_per_element(self) -> int:
        return math.prod(HookMembers.of(reader).columns_per_element for reader in self.readers)

    @property
    def rounds_to(self) -> str | None:
        return HookMembers.of(self.readers[-1]).rounds_to

    def __call__(self, load: Callable[..., Any], b: Any, h: Any, token: Any, column: Any, *, site: Site) -> Any:
        def through(reader: Reader, below: Callable[..., Any], row: Any, place: Any) -> Any:
            if place is column or site.columns is None:
                return at_row(reader, below, row, place)
            within = (as_tile(place) >= 0) & (place < site.columns)
            with valid_where(lambda: within):
                return where(within, at_row(reader, below, row, where(within, place, 0)), 0)

        def at_row(reader: Reader, below: Callable[..., Any], row: Any, place: Any) -> Any:
            if row is token:
                return site.call(reader, below, b, h, token, as_tile(place))
            index, length = ("q_idx", site.q_len) if site.kv_idx is None else ("kv_idx", site.kv_len)
            inside = (as_tile(row) >= 0) & (row < length)
            row = where(inside, row, 0)
            with valid_where(lambda: inside):
                return where(inside, site.at(**{index: row}).call(reader, below, b, h, row, as_tile(place)), 0)

        for reader in self.readers:
            load = functools.partial(through, reader, load)
        return load(token, column)


def stacked(reader: Reader | None) -> tuple[Reader, ...]:
    """The readers that one is made of."""
    return () if reader is None else reader.readers if isinstance(reader, Stack) else (reader,)


def keywords(hook: Callable[..., Any]) -> dict[str, Input]:
    """A hook's keyword-only parameters, coordinates included. One that has `**` takes all of its `inputs`."""
    try:
        parameters = inspect.signature(getattr(hook, "forward", hook)).parameters.values()
    except ValueError:  # a builtin
        return {}
    described = HookMembers.of(hook).inputs
    bound = getattr(hook, "keywords", None) or {}  # functools.partial shows what it binds as keyword-only
    own = (p for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in bound)
    found = {p.name: described.get(p.name, Input(p.name, required=p.default is p.empty)) for p in own}
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        found |= {name: each for name, each in described.items() if isinstance(each, Input)}
    return found


def wrapper_members(hook: Callable[..., Any]) -> HookMembers:
    """Those of a hook that passes all its keywords on to this one."""
    return attrs.evolve(HookMembers.of(hook), inputs=keywords(hook))


def _check_arguments(function: Any, arguments: tuple[Any, ...], extra: Mapping[str, Any]) -> None:
    try:
        inspect.signature(function).bind(*arguments, **extra)
    except TypeError as error:
        code = getattr(function, "__code__", None)
        raise fail(
            f"this is called with {len(arguments)} positional arguments: {error}. "
            "Run-time inputs and further coordinates are keyword-only: write them after a `*`.",
            code and Origin(code.co_filename, code.co_firstlineno, code.co_qualname),
        ) from None


def inputs_taken_by(hook: Callable[..., Any]) -> dict[str, Input]:
    """The run-time inputs among a hook's keyword-only parameters."""
    return {name: each for name, each in keywords(hook).items() if name not in COORDINATES}


@attrs.frozen(kw_only=True, eq=False)
class Site:
    """The coordinates at which hooks are being traced, and the call's inputs."""

    b: Any
    h: Any
    q_len: Any
    kv_len: Any
    inputs: Mapping[str, Any]
    q_idx: Any = None
    kv_idx: Any = None
    columns: int | None = None
    """The head size of the tensor that is being read."""
    position: Callable[[Any, Any, Any], Any] | None = None
    """`position(side, b, index)` gives `q_token` or `kv_token`; they are the indices themselves if None."""

    def at(self, **coordinates: Any) -> Site:
        """The same site with some coordinates replaced."""
        return attrs.evolve(self, **coordinates)

    def call(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        """Call a hook with these arguments, and whatever it asks for by keyword."""
        if isinstance(hook, Stack):
            return hook(*arguments, site=self)
        traced = any(isinstance(argument, Tile) for argument in arguments)  # a dense reference gives tensors
        with kernel_integers() if traced else contextlib.nullcontext():
            extra = self._keywords(hook)
        try:
            with user_code():
                if not traced:
                    return hook(*arguments, **extra)
                return call_widened(hook, arguments, extra, queries=self._has("q_pos"), keys=self._has("kv_token"))
        except TypeError:
            _check_arguments(getattr(hook, "forward", hook), arguments, extra)
            raise

    def _keywords(self, hook: Callable[..., Any]) -> dict[str, Any]:
        extra = {}
        for name, wanted in keywords(hook).items():
            if name in COORDINATES:
                if wanted.required or self._has(name):
                    extra[name] = self._coordinate(name, hook)
            elif wanted.name in self.inputs:
                extra[name] = self.inputs[wanted.name]
        return extra

    def _has(self, name: str) -> bool:
        """Whether a coordinate means anything here. A reader of both queries and keys gives the others a default."""
        return name in ("q_len", "kv_len") or (self.kv_idx if name == "kv_token" else self.q_idx) is not None

    def _coordinate(self, name: str, hook: Callable[..., Any]) -> Any:
        if name in ("q_len", "kv_len"):
            return getattr(self, name)
        index = self.kv_idx if name == "kv_token" else self.q_idx
        if index is None:
            raise InvalidConfig(f"{hook!r} asks for {name}, which has no meaning for the tensor that it handles.")
        if name == "q_pos":
            return index + (self.kv_len - self.q_len)
        return self.position("key" if name == "kv_token" else "query", self.b, index) if self.position else index

    def visible(self, mask: MaskFunction | Mask | None) -> Tile:
        """Trace a mask here."""
        if isinstance(mask, Not):
            return ~self.visible(mask.mask)
        if mask is None or isinstance(mask, All | AnyOf):
            either = isinstance(mask, AnyOf)
            result = full(not either, DType.bool)
            for member in () if mask is None else mask.masks:
                # As with Python's `and` and `or`, a member's indices matter only where those before it leave doubt.
                with valid_where(functools.partial(operator.ne, result, either)):
                    result = result | self.visible(member) if either else result & self.visible(member)
            return result
        assert callable(mask)
        answer = self.call(mask, self.b, self.h, self.q_idx, self.kv_idx)
        if answer is None or as_tile(answer).dtype is not DType.bool:
            raise fail(f"the mask {mask!r} must return booleans, True for visible; it returned {answer!r}.")
        return as_tile(answer)
