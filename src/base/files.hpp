#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Paths are UTF-8. Nothing here throws for a file that is missing or refused.
namespace kiln {

struct FileInfo {
  std::string name;  // without its folder
  int64_t bytes = 0;
  int64_t age_seconds = 0;
  int64_t modified = 0;  // in the file system's own ticks
};

std::string folder_of(const std::string& path);
std::string path_in(const std::string& folder, std::string_view name);

std::optional<std::string> read_file(const std::string& path);

// Makes the folder if need be. A reader sees the old content or the new, even if the process is killed; then a file
// named after `path`, with more at the end, may stay behind.
[[nodiscard]] bool write_file_atomically(const std::string& path, std::string_view content);
// Replaces the last `dropped_bytes` of a file by `content`.
[[nodiscard]] bool replace_end_of_file(const std::string& path, int64_t dropped_bytes, std::string_view content);

std::optional<FileInfo> file_info(const std::string& path);
std::vector<FileInfo> list_files(const std::string& folder);
void touch_file(const std::string& path);
void remove_file(const std::string& path);

}  // namespace kiln
