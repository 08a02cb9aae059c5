"""The host processor."""

import functools

from attnkit.targets.target import Feature, Target


@functools.cache
def host() -> Target:
    """This machine's CPU, whose plane is as wide as its widest float32 vector."""
    from llvmlite import binding

    try:
        flags = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on some systems, all of which have 128-bit vectors
        flags = {}
    lanes = 16 if flags.get("avx512f") else 8 if flags.get("avx") else 4
    return Target(
        name="cpu",
        vendor="cpu",
        plane_size=lanes,
        max_planes=1,
        shared_bytes=1 << 20,
        unit_registers=1 << 15,
        processor_registers=lanes << 15,
        features=frozenset({Feature.FLOAT64}),
    )
