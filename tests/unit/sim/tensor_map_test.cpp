#include <array>

#include "harness.hpp"

namespace kiln::sim_test {
namespace {

using std::to_string;

// A tensor of words with 40 channels, 7 columns, 5 rows and 2 images, in which each element is its index plus one.
class Tma : public Simulator {
 protected:
  static constexpr std::array<cuuint64_t, 4> sizes{40, 7, 5, 2};
  static constexpr std::array<cuuint64_t, 3> strides{160, 1120, 5600};
  static constexpr u32 count = 2800;
  static constexpr const char* wait = "WAIT: mbarrier.try_wait.parity.shared.b64 %p1, [%s+4096], 0; @!%p1 bra WAIT;";
  using Quad = std::array<cuuint32_t, 4>;

  void SetUp() override {
    Simulator::SetUp();
    tensor_ = upload(words(count, [](u32 i) { return i + 1; }));
  }

  static u32 element(int c, int w, int h, int n) {
    const bool inside = c >= 0 && c < 40 && w >= 0 && w < 7 && h >= 0 && h < 5 && n >= 0 && n < 2;
    return inside ? static_cast<u32>(((n * 5 + h) * 7 + w) * 40 + c + 1) : 0;
  }

  CUresult encode(Quad box, Quad steps = {1, 1, 1, 1}, CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE) {
    return cuTensorMapEncodeTiled(&map_, CU_TENSOR_MAP_DATA_TYPE_UINT32, 4, std::bit_cast<void*>(tensor_), sizes.data(),
                                  strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                  CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }

  static std::string tile_load(const std::string& coordinates) {
    return fill(
        "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [%s], [%map, {$0}], "
        "[%s+4096];",
        {coordinates});
  }

  // One thread issues the copy, and each of `threads` then reads one word.
  CUresult copy_in(const std::string& copy, u32 threads, u32 expected_bytes, const std::string& waiting = wait) {
    out_ = allocate(size_t{threads} * 4);
    return run(
        fill(
            R"(setp.eq.u32 %p2, %t, 0; @%p2 mbarrier.init.shared.b64 [%s+4096], 1; fence.mbarrier_init.release.cluster; bar.sync 0;
      @%p2 prefetch.tensormap [%map]; mov.u16 %h1, 2; mov.u16 %h2, 1;
      @%p2 mbarrier.arrive.expect_tx.shared.b64 _, [%s+4096], $0; @%p2 $1 $2
      ld.shared.u32 %r1, [%st]; st.global.u32 [%bt], %r1;)",
            {to_string(expected_bytes), copy, waiting}),
        {1, threads, 4104}, {tensor_, out_, 0, map_});
  }

  Words loaded(const std::string& copy, u32 threads) {
    EXPECT_OK(copy_in(copy, threads, threads * 4));
    return download(out_, threads);
  }

  // In `schedule`, $0 issues the store of a box of 8 by 4 words at channel 36 and column 5.
  CUresult copy_out(const std::string& schedule,
                    const std::string& instruction = "cp.async.bulk.tensor.4d.global.shared::cta") {
    EXPECT_OK(encode({8, 4, 1, 1}));
    return run("setp.eq.u32 %p2, %t, 0; st.shared.u32 [%st], %t;" +
                   fill(schedule, {"@%p2 " + instruction +
                                   ".bulk_group [%map, {36, 5, 0, 0}], [%s]; cp.async.bulk.commit_group;"}),
               {1, 32, 128}, {.map = map_});
  }

  CUdeviceptr tensor_ = 0;
  CUdeviceptr out_ = 0;
  CUtensorMap map_{};
};

TEST_F(Tma, LoadsAPlainRun) {
  EXPECT_EQ(
      loaded("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%a+32], 256, [%s+4096];", 64),
      words(64, [](u32 i) { return i + 9; }));
}

TEST_F(Tma, LoadsStridedTilesAndFillsTheOutsideWithZeros) {
  EXPECT_OK(encode({8, 9, 3, 2}, {1, 2, 1, 1}));
  for (const int c : {-4, 36}) {
    EXPECT_EQ(loaded(tile_load(to_string(c) + ", -1, 3, 0"), 240),
              words(240, [&](int i) { return element(c + i % 8, i / 8 % 5 * 2 - 1, 3 + i / 40 % 3, i / 120); }));
  }
}

TEST_F(Tma, StridesMayOverlapAndComeInAnyOrder) {
  const std::array<cuuint64_t, 3> windows{8, 3, 4};
  const std::array<cuuint64_t, 2> pitches{160, 16};
  const Quad box{8, 3, 4};
  const Quad steps{1, 1, 1};
  EXPECT_OK(cuTensorMapEncodeTiled(&map_, CU_TENSOR_MAP_DATA_TYPE_UINT32, 3, std::bit_cast<void*>(tensor_),
                                   windows.data(), pitches.data(), box.data(), steps.data(),
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                                   CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  EXPECT_EQ(loaded(R"(cp.async.bulk.prefetch.tensor.3d.L2.global.tile [%map, {0, 0, 0}];
    @%p2 cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%map, {0, 0, 0}], [%s+4096];)",
                   96),
            words(96, [](u32 i) { return i % 8 + i / 8 % 3 * 40 + i / 24 * 4 + 1; }));
}

TEST_F(Tma, Swizzles) {
  for (const auto swizzle : {CU_TENSOR_MAP_SWIZZLE_32B, CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_SWIZZLE_128B}) {
    const int width = 4 << swizzle;
    EXPECT_OK(encode({static_cast<u32>(width), 4, 4, 1}, {1, 1, 1, 1}, swizzle));
    EXPECT_EQ(loaded(tile_load("4, 0, 0, 1"), static_cast<u32>(width) * 16),
              words(static_cast<u32>(width) * 16, [&](int i) {
                const int plain = i ^ (i / 32 % (width / 4) * 4);
                return element(4 + plain % width, plain / width % 4, plain / width / 4, 1);
              }));
  }
}

TEST_F(Tma, GathersOneTapOfAConvolution) {
  // A 3 by 3 filter with padding 1 and stride 2 has 4 by 3 outputs. This takes tap (2, 1) from output 6 on.
  const std::array<int, 2> corner{-1, -1};
  const Quad steps{1, 2, 2, 1};
  EXPECT_OK(cuTensorMapEncodeIm2col(&map_, CU_TENSOR_MAP_DATA_TYPE_UINT32, 4, std::bit_cast<void*>(tensor_),
                                    sizes.data(), strides.data(), corner.data(), corner.data(), 4, 24, steps.data(),
                                    CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                                    CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  EXPECT_EQ(loaded("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%s], [%map, "
                   "{8, 3, 1, 0}], [%s+4096], {%h1, %h2};",
                   96),
            words(96, [](int i) {
              const int output = 6 + i / 4;
              return element(8 + i % 4, output % 4 * 2 - 1 + 2, output / 4 % 3 * 2 - 1 + 1, output / 12);
            }));
}

TEST_F(Tma, StoresAndReducesOnlyInsideTheTensor) {
  const std::string schedule = "fence.proxy.async; bar.sync 0; $0 cp.async.bulk.wait_group.read 0;";
  EXPECT_OK(copy_out(schedule));
  EXPECT_OK(copy_out(schedule, "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add"));
  EXPECT_EQ(download(tensor_, count), words(count, [](u32 i) {
              return i % 40 >= 36 && i / 40 >= 5 && i / 40 < 7 ? 2 * (i % 40 - 36 + (i / 40 - 5) * 8) : i + 1;
            }));
}

TEST_F(Tma, MulticastsToACluster) {
  const CUdeviceptr out = allocate(256);
  EXPECT_OK(run(fill(R"(setp.eq.u32 %p2, %t, 0; @%p2 mbarrier.init.shared.b64 [%s+4096], 1;
    barrier.cluster.arrive; barrier.cluster.wait; @%p2 mbarrier.arrive.expect_tx.shared.b64 _, [%s+4096], 128;
    setp.eq.and.u32 %p2, %blk, 1, %p2; mov.u16 %h1, 3;
    @%p2 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%s], [%a], 128, [%s+4096], %h1;
    $0 ld.shared.u32 %r1, [%st]; mad.wide.u32 %rd1, %blk, 128, %bt; st.global.u32 [%rd1], %r1;)",
                     {wait}),
                {2, 32, 4104, 2}, {tensor_, out}));
  EXPECT_EQ(download(out, 64), words(64, [](u32 i) { return i % 32 + 1; }));
}

TEST_F(Tma, APipelineNeedsItsEmptyBarrier) {
  const std::string pipeline = R"(setp.eq.u32 %p2, %t, 32; mov.u32 %r1, 0; mov.u32 %r2, 0;
    @%p2 mbarrier.init.shared.b64 [%s+128], 1; @%p2 mbarrier.init.shared.b64 [%s+136], 32; bar.sync 0;
    setp.lt.u32 %p1, %t, 32; @%p1 bra CONSUME; @!%p2 ret;
    PRODUCE: not.b32 %r3, %r2; and.b32 %r3, %r3, 1;
      EMPTY: mbarrier.try_wait.parity.shared.b64 %p1, [%s+136], %r3; @!%p1 bra EMPTY;
      mbarrier.arrive.expect_tx.shared.b64 _, [%s+128], 128; mad.wide.u32 %rd1, %r2, 128, %a;
      cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%s], [%rd1], 128, [%s+128];
      add.u32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, 5; @%p1 bra PRODUCE; ret;
    CONSUME: and.b32 %r3, %r2, 1;
      FULL: mbarrier.try_wait.parity.shared.b64 %p1, [%s+128], %r3; @!%p1 bra FULL;
      $0 $1 add.u32 %r1, %r1, %r4; add.u32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, 5; @%p1 bra CONSUME;
    st.global.u32 [%bt], %r1;)";
  const std::string read = "ld.shared.u32 %r4, [%st];";
  const std::string release = "mbarrier.arrive.shared.b64 _, [%s+136];";
  const CUdeviceptr out = allocate(128);
  EXPECT_OK(run(fill(pipeline, {read, release}), {1, 64, 144}, {tensor_, out}));
  EXPECT_EQ(download(out, 32), words(32, [](u32 i) { return 5 * (i + 65); }));
  EXPECT_TRUE(is_fault(run(fill(pipeline, {release, read}), {1, 64, 144}, {tensor_, out}), CUDA_ERROR_LAUNCH_FAILED,
                       {"ld.shared", "cp.async.bulk"}));
}

TEST_F(Tma, PlantedFaults) {
  EXPECT_OK(encode({8, 4, 1, 1}));
  EXPECT_TRUE(is_fault(copy_in(tile_load("0, 0, 0, 0"), 32, 128, "bar.sync 0;"), CUDA_ERROR_LAUNCH_FAILED,
                       {"not waited for", "cp.async.bulk.tensor"}));
  EXPECT_TRUE(is_fault(copy_in(tile_load("0, 0, 0, 0"), 32, 144), CUDA_ERROR_LAUNCH_TIMEOUT,
                       {"deadlock", "0 arrivals and 16 bytes"}));
  EXPECT_TRUE(
      is_fault(copy_in(tile_load("1, 0, 0, 0"), 32, 128), CUDA_ERROR_MISALIGNED_ADDRESS, {"innermost coordinate 1"}));
  EXPECT_TRUE(is_fault(copy_out("bar.sync 0; $0 cp.async.bulk.wait_group 0;"), CUDA_ERROR_LAUNCH_FAILED,
                       {"fence.proxy.async"}));
  EXPECT_TRUE(
      is_fault(copy_out("fence.proxy.async; bar.sync 0; $0"), CUDA_ERROR_LAUNCH_FAILED, {"still reads shared memory"}));
  EXPECT_TRUE(is_fault(copy_out("fence.proxy.async; bar.sync 0; $0 bar.sync 0; st.shared.u32 [%st], 77; bar.sync 0; "
                                "cp.async.bulk.wait_group 0;"),
                       CUDA_ERROR_LAUNCH_FAILED, {"race", "[%st], 77"}));
}

TEST_F(Tma, EncodingChecksItsArguments) {
  EXPECT_TRUE(is_fault(encode({6, 1, 1, 1}), CUDA_ERROR_INVALID_VALUE, {"multiple of 16 bytes"}));
  EXPECT_TRUE(is_fault(encode({4, 257, 1, 1}), CUDA_ERROR_INVALID_VALUE, {"boxDim"}));
  EXPECT_TRUE(is_fault(encode({4, 1, 1, 1}, {1, 9, 1, 1}), CUDA_ERROR_INVALID_VALUE, {"elementStrides"}));
  EXPECT_TRUE(
      is_fault(encode({32, 1, 1, 1}, {1, 1, 1, 1}, CU_TENSOR_MAP_SWIZZLE_64B), CUDA_ERROR_INVALID_VALUE, {"swizzle"}));
  tensor_ += 8;
  EXPECT_TRUE(is_fault(encode({4, 1, 1, 1}), CUDA_ERROR_INVALID_VALUE, {"globalAddress"}));
}

}  // namespace
}  // namespace kiln::sim_test
