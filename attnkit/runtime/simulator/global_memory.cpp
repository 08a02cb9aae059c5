// Global memory is the host's own. A load must lie within a tensor's span, and a store on a writable one's elements.
#include "machine.h"

namespace attnkit_simulator {
namespace {

bool spans(const Extent& extent, const void* address, Word bytes) {
  const Wide offset = (Wide)address - (Wide)extent.start;
  return offset < extent.bytes && bytes <= extent.bytes - offset;
}

// The innermost dimension is a run of bytes, with a stride of 1.
bool avoids_gaps(const Extent& extent, const void* address, Word bytes) {
  Wide offset = (Wide)address - (Wide)extent.start;
  for (Word dimension = 0; dimension + 1 < extent.rank; dimension++) {
    if (offset / extent.strides[dimension] >= extent.sizes[dimension]) return false;
    offset %= extent.strides[dimension];
  }
  return offset + bytes <= extent.sizes[extent.rank - 1];
}

Wide distance(const Extent& extent, const void* address) {
  const Wide at = (Wide)address, start = (Wide)extent.start;
  return at < start ? start - at : at < start + extent.bytes ? 0 : at - start - extent.bytes + 1;
}

// launch.py replaces a number in braces with that tensor's name.
[[noreturn]] void refuse(const char* verb, const void* address, Word bytes, const char* reason, int line) {
  if (!request->extent_count) fault(line, "it %s global memory, but was given no tensor", verb);
  const Extent *const first = request->extents, *nearest = first;
  for (const Extent* extent = first; extent < first + request->extent_count; extent++)
    if (distance(*extent, address) < distance(*nearest, address)) nearest = extent;
  fault(line, "it %s %u bytes at byte %lld of {%d}, which spans %llu: %s", verb, bytes,
        (long long)((Wide)address - (Wide)nearest->start), int(nearest - first), nearest->bytes, reason);
}

}  // namespace

const void* global_load(const void* address, Word bytes, Word alignment, int line) {
  if ((Wide)address & (alignment - 1)) refuse("reads", address, bytes, "misaligned", line);
  for (Word index = 0; index < request->extent_count; index++)
    if (spans(request->extents[index], address, bytes)) return address;
  refuse("reads", address, bytes, "out of bounds", line);
}

void* global_store(const void* address, Word bytes, Word alignment, int line) {
  if ((Wide)address & (alignment - 1)) refuse("writes", address, bytes, "misaligned", line);
  const char* reason = "out of bounds";
  for (Word index = 0; index < request->extent_count; index++) {
    const Extent& extent = request->extents[index];
    if (!spans(extent, address, bytes)) continue;
    if (extent.writable && avoids_gaps(extent, address, bytes)) return const_cast<void*>(address);
    reason = extent.writable ? "out of bounds, between its elements" : "the tensor is read-only";
  }
  refuse("writes", address, bytes, reason, line);
}

// The flags of a raw buffer differ between lines of chips (Composable Kernel's CK_BUFFER_RESOURCE_3RD_DWORD, and
// the descriptors in Tensile's assembly).
Buffer make_buffer(const void* base, short stride, long long records, int flags, int line) {
  if (stride || !flags || Word(flags) != request->buffer_flags)
    fault(line, "only raw buffers are simulated: stride 0 and flags %#x", request->buffer_flags);
  return {(const char*)base, Word(records)};
}

// An offset at or past `records` reads zero (MLIR's amdgpu.raw_buffer_load; gem5's Inst_MUBUF::calcAddr). The
// sources differ on the rest: LLVM's IntrinsicsAMDGPU.td leaves the wave's offset out of the check and gem5 counts
// it, and MLIR says that a load across the end depends on the chip. So a kernel may rely on neither.
const void* buffer_load(const Buffer& buffer, Word lane_offset, Word wave_offset, Word bytes, int line) {
  static const Word zeros[4] = {};
  if (lane_offset >= buffer.records) return zeros;
  const Wide offset = Wide(lane_offset) + wave_offset;
  if (offset + bytes > buffer.records)
    fault(line, "it reads %u bytes at %u + %u of a buffer of %u; whether that is in range depends on the chip", bytes,
          lane_offset, wave_offset, buffer.records);
  return global_load(buffer.base + offset, bytes, bytes < 4 ? bytes : 4, line);
}

}  // namespace attnkit_simulator
