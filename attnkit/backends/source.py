"""What a back end hands to a compiler."""

import attrs

from attnkit.backends.signature import Argument
from attnkit.targets import Target


@attrs.frozen
class KernelSource:
    """One kernel, as a whole translation unit."""

    name: str
    """The entry point's symbol."""
    target: Target
    text: str
    arguments: tuple[Argument, ...]
    block: int
    """Units in a cube."""
    shared_bytes: int
    """Declared statically in HIP; requested at launch in CUDA."""
    checks: tuple[str, ...] = ()
    """The message of each numbered check."""
    follows: bool = False
    """Whether it begins by waiting for the kernel before it, and so may be launched early."""
