"""HIP for AMD's chips, with no header: clang's attributes and builtins alone."""

from __future__ import annotations

from collections.abc import Sequence

from attnkit.backends.gpu.code import Code
from attnkit.backends.gpu.dialect import C_TYPES, TYPEDEFS, WORD_TYPES
from attnkit.dsl import ir
from attnkit.layout import Axis
from attnkit.targets import DType, Feature, MatrixInstruction, amd

_PRELUDE = (
    """\
#ifndef AK_HOST  // a simulator defines these for itself
#define AK_KERNEL(units, waves) \\
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(units, units), amdgpu_waves_per_eu(waves)))
#define AK_DEVICE static inline __attribute__((device, always_inline))
#define AK_SHARED_MEMORY(bytes) __attribute__((shared, aligned(16))) char ak_shared[bytes]
// The restrict gives each read an alias scope. Without one, it would wait for every direct load in flight.
template <class T> AK_DEVICE T ak_read(const T* __restrict from) { return *from; }
#define AK_SHARED_LOAD(T, offset) ak_read((const T*)(ak_shared + (offset)))
#define AK_SHARED_STORE(T, offset, value) (*(T*)(ak_shared + (offset)) = (value))
AK_DEVICE void ak_add(int* __restrict to, int value) {
  __scoped_atomic_fetch_add(to, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_WVFRNT);
}
#define AK_SHARED_ADD(offset, value) ak_add((int*)(ak_shared + (offset)), value)
#define AK_SHARED_POINTER(T, offset) ((__attribute__((address_space(3))) T*)(ak_shared + (offset)))
#define AK_SHARED_PARAMETER(T) __attribute__((address_space(3))) T* __restrict
#define AK_DECLARE_ZEROS static __attribute__((device, aligned(16))) const char ak_zeros[16] = {}
AK_DEVICE const void* ak_either(bool first, const void* a, const void* b) { return first ? a : b; }
#define AK_OR_ZEROS(T, present, pointer) (__attribute__((address_space(1))) T*)ak_either(present, pointer, ak_zeros)
#define AK_LOAD_IF(T, present, pointer) (*AK_OR_ZEROS(const T, present, pointer))
#define AK_LOAD_TO_SHARED(present, pointer, to) \\
  __builtin_amdgcn_global_load_lds(AK_OR_ZEROS(void, present, pointer), to, 16, 0, 0)
#define AK_LOAD(T, pointer) (*(const T*)(pointer))
#define AK_STORE(T, pointer, value) (*(T*)(pointer) = (value))
#define AK_ATOMIC_ADD(pointer, value) __scoped_atomic_fetch_add(pointer, value, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE)
// A buffer whose base strays into vector registers costs a loop over the lanes at every load.
#define AK_UNIFORM(pointer) (void*)((u64)(u32)__builtin_amdgcn_readfirstlane((u64)(pointer) >> 32) << 32 | \\
                                    (u32)__builtin_amdgcn_readfirstlane((u64)(pointer)))
#define AK_OPAQUE(x) asm("" : "+v"(x))
#define AK_PIN(x) asm volatile("" : "+v"(x))
#define AK_PIN_RUN(file, first, count) asm volatile("" : "+" #file(*(ak_vector<float, count>*)&(first)))
#endif
"""
    + TYPEDEFS
    + """\
template <class T, int N> using ak_vector = T __attribute__((ext_vector_type(N)));
typedef ak_vector<u32, 2> u32x2;
typedef ak_vector<u32, 4> u32x4;
typedef ak_vector<u32, 8> u32x8;
AK_DEVICE float ak_float(u32 x) { return __builtin_bit_cast(float, x); }
AK_DEVICE u32 ak_bits(float x) { return __builtin_bit_cast(u32, x); }
// Half `i` of word `a` below half `j` of word `b`.
AK_DEVICE u32 ak_permute(u32 a, int i, u32 b, int j) {
  return __builtin_amdgcn_perm(b, a, 0x05040100 + i * 0x0202 + j * 0x02020000);
}
"""
)

_SCOPED_STORE = """\
#ifndef AK_HOST  // As for reads: with an alias scope, a store does not wait for the direct loads in flight.
template <class T> AK_DEVICE void ak_write(T* __restrict to, T value) { *to = value; }
#undef AK_SHARED_STORE
#define AK_SHARED_STORE(T, offset, value) ak_write<T>((T*)(ak_shared + (offset)), value)
#endif"""
_FENCE = """\
#if __clang_major__ >= 20  // a fence on all memory also waits, on RDNA, for the loads that run ahead
#define AK_FENCE(order, reach) __builtin_amdgcn_fence(order, reach, "local")
#else
#define AK_FENCE(order, reach) __builtin_amdgcn_fence(order, reach)
#endif"""
_BARE_BARRIER = """\
// A fence would wait for every direct load. Those that this barrier publishes have a wait of their own.
AK_DEVICE void ak_barrier() {
  asm volatile("" ::: "memory");
  __builtin_amdgcn_s_waitcnt(0xc07f);  // lgkmcnt(0)
  __builtin_amdgcn_s_barrier();
  asm volatile("" ::: "memory");
}"""

_TIES_TO_EVEN = """\
  u32 a = ak_bits(x), b = ak_bits(y);
  a += 0x7fff + (a >> 16 & 1), b += 0x7fff + (b >> 16 & 1);
  a = x == x ? a : 0x7fc00000, b = y == y ? b : 0x7fc00000;
  return ak_permute(a, 1, b, 1);"""
_TIES_AWAY = """\
  // To nearest, ties away from zero. The carry spares every NaN that arithmetic makes, or that a 16-bit input holds.
  return ak_permute(ak_bits(x) + 0x8000, 1, ak_bits(y) + 0x8000, 1);"""

_TO_FNUZ = """\
// Four of OCP's e4m3 codes, as FNUZ's for half their values. Only minus zero and NaN change.
AK_DEVICE u32 ak_to_fnuz(u32 codes) {
  u32 sizes = codes & 0x7f7f7f7f;
  AK_OPAQUE(sizes);  // or the compiler makes two instructions of one
  const u32 numbers = ((sizes + 0x7f7f7f7f) & codes) | sizes;
  const u32 is_number = __builtin_amdgcn_perm(0, 0, 0x8b8b8b8b - sizes);  // selector 12 gives zeros, any above it ones
  return (is_number & numbers) | (~is_number & 0x80808080);
}"""

_BUILTINS = {"min": "fminf", "max": "fmaxf", "abs": "fabsf", "fma": "fmaf", "floor": "floorf", "round": "rintf"}
_BUILTINS |= {"exp2": "amdgcn_exp2f", "log2": "log2f", "sqrt": "sqrtf"}
_ON_LOOSE = {"log2": "amdgcn_logf", "sqrt": "amdgcn_sqrtf", "rsqrt": "amdgcn_rsqf"}
_ROUGH_TANH = "1.0f - 2.0f * __builtin_amdgcn_rcpf(__builtin_amdgcn_exp2f(x * 2.88539008f) + 1.0f)"
# The hardware takes revolutions; 1/2π comes in two parts so that large angles keep their fraction.
_TURNS = "__builtin_fmaf(x, 6.42063824e-9f, __builtin_fmaf(x, 0.159154937f, -__builtin_rintf(x * 0.159154937f)))"
_COMPOSED = {
    "rsqrt": "return 1.0f / __builtin_sqrtf(x);",
    "rough_tanh": f"return {_ROUGH_TANH};",
    "tanh": f"""
  const float s = x * x;  // near zero the closed form cancels, and the Taylor series serves
  float p = -0.00145583438f;
  p = __builtin_fmaf(p, s, 0.00359212804f);
  p = __builtin_fmaf(p, s, -0.00886323553f);
  p = __builtin_fmaf(p, s, 0.0218694885f);
  p = __builtin_fmaf(p, s, -0.0539682540f);
  p = __builtin_fmaf(p, s, 0.133333333f);
  p = __builtin_fmaf(p, s, -0.333333333f);
  return s < 0.25f ? __builtin_fmaf(p * s, x, x) : {_ROUGH_TANH};
""",
    "sin": f"return __builtin_amdgcn_sinf({_TURNS});",
    "cos": f"return __builtin_amdgcn_cosf({_TURNS});",
    "erf": """
  // Abramowitz and Stegun 7.1.26, and near zero the Taylor series
  const float t = 1.0f / __builtin_fmaf(__builtin_fabsf(x), 0.3275911f, 1.0f), s = x * x;
  const float p =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const float series =
      x * (1.12837917f + s * (-0.376126389f + s * (0.112837917f + s * (-0.0268661706f + s * 0.00522397763f))));
  return s < 0.125f ? series : __builtin_copysignf(1.0f - p * __builtin_amdgcn_exp2f(s * -1.44269504f), x);
""",
}


class Hip:
    """See `Dialect`."""

    prelude = _PRELUDE
    unit_index = "__builtin_amdgcn_workitem_id_x()"
    cube_index = "(int)__builtin_amdgcn_workgroup_id_x()"

    def __init__(self, code: Code, kernel: ir.Kernel) -> None:
        self.code, self._target = code, kernel.target
        self._generation = amd.generation(kernel.target)
        self._loads_directly = any(node.op == "copy_async" for node in ir.walk(kernel.body))
        self._interleaves = any(node.attrs.get("kind") == "interleave" for node in ir.walk(kernel.body))
        if self._loads_directly and self._interleaves:
            code.helper("ak_write", _SCOPED_STORE)
        self.buffer_flags = self._generation.buffer_flags

    def entry(self, kernel: ir.Kernel) -> str:
        waves = max(1, kernel.planes * kernel.resident_cubes // 4)  # a compute unit has four SIMDs
        return f"AK_KERNEL({kernel.planes * self._target.plane_size}, {waves})"

    def uniform(self, value: str) -> str:
        return f"__builtin_amdgcn_readfirstlane({value})"

    def function(self, op: str, args: Sequence[str], *, loose: bool, rough: bool) -> str:
        if op == "div":
            return f"({args[0]} * __builtin_amdgcn_rcpf({args[1]}))" if loose else f"({args[0]} / {args[1]})"
        builtin = _ON_LOOSE.get(op) if loose and op in _ON_LOOSE else _BUILTINS.get(op)
        if builtin:
            return f"__builtin_{builtin}({', '.join(args)})"
        op = "rough_tanh" if op == "tanh" and rough else op
        self.code.helper(f"ak_{op}", f"AK_DEVICE float ak_{op}(float x) {{ {_COMPOSED[op]} }}".replace(" \n", "\n"))
        return f"ak_{op}({args[0]})"

    def pack(self, dtype: DType, low: str, high: str, *, weights: bool) -> str:
        name = f"ak_pack_{dtype}"
        if dtype is DType.float16 or Feature.PACKED_BFLOAT16 in self._target.features:
            narrow = "ak_vector<_Float16, 2>" if dtype is DType.float16 else "ak_vector<__bf16, 2>"
            body = f"  return __builtin_bit_cast(u32, __builtin_convertvector(ak_vector<float, 2>{{x, y}}, {narrow}));"
        else:
            body = _TIES_AWAY if weights else _TIES_TO_EVEN
            name += "_weights" * weights
        self.code.helper(name, f"AK_DEVICE u32 {name}(float x, float y) {{\n{body}\n}}")
        return f"{name}({low}, {high})"

    def pack_bytes(self, dtype: DType, floats: Sequence[str]) -> str:
        name, convert = f"ak_pack_{dtype}", f"__builtin_amdgcn_cvt_pk_{'bf8' if _is_e5m2(dtype) else 'fp8'}_f32"
        self.code.helper(
            name,
            f"AK_DEVICE u32 {name}(float x, float y, float z, float w) {{\n"
            "  // The upper half is overwritten, so any register that is free by then will do for it.\n"
            f"  return {convert}(z, w, {convert}(x, y, ak_bits(x), false), true);\n}}",
        )
        return f"{name}({', '.join(floats)})"

    def select_bytes(self, low: str, high: str, places: Sequence[int]) -> str:
        return f"__builtin_amdgcn_perm({high}, {low}, 0x{bytes(reversed(places)).hex()})"

    def widen(self, dtype: DType, word: str, half: str) -> str:
        value = "ak_float(half ? word & 0xffff0000 : word << 16)"
        if dtype is DType.float16:
            value = "__builtin_bit_cast(_Float16, (u16)(word >> 16 * half))"
        name = f"ak_widen_{dtype}"
        self.code.helper(name, f"AK_DEVICE float {name}(u32 word, int half) {{ return {value}; }}")
        return f"{name}({word}, {half})"

    def widen_float8(self, op: str, word: str, at: str) -> str:
        name, convert = f"ak_widen_{op}", f"__builtin_amdgcn_cvt_pk_f32_{'bf8' if _is_e5m2(DType.of(op)) else 'fp8'}"
        # The instruction's NaN may have its only set bit in the half that is cut off to make bfloat16. A sum quiets it.
        term = None if Feature.PACKED_BFLOAT16 in self._target.features else "0.0f"
        if op == "float8_e4m3fn" and Feature.FNUZ_CONVERSION in self._target.features:
            word, term = f"{self.code.helper('ak_to_fnuz', _TO_FNUZ)}({word})", "pair"
        addition = f"  pair += {term};\n  AK_OPAQUE(pair);  // or the compiler adds one by one\n" if term else ""
        self.code.helper(
            name,
            f"AK_DEVICE float {name}(u32 word, int at) {{\n"
            f"  auto pair = at & 2 ? {convert}(word, true) : {convert}(word, false);\n"
            f"{addition}  return pair[at & 1];\n}}",
        )
        return f"{name}({word}, {at})"

    def exchange(self, bits: str, lanes: int) -> str:
        if lanes == 16 and self._generation.crosses_rows:
            body = "return __builtin_amdgcn_permlanex16(x, x, 0x76543210, 0xfedcba98, false, true);"
            self.code.helper("ak_other_row", f"AK_DEVICE u32 ak_other_row(u32 x) {{ {body} }}")
            return f"ak_other_row({bits})"
        if lanes >= 16 and self._generation.swaps_lanes:
            name = f"ak_swap_{lanes}"
            self.code.helper(
                name,
                f"AK_DEVICE u32 {name}(u32 x, u32 lane) {{\n"
                f"  const auto pair = __builtin_amdgcn_permlane{lanes}_swap(x, x, false, false);\n"
                f"  return lane & {lanes} ? pair[0] : pair[1];\n}}",
            )
            return f"{name}({bits}, lane)"
        return f"(u32)__builtin_amdgcn_ds_bpermute((lane ^ {lanes}) * 4, {bits})"

    def fetch(self, bits: str, lane: str) -> str:
        return f"(u32)__builtin_amdgcn_ds_bpermute(({lane}) * 4, {bits})"

    def pin(self, name: str) -> str:
        return f"AK_PIN({name});"

    def any(self, condition: str) -> str:
        return f"{self.ballot(condition)} != 0"

    def ballot(self, condition: str) -> str:
        return f"__builtin_amdgcn_ballot_w{self._target.plane_size}({condition})"

    def has_bit(self, word: str, bit: int) -> str:
        return f"({word} >> {bit} & 1)"

    def add_if(self, condition: str, total: str, term: str) -> str:
        return f"({condition} ? {total} + {term} : {total})"

    def barrier(self, scope: str) -> str:
        if self._loads_directly and scope != "plane":
            return f"{self.code.helper('ak_barrier', _BARE_BARRIER)}();"
        reach, wait = ("wavefront", "wave_barrier") if scope == "plane" else ("workgroup", "s_barrier")
        self.code.helper("ak_fence", _FENCE)
        self.code.helper(
            f"ak_{reach}_barrier",
            f"AK_DEVICE void ak_{reach}_barrier() {{\n"
            f'  AK_FENCE(__ATOMIC_RELEASE, "{reach}");\n'
            f"  __builtin_amdgcn_{wait}();\n"
            f'  AK_FENCE(__ATOMIC_ACQUIRE, "{reach}");\n}}',
        )
        return f"ak_{reach}_barrier();"

    def keep_order(self) -> str:
        return "__builtin_amdgcn_sched_barrier(0);"

    def multiply(self, instruction: MatrixInstruction) -> str:
        name, sums = f"ak_{instruction.mnemonic}", C_TYPES[instruction.sums]
        results, depth = Axis("m", instruction.c_m).registers, Axis("k", instruction.k).registers
        words = WORD_TYPES[depth * instruction.dtype.bytes]
        modifiers = ", 0, 0, 0" if instruction.family == "mfma" else ""
        if "scale" in instruction.mnemonic:  # the formats of A and B, and for each a scale of 2^(127 - 127)
            name, modifiers = (
                f"{name}_{instruction.dtype}",
                f", {int(_is_e5m2(instruction.dtype))}" * 2 + ", 0, 127" * 2,
            )

        def each(statement: str) -> str:
            """The compiler sinks values past a loop before it unrolls it, which would undo an interleaving."""
            if self._interleaves:
                return " ".join(statement.format(i=i) for i in range(results))
            return f"AK_UNROLL for (int i = 0; i < {results}; i++) {statement.format(i='i')}"

        return self.code.helper(
            name,
            f"AK_DEVICE void {name}({sums}* c, int m_stride, int, {words} a, {words} b) {{\n"
            f"  typedef {_operand_type(instruction, depth)} operand;\n"
            f"  ak_vector<{sums}, {results}> sum;\n"
            f"  {each('sum[{i}] = c[{i} * m_stride];')}\n"
            f"  sum = __builtin_amdgcn_{instruction.mnemonic}(\n"
            f"      __builtin_bit_cast(operand, a), __builtin_bit_cast(operand, b), sum{modifiers});\n"
            f"  {each('c[{i} * m_stride] = sum[{i}];')}\n}}",
        )


def _is_e5m2(dtype: DType) -> bool:
    return dtype.float8 is not None and dtype.float8.mantissa == 2


def _operand_type(instruction: MatrixInstruction, depth: int) -> str:
    """What clang's builtin takes for the `depth` elements of one lane."""
    if instruction.dtype is DType.float32:
        return "float"
    if instruction.dtype.bytes == 1:
        return "i64" if depth == 8 else f"ak_vector<int, {depth // 4}>"
    brain = "__bf16" if instruction.family == "mfma" and depth > 4 else "short"
    return f"ak_vector<{'_Float16' if instruction.dtype is DType.float16 else brain}, {depth}>"
