#include "base/platform.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <thread>

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace kiln {

#ifdef _WIN32

namespace {

std::wstring widen(const std::string& text) {
  const int length = static_cast<int>(text.size());
  std::wstring wide(text.size(), L'\0');
  wide.resize(MultiByteToWideChar(CP_UTF8, 0, text.data(), length, wide.data(), length));
  return wide;
}

std::string narrow(const std::wstring& wide) {
  std::string text(3 * wide.size(), '\0');
  text.resize(WideCharToMultiByte(CP_UTF8, 0, wide.data(), static_cast<int>(wide.size()), text.data(),
                                  static_cast<int>(text.size()), nullptr, nullptr));
  return text;
}

constexpr DWORD kLongestText = 32768;

}  // namespace

std::string environment_variable(const char* name) {
  std::wstring value(kLongestText, L'\0');
  value.resize(GetEnvironmentVariableW(widen(name).c_str(), value.data(), kLongestText));
  return narrow(value);
}

std::string own_binary_path() {
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                     reinterpret_cast<LPCWSTR>(&own_binary_path), &module);
  std::wstring path(kLongestText, L'\0');
  path.resize(GetModuleFileNameW(module, path.data(), kLongestText));
  return narrow(path);
}

void keep_own_binary_loaded() {
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     reinterpret_cast<LPCWSTR>(&own_binary_path), &module);
}

std::string user_cache_folder() { return environment_variable("LOCALAPPDATA"); }

void* open_library(const std::string& name_or_path, std::string& reason) {
  const bool bare = name_or_path.find_first_of("/\\") == std::string::npos;
  HMODULE library = LoadLibraryExW(widen(name_or_path).c_str(), nullptr, bare ? LOAD_LIBRARY_SEARCH_SYSTEM32 : 0);
  if (!library) reason = name_or_path + ": Windows error " + std::to_string(GetLastError());
  return library;
}

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

std::string_view map_file(const std::string& path, std::string& reason) {
  HANDLE file = CreateFileW(widen(path).c_str(), GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, nullptr,
                            OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, nullptr);
  LARGE_INTEGER bytes{};
  const bool is_open = file != INVALID_HANDLE_VALUE && GetFileSizeEx(file, &bytes);
  HANDLE mapping = bytes.QuadPart > 0 ? CreateFileMappingW(file, nullptr, PAGE_READONLY, 0, 0, nullptr) : nullptr;
  const void* address = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0) : nullptr;
  if (!is_open || (bytes.QuadPart > 0 && !address))
    reason = std::system_category().message(static_cast<int>(GetLastError()));
  if (mapping) CloseHandle(mapping);
  if (file != INVALID_HANDLE_VALUE) CloseHandle(file);
  return {static_cast<const char*>(address), address ? static_cast<size_t>(bytes.QuadPart) : 0};
}

void unmap_file(std::string_view mapping) { UnmapViewOfFile(mapping.data()); }

// Unlocking pages that are not locked takes them out of the working set.
void drop_mapped_pages(std::string_view part) { VirtualUnlock(const_cast<char*>(part.data()), part.size()); }

int64_t process_id() { return GetCurrentProcessId(); }

int usable_cores() { return std::max(1, static_cast<int>(std::thread::hardware_concurrency())); }

void lower_thread_priority() { SetThreadPriority(GetCurrentThread(), THREAD_PRIORITY_BELOW_NORMAL); }

#else

namespace {

std::string resolve(const char* path) {
  char* resolved = realpath(path, nullptr);
  std::string text = resolved ? resolved : "";
  std::free(resolved);
  return text;
}

}  // namespace

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::string own_binary_path() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&own_binary_path), &info);
  // A program that was found through PATH is known here by its bare name.
  const bool has_folder = info.dli_fname && std::string(info.dli_fname).find('/') != std::string::npos;
  return resolve(has_folder ? info.dli_fname : "/proc/self/exe");
}

void keep_own_binary_loaded() {}  // the library is linked with -z nodelete

std::string user_cache_folder() {
  std::string folder = environment_variable("XDG_CACHE_HOME");
  if (folder.starts_with('/')) return folder;
  const std::string home = environment_variable("HOME");
  return home.empty() ? "" : home + "/.cache";
}

void* open_library(const std::string& name_or_path, std::string& reason) {
  void* library = dlopen(name_or_path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) reason = dlerror();
  return library;
}

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

std::string_view map_file(const std::string& path, std::string& reason) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat status{};
  std::string_view mapping;
  if (file < 0 || fstat(file, &status) != 0) {
    reason = std::generic_category().message(errno);
  } else if (!S_ISREG(status.st_mode)) {
    reason = S_ISDIR(status.st_mode) ? "it is a folder" : "it is not a plain file";
  } else if (const auto bytes = static_cast<size_t>(status.st_size); bytes > 0) {
    const void* address = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file, 0);
    if (address == MAP_FAILED) reason = std::generic_category().message(errno);
    if (address != MAP_FAILED) mapping = {static_cast<const char*>(address), bytes};
  }
  if (file >= 0) close(file);
  return mapping;
}

void unmap_file(std::string_view mapping) { munmap(const_cast<char*>(mapping.data()), mapping.size()); }

void drop_mapped_pages(std::string_view part) {
  const size_t lead = reinterpret_cast<uintptr_t>(part.data()) % static_cast<size_t>(sysconf(_SC_PAGESIZE));
  madvise(const_cast<char*>(part.data()) - lead, part.size() + lead, MADV_DONTNEED);
}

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

#endif

}  // namespace kiln
