"""Compiles the machine, once, and each kernel's HIP source, unchanged, for the host."""

import _ctypes
import ctypes
import functools
import platform
import sys
import weakref
from collections.abc import Mapping, Sequence
from importlib import resources

from attnkit._errors import CompileError
from attnkit.backends.source import KernelSource
from attnkit.runtime.cache import cached_file, source_digest
from attnkit.runtime.compilers import toolchain
from attnkit.runtime.compilers.amd import LANGUAGE_FLAGS
from attnkit.runtime.process import fork_waits_for

_MACHINE_FILES = ("scheduler.cpp", "shared_memory.cpp", "global_memory.cpp", "wave.cpp", "arithmetic.cpp")
# With the baseline processor, a cached library runs on every machine that shares the home directory.
_HOST_FLAGS = (*LANGUAGE_FLAGS, "-mcpu=baseline", "-fPIC", "-g0", "-fno-exceptions", "-fno-stack-protector")
_MACHINE_FLAGS = ("-O2", "-fno-math-errno", "-fno-semantic-interposition", "-Wno-deprecated-declarations")
_KERNEL_FLAGS = (
    *("-nostdinc", "-fno-math-errno", "-fno-stack-check", "-Wno-psabi"),
    "-ftrivial-auto-var-init=pattern",  # A float that was never assigned is NaN.
    *("-fsanitize=array-bounds,integer-divide-by-zero", "-fsanitize-trap=array-bounds,integer-divide-by-zero"),
    *("-Wframe-larger-than=524288", "-Werror=frame-larger-than"),  # Half of a fiber's stack.
)
# Symbols come from the process, so zig has no C library or support library to build first.
_LINK_FLAGS = ("-shared", "-nostdlib", *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()))
_LOADING = fork_waits_for()
_RECIPE = source_digest(__file__, toolchain.__file__)


def machine() -> ctypes.PyDLL:
    """The library that runs kernels. Calls into it keep Python's lock, which is what guards its state."""
    # Kernels link to the first copy that is loaded, so there must never be a second.
    with _LOADING:
        return _machine()


@functools.cache
def _machine() -> ctypes.PyDLL:
    files = _read("interface.h", "machine.h", *_MACHINE_FILES)
    files["main.cpp"] = "".join(f'#include "{name}"\n' for name in _MACHINE_FILES)
    return _load("the simulator", files, _MACHINE_FLAGS, ctypes.RTLD_GLOBAL)


def kernel_library(source: KernelSource, optimised: bool = False) -> ctypes.PyDLL:
    """A library whose `attnkit_entry(parameters)` runs one unit. It is unloaded with its last reference."""
    sizes = ", ".join(str(argument.bytes) for argument in source.arguments)
    files = _read("interface.h", "builtins.h")
    files["kernel.hip"] = source.text
    files["main.cpp"] = f"""
#include "builtins.h"
#include "kernel.hip"
extern "C" void attnkit_entry(void** attnkit_parameters) {{
  attnkit_simulator::enter({source.name}, attnkit_parameters, attnkit_simulator::Sizes<{sizes}>());
}}
"""
    machine()
    # Without optimisation, zig turns on sanitisers of its own.
    flags = ["-O2"] if optimised else ["-O0", "-fno-sanitize=all"]
    flags += [*_KERNEL_FLAGS, f"-D__{source.target.name}__", f"-DAK_BLOCK={source.block}"]
    # Clang defines __GFX9__, __GFX11__ and so on for every chip of a line.
    flags.append(f"-D__{source.target.name[:-2].upper()}__")
    library = _load(f"{source.name} for the simulator", files, flags, ctypes.RTLD_LOCAL)
    weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
    return library


def _read(*names: str) -> dict[str, str]:
    return {name: resources.files(__package__).joinpath(name).read_text("utf-8") for name in names}


def _load(subject: str, files: Mapping[str, str], flags: Sequence[str], mode: int) -> ctypes.PyDLL:
    zig = toolchain.zig()
    steps = [
        [zig, "cc", *_HOST_FLAGS, *flags, "-c", "main.cpp", "-o", "main.o"],
        [zig, "cc", *_LINK_FLAGS, "main.o", "-o", "main.so"],
    ]

    def build() -> bytes:
        with toolchain.build_folder() as folder:
            for name, text in files.items():
                (folder / name).write_text(text, encoding="utf-8")
            for step in steps:
                toolchain.run(step, folder, subject)
            return (folder / "main.so").read_bytes()

    key = [_RECIPE, toolchain.identity(zig), sys.platform, platform.machine(), repr(steps), *files.values()]
    with cached_file(key, build, ".so") as path:
        try:
            return ctypes.PyDLL(str(path), mode)
        except OSError as error:
            raise CompileError(f"{subject} did not load: {error}") from error
