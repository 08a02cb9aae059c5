"""CUDA for NVRTC, with no header."""

from __future__ import annotations

from collections.abc import Sequence

from attnkit.backends.gpu.code import Code
from attnkit.backends.gpu.dialect import C_TYPES, TYPEDEFS
from attnkit.dsl import ir
from attnkit.targets import DType, MatrixInstruction, Target
from attnkit.targets.nvidia import PTX_TYPES

_PRELUDE = (
    TYPEDEFS
    + """\
#define AK_DEVICE static __device__ __forceinline__
#define AK_SHARED_MEMORY(bytes) \\
  extern __shared__ __align__(1024) char ak_shared[]; \\
  const u32 ak_shared_address = (u32)__cvta_generic_to_shared(ak_shared)
#define AK_SHARED_LOAD(T, offset) (*(const T*)(ak_shared + (offset)))
#define AK_SHARED_STORE(T, offset, value) (*(T*)(ak_shared + (offset)) = (value))
#define AK_SHARED_ADD(offset, value) atomicAdd((int*)(ak_shared + (offset)), value)
#define AK_LOAD(T, pointer) (*(const T*)(pointer))
#define AK_STORE(T, pointer, value) (*(T*)(pointer) = (value))
#define AK_ATOMIC_ADD(pointer, value) ak_atomic_add(pointer, value)
typedef uint2 u32x2;
typedef uint4 u32x4;
struct __align__(64) ak_tensor_map { u64 opaque[16]; };
template <class T> AK_DEVICE void ak_atomic_add(T* pointer, T value) { atomicAdd(pointer, value); }
AK_DEVICE void ak_atomic_add(i64* pointer, i64 value) { atomicAdd((u64*)pointer, (u64)value); }
AK_DEVICE float ak_float(u32 x) { return __uint_as_float(x); }
AK_DEVICE u32 ak_bits(float x) { return __float_as_uint(x); }
// Half `i` of word `a` below half `j` of word `b`.
AK_DEVICE u32 ak_permute(u32 a, int i, u32 b, int j) { return __byte_perm(a, b, 0x5410 + i * 0x22 + j * 0x2200); }
"""
)

_HAS_BITS = """\
// Written in C, it takes three instructions and not one.
AK_DEVICE bool ak_has_bits(u32 word, u32 bits) { asm("and.b32 %0, %0, %1;" : "+r"(word) : "r"(bits)); return word; }"""
_ADD_IF = """\
// Written in C, it takes two instructions and not one.
AK_DEVICE float ak_add_if(bool holds, float total, float term) {
  asm("{.reg .pred p; setp.ne.u32 p, %2, 0; @p add.rn.f32 %0, %0, %1;}" : "+f"(total) : "f"(term), "r"((u32)holds));
  return total;
}"""

_LIBRARY = {"min": "fminf", "max": "fmaxf", "abs": "fabsf", "round": "rintf"}
_APPROXIMATE = {"exp2": "ex2.approx.ftz", "log2": "lg2.approx.ftz", "rsqrt": "rsqrt.approx.ftz"}
_APPROXIMATE |= {"sqrt": "sqrt.approx.ftz", "reciprocal": "rcp.approx.ftz", "tanh": "tanh.approx"}


class Cuda:
    """See `Dialect`."""

    prelude = _PRELUDE
    unit_index = "threadIdx.x"
    cube_index = "(int)blockIdx.x"
    buffer_flags: int | None = None

    def __init__(self, code: Code, target: Target) -> None:
        self.code, self._target = code, target

    def entry(self, kernel: ir.Kernel) -> str:
        units = kernel.planes * self._target.plane_size
        return f'extern "C" __global__ __launch_bounds__({units}, {kernel.resident_cubes})'

    def uniform(self, value: str) -> str:
        return f"__shfl_sync(~0u, {value}, 0)"

    def function(self, op: str, args: Sequence[str], *, loose: bool, rough: bool) -> str:
        if op == "div":
            return f"({args[0]} * {self._approximate('reciprocal', args[1])})" if loose else f"({args[0]} / {args[1]})"
        if op == "exp2" or (op in _APPROXIMATE and (rough if op == "tanh" else loose)):
            return self._approximate(op, args[0])
        return f"{_LIBRARY.get(op, op + 'f')}({', '.join(args)})"

    def _approximate(self, op: str, x: str) -> str:
        statement = f'asm("{_APPROXIMATE[op]}.f32 %0, %0;" : "+f"(x));'
        self.code.helper(f"ak_{op}", f"AK_DEVICE float ak_{op}(float x) {{ {statement} return x; }}")
        return f"ak_{op}({x})"

    def pack(self, dtype: DType, low: str, high: str, *, weights: bool) -> str:
        name = f"ak_pack_{dtype}"
        statement = f'asm("cvt.rn.{PTX_TYPES[dtype]}x2.f32 %0, %2, %1;" : "=r"(word) : "f"(x), "f"(y));'
        self.code.helper(name, f"AK_DEVICE u32 {name}(float x, float y) {{ u32 word; {statement} return word; }}")
        return f"{name}({low}, {high})"

    def pack_bytes(self, dtype: DType, floats: Sequence[str]) -> str:
        name, convert = f"ak_pack_{dtype}", f"cvt.rn.satfinite.{PTX_TYPES[dtype]}x2.f32"
        self.code.helper(
            name,
            f"AK_DEVICE u32 {name}(float x, float y, float z, float w) {{\n  u32 word;\n"
            f'  asm("{{.reg .b16 a, b; {convert} a, %2, %1; {convert} b, %4, %3; mov.b32 %0, {{a, b}};}}"\n'
            '      : "=r"(word) : "f"(x), "f"(y), "f"(z), "f"(w));\n  return word;\n}',
        )
        return f"{name}({', '.join(floats)})"

    def select_bytes(self, low: str, high: str, places: Sequence[int]) -> str:
        return f"__byte_perm({low}, {high}, 0x{''.join(map(str, reversed(places)))})"

    def widen(self, dtype: DType, word: str, half: str) -> str:
        body = "return ak_float(half ? word & 0xffff0000 : word << 16);"
        if dtype is DType.float16:
            body = 'float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((u16)(word >> 16 * half))); return x;'
        name = f"ak_widen_{dtype}"
        self.code.helper(name, f"AK_DEVICE float {name}(u32 word, int half) {{ {body} }}")
        return f"{name}({word}, {half})"

    def widen_float8(self, op: str, word: str, at: str) -> str:
        name, kind = f"ak_widen_{op}", PTX_TYPES[DType.of(op)]
        statement = f'asm("cvt.rn.f16x2.{kind}x2 %0, %1;" : "=r"(word) : "h"(pair));'
        self.code.helper(name, f"AK_DEVICE u32 {name}(u16 pair) {{ u32 word; {statement} return word; }}")
        return self.widen(DType.float16, f"{name}({word} >> ({at} & 2) * 8)", f"{at} & 1")

    def exchange(self, bits: str, lanes: int) -> str:
        return f"__shfl_xor_sync(~0u, {bits}, {lanes})"

    def fetch(self, bits: str, lane: str) -> str:
        return f"__shfl_sync(~0u, {bits}, {lane})"

    def pin(self, name: str) -> str:
        return f'asm volatile("" : "+r"({name}));'

    def any(self, condition: str) -> str:
        return f"__any_sync(~0u, {condition})"

    def ballot(self, condition: str) -> str:
        return f"__ballot_sync(~0u, {condition})"

    def has_bit(self, word: str, bit: int) -> str:
        return f"{self.code.helper('ak_has_bits', _HAS_BITS)}({word}, {1 << bit:#x})"

    def add_if(self, condition: str, total: str, term: str) -> str:
        return f"{self.code.helper('ak_add_if', _ADD_IF)}({condition}, {total}, {term})"

    def barrier(self, scope: str) -> str:
        return "__syncwarp();" if scope == "plane" else "__syncthreads();"

    def keep_order(self) -> str:
        return 'asm volatile("" ::: "memory");'

    def multiply(self, instruction: MatrixInstruction) -> str:
        name, sums = f"ak_mma_{instruction.dtype}", C_TYPES[instruction.sums]
        constraint = "f" if instruction.sums.is_float else "r"
        results = ", ".join(f'"+{constraint}"(c[{at}])' for at in (0, "n_stride", "m_stride", "m_stride + n_stride"))
        return self.code.helper(
            name,
            f"AK_DEVICE void {name}({sums}* c, int m_stride, int n_stride, u32x4 a, u32x2 b) {{\n"
            f'  asm volatile("{instruction.mnemonic} {{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};"\n'
            f"      : {results}\n"
            '      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));\n}',
        )
