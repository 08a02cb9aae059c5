"""The forward call: from tensors to a cached plan, and its launch."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from attnkit._errors import InvalidInput
from attnkit.blueprint import Blueprint
from attnkit.blueprint.expansion import expand
from attnkit.blueprint.selection import selection_key
from attnkit.components.kernels.forward import forward_kernels
from attnkit.ops.call import Call, View, check_tensors, describe_call
from attnkit.ops.captures import Captures, Snapshot
from attnkit.ops.modes import choose_executor, override
from attnkit.ops.plan import Plan, Runnable
from attnkit.ops.recent import Recent
from attnkit.runtime.executor import Executor
from attnkit.traits import Signature


class Specialised:
    """A blueprint's kernels for one signature, on one executor."""

    def __init__(
        self, blueprint: Blueprint, seen: Snapshot, signature: Signature, executor: Executor, device: torch.device
    ) -> None:
        self.config, self.captures = expand(blueprint, executor.target, signature), Captures(device)
        with self.captures.tracing(seen.roots):
            kernels = forward_kernels(self.config)
        self.forward = Runnable(kernels, executor)


_SPECIALISED: Recent[list[Specialised]] = Recent(512)
_PLANS: Recent[ForwardPlan] = Recent(1024)
_SHAPES_KEPT = 16


def specialise(blueprint: Blueprint, seen: Snapshot, signature: Signature, device: torch.device) -> Specialised:
    """Find or build the kernels. User code that consulted a captured tensor's shape has some for each shape."""
    executor = choose_executor(device)
    key = (seen.key, signature, executor, selection_key())
    known = _SPECIALISED.get(key, [])
    for each in known:
        if each.captures.tensors(seen.roots) is not None:
            return each
    return _SPECIALISED.keep(key, [Specialised(blueprint, seen, signature, executor, device), *known[:_SHAPES_KEPT]])[0]


def forward_views(call: Call, captured: Mapping[str, torch.Tensor], with_lse: bool) -> dict[str, View]:
    """Every tensor of the forward kernels: those of the call, the captured ones, and the LSE."""
    batch, heads, tokens, _ = call.views["query"].shape
    lse = View.contiguous(batch, heads, tokens if with_lse else 0)
    return {**call.views, **{name: View.of(tensor) for name, tensor in captured.items()}, "lse": lse}


class ForwardPlan:
    """All that one shape of call needs."""

    def __init__(
        self, specialised: Specialised, call: Call, captured: Mapping[str, torch.Tensor], with_lse: bool
    ) -> None:
        config = specialised.config
        if with_lse and not config.state.has_lse:
            raise InvalidInput(f"return_lse: the state {config.state!r} has no LSE. Leave it out, or use Softmax.")
        self.specialised, self.call, self._device = specialised, call, specialised.captures.device
        self.captured_layout = layout_of(captured)
        views = forward_views(call, captured, with_lse)
        self._plan = Plan(specialised.forward, views, call.scalars, self._device)
        self._output, self._lse = views["output"], views["lse"] if with_lse else None
        self._lse_dtype = getattr(torch, config.request.dtype("scores").name)

    def run(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, others: list[torch.Tensor]
    ) -> tuple[torch.Tensor, Any]:
        """The output, and the LSE or None. `others` are the tensor inputs, by name, and then the captured tensors."""
        output, lse = torch.empty_strided(*self._output, dtype=q.dtype, device=self._device), None
        addresses = [q.data_ptr(), k.data_ptr(), v.data_ptr(), output.data_ptr()]
        if others:
            addresses += [tensor.data_ptr() for tensor in others]
        if self._lse is not None:
            lse = torch.empty(self._lse.shape, dtype=self._lse_dtype, device=self._device)
        addresses.append(0 if lse is None else lse.data_ptr())
        self._plan.run(addresses)
        return output, lse


def layout_of(values: Mapping[str, Any]) -> Hashable:
    """What a plan depends on, of some tensors and numbers."""
    return tuple(
        (name, x.shape, x.stride(), x.dtype, x.device) if isinstance(x, torch.Tensor) else (name, type(x), x)
        for name, x in values.items()
    )


def find_plan(
    blueprint: Blueprint,
    seen: Snapshot,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    inputs: Mapping[str, Any],
    scale: float | None,
    with_lse: bool,
) -> tuple[ForwardPlan, list[torch.Tensor]]:
    """The plan of a call whose tensors have contiguous rows, and the other tensors that it runs on."""
    # fmt: off
    key = (
        seen.key, override.get(), scale, with_lse, torch.get_num_threads(), (inputs and layout_of(inputs)) or None,
        q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
        q.device, k.device, v.device, (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16 == 0, selection_key(),
    )
    # fmt: on
    try:
        plan = _PLANS.get(key)
    except TypeError:  # an input that cannot be hashed is not a number either, as `describe_call` will say
        plan = None
    captured = plan.specialised.captures.tensors(seen.roots) if plan else None
    if plan is None or captured is None or (captured and layout_of(captured) != plan.captured_layout):
        call = describe_call(blueprint, q, k, v, inputs, scale)
        specialised = specialise(blueprint, seen, call.signature, q.device)
        captured = specialised.captures.tensors(seen.roots) or {}
        plan = _PLANS.keep(key, ForwardPlan(specialised, call, captured, with_lse))
    given = [x for name in sorted(inputs) if isinstance(x := inputs[name], torch.Tensor)] if inputs else []
    return plan, [*given, *captured.values()]


def with_contiguous_rows(q: Any, k: Any, v: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The same tensors; only one whose last dimension is strided is copied."""
    try:
        if q.stride(3) == k.stride(3) == v.stride(3) == 1:
            return q, k, v
    except (AttributeError, IndexError, RuntimeError, TypeError):
        pass
    check_tensors(q, k, v)
    q, k, v = (x if x.stride(3) == 1 or x.shape[3] == 1 else x.contiguous() for x in (q, k, v))
    return q, k, v
