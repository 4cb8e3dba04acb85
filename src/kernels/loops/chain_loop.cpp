#include "kernels/loops/chain_loop.hpp"

#include <algorithm>
#include <iterator>

#include "base/integer.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

constexpr int kStepColumns = 16;

}  // namespace

std::vector<ChainStage> stages_of(const Group& chain) {
  std::vector<ChainStage> stages;
  auto anchor = chain.anchors.begin();
  int results = 0;
  for (const Group::Stage& stage : chain.stages) {
    const auto is_own = [&](const auto& part) { return part.stage == std::ssize(stages); };
    Group group{Group::Kind::Tiles, {anchor, anchor + stage.products}, {1, chain.extents[kRowAxis], stage.columns}};
    group.patch = chain.patch;
    std::ranges::copy_if(chain.reductions, std::back_inserter(group.reductions), is_own);
    std::ranges::copy_if(chain.stores, std::back_inserter(group.stores), is_own);
    const auto columns = static_cast<int>(round_up(stage.columns.constant(), int64_t{kStepColumns}));
    stages.push_back({group, stage.operand, longest_run(columns), columns, results});
    anchor += stage.products;
    results += stage.products + static_cast<int>(group.reductions.size());
  }
  return stages;
}

void stream_stages(std::vector<ChainStage>& stages, const ChainConfig& config) {
  for (size_t number = 0; number < stages.size(); ++number) {
    ChainStage& stage = stages[number];
    const bool is_streamed = (config.streamed >> number & 1) != 0;
    stage.turn_columns = is_streamed ? config.turn_columns : stage.columns;
    stage.turns = is_streamed ? (stage.columns + config.turn_columns - 1) / config.turn_columns : 0;
    stage.run = longest_run(stage.turn_columns);
  }
}

WeightPanel panel_between(const ChainStage& before, const ChainStage& stage) {
  return {stage.turn_columns, before.turn_columns, stage.run, before.run};
}

int turn_bytes(std::span<const ChainStage> stages, size_t number) {
  int bytes = 0;
  for (size_t stage = std::max<size_t>(number, 1); stage < std::min(number + 2, stages.size()); ++stage)
    bytes += stages[stage].products() * panel_between(stages[stage - 1], stages[stage]).bytes();
  return bytes;
}

ChainLoop::ChainLoop(Frame& frame, const ChainConfig& config, Epilogue::RowFinder find_row)
    : frame_(frame), config_(config), stages_(stages_of(frame.group())), find_row_(std::move(find_row)) {
  if (!find_row_) {
    const auto index = [&](const ptx::Value& value) { return ptx::convert(value, frame.index_type()); };
    const ptx::Value warp = index(ptx::block_index()) * config.warps + index(ptx::warp_index());
    find_row_ = Epilogue::consecutive_rows(frame, {config.rows()}, warp * (config.row_tiles * ptx::kMmaRows));
  }
  stream_stages(stages_, config);
  for (size_t number = 0; number < stages_.size(); ++number) {
    const ChainStage& stage = stages_[number];
    const bool is_resident = number > 0 && !stage.is_streamed() && !stages_[number - 1].is_streamed();
    resident_.push_back(
        frame.allocate(is_resident ? stage.products() * panel_between(stages_[number - 1], stage).bytes() : 0));
    rings_.emplace_back(frame, kRingStages, stage.is_streamed() ? turn_bytes(stages_, number) : 0);
    if (is_resident) copy_panels(rings_[0].copies(), number, {0, 0}, resident_.back(), true);
    if (stage.is_streamed()) rings_.back().prime({0, stage.turns}, fill_of(number));
    // Copies through registers must not keep those.
    if (!ptx::target().has_async_copy()) rings_[is_resident ? 0 : number].copies().wait(0);
  }
  rings_[0].copies().commit();
}

DType ChainLoop::operand_type(const ChainStage& stage) const {
  return std::get<MatMul>(frame_.context().anchor(stage.group.anchors[0]).primitive).operand_type;
}

ptx::Accumulators ChainLoop::zeros(const ChainStage& stage) const {
  return {config_.row_tiles, stage.products() * stage.turn_columns / ptx::kMmaColumns};
}

Epilogue ChainLoop::epilogue_of(const ChainStage& stage, const ptx::Value& first_column) const {
  const Epilogue::Tiling tiling{config_.rows(), stage.turn_columns, config_.row_tiles,
                                stage.turn_columns / ptx::kMmaColumns, stage.run};
  return {frame_, stage.group, results_, tiling, find_row_, first_column};
}

ptx::Address ChainLoop::copy_panels(ptx::ChunkCopies& copies, size_t number, const WeightPanel::Corner& corner,
                                    ptx::Address to, const ptx::Value& wanted) const {
  for (const int anchor : stages_[number].group.anchors) {
    const WeightPanel panel = panel_between(stages_[number - 1], stages_[number]);
    panel.copy(frame_, copies, frame_.context().anchor(anchor), corner, to, wanted);
    to = to + panel.bytes();
  }
  return to;
}

CopyRing::Fill ChainLoop::fill_of(size_t number) {
  return [this, number](const ptx::Address& to, const ptx::Value& turn, const ptx::Value& wanted) {
    const ptx::Value first = turn * stages_[number].turn_columns;
    const ptx::Address rest = copy_panels(rings_[number].copies(), number, {first, 0}, to, wanted);
    if (after(number)) copy_panels(rings_[number].copies(), number + 1, {0, first}, rest, wanted);
  };
}

void ChainLoop::add_products(size_t number, const Left& left, const ptx::Address& panels, Summation& summation) const {
  const WeightPanel panel = panel_between(stages_[number - 1], stages_[number]);
  auto left_step = left.begin();
  for (int run = 0; run < panel.runs(); ++run) {
    std::vector<ptx::Values> right = panel.load(panels, run);
    for (int product = 1; product < stages_[number].products(); ++product) {
      const std::vector<ptx::Values> more = panel.load(panels + product * panel.bytes(), run);
      for (size_t step = 0; step < more.size(); ++step) std::ranges::copy(more[step], std::back_inserter(right[step]));
    }
    for (const ptx::Values& words : right) summation.multiply(*left_step++, words);
  }
  summation.end_slice();
}

ptx::Accumulators ChainLoop::multiply(size_t number, const Left& left, const ptx::Address& panels, Sums kind) const {
  ptx::Accumulators sums = zeros(stages_[number]);
  if (number == 0) return sums;
  Summation summation(sums, kind, operand_type(stages_[number]));
  summation.unroll();
  add_products(number, left, panels, summation);
  summation.finish(frame_, static_cast<int>(left.size()), [&] { add_products(number, left, panels, summation); });
  return sums;
}

ChainLoop::Left ChainLoop::finish_held(size_t number, const ptx::Accumulators& sums) {
  Epilogue epilogue = epilogue_of(stages_[number], 0);
  epilogue.take_statistics(sums, {config_.warps, 1});
  epilogue.write(sums);
  results_ = epilogue.results(sums);
  return after(number) ? epilogue.as_left(stages_[number].operand, sums, operand_type(*after(number))) : Left{};
}

void ChainLoop::run_turns(size_t number, const Left& left, Sums kind, Summation* next) {
  const ChainStage& stage = stages_[number];
  const int own_bytes = number == 0 ? 0 : stage.products() * panel_between(stages_[number - 1], stage).bytes();
  rings_[number].stream({0, stage.turns}, fill_of(number), [&](const CopyRing::Turn& turn) {
    Epilogue epilogue = epilogue_of(stage, turn.number * stage.turn_columns);
    epilogue.preload(ExpressionWriter::Sources::All);
    const ptx::Accumulators sums = multiply(number, left, turn.stage, kind);
    epilogue.take_statistics(sums, {config_.warps, 1});
    epilogue.write(sums);
    if (next) {
      add_products(number + 1, epilogue.as_left(stage.operand, sums, operand_type(*after(number))),
                   turn.stage + own_bytes, *next);
    }
  });
}

// This gives the next stage's sums.
ptx::Accumulators ChainLoop::run_streamed(size_t number, const Left& left) {
  const ChainStage& stage = stages_[number];
  if (!after(number)) {
    run_turns(number, left, config_.sums, nullptr);
    return {config_.row_tiles, 0};
  }
  ptx::Accumulators sums = zeros(*after(number));
  Summation summation(sums, config_.sums, operand_type(*after(number)));
  run_turns(number, left, config_.sums, &summation);
  summation.finish(frame_, stage.columns / kStepColumns, [&] {
    rings_[number].prime({0, stage.turns}, fill_of(number));
    rings_[number].await();
    run_turns(number, left, Sums::Wide, &summation);
  });
  results_.resize(after(number)->first_result);
  return sums;
}

void ChainLoop::run() {
  Frame::wait_for_previous_kernel();
  for (const ChainStage& stage : std::span(stages_).subspan(1)) {
    if (!stage.is_streamed()) epilogue_of(stage, 0).prefetch();
  }
  const auto await_weights = [&] {
    for (CopyRing& ring : rings_) ring.copies().wait(0);
    ptx::sync_block();
  };
  Left left;
  std::optional<ptx::Accumulators> sums;  // that a streamed stage has made for the next
  for (size_t number = 0; number < stages_.size(); ++number) {
    if (number == (stages_[0].is_streamed() ? 0 : 1)) await_weights();
    if (stages_[number].is_streamed()) {
      sums = run_streamed(number, left);
    } else {
      left = finish_held(number, sums ? *sums : multiply(number, left, resident_[number], config_.sums));
      sums.reset();
    }
  }
}

}  // namespace kiln
