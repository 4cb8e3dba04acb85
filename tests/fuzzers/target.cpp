#include "target.hpp"

#include <cstdlib>
#include <filesystem>

#include "base/error.hpp"
#include "kiln/kiln.h"

namespace kiln::fuzz {

std::span<const FuzzTarget* const> all_targets() {
  static const FuzzTarget* const targets[] = {&kOnnxTarget, &kEngineTarget, &kCacheTarget, &kOptionsTarget,
                                              &kFlagsTarget};
  return targets;
}

void check_message(std::string_view refusal) {
  for (const std::string_view blame : {"internal error in Kiln", "report this", "invalid graph at node"}) {
    if (refusal.find(blame) != std::string_view::npos) throw Finding(std::string(refusal));
  }
}

bool accepts(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::Internal) throw Finding(error.what());
    check_message(error.what());
    return false;
  }
}

bool is_ok(int32_t status) {
  if (status == KILN_OK) return true;
  if (status == KILN_INTERNAL_ERROR || *kiln_last_error() == '\0') throw Finding(kiln_last_error());
  check_message(kiln_last_error());
  return false;
}

const std::string& scratch_folder() {
  static const struct Folder {
    std::string path = (std::filesystem::temp_directory_path() / "kiln-fuzz-XXXXXX").string();
    Folder() {
      if (!mkdtemp(path.data())) throw std::runtime_error("cannot make " + path);
    }
    ~Folder() {
      std::error_code ignored;
      std::filesystem::remove_all(path, ignored);
    }
  } folder;
  return folder.path;
}

}  // namespace kiln::fuzz
