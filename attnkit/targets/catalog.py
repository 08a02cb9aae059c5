"""Targets by name."""

from attnkit._errors import Unavailable
from attnkit.targets import amd, cpu, nvidia
from attnkit.targets.target import Target

_GPUS = {target.name: target for target in (*amd.CHIPS, nvidia.SM_80, nvidia.SM_90)}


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
    found = amd.plain_chip(name) if name in amd.PLAIN_CHIPS else _GPUS.get(name)
    if found is None:
        raise Unavailable(f"unknown target {target!r}. Use one of: {', '.join(target_names())}.")
    return found


def amd_device(architecture: str) -> Target:
    """The target of a chip that a driver reports. Its name is no misspelling, so an unknown one gets plain FMA."""
    name = architecture.partition(":")[0]
    return _GPUS.get(name) or amd.plain_chip(name) or get_target(name)
