"""Chooses a device, and checks and times attention on it."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from attnkit import testing
from attnkit._errors import InvalidInput
from attnkit.blueprint import Blueprint
from attnkit.cli.workload import Tensors
from attnkit.ops.attention import Attention
from attnkit.runtime.devices import executor_for
from attnkit.targets import Target, get_target


def choose_device(name: str | None, simulated: bool = False) -> torch.device:
    """The device of this name, or else a GPU if there is one and kernels are not `simulated`."""
    if simulated and name not in (None, "cpu"):
        raise InvalidInput("--device: the simulator runs on the host. Leave it out.")
    try:
        device = torch.device(name or ("cuda" if not simulated and torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise InvalidInput(f"--device: expected cpu, cuda or cuda:N; got {name!r}.") from None
    if device.type == "cuda" and torch.cuda.is_available() and (device.index or 0) >= torch.cuda.device_count():
        raise InvalidInput(f"--device: there is no {device}; this machine has {torch.cuda.device_count()} GPUs.")
    return device


def choose_target(name: str | None) -> Target:
    """The target of this name, or else this machine's."""
    return get_target(name) if name else executor_for(choose_device(None)).target


def attending(blueprint: Blueprint, tensors: Tensors, backward: bool = False) -> Callable[[], torch.Tensor]:
    """A call with dropout off, which returns the output. With `backward`, it also finds tracked tensors' gradients."""
    attend, given = Attention(blueprint).eval(), (tensors.q, tensors.k, tensors.v, *tensors.inputs.values())
    sources = [each for each in given if getattr(each, "requires_grad", False)]

    def call() -> torch.Tensor:
        with torch.set_grad_enabled(backward):
            output = attend(tensors.q, tensors.k, tensors.v, inputs=tensors.inputs)
        if backward:
            torch.autograd.grad(output, sources, output.detach(), retain_graph=True, allow_unused=True)
        return output

    return call


def inaccuracy(output: torch.Tensor, blueprint: Blueprint, tensors: Tensors) -> str | None:
    """How an output, or its gradients if it has any, break the accuracy rule; or None."""
    try:
        testing.assert_accurate(output, blueprint, tensors.q, tensors.k, tensors.v, inputs=tensors.inputs)
        if output.requires_grad:
            testing.assert_accurate_gradients(output, blueprint, tensors.q, tensors.k, tensors.v, inputs=tensors.inputs)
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


def warm_times(calls: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """The median seconds of each call, over seven batches of about 30 ms. They take turns, so load slows all alike."""
    for call in calls:
        call()
    batches = [(call, max(1, min(1000, round(0.03 / elapsed(call, device))))) for call in calls]
    rounds = [[elapsed(call, device, repeats) for call, repeats in batches] for _ in range(7)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
