#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/context.hpp"
#include "ops/formulas.hpp"
#include "ops/interpolation.hpp"

namespace kiln {
namespace {

// Coordinates are F32 and follow ONNX Runtime's order of operations, because rounding decides which pixel is nearest.
Expr real(const Expr& x) { return cast(x, DType::F32); }
Expr real(double value) { return constant(DType::F32, value); }

struct ResizedAxis {
  int axis;
  Dim input;
  Dim output;
  Expr scale;
  Expr region_start = real(0.0);
  Expr region_end = real(1.0);

  // The scale, or its inverse, if that is known to be a whole number, and 0 otherwise.
  int64_t enlargement() const { return whole(is_constant(scale) ? scale.scalar().real : 0); }
  int64_t reduction() const { return whole(is_constant(scale) ? 1 / scale.scalar().real : 0); }
  static int64_t whole(double x) { return x >= 1 && x < 1e6 && x == std::floor(x) ? static_cast<int64_t>(x) : 0; }
};

class Resize {
 public:
  explicit Resize(Context& c)
      : c_(c),
        is_legacy_(c.opset() < 11),
        mode_(c.text("mode", "nearest")),
        transformation_(c.text("coordinate_transformation_mode", is_legacy_ ? "asymmetric" : "half_pixel")),
        rounding_(c.text("nearest_mode", "round_prefer_floor")) {}

  Operand lower() {
    const Operand x = c_.input(0);
    std::vector<ResizedAxis> axes = read_axes(x);
    std::erase_if(axes, [&](const ResizedAxis& axis) { return axis.scale.is_constant(1) && !crops(axis); });
    if (axes.empty()) return x;
    std::ranges::sort(axes, {}, &ResizedAxis::axis);
    for (const ResizedAxis& axis : axes) {
      c_.require(less(Dim(0), axis.input) | equal(axis.output, Dim(0)), "an empty axis cannot grow to {}",
                 {axis.output});
    }

    const DType type = mode_ == "nearest" ? x.type : is_float(x.type) ? compute_type(x.type) : DType::F32;
    Operand y = x;
    const bool antialias = c_.flag("antialias") && mode_ != "nearest";
    // The number of loads for each element is exponential in the number of axes that one step takes.
    const size_t per_step = antialias ? 1 : mode_ == "cubic" ? 2 : mode_ == "nearest" ? axes.size() : 3;
    for (size_t end = axes.size(); end > 0; end -= std::min(end, per_step)) {
      const std::span<const ResizedAxis> step = std::span(axes).first(end).last(std::min(end, per_step));
      y = antialias ? filter(y, step[0], type) : sample(y, step, type);
    }
    if (y.type == x.type && transformation_ != "tf_crop_and_resize") return y;
    return c_.map(x.type, y.shape, [&](const Index& i) {
      const Expr value = is_integer(x.type) && (antialias || mode_ == "cubic") ? apply(Op::Round, y(i)) : y(i);
      Expr inside = truth(true);
      for (const ResizedAxis& axis : axes) {
        if (!crops(axis)) continue;
        const Expr at = coordinate(axis, i[axis.axis]);
        inside = inside & less_equal(real(0.0), at) & less_equal(at, real(axis.input - 1));
      }
      return select(inside, value, like(value, c_.real("extrapolation_value", 0)));
    });
  }

 private:
  bool crops(const ResizedAxis& axis) const {
    return !axis.region_start.is_constant(0) || !axis.region_end.is_constant(1);
  }

  std::vector<Expr> elements_of(int input) {
    return c_.has_input(input) ? c_.host_elements(c_.input(input)) : std::vector<Expr>{};
  }

  std::vector<ResizedAxis> read_axes(const Operand& x) {
    std::vector<int64_t> all(x.rank());
    std::iota(all.begin(), all.end(), 0);
    std::vector<ResizedAxis> axes;
    for (const int axis : c_.axes(c_.integers("axes", all), x.rank())) axes.push_back({axis, x.shape[axis]});

    std::vector<Expr> scales = elements_of(is_legacy_ ? 1 : 2);
    for (const float scale : c_.reals("scales")) scales.push_back(real(scale));
    const std::vector<Expr> sizes = elements_of(3);
    if (scales.empty() == sizes.empty() || scales.size() + sizes.size() != axes.size()) {
      c_.reject("there are {} scales and {} sizes for {} axes", scales.size(), sizes.size(), axes.size());
    }
    if (transformation_ == "tf_crop_and_resize" && c_.has_input(1)) {
      const std::vector<Expr> region = elements_of(1);
      if (region.size() != 2 * axes.size()) c_.reject("roi has {} elements for {} axes", region.size(), axes.size());
      for (size_t number = 0; number < axes.size(); ++number) {
        axes[number].region_start = real(region[number]);
        axes[number].region_end = real(region[number + axes.size()]);
      }
    }
    for (size_t number = 0; number < axes.size(); ++number) {
      if (scales.empty()) {
        set_size(axes[number], c_.size(c_.to_dim(sizes[number]), "a size"));
      } else {
        set_scale(axes[number], real(scales[number]));
      }
    }
    if (scales.empty()) keep_aspect_ratio(axes);
    return axes;
  }

  void set_scale(ResizedAxis& axis, const Expr& scale) {
    c_.require(less(real(0.0), scale), "the scale of axis {} is not positive", {axis.axis});
    axis.scale = scale;
    axis.output = axis.enlargement() > 0 ? c_.times(axis.input, axis.enlargement())
                                         : c_.size(c_.to_dim(scale * real(axis.input)), "a size");
  }

  static void set_size(ResizedAxis& axis, const Dim& size) {
    axis.output = size;
    const std::optional<Dim> factor = axis.input == 0 ? std::optional<Dim>(1) : divide_exactly(size, axis.input);
    axis.scale = factor && factor->is_constant() && size != 0 ? real(*factor) : real(size) / real(axis.input);
    if (axis.input == 0 && size != 0) axis.scale = real(0.0);
  }

  void keep_aspect_ratio(std::vector<ResizedAxis>& axes) {
    const std::string policy = c_.text("keep_aspect_ratio_policy", "stretch");
    if (policy == "stretch") return;
    Expr scale = axes[0].scale;
    for (const ResizedAxis& axis : axes) scale = apply(policy == "not_larger" ? Op::Min : Op::Max, scale, axis.scale);
    for (ResizedAxis& axis : axes) {
      axis.scale = scale;
      axis.output = c_.to_dim(apply(Op::Floor, scale * real(axis.input) + real(0.5)), kSizeRange);
    }
  }

  // Where a position of the output lies in the input.
  Expr coordinate(const ResizedAxis& axis, const Dim& position) const {
    const Expr x = real(position);
    const Expr half = real(0.5);
    const Expr is_single = less_equal(axis.output, Dim(1));
    const Expr last_input = real(axis.input - 1);
    const Expr last_output = real(axis.output - 1);
    if (transformation_ == "asymmetric") return x / axis.scale;
    if (transformation_ == "tf_half_pixel_for_nn") return (x + half) / axis.scale;
    if (transformation_ == "align_corners") return select(is_single, real(0.0), x * last_input / last_output);
    if (transformation_ == "tf_crop_and_resize") {
      return select(
          is_single, half * (axis.region_start + axis.region_end) * last_input,
          axis.region_start * last_input + x * (axis.region_end - axis.region_start) * last_input / last_output);
    }
    const Expr centered = (x + half) / axis.scale;
    if (transformation_ == "pytorch_half_pixel") return select(is_single, real(0.0), centered - half);
    if (transformation_ == "half_pixel") return centered - half;
    const Expr covered = real(axis.output) / (axis.scale * real(axis.input));
    return real(axis.input) * half * (real(1.0) - covered) + centered - half;
  }

  static Expr clamped(const ResizedAxis& axis, const Expr& position) { return clip(position, Dim(0), axis.input - 1); }

  Expr nearest(const ResizedAxis& axis, const Dim& position) const {
    const bool is_asymmetric = transformation_ == "asymmetric";
    const bool is_centered =
        transformation_.find("half_pixel") != std::string::npos && !transformation_.starts_with("tf");
    const bool floors = is_legacy_ || rounding_ == "floor";
    if (axis.enlargement() > 0 && (floors ? is_asymmetric : is_centered && rounding_.starts_with("round"))) {
      return floor_div(position, axis.enlargement());
    }
    if (axis.reduction() > 0 && is_asymmetric && axis.output * axis.reduction() == axis.input)
      return position * axis.reduction();

    const Expr x = coordinate(axis, position);
    Expr whole;
    if (is_legacy_) {
      whole = select(less(axis.scale, real(1.0)), apply(Op::Ceil, x), apply(Op::Floor, x));
    } else if (rounding_.starts_with("round")) {
      const Expr below = apply(Op::Floor, x);
      const Op is_nearer = rounding_ == "round_prefer_floor" ? Op::Le : Op::Lt;
      whole = select(apply(is_nearer, x - below, real(0.5)), below, below + real(1.0));
    } else {
      whole = apply(floors ? Op::Floor : Op::Ceil, x);
    }
    // Sizes may turn out equal at run time, and then an axis is copied under every transformation.
    const Expr found = clamped(axis, cast(whole, DType::I64));
    return crops(axis) || is_constant(axis.scale) ? found : select(equal(axis.scale, real(1.0)), position, found);
  }

  Taps taps(const ResizedAxis& axis, const Dim& position) const {
    if (mode_ == "nearest") return {{nearest(axis, position)}};
    Expr x = coordinate(axis, position);
    if (mode_ != "cubic") x = clip(x, real(0.0), real(axis.input - 1));
    const Expr below = apply(Op::Floor, x);
    const Expr fraction = x - below;
    const auto at = [&](int64_t offset) { return cast(below, DType::I64) + Expr(Dim(offset)); };
    if (mode_ != "cubic") return {{clamped(axis, at(0)), real(1.0) - fraction}, {clamped(axis, at(1)), fraction}};

    Taps four;
    Expr total = real(0.0);
    for (Expr weight : cubic_weights(fraction, c_.real("cubic_coeff_a", -0.75F))) {
      const Expr source = at(std::ssize(four) - 1);
      if (c_.flag("exclude_outside")) weight = select(in_range(source, axis.input), weight, real(0.0));
      total = total + weight;
      four.push_back({clamped(axis, source), weight});
    }
    if (!c_.flag("exclude_outside")) return four;
    for (Tap& tap : four) tap.weight = tap.weight / total;
    return four;
  }

  Operand sample(const Operand& x, std::span<const ResizedAxis> axes, DType type) {
    Shape shape = x.shape;
    for (const ResizedAxis& axis : axes) shape[axis.axis] = axis.output;
    return c_.map(type, shape, [&](const Index& i) {
      std::vector<Taps> all;
      for (const Dim& position : i) all.push_back({{position}});
      for (const ResizedAxis& axis : axes) all[axis.axis] = taps(axis, i[axis.axis]);
      return interpolate(all, [&](const std::vector<Expr>& at) { return cast(x.lookup(at), compute_type(type)); });
    });
  }

  // Antialiasing stretches the kernel by the factor of a reduction, so the number of taps depends on the sizes.
  Operand filter(const Operand& x, const ResizedAxis& axis, DType type) {
    const Expr radius = real(mode_ == "cubic" ? 2.0 : 1.0);
    const Expr squeeze = select(less(real(0.0), axis.scale), minimum(axis.scale, real(1.0)), real(1.0));
    const Expr reach = radius / squeeze;
    const Dim count = c_.to_dim(apply(Op::Ceil, reach), kSizeRange) * 2 + 1;
    const auto source = [&](const Dim& position, const Dim& tap) {
      return cast(apply(Op::Ceil, coordinate(axis, position) - reach), DType::I64) + Expr(tap);
    };
    const auto weight = [&](const Dim& position, const Dim& tap) {
      const Expr distance = apply(Op::Abs, real(source(position, tap)) - coordinate(axis, position)) * squeeze;
      Expr counts = less(distance, radius);
      if (c_.flag("exclude_outside")) counts = counts & in_range(source(position, tap), axis.input);
      const Expr value =
          mode_ == "cubic" ? cubic_kernel(distance, c_.real("cubic_coeff_a", -0.75F)) : real(1.0) - distance;
      return select(counts, value, real(0.0));
    };
    const Operand totals = c_.reduce(ReduceOp::Sum, DType::F32, {axis.output}, {count},
                                     [&](const Index& i, const Index& r) { return weight(i[0], r[0]); });
    const Operand weights =
        c_.map(type, {axis.output, count}, [&](const Index& i) { return weight(i[0], i[1]) / totals({i[0]}); });
    return c_.reduce(ReduceOp::Sum, type, replaced(x.shape, axis.axis, axis.output), {count},
                     [&](const Index& i, const Index& r) {
                       std::vector<Expr> at = as_expressions(i);
                       at[axis.axis] = clamped(axis, source(i[axis.axis], r[0]));
                       return cast(x.lookup(at), type) * weights({i[axis.axis], r[0]});
                     });
  }

  Context& c_;
  bool is_legacy_;
  std::string mode_;
  std::string transformation_;
  std::string rounding_;
};

void lower_resize(Context& c) { c.set_output(Resize(c).lower()); }

constexpr Operator kOperators[] = {
    {"Resize", 10, Types::Any, 4, 1,
     "antialias axes "
     "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric|"
     "tf_half_pixel_for_nn|tf_crop_and_resize cubic_coeff_a exclude_outside extrapolation_value "
     "keep_aspect_ratio_policy=stretch|not_larger|not_smaller mode=nearest|linear|cubic "
     "nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil",
     lower_resize},
    {"Upsample", 7, Types::Any, 2, 1, "mode=nearest|linear scales", lower_resize},
};

}  // namespace

Operators resize_operators() { return kOperators; }

}  // namespace kiln
