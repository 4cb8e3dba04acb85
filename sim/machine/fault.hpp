#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

namespace kiln::sim {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using s8 = std::int8_t;
using s16 = std::int16_t;
using s32 = std::int32_t;
using s64 = std::int64_t;

// The values are those of CUresult, so that only driver/ needs cuda.h.
enum class Error : int {
  InvalidValue = 1,
  InvalidPtx = 218,
  UnsupportedPtxVersion = 222,
  IllegalAddress = 700,
  Timeout = 702,
  IllegalInstruction = 715,
  Misaligned = 716,
  LaunchFailed = 719,
};

struct Fault {
  int code;
  std::string text;
};

struct Hex {
  u64 value;
};

// One piece of a message. Erasing the type keeps the code at each of the many error sites small.
class Piece {
 public:
  Piece(const char* text) : text_(text) {}
  Piece(std::string_view text) : text_(text) {}
  Piece(const std::string& text) : text_(text) {}
  Piece(Hex number) : kind_(Kind::Hex), number_(number.value) {}
  template <class T>
    requires std::is_integral_v<T>
  Piece(T number) : kind_(std::is_signed_v<T> ? Kind::Signed : Kind::Unsigned), number_(static_cast<u64>(number)) {}

  void append_to(std::string& message) const;

 private:
  enum class Kind : u8 { Text, Signed, Unsigned, Hex };
  Kind kind_ = Kind::Text;
  u64 number_ = 0;
  std::string_view text_;
};

using Pieces = std::initializer_list<Piece>;

std::string join(Pieces pieces);
[[noreturn]] void fail(int code, Pieces pieces);
[[noreturn]] inline void fail(Error error, Pieces pieces) { fail(static_cast<int>(error), pieces); }

constexpr u64 round_up(u64 value, u64 multiple) { return (value + multiple - 1) / multiple * multiple; }

// Fills memory that nothing has written: a NaN in every float format, and -1 as an integer.
constexpr u8 poison = 0xFF;

// SplitMix64, so that a seed gives the same order with every standard library.
class Random {
 public:
  explicit Random(u64 seed = 0) : state_(seed) {}
  u64 below(u64 limit) {
    u64 z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return ((z >> 32) * limit) >> 32;
  }

 private:
  u64 state_;
};

}  // namespace kiln::sim
