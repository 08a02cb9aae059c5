"""Runs traced code on the CPU back end and, to compare with, in the interpreter."""

from collections.abc import Callable

import attrs
import pytest
import torch

from attnkit import dsl
from attnkit.backends.cpu import print_kernel
from attnkit.runtime import interpreter
from attnkit.runtime.cpu import CpuKernel
from attnkit.runtime.executor import Binding, Geometry, Loaded
from attnkit.targets import DType, get_target
from attnkit.targets.cpu import Processor, host_processor


@attrs.frozen
class Machine:
    """Traces `body(**tensors)`. Tensors whose names start with "out" are writable."""

    lanes: int
    processor: Processor = attrs.Factory(host_processor)

    def trace(self, body: Callable, **tensors: torch.Tensor) -> dsl.Kernel:
        with dsl.kernel("test", attrs.evolve(get_target("cpu"), plane_size=self.lanes), 1) as kernel:
            declared = {
                name: dsl.Tensor(
                    name,
                    DType.of(tensor.dtype),
                    [None] * tensor.ndim,
                    unit_stride=tensor.stride(-1) == 1,
                    writable=name.startswith("out"),
                )
                for name, tensor in tensors.items()
            }
            body(**declared)
        return kernel

    def text(self, body: Callable, **tensors: torch.Tensor) -> str:
        return print_kernel(self.trace(body, **tensors), self.processor).text

    def run(self, body: Callable, cubes: int = 1, **tensors: torch.Tensor) -> None:
        _launch(CpuKernel(print_kernel(self.trace(body, **tensors), self.processor)), cubes, tensors)

    def agrees(self, body: Callable, cubes: int = 1, **tensors: torch.Tensor) -> None:
        """Assert that it writes exactly what the interpreter does."""
        kernel = self.trace(body, **tensors)
        expected = {name: t.clone() if name.startswith("out") else t for name, t in tensors.items()}
        _launch(interpreter.executor(kernel.target).load(kernel), cubes, expected)
        _launch(CpuKernel(print_kernel(kernel, self.processor)), cubes, tensors)
        torch.testing.assert_close(tensors, expected, rtol=0, atol=0, equal_nan=True)


def _launch(loaded: Loaded, cubes: int, tensors: dict[str, torch.Tensor]) -> None:
    geometries = {name: Geometry(index, tuple(t.shape), t.stride()) for index, (name, t) in enumerate(tensors.items())}
    loaded.bind(Binding(geometries, {}, 1, cubes))([tensor.data_ptr() for tensor in tensors.values()])


def _machine(lanes: int) -> Machine:
    """Narrower planes also get the older instruction sets that have them, where the host can run those."""
    host = host_processor()
    if host.has("avx2") and lanes < 16:
        features = "+avx,+avx2,+fma,+f16c" if lanes == 8 else "+sse4.2"
        return Machine(lanes, Processor(host.triple, "x86-64", features))
    return Machine(lanes)


@pytest.fixture(params=[4, 8, 16], ids="{}-lanes".format)
def machine(request: pytest.FixtureRequest) -> Machine:
    torch.manual_seed(0)
    return _machine(request.param)


@pytest.fixture
def host() -> Machine:
    torch.manual_seed(0)
    return Machine(get_target("cpu").plane_size)
