// The system's loader takes an empty or relative entry of LD_LIBRARY_PATH or of a library's RUNPATH from the working
// directory, and has no flag against that. So Kiln first looks where the loader would.
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "base/file_system.hpp"
#include "base/files.hpp"
#include "base/platform.hpp"

namespace kiln {
namespace {

using Folders = std::vector<std::string>;

link_map* own_entry() {
  Dl_info info{};
  void* entry = nullptr;
  dladdr1(reinterpret_cast<void*>(&own_entry), &info, &entry, RTLD_DL_LINKMAP);
  return static_cast<link_map*>(entry);
}

// The host may name the library by a relative path, and change its working directory afterwards.
[[maybe_unused]] const bool kPathIsSettledAtLoad = !own_binary_path().empty();

// All but those of the loader's cache, which only root can change.
Folders searched_folders() {
  Dl_serinfo sizes{};
  if (dlinfo(own_entry(), RTLD_DI_SERINFOSIZE, &sizes) != 0) return {};
  std::vector<Dl_serinfo> room(sizes.dls_size / sizeof sizes + 1, sizes);
  if (dlinfo(own_entry(), RTLD_DI_SERINFO, room.data()) != 0) return {};
  Folders folders;
  for (const Dl_serpath& entry : std::span(&room[0].dls_serpath[0], sizes.dls_cnt))
    folders.emplace_back(entry.dls_name);
  return folders;
}

template <typename T>
std::optional<T> item_at(std::string_view file, uint64_t offset) {
  if (offset > file.size() || file.size() - offset < sizeof(T)) return std::nullopt;
  T item;
  std::memcpy(&item, file.data() + offset, sizeof item);
  return item;
}

// The texts of a library's dynamic section that have one of two tags. None for a file that the loader will refuse.
std::vector<std::string> dynamic_texts(std::string_view file, int64_t tag, int64_t other_tag) {
  const auto header = item_at<Elf64_Ehdr>(file, 0);
  if (!header || !file.starts_with(ELFMAG) || header->e_ident[EI_CLASS] != ELFCLASS64) return {};
  std::vector<Elf64_Phdr> segments;
  for (uint64_t number = 0; number < header->e_phnum; ++number)
    segments.push_back(item_at<Elf64_Phdr>(file, header->e_phoff + number * sizeof(Elf64_Phdr)).value_or(Elf64_Phdr{}));
  const auto dynamic = std::ranges::find(segments, uint32_t{PT_DYNAMIC}, &Elf64_Phdr::p_type);
  if (dynamic == segments.end()) return {};

  uint64_t table = file.size();
  std::vector<uint64_t> starts;
  for (uint64_t offset = dynamic->p_offset;; offset += sizeof(Elf64_Dyn)) {
    const auto entry = item_at<Elf64_Dyn>(file, offset);
    if (!entry || entry->d_tag == DT_NULL) break;
    if (entry->d_tag == tag || entry->d_tag == other_tag) starts.push_back(entry->d_un.d_val);
    if (entry->d_tag != DT_STRTAB) continue;
    for (const Elf64_Phdr& segment : segments) {
      const uint64_t distance = entry->d_un.d_ptr - segment.p_vaddr;
      if (segment.p_type == PT_LOAD && distance < segment.p_filesz) table = segment.p_offset + distance;
    }
  }
  std::vector<std::string> texts;
  for (const uint64_t start : starts) {
    const std::string_view rest = file.substr(std::min<uint64_t>(table + start, file.size()));
    texts.emplace_back(rest.substr(0, rest.find('\0')));
  }
  return texts;
}

std::string with_origin(std::string text, const std::string& library) {
  for (const std::string_view token : {"$ORIGIN", "${ORIGIN}"}) {
    if (text.starts_with(token)) text.replace(0, token.size(), folder_of(library));
  }
  return text;
}

// The loader also tries folders below, named after features of the processor.
std::optional<std::string> find_below(const std::string& folder, const std::string& name, int depth = 4) {
  if (std::string path = path_in(folder, name); file_info(path)) return path;
  if (depth == 0 || !status_of_path(folder)) return std::nullopt;
  for (const char* below : {"glibc-hwcaps", "x86-64-v2", "x86-64-v3", "x86-64-v4", "tls", "haswell", "xeon_phi",
                            "avx512_1", "x86_64", "aarch64", "atomics"}) {
    if (auto path = find_below(path_in(folder, below), name, depth - 1)) return path;
  }
  return std::nullopt;
}

bool is_loaded(const std::string& name) {
  void* const library = dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (library) dlclose(library);
  return library != nullptr;
}

// Throws if loading `name` might take it, or anything that it needs, from the working directory.
void check_search(const std::string& name, Folders folders, std::vector<std::string>& checked) {
  if (std::ranges::count(checked, name) > 0 || is_loaded(name)) return;
  checked.push_back(name);
  std::vector<std::string> copies;
  if (name.find('/') != std::string::npos) {
    copies.push_back(name);
  } else {
    for (const std::string& folder : folders) {
      if (auto copy = find_below(folder, name)) copies.push_back(std::move(*copy));
    }
  }
  const auto proper = std::ranges::find_if(copies, is_absolute_path);
  for (const std::string& copy : copies) {
    if (!is_absolute_path(copy) && (proper == copies.end() || !is_same_file(copy, *proper))) {
      fail(ErrorKind::InvalidArgument,
           "{} might be taken from the working directory, as {}; remove empty and relative entries from "
           "LD_LIBRARY_PATH and from the RUNPATH of what needs it",
           name, copy);
    }
  }
  if (proper == copies.end()) return;

  const Bytes file = Bytes::of_file(*proper);
  Folders own;
  for (const std::string& list : dynamic_texts(file.view(), DT_RUNPATH, DT_RPATH)) {
    for (size_t start = 0, end = 0; start <= list.size() && !list.empty(); start = end + 1) {
      end = std::min(list.find(':', start), list.size());
      own.push_back(start == end ? "." : with_origin(list.substr(start, end - start), *proper));
    }
  }
  folders.insert(folders.begin(), own.begin(), own.end());
  for (const std::string& needed : dynamic_texts(file.view(), DT_NEEDED, DT_FILTER))
    check_search(with_origin(needed, *proper), folders, checked);
}

}  // namespace

std::string own_binary_path() {
  // The loader has no name for the program itself.
  static const auto* const path =
      new std::string(real_path(*own_entry()->l_name != '\0' ? own_entry()->l_name : "/proc/self/exe").value_or(""));
  return *path;
}

void keep_own_binary_loaded() {}  // the library is linked with -z nodelete

void* open_library(const std::string& name_or_path, std::string& reason) {
  const std::string name = name_or_path.find('/') == std::string::npos ? name_or_path : absolute_path(name_or_path);
  try {
    std::vector<std::string> checked;
    check_search(name, searched_folders(), checked);
  } catch (const Error& error) {
    reason = error.what();
    return nullptr;
  }
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) reason = dlerror();
  return library;
}

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

}  // namespace kiln
