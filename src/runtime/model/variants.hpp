#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/interruptible_mutex.hpp"
#include "model/model.hpp"
#include "ops/lower.hpp"
#include "runtime/model/plan_set.hpp"
#include "runtime/weights/weight_loader.hpp"

namespace kiln {

// What sets a run's random numbers apart. It stays the same if the run starts again in another variant.
struct RunSeed {
  int64_t number = 0;
  int64_t entropy = 0;
};

// A graph as lowered under one set of assumptions, with its weights and plans.
struct Variant {
  Variant(Assumptions assumed, Graph prepared, WeightLoader& loader);

  // The symbols that are known before anything runs, given the values of `input_symbols`. The others are zero.
  void bind(std::span<const int64_t> key, RunSeed seed, std::vector<int64_t>& symbols) const;
  // Whether such symbols give the answers that it assumes, as far as they decide them.
  bool assumes_rightly(std::span<const int64_t> symbols) const;

  const Assumptions assumptions;
  const Graph graph;
  const std::shared_ptr<const std::vector<std::string>> faults;  // the graph's, for those who outlive it
  const Checkpoint start;                                        // what can be checked before anything runs
  std::vector<int> input_symbols;                                // their values are the key of a shape
  std::vector<int> run_number_symbols;
  std::vector<int> entropy_symbols;
  WeightSet weights;
  std::optional<PlanSet> plans;  // none if the variant only asks a question that the host can answer
};

using VariantPtr = std::shared_ptr<Variant>;

// The recently used part of a graph's decision tree. Most graphs have just one variant.
class Variants {
 public:
  using Make = std::function<VariantPtr(const Model& model, const Assumptions& assumptions, const std::string& label)>;
  // Makes the first variant at once if the model declares all its ranks.
  Variants(const Model& model, std::string label, Make make);

  // With its nodes and initializers only if more variants may be needed.
  const Model& model() const { return model_; }
  bool reads_on_host(int input) const { return read_on_host_.at(input); }

  // The variant with exactly these assumptions.
  VariantPtr exactly(const Assumptions& assumptions);
  // The variant that these lead to as far as is known, which may assume further answers.
  VariantPtr likeliest(const Assumptions& assumptions);

  void tune_waiting_plans();
  // Of several variants with plans, only those that an execution replays stay. Gives whether there were several.
  bool evict_all();

 private:
  // An evicted variant lives on, and can be found, for as long as an execution replays it.
  struct Entry {
    VariantPtr kept;
    std::weak_ptr<Variant> living;
    int64_t last_used = 0;
  };
  VariantPtr add(const Model& model, const Assumptions& assumptions);
  VariantPtr use(Entry& entry, VariantPtr variant);

  const std::string label_;
  const Make make_;
  Model model_;
  std::vector<std::atomic<bool>> read_on_host_;
  InterruptibleMutex mutex_;
  std::vector<Entry> entries_;
  int64_t clock_ = 0;
  int64_t made_ = 0;
};

}  // namespace kiln
