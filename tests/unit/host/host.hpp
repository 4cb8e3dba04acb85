// The built plugin in a C++ host.
#pragma once

#define ORT_API_MANUAL_INIT
#include <gmock/gmock.h>
#include <onnxruntime_cxx_api.h>

#include <numeric>

#include "../../../sim/kiln_sim.h"
#include "base/files.hpp"
#include "simulation.hpp"

namespace kiln {

inline constexpr const char* kProviderName = "KilnExecutionProvider";
inline constexpr int64_t kSize = 50'000;
inline constexpr const char* kInputNames[] = {"x"};
inline constexpr const char* kOutputNames[] = {"y"};

inline void* simulated_function(const char* name) {
  std::string reason;
  const std::string path = path_in(folder_of(own_binary_path()), kWindows ? "kiln_sim.dll" : "libkiln_sim.so");
  return find_symbol(open_library(path, reason), name);
}
#define SIMULATOR(name) reinterpret_cast<decltype(&(name))>(simulated_function(#name))

inline std::vector<float> ramp(float first, int64_t count = kSize) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

inline std::vector<float> doubled(std::vector<float> values) {
  for (float& value : values) value *= 2;
  return values;
}

inline Ort::Value wrap(std::vector<float>& values) {
  const auto count = static_cast<int64_t>(values.size());
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  return Ort::Value::CreateTensor(memory, values.data(), values.size(), &count, 1);
}

class Host : public testing::Test {
 protected:
  void SetUp() override {
    simulate_unless_there_is_a_driver();
    const std::string chosen = environment_variable("KILN_TEST_ONNXRUNTIME");
    std::string reason;
    void* const library = open_library(chosen.empty() ? KILN_ONNXRUNTIME_LIBRARY : chosen, reason);
    if (library == nullptr) GTEST_SKIP() << "set KILN_TEST_ONNXRUNTIME to ONNX Runtime's library: " << reason;
    base = reinterpret_cast<decltype(&OrtGetApiBase)>(find_symbol(library, "OrtGetApiBase"))();
    Ort::InitApi(base->GetApi(24));

    env = Ort::Env(ORT_LOGGING_LEVEL_WARNING);
    const auto plugin = path_in(folder_of(own_binary_path()), KILN_PLUGIN_FILE);
    env.RegisterExecutionProviderLibrary(kProviderName, system_path(plugin));
    for (const Ort::ConstEpDevice& offered : env.GetEpDevices()) {
      if (device == nullptr && std::string_view(offered.EpName()) == kProviderName) device = offered;
    }
    ASSERT_NE(device, nullptr);
  }

  // y = x + x
  Ort::Session open(std::unordered_map<std::string, std::string> provider_options = {}) {
    const Ort::TensorTypeAndShapeInfo tensor(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, {-1}, &free_size_);
    const auto values = [&](const char* name) {
      std::vector<Ort::ValueInfo> list;
      list.emplace_back(name, Ort::TypeInfo::CreateTensorInfo(tensor.GetConst()).GetConst());
      return list;
    };
    auto inputs = values("x");
    auto outputs = values("y");
    Ort::Graph graph;
    graph.SetInputs(inputs);
    graph.SetOutputs(outputs);
    Ort::Node node("Add", "", "twice", {"x", "x"}, {"y"});
    graph.AddNode(node);
    Ort::Model model({{"", 18}});
    model.AddGraph(graph);

    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(1).AddConfigEntry("session.disable_cpu_ep_fallback", "1");
    provider_options.emplace("kiln_cache", "0");
    options.AppendExecutionProvider_V2(env, {device}, provider_options);
    return {env, model, options};
  }

  OrtAllocator* shared_allocator(OrtDeviceMemoryType type) {
    return env.GetSharedAllocator(device.GetMemoryInfo(type));
  }
  Ort::Value tensor(OrtDeviceMemoryType type) {
    return Ort::Value::CreateTensor<float>(shared_allocator(type), &kSize, 1);
  }

  std::vector<float> read(const Ort::Value& value, OrtSyncStream* stream = nullptr) {
    std::vector<float> values(kSize);
    Ort::Value destination = wrap(values);
    copy(value, destination, stream);
    return values;
  }

  void copy(const OrtValue* from, OrtValue* to, OrtSyncStream* stream) {
    Ort::ThrowOnError(Ort::GetApi().CopyTensors(env, &from, &to, stream, 1));
  }

  const OrtApiBase* base = nullptr;
  Ort::Env env{nullptr};
  Ort::ConstEpDevice device{nullptr};

 private:
  std::vector<std::string> free_size_{"n"};
};

}  // namespace kiln
