#pragma once

#include <gtest/gtest.h>

#include <cstdio>
#ifdef _WIN32
#include <direct.h>
#endif

#include "base/file_system.hpp"
#include "base/files.hpp"
#include "base/format.hpp"
#include "base/platform.hpp"

namespace kiln {

// A place for this process's files. It does not exist until one is written.
inline std::string scratch_folder() {
  return path_in(::testing::TempDir(), kiln::format("kiln-test-{}", process_id()));
}

inline void remove_all(const std::string& path) {
  for (const std::string& name : names_in_folder(path)) {
    if (name != "." && name != "..") remove_all(path_in(path, name));
  }
#ifdef _WIN32
  if (_wrmdir(system_path(path).c_str()) != 0) remove_file(path);
#else
  std::remove(path.c_str());
#endif
}

}  // namespace kiln
