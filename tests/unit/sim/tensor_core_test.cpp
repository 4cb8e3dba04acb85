// The layouts here are written from the PTX manual's formulas, element by element.
#include <cstring>

#include "base/half.hpp"
#include "harness.hpp"

namespace kiln::sim_test {
namespace {

using std::to_string;

struct Element {
  std::string name;
  u32 bytes;

  // For whole numbers from -4 to 4.
  u32 encode(int value) const {
    const auto real = static_cast<float>(value);
    if (name == "s8") return static_cast<u32>(value);
    if (name == "f16") return to_f16(real);
    if (name == "e5m2") return to_f16(real) >> 8;
    if (name == "e4m3")
      return Words{0, 0x38, 0x40, 0x44, 0x48}[static_cast<size_t>(std::abs(value))] | (value < 0 ? 0x80 : 0);
    // The low bits of a TF32 value must be ignored.
    return name == "bf16" ? std::bit_cast<u32>(real) >> 16 : std::bit_cast<u32>(real) | (value ? 0x1FFF : 0);
  }
  void put(std::vector<u8>& memory, size_t offset, int value) const {
    const u32 bits = encode(value);
    std::memcpy(&memory.at(offset), &bits, bytes);
  }
  std::string sum_type() const { return name == "s8" ? "s32" : "f32"; }
  u32 sum(int value) const {
    return name == "s8" ? static_cast<u32>(value) : std::bit_cast<u32>(static_cast<float>(value));
  }
};

const std::vector<Element> elements{{"f16", 2}, {"bf16", 2}, {"tf32", 4}, {"s8", 1}, {"e4m3", 1}, {"e5m2", 1}};

int noise(u32 x, u32 y) {
  return static_cast<int>((x * 2654435761U + y * y * 40503U + x * y * 977U) >> 7 & 0xFFFF) % 9 - 4;
}
int a_at(u32 row, u32 k) { return noise(row + 1, k); }
int b_at(u32 k, u32 column) { return noise(column + 300, k + 50); }

int product_at(u32 row, u32 column, u32 depth) {
  int sum = 0;
  for (u32 k = 0; k < depth; ++k) sum += a_at(row, k) * b_at(k, column);
  return sum;
}

// Loads or stores registers from %r<first> on, each a run of `threads` words in memory.
std::string move_registers(bool store, const std::string& pointer, u32 first, u32 count, u32 threads) {
  std::string code;
  for (u32 i = 0; i < count; ++i) {
    code += fill(store ? "st.global.u32 [$0+$1], %r$2;" : "ld.global.u32 %r$2, [$0+$1];",
                 {pointer, to_string(i * threads * 4), to_string(first + i)});
  }
  return code;
}

std::vector<u8> a_fragments(const Element& element, u32 threads) {
  const u32 per_register = 4 / element.bytes;
  std::vector<u8> memory(size_t{threads} * 16);
  for (u32 i = 0; i < memory.size() / element.bytes; ++i) {
    const u32 index = i / per_register / threads;
    const u32 thread = i / per_register % threads;
    const u32 row = thread / 32 * 16 + thread % 32 / 4 + index % 2 * 8;
    element.put(memory, size_t{i} * element.bytes,
                a_at(row, (index / 2 * 4 + thread % 4) * per_register + i % per_register));
  }
  return memory;
}

Words expected_sums(const Element& element, u32 threads, u32 columns, u32 depth, int scale) {
  Words sums;
  for (u32 index = 0; index < columns / 2; ++index) {
    for (u32 thread = 0; thread < threads; ++thread) {
      const u32 row = thread / 32 * 16 + thread % 32 / 4 + index / 2 % 2 * 8;
      sums.push_back(element.sum(scale * product_at(row, index / 4 * 8 + thread % 4 * 2 + index % 2, depth)));
    }
  }
  return sums;
}

using TensorCore = Simulator;

TEST_F(TensorCore, MmaOfEveryTypeAndDepth) {
  for (const Element& element : elements) {
    const u32 per_register = 4 / element.bytes;
    std::vector<u8> b(256);
    for (u32 i = 0; i < b.size() / element.bytes; ++i) {
      const u32 lane = i / per_register % 32;
      element.put(b, size_t{i} * element.bytes,
                  b_at((i / per_register / 32 * 4 + lane % 4) * per_register + i % per_register, lane / 4));
    }
    for (const u32 b_registers : {1U, 2U}) {
      const u32 depth = 4 * per_register * b_registers;
      const std::string mma = fill("mma.sync.aligned.m16n8k$0.row.col.$1.$2.$2.$1 $3, $4, $5, $3;",
                                   {to_string(depth), element.sum_type(), element.name, registers("%r", 20, 4),
                                    registers("%r", 1, 2 * b_registers), registers("%r", 10, b_registers)});
      const CUdeviceptr sums = upload(Words(128));
      EXPECT_OK(run(
          fill("$0$1$2$3$3$4", {move_registers(false, "%at", 1, 4, 32), move_registers(false, "%bt", 10, 2, 32),
                                move_registers(false, "%ct", 20, 4, 32), mma, move_registers(true, "%ct", 20, 4, 32)}),
          {}, {upload(a_fragments(element, 32)), upload(b), sums}));
      EXPECT_EQ(download(sums, 128), expected_sums(element, 32, 8, depth, 2)) << mma;
    }
  }
}

TEST_F(TensorCore, MatricesMoveBetweenSharedMemoryAndFragments) {
  // Element e of row r is 8 * r + e, and lane i gives the address of row 31 - i.
  const std::string prepare = R"(mad.lo.u32 %r9, %t, 0x20002, 0x10000; st.shared.u32 [%st], %r9;
    add.u32 %r9, %r9, 0x400040; st.shared.u32 [%st+128], %r9; add.u32 %r9, %r9, 0x400040; st.shared.u32 [%st+256], %r9;
    add.u32 %r9, %r9, 0x400040; st.shared.u32 [%st+384], %r9; bar.warp.sync -1; mad.lo.s32 %r8, %t, -16, %s;)";
  const auto at = [](u32 matrix, u32 row, u32 column) { return (31 - matrix * 8 - row) * 8 + column; };
  const Words plain = words(32, [&](u32 i) { return at(2, i / 4, i % 4 * 2) | at(2, i / 4, i % 4 * 2 + 1) << 16; });
  const Words turned = words(32, [&](u32 i) { return at(2, i % 4 * 2, i / 4) | at(2, i % 4 * 2 + 1, i / 4) << 16; });
  const std::string load = prepare + "ldmatrix.sync.aligned.m8n8.x4$0.shared.b16 {%r2, %r3, %r1, %r4}, [%r8+496];";
  EXPECT_EQ(results_of(fill(load, {""}), {1, 32, 512}), plain);
  EXPECT_EQ(results_of(fill(load, {".trans"}), {1, 32, 512}), turned);
  EXPECT_EQ(results_of(fill(load, {""}) + "movmatrix.sync.aligned.m8n8.trans.b16 %r1, %r1;", {1, 32, 512}), turned);
  EXPECT_EQ(results_of(fill(load, {""}) + R"(mad.lo.u32 %r8, %t, 16, %s;
    stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%r8], {%r2, %r1}; ld.shared.u32 %r1, [%st+128];)",
                       {1, 32, 512}),
            turned);
}

struct Layout {
  u32 span;
  bool transposed;
  u32 start;
  u32 leading = 2048;
  u32 stride = 1024;

  u32 offset_of(u32 row, u32 k, u32 bytes) const {
    const u32 t = 16 / bytes;
    const u32 wide = span / bytes;
    u32 offset = start;
    if (!transposed && !span) offset += (row % 8 * t + k % t) * bytes + row / 8 * stride + k / t * leading;
    if (!transposed && span) offset += (row % 8 * wide + k) * bytes + row / 8 * stride;
    if (transposed && !span) offset += (row % t + k % 8 * t) * bytes + row / t * stride + k / 8 * leading;
    if (transposed && span) offset += (row % wide + k % 8 * wide) * bytes + row / wide * leading + k / 8 * stride;
    return span ? offset ^ (offset / 128 % (span / 16) * 16) : offset;
  }

  // Leaves the descriptor in `target`.
  std::string describe(const std::string& target) const {
    const u64 mode = span == 128 ? 1 : span == 64 ? 2 : span == 32 ? 3 : 0;
    const u64 bits = mode << 62 | u64{stride / 16} << 32 | u64{leading / 16} << 16 | start / 16;
    return fill("cvt.u64.u32 $0, %s; shr.u64 $0, $0, 4; add.u64 $0, $0, $1;", {target, to_string(bits)});
  }
};

class Wgmma : public Simulator {
 protected:
  static constexpr u32 columns = 32;
  static constexpr u32 image_bytes = 20480;
  static constexpr const char* publish = "fence.proxy.async; bar.sync 0;";

  // In `schedule`, $0 overwrites the accumulators with a product, and $1 adds one to them.
  CUresult multiply(const Element& element, Layout a, Layout b, bool a_in_registers, const std::string& schedule) {
    std::vector<u8> image(image_bytes, 0xFF);
    for (u32 k = 0; k < 32 / element.bytes; ++k) {
      for (u32 row = 0; row < 64; ++row) element.put(image, a.offset_of(row, k, element.bytes), a_at(row, k));
      for (u32 row = 0; row < columns; ++row) element.put(image, b.offset_of(row, k, element.bytes), b_at(k, row));
    }
    std::string switches = element.name == "s8" ? "" : ", 1, 1";
    if (element.bytes == 2 && !a_in_registers) switches += a.transposed ? ", 1" : ", 0";
    if (element.bytes == 2) switches += b.transposed ? ", 1" : ", 0";
    const auto product = [&](const std::string& accumulate) {
      return fill("wgmma.mma_async.sync.aligned.m64n32k$0.$1.$2.$2 $3, $4, %rd2, $5$6;",
                  {to_string(32 / element.bytes), element.sum_type(), element.name, registers("%r", 20, 16),
                   a_in_registers ? registers("%r", 1, 4) : "%rd1", accumulate, switches});
    };
    const std::string copy_in = R"(mov.u32 %r9, 0; mov.u64 %rd3, %bt;
      COPY: ld.global.u32 %r8, [%rd3]; add.u32 %r7, %st, %r9; st.shared.u32 [%r7], %r8;
      add.u32 %r9, %r9, 512; add.u64 %rd3, %rd3, 512; setp.lt.u32 %p1, %r9, 20480; @%p1 bra COPY;)";
    sums_ = allocate(size_t{64} * columns * 4);
    return run(copy_in + move_registers(false, "%at", 1, 4, 128) + a.describe("%rd1") + b.describe("%rd2") +
                   fill(schedule, {product("%p1"), product("1")}) + move_registers(true, "%ct", 20, 16, 128),
               {1, 128, image_bytes}, {upload(a_fragments(element, 128)), upload(image), sums_});
  }

  void check(const Element& element, Layout a, Layout b, bool a_in_registers) {
    EXPECT_OK(multiply(element, a, b, a_in_registers, std::string(publish) + R"(wgmma.fence.sync.aligned;
      $0 wgmma.commit_group.sync.aligned; $1 wgmma.commit_group.sync.aligned;
      wgmma.wait_group.sync.aligned 1; wgmma.wait_group.sync.aligned 0;)"));
    EXPECT_EQ(download(sums_, size_t{64} * columns), expected_sums(element, 128, columns, 32 / element.bytes, 2))
        << element.name << ", swizzle " << b.span << ", transposed " << b.transposed;
  }

  CUresult plant(const std::string& schedule) {
    return multiply(elements[0], {128, false, 0}, {128, false, 10240}, false, schedule);
  }

  CUdeviceptr sums_ = 0;
};

TEST_F(Wgmma, EveryTypeAndSwizzle) {
  for (const Element& element : elements) {
    for (const u32 span : {0U, 32U, 64U, 128U}) {
      // Wide rows start part of the way along, as the later steps of a k loop do.
      const u32 step = span > 32 ? span - 32 : 0;
      check(element, {span, false, step, 256}, {span, false, 10240 + step, 128}, span == 64);
    }
  }
}

TEST_F(Wgmma, StartsAndStridesNeedNotBeWholePatterns) {
  check(elements[0], {128, false, 384, 16, 1152}, {128, false, 10240 + 640, 16, 1280}, false);
}

TEST_F(Wgmma, TransposedOperands) {
  for (const u32 span : {0U, 32U, 64U, 128U})
    check(elements[0], {span, true, 0, span ? 2048U : 128U}, {span, true, 10240, span ? 2048U : 512U}, false);
}

TEST_F(Wgmma, PlantedFaults) {
  const std::string fence = "wgmma.fence.sync.aligned;";
  const std::string commit = "wgmma.commit_group.sync.aligned;";
  const std::string wait = "wgmma.wait_group.sync.aligned 0;";
  const std::string multiply = fence + "$0" + commit;
  EXPECT_TRUE(is_fault(plant("bar.sync 0;" + multiply + wait), CUDA_ERROR_LAUNCH_FAILED,
                       {"fence.proxy.async", "wgmma.mma_async"}));
  EXPECT_TRUE(
      is_fault(plant("fence.proxy.async;" + multiply + wait), CUDA_ERROR_LAUNCH_FAILED, {"shared-memory race"}));
  EXPECT_TRUE(is_fault(plant(publish + multiply), CUDA_ERROR_LAUNCH_FAILED, {"before wgmma.wait_group", "st.global"}));
  EXPECT_TRUE(is_fault(plant(publish + fence + "$0" + wait), CUDA_ERROR_LAUNCH_FAILED, {"before wgmma.wait_group"}));
  EXPECT_TRUE(is_fault(plant(publish + fence + "mov.u32 %r20, 0; $1" + commit + wait), CUDA_ERROR_ILLEGAL_INSTRUCTION,
                       {"wgmma.fence is missing"}));
  EXPECT_TRUE(is_fault(plant(publish + multiply + "bar.sync 0; st.shared.u32 [%st], %t;" + wait),
                       CUDA_ERROR_LAUNCH_FAILED, {"st.shared"}));
  EXPECT_OK(plant(publish + multiply + wait + "st.shared.u32 [%st], %t;"));
}

}  // namespace
}  // namespace kiln::sim_test
