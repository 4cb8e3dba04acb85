#include "provider/data_transfer.hpp"

#include <algorithm>
#include <cstring>

#include "provider/allocator.hpp"
#include "provider/sync_stream.hpp"

namespace kiln::provider {
namespace {

uint32_t vendor_of(const OrtMemoryDevice* device) { return ort_ep().MemoryDevice_GetVendorId(device); }

bool is_host_memory(const OrtMemoryDevice* device) {
  return ort_ep().MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU ||
         ort_ep().MemoryDevice_GetMemoryType(device) == OrtDeviceMemoryType_HOST_ACCESSIBLE;
}

const Device* kiln_device_of(const OrtMemoryDevice* device) {
  if (place_of(device) == Place::Pageable || vendor_of(device) != kNvidiaVendorId) return nullptr;
  return find_device(ort_ep().MemoryDevice_GetDeviceId(device));
}

// What "cuda" means to the IOBinding of a Python wheel that was built without CUDA.
bool is_unnamed_gpu(const OrtMemoryDevice* device) {
  return place_of(device) == Place::Device && vendor_of(device) == 0;
}

bool can_copy(const OrtMemoryDevice* from, const OrtMemoryDevice* to) {
  const auto pairs_with = [](const OrtMemoryDevice* ours, const OrtMemoryDevice* other) {
    if (kiln_device_of(ours) == nullptr) return false;
    return is_host_memory(other) || kiln_device_of(other) != nullptr || is_unnamed_gpu(other);
  };
  return pairs_with(from, to) || pairs_with(to, from);
}

std::shared_ptr<Gpu> gpu_for(const OrtValue* source, const OrtValue* destination, CUstream stream) {
  const OrtValue* const ours =
      place_of(source) == Place::Device || kiln_device_of(ort_ep().Value_GetMemoryDevice(destination)) == nullptr
          ? source
          : destination;
  const auto gpus = Gpu::all();
  for (const auto& gpu : gpus) {
    if (gpu->find_queue(stream)) return gpu;
  }
  for (const auto& gpu : gpus) {
    if (gpu->holds(view_of(ours).data)) return gpu;
  }
  const Device* const device = kiln_device_of(ort_ep().Value_GetMemoryDevice(ours));
  KILN_ASSERT(device != nullptr);
  return Gpu::of(GpuContext::bind(*device, stream));
}

// Copies tensors that share a stream and a GPU.
void copy_batch(Gpu& gpu, CUstream stream, std::span<const Transfer> transfers) {
  if (stream == nullptr) {
    for (const Transfer& transfer : transfers) {
      gpu.synchronize_last_use(transfer.copy.from);
      gpu.synchronize_last_use(transfer.copy.to);
    }
  }
  const NodeStream node_stream(gpu, stream);
  queue_transfers(gpu, node_stream.queue(), transfers);
  node_stream.finish();
  // IOBinding copies an input on one of the session's streams, and the run may get another.
  if (!is_in_run() && !node_stream.queue().is_exposed()) node_stream.queue().wait();
}

void copy_tensors(const OrtValue** sources, OrtValue** destinations, OrtSyncStream** streams, size_t count) {
  std::vector<Transfer> batch;
  std::shared_ptr<Gpu> gpu;
  CUstream batch_stream = nullptr;
  for (size_t i = 0; i < count; ++i) {
    if (is_unnamed_gpu(ort_ep().Value_GetMemoryDevice(sources[i]))) {
      fail(ErrorKind::InvalidArgument,
           "a GPU tensor names no vendor, so it would be copied once and later writes to it missed; bind an OrtValue "
           "made with vendor_id=0x10DE or from DLPack");
    }
    const Transfer transfer = transfer_between(sources[i], destinations[i]);
    if (transfer.copy.bytes == 0) continue;
    const bool has_stream = streams != nullptr && streams[i] != nullptr;
    auto* const stream = static_cast<CUstream>(has_stream ? ort().SyncStream_GetHandle(streams[i]) : nullptr);
    if (!batch.empty() && (stream != batch_stream || stream == nullptr)) {
      copy_batch(*gpu, batch_stream, std::exchange(batch, {}));
    }
    if (batch.empty()) gpu = gpu_for(sources[i], destinations[i], stream);
    batch_stream = stream;
    batch.push_back(transfer);
  }
  if (!batch.empty()) copy_batch(*gpu, batch_stream, batch);
}

void queue_direct(const Transfer& transfer, CUstream stream) {
  const auto& [to, from, bytes] = transfer.copy;
  if (transfer.from != Place::Device) {
    KILN_CUDA(cuMemcpyHtoDAsync, device_address(to), from, bytes, stream);
  } else if (transfer.to != Place::Device) {
    KILN_CUDA(cuMemcpyDtoHAsync, to, device_address(from), bytes, stream);
  } else {
    KILN_CUDA(cuMemcpyDtoDAsync, device_address(to), device_address(from), bytes, stream);
  }
}

}  // namespace

const Device* find_device(int64_t ordinal) {
  const auto& usable = devices().usable;
  const auto found = std::ranges::find(usable, ordinal, &Device::ordinal);
  return found == usable.end() ? nullptr : &*found;
}

Transfer transfer_between(const OrtValue* source, const OrtValue* destination) {
  const TensorView from = view_of(source);
  const TensorView to = view_of(destination);
  if (static_cast<int>(from.type) == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING) {
    fail(ErrorKind::InvalidArgument, "a tensor of strings cannot be copied to or from the GPU");
  }
  if (byte_count(source) != byte_count(destination)) {
    fail(ErrorKind::InvalidArgument, "a tensor of shape [{}] and {} bytes cannot be copied to one of [{}] and {} bytes",
         join(from.shape), byte_count(source), join(to.shape), byte_count(destination));
  }
  require_allocated(from);
  require_allocated(to);
  return {{to.data, from.data, byte_count(source)}, place_of(source), place_of(destination)};
}

void queue_transfers(Gpu& gpu, WorkQueue& queue, std::span<const Transfer> transfers) {
  const ContextScope scope(queue.context());
  std::vector<Copy> downloads;
  for (const Transfer& transfer : transfers) {
    const Copy& copy = transfer.copy;
    if (copy.bytes == 0 || copy.from == copy.to) continue;
    const bool is_pageable = transfer.from == Place::Pageable || transfer.to == Place::Pageable;
    if (is_pageable && queue.is_capturing()) {
      fail(ErrorKind::InvalidArgument, "a run on a stream that is being captured needs all its tensors on the GPU");
    }
    if (transfer.from != Place::Device && transfer.to != Place::Device) {
      queue.wait();
      std::memmove(copy.to, copy.from, copy.bytes);
    } else if (transfer.to == Place::Pageable) {
      downloads.push_back(copy);
    } else {
      if (is_pageable && copy.bytes > Staging::kInlineBytes) {
        gpu.staging().upload(copy, queue.stream());
      } else {
        queue_direct(transfer, queue.stream());
      }
      const Work work = queue.note_work();
      if (!is_pageable) gpu.note_use(copy.from, work);
      gpu.note_use(copy.to, work);
    }
  }
  if (downloads.empty()) return;
  const uint64_t earlier_work = queue.timeline()->queued();
  if (EarlyOutputs* const early = queue.early_outputs()) early->download(downloads, earlier_work, gpu.staging());
  if (!downloads.empty()) {
    gpu.staging().download(downloads, queue.stream());
    queue.note_finished(earlier_work);
  }
  queue.synchronize();  // the host must not go on with what a faulted kernel wrote
}

OrtDataTransferImpl* make_data_transfer() {
  auto* const transfer = new OrtDataTransferImpl{};
  transfer->ort_version_supported = host.api_version;
  transfer->Release = [](OrtDataTransferImpl* self) noexcept { delete self; };
  transfer->CanCopy = [](const OrtDataTransferImpl*, const OrtMemoryDevice* from, const OrtMemoryDevice* to) noexcept {
    bool can = false;
    ignoring_errors([&] { can = can_copy(from, to); });
    return can;
  };
  transfer->CopyTensors = [](OrtDataTransferImpl*, const OrtValue** sources, OrtValue** destinations,
                             OrtSyncStream** streams, size_t count) noexcept {
    return guarded([&] { copy_tensors(sources, destinations, streams, count); });
  };
  return transfer;
}

}  // namespace kiln::provider
