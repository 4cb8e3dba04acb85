#pragma once

#include <array>

#include "renderer.hpp"

// An image model of three convolutions that inks a frame's outlines, from the renderer's texture to another.
class Filter {
 public:
  Filter(Renderer& renderer, kiln::IGraphicsContext& graphics, Size size, kiln::ILogger& logger);

  // From here on, frames get a stream of high priority, and nothing allocates or compiles.
  void protect();
  void queue(uint64_t frame);

  // The largest difference in any channel from the same model on the CPU.
  int largest_error(const Pixels& scene, const Pixels& filtered) const;

 private:
  kiln::IGraphicsContext& graphics_;
  Size size_;
  int64_t tensor_bytes_;
  kiln::CudaStream stream_;
  std::unique_ptr<kiln::IExecutionContext> context_;
  void* input_ = nullptr;
  void* output_ = nullptr;
  std::array<std::unique_ptr<kiln::IImage>, kSlots> scenes_, results_;
  std::unique_ptr<kiln::IExternalSemaphore> drawn_, filtered_;
};
