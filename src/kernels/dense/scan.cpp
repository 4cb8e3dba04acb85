// A block scans a segment of several lines, a tile at a time. When few lines would leave the GPU idle they are cut
// into segments, whose totals a first kernel finds. That reads the input twice, but adds in the same order every time.
#include <algorithm>

#include "kernels/dense/generators.hpp"
#include "kernels/expressions/operation.hpp"

namespace kiln::dense {
namespace {

struct Schedule {
  Shape shape;  // outer, length, inner
  int items;    // consecutive elements of a thread
  bool vectorized;
  int line_threads;
  bool lines_are_rows;  // otherwise neighbouring threads take neighbouring lines
  Dim lines;
  Dim line_blocks;
  Dim segment_length;
  Dim segments;

  int block_lines() const { return kThreads / line_threads; }
  int tile() const { return items * line_threads; }
};

Schedule schedule_for(const Scan& scan, const Job& job) {
  const std::span<const Dim> sizes = job.input(0).shape;
  const Dim& length = sizes[scan.axis];
  const Shape shape{product(sizes.first(scan.axis)), length, product(sizes.subspan(scan.axis + 1))};
  Schedule s{shape};
  s.lines_are_rows = shape[2] == 1;
  s.lines = shape[0] * shape[2];
  s.vectorized = s.lines_are_rows && length.is_multiple_of(4);
  s.items = !s.lines_are_rows || length.is_multiple_of(8) ? 8 : 4;
  const int most_threads = s.lines_are_rows ? kThreads : kThreads / job.fit(s.lines, 1, ptx::kWarpSize);
  const int least_threads = length.is_constant() ? 1 : std::min(most_threads, ptx::kWarpSize);
  s.line_threads = job.fit(ceil_div(length, s.items), least_threads, most_threads);
  s.line_blocks = ceil_div(s.lines, s.block_lines());

  // Every thread of a line adds up its share of the earlier totals, which limits their number.
  const Dim spare =
      floor_div(8 * job.processors(), max(s.line_blocks, 1)) * is_above(2 * job.processors(), s.line_blocks);
  const Dim tiles = ceil_div(length, s.tile());
  const Dim wanted = clamp(spare * is_above(tiles, 4), 1, 8 * s.line_threads);
  s.segment_length = max(ceil_div(tiles, wanted), 1) * s.tile();
  s.segments = ceil_div(length, s.segment_length);
  return s;
}

class ScanKernel {
 public:
  ScanKernel(const Scan& scan, const Job& job, const Schedule& schedule)
      : scan_(scan),
        job_(job),
        s_(schedule),
        writer_(job.context),
        type_(job.input(0).type),
        sum_type_(compute_type(type_)),
        combine_(combine_with(scan.op, type_)),
        identity_(emit_constant(identity_of(scan.op, sum_type_).scalar())) {
    start_kernel();
    const ptx::Values block = writer_.unflatten(widen(ptx::block_index()), Shape{s_.segments, s_.line_blocks});
    const ptx::Value thread = ptx::thread_index();
    segment_ = block[0];
    line_ =
        block[1] * s_.block_lines() + widen(s_.lines_are_rows ? thread / s_.line_threads : thread % s_.block_lines());
    part_ = widen(s_.lines_are_rows ? thread % s_.line_threads : thread / s_.block_lines());
    has_line_ = line_ < writer_.size(s_.lines);
  }

  void write_totals(BufferId totals) {
    const ptx::Variable sum(identity_);
    for_each_tile([&](const ptx::Value& position) { sum.set(combine_(sum.get(), running(read(position)).back())); });
    ptx::store(total_of(writer_.writes(totals), segment_), sum_type_, scan_parts(sum.get()).total,
               has_line_ & (part_ == 0));
    launch("scan_totals", is_above(s_.segments, 1));
  }

  void write_prefixes(std::optional<BufferId> totals) {
    const ptx::Variable carry(totals ? sum_of_earlier_segments(*totals) : identity_);
    for_each_tile([&](const ptx::Value& position) {
      const ptx::Values sums = running(read(position));
      const ptx::Prefix prefix = scan_parts(sums.back());
      const ptx::Value before = combine_(carry.get(), prefix.before);
      ptx::Values results;
      if (scan_.exclusive) results.push_back(before);
      for (int n = 0; std::ssize(results) < s_.items; ++n) results.push_back(combine_(before, sums[n]));
      write(position, results);
      carry.set(combine_(carry.get(), prefix.total));
    });
    launch("scan", 1);
  }

 private:
  ptx::Value widen(const ptx::Value& x) const { return convert(x, writer_.index_type()); }
  ptx::Value length() { return writer_.size(s_.shape[1]); }
  ptx::Value has(const ptx::Value& position) { return has_line_ & (position < length()); }

  void for_each_tile(const std::function<void(const ptx::Value&)>& body) {
    const ptx::Value span = writer_.size(s_.segment_length);
    const ptx::Value begin = segment_ * span;
    ptx::for_range(begin, begin + min(span, length() - begin), s_.tile(),
                   [&](const ptx::Value& tile) { body(tile + part_ * s_.items); });
  }

  // Of the lowest of `count` elements from `position` on, in the order of the scan.
  ptx::Address address(const ptx::Address& tensor, const ptx::Value& position, int count) {
    const Shape& shape = s_.shape;
    const ptx::Values line = writer_.unflatten(line_, Shape{shape[0], shape[2]});
    const ptx::Value place = scan_.reverse ? length() - count - position : position;
    return tensor.element((line[0] * length() + place) * writer_.size(shape[2]) + line[1], size_of(type_));
  }

  int access_width() const { return s_.vectorized ? s_.items : 1; }

  ptx::Values read(const ptx::Value& position) {
    const ptx::Address input = writer_.reads(job_.input_buffer(0));
    ptx::Values elements;
    for (int n = 0; n < s_.items; n += access_width()) {
      ptx::Values part =
          load_vector(address(input, position + n, access_width()), type_, access_width(), has(position + n));
      if (scan_.reverse) std::ranges::reverse(part);
      for (const ptx::Value& element : part) elements.push_back(select(has(position + n), element, identity_));
    }
    return elements;
  }

  void write(const ptx::Value& position, const ptx::Values& elements) {
    const ptx::Address output = writer_.writes(job_.output_buffer(0));
    for (int n = 0; n < s_.items; n += access_width()) {
      ptx::Values part(elements.begin() + n, elements.begin() + n + access_width());
      if (scan_.reverse) std::ranges::reverse(part);
      store_vector(address(output, position + n, access_width()), type_, part, has(position + n));
    }
  }

  ptx::Values running(ptx::Values elements) const {
    for (size_t n = 1; n < elements.size(); ++n) elements[n] = combine_(elements[n - 1], elements[n]);
    return elements;
  }

  ptx::Prefix scan_parts(const ptx::Value& x) const {
    const int first = s_.lines_are_rows ? 1 : s_.block_lines();
    return scan_threads(x, combine_, identity_, first, first * s_.line_threads, ptx::shared_memory());
  }

  ptx::Address total_of(const ptx::Address& totals, const ptx::Value& segment) {
    return totals.element(segment * writer_.size(s_.lines) + line_, size_of(sum_type_));
  }

  ptx::Value sum_of_earlier_segments(BufferId totals) {
    const ptx::Variable sum(identity_);
    ptx::for_range(part_, select(has_line_, segment_, 0), s_.line_threads, [&](const ptx::Value& earlier) {
      sum.set(combine_(sum.get(), ptx::load(total_of(writer_.reads(totals), earlier), sum_type_)));
    });
    return scan_parts(sum.get()).total;
  }

  void launch(const char* name, const Dim& enabled) {
    const Work tile_work{.global_lines = 2.0 * s_.items * kThreads};  // if each element has a cache line to itself
    const Dim blocks = s_.segments * s_.line_blocks * enabled;
    writer_.launch(name, {.grid = {blocks, 1, 1},
                          .threads = kThreads,
                          .shared_bytes = 8 * kThreads,
                          .parts = job_.parts_for(blocks * floor_div(s_.segment_length, s_.tile()), tile_work)});
  }

  const Scan& scan_;
  const Job& job_;
  const Schedule& s_;
  KernelWriter writer_;
  DType type_;
  DType sum_type_;
  ptx::Combine combine_;
  ptx::Value identity_;
  ptx::Value segment_;
  ptx::Value line_;
  ptx::Value part_;  // which of the line's threads this is
  ptx::Value has_line_;
};

}  // namespace

void generate(const Scan& scan, const Job& job) {
  const Schedule schedule = schedule_for(scan, job);
  std::optional<BufferId> totals;
  if (const Dim is_cut = is_above(schedule.segments, 1); is_cut != 0) {
    totals =
        job.context.add_scratch(is_cut * schedule.segments * schedule.lines * size_of(compute_type(job.input(0).type)));
    ScanKernel(scan, job, schedule).write_totals(*totals);
  }
  ScanKernel(scan, job, schedule).write_prefixes(totals);
}

}  // namespace kiln::dense
