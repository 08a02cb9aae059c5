// LDS: poisoned when fresh, bounded, and watched for races.
//
// Two accesses are ordered if one unit made both, if a barrier lies between them, or if one wave made both and a
// wave barrier lies between them. Unordered accesses race unless both read, or both write the same bytes.
#include <string.h>

#include "machine.h"

namespace attnkit_simulator {
namespace {

constexpr Word CAPACITY = 160 * 1024, COARSEST_SHIFT = 4;
constexpr unsigned short SEVERAL_UNITS = 0xffff;

// The reads, or the writes, of one cell since the last barrier.
struct Accesses {
  Wide period;  // That of the latest access.
  int line;
  unsigned short waves, unit;
};

struct Cell {
  Wide epoch;
  Accesses reads, writes;
};

alignas(64) char memory[CAPACITY];
Word declared_bytes;

// A cell covers 1 << cell_shift bytes, and is split only once an access is smaller.
Cell cells[CAPACITY];
Word cell_shift;

// An epoch lies between two barriers, a period between two of one wave's wave barriers. Neither number is reused.
Wide ticks, epoch, periods[MAX_WAVES];

void split_cells(Word shift) {
  const Word difference = cell_shift - shift;
  for (Word cell = (declared_bytes + (1 << shift) - 1) >> shift; cell--;) cells[cell] = cells[cell >> difference];
  cell_shift = shift;
}

void admit(const char* verb, long long offset, Word bytes, Word alignment, int line) {
  if (offset < 0 || offset > (long long)declared_bytes - bytes)
    fault(line, "it %s %u bytes at %lld, out of bounds of %u bytes of shared memory", verb, bytes, offset, declared_bytes);
  if (offset & (alignment - 1))
    fault(line, "it %s shared memory at %lld, misaligned for %u bytes", verb, offset, alignment);
  if (const Word shift = __builtin_ctz(offset | bytes); shift < cell_shift) split_cells(shift);
}

Cell& cell_at(Word offset) {
  Cell& cell = cells[offset >> cell_shift];
  if (cell.epoch != epoch) cell = {epoch, {}, {}};
  return cell;
}

Word own_wave() { return 1u << running_unit / LANES; }
bool in_this_period(const Accesses& accesses) { return accesses.period == periods[running_unit / LANES]; }

void require_order(const Accesses& earlier, Word other_waves, bool other_lane, const char* conflict, Word offset, int line) {
  if (other_waves)
    fault(line, "race in shared memory at byte %u: it %s in wave %d (line %d), with no barrier between", offset, conflict,
          __builtin_ctz(other_waves), earlier.line);
  if (other_lane)
    fault(line, "race in shared memory at byte %u: it %s in another lane (line %d), with no wave barrier between", offset,
          conflict, earlier.line);
}

void require_all_ordered(const Accesses& earlier, const char* conflict, Word offset, int line) {
  const bool other_lane = in_this_period(earlier) && earlier.unit != running_unit;
  require_order(earlier, earlier.waves & ~own_wave(), other_lane, conflict, offset, line);
}

void record(Accesses& accesses, bool shared_with_others, int line) {
  accesses.unit = shared_with_others ? SEVERAL_UNITS : running_unit;
  accesses.waves |= own_wave();
  accesses.period = periods[running_unit / LANES];
  accesses.line = line;
}

}  // namespace

void begin_cube() {
  declared_bytes = 0;
  cell_shift = COARSEST_SHIFT;
  order_cube();
}

void order_cube() {
  epoch = ++ticks;
  for (Word wave = 0; wave < MAX_WAVES; wave++) order_wave(wave);
}

void order_wave(Word wave) { periods[wave] = ++ticks; }

void declare_shared(Wide bytes, int line) {
  if (bytes == declared_bytes) return;
  if (bytes > request->shared_limit || bytes > CAPACITY)
    fault(line, "it declares %llu bytes of shared memory; the chip has %u", bytes, request->shared_limit);
  declared_bytes = bytes;
  memset(memory, 0xff, bytes);  // A NaN in every floating-point type.
}

const void* shared_load(long long offset, Word bytes, Word alignment, int line) {
  admit("reads", offset, bytes, alignment, line);
  for (Word at = offset; at < offset + bytes; at += 1 << cell_shift) {
    Cell& cell = cell_at(at);
    // Where several units wrote the same bytes, it is enough that this wave was among them.
    const Accesses& writes = cell.writes;
    const bool other_lane = in_this_period(writes) && writes.unit != running_unit && writes.unit != SEVERAL_UNITS;
    require_order(writes, writes.waves & own_wave() ? 0 : writes.waves, other_lane, "reads what was written", at, line);
    record(cell.reads, in_this_period(cell.reads) && cell.reads.unit != running_unit, line);
  }
  return memory + offset;
}

void shared_store(long long offset, const void* value, Word bytes, Word alignment, int line) {
  admit("writes", offset, bytes, alignment, line);
  for (Word at = offset; at < offset + bytes; at += 1 << cell_shift) {
    Cell& cell = cell_at(at);
    const bool repeats = cell.writes.waves && !memcmp(memory + at, (const char*)value + (at - offset), 1 << cell_shift);
    if (!repeats) {
      require_all_ordered(cell.writes, "overwrites what was written", at, line);
      require_all_ordered(cell.reads, "overwrites what was read", at, line);
    }
    record(cell.writes, repeats && cell.writes.unit != running_unit, line);
  }
  memcpy(memory + offset, value, bytes);
}

}  // namespace attnkit_simulator
