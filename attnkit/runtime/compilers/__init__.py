"""Turns emitted source into machine code. No GPU is needed."""

from attnkit._errors import Unavailable
from attnkit.backends.source import KernelSource
from attnkit.runtime.compilers import amd, nvidia
from attnkit.runtime.compilers.compiled import Compiled, Resources

__all__ = ["Compiled", "Resources", "compile_source"]


def compile_source(source: KernelSource) -> Compiled:
    """Compile a kernel for its target, or fetch it from the cache."""
    if source.target.vendor == "amd":
        return amd.compile_hip(source)
    if source.target.vendor == "nvidia":
        return nvidia.compile_cuda(source)
    raise Unavailable(f"the target {source.target} has no source to compile. Name a GPU, such as gfx942 or sm_90.")
