// A Chain group: the tactics and costs of the chain loop.
#include <algorithm>
#include <cmath>

#include "base/format.hpp"
#include "graph/access.hpp"
#include "kernels/families/families.hpp"
#include "kernels/loops/chain_loop.hpp"
#include "kernels/loops/mma_loop.hpp"
#include "ptx/threads.hpp"
#include "target/estimate.hpp"

namespace kiln {
namespace {

constexpr int kMostRegisters = 248;
constexpr int kStepColumns = 16;

class Offers {
 public:
  explicit Offers(const StepContext& context)
      : context_(context), stages_(stages_of(context.group())), footprint_(context.footprint()) {
    for (size_t number = 0; number < stages_.size(); ++number) {
      last_users_.push_back(number);
      for (size_t earlier = 0; earlier < number; ++earlier) {
        if (uses_sums_of(stages_[number], stages_[earlier])) last_users_[earlier] = number;
      }
    }
  }

  std::vector<Tactic> all() && {
    const auto& first = std::get<MatMul>(context_.anchor().primitive);
    const auto is_like_first = [&](const Node& node) {
      return std::get<MatMul>(node.primitive).operand_type == first.operand_type;
    };
    const auto is_exact = [](const Node& node) { return std::get<MatMul>(node.primitive).is_exact; };
    const std::span<const Node> products = context_.anchors();
    if (!std::ranges::all_of(products, is_like_first) || !context_.target().tensor_cores ||
        (first.operand_type == DType::BF16 && !context_.target().has_bf16_and_tf32())) {
      return {};
    }
    for (const Sums sums : sums_for(context_, first.operand_type, std::ranges::any_of(products, is_exact))) {
      for (unsigned streamed = 0; streamed < 1U << stages_.size(); ++streamed) {
        for (const int turn_columns : {32, 64}) {
          if (!may_stream(streamed, turn_columns)) continue;
          for (const auto& [row_tiles, warps] : {std::pair{1, 4}, {1, 8}, {2, 4}, {2, 8}})
            add({row_tiles, warps, streamed, turn_columns, sums});
        }
      }
    }
    return std::move(tactics_);
  }

 private:
  static std::vector<Expr> expressions_in(const ChainStage& stage) {
    std::vector<Expr> expressions = expressions_of(stage.group);
    if (stage.operand) expressions.push_back(stage.operand);
    return expressions;
  }

  static bool uses_sums_of(const ChainStage& stage, const ChainStage& earlier) {
    bool found = false;
    for (const Expr& expr : expressions_in(stage)) {
      visit(expr, [&](const Expr& part) {
        found |= part.op() == Op::Result && part.id() >= earlier.first_result &&
                 part.id() < earlier.first_result + earlier.products();
      });
    }
    return found;
  }

  // A loop cannot pick its columns out of registers, and leaves none behind.
  bool may_stream(unsigned streamed, int turn_columns) const {
    if ((streamed & streamed >> 1) != 0 || (streamed == 0 && turn_columns > 32)) return false;
    for (size_t number = 0; number < stages_.size(); ++number) {
      const ChainStage& stage = stages_[number];
      const auto is_used = [&](const ChainStage& earlier) { return uses_sums_of(stage, earlier); };
      if ((streamed >> number & 1) != 0 &&
          (stage.columns <= turn_columns || !stage.group.reductions.empty() || last_users_[number] > number ||
           std::any_of(stages_.begin(), stages_.begin() + static_cast<int>(number), is_used))) {
        return false;
      }
    }
    return true;
  }

  // Of a thread: one for each of its elements.
  static int sums_of(const ChainStage& stage, const ChainConfig& config) {
    return stage.products() * stage.turn_columns * config.row_tiles / 2;
  }

  int registers_of(const ChainConfig& config) const {
    constexpr int kAddressesAndTemporaries = 64;
    const auto words = [&](const ChainStage& stage) { return stage.turn_columns * config.row_tiles / 4; };
    const auto summation = [&](const ChainStage& stage) {
      return Summation::registers(config.sums, config.row_tiles, sums_of(stage, config) / config.row_tiles / 4);
    };
    int most = 0;
    for (size_t number = 0; number < stages_.size(); ++number) {
      const ChainStage& stage = stages_[number];
      int held =
          number == 0 ? 2 * words(stage) : sums_of(stage, config) + words(stages_[number - 1]) + summation(stage);
      // The assembler starts a stencil's loads from shared memory early.
      if (number == 0 && !context_.group().producer.empty()) held += 3 * words(stage);
      if (stage.is_streamed() && stage.operand)
        held += sums_of(stages_[number + 1], config) + summation(stages_[number + 1]);
      if (stage.is_streamed() && !context_.target().has_async_copy())
        held += turn_bytes(stages_, number) / (4 * config.warps * ptx::kWarpSize);
      for (size_t earlier = 0; earlier < number; ++earlier)
        held += last_users_[earlier] >= number ? sums_of(stages_[earlier], config) : 0;
      most = std::max(most, held + (stage.operand ? words(stage) : 0));
    }
    return most + kAddressesAndTemporaries;
  }

  int shared_bytes() const {
    int bytes = 0;
    for (size_t number = 0; number < stages_.size(); ++number) {
      const ChainStage& stage = stages_[number];
      if (stage.is_streamed()) {
        bytes += ChainLoop::kRingStages * turn_bytes(stages_, number);
      } else if (number > 0 && !stages_[number - 1].is_streamed()) {
        bytes += stage.products() * panel_between(stages_[number - 1], stage).bytes();
      }
    }
    return bytes;
  }

  Work work_of_products(size_t number, const ChainConfig& config) const {
    const ChainStage& stage = stages_[number];
    const WeightPanel panel = panel_between(stages_[number - 1], stage);
    const int steps = panel.depth / kStepColumns;
    const int column_tiles = stage.products() * panel.columns / ptx::kMmaColumns;
    const Work warp = work_of_steps(steps, config.row_tiles, column_tiles, DType::F16, context_.target()) +
                      work_of_fragments(steps * column_tiles * ptx::kMmaColumns, DType::F16) +
                      Summation::work_of_steps(config.sums, steps, config.row_tiles, column_tiles) +
                      Work{.shuffles = 1.0 / config.warps};
    const Work finish = Summation::work_to_finish(config.sums, config.row_tiles, column_tiles) * config.warps +
                        Work{.barriers = config.sums == Sums::Promoted ? 1.0 : 0.0};
    return (warp * config.warps + panel.work_to_copy() * stage.products()) *
               std::max({stage.turns, stages_[number - 1].turns, 1}) +
           finish * std::max(stage.turns, 1);
  }

  Work work_of_stage(size_t number, const ChainConfig& config) {
    constexpr double kLoopInstructions = 30;
    const ChainStage& stage = stages_[number];
    while (epilogues_.size() <= number) {
      const ChainStage& next = stages_[epilogues_.size()];
      epilogues_.emplace_back(context_, next.group, next.operand);
    }
    Work turn = epilogues_[number].of_tile(config.rows(), stage.turn_columns, 0);
    turn.instructions += kLoopInstructions * config.warps;
    turn.trips = epilogues_[number].loads_rows() ? 1 : stage.is_streamed() ? 0.5 : 0;
    turn.barriers = stage.is_streamed() ? 1 : 0;
    return turn * std::max(stage.turns, 1) + (number == 0 ? Work{} : work_of_products(number, config)) +
           Epilogue::row_teams(config.row_tiles, {config.warps, 1})
               .work(stage.group.reductions, stage.first_result + stage.products(), config.warps);
  }

  void add(const ChainConfig& config) {
    constexpr double kSetUpInstructions = 40;
    stream_stages(stages_, config);
    Resources resources = footprint_;
    resources.registers = registers_of(config);
    resources.shared_bytes = shared_bytes();
    if (resources.registers > kMostRegisters || resources.shared_bytes > context_.target().shared_bytes_per_block)
      return;
    resources.blocks = std::ceil(context_.count(context_.group().extents[kRowAxis]) / config.rows());
    resources.threads = config.warps * ptx::kWarpSize;
    resources.multiplier = Multiplier::Half;
    resources.half_sum_share = config.sums == Sums::Wide ? 0 : 1;
    resources.once = {.instructions = kSetUpInstructions * config.warps, .barriers = 1};
    for (size_t number = 0; number < stages_.size(); ++number) resources.once += work_of_stage(number, config);
    resources.reused_bytes = resources.weight_bytes;
    resources.passes = resources.blocks;
    tactics_.push_back({config, resources});
  }

  const StepContext& context_;
  std::vector<ChainStage> stages_;
  std::vector<size_t> last_users_;  // of each stage's sums
  std::vector<EpilogueCost> epilogues_;
  Resources footprint_;
  std::vector<Tactic> tactics_;
};

}  // namespace

std::vector<Tactic> chain_tactics(const StepContext& context) { return Offers(context).all(); }

TacticName describe(const ChainConfig& config) {
  std::vector<int> streamed;
  for (int stage = 0; config.streamed >> stage != 0; ++stage) {
    if ((config.streamed >> stage & 1) != 0) streamed.push_back(stage);
  }
  return {format("chain rows={} warps={} loops={}{}", config.rows(), config.warps,
                 streamed.empty() ? "none" : join(streamed, ","), word_for(config.sums)),
          streamed.empty() ? "" : format(" turn={}", config.turn_columns)};
}

void generate(const ChainConfig& config, const Resources& resources, StepContext& context) {
  Frame frame(context, resources);
  ChainLoop(frame, config).run();
  const int blocks = occupancy(resources.threads, resources.registers, resources.shared_bytes, context.machine());
  context.note_slabs(1, config.rows());
  frame.finish("chain", {ceil_div(context.group().extents[kRowAxis], config.rows()), 1, 1}, {std::clamp(blocks, 1, 4)});
}

}  // namespace kiln
