#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "mutating.hpp"

namespace kiln::fuzz {

// Kiln gave a wrong result, or blamed itself for bad input. Crashes and stalls are for the fuzzer itself to see.
struct Finding : std::runtime_error {
  using runtime_error::runtime_error;
};

struct FuzzTarget {
  std::string_view name;
  // Gives whether Kiln accepted the input.
  bool (*run)(std::string_view input);
  // A sound input, from which to start where there are no seeds.
  std::string (*sample)();
  // `other` is another input to take parts from, or empty.
  std::string (*mutate)(std::string input, std::string_view other, Random& random);
};

extern const FuzzTarget kOnnxTarget, kEngineTarget, kCacheTarget, kOptionsTarget, kFlagsTarget;
std::span<const FuzzTarget* const> all_targets();

// These give false for a refusal, and throw a Finding for an internal error or one that gives no cause.
bool accepts(const std::function<void()>& action);
bool is_ok(int32_t status);
void check_message(std::string_view refusal);

// Private to this process, and removed when it ends.
const std::string& scratch_folder();

}  // namespace kiln::fuzz
