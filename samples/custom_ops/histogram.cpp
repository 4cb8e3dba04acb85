// An operator that launches its own work on Kiln's stream, and so becomes part of Kiln's CUDA graph.
//
//   sample::Histogram(x: float [rows, n]; bins) -> int32 [rows, bins], over equal bins that divide [0, 1]
//
// It uses the driver and PTX so that it builds with no CUDA toolkit. With one, `count<<<grid, 256, 0, stream>>>(...)`
// or a library call does as well.
#include <kiln/custom_op.h>

#include <cstring>
#include <map>
#include <mutex>

namespace {

constexpr unsigned kThreads = 256;
constexpr const char* kKernel = R"(
.version 7.0
.target sm_75
.address_size 64
.visible .entry count(.param .u64 x, .param .u64 counts, .param .u32 n, .param .u32 total, .param .u32 bins) {
  .reg .pred beyond;
  .reg .b32 i, block, thread, size, row, bin, last;
  .reg .f32 value, scale;
  .reg .b64 base, address;
  mov.u32 block, %ctaid.x;
  mov.u32 thread, %tid.x;
  mad.lo.u32 i, block, 256, thread;
  ld.param.u32 size, [total];
  setp.ge.u32 beyond, i, size;
  @beyond ret;
  ld.param.u32 size, [n];
  div.u32 row, i, size;
  ld.param.u64 base, [x];
  mad.wide.u32 address, i, 4, base;
  ld.global.f32 value, [address];
  ld.param.u32 size, [bins];
  cvt.rn.f32.u32 scale, size;
  mul.f32 value, value, scale;
  cvt.rzi.u32.f32 bin, value;
  sub.u32 last, size, 1;
  min.u32 bin, bin, last;
  mad.lo.u32 bin, row, size, bin;
  ld.param.u64 base, [counts];
  mad.wide.u32 address, bin, 4, base;
  red.global.add.u32 [address], 1;
  ret;
})";

const kiln_custom_op_api* kiln = nullptr;

// Gives whether the call succeeded. The arguments must have the sizes that cuda.h declares.
template <typename... Arguments>
bool driver(const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(kiln->driver_function(name));
  return function && function(arguments...) == 0;
}

// Unlike loading PTX as a module, linking it does not hold up other threads' launches.
void* load_kernel() {
  constexpr int kPtxInput = 1;
  void* link = nullptr;
  void* cubin = nullptr;
  void* module = nullptr;
  void* kernel = nullptr;
  size_t bytes = 0;
  if (!driver("cuLinkCreate_v2", 0U, nullptr, nullptr, &link)) return nullptr;
  const bool is_loaded =
      driver("cuLinkAddData_v2", link, kPtxInput, kKernel, std::strlen(kKernel) + 1, "count", 0U, nullptr, nullptr) &&
      driver("cuLinkComplete", link, &cubin, &bytes) && driver("cuModuleLoadData", &module, cubin) &&
      driver("cuModuleGetFunction", &kernel, module, "count");
  driver("cuLinkDestroy", link);
  return is_loaded ? kernel : nullptr;
}

// A kernel belongs to a context, and a context's id is never used again.
void* kernel_for_current_context() {
  static std::mutex mutex;
  static std::map<unsigned long long, void*> kernels;
  unsigned long long context = 0;
  if (!driver("cuCtxGetId", nullptr, &context)) return nullptr;
  const std::lock_guard lock(mutex);
  void*& kernel = kernels[context];
  if (!kernel) kernel = load_kernel();
  return kernel;
}

const char* shape_rule(void*, kiln_shape_call* call) {
  if (call->inputs[0].rank != 2) return "x must have rank 2";
  for (size_t i = 0; i < call->attribute_count; ++i) {
    const kiln_attribute& attribute = call->attributes[i];
    if (std::strcmp(attribute.name, "bins") != 0 || attribute.kind != KILN_ATTRIBUTE_INT) continue;
    const int64_t bins = *static_cast<const int64_t*>(attribute.values);
    call->outputs[0].sizes[1] = call->constant(call, bins);
    return bins > 0 ? nullptr : "bins must be positive";
  }
  return "it needs the integer attribute bins";
}

const char* launch(void*, const kiln_launch_call* call) {
  kiln_launch_tensor x = call->inputs[0];
  kiln_launch_tensor counts = call->outputs[0];
  const int64_t rows = x.dims.sizes[0];
  if (rows * x.dims.sizes[1] > INT32_MAX || rows * counts.dims.sizes[1] > INT32_MAX) return "x is too large";
  auto n = static_cast<unsigned>(x.dims.sizes[1]);
  auto total = static_cast<unsigned>(rows * n);
  auto bins = static_cast<unsigned>(counts.dims.sizes[1]);

  if (!driver("cuMemsetD32Async", counts.data, 0U, static_cast<size_t>(rows * bins), call->stream))
    return "the memset failed";
  if (total == 0) return nullptr;
  void* const kernel = kernel_for_current_context();
  if (!kernel) return "its kernel cannot be loaded";
  void* arguments[] = {&x.data, &counts.data, &n, &total, &bins};
  const unsigned blocks = (total + kThreads - 1) / kThreads;
  const bool launched =
      driver("cuLaunchKernel", kernel, blocks, 1U, 1U, kThreads, 1U, 1U, 0U, call->stream, &arguments[0], nullptr);
  return launched ? nullptr : "the launch failed";
}

}  // namespace

kiln_status kiln_register_custom_ops(const kiln_custom_op_api* api) {
  kiln = api;
  const kiln_data_type input = KILN_FLOAT32;
  const kiln_data_type output = KILN_INT32;
  kiln_custom_op op{};
  op.struct_size = sizeof op;
  op.domain = "sample";
  op.name = "Histogram";
  op.input_types = &input;
  op.output_types = &output;
  op.input_count = op.output_count = 1;
  op.attributes = "bins";
  op.shape_rule = shape_rule;
  op.launch = launch;
  return api->register_op(&op);
}
