"""Components by the `kind` that blueprint files call them, routines by name, and the plugins that add to both."""

from __future__ import annotations

import importlib
import re
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from attnkit._errors import InvalidConfig
from attnkit.runtime.process import fork_waits_for
from attnkit.traits.hooks import All, AnyOf, Not

T = TypeVar("T")

TRAITS = ("score", "mask", "state", "reader", "writer", "tile", "partitioner", "stage", "memory", "schedule", "batch")
PLUGIN_GROUP = "attnkit.plugins"

ROUTINES: dict[str, Any] = {}
_KINDS: dict[str, dict[str, Any]] = {trait: {} for trait in TRAITS}
_KINDS["mask"] |= {"all": All, "any": AnyOf, "not": Not}
_plugins_lock = fork_waits_for()
_plugins_sought = False


def register(trait: str, kind: str) -> Callable[[T], T]:
    """A decorator that lets blueprint files name a class or a function, as in `@register("score", "softcap")`."""
    if trait not in _KINDS:
        raise InvalidConfig(f"unknown trait {trait!r}. Use one of: {', '.join(TRAITS)}.")
    if not isinstance(kind, str) or not re.fullmatch(r"[\w.-]+", kind):
        raise InvalidConfig(f"a kind is made of letters, digits, '_', '.' and '-'; got {kind!r}.")

    def decorate(component: T) -> T:
        if not is_standard(component):
            load_standard_components()
        elif isinstance(component, type) and attrs.has(component):
            component.__setstate__ = restore  # type: ignore[attr-defined]
        # Running a definition again, as a notebook does, is the only way to change what a kind means.
        known = _KINDS[trait].get(kind.lower(), component)
        if full_name(known) != full_name(component):
            raise InvalidConfig(f"the {trait} kind {kind!r} is already {full_name(known)}. Choose another.")
        _KINDS[trait][kind.lower()] = component
        return component

    return decorate


def restore(component: Any, state: dict[str, Any]) -> None:
    """Unpickle a blueprint or a standard component. A field that is newer than the pickle takes its default."""
    for field in attrs.fields(type(component)):
        object.__setattr__(component, field.name, state.get(field.name, field.default))


def full_name(component: Any) -> str:
    """The module and name of a class or a function, or of an object's class."""
    named = component if hasattr(component, "__qualname__") else type(component)
    return f"{named.__module__}.{named.__qualname__}"


def is_standard(component: Any) -> bool:
    """Whether it ships with attnkit."""
    return full_name(component).startswith("attnkit.")


def load_standard_components() -> None:
    """Have the standard library register itself. It is found by name, as it sits above this package."""
    importlib.import_module("attnkit.components")


def load_plugins() -> None:
    """Import, once, the modules that installed packages list as plugins."""
    global _plugins_sought
    load_standard_components()
    with _plugins_lock:
        if _plugins_sought:
            return
        _plugins_sought = True
        from importlib.metadata import entry_points

        try:
            for entry in sorted(entry_points(group=PLUGIN_GROUP), key=lambda entry: entry.name):
                _load_plugin(entry.name, entry.load)
        except KeyboardInterrupt:
            _plugins_sought = False
            raise


def _load_plugin(name: str, load: Callable[[], object]) -> None:
    before = [(table, dict(table)) for table in (*_KINDS.values(), ROUTINES)]
    try:
        load()
    except (Exception, SystemExit) as error:
        for table, contents in before:
            table.update(contents)
            for added in table.keys() - contents.keys():
                del table[added]
        warnings.warn(f"the attnkit plugin {name!r} is skipped: {type(error).__name__}: {error}", stacklevel=2)


def kinds(trait: str) -> dict[str, Any]:
    """The registered components of a trait."""
    load_plugins()
    return _KINDS[trait]


def find_kind(trait: str, kind: str) -> Any:
    """The component of this kind, or None. Plugins may be slow to import, so they are consulted last."""
    load_standard_components()
    return _KINDS[trait].get(kind) or kinds(trait).get(kind)


def kind_of(trait: str, component: Any) -> str | None:
    """What files call a function, or an instance of a class."""
    return next((kind for kind, each in kinds(trait).items() if each is component or each is type(component)), None)
