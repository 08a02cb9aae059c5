"""The host processor."""

import ctypes
import functools
import os
import sys
from typing import Literal

import attrs

from attnkit._errors import InvalidConfig
from attnkit.layout import lane, register
from attnkit.targets.dtypes import DType
from attnkit.targets.target import Feature, MatrixInstruction, Target

VARIABLE = "ATTNKIT_MAX_CPU_ISA"
_BEYOND = {
    "amx": (),
    "avx512_bf16": ("amx",),
    "avx512": ("amx", "avx10", "avx512bf16"),
    "avx2": ("amx", "avx10", "avx512", "evex512"),
}
"""For each value of that variable, how the names of the features that it rules out begin."""
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def _x86(family: Literal["amx", "dot"], mnemonic: str, rows: int, depth: int) -> MatrixInstruction:
    m, n, k = (register(rows),), (lane(16),), (register(depth),)
    return MatrixInstruction(family, mnemonic, DType.bfloat16, k, a_m=m, b_n=n, c_m=m, c_n=n, flushes=True)


_TILES, _DOT = _x86("amx", "tdpbf16ps", 16, 32), _x86("dot", "vdpbf16ps", 1, 2)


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

    def without(self, *prefixes: str) -> "Processor":
        """The same, but for the features whose names begin so."""
        kept = (f"-{each[1:]}" if each[1:].startswith(prefixes) else each for each in self.features.split(","))
        return attrs.evolve(self, features=",".join(kept))

    @property
    def instructions(self) -> tuple[MatrixInstruction, ...]:
        """Its matrix instructions, the fastest first. AMX's operands are rounded by AVX-512."""
        # AMD's cores issue a dot product as often as an FMA, and Intel's a quarter as often.
        dot = attrs.evolve(_DOT, slow=not self.name.startswith("znver"))
        return (*[_TILES] * self.has("amx-bf16"), dot) if self.has("avx512bf16") else ()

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
    limit = os.environ.get(VARIABLE) or "amx"
    if limit.lower() not in _BEYOND:
        raise InvalidConfig(f"{VARIABLE}: {limit!r} is unknown. Use one of: {', '.join(_BEYOND)}.")
    found = Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)
    found = found.without(*_BEYOND[limit.lower()])
    return found if found.has("amx-tile") and _may_use_tiles() else found.without("amx")


def _may_use_tiles() -> bool:
    """Linux kills a process that uses AMX's registers without asking. Its consent covers every thread, and forks."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*arguments) == 0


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
        instructions=host_processor().instructions,
        features=frozenset({Feature.FLOAT64}),
    )
