#include "ptx/tiles.hpp"

#include <algorithm>
#include <numeric>

#include "base/format.hpp"

namespace kiln::ptx {
namespace {

constexpr int kChunk = 16;
constexpr int kChunksPerBankRow = 8;

Values first_bytes(Values words, const Value& bytes) {
  for (int number = 0; number < std::ssize(words); ++number) {
    const Value kept = max(bytes - 4 * number, 0);
    const Value mask = (Value::integer(Type::U32, 1) << convert(kept * 8, Type::U32)) - 1;
    words[number] = select(kept < 4, words[number] & mask, words[number]);
  }
  return words;
}

}  // namespace

SharedTile::SharedTile(int rows, int chunks_per_row) : rows_(rows), chunks_(chunks_per_row) {}

Address SharedTile::at(const Address& start, const Value& row, const Value& chunk, int more_rows,
                       int more_chunks) const {
  const int pitch = chunks_ * kChunk;
  // So many of any eight rows would share their banks.
  const int period = std::gcd(chunks_, kChunksPerBankRow);
  if (period == 1) return start + (row * pitch + chunk * kChunk) + (more_rows * pitch + more_chunks * kChunk);
  const Value near_row = row + more_rows % 8;
  const Value twist = near_row / (kChunksPerBankRow / period) % period;
  const Value offset = (near_row * pitch + (chunk ^ twist) * kChunk) ^ (more_chunks % period * kChunk);
  return start + offset + (more_rows / 8 * 8 * pitch + more_chunks / period * period * kChunk);
}

void ChunkCopies::copy(const Address& to, const Address& from, const Value& wanted, const Value& inside, bool is_reread,
                       const Value& bytes) {
  if (!target().has_async_copy()) {
    return finish_later([=, words = load_words(from, kChunk, wanted & inside)] {
      store_words(to, bytes.is(kChunk) ? words : first_bytes(words, bytes), kChunk, wanted);
    });
  }
  const std::string size = inside.is(1) && bytes.is(kChunk) ? "" : ", " + to_register(select(inside, bytes, 0)).text();
  emit(format("cp.async.{}.shared.global {}, {}, 16{}", is_reread ? "ca" : "cg", to.text(), from.text(), size), wanted);
}

void ChunkCopies::finish_later(Body store) { stores_.push_back(std::move(store)); }

void ChunkCopies::commit() {
  if (target().has_async_copy()) emit("cp.async.commit_group");
}

void ChunkCopies::wait(int unfinished) {
  if (target().has_async_copy()) emit(format("cp.async.wait_group {}", unfinished));
  for (const Body& store : stores_) store();
  stores_.clear();
}

void copy_word_async(const Address& to, const Address& from, const Value& wanted, const Value& inside) {
  emit(format("cp.async.ca.shared.global {}, {}, 4, {}", to.text(), from.text(), to_register(select(inside, 4, 0))),
       wanted);
}

}  // namespace kiln::ptx
