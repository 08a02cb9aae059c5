"""A blueprint's kernels for one signature on one executor, traced and loaded once."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import attrs
import torch

from attnkit.blueprint import Blueprint, Config
from attnkit.blueprint.backward import differentiable, expand_backward
from attnkit.blueprint.blueprint import running_state_of
from attnkit.blueprint.expansion import expand, expand_beside
from attnkit.blueprint.registry import is_standard
from attnkit.blueprint.selection import selection_key
from attnkit.components import Softmax
from attnkit.components.kernels.backward.kernel import backward_passes
from attnkit.components.kernels.common.pairs import fetches_of_score, stageable_pairs
from attnkit.components.kernels.common.passes import KernelPass, Kind, kernels_of, outputs_of
from attnkit.components.kernels.forward.kernel import forward_passes
from attnkit.components.kernels.ranking.kernel import ranking_passes
from attnkit.ops.call.call import Call
from attnkit.ops.call.short_jobs import with_band
from attnkit.ops.captures.hooks import Snapshot
from attnkit.ops.captures.tensors import Captures
from attnkit.ops.modes import choose_executor
from attnkit.ops.plan.alignment import compares_indices
from attnkit.ops.plan.hook_trace import Setting
from attnkit.ops.plan.launches import Runnable
from attnkit.ops.recent import Recent
from attnkit.runtime.executor import Executor
from attnkit.traits import StateMembers


class Traced:
    """The traced kernels. It keeps no hook, and so no model, alive: each later trace is given the blueprint."""

    def __init__(self, blueprint: Blueprint, captured: list[torch.Tensor], setting: Setting) -> None:
        config, self.captures = expand(blueprint, setting.target, setting.signature), Captures(setting.device)
        with self.captures.tracing(captured, only_hooks=True, forward=True):
            pairs, signature = stageable_pairs(blueprint, config.request), with_band(blueprint, config.request)
            fetches, fewest = fetches_of_score(blueprint, config.request)
        signature = attrs.evolve(signature, pairs=pairs, fetches=fetches, fewest_fetches=fewest)
        if signature != setting.signature:
            config = expand(blueprint, setting.target, signature)
        self.request, self.has_lse = config.request, config.state.has_lse
        self.ordered, self.tallies = StateMembers.of(config.state).ordered, StateMembers.of(config.state).tallies
        with self.captures.tracing(captured, only_hooks=is_standard(config.state), forward=True):
            self.passes = self._trace_forward(config)
            self.unaligned = compares_indices(config)
            """The name of a hook to warn of, once, if lengths ever differ."""
        self.saved = outputs_of(kernels_of(self.passes), Kind.SAVED)
        """What the forward pass keeps for the backward."""
        self._config = attrs.evolve(config, blueprint=Blueprint(), state=Softmax())

    def config(self, blueprint: Blueprint) -> Config:
        """The config of a blueprint that traces as the first one did."""
        return attrs.evolve(self._config, blueprint=blueprint, state=running_state_of(blueprint) or self._config.state)

    def _trace_forward(self, config: Config) -> list[KernelPass]:
        if config.request.signature.ranked_heads:
            return ranking_passes(config)
        return forward_passes(config, expand_beside(config))

    def backward_passes(
        self, blueprint: Blueprint, captured: Sequence[torch.Tensor], wanted: frozenset[str], deterministic: bool
    ) -> list[KernelPass]:
        """Those that find the gradients of these tensors."""
        config = self.config(blueprint)
        differentiable(config)
        saved = [each.subject for name, each in self.saved.items() if name != "attended"]
        passes = functools.partial(expand_backward, config, wanted, deterministic)
        with self.captures.tracing(list(captured), only_hooks=is_standard(config.state)):
            return backward_passes(config, saved, wanted, deterministic, passes)


class Specialised(Traced):
    """The same, ready to run."""

    hooks_key: Hashable = None
    """What its hooks traced to."""

    def __init__(
        self, blueprint: Blueprint, captured: list[torch.Tensor], call: Call, executor: Executor, device: torch.device
    ) -> None:
        super().__init__(blueprint, captured, Setting(call.signature, executor.target, device))
        self.forward = Runnable(kernels_of(self.passes), executor, call, device)
        self._backward: Recent[Runnable] = Recent(64)

    def backward(
        self,
        blueprint: Blueprint,
        captured: Sequence[torch.Tensor],
        wanted: frozenset[str],
        deterministic: bool,
        call: Call | None = None,
    ) -> Runnable:
        """Find or build a backward pass. If it could not serve `call`, that is refused now."""
        device, known = self.captures.device, self._backward.get((wanted, deterministic))
        if known is None:
            kernels = kernels_of(self.backward_passes(blueprint, captured, wanted, deterministic))
            return self._backward.keep((wanted, deterministic), Runnable(kernels, self.forward.executor, call, device))
        if call is not None:
            known.check_size(call, device)
        return known


_KNOWN: Recent[Specialised] = Recent(512)


def specialise(
    blueprint: Blueprint, seen: Snapshot, call: Call, device: torch.device, kind: type[Specialised] = Specialised
) -> Specialised:
    """Find or build the kernels of hooks that have been identified. None is compiled for a call that is too large."""
    executor = choose_executor(device)
    key = seen.key, call.signature, executor, selection_key(), kind
    if (known := _KNOWN.get(key)) is None:
        known = kind(blueprint, seen.tensors, call, executor, device)
        known.hooks_key = seen.key
    return _KNOWN.keep(key, known)
