"""Makes a blueprint serve some of the sequences and heads of a call, while its hooks see the indices of the whole."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
from torch import Tensor

from attnkit import dsl
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import inputs_of, with_hooks_wrapped
from attnkit.components import Softmax
from attnkit.components.state.wrapped import Wrapped
from attnkit.traits import CallSizes, HookMembers, Input, Rows, Shapes, StateMembers
from attnkit.traits.hooks import keywords

_FIRSTS = {name: Input(f"first_of_{name}") for name in ("batch", "heads", "kv_heads")}
_DECLARED = {each.name: each for each in _FIRSTS.values()}


class Share(NamedTuple):
    """One of several equal parts of a dimension."""

    place: int = 0
    parts: int = 1


@attrs.frozen
class Shard:
    """The part of a call that one rank computes."""

    batch: Share
    heads: Share
    kv_heads: Share

    def firsts(self, q: Tensor, k: Tensor) -> dict[str, int]:
        """The inputs that say where these local tensors start."""
        sizes = {"batch": q.shape[0], "heads": q.shape[1], "kv_heads": k.shape[1]}
        return {_FIRSTS[name].name: size * getattr(self, name).place for name, size in sizes.items()}

    def placed(self, blueprint: Blueprint) -> Blueprint:
        """The blueprint that takes those inputs. Any other that is declared over batch or heads is the shard's own."""
        dims = tuple((name, each.dims) for name, each in inputs_of(blueprint).items() if each.dims)
        view = _Whole(self, "heads", dims)
        of_keys = dict.fromkeys(("key_reader", "value_reader"), _Whole(self, "kv_heads", dims))
        placed = with_hooks_wrapped(blueprint, lambda hook, field: _Hook(hook, of_keys.get(field, view)))
        state: Any = _State(blueprint.state or Softmax(), view)
        return attrs.evolve(placed, state=state)


@attrs.frozen
class _Whole:
    """Turns what a kernel knows of its shard into what a component expects of the whole call."""

    shard: Shard
    heads: str
    """Which heads the component's `h` counts."""
    dims: tuple[tuple[str, tuple[str, ...]], ...]
    """Those of the inputs that declare theirs."""

    def indices(self, b: Any, h: Any, inputs: Mapping[str, Any]) -> tuple[Any, Any]:
        return b + _first("batch", inputs), h + _first(self.heads, inputs)

    def input(self, name: str, tensor: Any, inputs: Mapping[str, Any]) -> Any:
        dims = dict(self.dims).get(name, ())
        parts = [getattr(self.shard, dim, Share()).parts for dim in dims]
        if max(parts, default=1) == 1:
            return tensor

        def own(index: dsl.Tile, dim: str, size: Any) -> dsl.Tile:
            """What lies on another rank is out of range."""
            return dsl.where(index < _first(dim, inputs), size, index - _first(dim, inputs))

        def read(at: Any) -> dsl.Tile:
            places = zip(at, dims, tensor.shape, parts, strict=True)
            return tensor[tuple(own(index, dim, size) if count > 1 else index for index, dim, size, count in places)]

        return tensor._resized([size * count for size, count in zip(tensor.shape, parts, strict=True)], read)

    def shapes(self, input_shapes: Callable[[CallSizes], Shapes] | None) -> Callable[[CallSizes], Shapes] | None:
        if input_shapes is None:
            return None
        parts = {"batch": self.shard.batch.parts, "heads": getattr(self.shard, self.heads).parts}
        return lambda sizes: input_shapes({name: size and size * parts.get(name, 1) for name, size in sizes.items()})


def _first(dim: str, inputs: Mapping[str, Any]) -> dsl.Tile:
    return dsl.nonnegative(inputs[_FIRSTS[dim].name])


@attrs.frozen
class _Hook:
    hook: Any
    whole: _Whole

    @property
    def members(self) -> HookMembers:
        own = HookMembers.of(self.hook)
        return attrs.evolve(
            own, inputs=keywords(self.hook) | _DECLARED, input_shapes=self.whole.shapes(own.input_shapes)
        )

    def __call__(self, *arguments: Any, **given: Any) -> Any:
        *before, b, h, row, column = arguments
        wanted = keywords(self.hook)
        named = {key: self.whole.input(wanted[key].name, x, given) for key, x in given.items() if key in wanted}
        return self.hook(*before, *self.whole.indices(b, h, given), row, column, **named)


@attrs.frozen
class _State(Wrapped):
    whole: _Whole

    @property
    def ordered(self) -> bool:
        return self.members.ordered

    @property
    def members(self) -> StateMembers:
        own = StateMembers.of(self.state)
        return attrs.evolve(own, inputs={**own.inputs, **_DECLARED}, input_shapes=self.whole.shapes(own.input_shapes))

    def seen(self, rows: Rows) -> Rows:
        site, whole = rows.site, self.whole
        b, h = whole.indices(site.b, site.h, site.inputs)
        own = [each.name for each in StateMembers.of(self.state).inputs.values() if each.name in site.inputs]
        inputs = {name: whole.input(name, site.inputs[name], site.inputs) for name in own}
        return attrs.evolve(rows, site=site.at(b=b, h=h, inputs=inputs))
