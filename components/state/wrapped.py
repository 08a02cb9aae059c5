"""The base of states that change a part of what another does."""

from collections.abc import Callable
from typing import Any

import attrs

from attnkit.traits import Rows, StateMembers


def _forwarded(method: str) -> Callable[..., Any]:
    return lambda self, rows, *arguments: getattr(self.state, method)(self.seen(rows), *arguments)


@attrs.frozen
class Wrapped:
    """Does all that `state` does."""

    state: Any

    @property
    def has_lse(self) -> bool:
        return self.state.has_lse

    @property
    def members(self) -> StateMembers:
        return StateMembers.of(self.state)

    def seen(self, rows: Rows) -> Rows:
        """The rows as `state` is given them."""
        return rows

    init, observe, weights, merge, finish = map(_forwarded, ("init", "observe", "weights", "merge", "finish"))
    prepare_gradient, recompute = map(_forwarded, ("prepare_gradient", "recompute"))
