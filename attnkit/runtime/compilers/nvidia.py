"""CUDA source to a cubin, through NVRTC."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attnkit._errors import CompileError, Unavailable
from attnkit.backends.source import KernelSource
from attnkit.runtime.compilers.compiled import Compiled, Products, Resources, cached_products
from attnkit.runtime.process import loaded_libraries

_FLAGS = ("-std=c++17", "--fmad=false", "--ptxas-options=-v")
_SUFFIXES = {90: "a"}  # wgmma and setmaxnreg exist only with the suffix.


def compile_cuda(source: KernelSource) -> Compiled:
    """Compile for the source's chip or, if NVRTC is too old to know it, for an older one whose code it can load."""
    nvrtc, version = load_nvrtc()
    chip = int(source.target.name.removeprefix("sm_"))
    architecture = _architecture(chip, nvrtc.nvrtcGetSupportedArchs()[1])
    flags = [f"-arch=sm_{architecture}{_SUFFIXES.get(chip, '')}", *_FLAGS]
    if version >= (12, 9):
        flags.append("--no-cache")  # NVRTC's own cache initialises the driver, after which a process cannot fork.
    key = [source.text, repr(flags), f"nvrtc {version}", *_library_files()]
    products = cached_products(key, lambda: _build(nvrtc, source, flags))
    if f".entry {source.name}(" not in products.assembly:
        raise CompileError(f'the source defines no extern "C" kernel called {source.name!r}.')

    def number(pattern: str) -> int:
        return max(map(int, re.findall(pattern, products.log)), default=0)

    resources = Resources(
        registers=number(r"Used (\d+) registers"),
        spills=number(r"(\d+) bytes spill stores") // 4,
        scratch_bytes=number(r"(\d+) bytes stack frame"),
        shared_bytes=number(r"(\d+) bytes smem") + source.shared_bytes,
    )
    if architecture // 10 != chip // 10:  # A cubin serves one major version. The driver compiles PTX for later ones.
        products = products._replace(binary=products.assembly.encode() + b"\0")
    return Compiled(*products, resources)


def _architecture(chip: int, known: Sequence[int]) -> int:
    """Only an X.0 stands in for another chip: some minor versions are Tegra's, whose cubins run nowhere else."""
    return max((each for each in known if each == chip or (each < chip and each % 10 == 0)), default=chip)


def load_nvrtc() -> tuple[Any, tuple[int, ...]]:
    """Its bindings, and its version."""
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise Unavailable(
            "CUDA source is compiled through cuda-bindings. Run: pip install 'attnkit[nvidia]'"
        ) from error
    try:
        return nvrtc, tuple(nvrtc.nvrtcVersion()[1:])
    except (RuntimeError, OSError) as error:
        raise Unavailable(
            "NVRTC was not found. It comes with PyTorch's CUDA builds; otherwise run: pip install nvidia-cuda-nvrtc"
        ) from error


@functools.cache
def _library_files() -> list[str]:
    """What tells apart NVRTC's patch releases, which all report one version. It must be loaded already."""
    paths = filter(Path.exists, loaded_libraries("libnvrtc."))
    return [f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in paths]


def _build(nvrtc: Any, source: KernelSource, flags: Sequence[str]) -> Products:
    def call(function: str, *arguments: object) -> Any:
        status, *results = getattr(nvrtc, function)(*arguments)
        if status:
            raise CompileError(f"{source.name} for {source.target}: {function} answered {status.name}.")
        return results[0] if results else None

    def fetch(product: str) -> bytes:
        content = bytearray(call(f"nvrtcGet{product}Size", program))
        call(f"nvrtcGet{product}", program, content)
        return bytes(content)

    def fetch_text(product: str) -> str:
        return fetch(product).rstrip(b"\0").decode(errors="replace")

    program = call("nvrtcCreateProgram", source.text.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = fetch_text("ProgramLog")
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            raise Unavailable(f"this NVRTC cannot compile for {source.target}. Install one that lists it.\n{log}")
        if status:
            raise CompileError(f"{source.name} for {source.target} did not compile ({status.name}):\n{log}")
        return Products(fetch("CUBIN"), fetch_text("PTX"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
