#pragma once

#include <cuda.h>
#include <gtest/gtest.h>

#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "sim/kiln_sim.h"

#define EXPECT_OK(call) EXPECT_EQ(call, CUDA_SUCCESS) << kiln_sim_last_fault()

namespace kiln::sim_test {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using Words = std::vector<u32>;

struct Grid {
  u32 blocks = 1;
  u32 threads = 32;
  u32 shared_bytes = 0;
  u32 cluster = 1;
  bool programmatic = false;
  CUstream stream = nullptr;
};

struct Arguments {
  CUdeviceptr a = 0;
  CUdeviceptr b = 0;
  CUdeviceptr c = 0;
  CUtensorMap map{};

  std::vector<void*> pointers() const {
    auto& self = const_cast<Arguments&>(*this);
    return {&self.a, &self.b, &self.c, &self.map};
  }
};

// Replaces each "$0" to "$9" in the text.
std::string fill(std::string text, const std::vector<std::string>& values);
// "{%r8, %r9}" for ("%r", 8, 2).
std::string registers(const std::string& prefix, u32 first, u32 count);

// Whether the call failed with this code and the last fault's text holds each of these parts.
testing::AssertionResult is_fault(CUresult result, CUresult expected, const std::vector<std::string>& parts);

// A fresh simulated sm_90 with its primary context current.
class Simulator : public testing::Test {
 protected:
  void SetUp() override { restart(90); }
  void TearDown() override;

  // Holds until the end of the test, and is read at the next restart.
  void set_variable(const std::string& name, const std::string& value);
  void restart(u32 sm);

  // A kernel `k` around the body. It starts with the pointers in %a, %b and %c, the tensor map's address in %map, the
  // thread and block in %t and %blk, and shared memory's address in %s. %at, %bt, %ct and %st point at word %t of each.
  std::string module_text(const std::string& body) const;
  static CUresult link(std::string text, std::string* cubin = nullptr);
  CUfunction load(const std::string& body) const;
  static CUresult launch(CUfunction function, const Grid& grid, const Arguments& arguments);
  // Loads, launches and waits.
  CUresult run(const std::string& body, const Grid& grid = {}, const Arguments& arguments = {}) const;

  static CUdeviceptr allocate(size_t bytes);
  static CUstream new_stream();

  template <class T>
  static CUdeviceptr upload(const std::vector<T>& values) {
    const CUdeviceptr address = allocate(values.size() * sizeof(T));
    EXPECT_OK(cuMemcpyHtoD(address, values.data(), values.size() * sizeof(T)));
    EXPECT_OK(cuCtxSynchronize());
    return address;
  }

  template <class T = u32>
  static std::vector<T> download(CUdeviceptr address, size_t count) {
    std::vector<T> values(count);
    EXPECT_OK(cuMemcpyDtoH(values.data(), address, count * sizeof(T)));
    return values;
  }

  // Runs a body that leaves its result in %r1, and returns that of each thread.
  Words results_of(const std::string& body, const Grid& grid = {}) const;

  template <class Function>
  static Words words(u32 count, Function function) {
    Words values;
    for (u32 i = 0; i < count; ++i) values.push_back(static_cast<u32>(function(i)));
    return values;
  }

  CUcontext context_ = nullptr;
  std::string version_ = "8.7";
  std::string target_;

 private:
  std::vector<std::string> variables_;
};

}  // namespace kiln::sim_test
