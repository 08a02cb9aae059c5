"""What to compute and, optionally, how."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import attrs

from attnkit._errors import InvalidConfig, Unavailable
from attnkit.blueprint import files
from attnkit.blueprint.forms import TOP_LEVEL, Component, Items, Record, Targets
from attnkit.blueprint.limits import few_masks, few_readers, few_scores
from attnkit.blueprint.registry import restore
from attnkit.targets import DType, get_target, target_names
from attnkit.traits import (
    Batch,
    GradientAttention,
    Input,
    Mask,
    MaskFunction,
    Partitioner,
    Precision,
    Reader,
    RunningState,
    Schedule,
    Score,
    Signature,
    StageAttention,
    StageMemory,
    StateMembers,
    TileAttention,
    Tiling,
    Writer,
)
from attnkit.traits.hooks import All, AnyOf, Not, Stack, inputs_taken_by, leaves, stacked
from attnkit.traits.messages import brief
from attnkit.traits.row import RowProgram, Statistic, coordinates_taken_by, named_statistics

T = TypeVar("T")

READERS = ("query_reader", "key_reader", "value_reader")


def _satisfies(trait: Any, *others: Any) -> Callable[[object, attrs.Attribute[Any], object], None]:
    def validate(_: object, field: attrs.Attribute[Any], value: object) -> None:
        if isinstance(value, type):
            raise InvalidConfig(f"{field.name}: got the class {value.__name__}. Write {value.__name__}().")
        if value is not None and not isinstance(value, (trait, *others)):
            raise InvalidConfig(f"{field.name}: {value!r} is not a {trait.__name__}.")

    return validate


def _is_state(owner: object, field: attrs.Attribute[Any], value: object) -> None:
    if isinstance(value, type | Mask | RunningState) or not callable(value):
        _satisfies(RunningState)(owner, field, value)
    else:
        coordinates_taken_by(value)


def _one_level(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if value is not None and (type(value) is not Implementation or value.backward is not None):
        raise InvalidConfig(f"backward: expected an Implementation with no backward of its own; got {value!r}.")


def overlay(top: T, bottom: T) -> T:
    """`top`, with what it leaves as None taken from `bottom`. Tilings and precisions merge field by field."""
    if top is None or bottom is None:
        return bottom if top is None else top
    if type(top) is type(bottom) and type(top).__module__ in (Tiling.__module__, __name__):
        fields: Iterable[attrs.Attribute[Any]] = attrs.fields(type(top))  # type: ignore[arg-type]
        return type(top)(**{f.name: overlay(getattr(top, f.name), getattr(bottom, f.name)) for f in fields})
    return top


@attrs.frozen(kw_only=True)
class Implementation:
    """How to compute. What is left as None is inferred for the target; what is set is used or refused."""

    routine: str | None = attrs.field(default=None, validator=_satisfies(str))
    """The name of the routine that infers the rest."""
    tile: TileAttention | None = attrs.field(default=None, validator=_satisfies(TileAttention))
    partitioner: Partitioner | None = attrs.field(default=None, validator=_satisfies(Partitioner))
    stage: StageAttention | GradientAttention | None = attrs.field(
        default=None, validator=_satisfies(StageAttention, GradientAttention)
    )
    tiling: Tiling | None = attrs.field(default=None, validator=_satisfies(Tiling))
    precision: Precision | None = attrs.field(default=None, validator=_satisfies(Precision))
    memory: StageMemory | None = attrs.field(default=None, validator=_satisfies(StageMemory))
    schedule: Schedule | None = attrs.field(default=None, validator=_satisfies(Schedule))
    batch: Batch | None = attrs.field(default=None, validator=_satisfies(Batch))
    backward: Implementation | None = attrs.field(default=None, validator=_one_level)
    """What the backward pass forces. It inherits the kind of partitioner, `tile`, `precision` and `routine`."""


def _scores(value: Score | Iterable[Score] | None) -> tuple[Score, ...]:
    return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)  # type: ignore[return-value]


def _mask(value: MaskFunction | Mask | Iterable[MaskFunction | Mask] | None) -> MaskFunction | Mask | None:
    if isinstance(value, list | tuple):
        return None if not value else value[0] if len(value) == 1 else All(value)
    return value  # type: ignore[return-value]


def _reader(value: Reader | Iterable[Reader] | None) -> Reader | None:
    if isinstance(value, list | tuple):
        readers = tuple(member for each in value for member in stacked(each))
        return None if not readers else readers[0] if len(readers) == 1 else Stack(readers)
    return value  # type: ignore[return-value]


def _target_name(name: str) -> str:
    # Looking up "cpu" loads LLVM to ask about the host, which a name that is already right does not need.
    return name if name in target_names() else get_target(name).name


def _targets(value: Mapping[str, Implementation] | Iterable[tuple[str, Implementation]]) -> tuple[Any, ...]:
    tables = {_target_name(name): table for name, table in dict(value).items()}
    for name, table in tables.items():
        if not isinstance(table, Implementation):
            raise InvalidConfig(f"target.{name}: expected an Implementation; got {table!r}.")
    return tuple(sorted(tables.items()))


def _dtype(value: object) -> DType:
    return DType.of(value)


def _only_speed(_: object, field: attrs.Attribute[Any], value: Implementation) -> None:
    if type(value) is not Implementation or value.routine or value.precision or value.backward:
        raise InvalidConfig("choices: expected no routine, precision or backward. Force those in the target's table.")


@attrs.frozen(kw_only=True)
class Tuned:
    """What tuning found for one kind of call. It is a preference: a call that it does not fit is inferred as usual."""

    target: str = attrs.field(converter=_target_name)
    dtype: DType = attrs.field(converter=_dtype)
    head_dim: int
    value_dim: int
    kv_dtype: str | None = None
    """The torch dtype of quantised keys."""
    decoding: bool = False
    note: str | None = None
    choices: Implementation = attrs.field(default=Implementation(), validator=_only_speed)

    @staticmethod
    def of(target: str, signature: Signature) -> Tuned:
        """The kind of a call, with no choices."""
        return Tuned(
            target=target,
            dtype=signature.dtype,
            head_dim=signature.head_dim,
            value_dim=signature.value_dim,
            kv_dtype=signature.key.format if signature.key else None,
            decoding=signature.few_queries,
        )

    def serves(self, target: str, signature: Signature) -> bool:
        """Whether a call is of this kind."""
        return attrs.evolve(self, note=None, choices=Implementation()) == Tuned.of(target, signature)


def _tuned(tables: Iterable[Tuned]) -> tuple[Tuned, ...]:
    return tuple(tables)


@attrs.frozen(kw_only=True)
class Blueprint(Implementation):
    """An attention variant. Its fields from `Implementation` apply to every target, and `target` overrides them.

    It is immutable. Run it with `Attention(blueprint)`, and change a copy with `attrs.evolve`.
    """

    score: tuple[Score, ...] = attrs.field(default=(), converter=_scores, validator=few_scores)
    """Applied in order, to the scaled score."""
    mask: MaskFunction | Mask | None = attrs.field(default=None, converter=_mask, validator=few_masks)
    """True where a key is visible. Given a list, a key must pass them all."""
    state: RunningState | RowProgram | None = attrs.field(default=None, validator=_is_state)
    """A running state or a row program; softmax, if None."""
    scale: float | None = None
    """One over the square root of the head size, if None."""
    dropout: float = 0.0
    """The probability of dropping a weight, in training."""
    deterministic: bool = attrs.field(default=False, validator=_satisfies(bool))
    """Whether gradients must be the same, bit for bit, in every run."""
    query_reader: Reader | None = attrs.field(default=None, converter=_reader, validator=few_readers)
    """A list of readers stacks: each is given the one before as its `load`. So it is for keys and values."""
    key_reader: Reader | None = attrs.field(default=None, converter=_reader, validator=few_readers)
    value_reader: Reader | None = attrs.field(default=None, converter=_reader, validator=few_readers)
    writer: Writer | None = None
    """Applied to each element of the output, before it is stored."""
    statistics: tuple[Statistic, ...] = attrs.field(default=(), converter=named_statistics)
    """What `return_statistics` gives. Given as a mapping from names to `RowSum`, `RowMax` and `KeySum`."""
    target: tuple[tuple[str, Implementation], ...] = attrs.field(default=(), converter=_targets)
    """Given as a mapping from a target's name."""
    tuned: tuple[Tuned, ...] = attrs.field(
        default=(), converter=_tuned, validator=attrs.validators.deep_iterable(_satisfies(Tuned))
    )
    """What `attnkit tune` found. Whatever is forced comes first."""
    name: str | None = attrs.field(default=None, validator=_satisfies(str))
    _source: str | None = attrs.field(default=None, eq=False, repr=False, alias="_source")
    """The file that it came from, for errors."""

    def __attrs_post_init__(self) -> None:
        hooks = [("score", each) for each in self.score]
        hooks += [(name, getattr(self, name)) for name in ("mask", "writer")]
        hooks += [(name, each) for name in READERS for each in stacked(getattr(self, name))]
        for name, hook in hooks:
            if isinstance(hook, type):
                raise InvalidConfig(f"{name}: got the class {hook.__name__}. Write {hook.__name__}().")
            if (hook is not None or name == "score") and not callable(hook) and not isinstance(hook, Mask):
                raise InvalidConfig(f"{name}: expected a component or a function; got {hook!r}.")
        if self.scale is not None and (
            type(self.scale) not in (int, float) or not abs(self.scale) <= sys.float_info.max
        ):
            raise InvalidConfig(f"scale: expected a finite number; got {brief(self.scale)}.")
        if type(self.dropout) not in (int, float) or not 0 <= self.dropout <= 1:
            raise InvalidConfig(f"dropout: expected a probability from 0 to 1; got {brief(self.dropout)}.")

    def reader(self, role: str, signature: Signature) -> Reader | None:
        """What a call's kernels apply to the "query", "key" or "value". It is None for one that is read ahead."""
        readers = {"query": self.query_reader, "key": self.key_reader, "value": self.value_reader}
        return None if role in signature.read_ahead else readers[role]

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    __setstate__ = restore

    @staticmethod
    def load(source: str | os.PathLike[str], /) -> Blueprint:
        """Read a TOML or JSON file, or a preset by its name. Nothing that the file names is imported or run."""
        loaded: Blueprint = files.load(BLUEPRINT, source)
        return loaded

    def save(self, path: str | os.PathLike[str], /) -> None:
        """Write a .toml or .json file that loads as an equal blueprint. Every component must be registered."""
        files.save(BLUEPRINT, self, path)


BLUEPRINT, IMPLEMENTATION = Record(Blueprint, ("_source",)), Record(Implementation)
TOP_LEVEL[BLUEPRINT] = TOP_LEVEL[IMPLEMENTATION] = {
    "backward": Record(Implementation, ("backward",)),
    "mask": Items(Component("mask")),
    "target": Targets(IMPLEMENTATION),
    "state": Component("state"),
    **dict.fromkeys(READERS, Items(Component("reader"))),
}


def hooks_of(blueprint: Blueprint) -> Iterator[Callable[..., Any]]:
    """Every score, mask, reader and writer."""
    yield from blueprint.score
    yield from leaves(blueprint.mask)
    yield from (each for name in READERS for each in stacked(getattr(blueprint, name)))
    if blueprint.writer is not None:
        yield blueprint.writer


def with_hooks_wrapped(blueprint: Blueprint, wrap: Callable[[Any, str], Any]) -> Blueprint:
    """The same blueprint, with `wrap(hook, the name of its field)` in place of each of those."""

    def wrapped(part: Any, field: str) -> Any:
        if isinstance(part, All | AnyOf):
            return type(part)(wrapped(each, field) for each in part.masks)
        return Not(wrapped(part.mask, field)) if isinstance(part, Not) else None if part is None else wrap(part, field)

    fields: dict[str, Any] = {name: wrapped(getattr(blueprint, name), name) for name in ("mask", "writer")}
    fields |= {name: [wrap(each, name) for each in stacked(getattr(blueprint, name))] for name in READERS}
    return attrs.evolve(blueprint, score=[wrap(each, "score") for each in blueprint.score], **fields)


def row_program_of(blueprint: Blueprint) -> RowProgram | None:
    """Its state, if that is a function of the whole row."""
    state = blueprint.state
    return None if state is None or isinstance(state, RunningState) else state


def running_state_of(blueprint: Blueprint) -> RunningState | None:
    """Its state, for kernels that take one pass."""
    if blueprint.state is None or isinstance(blueprint.state, RunningState):
        return blueprint.state
    raise Unavailable("state: this takes a running state, such as a Normaliser, and not a row program.")


def has_lse(blueprint: Blueprint) -> bool:
    """Whether its state says that it has an LSE."""
    return blueprint.state is None or (isinstance(blueprint.state, RunningState) and blueprint.state.has_lse)


def inputs_of(blueprint: Blueprint) -> dict[str, Input]:
    """The run-time inputs that a blueprint takes, by name."""
    program = row_program_of(blueprint)
    hooks = [*hooks_of(blueprint), *([] if program is None else [program])]
    wanted = [each for hook in hooks for each in inputs_taken_by(hook).values()]
    of_statistics = (x for each in blueprint.statistics for hook in each.hooks for x in inputs_taken_by(hook).values())
    wanted += [attrs.evolve(each, required=False) for each in of_statistics]
    found: dict[str, Input] = {}
    for each in [*wanted, *StateMembers.of(blueprint.state if program is None else None).inputs.values()]:
        known = found.setdefault(each.name, each)
        if known.dims != each.dims and None not in (known.dims, each.dims):
            raise InvalidConfig(f"two components take the input {each.name!r}, in different shapes. Rename one.")
        found[each.name] = attrs.evolve(each if each.dims else known, required=known.required or each.required)
    return found


def forced_for(blueprint: Blueprint, target: str) -> Implementation:
    """What a blueprint forces on a target."""
    common = Implementation(**{name: getattr(blueprint, name) for name in attrs.fields_dict(Implementation)})
    return overlay(dict(blueprint.target).get(target, Implementation()), common)
