"""A ring finishes its rows outside the attention kernels, so its writer has kernels of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from attnkit.blueprint import Blueprint, Config
from attnkit.components.kernels.backward.rows import writer_gradient_kernel, writer_kernel
from attnkit.components.kernels.common.passes import KernelPass, Role
from attnkit.ops.call.arrangement import DENSE
from attnkit.ops.call.call import CallOptions
from attnkit.ops.captures.hooks import Hooks, Snapshot
from attnkit.ops.plan.autograd import differentiable_call, is_reproducible, refuse_transforms, wanted_operands
from attnkit.ops.plan.forward import Arguments, ForwardPlan, find_plan
from attnkit.ops.plan.hook_trace import identify_in_call
from attnkit.ops.plan.specialised import Specialised


class _WriterAlone(Specialised):
    def _trace_forward(self, config: Config) -> list[KernelPass]:
        return [KernelPass(Role.FINISH, writer_kernel(config))]

    def backward_passes(
        self, blueprint: Blueprint, captured: Sequence[Tensor], wanted: frozenset[str], deterministic: bool
    ) -> list[KernelPass]:
        config = self.config(blueprint)
        with self.captures.tracing(list(captured)):
            request = attrs.evolve(config.request, deterministic=deterministic)
            return [KernelPass(Role.PREPARE, writer_gradient_kernel(config, request, wanted))]


@attrs.frozen(eq=False)
class Writing:
    """The writer of one call. It is given a chunk's rows unrounded, as it would be in an attention kernel."""

    hooks: Hooks
    inputs: Mapping[str, Any]

    def prepare(self, rows: Tensor, place: Mapping[str, int]) -> tuple[ForwardPlan, Arguments, Snapshot]:
        """Compile both passes. The result is the plan for these rows, its arguments, and what the writer sees."""
        blueprint, inputs, unread = self.hooks.blueprint, {**self.inputs, **place}, rows.detach()[..., :16]
        seen = identify_in_call(blueprint, self.hooks.snapshot(), unread, unread, rows, inputs, DENSE)
        options = CallOptions(gradients=True)
        refuse_transforms((unread, unread, rows), inputs, seen.tensors)
        plan, given = find_plan(blueprint, seen, unread, unread, rows, inputs, None, options, kind=_WriterAlone)
        if wanted := wanted_operands(plan, given.operands):
            plan.specialised.backward(blueprint, seen.tensors, wanted, is_reproducible(blueprint))
        return plan, given, seen

    def __call__(self, rows: Tensor, place: Mapping[str, int]) -> Tensor:
        plan, given, seen = self.prepare(rows, place)
        if not torch.is_grad_enabled():
            return plan.run(given)[0]
        return differentiable_call(plan, self.hooks.blueprint, seen.tensors, given)[0]
