"""Launches on an NVIDIA GPU, in torch's primary context and on its current stream."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence

import attrs
import torch

from attnkit._errors import Unavailable
from attnkit.backends.source import KernelSource
from attnkit.dsl import Kernel
from attnkit.runtime import torch_private
from attnkit.runtime.arguments import ArgumentBlock, pack
from attnkit.runtime.compilers import compile_source
from attnkit.runtime.compilers.meanwhile import source_of
from attnkit.runtime.driver import Driver
from attnkit.runtime.executor import Binding, Launch
from attnkit.runtime.failures import Failures
from attnkit.runtime.tensor_maps import TensorMapSlot, point_maps
from attnkit.targets import Target, get_target

LIBRARY = "libcuda.so.1"

# Values of cuda.h's CUdevice_attribute and CUfunction_attribute.
_PROCESSOR_COUNT = 16
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
_SHARED_BYTES_OPT_IN = 97
_MAX_DYNAMIC_SHARED_BYTES = 8

_DEVICE_MAPPED = 2  # CU_MEMHOSTALLOC_DEVICEMAP


def target_of(major: int, minor: int, shared_bytes: int) -> Target:
    """The target for a compute capability. Only 9.0 has Hopper's instructions; every other runs Ampere's."""
    if major < 8:
        raise Unavailable(f"this GPU has compute capability {major}.{minor}; attnkit needs 8.0 (Ampere) or newer.")
    if (major, minor) == (9, 0):
        return get_target("sm_90")
    return attrs.evolve(get_target("sm_80"), name=f"sm_{major}{minor}", shared_bytes=shared_bytes)


def _open_driver() -> Driver:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise Unavailable(f"{LIBRARY} was not found. Install NVIDIA's driver.") from error

    def describe(status: int) -> str:
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        return (text.value or b"unknown error").decode()

    if status := library.cuInit(0):
        raise Unavailable(f"NVIDIA's driver did not start: {describe(status)}. Check that nvidia-smi lists a GPU.")
    return Driver(library, "cu", describe)


class CudaExecutor:
    """One NVIDIA GPU: torch's device `cuda:device_index`."""

    def __init__(self, device_index: int) -> None:
        self.index = device_index
        self.driver = _open_driver()
        self.failures = Failures(self._mapped_word)
        self._device = ctypes.c_int()
        self.driver.call("cuDeviceGet", ctypes.byref(self._device), device_index)
        self.target = target_of(*map(self._attribute, (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _SHARED_BYTES_OPT_IN)))
        self._processors = self._attribute(_PROCESSOR_COUNT)
        torch.cuda.init()
        self.context = ctypes.c_void_p()
        self.driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), self._device)

    def processors(self) -> int:
        return self._processors

    def raise_failures(self) -> None:
        self.failures.raise_any()

    def _mapped_word(self) -> tuple[ctypes.c_uint32, int]:
        with self.current():
            return self.driver.mapped_word("cuMemHostAlloc", _DEVICE_MAPPED, "cuMemHostGetDevicePointer_v2")

    def load(self, kernel: Kernel) -> CudaFunction:
        return self.load_source(source_of(kernel))

    def load_source(self, source: KernelSource) -> CudaFunction:
        """Compile and load source that is already printed."""
        binary = compile_source(source).binary
        with self.current():
            handle = self.driver.load_function(binary, source.name)
            self.driver.call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED_BYTES, source.shared_bytes)
        return CudaFunction(self, source, handle)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this device's context the thread's own, for the block."""
        self.driver.call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            self.driver.call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    @functools.cached_property
    def placeholder(self) -> int:
        """An address on the device, for the tensor maps of empty tensors."""
        address = ctypes.c_uint64()
        with self.current(), self.driver.outside_capture():
            self.driver.call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(256))
        return address.value

    def _attribute(self, attribute: int) -> int:
        value = ctypes.c_int()
        self.driver.call("cuDeviceGetAttribute", ctypes.byref(value), attribute, self._device)
        return value.value


class _LaunchConfig(ctypes.Structure):
    """CUlaunchConfig: the grid, the block and the shared bytes; the stream; the attributes and their number."""

    _fields_ = (
        ("sizes", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("count", ctypes.c_uint),
    )


_LAUNCH_EARLY = (ctypes.c_uint64 * 9)(6, 1)
"""A CUlaunchAttribute: programmatic stream serialisation, allowed."""


@attrs.frozen(eq=False)
class CudaFunction:
    """A kernel on one GPU."""

    device: CudaExecutor
    source: KernelSource
    handle: ctypes.c_void_p

    def bind(self, binding: Binding) -> Launch:
        device, source, handle = self.device, self.source, self.handle
        packed = pack(source.arguments, device.failures.watching(source, binding))
        mapped = [(each, binding.tensors[each.source]) for each in source.arguments if each.kind == "tensor_map"]
        placeholder = device.placeholder if any(0 in geometry.shape for _, geometry in mapped) else 0
        # Each launch takes a block for itself, so threads need no lock. There are as many as have ever run at once.
        spare = [_Block(source, binding, packed, placeholder)]

        index, context, driver = device.index, device.context.value, device.driver
        get_context, launch_kernel = driver.library.cuCtxGetCurrent, driver.library.cuLaunchKernelEx
        current_stream = torch_private.stream_getter()

        def launch(addresses: Sequence[int]) -> None:
            try:
                block = spare.pop()
            except IndexError:
                block = _Block(source, binding, packed, placeholder)
            if get_context(block.context_address) or block.context.value != context:
                spare.append(block)
                with device.current():
                    return launch(addresses)
            block.point_at(addresses)
            if block.maps:
                point_maps(block.maps, addresses, driver)
            block.config.stream = current_stream(index)
            if status := launch_kernel(block.config_address, handle, block.parameters, None):
                raise driver.error(f"launching {source.name}", status)
            spare.append(block)

        return launch


class _Block(ArgumentBlock):
    """The arguments, and the other ctypes values that a launch would otherwise create each time."""

    def __init__(self, source: KernelSource, binding: Binding, packed: bytes, placeholder: int) -> None:
        super().__init__(source.arguments, binding, packed)
        self.maps = [
            TensorMapSlot(argument, binding.tensors[argument.source], self.address, placeholder)
            for argument in source.arguments
            if argument.kind == "tensor_map"
        ]
        sizes = binding.cubes, 1, 1, source.block, 1, 1, source.shared_bytes
        self.config = _LaunchConfig(sizes, None, ctypes.addressof(_LAUNCH_EARLY), int(source.follows))
        self.context = ctypes.c_void_p()
        self.config_address, self.context_address = ctypes.byref(self.config), ctypes.byref(self.context)
