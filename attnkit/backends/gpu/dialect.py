"""What HIP and CUDA spell differently."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from attnkit.backends.gpu.code import Code
from attnkit.dsl import ir
from attnkit.targets import DType, MatrixInstruction

C_TYPES = {
    DType.bool: "bool",
    DType.uint8: "u8",
    DType.int8: "signed char",
    DType.int16: "short",
    DType.int32: "int",
    DType.uint32: "u32",
    DType.int64: "i64",
    DType.float16: "u16",
    DType.bfloat16: "u16",
    DType.float32: "float",
    DType.float64: "double",
    **{dtype: "u8" for dtype in DType if dtype.float8},
}
HALVES = (DType.float16, DType.bfloat16)
WORD_TYPES = {1: "u8", 2: "u16", 4: "u32", 8: "u32x2", 16: "u32x4", 32: "u32x8"}
TYPEDEFS = """\
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;
#define AK_UNROLL _Pragma("unroll")
"""


class Dialect(Protocol):
    """Methods return expressions, defining helpers in `code` as they need them."""

    code: Code
    prelude: str
    """Types, the AK_ macros, `ak_float`, `ak_bits` and `ak_permute`."""
    unit_index: str
    cube_index: str
    buffer_flags: int | None
    """The last word of a buffer's descriptor, where loads can go through one."""

    def entry(self, kernel: ir.Kernel) -> str:
        """What precedes the kernel's return type."""

    def uniform(self, value: str) -> str:
        """An int that is the same in every lane, so that the compiler knows it."""

    def function(self, op: str, args: Sequence[str], *, loose: bool, rough: bool) -> str:
        """A float32 function. `rough` allows an approximation good to 11 bits."""

    def pack(self, dtype: DType, low: str, high: str, *, weights: bool) -> str:
        """Two floats rounded into one word. `weights` are scores on their way to a product, whose ties are free."""

    def pack_bytes(self, dtype: DType, floats: Sequence[str]) -> str:
        """Four floats rounded into one word of 8-bit floats."""

    def select_bytes(self, low: str, high: str, places: Sequence[int]) -> str:
        """A word made of four of the eight bytes of two words."""

    def widen(self, dtype: DType, word: str, half: str) -> str:
        """One half of a word, as a float."""

    def widen_float8(self, op: str, word: str, at: str) -> str:
        """Byte `at % 4` of a word as a float, by an operation of `ir.FLOAT8`."""

    def exchange(self, bits: str, lanes: int) -> str:
        """The u32 of the lane whose index differs by XOR with `lanes`."""

    def fetch(self, bits: str, lane: str) -> str:
        """The u32 of a lane, counted modulo their number."""

    def pin(self, name: str) -> str:
        """A statement after which the compiler knows nothing of an int variable."""

    def any(self, condition: str) -> str:
        """Whether a condition holds in any lane."""

    def ballot(self, condition: str) -> str:
        """A bit for each lane, set where a condition holds."""

    def has_bit(self, word: str, bit: int) -> str:
        """Whether a bit of a word is set."""

    def add_if(self, condition: str, total: str, term: str) -> str:
        """The sum of two floats where a condition holds, and elsewhere the first."""

    def barrier(self, scope: str) -> str:
        """A statement that synchronises the cube or the plane."""

    def keep_order(self) -> str:
        """A statement that instructions are not moved across."""

    def multiply(self, instruction: MatrixInstruction) -> str:
        """A helper `(C* c, int m_stride, int n_stride, A a, B b)` whose operands are words."""
