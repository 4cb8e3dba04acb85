#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "base/format.hpp"

namespace kiln {

enum class Severity : uint8_t { Verbose, Info, Warning, Error };

// Sends messages to the host's log. Cheap to copy; a default one drops everything.
class Logger {
 public:
  using Sink = std::function<void(Severity, const std::string&)>;

  Logger() = default;
  Logger(Sink sink, Severity threshold) : sink_(std::move(sink)), threshold_(threshold) {}

  bool enabled(Severity severity) const { return sink_ && severity >= threshold_; }

  template <typename... Args>
  void log(Severity severity, fmt::format_string<Args...> pattern, Args&&... args) const {
    if (enabled(severity)) sink_(severity, kiln::vformat(pattern.get(), fmt::make_format_args(args...)));
  }

 private:
  Sink sink_;
  Severity threshold_ = Severity::Warning;
};

}  // namespace kiln
