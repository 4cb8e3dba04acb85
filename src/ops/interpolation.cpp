#include "ops/interpolation.hpp"

#include "ops/context.hpp"

namespace kiln {
namespace {

Expr sum_from(std::span<const Taps> axes, std::vector<Expr>& position, const Expr& exists,
              const std::function<Expr(const std::vector<Expr>&)>& read) {
  if (position.size() == axes.size()) {
    const Expr element = read(position);
    return branch(exists, element, like(element, 0));
  }
  Expr sum;
  for (const Tap& tap : axes[position.size()]) {
    position.push_back(tap.position);
    Expr term = sum_from(axes, position, tap.exists ? exists & tap.exists : exists, read);
    position.pop_back();
    if (tap.weight) term = term * cast(tap.weight, term.type());
    sum = sum ? sum + term : term;
  }
  return sum;
}

Expr inner_cubic(const Expr& x, double a) { return (like(x, a + 2) * x - like(x, a + 3)) * x * x + like(x, 1); }

Expr outer_cubic(const Expr& x, double a) {
  return ((like(x, a) * x - like(x, 5 * a)) * x + like(x, 8 * a)) * x - like(x, 4 * a);
}

}  // namespace

Expr interpolate(std::span<const Taps> axes, const std::function<Expr(const std::vector<Expr>&)>& read) {
  std::vector<Expr> position;
  return sum_from(axes, position, truth(true), read);
}

Expr cubic_kernel(const Expr& distance, double a) {
  return select(less(distance, like(distance, 1)), inner_cubic(distance, a), outer_cubic(distance, a));
}

std::array<Expr, 4> cubic_weights(const Expr& fraction, double a) {
  const Expr one = like(fraction, 1);
  return {outer_cubic(fraction + one, a), inner_cubic(fraction, a), inner_cubic(one - fraction, a),
          outer_cubic(like(fraction, 2) - fraction, a)};
}

}  // namespace kiln
