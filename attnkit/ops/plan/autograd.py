"""Attention as a node of PyTorch's autograd graph."""

from __future__ import annotations

import contextvars
import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from attnkit._errors import Unavailable
from attnkit.blueprint import Blueprint
from attnkit.ops.call.call import Call
from attnkit.ops.call.storage import check_storage, materialised
from attnkit.ops.plan.backward import remember_backward, repeat_backward, run_backward
from attnkit.ops.plan.forward import Arguments, ForwardPlan
from attnkit.ops.plan.launches import Runnable
from attnkit.ops.plan.mask_tables import keeping, kept_tables
from attnkit.ops.plan.pairs.second import FirstPass, differentiable_again
from attnkit.ops.plan.samples import for_each_sample
from attnkit.ops.plan.specialised import Specialised
from attnkit.runtime.torch_private import in_forward_ad, in_transform, is_profiling, profiled, unwrapped

_requires_grad = operator.attrgetter("requires_grad")


def is_reproducible(blueprint: Blueprint) -> bool:
    """Whether gradients must be the same in every run, by the blueprint's wish or by torch's."""
    return blueprint.deterministic or torch.are_deterministic_algorithms_enabled()


def start_backward(
    blueprint: Blueprint,
    captured: Sequence[torch.Tensor],
    specialised: Specialised,
    call: Call,
    operands: Mapping[str, torch.Tensor],
) -> None:
    """Trace the backward pass that `differentiable_call` will ask for, so that it compiles beside the forward."""
    if wanted := frozenset(name for name, each in operands.items() if each.requires_grad):
        specialised.backward(blueprint, captured, wanted, is_reproducible(blueprint), call)


def differentiable_call(
    plan: ForwardPlan, blueprint: Blueprint, captured: Sequence[torch.Tensor], arguments: Arguments
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Run a plan, recording it. The backward pass is traced now, while user code sees what the forward saw."""
    reproducible = is_reproducible(blueprint)
    choice = reproducible, *map(_requires_grad, arguments.operands)
    backward = plan.backward_passes.get(choice)
    if backward is None:
        wanted = wanted_operands(plan, arguments.operands)
        if not wanted:
            return plan.run(arguments)[:2]
        backward = plan.specialised.backward(blueprint, captured, wanted, reproducible, plan.call)
        plan.backward_passes.keep(choice, backward)
    return _apply((plan, backward, reproducible, arguments.numbers, blueprint), *arguments.operands)


def wanted_operands(plan: ForwardPlan, operands: Sequence[torch.Tensor]) -> frozenset[str]:
    """The names of those that require a gradient now."""
    return frozenset(
        itertools.compress(plan.operands, map(_requires_grad, operands)) if torch.is_grad_enabled() else ()
    )


def is_wrapped(values: Iterable[Any]) -> bool:
    """Whether `torch.func` is at work, or forward-mode AD has given any of these a tangent."""
    return in_transform() or (
        in_forward_ad()
        and any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in values)
    )


def refuse_tangents(values: Iterable[Any]) -> None:
    """Kernels read a dual tensor's value alone, so its tangent would be lost."""
    if any(isinstance(each, torch.Tensor) and forward_ad.unpack_dual(each).tangent is not None for each in values):
        raise Unavailable("attention has no forward-mode derivative. Use backward() or torch.autograd.grad.")


def refuse_transforms(tensors: Sequence[Any], inputs: Mapping[str, Any], captured: Sequence[torch.Tensor]) -> None:
    """Refuse q, k, v, inputs or captured tensors that forward-mode AD or `torch.func` has wrapped."""
    if in_forward_ad():
        refuse_tangents((*tensors, *inputs.values(), *captured))
    if in_transform():
        check_storage(
            [*zip("qkv", tensors, strict=True), *inputs.items(), *(("a captured tensor", x) for x in captured)]
        )


def final(gradients: list[torch.Tensor | None], sources: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """The same gradients, which under `create_graph` raise if they are differentiated in turn.

    torch's `once_differentiable` would let them pass for constants whenever the upstream gradient is one.
    """
    if not torch.is_grad_enabled():
        return gradients
    return [None if each is None else _Final.apply(each, *sources) for each in gradients]


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *sources: torch.Tensor | None) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> NoReturn:
        raise Unavailable(
            "attention has no second derivative. If its gradient is meant as a constant here, detach() it; "
            "otherwise compute this term with dense attention."
        )


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: tuple[ForwardPlan, Runnable, bool, Any, Blueprint], *operands: torch.Tensor
    ) -> tuple[Any, ...]:
        output, lse, kept = kernels[0].run((operands, kernels[3]))
        ctx.kernels, ctx.tables, ctx.ambient = kernels, kept_tables.get(), contextvars.copy_context()
        ctx.save_for_backward(*operands, output, *kept)
        ctx.set_materialize_grads(False)
        return output, lse

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor | None, d_lse: torch.Tensor | None) -> tuple[Any, ...]:
        plan, runnable, reproducible, numbers, _ = ctx.kernels
        if not reproducible and runnable.adds_atomically and torch.are_deterministic_algorithms_enabled():
            raise Unavailable(
                "deterministic algorithms were switched on between attention's forward and backward passes. "
                "Switch them on before the forward pass."
            )
        saved = ctx.saved_tensors
        usual = d_output is not None and d_lse is None and not (is_profiling() or torch.is_grad_enabled())
        found = usual and ctx.tables is kept_tables.get() and repeat_backward(plan, runnable, saved, numbers, d_output)
        return None, *(found or for_each_sample(functools.partial(_gradients, ctx, saved), d_output, d_lse))


def _gradients(ctx: Any, saved: Sequence[torch.Tensor], *upstream: torch.Tensor | None) -> list[torch.Tensor | None]:
    if not torch.is_grad_enabled() and ctx.tables is kept_tables.get():
        return _first_gradients(ctx, saved, *upstream)
    with torch.no_grad(), keeping(ctx.tables):
        gradients = _first_gradients(ctx, saved, *upstream)
    plan, _, reproducible, numbers, blueprint = ctx.kernels
    first = FirstPass(plan, blueprint, reproducible, dict(zip(plan.numbers, numbers, strict=True)), ctx.ambient)
    return differentiable_again(first, saved, upstream, gradients) if torch.is_grad_enabled() else gradients


def _first_gradients(
    ctx: Any, saved: Sequence[torch.Tensor], d_output: torch.Tensor | None, d_lse: torch.Tensor | None
) -> list[torch.Tensor | None]:
    (plan, runnable, _, numbers, _), needed = ctx.kernels, ctx.needs_input_grad[1:]
    # Saved-tensor hooks, such as those that offload to the CPU, may hand back another layout.
    tensors, count = plan.restored(saved), len(plan.operands)
    arguments = Arguments(tensors[:count], numbers)
    d_output, d_lse = materialised(d_output), materialised(d_lse)
    with profiled("attnkit::attention_backward"):
        found = run_backward(plan, runnable, arguments, tensors[count:], d_output, d_lse)
    if tensors is saved and d_output is not None and d_lse is None:
        remember_backward(plan, runnable, *saved, d_output)
    return found if all(needed) else [x if wanted else None for x, wanted in zip(found, needed, strict=True)]


_apply = unwrapped(_Attend)
