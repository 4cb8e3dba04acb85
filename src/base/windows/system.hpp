#pragma once

#define WIN32_LEAN_AND_MEAN
#ifndef NOMINMAX
#define NOMINMAX
#endif
#include <windows.h>

#include <memory>
#include <string>

namespace kiln {

// Owns what a call of the system gave, which `Release` takes back. Null is nothing.
template <auto Release>
struct Releaser {
  template <typename T>
  void operator()(T* object) const {
    const DWORD error = GetLastError();
    Release(object);
    SetLastError(error);
  }
};
using OwnedHandle = std::unique_ptr<void, Releaser<&CloseHandle>>;
using LocalMemory = std::unique_ptr<void, Releaser<&LocalFree>>;

inline OwnedHandle open_handle(const std::wstring& path, DWORD access, DWORD sharing, DWORD flags) {
  const HANDLE handle = CreateFileW(path.c_str(), access, sharing, nullptr, OPEN_EXISTING, flags, nullptr);
  return OwnedHandle(handle == INVALID_HANDLE_VALUE ? nullptr : handle);
}

// For the calls that fill a buffer and give the text's length, or something larger if it does not fit.
template <typename Call>
std::wstring ask_text(Call call) {
  std::wstring text(MAX_PATH, L'\0');
  for (;;) {
    const size_t length = call(text.data(), static_cast<DWORD>(text.size()));
    if (length < text.size()) return text.erase(length);
    text.resize(2 * length);
  }
}

// A bare name stands for the file in System32.
std::string library_path(const std::string& name_or_path);

// A descriptor that lets in only the user of this process. Null on failure.
LocalMemory private_descriptor();
// See OpenFile::why_not_trusted.
std::string why_not_trusted(HANDLE file);

}  // namespace kiln
