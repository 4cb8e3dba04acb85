#include "provider/session_log.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace kiln::provider {

static_assert(static_cast<int>(Severity::Verbose) == ORT_LOGGING_LEVEL_VERBOSE &&
              static_cast<int>(Severity::Error) == ORT_LOGGING_LEVEL_ERROR);

void log_now(const OrtLogger* destination, OrtLoggingLevel level, const std::string& message) {
  if (destination == nullptr) return;
  const std::string shown = printable_lines(message);
  ort().ReleaseStatus(ort().Logger_LogMessage(destination, level, shown.c_str(), ORT_TSTR("kiln"), 0, "Kiln"));
}

SessionLog::SessionLog(const OrtLogger* destination, bool verbose)
    : destination_(destination), threshold_(ask<OrtLoggingLevel>(ort().Logger_GetLoggingSeverityLevel, destination)) {
  const auto keep = [backlog = backlog_](Severity severity, const std::string& message) {
    const std::scoped_lock lock(backlog->mutex);
    backlog->messages.emplace_back(severity, message);
    backlog->has_messages = true;
  };
  if (verbose || threshold_ <= ORT_LOGGING_LEVEL_ERROR) {
    logger_ = Logger(keep, verbose ? Severity::Verbose : static_cast<Severity>(threshold_));
  }
}

void SessionLog::flush() noexcept {
  if (!backlog_->has_messages) return;
  ignoring_errors([&] {
    std::unique_lock lock(backlog_->mutex);
    const auto messages = std::exchange(backlog_->messages, {});
    backlog_->has_messages = false;
    lock.unlock();
    for (const auto& [severity, message] : messages) {
      log_now(destination_, std::max(threshold_, static_cast<OrtLoggingLevel>(severity)), message);
    }
  });
}

}  // namespace kiln::provider
