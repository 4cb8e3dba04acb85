#include "kernels/dense/sorting_network.hpp"

#include <bit>

#include "kernels/dense/generators.hpp"

namespace kiln::dense {
namespace {

void exchange_within_thread(std::vector<Entry>& entries, size_t mask) {
  for (size_t low = 0; low < entries.size(); ++low) {
    const size_t high = low ^ mask;
    if (high < low) continue;
    const Entry a = entries[low];
    const Entry b = entries[high];
    const ptx::Value in_order = precedes(a, b);
    entries[low] = select(in_order, a, b);
    entries[high] = select(in_order, b, a);
  }
}

std::vector<Entry> entries_of_thread(const std::vector<Entry>& entries, int thread_mask, const EntryArray& shared) {
  std::vector<Entry> theirs;
  if (thread_mask < ptx::kWarpSize) {
    for (const Entry& entry : entries) {
      theirs.push_back({shuffle_xor(entry.key, thread_mask), shuffle_xor(entry.position, thread_mask)});
    }
    return theirs;
  }
  const int count = static_cast<int>(entries.size());
  for (int n = 0; n < count; ++n) shared.from(ptx::thread_index()).store(n * kThreads, entries[n]);
  ptx::sync_block();
  for (int n = 0; n < count; ++n) theirs.push_back(shared.from(ptx::thread_index() ^ thread_mask).load(n * kThreads));
  ptx::sync_block();
  return theirs;
}

// Puts each entry in order with the one whose number differs by `mask`.
void exchange(std::vector<Entry>& entries, size_t mask, const EntryArray& shared) {
  const auto thread_mask = static_cast<unsigned>(mask / entries.size());
  if (thread_mask == 0) return exchange_within_thread(entries, mask);
  const std::vector<Entry> theirs = entries_of_thread(entries, static_cast<int>(thread_mask), shared);
  const ptx::Value is_upper = (ptx::thread_index() & static_cast<int>(std::bit_floor(thread_mask))) != 0;
  for (size_t n = 0; n < entries.size(); ++n) {
    const Entry& other = theirs[(n ^ mask) % entries.size()];
    entries[n] = select(precedes(entries[n], other) ^ is_upper, entries[n], other);
  }
}

}  // namespace

DType key_type_of(DType element) { return size_of(element) == 8 ? DType::U64 : DType::U32; }

ptx::Value key_of(const ptx::Value& element, DType type, bool descending) {
  const ptx::Type word = ptx::register_type(key_type_of(type));
  const ptx::Value sign = ptx::Value::integer(word, 1) << (bits_of(word) - 1);
  ptx::Value key = type == DType::Bool ? convert(element, word) : bitcast(element, word);
  if (is_float(type)) {
    key = select(element == element, select(element < 0, ~key, key | sign), ptx::Value::integer(word, -1));
  } else if (is_signed(type)) {
    key = key ^ sign;
  }
  return descending ? ~key : key;
}

Entry padding_entry(DType key_type) {
  return {ptx::Value::integer(ptx::register_type(key_type), -1), ptx::Value::integer(ptx::Type::U32, -1)};
}

ptx::Value precedes(const Entry& a, const Entry& b) {
  if (a.key.type() == ptx::Type::U32) return join_halves(a.position, a.key) < join_halves(b.position, b.key);
  return (a.key < b.key) | ((a.key == b.key) & (a.position < b.position));
}

Entry select(const ptx::Value& condition, const Entry& if_true, const Entry& if_false) {
  return {ptx::select(condition, if_true.key, if_false.key),
          ptx::select(condition, if_true.position, if_false.position)};
}

EntryArray EntryArray::in_shared(DType key_type, const ptx::Address& start, int capacity) {
  return {key_type, start, start + capacity * size_of(key_type)};
}

EntryArray EntryArray::from(const ptx::Value& slot) const {
  return {key_type, keys.element(slot, size_of(key_type)), positions.element(slot, 4)};
}

Entry EntryArray::load(const ptx::Value& slot, const ptx::Value& guard) const {
  const EntryArray at = from(slot);
  return {ptx::load(at.keys, key_type, guard), ptx::load(at.positions, DType::U32, guard)};
}

void EntryArray::store(const ptx::Value& slot, const Entry& entry, const ptx::Value& guard) const {
  const EntryArray at = from(slot);
  ptx::store(at.keys, key_type, entry.key, guard);
  ptx::store(at.positions, DType::U32, entry.position, guard);
}

void sort_across_threads(std::vector<Entry>& entries, int threads, const EntryArray& shared) {
  // Comparing mirror images first lets every run be ascending.
  for (size_t run = 2; run <= entries.size() * threads; run *= 2) {
    exchange(entries, run - 1, shared);
    for (size_t distance = run / 4; distance > 0; distance /= 2) exchange(entries, distance, shared);
  }
}

}  // namespace kiln::dense
