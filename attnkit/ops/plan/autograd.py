"""Attention as a node of PyTorch's autograd graph."""

from __future__ import annotations

import contextvars
import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import attrs
import torch
from torch.autograd import forward_ad

from attnkit._errors import Unavailable
from attnkit.blueprint import Blueprint
from attnkit.ops.call.call import Call
from attnkit.ops.call.storage import check_storage, materialised
from attnkit.ops.plan.alike import Alike, alike, unlike
from attnkit.ops.plan.backward import plan_that_ran, run_backward
from attnkit.ops.plan.forward import Arguments, ForwardPlan
from attnkit.ops.plan.launches import Runnable
from attnkit.ops.plan.mask_tables import keeping, kept_tables
from attnkit.ops.plan.pairs.second import FirstPass, differentiable_again
from attnkit.ops.plan.samples import for_each_sample
from attnkit.ops.plan.specialised import Specialised
from attnkit.runtime.torch_private import in_forward_ad, in_transform, is_unobserved, profiled, unwrapped

_requires_grad = operator.attrgetter("requires_grad")
_NO_SECOND = (
    "attention has no second derivative. If its gradient is meant as a constant here, detach() it; "
    "otherwise compute this term with dense attention."
)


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


@attrs.define(eq=False)
class BackwardPass:
    """What calls of one plan share, if they want the same gradients."""

    runnable: Runnable
    reproducible: bool
    by_token: bool
    """Whether the output is [batch, seq, heads, dim]."""
    latest: tuple[Alike, Any] = (unlike, None)
    """The test for the saved tensors and the upstream gradient of the last call that was checked, and its plan."""


Recorded = tuple[ForwardPlan, BackwardPass, Sequence[Any], Blueprint]
"""What a node knows of its call. The third is its numbers."""


def backward_pass(
    plan: ForwardPlan,
    blueprint: Blueprint,
    captured: Sequence[torch.Tensor],
    operands: Sequence[torch.Tensor],
    by_token: bool = False,
) -> BackwardPass | None:
    """None if no gradient is wanted. It is traced now, while user code sees what the forward pass saw."""
    reproducible = is_reproducible(blueprint)
    choice = reproducible, by_token, *map(_requires_grad, operands)
    backward = plan.backward_passes.get(choice)
    if backward is None and (wanted := wanted_operands(plan, operands)):
        runnable = plan.specialised.backward(blueprint, captured, wanted, reproducible, plan.call)
        backward = plan.backward_passes.keep(choice, BackwardPass(runnable, reproducible, by_token))
    return backward


def differentiable_call(
    plan: ForwardPlan, blueprint: Blueprint, captured: Sequence[torch.Tensor], arguments: Arguments
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Run a plan, recording it."""
    backward = backward_pass(plan, blueprint, captured, arguments.operands)
    if backward is None:
        return plan.run(arguments)[:2]
    return _attend((plan, backward, arguments.numbers, blueprint), *arguments.operands)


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
    return [None if each is None else Final.apply(_NO_SECOND, each, *sources) for each in gradients]


class Final(torch.autograd.Function):
    """A result of some sources, which raises with this message if it is differentiated."""

    @staticmethod
    def forward(ctx: Any, message: str, result: torch.Tensor, *sources: torch.Tensor | None) -> torch.Tensor:
        ctx.message = message
        return result.detach()

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> NoReturn:
        raise Unavailable(ctx.message)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Recorded, *operands: torch.Tensor) -> tuple[Any, ...]:
        output, lse, kept = call[0].run((operands, call[2]))
        ctx.call = call, contextvars.copy_context()
        ctx.save_for_backward(*operands, output, *kept)
        ctx.set_materialize_grads(False)
        return output, lse

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor | None, d_lse: torch.Tensor | None = None) -> tuple[Any, ...]:
        ((_, backward, numbers, _), ambient), saved = ctx.call, ctx.saved_tensors
        addresses_of, plan = backward.latest
        if d_lse is None and (addresses := addresses_of((*saved, d_output))):
            if plan.takes_addresses:
                return plan.run_at(addresses, numbers)
            if ambient.get(kept_tables) is kept_tables.get():
                return None, *plan.run((saved[: plan.operands], numbers), saved[plan.operands :], d_output, None)
        switched_on = not backward.reproducible and torch.are_deterministic_algorithms_enabled()
        if switched_on and backward.runnable.adds_atomically:
            raise Unavailable(
                "deterministic algorithms were switched on between attention's forward and backward passes. "
                "Switch them on before the forward pass."
            )
        return None, *for_each_sample(functools.partial(_gradients, ctx, saved), d_output, d_lse)


class _Attended(torch.autograd.Function):
    """The same node, for a plan that has been run. It has no LSE."""

    @staticmethod
    def forward(ctx: Any, results: tuple[Recorded, list[torch.Tensor]], *operands: torch.Tensor) -> torch.Tensor:
        call, made = results
        ctx.call = call, contextvars.copy_context()
        ctx.save_for_backward(*operands, *made)
        return made[0]

    backward = staticmethod(_Attend.backward)


def _gradients(ctx: Any, saved: Sequence[torch.Tensor], d_output: Any, d_lse: Any) -> list[torch.Tensor | None]:
    (plan, backward, numbers, blueprint), ambient = ctx.call
    given, count, tables = (*saved, d_output), len(plan.operands), ambient.get(kept_tables)
    if backward.by_token:
        saved, d_output = [*saved[:count], saved[count].transpose(1, 2), *saved[count + 1 :]], d_output.transpose(1, 2)
    if not torch.is_grad_enabled() and tables is kept_tables.get():
        return _first_gradients(ctx, saved, d_output, d_lse, given)
    with torch.no_grad(), keeping(tables):
        gradients = _first_gradients(ctx, saved, d_output, d_lse, given)
    if not torch.is_grad_enabled():
        return gradients
    first = FirstPass(plan, blueprint, backward.reproducible, dict(zip(plan.numbers, numbers, strict=True)), ambient)
    return differentiable_again(first, saved, (d_output, d_lse), gradients)


def _first_gradients(
    ctx: Any, saved: Sequence[torch.Tensor], d_output: Any, d_lse: Any, given: Sequence[torch.Tensor]
) -> list[torch.Tensor | None]:
    """`given` are the saved tensors and the output's gradient as the node got them."""
    (plan, backward, numbers, _), needed = ctx.call[0], ctx.needs_input_grad[1:]
    # Saved-tensor hooks, such as those that offload to the CPU, may hand back another layout.
    tensors, count = plan.restored(saved), len(plan.operands)
    arguments, upstream = Arguments(tensors[:count], numbers), (materialised(d_output), materialised(d_lse))
    with profiled("attnkit::attention_backward"):
        found = run_backward(plan, backward.runnable, arguments, tensors[count:], *upstream)
    usual = tensors is saved and d_output is not None and upstream[0] is d_output and d_lse is None
    if usual and is_unobserved() and (ran := plan_that_ran(plan, backward.runnable, d_output)):
        backward.latest = alike(given), ran
    return found if all(needed) else [x if wanted else None for x, wanted in zip(found, needed, strict=True)]


_attend = unwrapped(_Attend)
record = unwrapped(_Attended)
"""`record((call, what ForwardPlan.by_token gave), *operands)` is the output, with its node."""
