#pragma once

#include <cstdlib>

#include "base/platform.hpp"

namespace kiln {

inline void simulate_unless_there_is_a_driver() {
  std::string reason;
  if (!environment_variable("KILN_SIMULATE").empty()) return;
  if (open_library(kWindows ? "nvcuda.dll" : "libcuda.so.1", reason) != nullptr) return;
  static char setting[] = "KILN_SIMULATE=sm_86";
  putenv(setting);
}

}  // namespace kiln
