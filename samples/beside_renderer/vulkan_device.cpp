#include "vulkan_device.hpp"

#include <algorithm>

namespace {

constexpr uint32_t kNvidia = 0x10DE;

template <typename Item, typename Function, typename... Arguments>
std::vector<Item> list_of(Function function, Arguments... arguments) {
  uint32_t count = 0;
  function(arguments..., &count, nullptr);
  std::vector<Item> items(count);
  function(arguments..., &count, items.data());
  return items;
}

}  // namespace

void check(VkResult result, const char* call) {
  if (result != VK_SUCCESS)
    throw std::runtime_error(std::string(call) + " gave the VkResult " + std::to_string(result));
}

VulkanDevice::Ending::~Ending() {
  for (; !actions.empty(); actions.pop_back()) actions.back()();
}

VulkanDevice::VulkanDevice() {
  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .apiVersion = VK_API_VERSION_1_3};
  const VkInstanceCreateInfo instance_info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                           .pApplicationInfo = &application};
  VkInstance instance = VK_NULL_HANDLE;
  VK(vkCreateInstance, &instance_info, nullptr, &instance);
  at_end([instance] { vkDestroyInstance(instance, nullptr); });
  choose_gpu(instance);

  VkPhysicalDeviceVulkan13Features features13{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  features13.dynamicRendering = VK_TRUE;
  VkPhysicalDeviceVulkan12Features features{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                            .pNext = &features13};
  features.timelineSemaphore = VK_TRUE;
  std::vector<const char*> extensions{VK_KHR_EXTERNAL_MEMORY_FD_EXTENSION_NAME};
  shares_semaphores_ = has_extension(VK_KHR_EXTERNAL_SEMAPHORE_FD_EXTENSION_NAME);
  if (shares_semaphores_) extensions.push_back(VK_KHR_EXTERNAL_SEMAPHORE_FD_EXTENSION_NAME);
#ifdef VK_NV_external_compute_queue
  VkExternalComputeQueueDeviceCreateInfoNV reservation{
      .sType = VK_STRUCTURE_TYPE_EXTERNAL_COMPUTE_QUEUE_DEVICE_CREATE_INFO_NV, .reservedExternalQueues = 1};
  has_external_queue_ = has_extension(VK_NV_EXTERNAL_COMPUTE_QUEUE_EXTENSION_NAME);
  if (has_external_queue_) {
    extensions.push_back(VK_NV_EXTERNAL_COMPUTE_QUEUE_EXTENSION_NAME);
    features13.pNext = &reservation;
  }
#endif

  const float priority = 1;
  const VkDeviceQueueCreateInfo queue_info{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                           .queueFamilyIndex = family_,
                                           .queueCount = 1,
                                           .pQueuePriorities = &priority};
  const VkDeviceCreateInfo device_info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                       .pNext = &features,
                                       .queueCreateInfoCount = 1,
                                       .pQueueCreateInfos = &queue_info,
                                       .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                       .ppEnabledExtensionNames = extensions.data()};
  VK(vkCreateDevice, gpu_, &device_info, nullptr, &device_);
  at_end([this] { vkDestroyDevice(device_, nullptr); });
  vkGetDeviceQueue(device_, family_, 0, &queue_);
}

// Another maker's device serves only with Kiln's simulated driver, and only if it is Mesa's software renderer.
void VulkanDevice::choose_gpu(VkInstance instance) {
  const bool simulated = std::getenv("KILN_SIMULATE") != nullptr;
  for (VkPhysicalDevice gpu : list_of<VkPhysicalDevice>(vkEnumeratePhysicalDevices, instance)) {
    vkGetPhysicalDeviceProperties2(gpu, &properties_);
    if (properties_.properties.vendorID != (simulated ? uint32_t{VK_VENDOR_ID_MESA} : kNvidia)) continue;
    gpu_ = gpu;
    break;
  }
  must(gpu_, simulated ? "find Mesa's software Vulkan device" : "find a Vulkan device of NVIDIA's");
  const auto families = list_of<VkQueueFamilyProperties>(vkGetPhysicalDeviceQueueFamilyProperties, gpu_);
  const auto draws = [](const VkQueueFamilyProperties& each) { return (each.queueFlags & VK_QUEUE_GRAPHICS_BIT) != 0; };
  family_ = static_cast<uint32_t>(std::ranges::find_if(families, draws) - families.begin());
  must(family_ < families.size(), "find a graphics queue");
}

bool VulkanDevice::has_extension(std::string_view wanted) const {
  return std::ranges::any_of(list_of<VkExtensionProperties>(vkEnumerateDeviceExtensionProperties, gpu_, nullptr),
                             [&](const VkExtensionProperties& each) { return each.extensionName == wanted; });
}

std::unique_ptr<kiln::IGraphicsContext> VulkanDevice::join(kiln::ILogger& logger, bool require_cig) {
  std::vector<char> queue_data;
#ifdef VK_NV_external_compute_queue
  if (has_external_queue_) {
    VkPhysicalDeviceExternalComputeQueuePropertiesNV external{
        .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_EXTERNAL_COMPUTE_QUEUE_PROPERTIES_NV};
    VkPhysicalDeviceProperties2 properties{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &external};
    vkGetPhysicalDeviceProperties2(gpu_, &properties);
    VkExternalComputeQueueNV external_queue =
        make(extension<PFN_vkCreateExternalComputeQueueNV>("vkCreateExternalComputeQueueNV"),
             extension<PFN_vkDestroyExternalComputeQueueNV>("vkDestroyExternalComputeQueueNV"),
             {.sType = VK_STRUCTURE_TYPE_EXTERNAL_COMPUTE_QUEUE_CREATE_INFO_NV, .preferredQueue = queue_});
    VkExternalComputeQueueDataParamsNV parameters{.sType = VK_STRUCTURE_TYPE_EXTERNAL_COMPUTE_QUEUE_DATA_PARAMS_NV};
    queue_data.resize(external.externalDataSize);
    extension<PFN_vkGetExternalComputeQueueDataNV>("vkGetExternalComputeQueueDataNV")(external_queue, &parameters,
                                                                                      queue_data.data());
  }
#endif
  const uint8_t* const uuid = properties_.properties.vendorID == kNvidia ? identity_.deviceUUID : nullptr;
  return kiln::createVulkanContext(logger, uuid, has_external_queue_ ? queue_data.data() : nullptr, require_cig);
}

VkDeviceMemory VulkanDevice::allocate(const VkMemoryRequirements& needs, VkMemoryPropertyFlags flags,
                                      const void* next) {
  VkPhysicalDeviceMemoryProperties kinds;
  vkGetPhysicalDeviceMemoryProperties(gpu_, &kinds);
  for (uint32_t kind = 0; kind < kinds.memoryTypeCount; ++kind) {
    if ((needs.memoryTypeBits >> kind & 1) == 0 || (kinds.memoryTypes[kind].propertyFlags & flags) != flags) continue;
    return make(vkAllocateMemory, vkFreeMemory, {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, next, needs.size, kind});
  }
  throw std::runtime_error("the device has no suitable kind of memory");
}
