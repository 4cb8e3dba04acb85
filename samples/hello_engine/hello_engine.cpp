// Builds and runs an engine with nothing but Kiln: no ONNX Runtime and no CUDA toolkit.
//
//   hello_engine                 builds y = relu(x * w) by hand
//   hello_engine MODEL.onnx      builds an ONNX model that has one float input and one float output
//   hello_engine MODEL.engine    loads such a model's engine
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <kiln/kiln.hpp>
#include <numeric>
#include <string>
#include <vector>

namespace {

// Kiln tells the logger why a call fails. An app would go on to check the call's result.
class ExitingLogger : public kiln::ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::fprintf(stderr, "%s\n", message);
    if (severity <= Severity::kERROR) std::exit(1);
  }
};

void add_layers(kiln::INetworkDefinition& network) {
  static const float weights[] = {1, -1, 2, -2, 3, 4};
  kiln::ITensor* x = network.addInput("x", kiln::DataType::kFLOAT, kiln::Dims2(-1, 3));
  kiln::ITensor* w = network.addConstant(kiln::Dims2(3, 2), {kiln::DataType::kFLOAT, weights, 6})->getOutput(0);
  kiln::ILayer* product = network.addMatrixMultiply(*x, kiln::MatrixOperation::kNONE, *w, kiln::MatrixOperation::kNONE);
  kiln::ITensor* y = network.addActivation(*product->getOutput(0), kiln::ActivationType::kRELU)->getOutput(0);
  y->setName("y");
  network.markOutput(*y);
}

// This half needs no GPU.
std::unique_ptr<kiln::IHostMemory> build(kiln::ILogger& logger, const std::string& onnx_path) {
  const auto builder = kiln::createInferBuilder(logger);
  const auto network = builder->createNetworkV2();
  if (onnx_path.empty()) {
    add_layers(*network);
  } else {
    kiln::createParser(*network, logger)->parseFromFile(onnx_path.c_str());
  }
  const auto config = builder->createBuilderConfig();
  config->setMemoryPoolLimit(kiln::MemoryPoolType::kTACTIC_SHARED_MEMORY, 48 << 10);
  return builder->buildSerializedNetwork(*network, *config);
}

int64_t count_of(const kiln::Dims& dims) {
  return std::accumulate(dims.d, dims.d + dims.nbDims, int64_t{1}, std::multiplies<>());
}

// Free sizes become 2, and the input counts up from -1 in quarters.
void run(const kiln::ICudaEngine& engine) {
  const char* const input_name = engine.getIOTensorName(0);
  const char* const output_name = engine.getIOTensorName(1);
  const auto context = engine.createExecutionContext();
  kiln::Dims shape = engine.getTensorShape(input_name);
  std::replace(shape.d, shape.d + shape.nbDims, -1, 2);
  context->setInputShape(input_name, shape);

  std::vector<float> input(count_of(shape));
  for (size_t i = 0; i < input.size(); ++i) input[i] = static_cast<float>(i % 9) / 4 - 1;
  std::vector<float> output(count_of(context->getTensorShape(output_name)));
  const auto input_bytes = static_cast<int64_t>(input.size() * sizeof(float));
  const auto output_bytes = static_cast<int64_t>(output.size() * sizeof(float));

  // An app that uses CUDA passes its own stream and memory instead.
  const kiln::CudaStream stream = context->createStream();
  void* const device_input = context->allocate(input_bytes);
  void* const device_output = context->allocate(output_bytes);
  context->setTensorAddress(input_name, device_input, input_bytes);
  context->setTensorAddress(output_name, device_output, output_bytes);

  context->copyAsync(device_input, input.data(), input_bytes, stream);
  context->enqueueV3(stream);
  context->copyAsync(output.data(), device_output, output_bytes, stream);
  context->synchronize(stream);
  for (const float value : output) std::printf("%.9g\n", value);
}

}  // namespace

int main(int argc, char** argv) {
  ExitingLogger logger;
  const std::string path = argc > 1 ? argv[1] : "";
  const auto runtime = kiln::createInferRuntime(logger);
  if (path.size() > 7 && path.compare(path.size() - 7, 7, ".engine") == 0) {
    run(*runtime->loadCudaEngine(path.c_str()));
  } else {
    const auto serialized = build(logger, path);
    run(*runtime->deserializeCudaEngine(serialized->data(), serialized->size()));
  }
}
