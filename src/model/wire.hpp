#pragma once

#include <cstdint>
#include <protozero/pbf_reader.hpp>
#include <protozero/pbf_writer.hpp>
#include <string>
#include <string_view>
#include <vector>

// Protocol buffers that are not trusted. Malformed ones throw protozero::exception.
namespace kiln::wire {

// One field of a message. Asking for another kind of value than it holds throws.
struct Field {
  uint32_t number = 0;
  protozero::pbf_wire_type type{};
  uint64_t value = 0;
  std::string_view content;  // of all but a varint

  int64_t integer() const;
  std::string_view bytes() const;
  std::string text() const { return std::string(bytes()); }
  // These add the elements of a repeated field, packed or not.
  void add_integers(std::vector<int64_t>& list) const;
  void add_fixed(std::string& elements) const;
};

std::vector<Field> fields_of(std::string_view message);

// ONNX's StringStringEntryProto.
std::pair<std::string, std::string> read_entry(std::string_view message);
std::string entry(const std::string& key, const std::string& value);

}  // namespace kiln::wire
