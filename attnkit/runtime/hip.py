"""Launches on an AMD GPU, through the HIP runtime that ROCm PyTorch has loaded, on torch's current stream."""

from __future__ import annotations

import contextlib
import ctypes
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import torch

from attnkit.backends.source import KernelSource
from attnkit.dsl import Kernel
from attnkit.runtime import torch_private
from attnkit.runtime.arguments import ArgumentBlock, Given, pack
from attnkit.runtime.compilers import compile_source
from attnkit.runtime.compilers.meanwhile import source_of
from attnkit.runtime.driver import Driver
from attnkit.runtime.executor import Binding, Launch, one_by_one
from attnkit.runtime.failures import Failures
from attnkit.runtime.first_launch import require_sound
from attnkit.runtime.hip_library import runtime_of
from attnkit.runtime.process import fork_waits_for
from attnkit.targets.catalog import amd_device

_MAPPED_AND_COHERENT = 0x2 | 0x40000000  # hipHostMallocMapped, hipHostMallocCoherent
_probing = fork_waits_for()


def _open_driver() -> Driver:
    library = runtime_of(torch_private.EXTENSION)
    library.hipGetErrorString.restype = ctypes.c_char_p

    def describe(status: int) -> str:
        library.hipGetLastError()  # Clear it, or torch would blame it on its own next kernel.
        return library.hipGetErrorString(status).decode()

    return Driver(library, "hip", describe)


class HipExecutor:
    """One AMD GPU, which ROCm PyTorch calls `cuda:device_index`."""

    def __init__(self, device_index: int) -> None:
        self.index = device_index
        self.driver = _open_driver()
        self.failures = Failures(self._mapped_word)
        # From torch, because the layout of hipDeviceProp_t differs between ROCm releases.
        properties = torch.cuda.get_device_properties(device_index)
        self.target = amd_device(properties.gcnArchName)
        self.chip: str = properties.gcnArchName
        self.memory = torch.device("cuda", device_index)
        self.trusted = False
        """Whether kernels may be loaded without probing the chip first."""
        self._processors: int = properties.multi_processor_count
        # HIP may read a code object again after loading it, so the bytes must last.
        self._binaries: list[bytes] = []

    def processors(self) -> int:
        return self._processors

    def raise_failures(self) -> None:
        self.failures.raise_any()

    def _mapped_word(self) -> tuple[ctypes.c_uint32, int]:
        with self.current():
            return self.driver.mapped_word("hipHostMalloc", _MAPPED_AND_COHERENT, "hipHostGetDevicePointer")

    def versions(self) -> dict[str, str]:
        """Of the software between a code object and the chip."""
        found = {}
        for name, function in (("HIP runtime", "hipRuntimeGetVersion"), ("HIP driver", "hipDriverGetVersion")):
            version = ctypes.c_int()
            self.driver.call(function, ctypes.byref(version))
            found[name] = str(version.value)
        try:
            return found | {"amdgpu": Path("/sys/module/amdgpu/version").read_text().strip()}
        except OSError:  # The module that comes with Linux has no version of its own.
            return found | {"amdgpu": platform.release()}

    def load(self, kernel: Kernel) -> HipFunction:
        with _probing:
            if not self.trusted:
                machine = [self.chip, *self.versions().values()]
                require_sound(self.target, machine, self._load, self.memory, self._capturing)
                self.trusted = True
        return self._load(kernel)

    def bind_all(self, kernels: Sequence[tuple[HipFunction, Binding]]) -> Launch:
        return one_by_one(kernels)

    def _load(self, kernel: Kernel) -> HipFunction:
        return self.load_source(source_of(kernel))

    def _capturing(self) -> bool:
        """Waiting for any device spoils a capture, so the thread's own counts as well as this one."""
        with self.current():
            here = torch.cuda.is_current_stream_capturing()
        return here or torch.cuda.is_current_stream_capturing()

    def load_source(self, source: KernelSource) -> HipFunction:
        """Compile and load source that is already printed."""
        binary = compile_source(source).binary
        self._binaries.append(binary)
        with self.current():
            return HipFunction(self, source, self.driver.load_function(binary, source.name))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this device the thread's own, for the block."""
        previous = ctypes.c_int()
        self.driver.call("hipGetDevice", ctypes.byref(previous))
        self.driver.call("hipSetDevice", self.index)
        try:
            yield
        finally:
            self.driver.call("hipSetDevice", previous)


@attrs.frozen(eq=False)
class HipFunction:
    """A kernel on one GPU."""

    device: HipExecutor
    source: KernelSource
    handle: ctypes.c_void_p

    def bind(self, binding: Binding) -> Launch:
        device, source, handle = self.device, self.source, self.handle
        packed = pack(source.arguments, device.failures.watching(source, binding))

        def new_block() -> tuple[Given, ArgumentBlock]:
            given = Given(binding)
            return given, ArgumentBlock(source.arguments, binding, packed, given)

        # Each launch takes a block for itself, so threads need no lock. There are as many as have ever run at once.
        spare = [new_block()]

        index, cubes, units = device.index, binding.cubes, source.block
        launch_kernel = device.driver.library.hipModuleLaunchKernel
        current_device, current_stream = torch_private.device_getter(), torch_private.stream_getter()

        def enqueue(block: ArgumentBlock) -> None:
            stream = ctypes.c_void_p(current_stream(index))
            # The source declares its shared memory, so none is requested here.
            if status := launch_kernel(handle, cubes, 1, 1, units, 1, 1, 0, stream, block.parameters, None):
                raise device.driver.error(f"launching {source.name}", status)

        def launch(addresses: Sequence[int]) -> None:
            try:
                given, block = spare.pop()
            except IndexError:
                given, block = new_block()
            given.fill(addresses)
            if current_device() == index:
                enqueue(block)
            else:
                with device.current():
                    enqueue(block)
            spare.append((given, block))

        return launch
