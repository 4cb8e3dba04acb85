#include "sim/machine/address_space.hpp"

#include <cstring>
#include <new>

namespace kiln::sim {

Allocation& AddressSpace::allocate(u64 size, Allocation::Kind kind) {
  if (size >= u64{1} << (slot_bits - 1)) throw std::bad_alloc();
  static constexpr std::align_val_t alignment{512};
  Allocation allocation{.size = size, .kind = kind, .id = next_id_++};
  allocation.storage = {static_cast<u8*>(::operator new(size, alignment)),
                        [](u8* bytes) { ::operator delete(bytes, alignment); }};
  allocation.bytes = allocation.storage.get();
  std::memset(allocation.bytes, poison, size);
  // Starting just below a multiple of 4 GiB shows up address arithmetic that loses the carry out of 32 bits.
  allocation.base = allocation.on_host() ? reinterpret_cast<u64>(allocation.bytes)
                                         : ((first_slot + allocation.id) << slot_bits) + 0xFFFFFE00;
  return allocations_[allocation.base] = allocation;
}

Allocation& AddressSpace::adopt(void* host, u64 size) {
  const auto base = reinterpret_cast<u64>(host);
  return allocations_[base] = {.base = base,
                               .size = size,
                               .bytes = static_cast<u8*>(host),
                               .kind = Allocation::Kind::Registered,
                               .id = next_id_++};
}

Allocation* AddressSpace::find(u64 address) {
  auto next = allocations_.upper_bound(address);
  if (next == allocations_.begin()) return nullptr;
  Allocation& allocation = (--next)->second;
  return allocation.holds(address, 1) ? &allocation : nullptr;
}

bool AddressSpace::overlaps(u64 address, u64 size) const {
  auto next = allocations_.lower_bound(address + size);
  if (next == allocations_.begin()) return false;
  --next;
  return next->first + next->second.size > address;
}

Allocation& AddressSpace::require(u64 address, u64 size) {
  Allocation* allocation = find(address);
  if (!allocation || !allocation->holds(address, size)) fail_outside(address, size);
  if (!allocation->usable) {
    fail(Error::IllegalAddress,
         {"stream hazard: ", Hex{address}, " is used with no event after the stream that allocates it"});
  }
  return *allocation;
}

void AddressSpace::fail_outside(u64 address, u64 size) const {
  constexpr u64 nearby = u64{1} << (slot_bits - 1);
  const std::string what = join({"out of bounds: ", size, " bytes at ", Hex{address}});
  for (const auto& [base, allocation] : allocations_) {
    const u64 reach = allocation.on_host() ? allocation.size + 4096 : nearby;
    if (address - base < reach || base - address < reach) {
      fail(Error::IllegalAddress,
           {what, ", offset ", static_cast<s64>(address - base), " in an allocation of ", allocation.size, " bytes"});
    }
  }
  const bool was_allocated = (address >> slot_bits) - first_slot < next_id_;
  fail(Error::IllegalAddress, {what, was_allocated ? ", which has been freed" : ", which is no device address"});
}

}  // namespace kiln::sim
