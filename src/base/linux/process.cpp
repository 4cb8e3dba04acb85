#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <thread>

#include "base/lifetime.hpp"
#include "base/platform.hpp"

namespace kiln {

SystemText to_system_text(const std::string& text) { return text; }

std::string from_system_text(const SystemText& text) { return text; }

std::string last_system_error() { return std::generic_category().message(errno); }

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::string user_cache_folder() {
  std::string folder = environment_variable("XDG_CACHE_HOME");
  if (folder.starts_with('/')) return folder;
  const std::string home = environment_variable("HOME");
  return home.empty() ? "" : home + "/.cache";
}

bool is_process_ending() { return false; }

int64_t process_id() { return getpid(); }

int usable_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

void lower_thread_priority() {
  constexpr int kNiceness = 10;
  setpriority(PRIO_PROCESS, static_cast<id_t>(syscall(SYS_gettid)), kNiceness);
}

}  // namespace kiln
