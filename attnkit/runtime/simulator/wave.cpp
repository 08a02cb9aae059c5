// Instructions in which all the lanes of a wave take part. The hardware lets some run with lanes switched off;
// emitted source never means to, so here that is a fault.
#include "machine.h"

namespace attnkit_simulator {
namespace {

struct Exchange {
  Word value, source_lane;
  Wide result;
};

Exchange& exchange_of(void* const* operands, Word lane) { return *static_cast<Exchange*>(operands[lane]); }

void gather(void* const* operands) {
  for (Word lane = 0; lane < LANES; lane++)
    exchange_of(operands, lane).result = exchange_of(operands, exchange_of(operands, lane).source_lane).value;
}

void count_votes(void* const* operands) {
  Wide votes = 0;
  for (Word lane = 0; lane < LANES; lane++) votes |= Wide(exchange_of(operands, lane).value) << lane;
  for (Word lane = 0; lane < LANES; lane++) exchange_of(operands, lane).result = votes;
}

struct Fragments {
  const Product* product;
  const void *a, *b;
  float* c;
};

float flushed(float x, float smallest) { return __builtin_fabsf(x) < smallest ? __builtin_copysignf(0, x) : x; }

float item_of(const Product& product, const void* registers, int item) {
  if (product.format == Format::float32) return static_cast<const float*>(registers)[item];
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
// `Sum` holds a product of two inputs exactly.
template <int side, class Sum> void multiply(void* const* operands) {
  constexpr int groups = LANES / side, MAX_DEPTH = 32;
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
    float row[side];
    for (int j = 0; j < side; j++) row[j] = lane(first_lane + j)->c[item];
    for (int k = 0; k < product.depth; k++)
      for (int j = 0; j < side; j++) row[j] += Sum(a[k][i]) * Sum(b[k][j]);
    if (product.flushes_denormals)
      for (float& value : row) value = flushed(value, 0x1p-126f);
    for (int j = 0; j < side; j++) lane(first_lane + j)->c[item] = row[j];
  }
}

}  // namespace

void matrix(const Product& product, const void* a, const void* b, void* c, int modifiers, int line) {
  if (modifiers) fault(line, "the broadcast modifiers of a matrix instruction are not simulated");
  static constexpr Combine versions[2][2] = {{multiply<16, float>, multiply<16, double>},
                                             {multiply<32, float>, multiply<32, double>}};
  Fragments fragments{&product, a, b, static_cast<float*>(c)};
  converge("a matrix instruction", line, versions[product.side == 32][product.format == Format::float32], &fragments);
}

void wave_barrier(int line) {
  converge("a wave barrier", line, [](void* const*) { order_wave(running_unit / LANES); }, nullptr);
}

// The lowest active lane's value (MLIR's rocdl.readfirstlane).
int read_first_lane(int value, int line) {
  Exchange exchange{Word(value), 0, 0};
  converge("readfirstlane", line, gather, &exchange);
  return exchange.result;
}

// Bits 7 to 2 of the address choose the lane to read (gem5's Inst_DS__DS_BPERMUTE_B32).
int permute_lanes(int address, int value, int line) {
  Exchange exchange{Word(value), Word(address) / 4 % LANES, 0};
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
