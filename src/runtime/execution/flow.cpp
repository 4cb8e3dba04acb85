#include "runtime/execution/flow.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <list>
#include <numeric>
#include <utility>

#include "base/cancellation.hpp"
#include "base/error.hpp"
#include "graph/scalar.hpp"
#include "runtime/execution/flow_data.hpp"
#include "runtime/model/trip_counter.hpp"

namespace kiln {
namespace {

struct Frame {
  const Frame* outer;
  const Region& region;
  std::map<std::string, Datum, std::less<>> values;

  Datum find(const std::string& name) const {
    if (const auto value = values.find(name); value != values.end()) return value->second;
    if (const auto constant = region.constants.find(name); constant != region.constants.end())
      return Datum::of(constant->second);
    if (!outer) fail(ErrorKind::InvalidArgument, "the model never computes '{}'", name);
    return outer->find(name);
  }
};

struct WaitingControl final : RunControl {
  bool may_wait() const override { return true; }
};

// One run.
class Walk final : OutputAllocator, FlowDevice {
 public:
  Walk(CompiledModel& model, ExecutionPool& pool, Allocator& allocator, RunSeeds& seeds, int64_t max_loop_trips,
       CUstream stream, std::vector<KernelEvent>* profile)
      : model_(model),
        pool_(pool),
        allocator_(allocator),
        seeds_(seeds),
        max_loop_trips_(max_loop_trips),
        stream_(stream),
        profile_(profile) {}
  // Memory must be idle when it is freed.
  ~Walk() { driver().cuStreamSynchronize(stream_); }
  Walk(const Walk&) = delete;
  Walk& operator=(const Walk&) = delete;

  void run(std::span<const RunInput> inputs, OutputAllocator& outputs) {
    Data given;
    for (const RunInput& input : inputs)
      given.push_back({input.type, {input.shape.begin(), input.shape.end()}, input.data, input.on_host});
    // Or each trip would send them again.
    for (Datum& input : given) {
      if (input.on_host && input.bytes() > int64_t{Staging::kInlineBytes}) input = stack({&input, 1}, input.shape);
    }
    int number = 0;
    Data results = run_region(*model_.regions(), nullptr, given);
    // An output may share its memory with an input that is itself another output.
    for (Datum& result : results) {
      if (result.type == DType::Undefined) fail(ErrorKind::Unsupported, "an output of the model is not a tensor");
      if (!result.owner) result = stack({&result, 1}, result.shape);
    }
    for (const Datum& result : results) copy(result, outputs.allocate(number++, result.type, result.shape));
    wait();
  }

 private:
  // Blocks are reused within the run, which the stream's order makes safe.
  Datum make(DType type, std::vector<int64_t> shape) {
    constexpr uint64_t kSmallestBlock = 512;
    Datum datum{type, std::move(shape)};
    const auto bytes = static_cast<int64_t>(std::bit_ceil(std::max<uint64_t>(datum.bytes(), kSmallestBlock)));
    std::list<Block>& free = free_blocks_[bytes];
    if (free.empty()) free.push_back(allocator_.allocate(bytes, stream_));
    const auto block = free.begin();
    used_blocks_.splice(used_blocks_.end(), free, block);
    datum.data = as_pointer(block->address());
    datum.owner = {&*block, [this, &free, block](const Block*) { free.splice(free.begin(), used_blocks_, block); }};
    return datum;
  }

  RunOutput allocate(int output, DType type, std::span<const int64_t> shape) override {
    made_[output] = make(type, {shape.begin(), shape.end()});
    return {const_cast<void*>(made_[output].data)};
  }

  void copy(const Datum& from, const RunOutput& to) const {
    const int64_t bytes = from.bytes();
    if (bytes == 0) return;
    const Copy whole{to.data, from.data, static_cast<size_t>(bytes)};
    if (from.on_host && to.on_host) {
      std::memcpy(to.data, from.data, bytes);
    } else if (from.on_host && Staging::is_needed(from.data, whole.bytes)) {
      model_.device().staging.upload(whole, stream_);
    } else if (from.on_host) {
      KILN_CUDA(cuMemcpyHtoDAsync, device_address(to.data), from.data, bytes, stream_);
    } else if (to.on_host && Staging::is_needed(to.data, whole.bytes)) {
      model_.device().staging.download({&whole, 1}, stream_);
    } else if (to.on_host) {
      KILN_CUDA(cuMemcpyDtoHAsync, to.data, device_address(from.data), bytes, stream_);
    } else {
      KILN_CUDA(cuMemcpyDtoDAsync, device_address(to.data), device_address(from.data), bytes, stream_);
    }
  }

  // A fault must end the run before its garbage steers a loop.
  void wait() const {
    KILN_CUDA(cuStreamSynchronize, stream_);
    std::optional<std::string> first;
    while (auto fault = pool_.take_fault(stream_)) first = first ? first : fault;
    if (first) throw Error(ErrorKind::InvalidArgument, *first);
  }

  std::vector<int64_t> read_integers(const Datum& tensor) override {
    std::vector<std::byte> bytes(tensor.bytes());
    copy(tensor, {bytes.data(), true});
    if (!tensor.on_host) wait();
    std::vector<int64_t> values;
    for (size_t offset = 0; offset < bytes.size(); offset += size_of(tensor.type))
      values.push_back(read_scalar(tensor.type, &bytes[offset]).integer);
    return values;
  }

  Data run_piece(const std::string& key, const Model& model, const Data& inputs) override {
    for (size_t number = 0; number < inputs.size(); ++number) {
      if (inputs[number].type == DType::Undefined)
        fail(ErrorKind::InvalidArgument, "'{}' is read as a tensor, but is not one", model.inputs[number].name);
    }
    const auto make_typed = [&] {
      Model typed = model;
      for (size_t number = 0; number < inputs.size(); ++number) {
        if (typed.inputs[number].type == DType::Undefined) typed.inputs[number].type = inputs[number].type;
      }
      return typed;
    };
    Variants& piece =
        with_last_resort([&]() -> Variants& { return model_.piece(key, make_typed); }, allocator_.last_resort);
    std::vector<RunInput> views;
    for (const Datum& input : inputs) views.push_back({input.type, input.shape, input.data, input.on_host});
    made_.assign(model.outputs.size(), {});
    run_graph(piece, pool_, stream_, {views, *this, seeds_.next(), &control_, profile_});
    keep_pace();
    return std::exchange(made_, {});
  }

  // The host stays a few milliseconds ahead of the GPU, however long the pieces are.
  void keep_pace() {
    constexpr double kPortionMs = 10;
    constexpr int kMostPieces = 64;
    if (++pieces_in_portion_ < pieces_per_portion_) return;
    pacer_.end_portion(stream_);
    const double portion_ms = std::exchange(since_portion_, {}).milliseconds();
    if (portion_ms > kPortionMs)
      pieces_per_portion_ = std::max(static_cast<int>(pieces_per_portion_ * kPortionMs / portion_ms), 1);
    if (portion_ms < kPortionMs / 4) pieces_per_portion_ = std::min(2 * pieces_per_portion_, kMostPieces);
    pieces_in_portion_ = 0;
  }

  Data run_region(const Region& region, const Frame* outer, const Data& inputs) {
    if (inputs.size() != region.inputs.size()) {
      fail(ErrorKind::InvalidArgument, "a graph has {} inputs, but {} were given", region.inputs.size(), inputs.size());
    }
    throw_if_cancelled();
    Frame frame{outer, region};
    for (size_t number = 0; number < inputs.size(); ++number) frame.values[region.inputs[number].name] = inputs[number];
    auto dead = region.dead_after.begin();
    for (const auto& step : region.steps) {
      if (const auto* piece = std::get_if<Model>(&step)) {
        Data operands;
        for (const ModelValue& input : piece->inputs) operands.push_back(frame.find(input.name));
        const Data results = run_piece(format("{}", static_cast<const void*>(piece)), *piece, operands);
        for (size_t number = 0; number < results.size(); ++number)
          frame.values[piece->outputs[number].name] = results[number];
      } else {
        const auto& driven = std::get<DrivenNode>(step);
        const Data results = drive(driven, frame);
        if (results.size() != driven.node.outputs.size())
          reject(driven.node, "its outputs and those of its body do not agree");
        for (size_t number = 0; number < results.size(); ++number)
          frame.values[driven.node.outputs[number]] = results[number];
      }
      for (const std::string& name : *dead++) frame.values.erase(name);
    }
    Data outputs;
    for (const ModelValue& output : region.outputs)
      outputs.push_back(output.name.empty() ? Datum{} : frame.find(output.name));
    return outputs;
  }

  Data drive(const DrivenNode& driven, const Frame& frame) {
    const ModelNode& node = driven.node;
    Data inputs;
    for (const std::string& name : node.inputs) inputs.push_back(name.empty() ? Datum{} : frame.find(name));
    if (node.op_type == "If") return run_region(driven.bodies[read(node, inputs.at(0)) != 0 ? 0 : 1], &frame, {});
    if (node.op_type == "Loop") return loop(driven, frame, std::move(inputs));
    if (node.op_type == "Scan") return scan(driven, frame, std::move(inputs));
    if (node.op_type == "SequenceMap") return map_sequences(driven, frame, inputs);
    return {run_container_node(*this, node, inputs)};
  }

  Data map_sequences(const DrivenNode& driven, const Frame& frame, const Data& inputs) {
    const ModelNode& node = driven.node;
    const size_t length = tensors_of(node, inputs.at(0)).size();
    std::vector<Data> collected(node.outputs.size());
    for (size_t position = 0; position < length; ++position) {
      Data operands;
      for (const Datum& input : inputs) {
        if (input.items && input.length != length) reject(node, "the sequences differ in length");
        operands.push_back(input.items ? tensors_of(node, input)[position] : input);
      }
      take_results(node, run_region(driven.bodies[0], &frame, operands), {}, collected);
    }
    Data sequences;
    for (Data& tensors : collected) sequences.push_back(Datum::sequence(std::move(tensors)));
    return sequences;
  }

  // Moves a trip's first results into `state` and adds the others to `collected`.
  void take_results(const ModelNode& node, const Data& results, std::span<Datum> state,
                    std::vector<Data>& collected) const {
    if (results.size() != state.size() + collected.size())
      reject(node, "its outputs and those of its body do not agree");
    std::copy_n(results.begin(), state.size(), state.begin());
    for (size_t number = 0; number < collected.size(); ++number)
      collected[number].push_back(results[state.size() + number]);
  }

  // Likewise for the second body, whose collected results are stacks.
  void take_batch(const DrivenNode& driven, const Data& results, std::span<Datum> state,
                  std::vector<Data>& collected) const {
    take_results(driven.node, results, state, collected);
    for (Data& trips : collected) {
      Datum each = trips.back();
      trips.pop_back();
      if (each.shape.at(0) != driven.batch_trips) reject(driven.node, "its trips give different shapes");
      each.shape.erase(each.shape.begin());
      for (int trip = 0; trip < driven.batch_trips; ++trip) {
        trips.push_back(each);
        each.data = static_cast<const std::byte*>(each.data) + each.bytes();
      }
    }
  }

  int64_t limit_of(const DrivenNode& driven, const Frame& frame, const Datum& given) {
    if (given.type == DType::Undefined) return std::numeric_limits<int64_t>::max();
    std::vector<Tensor> shapes;
    for (size_t number = 0; driven.limit && number < driven.limit->inputs.size(); ++number) {
      const Datum measured = frame.find(driven.limit->inputs[number].name);
      shapes.push_back({measured.type, measured.shape});
    }
    const std::optional<int64_t> known = driven.limit ? integer_on_host(*driven.limit, shapes) : std::nullopt;
    return known ? *known : read(driven.node, given);
  }

  // `state` is that of the first trip.
  std::optional<TripCounter> counter_of(const DrivenNode& driven, const Frame& frame, const Data& state) {
    using Kind = TripCounter::Input::Kind;
    const std::vector<ModelValue>& own = driven.bodies[0].inputs;
    if (!driven.counter || own.size() != state.size()) return std::nullopt;
    std::vector<std::pair<Kind, Datum>> sources;
    for (const ModelValue& input : driven.counter->inputs) {
      const auto place = static_cast<size_t>(std::ranges::find(own, input.name, &ModelValue::name) - own.begin());
      const Kind kind = place == 0 ? Kind::TripNumber : place == 1 || place == own.size() ? Kind::Fixed : Kind::Carried;
      const Datum& first =
          sources.emplace_back(kind, place < own.size() ? state[place] : frame.find(input.name)).second;
      const bool is_whole_number = first.type == DType::I64 || first.type == DType::I32 || first.type == DType::Bool;
      if (!is_whole_number || first.bytes() != size_of(first.type)) return std::nullopt;
    }
    std::vector<TripCounter::Input> inputs;
    for (const auto& [kind, first] : sources) {
      const int64_t value = read(driven.node, first);
      inputs.push_back({kind, Tensor::copy_of(first.type, first.shape, &value)});
    }
    return TripCounter::of(*driven.counter, std::move(inputs));
  }

  Data loop(const DrivenNode& driven, const Frame& frame, Data state) {
    const ModelNode& node = driven.node;
    state.resize(std::max<size_t>(state.size(), 2));
    const auto goes_on = [&] { return state[1].type == DType::Undefined || read(node, state[1]) != 0; };
    const int64_t limit = limit_of(driven, frame, state[0]);
    if (node.outputs.size() + 2 < state.size()) reject(node, "it has fewer outputs than carried values");
    std::vector<Data> collected(node.outputs.size() + 2 - state.size());
    const std::vector<ModelValue>& given = driven.bodies[0].outputs;
    const bool never_ends = !given.empty() && given[0].name.empty();
    std::optional<TripCounter> counter;
    for (int64_t trip = 0; trip < limit && (counter ? counter->trips_up_to(trip + 1) > trip : goes_on());) {
      if (trip > 0 && trip == max_loop_trips_)
        reject(node, format("it runs more than the {} times that kiln_max_loop_trips allows", trip));
      state[0] = Datum::scalar(DType::I64, trip);
      state[1] = Datum::scalar(DType::Bool, true);
      if (trip == 0) counter = counter_of(driven, frame, state);
      const int64_t end = trip + driven.batch_trips;
      if (end > trip && end <= limit && (max_loop_trips_ <= 0 || end <= max_loop_trips_) &&
          (counter ? counter->trips_up_to(end) == end : never_ends)) {
        take_batch(driven, run_region(driven.bodies[1], &frame, state), std::span(state).subspan(2), collected);
        trip = end;
      } else {
        take_results(node, run_region(driven.bodies[0], &frame, state), std::span(state).subspan(1), collected);
        ++trip;
      }
    }
    Data outputs(state.begin() + 2, state.end());
    for (const Data& trips : collected)
      outputs.push_back(stack_trips(node, trips, driven.bodies[0].outputs.at(outputs.size() + 1)));
    return outputs;
  }

  Data scan(const DrivenNode& driven, const Frame& frame, Data inputs) {
    const ModelNode& node = driven.node;
    const Region& body = driven.bodies[0];
    const size_t scanned = body.inputs.size() - inputs.size();
    const size_t carried = inputs.size() - scanned;
    if (node.outputs.size() < carried) reject(node, "it has fewer outputs than states");
    Data state(inputs.begin(), inputs.end() - static_cast<ptrdiff_t>(scanned));
    int64_t length = -1;
    for (size_t number = 0; number < scanned; ++number) {
      const Datum& whole = inputs[carried + number];
      const int64_t own =
          whole.shape[checked_axis(node, scan_setting(node, "scan_input_axes", number), whole.shape.size())];
      if (length >= 0 && own != length) reject(node, format("the lengths {} and {} differ", length, own));
      length = own;
      state.insert(state.end(), {whole.on_host ? stack({&whole, 1}, whole.shape) : whole, Datum{}});
    }

    std::vector<Data> collected(node.outputs.size() - carried);
    for (int64_t trip = 0; trip < length;) {
      for (size_t number = 0; number < scanned; ++number) {
        const bool backward = scan_setting(node, "scan_input_directions", number) != 0;
        state[carried + 2 * number + 1] = Datum::scalar(DType::I64, backward ? length - 1 - trip : trip);
      }
      if (driven.batch_trips > 0 && trip + driven.batch_trips <= length) {
        take_batch(driven, run_region(driven.bodies[1], &frame, state), std::span(state).first(carried), collected);
        trip += driven.batch_trips;
      } else {
        take_results(node, run_region(body, &frame, state), std::span(state).first(carried), collected);
        ++trip;
      }
    }
    state.resize(carried);
    for (size_t number = 0; number < collected.size(); ++number) {
      if (scan_setting(node, "scan_output_directions", number) != 0) std::ranges::reverse(collected[number]);
      const Datum stacked = stack_trips(node, collected[number], body.outputs.at(carried + number));
      state.push_back(move_first_axis(node, stacked, scan_setting(node, "scan_output_axes", number)));
    }
    return state;
  }

  Datum stack(std::span<const Datum> parts, std::vector<int64_t> shape) override {
    Datum whole = make(parts[0].type, std::move(shape));
    CUdeviceptr address = device_address(whole.data);
    for (auto part = parts.begin(); part != parts.end();) {
      // The trips of a batch lie together already.
      Datum run{DType::U8, {0}, part->data, part->on_host, part->owner};
      do {
        run.shape[0] += part++->bytes();
      } while (part != parts.end() && run.owner && part->owner == run.owner &&
               part->data == static_cast<const std::byte*>(run.data) + run.shape[0]);
      copy(run, {as_pointer(std::exchange(address, address + run.bytes()))});
    }
    return whole;
  }

  // With no trips, only the body's declaration says what one would have given.
  Datum stack_trips(const ModelNode& node, const Data& trips, const ModelValue& declared) {
    std::vector<int64_t> shape = trips.empty() ? declared.shape.value_or(std::vector<int64_t>{}) : trips[0].shape;
    for (const Datum& trip : trips) {
      if (trip.type == DType::Undefined) reject(node, "it collects something other than tensors");
      if (trip.shape != shape)
        reject(node, format("its trips give the shapes [{}] and [{}]", join(shape), join(trip.shape)));
    }
    for (int64_t& size : shape) size = std::max<int64_t>(size, 0);
    shape.insert(shape.begin(), std::ssize(trips));
    return trips.empty() ? Datum{declared.type, shape} : stack(trips, shape);
  }

  Datum move_first_axis(const ModelNode& node, const Datum& stacked, int64_t to) {
    const auto axis = static_cast<ptrdiff_t>(checked_axis(node, to, stacked.shape.size()));
    if (axis == 0) return stacked;
    std::vector<int64_t> order(stacked.shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::rotate(order.begin(), order.begin() + 1, order.begin() + axis + 1);
    const Model transposer{
        node.name, {{"x"}}, {{"y"}}, {}, {{node.name, "", "Transpose", node.opset, {"x"}, {"y"}, {{"perm", order}}}}};
    return run_piece(format("{} {}", stacked.type, join(order)), transposer, {stacked})[0];
  }

  CompiledModel& model_;
  ExecutionPool& pool_;
  Allocator& allocator_;
  RunSeeds& seeds_;
  int64_t max_loop_trips_;
  CUstream stream_;
  std::vector<KernelEvent>* profile_;
  WaitingControl control_;

  Pacer pacer_;
  Stopwatch since_portion_;
  int pieces_per_portion_ = 1;
  int pieces_in_portion_ = 0;

  std::list<Block> used_blocks_;
  std::map<int64_t, std::list<Block>> free_blocks_;  // by size
  Data made_;
};

}  // namespace

void run_regions(CompiledModel& model, ExecutionPool& pool, Allocator& allocator, RunSeeds& seeds,
                 int64_t max_loop_trips, CUstream stream, const RunRequest& request) {
  if (is_capturing(stream)) {
    fail(ErrorKind::InvalidArgument, "the stream is being captured, which rules out a loop that the host drives");
  }
  try {
    Walk(model, pool, allocator, seeds, max_loop_trips, stream, request.profile).run(request.inputs, request.outputs);
  } catch (...) {
    // What a failed run left must not be reported by the next.
    while (pool.take_fault(stream)) {
    }
    pool.note_freed_memory();
    throw;
  }
  pool.note_freed_memory();
}

}  // namespace kiln
