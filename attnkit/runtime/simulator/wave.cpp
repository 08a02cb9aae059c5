// Instructions in which all the lanes of a wave take part. The hardware lets some run with lanes switched off;
// emitted source never means to, so here that is a fault.
#include <string.h>

#include "machine.h"

namespace attnkit_simulator {
namespace {

struct Exchange {
  Word value, source_lane;
  Wide result;
};

Exchange& exchange_of(void* const* operands, Word lane) { return *static_cast<Exchange*>(operands[lane]); }

void gather(void* const* operands) {
  for (Word lane = 0; lane < lanes; lane++)
    exchange_of(operands, lane).result = exchange_of(operands, exchange_of(operands, lane).source_lane).value;
}

void count_votes(void* const* operands) {
  Wide votes = 0;
  for (Word lane = 0; lane < lanes; lane++) votes |= Wide(exchange_of(operands, lane).value) << lane;
  for (Word lane = 0; lane < lanes; lane++) exchange_of(operands, lane).result = votes;
}

struct Fragments {
  const Product* product;
  const void *a, *b;
  void* c;
  int line;
};

float flushed(float x, float smallest) { return __builtin_fabsf(x) < smallest ? __builtin_copysignf(0, x) : x; }

float item_of(const Product& product, const void* registers, int item) {
  if (product.format == Format::float32) return static_cast<const float*>(registers)[item];
  if (product.format == Format::int8) return static_cast<const signed char*>(registers)[item];
  if (product.format > Format::int8) return widen_float8(product.format, static_cast<const unsigned char*>(registers)[item]);
  const unsigned short bits = static_cast<const unsigned short*>(registers)[item];
  const bool half = product.format == Format::float16;
  const float value = half ? widen_float16(bits) : __builtin_bit_cast(float, Word(bits) << 16);
  return product.flushes_denormals ? flushed(value, half ? 0x1p-14f : 0x1p-126f) : value;
}

// D = A·B + C, for a single square block. The formulas go from a matrix element to its lane and item;
// attnkit.targets goes the other way, and the two share nothing. Both are tested against the output of AMD's matrix
// instruction calculator.
//   A[i, k] is item k % run of lane i + side · (k / run), where run = depth / (64 / side). B[k, j] is alike, in j.
//   D[i, j] is item i % 4 + 4 · (i / (4 · groups)) of lane j + side · (i / 4 % groups), where groups = 64 / side.
// `Sum` holds a product of two inputs exactly, and `Result` is D's type. The table lacks CDNA4's 8-bit instructions;
// since A and B order k alike, any order of it gives their result.
template <int side, class Sum, class Result = float> void multiply(void* const* operands) {
  constexpr int groups = MAX_LANES / side, MAX_DEPTH = 128;
  const auto lane = [&](int index) { return static_cast<const Fragments*>(operands[index]); };
  const Product product = *lane(0)->product;
  const int run = product.depth / groups;
  float a[MAX_DEPTH][side], b[MAX_DEPTH][side];
  for (int k = 0; k < product.depth; k++) {
    const int item = k % run, first_lane = side * (k / run);
    for (int i = 0; i < side; i++) {
      a[k][i] = item_of(product, lane(first_lane + i)->a, item);
      b[k][i] = item_of(product, lane(first_lane + i)->b, item);
    }
  }
  for (int i = 0; i < side; i++) {
    const int item = i % 4 + 4 * (i / (4 * groups)), first_lane = side * (i / 4 % groups);
    const auto sum = [&](int j) -> Result& { return static_cast<Result*>(lane(first_lane + j)->c)[item]; };
    Result row[side];
    for (int j = 0; j < side; j++) row[j] = sum(j);
    for (int k = 0; k < product.depth; k++)
      for (int j = 0; j < side; j++) row[j] += Sum(a[k][i]) * Sum(b[k][j]);
    if (product.flushes_denormals)
      for (Result& value : row) value = flushed(value, 0x1p-126f);
    for (int j = 0; j < side; j++) sum(j) = row[j];
  }
}

// WMMA, in a wave of 32. These formulas too are tested against AMD's calculator.
//   RDNA3: A[i, k] is item k of lanes i and i + 16. D[i, j] is item i / 2 of lane j + 16 · (i % 2).
//   RDNA4: A[i, k] is item k % 4 + 4 · (k / 8) of lane i + 16 · (k / 4 % 2). D[i, j] is item i % 8 of lane j + 16 · (i / 8).
template <bool repeated> void multiply_in_wave32(void* const* operands) {
  const auto lane = [&](int index) { return static_cast<const Fragments*>(operands[index]); };
  float a[16][16], b[16][16];
  for (int i = 0; i < 16; i++) {
    if (repeated && (memcmp(lane(i)->a, lane(i + 16)->a, 32) || memcmp(lane(i)->b, lane(i + 16)->b, 32)))
      fault(lane(i)->line, "lanes %d and %d give a matrix instruction different operands", i, i + 16);
    for (int k = 0; k < 16; k++) {
      const Fragments* holder = lane(repeated ? i : i + 16 * (k / 4 % 2));
      const int item = repeated ? k : k % 4 + 4 * (k / 8);
      a[k][i] = item_of(*holder->product, holder->a, item);
      b[k][i] = item_of(*holder->product, holder->b, item);
    }
  }
  for (int i = 0; i < 16; i++) {
    const int item = repeated ? i / 2 : i % 8, first_lane = 16 * (repeated ? i % 2 : i / 8);
    float row[16];
    for (int j = 0; j < 16; j++) row[j] = static_cast<float*>(lane(first_lane + j)->c)[item];
    for (int k = 0; k < 16; k++)
      for (int j = 0; j < 16; j++) row[j] += a[k][i] * b[k][j];
    for (int j = 0; j < 16; j++) static_cast<float*>(lane(first_lane + j)->c)[item] = row[j];
  }
}

struct Pair {
  Word first, second, row_lanes;
};

void swap_odd_rows_with_even(void* const* operands) {
  const auto pair = [&](Word lane) { return static_cast<Pair*>(operands[lane]); };
  const Word row_lanes = pair(0)->row_lanes;
  for (Word lane = 0; lane < lanes; lane++) {
    if (lane / row_lanes % 2 == 0) continue;
    const Word moved = pair(lane)->first;
    pair(lane)->first = pair(lane - row_lanes)->second;
    pair(lane - row_lanes)->second = moved;
  }
}

struct Halves {
  unsigned short read[4], received[4];
};

void transpose_halves(void* const* operands) {
  for (Word lane = 0; lane < lanes; lane++)
    for (Word item = 0; item < 4; item++) {
      const Word source = lane / 16 * 16 + 4 * item + lane / 4 % 4;
      static_cast<Halves*>(operands[lane])->received[item] = static_cast<Halves*>(operands[source])->read[lane % 4];
    }
}

}  // namespace

void wave_matrix(Format format, bool repeated, const void* a, const void* b, void* c, int line) {
  const Product product{16, 16, format, false};
  Fragments fragments{&product, a, b, c, line};
  converge("a matrix instruction", line, repeated ? multiply_in_wave32<true> : multiply_in_wave32<false>, &fragments);
}

// Each lane reads from the other row of 16, the lane that its own four bits of the selectors name (Rust's
// core::arch::amdgpu::permlanex16_u32; Composable Kernel's exchange of a WMMA result between lane and lane ^ 16).
Word permute_across_rows(Word, Word value, Word low, Word high, bool, bool, int line) {
  const Word lane = running_unit % lanes, selected = (Wide(high) << 32 | low) >> 4 * (lane % 16) & 15;
  Exchange exchange{value, (lane ^ 16) / 16 * 16 + selected, 0};
  converge("permlanex16", line, gather, &exchange);
  return exchange.result;
}

// The odd rows of the first operand trade places with the even rows of the second, and both are returned (the
// CDNA4 ISA guide's V_PERMLANE16_SWAP_B32 and V_PERMLANE32_SWAP_B32; Rust's core::arch::amdgpu).
Wide swap_rows(Word row_lanes, Word first, Word second, int line) {
  Pair pair{first, second, row_lanes};
  converge("a lane swap", line, swap_odd_rows_with_even, &pair);
  return Wide(pair.second) << 32 | pair.first;
}

// ds_read_b64_tr_b16. Each lane reads four halves. Within a row of 16 lanes, item n of lane l is then half l % 4 of
// lane 4n + l / 4 (AMD's rocjitsu, in ds_transpose.h and in its translation to CDNA3; Triton's lowering of ds_read_tr).
Wide read_transposed(long long offset, int line) {
  Halves halves;
  memcpy(halves.read, shared_load(offset, 8, 8, line), 8);
  converge("a transposing read", line, transpose_halves, &halves);
  return __builtin_bit_cast(Wide, halves.received);
}

void matrix(const Product& product, const void* a, const void* b, void* c, int modifiers, int line) {
  if (modifiers) fault(line, "the broadcast modifiers of a matrix instruction are not simulated");
  static constexpr Combine versions[2][3] = {{multiply<16, float>, multiply<16, double>, multiply<16, int, int>},
                                             {multiply<32, float>, multiply<32, double>, multiply<32, int, int>}};
  const int kind = product.format == Format::int8 ? 2 : product.format == Format::float32;
  Fragments fragments{&product, a, b, c, line};
  converge("a matrix instruction", line, versions[product.side == 32][kind], &fragments);
}

void wave_barrier(int line) {
  converge("a wave barrier", line, [](void* const*) { order_wave(running_unit / lanes); }, nullptr);
}

// The lowest active lane's value (MLIR's rocdl.readfirstlane).
int read_first_lane(int value, int line) {
  Exchange exchange{Word(value), 0, 0};
  converge("readfirstlane", line, gather, &exchange);
  return exchange.result;
}

// Bits 7 to 2 of the address choose the lane to read (gem5's Inst_DS__DS_BPERMUTE_B32).
int permute_lanes(int address, int value, int line) {
  Exchange exchange{Word(value), Word(address) / 4 % lanes, 0};
  converge("ds_bpermute", line, gather, &exchange);
  return exchange.result;
}

// Bit n is lane n's vote (LLVM's review D65088, of llvm.amdgcn.ballot; Rust's core::arch::amdgpu::inverse_ballot).
Wide ballot(bool vote, int line) {
  Exchange exchange{vote, 0, 0};
  converge("a ballot", line, count_votes, &exchange);
  return exchange.result;
}

}  // namespace attnkit_simulator
