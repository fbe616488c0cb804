// Turns the sums of a group of rows into their losses and the coefficients of their derivatives.
#pragma once

#include "losses/cross_entropy/measure.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T>
class CrossEntropyRows : public RowGroup<T> {
  using Group = RowGroup<T>;
  using Group::plan_, Group::problem_;
  using typename Group::PerRow, typename Group::V;

 public:
  using Group::first, Group::rows, Group::padded_rows, Group::label, Group::scale, Group::counts;

  CrossEntropyRows(const Plan<T>& plan, Index most_rows) : Group(plan) {
    clear_rows(most_rows, sums.reference, sums.label_logit, sums.total, sums.rest, sums.mass,
               sums.gap, sums.spread, sums.low_mass, sums.top_mass);
  }

  template <Index kSpanRows>
  SpanList open(Index first_row, Index n) {
    const SpanList spans = Group::template open<kSpanRows>(first_row, n);
    if (problem_.statistics) load_statistics();
    return spans;
  }

  // Writes the per-row results, and returns the sum of the rows' losses.
  double finish() {
    if (problem_.measured) {
      store_statistics();
      return 0;
    }
    const bool plain = plan_.measures_from_label && !plan_.has_mass && plan_.z_loss == 0 &&
                       problem_.focal_gamma == 0 && !plan_.weights;
    // The bits are the same, and many short rows repay a wider vector.
    using Wide = typename LaneSpan<T>::Value;
    const bool is_wide = plain && padded_rows % Wide::kLanes == 0;
    is_wide ? finish_rows<true, Wide>() : finish_rows<false, V>();
    if (problem_.logsumexp) emit(problem_.logsumexp, [&](Index r) { return logsumexp(r); });
    if (problem_.entropy) {
      emit(problem_.entropy, [&](Index r) {
        const V mean_gap = V::load(sums.spread + r) * V::load(to_p + r);
        return fma(mean_gap, plan_.inverse_temperature, V::load(log_total + r));
      });
    }
    if (!plan_.has_loss) return 0;
    if (problem_.is_unscaled) {
      bool* const column = problem_.is_unscaled + first;
      const T unscaled = plan_.unscaled;
      for (Index r = 0, end = rows; r < end; ++r) column[r] = scale[r] == unscaled;
    }
    return this->emit_losses(loss_);
  }

  alignas(64) Sums<T, kMaxGroup> sums;  // for the kernel to fill in
  PerRow log_total, to_p;
  PerRow factor, pivot_at, pivot;  // see write_gradient
  PerRow early_factor;             // see scale_early
  bool has_early_factor = false;
  PerRow top_rest, curvature, z_curvature;  // see write_hessian

 private:
  // From the label a total can reach 10^25, and a smaller scale over that could underflow.
  static constexpr T kLeastScale = 0x1p-30;

  // Outside the kernel, masses are not in the unit of the class weights.
  void store_statistics() const {
    const double unit = plan_.class_weights.unit;
    for (Index r = 0; r < rows; ++r) {
      problem_.measured[first + r] =
          !counts(r) ? Statistics{} : Statistics{sums.reference[r],       sums.rest[r],
                                                 sums.mass[r] * unit,     sums.gap[r] * unit,
                                                 sums.low_mass[r] * unit, sums.top_mass[r] * unit,
                                                 sums.label_logit[r]};
    }
  }

  void load_statistics() {
    const double unit = plan_.class_weights.unit;
    for (Index r = 0; r < rows; ++r) {
      const Statistics& row = problem_.statistics[first + r];
      sums.reference[r] = row.max, sums.rest[r] = row.rest, sums.label_logit[r] = row.label_logit;
      sums.mass[r] = row.mass / unit, sums.gap[r] = row.gap / unit;
      sums.low_mass[r] = row.low_mass / unit, sums.top_mass[r] = row.top_mass / unit;
    }
  }

  FX_INLINE V logsumexp(Index r) const {
    return fma(V::load(sums.reference + r), plan_.inverse_temperature, V::load(log_total + r));
  }

  // When measuring from the label, its exponential is 1, NaN, or too small to matter.
  template <class V>
  FX_INLINE V label_exp(Index r) const {
    const V shifted = V::load(sums.label_logit + r) - V::load(sums.reference + r);
    return select(shifted < 0, 0, shifted + 1);
  }

  template <class Compute>
  void emit(void* column, Compute compute) const {
    PerRow values;
    for (Index r = 0; r < padded_rows; r += V::kLanes)
      this->if_counted(r, compute(r)).store(values + r);
    this->write_column(values, column);
  }

  // (1 + odds)^-gamma. In double, rounding the logarithm would use up the error bound.
  FX_INLINE V focal_factor(V odds) const {
    if constexpr (sizeof(T) == 4) return plan_.focal_exp(-log1p(odds));
    T lanes[V::kLanes];
    odds.store(lanes);
    for (Index i = 0; i < lesser(rows, V::kLanes); ++i)
      lanes[i] = __builtin_pow(1 + lanes[i], -problem_.focal_gamma);
    return V::load(lanes);
  }

  // A row's gradient is at least as large as at its pivot. If that is 2^40 times the smallest
  // normal number, all that 2^24 classes lose to flushing stays below one rounding of the row.
  template <class V>
  FX_INLINE void drop_scale_if_tiny(Index r, V gradient_at_pivot) {
    const T least = T(0x1p40) * (problem_.out.type == Type::float64 ? kTiny<T> : kTiny<float>);
    const V row_scale = V::load(scale + r), scaled = gradient_at_pivot * row_scale;
    const auto is_tiny = (scaled < least) & (scaled > -least) & (V::Mask::load(label + r) >= 0);
    select(is_tiny, plan_.unscaled, row_scale).store(scale + r);
  }

  // The pivot is the class whose gradient could cancel: the label, or else the top class. Its
  // gradient is formed from the mass and the exponentials of the other classes.
  template <bool kPlain, class V>
  void finish_rows() {
    const Exp<T> exp = plan_.exp;
    if (!kPlain && problem_.hessian.data) this->scale_rows(plan_.hessian_scale, curvature);
    const Index n = padded_rows;
    const bool from_label = kPlain || plan_.measures_from_label;
    const bool may_underflow = from_label && (plan_.weights || problem_.row_weight.data ||
                                              __builtin_fabs(plan_.gradient_scale) < kLeastScale);
    typename V::Mask any_tiny = 0;
    alignas(64) PerRow label_weight;
    if (!kPlain && plan_.weights && plan_.has_labels)
      weights_of(label, n, plan_.weights, problem_.all_classes(), label_weight);
    for (Index r = 0; r < n; r += V::kLanes) {
      V rest =
          from_label ? V::load(sums.total + r) + (label_exp<V>(r) - 1) : V::load(sums.rest + r);
      // A NaN or +inf has made `rest` NaN. It is -1 in a row of -inf.
      rest = select(rest >= 0, rest, kNaN<T>);
      const V inverse = 1 / (rest + 1), log_sum = log1p(rest);
      inverse.store(to_p + r);
      if constexpr (!kPlain) {
        log_sum.store(log_total + r);
        if (!plan_.has_loss) {
          inverse.store(factor + r);
          continue;
        }
      }

      V mass = 1, gap, pivot_mass = 1, other_mass = 0, pivot_exp = 1;
      if (kPlain || plan_.has_labels) {
        const V shifted = V::load(sums.label_logit + r) - V::load(sums.reference + r);
        // The focal loss magnifies even the exponential of a label that is out of reach.
        const bool is_plain_exp = kPlain || (from_label && problem_.focal_gamma == 0);
        pivot_exp = is_plain_exp ? label_exp<V>(r) : exp(shifted), gap = -shifted;
        if constexpr (!kPlain) {
          const V weight = plan_.weights ? V::load(label_weight + r) : V(1);
          mass = pivot_mass = weight * plan_.keep;
          gap = select(mass == 0, 0, mass * gap);
          if (plan_.has_mass) {
            const V smoothed = weight * plan_.share;
            pivot_mass = pivot_mass + smoothed, other_mass = V::load(sums.mass + r) - smoothed;
            if (plan_.weights) {
              const auto is_heaviest =
                  V::Mask::load(label + r) == static_cast<Int<T>>(plan_.class_weights.heaviest);
              other_mass = select(is_heaviest, plan_.class_weights.without_heaviest * plan_.share,
                                  other_mass);
            }
            mass = mass + V::load(sums.mass + r), gap = gap + V::load(sums.gap + r);
          }
        }
      } else {
        mass = V::load(sums.mass + r), gap = V::load(sums.gap + r);
        pivot_mass = V::load(sums.top_mass + r), other_mass = V::load(sums.low_mass + r);
        select(rest < T(kLoneTop - 1.05), 1, V(kNoClass)).store(pivot_at + r);
      }

      const V other_exps = from_label ? V::load(sums.total + r) : rest + (1 - pivot_exp);
      V loss = fma(gap, plan_.inverse_temperature, kPlain ? log_sum : mass * log_sum);
      if constexpr (!kPlain) {
        if (problem_.focal_gamma != 0) {
          // The odds are p / (1 - p) at the label. The gradient is that of another mass.
          const V odds = pivot_exp / max(V(kTiny<T>), other_exps);
          const V focal = focal_factor(odds), slope = select(odds == 0, 0, odds * loss);
          mass = pivot_mass = focal * fma(slope, static_cast<T>(problem_.focal_gamma), mass);
          loss = loss * focal;
        }
        if (plan_.z_loss != 0) {
          // In the gradient, the z-loss acts as a mass of 2 z_loss lse that lies on no class.
          const V lse = logsumexp(r), half_mass = lse * plan_.z_loss;
          loss = fma(half_mass, lse, loss);
          mass = fma(half_mass, 2, mass), other_mass = fma(half_mass, 2, other_mass);
        }
      }
      loss.store(loss_ + r);

      const V at_pivot =
          inverse * (kPlain ? 0 - other_exps : other_mass * pivot_exp - pivot_mass * other_exps);
      if (problem_.is_unscaled) drop_scale_if_tiny(r, at_pivot);
      const V row_scale = V::load(scale + r);
      const V of_p = kPlain ? row_scale : row_scale * mass;
      (of_p * inverse).store(factor + r);
      if (may_underflow) {
        const auto is_tiny = (of_p < kLeastScale) & (of_p > -kLeastScale) & (of_p != 0) &
                             (other_exps >= 1) & (V::Mask::load(label + r) >= 0);
        select(is_tiny, of_p, of_p * inverse).store(factor + r);
        select(is_tiny, inverse, 1).store(early_factor + r);
        any_tiny = any_tiny | is_tiny;
      }
      (row_scale * at_pivot).store(pivot + r);
      if (!kPlain && problem_.hessian.data) {
        (rest * inverse).store(top_rest + r);
        (V::load(curvature + r) * (2 * plan_.z_loss)).store(z_curvature + r);
        (V::load(curvature + r) * mass).store(curvature + r);
      }
    }
    has_early_factor = may_underflow && fold_lanes(fold_parts(any_tiny, Or{}), Or{});
  }

  PerRow loss_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
