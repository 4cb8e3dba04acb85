#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// All that differs between operating systems. Text is UTF-8.
namespace kiln {

#ifdef _WIN32
inline constexpr bool kWindows = true;
#else
inline constexpr bool kWindows = false;
#endif

std::string environment_variable(const char* name);  // empty if it is not set

// The library or program that holds Kiln.
std::string own_binary_path();
// Lets its threads run their last instructions after the host has let go of it.
void keep_own_binary_loaded();
// Where this user's programs keep their caches; empty if there is no such place.
std::string user_cache_folder();

// A bare name is looked for among the system's libraries. On failure, gives null and sets `reason`.
void* open_library(const std::string& name_or_path, std::string& reason);
void* find_symbol(void* library, const char* name);

// Maps a whole file for reading. On failure, sets `reason`.
std::string_view map_file(const std::string& path, std::string& reason);
void unmap_file(std::string_view mapping);
// Takes part of such a mapping out of the process's memory, until it is read again.
void drop_mapped_pages(std::string_view part);

int64_t process_id();
int usable_cores();
void lower_thread_priority();  // of the calling thread, for good

}  // namespace kiln
