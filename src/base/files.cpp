#include "base/files.hpp"

#include <atomic>
#include <chrono>
#include <filesystem>
#include <fstream>

#include "base/format.hpp"
#include "base/platform.hpp"

namespace kiln {
namespace {

namespace fs = std::filesystem;

fs::path native(std::string_view path) { return std::u8string(path.begin(), path.end()); }

std::string utf8(const fs::path& path) {
  const std::u8string text = path.u8string();
  return {text.begin(), text.end()};
}

std::optional<FileInfo> info_of(const fs::path& path) {
  std::error_code size_error;
  std::error_code time_error;
  const auto bytes = fs::file_size(path, size_error);
  const auto modified = fs::last_write_time(path, time_error);
  if (size_error || time_error) return std::nullopt;
  const auto age = std::chrono::duration_cast<std::chrono::seconds>(fs::file_time_type::clock::now() - modified);
  return FileInfo{utf8(path.filename()), static_cast<int64_t>(bytes), age.count(), modified.time_since_epoch().count()};
}

bool write_and_close(std::fstream& file, std::string_view content) {
  file.write(content.data(), static_cast<std::streamsize>(content.size()));
  file.close();
  return !file.fail();
}

}  // namespace

std::string folder_of(const std::string& path) { return utf8(native(path).parent_path()); }

std::string path_in(const std::string& folder, std::string_view name) { return utf8(native(folder) / native(name)); }

std::optional<std::string> read_file(const std::string& path) {
  std::error_code error;
  if (!fs::is_regular_file(native(path), error)) return std::nullopt;
  std::ifstream file(native(path), std::ios::binary | std::ios::ate);
  const std::streamoff bytes = file.tellg();
  if (bytes < 0) return std::nullopt;
  std::string content(static_cast<size_t>(bytes), '\0');
  if (!file.seekg(0).read(content.data(), bytes)) return std::nullopt;
  return content;
}

bool write_file_atomically(const std::string& path, std::string_view content) {
  static std::atomic<int64_t> count;
  // Processes in different containers may share a folder and an id.
  const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
  const fs::path temporary = native(format("{}.{}-{}-{}.tmp", path, process_id(), count++, now));
  std::error_code error;
  fs::create_directories(temporary.parent_path(), error);
  std::fstream file(temporary, std::ios::binary | std::ios::out);
  if (write_and_close(file, content)) {
    fs::rename(temporary, native(path), error);
    if (!error) return true;
  }
  fs::remove(temporary, error);
  return false;
}

bool replace_end_of_file(const std::string& path, int64_t dropped_bytes, std::string_view content) {
  std::fstream file(native(path), std::ios::binary | std::ios::in | std::ios::out);
  file.seekp(-dropped_bytes, std::ios::end);
  return write_and_close(file, content);
}

std::optional<FileInfo> file_info(const std::string& path) { return info_of(native(path)); }

std::vector<FileInfo> list_files(const std::string& folder) {
  std::vector<FileInfo> files;
  std::error_code error;
  for (fs::directory_iterator entry(native(folder), error), end; !error && entry != end; entry.increment(error)) {
    if (auto info = info_of(entry->path())) files.push_back(std::move(*info));
  }
  return files;
}

void touch_file(const std::string& path) {
  std::error_code ignored;
  fs::last_write_time(native(path), fs::file_time_type::clock::now(), ignored);
}

void remove_file(const std::string& path) {
  std::error_code ignored;
  fs::remove(native(path), ignored);
}

}  // namespace kiln
