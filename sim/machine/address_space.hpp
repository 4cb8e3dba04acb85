#pragma once

#include <map>
#include <memory>

#include "sim/machine/fault.hpp"

namespace kiln::sim {

struct Allocation {
  enum class Kind : u8 { Device, Pooled, Pinned, Registered };

  u64 base = 0;
  u64 size = 0;
  u8* bytes = nullptr;
  Kind kind = Kind::Device;
  u32 device = 0;
  u64 context = 0;
  u64 pool = 0;
  u64 id = 0;
  u32 flags = 0;
  // Stream-ordered memory exists from its call on, but may be used only once its stream gets there.
  bool usable = true;
  bool free_queued = false;
  std::shared_ptr<u8> storage;

  bool on_host() const { return kind == Kind::Pinned || kind == Kind::Registered; }
  bool holds(u64 address, u64 count) const { return address - base < size && count <= size - (address - base); }
};

// Device addresses are invalid on the host, lie far apart and are never reused, so that a stray access cannot land
// in another allocation. Pinned memory has its host address.
class AddressSpace {
 public:
  Allocation& allocate(u64 size, Allocation::Kind kind);
  Allocation& adopt(void* host, u64 size);
  void release(u64 base) { allocations_.erase(base); }

  Allocation* find(u64 address);
  bool overlaps(u64 address, u64 size) const;
  // Fails unless the whole range lies in one allocation that may be used now.
  Allocation& require(u64 address, u64 size);
  [[noreturn]] void fail_outside(u64 address, u64 size) const;
  std::map<u64, Allocation>& all() { return allocations_; }

  static bool is_device_address(u64 address) { return address >= first_slot << slot_bits; }

 private:
  static constexpr u64 slot_bits = 36;
  static constexpr u64 first_slot = u64{1} << 16;

  std::map<u64, Allocation> allocations_;
  u64 next_id_ = 1;
};

}  // namespace kiln::sim
