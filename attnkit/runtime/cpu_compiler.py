"""Turns LLVM IR into machine code with numba, and loads that into this process."""

from __future__ import annotations

import ctypes
import importlib.metadata
import os
import re
import threading

import llvmlite
from llvmlite import binding

from attnkit._errors import CompileError
from attnkit.backends.source import KernelSource
from attnkit.runtime.cache import cached

_COMMENT = re.compile(r"^ *;.*\n", re.MULTILINE)
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child forked in the middle of a compilation would inherit LLVM's and numba's locks, held for ever.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class EntryPoint:
    """A kernel's machine code, which stays loaded while this object lives."""

    def __init__(self, source: KernelSource) -> None:
        with _lock:
            machine_code = compile_source(source)
            binding.initialize_native_target()
            binding.initialize_native_asmprinter()
            machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
            self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
            self._engine.add_object_file(binding.ObjectFileRef.from_data(machine_code))
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address(source.name)
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)
        """Takes a job, and releases the GIL."""


def compile_source(source: KernelSource) -> bytes:
    """The object file of a kernel, from the cache if it is there. The text names the processor and its features."""
    # Comments hold line numbers, which move without changing the code.
    text = _COMMENT.sub("", source.text)
    versions = (importlib.metadata.version("numba"), llvmlite.__version__, str(binding.llvm_version_info))
    settings = sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith("NUMBA_"))
    return cached(["cpu", text, *versions, *settings], lambda: _build(source.name, text))


def _build(name: str, text: str) -> bytes:
    # Importing numba takes longer than all the rest of a cache hit.
    from numba.core.codegen import JITCPUCodegen
    from numba.core.compiler_lock import global_compiler_lock

    with _lock, global_compiler_lock:
        library = JITCPUCodegen(name).create_library(name)
        library.enable_object_caching()
        try:
            module = binding.parse_assembly(text)
            module.verify()
        except RuntimeError as error:
            raise CompileError(f"LLVM rejected the kernel {name}: {error}") from None
        library.add_llvm_module(module)
        library.finalize()
        _, _, (machine_code, _) = library.serialize_using_object_code()
    return machine_code
