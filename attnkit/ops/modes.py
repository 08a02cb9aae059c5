"""Sends CPU tensors through the simulator or the interpreter, in this thread or task."""

import contextlib
import contextvars
import functools

import torch

from attnkit._context import setting
from attnkit._errors import InvalidInput
from attnkit.runtime.devices import executor_for
from attnkit.runtime.executor import Executor
from attnkit.targets import Target, get_target

override: contextvars.ContextVar[Executor | None] = contextvars.ContextVar("attnkit_executor", default=None)
running_on = functools.partial(setting, override)


def simulate(target: str | Target, *, seed: int = 0) -> contextlib.AbstractContextManager[None]:
    """Within the block, CPU tensors run through the HIP source for an AMD target. `seed` orders the waves."""
    from attnkit.runtime import simulator

    return running_on(simulator.executor(get_target(target), seed))


def interpret(target: str | Target = "cpu") -> contextlib.AbstractContextManager[None]:
    """Within the block, CPU tensors run through the reference interpreter, with the components of `target`."""
    from attnkit.runtime import interpreter

    return running_on(interpreter.executor(get_target(target)))


def choose_executor(device: torch.device) -> Executor:
    """What runs kernels for tensors on this device, here and now."""
    executor = override.get()
    if executor is not None and device.type != "cpu":
        raise InvalidInput(f"simulate and interpret take CPU tensors; these are on {device}. Move them with .cpu().")
    return executor or executor_for(device)
