#include "provider/early_outputs.hpp"

#include <algorithm>

#include "runtime/launch/host_copies.hpp"

namespace kiln::provider {

void EarlyOutputs::begin(const void* owner, size_t count) {
  const std::scoped_lock lock(mutex_);
  const bool is_same = std::exchange(owner_, owner) == owner;
  outputs_.resize(count);
  for (Output& output : outputs_) {
    output.address = nullptr;
    output.was_downloaded = output.was_downloaded && is_same;
    output.turn = -1;
  }
  turns_ = 0;
  ticket_ = 0;
}

bool EarlyOutputs::expect(int output, const void* address) {
  const std::scoped_lock lock(mutex_);
  outputs_[output].address = address;
  return std::exchange(outputs_[output].was_downloaded, false);
}

void EarlyOutputs::note_ready(int output, CUstream stream) {
  const std::scoped_lock lock(mutex_);
  Output& early = outputs_[output];
  if (!early.ready) early.ready = make_event();
  KILN_CUDA(cuEventRecord, early.ready.get(), stream);
  early.turn = turns_++;
}

void EarlyOutputs::end(uint64_t ticket) {
  const std::scoped_lock lock(mutex_);
  ticket_ = ticket;
}

void EarlyOutputs::download(std::vector<Copy>& copies, uint64_t ticket, Staging& staging) {
  const std::scoped_lock lock(mutex_);
  if (ticket != ticket_) return;
  for (Output& output : outputs_) {
    if (std::ranges::count(copies, output.address, &Copy::from) > 0) output.was_downloaded = true;
  }
  for (int turn = 0; turn < turns_; ++turn) {
    const Output& output = *std::ranges::find(outputs_, turn, &Output::turn);
    const auto copy = std::ranges::find(copies, output.address, &Copy::from);
    if (copy == copies.end()) continue;
    if (!side_) side_ = make_stream();
    KILN_CUDA(cuStreamWaitEvent, side_.get(), output.ready.get(), 0);
    on_side_stream(side_.get(), [&] { staging.download({&*copy, 1}, side_.get()); });
    copies.erase(copy);
  }
}

}  // namespace kiln::provider
