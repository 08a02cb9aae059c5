"""The executor of the host processor."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Sequence

import attrs
import torch

from attnkit._errors import InvalidInput, LaunchError
from attnkit.backends.cpu import job, print_kernel
from attnkit.backends.source import KernelSource
from attnkit.dsl import Kernel
from attnkit.runtime.arguments import number_places, pack, pointer_places
from attnkit.runtime.cpu_compiler import EntryPoint
from attnkit.runtime.cpu_threads import run_on_threads
from attnkit.runtime.executor import Binding, Executor, Launch
from attnkit.targets import Target

_SERIAL_ELEMENTS = 1 << 14
"""A launch whose tensors hold no more than this is over before other threads could wake."""


class CpuKernel:
    """A kernel that is compiled and loaded."""

    def __init__(self, source: KernelSource) -> None:
        self._source, self._entry = source, EntryPoint(source)

    def bind(self, binding: Binding) -> Launch:
        """Pack every argument but the addresses."""
        arguments, entry = self._source.arguments, self._entry
        template = bytearray(job.ARGUMENTS) + pack(arguments, binding)
        struct.pack_into("i", template, job.CUBES, binding.cubes)
        pointers = pointer_places(arguments, binding, job.ARGUMENTS)
        template += bytes(-len(template) % 8)
        new_job = (ctypes.c_uint64 * (len(template) // 8)).from_buffer_copy
        elements = sum(math.prod(geometry.shape) for geometry in binding.tensors.values())
        serial = binding.cubes == 1 or elements <= _SERIAL_ELEMENTS
        status_word, numbers = job.STATUS // 8, number_places(arguments, binding)

        def launch(addresses: Sequence[int]) -> None:
            words = new_job(template)
            for word, index in pointers:
                words[word] = addresses[index]
            for kind, offset, index in numbers:
                kind.from_buffer(words, job.ARGUMENTS + offset).value = addresses[index]
            if serial or (threads := torch.get_num_threads()) == 1:
                entry.call(words)
            else:
                run_on_threads(entry, words, threads)
            if words[status_word]:
                raise self._failure(*struct.unpack_from("i", words, job.STATUS))

        return launch

    def _failure(self, status: int) -> Exception:
        if status == job.OUT_OF_MEMORY:
            return LaunchError(f"a thread could not allocate its {self._source.shared_bytes} bytes of scratch memory.")
        return InvalidInput(self._source.checks[status - 1])


@attrs.frozen(cache_hash=True)
class CpuExecutor(Executor):
    """Runs kernels on as many threads as torch uses."""

    target: Target

    def processors(self) -> int:
        return torch.get_num_threads()

    def load(self, kernel: Kernel) -> CpuKernel:
        return CpuKernel(print_kernel(kernel))
