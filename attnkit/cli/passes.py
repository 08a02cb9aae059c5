"""A problem's kernels as tile IR, for the commands that look inside them."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import torch

from attnkit.blueprint import Blueprint, Config
from attnkit.dsl import Kernel
from attnkit.ops.autograd import is_reproducible
from attnkit.ops.call import Call
from attnkit.ops.captures import Hooks
from attnkit.ops.problem import Problem, call_of
from attnkit.ops.specialised import Traced
from attnkit.targets import Target


@attrs.frozen
class Passes:
    """What `Attention.emit` prints, in training mode."""

    config: Config
    call: Call
    kernels: dict[str, Sequence[Kernel]]
    """Of "forward" and, if the problem has one, of "backward", in launch order."""

    @classmethod
    def trace(cls, blueprint: Blueprint, problem: Problem, target: Target) -> Passes:
        roots, call = Hooks(blueprint).snapshot().roots, call_of(problem, blueprint, blueprint.dropout > 0)
        traced = Traced(blueprint, roots, call.signature, target, roots[0].device if roots else torch.device("cpu"))
        kernels: dict[str, Sequence[Kernel]] = {"forward": traced.kernels}
        if problem.backward:
            others = {f"input_{name}": x for name, x in problem.inputs.items()} | (traced.captures.tensors(roots) or {})
            wanted = {"query", "key", "value", *(name for name, x in others.items() if getattr(x, "requires_grad", 0))}
            kernels["backward"] = traced.backward_kernels(roots, frozenset(wanted), is_reproducible(blueprint))
        return cls(traced.config, call, kernels)
