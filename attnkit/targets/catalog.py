"""Targets by name."""

from attnkit._errors import Unavailable
from attnkit.targets import amd, cpu, nvidia
from attnkit.targets.target import Target

_GPUS = {target.name: target for target in (amd.GFX90A, amd.GFX942, amd.GFX950, nvidia.SM_80, nvidia.SM_90)}


def target_names() -> tuple[str, ...]:
    """The names that `get_target` knows."""
    return (*_GPUS, "cpu")


def get_target(target: str | Target) -> Target:
    """The target of this name, in any letter case. ROCm's suffixes, as in "gfx942:xnack-", are dropped."""
    if isinstance(target, Target):
        return target
    name = str(target).strip().lower().partition(":")[0]
    if name == "cpu":
        return cpu.host()
    if name not in _GPUS:
        raise Unavailable(f"unknown target {target!r}. Use one of: {', '.join(target_names())}.")
    return _GPUS[name]
