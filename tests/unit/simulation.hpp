#pragma once

#include <cstdlib>

#include "base/platform.hpp"

namespace kiln {

inline void simulate_unless_there_is_a_driver(const char* target = "sm_86") {
  std::string reason;
  if (!environment_variable("KILN_SIMULATE").empty()) return;
  if (open_library(kWindows ? "nvcuda.dll" : "libcuda.so.1", reason) != nullptr) return;
#ifdef _WIN32
  _putenv_s("KILN_SIMULATE", target);
#else
  setenv("KILN_SIMULATE", target, 1);
#endif
}

}  // namespace kiln
