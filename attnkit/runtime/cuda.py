"""Launches on an NVIDIA GPU, in torch's primary context and on its current stream."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from attnkit._errors import Unavailable
from attnkit.backends.signature import Argument
from attnkit.backends.source import KernelSource
from attnkit.dsl import Kernel
from attnkit.runtime import torch_private
from attnkit.runtime.arguments import ArgumentBlock, Given, pack
from attnkit.runtime.compilers import compile_source
from attnkit.runtime.compilers.meanwhile import source_of
from attnkit.runtime.driver import Driver
from attnkit.runtime.executor import Binding, Geometry, Launch, one_by_one
from attnkit.runtime.failures import Failures
from attnkit.runtime.tensor_maps import encode_map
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
        self._holding = ctypes.PyDLL(LIBRARY)
        """For functions that never wait, and so are not worth giving up the GIL."""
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

    def bind_all(self, kernels: Sequence[tuple[CudaFunction, Binding]]) -> Launch:
        """Between a model's operators the host's caches are cold, so the kernels share all that they can."""
        if not kernels:
            return one_by_one(kernels)
        # Each launch takes one for itself, so threads need no lock. There are as many as have ever run at once.
        spare = [self._prepared(kernels)]
        index, context, current_stream = self.index, self.context.value, torch_private.stream_getter()
        get_context, readdress = self._holding.cuCtxGetCurrent, self._holding.cuTensorMapReplaceAddress
        launch_kernel = self.driver.library.cuLaunchKernelEx

        def launch(addresses: Sequence[Any]) -> None:
            try:
                own = spare.pop()
            except IndexError:
                own = self._prepared(kernels)
            if get_context(own.context_address) or own.context.value != context:
                spare.append(own)
                with self.current():
                    return launch(addresses)
            if own.given.fill(addresses):
                for address, place, shift in own.shifted:
                    address.value = addresses[place] - shift
                for tensor_map, address in own.maps:
                    if status := readdress(tensor_map, address):
                        raise self.driver.error("cuTensorMapReplaceAddress", status)
            if (stream := current_stream(index)) != own.stream:
                for config in own.configs:
                    config.stream = own.stream = stream
            for name, config, handle, parameters in own.launches:
                if status := launch_kernel(config, handle, parameters, None):
                    raise self.driver.error(f"launching {name}", status)
            spare.append(own)

        return launch

    def _prepared(self, kernels: Sequence[tuple[CudaFunction, Binding]]) -> _Prepared:
        with self.current():
            return _Prepared(self, kernels)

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
        """An address on the device, for tensor maps that have no other."""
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
        return self.device.bind_all([(self, binding)])


class _Prepared:
    """The arguments of a call's kernels, and the other ctypes values that a launch would otherwise create each time."""

    def __init__(self, device: CudaExecutor, kernels: Sequence[tuple[CudaFunction, Binding]]) -> None:
        self.given, self.context, self.stream = Given(kernels[0][1]), ctypes.c_void_p(), 0
        self.context_address = ctypes.byref(self.context)
        self.maps: list[tuple[ctypes.c_void_p, ctypes.c_void_p]] = []
        """Each tensor map, and the address that it must be given."""
        self.shifted: list[tuple[ctypes.c_void_p, int, int]] = []
        """Those addresses that lie before their tensors: the tensor's index, and how far."""
        self.launches: list[tuple[Any, ...]] = []
        self.configs: list[_LaunchConfig] = []
        self._blocks: list[ArgumentBlock] = []
        for function, binding in kernels:
            source = function.source
            packed = pack(source.arguments, device.failures.watching(source, binding))
            self._blocks.append(block := ArgumentBlock(source.arguments, binding, packed, self.given))
            for argument in (each for each in source.arguments if each.kind == "tensor_map"):
                self._map(device, block.address + argument.offset, argument, binding.tensors[argument.source])
            sizes = binding.cubes, 1, 1, source.block, 1, 1, source.shared_bytes
            self.configs.append(config := _LaunchConfig(sizes, None, ctypes.addressof(_LAUNCH_EARLY), source.follows))
            self.launches.append((source.name, ctypes.byref(config), function.handle, block.parameters))

    def _map(self, device: CudaExecutor, place: int, argument: Argument, geometry: Geometry) -> None:
        shift = encode_map(device.driver, place, argument, geometry, device.placeholder)
        if shift is not None:
            address = ctypes.c_void_p() if shift else self.given.address(geometry.index)
            self.maps.append((ctypes.c_void_p(place), address))
            self.shifted += [(address, geometry.index, shift)] if shift else []
