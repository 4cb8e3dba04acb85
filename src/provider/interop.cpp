#include "provider/interop.hpp"

#include <algorithm>
#include <limits>

#include "api/option_value.hpp"
#include "base/lifetime.hpp"
#include "cuda/imports.hpp"
#include "provider/gpu.hpp"

namespace kiln::provider {
namespace {

constexpr std::string_view kVulkanQueueKey = "VkExternalComputeQueueDataParamsNV_data";
constexpr std::string_view kRequireKey = "kiln_require_cig";

// Kiln's kinds are numbered as ONNX Runtime's.
template <typename Kind>
std::optional<Kind> kind_of(int number) {
  if (number < 0 || number > static_cast<int>(Kind::VulkanFd)) return std::nullopt;
  return static_cast<Kind>(number);
}
static_assert(static_cast<int>(MemoryHandle::VulkanFd) == ORT_EXTERNAL_MEMORY_HANDLE_TYPE_VK_MEMORY_OPAQUE_FD);
static_assert(static_cast<int>(SemaphoreHandle::VulkanFd) == ORT_EXTERNAL_SEMAPHORE_VK_TIMELINE_SEMAPHORE_OPAQUE_FD);

template <typename Kind>
Kind known_kind(int number) {
  if (const auto kind = kind_of<Kind>(number)) return *kind;
  fail(ErrorKind::Unsupported, "handles of type {} cannot be imported", number);
}

struct Memory : OrtExternalMemoryHandle {
  std::shared_ptr<ImportedMemory> imported;
};

struct Semaphore : OrtExternalSemaphoreHandle {
  std::shared_ptr<Gpu> gpu;
  std::unique_ptr<ImportedSemaphore> imported;

  void queue(void (ImportedSemaphore::*operation)(CUstream, uint64_t), OrtSyncStream* stream, uint64_t value) const {
    auto* const handle = static_cast<CUstream>(ort().SyncStream_GetHandle(stream));
    const std::shared_ptr<WorkQueue> own = gpu->find_queue(handle);
    if (!own) {
      fail(ErrorKind::InvalidArgument,
           "the stream is not in the semaphore's context: make both after graphics interop has been initialised");
    }
    ((*imported).*operation)(handle, value);
    own->note_work();
  }
};

// Keeps an import alive for a tensor, which may outlive its handle. It goes when the tensor "frees" its data.
struct TensorOwner : OrtAllocator {
  TensorOwner(std::shared_ptr<ImportedMemory> owned, int ordinal)
      : OrtAllocator{},
        memory(std::move(owned)),
        info(ask<OrtMemoryInfo*>(ort().CreateMemoryInfo_V2, "Kiln", OrtMemoryInfoDeviceType_GPU, kNvidiaVendorId,
                                 ordinal, OrtDeviceMemoryType_DEFAULT, size_t{0}, OrtDeviceAllocator)) {
    version = host.api_version;
    Alloc = [](OrtAllocator*, size_t) noexcept -> void* { return nullptr; };
    Free = [](OrtAllocator* self, void*) noexcept { destroy(static_cast<TensorOwner*>(self)); };
    Info = [](const OrtAllocator* self) noexcept -> const OrtMemoryInfo* {
      return static_cast<const TensorOwner*>(self)->info.get();
    };
  }

  std::shared_ptr<ImportedMemory> memory;
  OrtOwned<OrtMemoryInfo> info;
};

class Importer : public OrtExternalResourceImporterImpl {
 public:
  Importer(const OrtEpDevice* offer, const Device& device);

 private:
  OrtExternalMemoryHandle* import_memory(const OrtExternalMemoryDescriptor& description) const;
  OrtExternalSemaphoreHandle* import_semaphore(const OrtExternalSemaphoreDescriptor& description) const;
  static OrtValue* make_tensor(const Memory& memory, const OrtExternalTensorDescriptor& description);

  const OrtEpDevice* offer_;
  const Device& device_;
};

Importer::Importer(const OrtEpDevice* offer, const Device& device)
    : OrtExternalResourceImporterImpl{}, offer_(offer), device_(device) {
  using Base = OrtExternalResourceImporterImpl;
  static constexpr auto self = [](const Base* base) { return static_cast<const Importer*>(base); };
  ort_version_supported = host.api_version;
  Release = [](Base* base) noexcept { destroy(self(base)); };
  CanImportMemory = [](const Base* base, OrtExternalMemoryHandleType type) noexcept {
    const auto kind = kind_of<MemoryHandle>(type);
    return kind && can_import(self(base)->device_, *kind);
  };
  CanImportSemaphore = [](const Base* base, OrtExternalSemaphoreType type) noexcept {
    const auto kind = kind_of<SemaphoreHandle>(type);
    return kind && can_import(self(base)->device_, *kind);
  };
  ImportMemory = [](Base* base, const OrtExternalMemoryDescriptor* description,
                    OrtExternalMemoryHandle** out) noexcept {
    return guarded([&] { *out = self(base)->import_memory(*description); });
  };
  ImportSemaphore = [](Base* base, const OrtExternalSemaphoreDescriptor* description,
                       OrtExternalSemaphoreHandle** out) noexcept {
    return guarded([&] { *out = self(base)->import_semaphore(*description); });
  };
  ReleaseMemory = [](Base*, OrtExternalMemoryHandle* handle) noexcept { destroy(static_cast<Memory*>(handle)); };
  ReleaseSemaphore = [](Base*, OrtExternalSemaphoreHandle* handle) noexcept {
    destroy(static_cast<Semaphore*>(handle));
  };
  CreateTensorFromMemory = [](Base*, const OrtExternalMemoryHandle* handle,
                              const OrtExternalTensorDescriptor* description, OrtValue** out) noexcept {
    return guarded([&] { *out = make_tensor(*static_cast<const Memory*>(handle), *description); });
  };
  WaitSemaphore = [](Base*, OrtExternalSemaphoreHandle* handle, OrtSyncStream* stream, uint64_t value) noexcept {
    return guarded([&] { static_cast<Semaphore*>(handle)->queue(&ImportedSemaphore::wait, stream, value); });
  };
  SignalSemaphore = [](Base*, OrtExternalSemaphoreHandle* handle, OrtSyncStream* stream, uint64_t value) noexcept {
    return guarded([&] { static_cast<Semaphore*>(handle)->queue(&ImportedSemaphore::signal, stream, value); });
  };
}

OrtExternalMemoryHandle* Importer::import_memory(const OrtExternalMemoryDescriptor& description) const {
  if (description.offset_bytes > description.size_bytes) {
    fail(ErrorKind::InvalidArgument, "the offset {} lies beyond the {} bytes to import", description.offset_bytes,
         description.size_bytes);
  }
  auto imported = std::make_shared<ImportedMemory>(
      GpuContext::bind(device_), known_kind<MemoryHandle>(description.handle_type),
      reinterpret_cast<intptr_t>(description.native_handle), description.size_bytes, false);
  const auto release = [](OrtExternalMemoryHandle* handle) noexcept { destroy(static_cast<Memory*>(handle)); };
  return new Memory{{host.api_version, offer_, description, release}, std::move(imported)};
}

OrtExternalSemaphoreHandle* Importer::import_semaphore(const OrtExternalSemaphoreDescriptor& description) const {
  std::shared_ptr<Gpu> gpu = Gpu::of(GpuContext::bind(device_));
  auto imported = std::make_unique<ImportedSemaphore>(gpu->context(), known_kind<SemaphoreHandle>(description.type),
                                                      reinterpret_cast<intptr_t>(description.native_handle));
  const auto release = [](OrtExternalSemaphoreHandle* handle) noexcept { destroy(static_cast<Semaphore*>(handle)); };
  return new Semaphore{{host.api_version, offer_, description, release}, std::move(gpu), std::move(imported)};
}

OrtValue* Importer::make_tensor(const Memory& memory, const OrtExternalTensorDescriptor& description) {
  const auto type = static_cast<DType>(description.element_type);
  if (!is_known(type))
    fail(ErrorKind::Unsupported, "an imported tensor cannot have element type {}", static_cast<int>(type));
  if (description.rank > 0 && description.shape == nullptr)
    fail(ErrorKind::InvalidArgument, "the tensor's shape is null");
  const std::span shape(description.shape, description.rank);
  constexpr uint64_t kMost = std::numeric_limits<int64_t>::max();
  uint64_t bytes = size_of(type);
  for (const int64_t size : shape) {
    if (size < 0 || (size > 0 && bytes > kMost / size))
      fail(ErrorKind::InvalidArgument, "an imported tensor cannot have the shape [{}]", join(shape));
    bytes *= size;
  }
  const uint64_t offset = memory.descriptor.offset_bytes + std::min<uint64_t>(description.offset_bytes, kMost);
  void* const data = as_pointer(memory.imported->address(offset, bytes));
  auto owner = std::make_unique<TensorOwner>(memory.imported, memory.imported->context()->device().ordinal);
  auto* const value = ask<OrtValue*>(ort().CreateTensorWithDataAndDeleterAsOrtValue, owner.get(), data,
                                     static_cast<size_t>(bytes), shape.data(), shape.size(), description.element_type);
  std::ignore = owner.release();
  return value;
}

}  // namespace

std::unique_ptr<GraphicsContext> make_graphics_context(const Device& device, const OrtGraphicsInteropConfig& config) {
  if (config.graphics_api == ORT_GRAPHICS_API_NONE) return nullptr;
  const bool is_d3d12 = config.graphics_api == ORT_GRAPHICS_API_D3D12;
  if (!is_d3d12 && config.graphics_api != ORT_GRAPHICS_API_VULKAN)
    fail(ErrorKind::Unsupported, "graphics API {} is neither D3D12 nor Vulkan", static_cast<int>(config.graphics_api));
  GraphicsQueue queue{is_d3d12 ? GraphicsApi::D3D12 : GraphicsApi::Vulkan, is_d3d12 ? config.command_queue : nullptr};
  bool required = false;
  for (const auto& [typed, text] : read_pairs(config.additional_options)) {
    const std::string key = lower_case(trimmed(typed));
    if (key == kRequireKey) {
      required = OptionValue(kRequireKey, text, "`0` or `1`").boolean();
    } else if (key == lower_case(kVulkanQueueKey)) {
      const OptionValue value(kVulkanQueueKey, text, "an address");
      if (!is_d3d12 && !value.is_unset()) queue.data = as_pointer(value.address());
    } else if (key.starts_with("kiln_")) {
      fail(ErrorKind::InvalidArgument, "graphics interop has no option '{}'; it has {} and {}", typed, kRequireKey,
           kVulkanQueueKey);
    }
  }
  return std::make_unique<GraphicsContext>(device, queue, required);
}

OrtExternalResourceImporterImpl* make_importer(const OrtEpDevice* offer, const Device& device) {
  return new Importer(offer, device);
}

}  // namespace kiln::provider
