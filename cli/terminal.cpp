#include "terminal.hpp"

#ifdef _WIN32
#include <io.h>

#include "base/platform.hpp"
#include "base/windows/system.hpp"
#endif

namespace kiln::cli {

void write_text(std::FILE* stream, std::string_view text) {
#ifdef _WIN32
  const auto console = reinterpret_cast<HANDLE>(_get_osfhandle(_fileno(stream)));
  if (DWORD ignored = 0; GetConsoleMode(console, &ignored)) {
    const std::wstring wide = to_system_text(std::string(text));
    WriteConsoleW(console, wide.data(), static_cast<DWORD>(wide.size()), &ignored, nullptr);
    return;
  }
#endif
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

}  // namespace kiln::cli
