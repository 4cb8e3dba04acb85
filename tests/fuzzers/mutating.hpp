#pragma once

#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "model/model.hpp"

// Each of these makes one small change.
namespace kiln::fuzz {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  size_t below(size_t count);  // 0 if the count is
  bool one_in(size_t count) { return below(count) == 0; }
  // The list must not be empty.
  template <typename List>
  auto& pick(List& list) {
    return *std::next(std::begin(list), static_cast<ptrdiff_t>(below(std::size(list))));
  }
  // A small number, a neighbour of `old`, or one at the edge of some type or limit.
  int64_t number(int64_t old = 0);
  double real();

 private:
  uint64_t state_;
};

void mutate_bytes(std::string& bytes, Random& random);
// Changes a number or a line, or adds a line of `other`.
void mutate_text(std::string& text, std::string_view other, Random& random);
// Changes a field at any depth of a protocol buffer, and keeps the lengths around it right.
void mutate_message(std::string& message, std::string_view other, Random& random);
// The same for a serialised runtime cache, whose checksum is mostly made right again.
std::string mutated_runtime_cache(std::string_view serialized, Random& random);
// Changes sizes, types, operators, attributes or connections, or joins `other` to it.
void mutate_model(Model& model, const Model* other, Random& random);

std::vector<std::string> split(std::string_view text, char separator);

}  // namespace kiln::fuzz
