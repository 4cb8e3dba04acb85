#pragma once

#include <vector>

#include "ptx/memory.hpp"

namespace kiln::dense {

// An element that is being sorted. Entries are ordered by key and then by position, so no two are equal.
struct Entry {
  ptx::Value key;       // U32 or U64
  ptx::Value position;  // U32
};

DType key_type_of(DType element);
// An unsigned integer that is ordered like the element, with the two zeros equal and NaN the largest.
ptx::Value key_of(const ptx::Value& element, DType type, bool descending);
// Comes after every real entry.
Entry padding_entry(DType key_type);
ptx::Value precedes(const Entry& a, const Entry& b);
Entry select(const ptx::Value& condition, const Entry& if_true, const Entry& if_false);

// Entries in memory, as an array of keys and an array of positions.
struct EntryArray {
  DType key_type;
  ptx::Address keys;
  ptx::Address positions;

  static EntryArray in_shared(DType key_type, const ptx::Address& start, int capacity);
  static int bytes_for(DType key_type, int capacity) { return capacity * (size_of(key_type) + 4); }

  EntryArray from(const ptx::Value& slot) const;
  Entry load(const ptx::Value& slot, const ptx::Value& guard = true) const;
  void store(const ptx::Value& slot, const Entry& entry, const ptx::Value& guard = true) const;
};

// A bitonic sort of the entries of each group of `threads` consecutive threads. Afterwards a group's first thread has
// its first entries. Beyond a warp it exchanges through `shared`, which holds the block's entries, and leaves it free.
void sort_across_threads(std::vector<Entry>& entries, int threads, const EntryArray& shared);

}  // namespace kiln::dense
