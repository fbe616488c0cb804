// The divergence of an ordinary row, in a third of the arithmetic that any row may need.
//
// One side is the base, with softmax q. With d the other side's logits less the base's, centred so
// that their mean under q is 0, KL(base | other) = log1p(sum q (exp(d) - 1 - d)).
#pragma once

#include "losses/divergence/terms.h"
#include "tiles/argmax.h"

namespace fused_xent::FUSED_XENT_TARGET {

// The row's gradient is gain (u - sum_of_u e).
template <class T>
struct CentredResult {
  bool is_exact;
  T loss, sum_of_u, gain, inverse_total;
};

// One class of the Jensen-Shannon divergence with a single logarithm. The side `major` has the
// larger share of the mixture m, and r = log(minor / major).
template <class T>
class MixtureTerms {
 public:
  explicit MixtureTerms(double minor_share) : minor_(T(minor_share)), major_(T(1 - minor_share)) {
    // These are Taylor coefficients in r. The slope of log(m / major) is a logistic curve, and that
    // of the term is minor_share exp(r) log(minor / m).
    double logistic[kTerms] = {minor_share}, log_ratio[kTerms + 1] = {};
    for (int n = 0; n < kTerms; ++n) {
      double square = 0;
      for (int i = 0; i <= n; ++i) square += logistic[i] * logistic[n - i];
      if (n + 1 < kTerms) logistic[n + 1] = (logistic[n] - square) / (n + 1);
      log_ratio[n + 1] = ((n == 0) - logistic[n]) / (n + 1);
      double slope = 0, factorial = 1;
      for (int i = 0; i <= n; factorial *= ++i) slope += log_ratio[n + 1 - i] / factorial;
      series_[n] = T(minor_share * slope / (n + 2));
    }
  }

  // Returns the class's term and its u, each over the student's probability.
  template <bool kStudentIsMajor, class V>
  FX_INLINE Pair<V> over_student(V r) const {
    const Excess<V> exp = exp_and_excess(r);
    const V of_major = log1p(exp.minus_1 * minor_) * -major_;
    const V of_minor = fma(of_major, minor_ / major_, r * minor_);
    const V square = r * r;
    const V term = select(square < T(kSeriesBelow * kSeriesBelow), square * polynomial(r, series_),
                          fma(exp.whole, of_minor, of_major));
    return kStudentIsMajor ? pair(term, of_major) : pair(term / exp.whole, of_minor);
  }

 private:
  static constexpr double kSeriesBelow = 0.7;
  static constexpr int kTerms = sizeof(T) == 4 ? 8 : 19;
  T minor_, major_, series_[kTerms];
};

template <class T>
class CentredDivergence {
  // The rounding of d is the relative error of exp(d), so d must stay below this. The gradient of
  // KL(student | teacher) holds no exp(d), and allows twice as much.
  static constexpr T kWidest = 32;
  // The gradient cancels by about the variance of d over the divergence, which is 2 near the base.
  static constexpr T kMostCancelling = 8;
  static constexpr T kInverseEpsilon = T(std::uint64_t{1} << Format<T>::kMantissa);

 public:
  explicit CentredDivergence(const Plan<T>& plan)
      : plan_(plan),
        span_{plan.problem.classes},
        teacher_share_(plan.problem.divergence->teacher_share),
        student_share_(plan.problem.divergence->student_share),
        mixture_(__builtin_fmin(teacher_share_, student_share_)) {}

  // Leaves the base's exponentials in `e`, and the gradient's terms in `u`.
  CentredResult<T> run(const T* student, const T* teacher, T* e, T* u, const Stream (&ahead)[3],
                       Index row) const {
    const bool is_forward = teacher_share_ == 0, is_reverse = student_share_ == 0;
    const Pair<T> first = is_forward ? subtract(teacher, student, e, u, ahead[0], row)
                                     : subtract(student, teacher, e, u, ahead[0], row);
    const T inverse = 1 / first.first, mean = first.second * inverse;
    if (mean != mean) return {};  // The row has a NaN, or a class that only one side masks.
    const Moments sums = is_forward   ? centre<kForward>(mean, e, u, ahead[1], ahead[2], row)
                         : is_reverse ? centre<kReverse>(mean, e, u, ahead[1], ahead[2], row)
                                      : centre<kMixed>(mean, e, u, ahead[1], ahead[2], row);
    const T loss = log1p_of(sums.excess * inverse), sum_of_u = sums.sum_of_u * inverse;
    const T widest = static_cast<T>(__builtin_sqrt(sums.largest_square));
    if (!(sums.variance * inverse <= kMostCancelling * loss)) return {};
    if (widest > (is_reverse ? 2 : 1) * kWidest) return {};
    // Classes that underflow on the base's side can have this much probability on the other.
    const T unseen = kTiny<T> * span_.classes * exp_and_excess(Vec<T>(widest)).whole.part[0][0];
    if (widest > 1 && unseen * kInverseEpsilon > loss) return {};
    if (is_forward) return {true, loss, sum_of_u, inverse / (1 + sum_of_u), inverse};
    if (is_reverse) return {true, loss, sum_of_u, -inverse, inverse};
    const Pair<T> mixed = student_share_ >= teacher_share_ ? mix<true>(log1p_of(sum_of_u), e, u)
                                                           : mix<false>(log1p_of(sum_of_u), e, u);
    return {true, mixed.first * inverse, mixed.second * inverse, inverse, inverse};
  }

 private:
  enum Form { kForward, kReverse, kMixed };
  struct Moments {
    T excess, sum_of_u, variance, largest_square;
  };

  static T log1p_of(T x) { return log1p(Vec<T>(x)).part[0][0]; }

  // Stores d, less its value at the base's top class. Returns the sums of e and of e d.
  FX_PASS Pair<T> subtract(const T* base, const T* other, T* e, T* d, const Stream ahead,
                           Index row) const {
    const Exp<T> exp = plan_.exp;
    const Index top_class = find_top(span_, base);
    const Vec<T> top = base[top_class];
    const Pair<Vec<T>> offset = exact_difference(Vec<T>(other[top_class]), top);
    const T top_logit = base[top_class], high = offset.first.part[0][0],
            low = offset.second.part[0][0];
    return span_.long_sum([&](auto at) FX_LAMBDA {
      at.prefetch(ahead, row);
      const auto b = at.load(base), o = at.load(other), own_e = exp(b - top_logit);
      const auto whole = finite_difference(o, b);
      const auto own_d =
          select(max(b, o) == -kInfinity<T>, 0, (whole.first - high) + (whole.second - low));
      at.store(e, own_e, base), at.store(d, own_d, base);
      return pair(own_e, own_e * own_d);
    });
  }

  // Replaces d by u, or by its centred value for `mix`.
  template <Form kForm>
  FX_PASS Moments centre(T mean, const T* e, T* d, const Stream ahead, const Stream out,
                         Index row) const {
    const T per_logit = plan_.inverse_temperature, minus_mean = -mean * per_logit;
    Vec<T> variance = 0, largest = 0;
    const Pair<T> sums = span_.long_sum([&](auto at) FX_LAMBDA {
      at.prefetch(ahead, row), at.prefetch(out, row);
      const auto x = fma(at.load(d), per_logit, minus_mean), own_e = at.load(e), square = x * x;
      variance = variance + at.fold(own_e * square);
      largest = max(largest, at.fold_max(square));
      const auto exp = exp_and_excess(x);
      const auto u = own_e * (kForm == kReverse ? x : exp.minus_1);
      at.store(d, kForm == kMixed ? x : u, d);
      return pair(own_e * exp.excess, u);
    });
    return {sums.first, sums.second, fold_lanes(variance, Add{}), fold_lanes(largest, Max{})};
  }

  // Replaces d by u. Returns the sums of the terms and of u.
  template <bool kStudentIsMajor>
  FX_PASS Pair<T> mix(T shift, const T* e, T* d) const {
    const MixtureTerms<T> terms = mixture_;
    return span_.long_sum([&](auto at) FX_LAMBDA {
      const auto r = kStudentIsMajor ? at.load(d) - shift : shift - at.load(d);
      const auto own = terms.template over_student<kStudentIsMajor>(r);
      const auto u = at.load(e) * own.second;
      at.store(d, u, d);
      return pair(at.load(e) * own.first, u);
    });
  }

  const Plan<T>& plan_;
  const RowSpan<T> span_;
  const double teacher_share_, student_share_;
  const MixtureTerms<T> mixture_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
