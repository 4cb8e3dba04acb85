// Short rows are sorted by a few threads each. Long ones are cut into spans, a block makes a sorted run of each span,
// and passes merge the runs four at a time. No run keeps more than the `count` entries that are wanted in the end.
#include <algorithm>
#include <array>

#include "kernels/dense/generators.hpp"
#include "kernels/dense/sorting_network.hpp"

namespace kiln::dense {
namespace {

using ptx::Type;

constexpr int kItems = 8;
constexpr int kTile = kItems * kThreads;
constexpr int kChunk = kTile / 2;  // what a block reads before it looks whether its tile is filling up
constexpr int kWays = 4;
constexpr Work kTileWork{.instructions = 64.0 * kTile};  // to sort one with 64-bit keys, or to merge as many entries
constexpr int64_t kMostTilesInSpan = 1024;               // so that one block is far from the watchdog's limit

struct Problem {
  const Job& job;
  bool descending;
  DType type;
  DType key_type;
  Dim rows;
  Dim length;
  Dim count;
};

// A row's runs lie one behind the other, and all but the last are full.
struct Runs {
  Dim span;      // how many elements of the input a run stands for
  Dim capacity;  // entries from one row to the next
  BufferId keys;
  BufferId positions;

  Dim run_length(const Problem& p) const { return min(p.count, span); }
  Dim entries(const Problem& p) const {
    return floor_div(p.length, span) * run_length(p) + min(run_length(p), mod(p.length, span));
  }
  Dim are_several(const Problem& p) const { return is_above(p.length, span); }
};

// What the three kernels have in common. Places within a row are U32.
class RowAccess {
 public:
  RowAccess(const Problem& problem, KernelWriter& writer, const ptx::Value& row)
      : p_(problem), writer_(writer), row_(row) {}

  ptx::Value element(const ptx::Value& position, const ptx::Value& guard) const {
    return ptx::load(input(position), p_.type, guard);
  }

  Entry entry(const ptx::Value& element, const ptx::Value& position) const {
    return {key_of(element, p_.type, p_.descending), position};
  }

  EntryArray read_runs(const Runs& runs) const {
    return in_row(runs, writer_.reads(runs.keys), writer_.reads(runs.positions));
  }

  // Fetches the value anew, since a key tells neither the sign of a zero nor which NaN it was.
  void write_result(const ptx::Value& rank, const Entry& entry, const ptx::Value& guard) const {
    const int bytes = size_of(p_.type);
    const ptx::Value number = row_ * writer_.size(p_.count) + convert(rank, row_.type());
    const ptx::Values value = load_words(input(entry.position), bytes, guard);
    store_words(writer_.writes(p_.job.output_buffer(0)).element(number, bytes), value, bytes, guard);
    ptx::store(writer_.writes(p_.job.output_buffer(1)).element(number, 8), DType::I64,
               convert(entry.position, Type::I64), guard);
  }

  // A row's only run is the result.
  void write(const Runs& runs, const ptx::Value& run, const ptx::Value& rank, const Entry& entry) const {
    ptx::if_else(
        writer_.size(runs.are_several(p_), Type::U32) != 0,
        [&] {
          const EntryArray array = in_row(runs, writer_.writes(runs.keys), writer_.writes(runs.positions));
          array.store(run * writer_.size(runs.run_length(p_), Type::U32) + rank, entry);
        },
        [&] { write_result(rank, entry, true); });
  }

 private:
  ptx::Address input(const ptx::Value& position) const {
    const int bytes = size_of(p_.type);
    return writer_.reads(p_.job.input_buffer(0))
        .element(row_ * writer_.size(p_.length), bytes)
        .element(position, bytes);
  }

  EntryArray in_row(const Runs& runs, const ptx::Address& keys, const ptx::Address& positions) const {
    return EntryArray{p_.key_type, keys, positions}.from(row_ * writer_.size(runs.capacity));
  }

  const Problem& p_;
  KernelWriter& writer_;
  ptx::Value row_;
};

ptx::Value unsigned_thread() { return bitcast(ptx::thread_index(), Type::U32); }

void sort_short_rows(const Problem& p, int longest, const Dim& enabled) {
  const int items = std::min(kItems, longest);
  const int row_threads = longest / items;
  KernelWriter writer(p.job.context);
  start_kernel();
  const ptx::Value row = convert(ptx::block_index(), writer.index_type()) * (kThreads / row_threads) +
                         convert(ptx::thread_index() / row_threads, writer.index_type());
  const ptx::Value has_row = row < writer.size(p.rows);
  const ptx::Value part = unsigned_thread() % row_threads;
  const RowAccess access(p, writer, row);

  std::vector<Entry> entries;
  for (int n = 0; n < items; ++n) {
    const ptx::Value position = part + n * row_threads;
    const ptx::Value exists = has_row & (position < writer.size(p.length, Type::U32));
    entries.push_back(
        select(exists, access.entry(access.element(position, exists), position), padding_entry(p.key_type)));
  }
  sort_across_threads(entries, row_threads, EntryArray::in_shared(p.key_type, ptx::shared_memory(), kTile));
  for (int n = 0; n < items; ++n) {
    const ptx::Value rank = part * items + n;
    access.write_result(rank, entries[n], has_row & (rank < writer.size(p.count, Type::U32)));
  }
  const Dim blocks = ceil_div(p.rows, kThreads / row_threads) * enabled;
  writer.launch("sort_rows",
                {.grid = {blocks, 1, 1},
                 .threads = kThreads,
                 .shared_bytes = row_threads > ptx::kWarpSize ? EntryArray::bytes_for(p.key_type, kTile) : 0,
                 .parts = p.job.parts_for(blocks, kTileWork)});
}

// Streams a span through a tile in shared memory. Once the tile has been sorted, only what precedes its last wanted
// entry gets in, so that even a long span is usually sorted just twice.
class RunKernel {
 public:
  RunKernel(const Problem& problem, const Runs& runs) : p_(problem), runs_(runs), writer_(problem.job.context) {}

  void generate(const Dim& enabled) {
    start_kernel();
    const Shape blocks{p_.rows, ceil_div(p_.length, runs_.span)};
    const ptx::Values block = writer_.unflatten(convert(ptx::block_index(), writer_.index_type()), blocks);
    const RowAccess access(p_, writer_, block[0]);
    const ptx::Value run = convert(block[1], Type::U32);
    const ptx::Value span = size(min(runs_.span, p_.length));
    const ptx::Value end = min(run * span + span, size(p_.length));
    const ptx::Value wanted = size(runs_.run_length(p_));

    const ptx::Variable next(run * span);
    const ptx::Variable held(ptx::Value::integer(Type::U32, 0));
    const ptx::Variable bar_key(padding_entry(p_.key_type).key);
    const ptx::Variable bar_position(padding_entry(p_.key_type).position);
    ptx::do_while([&] {
      ptx::do_while([&] {
        held.set(admit_chunk(access, next.get(), end, held.get(), {bar_key.get(), bar_position.get()}));
        next.set(next.get() + kChunk);
        return (next.get() < end) & (held.get() <= kTile - kChunk);
      });
      sort_tile(held.get());
      held.set(min(held.get(), wanted));
      const Entry bar = tile_.load(held.get() - 1);  // matters only if more is to come, and then the run is full
      bar_key.set(bar.key);
      bar_position.set(bar.position);
      return next.get() < end;
    });
    ptx::for_range(unsigned_thread(), held.get(), kThreads,
                   [&](const ptx::Value& rank) { access.write(runs_, run, rank, tile_.load(rank)); });
    // A row in the wrong order has the tile sorted for every chunk.
    const Dim chunks = p_.rows * ceil_div(p_.length, kChunk);
    writer_.launch("sort_runs", {.grid = {product(blocks) * enabled, 1, 1},
                                 .threads = kThreads,
                                 .shared_bytes = tile_bytes_ + 8 * kThreads,
                                 .parts = p_.job.parts_for(chunks * enabled, kTileWork)});
  }

 private:
  ptx::Value size(const Dim& size) { return writer_.size(size, Type::U32); }

  // Gives the number of entries that the tile holds afterwards.
  ptx::Value admit_chunk(const RowAccess& access, const ptx::Value& begin, const ptx::Value& end,
                         const ptx::Value& held, const Entry& bar) const {
    std::array<Entry, kChunk / kThreads> entries;
    std::array<ptx::Value, kChunk / kThreads> admitted;
    ptx::Value count = ptx::Value::integer(Type::U32, 0);
    for (size_t n = 0; n < entries.size(); ++n) {
      const ptx::Value position = begin + unsigned_thread() + static_cast<int>(n) * kThreads;
      entries[n] = access.entry(access.element(position, position < end), position);
      admitted[n] = (position < end) & precedes(entries[n], bar);
      count = count + convert(admitted[n], Type::U32);
    }
    const ptx::Prefix prefix = scan_threads(count, std::plus<>(), ptx::Value::integer(Type::U32, 0), 1, kThreads,
                                            ptx::shared_memory() + tile_bytes_);
    ptx::Value slot = held + prefix.before;
    for (size_t n = 0; n < entries.size(); ++n) {
      tile_.store(slot, entries[n], admitted[n]);
      slot = slot + convert(admitted[n], Type::U32);
    }
    return held + prefix.total;
  }

  void sort_tile(const ptx::Value& held) const {
    ptx::sync_block();
    std::vector<Entry> entries;
    for (int n = 0; n < kTile; n += kThreads) {
      const ptx::Value exists = unsigned_thread() + n < held;
      entries.push_back(select(exists, tile_.from(unsigned_thread()).load(n, exists), padding_entry(p_.key_type)));
    }
    sort_across_threads(entries, kThreads, tile_);
    for (int n = 0; n < kItems; ++n) tile_.from(unsigned_thread() * kItems).store(n, entries[n]);
    ptx::sync_block();
  }

  const Problem& p_;
  const Runs& runs_;
  KernelWriter writer_;
  EntryArray tile_ = EntryArray::in_shared(p_.key_type, ptx::shared_memory(), kTile);
  int tile_bytes_ = EntryArray::bytes_for(p_.key_type, kTile);
};

// The slots of another run among which an entry belongs.
struct Search {
  ptx::Value begin;
  ptx::Value end;
  ptx::Value wins_ties;
};

// For each search, the first slot that does not precede `key`.
ptx::Values find_places(const EntryArray& source, const ptx::Value& key, const std::vector<Search>& searches) {
  std::vector<ptx::Variable> passed;
  ptx::Value widest = ptx::Value::integer(Type::U32, 1);
  for (const Search& search : searches) {
    passed.emplace_back(search.begin);
    widest = max(widest, search.end - search.begin);
  }
  const ptx::Variable step(highest_bit(widest));
  ptx::do_while([&] {
    for (size_t n = 0; n < searches.size(); ++n) {
      const ptx::Value probe = passed[n].get() + step.get();
      const ptx::Value exists = probe <= searches[n].end;
      const ptx::Value other = ptx::load(source.from(probe).keys + -size_of(source.key_type), source.key_type, exists);
      passed[n].set(
          select(exists & ((other < key) | (searches[n].wins_ties & (other == key))), probe, passed[n].get()));
    }
    step.set(step.get() >> 1);
    return step.get() != 0;
  });
  ptx::Values places;
  for (const ptx::Variable& place : passed) places.push_back(place.get());
  return places;
}

// Each entry finds its own place, by searching the other runs of its group at once. A warp first places every eighth
// entry of its piece, which leaves the rest only a few slots to search.
void merge_runs(const Problem& p, const Runs& from, const Runs& to, const Dim& enabled) {
  constexpr int kGap = 8;
  constexpr int kPiece = (ptx::kWarpSize - 1) * kGap;
  constexpr int kWarps = kThreads / ptx::kWarpSize;
  KernelWriter writer(p.job.context);
  start_kernel();
  const Shape pieces{p.rows, ceil_div(p.length, from.span), ceil_div(from.run_length(p), kPiece)};
  const ptx::Value number =
      convert(ptx::block_index(), writer.index_type()) * kWarps + convert(ptx::warp_index(), writer.index_type());
  ptx::exit_if(number >= writer.size(product(pieces)));
  const ptx::Values piece = writer.unflatten(number, pieces);
  const ptx::Value entries = writer.size(from.entries(p), Type::U32);
  const ptx::Value run_length = writer.size(from.run_length(p), Type::U32);
  const ptx::Value run = convert(piece[1], Type::U32);
  const ptx::Value first = run * run_length + convert(piece[2], Type::U32) * kPiece;
  const ptx::Value end = min(min(first + kPiece, run * run_length + run_length), entries);
  ptx::exit_if(first >= end);
  const RowAccess access(p, writer, piece[0]);
  const EntryArray source = access.read_runs(from);
  const ptx::Value lane = unsigned_thread() % ptx::kWarpSize;

  std::vector<Search> runs;
  for (int other = 1; other < kWays; ++other) {
    const ptx::Value begin =
        select((run ^ other) < writer.size(pieces[1], Type::U32), (run ^ other) * run_length, entries);
    runs.push_back({begin, min(begin + run_length, entries), (run ^ other) < run});
  }
  const ptx::Values samples = find_places(source, source.load(min(first + lane * kGap, end - 1)).key, runs);

  ptx::for_range(first, end, ptx::kWarpSize, [&](const ptx::Value& start) {
    const ptx::Value slot = min(start + lane, end - 1);
    const Entry own = source.load(slot);
    const ptx::Value sample = (slot - first) / kGap;
    std::vector<Search> gaps;
    for (size_t n = 0; n < runs.size(); ++n)
      gaps.push_back({ptx::shuffle(samples[n], sample), ptx::shuffle(samples[n], sample + 1), runs[n].wins_ties});
    const ptx::Values places = find_places(source, own.key, gaps);
    ptx::Value rank = slot - run * run_length;
    for (size_t n = 0; n < runs.size(); ++n) rank = rank + (places[n] - runs[n].begin);
    ptx::if_then((start + lane < end) & (rank < writer.size(p.count, Type::U32)),
                 [&] { access.write(to, run / kWays, rank, own); });
  });
  const Dim blocks = ceil_div(product(pieces), kWarps) * enabled;
  writer.launch("sort_merge",
                {.grid = {blocks, 1, 1}, .threads = kThreads, .parts = p.job.parts_for(blocks, kTileWork)});
}

void sort_long_rows(const Problem& p, const Dim& enabled) {
  // A span can be longer than a tile only while the wanted entries leave room for a chunk.
  const Dim tiles = ceil_div(p.length, kTile);
  const Dim share = min(ceil_div(p.rows * tiles, 3 * p.job.processors()), min(tiles, kMostTilesInSpan));
  Runs runs{.span = max(share * is_above(kChunk + 1, p.count), 1) * kTile};
  runs.capacity = runs.entries(p);
  const auto add_storage = [&](Runs& of) {
    const Dim slots = p.rows * of.capacity * of.are_several(p);
    of.keys = p.job.context.add_scratch(slots * size_of(p.key_type));
    of.positions = p.job.context.add_scratch(slots * 4);
  };
  add_storage(runs);
  RunKernel(p, runs).generate(enabled);

  Runs merged = runs;
  const int64_t longest = std::min(p.length.range().max, int64_t{1} << 31);
  for (int64_t least_span = kTile; least_span < longest && runs.are_several(p) != 0; least_span *= kWays) {
    merged.span = runs.span * kWays;
    if (least_span == kTile) add_storage(merged);
    merge_runs(p, runs, merged, enabled * runs.are_several(p));
    std::swap(runs, merged);
  }
}

}  // namespace

void generate(const Sort& sort, const Job& job) {
  const Value& input = job.input(0);
  const Problem problem{job,
                        sort.descending,
                        input.type,
                        key_type_of(input.type),
                        product(std::span(input.shape).first(input.rank() - 1)),
                        input.shape.back(),
                        job.output(0).shape.back()};
  // A row of unknown length counts as short if one warp can sort it.
  const int64_t bound = problem.length.range().max;
  const int short_length = bound <= kTile ? job.fit(bound, 1, kTile) : kItems * ptx::kWarpSize;
  const Dim wanted = is_above(problem.count, 0);
  const Dim is_long = is_above(problem.length, short_length);
  if (is_long != 1) sort_short_rows(problem, short_length, wanted * (1 - is_long));
  if (wanted * is_long != 0) sort_long_rows(problem, wanted * is_long);
}

}  // namespace kiln::dense
