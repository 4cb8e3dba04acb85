#include "sim/machine/footprint.hpp"

#include <algorithm>
#include <bit>

namespace kiln::sim {

void Footprint::absorb(Footprint& other) {
  for (auto& [number, page] : other.pages) {
    std::unique_ptr<Page>& own = pages[number];
    if (!own) {
      own = std::move(page);
      continue;
    }
    for (size_t kind = 0; kind < own->bits.size(); ++kind) {
      for (size_t word = 0; word < own->bits[kind].size(); ++word) own->bits[kind][word] |= page->bits[kind][word];
    }
  }
  other.pages.clear();
}

void Tracker::touch_range(u64 address, u64 size, Access access, bool waited) {
  while (size > 0) {
    const u64 count = std::min(size, 64 - address % 64);
    touch_word(address, ~u64{0} >> (64 - count) << (address % 64), access, waited);
    address += count;
    size -= count;
  }
}

void Tracker::load(Entry& entry, u64 number) {
  entry = {.page_number = number};
  if (rivals_.record) {
    std::unique_ptr<Footprint::Page>& own = footprint_.pages[number];
    if (!own) own = std::make_unique<Footprint::Page>();
    entry.own = own.get();
  }
  const auto [place, is_new] = rival_pages_.try_emplace(number);
  std::vector<RivalPage>& found = place->second;
  if (is_new) {
    for (const Footprints* list : {&rivals_.unordered, &rivals_.until_wait}) {
      for (const auto& rival : *list) {
        const auto page = rival->pages.find(number);
        if (page != rival->pages.end()) found.push_back({page->second.get(), rival.get(), list == &rivals_.until_wait});
      }
    }
  }
  if (found.empty()) return;
  entry.rivals = &found;
  entry.contested = !found.front().until_wait;
}

void Tracker::check(const Entry& entry, u64 address, u64 bits, Access access, bool waited) {
  static constexpr std::array<const char*, 3> verbs{"reads", "writes", "updates"};
  const u64 word = address % Footprint::page_bytes / 64;
  for (const RivalPage& rival : *entry.rivals) {
    if (rival.until_wait && waited) return;
    for (const Access theirs : {Access::Write, Access::Read, Access::Atomic}) {
      if (theirs == access && access != Access::Write) continue;
      const u64 shared = rival.page->bits[static_cast<size_t>(theirs)][word] & bits;
      if (!shared) continue;
      fail(Error::LaunchFailed,
           {rival.until_wait ? "dependent launch hazard: this " : "stream hazard: this ",
            verbs[static_cast<size_t>(access)], " ", Hex{address / 64 * 64 + std::countr_zero(shared)}, ", which ",
            rival.owner->label, " ", verbs[static_cast<size_t>(theirs)],
            rival.until_wait ? ", before griddepcontrol.wait" : ", with no event or graph edge between the two"});
    }
  }
}

}  // namespace kiln::sim
