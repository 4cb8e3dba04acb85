#include <array>
#include <span>

#include "vulkan_device.hpp"

namespace {

#include "scene_frag.h"
#include "scene_vert.h"

constexpr VkFormat kFormat = VK_FORMAT_R8G8B8A8_UNORM;
constexpr VkImageSubresourceRange kWholeImage{VK_IMAGE_ASPECT_COLOR_BIT, 0, 1, 0, 1};
constexpr uint64_t kLongestWaitNanoseconds = 20'000'000'000;

struct SceneConstants {
  float width;
  float height;
  float seconds;
};

class VulkanRenderer final : public Renderer {
 public:
  explicit VulkanRenderer(Size size)
      : size_(size), extent_{static_cast<uint32_t>(size.width), static_cast<uint32_t>(size.height)} {
    for (Slot& slot : slots_) {
      slot[0] = make_image(VK_IMAGE_USAGE_COLOR_ATTACHMENT_BIT);
      slot[1] = make_image(VK_IMAGE_USAGE_STORAGE_BIT);
    }
    for (VkSemaphore& semaphore : semaphores_) semaphore = make_semaphore();
    screen_ = make_buffer(VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
    readable_ = make_buffer(VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT |
                            VK_MEMORY_PROPERTY_HOST_CACHED_BIT);
    make_pipeline();
    fence_ = device_.make(vkCreateFence, vkDestroyFence, {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO});
    VkCommandPool pool = device_.make(vkCreateCommandPool, vkDestroyCommandPool,
                                      {.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                       .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                       .queueFamilyIndex = device_.family()});
    const VkCommandBufferAllocateInfo one{
        .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = pool, .commandBufferCount = 1};
    VK(vkAllocateCommandBuffers, device_, &one, &drawing_);
    VK(vkAllocateCommandBuffers, device_, &one, &copying_);
    device_.at_end([&device = device_] { vkDeviceWaitIdle(device); });
  }

  std::string name() const override { return std::string("Vulkan on ") + device_.name(); }

  std::unique_ptr<kiln::IGraphicsContext> join(kiln::ILogger& logger, bool require_cig) override {
    return device_.join(logger, require_cig);
  }

  std::unique_ptr<kiln::IExternalMemory> share(kiln::IGraphicsContext& graphics, Texture texture,
                                               uint64_t slot) override {
    const Image& image = image_of(slot, texture);
    const VkMemoryGetFdInfoKHR info{VK_STRUCTURE_TYPE_MEMORY_GET_FD_INFO_KHR, nullptr, image.memory,
                                    VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT};
    int fd = -1;
    check(device_.extension<PFN_vkGetMemoryFdKHR>("vkGetMemoryFdKHR")(device_, &info, &fd), "vkGetMemoryFdKHR");
    return graphics.importMemory(kiln::MemoryHandleType::kVULKAN_FD, fd, image.bytes, true);
  }

  std::unique_ptr<kiln::IExternalSemaphore> share_semaphore(kiln::IGraphicsContext& graphics,
                                                            Texture texture) override {
    if (!device_.shares_semaphores()) return nullptr;
    const VkSemaphoreGetFdInfoKHR info{VK_STRUCTURE_TYPE_SEMAPHORE_GET_FD_INFO_KHR, nullptr, semaphore_of(texture),
                                       VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT};
    int fd = -1;
    check(device_.extension<PFN_vkGetSemaphoreFdKHR>("vkGetSemaphoreFdKHR")(device_, &info, &fd),
          "vkGetSemaphoreFdKHR");
    return must(graphics.importSemaphore(kiln::SemaphoreHandleType::kVULKAN_TIMELINE_FD, fd), "import a semaphore");
  }

  void draw(uint64_t frame) override {
    begin(drawing_);
    barriers(drawing_, frame, VK_IMAGE_LAYOUT_UNDEFINED, VK_QUEUE_FAMILY_IGNORED, VK_QUEUE_FAMILY_IGNORED);
    const VkRenderingAttachmentInfo target{.sType = VK_STRUCTURE_TYPE_RENDERING_ATTACHMENT_INFO,
                                           .imageView = image_of(frame, Texture::Scene).view,
                                           .imageLayout = VK_IMAGE_LAYOUT_GENERAL,
                                           .loadOp = VK_ATTACHMENT_LOAD_OP_DONT_CARE,
                                           .storeOp = VK_ATTACHMENT_STORE_OP_STORE};
    const VkRenderingInfo pass{.sType = VK_STRUCTURE_TYPE_RENDERING_INFO,
                               .renderArea = {{}, extent_},
                               .layerCount = 1,
                               .colorAttachmentCount = 1,
                               .pColorAttachments = &target};
    const SceneConstants constants{static_cast<float>(size_.width), static_cast<float>(size_.height),
                                   static_cast<float>(frame) / 60};
    vkCmdBeginRendering(drawing_, &pass);
    vkCmdBindPipeline(drawing_, VK_PIPELINE_BIND_POINT_GRAPHICS, pipeline_);
    vkCmdPushConstants(drawing_, layout_, VK_SHADER_STAGE_FRAGMENT_BIT, 0, sizeof constants, &constants);
    vkCmdDraw(drawing_, 3, 1, 0, 0);
    vkCmdEndRendering(drawing_);
    barriers(drawing_, frame, VK_IMAGE_LAYOUT_GENERAL, device_.family(), VK_QUEUE_FAMILY_EXTERNAL);
    submit(drawing_, frame, VK_NULL_HANDLE, semaphore_of(Texture::Scene), !device_.shares_semaphores());
  }

  void present(uint64_t frame, Texture texture) override {
    begin(copying_);
    barriers(copying_, frame, VK_IMAGE_LAYOUT_GENERAL, VK_QUEUE_FAMILY_EXTERNAL, device_.family());
    copy(image_of(frame, texture), screen_);
    submit(copying_, frame, device_.shares_semaphores() ? semaphore_of(texture) : VK_NULL_HANDLE, VK_NULL_HANDLE, true);
  }

  Pixels read(uint64_t frame, Texture texture) override {
    begin(copying_);
    copy(image_of(frame, texture), readable_);
    const VkMemoryBarrier to_host{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, VK_ACCESS_TRANSFER_WRITE_BIT,
                                  VK_ACCESS_HOST_READ_BIT};
    vkCmdPipelineBarrier(copying_, VK_PIPELINE_STAGE_TRANSFER_BIT, VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &to_host, 0,
                         nullptr, 0, nullptr);
    submit(copying_, frame, VK_NULL_HANDLE, VK_NULL_HANDLE, true);
    void* mapped = nullptr;
    VK(vkMapMemory, device_, readable_.memory, 0, VK_WHOLE_SIZE, 0, &mapped);
    Pixels pixels(static_cast<uint8_t*>(mapped), static_cast<uint8_t*>(mapped) + 4 * size_.pixels());
    vkUnmapMemory(device_, readable_.memory);
    return pixels;
  }

 private:
  struct Image {
    VkImage handle;
    VkImageView view;
    VkDeviceMemory memory;
    VkDeviceSize bytes;
  };
  struct Buffer {
    VkBuffer handle;
    VkDeviceMemory memory;
  };
  using Slot = std::array<Image, 2>;

  const Image& image_of(uint64_t frame, Texture texture) const {
    return slots_[frame % kSlots][static_cast<size_t>(texture)];
  }
  VkSemaphore semaphore_of(Texture texture) const { return semaphores_[static_cast<size_t>(texture)]; }

  Image make_image(VkImageUsageFlags usage) {
    const VkExternalMemoryImageCreateInfo external{VK_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMAGE_CREATE_INFO, nullptr,
                                                   VK_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD_BIT};
    VkImage image = device_.make(vkCreateImage, vkDestroyImage,
                                 {.sType = VK_STRUCTURE_TYPE_IMAGE_CREATE_INFO,
                                  .pNext = &external,
                                  .imageType = VK_IMAGE_TYPE_2D,
                                  .format = kFormat,
                                  .extent = {extent_.width, extent_.height, 1},
                                  .mipLevels = 1,
                                  .arrayLayers = 1,
                                  .samples = VK_SAMPLE_COUNT_1_BIT,
                                  .tiling = VK_IMAGE_TILING_OPTIMAL,
                                  .usage = usage | VK_IMAGE_USAGE_TRANSFER_SRC_BIT});
    VkMemoryRequirements needs;
    vkGetImageMemoryRequirements(device_, image, &needs);
    const VkMemoryDedicatedAllocateInfo dedicated{.sType = VK_STRUCTURE_TYPE_MEMORY_DEDICATED_ALLOCATE_INFO,
                                                  .image = image};
    const VkExportMemoryAllocateInfo exported{VK_STRUCTURE_TYPE_EXPORT_MEMORY_ALLOCATE_INFO, &dedicated,
                                              external.handleTypes};
    VkDeviceMemory memory = device_.allocate(needs, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, &exported);
    VK(vkBindImageMemory, device_, image, memory, 0);
    VkImageView view = device_.make(vkCreateImageView, vkDestroyImageView,
                                    {.sType = VK_STRUCTURE_TYPE_IMAGE_VIEW_CREATE_INFO,
                                     .image = image,
                                     .viewType = VK_IMAGE_VIEW_TYPE_2D,
                                     .format = kFormat,
                                     .subresourceRange = kWholeImage});
    return {image, view, memory, needs.size};
  }

  Buffer make_buffer(VkMemoryPropertyFlags flags) {
    VkBuffer buffer = device_.make(vkCreateBuffer, vkDestroyBuffer,
                                   {.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                    .size = 4 * size_.pixels(),
                                    .usage = VK_BUFFER_USAGE_TRANSFER_DST_BIT});
    VkMemoryRequirements needs;
    vkGetBufferMemoryRequirements(device_, buffer, &needs);
    VkDeviceMemory memory = device_.allocate(needs, flags);
    VK(vkBindBufferMemory, device_, buffer, memory, 0);
    return {buffer, memory};
  }

  VkSemaphore make_semaphore() {
    const VkExportSemaphoreCreateInfo exported{VK_STRUCTURE_TYPE_EXPORT_SEMAPHORE_CREATE_INFO, nullptr,
                                               VK_EXTERNAL_SEMAPHORE_HANDLE_TYPE_OPAQUE_FD_BIT};
    const VkSemaphoreTypeCreateInfo timeline{VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                             device_.shares_semaphores() ? &exported : nullptr,
                                             VK_SEMAPHORE_TYPE_TIMELINE, 0};
    return device_.make(vkCreateSemaphore, vkDestroySemaphore, {VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, &timeline, 0});
  }

  VkPipelineShaderStageCreateInfo make_stage(VkShaderStageFlagBits stage, std::span<const uint32_t> code) {
    VkShaderModule shader = device_.make(
        vkCreateShaderModule, vkDestroyShaderModule,
        {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = code.size_bytes(), .pCode = code.data()});
    return {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
            .stage = stage,
            .module = shader,
            .pName = "main"};
  }

  void make_pipeline() {
    const VkPushConstantRange constants{VK_SHADER_STAGE_FRAGMENT_BIT, 0, sizeof(SceneConstants)};
    layout_ = device_.make(vkCreatePipelineLayout, vkDestroyPipelineLayout,
                           {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                            .pushConstantRangeCount = 1,
                            .pPushConstantRanges = &constants});
    const std::array stages{make_stage(VK_SHADER_STAGE_VERTEX_BIT, scene_vert),
                            make_stage(VK_SHADER_STAGE_FRAGMENT_BIT, scene_frag)};
    const VkPipelineVertexInputStateCreateInfo vertices{.sType =
                                                            VK_STRUCTURE_TYPE_PIPELINE_VERTEX_INPUT_STATE_CREATE_INFO};
    const VkPipelineInputAssemblyStateCreateInfo assembly{
        .sType = VK_STRUCTURE_TYPE_PIPELINE_INPUT_ASSEMBLY_STATE_CREATE_INFO,
        .topology = VK_PRIMITIVE_TOPOLOGY_TRIANGLE_LIST};
    const VkViewport viewport{0, 0, static_cast<float>(size_.width), static_cast<float>(size_.height), 0, 1};
    const VkRect2D scissor{{}, extent_};
    const VkPipelineViewportStateCreateInfo view{
        VK_STRUCTURE_TYPE_PIPELINE_VIEWPORT_STATE_CREATE_INFO, nullptr, 0, 1, &viewport, 1, &scissor};
    const VkPipelineRasterizationStateCreateInfo raster{
        .sType = VK_STRUCTURE_TYPE_PIPELINE_RASTERIZATION_STATE_CREATE_INFO, .lineWidth = 1};
    const VkPipelineMultisampleStateCreateInfo samples{
        .sType = VK_STRUCTURE_TYPE_PIPELINE_MULTISAMPLE_STATE_CREATE_INFO,
        .rasterizationSamples = VK_SAMPLE_COUNT_1_BIT};
    const VkPipelineColorBlendAttachmentState opaque{.colorWriteMask = 0xF};
    const VkPipelineColorBlendStateCreateInfo blending{
        .sType = VK_STRUCTURE_TYPE_PIPELINE_COLOR_BLEND_STATE_CREATE_INFO,
        .attachmentCount = 1,
        .pAttachments = &opaque};
    const VkPipelineRenderingCreateInfo targets{.sType = VK_STRUCTURE_TYPE_PIPELINE_RENDERING_CREATE_INFO,
                                                .colorAttachmentCount = 1,
                                                .pColorAttachmentFormats = &kFormat};
    const VkGraphicsPipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_GRAPHICS_PIPELINE_CREATE_INFO,
                                            .pNext = &targets,
                                            .stageCount = stages.size(),
                                            .pStages = stages.data(),
                                            .pVertexInputState = &vertices,
                                            .pInputAssemblyState = &assembly,
                                            .pViewportState = &view,
                                            .pRasterizationState = &raster,
                                            .pMultisampleState = &samples,
                                            .pColorBlendState = &blending,
                                            .layout = layout_};
    VK(vkCreateGraphicsPipelines, device_, VK_NULL_HANDLE, 1, &info, nullptr, &pipeline_);
    device_.at_end([&device = device_, pipeline = pipeline_] { vkDestroyPipeline(device, pipeline, nullptr); });
  }

  static void begin(VkCommandBuffer commands) {
    const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
    VK(vkBeginCommandBuffer, commands, &info);
  }

  // CUDA needs the general layout, and the frame's images handed over to the external queue family.
  void barriers(VkCommandBuffer commands, uint64_t frame, VkImageLayout layout, uint32_t from, uint32_t to) const {
    for (const Image& image : slots_[frame % kSlots]) {
      const VkImageMemoryBarrier barrier{.sType = VK_STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER,
                                         .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
                                         .dstAccessMask = VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT,
                                         .oldLayout = layout,
                                         .newLayout = VK_IMAGE_LAYOUT_GENERAL,
                                         .srcQueueFamilyIndex = from,
                                         .dstQueueFamilyIndex = to,
                                         .image = image.handle,
                                         .subresourceRange = kWholeImage};
      vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT, 0, 0,
                           nullptr, 0, nullptr, 1, &barrier);
    }
  }

  void copy(const Image& image, const Buffer& buffer) const {
    const VkBufferImageCopy whole{.imageSubresource = {VK_IMAGE_ASPECT_COLOR_BIT, 0, 0, 1},
                                  .imageExtent = {extent_.width, extent_.height, 1}};
    vkCmdCopyImageToBuffer(copying_, image.handle, VK_IMAGE_LAYOUT_GENERAL, buffer.handle, 1, &whole);
  }

  // Either semaphore may be null.
  void submit(VkCommandBuffer commands, uint64_t frame, VkSemaphore after, VkSemaphore then, bool host_waits) {
    VK(vkEndCommandBuffer, commands);
    const uint32_t waits = after ? 1 : 0;
    const uint32_t signals = then ? 1 : 0;
    const VkPipelineStageFlags stage = VK_PIPELINE_STAGE_ALL_COMMANDS_BIT;
    const VkTimelineSemaphoreSubmitInfo values{
        VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO, nullptr, waits, &frame, signals, &frame};
    const VkSubmitInfo info{
        VK_STRUCTURE_TYPE_SUBMIT_INFO, &values, waits, &after, &stage, 1, &commands, signals, &then};
    VK(vkQueueSubmit, device_.queue(), 1, &info, host_waits ? fence_ : VK_NULL_HANDLE);
    if (!host_waits) return;
    VK(vkWaitForFences, device_, 1, &fence_, VK_TRUE, kLongestWaitNanoseconds);
    VK(vkResetFences, device_, 1, &fence_);
  }

  VulkanDevice device_;
  Size size_;
  VkExtent2D extent_;
  std::array<Slot, kSlots> slots_{};
  std::array<VkSemaphore, 2> semaphores_{};
  Buffer screen_{};  // stands in for a swapchain
  Buffer readable_{};
  VkPipelineLayout layout_ = VK_NULL_HANDLE;
  VkPipeline pipeline_ = VK_NULL_HANDLE;
  VkFence fence_ = VK_NULL_HANDLE;
  VkCommandBuffer drawing_ = VK_NULL_HANDLE;
  VkCommandBuffer copying_ = VK_NULL_HANDLE;
};

}  // namespace

std::unique_ptr<Renderer> make_renderer(Size size) { return std::make_unique<VulkanRenderer>(size); }
