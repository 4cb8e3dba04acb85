#pragma once

#include "sim/isa/lanes.hpp"

// Every access to memory goes through these, which check it and find the host bytes behind it.
namespace kiln::sim {

// A shared address names a block of the cluster in its top byte: zero for the thread's own, else the rank plus one.
constexpr u32 rank_shift = 24;

struct SharedPlace {
  Block* block;
  u32 offset;
};

// Sizes are powers of two up to 16, and addresses must be multiples of them.
Lanes<u64> addresses_of(const Warp& warp, Operand base, s64 offset);
void locate(Warp& warp, Space space, const Lanes<u64>& addresses, u32 size, Access access, Mask mask,
            Lanes<u8*>& places);

u8* locate_global_range(Warp& warp, u64 address, u64 size, Access access);
SharedPlace locate_shared(Warp& warp, u64 address, u32 size, u32 alignment);
// The same shared address in another block of the cluster.
u64 in_block(const Warp& warp, u64 address, u64 rank);
void check_alignment(u64 address, u64 alignment);

// The quick way for a whole warp: false unless every access is aligned and inside the block's own shared memory.
bool find_own_offsets(const Warp& warp, const Lanes<u64>& addresses, u32 size, Mask mask, Lanes<u32>& offsets);

// These check one access to shared memory against its history and record it. `now` names the thread.
inline void note_read(const Warp& warp, SharedMemory& shared, u32 offset, u32 size, Stamp now) {
  const u32* seen = warp.seen.data();
  for (Cell& cell : shared.cells(offset, size)) {
    if (!cell.write.is_before(now, seen)) fail_race(warp, cell.write, true, now, false, offset);
    cell.add_reader(now, seen);
  }
}

void check_unordered_write(const Warp& warp, const Cell& cell, u32 offset, Stamp now, bool atomic, bool unchanged);

// An unordered write of the bytes that are there already is harmless, so `unchanged` allows it after another write.
inline void note_write(const Warp& warp, SharedMemory& shared, u32 offset, u32 size, Stamp now, Stamp stamp,
                       bool atomic = false, bool unchanged = false) {
  const u32* seen = warp.seen.data();
  for (Cell& cell : shared.cells(offset, size)) {
    if (!cell.write.is_seen(seen) || !cell.read.is_seen(seen) || !cell.earlier_read.is_seen(seen)) {
      check_unordered_write(warp, cell, offset, now, atomic, unchanged);
    }
    cell = {.write = stamp, .atomic = atomic};
  }
  if (size == 16) shared.rejoin(offset);
}

// The same for 16 bytes that wgmma or a bulk store reads. It sees ordinary writes only after fence.proxy.async.
void note_async_read(const Warp& warp, u32 offset, const Knowledge& knowledge, Stamp stamp);

// Moves a 16-byte piece within its row of `span` bytes, as both TMA and wgmma do. A span of zero moves nothing.
constexpr u32 swizzled(u32 address, u32 span) { return span ? address ^ (address >> 3 & (span - 16)) : address; }

// For cp.reduce.async.bulk: takes the operation, and later applies it to each element of `target`.
u8 take_atomic_operation(Decoder& decoder);
void reduce_into(u8* target, const u8* values, u32 bytes, u8 operation, Type type);

// Takes the modifiers that only steer caches. Returns whether a cache policy follows the other operands.
bool take_cache_hints(Decoder& decoder);
// Takes .relaxed, .acquire and the like with their scope. Returns whether there was one.
bool take_memory_order(Decoder& decoder);

}  // namespace kiln::sim
