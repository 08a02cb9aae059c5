"""The executor that runs kernels through the reference interpreter."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from attnkit.backends.interpreter import Arguments, GlobalTensor, Program
from attnkit.dsl import Kernel
from attnkit.runtime.executor import Binding, Executor, Launch, Loaded
from attnkit.targets import Target


@attrs.frozen
class _Interpreted:
    program: Program

    def bind(self, binding: Binding) -> Launch:
        shapes = {name: geometry.shape for name, geometry in binding.tensors.items()}
        geometries = [(spec, binding.tensors[spec.name]) for spec in self.program.tensors]

        def launch(addresses: Sequence[int]) -> None:
            tensors = {
                spec.name: GlobalTensor(spec, addresses[index], shape, strides)
                for spec, (index, shape, strides) in geometries
            }
            scalars = {**binding.scalars, **{name: addresses[index] for name, index in binding.numbers.items()}}
            self.program.run(Arguments(tensors, shapes, scalars, binding.processors, binding.cubes))

        return launch


@attrs.frozen(cache_hash=True)
class _Interpreter(Executor):
    target: Target

    def processors(self) -> int:
        # Few, so that small problems make persistent cubes loop; odd, so that work divides unevenly.
        return 3

    def load(self, kernel: Kernel) -> Loaded:
        return _Interpreted(Program(kernel))


@functools.cache
def executor(target: Target) -> Executor:
    """Interprets kernels traced for this target, on CPU memory."""
    return _Interpreter(target)
