#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/context.hpp"
#include "ops/formulas.hpp"
#include "ops/interpolation.hpp"
#include "ops/resized_axis.hpp"

namespace kiln {
namespace {

// Interpolation's coordinates are F32 and follow ONNX Runtime's order of operations.
Expr real(const Expr& x) { return cast(x, DType::F32); }
Expr real(double value) { return constant(DType::F32, value); }

class Resize {
 public:
  explicit Resize(Context& c)
      : c_(c),
        is_legacy_(c.opset() < 11),
        mode_(c.text("mode", "nearest")),
        transformation_(c.text("coordinate_transformation_mode", is_legacy_ ? "asymmetric" : "half_pixel")) {}

  Operand lower() {
    const Operand x = c_.input(0);
    std::vector<ResizedAxis> axes = read_axes(x);
    std::erase_if(axes, [&](const ResizedAxis& axis) { return axis.scale.is_constant(1) && !axis.crops(); });
    if (axes.empty()) return x;
    std::ranges::sort(axes, {}, &ResizedAxis::axis);
    for (const ResizedAxis& axis : axes) {
      c_.require(less(Dim(0), axis.input) | equal(axis.output, Dim(0)), "an empty axis cannot grow to {}",
                 {axis.output});
    }

    if (mode_ == "nearest") return resize_to_nearest(c_, x, axes, transformation_);
    for (const ResizedAxis& axis : axes)
      c_.require(less(axis.input, Dim(INT32_MAX - 2)), "an axis of size {} cannot be interpolated", {axis.input});

    const DType type = is_float(x.type) ? compute_type(x.type) : DType::F32;
    Operand y = x;
    const bool antialias = c_.flag("antialias");
    // The number of loads for each element is exponential in the number of axes that one step takes.
    const size_t per_step = antialias ? 1 : mode_ == "cubic" ? 2 : 3;
    for (size_t end = axes.size(); end > 0; end -= std::min(end, per_step)) {
      const std::span<const ResizedAxis> step = std::span(axes).first(end).last(std::min(end, per_step));
      y = antialias ? filter(y, step[0], type) : sample(y, step, type);
    }
    if (y.type == x.type && transformation_ != "tf_crop_and_resize") return y;
    return c_.map(x.type, y.shape, [&](const Index& i) {
      const Expr value = is_integer(x.type) && (antialias || mode_ == "cubic") ? apply(Op::Round, y(i)) : y(i);
      Expr inside = truth(true);
      for (const ResizedAxis& axis : axes) {
        if (!axis.crops()) continue;
        const Expr at = coordinate(axis, i[axis.axis]);
        inside = inside & less_equal(real(0.0), at) & less_equal(at, real(axis.input - 1));
      }
      return select(inside, value, like(value, c_.real("extrapolation_value", 0)));
    });
  }

 private:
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
    const double known = is_constant(scale) ? scale.scalar().real : 0;
    const bool is_whole = known >= 1 && known < 1e6 && known == std::floor(known);
    axis.output = is_whole ? c_.times(axis.input, static_cast<int64_t>(known))
                           : c_.size(c_.to_dim(scale * real(axis.input)), "a size");
  }

  static void set_size(ResizedAxis& axis, const Dim& size) {
    axis.output = size;
    axis.sizes = {size, axis.input};
    const std::optional<Dim> factor = axis.input == 0 ? std::optional<Dim>(1) : divide_exactly(size, axis.input);
    axis.scale = factor && factor->is_constant() && size != 0 ? real(*factor) : real(size) / real(axis.input);
    if (axis.input == 0 && size != 0) axis.scale = real(0.0);
  }

  void keep_aspect_ratio(std::vector<ResizedAxis>& axes) {
    const std::string policy = c_.text("keep_aspect_ratio_policy", "stretch");
    if (policy == "stretch") return;
    Expr scale = axes[0].scale;
    for (const ResizedAxis& axis : axes) scale = apply(policy == "not_larger" ? Op::Min : Op::Max, scale, axis.scale);
    Fraction sizes = *axes[0].sizes;
    for (const ResizedAxis& axis : std::span(axes).subspan(1)) {
      const Dim excess = axis.sizes->numerator * sizes.denominator - sizes.numerator * axis.sizes->denominator;
      const Expr wins = less(Dim(0), policy == "not_larger" ? -excess : excess);
      sizes = {c_.to_dim(select(wins, axis.sizes->numerator, sizes.numerator), kSizeRange),
               c_.to_dim(select(wins, axis.sizes->denominator, sizes.denominator), kSizeRange)};
    }
    for (ResizedAxis& axis : axes) {
      axis.sizes = sizes;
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

  // Pixels are counted in 32 bits, which is several times cheaper on a GPU.
  static Expr pixel(const Expr& x) { return cast(x, DType::I32); }
  static Expr is_inside(const ResizedAxis& axis, const Expr& position) {
    return less_equal(pixel(Dim(0)), position) & less(position, pixel(axis.input));
  }
  static Expr clamped(const ResizedAxis& axis, const Expr& position) {
    return cast(clip(position, pixel(Dim(0)), pixel(axis.input - 1)), DType::I64);
  }

  // Enlarging by a power of two rounds no coordinate. As indices, they show what neighbouring pixels share.
  std::optional<Taps> exact_taps(const ResizedAxis& axis, const Dim& position) const {
    const bool is_centered = transformation_ == "half_pixel" || transformation_ == "pytorch_half_pixel";
    const auto factors = {2, 4, 8, 16};
    const auto* factor = std::ranges::find_if(factors, [&](int each) { return axis.scale.is_constant(each); });
    if (mode_ != "linear" || !is_centered || factor == factors.end()) return std::nullopt;
    const int64_t steps = 2 * int64_t{*factor};  // of a pixel
    const Dim place = position * 2 + 1 - *factor;
    const Dim below = floor_div(place, steps);
    const Expr share = real(place - below * steps) * real(1.0 / static_cast<double>(steps));
    return Taps{{clamped(axis, pixel(below)), real(1.0) - share}, {clamped(axis, pixel(below + 1)), share}};
  }

  Taps taps(const ResizedAxis& axis, const Dim& position) const {
    if (std::optional<Taps> exact = exact_taps(axis, position)) return *exact;
    // An axis that turns out not to be resized is copied, or a NaN would cross into other images and channels.
    const Expr is_resized = axis.crops() ? truth(true) : ~equal(axis.scale, real(1.0));
    Expr x = select(is_resized, coordinate(axis, position), real(position));
    if (mode_ != "cubic") x = clip(x, real(0.0), real(axis.input - 1));
    const Expr below = apply(Op::Floor, x);
    const Expr fraction = x - below;
    const auto at = [&](int64_t offset) { return pixel(below) + pixel(Dim(offset)); };
    if (mode_ != "cubic") {
      // The last pixel is its own neighbour, and a weight of zero would make its infinity NaN.
      const Expr share = select(is_resized & equal(x, real(axis.input - 1)), real(0.5), fraction);
      return {{clamped(axis, at(0)), real(1.0) - share}, {clamped(axis, at(1)), share, is_resized}};
    }

    Taps four;
    Expr total = real(0.0);
    for (Expr weight : cubic_weights(fraction, c_.real("cubic_coeff_a", -0.75F))) {
      const Expr source = at(std::ssize(four) - 1);
      Expr exists = four.size() == 1 ? truth(true) : is_resized;
      if (c_.flag("exclude_outside")) {
        exists = exists & is_inside(axis, source);
        weight = select(exists, weight, real(0.0));
      }
      total = total + weight;
      four.push_back({clamped(axis, source), weight, exists});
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
      return pixel(apply(Op::Ceil, coordinate(axis, position) - reach)) + pixel(tap);
    };
    const auto weight = [&](const Dim& position, const Dim& tap) {
      const Expr distance = apply(Op::Abs, real(source(position, tap)) - coordinate(axis, position)) * squeeze;
      Expr counts = less(distance, radius);
      if (c_.flag("exclude_outside")) counts = counts & is_inside(axis, source(position, tap));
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
                       // Some of the taps lie beyond the filter.
                       const Expr share = weights({i[axis.axis], r[0]});
                       return select(equal(share, like(share, 0)), share, cast(x.lookup(at), type) * share);
                     });
  }

  Context& c_;
  bool is_legacy_;
  std::string mode_;
  std::string transformation_;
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
