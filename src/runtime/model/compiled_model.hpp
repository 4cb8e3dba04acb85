#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <vector>

#include "base/interruptible_mutex.hpp"
#include "model/regions.hpp"
#include "runtime/model/variants.hpp"

namespace kiln {

// Thrown for a graph that both calls an app's operator and reads sizes back. Its runs may start again, which would
// repeat the call, so the model must be cut into regions.
struct NeedsRegions {};

// What a compiled model needs of each engine that uses it.
struct ModelUser {
  Logger logger;
  std::string options_as_given;
  std::shared_ptr<MemoryBudget> budget;
  std::function<void()> require_movable_weights;  // throws if the engine cannot forget their addresses
  std::function<void()> forget_weight_addresses;  // waits for the engine's runs
};

// Keeps variants alive by replaying them.
class VariantHolder {
 public:
  virtual void keep_only_latest_variants() = 0;

 protected:
  ~VariantHolder() = default;
};

// All that has been compiled for one model under one set of options in one context: variants, plans, kernels and
// weights. Every method may be called from many threads at once.
class CompiledModel {
 public:
  // Gives the one that exists, or else a new one, with `user` attached. The model's initializers need to live only
  // until this returns. An `identity` stands for the model and its weights, which then need not be hashed to be
  // recognised.
  struct Opened {
    std::shared_ptr<CompiledModel> model;
    bool is_new;
  };
  static Opened open(const Model& model, const std::shared_ptr<DeviceRuntime>& device, const ModelOptions& options,
                     const ModelUser& user, std::optional<Fingerprint> identity);
  void detach(const ModelUser& user);

  CompiledModel(std::shared_ptr<DeviceRuntime> device, const ModelOptions& options, const Logger& logger);
  ~CompiledModel();

  // A model runs as one graph, unless the host must drive its loops or branches.
  const Region* regions() const { return regions_.load(std::memory_order_acquire); }
  Variants& whole() { return *whole_; }
  // For runs that cannot wait for the GPU: the one graph, even of a model that is cut for its many Ifs. Else null.
  Variants* uncut();
  void switch_to_regions();  // after NeedsRegions
  // A graph between the driven nodes. `key` tells it from all others, and `make` gives its model on first need.
  Variants& piece(const std::string& key, const std::function<Model()>& make);

  // Held by all who use the weights' addresses.
  std::shared_lock<std::shared_mutex> pin_weights() { return std::shared_lock(weights_mutex_); }
  std::shared_lock<std::shared_mutex> pin_weights_unless_cancelled();
  // Waits for runs and background work, and moves weights. After a failure, more of them may be streamed than asked.
  void set_weight_budget(const WeightBudget& budget);
  void check_weight_budget(const WeightBudget& budget);  // throws if that would refuse it, and changes nothing
  int64_t weight_bytes() const { return allocator_.weight_bytes(); }
  int64_t streamed_weight_bytes() const { return weights_.streamed_bytes(); }

  bool wait_until_idle(int64_t timeout_ms = -1) const { return background_.jobs.wait_until_idle(timeout_ms); }
  [[nodiscard]] std::shared_ptr<void> tune_only_on_request();  // for as long as the result lives
  void tune_waiting_plans();

  // The last resort of a run that is short of memory, since it takes compiling to undo: frees the variants that no
  // execution has just used. Gives false if there are none. The weights must not be moving.
  bool evict_variants();
  void add(VariantHolder& holder);
  void remove(VariantHolder& holder);

  DeviceRuntime& device() const { return *device_; }
  RunGate& gate() { return options_.has_private_streams ? device_->gate : own_gate_; }
  KernelLoader& kernels() { return kernels_; }
  Diagnostics& diagnostics() { return diagnostics_; }
  const Target& target() const { return planner_.target(); }
  Planner& planner() { return planner_; }

 private:
  void attach(const ModelUser& user);
  std::unique_lock<std::shared_mutex> wait_for_runs();  // throws if that takes long
  bool check_move(const WeightBudget& budget);          // gives whether weights may move; needs `weights_mutex_`
  void compile(const Model& model);
  std::vector<Variants*> graphs();
  std::unique_ptr<Variants> make_graph(const Model& model);
  VariantPtr make_variant(const Model& model, const Assumptions& assumptions, const std::string& label);
  void keep_regions_of(const Model& model);

  const std::shared_ptr<DeviceRuntime> device_;
  const ModelOptions options_;
  Diagnostics diagnostics_;
  DiskCache cache_;
  Allocator allocator_;  // for weights and tuning
  RunGate own_gate_;     // a wait for an app's stream must not hold up other models
  Planner planner_;
  KernelLoader kernels_;
  TensorHashes hashes_;
  WeightLoader weights_;
  Tuner tuner_;
  PlanMaker maker_;

  std::shared_mutex weights_mutex_;
  std::atomic<int> movers_waiting_ = 0;
  std::mutex users_mutex_;
  std::vector<const ModelUser*> users_;
  std::vector<VariantHolder*> holders_;

  std::unique_ptr<Variants> whole_;
  InterruptibleMutex pieces_mutex_;
  std::optional<Model> uncut_model_;
  std::optional<Region> owned_regions_;
  std::atomic<const Region*> regions_ = nullptr;
  std::map<std::string, std::unique_ptr<Variants>> pieces_;

  Background background_;  // goes first, since its jobs use all of the above
};

}  // namespace kiln
