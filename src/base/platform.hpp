#pragma once

#include <cstdint>
#include <string>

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

int64_t process_id();
int usable_cores();
void lower_thread_priority();  // of the calling thread, for good

}  // namespace kiln
