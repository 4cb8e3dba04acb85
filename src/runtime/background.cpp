#include "runtime/background.hpp"

#include <chrono>
#include <cstdlib>

#include "base/platform.hpp"
#include "cuda/context.hpp"

namespace kiln {
namespace {

std::atomic<int> exit_delays;
std::atomic<bool> process_exiting;

void wait_for_threads() {
  process_exiting = true;
  if (kWindows) return;  // it has ended all other threads by now
  constexpr int kLongestWaitMs = 10000;
  for (int waited = 0; exit_delays > 0 && waited < kLongestWaitMs; ++waited) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

ExitDelay::ExitDelay() {
  static std::once_flag once;
  std::call_once(once, install_handler);
  ++exit_delays;
}

ExitDelay::~ExitDelay() { --exit_delays; }

bool ExitDelay::exiting() { return process_exiting; }

void ExitDelay::install_handler() { std::atexit(wait_for_threads); }

void Background::post(std::function<void()> job) {
  const std::lock_guard lock(mutex_);
  if (stopping_) return;
  if (!busy_) {
    // Detached, since a process may end with the engine alive, and then nobody would join the thread.
    std::thread([this] { work(); }).detach();
    busy_ = true;
  }
  jobs_.push_back(std::move(job));
}

bool Background::wait_until_idle(int64_t timeout_ms) {
  std::unique_lock lock(mutex_);
  const auto idle = [&] { return !busy_; };
  if (timeout_ms >= 0) return became_idle_.wait_for(lock, std::chrono::milliseconds(timeout_ms), idle);
  became_idle_.wait(lock, idle);
  return true;
}

void Background::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  became_idle_.wait(lock, [&] { return !busy_; });
}

void Background::throw_if_cancelled() const {
  if (stopping_ || ExitDelay::exiting()) throw Cancelled{};
}

void Background::work() {
  lower_thread_priority();
  const ExitDelay delay;
  std::unique_lock lock(mutex_);
  while (!jobs_.empty()) {
    const std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    try {
      throw_if_cancelled();
      const ContextScope scope(context_);
      const RelaxedCaptureScope relaxed;
      job();
    } catch (const Cancelled&) {  // NOLINT(bugprone-empty-catch): nobody waits for the result
    } catch (const std::exception& error) {
      logger_.log(Severity::Warning, "Background work failed, and the plan in use stays: {}", error.what());
    }
    lock.lock();
  }
  busy_ = false;
  became_idle_.notify_all();
}

}  // namespace kiln
