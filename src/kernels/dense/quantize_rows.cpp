// A fast Hadamard transform. A thread holds runs of 16 neighbours, and the rest of a block is in the next lanes.
#include <algorithm>
#include <bit>

#include "base/integer.hpp"
#include "kernels/dense/generators.hpp"
#include "ptx/math.hpp"
#include "ptx/small_float.hpp"

namespace kiln::dense {
namespace {

using ptx::Values;

constexpr int kRun = 16;
constexpr int kRunsOfThread = 4;
constexpr int kLeastThreadsOfRow = 256 / kRun;
constexpr int kLeastThreads = 128;

Values load_run(const ptx::Address& address, DType type, const ptx::Value& exists) {
  constexpr int kVectorBytes = 16;
  Values run;
  for (int offset = 0; offset < kRun * size_of(type); offset += kVectorBytes)
    std::ranges::copy(ptx::load_vector(address + offset, type, kVectorBytes / size_of(type), exists),
                      std::back_inserter(run));
  return run;
}

// Each digit in base 4 makes x[k] + x[k ^ 1] + x[k ^ 2] - x[k ^ 3], from the sums and differences of pairs.
void rotate(Values& run, int block) {
  for (ptx::Value& x : run) x = x * (1.0F / static_cast<float>(block));
  for (int place = 1; place < kRun; place *= 4) {
    const Values x = run;
    for (int k = 0; k < kRun; ++k) {
      const int even = k & ~place;
      const int other = even ^ 2 * place;
      const ptx::Value sum = x[even] + x[even + place];
      const ptx::Value difference = x[other] - x[other + place];
      run[k] = k == even ? sum + difference : sum - difference;
    }
  }
  for (int lanes = 1; lanes * kRun < block; lanes *= 4) {
    for (ptx::Value& x : run) {
      const ptx::Value neighbour = ptx::shuffle_xor(x, lanes);
      x = x + neighbour + ptx::shuffle_xor(x - neighbour, 2 * lanes);
    }
  }
}

// A code is the low byte of a float whose last place is 1.
void store_codes(const ptx::Address& address, const Values& run, const ptx::Value& factor, const ptx::Value& exists) {
  Values codes;
  for (const ptx::Value& x : run)
    codes.push_back(ptx::bitcast(ptx::fma(x, factor, static_cast<float>(kRoundingShifter)), ptx::Type::U32));
  Values words;
  for (int first = 0; first < kRun; first += 4) words.push_back(ptx::low_bytes(codes, first, 1));
  ptx::store_words(address, words, kRun, exists);
}

}  // namespace

void generate(const QuantizeRows& quantize, const Job& job) {
  const DType type = job.input(0).type;
  const Dim& rows = job.output(0).shape[0];
  const auto runs = static_cast<int>(job.output(0).shape[1].constant() / kRun);
  const int row_threads = job.fit(ceil_div(runs, kRunsOfThread), kLeastThreadsOfRow, 2 * kThreads);
  const int threads = std::max(row_threads, kLeastThreads);

  KernelWriter writer(job.context);
  const auto index = [&](const ptx::Value& value) { return ptx::convert(value, writer.index_type()); };
  const ptx::Value row = index(ptx::block_index()) * (threads / row_threads) + index(ptx::thread_index() / row_threads);
  const ptx::Value own = ptx::thread_index() % row_threads;
  const ptx::Value has_row = row < writer.size(rows);
  const ptx::Value first_run = row * runs + index(own);
  const int run_bytes = kRun * size_of(type);
  const ptx::Address source = writer.reads(job.input_buffer(0)).element(first_run, run_bytes);
  const auto exists = [&](int further) { return has_row & (own < runs - further); };

  start_kernel();
  std::vector<Values> held;
  for (int further = 0; further < runs; further += row_threads)
    held.push_back(load_run(source + further * run_bytes, type, exists(further)));
  Values sizes;
  for (Values& run : held) {
    rotate(run, quantize.block);
    for (const ptx::Value& x : run) sizes.push_back(ptx::abs(x));
  }
  const ptx::Value peak = scan_threads(ptx::fold(sizes, ptx::max_or_nan), ptx::max_or_nan,
                                       ptx::Value::real(ptx::Type::F32, 0), 1, row_threads, ptx::shared_memory())
                              .total;
  const ptx::Value factor = ptx::divide(ptx::Value::real(ptx::Type::F32, QuantizeRows::kLargestCode),
                                        ptx::max(peak, QuantizeRows::kLeastPeak), ptx::Accuracy::Full);
  const ptx::Address codes = writer.writes(job.output_buffer(0)).element(first_run, kRun);
  for (int further = 0; further < runs; further += row_threads)
    store_codes(codes + further * kRun, held[further / row_threads], factor, exists(further));
  ptx::store(writer.writes(job.output_buffer(1)).element(row, 4), DType::F32, peak, has_row & (own == 0));
  writer.launch("rotate_rows", {.grid = {ceil_div(rows, threads / row_threads), 1, 1},
                                .threads = threads,
                                .shared_bytes = row_threads > ptx::kWarpSize ? 8 * threads : 0});
}

}  // namespace kiln::dense
