"""Chooses a device, and checks and times attention on it."""

import statistics
import time
from collections.abc import Callable

import torch

from attnkit import testing
from attnkit._errors import InvalidInput
from attnkit.blueprint import Blueprint
from attnkit.cli.workload import Tensors
from attnkit.ops.attention import Attention
from attnkit.runtime.devices import executor_for
from attnkit.targets import Target, get_target


def choose_device(name: str | None) -> torch.device:
    """The device of this name, or else a GPU if there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise InvalidInput(f"--device: expected cpu, cuda or cuda:N; got {name!r}.") from None
    if device.type == "cuda" and torch.cuda.is_available() and (device.index or 0) >= torch.cuda.device_count():
        raise InvalidInput(f"--device: there is no {device}; this machine has {torch.cuda.device_count()} GPUs.")
    return device


def choose_target(name: str | None) -> Target:
    """The target of this name, or else this machine's."""
    return get_target(name) if name else executor_for(choose_device(None)).target


def inference(blueprint: Blueprint, tensors: Tensors) -> Callable[[], torch.Tensor]:
    """A forward call, with dropout off."""
    attend = Attention(blueprint).eval()

    def call() -> torch.Tensor:
        with torch.no_grad():
            return attend(tensors.q, tensors.k, tensors.v, inputs=tensors.inputs)

    return call


def inaccuracy(output: torch.Tensor, blueprint: Blueprint, tensors: Tensors) -> str | None:
    """How an output breaks the accuracy rule, or None."""
    try:
        testing.assert_accurate(output, blueprint, tensors.q, tensors.k, tensors.v, inputs=tensors.inputs)
    except AssertionError as error:
        return str(error)
    return None


def elapsed(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Seconds for each of some calls in a row, once the device has finished them."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(repeats):
        call()
    return (now() - start) / repeats


def warm_time(call: Callable[[], object], device: torch.device) -> float:
    """The median seconds of a call, over seven batches that each last about 30 ms."""
    call()
    repeats = max(1, min(1000, round(0.03 / elapsed(call, device))))
    return statistics.median(elapsed(call, device, repeats) for _ in range(7))
