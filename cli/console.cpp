#include "console.hpp"

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <ctime>
#include <mutex>

#include "base/files.hpp"
#include "base/platform.hpp"
#include "base/stopwatch.hpp"
#include "terminal.hpp"

namespace kiln::cli {
namespace {

std::atomic<bool> is_verbose;
std::mutex console;

}  // namespace

void set_verbose(bool verbose) { is_verbose = verbose; }

void print(std::string_view text) { write_text(stdout, text); }

void say(Level level, std::string_view message) {
  if (level == Level::Verbose && !is_verbose) return;
  const std::lock_guard lock(console);
  const std::time_t now = std::time(nullptr);
  std::array<char, 32> time{};
  std::strftime(time.data(), time.size(), "%m/%d/%Y-%H:%M:%S", std::localtime(&now));
  write_text(level == Level::Info ? stdout : stderr,
             format("[{}] [{}] {}\n", time.data(), static_cast<char>(level), message));
}

Progress::Progress(std::string work)
    : teller_([work = std::move(work)](const std::stop_token& stop) {
        const Stopwatch watch;
        std::mutex mutex;
        std::condition_variable_any woken;
        std::unique_lock lock(mutex);
        while (!woken.wait_for(lock, stop, std::chrono::seconds(2), [&] { return stop.stop_requested(); }))
          write_text(stderr, format("{} ... {:.0f} s\n", work, watch.milliseconds() / 1000));
      }) {}

std::string mebibytes(int64_t bytes) { return format("{:.3f} MiB", static_cast<double>(bytes) / (1 << 20)); }

void save_text(const std::string& path, std::string_view text) {
  save_file(path, [&](const ByteSink& sink) { sink(text); });
}

bool is_simulated() { return !environment_variable("KILN_SIMULATE").empty(); }

void check(kiln_status status) {
  if (status != KILN_OK) throw Error(ErrorKind::InvalidArgument, kiln_last_error());
}

}  // namespace kiln::cli
