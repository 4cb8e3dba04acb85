#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/hash.hpp"
#include "base/log.hpp"

namespace kiln {

// A folder of entries, one file each, that threads and processes may share. It never fails: what cannot be read counts
// as missing, and what cannot be written is dropped, with one warning.
class DiskCache {
 public:
  // An empty folder turns it off. The least recently used entries go when there are more than `most_bytes`.
  DiskCache(std::string folder, int64_t most_bytes, Logger logger);

  static std::string default_folder();

  bool enabled() const { return !folder_.empty(); }
  std::optional<std::string> load(Fingerprint key);
  void store(Fingerprint key, std::string_view content);

 private:
  std::string path_of(Fingerprint key) const;
  void shrink() const;
  void warn_once(std::string_view problem);

  std::string folder_;
  int64_t most_bytes_;
  Logger logger_;
  std::atomic<int64_t> bytes_until_shrink_ = 0;
  std::atomic<bool> warned_ = false;
};

}  // namespace kiln
