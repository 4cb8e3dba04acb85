#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "base/log.hpp"
#include "provider/ort.hpp"

namespace kiln::provider {

// Carries messages to a session's log. ONNX Runtime may destroy its logger before the provider, while background work
// still speaks; so messages are kept, and handed over only from inside a call of the session's.
class SessionLog {
 public:
  SessionLog(const OrtLogger* destination, bool verbose);

  const Logger& logger() const { return logger_; }
  void flush() noexcept;

 private:
  struct Backlog {
    std::mutex mutex;
    std::vector<std::pair<Severity, std::string>> messages;
    std::atomic<bool> has_messages = false;
  };

  const OrtLogger* destination_;
  OrtLoggingLevel threshold_;
  std::shared_ptr<Backlog> backlog_ = std::make_shared<Backlog>();
  Logger logger_;
};

void log_now(const OrtLogger* destination, OrtLoggingLevel level, const std::string& message);

}  // namespace kiln::provider
