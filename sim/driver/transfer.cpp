// Copies and fills.
#include <bit>
#include <cstring>

#include "sim/driver/work.hpp"

namespace kiln::sim {
namespace {

enum class Side : u8 { Host, Device, Either };
enum class Timing : u8 { Synchronous, Asynchronous };

u64 extent(const Region& region, const Work& work) { return region.pitch * (work.rows - 1) + work.row_bytes; }

Region describe_region(u64 address, u64 pitch, Side side, const Work& work) {
  Region region{address, pitch};
  if (work.row_bytes == 0 || work.rows == 0) return region;
  check_argument(address != 0, "an address is null");
  check_argument(work.rows == 1 || pitch >= work.row_bytes, "a pitch is less than the width");
  AddressSpace& memory = driver().memory;
  const bool on_device = AddressSpace::is_device_address(address);
  check_argument(side != Side::Host || !on_device, "a device address stands where a host address is needed");
  const Allocation* allocation = memory.find(address);
  region.pageable = !allocation && !on_device && side != Side::Device;
  if (region.pageable || (allocation && allocation->holds(address, extent(region, work)))) return region;
  try {
    memory.fail_outside(address, extent(region, work));
  } catch (const Fault& fault) {
    fail(CUDA_ERROR_INVALID_VALUE, {fault.text});
  }
}

Work describe_copy(u64 target, Side target_side, u64 source, Side source_side, u64 size) {
  Work work{.kind = Work::Kind::Copy, .row_bytes = size};
  work.target = describe_region(target, 0, target_side, work);
  work.source = describe_region(source, 0, source_side, work);
  return work;
}

Side side_of(CUmemorytype type) {
  if (type == CU_MEMORYTYPE_ARRAY) fail(CUDA_ERROR_NOT_SUPPORTED, {"arrays are not simulated"});
  return type == CU_MEMORYTYPE_HOST ? Side::Host : type == CU_MEMORYTYPE_DEVICE ? Side::Device : Side::Either;
}

// For CUDA_MEMCPY2D and CUDA_MEMCPY3D, which name these fields alike.
template <class Copy>
Work describe_rectangle(const Copy& copy) {
  Work work{.kind = Work::Kind::Copy, .row_bytes = copy.WidthInBytes, .rows = copy.Height};
  const Side target = side_of(copy.dstMemoryType);
  const Side source = side_of(copy.srcMemoryType);
  const u64 to = target == Side::Host ? reinterpret_cast<u64>(copy.dstHost) : copy.dstDevice;
  const u64 from = source == Side::Host ? reinterpret_cast<u64>(copy.srcHost) : copy.srcDevice;
  work.target = describe_region(to + copy.dstY * copy.dstPitch + copy.dstXInBytes, copy.dstPitch, target, work);
  work.source = describe_region(from + copy.srcY * copy.srcPitch + copy.srcXInBytes, copy.srcPitch, source, work);
  return work;
}

// Follows the driver manual's page on synchronisation to the letter: in particular, a "synchronous" copy from
// pageable memory or between device buffers returns before it has arrived.
void submit(Work work, Stream& stream, Timing timing) {
  if (work.row_bytes == 0 || work.rows == 0) return;
  const bool is_copy = work.kind == Work::Kind::Copy;
  const bool to_host = !AddressSpace::is_device_address(work.target.address);
  const bool from_pinned = is_copy && !work.source.pageable && !AddressSpace::is_device_address(work.source.address);
  const bool capturing = stream.captured.capture != nullptr;
  if (work.source.pageable && !capturing) {
    if (timing == Timing::Synchronous) drain_stream(stream);
    const auto* bytes = std::bit_cast<const u8*>(work.source.address);
    work.bytes.assign(bytes, bytes + extent(work.source, work));
  }
  // A driver stages only so much, so it has sent most of a large copy when the call returns.
  constexpr size_t kStagingBytes = size_t{8} << 20;
  const bool waits = !capturing && (work.target.pageable || work.bytes.size() > kStagingBytes ||
                                    (timing == Timing::Synchronous && (to_host || from_pinned)));
  enqueue(stream, std::make_shared<Work>(std::move(work)));
  if (waits) drain_stream(stream);
}

CUresult copy(const char* name, u64 target, Side target_side, u64 source, Side source_side, u64 size, CUstream handle,
              Timing timing) {
  return call(name, [&] {
    const auto stream = current_stream(handle);
    submit(describe_copy(target, target_side, source, source_side, size), *stream, timing);
  });
}

CUresult copy_rectangle(const char* name, const CUDA_MEMCPY2D* rectangle, CUstream handle, Timing timing) {
  return call(name, [&] {
    const auto stream = current_stream(handle);
    submit(describe_rectangle(out(rectangle)), *stream, timing);
  });
}

template <class T>
CUresult fill(const char* name, u64 address, u64 pitch, T value, u64 width, u64 rows, CUstream handle = nullptr,
              Timing timing = Timing::Synchronous) {
  return call(name, [&] {
    const auto stream = current_stream(handle);
    submit(describe_fill(address, pitch, value, sizeof value, width, rows), *stream, timing);
  });
}

u8* resolve(const Region& region, const Work& work, Access access, Tracker* tracker) {
  if (region.pageable) return std::bit_cast<u8*>(region.address);
  const Allocation& allocation = driver().memory.require(region.address, extent(region, work));
  for (u64 row = 0; tracker && row < work.rows; ++row)
    tracker->touch_range(region.address + row * region.pitch, work.row_bytes, access, true);
  return allocation.bytes + (region.address - allocation.base);
}

u64 address_of(const void* pointer) { return reinterpret_cast<u64>(pointer); }

}  // namespace

Work describe_copy(const CUDA_MEMCPY3D& copy) {
  if (copy.Depth != 1 || copy.srcZ != 0 || copy.dstZ != 0)
    fail(CUDA_ERROR_NOT_SUPPORTED, {"only copies of depth 1 are simulated"});
  check_argument(copy.WidthInBytes > 0 && copy.Height > 0, "the copy is empty");
  return describe_rectangle(copy);
}

Work describe_fill(u64 address, u64 pitch, u32 value, u32 element_bytes, u64 width, u64 rows) {
  check_argument(element_bytes == 1 || element_bytes == 2 || element_bytes == 4, "an element has 1, 2 or 4 bytes");
  check_argument(address % element_bytes == 0 && (rows <= 1 || pitch % element_bytes == 0),
                 "misaligned address or pitch");
  Work work{.kind = Work::Kind::Fill, .row_bytes = width * element_bytes, .rows = rows};
  work.target = describe_region(address, pitch, Side::Device, work);
  for (u32 i = 0; i < element_bytes; ++i) work.bytes.push_back(static_cast<u8>(value >> 8 * i));
  return work;
}

void execute_transfer(const Work& work, Tracker* tracker) {
  if (work.kind == Work::Kind::Action) {
    work.action();
    // Freeing conflicts with every other use, as a write does.
    if (tracker) tracker->touch_range(work.target.address, work.row_bytes, Access::Write, true);
    return;
  }
  const u8* source = work.bytes.empty() ? resolve(work.source, work, Access::Read, tracker) : work.bytes.data();
  u8* target = resolve(work.target, work, Access::Write, tracker);
  for (u64 row = 0; row < work.rows; ++row, target += work.target.pitch) {
    if (work.kind == Work::Kind::Copy) {
      std::memmove(target, source + row * work.source.pitch, work.row_bytes);
      continue;
    }
    std::memcpy(target, source, work.bytes.size());
    for (u64 done = work.bytes.size(); done < work.row_bytes; done *= 2)
      std::memcpy(target + done, target, std::min(done, work.row_bytes - done));
  }
}

}  // namespace kiln::sim

using namespace kiln::sim;

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return copy(__func__, to, Side::Either, from, Side::Either, size, nullptr, Timing::Synchronous);
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return copy(__func__, to, Side::Device, address_of(from), Side::Host, size, nullptr, Timing::Synchronous);
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return copy(__func__, address_of(to), Side::Host, from, Side::Device, size, nullptr, Timing::Synchronous);
}
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return copy(__func__, to, Side::Device, from, Side::Device, size, nullptr, Timing::Synchronous);
}
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy(__func__, to, Side::Either, from, Side::Either, size, stream, Timing::Asynchronous);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return copy(__func__, to, Side::Device, address_of(from), Side::Host, size, stream, Timing::Asynchronous);
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy(__func__, address_of(to), Side::Host, from, Side::Device, size, stream, Timing::Asynchronous);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy(__func__, to, Side::Device, from, Side::Device, size, stream, Timing::Asynchronous);
}

CUresult cuMemcpy2D(const CUDA_MEMCPY2D* rectangle) {
  return copy_rectangle(__func__, rectangle, nullptr, Timing::Synchronous);
}
CUresult cuMemcpy2DUnaligned(const CUDA_MEMCPY2D* rectangle) {
  return copy_rectangle(__func__, rectangle, nullptr, Timing::Synchronous);
}
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* rectangle, CUstream stream) {
  return copy_rectangle(__func__, rectangle, stream, Timing::Asynchronous);
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) {
  return fill(__func__, to, 0, value, count, 1);
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return fill(__func__, to, 0, value, count, 1, stream, Timing::Asynchronous);
}
CUresult cuMemsetD2D8(CUdeviceptr to, size_t pitch, unsigned char value, size_t width, size_t rows) {
  return fill(__func__, to, pitch, value, width, rows);
}
CUresult cuMemsetD2D8Async(CUdeviceptr to, size_t pitch, unsigned char value, size_t width, size_t rows,
                           CUstream stream) {
  return fill(__func__, to, pitch, value, width, rows, stream, Timing::Asynchronous);
}

CUresult cuMemsetD16(CUdeviceptr to, unsigned short value, size_t count) {
  return fill(__func__, to, 0, value, count, 1);
}
CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t count, CUstream stream) {
  return fill(__func__, to, 0, value, count, 1, stream, Timing::Asynchronous);
}
CUresult cuMemsetD2D16(CUdeviceptr to, size_t pitch, unsigned short value, size_t width, size_t rows) {
  return fill(__func__, to, pitch, value, width, rows);
}
CUresult cuMemsetD2D16Async(CUdeviceptr to, size_t pitch, unsigned short value, size_t width, size_t rows,
                            CUstream stream) {
  return fill(__func__, to, pitch, value, width, rows, stream, Timing::Asynchronous);
}

CUresult cuMemsetD32(CUdeviceptr to, unsigned int value, size_t count) {
  return fill(__func__, to, 0, value, count, 1);
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned int value, size_t count, CUstream stream) {
  return fill(__func__, to, 0, value, count, 1, stream, Timing::Asynchronous);
}
CUresult cuMemsetD2D32(CUdeviceptr to, size_t pitch, unsigned int value, size_t width, size_t rows) {
  return fill(__func__, to, pitch, value, width, rows);
}
CUresult cuMemsetD2D32Async(CUdeviceptr to, size_t pitch, unsigned int value, size_t width, size_t rows,
                            CUstream stream) {
  return fill(__func__, to, pitch, value, width, rows, stream, Timing::Asynchronous);
}
