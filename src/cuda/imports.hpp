#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include "cuda/context.hpp"
#include "cuda/handles.hpp"

// A renderer's memory and semaphores, as CUDA sees them. Any context may be current.
namespace kiln {

// A file descriptor becomes the driver's if the import succeeds. A Windows handle stays the app's.
enum class MemoryHandle : uint8_t { D3D12Resource, D3D12Heap, VulkanWin32, VulkanFd };
enum class SemaphoreHandle : uint8_t { D3D12Fence, VulkanWin32, VulkanFd };

bool can_import(const Device& device, MemoryHandle kind);
bool can_import(const Device& device, SemaphoreHandle kind);

class ImportedMemory {
 public:
  // `bytes` is the size of the whole allocation, and `dedicated` says that Vulkan made it for one resource.
  ImportedMemory(std::shared_ptr<GpuContext> context, MemoryHandle kind, intptr_t handle, uint64_t bytes,
                 bool dedicated);
  ~ImportedMemory();  // waits for the context's work, if `address` has been called

  // Throws unless the range lies inside.
  void require(uint64_t offset, uint64_t bytes, const char* noun) const;
  CUdeviceptr address(uint64_t offset, uint64_t bytes);

  const std::shared_ptr<GpuContext>& context() const { return context_; }
  uint64_t bytes() const { return bytes_; }
  CUexternalMemory handle() const { return memory_.get(); }

 private:
  std::shared_ptr<GpuContext> context_;
  uint64_t bytes_;
  Owned<CUexternalMemory> memory_;
  std::mutex mutex_;
  DeviceMemory mapping_;  // made on first need: the memory of a texture cannot always be mapped as a buffer
};

// Lets an object outlive the queued work that uses it.
class LatestUses {
 public:
  ~LatestUses();  // waits for them
  void note(CUstream stream);

 private:
  std::mutex mutex_;
  std::vector<std::pair<CUstream, Event>> uses_;
};

// A D3D12 fence or a Vulkan timeline semaphore. The stream waits and signals; the host does neither.
class ImportedSemaphore {
 public:
  ImportedSemaphore(std::shared_ptr<GpuContext> context, SemaphoreHandle kind, intptr_t handle);

  void wait(CUstream stream, uint64_t value);
  void signal(CUstream stream, uint64_t value);

 private:
  std::shared_ptr<GpuContext> context_;
  Owned<CUexternalSemaphore> semaphore_;
  LatestUses uses_;
};

// The first level of a two-dimensional texture with four channels, as a surface for kernels.
class ImportedSurface {
 public:
  struct Description {
    uint64_t offset = 0;
    int width = 0;
    int height = 0;
    bool half_floats = false;  // or else bytes
    bool render_target = false;
  };
  ImportedSurface(std::shared_ptr<ImportedMemory> memory, const Description& description);

  CUsurfObject handle() const { return static_cast<CUsurfObject>(surface_.get()); }

 private:
  std::shared_ptr<ImportedMemory> memory_;
  Owned<CUmipmappedArray> levels_;
  Owned<SurfaceObject> surface_;
};

}  // namespace kiln
