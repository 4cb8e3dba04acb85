// Runs a small model for each family of kernels, and compares every element with the host's interpreter.
#include <algorithm>
#include <cmath>
#include <set>

#include "api/boundary.hpp"
#include "api/config.hpp"
#include "api/selftest_samples.hpp"
#include "cuda/handles.hpp"
#include "eval/interpret.hpp"
#include "graph/scalar.hpp"
#include "ops/lower.hpp"
#include "passes/passes.hpp"
#include "runtime/execution/engine.hpp"
#include "runtime/kernels/block_scaled_check.hpp"

namespace kiln {
namespace {

using selftest::Check;

struct HostOutputs final : OutputAllocator {
  RunOutput allocate(int output, DType type, std::span<const int64_t> shape) override {
    Tensor& tensor = tensors[output] = {type, {shape.begin(), shape.end()}};
    tensor = Tensor::copy_of(type, tensor.shape, std::vector<std::byte>(tensor.byte_count()).data());
    return {const_cast<std::byte*>(tensor.data.get()), true};
  }
  std::map<int, Tensor> tensors;
};

// The largest difference, as a share of the largest element. Integers that differ have an infinite one.
double error_of(const Tensor& actual, const Tensor& expected) {
  if (actual.type != expected.type || actual.shape != expected.shape) return INFINITY;
  double error = 0;
  double largest = 0;
  for (int64_t number = 0; number < expected.element_count(); ++number) {
    const Scalar ours = read_scalar(actual.type, actual.data.get(), number);
    const Scalar theirs = read_scalar(expected.type, expected.data.get(), number);
    if (is_float(expected.type) ? std::isnan(ours.real) : ours.integer != theirs.integer) return INFINITY;
    error = std::max(error, std::abs(ours.real - theirs.real));
    largest = std::max(largest, std::abs(theirs.real));
  }
  return error == 0 ? 0 : error / largest;
}

// A few roundings of the type.
double tolerance_of(const Check& check) {
  if (check.precision == Precision::Int8) return 0x1p-5;
  if (check.type == DType::BF16 || check.precision == Precision::Fp16Accumulate) return 0x1p-6;
  return check.type == DType::F16 || check.precision != Precision::Strict ? 0x1p-9 : 1e-5;
}

struct Outcome {
  bool passed = false;
  std::string details;
};

// Both the generic and the specialised plan, as plain launches, as a CUDA graph, and one kernel at a time.
std::optional<Outcome> run_check(const Check& check, const std::shared_ptr<GpuContext>& context,
                                 EngineOptions options) {
  selftest::Sample sample(check.type);
  check.make(sample);
  Graph plain = lower(sample.model);
  expand_cached_attention(plain, {}, check.precision, true);
  expand_routed_matmuls(plain, {{.tensor_cores = false}});
  const std::vector<Tensor> expected = interpret(plain, sample.inputs);
  std::vector<RunInput> inputs;
  for (const Tensor& input : sample.inputs) inputs.push_back({input.type, input.shape, input.data.get(), true});
  options.precision = check.precision;
  options.tactic_filter = check.tactic;
  if (check.disabled_tactic) options.disabled_tactics.emplace_back(check.disabled_tactic);
  options.tune = false;

  const ContextScope scope(*context);
  const Stream stream = make_stream();
  std::set<std::string> kernels;
  bool has_tactic = options.tactic_filter.empty();
  double error = 0;
  for (const Specialize mode : {Specialize::None, Specialize::Eager}) {
    options.specialize = mode;
    Engine engine(sample.tested.value_or(sample.model), context, options);
    for (int run = 0; run < 3; ++run) {
      if (run == 2) {
        engine.set_profile_listener([&](const std::vector<KernelEvent>& events) {
          for (const KernelEvent& event : events) {
            kernels.insert(format("{} [{}]", event.name, event.tactic));
            has_tactic =
                has_tactic || format(" {} ", event.tactic).find(format(" {} ", check.tactic)) != std::string::npos;
          }
        });
      }
      HostOutputs outputs;
      engine.run(inputs, outputs, stream.get());
      for (const auto& [number, actual] : outputs.tensors) error = std::max(error, error_of(actual, expected[number]));
    }
  }
  const bool passed = error <= tolerance_of(check);
  if (passed && !has_tactic) return std::nullopt;
  return Outcome{passed, format("error {:.1e} of {:.1e} allowed; {}", error, tolerance_of(check), join(kernels))};
}

// A GPU that fails this gets other kernels, so its checks of products would pass.
std::optional<Outcome> check_block_scaled(const std::shared_ptr<GpuContext>& context) {
  const Target& target = context->device().target;
  if (!target.block_scaled_mma) return std::nullopt;
  const ContextScope scope(*context);
  const std::string fault = check_block_scaled_instructions(*DeviceRuntime::of(context), nullptr);
  return Outcome{fault.empty(), fault.empty() ? "every form of the instructions gives the host's sums" : fault};
}

}  // namespace
}  // namespace kiln

using namespace kiln;

kiln_status kiln_selftest(const kiln_config* config, kiln_selftest_function tell, void* user_data) {
  return status_of([&] {
    if (!tell) throw_null_argument("tell");
    const Options options = options_of(or_default(config), {}, {});
    const auto context = GpuContext::bind(chosen_device(options), options.engine.user_stream);
    const auto report = [&](const char* name, const auto& run) {
      std::optional<Outcome> outcome;
      try {
        outcome = run();
      } catch (const Error& error) {
        outcome = Outcome{false, error.what()};
      }
      if (outcome) tell(user_data, name, outcome->passed ? 1 : 0, outcome->details.c_str());
    };
    report("block-scaled", [&] { return check_block_scaled(context); });
    for (const Check& check : selftest::all_checks())
      report(check.name, [&] { return run_check(check, context, options.engine); });
  });
}
