#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "base/error.hpp"
#include "runtime/device/memory.hpp"

namespace kiln {

class Allocator;

// Device memory that counts for its allocator, and against one budget, while it lives.
class Block {
 public:
  Block() = default;
  Block(Block&& other) noexcept { swap(other); }
  Block& operator=(Block other) noexcept {
    swap(other);
    return *this;
  }
  ~Block();

  CUdeviceptr address() const { return memory_.get(); }
  int64_t bytes() const { return bytes_; }

 private:
  friend class Allocator;
  Block(int64_t bytes, std::atomic<int64_t>& account, std::shared_ptr<MemoryBudget> budget);  // with no memory yet
  bool may_spill() const;
  void swap(Block& other) noexcept;

  Allocation memory_;
  int64_t bytes_ = 0;
  std::atomic<int64_t>* account_ = nullptr;
  std::shared_ptr<MemoryBudget> budget_;
};

// A limit on what several allocators hold together: all that a session uses.
class MemoryBudget {
 public:
  explicit MemoryBudget(int64_t bytes) : limit(bytes) {}

  int64_t weight_bytes() const;
  int64_t used_bytes() const { return weight_bytes() + block_bytes_; }
  bool is_exceeded() const { return limit > 0 && used_bytes() > limit; }

  std::atomic<int64_t> limit;  // 0 for the system's

 private:
  friend class Allocator;
  friend class Block;
  std::atomic<int64_t> block_bytes_ = 0;
  mutable std::mutex mutex_;
  std::vector<const Allocator*> members_;
};

// Tries again if there was too little memory and `make_room` then gives true.
template <typename Allocate, typename MakeRoom>
decltype(auto) with_last_resort(const Allocate& allocate, const MakeRoom& make_room) {
  try {
    return allocate();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::OutOfMemory || !make_room()) throw;
  }
  return allocate();
}

// The share of a context's memory that one compiled model or one engine holds.
class Allocator {
 public:
  Allocator(ContextMemory& memory, bool pooled, Logger logger = {})
      : memory_(memory), pooled_(pooled), logger_(std::move(logger)) {}
  ~Allocator();

  // A compiled model's weights count against the budgets of all who share it. But an allocation needs room in only
  // one, which then pays for the block, so that no session's limit binds another. Each `join` is undone by one `leave`.
  void join(const std::shared_ptr<MemoryBudget>& budget);
  void leave(const std::shared_ptr<MemoryBudget>& budget);

  // A stream that is being captured needs `pooled` off.
  Block allocate(int64_t bytes, CUstream stream, bool pooled = true);
  // Takes only what is free without anyone's giving way, and otherwise gives an empty block.
  Block try_allocate(int64_t bytes, CUstream stream);
  Allocation allocate_weights(int64_t bytes, CUstream stream);     // they count once they are loaded
  void set_weight_bytes(int64_t bytes) { weight_bytes_ = bytes; }  // all that are used, whoever allocated them
  // Makes room if every budget is exceeded, or throws an error that names the bytes as wanted.
  void require_room_for(int64_t counted_bytes);
  void trim() { memory_.trim(); }

  int64_t available_bytes() const;  // as the driver, the system and the budgets see it
  int64_t weight_bytes() const { return weight_bytes_; }
  int64_t block_bytes() const { return block_bytes_; }

  std::function<bool()> last_resort = [] { return false; };  // of `allocate` and `require_room_for`

 private:
  std::vector<std::shared_ptr<MemoryBudget>> budgets_by_room() const;  // the most first; {null} if there is none
  Block claim(int64_t bytes, int64_t wanted_bytes);

  ContextMemory& memory_;
  bool pooled_;
  Logger logger_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<MemoryBudget>> budgets_;
  std::atomic<int64_t> weight_bytes_ = 0;
  std::atomic<int64_t> block_bytes_ = 0;
};

}  // namespace kiln
