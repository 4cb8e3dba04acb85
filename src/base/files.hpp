#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Paths are UTF-8. A file that is missing or refused throws only where that is stated.
namespace kiln {

struct FileInfo {
  std::string name;  // without its folder
  int64_t bytes = 0;
  int64_t age_seconds = 0;
  int64_t modified = 0;  // in nanoseconds since 1970
};

bool is_absolute_path(const std::string& path);
std::string absolute_path(const std::string& path);
std::string folder_of(const std::string& path);
std::string path_in(const std::string& folder, std::string_view name);
std::string name_in_folder(const std::string& path);
bool is_same_file(const std::string& a, const std::string& b);
// The file that a model names by a relative path. Throws if that leads out of the model's folder. A link may also lead
// to where the model itself is stored, as in a Hugging Face cache.
std::string path_beside_model(const std::string& model_path, const std::string& relative);

std::optional<std::string> read_file(const std::string& path);

// Makes the folder if need be. A reader sees the old content or the new, even if the process is killed; then a file
// named after `path`, with more at the end, may stay behind.
[[nodiscard]] bool write_file_atomically(const std::string& path, std::string_view content);
// The same for content that `produce` passes to the sink in pieces. Throws the reason for a failure.
using ByteSink = std::function<void(std::string_view)>;
void save_file(const std::string& path, const std::function<void(const ByteSink&)>& produce);
// Replaces the last `dropped_bytes` of a file by `content`.
[[nodiscard]] bool replace_end_of_file(const std::string& path, int64_t dropped_bytes, std::string_view content);

// For files whose content will be run. Others can neither read nor change what these make.
// Makes the folder if need be. Gives what is wrong with it, such as "belongs to another user", or nothing.
std::string prepare_private_folder(const std::string& folder);
[[nodiscard]] bool write_private_file(const std::string& path, std::string_view content);  // atomically
// A file that another user could have written counts as missing.
std::optional<std::string> read_trusted_file(const std::string& path);

std::optional<FileInfo> file_info(const std::string& path);
std::vector<FileInfo> list_files(const std::string& folder);
void touch_file(const std::string& path);
void remove_file(const std::string& path);

}  // namespace kiln
