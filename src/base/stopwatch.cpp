#include "base/stopwatch.hpp"

#include <chrono>

namespace kiln {
namespace {

int64_t now() {
  const auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::microseconds>(time).count();
}

}  // namespace

Stopwatch::Stopwatch() : start_(now()) {}

int64_t Stopwatch::microseconds() const { return now() - start_; }

}  // namespace kiln
