#include "api/selftest_samples.hpp"

namespace kiln::selftest {
namespace {

void product(Sample& s) {
  s.node("Relu", {s.node("Add", {s.node("MatMul", {s.input({72, 128}), s.weight({128, 72})}), s.weight({72})})});
}

void convolution(Sample& s) {
  s.node("Conv", {s.input({1, 64, 8, 8}), s.weight({32, 64, 3, 3}), s.weight({32})}, {{"pads", Sizes{1, 1, 1, 1}}});
}

void attention(Sample& s) {
  s.node("Attention", {s.input({1, 1, 72, 64}), s.input({1, 1, 80, 64}), s.input({1, 1, 80, 64})});
}

template <int kTokens>
void cached_attention(Sample& s) {
  constexpr int kPast = 70;
  s.microsoft_node(
      "GroupQueryAttention",
      {s.input({1, kTokens, 256}), s.input({1, kTokens, 128}), s.input({1, kTokens, 128}), s.input({1, 2, kPast, 64}),
       s.input({1, 2, kPast, 64}), s.count(kPast + kTokens - 1), s.count(kPast + kTokens)},
      {{"num_heads", int64_t{4}}, {"kv_num_heads", int64_t{2}}}, 3);
}

template <DType kCodes, int kRows = 24, int kDepth = 128, int kColumns = 64>
void quantized_product(Sample& s) {
  const std::string weights =
      s.node("DequantizeLinear", {s.codes(kCodes, {kDepth, kColumns}), s.weight({kDepth / 32, kColumns})},
             {{"axis", int64_t{0}}, {"block_size", int64_t{32}}});
  s.node("MatMul", {s.input({kRows, kDepth}), weights});
}

template <DType kCodes>
void narrow_product(Sample& s) {
  const std::string scale = s.number(0x1p-6);
  const std::string codes =
      s.node("QuantizeLinear", {s.input({48, 128}), scale}, {{"output_dtype", static_cast<int64_t>(kCodes)}});
  s.node("MatMul",
         {s.node("DequantizeLinear", {codes, scale}), s.node("DequantizeLinear", {s.codes(kCodes, {128, 64}), scale})});
}

// NVFP4 or MXFP8, whose codes and scales are given.
template <DType kCodes>
void block_scaled_product(Sample& s) {
  constexpr bool kIsFp4 = kCodes == DType::F4E2M1;
  constexpr int64_t kBlock = kIsFp4 ? 16 : 32;
  const auto operand = [&](int64_t rows, bool is_input) {
    std::string scales = s.scales(kIsFp4 ? DType::F8E4M3 : DType::F8E8M0, {rows, 256 / kBlock});
    if (kIsFp4) scales = s.node("DequantizeLinear", {scales, s.number(0x1p-4)});
    return s.node("DequantizeLinear",
                  {is_input ? s.input_codes(kCodes, {rows, 256}) : s.codes(kCodes, {rows, 256}), scales},
                  {{"axis", int64_t{1}}, {"block_size", kBlock}, {"output_dtype", static_cast<int64_t>(DType::F32)}});
  };
  s.node("Gemm", {operand(48, true), operand(64, false)}, {{"transB", int64_t{1}}});
}

void perceptron(Sample& s) {
  s.node("MatMul", {s.node("Relu", {s.node("MatMul", {s.input({40, 32}), s.weight({32, 96})})}), s.weight({96, 32})});
}

void gated_perceptron(Sample& s) {
  const std::string x = s.input({40, 64});
  s.node("Mul",
         {s.node("Relu", {s.node("MatMul", {x, s.weight({64, 64})})}), s.node("MatMul", {x, s.weight({64, 64})})});
}

void normalized_product(Sample& s) {
  s.node("LayerNormalization", {s.node("MatMul", {s.input({40, 64}), s.weight({64, 64})}), s.weight({64})});
}

// The int8 mode takes products that may have many rows, and attention with many keys.
void rotated_product(Sample& s) {
  const std::string x = s.input({8, 512});
  s.model.inputs.back().shape->front() = -1;
  s.node("MatMul", {x, s.weight({512, 512})});
}

void long_attention(Sample& s) {
  const std::string queries = s.input({1, 1, 16, 32});
  s.model.inputs.back().shape->at(2) = -1;
  s.node("Attention", {queries, s.input({1, 1, 1024, 32}), s.input({1, 1, 1024, 32})});
}

void integer_convolution(Sample& s) {
  s.node("ConvInteger", {s.input_codes(DType::I8, {1, 32, 8, 8}), s.codes(DType::I8, {32, 32, 3, 3})});
}

std::string image(Sample& s, int64_t height = 16) {
  return s.node("Transpose", {s.input({1, height, 12, 16})}, {{"perm", Sizes{0, 3, 1, 2}}});
}

// These keep an image's size and its 16 channels.
std::string convolve(Sample& s, const std::string& x, int64_t window, int64_t groups = 1) {
  return s.node("Conv", {x, s.weight({16, 16 / groups, window, window})},
                {{"pads", Sizes(4, window / 2)}, {"group", groups}});
}

void convolve_twice(Sample& s) { convolve(s, s.node("Relu", {convolve(s, image(s, 36), 3)}), 3); }

void inverted_residual(Sample& s) { convolve(s, s.node("Relu", {convolve(s, convolve(s, image(s), 1), 3, 16)}), 1); }

template <int kGroups>
void pooled_convolution(Sample& s) {
  s.node("GlobalAveragePool", {s.node("Relu", {convolve(s, image(s), 3, kGroups)})});
}

void causal_attention(Sample& s) {
  s.node("Attention", {s.input({1, 1, 136, 16}), s.input({1, 1, 136, 16}), s.input({1, 1, 136, 16})},
         {{"is_causal", int64_t{1}}});
}

template <int kTokens>
void experts(Sample& s) {
  s.microsoft_node("MoE",
                   {s.input({kTokens, 64}), s.input({kTokens, 4}), s.weight({4, 64, 64}), "", s.weight({4, 64, 64})},
                   {{"k", int64_t{2}}});
}

void causal_convolution(Sample& s) {
  const std::string x = s.input({1, 64, 11});
  const std::string weights = s.weight({64, 1, 4});
  const std::string past = s.input({1, 64, 3});
  s.microsoft_node("CausalConvWithState", {x, weights, "", past}, {}, 2);
  s.start_definition();
  s.node("Conv", {s.node("Concat", {past, x}, {{"axis", int64_t{2}}}), weights}, {{"group", int64_t{64}}});
}

// The gated delta rule, with keys that are short enough to keep it stable.
template <int kTokens>
void linear_attention(Sample& s) {
  constexpr int64_t kSize = 16;
  const std::string queries = s.input({1, kTokens, kSize});
  const std::string keys = s.input({1, kTokens, kSize}, -0.25, 0.25);
  const std::string values = s.input({1, kTokens, kSize});
  const std::string decays = s.input({1, kTokens, 1}, -0.25, 0);
  const std::string rates = s.input({1, kTokens, 1}, 0, 1);
  std::string state = s.input({1, 1, kSize, kSize});
  s.microsoft_node("LinearAttention", {queries, keys, values, state, decays, rates},
                   {{"q_num_heads", int64_t{1}}, {"kv_num_heads", int64_t{1}}}, 2);
  s.start_definition();
  const auto wide = [&](const std::string& x) {
    return s.node("Cast", {x}, {{"to", static_cast<int64_t>(DType::F32)}});
  };
  state = wide(state);
  std::vector<std::string> results;
  for (int64_t token = 0; token < kTokens; ++token) {
    const auto own = [&](const std::string& all) {
      return wide(s.node("Slice", {all, s.integers({token}), s.integers({token + 1}), s.integers({1})}));
    };
    state = s.node("Mul", {state, s.node("Exp", {own(decays)})});
    const std::string change =
        s.node("Mul", {own(rates), s.node("Sub", {own(values), s.node("MatMul", {own(keys), state})})});
    state = s.node("Add",
                   {state, s.node("MatMul", {s.node("Transpose", {own(keys)}, {{"perm", Sizes{0, 2, 1}}}), change})});
    results.push_back(s.node("MatMul", {own(queries), state}));
  }
  const std::string joined =
      s.node("Reshape", {s.node("Concat", results, {{"axis", int64_t{2}}}), s.integers({1, kTokens, kSize})});
  s.node("Mul", {s.node("CastLike", {joined, queries}), s.number(0.25)});
}

constexpr Check kChecks[] = {
    {"pointwise", DType::F32, [](Sample& s) { s.node("Tanh", {s.node("Mul", {s.input({33, 20}), s.weight({20})})}); }},
    {"gather", DType::F16, [](Sample& s) { s.node("Gather", {s.weight({50, 24}), s.indices({17}, 50)}); }},
    {"reduce rows", DType::F32, [](Sample& s) { s.node("Softmax", {s.input({9, 700})}); }},
    {"reduce columns", DType::F32, [](Sample& s) { s.node("ReduceSum", {s.input({90, 64}), s.integers({0})}); }},
    {"transpose", DType::F16, [](Sample& s) { s.node("Transpose", {s.input({40, 48})}); }, "transposing"},
    {"stencil", DType::F16, [](Sample& s) { convolve(s, image(s), 5, 16); }, "stencil"},
    {"stencil totals", DType::F16, pooled_convolution<16>, "totals"},
    {"layer norm", DType::F16, [](Sample& s) { s.node("LayerNormalization", {s.input({12, 384}), s.weight({384})}); }},
    {"matrix-vector", DType::F16, [](Sample& s) { s.node("MatMul", {s.input({1, 256}), s.weight({256, 96})}); }},
    {"matmul fp32", DType::F32, product},
    {"matmul tf32", DType::F32, product, "", Precision::Tf32},
    {"matmul bf16", DType::BF16, product},
    {"matmul mma", DType::F16, product, "mma"},
    {"matmul split", DType::F16, product, "split=2"},
    {"matmul promoted", DType::F16, product, "promoted", Precision::Auto},
    {"matmul narrowed", DType::F32, product, "promoted", Precision::Auto, "prescaled"},
    {"matmul prescaled", DType::F32, product, "prescaled", Precision::Auto},
    {"matmul chain", DType::F16, perceptron, "chain"},
    {"matmul paired", DType::F16, gated_perceptron, "paired"},
    {"matmul statistics", DType::F16, normalized_product, "statistics"},
    {"matmul rotated", DType::F16, rotated_product, "", Precision::Int8},
    {"matmul thin", DType::F16, [](Sample& s) { s.node("MatMul", {s.input({12, 512}), s.weight({512, 512})}); },
     "thin"},
    {"matmul thin, staged", DType::F16, quantized_product<DType::I4, 12, 512, 512>, "staged"},
    {"matmul wgmma", DType::F16, product, "wgmma"},
    {"matmul int4 weights", DType::F16, quantized_product<DType::I4>},
    {"matmul int4 weights, int8 rows", DType::F16, quantized_product<DType::I4, 40>, "int8", Precision::Int8},
    {"experts", DType::F16, experts<2>},
    {"experts, many rows", DType::F16, experts<24>},
    {"experts promoted", DType::F16, experts<60>, "promoted", Precision::Auto},
    {"matmul int4, few rows", DType::F16, quantized_product<DType::I4, 3>},
    {"matmul, few rows", DType::F16, [](Sample& s) { s.node("MatMul", {s.input({4, 512}), s.weight({512, 96})}); }},
    {"matmul fp4 weights", DType::F16, quantized_product<DType::F4E2M1>},
    {"matmul int8", DType::F16, narrow_product<DType::I8>},
    {"matmul fp8", DType::F16, narrow_product<DType::F8E4M3>},
    {"matmul fp8, fast sums", DType::F16, narrow_product<DType::F8E4M3>, "mma", Precision::Tf32},
    {"matmul nvfp4 expanded", DType::F32, block_scaled_product<DType::F4E2M1>, "expanded", Precision::Tf32},
    {"matmul mxfp8 expanded", DType::F32, block_scaled_product<DType::F8E4M3>, "expanded", Precision::Tf32},
    {"matmul nvfp4", DType::F32, block_scaled_product<DType::F4E2M1>, "block_scaled", Precision::Tf32},
    {"matmul mxfp8", DType::F32, block_scaled_product<DType::F8E4M3>, "block_scaled", Precision::Tf32},
    {"matmul fp32 in fp16", DType::F32, product, "", Precision::Fp16},
    {"matmul fp16 sums", DType::F16, product, "mma", Precision::Fp16Accumulate},
    {"conv mma", DType::F16, convolution, "mma"},
    {"conv bf16", DType::BF16, convolution},
    {"conv tf32", DType::F32, convolution, "", Precision::Tf32},
    {"conv int8", DType::F32, integer_convolution},
    {"conv promoted", DType::F16, convolution, "promoted", Precision::Auto},
    {"conv lines", DType::F16, convolution, "lines"},
    {"conv narrowed", DType::F32, convolution, "promoted", Precision::Auto},
    {"conv winograd", DType::F16, convolution, "winograd", Precision::Fp16},
    {"conv totals", DType::F16, pooled_convolution<1>, "totals"},
    {"conv prologue", DType::F16, [](Sample& s) { convolve(s, s.node("Tanh", {image(s)}), 3); }, "prologue"},
    {"conv overlapped", DType::F16, convolve_twice, "overlapped"},
    {"conv wavefront", DType::F16, convolve_twice, "wavefront"},
    {"inverted residual", DType::F16, inverted_residual, "overlapped"},
    {"conv wgmma", DType::F16, convolution, "wgmma"},
    {"conv halo", DType::F16, convolution, "halo"},
    {"attention mma", DType::F16, attention, "mma"},
    {"attention bf16", DType::BF16, attention},
    {"attention tf32", DType::F32, attention, "", Precision::Tf32},
    {"attention int8", DType::F16, long_attention, "", Precision::Int8},
    {"attention promoted", DType::F16, attention, "promoted", Precision::Auto},
    {"attention narrowed", DType::F32, attention, "promoted", Precision::Auto, "prescaled"},
    {"attention prescaled", DType::F32, attention, "prescaled", Precision::Auto},
    {"attention skipping", DType::F16, causal_attention, "skipping"},
    {"attention wgmma", DType::F16, attention, "wgmma"},
    {"cached attention", DType::F16, cached_attention<1>},
    {"cached attention, many", DType::F16, cached_attention<9>},
    {"cached attention, prompt", DType::F16, cached_attention<40>},
    {"cached attention promoted", DType::F16, cached_attention<40>, "promoted", Precision::Auto},
    {"linear attention", DType::F16, linear_attention<1>},
    {"linear attention, many", DType::F16, linear_attention<35>},
    {"causal convolution", DType::F16, causal_convolution},
    {"scan", DType::F32, [](Sample& s) { s.node("CumSum", {s.input({3, 1500}), s.integers({1})}); }},
    {"sort", DType::F32, [](Sample& s) { s.node("TopK", {s.input({4, 300}), s.integers({40})}, {}, 2); }},
    {"long sort", DType::F32, [](Sample& s) { s.node("TopK", {s.input({9000}), s.integers({3000})}, {}, 2); }},
    {"scatter", DType::F32,
     [](Sample& s) {
       s.node("ScatterElements", {s.input({40, 8}), s.indices({90, 8}, 40), s.input({90, 8})}, {{"reduction", "add"}});
     }},
    {"compact", DType::F32, [](Sample& s) { s.node("NonZero", {s.node("Relu", {s.input({30, 41})})}); }},
    {"suppress", DType::F32,
     [](Sample& s) {
       s.node("NonMaxSuppression", {s.input({1, 60, 4}), s.input({1, 2, 60}), s.integers({20}), s.number(0.3)});
     }},
    {"recurrence", DType::F32,
     [](Sample& s) {
       s.node("LSTM", {s.input({5, 2, 8}), s.weight({1, 64, 8}), s.weight({1, 64, 16})},
              {{"hidden_size", int64_t{16}}});
     }},
};

}  // namespace

std::span<const Check> all_checks() { return kChecks; }

}  // namespace kiln::selftest
