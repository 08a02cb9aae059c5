"""The host processor."""

import functools

import attrs

from attnkit.targets.target import Feature, Target


@attrs.frozen
class Processor:
    """A CPU, as LLVM names it and its features."""

    triple: str
    name: str
    features: str
    """Such as "+avx2,-avx512f"."""

    def has(self, feature: str) -> bool:
        """Whether it has a feature, named without the sign."""
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        """Whether it is a 64-bit Arm processor."""
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        """The width of its widest vector register."""
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def vector_registers(self) -> int:
        """How many of those it has."""
        return 32 if self.is_arm or self.has("avx512f") else 16

    @property
    def converts_float16(self) -> bool:
        """Whether an instruction converts between float16 and float32."""
        return self.is_arm or self.has("f16c")

    @property
    def masks_memory(self) -> bool:
        """Whether a masked load or store of any type costs no more than a plain one."""
        return self.has("avx512bw")


@functools.cache
def host_processor() -> Processor:
    """This machine's CPU."""
    from llvmlite import binding

    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on some systems, all of which have 128-bit vectors
        features = ""
    return Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)


@functools.cache
def host() -> Target:
    """This machine's CPU, whose plane is as wide as its widest float32 vector."""
    lanes = host_processor().vector_bytes // 4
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
