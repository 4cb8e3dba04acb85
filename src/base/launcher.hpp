#pragma once

namespace kiln {

// Stands in for a kernel: an app's function, which queues work of its own on a stream.
class Launcher {
 public:
  virtual ~Launcher() = default;
  // `arguments` point to 64-bit values. It may throw.
  virtual void launch(void* const* arguments, void* stream) const = 0;
};

}  // namespace kiln
