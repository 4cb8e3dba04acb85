#include "generation/decoder.hpp"

#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "base/integer.hpp"
#include "ptx/threads.hpp"
#include "runtime/execution/prepared_runs.hpp"

namespace kiln {
namespace {

constexpr int kFeedThreads = 256;
constexpr int kMaskElementsPerThread = 8;

// Makes a run's token inputs from the slots' histories, with a row of blocks for each slot. The mask keeps the cache's
// length, so that every token has the same shapes and addresses, and replays one CUDA graph. It also brings the
// sampler's draws from the host, so that a plain token needs no launch for copies.
KernelPtr load_feed_kernel(KernelLoader& kernels, const DecoderLayout& layout) {
  using namespace ptx;
  using ptx::Value;
  Builder builder(kernels.target());
  const auto size_parameter = [&] { return convert(builder.parameter(Type::U64), Type::I32); };
  const Address starts = address_parameter(builder);
  const Address history = address_parameter(builder);
  const Address ids = address_parameter(builder);
  const Address mask = address_parameter(builder);
  const Address positions = address_parameter(builder);
  const Value width = size_parameter();
  const Value capacity = size_parameter();
  const Address draws = address_parameter(builder);
  const Address staged_draws = address_parameter(builder);
  const Value draw_vectors = size_parameter();
  const Value row = block_index();
  const Value start = load(starts.element(row, 4), DType::I32);
  const auto write = [&](int input, const Address& tensor, const Value& index, const Value& value) {
    const DType type = layout.inputs[input].type;
    store(tensor.element(index, size_of(type)), type, convert(value, register_type(type)));
  };
  const Value first = block_index(1) * kFeedThreads + thread_index();
  const Value step = block_count(1) * kFeedThreads;
  for_range(row * step + first, draw_vectors, block_count() * step, [&](const Value& vector) {
    store_words(draws.element(vector, alignof(Draw)),
                load_words(staged_draws.element(vector, alignof(Draw)), alignof(Draw)), alignof(Draw));
  });
  for_range(first, capacity, step, [&](const Value& position) {
    write(layout.mask, mask, row * capacity + position,
          select(position < start + width, Value::integer(Type::I32, 1), 0));
  });
  for_range(first, width, step, [&](const Value& token) {
    const Value id = load(history.element(row * (capacity + 1) + start + token, 4), DType::I32);
    write(layout.ids, ids, row * width + token, id);
    for (int axis = 0; layout.positions >= 0 && axis < std::max<int64_t>(layout.position_axes, 1); ++axis)
      write(layout.positions, positions, (block_count() * axis + row) * width + token, start + token);
  });
  return finish_and_load(builder, kernels, "kiln_feed_tokens", kFeedThreads);
}

}  // namespace

// The tensors of one run.
class Decoder::Binding final : public OutputAllocator {
 public:
  Binding(const Decoder& decoder, int first_slot, const Shape& shape)
      : decoder_(decoder),
        first_slot_(first_slot),
        shape_(shape),
        sizes_(decoder.layout_.inputs.size()),
        inputs_(sizes_.size()) {
    const DecoderLayout& layout = decoder.layout_;
    const auto bind = [&](int input, std::vector<int64_t> sizes, CUdeviceptr address) {
      if (input >= 0)
        inputs_[input] = {layout.inputs[input].type, sizes_[input] = std::move(sizes), as_pointer(address)};
    };
    const std::vector<int64_t> tokens{shape.slots, shape.width};
    bind(layout.ids, tokens, decoder.ids_.address());
    bind(layout.mask, {shape.slots, decoder.setting_.capacity}, decoder.mask_.address());
    bind(layout.positions, layout.position_axes > 0 ? with_first(layout.position_axes, tokens) : tokens,
         decoder.positions_.address());
    bind(layout.scored, {shape.scored}, decoder.ids_.address());
    if (decoder.is_draft_head()) {
      const int64_t width = layout.hidden_bytes / size_of(layout.inputs[layout.hidden_input].type);
      bind(layout.hidden_input, {shape.slots, shape.width, width}, decoder.hidden_input_.address());
    }
    for (size_t number = 0; number < layout.carried.size(); ++number) {
      const DecoderLayout::Carried& carried = layout.carried[number];
      bind(carried.input, with_first(shape.slots, carried.shape), decoder.carried_at(number, first_slot));
    }
  }

  std::span<const RunInput> inputs() const { return inputs_; }
  bool has(int first_slot, const Shape& shape) const { return first_slot == first_slot_ && shape == shape_; }

  RunOutput allocate(int output, DType type, std::span<const int64_t> shape) override {
    const DecoderLayout& layout = decoder_.layout_;
    const auto give = [&](CUdeviceptr address, int64_t bytes_of_slot) {
      const ModelValue& declared = layout.outputs[output];
      if (type != declared.type || bytes_of(type, shape) != shape_.slots * bytes_of_slot) {
        fail(ErrorKind::Unsupported, "the output '{}' is {} [{}], and the generator expects {} bytes of {}",
             declared.name, type, join(shape), shape_.slots * bytes_of_slot, declared.type);
      }
      return RunOutput{as_pointer(address)};
    };
    if (output == layout.logits)
      return give(decoder_.logits_.address(), bytes_for(type, shape_.scored * layout.logits_width));
    if (output == layout.hidden_output)
      return give(decoder_.hidden_output_.address(), shape_.width * layout.hidden_bytes);
    const size_t number = output - layout.carried.front().output;
    return give(decoder_.carried_at(number, first_slot_), layout.carried[number].bytes());
  }

 private:
  static std::vector<int64_t> with_first(int64_t size, std::vector<int64_t> sizes) {
    sizes.insert(sizes.begin(), size);
    return sizes;
  }

  const Decoder& decoder_;
  int first_slot_;
  Shape shape_;
  std::vector<std::vector<int64_t>> sizes_;
  std::vector<RunInput> inputs_;
};

Decoder::Decoder(DecoderLayout layout, std::shared_ptr<Engine> engine, const DecoderSetting& setting,
                 Allocator& allocator, CUstream stream)
    : layout_(std::move(layout)),
      setting_(setting),
      stream_(stream),
      sampler_(engine->kernels(), allocator, stream, layout_.outputs[layout_.logits].type, layout_.vocabulary,
               setting.batch_rows),
      feed_(load_feed_kernel(engine->kernels(), layout_)),
      progress_(setting.slots, Progress(layout_.has_state())),
      engine_(std::move(engine)) {
  const auto allocate = [&](int64_t bytes) { return bytes > 0 ? allocator.allocate(bytes, stream, false) : Block(); };
  const int64_t tokens = std::max(setting.chunk, setting.batch_rows);
  ids_ = allocate(8 * tokens);
  mask_ = allocate(8 * setting.stride() * setting.slots);
  positions_ = allocate(8 * tokens * std::max<int64_t>(layout_.position_axes, 1));
  hidden_input_ = allocate(is_draft_head() ? tokens * layout_.hidden_bytes : 0);
  hidden_output_ = allocate(tokens * layout_.hidden_bytes);
  logits_ = allocate(bytes_for(layout_.outputs[layout_.logits].type, setting.batch_rows * layout_.logits_width));

  constexpr int64_t kAlignment = 256;
  int64_t bytes = 0;
  for (const DecoderLayout::Carried& carried : layout_.carried) {
    offsets_.push_back(bytes);
    bytes +=
        round_up(carried.bytes() * setting.slots * (carried.is_state ? 1 + Progress::kCheckpoints : 1), kAlignment);
  }
  carried_ = allocate(bytes);
  if (bytes > 0) KILN_CUDA(cuMemsetD8Async, carried_.address(), 0, bytes, stream);
}

Decoder::~Decoder() = default;

CUdeviceptr Decoder::carried_at(size_t number, int slot) const {
  return carried_.address() + offsets_[number] + slot * layout_.carried[number].bytes();
}

CUdeviceptr Decoder::state_at(size_t number, int slot, int place) const {
  return place == Progress::kZeros ? 0 : carried_at(number, (place - Progress::kLive) * setting_.slots + slot);
}

void Decoder::copy_state(Round& round, int slot, int place, int from_slot, int from_place) const {
  for (size_t number = 0; number < layout_.carried.size(); ++number) {
    if (!layout_.carried[number].is_state) continue;
    round.copy(state_at(number, slot, place), state_at(number, from_slot, from_place), layout_.carried[number].bytes());
  }
}

void Decoder::plan_copy(Round& round, int slot, int from, int common) {
  const Progress::Place place = progress_[from].furthest(common);
  progress_[slot].plan_copy(place.position);
  copy_state(round, slot, Progress::kLive, from, place.source);
  for (size_t number = 0; number < layout_.carried.size(); ++number) {
    const DecoderLayout::Carried& cache = layout_.carried[number];
    for (int64_t head = 0; !cache.is_state && head < cache.shape[0]; ++head) {
      const int64_t offset = head * (cache.bytes() / cache.shape[0]);
      round.copy(carried_at(number, slot) + offset, carried_at(number, from) + offset,
                 bytes_for(cache.type, place.position * cache.shape[2]));
    }
  }
  round.copy(setting_.hidden_at(slot, 0), setting_.hidden_at(from, 0), place.position * setting_.hidden_bytes);
  round.fence();
}

int Decoder::plan_runs(Round& round, std::span<const Row> rows, int width) {
  const auto joins = [&](size_t next) {
    if ((rows[next].slot - rows.front().slot + 1) * width > setting_.batch_rows) return false;
    for (int idle = rows[next - 1].slot + 1; idle < rows[next].slot; ++idle) {
      if (progress_[idle].position() + width > setting_.capacity) return false;
    }
    return true;
  };
  int runs = 0;
  for (; !rows.empty(); ++runs) {
    size_t count = 1;
    while (count < rows.size() && joins(count)) ++count;
    plan_run(round, rows.first(count), width);
    rows = rows.subspan(count);
  }
  return runs;
}

void Decoder::plan_run(Round& round, std::span<const Row> rows, int width) {
  const int first_slot = rows.front().slot;
  const bool scores_last = std::ranges::all_of(rows, [&](const Row& row) { return std::max(row.certain, 1) == width; });
  const Shape shape{rows.back().slot - first_slot + 1, width, scores_last ? 1 : width};
  const int64_t hidden_bytes = layout_.hidden_bytes;
  const int64_t logits_bytes = bytes_for(layout_.outputs[layout_.logits].type, layout_.logits_width);

  std::vector<int32_t> starts;
  std::vector<Progress::Moves> moves;
  std::vector<Draw> draws;
  auto row = rows.begin();
  for (int slot = first_slot; slot <= rows.back().slot; ++slot) {
    Progress& progress = progress_[slot];
    starts.push_back(progress.position());
    KILN_ASSERT(starts.back() + width <= setting_.capacity);
    if (row->slot != slot) {
      moves.push_back(progress.plan_ride());
      continue;
    }
    moves.push_back(progress.plan_run(width, row->certain, row->starts_turn));
    int64_t scored = (slot - first_slot) * shape.scored + (scores_last ? 0 : std::max(row->certain, 1) - 1);
    for (const Draw& draw : row->draws) draws.emplace_back(draw).logits = logits_.address() + logits_bytes * scored++;
    ++row;
  }

  bool has_restored = false;
  for (int number = 0; number < shape.slots; ++number) {
    const int slot = first_slot + number;
    if (is_draft_head()) {
      round.copy(hidden_input_.address() + number * hidden_bytes * width, setting_.hidden_at(slot, starts[number]),
                 width * hidden_bytes);
    }
    if (moves[number].restore == Progress::kLive) continue;
    copy_state(round, slot, Progress::kLive, slot, moves[number].restore);
    has_restored = true;
  }
  for (int number = 0; number < shape.slots; ++number) {
    const std::optional<int> checkpoint = moves[number].save;
    if (!checkpoint) continue;
    if (std::exchange(has_restored, false)) round.fence();
    copy_state(round, first_slot + number, *checkpoint, first_slot + number, Progress::kLive);
  }
  round.launch(*feed_, {shape.slots, ceil_div(setting_.capacity, kFeedThreads * kMaskElementsPerThread)},
               {round.stage(std::as_bytes(std::span(starts))), setting_.token_at(first_slot, is_draft_head() ? 1 : 0),
                ids_.address(), mask_.address(), positions_.address(), static_cast<uint64_t>(width),
                static_cast<uint64_t>(setting_.capacity), sampler_.draws(),
                round.stage(std::as_bytes(std::span(draws))), draws.size() * sizeof(Draw) / alignof(Draw)});

  if (!latest_ || !latest_->has(first_slot, shape)) latest_ = std::make_shared<Binding>(*this, first_slot, shape);
  round.add([this, binding = latest_](double& microseconds) { return run(*binding, microseconds); });
  sampler_.add_launches(round, std::ssize(draws));

  // A head's own last state stands in for the model's at its next guess.
  for (const Row& each : rows) {
    const int number = each.slot - first_slot;
    const CUdeviceptr states = hidden_output_.address() + number * hidden_bytes * width;
    if (!is_draft_head()) {
      round.copy(setting_.hidden_at(each.slot, starts[number]), states, width * hidden_bytes);
    } else if (!each.draws.empty()) {
      round.copy(setting_.hidden_at(each.slot, starts[number] + width), states + (width - 1) * hidden_bytes,
                 hidden_bytes);
    }
  }
  round.fence();
}

bool Decoder::run(Binding& binding, double& microseconds) {
  if (!prepared_) {
    engine_->run(binding.inputs(), binding, stream_);
    return true;
  }
  if (!prepared_->is_under_way()) prepared_->begin(binding.inputs(), binding, stream_);
  const bool is_queued = prepared_->step(microseconds);
  microseconds -= prepared_->slice_microseconds();
  return is_queued;
}

void Decoder::prepare(std::span<const Shape> shapes, bool tune) {
  std::unique_ptr<PreparedRuns> runs = engine_->make_prepared_runs();
  for (const Shape& shape : shapes) {
    // A later slot's small state may be unaligned, and then needs staging.
    Binding binding(*this, shape.slots < setting_.slots ? 1 : 0, shape);
    runs->prepare(binding.inputs(), binding, stream_, tune);
  }
  prepared_ = std::move(runs);
}

void Decoder::abandon() {
  std::ranges::for_each(progress_, &Progress::abandon);
  if (prepared_) prepared_->cancel();
}

void Decoder::settle() { std::ranges::for_each(progress_, &Progress::settle); }

}  // namespace kiln
