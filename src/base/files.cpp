#include "base/files.hpp"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <filesystem>
#include <fstream>

#include "base/error.hpp"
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

bool is_inside(const fs::path& path, const fs::path& folder) {
  return !folder.empty() && std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first == folder.end();
}

}  // namespace

std::string folder_of(const std::string& path) { return utf8(native(path).parent_path()); }

std::string path_in(const std::string& folder, std::string_view name) { return utf8(native(folder) / native(name)); }

std::string name_in_folder(const std::string& path) { return utf8(native(path).filename()); }

bool is_same_file(const std::string& a, const std::string& b) {
  std::error_code error;
  return fs::equivalent(native(a), native(b), error);
}

std::string path_beside_model(const std::string& model_path, const std::string& relative) {
  const auto refuse = [&](std::string_view how) {
    fail(ErrorKind::InvalidArgument, "the model names the file '{}', which {}; put it in the model's folder", relative,
         how);
  };
  // Judged alike on every system, since models move between them.
  std::string portable = relative;
  std::ranges::replace(portable, '\\', '/');
  if (portable.empty() || portable.find('\0') != std::string::npos) refuse("is not a path");
  if (portable[0] == '/' || portable.find(':') == 1) refuse("is an absolute path");
  const fs::path inner = native(portable).lexically_normal();
  if (*inner.begin() == "..") refuse("is outside its folder");

  std::error_code error;
  const fs::path folder = fs::absolute(native(model_path), error).parent_path();
  const fs::path real = fs::canonical(folder / inner, error);
  if (error) fail(ErrorKind::InvalidArgument, "cannot read {}: {}", utf8(folder / inner), error.message());
  if (!is_inside(real, fs::canonical(folder, error)) &&
      !is_inside(real, fs::canonical(native(model_path), error).parent_path())) {
    refuse("is a link that leads out of its folder");
  }
  return utf8(real);
}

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
  try {
    save_file(path, [&](const ByteSink& sink) { sink(content); });
    return true;
  } catch (const Error&) {
    return false;
  }
}

void save_file(const std::string& path, const std::function<void(const ByteSink&)>& produce) {
  const auto refuse = [&](const std::string& reason) {
    fail(ErrorKind::InvalidArgument, "cannot write {}: {}", path, reason);
  };
  std::error_code error;
  if (fs::exists(native(path), error) && !fs::is_regular_file(native(path), error)) refuse("it is not a plain file");

  static std::atomic<int64_t> count;
  // Processes in different containers may share a folder and an id.
  const auto now = std::chrono::steady_clock::now().time_since_epoch().count();
  const fs::path temporary = native(format("{}.{}-{}-{}.tmp", path, process_id(), count++, now));
  fs::create_directories(temporary.parent_path(), error);
  try {
    std::fstream file(temporary, std::ios::binary | std::ios::out);
    const auto check = [&] {
      if (file.fail()) refuse(std::generic_category().message(errno));
    };
    check();
    produce([&](std::string_view piece) {
      file.write(piece.data(), static_cast<std::streamsize>(piece.size()));
      check();
    });
    file.close();
    check();
    fs::rename(temporary, native(path), error);
    if (error) refuse(error.message());
  } catch (...) {
    fs::remove(temporary, error);
    throw;
  }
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
