"""One call of attention in a graph: what is fixed when it is recorded, and its plans once it runs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from attnkit.components.kernels.common.passes import kernels_of
from attnkit.ops.call.arrangement import Arrangement, check_values
from attnkit.ops.call.call import CallOptions
from attnkit.ops.captures.derived import DerivedTensor
from attnkit.ops.captures.hooks import Hooks
from attnkit.ops.compiled.hook_states import HookState
from attnkit.ops.compiled.shards import Shard
from attnkit.ops.modes import running_on
from attnkit.ops.plan.backward import gradients_of
from attnkit.ops.plan.forward import Arguments, ForwardPlan, call_key, find_plan, layout_of, split_arguments
from attnkit.ops.plan.hook_trace import Setting, identify_in_call
from attnkit.ops.plan.launches import Runnable
from attnkit.ops.plan.specialised import Traced
from attnkit.ops.recent import Recent
from attnkit.ops.watchers import Named


class ResultSpec(Traced):
    """Kernels that are traced only to learn what all those of a call have in common, whatever its lengths."""

    def __init__(self, state: HookState, hooks: Hooks, setting: Setting, reachable: int) -> None:
        super().__init__(hooks.blueprint, state.narrow_to(hooks, setting, reachable).tensors, setting)
        self.wide = getattr(torch, self.request.dtype("scores").name)

    def receiving(self, hooks: Hooks, captured: Sequence[torch.Tensor], wanted: frozenset[str]) -> set[str]:
        """Those of these tensors that get a gradient. One that only a mask reads does not."""
        passes = self.backward_passes(hooks.blueprint, captured, wanted, deterministic=False)
        return {each.subject for each in gradients_of(kernels_of(passes)).values()}


class Planned(NamedTuple):
    """A graph call's kernels, for tensors of one layout."""

    plan: ForwardPlan
    backward: Runnable | None
    names: list[str]
    """What the kernels call each of the operator's operands."""


@attrs.frozen(kw_only=True)
class GraphCall:
    """Its operands are q, k, v, the tensor inputs, the indices, what hooks derive, and numbers held in tensors."""

    state: HookState
    spec: ResultSpec
    names: tuple[str, ...]
    """Those of the operands, as the spec's kernels have them; a number in a tensor has none."""
    numbers: tuple[str, ...]
    """The names of the operator's numbers, and then of those in tensors."""
    arrangement: tuple[Any, ...]
    """The fields of an `Arrangement` that come before its tensors."""
    check: bool
    """Whether indices are checked even where that waits for a device."""
    wanted: tuple[bool, ...]
    """Which operands get gradients."""
    options: CallOptions
    reproducible: bool
    required: frozenset[str]
    """The operands that required a gradient when it was recorded."""
    shard: Shard | None
    """Which part of a call on DTensors it is."""
    unsaved: str | None
    """For an exported program: why no other process can run it."""
    _planned: Recent[Planned] = attrs.field(factory=lambda: Recent(256), eq=False)

    @functools.cached_property
    def name(self) -> str:
        return CALLS.add(self, self.unsaved)

    @property
    def results(self) -> list[str]:
        """The names of what the forward operator returns."""
        return ["output", *["lse"] * self.options.lse, *[*self.spec.saved] * self.options.gradients]

    def plan(
        self, operands: Sequence[torch.Tensor], numbers: Sequence[Any] | None, out: torch.Tensor | None = None
    ) -> tuple[Planned, Arguments]:
        """The kernels for the operator's arguments, and those arguments as the kernels take them."""
        named = dict(zip(self.names, operands, strict=False))
        held = [each.item() for each in operands[len(named) :]]
        given = dict(zip(self.numbers, (*(numbers or ()), *held), strict=True))
        (q, k, v), scale = (named.pop(name) for name in ("query", "key", "value")), given.pop("scale", None)
        derived = {each: named.pop(name) for each, name in self.spec.captures.varying().items()}
        inputs = {name.removeprefix("input_"): x for name, x in (named | given).items() if name.startswith("input_")}
        if self.shard is not None:
            inputs |= self.shard.firsts(q, k)
        indices = {name: x for name, x in named.items() if not name.startswith("input_")}
        arrangement = Arrangement(*self.arrangement)._replace(indices=indices, out=out, check=self.check)
        check_values(arrangement, q, k)
        key = call_key(q, k, v, inputs, scale, arrangement), layout_of(derived)
        planned = self._planned.get(key) or self._planned.keep(
            key, self._plan(q, k, v, inputs, scale, arrangement, derived)
        )
        tensors, values = split_arguments(inputs, scale, arrangement)
        captured = planned.plan.specialised.captures.tensors((), derived)
        return planned, Arguments([q, k, v, *tensors, *captured.values()], [*values.values()])

    def _plan(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        inputs: Mapping[str, Any],
        scale: float | None,
        arrangement: Arrangement,
        derived: Mapping[DerivedTensor, torch.Tensor],
    ) -> Planned:
        """Trace both passes now, while user code sees what the forward pass saw."""
        hooks = self.state.holder()
        blueprint, seen = hooks.blueprint, hooks.snapshot()
        if self.shard is not None:
            blueprint, seen = self.shard.placed(blueprint), seen._replace(key=(seen.key, self.shard))
        with running_on(self.state.executor):
            seen = identify_in_call(blueprint, seen, q, k, v, inputs, arrangement)
            plan, _ = find_plan(blueprint, seen, q, k, v, inputs, scale, self.options, arrangement, derived)
        ours = plan.specialised.captures.varying()
        names = [*self.names[: len(self.names) - len(derived)], *(ours[each] for each in derived)]
        wanted = frozenset(name for name, each in zip(names, self.wanted, strict=False) if each)
        if not wanted:
            return Planned(plan, None, names)
        return Planned(plan, plan.specialised.backward(blueprint, seen.tensors, wanted, self.reproducible), names)


CALLS: Named[GraphCall] = Named()
