"""The form that each field takes in a file, derived from its annotation. Reading, writing and the schema share it."""

from __future__ import annotations

import collections.abc
import dataclasses
import enum
import functools
import inspect
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

import attrs

from attnkit import traits
from attnkit.targets import DType

REQUIRED: Any = attrs.NOTHING
COMPUTED: Any = object()
"""The default of a field that a factory makes from the other fields."""

_HOOKS = ("score", "mask", "reader", "writer")
PROTOCOLS: dict[Any, str] = {
    traits.Mask: "mask",
    traits.RunningState: "state",
    traits.StageAttention: "stage",
    traits.GradientAttention: "stage",
    traits.Partitioner: "partitioner",
    traits.StageMemory: "memory",
    traits.Schedule: "schedule",
    traits.Batch: "batch",
    traits.TileAttention: "tile",
}
"""The trait of each. A tile attention's only method is one that most others have too, so it comes last."""


@attrs.frozen
class Scalar:
    """A boolean, whole number, number, text or dtype."""

    type: Any


@attrs.frozen
class Choice:
    """One of a few values, each with its spelling in a file."""

    options: tuple[tuple[Any, Any], ...]


@attrs.frozen
class Component:
    """A table whose `kind` names a registered component."""

    trait: str


@attrs.frozen
class Record:
    """A table of one class's fields."""

    type: Any
    omitted: tuple[str, ...] = ()


@attrs.frozen
class Items:
    """A list. A list of components may be written as its only table."""

    item: Form


@attrs.frozen
class Targets:
    """A table with an implementation for each target."""

    table: Record


@attrs.frozen
class Either:
    """The first of several forms that fits. With none, it is any scalar, or list of them."""

    forms: tuple[Form, ...] = ()


Form = Scalar | Choice | Component | Record | Items | Targets | Either
TOP_LEVEL: dict[Record, dict[str, Form]] = {}
"""The records whose keys may stand at the top of a file, with the forms that their annotations do not tell."""


@attrs.frozen
class Field:
    """One key of a table."""

    key: str
    attribute: str
    form: Form
    default: Any


def fields_of(owner: Any, trait: str | None = None, omitted: tuple[str, ...] = ()) -> dict[str, Field]:
    """The keys of a class's table. A registered function has none."""
    fields = _fields(owner, trait) if isinstance(owner, type) else ()
    return {field.key: field for field in fields if field.key not in omitted}


@functools.cache
def _fields(owner: type, trait: str | None) -> tuple[Field, ...]:
    special = next((forms for record, forms in TOP_LEVEL.items() if record.type is owner), {})
    return tuple(
        Field(key, attribute, special.get(key) or _form(hint, key, trait), default)
        for key, attribute, hint, default in _parameters(owner)
    )


def _parameters(owner: type) -> Iterator[tuple[str, str, Any, Any]]:
    default: Any
    if attrs.has(owner):
        for field in attrs.fields(owner):
            default = field.default
            if isinstance(default, attrs.Factory):  # type: ignore[arg-type]
                default = COMPUTED if default.takes_self else default.factory()
            if field.init:
                yield field.alias, field.name, _resolved(field.type, _declarer(owner, field.name)), default
    elif dataclasses.is_dataclass(owner):
        for each in dataclasses.fields(owner):
            default = each.default if each.default_factory is dataclasses.MISSING else each.default_factory()
            if each.init:
                hint = _resolved(each.type, _declarer(owner, each.name))
                yield each.name, each.name, hint, REQUIRED if default is dataclasses.MISSING else default
    else:
        for name, parameter in inspect.signature(owner).parameters.items():
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                default = REQUIRED if parameter.default is parameter.empty else parameter.default
                yield name, name, _resolved(parameter.annotation, owner), default


def _declarer(owner: type, name: str) -> type:
    return next((base for base in owner.__mro__ if name in inspect.get_annotations(base)), owner)


def _resolved(annotation: Any, declarer: type) -> Any:
    """An annotation's value. One that names something imported only for type checkers says nothing here."""
    holder = types.SimpleNamespace(__annotations__={"hint": annotation})
    try:
        return typing.get_type_hints(holder, getattr(sys.modules.get(declarer.__module__), "__dict__", {}))["hint"]
    except NameError:
        return Any


def _form(hint: Any, key: str, trait: str | None) -> Form:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return Choice(tuple((each, each) for each in arguments if each is not None))
    if origin is collections.abc.Callable:
        # Every hook has the same annotation, so the field's name says which it is; a wrapper wraps its own trait.
        return Component(next((hook for hook in _HOOKS if key.removesuffix("s").endswith(hook)), trait or "score"))
    if origin in (typing.Union, types.UnionType, tuple, collections.abc.Sequence):
        members = (each for each in arguments if each is not type(None) and each is not Ellipsis)
        forms = tuple(dict.fromkeys(_form(each, key, trait) for each in members))
        if Component("mask") in forms:
            forms = tuple(form for form in forms if not isinstance(form, Component) or form.trait == "mask")
        inner = forms[0] if len(forms) == 1 else Either(forms)
        return inner if origin in (typing.Union, types.UnionType) else Items(inner)
    if hint in (bool, int, float, str, DType):
        return Scalar(hint)
    if isinstance(hint, type):
        if hint in PROTOCOLS:
            return Component(PROTOCOLS[hint])
        if issubclass(hint, enum.Enum):
            return Choice(tuple((each.name.lower(), each) for each in hint))
        if attrs.has(hint) or dataclasses.is_dataclass(hint):
            return Record(hint)
    return Either()


def describe(form: Form) -> str:
    """What a form takes, as it reads after "expected"."""
    match form:
        case Scalar():
            words = {bool: "true or false", int: "a whole number", float: "a number", str: "text", DType: "a dtype"}
            return words[form.type]
        case Choice():
            return " or ".join(f'"{each}"' if isinstance(each, str) else str(each).lower() for each, _ in form.options)
        case Component():
            return f"a {form.trait} table"
        case Items(Component(trait)):
            return f"a list of {trait} tables"
        case Items():
            return f"a list, each {describe(form.item)}"
        case Either():
            return " or ".join(map(describe, form.forms)) or "a number, text, a boolean or a list"
    return "a table"
