// An elementwise operator in PTX, which Kiln fuses into the kernels around it.
//
//   sample::SmoothStep(x; low = 0, high = 1) = t * t * (3 - 2 * t), where t = clamp((x - low) / (high - low), 0, 1)
#include <kiln/custom_op.h>

#include <initializer_list>

namespace {

// %0 is the result, %1 is x, and %2 and %3 are the attributes.
constexpr const char* kCode = R"(
  .reg .f32 t, width, slope;
  sub.f32 t, %1, %2;
  sub.f32 width, %3, %2;
  div.rn.f32 t, t, width;
  max.f32 t, t, 0.0;
  min.f32 t, t, 1.0;
  fma.rn.f32 slope, t, -2.0, 3.0;
  mul.f32 t, t, t;
  mul.f32 %0, t, slope;
)";

}  // namespace

kiln_status kiln_register_custom_ops(const kiln_custom_op_api* api) {
  // Kiln computes 16-bit floats as f32, so one text serves all three types.
  for (const kiln_data_type type : {KILN_FLOAT32, KILN_FLOAT16, KILN_BFLOAT16}) {
    kiln_custom_op op{};
    op.struct_size = sizeof op;
    op.domain = "sample";
    op.name = "SmoothStep";
    op.input_types = op.output_types = &type;
    op.input_count = op.output_count = 1;
    op.attributes = "low=0 high=1";
    op.ptx = kCode;
    if (const kiln_status status = api->register_op(&op)) return status;
  }
  return KILN_OK;
}
