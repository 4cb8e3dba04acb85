// A block decides on one chunk of a row's boxes, a thread on each. It first finds which of its own boxes overlap, then
// tests them against the boxes that earlier chunks keep as those are published, and last resolves and publishes its
// own.
#include "kernels/dense/generators.hpp"
#include "ptx/math.hpp"

namespace kiln::dense {
namespace {

using ptx::Type;
using Box = ptx::Values;

constexpr int kBoxBytes = 16;
constexpr int kUnroll = 4;
constexpr double kTestInstructions = 28;
constexpr Work kChunkPairWork{.instructions = kTestInstructions * kWarps * kThreads};

ptx::Value area_of(const Box& box) { return multiply_rounded(box[2] - box[0], box[3] - box[1]); }

// Every step rounds on its own, so that a ratio right at the threshold falls on the same side as on a CPU.
ptx::Value overlaps(const Box& a, const Box& b, const ptx::Value& threshold) {
  const Box common{max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])};
  const ptx::Value intersection = area_of(common);
  const ptx::Value both = area_of(a) + area_of(b) - intersection;
  const ptx::Value may_overlap =
      (common[2] > common[0]) & (common[3] > common[1]) & (intersection >= threshold * 0.99F * both);
  const ptx::Variable result(false);
  ptx::if_then(may_overlap, [&] { result.set(divide(intersection, both, ptx::Accuracy::Full) > threshold); });
  return result.get();
}

class SuppressKernel {
 public:
  // `control` has the ticket counter, and then a word for each row: its decided chunks above its kept boxes.
  SuppressKernel(const Job& job, BufferId control, BufferId kept_boxes)
      : job_(job), control_(control), kept_boxes_(kept_boxes), writer_(job.context) {}

  void generate() {
    const Shape& shape = job_.input(1).shape;
    const Shape blocks{ceil_div(shape[1], kThreads), shape[0]};
    start_kernel();
    const ptx::Value ticket = draw_ticket(writer_.writes(control_), mailbox_);
    const ptx::Values block = writer_.unflatten(convert(ticket, writer_.index_type()), blocks);
    const ptx::Value row_start = block[1] * writer_.size(shape[1]);
    const ptx::Value column = block[0] * kThreads + convert(ptx::thread_index(), writer_.index_type());
    const ptx::Value exists = column < writer_.size(shape[1]);
    const ptx::Value number = row_start + column;
    progress_ = writer_.writes(control_).element(block[1] + 1, 8);
    kept_ = writer_.writes(kept_boxes_).element(row_start, kBoxBytes);

    const ptx::Value limit = ptx::load(writer_.reads(job_.input_buffer(2)), DType::I64);
    limit_ = convert(min(max(limit, 0), writer_.size(shape[1], Type::I64)), Type::I32);
    threshold_ = ptx::load(writer_.reads(job_.input_buffer(3)), DType::F32);
    const ptx::Value eligible =
        ptx::load(writer_.reads(job_.input_buffer(1)).element(number, 1), DType::Bool, exists) & (limit_ > 0);
    const ptx::Variable is_kept(false);
    // A chunk without an eligible box has only such chunks after it, so nobody waits for it.
    ptx::if_then(sync_block_any(eligible), [&] {
      box_ = load_vector(writer_.reads(job_.input_buffer(0)).element(number, kBoxBytes), DType::F32, 4, exists);
      is_kept.set(decide(block[0], eligible));
    });
    ptx::store(writer_.writes(job_.output_buffer(0)).element(number, 1), DType::Bool, is_kept.get(), exists);
    // At worst all are kept, and a block tests its chunk against every other.
    writer_.launch("suppress", {.grid = {product(blocks), 1, 1},
                                .threads = kThreads,
                                .shared_bytes = kThreads * kBoxBytes + 64,
                                .parts = job_.parts_for(product(blocks) * (blocks[0] + 1), kChunkPairWork)});
  }

 private:
  ptx::Value decide(const ptx::Value& chunk, const ptx::Value& eligible) const {
    const ptx::Values rivals = overlapping_earlier_threads();
    const ptx::Variable alive(eligible);
    const ptx::Value kept_before = test_against_earlier_chunks(chunk, alive);
    const ptx::Variable is_kept(false);
    ptx::if_then(kept_before < limit_, [&] {
      const ptx::Value survives = resolve(alive.get(), rivals);
      const ptx::Prefix rank = scan_threads(convert(survives, Type::I32), std::plus<>(),
                                            ptx::Value::integer(Type::I32, 0), 1, kThreads, boxes_);
      is_kept.set(survives & (kept_before + rank.before < limit_));
      store_vector(kept_.element(kept_before + rank.before, kBoxBytes), DType::F32, box_, is_kept.get());
      publish_progress(progress_, convert(min(rank.total, limit_ - kept_before), Type::U64) + (int64_t{1} << 32));
    });
    return is_kept.get();
  }

  // One word for each warp.
  ptx::Values overlapping_earlier_threads() const {
    store_vector(boxes_.element(ptx::thread_index(), kBoxBytes), DType::F32, box_);
    ptx::sync_block();
    ptx::Values words;
    for (int first = 0; first < kThreads; first += ptx::kWarpSize) {
      const ptx::Variable word(ptx::Value::integer(Type::U32, 0));
      ptx::for_range(0, min(ptx::thread_index() - first, ptx::kWarpSize), 1, [&](const ptx::Value& lane) {
        const Box other = load_vector((boxes_ + first * kBoxBytes).element(lane, kBoxBytes), DType::F32, 4);
        word.set(word.get() | convert(overlaps(box_, other, threshold_), Type::U32) << lane);
      });
      words.push_back(word.get());
    }
    return words;
  }

  // Gives the number of boxes that they keep.
  ptx::Value test_against_earlier_chunks(const ptx::Value& chunk, const ptx::Variable& alive) const {
    const ptx::Value earlier_chunks = convert(chunk, Type::U64);
    const ptx::Variable decided(ptx::Value::integer(Type::U64, 0));
    const ptx::Variable tested(ptx::Value::integer(Type::I32, 0));
    ptx::do_while([&] {
      const ptx::Value progress = wait_for_progress(progress_, min(decided.get() + 1, earlier_chunks) << 32, mailbox_);
      const ptx::Value kept = bitcast(low_half(progress), Type::I32);
      ptx::for_range(
          tested.get(), select(alive.get() & (kept < limit_), kept, 0), kUnroll, [&](const ptx::Value& first) {
            std::vector<Box> others;  // past the end they are empty, and overlap nothing
            for (int n = 0; n < kUnroll; ++n) {
              others.push_back(
                  load_vector(kept_.element(first, kBoxBytes) + n * kBoxBytes, DType::F32, 4, first + n < kept));
            }
            for (const Box& other : others) alive.set(alive.get() & ~overlaps(box_, other, threshold_));
          });
      tested.set(kept);
      decided.set(progress >> 32);
      return (decided.get() < earlier_chunks) & (kept < limit_);
    });
    return tested.get();
  }

  // The greedy choice is the one fixed point of "survive unless an earlier survivor overlaps". Each round settles one
  // more link of every chain of overlaps, and chains are short.
  ptx::Value resolve(const ptx::Value& alive, const ptx::Values& rivals) const {
    const ptx::Variable survives(alive);
    ptx::do_while([&] {
      const ptx::Value before = survives.get();
      ptx::store(votes_.element(ptx::warp_index(), 4), DType::U32, ballot(before), ptx::lane_index() == 0);
      ptx::sync_block();
      const ptx::Values survivors = load_vector(votes_, DType::U32, kWarps);
      ptx::Value threats = ptx::Value::integer(Type::U32, 0);
      for (int warp = 0; warp < kWarps; ++warp) threats = threats | (rivals[warp] & survivors[warp]);
      survives.set(alive & (threats == 0));
      return sync_block_any(survives.get() != before);
    });
    return survives.get();
  }

  const Job& job_;
  BufferId control_;
  BufferId kept_boxes_;
  KernelWriter writer_;
  ptx::Address boxes_ = ptx::shared_memory();
  ptx::Address votes_ = boxes_ + kThreads * kBoxBytes;
  ptx::Address mailbox_ = votes_ + 4 * kWarps;
  ptx::Address progress_{};
  ptx::Address kept_{};
  ptx::Value limit_;
  ptx::Value threshold_;
  Box box_;
};

}  // namespace

void generate(const Suppress& /*suppress*/, const Job& job) {
  const Shape& shape = job.input(1).shape;
  const BufferId control = job.add_cleared_words(shape[0] + 1);
  SuppressKernel(job, control, job.context.add_scratch(product(shape) * kBoxBytes)).generate();
}

}  // namespace kiln::dense
