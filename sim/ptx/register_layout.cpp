#include <algorithm>
#include <array>
#include <unordered_map>

#include "sim/ptx/syntax.hpp"

namespace kiln::sim {
namespace {

constexpr u32 never = ~0U;

// From one statement to another, both included.
struct Span {
  u32 first = never;
  u32 last = 0;
};

struct Lifetime : Span {
  // The first mention overwrites the register for every thread that gets there.
  bool starts_with_write = false;
};

bool writes_first_argument(const ModuleSyntax& module, const Statement& statement) {
  if (statement.guarded || module.arguments[statement.first_argument].kind == Argument::Kind::Address) return false;
  return !statement.opcode.starts_with("bar") && !statement.opcode.starts_with("nanosleep");
}

std::vector<Lifetime> find_mentions(const ModuleSyntax& module) {
  std::vector<Lifetime> lifetimes(module.register_widths.size());
  const auto end = static_cast<u32>(module.statements.size());
  for (u32 index = 0; index < end; ++index) {
    const Statement& statement = module.statements[index];
    // Backwards, so that a read in the same statement counts as coming before the write.
    for (u32 place = statement.argument_count; place-- > 0;) {
      const Argument& argument = module.arguments[statement.first_argument + place];
      for (u32 i = argument.first; i < argument.first + argument.count; ++i) {
        if (module.terms[i].kind != Term::Kind::Register) continue;
        Lifetime& lifetime = lifetimes[module.terms[i].value];
        if (lifetime.first == never) {
          lifetime.first = index;
          lifetime.starts_with_write = place == 0 && writes_first_argument(module, statement);
        }
        lifetime.last = std::max(lifetime.last, index);
        // Accumulators are written when the group is waited for, at a statement that does not name them.
        if (place == 0 && statement.opcode.starts_with("wgmma.mma_async")) lifetime = {{0, end}, false};
      }
    }
  }
  return lifetimes;
}

struct Branch {
  u32 from;
  u32 to;
};

std::vector<Branch> find_branches(const ModuleSyntax& module) {
  std::unordered_map<std::string_view, u32> labels;
  for (const Label& label : module.labels) labels[label.name] = label.statement;
  std::vector<Branch> branches;
  for (u32 index = 0; index < module.statements.size(); ++index) {
    const Statement& statement = module.statements[index];
    if (!statement.opcode.starts_with("bra") || statement.argument_count != 1) continue;
    const auto label = labels.find(module.terms[module.arguments[statement.first_argument].first].name);
    if (label != labels.end()) branches.push_back({index, label->second});
  }
  return branches;
}

// A value must survive a jump from outside its span to the inside, and one that may be read before it is written must
// survive every loop around it.
void extend_over_loops(Lifetime& lifetime, const std::vector<Branch>& branches) {
  for (bool changed = true; changed;) {
    changed = false;
    for (const auto [from, to] : branches) {
      const bool enters = to > lifetime.first && to <= lifetime.last && (from < lifetime.first || from > lifetime.last);
      if (enters && from < to && lifetime.starts_with_write) {
        lifetime.starts_with_write = false;
        changed = true;
      }
      if (from < to) continue;
      const bool overlaps = to <= lifetime.last && from >= lifetime.first;
      const bool is_inside = to >= lifetime.first && from <= lifetime.last;
      if (enters || (overlaps && !is_inside && !lifetime.starts_with_write)) {
        lifetime.first = std::min(lifetime.first, to);
        lifetime.last = std::max(lifetime.last, from);
        changed = true;
      }
    }
  }
}

}  // namespace

RegisterLayout lay_out_registers(const ModuleSyntax& module, u32 first_offset) {
  constexpr u32 row_bytes = 128;
  constexpr u32 predicate_bytes = 8;
  std::vector<Lifetime> lifetimes = find_mentions(module);
  const std::vector<Branch> branches = find_branches(module);
  RegisterLayout layout{.offsets = std::vector<u32>(lifetimes.size()), .bytes = first_offset};

  // Statement number, then 0 for a birth and 1 for a death, then the register.
  std::vector<u64> events;
  for (u32 number = 0; number < lifetimes.size(); ++number) {
    Lifetime& lifetime = lifetimes[number];
    if (module.register_widths[number] == 1) {
      layout.offsets[number] = layout.bytes;
      layout.bytes += predicate_bytes;
    } else if (lifetime.first != never) {
      extend_over_loops(lifetime, branches);
      events.push_back(u64{lifetime.first} << 33 | number);
      events.push_back(u64{lifetime.last} << 33 | u64{1} << 32 | number);
    }
  }
  std::sort(events.begin(), events.end());

  layout.bytes = static_cast<u32>(round_up(layout.bytes, row_bytes));
  std::array<std::vector<u32>, 2> vacant;
  u32 alive = 0;
  for (const u64 event : events) {
    const auto number = static_cast<u32>(event);
    const u32 rows = module.register_widths[number] == 64 ? 2 : 1;
    std::vector<u32>& places = vacant[rows - 1];
    if (event >> 32 & 1) {
      places.push_back(layout.offsets[number]);
      alive -= rows;
      continue;
    }
    if (places.empty()) {
      places.push_back(layout.bytes);
      layout.bytes += rows * row_bytes;
    }
    layout.offsets[number] = places.back();
    places.pop_back();
    alive += rows;
    layout.pressure = std::max(layout.pressure, alive);
  }
  return layout;
}

}  // namespace kiln::sim
