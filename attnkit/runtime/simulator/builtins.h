// Precedes emitted HIP source on the host. Types are those that clang gives the real builtins, so that
// conversions happen, or are refused, alike.
#include "interface.h"

#define AK_HOST
#define AK_KERNEL(units, waves_per_simd) static_assert((units) == AK_BLOCK, "launched with another block size"); static
#define AK_DEVICE static inline
#define AK_SHARED_MEMORY(bytes) attnkit_simulator::declare_shared(bytes, __LINE__)
#define AK_SHARED_LOAD(T, offset) (T(*(const T*)attnkit_simulator::shared_load(offset, sizeof(T), alignof(T), __LINE__)))
#define AK_SHARED_STORE(T, offset, ...) attnkit_simulator::put_shared<T>(offset, (__VA_ARGS__), alignof(T), __LINE__)
#define AK_SHARED_ADD(offset, ...) attnkit_simulator::shared_add(offset, (__VA_ARGS__), __LINE__)
#define AK_LOAD(T, pointer) (T(*(const T*)attnkit_simulator::global_load(pointer, sizeof(T), alignof(T), __LINE__)))
#define AK_LOAD_IF(T, present, pointer) ((present) ? AK_LOAD(T, pointer) : T{})
#define AK_DECLARE_ZEROS static const char ak_zeros[16] = {}
#define AK_STORE(T, pointer, ...) (*(T*)attnkit_simulator::global_store(pointer, sizeof(T), alignof(T), __LINE__) = (__VA_ARGS__))
#define AK_ATOMIC_ADD(pointer, value) attnkit_simulator::atomic_add(pointer, value, __LINE__)
#define AK_SHARED_POINTER(T, offset) (offset)
#define AK_SHARED_PARAMETER(T) long long
#define AK_UNIFORM(pointer) (pointer)
#define AK_OPAQUE(x) ((void)0)
#define AK_PIN(x) ((void)0)
#define AK_PIN_RUN(file, first, count) ((void)0)

#define __builtin_amdgcn_workitem_id_x() (+attnkit_simulator::running_unit)
#define __builtin_amdgcn_workgroup_id_x() (+attnkit_simulator::running_cube)
#define __builtin_amdgcn_s_barrier() attnkit_simulator::barrier(__LINE__)
#define __builtin_amdgcn_wave_barrier() attnkit_simulator::wave_barrier(__LINE__)
// Memory here is always coherent, and these others only steer scheduling.
#define __builtin_amdgcn_fence(...) ((void)0)
#define __builtin_amdgcn_sched_barrier(mask) ((void)0)
#define __builtin_amdgcn_sched_group_barrier(mask, size, group) ((void)0)
#define __builtin_amdgcn_s_setprio(priority) ((void)0)

#define __builtin_amdgcn_readfirstlane(...) attnkit_simulator::read_first_lane(__VA_ARGS__, __LINE__)
#ifdef __GFX9__
#define __builtin_amdgcn_s_waitcnt(counts) attnkit_simulator::wait_for_counts(counts, __LINE__)
#define __builtin_amdgcn_ballot_w64(...) attnkit_simulator::ballot(__VA_ARGS__, __LINE__)
#else
#define __builtin_amdgcn_ballot_w32(...) unsigned(attnkit_simulator::ballot(__VA_ARGS__, __LINE__))
#define __builtin_amdgcn_permlanex16(...) attnkit_simulator::permute_across_rows(__VA_ARGS__, __LINE__)
#endif
#define __builtin_amdgcn_ds_bpermute(...) attnkit_simulator::permute_lanes(__VA_ARGS__, __LINE__)
#define __builtin_amdgcn_perm attnkit_simulator::permute_bytes
#define __builtin_amdgcn_exp2f attnkit_simulator::exponential
#define __builtin_amdgcn_logf attnkit_simulator::logarithm
#define __builtin_amdgcn_rcpf attnkit_simulator::reciprocal
#define __builtin_amdgcn_rsqf attnkit_simulator::reciprocal_root
#define __builtin_amdgcn_sqrtf attnkit_simulator::root
#define __builtin_amdgcn_sinf attnkit_simulator::sine
#define __builtin_amdgcn_cosf attnkit_simulator::cosine

#define __builtin_amdgcn_make_buffer_rsrc(...) attnkit_simulator::make_buffer(__VA_ARGS__, __LINE__)
#define AK_BUFFER_LOAD(T, ...) attnkit_simulator::get_buffer<T>(__VA_ARGS__, __LINE__)
#define __builtin_amdgcn_raw_buffer_load_b8(...) AK_BUFFER_LOAD(unsigned char, __VA_ARGS__)
#define __builtin_amdgcn_raw_buffer_load_b16(...) AK_BUFFER_LOAD(unsigned short, __VA_ARGS__)
#define __builtin_amdgcn_raw_buffer_load_b32(...) AK_BUFFER_LOAD(unsigned, __VA_ARGS__)
#define __builtin_amdgcn_raw_buffer_load_b64(...) AK_BUFFER_LOAD(attnkit_simulator::TwoWords, __VA_ARGS__)
#define __builtin_amdgcn_raw_buffer_load_b128(...) AK_BUFFER_LOAD(attnkit_simulator::FourWords, __VA_ARGS__)

#define AK_MFMA(side, depth, format, T, ...) \
  attnkit_simulator::mfma<side, depth, attnkit_simulator::Format::format, T>(__VA_ARGS__, __LINE__)
#define __builtin_amdgcn_mfma_f32_32x32x8f16(...) AK_MFMA(32, 8, float16, _Float16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16f16(...) AK_MFMA(16, 16, float16, _Float16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(...) AK_MFMA(32, 8, bfloat16, short, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(...) AK_MFMA(16, 16, bfloat16, short, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x2f32(...) AK_MFMA(32, 2, float32, float, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x4f32(...) AK_MFMA(16, 4, float32, float, __VA_ARGS__)
#define AK_BYTE_MFMA(side, depth, format, Result, ...) \
  attnkit_simulator::byte_mfma<side, depth, Result>(attnkit_simulator::Format::format, __VA_ARGS__, __LINE__)
#define AK_ROUND_BYTES(format, ...) int(attnkit_simulator::round_to_float8(attnkit_simulator::Format::format, __VA_ARGS__))
#ifdef __gfx942__
#define __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8(...) AK_BYTE_MFMA(32, 16, e4m3_fnuz, float, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(...) AK_BYTE_MFMA(16, 32, e4m3_fnuz, float, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x16_bf8_bf8(...) AK_BYTE_MFMA(32, 16, e5m2_fnuz, float, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8(...) AK_BYTE_MFMA(16, 32, e5m2_fnuz, float, __VA_ARGS__)
#define __builtin_amdgcn_mfma_i32_32x32x16_i8(...) AK_BYTE_MFMA(32, 16, int8, int, __VA_ARGS__)
#define __builtin_amdgcn_mfma_i32_16x16x32_i8(...) AK_BYTE_MFMA(16, 32, int8, int, __VA_ARGS__)
#define __builtin_amdgcn_cvt_pk_fp8_f32(...) AK_ROUND_BYTES(e4m3_fnuz, __VA_ARGS__)
#define __builtin_amdgcn_cvt_pk_bf8_f32(...) AK_ROUND_BYTES(e5m2_fnuz, __VA_ARGS__)
#endif
#ifdef __gfx950__
#define __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(...) attnkit_simulator::scaled_mfma<32, 64>(__VA_ARGS__, __LINE__)
#define __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(...) attnkit_simulator::scaled_mfma<16, 128>(__VA_ARGS__, __LINE__)
#define __builtin_amdgcn_mfma_i32_32x32x32_i8(...) AK_BYTE_MFMA(32, 32, int8, int, __VA_ARGS__)
#define __builtin_amdgcn_mfma_i32_16x16x64_i8(...) AK_BYTE_MFMA(16, 64, int8, int, __VA_ARGS__)
#define __builtin_amdgcn_cvt_pk_fp8_f32(...) AK_ROUND_BYTES(e4m3, __VA_ARGS__)
#define __builtin_amdgcn_cvt_pk_bf8_f32(...) AK_ROUND_BYTES(e5m2, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x16_f16(...) AK_MFMA(32, 16, float16, _Float16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_f16(...) AK_MFMA(16, 32, float16, _Float16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_32x32x16_bf16(...) AK_MFMA(32, 16, bfloat16, __bf16, __VA_ARGS__)
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16(...) AK_MFMA(16, 32, bfloat16, __bf16, __VA_ARGS__)
#define __builtin_amdgcn_permlane16_swap(...) attnkit_simulator::swap(16, __VA_ARGS__, __LINE__)
#define __builtin_amdgcn_permlane32_swap(...) attnkit_simulator::swap(32, __VA_ARGS__, __LINE__)
#define __builtin_amdgcn_ds_read_tr16_b64_v4i16(offset) attnkit_simulator::get_transposed(offset, __LINE__)
#define __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer, to, bytes, lane_offset, wave_offset, immediate, policy) \
  attnkit_simulator::copy<bytes, immediate>( \
      attnkit_simulator::buffer_load(buffer, lane_offset, wave_offset, bytes, __LINE__), to, __LINE__)
#define AK_LOAD_TO_SHARED(present, pointer, to) \
  attnkit_simulator::copy<16, 0>((present) ? attnkit_simulator::global_load(pointer, 16, 16, __LINE__) : ak_zeros, to, __LINE__)
#endif

#ifdef __gfx942__
#define __builtin_amdgcn_cvt_pk_f32_fp8(...) attnkit_simulator::widen_pair(attnkit_simulator::Format::e4m3_fnuz, __VA_ARGS__)
#define __builtin_amdgcn_cvt_pk_f32_bf8(...) attnkit_simulator::widen_pair(attnkit_simulator::Format::e5m2_fnuz, __VA_ARGS__)
#elif defined(__gfx950__) || defined(__GFX12__)
#define __builtin_amdgcn_cvt_pk_f32_fp8(...) attnkit_simulator::widen_pair(attnkit_simulator::Format::e4m3, __VA_ARGS__)
#define __builtin_amdgcn_cvt_pk_f32_bf8(...) attnkit_simulator::widen_pair(attnkit_simulator::Format::e5m2, __VA_ARGS__)
#endif

#define AK_WMMA(items, format, T, ...) \
  attnkit_simulator::wmma<items, attnkit_simulator::Format::format, T>(__VA_ARGS__, __LINE__)
#ifdef __GFX11__
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(...) AK_WMMA(16, float16, _Float16, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(...) AK_WMMA(16, bfloat16, short, __VA_ARGS__)
#endif
#ifdef __GFX12__
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(...) AK_WMMA(8, float16, _Float16, __VA_ARGS__)
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(...) AK_WMMA(8, bfloat16, short, __VA_ARGS__)
#endif

namespace attnkit_simulator {

// PyTorch's "Numerical accuracy" note: on MI200, 16-bit MFMA flushes denormal inputs and outputs to zero.
#ifdef __gfx90a__
constexpr bool narrow_products_flush = true;
#else
constexpr bool narrow_products_flush = false;
#endif

template <class T, int N> struct Registers { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T> struct Registers<T, 1> { typedef T type; };
template <class T, int N> using Vector = typename Registers<T, N>::type;
using TwoWords = Vector<Word, 2>;
using FourWords = Vector<Word, 4>;

// These stay out of line because kernels are long and unrolled, and compiling them costs more than running them.
#define AK_OUT_OF_LINE static __attribute__((noinline))

template <int side, int depth, Format format, class T>
AK_OUT_OF_LINE auto mfma(Vector<T, side * depth / 64> a, Vector<T, side * depth / 64> b,
                         Vector<float, side * side / 64> c, int cbsz, int abid, int blgp, int line) {
  static constexpr Product product{side, depth, format, narrow_products_flush && format != Format::float32};
  matrix(product, &a, &b, &c, cbsz | abid | blgp, line);
  return c;
}

template <int bytes> struct Bytes { typedef Vector<int, bytes / 4> type; };
template <> struct Bytes<8> { typedef long long type; };

template <int side, int depth, class Result, class Operand = typename Bytes<side * depth / 64>::type>
AK_OUT_OF_LINE auto byte_mfma(Format format, typename Registers<Operand, 1>::type a, typename Registers<Operand, 1>::type b,
                              Vector<Result, side * side / 64> c, int cbsz, int abid, int blgp, int line) {
  matrix({side, depth, format, false}, &a, &b, &c, cbsz | abid | blgp, line);
  return c;
}

// Format 0 is e4m3 and 1 is e5m2, and a scale is a power of two, biased by 127 (MLIR's amdgpu.scaled_mfma; Composable
// Kernel's amd_xdlops.hpp). Mixed formats and other scales count as modifiers, which are not simulated.
template <int side, int depth>
static inline auto scaled_mfma(Vector<int, 8> a, Vector<int, 8> b, Vector<float, side * side / 64> c, int format,
                               int b_format, int a_byte, int a_scale, int b_byte, int b_scale, int line) {
  const bool plain = format == b_format && format < 2 && a_scale == 127 && b_scale == 127;
  return byte_mfma<side, depth, float>(format ? Format::e5m2 : Format::e4m3, a, b, c, !plain, a_byte, b_byte, line);
}

template <int items, Format format, class T>
AK_OUT_OF_LINE auto wmma(Vector<T, items> a, Vector<T, items> b, Vector<float, 8> c, int line) {
  wave_matrix(format, items == 16, &a, &b, &c, line);
  return c;
}

// The two codes in one half of a word, the lower first (the CDNA4 ISA guide's V_CVT_PK_F32_FP8; HIP's amd_hip_fp8.h).
// No guide says which NaN it gives, so this is the one that is easiest to lose.
AK_OUT_OF_LINE Vector<float, 2> widen_pair(Format format, Word word, bool upper) {
  const Vector<float, 2> pair{widen_float8(format, word >> 16 * upper), widen_float8(format, word >> (16 * upper + 8))};
  return pair == pair ? pair : __builtin_bit_cast(Vector<float, 2>, TwoWords{0x7f800001, 0x7f800001});
}

static inline TwoWords swap(Word row_lanes, Word first, Word second, bool, bool, int line) {
  return __builtin_bit_cast(TwoWords, swap_rows(row_lanes, first, second, line));
}

static inline Vector<short, 4> get_transposed(long long offset, int line) {
  return __builtin_bit_cast(Vector<short, 4>, read_transposed(offset, line));
}

template <Word bytes, int immediate> static inline void copy(const void* from, long long to, int line) {
  static_assert((bytes == 4 || bytes == 16) && immediate == 0, "this form of load to LDS is not simulated");
  load_to_shared(from, to, bytes, line);
}

template <class T> AK_OUT_OF_LINE void put_shared(long long offset, T value, Word alignment, int line) {
  shared_store(offset, &value, sizeof(T), alignment, line);
}

template <class T> AK_OUT_OF_LINE T get_buffer(const Buffer& buffer, int lane_offset, int wave_offset, int, int line) {
  T value;
  __builtin_memcpy(&value, buffer_load(buffer, lane_offset, wave_offset, sizeof(T), line), sizeof(T));
  return value;
}

// Only one unit runs at a time.
template <class T, class U> AK_OUT_OF_LINE T atomic_add(T* pointer, U value, int line) {
  const T before = *(T*)global_store(pointer, sizeof(T), alignof(T), line);
  *pointer = before + T(value);
  count_addition();
  return before;
}

template <Word... bytes> struct Sizes {};

template <Word... bytes, class... Parameters>
static void enter(void (*kernel)(Parameters...), void** values, Sizes<bytes...>) {
  static_assert(__is_same(Sizes<sizeof(Parameters)...>, Sizes<bytes...>), "the parameters differ from the signature");
  struct Call {  // Braces evaluate from left to right; parentheses need not.
    Call(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
  };
  Call{kernel, *static_cast<Parameters*>(*values++)...};
}

}  // namespace attnkit_simulator

// The host compiler calls these for 16-bit conversions, and kernels are linked against no support library.
#define AK_SUPPORT extern "C" __attribute__((visibility("hidden")))
AK_SUPPORT float __extendhfsf2(_Float16 x) { return attnkit_simulator::widen_float16(__builtin_bit_cast(unsigned short, x)); }
AK_SUPPORT _Float16 __truncsfhf2(float x) { return __builtin_bit_cast(_Float16, attnkit_simulator::round_to_float16(x)); }
AK_SUPPORT _Float16 __truncdfhf2(double x) { return __builtin_bit_cast(_Float16, attnkit_simulator::round_to_float16(x)); }
AK_SUPPORT __bf16 __truncsfbf2(float x) { return __builtin_bit_cast(__bf16, attnkit_simulator::round_to_bfloat16(x)); }
AK_SUPPORT __bf16 __truncdfbf2(double x) { return __builtin_bit_cast(__bf16, attnkit_simulator::round_to_bfloat16(x)); }
