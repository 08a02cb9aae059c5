"""A problem's kernels as tile IR, for the commands that look inside them."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from attnkit.blueprint import Blueprint, Config
from attnkit.components.kernels.common.passes import KernelPass, Role, kernels_of
from attnkit.components.kernels.prepare.append import Appended, append_kernel
from attnkit.dsl import Kernel
from attnkit.ops.call.call import Call
from attnkit.ops.captures.hooks import Hooks
from attnkit.ops.plan.program import TracedProblem
from attnkit.ops.problem import Problem
from attnkit.targets import Target


@attrs.frozen
class Passes:
    """What `Attention.emit` prints, in training mode."""

    config: Config
    call: Call
    passes: dict[str, Sequence[KernelPass]]
    """Of "forward", and of "backward" and "append" where the problem has them, in launch order."""

    @property
    def kernels(self) -> dict[str, list[Kernel]]:
        return {name: kernels_of(passes) for name, passes in self.passes.items()}

    @classmethod
    def trace(cls, blueprint: Blueprint, problem: Problem, target: Target, exported: bool = False) -> Passes:
        traced = TracedProblem(Hooks(blueprint), problem, target, blueprint.dropout > 0, exported)
        call = traced.call
        passes: dict[str, Sequence[KernelPass]] = {"forward": traced.forward.passes}
        if traced.backward is not None:
            passes["backward"] = traced.backward
        if problem.sequences == "paged":
            parts = [_appended("k", "key", call), *[_appended("v", "value", call)] * (not problem.shared_values)]
            passes["append"] = [KernelPass(Role.PREPARE, append_kernel(target, tuple(parts), packed=True, paged=True))]
        return cls(traced.config, call, passes)


def _appended(name: str, role: str, call: Call) -> Appended:
    """Floats are scaled and rounded into an fp8 cache. Integer codes are copied as they are."""
    signature, stored = call.signature, call.signature.stored(role)
    kept = stored.dtype if stored else signature.dtype
    format = stored.format if stored and stored.format.startswith("float8") else None
    return Appended(
        name,
        call.views[role].shape[3],
        given=signature.dtype if format else kept,
        stored=kept,
        format=format,
        scaled="number" if format else None,
        aligned=signature.aligned,
    )
