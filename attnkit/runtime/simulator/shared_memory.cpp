// LDS: poisoned when fresh, bounded, and watched for races.
//
// Two accesses are ordered if one unit made both, if a barrier lies between them, or if one wave made both and a
// wave barrier lies between them. Unordered accesses race unless both read, or both write the same bytes.
#include <string.h>

#include "machine.h"

namespace attnkit_simulator {
namespace {

constexpr Word CAPACITY = 160 * 1024, COARSEST_SHIFT = 4;
constexpr unsigned short SEVERAL_UNITS = 0xffff, ADDING_UNITS = 0xfffe;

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

// Direct loads that have not been waited for, oldest first, and the words that they will write.
constexpr Word MAX_IN_FLIGHT = 63;
struct Load {
  Word offset, bytes;
  int line;
};
struct Queue {
  Word count;
  Load loads[MAX_IN_FLIGHT];
};
Queue queues[MAX_WAVES * MAX_LANES];
int in_flight_from[CAPACITY / 4];  // A line, or 0.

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
  for (Word word = offset / 4; word < (offset + bytes + 3) / 4; word++)
    if (in_flight_from[word])
      fault(line, "it %s shared memory at byte %u, where a direct load (line %d) has not been waited for", verb, 4 * word,
            in_flight_from[word]);
  if (const Word shift = __builtin_ctz(offset | bytes); shift < cell_shift) split_cells(shift);
}

Cell& cell_at(Word offset) {
  Cell& cell = cells[offset >> cell_shift];
  if (cell.epoch != epoch) cell = {epoch, {}, {}};
  return cell;
}

Word own_wave() { return 1u << running_unit / lanes; }
bool in_this_period(const Accesses& accesses) { return accesses.period == periods[running_unit / lanes]; }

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
  accesses.period = periods[running_unit / lanes];
  accesses.line = line;
}

// A load may write at any moment from its issue to its wait, so it counts as a write at both.
void land_until(Word pending) {
  Queue& queue = queues[running_unit];
  if (queue.count <= pending) return;
  const Word landing = queue.count - pending;
  for (const Load* load = queue.loads; load < queue.loads + landing; load++) {
    memset(in_flight_from + load->offset / 4, 0, load->bytes);
    for (Word at = load->offset; at < load->offset + load->bytes; at += 1 << cell_shift)
      record(cell_at(at).writes, false, load->line);
  }
  memmove(queue.loads, queue.loads + landing, pending * sizeof(Load));
  queue.count = pending;
}

}  // namespace

// Lane n writes at the wave's offset plus n times the size, and writes zeros if it is out of its buffer's range (the
// CDNA4 ISA guide's "Memory Buffer Load to LDS", as AMD's rocjitsu implements it; Triton's buffer_load_to_local).
void load_to_shared(const void* from, long long wave_offset, Word bytes, int line) {
  if (read_first_lane(wave_offset, line) != wave_offset) fault(line, "the lanes of a direct load differ in its base");
  land_until(MAX_IN_FLIGHT - 1);
  const long long offset = wave_offset + running_unit % lanes * bytes;
  shared_store(offset, from, bytes, bytes, line);
  for (Word word = 0; word < bytes / 4; word++) in_flight_from[offset / 4 + word] = line;
  Queue& queue = queues[running_unit];
  queue.loads[queue.count++] = {Word(offset), bytes, line};
}

// Atomics share the loads' counter, and finish in order with them (the CDNA3 ISA guide's "Data Dependency Resolution";
// aiter's backward kernels for gfx950 wait by that rule).
void count_addition() {
  Queue& queue = queues[running_unit];
  if (!queue.count) return;
  land_until(MAX_IN_FLIGHT - 1);
  queue.loads[queue.count++] = {};
}

// The count of vector memory loads lies in bits 3 to 0 and 15 to 14 (LLVM's "waitcnt" operand of GFX9). Other loads
// are not counted here, which can only leave more in flight than the hardware would.
void wait_for_counts(Word counts, int) { land_until((counts & 15) | (counts >> 14 & 3) << 4); }

void begin_cube() {
  memset(in_flight_from, 0, (declared_bytes + 3) / 4 * sizeof(int));
  for (Queue& queue : queues) queue.count = 0;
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

// A wave's additions need no order among themselves.
void shared_add(long long offset, int value, int line) {
  admit("adds to", offset, 4, 4, line);
  for (Word at = offset; at < offset + 4; at += 1 << cell_shift) {
    Cell& cell = cell_at(at);
    if (cell.writes.unit != ADDING_UNITS || cell.writes.waves != own_wave())
      require_all_ordered(cell.writes, "adds to what was written", at, line);
    require_all_ordered(cell.reads, "adds to what was read", at, line);
    record(cell.writes, false, line);
    cell.writes.unit = ADDING_UNITS;
  }
  *(Word*)(memory + offset) += value;
}

}  // namespace attnkit_simulator
