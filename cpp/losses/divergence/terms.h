// One class's part of a divergence, from r = log(p / t). divergence_formulas.py has the same in
// NumPy.
#pragma once

#include "losses/plan.h"
#include "tiles/row_span.h"

namespace fused_xent::FUSED_XENT_TARGET {

// Up to this size, series take the place of differences that would cancel.
constexpr double kNear = 0.5;

template <class V>
FX_INLINE V minus_abs(V x) {
  using T = typename V::Element;
  return (x.template as<Int<T>>() | V(T(-0.0)).template as<Int<T>>()).template as<T>();
}

// exp(x) - 1 - x for |x| <= kNear, from Taylor's series.
template <class V>
FX_INLINE V excess_series(V x) {
  using T = typename V::Element;
  static constexpr T kInverseFactorials[] = {
      1. / 2,         1. / 6,          1. / 24,          1. / 120,          1. / 720,
      1. / 5040,      1. / 40320,      1. / 362880,      1. / 3628800,      1. / 39916800,
      1. / 479001600, 1. / 6227020800, 1. / 87178291200, 1. / 1307674368000};
  constexpr int kTerms = sizeof(T) == 4 ? 7 : 14;
  V sum = kInverseFactorials[kTerms - 1];
#pragma GCC unroll 16
  for (int k = kTerms - 2; k >= 0; --k) sum = fma(sum, x, kInverseFactorials[k]);
  return sum * (x * x);
}

// The same for any x, given exp(x) - 1.
template <class V>
FX_INLINE V excess(V x, V expm1) {
  return select(minus_abs(x) > typename V::Element(-kNear), excess_series(x), expm1 - x);
}

template <class V>
struct Excess {
  V whole, minus_1, excess;
};

// exp(x), that less 1, and that less x, each to a relative error. For |x| < 80.
template <class V>
FX_INLINE Excess<V> exp_and_excess(V x) {
  using T = typename V::Element;
  using Bits = typename Format<T>::Bits;
  constexpr T kRound = T(Bits{3} << (Format<T>::kMantissa - 1)) + Format<T>::kBias;
  // The first part of ln 2 is short, so its product with the exponent is exact.
  constexpr double kHigh = 355. / 512, kLow = (kLn2 - kHigh) + kLn2Rest;
  const V rounded = fma(x, T(kLog2E), kRound), minus_n = kRound - rounded;
  const V power = (rounded.template as<Bits>() << Format<T>::kMantissa).template as<T>();
  const V f = fma(minus_n, T(kLow), fma(minus_n, T(kHigh), x));
  const V rest = excess_series(f), part = f + rest, power_minus_1 = power - 1;
  return {times_1_plus(power, part), fma(power, part, power_minus_1),
          fma(power, rest, fma(power_minus_1, f, fma(minus_n, T(kLn2), power_minus_1)))};
}

// a - b, and what its rounding loses, which a large offset between the two sides would make count.
template <class V>
FX_INLINE Pair<V> finite_difference(V a, V b) {
  const V difference = a - b, taken = difference - a;
  return {difference, (a - (difference - taken)) - (b + taken)};
}

// The same for infinities too.
template <class V>
FX_INLINE Pair<V> exact_difference(V a, V b) {
  const Pair<V> found = finite_difference(a, b);
  return {found.first, select(found.second == found.second, found.second, V(0))};
}

// Where r has overflowed, it is `gap` times `per_logit`.
// Each returns the class's term of the loss, and u such that the gradient is u - p sum(u).
template <class T, bool kReverse>
struct KullbackLeibler {
  T per_logit;
  Exp<T> exp{1};

  template <class V>
  FX_INLINE Pair<V> operator()(V r, V gap, V p, V t) const {
    V ratio_minus_1;
    const V x = minus_abs(r), ratio = exp(x, ratio_minus_1), larger = select(r > 0, p, t);
    const V down = excess(x, ratio_minus_1);
    const V up = select(x > T(-kNear), fma(x, ratio_minus_1, -down),
                        select(ratio == 0, 0, ratio * x) - ratio_minus_1);
    // A masked class makes the loss infinite, even if the other side's probability has underflowed.
    const V beyond =
        select(minus_abs(gap) == -kInfinity<T>, down, larger * -per_logit * minus_abs(gap));
    const V term = select(kReverse ? r < 0 : r > 0, larger * up,
                          select(x == -kInfinity<T>, beyond, larger * down));
    if constexpr (kReverse)
      return {term, select(x == -kInfinity<T>, select(r > 0, beyond, 0), p * r)};
    return {term, larger * select(r > 0, -ratio_minus_1, ratio_minus_1)};
  }
};

template <class T>
struct JensenShannon {
  T teacher_share, student_share;
  Exp<T> exp{1};

  template <class V>
  FX_INLINE Pair<V> operator()(V r, V /*gap*/, V p, V t) const {
    V ratio_minus_1;
    const V ratio = max(V(kTiny<T>), exp(minus_abs(r), ratio_minus_1));
    const auto is_p_larger = r > 0;
    const V own = select(is_p_larger, student_share, V(teacher_share));
    const V other = select(is_p_larger, teacher_share, V(student_share));
    // These are larger / m - 1 and m / smaller - 1.
    const V above = -(other * ratio_minus_1) / fma(other, ratio, own),
            below = -(own * ratio_minus_1) / ratio;
    const V log_above = log1p(above), log_below = log1p(below);
    const V term = fma(own, excess(-log_above, other * ratio_minus_1),
                       other * (ratio * excess(log_below, below)));
    return {select(is_p_larger, p, t) * term,
            p * student_share * select(is_p_larger, log_above, -log_below)};
  }
};

}  // namespace fused_xent::FUSED_XENT_TARGET
