#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace kiln {

// Immutable bytes that copies share: on the heap, or a mapping of a file.
struct Bytes {
  std::shared_ptr<const std::byte> data;
  size_t size = 0;

  static Bytes from(std::string content);
  // Throws, with the reason, if the file cannot be read.
  static Bytes of_file(const std::string& path);

  std::string_view view() const { return {reinterpret_cast<const char*>(data.get()), size}; }
  Bytes part(std::string_view inside) const {
    return {{data, reinterpret_cast<const std::byte*>(inside.data())}, inside.size()};
  }

  // Passes the bytes on in pieces. The pages of a mapped file leave the process's memory as they go.
  void pour(const std::function<void(std::string_view)>& sink) const;
};

}  // namespace kiln
