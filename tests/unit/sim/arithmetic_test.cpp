#include <cfenv>
#include <cmath>

#include "base/half.hpp"
#include "harness.hpp"

namespace kiln::sim_test {
namespace {

struct Row {
  const char* code;
  u64 expected;
};

class Arithmetic : public Simulator {
 protected:
  // The result is in %rd1, %r1, %h1 or %p1: whichever the last instruction names first.
  void check(std::initializer_list<Row> rows) {
    for (const auto& [text, expected] : rows) {
      const std::string code = text;
      const std::string target = code.substr(code.find('%', code.rfind(';') + 1), 3);
      const std::string widen = target == "%rd"   ? ""
                                : target == "%r1" ? "cvt.u64.u32 %rd1, %r1;"
                                : target == "%h1" ? "cvt.u64.u16 %rd1, %h1;"
                                                  : "selp.u64 %rd1, 1, 0, %p1;";
      const CUdeviceptr result = allocate(8);
      EXPECT_OK(run(fill("$0; $1 st.global.u64 [%a], %rd1;", {code, widen}), {}, {result})) << code;
      EXPECT_EQ(download<u64>(result, 1)[0], expected) << code;
    }
  }

  // Applies code that turns %r1 into %r1 to each input.
  Words map(const std::string& code, const Words& inputs) {
    const CUdeviceptr data = upload(inputs);
    EXPECT_OK(run(
        fill("mad.wide.u32 %rd1, %blk, 1024, %at; ld.global.u32 %r1, [%rd1]; $0; st.global.u32 [%rd1], %r1;", {code}),
        {static_cast<u32>(inputs.size() / 256), 256}, {data}));
    return download(data, inputs.size());
  }
};

TEST_F(Arithmetic, Integers) {
  check({{"add.s32 %r1, 0x7FFFFFFF, 1", 0x80000000},
         {"add.sat.s32 %r1, 0x7FFFFFFF, 1", 0x7FFFFFFF},
         {"sub.u16 %h1, 0, 1", 0xFFFF},
         {"add.u16 %h2, 0xFFFF, 3; shr.u16 %h1, %h2, 1", 1},
         {"mul.hi.u32 %r1, 0xFFFFFFFF, 0xFFFFFFFF", 0xFFFFFFFE},
         {"mul.hi.s32 %r1, -2, 0x40000001", 0xFFFFFFFF},
         {"mul.hi.u64 %rd1, -1, -1", 0xFFFFFFFFFFFFFFFE},
         {"mul.hi.s64 %rd1, -3, 0x4000000000000000", 0xFFFFFFFFFFFFFFFF},
         {"mul.wide.s32 %rd1, -2, 0x7FFFFFFF", 0xFFFFFFFF00000002},
         {"mul.wide.s16 %r1, -2, 300", 0xFFFFFDA8},
         {"mad.wide.u32 %rd1, 0x80000000, 4, 5", 0x200000005},
         {"mad.hi.u32 %r1, 0x80000000, 6, 1", 4},
         {"div.s32 %r1, -7, 2", 0xFFFFFFFD},
         {"rem.s32 %r1, -7, 2", 0xFFFFFFFF},
         {"div.s32 %r1, 0x80000000, -1", 0x80000000},
         {"rem.u64 %rd1, -1, 10", 5},
         {"div.s64 %rd1, 0x8000000000000000, -1", 0x8000000000000000},
         {"div.u32 %r1, 0xFFFFFFFF, 16", 0x0FFFFFFF},
         {"min.s32 %r1, -1, 1", 0xFFFFFFFF},
         {"min.u32 %r1, -1, 1", 1},
         {"max.s16 %h1, -1, 1", 1},
         {"max.u64 %rd1, -1, 1", 0xFFFFFFFFFFFFFFFF},
         {"abs.s16 %h1, -5", 5},
         {"neg.s64 %rd1, 1", 0xFFFFFFFFFFFFFFFF},
         {"dp4a.s32.u32 %r1, 0x01FF0102, 0x01FF0304, 300", 57}});
}

TEST_F(Arithmetic, Bits) {
  check({{"shl.b32 %r1, 1, 32", 0},
         {"shl.b64 %rd1, 1, 40", 0x10000000000},
         {"shr.s32 %r1, 0x80000000, 40", 0xFFFFFFFF},
         {"shr.u32 %r1, 0x80000000, 32", 0},
         {"shr.s64 %rd1, -16, 2", 0xFFFFFFFFFFFFFFFC},
         {"shr.u64 %rd1, -16, 60", 15},
         {"bfe.u32 %r1, 0xABCD, 4, 8", 0xBC},
         {"bfe.s32 %r1, 0xABCD, 4, 8", 0xFFFFFFBC},
         {"bfe.s32 %r1, 0x80000000, 30, 8", 0xFFFFFFFE},
         {"bfi.b32 %r1, 0xFF, 0x10001, 8, 4", 0x10F01},
         {"prmt.b32 %r1, 0x83020100, 0x07060504, 0x5B07", 0x05FF0007},
         {"lop3.b32 %r1, 0xF0, 0xCC, 0xAA, 0x6A", 0x6A},
         {"shf.l.wrap.b32 %r1, 0x80000000, 1, 33", 3},
         {"shf.r.clamp.b32 %r1, 5, 7, 33", 7},
         {"popc.b64 %r1, -1", 64},
         {"clz.b32 %r1, 0", 32},
         {"clz.b64 %r1, 256", 55},
         {"brev.b32 %r1, 3", 0xC0000000},
         {"bfind.u32 %r1, 0", 0xFFFFFFFF},
         {"bfind.s32 %r1, -9", 3},
         {"bfind.shiftamt.u32 %r1, 4", 29},
         {"mov.b64 {_, %r2}, 0x500000007; mov.b32 {%h2, %h3}, %r2; mov.b32 %r1, {%h3, %h2}", 0x50000},
         {"mov.b16 %h2, 1; mov.b16 %h3, 2; mov.b64 %rd1, {%h2, %h3, %h3, %h2}", 0x1000200020001}});
}

TEST_F(Arithmetic, Comparisons) {
  check({{"setp.lt.s32 %p1, -1, 0", 1},
         {"setp.lt.u32 %p1, -1, 0", 0},
         {"setp.hs.u64 %p1, 0x100000000, 1", 1},
         {"setp.ne.b16 %p1, 3, 3", 0},
         {"setp.ne.f32 %p1, 0f7FC00000, 0f00000000", 0},
         {"setp.neu.f32 %p1, 0f7FC00000, 0f00000000", 1},
         {"setp.geu.f64 %p1, 0d3FF0000000000000, 0d4000000000000000", 0},
         {"setp.eq.ftz.f32 %p1, 0f00000001, 0f80000000", 1},
         {"mov.b16 %h2, 0xBC00; mov.b16 %h3, 0; setp.lt.f16 %p1, %h2, %h3", 1},
         {"setp.eq.u32 %p2, 1, 1; setp.lt.and.u32 %p1, 1, 2, !%p2", 0},
         {"setp.eq.u32 %p2|%p3, 1, 2; xor.pred %p1, %p2, %p3", 1},
         {"testp.subnormal.f32 %p1, 0f00000001", 1},
         {"testp.finite.f64 %p1, 0d7FF0000000000000", 0}});
}

TEST_F(Arithmetic, Floats) {
  check({{"add.rn.f32 %r1, 0f3F800000, 0f33800000", 0x3F800000},
         {"add.rp.f32 %r1, 0f3F800000, 0f00000001", 0x3F800001},
         {"add.ftz.f32 %r1, 0f00000001, 0f00000001", 0},
         {"add.sat.f32 %r1, 0f3F800000, 0f3F800000", 0x3F800000},
         {"sub.f32 %r1, 0f7F800000, 0f7F800000", 0x7FFFFFFF},
         {"fma.rn.f32 %r1, 0f3F800001, 0f3F800001, 0fBF800002", 0x28800000},
         {"div.rn.f32 %r1, 0f3F800000, 0f40400000", 0x3EAAAAAB},
         {"div.rz.f32 %r1, 0f3F800000, 0f40400000", 0x3EAAAAAA},
         {"div.approx.f32 %r1, 0f7F000000, 0f7F000000", 0},
         {"div.full.f32 %r1, 0f7F000000, 0f7F000000", 0x3F800000},
         {"sqrt.rn.f64 %rd1, 0d4000000000000000", 0x3FF6A09E667F3BCD},
         {"min.f32 %r1, 0f7FC00000, 0f3F800000", 0x3F800000},
         {"min.NaN.f32 %r1, 0f3F800000, 0f7FC00000", 0x7FFFFFFF},
         {"min.f32 %r1, 0f00000000, 0f80000000", 0x80000000},
         {"max.f64 %rd1, 0d8000000000000000, 0d0000000000000000", 0},
         {"copysign.f32 %r1, 0f80000000, 0f40000000", 0xC0000000},
         {"ex2.approx.f32 %r1, 0fC3150000", 1},
         {"ex2.approx.ftz.f32 %r1, 0fC3150000", 0},
         {"ex2.approx.ftz.f32 %r1, 0fFF800000", 0},
         {"ex2.approx.ftz.f32 %r1, 0f43000000", 0x7F800000},
         {"ex2.approx.ftz.f32 %r1, 0fFFFFFFFF", 0x7FFFFFFF},
         {"rcp.approx.ftz.f32 %r1, 0f80000001", 0xFF800000},
         {"lg2.approx.f32 %r1, 0f00000000", 0xFF800000},
         {"tanh.approx.f32 %r1, 0f7F800000", 0x3F800000},
         {"mov.b32 %r2, 0x3C004000; add.f16x2 %r1, %r2, %r2", 0x40004400},
         {"mov.b32 %r2, 0xC0004200; fma.rn.f16x2 %r1, %r2, %r2, %r2", 0x40004A00},
         {"mov.b32 %r2, 0xBF004000; fma.rn.relu.bf16x2 %r1, %r2, %r2, %r2", 0x000040C0}});
}

TEST_F(Arithmetic, IgnoresAndKeepsTheHostsFloatMode) {
  std::fesetround(FE_UPWARD);
  check({{"add.rn.f32 %r1, 0f3F800000, 0f00000001", 0x3F800000}});
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
}

TEST_F(Arithmetic, Conversions) {
  check({{"cvt.rni.s32.f32 %r1, 0f40200000", 2},
         {"cvt.rmi.s32.f32 %r1, 0fC0200000", 0xFFFFFFFD},
         {"cvt.rzi.s32.f32 %r1, 0f7F800000", 0x7FFFFFFF},
         {"cvt.rzi.s32.f32 %r1, 0f7FC00000", 0},
         {"cvt.rzi.s32.f32 %r1, 0fFF800000", 0x80000000},
         {"cvt.rzi.s64.f32 %rd1, 0f7FC00000", 0x8000000000000000},
         {"cvt.rzi.u64.f64 %rd1, 0d43E0000000000001", 0x8000000000000800},
         {"cvt.rni.sat.s8.f32 %r1, 0fC3800000", 0xFFFFFF80},
         {"cvt.rzi.u8.f32 %h1, 0fBF800000", 0},
         {"cvt.rpi.f32.f32 %r1, 0fBF000000", 0x80000000},
         {"cvt.s32.s8 %r1, 0x180", 0xFFFFFF80},
         {"cvt.sat.u8.s32 %r1, -4", 0},
         {"cvt.sat.s16.s64 %h1, -40000", 0x8000},
         {"cvt.s64.s32 %rd1, -1", 0xFFFFFFFFFFFFFFFF},
         {"cvt.rn.f32.u64 %r1, 0x8000008000000001", 0x5F000001},
         {"cvt.rz.f32.s32 %r1, 0x7FFFFFFF", 0x4EFFFFFF},
         {"cvt.rn.f64.s64 %rd1, 0x20000000000003", 0x4340000000000002},
         {"cvt.rn.f32.f64 %r1, 0d3FF0000010000001", 0x3F800001},
         {"cvt.rn.f16.f32 %h1, 0f477FF000", 0x7C00},
         {"cvt.rz.f16.f32 %h1, 0f4F000000", 0x7BFF},
         {"cvt.rn.satfinite.f16.f32 %h1, 0fFF800000", 0xFBFF},
         {"cvt.rn.f16x2.f32 %r1, 0f3F800000, 0fC0000000", 0x3C00C000},
         {"cvt.rn.relu.bf16x2.f32 %r1, 0f3F818000, 0fC0000000", 0x3F820000},
         {"cvt.rna.tf32.f32 %r1, 0f3F801000", 0x3F802000},
         {"cvt.rn.tf32.f32 %r1, 0f3F801000", 0x3F800000},
         {"cvt.rn.satfinite.e4m3x2.f32 %h1, 0f447A0000, 0fBB000000", 0x7E81},
         {"cvt.rn.satfinite.e5m2x2.f32 %h1, 0f7F800000, 0f7FC00000", 0x7B7F},
         {"mov.b16 %h2, 0x7E38; cvt.rn.f16x2.e4m3x2 %r1, %h2", 0x5F003C00}});
}

// Plain conversions take a vectorised way and those with .ftz the general one, so this compares three implementations.
TEST_F(Arithmetic, EveryHalfConvertsExactly) {
  const Words halves = words(0xF800, [](u32 i) { return i / 2 | i % 2 << 15; });
  const Words floats = words(0xF800, [&](u32 i) { return std::bit_cast<u32>(from_f16(static_cast<u16>(halves[i]))); });
  for (const std::string flush : {"", ".ftz"}) {
    EXPECT_EQ(map(fill("cvt.u16.u32 %h1, %r1; cvt$0.f32.f16 %r1, %h1", {flush}), halves), floats);
    for (const u32 excess : {0U, 0xFFFU, 0x1000U, 0x1001U}) {
      const Words inputs = words(0xF800, [&](u32 i) { return floats[i] + excess; });
      EXPECT_EQ(map(fill("cvt.rn$0.f16.f32 %h1, %r1; cvt.u32.u16 %r1, %h1", {flush}), inputs),
                words(0xF800, [&](u32 i) { return to_f16(std::bit_cast<float>(inputs[i])); }));
    }
  }
}

TEST_F(Arithmetic, ApproximationsErrByWhatTheManualAllows) {
  struct Case {
    const char* name;
    double (*exact)(double);
    double relative;
    double absolute;
  };
  const Words inputs = words(4096, [](u32 i) { return std::bit_cast<u32>(0.51F + static_cast<float>(i) * 0.00036F); });
  for (const Case& c : {Case{"ex2", [](double x) { return std::exp2(x); }, 0x1p-22, 0},
                        Case{"rcp", [](double x) { return 1 / x; }, 0x1p-23, 0},
                        Case{"rsqrt", [](double x) { return 1 / std::sqrt(x); }, 0x1.1p-23, 0},
                        Case{"tanh", [](double x) { return std::tanh(x); }, 0x1p-11, 0},
                        Case{"lg2", [](double x) { return std::log2(x); }, 0, 0x1p-22},
                        Case{"sin", [](double x) { return std::sin(x); }, 0, 0x1p-21},
                        Case{"cos", [](double x) { return std::cos(x); }, 0, 0x1p-21}}) {
    const Words outputs = map(fill("$0.approx.f32 %r1, %r1", {c.name}), inputs);
    double worst = 0;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const double exact = c.exact(std::bit_cast<float>(inputs[i]));
      worst = std::max(worst, std::abs(std::bit_cast<float>(outputs[i]) - exact) / (c.absolute + c.relative * exact));
    }
    EXPECT_LE(worst, 1) << c.name;
    EXPECT_GT(worst, 0.25) << c.name << " is too good to stand for hardware";
  }
}

}  // namespace
}  // namespace kiln::sim_test
