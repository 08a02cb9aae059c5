"""Chooses the executor for a torch device."""

import functools
import os

import torch

from attnkit._errors import Unavailable, without_numba
from attnkit.runtime.executor import Executor
from attnkit.targets import get_target


def executor_for(device: torch.device) -> Executor:
    """What runs kernels on tensors of this device. A GPU with no index is the current one."""
    if device.index is None and device.type == "cuda" and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return _executor_for(device)


def memory_of(device: torch.device) -> int:
    """All the bytes that a device has, free or not."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@functools.cache
def _executor_for(device: torch.device) -> Executor:
    if device.type == "cpu":
        try:
            from attnkit.runtime import cpu
        except ImportError as error:
            raise without_numba(error) from error
        return cpu.CpuExecutor(get_target("cpu"))
    if device.type != "cuda":
        raise Unavailable(f"attnkit has no kernels for the device {device}. Use the CPU, or an AMD or NVIDIA GPU.")
    if not torch.cuda.is_available():
        raise Unavailable(f"PyTorch cannot reach the device {device}. Install its ROCm or CUDA build, and the driver.")
    from attnkit.runtime import cuda, hip

    return hip.HipExecutor(device.index) if torch.version.hip else cuda.CudaExecutor(device.index)
