#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "cuda/handles.hpp"
#include "plan/compile.hpp"

namespace kiln {

struct Services;

// Weights that were loaded together share one allocation.
struct WeightBlock {
  DeviceMemory memory;
  int64_t bytes = 0;
};

struct Weight {
  std::shared_ptr<const WeightBlock> block;
  int64_t offset = 0;
  int64_t bytes = 0;

  CUdeviceptr address() const { return block->memory.get() + offset; }
};

// The weights that are loaded in a context, by the fingerprint of their recipe and its sources' content.
class WeightStore {
 public:
  // Those that it lacks have no block. `user` tells engines apart: one does not take a few weights from another's
  // block, since that would keep all of it alive.
  std::vector<Weight> find(std::span<const Fingerprint> keys, const void* user);
  void add(std::span<const Fingerprint> keys, std::span<const Weight> weights, const void* user);
  void forget_user(const void* user);
  // The bytes of the blocks that `user` holds.
  int64_t bytes_used_by(const void* user);

 private:
  struct Entry {
    std::weak_ptr<const WeightBlock> block;
    int64_t offset;
    int64_t bytes;
  };
  std::mutex mutex_;
  std::multimap<Fingerprint, Entry> entries_;
  std::map<const void*, std::map<const WeightBlock*, int64_t>> blocks_by_user_;
};

// Gives the prepared graph's weights, by number: those in the store as they are, and the others made on the GPU.
std::vector<Weight> load_weights(Prepared prepared, Services& services, int threads, const std::string& label);

}  // namespace kiln
