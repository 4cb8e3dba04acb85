#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "base/format.hpp"

namespace kiln {

enum class ErrorKind : uint8_t {
  InvalidArgument,  // the caller's options, model or inputs are wrong
  Unsupported,      // valid, but not something that Kiln runs
  OutOfMemory,
  Driver,    // the CUDA driver reported a failure
  Internal,  // a bug in Kiln
};

class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

[[noreturn]] void throw_error(ErrorKind kind, fmt::string_view pattern, fmt::format_args args);
[[noreturn]] void throw_broken_invariant(const char* condition, const char* file, int line);

template <typename... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> pattern, Args&&... args) {
  throw_error(kind, pattern.get(), fmt::make_format_args(args...));
}

}  // namespace kiln

// Throws where assert would abort: Kiln lives in someone else's process.
#define KILN_ASSERT(condition) \
  ((condition) ? static_cast<void>(0) : ::kiln::throw_broken_invariant(#condition, __FILE__, __LINE__))
