// The parts of ONNX Runtime's API that Python does not reach.
#include "host/host.hpp"

#include <thread>

namespace kiln {
namespace {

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

TEST_F(Host, EnvironmentsComeAndGoWithoutALeak) {
  if (environment_variable("KILN_SIMULATE").empty()) GTEST_SKIP() << "needs the simulated driver";
  std::vector<std::pair<uint64_t, uint64_t>> live;
  for (int round = 0; round < 10; ++round) {
    {
      Ort::SyncStream stream = device.CreateSyncStream();
      Ort::Session session =
          open({{"user_compute_stream", std::to_string(reinterpret_cast<uintptr_t>(stream.GetHandle()))}});
      std::vector<float> values = ramp(static_cast<float>(round), 100);
      const Ort::Value x = wrap(values);
      const auto y = session.Run({}, kInputNames, &x, 1, kOutputNames, 1);
      ASSERT_EQ(y[0].GetTensorData<float>()[99], 2 * values[99]);
    }
    device = Ort::ConstEpDevice(nullptr);
    env = Ort::Env(nullptr);
    live.emplace_back(SIMULATOR(kiln_sim_live_allocations)(), SIMULATOR(kiln_sim_live_handles)());
    SetUp();
  }
  EXPECT_THAT(live, testing::Each(testing::Pair(0U, 0U)));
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
