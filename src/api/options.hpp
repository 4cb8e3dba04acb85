#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/options.hpp"

namespace kiln {

struct ArenaOptions {
  bool grow_by_powers_of_two = true;  // otherwise by what is requested
  int64_t first_region_bytes = int64_t{1} << 20;
  int64_t first_growth_bytes = int64_t{2} << 20;
  int64_t largest_power_of_two_bytes = int64_t{1} << 30;
  int64_t limit_bytes = std::numeric_limits<int64_t>::max();

  bool operator==(const ArenaOptions&) const = default;
};

// All that an app can set on a session.
struct Options {
  EngineOptions engine;
  ArenaOptions arena;
  std::optional<int> device_id;
  std::string tag;
  std::vector<std::string> excluded_op_types;
  uintptr_t aux_stream_array = 0;  // the address of `engine.max_aux_streams` handles
  bool high_priority = false;
  bool profile = false;
  bool verbose = false;
  bool dump = false;
  bool ep_context = false;
  std::vector<std::string> warnings;  // about values that were ignored
};

using KeyValues = std::vector<std::pair<std::string, std::string>>;

// These throw InvalidArgument for an unknown key or a bad value. They call no driver function.
Options parse_options(const KeyValues& entries);
ArenaOptions parse_arena_options(const KeyValues& entries);  // reads only the keys that start with "arena."

// Every option, as Markdown tables.
std::string options_reference();

}  // namespace kiln
