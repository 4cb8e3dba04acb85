#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "base/log.hpp"
#include "cuda/driver.hpp"

namespace kiln {

// Makes the end of the process wait for one of Kiln's own threads, so that the driver is not torn down beneath it.
class ExitDelay {
 public:
  ExitDelay();
  ~ExitDelay();
  ExitDelay(const ExitDelay&) = delete;
  ExitDelay& operator=(const ExitDelay&) = delete;

  // Once this is true, the thread must not start anything more.
  static bool exiting();
  // Exit handlers run in reverse order. Call this when the driver may have added one.
  static void install_handler();
};

// Unwinds a job whose result is no longer wanted.
struct Cancelled {};

// Runs jobs one after another on a thread of low priority, which lives only while there are any.
class Background {
 public:
  Background(CUcontext context, Logger logger) : context_(context), logger_(std::move(logger)) {}
  ~Background() { stop(); }

  void post(std::function<void()> job);      // a job that throws is logged
  bool wait_until_idle(int64_t timeout_ms);  // without limit if that is negative
  void stop();                               // drops waiting jobs, and waits for the running one to notice
  void throw_if_cancelled() const;

 private:
  void work();

  CUcontext context_;
  Logger logger_;
  std::mutex mutex_;
  std::condition_variable became_idle_;
  std::deque<std::function<void()>> jobs_;
  bool busy_ = false;
  std::atomic<bool> stopping_ = false;
};

}  // namespace kiln
