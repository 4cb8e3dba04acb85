/* Running beside a renderer: its queue, memory, textures and semaphores, and runs that are spread over frames.
 * Objects may be destroyed in any order, and destroying NULL does nothing. Any thread may use them. */
#ifndef KILN_GRAPHICS_H
#define KILN_GRAPHICS_H

#include "kiln/engine.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kiln_graphics kiln_graphics;
typedef struct kiln_memory kiln_memory;
typedef struct kiln_image kiln_image;
typedef struct kiln_semaphore kiln_semaphore;

/* ---- Graphics: the CUDA context for a renderer. While it lives, contexts and sessions that are created on its GPU
 * work in it. Where CUDA in Graphics (CiG) is unavailable, it is an ordinary context, unless CiG is required. */

/* The shared memory that a kernel may use in a CiG context on the GPU of this CUDA ordinal; 0 if it can have none. */
KILN_API kiln_status kiln_graphics_shared_memory_limit(int32_t device, int32_t high_priority_queue, int64_t* bytes);

/* From an ID3D12CommandQueue, which must outlive all that works in the context. */
KILN_API kiln_status kiln_graphics_from_d3d12(void* queue, int32_t require_cig, kiln_graphics** graphics);
/* From the 16 bytes of VkPhysicalDeviceIDProperties::deviceUUID, or NULL for the default GPU, and from what
 * vkGetExternalComputeQueueDataNV wrote, or NULL where that extension is missing. */
KILN_API kiln_status kiln_graphics_from_vulkan(const uint8_t* device_uuid, const void* queue_data, int32_t require_cig,
                                               kiln_graphics** graphics);
/* From a CUcontext that the app has made, and keeps alive. */
KILN_API kiln_status kiln_graphics_from_cuda(void* cuda_context, int32_t require_cig, kiln_graphics** graphics);
/* Also destroys its streams. */
KILN_API void kiln_graphics_destroy(kiln_graphics* graphics);

typedef struct kiln_graphics_info {
  int32_t device;
  void* cuda_context;
  int64_t shared_memory_limit; /* what a kernel may use */
  const char* why_ordinary;    /* NULL for a CiG context */
} kiln_graphics_info;
KILN_API kiln_status kiln_graphics_describe(const kiln_graphics* graphics, kiln_graphics_info* info);

/* The GPU serves a stream of high priority before the context's others. */
KILN_API kiln_status kiln_graphics_create_stream(kiln_graphics* graphics, int32_t high_priority, void** stream);

/* ---- Imports. A `graphics` of NULL stands for the context that a new session would get. A file descriptor becomes the
 * driver's if the import succeeds, and a Windows handle stays the app's. An import lasts until all that was made from
 * it is gone, and its end waits for the work that uses it. */

enum { KILN_D3D12_RESOURCE = 0, KILN_D3D12_HEAP = 1, KILN_VULKAN_MEMORY_WIN32 = 2, KILN_VULKAN_MEMORY_FD = 3 };
/* `size` is that of the whole allocation. `dedicated` says that Vulkan made it for one image or buffer. */
KILN_API kiln_status kiln_memory_import(kiln_graphics* graphics, int32_t kind, intptr_t handle, uint64_t size,
                                        int32_t dedicated, kiln_memory** memory);
KILN_API void kiln_memory_destroy(kiln_memory* memory);
/* The GPU address of a range of a buffer. */
KILN_API kiln_status kiln_memory_address(kiln_memory* memory, uint64_t offset, uint64_t size, void** address);
/* Binds a tensor to a buffer. A run whose tensor does not fit is refused. */
KILN_API kiln_status kiln_context_set_tensor_memory(kiln_context* context, const char* name, kiln_memory* memory,
                                                    uint64_t offset);

enum { KILN_RGBA8 = 0, KILN_BGRA8 = 1, KILN_RGBA16F = 2 };
typedef struct kiln_image_description {
  /* The texture: two dimensions, one level, one sample. */
  uint64_t offset;
  int32_t width;
  int32_t height;
  int32_t format;
  int32_t is_render_target;
  /* Its tensors: [1, channels, height, width], or [1, height, width, channels]. */
  kiln_data_type type; /* KILN_FLOAT16, KILN_FLOAT32 or KILN_UINT8 */
  int32_t channels;    /* 3 or 4; with 3, writing sets alpha to one */
  int32_t channels_last;
  int32_t blue_first;
  /* An element is colour * scale + bias, for each of the tensor's channels; 255 times that as KILN_UINT8. An 8-bit
   * colour runs from 0 to 1, and is not decoded from sRGB. */
  float scale[4];
  float bias[4];
} kiln_image_description;

/* Compiles the two conversions. */
KILN_API kiln_status kiln_image_import(kiln_memory* memory, const kiln_image_description* description,
                                       kiln_image** image);
KILN_API void kiln_image_destroy(kiln_image* image);
/* These queue one kernel. The tensor lies in `capacity` bytes on the GPU, and covers the top left `width` by `height`
 * pixels of the image. */
KILN_API kiln_status kiln_image_to_tensor(kiln_image* image, void* tensor, int64_t capacity, int32_t width,
                                          int32_t height, void* stream);
KILN_API kiln_status kiln_image_from_tensor(kiln_image* image, const void* tensor, int64_t capacity, int32_t width,
                                            int32_t height, void* stream);

enum { KILN_D3D12_FENCE = 0, KILN_VULKAN_TIMELINE_WIN32 = 1, KILN_VULKAN_TIMELINE_FD = 2 };
KILN_API kiln_status kiln_semaphore_import(kiln_graphics* graphics, int32_t kind, intptr_t handle,
                                           kiln_semaphore** semaphore);
KILN_API void kiln_semaphore_destroy(kiln_semaphore* semaphore);
/* The stream waits and signals; the calling thread does neither. */
KILN_API kiln_status kiln_semaphore_wait(kiln_semaphore* semaphore, uint64_t value, void* stream);
KILN_API kiln_status kiln_semaphore_signal(kiln_semaphore* semaphore, uint64_t value, void* stream);

/* ---- Protecting the frame. Like the context's other calls, these serve one thread at a time. */

/* Compiles and allocates all that the current input shapes need; tensors need no addresses yet. From then on,
 * enqueueing never allocates, compiles or waits, and refuses a run that would have to. Call it for several shapes to
 * also allow those between them. Only with `tune` does it launch kernels. A refit or other auxiliary streams undo it.
 */
KILN_API kiln_status kiln_context_prepare(kiln_context* context, int32_t tune, void* stream);
/* Queues about `milliseconds` of GPU time of a prepared run, and at least one kernel. The first step takes the shapes
 * and addresses, and the tensors must then stay until the run has ended. `done` says whether all of it is queued. */
KILN_API kiln_status kiln_context_step(kiln_context* context, double milliseconds, void* stream, int32_t* done);
/* Drops the steps that are left, if any. The outputs are then undefined. */
KILN_API kiln_status kiln_context_cancel(kiln_context* context);

#ifdef __cplusplus
}
#endif

#endif
