#include "runtime/device/allocator.hpp"

#include <algorithm>
#include <limits>
#include <map>

#include "base/error.hpp"

namespace kiln {

Block::Block(int64_t bytes, std::atomic<int64_t>& account, std::shared_ptr<MemoryBudget> budget)
    : bytes_(bytes), account_(&account), budget_(std::move(budget)) {
  account += bytes;
  if (budget_) budget_->block_bytes_ += bytes;
}

Block::~Block() {
  if (account_) *account_ -= bytes_;
  if (budget_) budget_->block_bytes_ -= bytes_;
}

// A budget takes the place of the system's limit.
bool Block::may_spill() const { return budget_ && budget_->limit > 0; }

void Block::swap(Block& other) noexcept {
  std::swap(memory_, other.memory_);
  std::swap(bytes_, other.bytes_);
  std::swap(account_, other.account_);
  std::swap(budget_, other.budget_);
}

int64_t MemoryBudget::weight_bytes() const {
  const std::lock_guard lock(mutex_);
  int64_t bytes = 0;
  for (const Allocator* member : members_) bytes += member->weight_bytes();
  return bytes;
}

Allocator::~Allocator() {
  while (!budgets_.empty()) leave(std::shared_ptr(budgets_.back()));
}

void Allocator::join(const std::shared_ptr<MemoryBudget>& budget) {
  const std::scoped_lock lock(mutex_, budget->mutex_);
  if (std::ranges::count(budgets_, budget) == 0) budget->members_.push_back(this);
  budgets_.push_back(budget);
}

void Allocator::leave(const std::shared_ptr<MemoryBudget>& budget) {
  const std::scoped_lock lock(mutex_, budget->mutex_);
  budgets_.erase(std::ranges::find(budgets_, budget));
  if (std::ranges::count(budgets_, budget) == 0) std::erase(budget->members_, this);
}

std::vector<std::shared_ptr<MemoryBudget>> Allocator::budgets_by_room() const {
  std::unique_lock lock(mutex_);
  std::vector<std::shared_ptr<MemoryBudget>> budgets = budgets_;
  lock.unlock();
  if (budgets.empty()) return {nullptr};
  std::multimap<int64_t, std::shared_ptr<MemoryBudget>, std::greater<>> by_room;
  for (const auto& budget : budgets) {
    const int64_t limit = budget->limit;
    by_room.emplace(limit > 0 ? limit - budget->used_bytes() : std::numeric_limits<int64_t>::max(), budget);
  }
  std::ranges::transform(by_room, budgets.begin(), [](const auto& entry) { return entry.second; });
  return budgets;
}

// The bytes count before they are allocated, so that two threads cannot both take the last of a budget.
Block Allocator::claim(int64_t bytes, int64_t wanted_bytes) {
  const auto budgets = budgets_by_room();
  for (const auto& budget : budgets) {
    Block block(bytes, block_bytes_, budget);
    const auto fits = [&] { return !budget || !budget->is_exceeded(); };
    if (fits() || memory_.make_room(fits, budget.get())) return block;
  }
  const int64_t limit = budgets.front()->limit;
  fail(ErrorKind::OutOfMemory, "out of memory: {} bytes wanted, {} free of the memory budget of {}", wanted_bytes,
       std::max<int64_t>(limit - budgets.front()->used_bytes() + wanted_bytes - bytes, 0), limit);
}

Block Allocator::allocate(int64_t bytes, CUstream stream, bool pooled) {
  const auto take = [&] {
    Block block = claim(bytes, bytes);
    block.memory_ = memory_.allocate(bytes, stream, pooled && pooled_, block.may_spill(), logger_);
    return block;
  };
  return with_last_resort(take, last_resort);
}

void Allocator::require_room_for(int64_t counted_bytes) {
  with_last_resort([&] { claim(0, counted_bytes); }, last_resort);
}

Block Allocator::try_allocate(int64_t bytes, CUstream stream) {
  Block block(bytes, block_bytes_, budgets_by_room().front());
  if (block.budget_ && block.budget_->is_exceeded()) return {};
  block.memory_ = memory_.try_allocate(bytes, stream, pooled_, block.may_spill());
  return block.memory_ ? std::move(block) : Block();
}

Allocation Allocator::allocate_weights(int64_t bytes, CUstream stream) {
  const Block claimed = claim(bytes, bytes);
  // In the pool they would keep its last granule, of 32 MiB, from going back with the activations in it.
  return memory_.allocate(bytes, stream, false, claimed.may_spill(), logger_);
}

int64_t Allocator::available_bytes() const {
  size_t free = 0;
  size_t total = 0;
  KILN_CUDA(cuMemGetInfo, &free, &total);
  const auto bytes = static_cast<int64_t>(free);
  const std::shared_ptr<MemoryBudget> budget = budgets_by_room().front();
  const int64_t limit = budget ? budget->limit.load() : 0;
  return std::min(bytes, limit > 0 ? limit - budget->weight_bytes() : memory_.system_allowance().value_or(bytes));
}

}  // namespace kiln
