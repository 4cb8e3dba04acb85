#pragma once

#include <vulkan/vulkan.h>

#include <functional>

#include "renderer.hpp"

void check(VkResult result, const char* call);
#define VK(function, ...) check(function(__VA_ARGS__), #function)

// A Vulkan device with one queue, and with what CUDA needs to join it.
class VulkanDevice {
 public:
  VulkanDevice();
  VulkanDevice(const VulkanDevice&) = delete;
  VulkanDevice& operator=(const VulkanDevice&) = delete;

  operator VkDevice() const { return device_; }
  VkQueue queue() const { return queue_; }
  uint32_t family() const { return family_; }
  const char* name() const { return properties_.properties.deviceName; }
  bool shares_semaphores() const { return shares_semaphores_; }

  std::unique_ptr<kiln::IGraphicsContext> join(kiln::ILogger& logger, bool require_cig);

  // What these make lasts as long as the device.
  template <typename Handle, typename Info>
  Handle make(VkResult (*create)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*),
              void (*destroy)(VkDevice, Handle, const VkAllocationCallbacks*), const Info& info) {
    Handle handle{};
    VK(create, device_, &info, nullptr, &handle);
    at_end([this, destroy, handle] { destroy(device_, handle, nullptr); });
    return handle;
  }
  VkDeviceMemory allocate(const VkMemoryRequirements& needs, VkMemoryPropertyFlags flags, const void* next = nullptr);
  void at_end(std::function<void()> action) { ending_.actions.push_back(std::move(action)); }

  template <typename Function>
  Function extension(const char* function) const {
    return must(reinterpret_cast<Function>(vkGetDeviceProcAddr(device_, function)), function);
  }

 private:
  struct Ending {
    ~Ending();
    std::vector<std::function<void()>> actions;
  };
  void choose_gpu(VkInstance instance);
  bool has_extension(std::string_view wanted) const;

  VkPhysicalDevice gpu_ = VK_NULL_HANDLE;
  VkPhysicalDeviceIDProperties identity_{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES};
  VkPhysicalDeviceProperties2 properties_{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &identity_};
  uint32_t family_ = 0;
  bool shares_semaphores_ = false;
  bool has_external_queue_ = false;
  VkDevice device_ = VK_NULL_HANDLE;
  VkQueue queue_ = VK_NULL_HANDLE;
  Ending ending_;
};
