#pragma once

#include <cstdint>

namespace kiln {

class Stopwatch {
 public:
  Stopwatch();
  int64_t microseconds() const;
  double milliseconds() const { return static_cast<double>(microseconds()) / 1000; }

 private:
  int64_t start_;
};

}  // namespace kiln
