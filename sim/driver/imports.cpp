// External memory and semaphores. A file descriptor is mapped, and a Windows handle is the host address of the bytes.
// A semaphore is the first 64 bits of such memory.
#include <atomic>
#include <chrono>
#include <cstring>

#include "sim/driver/work.hpp"
#include "sim/machine/surface.hpp"

#ifndef _WIN32
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

namespace kiln::sim {
namespace {

struct ExternalMemory : Object {
  static constexpr const char* noun = "external memory";
  std::shared_ptr<u8> bytes;
  u64 size = 0;
};

struct Semaphore : Object {
  static constexpr const char* noun = "external semaphore";
  std::shared_ptr<u8> bytes;

  std::atomic_ref<u64> value() const { return std::atomic_ref(*reinterpret_cast<u64*>(bytes.get())); }
};

// Stands for a mipmapped array and for its one level.
struct Image : Object {
  static constexpr const char* noun = "array";
  Surface surface{};
  bool allows_surfaces = false;
};

std::shared_ptr<u8> map_file([[maybe_unused]] int fd, [[maybe_unused]] u64 size) {
#ifdef _WIN32
  answer(CUDA_ERROR_NOT_SUPPORTED);
#else
  struct stat status{};
  check_argument(fstat(fd, &status) == 0, "the file descriptor is not open");
  const auto length = static_cast<u64>(status.st_size);
  check_argument(length >= size, "the file is smaller than the stated size");
  void* const start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  check_argument(start != MAP_FAILED, "the file cannot be mapped");
  close(fd);
  const std::shared_ptr<u8> whole(static_cast<u8*>(start), [length](u8* bytes) { munmap(bytes, length); });
  // Mesa's software renderer starts a file with its length and the offset of the memory.
  std::array<u64, 2> header{};
  if (length >= size + sizeof header) std::memcpy(header.data(), start, sizeof header);
  return {whole, whole.get() + (header[0] == length && header[1] <= length - size ? header[1] : 0)};
#endif
}

template <class Description>
std::shared_ptr<u8> bytes_behind(const Description& description, bool is_fd, u64 size) {
  if (is_fd) return map_file(description.handle.fd, size);
  check_argument(description.handle.win32.handle != nullptr, "the handle is null");
  return {std::shared_ptr<u8>(), static_cast<u8*>(description.handle.win32.handle)};
}

u64 add_allocation(std::shared_ptr<u8> bytes, u64 size) {
  const auto context = current_context();
  Allocation& allocation = driver().memory.allocate(1, Allocation::Kind::Device);
  allocation.size = size;
  allocation.bytes = bytes.get();
  allocation.storage = std::move(bytes);
  allocation.context = context->handle;
  allocation.device = context->device;
  driver().devices[context->device].bytes_in_use += size;
  return allocation.base;
}

u64 map_range(CUexternalMemory handle, u64 offset, u64 size) {
  const auto memory = lookup<ExternalMemory>(handle);
  check_current(*memory, ExternalMemory::noun);
  check_argument(size > 0 && offset <= memory->size && size <= memory->size - offset, "the range lies outside");
  return add_allocation({memory->bytes, memory->bytes.get() + offset}, size);
}

// The renderer is another thread, so this runs with the driver unlocked.
void wait_for(const Semaphore& semaphore, u64 value, Context& context, u32 seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(seconds);
  while (semaphore.value().load() < value) {
    if (std::chrono::steady_clock::now() > deadline) {
      const std::lock_guard lock(driver_mutex());
      report(join({"deadlock: nothing signals the value ", value, " of an external semaphore"}));
      context.fault = CUDA_ERROR_LAUNCH_TIMEOUT;
      return;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

std::shared_ptr<Semaphore> one_semaphore(const CUexternalSemaphore* handles, unsigned count) {
  check_argument(count == 1, "only one semaphore a call is simulated");
  auto semaphore = lookup<Semaphore>(out(handles));
  check_current(*semaphore, Semaphore::noun);
  return semaphore;
}

}  // namespace
}  // namespace kiln::sim

using namespace kiln::sim;

CUresult cuImportExternalMemory(CUexternalMemory* handle, const CUDA_EXTERNAL_MEMORY_HANDLE_DESC* description) {
  return call(__func__, [&] {
    const auto context = current_context();
    const CUexternalMemoryHandleType type = out(description).type;
    const bool is_dedicated = description->flags == CUDA_EXTERNAL_MEMORY_DEDICATED;
    check_argument(type != CU_EXTERNAL_MEMORY_HANDLE_TYPE_D3D12_RESOURCE || is_dedicated, "a resource is dedicated");
    check_argument(type != CU_EXTERNAL_MEMORY_HANDLE_TYPE_D3D12_HEAP || !is_dedicated, "a heap is not dedicated");
    auto bytes = bytes_behind(*description, type == CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD, description->size);
    const auto memory = create<ExternalMemory>(context->handle);
    memory->bytes = std::move(bytes);
    memory->size = description->size;
    out(handle) = memory->as<CUexternalMemory>();
  });
}

CUresult cuDestroyExternalMemory(CUexternalMemory handle) {
  return call(__func__, [&] { driver().objects.erase(lookup<ExternalMemory>(handle)->handle); });
}

CUresult cuExternalMemoryGetMappedBuffer(CUdeviceptr* pointer, CUexternalMemory handle,
                                         const CUDA_EXTERNAL_MEMORY_BUFFER_DESC* range) {
  return call(__func__, [&] { out(pointer) = map_range(handle, out(range).offset, range->size); });
}

CUresult cuExternalMemoryGetMappedMipmappedArray(CUmipmappedArray* levels, CUexternalMemory handle,
                                                 const CUDA_EXTERNAL_MEMORY_MIPMAPPED_ARRAY_DESC* description) {
  return call(__func__, [&] {
    const CUDA_ARRAY3D_DESCRIPTOR& array = out(description).arrayDesc;
    const bool is_half = array.Format == CU_AD_FORMAT_HALF;
    if (description->numLevels != 1 || array.Depth != 0 || (!is_half && array.Format != CU_AD_FORMAT_UNSIGNED_INT8))
      fail(CUDA_ERROR_NOT_SUPPORTED, {"only one level of bytes or halves in two dimensions is simulated"});
    const u32 texel_bytes = array.NumChannels * (is_half ? 2 : 1);
    const u64 address = map_range(handle, description->offset, array.Width * array.Height * texel_bytes);
    const auto image = create<Image>(current_context()->handle);
    image->surface = {address, static_cast<u32>(array.Width), static_cast<u32>(array.Height), texel_bytes};
    image->allows_surfaces = (array.Flags & CUDA_ARRAY3D_SURFACE_LDST) != 0;
    out(levels) = image->as<CUmipmappedArray>();
  });
}

CUresult cuMipmappedArrayGetLevel(CUarray* array, CUmipmappedArray levels, unsigned int level) {
  return call(__func__, [&] {
    check_argument(level == 0, "there is no such level");
    out(array) = lookup<Image>(levels)->as<CUarray>();
  });
}

// This and the next do not wait, so work that is still queued faults.
CUresult cuMipmappedArrayDestroy(CUmipmappedArray levels) {
  return call(__func__, [&] {
    const auto image = lookup<Image>(levels);
    release_allocation(image->surface.address);
    driver().objects.erase(image->handle);
  });
}

CUresult cuSurfObjectDestroy(CUsurfObject surface) {
  return call(__func__, [&] { release_allocation(surface); });
}

CUresult cuSurfObjectCreate(CUsurfObject* surface, const CUDA_RESOURCE_DESC* resource) {
  return call(__func__, [&] {
    check_argument(out(resource).resType == CU_RESOURCE_TYPE_ARRAY, "a surface needs an array");
    const auto image = lookup<Image>(resource->res.array.hArray);
    check_argument(image->allows_surfaces, "the array lacks CUDA_ARRAY3D_SURFACE_LDST");
    const auto copy = std::make_shared<Surface>(image->surface);
    out(surface) = add_allocation({copy, reinterpret_cast<u8*>(copy.get())}, sizeof(Surface));
  });
}

CUresult cuImportExternalSemaphore(CUexternalSemaphore* handle,
                                   const CUDA_EXTERNAL_SEMAPHORE_HANDLE_DESC* description) {
  return call(__func__, [&] {
    const auto context = current_context();
    const bool is_fd = out(description).type == CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_FD;
    if (!is_fd && description->type != CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_TIMELINE_SEMAPHORE_WIN32 &&
        description->type != CU_EXTERNAL_SEMAPHORE_HANDLE_TYPE_D3D12_FENCE) {
      fail(CUDA_ERROR_NOT_SUPPORTED, {"only fences and timeline semaphores are simulated"});
    }
    auto bytes = bytes_behind(*description, is_fd, sizeof(u64));
    const auto semaphore = create<Semaphore>(context->handle);
    semaphore->bytes = std::move(bytes);
    out(handle) = semaphore->as<CUexternalSemaphore>();
  });
}

CUresult cuDestroyExternalSemaphore(CUexternalSemaphore handle) {
  return call(__func__, [&] {
    const auto semaphore = lookup<Semaphore>(handle);
    check_argument(semaphore.use_count() == 2, "queued work still uses the semaphore");
    driver().objects.erase(semaphore->handle);
  });
}

CUresult cuWaitExternalSemaphoresAsync(const CUexternalSemaphore* handles,
                                       const CUDA_EXTERNAL_SEMAPHORE_WAIT_PARAMS* parameters, unsigned int count,
                                       CUstream handle) {
  return call(__func__, [&] {
    const auto stream = current_stream(handle);
    const auto wait = [semaphore = one_semaphore(handles, count), value = out(parameters).params.fence.value,
                       context = stream->context.get(),
                       seconds = driver().settings.timeout_seconds] { wait_for(*semaphore, value, *context, seconds); };
    enqueue(*stream, std::make_shared<Work>(Work{.kind = Work::Kind::Host, .action = wait}));
  });
}

CUresult cuSignalExternalSemaphoresAsync(const CUexternalSemaphore* handles,
                                         const CUDA_EXTERNAL_SEMAPHORE_SIGNAL_PARAMS* parameters, unsigned int count,
                                         CUstream handle) {
  return call(__func__, [&] {
    enqueue_action(*current_stream(handle),
                   [semaphore = one_semaphore(handles, count), value = out(parameters).params.fence.value] {
                     semaphore->value().store(value);
                   });
  });
}
