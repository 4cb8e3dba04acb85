#include "sim/machine/fault.hpp"

#include <array>
#include <charconv>

namespace kiln::sim {

void Piece::append_to(std::string& message) const {
  if (kind_ == Kind::Text) {
    message += text_;
    return;
  }
  std::array<char, 24> digits{};
  char* first = digits.data();
  char* last = first + digits.size();
  if (kind_ == Kind::Hex) message += "0x";
  const auto result = kind_ == Kind::Signed ? std::to_chars(first, last, static_cast<s64>(number_))
                                            : std::to_chars(first, last, number_, kind_ == Kind::Hex ? 16 : 10);
  message.append(first, result.ptr);
}

std::string join(Pieces pieces) {
  std::string message;
  for (const Piece& piece : pieces) piece.append_to(message);
  return message;
}

void fail(int code, Pieces pieces) { throw Fault{code, join(pieces)}; }

}  // namespace kiln::sim
