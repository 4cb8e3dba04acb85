// One kernel runs all steps. A piece of work is a tile of units and sequences in one phase of one step. Blocks draw the
// pieces in order, fetch their weights, and only then wait for the previous phase, so that the fetch costs no time.
// A warp splits the sum over the previous state among its lanes, and ends with one unit of one sequence in each.
#include <algorithm>
#include <map>
#include <numeric>

#include "kernels/dense/generators.hpp"
#include "kernels/operation.hpp"

namespace kiln::dense {
namespace {

using ptx::Type;

enum Operand : uint8_t { kDrive, kWeights, kInitial, kLengths, kParameters };

// Evaluates expressions of Results and constants.
class Cell {
 public:
  explicit Cell(const ptx::Values& results) : results_(results) {}

  ptx::Value operator()(const Expr& expr) {
    visit(expr, [&](const Expr& part) {
      if (!known_.contains(part.fingerprint())) known_[part.fingerprint()] = evaluate(part);
    });
    return known_.at(expr.fingerprint());
  }

 private:
  ptx::Value evaluate(const Expr& expr) const {
    if (expr.op() == Op::Constant) return emit_constant(expr.scalar());
    if (expr.op() == Op::Result) return results_[expr.id()];
    ptx::Values x;
    for (const Expr& operand : expr.operands()) x.push_back(known_.at(operand.fingerprint()));
    if (x.size() == 3) return select(x[0], x[1], x[2]);
    const DType type = expr.operand(0).type();
    if (x.size() == 2) return emit_operation(expr.op(), type, x[0], x[1], ptx::Accuracy::Full);
    return emit_operation(expr.op(), type, x[0], ptx::Accuracy::Full);
  }

  const ptx::Values& results_;
  std::map<Fingerprint, ptx::Value> known_;
};

// Sums each of n values over the warp, leaving the sum of value `lane % n` in each lane. Every exchange halves the
// number of values that a lane holds.
ptx::Value sum_and_distribute(ptx::Values values) {
  int mask = 1;
  for (; values.size() > 1; mask *= 2) {
    const ptx::Value is_odd = (ptx::lane_index() & mask) != 0;
    ptx::Values halved;
    for (size_t n = 0; n < values.size(); n += 2) {
      const ptx::Value given = select(is_odd, values[n], values[n + 1]);
      halved.push_back(select(is_odd, values[n + 1], values[n]) + shuffle_xor(given, mask));
    }
    values = std::move(halved);
  }
  return reduce_lanes(values[0], std::plus<>(), mask);
}

struct Tiling {
  int warp_units;
  int warp_sequences;
  int sequence_warps;
  int width;  // consecutive terms of a lane

  int block_units() const { return warp_units * kWarps / sequence_warps; }
  int block_sequences() const { return warp_sequences * sequence_warps; }
  int chunk() const { return width * ptx::kWarpSize; }
};

class RecurrenceKernel {
 public:
  RecurrenceKernel(const Recurrence& recurrence, const Job& job, BufferId control)
      : recurrence_(recurrence),
        job_(job),
        control_(control),
        writer_(job.context),
        type_(job.input(kDrive).type),
        steps_(job.input(kDrive).shape[0]),
        batch_(job.input(kDrive).shape[1]),
        directions_(static_cast<int>(recurrence.backward.size())),
        units_(static_cast<int>(job.input(kDrive).shape[4].constant())),
        state_count_(product(job.input(kInitial).shape)),
        states_(job.context.add_scratch(2 * state_count_ * size_of(type_))) {
    const bool is_wide = size_of(type_) == 8;
    tiling_.warp_sequences = job.fit(batch_, 1, is_wide ? 4 : 8);
    tiling_.sequence_warps = job.fit(ceil_div(batch_, tiling_.warp_sequences), 1, 2);
    tiling_.warp_units = (tiling_.warp_sequences == 8 ? 2 : 1) * (recurrence.inputs.gates == 1 ? 2 : 1);
    tiling_.width = std::gcd(units_, is_wide ? 2 : 4);
  }

  void generate() {
    const auto phases = static_cast<int>(recurrence_.phases.size());
    const Shape tiles{directions_, ceil_div(batch_, tiling_.block_sequences()),
                      ceil_div(Dim(units_), tiling_.block_units())};
    const Dim pieces = steps_ * phases * product(tiles);
    start_kernel();
    ptx::do_while([&] {
      const ptx::Value piece = widen(draw_ticket(writer_.writes(control_), ptx::shared_memory()));
      ptx::exit_if(piece >= writer_.size(pieces));
      const ptx::Values place = writer_.unflatten(piece, concatenate(Shape{steps_ * phases}, tiles));
      locate(place[0], place[1], place[2], place[3]);
      earlier_pieces_ = convert(round_ * writer_.size(product(tiles)), Type::U64);
      for (int phase = 0; phase < phases; ++phase) ptx::if_then(round_ % phases == phase, [&] { run_phase(phase); });
      publish_progress(progress(), 1);
      return true;
    });
    // Blocks beyond one phase's fetch ahead for the next, but not at the price of sharing a processor.
    const Dim blocks = min(2 * product(tiles), job_.processors() * (1 + is_above(product(tiles), job_.processors())));
    writer_.launch("recurrence", {.grid = {min(blocks, pieces), 1, 1}, .threads = kThreads, .shared_bytes = 8});
  }

 private:
  using Chunk = std::vector<ptx::Values>;  // a lane's weights, for each gate and then each unit

  ptx::Value widen(const ptx::Value& x) const { return convert(x, writer_.index_type()); }
  ptx::Address progress() { return writer_.writes(control_) + 8; }
  ptx::Value is_unit(const ptx::Value& unit) const {
    return units_ % tiling_.block_units() == 0 ? true : unit < units_;
  }

  void locate(const ptx::Value& round, const ptx::Value& direction, const ptx::Value& sequence_tile,
              const ptx::Value& unit_tile) {
    round_ = round;
    direction_ = direction;
    const ptx::Value warp = widen(ptx::warp_index());
    first_sequence_ =
        sequence_tile * tiling_.block_sequences() + warp % tiling_.sequence_warps * tiling_.warp_sequences;
    first_unit_ = unit_tile * tiling_.block_units() + warp / tiling_.sequence_warps * tiling_.warp_units;
    const ptx::Value lane = widen(ptx::lane_index());
    sequence_ = first_sequence_ + lane % tiling_.warp_sequences;
    unit_ = first_unit_ + lane / tiling_.warp_sequences;
    has_cell_ =
        (lane < tiling_.warp_units * tiling_.warp_sequences) & (sequence_ < writer_.size(batch_)) & is_unit(unit_);

    const ptx::Value count = round / static_cast<int>(recurrence_.phases.size());
    ptx::Value is_backward = false;
    for (int n = 0; n < directions_; ++n) is_backward = is_backward | ((direction == n) & recurrence_.backward[n]);
    step_ = select(is_backward, writer_.size(steps_ - 1) - count, count);
  }

  // Rounds take turns with the two halves of the scratch, but for the first to read and the last to write.
  ptx::Address states_at(const ptx::Value& round, const ptx::Value& is_outside, const ptx::Address& outside) {
    const ptx::Address half = writer_.writes(states_).element(round % 2 * writer_.size(state_count_), size_of(type_));
    return {ptx::Space::Global, select(is_outside, outside.value(), half.value())};
  }

  // In a tensor of [any, directions, batch, units].
  ptx::Value number_of(const ptx::Value& plane, const ptx::Value& sequence, const ptx::Value& unit) {
    return ((plane * directions_ + direction_) * writer_.size(batch_) + sequence) * units_ + unit;
  }

  ptx::Value lane_term(const ptx::Value& chunk) const {
    return chunk * tiling_.chunk() + widen(ptx::lane_index()) * tiling_.width;
  }
  ptx::Value has_term(const ptx::Value& chunk) const {
    return units_ % tiling_.chunk() == 0 ? true : lane_term(chunk) < units_;
  }

  Chunk fetch_weights(const Recurrence::Phase& phase, const ptx::Value& chunk) {
    const DType type = job_.input(kWeights).type;
    const ptx::Value first =
        (direction_ * (recurrence_.inputs.gates * units_) + first_unit_) * units_ + lane_term(chunk);
    const ptx::Address address = writer_.reads(job_.input_buffer(kWeights)).element(first, size_of(type));
    Chunk weights;
    for (int64_t gate = phase.first_gate; gate < phase.end_gate; ++gate) {
      for (int unit = 0; unit < tiling_.warp_units; ++unit) {
        weights.push_back(load_vector(address.element((gate * units_ + unit) * units_, size_of(type)), type,
                                      tiling_.width, is_unit(first_unit_ + unit) & has_term(chunk)));
      }
    }
    return weights;
  }

  // `sums` has one for each row of the weights and then each sequence.
  void accumulate(const Chunk& weights, const ptx::Address& source, const ptx::Value& chunk,
                  const std::vector<ptx::Variable>& sums) {
    const ptx::Address address = source.element(lane_term(chunk), size_of(type_));
    for (int sequence = 0; sequence < tiling_.warp_sequences; ++sequence) {
      const ptx::Value exists = (first_sequence_ + sequence < writer_.size(batch_)) & has_term(chunk);
      const ptx::Values state =
          load_vector(address.element(sequence * units_, size_of(type_)), type_, tiling_.width, exists);
      for (size_t row = 0; row < weights.size(); ++row) {
        const ptx::Variable& variable = sums[row * tiling_.warp_sequences + sequence];
        ptx::Value sum = variable.get();
        for (int term = 0; term < tiling_.width; ++term) sum = fma(weights[row][term], state[term], sum);
        variable.set(sum);
      }
    }
  }

  // All but the states and the products, which have to wait.
  ptx::Values fetch_cell_inputs(const Recurrence::Phase& phase) {
    const Recurrence::Inputs& numbers = recurrence_.inputs;
    const auto parameters =
        static_cast<int>(job_.node.inputs.size() > kParameters ? job_.input(kParameters).shape[0].constant() : 0);
    const auto fetch = [&](Operand operand, const ptx::Value& row) {
      return ptx::load(writer_.reads(job_.input_buffer(operand)).element(row * units_ + unit_, size_of(type_)), type_,
                       has_cell_);
    };
    ptx::Values inputs(numbers.parameter(parameters));
    const ptx::Value first_gate =
        ((step_ * writer_.size(batch_) + sequence_) * directions_ + direction_) * numbers.gates;
    for (int gate = phase.first_gate; gate < phase.end_gate; ++gate)
      inputs[numbers.drive(gate)] = fetch(kDrive, first_gate + gate);
    for (int n = 0; n < parameters; ++n)
      inputs[numbers.parameter(n)] = fetch(kParameters, direction_ + n * directions_);
    return inputs;
  }

  void multiply(const Recurrence::Phase& phase, const std::vector<Chunk>& fetched, const ptx::Address& states,
                ptx::Values& inputs) {
    const int cells = tiling_.warp_units * tiling_.warp_sequences;
    std::vector<ptx::Variable> sums;
    for (int n = 0; n < (phase.end_gate - phase.first_gate) * cells; ++n) sums.emplace_back(zero());
    const ptx::Address source = states.element(number_of(phase.source, first_sequence_, 0), size_of(type_));
    const auto early = static_cast<int>(fetched.size());
    for (int chunk = 0; chunk < early; ++chunk) accumulate(fetched[chunk], source, chunk, sums);
    ptx::for_range(widen(early), chunk_count(), 1,
                   [&](const ptx::Value& chunk) { accumulate(fetch_weights(phase, chunk), source, chunk, sums); });
    for (int gate = phase.first_gate; gate < phase.end_gate; ++gate) {
      ptx::Values parts;
      for (int cell = 0; cell < cells; ++cell) parts.push_back(sums[(gate - phase.first_gate) * cells + cell].get());
      inputs[recurrence_.inputs.product(gate)] = sum_and_distribute(parts);
    }
  }

  void update(int phase, const ptx::Values& inputs, const ptx::Value& is_active) {
    const auto phases = static_cast<int>(recurrence_.phases.size());
    const ptx::Address states =
        states_at(round_ + 1, round_ + 1 == writer_.size(steps_ * phases), writer_.writes(job_.output_buffer(1)));
    const DType output_type = job_.output(0).type;
    const ptx::Address output =
        writer_.writes(job_.output_buffer(0)).element(number_of(step_, sequence_, unit_), size_of(output_type));
    for (int direction = 0; direction < directions_; ++direction) {
      ptx::if_then(has_cell_ & (direction_ == direction), [&] {
        Cell cell(inputs);
        const std::vector<Expr>& next = recurrence_.phases[phase].next[direction];
        for (int state = 0; state < recurrence_.inputs.states; ++state) {
          ptx::store(states.element(number_of(state, sequence_, unit_), size_of(type_)), type_,
                     select(is_active, cell(next[state]), inputs[recurrence_.inputs.state(state)]));
        }
        if (phase + 1 == phases) ptx::store(output, output_type, select(is_active, cell(next[0]), zero()));
      });
    }
  }

  void run_phase(int number) {
    const Recurrence::Phase& phase = recurrence_.phases[number];
    constexpr int kRegistersForWeightsAndSums = 128;
    const int rows = (phase.end_gate - phase.first_gate) * tiling_.warp_units;
    const int room = (kRegistersForWeightsAndSums * 4 / size_of(type_) / rows - tiling_.warp_sequences) / tiling_.width;
    std::vector<Chunk> fetched;
    for (int chunk = 0; chunk < std::min({room, chunk_count(), 8}); ++chunk)
      fetched.push_back(fetch_weights(phase, chunk));
    ptx::Values inputs = fetch_cell_inputs(phase);
    const ptx::Value length =
        ptx::load(writer_.reads(job_.input_buffer(kLengths)).element(sequence_, 4), DType::I32, has_cell_);

    wait_for_progress(progress(), earlier_pieces_, ptx::shared_memory());
    const ptx::Address states = states_at(round_, round_ == 0, writer_.reads(job_.input_buffer(kInitial)));
    for (int state = 0; state < recurrence_.inputs.states; ++state) {
      inputs[recurrence_.inputs.state(state)] =
          ptx::load(states.element(number_of(state, sequence_, unit_), size_of(type_)), type_, has_cell_);
    }
    multiply(phase, fetched, states, inputs);
    update(number, inputs, step_ < widen(length));
  }

  int chunk_count() const { return (units_ + tiling_.chunk() - 1) / tiling_.chunk(); }
  ptx::Value zero() const { return ptx::Value::real(ptx::register_type(type_), 0); }

  const Recurrence& recurrence_;
  const Job& job_;
  BufferId control_;  // the ticket counter, then the number of finished pieces
  KernelWriter writer_;
  DType type_;
  Dim steps_;
  Dim batch_;
  int directions_;
  int units_;
  Dim state_count_;
  BufferId states_;
  Tiling tiling_{};

  // Of the piece at hand. A round is one phase of one step.
  ptx::Value round_;
  ptx::Value earlier_pieces_;
  ptx::Value step_;
  ptx::Value direction_;
  ptx::Value first_sequence_;  // of the warp
  ptx::Value first_unit_;
  ptx::Value sequence_;  // of the lane's cell
  ptx::Value unit_;
  ptx::Value has_cell_;
};

}  // namespace

void generate(const Recurrence& recurrence, const Job& job) {
  const BufferId control = job.add_cleared_words(2);
  RecurrenceKernel(recurrence, job, control).generate();
}

}  // namespace kiln::dense
