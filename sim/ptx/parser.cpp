#include <algorithm>
#include <bit>
#include <charconv>
#include <unordered_map>

#include "sim/ptx/syntax.hpp"

namespace kiln::sim {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_word_character(char c) {
  return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || c == '.' || c == '%' ||
         c == '$';
}

bool parse_digits(std::string_view text, int base, u64& value) {
  const auto result = std::from_chars(text.data(), text.data() + text.size(), value, base);
  return result.ec == std::errc{} && result.ptr == text.data() + text.size();
}

class Parser {
 public:
  explicit Parser(std::string_view text) : text_(text) { advance(); }

  ModuleSyntax parse() {
    while (!token_.empty()) parse_module_directive();
    if (module_.version == 0 || module_.sm == 0) reject({"the module needs .version and .target"});
    if (module_.name.empty()) reject({"the module has no .entry"});
    return std::move(module_);
  }

 private:
  // "%r<9>" declares nine registers; a plain name declares one, and has a count of zero.
  struct RegisterSet {
    u32 first;
    u32 count;
  };
  using Scope = std::unordered_map<std::string_view, RegisterSet>;

  [[noreturn]] void reject(Pieces why) const { fail(Error::InvalidPtx, {"PTX line ", line_, ": ", join(why)}); }

  void skip_blanks() {
    while (position_ < text_.size()) {
      const char c = text_[position_];
      size_t end = position_ + 1;
      if (c == '/' && text_.substr(position_, 2) == "//") {
        end = std::min(text_.find('\n', position_), text_.size());
      } else if (c == '/' && text_.substr(position_, 2) == "/*") {
        end = std::min(text_.find("*/", position_ + 2), text_.size() - 2) + 2;
      } else if (c != ' ' && c != '\t' && c != '\n' && c != '\r') {
        return;
      }
      for (; position_ < end; ++position_) line_ += text_[position_] == '\n';
    }
  }

  std::string_view advance() {
    const std::string_view previous = token_;
    skip_blanks();
    const size_t start = position_;
    while (position_ < text_.size()) {
      if (is_word_character(text_[position_])) {
        ++position_;
      } else if (text_[position_] == ':' && text_.substr(position_, 2) == "::") {
        position_ += 2;
      } else {
        break;
      }
    }
    if (position_ == start && position_ < text_.size()) ++position_;
    token_ = text_.substr(start, position_ - start);
    return previous;
  }

  bool accept(std::string_view token) {
    if (token_ != token) return false;
    advance();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) reject({"expected \"", token, "\" but found \"", token_, "\""});
  }

  std::string_view word() {
    if (token_.empty() || !is_word_character(token_[0])) reject({"expected a name but found \"", token_, "\""});
    return advance();
  }

  void skip_statement() {
    while (!token_.empty() && advance() != ";") {
    }
  }

  u64 integer() {
    const bool negative = accept("-");
    std::string_view text = token_;
    if (text.ends_with('U')) text.remove_suffix(1);
    int base = text.size() > 1 && text[0] == '0' ? 8 : 10;
    if (text.starts_with("0x") || text.starts_with("0X") || text.starts_with("0b")) {
      base = text[1] == 'b' ? 2 : 16;
      text.remove_prefix(2);
    }
    u64 value = 0;
    if (!parse_digits(text, base, value)) reject({"expected a number but found \"", token_, "\""});
    advance();
    return negative ? 0 - value : value;
  }

  u32 count() {
    const u64 value = integer();
    if (value > 1U << 24) reject({value, " is too large"});
    return static_cast<u32>(value);
  }

  std::vector<u32> dimensions() {
    std::vector<u32> result{count()};
    while (accept(",")) result.push_back(count());
    result.resize(3, 1);
    return result;
  }

  u32 type_width() {
    const std::string_view type = word();
    if (type == ".pred") return 1;
    if (type == ".f16x2" || type == ".bf16x2") return 32;
    u64 bits = 0;
    const size_t digits = std::min(type.find_first_of("1368"), type.size());
    if (type[0] != '.' || !parse_digits(type.substr(digits), 10, bits) || bits > 64 || !std::has_single_bit(bits)) {
      reject({"unknown type \"", type, "\""});
    }
    return static_cast<u32>(bits);
  }

  Variable variable() {
    Variable result;
    if (accept(".align")) result.alignment = count();
    result.size = type_width() / 8;
    result.alignment = std::max(result.alignment, result.size);
    if (!std::has_single_bit(result.alignment)) reject({"an alignment must be a power of two"});
    if (accept(".ptr")) {
      accept(".global");
      if (accept(".align")) count();
    }
    result.name = word();
    if (accept("[")) {
      result.is_extern = token_ == "]";
      result.size *= result.is_extern ? 0 : count();
      expect("]");
    }
    return result;
  }

  void parse_module_directive() {
    const std::string_view directive = advance();
    u64 number = 0;
    if (directive == ".version") {
      const std::string_view text = word();
      if (text.size() != 3 || text[1] != '.') reject({"bad version \"", text, "\""});
      module_.version = static_cast<u32>((text[0] - '0') * 10 + text[2] - '0');
    } else if (directive == ".target") {
      std::string_view text = word();
      module_.arch_specific = text.ends_with('a') || text.ends_with('f');
      if (module_.arch_specific) text.remove_suffix(1);
      if (!text.starts_with("sm_") || !parse_digits(text.substr(3), 10, number)) reject({"bad target \"", text, "\""});
      module_.sm = static_cast<u32>(number);
    } else if (directive == ".address_size") {
      expect("64");
    } else if (directive == ".shared") {
      module_.shared_variables.push_back(variable());
      expect(";");
    } else if (directive == ".entry") {
      parse_entry();
    } else if (directive == ".pragma") {
      skip_statement();
    } else if (directive != ".visible" && directive != ".extern") {
      reject({"\"", directive, "\" is not simulated outside a kernel"});
    }
  }

  void parse_entry() {
    if (!module_.name.empty()) reject({"only one kernel a module is simulated"});
    module_.name = word();
    if (accept("(") && !accept(")")) {
      do {
        expect(".param");
        module_.parameters.push_back(variable());
      } while (accept(","));
      expect(")");
    }
    while (token_ != "{") parse_tuning_directive();
    do {
      parse_body_item();
    } while (!scopes_.empty());
  }

  void parse_tuning_directive() {
    const std::string_view directive = word();
    if (directive == ".maxntid") {
      module_.max_threads = dimensions();
    } else if (directive == ".reqntid") {
      module_.required_threads = dimensions();
    } else if (directive == ".reqnctapercluster") {
      module_.required_cluster = dimensions();
    } else if (directive == ".minnctapersm") {
      module_.min_blocks = count();
    } else if (directive == ".maxnreg") {
      module_.max_registers = count();
    } else if (directive == ".maxclusterrank") {
      count();
    } else if (directive == ".pragma") {
      skip_statement();
    } else if (directive != ".explicitcluster") {
      reject({"unknown directive \"", directive, "\""});
    }
  }

  void parse_body_item() {
    if (accept("{")) {
      scopes_.emplace_back();
    } else if (accept("}")) {
      scopes_.pop_back();
    } else if (accept(".reg")) {
      parse_registers();
    } else if (accept(".shared")) {
      module_.shared_variables.push_back(variable());
      expect(";");
    } else if (accept(".local")) {
      module_.local_variables.push_back(variable());
      expect(";");
    } else if (accept(".pragma")) {
      skip_statement();
    } else {
      parse_statement();
    }
  }

  void parse_registers() {
    const auto width = static_cast<u8>(type_width());
    do {
      const std::string_view name = word();
      RegisterSet set{static_cast<u32>(module_.register_widths.size()), 0};
      if (accept("<")) {
        set.count = count();
        expect(">");
      }
      module_.register_widths.resize(set.first + std::max(set.count, 1U), width);
      if (!scopes_.back().emplace(name, set).second) reject({name, " is declared twice"});
    } while (accept(","));
    expect(";");
  }

  bool find_register(std::string_view name, u64& number) const {
    size_t stem = name.size();
    while (stem > 0 && is_digit(name[stem - 1])) --stem;
    u64 index = 0;
    const bool numbered = parse_digits(name.substr(stem), 10, index);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto set = scope->find(name.substr(0, stem));
          numbered && set != scope->end() && index < set->second.count) {
        number = set->second.first + index;
        return true;
      }
      if (const auto set = scope->find(name); set != scope->end() && set->second.count == 0) {
        number = set->second.first;
        return true;
      }
    }
    return false;
  }

  Term literal() {
    const bool negative = accept("-");
    const char prefix = token_.size() > 2 && token_[0] == '0' ? static_cast<char>(token_[1] | 0x20) : '\0';
    Term result{Term::Kind::Float64};
    if (prefix == 'f' || prefix == 'd') {
      if (token_.size() != (prefix == 'f' ? 10U : 18U) || !parse_digits(token_.substr(2), 16, result.value)) {
        reject({"bad float literal \"", token_, "\""});
      }
      if (prefix == 'f') result.kind = Term::Kind::Float32;
    } else if (token_.find('.') != std::string_view::npos) {
      double value = 0;
      const char* end = token_.data() + token_.size();
      if (std::from_chars(token_.data(), end, value).ptr != end) reject({"bad float literal \"", token_, "\""});
      result.value = std::bit_cast<u64>(value);
    } else {
      const u64 value = integer();
      return {.kind = Term::Kind::Integer, .value = negative ? 0 - value : value};
    }
    advance();
    if (negative) result.value ^= u64{1} << (result.kind == Term::Kind::Float32 ? 31 : 63);
    return result;
  }

  Term term() {
    if (token_ == "-" || (!token_.empty() && is_digit(token_[0]))) return literal();
    Term result;
    result.negated = accept("!");
    result.name = word();
    if (result.name == "_") return result;
    result.kind = find_register(result.name, result.value) ? Term::Kind::Register : Term::Kind::Name;
    return result;
  }

  void parse_vector() {
    do {
      module_.terms.push_back(term());
    } while (accept(","));
    expect("}");
  }

  Argument argument() {
    Argument result{.first = static_cast<u32>(module_.terms.size())};
    if (accept("{")) {
      result.kind = Argument::Kind::Vector;
      parse_vector();
    } else {
      const bool is_address = accept("[");
      module_.terms.push_back(term());
      if (accept("+")) result.offset = static_cast<s64>(integer());
      if (is_address) {
        result.kind = Argument::Kind::Address;
        if (accept(",")) {
          expect("{");
          parse_vector();
        }
        expect("]");
      } else if (accept("|")) {
        result.kind = Argument::Kind::Pair;
        module_.terms.push_back(term());
      }
    }
    result.count = static_cast<u32>(module_.terms.size()) - result.first;
    return result;
  }

  void parse_statement() {
    const char* start = token_.data();
    Statement statement{.line = line_, .first_argument = static_cast<u32>(module_.arguments.size())};
    statement.guarded = accept("@");
    if (statement.guarded) statement.guard = term();
    statement.opcode = word();
    if (!statement.guarded && accept(":")) {
      module_.labels.push_back({statement.opcode, static_cast<u32>(module_.statements.size())});
      return;
    }
    if (token_ != ";") {
      do {
        module_.arguments.push_back(argument());
        ++statement.argument_count;
      } while (accept(","));
    }
    statement.text = {start, static_cast<size_t>(token_.data() - start)};
    expect(";");
    module_.statements.push_back(statement);
  }

  std::string_view text_;
  std::string_view token_;
  size_t position_ = 0;
  u32 line_ = 1;
  std::vector<Scope> scopes_;
  ModuleSyntax module_;
};

}  // namespace

ModuleSyntax parse_module(std::string_view text) { return Parser(text).parse(); }

}  // namespace kiln::sim
