#include "runtime/harness.hpp"

#include <algorithm>
#include <cstdlib>
#include <random>

#include "scratch_folder.hpp"
#include "simulation.hpp"

namespace kiln::testing {
namespace {

std::shared_ptr<GpuContext> first_context() {
  simulate_unless_there_is_a_driver("sm_90");
  if (devices().usable.empty()) throw Error(ErrorKind::Driver, devices().why_none);
  return GpuContext::primary(devices().usable.front());
}

std::vector<double> product(const std::vector<double>& a, const Tensor& weights) {
  const Floats b = elements_of(weights);
  const size_t depth = weights.shape[0];
  const size_t columns = weights.shape[1];
  std::vector<double> result(a.size() / depth * columns);
  for (size_t i = 0; i < result.size(); ++i) {
    for (size_t k = 0; k < depth; ++k) result[i] += a[i / columns * depth + k] * b[k * columns + i % columns];
  }
  return result;
}

}  // namespace

Tensor random_tensor(Sizes shape, unsigned seed) {
  Floats elements(Tensor{DType::F32, shape}.element_count());
  std::mt19937 generator(seed);
  for (float& element : elements) element = std::uniform_real_distribution<float>(-1, 1)(generator);
  return tensor(DType::F32, std::move(shape), elements);
}

ModelNode node(std::string op_type, std::vector<std::string> inputs, std::string output) {
  return {"node_" + output, "", std::move(op_type), 18, std::move(inputs), {output}};
}

void expect_close(const Tensor& actual, const Tensor& expected) {
  ASSERT_EQ(actual.shape, expected.shape);
  EXPECT_THAT(elements_of(actual), ::testing::Pointwise(::testing::FloatNear(1e-4F), elements_of(expected)));
}

std::string error_of(ErrorKind kind, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "no error";
  return {};
}

Network::Network(unsigned seed, int64_t declared_rows, int branches) : branch_count(branches) {
  model.inputs = {{"x", DType::F32, Sizes{declared_rows, kWidth}}};
  model.outputs = {{"y", DType::F32}};
  std::vector<std::string> results;
  for (int branch = 0; branch < branches; ++branch) {
    const auto name = [&](const char* stem) { return stem + std::to_string(branch); };
    const int64_t hidden = kHidden + 8 * branch;
    model.initializers[name("first")] = random_tensor({kWidth, hidden}, 100 * seed + 2 * branch);
    model.initializers[name("second")] = random_tensor({hidden, kWidth}, 100 * seed + 2 * branch + 1);
    model.nodes.push_back(node("MatMul", {"x", name("first")}, name("hidden")));
    model.nodes.push_back(node("Relu", {name("hidden")}, name("active")));
    model.nodes.push_back(node("MatMul", {name("active"), name("second")}, name("result")));
    results.push_back(name("result"));
  }
  model.nodes.push_back(node("Sum", results, "y"));
}

Tensor Network::reference(const Tensor& x) const {
  const Floats input = elements_of(x);
  Floats y(input.size());
  for (int branch = 0; branch < branch_count; ++branch) {
    const std::string number = std::to_string(branch);
    std::vector<double> hidden = product({input.begin(), input.end()}, model.initializers.at("first" + number));
    for (double& element : hidden) element = std::max(element, 0.0);
    const std::vector<double> result = product(hidden, model.initializers.at("second" + number));
    for (size_t i = 0; i < y.size(); ++i) y[i] += static_cast<float>(result[i]);
  }
  return tensor(DType::F32, x.shape, y);
}

Caller::Caller(const GpuContext& context) : context_(context) {
  const ContextScope scope(context_);
  stream_ = make_stream();
}

Caller::~Caller() { driver().cuStreamSynchronize(stream()); }

void Caller::reserve(Slot& slot, Tensor description) const {
  constexpr int64_t kLeastBytes = 1 << 15;
  slot.description = std::move(description);
  const int64_t bytes = slot.description.byte_count();
  if (bytes + offset > std::ssize(slot.host)) {
    slot.host.resize(bytes + offset + kLeastBytes);
    slot.device = allocate_device(std::ssize(slot.host));
  }
  slot.data = on_host ? slot.host.data() + offset : as_pointer(slot.device.get() + offset);
  if (bytes == 0) slot.data = nullptr;
}

void Caller::upload(const std::vector<Tensor>& inputs) {
  const ContextScope scope(context_);
  input_slots_.resize(inputs.size());
  inputs_.clear();
  for (size_t number = 0; number < inputs.size(); ++number) {
    const Tensor& input = inputs[number];
    Slot& slot = input_slots_[number];
    reserve(slot, input);
    inputs_.push_back({input.type, slot.description.shape, slot.data, on_host});
    if (!slot.data) continue;
    if (on_host) {
      std::memcpy(slot.data, input.data.get(), input.byte_count());
    } else {
      KILN_CUDA(cuMemcpyHtoDAsync, device_address(slot.data), input.data.get(), input.byte_count(), stream());
    }
  }
}

RunOutput Caller::allocate(int output, DType type, std::span<const int64_t> shape) {
  output_slots_.resize(std::max<size_t>(output_slots_.size(), output + 1));
  Slot& slot = output_slots_[output];
  // A repeated shape allocates nothing, which one test counts on.
  Tensor description = std::move(slot.description);
  description.type = type;
  description.shape.assign(shape.begin(), shape.end());
  reserve(slot, std::move(description));
  if (output_in_input) slot.data = input_slots_[output].data;
  return {slot.data, on_host};
}

std::vector<Tensor> Caller::download() {
  const ContextScope scope(context_);
  std::vector<Tensor> outputs;
  for (Slot& slot : output_slots_) {
    const Tensor& description = slot.description;
    std::byte* host = slot.host.data() + offset;
    if (slot.data && !on_host)
      KILN_CUDA(cuMemcpyDtoHAsync, host, device_address(slot.data), description.byte_count(), stream());
    KILN_CUDA(cuStreamSynchronize, stream());
    outputs.push_back(Tensor::copy_of(description.type, description.shape, host));
  }
  return outputs;
}

std::vector<Tensor> Caller::run(Engine& engine, const std::vector<Tensor>& inputs) {
  upload(inputs);
  queue(engine);
  return download();
}

void Caller::check(Engine& engine, const Network& network, int64_t rows, unsigned seed) {
  const Tensor x = random_tensor({rows, Network::kWidth}, seed);
  expect_close(run(engine, {x}).at(0), network.reference(x));
}

EngineTest::EngineTest() : context(first_context()), caller(*context) {
  folder = scratch_folder();
  options.precision = Precision::Strict;
  options.specialize = Specialize::None;
  options.tuning_candidates = 3;
  options.cache = false;
  options.compile_threads = 2;
  options.logger = Logger(
      [this](Severity, const std::string& message) {
        const std::lock_guard lock(mutex_);
        warnings_.push_back(message);
      },
      Severity::Warning);
}

EngineTest::~EngineTest() {
  EXPECT_THAT(warnings(), ::testing::IsEmpty());
  if (driver().simulated) SIMULATOR(kiln_sim_clear_faults)();
  remove_all(folder);
}

std::vector<std::string> EngineTest::warnings() {
  const std::lock_guard lock(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace kiln::testing
