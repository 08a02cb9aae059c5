"""Emitted kernels, for reading or for use elsewhere."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs
import torch

from attnkit.backends import cpu, gpu
from attnkit.backends.signature import Argument
from attnkit.backends.source import KernelSource
from attnkit.blueprint import Config
from attnkit.components.kernels.common.passes import KernelPass, Role, kernels_of
from attnkit.dsl.ir import Work
from attnkit.ops.call.views import View
from attnkit.ops.captures.hooks import Hooks
from attnkit.ops.plan.autograd import is_reproducible
from attnkit.ops.plan.backward import gradient_views, gradients_of
from attnkit.ops.plan.forward import forward_views
from attnkit.ops.plan.hook_trace import Setting, identify
from attnkit.ops.plan.launches import Sizing
from attnkit.ops.plan.specialised import Traced
from attnkit.ops.problem import Problem, call_of, wanted_gradients
from attnkit.runtime.compilers import Compiled, compile_source
from attnkit.targets import Target


@attrs.frozen
class EmittedKernel:
    """One kernel and its launch. Grids and blocks have one dimension."""

    name: str
    role: Role
    """It is "attend" for a kernel that meets the scores; or else "plan", "prepare", "delta" or "finish"."""
    source: str
    signature: tuple[Argument, ...]
    grid: int
    """Cubes, for the problem that was given."""
    block: int
    shared_bytes: int
    terms: Mapping[str, Work] = attrs.field(repr=False, hash=False)
    """What its scores compute for each "row", "column" and "diagonal" of a tile, and for each "score"."""
    _printed: KernelSource = attrs.field(repr=False)

    def compile(self) -> Compiled:
        """The machine code of a GPU kernel, with its assembly and the resources that it takes."""
        return compile_source(self._printed)


@attrs.frozen
class Program:
    """The kernels of one call, in launch order."""

    config: Config = attrs.field(repr=False)
    """For a row program, that of the same variant with a softmax."""
    kernels: tuple[EmittedKernel, ...]
    workspace_bytes: int
    backward: Program | None = None
    """The backward pass, if the problem has one."""

    @property
    def main(self) -> EmittedKernel:
        """The first kernel that attends."""
        return next(kernel for kernel in self.kernels if kernel.role is Role.ATTEND)

    @property
    def source(self) -> str:
        """That one's source. Each kernel is a translation unit of its own."""
        return self.main.source

    def compile(self) -> Compiled:
        """Compile every kernel, and return that one's machine code. No GPU is needed."""
        return {kernel.source: kernel.compile() for kernel in self.kernels}[self.source]


def emit(
    config: Config,
    passes: Sequence[KernelPass],
    views: Mapping[str, View],
    scalars: Mapping[str, float],
    processors: int,
) -> Program:
    """Print traced kernels."""
    workspaces, counts = Sizing(kernels_of(passes))(views, scalars, processors)
    emitted, print_kernel = [], (cpu if config.request.target.vendor == "cpu" else gpu).print_kernel
    for each, cubes in zip(passes, counts, strict=True):
        kernel = each.kernel
        printed = print_kernel(kernel)
        emitted.append(
            EmittedKernel(
                printed.name,
                each.role,
                printed.text,
                printed.arguments,
                cubes,
                printed.block,
                printed.shared_bytes,
                kernel.terms,
                printed,
            )
        )
    return Program(config, tuple(emitted), sum(each.bytes for each in workspaces))


class TracedProblem:
    """A problem's kernels for any target, as tile IR."""

    def __init__(self, hooks: Hooks, problem: Problem, target: Target, dropout: bool, exported: bool = False) -> None:
        """`exported` kernels are for launchers that give hooks' tensors as they are."""
        blueprint, seen = hooks.blueprint, hooks.snapshot()
        self.call = call_of(problem, blueprint, dropout, target)
        if exported:
            self.call = attrs.evolve(self.call, signature=self.call.signature.for_any_strides)
        setting = Setting(self.call.signature, target, seen.tensors[0].device if seen.tensors else torch.device("cpu"))
        captured = identify(blueprint, seen, setting).tensors
        self.forward = Traced(blueprint, captured, setting)
        self.config, self._captured = self.forward.config(blueprint), self.forward.captures.tensors(captured)
        self.backward: list[KernelPass] | None = None
        if problem.backward:
            wanted = wanted_gradients(problem, self._captured)
            self.backward = self.forward.backward_passes(blueprint, captured, wanted, is_reproducible(blueprint))

    def program(self) -> Program:
        """The same, printed."""
        config, views = self.config, forward_views(self.forward, self.call, self._captured)
        program = emit(config, self.forward.passes, views, self.call.scalars, 1)
        if self.backward is None:
            return program
        views |= {"output_gradient": views["output"], "lse_gradient": views["lse"]}
        views |= gradient_views(
            gradients_of(kernels_of(self.backward)), views, {name: x.shape for name, x in views.items()}
        )
        return attrs.evolve(program, backward=emit(config, self.backward, views, self.call.scalars, 1))
