#pragma once

#include <cstdint>
#include <span>

#include "base/dtype.hpp"
#include "ptx/builder.hpp"

// Loads, stores and atomics, and the number formats that they move.
namespace kiln::ptx {

enum class Space : uint8_t {
  Global,
  ReadOnly,  // global memory that no running kernel writes
  Streamed,  // the same, for what the block reads once
  Coherent,  // global memory that other blocks of this kernel write: bypasses L1
  Shared,
  Cluster,  // the shared memory of any block of the cluster
};

struct Address {
  Space space;
  Value base;  // U64, or 32 bits for shared memory
  int64_t offset = 0;

  Address operator+(const Value& bytes) const;
  Address element(const Value& index, int element_bytes) const;  // widens before it scales
  Address in(Space other) const { return {other, base, offset}; }
  Value value() const;
  std::string text() const;  // "[base+offset]"
};

// The start of the block's dynamic shared memory, aligned to 1024 bytes.
Address shared_memory();

// The register type in which elements of a tensor type are computed.
Type register_type(DType type);

// Moves 1, 2, 4, 8 or 16 aligned bytes as U32 words. A load gives zero where `guard` is false.
Values load_words(const Address& address, int bytes, const Value& guard = true);
void store_words(const Address& address, std::span<const Value> words, int bytes, const Value& guard = true);

// Between words of stored elements and values of their register type. Packing rounds floats and wraps integers.
Values unpack(std::span<const Value> words, DType type, int count);
Values pack(std::span<const Value> elements, DType type);

// `count` consecutive elements, a power of two, aligned to their total size or to 16 bytes. They fill
// whole bytes.
Values load_vector(const Address& address, DType type, int count, const Value& guard = true);
void store_vector(const Address& address, DType type, std::span<const Value> elements, const Value& guard = true);
Value load(const Address& address, DType type, const Value& guard = true);
void store(const Address& address, DType type, const Value& element, const Value& guard = true);

// One element of a sub-byte type. Any other thread may be storing its neighbours; with `is_last` it has none after it.
void store_nibble(const Address& start, const Value& number, DType type, const Value& element, const Value& is_last,
                  const Value& guard);

// These return what was there before, and are relaxed.
Value atomic_add(const Address& address, const Value& value);
Value atomic_compare_exchange(const Address& address, const Value& expected, const Value& desired);
// Orders the thread's accesses before and after it, as the whole GPU sees them.
void fence_device();
void prefetch_to_l2(const Address& address, const Value& guard = true);
// The same for whole chunks of 16 bytes, with one instruction. From sm_90.
void prefetch_range_to_l2(const Address& address, const Value& bytes, const Value& guard);

}  // namespace kiln::ptx
