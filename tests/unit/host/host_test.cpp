// The built plugin in a C++ host: the parts of ONNX Runtime's API that Python does not reach.
#define ORT_API_MANUAL_INIT
#include <gmock/gmock.h>
#include <onnxruntime_cxx_api.h>

#include <cstdlib>
#include <filesystem>
#include <numeric>
#include <thread>

#include "base/platform.hpp"

namespace kiln {
namespace {

constexpr const char* kProviderName = "KilnExecutionProvider";
constexpr int64_t kSize = 50'000;
constexpr const char* kInputNames[] = {"x"};
constexpr const char* kOutputNames[] = {"y"};

void simulate_unless_there_is_a_driver() {
  std::string reason;
  if (!environment_variable("KILN_SIMULATE").empty()) return;
  if (open_library(kWindows ? "nvcuda.dll" : "libcuda.so.1", reason) != nullptr) return;
  static char setting[] = "KILN_SIMULATE=sm_86";
  putenv(setting);
}

std::vector<float> ramp(float first, int64_t count = kSize) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

std::vector<float> doubled(std::vector<float> values) {
  for (float& value : values) value *= 2;
  return values;
}

Ort::Value wrap(std::vector<float>& values) {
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
    Ort::InitApi(reinterpret_cast<decltype(&OrtGetApiBase)>(find_symbol(library, "OrtGetApiBase"))()->GetApi(24));

    env = Ort::Env(ORT_LOGGING_LEVEL_WARNING);
    const auto plugin = std::filesystem::path(own_binary_path()).replace_filename(KILN_PLUGIN_FILE);
    env.RegisterExecutionProviderLibrary(kProviderName, plugin.native());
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

  Ort::Env env{nullptr};
  Ort::ConstEpDevice device{nullptr};

 private:
  std::vector<std::string> free_size_{"n"};
};

TEST_F(Host, ASharedAllocatorHonoursArenaOptionsAndReportsStatistics) {
  const Ort::KeyValuePairs options({{"arena.max_mem", "10240"}, {"arena.extend_strategy", "1"}});
  auto allocator = env.CreateSharedAllocator(device, OrtDeviceMemoryType_DEFAULT, OrtDeviceAllocator, options);
  void* const first = allocator.Alloc(4096);
  void* const second = allocator.Alloc(1000);
  EXPECT_EQ(allocator.Alloc(8192), nullptr);
  allocator.Free(first);
  using testing::Pair;
  EXPECT_THAT(allocator.GetStats().GetKeyValuePairs(),
              testing::IsSupersetOf({Pair("Limit", "10240"), Pair("InUse", "1024"), Pair("TotalAllocated", "5120"),
                                     Pair("MaxInUse", "5120"), Pair("NumAllocs", "2"), Pair("MaxAllocSize", "4096")}));
  void* const third = allocator.Alloc(8192);  // fits once the first region has been given back
  EXPECT_NE(third, nullptr);
  EXPECT_STREQ(allocator.GetStats().GetValue("NumArenaShrinkages"), "1");
  allocator.Free(second);
  allocator.Free(third);
}

TEST_F(Host, CopiesAndRunsAreOrderedOnAStreamOfTheDevice) {
  Ort::SyncStream stream = device.CreateSyncStream();
  Ort::Session given_at_creation =
      open({{"user_compute_stream", std::to_string(reinterpret_cast<uintptr_t>(stream.GetHandle()))}});
  Ort::Session given_to_the_run = open();
  Ort::Value pinned = tensor(OrtDeviceMemoryType_HOST_ACCESSIBLE);
  Ort::Value x = tensor(OrtDeviceMemoryType_DEFAULT);
  Ort::Value y = tensor(OrtDeviceMemoryType_DEFAULT);
  for (int round = 0; round < 8; ++round) {
    const std::vector<float> values = ramp(static_cast<float>(round));
    std::ranges::copy(values, pinned.GetTensorMutableData<float>());
    copy(pinned, x, stream);
    Ort::RunOptions options;
    options.AddConfigEntry("disable_synchronize_execution_providers", "1");
    if (round % 2 == 1) options.SetSyncStream(stream);
    (round % 2 == 1 ? given_to_the_run : given_at_creation).Run(options, kInputNames, &x, 1, kOutputNames, &y, 1);
    ASSERT_EQ(read(y, stream), doubled(values)) << round;
  }
}

TEST_F(Host, PinnedTensorsAreInputsAndOutputs) {
  Ort::Session session = open();
  Ort::Value x = tensor(OrtDeviceMemoryType_HOST_ACCESSIBLE);
  Ort::Value y = tensor(OrtDeviceMemoryType_HOST_ACCESSIBLE);
  for (int round = 0; round < 4; ++round) {
    const std::vector<float> values = ramp(static_cast<float>(round));
    std::ranges::copy(values, x.GetTensorMutableData<float>());
    session.Run({}, kInputNames, &x, 1, kOutputNames, &y, 1);
    ASSERT_EQ(std::vector(y.GetTensorData<float>(), y.GetTensorData<float>() + kSize), doubled(values)) << round;
  }
}

TEST_F(Host, ASessionsAllocatorAnswersToTheNameCuda) {
  const Ort::Session session = open();
  Ort::Allocator allocator(session, Ort::MemoryInfo("Cuda", OrtDeviceAllocator, 0, OrtMemTypeDefault));
  Ort::Value value = Ort::Value::CreateTensor<float>(allocator, &kSize, 1);
  std::vector<float> values = ramp(3);
  copy(wrap(values), value, nullptr);
  EXPECT_EQ(read(value), values);
}

TEST_F(Host, ThreadsShareOneSessionWhileOthersComeAndGo) {
  Ort::Session shared = open();
  const auto work = [&](int thread) {
    for (int round = 0; round < 40; ++round) {
      Ort::Session own = round % 16 == thread ? open() : Ort::Session(nullptr);
      std::vector<float> values = ramp(static_cast<float>(round), round % 8 == 0 ? kSize : 100 + thread);
      const Ort::Value x = wrap(values);
      const auto y = (own != nullptr ? own : shared).Run({}, kInputNames, &x, 1, kOutputNames, 1);
      const auto* const result = y.front().GetTensorData<float>();
      ASSERT_EQ(std::vector(result, result + values.size()), doubled(values));
    }
  };
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 6; ++thread) threads.emplace_back(work, thread);
}

TEST_F(Host, SaysWhyItCannotUseOtherHardware) {
  const OrtApi& api = Ort::GetApi();
  const OrtHardwareDevice* const processor = env.GetEpDevices().front().Device();
  OrtDeviceEpIncompatibilityDetails* details = nullptr;
  Ort::ThrowOnError(api.GetHardwareDeviceEpIncompatibilityDetails(env, kProviderName, processor, &details));
  const char* notes = nullptr;
  Ort::ThrowOnError(api.DeviceEpIncompatibilityDetails_GetNotes(details, &notes));
  EXPECT_STREQ(notes, "Kiln runs only on NVIDIA GPUs.");
  api.ReleaseDeviceEpIncompatibilityDetails(details);
}

}  // namespace
}  // namespace kiln
