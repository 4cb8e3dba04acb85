#pragma once

#include <bit>
#include <vector>

#include "ptx/memory.hpp"

// Tiles in shared memory, and the copies that fill them.
namespace kiln::ptx {

// Rows of 16-byte chunks, laid out so that the same chunk of any eight consecutive rows covers all banks.
class SharedTile {
 public:
  SharedTile(int rows, int chunks_per_row);

  int rows() const { return rows_; }
  int chunks_per_row() const { return chunks_; }
  int bytes() const { return rows_ * chunks_ * 16; }
  // The threads that copy a row side by side, of which the last may have no chunk.
  int threads_per_row() const { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(chunks_))); }

  // The chunk at (row + more_rows, chunk + more_chunks), where chunk and more_chunks have no bit in common. Keeping the
  // constants apart lets accesses share their arithmetic.
  Address at(const Address& start, const Value& row, const Value& chunk, int more_rows = 0, int more_chunks = 0) const;

 private:
  int rows_;
  int chunks_;
};

// Copies chunks from global to shared memory, asynchronously where the GPU can and through registers elsewhere.
class ChunkCopies {
 public:
  virtual ~ChunkCopies() = default;

  virtual int source_bytes() const { return 16; }  // that make one chunk
  // Does nothing where `wanted` is false, and writes zeros where `inside` is. A chunk that the block will soon read
  // again is worth its place in L1. Of a chunk that is inside, only the first `bytes` count, and the rest are zeros.
  virtual void copy(const Address& to, const Address& from, const Value& wanted, const Value& inside = true,
                    bool is_reread = false, const Value& bytes = 16);
  // For a copy through registers: `store` runs at the next wait.
  void finish_later(Body store);
  void commit();
  // Waits until at most so many committed groups are unfinished. Call it in the scope of the copies.
  void wait(int unfinished);

 private:
  std::vector<Body> stores_;
};

// Four bytes, in the group that a ChunkCopies commits next. Only where the GPU has asynchronous copies.
void copy_word_async(const Address& to, const Address& from, const Value& wanted, const Value& inside);

}  // namespace kiln::ptx
