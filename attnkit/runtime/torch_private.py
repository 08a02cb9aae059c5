"""PyTorch's private names, for which it has no public equal. Only `ops/compiled/dynamo.py` uses any others."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._functorch.pyfunctorch import coerce_cinterpreter
from torch.autograd import forward_ad, profiler
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from attnkit._errors import Unavailable
from attnkit.runtime.huge_pages import advised

F = TypeVar("F", bound=Callable[..., Any])
_Named = dict[str, torch.Tensor]

EXTENSION = torch._C.__file__
"""The shared library through which torch's own are linked."""
OPERATOR_TYPES = (torch._ops.OpOverloadPacket, torch._ops.OperatorBase)
HigherOrderOperator = torch._ops.HigherOrderOperator
MODULE_STORES = ("_parameters", "_buffers", "_modules")
MODULE_PLUMBING = frozenset(vars(torch.nn.Module())) - {
    "training",
    *MODULE_STORES,
    "_forward_pre_hooks",
    "_forward_hooks",
}
"""A module's attributes that have no part in what it computes."""

in_autocast = torch._C._is_any_autocast_enabled
in_transform = torch._C._are_functorch_transforms_active
without_transforms = torch._C._DisableFuncTorch
without_autocast = torch._C._DisableAutocast
without_torch_function = torch._C.DisableTorchFunction
below_autograd = torch._C._AutoDispatchBelowAutograd
dispatch_modes = _get_current_dispatch_mode_stack

_count_dispatch_modes, _in_function_mode = torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled
_MOST_LEVELS = 63
_NOTHING = contextlib.nullcontext()
_in_jit_trace = torch._C._is_tracing
_guards: Any = torch._C._dynamo.guards  # its stub is incomplete

MODE_PROBES: tuple[Callable[[], object], ...] = (
    torch.is_grad_enabled,
    torch._C._get_deterministic_algorithms,
    _in_function_mode,
    functools.partial(vars(profiler).get, "_is_profiler_enabled"),
    functools.partial(vars(forward_ad).get, "_current_level"),
)
"""They read, with no frame of Python, the modes that `guard_of` does not see."""
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)


def is_watched() -> bool:
    """Whether a tracer or a mode expects all work to pass through the dispatcher."""
    if _in_jit_trace():
        raise Unavailable("torch.jit.trace cannot record attnkit's kernels. Use torch.compile or make_fx.")
    if _in_function_mode() and not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack()):
        return True
    return _count_dispatch_modes() > 0


def is_plain_mode() -> bool:
    """Whether nothing at all watches or transforms calls."""
    return not (
        in_autocast()
        or in_transform()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
        or is_watched()
    )


def is_unobserved() -> bool:
    """Whether there is no tracer, profiler or mode of any kind, not even a default device."""
    return not (_in_function_mode() or profiler._is_profiler_enabled or is_watched())


def guard_of(tensor: torch.Tensor) -> Callable[[Any], bool]:
    """A quick test for a tensor of the same class, kind, device, dtype, shape and strides, and `requires_grad`.

    It takes in the thread's dispatch keys, and so notices autocast, transforms, dispatch modes and `jit.trace`.
    """
    return _guards.TensorGuards(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """`empty_strided`, for use at once. On the current GPU it is Inductor's, which skips the dispatcher."""
    index = device.index  # the CPU has none, and a device's `type` is slow to read
    if index is not None and index == torch._C._cuda_getDevice() and not _count_dispatch_modes():
        return _guards._empty_strided_cuda
    return lambda shape, strides, dtype: advised(torch.empty_strided(shape, strides, dtype=dtype, device=device))


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Within it, tensors are real, and no tracer or counter sees them."""
    return _disable_current_modes() if is_watched() else _NOTHING


def profiled(name: str) -> contextlib.AbstractContextManager[Any]:
    """`record_function`, which is slow even when no profiler runs."""
    return torch.profiler.record_function(name) if profiler._is_profiler_enabled else _NOTHING


def with_forward_gradients() -> contextlib.AbstractContextManager[Any]:
    """Autograd switches them off within a custom function's `jvp`."""
    return forward_ad._set_fwd_grad_enabled(True)


def beneath_jvp(function: Callable[[_Named], _Named], tensors: _Named) -> _Named:
    """`function(tensors)`, for a custom function's `jvp`. Nothing is differentiated at `torch.func.jvp`'s own level
    there, and a further custom function is slow to pass it."""
    functorch, top = torch._C._functorch, torch._C._functorch.peek_interpreter_stack()
    if top is None or top.key() != functorch.TransformType.Jvp:
        return function(tensors)
    plain = {name: functorch._unwrap_for_grad(each, top.level()) for name, each in tensors.items()}
    with with_forward_gradients(), coerce_cinterpreter(top).lower():
        found = function(plain)
    return {name: functorch._wrap_for_grad(each, top.level()) for name, each in found.items()}


def unwrapped(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, without the wrappers around either pass, which only cost time here."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_export() -> bool:
    """Dynamo 2.11 answers `is_exporting()` with True in any compilation."""
    return torch.compiler._is_exporting_flag


def in_custom_function() -> bool:
    """Whether this is within the forward of a `torch.autograd.Function`, which switches both kinds of gradient off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_compilation() -> bool:
    """Whether this thread is within `torch.compile`'s own work, after Dynamo's as well as during it."""
    return torch._guards.CompileContext.try_get() is not None


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a wrapper that vmap or another transform has made."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def innermost_batch(tensor: torch.Tensor | None) -> tuple[int, int]:
    """The level and the size of the last dimension that autograd's own vmap has hidden in a tensor, or zeros."""
    if tensor is None or not torch._C._functorch.is_legacy_batchedtensor(tensor):
        return 0, 0
    sizes = ((level, len(samples_at(tensor, level, 0))) for level in range(_MOST_LEVELS, 0, -1))
    return next((each for each in sizes if each[1]), (0, 0))


def samples_at(tensor: torch.Tensor, level: int, count: int) -> torch.Tensor:
    """With that level's dimension first. A tensor that lacks it is repeated."""
    return torch._remove_batch_dim(tensor, level, count, 0)


def batched_at(samples: torch.Tensor, level: int) -> torch.Tensor:
    return torch._add_batch_dim(samples, 0, level)


def is_view_of(view: torch.Tensor, base: torch.Tensor) -> bool:
    return view._base is base


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    """Whether it is autograd's tensor of zeros, which has no memory."""
    return tensor._is_zerotensor()


def children_of(module: torch.nn.Module) -> list[Any]:
    """Unlike `children`, it keeps repeats and None, and is quick."""
    return [*module._modules.values()]


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    hooked = saved_tensor_hooks() is not None
    plain = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach)
    with plain if hooked else _NOTHING:
        yield


def outside_graphs(function: F) -> F:
    """`torch.compiler.disable`, which imports Dynamo only when the function is called."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(f"attnkit: {reason}")


def keeping_saved_tensors() -> contextlib.AbstractContextManager[Any]:
    """Within it, a backward pass is compiled so that it can be run again."""
    from torch._functorch import config

    return config.patch(donated_buffer=False)


def flash_attention(*arguments: Any, **options: Any) -> Any:
    """PyTorch's build of FlashAttention-2, which also takes packed sequences."""
    return torch.ops.aten._flash_attention_forward(*arguments, **options)


def stream_getter() -> Callable[[int], int]:
    """A quick function that gives a GPU's current stream. Builds for the CPU have none."""
    return torch._C._cuda_getCurrentRawStream


def device_getter() -> Callable[[], int]:
    """Likewise, the thread's current GPU."""
    return torch._C._cuda_getDevice
