"""A blueprint's programs for one kind of call, traced once, and their kernels."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import attrs
import torch

from attnkit._errors import InvalidConfig
from attnkit.blueprint import Blueprint, Implementation
from attnkit.blueprint.blueprint import forced_for, row_program_of
from attnkit.blueprint.selection import selection_key
from attnkit.components.kernels.common.passes import kernels_of
from attnkit.components.kernels.sweep.kernel import Passes, sweep_passes
from attnkit.components.kernels.sweep.trace import TracedPairs
from attnkit.dsl.pairs import Program, schedule
from attnkit.ops.captures.hooks import Snapshot
from attnkit.ops.captures.tensors import Captures
from attnkit.ops.plan.hook_trace import Setting
from attnkit.ops.plan.launches import Runnable
from attnkit.ops.recent import Recent
from attnkit.runtime.executor import Executor
from attnkit.targets import DType

_OF_ONE_PASS = ("stage", "tiling", "memory", "schedule", "batch")
_Loaded = tuple[Passes, Runnable]


class Programs:
    """It keeps no hook alive, and needs none again."""

    def __init__(self, blueprint: Blueprint, captured: list[torch.Tensor], setting: Setting) -> None:
        assert setting.asked is not None
        forced, self.captures = forced_for(blueprint, setting.target.name), Captures(setting.device)
        with self.captures.tracing(captured):
            self.traced = TracedPairs(blueprint, setting.request(blueprint), setting.asked)
        for name in _OF_ONE_PASS if row_program_of(blueprint) is not None and not self.traced.is_softmax else ():
            if getattr(forced, name) is not None:
                raise InvalidConfig(f"{name}: a row program's passes all take this from `backward`. Set it there.")
        self._how = Blueprint(**{name: getattr(forced, name) for name in attrs.fields_dict(Implementation)})
        self._kept: Recent[dict[str, DType]] = Recent(64)
        self._loaded: Recent[_Loaded] = Recent(64)
        self.plans: Recent[Any] = Recent(256)

    def kept(self, program: Program, given: Sequence[str]) -> dict[str, DType]:
        """The numbers for each row that a program leaves for its derivatives, if it is given these tensors."""
        if (known := self._kept.get((program, given))) is not None:
            return known
        leaves = schedule(program, given).kept
        return self._kept.keep((program, given), {program.graph.name(leaf): leaf.dtype for leaf in leaves})

    def passes(self, program: Program, given: Collection[str], reproducible: bool) -> Passes:
        return sweep_passes(self.traced, program, self._how, given, reproducible)

    def loaded(self, program: Program, given: Sequence[str], reproducible: bool, executor: Executor) -> _Loaded:
        key = program, frozenset(given), reproducible, executor
        if (known := self._loaded.get(key)) is not None:
            return known
        passes = self.passes(program, given, reproducible)
        runnable = Runnable(kernels_of(passes.passes), executor, device=self.captures.device)
        runnable.load()
        return self._loaded.keep(key, (passes, runnable))


_KNOWN: Recent[Programs] = Recent(256)


def programs_of(blueprint: Blueprint, seen: Snapshot, setting: Setting) -> Programs:
    """Find or trace those of hooks that have been identified."""
    key = seen.key, setting, selection_key()
    return _KNOWN.get(key) or _KNOWN.keep(key, Programs(blueprint, seen.tensors, setting))
