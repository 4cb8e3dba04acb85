#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <tuple>

#include "api/options.hpp"
#include "provider/timeline.hpp"

namespace kiln::provider {

struct ArenaStatistics {
  int64_t limit = -1;
  int64_t in_use = 0;
  int64_t held = 0;
  int64_t most_in_use = 0;
  int64_t allocations = 0;
  int64_t extensions = 0;
  int64_t shrinkages = 0;
  int64_t largest_allocation = 0;
};

// Hands out the best-fitting piece of a few large regions, and joins free neighbours. It never touches the memory.
// A block that is freed while a stream still works on it goes only to that stream until the work has finished.
// Every method may be called from many threads at once.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  // Gives aligned memory that lasts as long as the pointer, or throws OutOfMemory.
  using RegionSource = std::function<std::shared_ptr<void>(int64_t bytes)>;

  Arena(RegionSource source, const ArenaOptions& options) : source_(std::move(source)), options_(options) {}

  // A block for use on `stream`, or anywhere if that is null, from memory that the arena holds. Null if none fits.
  void* reuse(int64_t bytes, const Timeline* stream);
  // A block from a new region. Throws OutOfMemory.
  void* grow(int64_t bytes);
  // Whether the block was this arena's.
  bool free(void* block);

  // These take any address in a live block. The first returns whether there is one.
  bool note_use(const void* address, const Work& work);
  std::optional<Work> last_use(const void* address) const;

  // Gives back every region that is wholly free, and returns their size.
  int64_t shrink();

  ArenaStatistics statistics() const;

 private:
  struct Block {
    int64_t bytes = 0;
    uintptr_t region = 0;
    bool is_free = true;
    Work last_use;
  };
  struct Region {
    int64_t bytes = 0;
    std::shared_ptr<void> memory;
  };
  using Blocks = std::map<uintptr_t, Block>;
  using FreeKey = std::tuple<uintptr_t, int64_t, uintptr_t>;  // the stream that it waits for or 0, size, address

  static FreeKey free_key(const Blocks::value_type& block);
  std::optional<uintptr_t> live_block_at(const void* address) const;
  void* take(Blocks::iterator block, int64_t bytes);
  void list_as_free(Blocks::iterator block);
  void release_finished_blocks();
  int64_t region_size_for(int64_t bytes) const;

  const RegionSource source_;
  const ArenaOptions options_;
  mutable std::mutex mutex_;
  std::map<uintptr_t, Region> regions_;
  Blocks blocks_;  // they tile the regions
  std::set<FreeKey> free_blocks_;
  ArenaStatistics statistics_;
};

}  // namespace kiln::provider
