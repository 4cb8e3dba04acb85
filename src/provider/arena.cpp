#include "provider/arena.hpp"

#include <algorithm>
#include <vector>

#include "base/error.hpp"
#include "base/integer.hpp"
#include "cuda/handles.hpp"

namespace kiln::provider {
namespace {

constexpr int64_t kBeyondAnyMemory = int64_t{1} << 56;

int64_t block_size_for(int64_t bytes) {
  return round_up(std::clamp<int64_t>(bytes, 1, kBeyondAnyMemory), Arena::kAlignment);
}

}  // namespace

Arena::FreeKey Arena::free_key(const Blocks::value_type& block) {
  return {device_address(block.second.last_use.timeline.get()), block.second.bytes, block.first};
}

void* Arena::reuse(int64_t bytes, const Timeline* stream) {
  bytes = block_size_for(bytes);
  const std::scoped_lock lock(mutex_);
  release_finished_blocks();
  std::optional<std::pair<int64_t, uintptr_t>> best;
  for (const uintptr_t allowed : {uintptr_t{0}, static_cast<uintptr_t>(device_address(stream))}) {
    const auto fit = free_blocks_.lower_bound({allowed, bytes, 0});
    if (fit == free_blocks_.end()) continue;
    const auto [waits_for, size, address] = *fit;
    if (waits_for == allowed && (!best || size < best->first)) best = {size, address};
  }
  if (!best) return nullptr;
  const auto block = blocks_.find(best->second);
  free_blocks_.erase(free_key(*block));
  return take(block, bytes);
}

void* Arena::grow(int64_t bytes) {
  bytes = block_size_for(bytes);
  const std::scoped_lock lock(mutex_);
  const int64_t room = (options_.limit_bytes - statistics_.held) / kAlignment * kAlignment;
  if (bytes > room) {
    fail(ErrorKind::OutOfMemory, "out of memory: {} bytes wanted, {} free under arena.max_mem", bytes, room);
  }
  Region region{std::min(region_size_for(bytes), room), nullptr};
  try {
    region.memory = source_(region.bytes);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::OutOfMemory || region.bytes == bytes) throw;
    region = {bytes, source_(bytes)};
  }
  const uintptr_t start = device_address(region.memory.get());
  regions_.emplace(start, region);
  statistics_.held += region.bytes;
  ++statistics_.extensions;
  return take(blocks_.emplace(start, Block{region.bytes, start}).first, bytes);
}

// Doubling keeps the arena within a small multiple of the largest demand, however slowly that demand creeps up.
int64_t Arena::region_size_for(int64_t bytes) const {
  if (!options_.grow_by_powers_of_two) return bytes;
  int64_t size = block_size_for(regions_.empty() ? options_.first_region_bytes : options_.first_growth_bytes);
  const int64_t wanted = std::min(std::max(bytes, statistics_.in_use / 2), kBeyondAnyMemory);
  while (size < wanted && size <= options_.largest_power_of_two_bytes / 2) size *= 2;
  return std::max(size, bytes);
}

void* Arena::take(Blocks::iterator block, int64_t bytes) {
  auto& [address, taken] = *block;
  if (taken.bytes > bytes) {
    const Block rest{taken.bytes - bytes, taken.region, true, taken.last_use};
    free_blocks_.insert(free_key(*blocks_.emplace_hint(std::next(block), address + bytes, rest)));
  }
  taken.bytes = bytes;
  taken.is_free = false;
  ++statistics_.allocations;
  statistics_.in_use += bytes;
  statistics_.most_in_use = std::max(statistics_.most_in_use, statistics_.in_use);
  statistics_.largest_allocation = std::max(statistics_.largest_allocation, bytes);
  return as_pointer(address);
}

bool Arena::free(void* block) {
  const std::scoped_lock lock(mutex_);
  const auto found = blocks_.find(device_address(block));
  if (found == blocks_.end() || found->second.is_free) return false;
  statistics_.in_use -= found->second.bytes;
  found->second.is_free = true;
  list_as_free(found);
  return true;
}

void Arena::list_as_free(Blocks::iterator block) {
  if (!block->second.last_use.is_pending()) block->second.last_use = {};
  const auto can_join = [&](Blocks::iterator neighbour) {
    const Block& other = neighbour->second;
    return other.is_free && other.region == block->second.region &&
           other.last_use.timeline == block->second.last_use.timeline;
  };
  const auto absorb_next = [&] {
    const auto next = std::next(block);
    block->second.bytes += next->second.bytes;
    block->second.last_use.ticket = std::max(block->second.last_use.ticket, next->second.last_use.ticket);
    blocks_.erase(next);
  };
  if (std::next(block) != blocks_.end() && can_join(std::next(block))) {
    free_blocks_.erase(free_key(*std::next(block)));
    absorb_next();
  }
  if (block != blocks_.begin() && can_join(std::prev(block))) {
    free_blocks_.erase(free_key(*--block));
    absorb_next();
  }
  free_blocks_.insert(free_key(*block));
}

void Arena::release_finished_blocks() {
  for (auto waiting = free_blocks_.lower_bound({1, 0, 0}); waiting != free_blocks_.end();) {
    const auto block = blocks_.find(std::get<2>(*waiting));
    if (block->second.last_use.is_pending()) {
      ++waiting;
    } else {
      waiting = free_blocks_.erase(waiting);
      list_as_free(block);  // joins only blocks that wait for nothing, which sort before `waiting`
    }
  }
}

std::optional<uintptr_t> Arena::live_block_at(const void* address) const {
  const auto after = blocks_.upper_bound(device_address(address));
  if (after == blocks_.begin()) return std::nullopt;
  const auto& [start, block] = *std::prev(after);
  return !block.is_free && device_address(address) < start + block.bytes ? std::optional(start) : std::nullopt;
}

bool Arena::note_use(const void* address, const Work& work) {
  const std::scoped_lock lock(mutex_);
  const auto start = live_block_at(address);
  if (!start) return false;
  Work& last = blocks_.at(*start).last_use;
  if (last.timeline != work.timeline || last.ticket < work.ticket) last = work;
  return true;
}

std::optional<Work> Arena::last_use(const void* address) const {
  const std::scoped_lock lock(mutex_);
  const auto start = live_block_at(address);
  return start ? std::optional(blocks_.at(*start).last_use) : std::nullopt;
}

int64_t Arena::shrink() {
  std::vector<Region> released;  // given back after the lock, since that waits for the GPU
  const std::scoped_lock lock(mutex_);
  release_finished_blocks();
  const int64_t before = statistics_.held;
  for (auto region = regions_.begin(); region != regions_.end();) {
    if (free_blocks_.erase({0, region->second.bytes, region->first}) == 0) {
      ++region;
      continue;
    }
    blocks_.erase(region->first);
    statistics_.held -= region->second.bytes;
    ++statistics_.shrinkages;
    released.push_back(std::move(region->second));
    region = regions_.erase(region);
  }
  return before - statistics_.held;
}

ArenaStatistics Arena::statistics() const {
  const std::scoped_lock lock(mutex_);
  ArenaStatistics statistics = statistics_;
  if (options_.limit_bytes != ArenaOptions().limit_bytes) statistics.limit = options_.limit_bytes;
  return statistics;
}

}  // namespace kiln::provider
