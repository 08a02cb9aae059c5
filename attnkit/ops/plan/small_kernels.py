"""What the operators beside attention itself share."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnkit._errors import InvalidInput, Unavailable
from attnkit.blueprint.selection import selection_key
from attnkit.dsl import Kernel
from attnkit.ops.call.storage import check_storage
from attnkit.ops.call.views import View, layout
from attnkit.ops.modes import choose_executor
from attnkit.ops.plan.launches import Plan, Runnable
from attnkit.ops.recent import Recent
from attnkit.ops.watchers import is_traced
from attnkit.runtime.executor import Executor
from attnkit.runtime.torch_private import in_transform

T = TypeVar("T")
_LOADED: Recent[Runnable] = Recent(1024)
_PLANS: Recent[Any] = Recent(2048)


def planned(kind: Hashable, tensors: Sequence[Tensor], plan: Callable[[Executor], T]) -> T:
    """What `plan` gave for the first call of this kind on tensors of these layouts."""
    executor = choose_executor(tensors[0].device)
    key: tuple[Any, ...] = kind, executor, selection_key(), torch.get_num_threads(), *map(layout, tensors)
    return _PLANS.get(key) or _PLANS.keep(key, plan(executor))


def plan_of(
    executor: Executor,
    trace: Callable[..., Kernel | list[Kernel]],
    arguments: tuple[Hashable, ...],
    views: Mapping[str, View],
    scalars: Mapping[str, float],
    device: torch.device,
    **options: Any,
) -> Plan:
    """The launch of `trace(target, *arguments)`, which is compiled once. `options` are a `Plan`'s."""
    key = executor, selection_key(), trace, arguments
    if (runnable := _LOADED.get(key)) is None:
        traced = trace(executor.target, *arguments)
        runnable = _LOADED.keep(key, Runnable(traced if isinstance(traced, list) else [traced], executor))
    return Plan(runnable, views, scalars, device, **options)


def launch(
    trace: Callable[..., Kernel | list[Kernel]],
    job: Callable[[], Hashable],
    tensors: Mapping[str, Tensor],
    **scalars: float,
) -> None:
    """Run `trace(target, job())`, whose job follows from the tensors' names and layouts and the scalars."""

    def plan(executor: Executor) -> Plan:
        views = {name: View.of(tensor) for name, tensor in tensors.items()}
        return plan_of(executor, trace, (job(),), views, scalars, next(iter(tensors.values())).device)

    planned((trace, *tensors, *scalars.items()), [*tensors.values()], plan).run([*tensors.values()])


def rows_aligned(*tensors: Tensor) -> bool:
    """Whether every row starts and ends at a multiple of 16 bytes."""

    def offsets(tensor: Tensor) -> list[int]:
        steps = [step for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
        return [tensor.data_ptr(), *(count * tensor.itemsize for count in (*steps, tensor.shape[-1]))]

    return not any(offset % 16 for tensor in tensors for offset in offsets(tensor))


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    """The same tensor, unless its last dimension is strided."""
    return tensor if not tensor.ndim or tensor.stride(-1) == 1 or tensor.shape[-1] <= 1 else tensor.contiguous()


def check_dense(tensors: Mapping[str, Any], transformed: bool = False) -> None:
    """Refuse all but dense tensors on the first one's device, which may be `transformed` by `torch.func`."""
    leader = next(iter(tensors))
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.is_nested or tensor.layout is not torch.strided:
            raise InvalidInput(f"{name}: expected a dense torch.Tensor; got {type(tensor).__name__}.")
        if tensor.device != tensors[leader].device:
            raise InvalidInput(
                f"{name}: it is on {tensor.device}, but {leader} is on {tensors[leader].device}. Move it with .to()."
            )
    if is_traced(tensors[leader]) or (transformed and in_transform()):
        return  # a traced tensor has no storage to check
    if in_transform() or any(x.is_neg() or not x.data_ptr() for x in tensors.values()):
        check_storage(tensors.items())


def refuse_gradients(operator: str, tensors: Iterable[Tensor]) -> None:
    """A result that is cut off from autograd would train wrongly, and silently."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise Unavailable(f"{operator} has no backward pass. Call it under torch.no_grad(), or detach its tensors.")
