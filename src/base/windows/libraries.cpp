#include "base/files.hpp"
#include "base/platform.hpp"
#include "base/windows/system.hpp"

namespace kiln {
namespace {

HMODULE own_module(DWORD flags) {
  HMODULE own = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | flags, reinterpret_cast<LPCWSTR>(&own_module), &own);
  return own;
}

bool is_bare(const std::string& name) { return name_in_folder(name) == name; }

}  // namespace

std::string own_binary_path() {
  const HMODULE own = own_module(GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT);
  return from_system_text(ask_text([&](wchar_t* room, DWORD size) { return GetModuleFileNameW(own, room, size); }));
}

void keep_own_binary_loaded() { own_module(GET_MODULE_HANDLE_EX_FLAG_PIN); }

// A bare name would also match a namesake that the process has loaded from anywhere else.
std::string library_path(const std::string& name_or_path) {
  return is_bare(name_or_path) ? path_in(from_system_text(ask_text(GetSystemDirectoryW)), name_or_path) : name_or_path;
}

void* open_library(const std::string& name_or_path, std::string& reason) {
  // The default folders are the program's, those that it has added, and System32.
  const DWORD search = is_bare(name_or_path) ? LOAD_LIBRARY_SEARCH_SYSTEM32
                                             : LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS;
  const std::string path = library_path(name_or_path);
  DWORD mode = 0;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);  // A damaged file would bring up a message box.
  const HMODULE library = LoadLibraryExW(system_path(path).c_str(), nullptr, search);
  if (!library) {
    const bool lacks_module = GetLastError() == ERROR_MOD_NOT_FOUND;
    const std::string error = last_system_error();
    reason =
        path + ": " +
        (lacks_module && file_info(path) ? "a DLL that it needs is not beside it, beside the program or in System32"
                                         : error);
  }
  SetThreadErrorMode(mode, nullptr);
  return library;
}

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

}  // namespace kiln
