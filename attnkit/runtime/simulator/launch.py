"""Runs a kernel's host build on the machine, and turns its faults into exceptions."""

import ctypes
import enum
import functools
import math
import re
import signal
from collections.abc import Collection, Mapping, Sequence

from attnkit._errors import LaunchError, Unavailable
from attnkit.backends.source import KernelSource
from attnkit.runtime.arguments import ArgumentBlock, Given, pack
from attnkit.runtime.executor import Binding, Geometry, Launch
from attnkit.runtime.failures import Failures
from attnkit.runtime.simulator import build

_MAX_WAVES, _MAX_RANK = 16, 8
_BUFFER_FLAGS = {64: 0x00020000, 32: 0x31004000}
"""By the lanes of a wave. They are stated apart from the printer's, so that a slip in either shows."""
_WORTH_OPTIMISING = 2**18
"""Elements, over all of a kernel's launches. Optimising at least doubles a build, and runs 2.5 times as fast."""


class _Extent(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_void_p),
        ("bytes", ctypes.c_uint64),
        ("writable", ctypes.c_uint32),
        ("rank", ctypes.c_uint32),
        ("strides", ctypes.c_uint64 * _MAX_RANK),
        ("sizes", ctypes.c_uint64 * _MAX_RANK),
    )


class _Request(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("parameters", ctypes.c_void_p),
        ("extents", ctypes.c_void_p),
        ("seed", ctypes.c_uint64),
        *((name, ctypes.c_uint32) for name in ("extent_count", "cubes", "units", "shared_limit", "lanes", "flags")),
        ("message", ctypes.c_char * 400),
    )


class _Outcome(enum.IntEnum):
    FINISHED = 0
    FAULTED = 1
    INTERRUPTED = 2


class SimulatedFunction:
    """A kernel, built for the host. A store to a tensor named in `read_only` is a fault."""

    def __init__(self, source: KernelSource, seed: int, read_only: Collection[str] = ()) -> None:
        lanes = source.target.plane_size
        if source.block % lanes or not 0 < source.block <= lanes * _MAX_WAVES:
            raise Unavailable(f"{source.name} has {source.block} units; a cube is 1 to {_MAX_WAVES} waves of {lanes}.")
        self.source = source
        self._seed = seed
        self._read_only = read_only
        self._elements = 0
        self._library = functools.cache(functools.partial(build.kernel_library, source))

    def bind(self, binding: Binding) -> Launch:
        arguments = self.source.arguments

        def launch(addresses: Sequence[int]) -> None:
            failures = Failures(_ordinary_word, preface="")  # its own, so that this very launch raises
            given = Given(binding)
            block = ArgumentBlock(arguments, binding, pack(arguments, failures.watching(self.source, binding)), given)
            given.fill(addresses)
            self.run(ctypes.addressof(block.parameters), binding.cubes, binding.tensors, addresses)
            failures.raise_any()

        return launch

    def run(self, parameters: int, cubes: int, tensors: Mapping[str, Geometry], addresses: Sequence[int]) -> None:
        """Run on a driver's `kernelParams`. The tensors are the only memory that the kernel may touch."""
        source = self.source
        pointers = [argument for argument in source.arguments if argument.kind == "pointer"]
        extents = (_Extent * len(pointers))()
        for extent, pointer in zip(extents, pointers, strict=True):
            geometry = tensors[pointer.source]
            extent.start, extent.writable = addresses[geometry.index], pointer.source not in self._read_only
            _measure(extent, geometry, pointer.dtype.bytes)
        self._elements += max((math.prod(each.shape) for each in tensors.values()), default=0)
        request = _Request(
            entry=ctypes.cast(self._library(self._elements > _WORTH_OPTIMISING).attnkit_entry, ctypes.c_void_p),
            parameters=parameters,
            extents=ctypes.addressof(extents),
            seed=self._seed * 0x9E3779B97F4A7C15 % 2**64,
            extent_count=len(extents),
            cubes=cubes,
            units=source.block,
            shared_limit=source.target.shared_bytes,
            lanes=source.target.plane_size,
            flags=_BUFFER_FLAGS[source.target.plane_size],
        )
        match build.machine().attnkit_simulate(ctypes.byref(request)):
            case _Outcome.FAULTED:
                fault = re.sub(r"\{(\d+)\}", lambda m: repr(pointers[int(m[1])].source), request.message.decode())
                raise LaunchError(f"{source.name} on simulated {source.target}, {fault}.{_quote(source, fault)}")
            case _Outcome.INTERRUPTED:
                signal.raise_signal(signal.SIGINT)
                raise LaunchError(f"{source.name} was interrupted, and its results are incomplete.")


def _ordinary_word() -> tuple[ctypes.c_uint32, int]:
    word = ctypes.c_uint32()
    return word, ctypes.addressof(word)


def _measure(extent: _Extent, geometry: Geometry, element_bytes: int) -> None:
    """Describe a tensor as nested runs of bytes. Where its dimensions interleave, only its span can be checked."""
    strides, sizes, nested = [1], [element_bytes], True
    span = element_bytes
    for stride, size in sorted(zip(geometry.strides, geometry.shape, strict=True)):
        if size < 2 or stride == 0:
            continue
        stride *= element_bytes
        nested &= stride >= span
        span += stride * (size - 1)
        if stride == strides[0] * sizes[0]:
            sizes[0] *= size
        else:
            strides.insert(0, stride)
            sizes.insert(0, size)
    if not nested or len(sizes) > _MAX_RANK:
        strides, sizes = [1], [span]
    extent.bytes, extent.rank = 0 if 0 in geometry.shape else span, len(sizes)
    extent.strides[: len(sizes)], extent.sizes[: len(sizes)] = strides, sizes


def _quote(source: KernelSource, fault: str) -> str:
    lines = source.text.split("\n")
    numbers = dict.fromkeys(map(int, re.findall(r"line (\d+)", fault)))
    return "".join(
        f"\n{number:>6} | {lines[number - 1].strip()[:200]}" for number in numbers if 0 < number <= len(lines)
    )
