#include "harness.hpp"

#include <cstdlib>

namespace kiln::sim_test {
namespace {

void put_variable(const std::string& name, const std::string& value) {
#ifdef _WIN32
  _putenv_s(name.c_str(), value.c_str());
#else
  setenv(name.c_str(), value.c_str(), 1);
#endif
}

}  // namespace

std::string fill(std::string text, const std::vector<std::string>& values) {
  for (size_t at = text.find('$'); at != std::string::npos; at = text.find('$', at)) {
    text.replace(at, 2, values.at(static_cast<size_t>(text[at + 1] - '0')));
  }
  return text;
}

std::string registers(const std::string& prefix, u32 first, u32 count) {
  std::string list;
  for (u32 i = 0; i < count; ++i) list += (i ? ", " : "{") + prefix + std::to_string(first + i);
  return list + "}";
}

testing::AssertionResult is_fault(CUresult result, CUresult expected, const std::vector<std::string>& parts) {
  const std::string text = kiln_sim_last_fault();
  kiln_sim_clear_faults();
  if (result != expected) return testing::AssertionFailure() << "the result is " << result << ": " << text;
  for (const std::string& part : parts) {
    if (text.find(part) == std::string::npos) return testing::AssertionFailure() << part << " is not in: " << text;
  }
  return testing::AssertionSuccess();
}

void Simulator::TearDown() {
  for (const std::string& name : variables_) put_variable(name, "");
}

void Simulator::set_variable(const std::string& name, const std::string& value) {
  put_variable(name, value);
  variables_.push_back(name);
}

void Simulator::restart(u32 sm) {
  set_variable("KILN_SIMULATE", std::to_string(sm));
  target_ = "sm_" + std::to_string(sm) + (sm == 90 ? "a" : "");
  kiln_sim_restart();
  EXPECT_OK(cuInit(0));
  EXPECT_OK(cuDevicePrimaryCtxRetain(&context_, 0));
  EXPECT_OK(cuCtxPushCurrent(context_));
}

std::string Simulator::module_text(const std::string& body) const {
  return fill(R"(.version $0
.target $1
.address_size 64
.extern .shared .align 1024 .b8 smem[];
.visible .entry k(.param .u64 a, .param .u64 b, .param .u64 c, .param .align 64 .b8 map[128]) {
.reg .b32 %r<200>, %t, %blk, %s, %st; .reg .b64 %rd<16>, %a, %b, %c, %at, %bt, %ct, %map;
.reg .b16 %h<8>; .reg .f32 %f<200>; .reg .f64 %fd<8>; .reg .pred %p<8>;
ld.param.u64 %a, [a]; ld.param.u64 %b, [b]; ld.param.u64 %c, [c]; $2
mov.u32 %t, %tid.x; mov.u32 %blk, %ctaid.x; mov.u32 %s, smem; mad.lo.u32 %st, %t, 4, %s;
mad.wide.u32 %at, %t, 4, %a; mad.wide.u32 %bt, %t, 4, %b; mad.wide.u32 %ct, %t, 4, %c;
$3
}
)",
              {version_, target_,
               body.find("%map") == std::string::npos ? "" : "mov.u64 %map, map; cvta.param.u64 %map, %map;", body});
}

CUresult Simulator::link(std::string text, std::string* cubin) {
  CUlinkState state = nullptr;
  EXPECT_OK(cuLinkCreate(0, nullptr, nullptr, &state));
  CUresult result = cuLinkAddData(state, CU_JIT_INPUT_PTX, text.data(), text.size() + 1, "k", 0, nullptr, nullptr);
  void* image = nullptr;
  size_t size = 0;
  if (result == CUDA_SUCCESS) result = cuLinkComplete(state, &image, &size);
  if (result == CUDA_SUCCESS && cubin) cubin->assign(static_cast<const char*>(image), size);
  EXPECT_OK(cuLinkDestroy(state));
  return result;
}

CUfunction Simulator::load(const std::string& body) const {
  std::string cubin;
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  const CUresult linked = link(module_text(body), &cubin);
  EXPECT_OK(linked);
  if (linked != CUDA_SUCCESS) return nullptr;
  EXPECT_OK(cuModuleLoadData(&module, cubin.data()));
  EXPECT_OK(cuModuleGetFunction(&function, module, "k"));
  return function;
}

CUresult Simulator::launch(CUfunction function, const Grid& grid, const Arguments& arguments) {
  std::vector<CUlaunchAttribute> attributes{{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION},
                                            {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION}};
  attributes[0].value.programmaticStreamSerializationAllowed = grid.programmatic;
  attributes[1].value.clusterDim = {grid.cluster, 1, 1};
  const CUlaunchConfig config{grid.blocks,       1, 1, grid.threads, 1, 1, grid.shared_bytes, grid.stream,
                              attributes.data(), 2};
  return cuLaunchKernelEx(&config, function, arguments.pointers().data(), nullptr);
}

CUresult Simulator::run(const std::string& body, const Grid& grid, const Arguments& arguments) const {
  const CUresult launched = launch(load(body), grid, arguments);
  return launched == CUDA_SUCCESS ? cuStreamSynchronize(grid.stream) : launched;
}

CUdeviceptr Simulator::allocate(size_t bytes) {
  CUdeviceptr address = 0;
  EXPECT_OK(cuMemAlloc(&address, bytes));
  return address;
}

CUstream Simulator::new_stream() {
  CUstream stream = nullptr;
  EXPECT_OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

Words Simulator::results_of(const std::string& body, const Grid& grid) const {
  const CUdeviceptr results = allocate(size_t{4} * grid.blocks * grid.threads);
  const std::string store = fill("mul.wide.u32 %rd15, %blk, $0; add.u64 %rd15, %rd15, %ct; st.global.u32 [%rd15], %r1;",
                                 {std::to_string(4 * grid.threads)});
  EXPECT_OK(run(body + store, grid, {.c = results})) << body;
  return download(results, size_t{grid.blocks} * grid.threads);
}

}  // namespace kiln::sim_test
