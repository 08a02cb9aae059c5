"""The backward call: which gradients are wanted, the tensors that receive them, and the launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from attnkit.components.kernels.totals import BINS, LOWEST_EXPONENT
from attnkit.dsl import Kernel
from attnkit.ops.call import View, like_queries, row_facts
from attnkit.ops.forward import ForwardPlan, layout_of
from attnkit.ops.plan import Plan, Runnable
from attnkit.targets import DType


def receivers(kernels: Sequence[Kernel]) -> dict[str, DType]:
    """The gradients and totals that some kernels write, by name."""
    return {
        name: spec.dtype
        for kernel in kernels
        for name, spec in kernel.tensors.items()
        if name.startswith("total_") or name in ("query_gradient", "key_gradient", "value_gradient")
    }


def receiver_views(
    found: Mapping[str, DType], views: Mapping[str, View], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, View]:
    """How kernels see them. A total has its tensor's own shape, and is broadcast as that tensor is."""
    result = {}
    for name, dtype in found.items():
        if not name.startswith("total_"):
            source = views[name.removesuffix("_gradient")]
            result[name] = like_queries(source, source.shape[3])
            continue
        source_name, bins = name.removeprefix("total_"), (BINS,) if dtype is DType.int64 else ()
        total = torch.empty((*shapes[source_name], *bins), device="meta")
        result[name] = View.of(total.expand((*views[source_name].shape, *bins)))
    return result


class BackwardPlan:
    """All that one shape of backward call needs."""

    def __init__(
        self, forward: ForwardPlan, runnable: Runnable, operands: Sequence[torch.Tensor], upstream: Mapping[str, View]
    ) -> None:
        self._names, self._device = forward.operands, forward.device
        self._receivers = receivers(runnable.kernels)
        shapes = {name: tuple(tensor.shape) for name, tensor in zip(self._names, operands, strict=True)}
        self._views = receiver_views(self._receivers, forward.views, shapes)
        views = {name: view for name, view in forward.views.items() if name != "lse"}
        self._plan = Plan(runnable, {**views, **upstream, **self._views}, forward.call.scalars, self._device)

    def run(
        self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor], *upstream: torch.Tensor | None
    ) -> list[torch.Tensor | None]:
        """The gradient of each operand, or None. `results` are the output, and what the forward pass kept."""
        by_name, written = dict(zip(self._names, operands, strict=True)), {}
        for name, dtype in self._receivers.items():
            kind = getattr(torch, dtype.name)
            if name.startswith("total_"):
                shape = (*by_name[name.removeprefix("total_")].shape, *((BINS,) if dtype is DType.int64 else ()))
                written[name] = torch.zeros(shape, dtype=kind, device=self._device)
            else:
                written[name] = torch.empty_strided(*self._views[name], dtype=kind, device=self._device)
        tensors = (*operands, *results, *upstream, *written.values())
        self._plan.run([0 if tensor is None else tensor.data_ptr() for tensor in tensors], operands)
        return [
            _summed(written[f"total_{name}"]).to(tensor.dtype)
            if f"total_{name}" in written
            else written.get(f"{name}_gradient")
            for name, tensor in by_name.items()
        ]


def _summed(total: torch.Tensor) -> torch.Tensor:
    if total.is_floating_point():
        return total
    exponents = torch.arange(BINS - 1, dtype=torch.float64, device=total.device) * 32 + LOWEST_EXPONENT
    return torch.where(total[..., -1] == 0, (total[..., :-1] * exponents.exp2()).sum(-1), torch.nan)


def run_backward(
    forward: ForwardPlan,
    runnable: Runnable,
    operands: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    d_output: torch.Tensor | None,
    d_lse: torch.Tensor | None,
    **further: torch.Tensor,
) -> list[torch.Tensor | None]:
    """Find the plan for these upstream gradients, and run it. `further` are tensors that the state declares."""
    output, signature = results[0], forward.call.signature
    if not output.shape[1]:  # kernels take each head of k to have at least one of q
        return [torch.zeros_like(each) if each.is_floating_point() else None for each in operands]
    if d_output is None:
        d_output = torch.zeros_like(output)
    if d_output.stride() != output.stride() or d_output.data_ptr() % 16:
        aligned, narrow = row_facts([View.of(d_output)], [d_output.data_ptr()], signature.dtype)
        if d_output.stride(3) != 1 or aligned < signature.aligned or narrow < signature.narrow:
            d_output = torch.empty_like(output).copy_(d_output)
    key = (
        runnable,
        d_output.stride(),
        None if d_lse is None else d_lse.stride(),
        layout_of(further) if further else (),
    )
    plan = forward.backward_plans.get(key)
    if plan is None:
        nothing = View.contiguous(*output.shape[:2], 0)
        upstream = {"output_gradient": View.of(d_output), "lse_gradient": nothing if d_lse is None else View.of(d_lse)}
        upstream |= {name: View.of(tensor) for name, tensor in further.items()}
        plan = forward.backward_plans.keep(key, BackwardPlan(forward, runnable, operands, upstream))
    return plan.run(operands, results, d_output, d_lse, *further.values())
