// What a simulated kernel may ask of the machine. `line` is the caller's line in the emitted source.
#pragma once

namespace attnkit_simulator {

using Word = unsigned;
using Wide = unsigned long long;

extern Word running_unit, running_cube;

void barrier(int line);

void declare_shared(Wide bytes, int line);
const void* shared_load(long long offset, Word bytes, Word alignment, int line);
void shared_store(long long offset, const void* value, Word bytes, Word alignment, int line);
void shared_add(long long offset, int value, int line);
const void* global_load(const void* address, Word bytes, Word alignment, int line);
void* global_store(const void* address, Word bytes, Word alignment, int line);

struct Buffer {
  const char* base;
  Word records;
};
Buffer make_buffer(const void* base, short stride, long long records, int flags, int line);
const void* buffer_load(const Buffer& buffer, Word lane_offset, Word wave_offset, Word bytes, int line);
void load_to_shared(const void* from, long long wave_offset, Word bytes, int line);
void count_addition();
void wait_for_counts(Word counts, int line);

enum class Format { float16, bfloat16, float32, int8, e4m3, e5m2, e4m3_fnuz, e5m2_fnuz };
struct Product {
  int side, depth;
  Format format;
  bool flushes_denormals;
};
void matrix(const Product& product, const void* a, const void* b, void* c, int modifiers, int line);
void wave_matrix(Format format, bool repeated, const void* a, const void* b, void* c, int line);
void wave_barrier(int line);
int read_first_lane(int value, int line);
int permute_lanes(int address, int value, int line);
Word permute_across_rows(Word old, Word value, Word low, Word high, bool, bool, int line);
Wide swap_rows(Word row_lanes, Word first, Word second, int line);
Wide read_transposed(long long offset, int line);
Wide ballot(bool vote, int line);

Word permute_bytes(Word high, Word low, Word selectors);
float exponential(float x), logarithm(float x), reciprocal(float x), root(float x), reciprocal_root(float x);
float sine(float revolutions), cosine(float revolutions);
float widen_float8(Format format, unsigned char code);
Word round_to_float8(Format format, float x, float y, Word old, bool upper);
float widen_float16(unsigned short bits);
unsigned short round_to_float16(double x), round_to_bfloat16(double x);

}  // namespace attnkit_simulator
