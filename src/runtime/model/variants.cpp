#include "runtime/model/variants.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "model/ownership.hpp"

namespace kiln {
namespace {

constexpr int kMostVariants = 64;
// Those without plans are small, and a run may pass through many.
constexpr int kMostQuestions = 256;

std::optional<Assumptions> declared_ranks(const Model& model) {
  Assumptions declared;
  for (const ModelValue& input : model.inputs) {
    if (!input.shape) return std::nullopt;
    declared.input_ranks.push_back(static_cast<int>(input.shape->size()));
  }
  return declared;
}

}  // namespace

Variant::Variant(Assumptions assumed, Graph prepared, WeightLoader& loader)
    : assumptions(std::move(assumed)),
      graph(std::move(prepared)),
      faults(std::make_shared<std::vector<std::string>>(graph.faults)),
      start(find_checkpoints(graph, {}).front()),
      weights(loader) {
  for (int id = 0; id < std::ssize(graph.symbols); ++id) {
    if (comes_from_input(graph.symbols[id])) input_symbols.push_back(id);
    if (graph.symbols[id].kind == Symbol::Kind::RunNumber) run_number_symbols.push_back(id);
    if (graph.symbols[id].kind == Symbol::Kind::Entropy) entropy_symbols.push_back(id);
  }
}

void Variant::bind(std::span<const int64_t> key, RunSeed seed, std::vector<int64_t>& symbols) const {
  symbols.assign(graph.symbols.size(), 0);
  for (size_t position = 0; position < key.size(); ++position) symbols[input_symbols[position]] = key[position];
  for (const int id : run_number_symbols) symbols[id] = seed.number;
  for (const int id : entropy_symbols) symbols[id] = seed.entropy;
  derive_symbols(graph, start, symbols);
}

bool Variant::assumes_rightly(std::span<const int64_t> symbols) const {
  return std::ranges::all_of(start.guards, [&](int number) {
    return graph.guards[number].question.evaluate(symbols) == graph.guards[number].answer;
  });
}

Variants::Variants(const Model& model, std::string label, Make make)
    : label_(std::move(label)), make_(std::move(make)), read_on_host_(model.inputs.size()) {
  const std::optional<Assumptions> declared = declared_ranks(model);
  if (declared && !add(model, *declared)->graph.open_question) {
    model_ = {model.name, model.inputs, model.outputs};
  } else {
    model_ = owning_copy(model);
  }
}

VariantPtr Variants::exactly(const Assumptions& assumptions) {
  const std::lock_guard lock(mutex_);
  for (Entry& entry : entries_) {
    VariantPtr variant = entry.living.lock();
    if (variant && variant->assumptions.input_ranks == assumptions.input_ranks &&
        variant->assumptions.answers == assumptions.answers)
      return use(entry, std::move(variant));
  }
  return add(model_, assumptions);
}

VariantPtr Variants::likeliest(const Assumptions& assumptions) {
  const std::lock_guard lock(mutex_);
  Entry* best_entry = nullptr;
  VariantPtr best;
  for (Entry& entry : entries_) {
    VariantPtr variant = entry.living.lock();
    if (!variant) continue;
    const Assumptions& own = variant->assumptions;
    const bool follows = std::ranges::mismatch(assumptions.answers, own.answers).in1 == assumptions.answers.end();
    if (own.input_ranks != assumptions.input_ranks || !follows || (best && variant->graph.open_question)) continue;
    best = std::move(variant);
    best_entry = &entry;
  }
  return best ? use(*best_entry, std::move(best)) : add(model_, assumptions);
}

void Variants::tune_waiting_plans() {
  std::unique_lock lock(mutex_);
  const std::vector<Entry> entries = entries_;
  lock.unlock();
  for (const Entry& entry : entries) {
    if (const VariantPtr variant = entry.living.lock(); variant && variant->plans) variant->plans->tune_waiting_plans();
  }
}

bool Variants::evict_all() {
  const std::lock_guard lock(mutex_);
  const auto has_plans = [](const Entry& entry) {
    const VariantPtr variant = entry.living.lock();
    return variant && variant->plans;
  };
  if (std::ranges::count_if(entries_, has_plans) < 2) return false;
  for (Entry& entry : entries_) {
    if (has_plans(entry)) entry.kept.reset();
  }
  return true;
}

VariantPtr Variants::add(const Model& model, const Assumptions& assumptions) {
  VariantPtr variant = make_(model, assumptions, made_ == 0 ? label_ : format("{}variant{}.", label_, made_ + 1));
  ++made_;
  for (const Symbol& symbol : variant->graph.symbols) {
    if (symbol.kind == Symbol::Kind::InputElement) read_on_host_[symbol.input] = true;
  }
  std::erase_if(entries_, [](const Entry& entry) { return entry.living.expired(); });
  Entry& entry = entries_.emplace_back(Entry{nullptr, variant});
  return use(entry, std::move(variant));
}

VariantPtr Variants::use(Entry& entry, VariantPtr variant) {
  entry.last_used = ++clock_;
  if (std::exchange(entry.kept, variant)) return variant;
  int count = 0;
  Entry* oldest = &entry;
  for (Entry& other : entries_) {
    if (!other.kept || other.kept->plans.has_value() != variant->plans.has_value()) continue;
    ++count;
    if (other.last_used < oldest->last_used) oldest = &other;
  }
  if (count > (variant->plans ? kMostVariants : kMostQuestions)) oldest->kept.reset();
  return variant;
}

}  // namespace kiln
