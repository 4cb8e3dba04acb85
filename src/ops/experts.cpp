// Mixtures of experts. A row is one choice of one token, so a token's rows are neighbours.
#include <limits>

#include "base/integer.hpp"
#include "graph/group.hpp"
#include "graph/quantized_weights.hpp"
#include "ops/dense.hpp"
#include "ops/formulas.hpp"
#include "ops/packed_codes.hpp"

namespace kiln {
namespace {

// One layer of all experts, as a RoutedMatMul takes it.
struct Projection {
  Operand weights;  // [experts, lines, depth]
  Operand scales;
  Operand zeros;
  int64_t block = 1;
  int64_t zero = 0;
  Operand factors;  // [experts]
  Operand bias;     // [experts, lines]
};

// Without a copy where the shape is right already.
Operand shaped(Context& c, const Operand& x, const Shape& shape, std::string_view name) {
  expect_count(c, x, shape, name);
  return x.shape == shape ? x : c.reshape(x, shape);
}

// A short sum is spelt out, which saves its reader a launch.
Graph::MapBody sum_of(Context& c, const Shape& shape, int64_t count, const Graph::MatMulOperand& term) {
  constexpr int64_t kLongestSpeltOut = 16;
  if (count > kLongestSpeltOut)
    return c.reduce(ReduceOp::Sum, DType::F32, shape, {count},
                    [&](const Index& i, const Index& r) { return term(i, r[0]); });
  return [=](const Index& i) {
    Expr sum = term(i, 0);
    for (int64_t number = 1; number < count; ++number) sum = sum + term(i, number);
    return sum;
  };
}

class Mixture {
 public:
  // `choices` is I64 [tokens, choices of each].
  Mixture(Context& c, const Operand& choices)
      : c_(c), choices_(choices), count_(c.fixed(choices.shape[1])), rows_(choices.shape[0] * count_) {}

  // [1, rows, columns]. `body` gets a position in that, and the element's products.
  using Body = std::function<Expr(const Index&, const std::vector<Expr>&)>;
  Operand project(const Operand& x, const Projection& projection, DType type, int64_t parts, const Body& body) {
    const Shape shape{1, rows_, floor_div(projection.weights.shape[1], parts)};
    const Index i = axes_of(shape);
    const Expr expert = choices_.load(unflatten(i[kRowAxis], choices_.shape));
    std::vector<Expr> products;
    for (int part = 0; part < parts; ++part) {
      Expr product = result(part, DType::F32);
      if (projection.factors) product = product * projection.factors.lookup({expert});
      if (projection.bias) product = product + projection.bias.lookup({expert, i[kColumnAxis] * parts + part});
      products.push_back(product);
    }
    const bool is_of_tokens = x.rank() == 2;
    std::vector<Operand> inputs{is_of_tokens ? x : c_.reshape(x, part(x.shape, 1)), projection.weights};
    if (projection.scales) inputs.push_back(projection.scales);
    if (projection.zeros) inputs.push_back(projection.zeros);
    const RoutedMatMul matmul{expert,          body(i, products), is_of_tokens ? count_ : 1, parts, projection.block,
                              projection.zero, allows_int8(c_)};
    return c_.add(matmul, inputs, {{type, shape}})[0];
  }

  Operand project(const Operand& x, const Projection& projection, DType type) {
    return project(x, projection, type, 1, [](const Index&, const std::vector<Expr>& products) { return products[0]; });
  }

  using Gating = std::function<Expr(const Expr& gate, const Expr& up)>;
  Operand project_apart(const Operand& x, const Projection& gate, const Projection& up, const Gating& gating) {
    const Operand gates = project(x, gate, DType::F32);
    return project(x, up, x.type, 1, [&](const Index& i, const std::vector<Expr>& products) {
      return gating(gates.load(i), products[0]);
    });
  }

  // Sets the output to each token's weighted sum, over `total` if there is one.
  using Weight = std::function<Expr(const Dim& token, const Dim& choice)>;
  void mix(const Operand& rows, const Weight& weight, const Graph::MapBody& total = {}) {
    const Operand x = c_.input(0);
    const Shape shape{choices_.shape[0], rows.shape[kColumnAxis]};
    const Graph::MapBody sum = sum_of(c_, shape, count_, [&](const Index& i, const Dim& choice) {
      return rows.load({0, i[0] * count_ + choice, i[1]}) * weight(i[0], choice);
    });
    c_.set_output(c_.map(x.type, replaced(x.shape, x.rank() - 1, shape[1]), [&](const Index& i) {
      const Dim token = flatten(part(i, 0, x.rank() - 1), part(x.shape, 0, x.rank() - 1));
      return total ? sum({token, i.back()}) / total({token}) : sum({token, i.back()});
    }));
  }

 private:
  Context& c_;
  Operand choices_;
  int64_t count_;
  Dim rows_;
};

// [tokens, width]
Operand tokens_of(Context& c) {
  const Operand x = c.input(0);
  const int last = c.axis(-1, x.rank());
  const int64_t width = c.fixed(x.shape[last]);
  if (width < 1) c.reject("the input has shape {}", to_string(x.shape));
  const Shape leading = part(x.shape, 0, last);
  return c.map(x.type, {product(leading), width},
               [&](const Index& i) { return x(inserted(unflatten(i[0], leading), last, i[1])); });
}

struct Swiglu {
  float alpha;
  float beta;
  float limit;
  bool limits_after_activation = false;

  Expr operator()(const Expr& gate, const Expr& up) const {
    const bool has_limit = limit < std::numeric_limits<float>::max();
    const auto capped = [&](const Expr& x) { return has_limit ? minimum(x, like(x, limit)) : x; };
    const Expr activated = limits_after_activation ? capped(swish(gate, alpha)) : swish(capped(gate), alpha);
    const Expr linear = has_limit ? clip(up, like(up, -limit), like(up, limit)) : up;
    return activated * (beta == 0 ? linear : linear + like(up, beta));
  }
};

float swiglu_limit(const Context& c) { return c.real("swiglu_limit", std::numeric_limits<float>::infinity()); }

// MoE and QMoE.
class MicrosoftExperts {
 public:
  explicit MicrosoftExperts(Context& c)
      : c_(c), is_quantized_(c.node().op_type == "QMoE"), kind_(c.text("quant_type", "int")), x_(tokens_of(c)) {
    experts_ = c.fixed(c.input(weights_input(0), 3).shape[0]);
    if (experts_ < 1) c.reject("there are no experts");
    width_ = x_.shape[1].constant();
    inner_ = lines_of(1);
    first_lines_ = lines_of(0);
    if (inner_ < 1 || (first_lines_ != inner_ && first_lines_ != 2 * inner_))
      c.reject("the weights give an expert {} results of its first layer, and {} inputs of its second", first_lines_,
               inner_);
  }

  void lower() {
    const int64_t count = c_.integer("k", 1);
    if (count < 1 || count > experts_) c_.reject("k is {}, and there are {} experts", count, experts_);
    const Operand logits = c_.expect(c_.input(1), {x_.shape[0], experts_}, "router_probs");
    const Sorted best = sort(c_, logits, count, true);
    Mixture mixture(c_, best.positions);
    const Operand rows = mixture.project(hidden(mixture), projection(1, width_, inner_), x_.type);

    const Shape tokens{x_.shape[0]};
    const bool normalizes = c_.flag("normalize_routing_weights");
    if (c_.has_input(kRouterWeights)) {
      const Operand given = c_.expect(c_.input(kRouterWeights), logits.shape, "router_weights");
      const auto weight = [&](const Dim& token, const Dim& choice) {
        return given.lookup({token, best.positions({token, choice})});
      };
      if (!normalizes) return mixture.mix(rows, weight);
      const auto sum =
          sum_of(c_, tokens, count, [&](const Index& i, const Dim& choice) { return weight(i[0], choice); });
      return mixture.mix(rows, weight, [&](const Index& i) {
        return select(equal(sum(i), like(sum(i), 0)), like(sum(i), 1), sum(i));
      });
    }
    // A softmax, over the chosen experts or over all.
    const auto weight_in = [&](const Operand& x, const Dim& token, const Dim& place) {
      return apply(Op::Exp, x({token, place}) - best.values({token, 0}));
    };
    const Graph::MapBody total = sum_of(
        c_, tokens, normalizes ? count : experts_,
        [&](const Index& i, const Dim& place) { return weight_in(normalizes ? best.values : logits, i[0], place); });
    mixture.mix(
        rows, [&](const Dim& token, const Dim& choice) { return weight_in(best.values, token, choice); }, total);
  }

 private:
  // Of QMoE. Each layer's come after these.
  static constexpr int kFirstZeros = 11;
  static constexpr int kRouterWeights = 14;
  static constexpr int kFirstFactors = 15;

  int weights_input(int layer) const { return 2 + layer * (is_quantized_ ? 3 : 2); }

  int64_t bits_in(int layer) const {
    if (!is_quantized_ || kind_ == "fp8") return 8;
    if (kind_ != "int") return 4;
    return c_.integer(format("fc{}_expert_weight_bits", layer + 1), c_.integer("expert_weight_bits", 4));
  }

  // The size that a layer has beside the model's width.
  int64_t lines_of(int layer) {
    return c_.fixed(c_.input(weights_input(layer), 3).count()) * 8 / bits_in(layer) / experts_ / width_;
  }

  // GenAI's builder gives [experts, depth, lines] to the weights that it has laid out for the CUDA provider.
  bool has_transposed_shapes() {
    return c_.fixed(c_.input(weights_input(0)).shape[1]) != first_lines_ ||
           c_.fixed(c_.input(weights_input(1)).shape[1]) != width_;
  }

  // Then the shapes do not show the layout.
  bool is_square() const { return first_lines_ == width_ && inner_ == width_; }

  Expr activated(const Expr& x) const {
    const std::string name = c_.text("activation_type", "relu");
    const Expr positive = maximum(x, like(x, 0));
    if (name == "relu") return positive;
    if (name == "relu2") return positive * positive;
    if (name == "gelu" || name == "geglu") return tanh_gelu(x);
    return name == "silu" ? swish(x, 1) : x;
  }

  Operand hidden(Mixture& mixture) {
    const std::string name = c_.text("activation_type", "relu");
    Mixture::Gating gating = [&](const Expr& gate, const Expr& up) { return activated(gate) * up; };
    if (name == "swiglu") {
      gating = Swiglu{c_.real("activation_alpha", 1), c_.real("activation_beta", 0), swiglu_limit(c_),
                      c_.flag("swiglu_limit_after_activation")};
    }
    const bool has_third = c_.has_input(weights_input(2));
    const bool is_fused = (name == "swiglu" || name == "geglu") && !has_third;
    if (first_lines_ != (is_fused ? 2 : 1) * inner_)
      c_.reject("with {}, the first layer must have {} lines, and has {}", name, (is_fused ? 2 : 1) * inner_,
                first_lines_);
    const Projection first = projection(0, first_lines_, width_);
    if (has_third) return mixture.project_apart(x_, first, projection(2, inner_, width_), gating);
    if (is_fused && c_.integer("swiglu_fusion", 0) == 2) {
      const Operand both = mixture.project(x_, first, DType::F32);
      return c_.map(x_.type, replaced(both.shape, kColumnAxis, inner_), [&](const Index& i) {
        return gating(both(i), both(replaced(i, kColumnAxis, i[kColumnAxis] + inner_)));
      });
    }
    return mixture.project(x_, first, x_.type, is_fused ? 2 : 1, [&](const Index&, const std::vector<Expr>& products) {
      return is_fused ? gating(products[0], products[1]) : activated(products[0]);
    });
  }

  Projection projection(int layer, int64_t lines, int64_t depth) {
    const int input = weights_input(layer);
    const Shape shape{experts_, lines, depth};
    Projection projection = !is_quantized_   ? Projection{shaped(c_, c_.input(input), shape, "an expert's weights")}
                            : kind_ == "int" ? integer_codes(layer, shape)
                            : kind_ == "fp8" ? fp8_codes(layer, shape)
                                             : fp4_codes(layer, shape);
    if (const int bias = input + (is_quantized_ ? 2 : 1); c_.has_input(bias))
      projection.bias = c_.expect(c_.input(bias), {experts_, lines}, "an expert's bias");
    return projection;
  }

  Operand codes_in(int input, const Shape& shape, int64_t bits, std::string_view name) {
    const Shape bytes = replaced(shape, std::ssize(shape) - 1, ceil_div(shape.back() * bits, 8));
    expect_count(c_, c_.input(input), bytes, name);
    return unpacked(c_, c_.input(input), bytes, bits);
  }

  static int64_t whole_line(const Shape& shape) { return round_up(shape[2].constant(), QuantizedWeights::kRun); }

  Projection integer_codes(int layer, const Shape& shape) {
    const int64_t bits = bits_in(layer);
    const Operand scales = c_.input(weights_input(layer) + 1);
    if (!(shape[2] * bits).is_multiple_of(8)) c_.reject("{} codes of {} bits do not fill whole bytes", shape[2], bits);
    Projection projection{.weights = codes_in(weights_input(layer), shape, bits, "an expert's weights"),
                          .block = c_.integer("block_size", 0),
                          .zero = int64_t{1} << (bits - 1)};
    const int64_t prepacked = c_.integer("weights_prepacked", -1);
    if (prepacked == -1 && is_square())
      c_.reject("square weights may be raw or prepacked for the CUDA provider; set weights_prepacked to 0 or 1");
    if (prepacked == 1 || (prepacked == -1 && has_transposed_shapes())) {
      if (bits == 3) c_.reject("weights of 3 bits cannot be prepacked");
      projection.weights = from_cutlass_order(c_, projection.weights, bits, true);
    }
    if (projection.block <= 0 || scales.rank() < 3) {
      const int64_t blocks = scales.rank() < 3 ? 1 : c_.fixed(scales.shape[2]);
      projection.block = blocks > 1 ? ceil_div(shape[2].constant(), blocks) : whole_line(shape);
    }
    const Shape blocks = replaced(shape, 2, ceil_div(shape[2], projection.block));
    projection.scales = shaped(c_, scales, blocks, "an expert's scales");
    if (c_.has_input(kFirstZeros + layer)) {
      const Shape packed = part(blocks, 0, c_.input(kFirstZeros + layer).rank() == 2 && blocks[2] == 1 ? 2 : 3);
      const Operand zeros = codes_in(kFirstZeros + layer, packed, bits, "an expert's zero points");
      projection.zeros = c_.map(DType::U8, blocks, [&](const Index& i) { return zeros(part(i, 0, zeros.rank())); });
    }
    return projection;
  }

  Operand factors_of(int layer) {
    if (layer == 2) c_.reject("{} weights have no global scale for a third layer", kind_);
    return c_.expect(c_.input(kFirstFactors + layer), {experts_}, "an expert's global scale");
  }

  Projection fp8_codes(int layer, const Shape& shape) {
    const int input = weights_input(layer);
    Projection projection{
        .weights = shaped(c_, as_codes(c_, c_.input(input), DType::F8E4M3), shape, "an expert's weights"),
        .block = c_.integer("block_size", 0)};
    if (projection.block <= 0) {
      projection.block = whole_line(shape);
      projection.factors = factors_of(layer);
      projection.scales = c_.map(x_.type, replaced(shape, 2, 1), [&](const Index&) { return constant(x_.type, 1); });
      return projection;
    }
    const Shape squares{experts_, ceil_div(shape[1], projection.block), ceil_div(shape[2], projection.block)};
    const Operand scales = shaped(c_, c_.input(input + 1), squares, "an expert's scales");
    projection.scales = c_.map(scales.type, replaced(shape, 2, squares[2]), [&](const Index& i) {
      return scales(replaced(i, 1, floor_div(i[1], projection.block)));
    });
    return projection;
  }

  // The kernel expands codes two at a time if their scales have the type of the tokens.
  Projection fp4_codes(int layer, const Shape& shape) {
    const int input = weights_input(layer);
    const bool is_mx = kind_ == "fp4";
    const bool is_transposed =
        is_mx ? is_square() || has_transposed_shapes() : c_.integer("weights_prepacked", -1) != 1;
    const Shape stored = is_transposed ? Shape{experts_, shape[2], shape[1]} : shape;
    if (!stored[2].is_multiple_of(2)) c_.reject("{} codes of 4 bits do not fill whole bytes", stored[2]);
    const Operand codes = as_codes(c_, codes_in(input, stored, 4, "an expert's weights"), DType::F4E2M1);
    Projection projection{.weights = is_transposed ? c_.transpose(codes, {0, 2, 1}) : codes, .block = is_mx ? 32 : 16};
    const Shape blocks = replaced(shape, 2, ceil_div(shape[2], projection.block));
    const Operand scales = shaped(c_, as_codes(c_, c_.input(input + 1), is_mx ? DType::F8E8M0 : DType::F8E4M3), blocks,
                                  "an expert's scales");
    const Operand factors = factors_of(layer);
    // Only together with its factor is a power of two sure to be in that type's range.
    projection.scales =
        c_.map(x_.type, blocks, [&](const Index& i) { return is_mx ? scales(i) * factors({i[0]}) : scales(i); });
    if (!is_mx) projection.factors = factors;
    return projection;
  }

  Context& c_;
  bool is_quantized_;
  std::string kind_;
  Operand x_;
  int64_t experts_;
  int64_t width_;
  int64_t inner_;
  int64_t first_lines_;
};

void lower_microsoft_experts(Context& c) { MicrosoftExperts(c).lower(); }

void lower_trt_experts(Context& c) {
  enum Input : uint8_t { kTokens, kChoices, kScores, kGate, kUp, kDown };
  constexpr int kToBias = 3;
  const Operand x = tokens_of(c);
  const Dim experts = c.fixed(c.input(kGate, 3).shape[0]);
  const Dim inner = c.fixed(c.input(kGate).shape[2]);
  const Dim count = c.fixed(c.input(kChoices, 3).shape[2]);
  if (experts * inner * count == 0) c.reject("{} of {} experts of size {} are chosen", count, experts, inner);
  const auto by_token = [&](int input, std::string_view name) {
    return c.reshape(c.expect(c.input(input), replaced(c.input(kTokens, 3).shape, 2, count), name),
                     {x.shape[0], count});
  };
  const auto projection = [&](int input, const Dim& depth, const Dim& lines) {
    Projection layer{c.transpose(c.expect(c.input(input), {experts, depth, lines}, "an expert's weights"), {0, 2, 1})};
    if (c.has_input(input + kToBias))
      layer.bias = shaped(c, c.input(input + kToBias), {experts, lines}, "an expert's bias");
    return layer;
  };
  const Operand given = by_token(kChoices, "the choice of experts");
  const Operand scores = by_token(kScores, "the scores");
  Mixture mixture(c, c.map(DType::I64, given.shape, [&](const Index& i) {
    const Expr expert = cast(given(i), DType::I64);
    return c.checked(in_range(expert, experts), expert, "a chosen expert does not exist");
  }));
  Mixture::Gating gating = [](const Expr& gate, const Expr& up) { return gate * up; };
  if (c.flag("activation_type")) gating = Swiglu{c.real("swiglu_alpha", 1), c.real("swiglu_beta", 0), swiglu_limit(c)};
  const Operand hidden =
      mixture.project_apart(x, projection(kGate, x.shape[1], inner), projection(kUp, x.shape[1], inner), gating);
  mixture.mix(mixture.project(hidden, projection(kDown, inner, x.shape[1]), x.type),
              [&](const Dim& token, const Dim& choice) { return scores({token, choice}); });
}

constexpr Operator kOperators[] = {
    {"com.microsoft::MoE", 1, Types::Floats, 8, 1,
     "activation_alpha activation_beta activation_type=relu|relu2|gelu|silu|swiglu|geglu|identity k "
     "normalize_routing_weights swiglu_fusion=0|1|2 swiglu_limit swiglu_limit_after_activation use_sparse_mixer=0",
     lower_microsoft_experts},
    {"com.microsoft::QMoE", 1, Types::Floats, 17, 1,
     "accuracy_level activation_alpha activation_beta activation_type=relu|relu2|gelu|silu|swiglu|geglu|identity "
     "block_size expert_weight_bits=2|3|4|8 fc1_expert_weight_bits=2|3|4|8 fc2_expert_weight_bits=2|3|4|8 "
     "fc3_expert_weight_bits=2|3|4|8 k normalize_routing_weights quant_type=int|fp4|nvfp4|fp8 swiglu_fusion=0|1|2 "
     "swiglu_limit swiglu_limit_after_activation use_sparse_mixer=0 weights_prepacked=-1|0|1",
     lower_microsoft_experts},
    {"trt::TRT_MoE", 1, Types::Floats, 9, 1,
     "activation_type=0|1 quantization_dtype quantization_mode=0 swiglu_alpha swiglu_beta swiglu_limit",
     lower_trt_experts},
};

}  // namespace

Operators expert_operators() { return kOperators; }

}  // namespace kiln
