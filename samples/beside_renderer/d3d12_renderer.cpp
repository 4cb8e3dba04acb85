#ifndef NOMINMAX
#define NOMINMAX
#endif
#define WIDL_EXPLICIT_AGGREGATE_RETURNS  // MinGW then calls methods that return a struct as Windows expects
#include <d3d12.h>
#include <dxgi1_4.h>
#include <wrl/client.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <cstring>

#include "renderer.hpp"

namespace {

using Microsoft::WRL::ComPtr;
using Resource = ComPtr<ID3D12Resource>;

constexpr UINT kNvidia = 0x10DE;

void check(HRESULT result, const char* action) {
  if (SUCCEEDED(result)) return;
  std::array<char, 16> code{};
  std::snprintf(code.data(), code.size(), "0x%08lx", static_cast<unsigned long>(result));
  throw std::runtime_error(std::string("D3D12 could not ") + action + ": " + code.data());
}

class D3D12Renderer final : public Renderer {
 public:
  explicit D3D12Renderer(Size size) : size_(size) {
    make_device();
    // From Blackwell on, a queue of high priority allows kernels more shared memory.
    const D3D12_COMMAND_QUEUE_DESC queue{D3D12_COMMAND_LIST_TYPE_DIRECT, D3D12_COMMAND_QUEUE_PRIORITY_HIGH, {}, 0};
    check(device_->CreateCommandQueue(&queue, IID_PPV_ARGS(&queue_)), "create a queue");
    check(device_->CreateCommandAllocator(queue.Type, IID_PPV_ARGS(&allocator_)), "create an allocator");
    check(device_->CreateCommandList(0, queue.Type, allocator_.Get(), nullptr, IID_PPV_ARGS(&commands_)),
          "create a list");
    check(commands_->Close(), "close a list");
    for (auto& fence : fences_)
      check(device_->CreateFence(0, D3D12_FENCE_FLAG_SHARED, IID_PPV_ARGS(&fence)), "create a fence");
    check(device_->CreateFence(0, D3D12_FENCE_FLAG_NONE, IID_PPV_ARGS(&progress_)), "create a fence");
    const D3D12_DESCRIPTOR_HEAP_DESC views{D3D12_DESCRIPTOR_HEAP_TYPE_RTV, 1, {}, 0};
    check(device_->CreateDescriptorHeap(&views, IID_PPV_ARGS(&views_)), "create descriptors");

    for (auto& slot : slots_) {
      slot[0] = make_resource(description_of(Texture::Scene), D3D12_HEAP_TYPE_DEFAULT, D3D12_HEAP_FLAG_SHARED);
      slot[1] = make_resource(description_of(Texture::Filtered), D3D12_HEAP_TYPE_DEFAULT, D3D12_HEAP_FLAG_SHARED);
    }
    const D3D12_RESOURCE_DESC texture = description_of(Texture::Scene);
    D3D12_RESOURCE_DESC buffer{
        D3D12_RESOURCE_DIMENSION_BUFFER, 0, 0, 1, 1, 1, DXGI_FORMAT_UNKNOWN, {1, 0}, D3D12_TEXTURE_LAYOUT_ROW_MAJOR,
        D3D12_RESOURCE_FLAG_NONE};
    device_->GetCopyableFootprints(&texture, 0, 1, 0, &footprint_, nullptr, nullptr, &buffer.Width);
    screen_ = make_resource(buffer, D3D12_HEAP_TYPE_DEFAULT, D3D12_HEAP_FLAG_NONE);
    readable_ = make_resource(buffer, D3D12_HEAP_TYPE_READBACK, D3D12_HEAP_FLAG_NONE);
  }

  std::string name() const override { return name_; }

  std::unique_ptr<kiln::IGraphicsContext> join(kiln::ILogger& logger, bool require_cig) override {
    return kiln::createD3D12Context(logger, queue_.Get(), require_cig);
  }

  std::unique_ptr<kiln::IExternalMemory> share(kiln::IGraphicsContext& graphics, Texture texture,
                                               uint64_t slot) override {
    const D3D12_RESOURCE_DESC description = description_of(texture);
    const UINT64 bytes = device_->GetResourceAllocationInfo(0, 1, &description).SizeInBytes;
    const SharedHandle handle = share_object(resource_of(slot, texture));
    return graphics.importMemory(kiln::MemoryHandleType::kD3D12_RESOURCE, reinterpret_cast<intptr_t>(handle.get()),
                                 bytes);
  }

  std::unique_ptr<kiln::IExternalSemaphore> share_semaphore(kiln::IGraphicsContext& graphics,
                                                            Texture texture) override {
    const SharedHandle handle = share_object(fence_of(texture));
    return must(
        graphics.importSemaphore(kiln::SemaphoreHandleType::kD3D12_FENCE, reinterpret_cast<intptr_t>(handle.get())),
        "import a fence");
  }

  // Rectangles that circle the middle, which need no shader compiler.
  void draw(uint64_t frame) override {
    ID3D12Resource* const scene = resource_of(frame, Texture::Scene);
    const D3D12_CPU_DESCRIPTOR_HANDLE view = views_->GetCPUDescriptorHandleForHeapStart();
    device_->CreateRenderTargetView(scene, nullptr, view);
    check(allocator_->Reset(), "reset the allocator");
    check(commands_->Reset(allocator_.Get(), nullptr), "reset the list");
    transition(scene, D3D12_RESOURCE_STATE_COMMON, D3D12_RESOURCE_STATE_RENDER_TARGET);
    commands_->ClearRenderTargetView(view, std::array{0.8F, 0.85F, 0.9F, 1.0F}.data(), 0, nullptr);
    for (int number = 0; number < 12; ++number) {
      const float angle = static_cast<float>(frame) / 60 + 0.5236F * static_cast<float>(number);
      const auto x = static_cast<LONG>(size_.width * (0.45 + 0.35 * std::cos(angle)));
      const auto y = static_cast<LONG>(size_.height * (0.4 + 0.35 * std::sin(angle)));
      const D3D12_RECT box{x, y, x + size_.width / 10, y + size_.height / 5};
      const std::array colour{static_cast<float>(number % 3) / 2, static_cast<float>(number % 4) / 3, 0.3F, 1.0F};
      commands_->ClearRenderTargetView(view, colour.data(), 1, &box);
    }
    // CUDA needs the common state.
    transition(scene, D3D12_RESOURCE_STATE_RENDER_TARGET, D3D12_RESOURCE_STATE_COMMON);
    submit(fence_of(Texture::Scene), frame);
  }

  void present(uint64_t frame, Texture texture) override {
    check(queue_->Wait(fence_of(texture), frame), "wait for a fence");
    copy(resource_of(frame, texture), screen_.Get());
  }

  Pixels read(uint64_t frame, Texture texture) override {
    copy(resource_of(frame, texture), readable_.Get());
    void* mapped = nullptr;
    check(readable_->Map(0, nullptr, &mapped), "map a buffer");
    Pixels pixels(4 * size_.pixels());
    const size_t row_bytes = 4 * static_cast<size_t>(size_.width);
    for (size_t y = 0; y < static_cast<size_t>(size_.height); ++y)
      std::memcpy(&pixels[y * row_bytes], static_cast<uint8_t*>(mapped) + y * footprint_.Footprint.RowPitch, row_bytes);
    readable_->Unmap(0, nullptr);
    return pixels;
  }

 private:
  using SharedHandle = std::unique_ptr<void, decltype(&CloseHandle)>;

  ID3D12Resource* resource_of(uint64_t frame, Texture texture) const {
    return slots_[frame % kSlots][static_cast<size_t>(texture)].Get();
  }
  ID3D12Fence* fence_of(Texture texture) const { return fences_[static_cast<size_t>(texture)].Get(); }

  void make_device() {
    ComPtr<IDXGIFactory1> factory;
    check(CreateDXGIFactory1(IID_PPV_ARGS(&factory)), "open DXGI");
    ComPtr<IDXGIAdapter1> adapter;
    DXGI_ADAPTER_DESC1 description{};
    for (UINT number = 0; description.VendorId != kNvidia; ++number) {
      check(factory->EnumAdapters1(number, adapter.ReleaseAndGetAddressOf()), "find an adapter of NVIDIA's");
      check(adapter->GetDesc1(&description), "describe an adapter");
    }
    for (const WCHAR* letter = description.Description; *letter != 0; ++letter) name_ += static_cast<char>(*letter);
    check(D3D12CreateDevice(adapter.Get(), D3D_FEATURE_LEVEL_12_0, IID_PPV_ARGS(&device_)), "create a device");
  }

  D3D12_RESOURCE_DESC description_of(Texture texture) const {
    return {D3D12_RESOURCE_DIMENSION_TEXTURE2D,
            0,
            static_cast<UINT64>(size_.width),
            static_cast<UINT>(size_.height),
            1,
            1,
            DXGI_FORMAT_R8G8B8A8_UNORM,
            {1, 0},
            D3D12_TEXTURE_LAYOUT_UNKNOWN,
            texture == Texture::Scene ? D3D12_RESOURCE_FLAG_ALLOW_RENDER_TARGET
                                      : D3D12_RESOURCE_FLAG_ALLOW_UNORDERED_ACCESS};
  }

  Resource make_resource(const D3D12_RESOURCE_DESC& description, D3D12_HEAP_TYPE type, D3D12_HEAP_FLAGS flags) const {
    const D3D12_HEAP_PROPERTIES heap{type, {}, {}, 0, 0};
    const auto state = type == D3D12_HEAP_TYPE_READBACK ? D3D12_RESOURCE_STATE_COPY_DEST : D3D12_RESOURCE_STATE_COMMON;
    Resource resource;
    check(device_->CreateCommittedResource(&heap, flags, &description, state, nullptr, IID_PPV_ARGS(&resource)),
          "create a resource");
    return resource;
  }

  SharedHandle share_object(ID3D12DeviceChild* object) const {
    HANDLE handle = nullptr;
    check(device_->CreateSharedHandle(object, nullptr, GENERIC_ALL, nullptr, &handle), "share a handle");
    return {handle, CloseHandle};
  }

  void transition(ID3D12Resource* resource, D3D12_RESOURCE_STATES from, D3D12_RESOURCE_STATES to) const {
    D3D12_RESOURCE_BARRIER barrier{};
    barrier.Transition = {resource, D3D12_RESOURCE_BARRIER_ALL_SUBRESOURCES, from, to};
    commands_->ResourceBarrier(1, &barrier);
  }

  void submit(ID3D12Fence* fence, uint64_t value) const {
    check(commands_->Close(), "close the list");
    ID3D12CommandList* const list = commands_.Get();
    queue_->ExecuteCommandLists(1, &list);
    check(queue_->Signal(fence, value), "signal a fence");
  }

  // A copy promotes its resources from the common state, and they fall back to it. The host waits.
  void copy(ID3D12Resource* texture, ID3D12Resource* buffer) {
    check(commands_->Reset(allocator_.Get(), nullptr), "reset the list");
    const D3D12_TEXTURE_COPY_LOCATION from{texture, D3D12_TEXTURE_COPY_TYPE_SUBRESOURCE_INDEX, {}};
    const D3D12_TEXTURE_COPY_LOCATION to{buffer, D3D12_TEXTURE_COPY_TYPE_PLACED_FOOTPRINT, {footprint_}};
    commands_->CopyTextureRegion(&to, 0, 0, 0, &from, nullptr);
    submit(progress_.Get(), ++copies_);
    check(progress_->SetEventOnCompletion(copies_, nullptr), "wait for the queue");
  }

  Size size_;
  std::string name_ = "D3D12 on ";
  ComPtr<ID3D12Device> device_;
  ComPtr<ID3D12CommandQueue> queue_;
  ComPtr<ID3D12CommandAllocator> allocator_;
  ComPtr<ID3D12GraphicsCommandList> commands_;
  ComPtr<ID3D12DescriptorHeap> views_;
  std::array<ComPtr<ID3D12Fence>, 2> fences_;
  ComPtr<ID3D12Fence> progress_;
  uint64_t copies_ = 0;
  std::array<std::array<Resource, 2>, kSlots> slots_;
  D3D12_PLACED_SUBRESOURCE_FOOTPRINT footprint_{};
  Resource screen_;  // stands in for a swap chain
  Resource readable_;
};

}  // namespace

std::unique_ptr<Renderer> make_renderer(Size size) { return std::make_unique<D3D12Renderer>(size); }
