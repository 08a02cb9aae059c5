"""The records that describe a chip."""

from __future__ import annotations

import enum
import math
from typing import Literal

import attrs

from attnkit.layout import Digit, Owner
from attnkit.targets.costs import Costs
from attnkit.targets.dtypes import DType


class Feature(enum.Enum):
    """An ability that only some chips have."""

    ASYNC_COPY = "async_copy"
    """Units copy from global to shared memory without passing through registers (cp.async)."""
    BULK_COPY = "bulk_copy"
    """An engine copies whole tiles and signals their arrival (TMA, mbarrier)."""
    ROLES = "roles"
    """Planes of one cube run different code, and trade registers."""
    TRANSPOSING_READ = "transposing_read"
    """A 16-bit matrix operand can be read from shared memory in either orientation."""
    TRANSPOSING_WRITE = "transposing_write"
    """A 16-bit matrix result can be written to shared memory in either orientation."""
    VECTOR_ATOMICS = "vector_atomics"
    """One instruction adds two or four float32 values to global memory."""
    FLOAT8_CONVERSION = "float8_conversion"
    """One instruction widens two OCP 8-bit floats."""
    FNUZ_CONVERSION = "fnuz_conversion"
    """One instruction widens two FNUZ 8-bit floats. It serves OCP's e4m3 too, once two codes have been changed."""
    OVERLAPPED_LAUNCH = "overlapped_launch"
    """A kernel can be launched before the last has finished, and wait for it on the chip."""
    ORDERED_CUBES = "ordered_cubes"
    """Cubes start in the order of their indices, so one can wait for those before it."""
    CACHE_PREFETCH = "cache_prefetch"
    """One instruction starts bringing a line into the last cache, and waits for nothing."""
    PACKED_BFLOAT16 = "packed_bfloat16"
    """One instruction rounds two float32 values to bfloat16."""
    FLOAT64 = "float64"
    """Kernels may compute in float64."""


@attrs.frozen(cache_hash=True)
class MatrixInstruction:
    """C[m, n] += A[m, k] · B[k, n], with the digits of each axis of each operand.

    A and B lay out `k` alike. Within an operand, registers count along `k` (A, B) or `n` (C) first, except
    where the back end's printer knows better.
    """

    family: Literal["mfma", "wmma", "mma", "wgmma", "amx", "dot"]
    mnemonic: str
    dtype: DType
    k: tuple[Digit, ...]
    a_m: tuple[Digit, ...]
    b_n: tuple[Digit, ...]
    c_m: tuple[Digit, ...]
    c_n: tuple[Digit, ...]
    coarse: bool = False
    """Whether it keeps fewer bits of a sum than float32 has, so that a long one must be taken in parts."""
    flushes: bool = False
    """Whether it takes subnormal operands for zeros."""
    slow: bool = False
    """Whether widening the operands for FMA is quicker, so that it is used only where a blueprint asks for it."""

    @property
    def sums(self) -> DType:
        """The type of C."""
        return DType.float32 if self.dtype.is_float else DType.int32

    @property
    def shape(self) -> tuple[int, int, int]:
        """The sizes m, n and k."""
        m, n, k = (math.prod(digit.size for digit in digits) for digits in (self.c_m, self.c_n, self.k))
        return m, n, k

    @property
    def name(self) -> str:
        """The shape as blueprints spell it, such as "32x32x8"."""
        return "x".join(map(str, self.shape))

    @property
    def planes(self) -> int:
        """How many planes issue one instruction together."""
        return math.prod(digit.size for digit in self.c_m if digit.owner is Owner.PLANE)

    @property
    def asynchronous(self) -> bool:
        """Whether it runs in the background, reading B straight from shared memory."""
        return self.family == "wgmma"


@attrs.frozen(cache_hash=True)
class Target:
    """A chip. On the CPU a unit is a 32-bit SIMD lane, a cube is one plane, and shared memory is cache."""

    name: str
    vendor: Literal["amd", "nvidia", "cpu"]
    plane_size: int
    max_planes: int
    shared_bytes: int
    """Shared memory that one cube may use."""
    unit_registers: int
    """32-bit registers that one unit may use."""
    processor_registers: int
    """32-bit registers of one compute unit, which its resident units divide."""
    instructions: tuple[MatrixInstruction, ...] = ()
    """Matrix instructions, the preferred first."""
    features: frozenset[Feature] = frozenset()
    chiplets: int = 1
    """The dies among which cubes are dealt in rotation. Each has a cache of its own."""
    costs: Costs | None = attrs.field(default=None, eq=False, repr=False)
    """What instructions cost, on the chips that the issue model covers."""

    @property
    def widens(self) -> list[DType]:
        """The 8-bit floats that an instruction widens."""
        if Feature.FNUZ_CONVERSION in self.features:
            return [DType.float8_e4m3fnuz, DType.float8_e5m2fnuz, DType.float8_e4m3fn]
        return [DType.float8_e4m3fn, DType.float8_e5m2] if Feature.FLOAT8_CONVERSION in self.features else []

    def multiplies(self, dtype: DType) -> bool:
        """Whether a matrix instruction takes this type. If it is an 8-bit float, another rounds to it."""
        return any(each.dtype is dtype for each in self.instructions)

    def __str__(self) -> str:
        return self.name
