"""Merges the results of attention over separate keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from attnkit._errors import InvalidInput
from attnkit.components.kernels.forward.merge_results import merge_results_kernel
from attnkit.ops.call.tensors import FLOATS
from attnkit.ops.call.views import View
from attnkit.ops.plan import small_kernels
from attnkit.ops.plan.autograd import is_wrapped
from attnkit.ops.plan.launches import Plan
from attnkit.ops.watchers import is_traced
from attnkit.runtime.executor import Executor
from attnkit.runtime.torch_private import with_forward_gradients
from attnkit.targets import DType

_MOST_UNSTACKED = 4
"""Each count of separate tensors takes a kernel of its own, so more than these are stacked first."""


def merge(outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """The output and the LSE of softmax attention over all keys, from those over disjoint sets of them.

    Each argument is a list of parts, or one tensor whose first dimension counts them. A row whose LSE is infinite,
    of either sign, has seen no key, and its output is ignored; a row that is empty in every part gives 0 and −∞.
    """
    parts = _stacks(outputs, lses)
    if is_traced(parts[0]):
        return _operator(parts)
    tracked = torch.is_grad_enabled() and any(each.requires_grad for each in parts)
    return _Merge.apply(*parts) if tracked or is_wrapped(parts) else _merge(parts)


def _results(parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    return parts[0].new_empty(parts[0].shape[1:]), parts[1].new_empty(parts[1].shape[1:])


def _merge(parts: list[Tensor]) -> tuple[Tensor, Tensor]:
    output, lse = _results(parts)
    plan = small_kernels.planned("merge", parts, lambda executor: _plan(executor, parts, output, lse))
    plan.run([*parts, output, lse])
    return output, lse


def _shares(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each part's share of its row, and how far its output lies from the merged one. An empty part has neither."""
    outputs, lses = torch.cat([*parts[::2]]), torch.cat([*parts[1::2]])
    empty = lses.isinf()
    shares = lses.masked_fill(empty, torch.finfo(lses.dtype).min).softmax(0).masked_fill(empty, 0)
    outputs = outputs.masked_fill(empty[..., None], 0)
    return shares, outputs - (shares[..., None] * outputs).sum(0)


def _gradients(ctx: Any, d_output: Tensor, d_lse: Tensor) -> list[Tensor]:
    parts = ctx.saved_tensors
    (shares, offsets), counts = _shares(parts), [len(each) for each in parts[::2]]
    of_outputs = (shares[..., None] * d_output).to(d_output.dtype)
    of_lses = shares * ((offsets * d_output).sum(-1) + d_lse)
    return [each for pair in zip(of_outputs.split(counts), of_lses.split(counts), strict=True) for each in pair]


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(*parts: Tensor) -> tuple[Tensor, Tensor]:
        return _merge([*parts])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, ...]:
        return tuple(_gradients(ctx, *upstream))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, Tensor]:
        with with_forward_gradients():  # or a further tangent would take this one for a constant
            (shares, offsets), of_outputs = _shares([*map(_primal, ctx.saved_tensors)]), torch.cat(tangents[::2])
            of_lses = torch.where(shares == 0, 0, torch.cat(tangents[1::2]))
            moved = torch.where(shares[..., None] == 0, 0, of_outputs) + of_lses[..., None] * offsets
            return (shares[..., None] * moved).sum(0).to(of_outputs.dtype), (shares * of_lses).sum(0)

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], *parts: Tensor) -> tuple[Any, ...]:
        count = info.batch_size
        moved = [
            x[:, None].expand(-1, count, *x.shape[1:]) if dim is None else x.movedim(dim, 1)
            for x, dim in zip(parts, dims, strict=True)
        ]
        joined = _Merge.apply(*(small_kernels.with_contiguous_rows(each.flatten(1, 2)) for each in moved))
        return tuple(each.unflatten(0, moved[0].shape[1:3]) for each in joined), (0, 0)


def _primal(tensor: Tensor) -> Tensor:
    return forward_ad.unpack_dual(tensor).primal


_operator = torch.library.custom_op("attnkit::merge", _merge, mutates_args=())
_operator.register_fake(_results)
_operator.register_autograd(_gradients, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[0]))


def _stacks(outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> list[Tensor]:
    """Outputs and LSEs in turn, each with a first dimension of parts."""
    for name, given in (("outputs", outputs), ("lses", lses)):
        if not isinstance(given, Sequence) and not (isinstance(given, Tensor) and given.ndim):
            raise InvalidInput(f"{name}: expected a list of tensors, or a stack of them; got {type(given).__name__}.")
    if isinstance(outputs, Tensor) and isinstance(lses, Tensor) and len(outputs) == len(lses) > 0:
        _check([outputs[0]], [lses[0]])
        return [small_kernels.with_contiguous_rows(outputs), lses]
    outputs, lses = list(outputs), list(lses)
    _check(outputs, lses)
    if len(outputs) > _MOST_UNSTACKED:
        return [torch.stack(outputs), torch.stack(lses)]
    pairs = zip(map(small_kernels.with_contiguous_rows, outputs), lses, strict=True)
    return [tensor[None] for pair in pairs for tensor in pair]


def _check(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if not len(outputs) == len(lses) > 0:
        raise InvalidInput(f"merge takes one LSE for each of one or more outputs; got {len(lses)} for {len(outputs)}.")
    named = {f"{name}[{i}]": x for name, parts in (("outputs", outputs), ("lses", lses)) for i, x in enumerate(parts)}
    small_kernels.check_dense(named, transformed=True)
    first = outputs[0]
    if first.dtype not in FLOATS or not 2 <= first.ndim <= 4 or not first.shape[-1]:
        raise InvalidInput(
            "outputs: expected floating parts of two to four dimensions, as attention returns them; "
            f"got {first.dtype} of shape {list(first.shape)}."
        )
    wide = torch.promote_types(first.dtype, torch.float32)
    for name, tensor in named.items():
        dtype, shape = (first.dtype, first.shape) if name.startswith("outputs") else (wide, first.shape[:-1])
        if (tensor.dtype, tensor.shape) != (dtype, shape):
            raise InvalidInput(
                f"{name}: expected {dtype} of shape {list(shape)}, to match outputs[0]; "
                f"got {tensor.dtype} of shape {list(tensor.shape)}."
            )


def _plan(executor: Executor, parts: Sequence[Tensor], output: Tensor, lse: Tensor) -> Plan:
    missing = (None,) * (4 - output.ndim)
    views = {
        f"{'lse' if place % 2 else 'output'}{place // 2}": View.of(part[(slice(None), *missing)])
        for place, part in enumerate(parts)
    }
    views |= {"output": View.of(output[missing]), "lse": View.of(lse[missing])}
    aligned = small_kernels.rows_aligned(*parts[::2], output)
    arguments = DType.of(output.dtype), output.shape[-1], len(parts) // 2, aligned
    return small_kernels.plan_of(executor, merge_results_kernel, arguments, views, {}, output.device)
