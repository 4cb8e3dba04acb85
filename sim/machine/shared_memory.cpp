#include "sim/machine/shared_memory.hpp"

#include <algorithm>
#include <bit>

namespace kiln::sim {

void SharedMemory::reset(u32 size, u32 granule) {
  size_ = size;
  granule_shift_ = static_cast<u32>(std::countr_zero(granule));
  const size_t padded = round_up(size, 16);
  bytes_.assign(padded, poison);
  cells_.assign(padded / 16, {});
  if (granule < 16) fine_cells_.resize(std::max(fine_cells_.size(), padded >> granule_shift_));
}

void SharedMemory::split(u32 index) {
  const size_t parts = 16 >> granule_shift_;
  std::fill_n(&fine_cells_[index * parts], parts, cells_[index]);
  cells_[index].split = true;
}

}  // namespace kiln::sim
