"""Watches what a blueprint's components can see, so that a call notices any change."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from typing import Any, NamedTuple

import attrs
import torch

from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import Implementation, hooks_of, row_program_of
from attnkit.ops.captures.fingerprint import Walk
from attnkit.ops.recent import Recent

_HOW = frozenset({*attrs.fields_dict(Implementation), "target", "tuned"})


class Snapshot(NamedTuple):
    """What the hooks see at one moment."""

    key: Hashable
    """Equal where the hooks trace alike, unless it is `opaque`. It holds no tensor."""
    tensors: list[torch.Tensor]
    """Those that they can reach, in an order that the key fixes."""
    fixed: Hashable | None = None
    """The part of the key that tracing the hooks would not show. None if they need no trace."""
    opaque: bool = False
    """Whether they can read something that cannot be watched."""


class Hooks:
    """Watches a blueprint, or any one component, function or module."""

    def __init__(self, blueprint: Any) -> None:
        self.blueprint = blueprint
        every: list[Any] = []
        self.row_program = row_program_of(blueprint) if isinstance(blueprint, Blueprint) else None
        if isinstance(blueprint, Blueprint):
            every = [*hooks_of(blueprint), blueprint.state, *(x for each in blueprint.statistics for x in each.hooks)]
        self.modules = list(dict.fromkeys(each for each in every if isinstance(each, torch.nn.Module)))
        self.graph_states: Recent[Any] = Recent(64)
        """What compiled graphs know of these hooks. It lives as long as they do."""
        self.derived: Recent[Any] = Recent(64)
        """What calls have worked out from the blueprint alone."""
        self._mathematics: list[Any] = []
        self._implementation: list[Any] = []
        structure = Walk()
        self._separate(blueprint, structure, self._mathematics)
        # A frozenset remembers its hash.
        self._structure = frozenset([tuple(structure.tokens)])
        self._constant = None if self._mathematics or self._implementation else Snapshot(self._structure, [])

    def _separate(self, hook: Any, structure: Walk, watched: list[Any]) -> None:
        """Walk attnkit's own frozen components once, and keep the rest for each call."""
        if (parts := parts_of(hook)) is not None:
            structure.tokens += (type(hook), len(parts))
            for name, part in parts.items():
                how = type(hook) is Blueprint and name in _HOW
                self._separate(part, structure, self._implementation if how else watched)
        elif hook is None or type(hook) in (bool, int, float, str) or isinstance(hook, enum.Enum):
            structure.visit(hook)
        else:
            structure.tokens.append(Hooks)
            watched.append(hook)

    def snapshot(self, walk: Walk | None = None) -> Snapshot:
        """Look at everything that the hooks can see, with a new walk unless one is given."""
        if self._constant is not None:
            return self._constant
        walk = walk or Walk()
        walk.tokens += (self._structure, torch.get_default_dtype())
        for component in self._implementation:
            walk.visit(component)
        fixed, walk.opaque = tuple(walk.tokens), False
        for hook in self._mathematics:
            (walk.call if isinstance(hook, torch.nn.Module) and hook is not self._state else walk.visit)(hook)
        return Snapshot(tuple(walk.tokens), walk.tensors, fixed, walk.opaque)

    @property
    def _state(self) -> Any:
        """A module that serves as the state is not called, but has methods that are."""
        return self.blueprint.state if isinstance(self.blueprint, Blueprint) and self.row_program is None else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Hooks, (self.blueprint,)


def parts_of(value: Any) -> dict[Any, Any] | None:
    """The members of a tuple, or the fields of one of attnkit's own frozen classes. None for anything else."""
    kind = type(value)
    if kind is tuple:
        return dict(enumerate(value))
    if attrs.has(kind) and kind.__module__.startswith("attnkit."):
        return {field.alias: getattr(value, field.name) for field in attrs.fields(kind)}
    return None


def replaced(value: Any, replacements: dict[int, Any]) -> Any:
    """A blueprint, or a part of one, with other components in place of those that have these ids."""
    if (parts := parts_of(value)) is None:
        return replacements.get(id(value), value)
    new = {name: replaced(part, replacements) for name, part in parts.items()}
    if all(new[name] is part for name, part in parts.items()):
        return value
    return tuple(new.values()) if type(value) is tuple else type(value)(**new)
