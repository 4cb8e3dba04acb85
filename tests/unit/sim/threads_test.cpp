#include "harness.hpp"

namespace kiln::sim_test {
namespace {

using Threads = Simulator;

TEST_F(Threads, DivergeInLoopsAndMeetAgain) {
  const Words sums = results_of(R"(mov.u32 %r1, 0; mov.u32 %r2, 0;
    LOOP: setp.ge.u32 %p1, %r2, %t; @%p1 bra DONE;
      and.b32 %r3, %r2, 1; setp.eq.u32 %p2, %r3, 0; @%p2 bra EVEN;
      add.u32 %r1, %r1, %r2;
    EVEN: add.u32 %r2, %r2, 1; bra LOOP;
    DONE: shfl.sync.bfly.b32 %r1, %r1, 1, 31, -1;)",
                                {2, 96});
  EXPECT_EQ(sums, words(192, [](u32 i) { return (i % 96 / 2) * (i % 96 / 2); }));
}

TEST_F(Threads, RegistersSurviveLoopsInWhichOthersComeAndGo) {
  const Words results = results_of(R"(mov.u32 %r2, 0; mov.u32 %r1, 0; add.u32 %r3, %t, 100;
    LOOP: add.u32 %r1, %r1, %r3; setp.ne.u32 %p1, %r2, 0; @%p1 bra LATER;
      mov.u32 %r4, 7;
    LATER: add.u32 %r1, %r1, %r4;
      add.u32 %r5, %r2, 1; add.u32 %r6, %r5, 0; add.u32 %r7, %r6, %r5; sub.u32 %r2, %r7, %r6;
      setp.lt.u32 %p1, %r2, 3; @%p1 bra LOOP;)");
  EXPECT_EQ(results, words(32, [](u32 i) { return 3 * (i + 107); }));
}

TEST_F(Threads, ExchangeWithinAWarp) {
  EXPECT_EQ(results_of("shfl.sync.up.b32 %r1, %t, 3, 0, -1;"), words(32, [](u32 i) { return i < 3 ? i : i - 3; }));
  EXPECT_EQ(results_of("shfl.sync.down.b32 %r1|%p1, %t, 2, 0x181F, -1; @!%p1 mov.u32 %r1, 99;"),
            words(32, [](u32 i) { return i % 8 < 6 ? i + 2 : 99; }));
  EXPECT_EQ(results_of("shfl.sync.idx.b32 %r1, %t, 1, 0x1C1F, -1;"), words(32, [](u32 i) { return i / 4 * 4 + 1; }));
  EXPECT_EQ(results_of("setp.lt.u32 %p1, %t, 5; vote.sync.ballot.b32 %r1, !%p1, -1;", {1, 20}), Words(20, 0xFFFE0));
  EXPECT_EQ(results_of("and.b32 %r2, %t, 1; match.any.sync.b32 %r1, %r2, -1;"),
            words(32, [](u32 i) { return 0x55555555U << i % 2; }));
  EXPECT_EQ(
      results_of("setp.lt.u32 %p1, %t, 16; selp.u32 %r2, 0xFFFF, 0xFFFF0000, %p1; redux.sync.add.u32 %r1, %t, %r2;"),
      words(32, [](u32 i) { return i < 16 ? 120 : 376; }));
  EXPECT_EQ(results_of("sub.s32 %r2, %t, 5; redux.sync.min.s32 %r1, %r2, -1;"), Words(32, -5U));
  EXPECT_EQ(results_of("elect.sync _|%p1, -1; selp.u32 %r1, 1, 0, %p1;"), words(32, [](u32 i) { return i == 0; }));
}

TEST_F(Threads, BarriersCountAndReduce) {
  EXPECT_EQ(results_of("setp.lt.u32 %p1, %t, 70; bar.red.popc.u32 %r1, 0, %p1;", {1, 128}), Words(128, 70));
  EXPECT_EQ(results_of("setp.eq.u32 %p1, %t, 70; bar.red.or.pred %p2, 1, %p1; selp.u32 %r1, 1, 0, %p2;", {1, 128}),
            Words(128, 1));
  const Words passed = results_of(R"(mov.u32 %r1, 0; setp.ge.u32 %p1, %t, 64; @%p1 bra END;
    setp.ge.u32 %p1, %t, 32; @%p1 bra CONSUME;
    st.shared.u32 [%st], %t; bar.arrive 3, 64; bra END;
    CONSUME: bar.sync 3, 64; ld.shared.u32 %r1, [%st+-128]; END:)",
                                  {1, 96, 128});
  EXPECT_EQ(passed, words(96, [](u32 i) { return i / 32 == 1 ? i - 32 : 0; }));
}

TEST_F(Threads, ExitedWarpsDoNotHoldABarrier) {
  const CUdeviceptr out = upload(Words(40));
  EXPECT_OK(run("setp.ge.u32 %p1, %t, 40; @%p1 ret; bar.sync 0; st.global.u32 [%at], %t;", {1, 128}, {out}));
  EXPECT_EQ(download(out, 40), words(40, [](u32 i) { return i; }));
}

TEST_F(Threads, LoadAndStoreEveryWidth) {
  const CUdeviceptr data = upload(Words{0x8001FF02, 2, 3, 4, 0, 0, 0, 0, 0, 0, 0, 0});
  EXPECT_OK(run(R"(ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%r1, _, %r3, %r4}, [%a];
    ld.global.s8 %r5, [%a+1]; ld.global.s16 %rd1, [%a+2]; add.u64 %rd2, %a, 48;
    st.global.v4.u32 [%a+16], {%r4, %r3, %r5, %r1}; st.global.u64 [%rd2+-16], %rd1;
    st.shared.v2.u8 [%s], {%r3, %r4}; cvt.u64.u32 %rd3, %s; cvta.shared.u64 %rd3, %rd3;
    ld.u16 %h1, [%rd3]; st.u16 [%rd2+-2], %h1;)",
                {1, 1, 16}, {data}));
  EXPECT_EQ(download(data + 16, 8), (Words{4, 3, 0xFFFFFFFF, 0x8001FF02, 0xFFFF8001, 0xFFFFFFFF, 0, 0x04030000}));
}

TEST_F(Threads, UnwrittenMemoryIsPoison) {
  EXPECT_EQ(download(allocate(16), 4), Words(4, ~0U));
  EXPECT_EQ(results_of("ld.shared.u32 %r1, [%st]; st.shared.u32 [%st], %t;", {3, 32, 128}), Words(96, ~0U));
}

TEST_F(Threads, AtomicsFromManyBlocks) {
  const CUdeviceptr data = upload(Words(8));
  EXPECT_OK(
      run(R"(red.global.add.u32 [%a], 1; atom.global.max.s32 %r1, [%a+4], %blk; red.global.add.f32 [%a+8], 0f3F000000;
    atom.global.inc.u32 %r1, [%a+12], 6; red.global.add.u64 [%a+16], 0x100000001;
    setp.eq.u32 %p1, %t, 0; mov.b32 %r2, 0x3C004000; @%p1 red.global.add.noftz.f16x2 [%a+24], %r2;
    atom.global.cas.b32 %r1, [%a+28], 0, 9;)",
          {512, 64}, {data}));
  EXPECT_EQ(download(data, 8),
            (Words{32768, 511, std::bit_cast<u32>(16384.F), 32768 % 7, 32768, 32768, 0x60006400, 9}));
}

TEST_F(Threads, BlocksMayWaitForLaterBlocksThatFitOnTheGpu) {
  const std::string meet =
      R"(setp.eq.u32 %p1, %t, 0; @%p1 red.release.gpu.global.add.u32 [%a], 1; mov.u32 %r2, %nctaid.x;
    SPIN: nanosleep.u32 20; ld.acquire.gpu.global.u32 %r1, [%a]; setp.lt.u32 %p1, %r1, %r2; @%p1 bra SPIN;)";
  set_variable("KILN_SIM_SM_COUNT", "4");
  restart(90);
  EXPECT_OK(run(meet, {8, 1024}, {upload(Words(1))}));
  set_variable("KILN_SIM_SM_COUNT", "1");
  restart(75);
  EXPECT_TRUE(is_fault(run(meet, {17, 32}, {upload(Words(1))}), CUDA_ERROR_LAUNCH_TIMEOUT, {"deadlock"}));
}

TEST_F(Threads, AsyncCopiesFillWithZerosAndCompleteByGroup) {
  const CUdeviceptr source = upload(words(65, [](u32 i) { return i + 1; }));
  const CUdeviceptr out = allocate(128);
  EXPECT_OK(run(R"(setp.lt.u32 %p1, %t, 20; selp.u32 %r2, 4, 0, %p1;
    cp.async.ca.shared.global [%st], [%at], 4, %r2; cp.async.commit_group;
    setp.eq.u32 %p1, %t, 0; @%p1 cp.async.cg.shared.global [%s+128], [%a+256], 16, 4; cp.async.commit_group;
    cp.async.wait_group 1; ld.shared.u32 %r1, [%st];
    cp.async.wait_all; bar.warp.sync -1; ld.shared.v2.u32 {%r2, %r3}, [%s+128];
    add.u32 %r1, %r1, %r2; add.u32 %r1, %r1, %r3; st.global.u32 [%bt], %r1;)",
                {1, 32, 144}, {source, out}));
  EXPECT_EQ(download(out, 32), words(32, [](u32 i) { return 65 + (i < 20 ? i + 1 : 0); }));
}

TEST_F(Threads, CopiesMayCompleteOnAnMbarrier) {
  const CUdeviceptr data = upload(words(64, [](u32 i) { return i * i; }));
  EXPECT_OK(run(R"(setp.eq.u32 %p1, %t, 0; @%p1 mbarrier.init.shared.b64 [%s+256], 64; bar.sync 0;
    cp.async.ca.shared.global [%st], [%at], 4; cp.async.mbarrier.arrive.noinc.shared.b64 [%s+256];
    WAIT: mbarrier.try_wait.parity.shared.b64 %p1, [%s+256], 0; @!%p1 bra WAIT;
    xor.b32 %r2, %st, 128; ld.shared.u32 %r1, [%r2]; st.global.u32 [%at], %r1;)",
                {1, 64, 264}, {data}));
  EXPECT_EQ(download(data, 64), words(64, [](u32 i) { return (i ^ 32) * (i ^ 32); }));
}

TEST_F(Threads, BlocksOfAClusterShareMemory) {
  const Words results = results_of(R"(mad.lo.u32 %r2, %blk, 100, %t; st.shared.u32 [%st], %r2;
    barrier.cluster.arrive; barrier.cluster.wait;
    mov.u32 %r3, %cluster_ctarank; xor.b32 %r3, %r3, 1; mapa.shared::cluster.u32 %r4, %st, %r3;
    ld.shared::cluster.u32 %r1, [%r4]; barrier.cluster.arrive; barrier.cluster.wait;)",
                                   {4, 64, 256, 2});
  EXPECT_EQ(results, words(256, [](u32 i) { return (i / 64 ^ 1) * 100 + i % 64; }));
}

}  // namespace
}  // namespace kiln::sim_test
