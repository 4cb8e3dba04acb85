#pragma once

#include <span>

#include "provider/gpu.hpp"

namespace kiln::provider {

struct Transfer {
  Copy copy;
  Place from = Place::Pageable;
  Place to = Place::Pageable;
};

// Checks that the tensors are of one size, and have memory.
Transfer transfer_between(const OrtValue* source, const OrtValue* destination);

// Pageable memory has been read or written by the time this returns. Other copies are only queued.
void queue_transfers(Gpu& gpu, WorkQueue& queue, std::span<const Transfer> transfers);

// To be released by ONNX Runtime.
OrtDataTransferImpl* make_data_transfer();

// The usable GPU with this ordinal, or null.
const Device* find_device(int64_t ordinal);

}  // namespace kiln::provider
