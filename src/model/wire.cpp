#include "model/wire.hpp"

#include "base/error.hpp"

namespace kiln::wire {

using Type = protozero::pbf_wire_type;

int64_t Field::integer() const {
  if (type != Type::varint) throw protozero::unknown_pbf_wire_type_exception();
  return static_cast<int64_t>(value);
}

std::string_view Field::bytes() const {
  if (type != Type::length_delimited) throw protozero::unknown_pbf_wire_type_exception();
  return content;
}

void Field::add_integers(std::vector<int64_t>& list) const {
  if (type == Type::varint) return list.push_back(integer());
  const char* const end = bytes().data() + content.size();
  for (const char* next = content.data(); next != end;)
    list.push_back(static_cast<int64_t>(protozero::decode_varint(&next, end)));
}

void Field::add_fixed(std::string& elements) const {
  if (type == Type::varint) throw protozero::unknown_pbf_wire_type_exception();
  elements += content;
}

std::vector<Field> fields_of(std::string_view message) {
  // A field of two bytes takes 32 here, so a large message is counted first.
  constexpr size_t kMostFields = 1 << 24;
  size_t count = 0;
  protozero::pbf_reader counter(message.data(), message.size());
  for (; message.size() > 2 * kMostFields && counter.next(); counter.skip()) {
    if (++count > kMostFields)
      fail(ErrorKind::InvalidArgument, "a part of the file has more than {} fields", kMostFields);
  }
  std::vector<Field> fields;
  for (protozero::pbf_reader reader(message.data(), message.size()); reader.next();) {
    Field& field = fields.emplace_back(Field{reader.tag(), reader.wire_type()});
    if (field.type == Type::varint) {
      field.value = reader.get_uint64();
    } else if (field.type == Type::length_delimited) {
      const protozero::data_view view = reader.get_view();
      field.content = {view.data(), view.size()};
    } else {
      const size_t left = reader.length();
      reader.skip();
      field.content = message.substr(message.size() - left, left - reader.length());
    }
  }
  return fields;
}

std::pair<std::string, std::string> read_entry(std::string_view message) {
  std::pair<std::string, std::string> pair;
  for (const Field& field : fields_of(message)) {
    if (field.number == 1) pair.first = field.text();
    if (field.number == 2) pair.second = field.text();
  }
  return pair;
}

std::string entry(const std::string& key, const std::string& value) {
  std::string message;
  protozero::pbf_writer writer(message);
  writer.add_string(1, key);
  writer.add_string(2, value);
  return message;
}

}  // namespace kiln::wire
