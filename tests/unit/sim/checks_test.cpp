// Each check has a planted fault, and where it helps, the same code without the fault.
#include "harness.hpp"

namespace kiln::sim_test {
namespace {

using Checks = Simulator;

const std::string write_a = "st.global.u32 [%at], %t;";
const std::string copy_a_to_b = "ld.global.u32 %r1, [%at]; st.global.u32 [%bt], %r1;";

TEST_F(Checks, OutOfBoundsNamesThePlace) {
  EXPECT_TRUE(is_fault(run("mad.wide.u32 %rd1, %blk, 128, %at;\nst.global.u32 [%rd1], %t;", {2}, {allocate(250)}),
                       CUDA_ERROR_ILLEGAL_ADDRESS,
                       {"out of bounds", "offset 248 in an allocation of 250 bytes", "kernel k",
                        "line 12 \"st.global.u32 [%rd1], %t\"", "block (1,0,0), thread (30,0,0)"}));
  EXPECT_TRUE(
      is_fault(run("ld.global.u32 %r1, [%at+-4];", {}, {allocate(128)}), CUDA_ERROR_ILLEGAL_ADDRESS, {"offset -4"}));
  EXPECT_TRUE(is_fault(run("ld.shared.u32 %r1, [%st+4];", {1, 32, 128}), CUDA_ERROR_ILLEGAL_ADDRESS,
                       {"offset 128 of 128", "thread (31,0,0)"}));
  EXPECT_TRUE(is_fault(run("cp.async.cg.shared.global [%s], [%a], 16;", {1, 1, 16}, {allocate(12)}),
                       CUDA_ERROR_ILLEGAL_ADDRESS, {"out of bounds"}));
  Words pageable(32);
  EXPECT_TRUE(is_fault(run(write_a, {}, {std::bit_cast<CUdeviceptr>(pageable.data())}), CUDA_ERROR_ILLEGAL_ADDRESS,
                       {"no device address"}));
  const CUdeviceptr freed = allocate(128);
  EXPECT_TRUE(is_fault(cuMemsetD8(freed, 0, 129), CUDA_ERROR_INVALID_VALUE, {"out of bounds"}));
  EXPECT_OK(cuMemFree(freed));
  EXPECT_TRUE(is_fault(run(write_a, {}, {freed}), CUDA_ERROR_ILLEGAL_ADDRESS, {"has been freed"}));
}

TEST_F(Checks, AFaultStaysOnItsContext) {
  EXPECT_EQ(run("trap;"), CUDA_ERROR_LAUNCH_FAILED);
  CUdeviceptr address = 0;
  EXPECT_EQ(cuMemAlloc(&address, 4), CUDA_ERROR_LAUNCH_FAILED);
  kiln_sim_clear_faults();
  EXPECT_OK(cuMemAlloc(&address, 4));
}

TEST_F(Checks, Misaligned) {
  EXPECT_TRUE(is_fault(run("ld.global.v2.u32 {%r1, %r2}, [%at];", {}, {allocate(256)}), CUDA_ERROR_MISALIGNED_ADDRESS,
                       {"multiple of 8", "thread (1,0,0)"}));
  EXPECT_TRUE(
      is_fault(run("st.shared.u32 [%st+2], %t;", {1, 32, 256}), CUDA_ERROR_MISALIGNED_ADDRESS, {"multiple of 4"}));
  EXPECT_TRUE(is_fault(run("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%s+8];", {1, 32, 256}),
                       CUDA_ERROR_MISALIGNED_ADDRESS, {"multiple of 16"}));
}

TEST_F(Checks, SharedMemoryRacesUnderAnySeed) {
  const std::string exchange =
      "st.shared.u32 [%st], %t; $1 xor.b32 %r2, %st, $0; ld.shared.u32 %r1, [%r2]; $2 st.shared.u32 [%st], %r1;";
  const Grid grid{1, 64, 256};
  for (const char* seed : {"0", "1", "2", "3"}) {
    set_variable("KILN_SIM_SEED", seed);
    restart(86);
    const auto races = [&](const std::vector<std::string>& parts) {
      return is_fault(run(fill(exchange, parts), grid), CUDA_ERROR_LAUNCH_FAILED,
                      {"shared-memory race", "ld.shared", "st.shared"});
    };
    EXPECT_OK(run(fill(exchange, {"128", "bar.sync 0;", "bar.sync 0;"}), grid));
    EXPECT_TRUE(races({"128", "", "bar.sync 0;"}));
    EXPECT_TRUE(races({"128", "bar.sync 0;", ""}));
    EXPECT_TRUE(races({"128", "bar.warp.sync -1;", "bar.sync 0;"}));
    EXPECT_OK(run(fill(exchange, {"4", "bar.warp.sync -1;", "bar.warp.sync -1;"}), grid));
    EXPECT_TRUE(races({"4", "", "bar.warp.sync -1;"}));
  }
}

TEST_F(Checks, RacesAreToldApartByTheByte) {
  EXPECT_OK(run("add.u32 %r2, %s, %t; st.shared.u8 [%r2+1], %t; ld.shared.u8 %r1, [%r2+1];", {1, 64, 128}));
  EXPECT_OK(run("st.shared.u32 [%s], 5; bar.sync 0; red.shared.add.u32 [%s], 1;", {1, 64, 4}));
  EXPECT_TRUE(is_fault(run("st.shared.u32 [%s], %t;", {1, 64, 4}), CUDA_ERROR_LAUNCH_FAILED, {"shared-memory race"}));
}

TEST_F(Checks, BlocksThatReadWhatOthersWrite) {
  const std::string in_place =
      "mad.wide.u32 %rd1, %blk, 128, %at; ld.global.u32 %r1, [%rd1+$0]; st.global.u32 [%rd1], %r1; st.global.u32 [%b], "
      "1;";
  const Arguments buffers{allocate(1024), allocate(4)};
  EXPECT_OK(run(fill(in_place, {"0"}), {4}, buffers));
  EXPECT_TRUE(is_fault(run(fill(in_place, {"4"}), {2}, buffers), CUDA_ERROR_LAUNCH_FAILED,
                       {"race between blocks", "another block", "[%rd1"}));
}

TEST_F(Checks, AsyncCopyReadBeforeItsWait) {
  const std::string copy =
      "cp.async.ca.shared.global [%st], [%at], 4; $0 xor.b32 %r2, %st, $1; ld.shared.u32 %r1, [%r2];";
  const auto attempt = [&](const std::string& wait, const std::string& flip) {
    return run(fill(copy, {wait, flip}), {1, 64, 256}, {allocate(256)});
  };
  EXPECT_OK(attempt("cp.async.commit_group; cp.async.wait_group 0;", "0"));
  for (const char* wait : {"bar.sync 0;", "cp.async.wait_group 0;", "cp.async.commit_group; cp.async.wait_group 1;"}) {
    EXPECT_TRUE(
        is_fault(attempt(wait, "0"), CUDA_ERROR_LAUNCH_FAILED, {"asynchronous copy not waited for", "cp.async.ca"}))
        << wait;
  }
  EXPECT_OK(attempt("cp.async.wait_all; bar.sync 0;", "128"));
  EXPECT_TRUE(is_fault(attempt("bar.sync 0; cp.async.wait_all;", "128"), CUDA_ERROR_LAUNCH_FAILED, {"cp.async.ca"}));
}

TEST_F(Checks, WhatTheTargetLacks) {
  const auto refused = [&](const std::string& body, const std::string& why) {
    return is_fault(link(module_text(body)), CUDA_ERROR_INVALID_PTX, {why});
  };
  restart(75);
  EXPECT_TRUE(refused("cp.async.commit_group;", "needs sm_80"));
  EXPECT_TRUE(refused("max.NaN.f32 %f1, %f2, %f3;", "needs sm_80"));
  EXPECT_TRUE(
      refused("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%r1,%r2}, {%r1,%r2,%r3,%r4}, {%r1,%r2}, {%r1,%r2};",
              "needs sm_80"));
  version_ = "6.3";
  EXPECT_TRUE(refused("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%s];", "needs .version 6.5"));
  restart(86);
  EXPECT_TRUE(refused("", "needs .version 7.1"));
  version_ = "8.7";
  EXPECT_TRUE(refused("cvt.rn.satfinite.e4m3x2.f32 %h1, %f1, %f2;", "needs sm_89"));
  EXPECT_TRUE(refused("griddepcontrol.wait;", "needs sm_90"));
  target_ = "sm_89";
  EXPECT_TRUE(refused("", "cannot run on an sm_86"));
  restart(120);
  EXPECT_TRUE(refused("wgmma.fence.sync.aligned;", "sm_90a"));
  set_variable("KILN_SIM_DRIVER_VERSION", "12.4");
  restart(90);
  EXPECT_TRUE(is_fault(link(module_text("")), CUDA_ERROR_UNSUPPORTED_PTX_VERSION, {"8.4"}));
}

TEST_F(Checks, BadPtxIsRefusedWithItsLine) {
  for (const char* body : {"frob.u32 %r1;", "add.u32 %r1, %r2;", "add.u32 %r1, %r2, %rd1;", "add.u32 %r1, %r2, %r999;",
                           "add.lo.u32 %r1, %r2, %r3;", "bra NOWHERE;", "add.u32 %r1, %r2 %r3;",
                           "fma.f32 %f1, %f1, %f1, %f1;", "@%r1 ret;", "cp.async.cg.shared.global [%s], [%a], 8;"}) {
    EXPECT_TRUE(is_fault(link(module_text(body)), CUDA_ERROR_INVALID_PTX, {"line 11"})) << body;
  }
  const std::string text = module_text("");
  for (size_t size = 0; size + 2 < text.size(); size += 23)
    EXPECT_EQ(link(text.substr(0, size)), CUDA_ERROR_INVALID_PTX) << size;
}

TEST_F(Checks, MoreSharedMemoryThanTheTargetHas) {
  restart(86);
  CUfunction function = load("");
  EXPECT_TRUE(is_fault(launch(function, {1, 32, 49153}, {}), CUDA_ERROR_INVALID_VALUE, {"49152"}));
  EXPECT_TRUE(is_fault(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 101377),
                       CUDA_ERROR_INVALID_VALUE, {"101376"}));
  EXPECT_OK(cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 101376));
  EXPECT_OK(launch(function, {1, 32, 101376}, {}));
}

TEST_F(Checks, TwoStreamsWithNoEventBetweenThem) {
  const Grid first{.stream = new_stream()};
  const Grid second{.stream = new_stream()};
  const Arguments buffers{allocate(256), allocate(128)};
  CUevent event = nullptr;
  EXPECT_OK(cuEventCreate(&event, 0));
  for (const bool ordered : {true, false}) {
    EXPECT_OK(launch(load(write_a), first, buffers));
    EXPECT_OK(cuEventRecord(event, first.stream));
    EXPECT_OK(ordered ? cuStreamWaitEvent(second.stream, event, 0) : CUDA_SUCCESS);
    EXPECT_OK(launch(load(copy_a_to_b), second, buffers));
    const CUresult result = cuCtxSynchronize();
    EXPECT_TRUE(ordered
                    ? is_fault(result, CUDA_SUCCESS, {})
                    : is_fault(result, CUDA_ERROR_LAUNCH_FAILED, {"stream hazard", "kernel k writes", "ld.global"}));
  }
  // Interleaved bytes are no hazard, whichever stream is waited for first.
  CUfunction strided = load("st.global.u8 [%at], %t;");
  EXPECT_OK(launch(strided, first, {buffers.a}));
  EXPECT_OK(launch(strided, second, {buffers.a + 1}));
  EXPECT_OK(cuStreamSynchronize(second.stream));
  EXPECT_OK(cuStreamSynchronize(first.stream));
  EXPECT_OK(launch(strided, first, {buffers.a}));
  EXPECT_OK(cuMemsetD8Async(buffers.a + 124, 0, 1, second.stream));
  EXPECT_OK(cuStreamSynchronize(second.stream));
  EXPECT_TRUE(is_fault(cuStreamSynchronize(first.stream), CUDA_ERROR_LAUNCH_FAILED,
                       {"stream hazard", "a memset", "thread (31,0,0)"}));
}

TEST_F(Checks, StreamOrderedMemoryUsedOutOfOrder) {
  CUstream owner = new_stream();
  const Grid other{.stream = new_stream()};
  CUdeviceptr address = 0;
  EXPECT_OK(cuMemAllocAsync(&address, 128, owner));
  EXPECT_TRUE(is_fault(run(write_a, other, {address}), CUDA_ERROR_ILLEGAL_ADDRESS, {"stream that allocates"}));
  EXPECT_OK(cuStreamSynchronize(owner));
  EXPECT_OK(cuMemFreeAsync(address, owner));
  EXPECT_OK(run(write_a, other, {address}));
  EXPECT_TRUE(is_fault(cuStreamSynchronize(owner), CUDA_ERROR_LAUNCH_FAILED, {"stream hazard", "cuMemFreeAsync"}));
}

TEST_F(Checks, DependentLaunchBeforeItsWait) {
  const Arguments buffers{allocate(256), allocate(256), allocate(256)};
  const std::string wait = "griddepcontrol.wait;";
  const std::string trigger = "griddepcontrol.launch_dependents;";
  const auto chain = [&](const std::vector<std::string>& bodies) {
    for (const std::string& body : bodies)
      EXPECT_OK(launch(load(body), {.threads = 64, .programmatic = true}, buffers));
    return cuCtxSynchronize();
  };
  const auto is_hazard = [](CUresult result) {
    return is_fault(result, CUDA_ERROR_LAUNCH_FAILED, {"before griddepcontrol.wait"});
  };
  EXPECT_OK(chain({write_a, "ld.global.u32 %r2, [%ct];" + wait + copy_a_to_b}));
  EXPECT_TRUE(is_hazard(chain({write_a, copy_a_to_b + wait})));
  EXPECT_TRUE(is_hazard(chain({copy_a_to_b, write_a + wait})));
  EXPECT_TRUE(is_hazard(chain({write_a, "setp.lt.u32 %p1, %t, 32; @%p1 " + wait + copy_a_to_b})));
  // The third kernel overlaps the first only if the second lets it start before waiting.
  EXPECT_OK(chain({write_a, wait + trigger, copy_a_to_b}));
  EXPECT_TRUE(is_hazard(chain({write_a, trigger + wait, copy_a_to_b})));
}

TEST_F(Checks, WrongOrMissingContext) {
  CUfunction function = load(write_a);
  CUstream stream = new_stream();
  CUdeviceptr address = allocate(128);
  EXPECT_OK(cuCtxPopCurrent(nullptr));
  EXPECT_TRUE(is_fault(cuMemAlloc(&address, 4), CUDA_ERROR_INVALID_CONTEXT, {"missing context"}));
  EXPECT_TRUE(
      is_fault(launch(function, {.stream = stream}, {address}), CUDA_ERROR_INVALID_CONTEXT, {"missing context"}));
  CUcontext other = nullptr;
  EXPECT_OK(cuCtxCreate(&other, 0, 0));
  EXPECT_TRUE(is_fault(launch(function, {}, {address}), CUDA_ERROR_INVALID_CONTEXT, {"wrong context", "function"}));
  EXPECT_TRUE(
      is_fault(cuMemsetD8Async(address, 0, 4, stream), CUDA_ERROR_INVALID_CONTEXT, {"wrong context", "stream"}));
  EXPECT_TRUE(is_fault(run(write_a, {}, {address}), CUDA_ERROR_ILLEGAL_ADDRESS, {"wrong context"}));
}

TEST_F(Checks, Deadlock) {
  const auto hangs = [&](const std::string& body, const std::string& where) {
    return is_fault(run(body, {1, 64, 8}, {upload(Words(1))}), CUDA_ERROR_LAUNCH_TIMEOUT,
                    {"deadlock in kernel k", where});
  };
  EXPECT_TRUE(hangs("shr.u32 %r1, %t, 5; bar.sync %r1, 64;", "bar.sync %r1, 64"));
  EXPECT_TRUE(
      hangs("setp.lt.u32 %p1, %t, 7; @%p1 bra OTHER; bar.sync 0; ret; OTHER: shfl.sync.idx.b32 %r1, %t, 0, 31, -1;",
            "shfl.sync"));
  EXPECT_TRUE(hangs("SPIN: ld.volatile.global.u32 %r1, [%a]; setp.eq.u32 %p1, %r1, 0; @%p1 bra SPIN;", "ld.volatile"));
  set_variable("KILN_SIM_TIMEOUT", "1");
  restart(90);
  EXPECT_TRUE(is_fault(run("AGAIN: bra AGAIN;"), CUDA_ERROR_LAUNCH_TIMEOUT, {"endless loop"}));
}

TEST_F(Checks, DivergenceWhereNoneIsAllowed) {
  EXPECT_TRUE(
      is_fault(run("setp.lt.u32 %p1, %t, 7; @%p1 bra.uni END; END:"), CUDA_ERROR_ILLEGAL_INSTRUCTION, {"bra.uni"}));
  EXPECT_TRUE(
      is_fault(run("setp.lt.u32 %p1, %t, 7; @%p1 bar.sync 0;"), CUDA_ERROR_ILLEGAL_INSTRUCTION, {"thread (7,0,0)"}));
}

}  // namespace
}  // namespace kiln::sim_test
