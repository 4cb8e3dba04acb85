#include "sim/machine/footprint.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace kiln::sim {

bool Tracker::exchanges_with(const Footprint& other) const {
  constexpr auto read = static_cast<size_t>(Access::Read);
  constexpr auto write = static_cast<size_t>(Access::Write);
  u64 shared = 0;
  for (const auto& [number, page] : footprint_.pages) {
    const auto found = other.pages.find(number);
    if (found == other.pages.end()) continue;
    const auto& ours = page->bits;
    const auto& theirs = found->second->bits;
    for (size_t i = 0; i < ours[read].size(); ++i)
      shared |= (ours[read][i] & theirs[write][i]) | (ours[write][i] & theirs[read][i]);
  }
  return shared != 0;
}

void Tracker::move_into(Footprint& total) {
  for (auto& [number, page] : footprint_.pages) {
    entry_for(number) = {};
    std::unique_ptr<Footprint::Page>& sum = total.pages[number];
    if (!sum) {
      sum = std::move(page);
      continue;
    }
    // A copy cannot alias the sum, so the loop vectorises.
    const Footprint::Page added = std::exchange(*page, {});
    for (size_t kind = 0; kind < sum->bits.size(); ++kind) {
      auto& words = sum->bits[kind];
      for (size_t word = 0; word < words.size(); ++word) words[word] |= added.bits[kind][word];
    }
    blank_pages_.push_back(std::move(page));
  }
  footprint_.pages.clear();
}

void Tracker::touch_all(const u64* addresses, u32 lanes, u32 size, Access access, bool waited) {
  const u64 ones = (u64{1} << size) - 1;
  u64 word = addresses[std::countr_zero(lanes)] / 64;
  u64 bits = 0;
  for (; lanes; lanes &= lanes - 1) {
    const u64 address = addresses[std::countr_zero(lanes)];
    if (address / 64 != word)
      touch_word(std::exchange(word, address / 64) * 64, std::exchange(bits, 0), access, waited);
    bits |= ones << address % 64;
  }
  touch_word(word * 64, bits, access, waited);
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
    if (!own && blank_pages_.empty()) own = std::make_unique<Footprint::Page>();
    if (!own) {
      own = std::move(blank_pages_.back());
      blank_pages_.pop_back();
    }
    entry.own = own.get();
  }
  if (rivals_.unordered.empty() && rivals_.until_wait.empty()) return;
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

void Tracker::check(const Entry& entry, u64 address, u64 bits, Access access, bool waited) const {
  static constexpr std::array<const char*, 3> verbs{"reads", "writes", "updates"};
  const u64 word = address % Footprint::page_bytes / 64;
  for (const RivalPage& rival : *entry.rivals) {
    if (rival.until_wait && waited) return;
    for (const Access theirs : {Access::Write, Access::Read, Access::Atomic}) {
      if (theirs == access && (access != Access::Write || rivals_.same_launch)) continue;
      const u64 shared = rival.page->bits[static_cast<size_t>(theirs)][word] & bits;
      if (!shared) continue;
      const char* kind = rivals_.same_launch ? "race between blocks"
                         : rival.until_wait  ? "dependent launch hazard"
                                             : "stream hazard";
      const char* why = rivals_.same_launch ? ""
                        : rival.until_wait  ? ", before griddepcontrol.wait"
                                            : ", with no event or graph edge between the two";
      fail(Error::LaunchFailed,
           {kind, ": this ", verbs[static_cast<size_t>(access)], " ", Hex{address / 64 * 64 + std::countr_zero(shared)},
            ", which ", rivals_.same_launch ? "another block" : rival.owner->label, " ",
            verbs[static_cast<size_t>(theirs)], why});
    }
  }
}

}  // namespace kiln::sim
