#pragma once

#include <span>
#include <vector>

#include "sim/ptx/program.hpp"

namespace kiln::sim {

// A vector clock: for each agent, the latest of its ticks that is known to have happened before. The agents are the
// warps of a cluster, then its mbarriers, which tick once a phase for the copies that complete on them, and its
// warpgroups, which tick once a wgmma.
using Clock = std::vector<u32>;

inline void merge(Clock& into, const Clock& other) {
  for (size_t i = 0; i < into.size(); ++i) into[i] = into[i] > other[i] ? into[i] : other[i];
}

// Who made an access, where and when. Zero is before everything.
class Stamp {
 public:
  // The tick of an asynchronous access that has not been waited for: it is before nothing.
  static constexpr u32 in_flight = (1U << 29) - 1;
  static constexpr u32 max_agents = 1024;

  Stamp() = default;
  Stamp(u32 tick, u32 pc, u32 agent) : bits_(u64{tick} << 35 | u64{pc & 0xFFFFF} << 15 | agent << 5) {}
  Stamp for_lane(u32 lane) const { return Stamp(bits_ | lane); }
  u32 tick() const { return static_cast<u32>(bits_ >> 35); }
  u32 pc() const { return bits_ >> 15 & 0xFFFFF; }
  u32 agent() const { return bits_ >> 5 & (max_agents - 1); }
  u32 lane() const { return bits_ & 31; }
  bool same_thread(Stamp other) const { return ((bits_ ^ other.bits_) & 0x7FFF) == 0; }
  bool is_seen(const u32* seen) const { return tick() <= seen[agent()]; }
  bool is_before(Stamp now, const u32* seen) const {
    return is_seen(seen) || (same_thread(now) && tick() != in_flight);
  }

 private:
  explicit Stamp(u64 bits) : bits_(bits) {}
  u64 bits_ = 0;
};

// The latest accesses to some bytes. Two readers are remembered, so a race with a third may show only under another
// seed; no race is ever reported that is not one.
struct Cell {
  Stamp write;
  Stamp read;
  Stamp earlier_read;
  bool atomic = false;
  // The state of this 16-byte cell is in the fine cells instead.
  bool split = false;

  void add_reader(Stamp stamp, const u32* seen) {
    // A reader that this one already follows need not be remembered.
    if (read.agent() != stamp.agent() && !read.is_seen(seen)) earlier_read = read;
    read = stamp;
  }
};

// One block's shared memory, with the history that finds races. Offsets count from its first byte.
class SharedMemory {
 public:
  void reset(u32 size, u32 granule);
  u32 size() const { return size_; }
  u8* bytes() { return bytes_.data(); }

  // The cells of an aligned access of at most 16 bytes.
  std::span<Cell> cells(u32 offset, u32 count) {
    Cell& cell = cells_[offset / 16];
    if (!cell.split) {
      if (count == 16 || granule_shift_ == 4) return {&cell, 1};
      split(offset / 16);
    }
    return {&fine_cells_[offset >> granule_shift_], ((count - 1) >> granule_shift_) + 1};
  }

  // After a write of all 16 bytes, their cells are alike again.
  void rejoin(u32 offset) {
    Cell& cell = cells_[offset / 16];
    if (cell.split) cell = fine_cells_[offset >> granule_shift_];
  }

 private:
  void split(u32 index);

  u32 size_ = 0;
  u32 granule_shift_ = 4;
  std::vector<u8> bytes_;
  std::vector<Cell> cells_;
  std::vector<Cell> fine_cells_;
};

}  // namespace kiln::sim
