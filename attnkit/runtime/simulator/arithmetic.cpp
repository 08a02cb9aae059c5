// Instructions that involve one lane alone.
#include "interface.h"

namespace attnkit_simulator {
namespace {

// The transcendental unit has no denormals (LLVM's AMDGPUUsage, llvm.exp2 and llvm.log2). It is accurate to one
// unit in the last place, which the host's library matches but does not reproduce bit for bit.
float normal(float x) { return __builtin_fabsf(x) < 0x1p-126f ? __builtin_copysignf(0, x) : x; }

// v_sin_f32 and v_cos_f32 take revolutions. gem5's Inst_VOP1__V_SIN_F32 promises nothing useful beyond 256 of them.
double radians(float revolutions) {
  if (!(__builtin_fabsf(revolutions) <= 256)) return __builtin_nan("");
  return (revolutions - __builtin_rint(revolutions)) * 6.283185307179586;
}

// To nearest, ties to even, for a 16-bit format with this many bits of fraction.
template <int fraction_bits> unsigned short narrow(double x) {
  constexpr int bias = (1 << (14 - fraction_bits)) - 1;
  constexpr Wide infinity = 0x7fff >> fraction_bits << fraction_bits;
  const Wide bits = __builtin_bit_cast(Wide, x), sign = bits >> 63 << 15;
  if (x != x) return sign | 0x7fff;
  const int exponent = int(bits >> 52 & 0x7ff) - 1023 + bias;
  const int dropped = 52 - fraction_bits + (exponent < 1 ? 1 - exponent : 0);
  if (dropped > 53) return sign;
  const Wide significand = (bits & ((1ull << 52) - 1)) | 1ull << 52;
  const Wide rounded = (significand + (1ull << (dropped - 1)) - 1 + (significand >> dropped & 1)) >> dropped;
  // The significand's leading bit, and any carry out of it, add to the exponent.
  const Wide magnitude = (Wide(exponent < 1 ? 0 : exponent - 1) << fraction_bits) + rounded;
  return sign | (magnitude < infinity ? magnitude : infinity);
}

}  // namespace

// Each selector is one of the eight bytes, the sign of one of the four halves, zeros or ones
// (BYTE_PERMUTE in the pseudocode of AMD's ISA guides, as tinygrad's emulator implements it).
Word permute_bytes(Word high, Word low, Word selectors) {
  const Wide bytes = Wide(high) << 32 | low;
  Word result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const Word selector = selectors >> shift & 0xff;
    Word byte = selector == 12 ? 0 : 0xff;
    if (selector < 8) byte = bytes >> 8 * selector & 0xff;
    else if (selector < 12) byte *= bytes >> (16 * (selector - 8) + 15) & 1;
    result |= byte << shift;
  }
  return result;
}

float exponential(float x) { return normal(__builtin_exp2f(x)); }
float logarithm(float x) { return __builtin_log2f(normal(x)); }
float reciprocal(float x) { return normal(1 / normal(x)); }
float root(float x) { return __builtin_sqrtf(normal(x)); }
float reciprocal_root(float x) { return 1 / __builtin_sqrt(normal(x)); }
float sine(float revolutions) { return __builtin_sin(radians(revolutions)); }
float cosine(float revolutions) { return __builtin_cos(radians(revolutions)); }

float widen_float16(unsigned short bits) {
  const Word sign = Word(bits & 0x8000) << 16, magnitude = bits & 0x7fff;
  if (magnitude < 0x0400) return (sign ? -0x1p-24f : 0x1p-24f) * magnitude;
  const Word rebias = magnitude >= 0x7c00 ? 255 - 31 : 127 - 15;
  return __builtin_bit_cast(float, sign | ((magnitude << 13) + (rebias << 23)));
}

// The OCP 8-bit Floating Point Specification, and ONNX's "Float stored in 8 bits" for FNUZ.
float widen_float8(Format format, unsigned char code) {
  const bool fnuz = format >= Format::e4m3_fnuz, wide = format == Format::e5m2 || format == Format::e5m2_fnuz;
  const int fraction_bits = wide ? 2 : 3, bias = (wide ? 15 : 7) + fnuz, magnitude = code & 0x7f;
  const int exponent = magnitude >> fraction_bits, fraction = magnitude & ((1 << fraction_bits) - 1);
  if (fnuz ? code == 0x80 : wide ? magnitude > 0x7c : magnitude == 0x7f) return __builtin_nanf("");
  const float step = __builtin_bit_cast(float, (127 + (exponent ? exponent : 1) - bias - fraction_bits) << 23);
  const float size = format == Format::e5m2 && magnitude == 0x7c ? __builtin_inff()
                                                                 : (fraction + (exponent ? 1 << fraction_bits : 0)) * step;
  return code & 0x80 ? -size : size;
}

// v_cvt_pk_fp8_f32 and v_cvt_pk_bf8_f32 fill one half of a word, the first operand lowest, and round to nearest even.
// They do not saturate, which is why HIP's amd_hip_fp8.h and Composable Kernel's type_convert clamp first.
Word round_to_float8(Format format, float x, float y, Word old, bool upper) {
  const bool fnuz = format >= Format::e4m3_fnuz;
  const Word last = fnuz ? 0x7f : format == Format::e4m3 ? 0x7e : 0x7b;
  const auto nearest = [&](float value) -> Word {
    const float size = __builtin_fabsf(value);
    Word code = 0;
    for (Word bit = 64; bit; bit /= 2)
      if (code + bit <= last && widen_float8(format, code + bit) <= size) code += bit;
    const float below = widen_float8(format, code);
    const float gap = code < last ? widen_float8(format, code + 1) - below : below - widen_float8(format, code - 1);
    code += size - below > gap / 2 || (size - below == gap / 2 && code % 2);
    if (size != size || code > last) return fnuz ? 0x80 : 0x7f;
    return code | (__builtin_signbit(value) && (code || !fnuz)) << 7;
  };
  const Word pair = nearest(x) | nearest(y) << 8;
  return upper ? (old & 0xffff) | pair << 16 : (old & 0xffff0000) | pair;
}

unsigned short round_to_float16(double x) { return narrow<10>(x); }
unsigned short round_to_bfloat16(double x) { return narrow<7>(x); }

}  // namespace attnkit_simulator
