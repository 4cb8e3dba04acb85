#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include <kiln/kiln.hpp>

// Kiln's logger has the reason for a failure.
template <typename Result>
Result must(Result result, const char* action) {
  if (!result) throw std::runtime_error(std::string("could not ") + action);
  return result;
}

struct Size {
  int width;
  int height;

  size_t pixels() const { return static_cast<size_t>(width) * static_cast<size_t>(height); }
};

using Pixels = std::vector<uint8_t>;  // RGBA, row after row

// Frames, numbered from 1, take turns with the slots.
inline constexpr uint64_t kSlots = 2;

// The renderer draws the scene, and Kiln writes the filtered texture. Each then sets its semaphore to the frame's
// number.
enum class Texture : uint8_t { Scene, Filtered };

// A headless renderer that shares its textures with Kiln.
class Renderer {
 public:
  virtual ~Renderer() = default;

  virtual std::string name() const = 0;
  virtual std::unique_ptr<kiln::IGraphicsContext> join(kiln::ILogger& logger, bool require_cig) = 0;
  virtual std::unique_ptr<kiln::IExternalMemory> share(kiln::IGraphicsContext& graphics, Texture texture,
                                                       uint64_t slot) = 0;
  // Null from a software renderer that can share none. Its `draw` waits, and the host must wait before `present`.
  virtual std::unique_ptr<kiln::IExternalSemaphore> share_semaphore(kiln::IGraphicsContext& graphics,
                                                                    Texture texture) = 0;

  virtual void draw(uint64_t frame) = 0;
  // Copies a texture to the screen once it is complete, and waits for that.
  virtual void present(uint64_t frame, Texture texture) = 0;
  // Of the latest frame that was presented.
  virtual Pixels read(uint64_t frame, Texture texture) = 0;
};

std::unique_ptr<Renderer> make_renderer(Size size);
