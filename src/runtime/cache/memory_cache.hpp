#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "base/hash.hpp"

namespace kiln {

// Entries of the cache that an app saves and loads itself. An entry's key covers all that it depends on, so one that
// does not suit is never found. Threads may share it.
class MemoryCache {
 public:
  std::optional<std::string> load(Fingerprint key) const;
  void store(Fingerprint key, std::string_view content,
             int64_t most_bytes = INT64_MAX);  // adds nothing beyond that size
  void clear();
  // From then on, `store` does nothing.
  void freeze() { is_frozen_ = true; }
  bool is_frozen() const { return is_frozen_; }

  std::string serialize() const;
  // Adds the entries of a serialised cache. Gives false, having added none, for anything else.
  [[nodiscard]] bool merge(std::string_view serialized);

 private:
  mutable std::mutex mutex_;
  std::map<Fingerprint, std::string> entries_;
  int64_t bytes_ = 0;
  std::atomic<bool> is_frozen_ = false;
};

}  // namespace kiln
