#include "runtime/model/compiled_model.hpp"

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/cancellation.hpp"
#include "base/error.hpp"
#include "base/lifetime.hpp"
#include "base/parallel.hpp"
#include "base/stopwatch.hpp"
#include "model/ownership.hpp"
#include "plan/shared_limit.hpp"
#include "runtime/kernels/instruments.hpp"
#include "runtime/model/model_key.hpp"
#include "runtime/plans/planning_target.hpp"

namespace kiln {
namespace {

// The compiled models that are alive and may be shared.
struct Listing {
  struct Entry {
    std::weak_ptr<CompiledModel> model;
    const CompiledModel* address;
    const DeviceRuntime* device;
    ModelOptions options;
    Fingerprint structure;
    Fingerprint content;
  };
  std::mutex mutex;
  std::vector<Entry> entries;
};

Listing& listing() {
  static auto& instance = never_destroyed<Listing>();
  return instance;
}

std::vector<Listing::Entry> listed_like(const DeviceRuntime& device, const ModelOptions& options,
                                        Fingerprint structure) {
  std::vector<Listing::Entry> found;
  const std::lock_guard lock(listing().mutex);
  std::ranges::copy_if(listing().entries, std::back_inserter(found), [&](const Listing::Entry& entry) {
    return entry.device == &device && entry.structure == structure && entry.options == options;
  });
  return found;
}

void unlist(const CompiledModel* model) {
  const std::lock_guard lock(listing().mutex);
  std::erase_if(listing().entries, [&](const Listing::Entry& entry) { return entry.address == model; });
}

Fingerprint content_of(std::span<const Tensor> tensors, TensorHashes& hashes, int threads) {
  std::vector<Fingerprint> parts(tensors.size());
  parallel_for(parts.size(), threads, [&](size_t number) { parts[number] = hashes.of(tensors[number]); });
  return Fingerprint::of({reinterpret_cast<const char*>(parts.data()), parts.size() * sizeof(Fingerprint)});
}

void watch_tensors(const Model& model, TensorHashes& hashes) {
  for (const Tensor& tensor : ModelKey(model).tensors) hashes.watch(tensor);
}

// The symbols of the shapes that the options announce, as far as these suit the variant.
std::vector<std::vector<int64_t>> hinted_symbols(const Model& model, const Variant& variant,
                                                 const ModelOptions& options) {
  std::vector<std::vector<int64_t>> result;
  for (const ShapeHint& hint : options.shape_hints) {
    std::vector<int64_t> key;
    for (const int id : variant.input_symbols) {
      const Symbol& symbol = variant.graph.symbols[id];
      const auto sizes = hint.find(model.inputs[symbol.input].name);
      if (symbol.kind != Symbol::Kind::InputSize || sizes == hint.end()) break;
      if (std::ssize(sizes->second) != variant.assumptions.input_ranks[symbol.input]) break;
      key.push_back(sizes->second[symbol.position]);
    }
    if (key.size() < variant.input_symbols.size()) continue;
    std::vector<int64_t> symbols;
    variant.bind(key, {}, symbols);
    if (variant.assumes_rightly(symbols) && !broken_requirement(variant.graph, variant.start, symbols))
      result.push_back(std::move(symbols));
  }
  return result;
}

template <typename P>
bool has_primitive(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) { return std::holds_alternative<P>(node.primitive); });
}

}  // namespace

// Weights are hashed only once: for their own keys in a new model, or to recognise one of the same structure.
CompiledModel::Opened CompiledModel::open(const Model& model, const std::shared_ptr<DeviceRuntime>& device,
                                          const ModelOptions& options, const ModelUser& user,
                                          std::optional<Fingerprint> identity) {
  const ModelKey key(identity ? Model() : model);
  const Fingerprint structure = identity.value_or(key.structure);
  const auto made = std::make_shared<CompiledModel>(device, options, user.logger);
  for (const Tensor& tensor : key.tensors) made->hashes_.watch(tensor);
  const auto content = [&] { return content_of(key.tensors, made->hashes_, options.compile_threads); };

  for (const Listing::Entry& entry : listed_like(*device, options, structure)) {
    const std::shared_ptr<CompiledModel> known = entry.content == content() ? entry.model.lock() : nullptr;
    if (!known) continue;
    known->attach(user);
    return {known, false};
  }
  made->attach(user);
  try {
    made->compile(model);
    // Whoever asks for a dump wants to see the work done.
    if (!made->diagnostics_.dumps()) {
      Listing::Entry entry{made, made.get(), device.get(), options, structure, content()};
      const std::lock_guard lock(listing().mutex);
      listing().entries.push_back(std::move(entry));
    }
    made->hashes_.forget_all();
    if (made->whole_) watch_tensors(made->whole_->model(), made->hashes_);
  } catch (...) {
    made->detach(user);
    throw;
  }
  return {made, true};
}

CompiledModel::CompiledModel(std::shared_ptr<DeviceRuntime> device, const ModelOptions& options, const Logger& logger)
    : device_(std::move(device)),
      options_(options),
      diagnostics_(options.dump_folder),
      cache_(options.cache_folder, options.cache_bytes, diagnostics_.logger(), options.memory_cache),
      allocator_(device_->memory, options.memory_pool, diagnostics_.logger()),
      planner_(options_, device_->context->device(), planning_target(*device_, options_, logger), diagnostics_),
      kernels_(*device_, planner_.target(), cache_, diagnostics_.counters),
      weights_(options_, device_->weights, planner_, kernels_, allocator_),
      tuner_(options_, planner_, kernels_, allocator_, gate(), cache_, diagnostics_),
      maker_(options_, planner_, kernels_, tuner_, cache_, diagnostics_),
      background_{JobQueue(diagnostics_.logger()), !options.work_stream && !device_->context->is_cig()} {
  const std::unique_lock first_use(weights_mutex_);  // MinGW sets the lock up then, and fails if two threads do that
}

CompiledModel::~CompiledModel() { unlist(this); }

void CompiledModel::attach(const ModelUser& user) {
  const std::lock_guard lock(users_mutex_);
  users_.push_back(&user);
  allocator_.join(user.budget);
  diagnostics_.add_logger(user.logger);
  diagnostics_.report.note_options(user.options_as_given, target());
}

void CompiledModel::detach(const ModelUser& user) {
  const std::lock_guard lock(users_mutex_);
  std::erase(users_, &user);
  allocator_.leave(user.budget);
  diagnostics_.remove_logger(user.logger);
}

// The driver takes over 100 ms to load its compiler, which need not wait for the first real kernel. With a warm cache
// the smallest kernel is found there, and the compiler stays unloaded.
void CompiledModel::compile(const Model& model) {
  diagnostics_.report.note_model(model);
  if (has_driven_loops(model)) return keep_regions_of(model);
  if (has_driven_nodes(model)) return keep_regions_of(uncut_model_.emplace(owning_copy(model)));
  static std::atomic<bool> woken;
  const bool wakes_compiler = options_.compile_threads > 1 && !woken.exchange(true);
  try {
    parallel_for(wakes_compiler ? 2 : 1, 2, [&](size_t job) {
      if (job == 0) whole_ = make_graph(model);
      try {
        if (job == 1) const Stamps smallest_kernel(kernels_);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the model's own kernels will meet the error too
      }
    });
  } catch (const NeedsRegions&) {
    keep_regions_of(model);
  }
}

Variants* CompiledModel::uncut() {
  if (!regions()) return whole_.get();
  return uncut_model_ ? &piece("uncut", [&] { return *uncut_model_; }) : nullptr;
}

void CompiledModel::switch_to_regions() {
  if (!regions()) keep_regions_of(whole_->model());
}

void CompiledModel::keep_regions_of(const Model& model) {
  const std::lock_guard lock(pieces_mutex_);
  if (!regions_) regions_ = &owned_regions_.emplace(cut_into_regions(owning_copy(model)));
}

Variants& CompiledModel::piece(const std::string& key, const std::function<Model()>& make) {
  const std::lock_guard lock(pieces_mutex_);
  std::unique_ptr<Variants>& piece = pieces_[key];
  if (!piece) {
    piece = make_graph(make());
    watch_tensors(piece->model(), hashes_);
  }
  return *piece;
}

std::unique_ptr<Variants> CompiledModel::make_graph(const Model& model) {
  return std::make_unique<Variants>(model, diagnostics_.next_dump_prefix(),
                                    std::bind_front(&CompiledModel::make_variant, this));
}

// The passes need no CUDA context, so they overlap its creation.
VariantPtr CompiledModel::make_variant(const Model& model, const Assumptions& assumptions, const std::string& label) {
  const Stopwatch watch;
  Graph graph = lower(model, assumptions);
  KILN_ASSERT(graph.guards.size() == assumptions.answers.size());
  if (has_primitive<CustomCall>(graph) && has_primitive<ReadBack>(graph)) throw NeedsRegions{};
  if (graph.open_question && find_checkpoints(graph, {}).front().answers_question) {
    graph.values.clear();
    graph.nodes.clear();
    return std::make_shared<Variant>(assumptions, std::move(graph), weights_);
  }
  require_shared_limit_fits(graph, target(), planner_.compile_options());
  Prepared prepared = prepare(std::move(graph), target(), planner_.compile_options(label + "prepare"));
  const auto variant = std::make_shared<Variant>(assumptions, std::move(prepared.graph), weights_);
  const double prepared_ms = watch.milliseconds();

  std::vector<std::vector<int64_t>> expected_shapes = hinted_symbols(model, *variant, options_);
  std::span<const int64_t> typical;
  if (!expected_shapes.empty()) {
    const std::vector<Symbol>& symbols = variant->graph.symbols;
    typical = std::span(expected_shapes.front())
                  .first(std::ranges::find(symbols, Symbol::Kind::ReadBack, &Symbol::kind) - symbols.begin());
  }
  const Logger& logger = diagnostics_.logger();
  PlanSet& plans =
      variant->plans.emplace(variant->graph, variant->weights.list(), options_, maker_, background_, logger, label);
  const int threads = options_.compile_threads;
  double weights_ms = 0;
  parallel_for(2, threads, [&](size_t job) {
    if (job == 1) return plans.start(std::max(threads - 1, 1), typical);
    weights_.load(variant->weights, std::move(prepared), variant->graph, hashes_, std::max(threads / 2, 1),
                  label + "recipes");
    weights_ms = watch.milliseconds();
  });
  require_preserved(model);  // a file that was lost meanwhile has been read as zeros
  logger.log(Severity::Info,
             "Prepared the graph after {:.0f} ms, had its weights after {:.0f} and its kernels after {:.0f}.",
             prepared_ms, weights_ms, watch.milliseconds());

  if (variant->input_symbols.empty() && expected_shapes.empty() && options_.specialize == Specialize::Eager) {
    variant->bind({}, {}, expected_shapes.emplace_back());
    if (broken_requirement(variant->graph, variant->start, expected_shapes.back())) expected_shapes.clear();
  }
  plans.anticipate(expected_shapes, variant);
  return variant;
}

// A change of the budget holds the lock while it waits for background work. That is rare enough to poll for.
std::shared_lock<std::shared_mutex> CompiledModel::pin_weights_unless_cancelled() {
  std::shared_lock lock(weights_mutex_, std::defer_lock);
  while (movers_waiting_ > 0 || !lock.try_lock()) {
    throw_if_cancelled();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return lock;
}

// New runs hold back meanwhile, or they could overlap for ever.
std::unique_lock<std::shared_mutex> CompiledModel::wait_for_runs() {
  constexpr int kMostSeconds = 10;
  std::unique_lock lock(weights_mutex_, std::defer_lock);
  ++movers_waiting_;
  for (const Stopwatch watch; !lock.try_lock() && watch.milliseconds() < 1000 * kMostSeconds;)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  --movers_waiting_;
  if (!lock) {
    fail(ErrorKind::InvalidArgument,
         "the weight budget cannot change while the model runs, and a run has not ended within {} s: stop it first",
         kMostSeconds);
  }
  return lock;
}

bool CompiledModel::check_move(const WeightBudget& budget) {
  if (budget.keeps_everything() && streamed_weight_bytes() == 0) return false;
  const std::lock_guard lock(users_mutex_);
  for (const ModelUser* user : users_) user->require_movable_weights();
  return true;
}

void CompiledModel::check_weight_budget(const WeightBudget& budget) {
  const auto lock = wait_for_runs();
  check_move(budget);
}

void CompiledModel::set_weight_budget(const WeightBudget& budget) {
  const auto lock = wait_for_runs();
  const bool may_move = check_move(budget);
  if (budget != options_.weight_budget) unlist(this);
  if (may_move) {
    wait_until_idle();
    const std::lock_guard users_lock(users_mutex_);
    for (const ModelUser* user : users_) user->forget_weight_addresses();
  }
  weights_.set_budget(budget);
  if (may_move) weights_.apply_budget();
}

std::shared_ptr<void> CompiledModel::tune_only_on_request() {
  ++background_.tuning_pauses;
  return {this, [](CompiledModel* model) { --model->background_.tuning_pauses; }};
}

std::vector<Variants*> CompiledModel::graphs() {
  std::vector<Variants*> found{whole_.get()};
  const std::lock_guard lock(pieces_mutex_);
  for (const auto& [key, piece] : pieces_) found.push_back(piece.get());
  std::erase(found, nullptr);
  return found;
}

void CompiledModel::tune_waiting_plans() {
  const auto pinned = pin_weights();
  std::ranges::for_each(graphs(), &Variants::tune_waiting_plans);
}

bool CompiledModel::evict_variants() {
  bool has_evicted = false;
  for (Variants* graph : graphs()) has_evicted = graph->evict_all() || has_evicted;
  if (!has_evicted) return false;
  const std::lock_guard lock(users_mutex_);
  std::ranges::for_each(holders_, &VariantHolder::keep_only_latest_variants);
  return true;
}

void CompiledModel::add(VariantHolder& holder) {
  const std::lock_guard lock(users_mutex_);
  holders_.push_back(&holder);
}

void CompiledModel::remove(VariantHolder& holder) {
  const std::lock_guard lock(users_mutex_);
  std::erase(holders_, &holder);
}

}  // namespace kiln
