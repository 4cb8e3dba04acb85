#include "kernels/sinks/partial_sums.hpp"

#include "ptx/pipeline.hpp"
#include "ptx/threads.hpp"

namespace kiln {

namespace {

constexpr int kLaneBytes = 16;  // a lane's four sums of one tile
constexpr int kTileBytes = kLaneBytes * ptx::kWarpSize;

int bytes_of(const ptx::Accumulators& sums) { return static_cast<int>(sums.all().size()) / 4 * kTileBytes; }

DType type_of(const ptx::Accumulators& sums) {
  return ptx::is_float(sums.all()[0].storage().type()) ? DType::F32 : DType::I32;
}

void store_sums(const ptx::Accumulators& sums, const ptx::Address& own) {
  for (size_t first = 0; first < sums.all().size(); first += 4) {
    ptx::Values tile;
    for (const ptx::Variable& sum : sums.all().subspan(first, 4)) tile.push_back(sum.get());
    ptx::store_vector(own + static_cast<int>(first) / 4 * kTileBytes, type_of(sums), tile);
  }
}

void load_sums(const ptx::Accumulators& sums, const ptx::Address& own, bool add) {
  for (size_t first = 0; first < sums.all().size(); first += 4) {
    const ptx::Values tile = ptx::load_vector(own + static_cast<int>(first) / 4 * kTileBytes, type_of(sums), 4);
    for (size_t number = 0; number < 4; ++number) {
      const ptx::Variable& sum = sums.all()[first + number];
      sum.set(add ? sum.get() + tile[number] : tile[number]);
    }
  }
}

}  // namespace

int bytes_to_sum_across_warps(int words, int owners, int slices) {
  return (words + 3) / 4 * kTileBytes * owners * (slices - 1);
}

void join_across_warps(const ptx::Address& buffer, std::span<const Partials> partials, const WarpSlices& warp) {
  std::vector<std::pair<ptx::Variable, const ptx::Combine*>> words;
  for (const Partials& each : partials) {
    for (const ptx::Variable& word : each.words) words.emplace_back(word, &each.combine);
  }
  const auto count = static_cast<int>(words.size());
  const int warp_bytes = bytes_to_sum_across_warps(count, 1, 2);
  const ptx::Address own = buffer + (warp.owner * warp_bytes + ptx::lane_index() * kLaneBytes);
  const auto place = [&](const ptx::Value& other, int word) {
    return own + other * (warp.owners * warp_bytes) + word / 4 * kTileBytes;
  };
  ptx::if_then(warp.slice != 0, [&] {
    for (int first = 0; first < count; first += 4) {
      ptx::Values four;
      for (int word = first; word < first + 4; ++word)
        four.push_back(ptx::bitcast(words[std::min(word, count - 1)].first.get(), ptx::Type::U32));
      ptx::store_words(place(warp.slice - 1, first), four, kLaneBytes);
    }
  });
  ptx::sync_block();
  ptx::if_then(warp.slice == 0, [&] {
    for (int other = 0; other + 1 < warp.slices; ++other) {
      ptx::Values four;
      for (int word = 0; word < count; ++word) {
        if (word % 4 == 0) four = ptx::load_words(place(other, word), kLaneBytes);
        const auto& [total, combine] = words[word];
        total.set((*combine)(total.get(), ptx::bitcast(four[word % 4], total.storage().type())));
      }
    }
  });
}

void sum_across_warps(Frame& frame, const ptx::Accumulators& sums, const WarpSlices& warp, const ptx::Body& next) {
  if (warp.slices == 1) return next();
  join_across_warps(frame.allocate((warp.slices - 1) * warp.owners * bytes_of(sums)),
                    std::array{Partials{sums.all(), std::plus()}}, warp);
  ptx::if_then(warp.slice == 0, next);
}

int bytes_to_sum_across_cluster(int accumulators, int warps, int blocks) {
  return bytes_to_sum_across_warps(accumulators, (warps + blocks - 1) / blocks, blocks);
}

void sum_across_cluster(const ptx::Accumulators& sums, const ptx::Address& buffer, const ptx::Value& warp,
                        const ptx::Value& block, int blocks, const ptx::Body& next) {
  if (blocks == 1) return next();
  const ptx::Value owner = warp % blocks;
  const ptx::Address own = buffer + (warp / blocks * ((blocks - 1) * bytes_of(sums)) + ptx::lane_index() * kLaneBytes);
  ptx::wait_for_cluster();
  ptx::if_then(block != owner, [&] {
    store_sums(sums,
               ptx::in_block_of_cluster(own + ptx::select(block > owner, block - 1, block) * bytes_of(sums), owner));
  });
  ptx::arrive_at_cluster();
  ptx::wait_for_cluster();
  ptx::if_then(block == owner, [&] {
    for (int other = 0; other + 1 < blocks; ++other) load_sums(sums, own + other * bytes_of(sums), true);
    next();
  });
}

ptx::Value arrives_last(const ptx::Address& counter, const ptx::Value& count) {
  const ptx::Variable arrived(0);
  ptx::sync_warp();
  ptx::if_then(ptx::lane_index() == 0, [&] {
    ptx::fence_device();
    arrived.set(ptx::atomic_add(counter, 1));
    ptx::fence_device();
  });
  ptx::sync_warp();
  const ptx::Value is_last = ptx::shuffle(arrived.get(), 0) == count - 1;
  ptx::store(counter, DType::I32, 0, is_last & (ptx::lane_index() == 0));
  return is_last;
}

void sum_across_blocks(Frame& frame, const ptx::Accumulators& sums, const ptx::Value& owner, const Dim& owners,
                       const ptx::Value& slice, int slices, const ptx::Body& next) {
  if (slices == 1) return next();
  const ptx::Address all = frame.writes(frame.context().add_scratch(owners * slices * bytes_of(sums)));
  const ptx::Address counter = frame.writes(frame.context().add_counters(owners * 4)).element(owner, 4);
  const ptx::Address own = all.element(owner, slices * bytes_of(sums)) + ptx::lane_index() * kLaneBytes;
  store_sums(sums, own.element(slice, bytes_of(sums)));
  ptx::if_then(arrives_last(counter, slices), [&] {
    for (int other = 0; other < slices; ++other)
      load_sums(sums, own.in(ptx::Space::Coherent) + other * bytes_of(sums), other > 0);
    next();
  });
}

Work work_to_sum(int accumulators, int owners, int warp_slices, int block_slices) {
  constexpr double kInstructionsPerSum = 1.5;  // a share of a store and of a load, and an addition
  const double bytes = static_cast<double>(accumulators) / 4 * kTileBytes * owners;
  Work work;
  if (warp_slices > 1) {
    work += {.instructions = kInstructionsPerSum * accumulators * owners * (warp_slices - 1),
             .local_bytes = 2 * bytes * (warp_slices - 1),
             .barriers = 2};
  }
  if (block_slices > 1) {
    // The last block reads what all have written.
    work += {.instructions = kInstructionsPerSum * accumulators * owners * block_slices,
             .global_bytes = bytes * (1 + block_slices),
             .global_lines = bytes * (1 + block_slices) / kLineBytes,
             .fences = 1};
  }
  return work;
}

}  // namespace kiln
