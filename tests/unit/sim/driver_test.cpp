#include <array>
#include <cstring>
#include <thread>

#include "harness.hpp"

namespace kiln::sim_test {
namespace {

using Driver = Simulator;

const std::string increment = "ld.global.u32 %r1, [%at]; add.u32 %r1, %r1, 1; st.global.u32 [%bt], %r1;";

int attribute(CUdevice_attribute which) {
  int value = -1;
  EXPECT_OK(cuDeviceGetAttribute(&value, which, 0));
  return value;
}

TEST_F(Driver, TakesTheTargetAsPeopleTypeIt) {
  for (const char* text : {"sm_89", "sm89", "89", "8.9", " SM_89 ", "Sm 8.9", "\"sm_89\""}) {
    set_variable("KILN_SIMULATE", text);
    kiln_sim_restart();
    EXPECT_OK(cuInit(0));
    EXPECT_EQ(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
                  attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
              89)
        << text;
  }
  set_variable("KILN_SIMULATE", "sm_61");
  kiln_sim_restart();
  EXPECT_TRUE(is_fault(cuInit(0), CUDA_ERROR_INVALID_VALUE, {"KILN_SIMULATE is \"sm_61\"", "sm_120"}));
  int count = 0;
  EXPECT_EQ(cuDeviceGetCount(&count), CUDA_ERROR_NOT_INITIALIZED);
}

TEST_F(Driver, SettingsShapeTheDevices) {
  set_variable("KILN_SIM_DEVICE_COUNT", "2");
  set_variable("KILN_SIM_SM_COUNT", " 3");
  set_variable("KILN_SIM_MEMORY_MB", "1");
  set_variable("KILN_SIM_MEMORY_POOLS", "0");
  restart(75);
  EXPECT_EQ(attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT), 3);
  EXPECT_EQ(attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN), 65536);
  std::array<char, 16> bus{};
  EXPECT_OK(cuDeviceGetPCIBusId(bus.data(), bus.size(), 1));
  EXPECT_STREQ(bus.data(), "0000:F1:00.0");
  CUdeviceptr address = allocate(1000000);
  EXPECT_EQ(cuMemAlloc(&address, 100000), CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_EQ(cuMemAllocAsync(&address, 4, nullptr), CUDA_ERROR_NOT_SUPPORTED);
  set_variable("KILN_SIM_DEVICE_COUNT", "0");
  kiln_sim_restart();
  EXPECT_EQ(cuInit(0), CUDA_ERROR_NO_DEVICE);
}

TEST_F(Driver, ContextsAreCurrentByThreadAndOwnTheirResources) {
  CUcontext seen = context_;
  std::thread([&] { EXPECT_OK(cuCtxGetCurrent(&seen)); }).join();
  EXPECT_EQ(seen, nullptr);
  CUstream stream = new_stream();
  allocate(100);
  EXPECT_EQ(kiln_sim_live_bytes(), 100U);
  EXPECT_EQ(kiln_sim_live_handles(), 2U);
  EXPECT_OK(cuDevicePrimaryCtxRelease(0));
  EXPECT_EQ(kiln_sim_live_allocations() + kiln_sim_live_handles(), 0U);
  EXPECT_TRUE(is_fault(cuStreamSynchronize(stream), CUDA_ERROR_INVALID_HANDLE, {"not a live stream"}));
}

TEST_F(Driver, PageableSourcesAreReadAtOnceAndPinnedOnesLate) {
  CUstream stream = new_stream();
  const CUdeviceptr device = allocate(8);
  u32 pageable = 1;
  u32* pinned = nullptr;
  EXPECT_OK(cuMemAllocHost(reinterpret_cast<void**>(&pinned), 12));
  pinned[0] = 1;
  EXPECT_OK(cuMemcpyHtoDAsync(device, &pageable, 4, stream));
  EXPECT_OK(cuMemcpyHtoDAsync(device + 4, pinned, 4, stream));
  EXPECT_OK(cuMemcpyDtoHAsync(pinned + 1, device, 8, stream));
  pageable = pinned[0] = 2;
  EXPECT_EQ(cuStreamQuery(stream), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(pinned[1], ~0U);
  EXPECT_OK(cuStreamQuery(stream));
  EXPECT_EQ(Words(pinned + 1, pinned + 3), (Words{1, 2}));

  u32 type = 0;
  EXPECT_OK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, std::bit_cast<CUdeviceptr>(pinned + 1)));
  EXPECT_EQ(type, CU_MEMORYTYPE_HOST);
  EXPECT_EQ(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, std::bit_cast<CUdeviceptr>(&pageable)),
            CUDA_ERROR_INVALID_VALUE);
}

TEST_F(Driver, FillsAndCopiesRectangles) {
  const CUdeviceptr device = upload(Words(8));
  EXPECT_OK(cuMemsetD2D16(device + 4, 16, 0xABCD, 3, 2));
  Words host(4, 9);
  EXPECT_EQ(download(device, 8), (Words{0, 0xABCDABCD, 0xABCD, 0, 0, 0xABCDABCD, 0xABCD, 0}));
  const CUDA_MEMCPY2D copy{.srcXInBytes = 8,
                           .srcMemoryType = CU_MEMORYTYPE_DEVICE,
                           .srcDevice = device,
                           .srcPitch = 16,
                           .dstMemoryType = CU_MEMORYTYPE_HOST,
                           .dstHost = host.data(),
                           .dstPitch = 8,
                           .WidthInBytes = 4,
                           .Height = 2};
  EXPECT_OK(cuMemcpy2D(&copy));
  EXPECT_EQ(host, (Words{0xABCD, 9, 0xABCD, 9}));
}

TEST_F(Driver, PoolsKeepMemoryUntilTrimmed) {
  const auto in_use = [] {
    size_t available = 0;
    size_t total = 0;
    EXPECT_OK(cuMemGetInfo(&available, &total));
    return total - available;
  };
  const CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                  .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  CUmemoryPool pool = nullptr;
  u64 threshold = 600;
  CUdeviceptr address = 0;
  EXPECT_OK(cuMemPoolCreate(&pool, &properties));
  EXPECT_OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &threshold));
  for (int i = 0; i < 2; ++i) {
    EXPECT_OK(cuMemAllocFromPoolAsync(&address, 1000, pool, nullptr));
    EXPECT_OK(cuMemFreeAsync(address, nullptr));
  }
  EXPECT_TRUE(is_fault(cuMemFreeAsync(address, nullptr), CUDA_ERROR_INVALID_VALUE, {"live allocation"}));
  EXPECT_EQ(in_use(), 1000U);
  EXPECT_OK(cuStreamSynchronize(nullptr));
  EXPECT_EQ(in_use(), 600U);
  EXPECT_OK(cuMemPoolTrimTo(pool, 0));
  EXPECT_EQ(in_use(), 0U);
}

TEST_F(Driver, EventsTimeTheWorkBetweenThemAndHostFunctionsRunInOrder) {
  std::array<CUevent, 2> events{};
  CUresult inner = CUDA_SUCCESS;
  for (CUevent& event : events) EXPECT_OK(cuEventCreate(&event, 0));
  EXPECT_OK(cuEventRecord(events[0], nullptr));
  EXPECT_OK(launch(load(""), {}, {}));
  EXPECT_OK(
      cuLaunchHostFunc(nullptr, [](void* result) { *static_cast<CUresult*>(result) = cuCtxSynchronize(); }, &inner));
  EXPECT_OK(cuEventRecord(events[1], nullptr));
  float milliseconds = 0;
  EXPECT_EQ(cuEventElapsedTime(&milliseconds, events[0], events[1]), CUDA_ERROR_NOT_READY);
  EXPECT_OK(cuEventSynchronize(events[0]));
  EXPECT_EQ(inner, CUDA_SUCCESS);
  EXPECT_OK(cuEventSynchronize(events[1]));
  EXPECT_EQ(inner, CUDA_ERROR_NOT_PERMITTED);
  EXPECT_OK(cuEventElapsedTime(&milliseconds, events[0], events[1]));
  EXPECT_GT(milliseconds, 0);
}

TEST_F(Driver, OnlyIntactCubinsOfTheSameGpuLoad) {
  std::string cubin;
  CUmodule module = nullptr;
  EXPECT_OK(link(module_text(""), &cubin));
  EXPECT_TRUE(
      is_fault(cuModuleLoadData(&module, module_text("").c_str()), CUDA_ERROR_INVALID_IMAGE, {"cuLinkComplete"}));
  restart(89);
  EXPECT_TRUE(is_fault(cuModuleLoadData(&module, cubin.data()), CUDA_ERROR_NO_BINARY_FOR_GPU, {"sm_90"}));
  restart(90);
  EXPECT_OK(cuModuleLoadData(&module, cubin.data()));
  cubin[100] ^= 1;
  EXPECT_TRUE(is_fault(cuModuleLoadData(&module, cubin.data()), CUDA_ERROR_INVALID_IMAGE, {"damaged"}));
}

TEST_F(Driver, LaunchesFromOneBufferOfParameters) {
  const CUdeviceptr data = upload(Words(32, 6));
  Arguments arguments{data, data};
  size_t size = sizeof arguments;
  std::array<void*, 5> extra{CU_LAUNCH_PARAM_BUFFER_POINTER, &arguments, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                             CU_LAUNCH_PARAM_END};
  CUfunction function = load(increment);
  EXPECT_OK(cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, nullptr, nullptr, extra.data()));
  EXPECT_EQ(download(data, 32), Words(32, 7));
  EXPECT_TRUE(is_fault(launch(function, {0}, arguments), CUDA_ERROR_INVALID_VALUE, {"0x1x1"}));
  int blocks = 0;
  EXPECT_OK(cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, function, 128, 48000));
  EXPECT_EQ(blocks, 4);
}

TEST_F(Driver, HooksCountCallsAndInjectFailures) {
  CUstream stream = new_stream();
  CUfunction function = load("");
  kiln_sim_reset_counts();
  kiln_sim_fail_call("cuMemAlloc_v2", 2, CUDA_ERROR_OUT_OF_MEMORY);
  CUdeviceptr address = 0;
  for (const CUresult expected : {CUDA_SUCCESS, CUDA_ERROR_OUT_OF_MEMORY, CUDA_SUCCESS})
    EXPECT_EQ(cuMemAlloc(&address, 4), expected);
  for (CUstream on : {stream, stream, CUstream{}}) EXPECT_OK(launch(function, {.stream = on}, {}));
  EXPECT_EQ(kiln_sim_call_count("cuMemAlloc"), 3U);
  EXPECT_EQ(kiln_sim_call_count(nullptr), 6U);
  EXPECT_EQ(kiln_sim_launch_count(), 3U);
  EXPECT_EQ(kiln_sim_stream_launch_count(stream), 2U);
  EXPECT_EQ(kiln_sim_live_allocations(), 2U);
}

class Graphs : public Simulator {
 protected:
  void SetUp() override {
    Simulator::SetUp();
    EXPECT_OK(cuGraphCreate(&graph_, 0));
    for (CUdeviceptr& buffer : buffers_) buffer = upload(Words(32));
  }

  CUgraphNode add(const std::string& body, const Arguments& arguments, const std::vector<CUgraphNode>& after = {}) {
    std::vector<void*> pointers = arguments.pointers();
    const CUDA_KERNEL_NODE_PARAMS parameters{load(body), 1, 1, 1, 32, 1, 1, 0, pointers.data()};
    CUgraphNode node = nullptr;
    EXPECT_OK(cuGraphAddKernelNode(&node, graph_, after.data(), after.size(), &parameters));
    return node;
  }

  CUresult instantiate_and_run() {
    EXPECT_OK(cuGraphInstantiate(&executable_, graph_, 0));
    EXPECT_OK(cuGraphLaunch(executable_, nullptr));
    return cuStreamSynchronize(nullptr);
  }

  CUgraph graph_ = nullptr;
  CUgraphExec executable_ = nullptr;
  std::array<CUdeviceptr, 4> buffers_{};
};

TEST_F(Graphs, PatchesAffectOnlyLaterLaunches) {
  const auto [a, b, c, d] = buffers_;
  const CUDA_MEMSET_NODE_PARAMS fives{a, 0, 5, 4, 32, 1};
  CUgraphNode memset = nullptr;
  EXPECT_OK(cuGraphAddMemsetNode(&memset, graph_, nullptr, 0, &fives, context_));
  CUgraphNode last = add(increment, {a, b}, {add(increment, {a, a}, {memset})});
  EXPECT_OK(cuGraphInstantiate(&executable_, graph_, 0));
  EXPECT_OK(cuGraphLaunch(executable_, nullptr));
  Arguments moved{a, c};
  std::vector<void*> pointers = moved.pointers();
  const CUDA_KERNEL_NODE_PARAMS patch{load(increment), 1, 1, 1, 32, 1, 1, 0, pointers.data()};
  EXPECT_OK(cuGraphExecKernelNodeSetParams(executable_, last, &patch));
  EXPECT_OK(cuGraphNodeSetEnabled(executable_, memset, 0));
  EXPECT_OK(cuGraphLaunch(executable_, nullptr));
  EXPECT_EQ(download(b, 32), Words(32, 7));
  EXPECT_EQ(download(c, 32), Words(32, 8));
  EXPECT_EQ(kiln_sim_launch_count(), 4U);
}

TEST_F(Graphs, AKernelMayDeclareItsOwnCluster) {
  std::string text = module_text(R"(xor.b32 %r2, %blk, 1; mapa.shared::cluster.u32 %r3, %st, %r2;
    barrier.cluster.arrive; barrier.cluster.wait; st.shared::cluster.u32 [%r3], %t;
    barrier.cluster.arrive; barrier.cluster.wait; ld.shared.u32 %r1, [%st];
    mad.wide.u32 %rd1, %blk, 64, %at; st.global.u32 [%rd1], %r1;)");
  std::string cubin;
  CUmodule module = nullptr;
  CUgraphNode node = nullptr;
  const Arguments arguments{buffers_[0]};
  std::vector<void*> pointers = arguments.pointers();
  CUDA_KERNEL_NODE_PARAMS parameters{nullptr, 2, 1, 1, 16, 1, 1, 64, pointers.data()};
  EXPECT_OK(link(text.insert(text.find('{'), ".reqnctapercluster 2, 1, 1 "), &cubin));
  EXPECT_OK(cuModuleLoadData(&module, cubin.data()));
  EXPECT_OK(cuModuleGetFunction(&parameters.func, module, "k"));
  EXPECT_OK(cuGraphAddKernelNode(&node, graph_, nullptr, 0, &parameters));
  EXPECT_OK(instantiate_and_run());
  EXPECT_EQ(download(buffers_[0], 32), words(32, [](u32 i) { return i % 16; }));
  parameters.gridDimX = 3;
  EXPECT_TRUE(is_fault(cuGraphExecKernelNodeSetParams(executable_, node, &parameters), CUDA_ERROR_INVALID_CLUSTER_SIZE,
                       {"2x1x1"}));
}

TEST_F(Graphs, AMissingEdgeIsAHazard) {
  const auto [a, b, c, d] = buffers_;
  CUgraphNode writer = add(increment, {a, b});
  add(increment, {a, c});
  EXPECT_OK(instantiate_and_run());
  CUgraphNode reader = add(increment, {b, d});
  EXPECT_TRUE(is_fault(instantiate_and_run(), CUDA_ERROR_LAUNCH_FAILED, {"stream hazard", "graph edge"}));
  EXPECT_OK(cuGraphAddDependencies(graph_, &writer, &reader, 1));
  EXPECT_OK(instantiate_and_run());
  EXPECT_OK(cuGraphAddDependencies(graph_, &reader, &writer, 1));
  EXPECT_TRUE(is_fault(cuGraphInstantiate(&executable_, graph_, 0), CUDA_ERROR_INVALID_VALUE, {"cycle"}));
}

TEST_F(Graphs, AProgrammaticEdgeNeedsTheWait) {
  const auto [a, b, c, d] = buffers_;
  const CUgraphEdgeData edge{CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, 0, CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
  CUgraphNode first = add(increment, {a, b});
  CUgraphNode second = add("griddepcontrol.wait;" + increment, {b, c});
  EXPECT_OK(cuGraphAddDependencies_v2(graph_, &first, &second, &edge, 1));
  EXPECT_OK(instantiate_and_run());
  CUgraphNode third = add(increment, {c, d});
  EXPECT_OK(cuGraphAddDependencies_v2(graph_, &second, &third, &edge, 1));
  EXPECT_TRUE(is_fault(instantiate_and_run(), CUDA_ERROR_LAUNCH_FAILED, {"before griddepcontrol.wait"}));
}

TEST_F(Graphs, CaptureRecordsInsteadOfRunning) {
  const Grid grid{.stream = new_stream()};
  CUstreamCaptureStatus status{};
  EXPECT_OK(cuStreamBeginCapture(grid.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  for (int i = 0; i < 2; ++i) EXPECT_OK(launch(load(increment), grid, {buffers_[0], buffers_[0]}));
  EXPECT_OK(cuStreamIsCapturing(grid.stream, &status));
  EXPECT_EQ(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
  EXPECT_OK(cuStreamEndCapture(grid.stream, &graph_));
  EXPECT_OK(instantiate_and_run());
  EXPECT_EQ(download(buffers_[0], 32), Words(32, 2));
  EXPECT_OK(cuStreamBeginCapture(grid.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  EXPECT_EQ(cuStreamSynchronize(grid.stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  EXPECT_EQ(cuStreamEndCapture(grid.stream, &graph_), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
}

}  // namespace
}  // namespace kiln::sim_test
