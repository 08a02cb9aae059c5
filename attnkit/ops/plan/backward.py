"""The backward call: which gradients are wanted, the tensors that receive them, and the launch."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from attnkit.components.kernels.common.passes import Kind, Output, outputs_of
from attnkit.components.kernels.common.totals import BINS, LOWEST_EXPONENT
from attnkit.components.kernels.masks.listers import BACKWARD_ROWS, LISTERS
from attnkit.dsl import Kernel
from attnkit.ops.call.flops import count_flops
from attnkit.ops.call.views import View, like_queries, row_facts
from attnkit.ops.plan.alike import address_of
from attnkit.ops.plan.forward import Arguments, ForwardPlan, layout_of
from attnkit.ops.plan.launches import Plan, Runnable
from attnkit.ops.plan.selections import Inversion
from attnkit.runtime.torch_private import allocator
from attnkit.targets import DType


def gradients_of(kernels: Sequence[Kernel]) -> dict[str, Output]:
    """The gradients that some kernels write, by name."""
    return outputs_of(kernels, Kind.GRADIENT, Kind.TOTAL)


def gradient_views(
    found: Mapping[str, Output], views: Mapping[str, View], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, View]:
    """How kernels see them. A total has its tensor's own shape, and is broadcast as that tensor is."""
    result = {}
    for name, (kind, subject, dtype) in found.items():
        if kind is Kind.GRADIENT:
            result[name] = like_queries(views[subject], views[subject].shape[3])
        else:
            total = torch.empty((*shapes[subject], *_bins(dtype)), device="meta")
            result[name] = View.of(total.expand((*views[subject].shape, *_bins(dtype))))
    return result


def _bins(dtype: DType) -> tuple[int, ...]:
    """An exact total has one more dimension."""
    return (BINS,) if dtype is DType.int64 else ()


class BackwardPlan:
    """All that one shape of backward call needs."""

    def __init__(
        self, forward: ForwardPlan, runnable: Runnable, operands: Sequence[torch.Tensor], upstream: Mapping[str, View]
    ) -> None:
        names, found, self._device = forward.operands, gradients_of(runnable.kernels), forward.device
        shapes = {name: tuple(tensor.shape) for name, tensor in zip(names, operands, strict=True)}
        written = gradient_views(found, forward.views, shapes)
        views = {name: view for name, view in forward.views.items() if name != "lse"}
        views, flops = {**views, **upstream, **written}, functools.partial(count_flops, forward.call.signature, True)
        self._plan = Plan(runnable, views, forward.call.scalars, self._device, forward.numbers, flops)
        self.operands = len(names)
        self._nothing: list[torch.Tensor | None] = [None] * len(names)
        self._receivers: list[tuple[int, torch.dtype, tuple[int, ...], tuple[int, ...] | None]] = []
        """Each one's operand, dtype, shape and strides. A total has no strides, and starts as zeros."""
        self._totals: list[tuple[int, int]] = []
        for name, (kind, subject, dtype) in found.items():
            if kind is Kind.TOTAL:
                self._totals.append((names.index(subject), len(self._receivers)))
            shape, strides = written[name] if kind is Kind.GRADIENT else ((*shapes[subject], *_bins(dtype)), None)
            self._receivers.append((names.index(subject), getattr(torch, dtype.name), tuple(shape), strides))
        self.takes_addresses = self._plan.takes_addresses and not self._totals
        """Whether `run_at` can stand for `run`."""
        self._allocations: list[Any] = [(shape, strides, dtype) for _, dtype, shape, strides in self._receivers]
        places = {place: index for index, (place, *_) in enumerate(self._receivers)}
        self._in_order = operator.itemgetter(-1, *(places.get(place, -1) for place in range(len(names))))

    def run(
        self, arguments: tuple[Any, Any], results: Sequence[torch.Tensor], *upstream: torch.Tensor | None
    ) -> list[torch.Tensor | None]:
        """The gradient of each operand, or None. `results` are the output, and what the forward pass kept."""
        (operands, numbers), device, written, gradients = arguments, self._device, [], [*self._nothing]
        empty = allocator(device)
        for place, dtype, shape, strides in self._receivers:
            if strides is None:
                gradients[place] = tensor = torch.zeros(shape, dtype=dtype, device=device)
            else:
                gradients[place] = tensor = empty(shape, strides, dtype)
            written.append(tensor)
        self._plan.run([*operands, *results, *upstream, *written], numbers)
        for place, index in self._totals:
            gradients[place] = value_of_total(written[index]).to(operands[place].dtype)
        return gradients

    def run_at(self, addresses: list[int], numbers: Sequence[Any]) -> tuple[torch.Tensor | None, ...]:
        """None, and then the same, from the addresses of the operands, the results and the output's gradient."""
        written = [*itertools.starmap(allocator(self._device), self._allocations)]
        self._plan.launch_at([*addresses, 0, *map(address_of, written)], numbers)
        return self._in_order([*written, None])


def value_of_total(total: torch.Tensor) -> torch.Tensor:
    """Its floats, if it is kept exactly."""
    if total.is_floating_point():
        return total
    exponents = torch.arange(BINS - 1, dtype=torch.float64, device=total.device) * 32 + LOWEST_EXPONENT
    return torch.where(total[..., -1] == 0, (total[..., :-1] * exponents.exp2()).sum(-1), torch.nan)


def _is_readable(forward: ForwardPlan, d_output: torch.Tensor) -> bool:
    """Whether the kernels can take an upstream gradient as it is laid out."""
    key, signature = (d_output.stride(), d_output.data_ptr() % 16), forward.call.signature
    if (known := forward.backward_plans.get(key)) is None:
        boundary, narrow = row_facts(View.of(d_output), d_output.data_ptr(), d_output.itemsize)
        aligned = boundary >= signature.alignment * d_output.itemsize
        readable = d_output.stride(3) == 1 and aligned and narrow >= signature.narrow
        known = forward.backward_plans.keep(key, readable)
    return known


def plan_that_ran(forward: ForwardPlan, runnable: Runnable, d_output: torch.Tensor) -> BackwardPlan | None:
    """That of a call with no other upstream gradient, if its kernels took every tensor as it is."""
    key = runnable, d_output.stride(), None, ()
    return None if forward.call.signature.selected else forward.backward_plans.get(key)


def run_backward(
    forward: ForwardPlan,
    runnable: Runnable,
    arguments: Arguments,
    results: Sequence[torch.Tensor],
    d_output: torch.Tensor | None,
    d_lse: torch.Tensor | None,
    **further: torch.Tensor,
) -> list[torch.Tensor | None]:
    """Find the plan for these upstream gradients, and run it. `further` are tensors that the state declares."""
    operands, output, view = arguments.operands, results[0], forward.views["output"]
    if not view.shape[1]:  # kernels take each head of k to have at least one of q
        return [torch.zeros_like(each) if each.is_floating_point() else None for each in operands]
    if d_output is None:
        d_output = torch.zeros_like(output)
    strides = d_output.stride()
    if (strides != view.strides or d_output.data_ptr() % 16) and not _is_readable(forward, d_output):
        d_output = torch.empty_like(output).copy_(d_output)
        strides = d_output.stride()
    if forward.call.signature.selected:
        arguments = arguments._replace(operands=forward.with_sorted_lists(operands))
        if any(LISTERS in kernel.tensors for kernel in runnable.kernels):
            further |= Inversion(forward.call, BACKWARD_ROWS)(forward.named(arguments.operands))
    key = runnable, strides, None if d_lse is None else d_lse.stride(), layout_of(further) if further else ()
    plan = forward.backward_plans.get(key)
    if plan is None:
        nothing = View.contiguous(*output.shape[:2], 0)
        upstream = {"output_gradient": View.of(d_output), "lse_gradient": nothing if d_lse is None else View.of(d_lse)}
        upstream |= {name: View.of(tensor) for name, tensor in further.items()}
        plan = forward.backward_plans.keep(key, BackwardPlan(forward, runnable, operands, upstream))
    return plan.run(arguments, results, d_output, d_lse, *further.values())
