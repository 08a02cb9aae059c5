"""What a graph knows of an attention's hooks. It names them by a string, because it cannot hold Python functions."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import torch

from attnkit._errors import AttnkitError, TraceError, Unavailable
from attnkit.blueprint.selection import selection_key
from attnkit.ops.captures.hooks import Hooks, Snapshot
from attnkit.ops.modes import override
from attnkit.ops.plan.hook_trace import Setting, identify
from attnkit.ops.watchers import Named


class HookState:
    """One state of what hooks see, and of where kernels run. It lives as long as any hooks that were seen in it.

    Dynamo guards on its name, so a changed constant compiles a new graph, while layers that are alike share one.
    """

    def __init__(self, seen: Snapshot) -> None:
        self.name, self.executor, self._selection = STATES.add(self), override.get(), selection_key()
        self._key, self._count = seen.key, len(seen.tensors)
        self._traces: dict[Setting, Hashable] = {}
        """What the hooks traced to, for each kind of call that has been recorded."""
        self.holders: weakref.WeakSet[Hooks] = weakref.WeakSet()
        self.recorded: dict[Hashable, Any] = {}
        """What graphs have been told of those calls."""

    def is_ambient(self) -> bool:
        """Whether calls are now sent where they were."""
        return self.executor is override.get() and self._selection == selection_key()

    def fits(self, hooks: Hooks, seen: Snapshot) -> bool:
        """Whether hooks that see this are in this state. Its holders may change what they never read."""
        if seen.key != self._key and not (self._traces and hooks in self.holders and len(seen.tensors) == self._count):
            return False
        try:
            return all(identify(hooks.blueprint, seen, where).key == key for where, key in tuple(self._traces.items()))
        except AttnkitError:  # they no longer serve such a call
            return False

    def holder(self) -> Hooks:
        """Any hooks that are still in this state."""
        for hooks in list(self.holders):
            if self.fits(hooks, hooks.snapshot()):
                return hooks
        raise Unavailable(
            "a compiled graph needs a new kernel, but what its attention's functions capture has changed since the "
            "call began. Change captured values between steps, or pass them in `inputs`."
        )

    def narrow_to(self, hooks: Hooks, setting: Setting, reachable: int) -> Snapshot:
        """From now on, hooks are in this state only if they trace as these do in this setting.

        The graph has so many `reachable` tensors to give them.
        """
        seen = identify(hooks.blueprint, hooks.snapshot(), setting)
        self._traces[setting] = seen.key
        if len(seen.tensors) > reachable:
            raise TraceError(
                "a hook gets a tensor from a cache or a library's own state, where a compiled graph cannot look for "
                "it. Capture the tensor directly, or pass it in `inputs` to a keyword-only parameter."
            )
        return seen


STATES: Named[HookState] = Named()


def observe(hooks: Hooks) -> tuple[HookState, list[torch.Tensor]]:
    """The hooks' present state, and the tensors that they can reach."""
    seen, own = hooks.snapshot(), hooks.graph_states

    def first_fit(states: Any) -> HookState | None:
        return next((each for each in states if each.is_ambient() and each.fits(hooks, seen)), None)

    state = first_fit(reversed([*own.values()]))
    if state is None:
        state = first_fit(each for each in STATES.values() if each.name not in own) or HookState(seen)
        state.holders.add(hooks)
        own.keep(state.name, state)
    return state, seen.tensors
