#pragma once

#include <array>
#include <memory>
#include <unordered_map>
#include <vector>

#include "sim/machine/fault.hpp"

namespace kiln::sim {

// Atomic also stands for volatile and scoped accesses. Two reads never conflict, nor do two atomics.
enum class Access : u8 { Read, Write, Atomic };

// The bytes of global memory that one kernel, copy or fill touched, and how.
struct Footprint {
  static constexpr u64 page_bytes = 4096;
  struct Page {
    std::array<std::array<u64, page_bytes / 64>, 3> bits{};
  };

  std::string label;
  std::unordered_map<u64, std::unique_ptr<Page>> pages;
};

using Footprints = std::vector<std::shared_ptr<const Footprint>>;

// The work that may run at the same time as a kernel or copy. It has already been simulated.
struct Rivals {
  Footprints unordered;
  // Programmatic predecessors, which are complete only after griddepcontrol.wait.
  Footprints until_wait;
  // Whether work that is simulated later will need this one's footprint.
  bool record = false;
  // The rival is the other blocks of the same launch. Two of them may write one byte, as a scatter does.
  bool same_launch = false;

  bool matter() const { return record || !unordered.empty() || !until_wait.empty(); }
};

// Records one host thread's share of a footprint, and fails on the first access that conflicts with a rival's.
class Tracker {
 public:
  explicit Tracker(const Rivals& rivals) : rivals_(rivals) {}

  // For an aligned access of at most 32 bytes.
  void touch(u64 address, u32 size, Access access, bool waited) {
    touch_word(address, ((u64{1} << size) - 1) << (address % 64), access, waited);
  }
  void touch_range(u64 address, u64 size, Access access, bool waited);
  // For the lanes of one instruction, which mostly touch neighbouring bytes.
  void touch_all(const u64* addresses, u32 lanes, u32 size, Access access, bool waited);

  // Whether what has been recorded reads a byte that `other` writes, or the reverse.
  bool exchanges_with(const Footprint& other) const;
  // Adds what has been recorded to `total`, and starts afresh.
  void move_into(Footprint& total);

 private:
  struct RivalPage {
    const Footprint::Page* page;
    const Footprint* owner;
    bool until_wait;
  };
  struct Entry {
    u64 page_number = ~u64{0};
    Footprint::Page* own = nullptr;
    const std::vector<RivalPage>* rivals = nullptr;
    bool contested = false;
  };

  Entry& entry_for(u64 number) { return cache_[(number ^ (number >> 19)) % cache_.size()]; }
  void touch_word(u64 address, u64 bits, Access access, bool waited) {
    const u64 number = address / Footprint::page_bytes;
    Entry& entry = entry_for(number);
    if (entry.page_number != number) load(entry, number);
    if (entry.contested || (!waited && entry.rivals)) check(entry, address, bits, access, waited);
    if (entry.own) entry.own->bits[static_cast<size_t>(access)][address % Footprint::page_bytes / 64] |= bits;
  }
  void load(Entry& entry, u64 number);
  void check(const Entry& entry, u64 address, u64 bits, Access access, bool waited) const;

  const Rivals& rivals_;
  Footprint footprint_;
  std::vector<std::unique_ptr<Footprint::Page>> blank_pages_;
  std::unordered_map<u64, std::vector<RivalPage>> rival_pages_;
  std::array<Entry, 512> cache_;
};

}  // namespace kiln::sim
