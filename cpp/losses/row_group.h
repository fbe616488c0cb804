// The work that is done once per row, for a group of rows at a time so that it is vectorised too.
#pragma once

#include "losses/cross_entropy/measure.h"
#include "losses/labels.h"

namespace fused_xent::FUSED_XENT_TARGET {

constexpr Index kMaxGroup = 256;
// Leaves room in the first-level cache for the logits and the output beside a tile.
constexpr Index kTileBytes = 8192;
// No exponential has this value.
constexpr int kNoClass = 2;

template <class T>
class RowGroup {
 public:
  using V = typename LaneSpan<T>::Value;
  using PerRow = T[kMaxGroup];

  explicit RowGroup(const Plan<T>& plan) : plan_(plan), problem_(plan.problem) {}

  // Reads the labels and row weights, and lists the spans of `kSpanRows` rows in which any counts.
  // Rows beyond `n`, up to a whole vector, do not count.
  template <Index kSpanRows>
  SpanList open(Index first_row, Index n) {
    first = first_row, rows = n, padded_rows = round_up(n, V::kLanes);
    read_labels(problem_, first, n, label);
    for (Index r = n; r < padded_rows; ++r) label[r] = kNotCounted;
    if (problem_.row_weight.data) {
      read_row_weights(problem_, first, n, weight_);
      for (Index r = n; r < padded_rows; ++r) weight_[r] = 0;
      for (Index r = 0; r < n; ++r) label[r] = weight_[r] == 0 ? kNotCounted : label[r];
      for (Index r = 0; r < n; ++r) weight_[r] = label[r] < 0 ? 0 : weight_[r];
    }
    scale_rows(plan_.gradient_scale, scale);
    if (plan_.weights && plan_.has_labels) {
      for (Index r = 0; r < padded_rows; ++r)
        label_weight_[r] = plan_.weights[greater(label[r], 0)];
    }
    Int<T> signs = 0;
    for (Index r = 0; r < n; ++r) signs |= label[r];
    all_count = signs >= 0;
    if (problem_.statistics) load_statistics();
    Index count = 0;
    for (Index r = 0; r < n; r += kSpanRows) {
      Int<T> all_negative = all_count ? 0 : -1;
      for (Index i = 0; !all_count && i < kSpanRows; ++i) all_negative &= label[r + i];
      spans_[count] = static_cast<int>(r);
      count += all_negative >= 0;
    }
    return {spans_, count};
  }

  FX_INLINE bool counts(Index r) const { return label[r] >= 0; }

  // Turns the sums into the coefficients below, and writes the per-row results.
  // Returns the sum of the rows' losses.
  double finish() {
    if (problem_.measured) {
      store_statistics();
      return 0;
    }
    for (Index r = 0; r < padded_rows; r += V::kLanes) {
      // A NaN or +inf has made `rest` NaN. It is -1 in a row of -inf.
      const V rest = select(V::load(sums.rest + r) >= 0, V::load(sums.rest + r), kNaN<T>);
      rest.store(sums.rest + r);
      log1p(rest).store(log_total + r);
      (1 / (rest + 1)).store(to_p + r);
    }
    if (problem_.logsumexp) emit(problem_.logsumexp, [&](Index r) { return logsumexp(r); });
    if (problem_.entropy) {
      emit(problem_.entropy, [&](Index r) {
        const V mean_gap = V::load(sums.spread + r) * V::load(to_p + r);
        return fma(mean_gap, plan_.inverse_temperature, V::load(log_total + r));
      });
    }
    if (!plan_.has_loss) {
      copy_strided(to_p, 1, padded_rows, factor, 1);
      return 0;
    }
    const bool plain = !plan_.has_mass && !plan_.weights && plan_.z_loss == 0 &&
                       problem_.focal_gamma == 0 && !problem_.hessian.data;
    plain ? find_losses<true>() : find_losses<false>();
    if (problem_.is_unscaled) {
      bool* const column = problem_.is_unscaled + first;
      for (Index r = 0, n = rows; r < n; ++r) column[r] = scale[r] == 1;
    }
    return emit_losses();
  }

  // In place of `finish`, for a kernel that has found the losses itself.
  double finish_with(const PerRow& losses) {
    for (Index r = 0; r < padded_rows; r += V::kLanes)
      if_counted(r, V::load(losses + r)).store(loss_ + r);
    return emit_losses();
  }

  Index first = 0, rows = 0, padded_rows = 0;
  bool all_count = false;
  alignas(64) Sums<T, kMaxGroup> sums{};  // this and the next are for the kernel to fill in
  PerRow label_logit{};
  Int<T> label[kMaxGroup];  // negative if the row does not count
  PerRow log_total, to_p;
  PerRow factor, scale, pivot_at, pivot;    // see write_gradient
  PerRow top_rest, curvature, z_curvature;  // see write_hessian

 private:
  // Outside the kernel, masses are not in the unit of the class weights.
  void store_statistics() const {
    const double unit = plan_.class_weights.unit;
    for (Index r = 0; r < rows; ++r) {
      problem_.measured[first + r] = !counts(r) ? Statistics{}
                                                : Statistics{sums.max[r],
                                                             sums.rest[r],
                                                             sums.mass[r] * unit,
                                                             sums.gap[r] * unit,
                                                             sums.low_mass[r] * unit,
                                                             sums.top_mass[r] * unit,
                                                             label_logit[r]};
    }
  }

  void load_statistics() {
    const double unit = plan_.class_weights.unit;
    for (Index r = 0; r < rows; ++r) {
      const Statistics& row = problem_.statistics[first + r];
      sums.max[r] = row.max, sums.rest[r] = row.rest, label_logit[r] = row.label_logit;
      sums.mass[r] = row.mass / unit, sums.gap[r] = row.gap / unit;
      sums.low_mass[r] = row.low_mass / unit, sums.top_mass[r] = row.top_mass / unit;
    }
  }

  void scale_rows(double by, T* scales) const {
    if (problem_.row_weight.data) {
      for (Index r = 0; r < padded_rows; ++r) scales[r] = static_cast<T>(weight_[r] * by);
    } else {
      for (Index r = 0; r < padded_rows; r += V::kLanes) V(static_cast<T>(by)).store(scales + r);
    }
  }

  FX_INLINE V logsumexp(Index r) const {
    return fma(V::load(sums.max + r), plan_.inverse_temperature, V::load(log_total + r));
  }

  FX_INLINE V if_counted(Index r, V x) const { return select(V::Mask::load(label + r) >= 0, x, 0); }

  template <class Compute>
  void emit(void* column, Compute compute) const {
    PerRow values;
    for (Index r = 0; r < padded_rows; r += V::kLanes) if_counted(r, compute(r)).store(values + r);
    write_column(values, column);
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
  FX_INLINE void drop_scale_if_tiny(Index r, V gradient_at_pivot) {
    const T least = T(0x1p40) * (problem_.out.type == Type::float64 ? kTiny<T> : kTiny<float>);
    const V row_scale = V::load(scale + r), scaled = gradient_at_pivot * row_scale;
    const auto is_tiny = (scaled < least) & (scaled > -least) & (V::Mask::load(label + r) >= 0);
    select(is_tiny, 1, row_scale).store(scale + r);
  }

  // The pivot is the class whose gradient could cancel: the label, or else the top class. Its
  // gradient is formed from the mass and the exponentials of the other classes.
  template <bool kPlain>
  void find_losses() {
    const Exp<T> exp = plan_.exp;
    if (!kPlain && problem_.hessian.data) scale_rows(plan_.hessian_scale, curvature);
    for (Index r = 0; r < padded_rows; r += V::kLanes) {
      const V rest = V::load(sums.rest + r), log_sum = V::load(log_total + r);
      V mass = 1, gap, pivot_mass = 1, other_mass = 0, pivot_exp = 1;
      if (kPlain || plan_.has_labels) {
        const V shifted = V::load(label_logit + r) - V::load(sums.max + r);
        pivot_exp = exp(shifted), gap = -shifted;
        if constexpr (!kPlain) {
          const V weight = plan_.weights ? V::load(label_weight_ + r) : V(1);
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

      const V other_exps = rest + (1 - pivot_exp);
      V loss = fma(gap, plan_.inverse_temperature, kPlain ? log_sum : mass * log_sum);
      if (!kPlain && problem_.focal_gamma != 0) {
        // The odds are p / (1 - p) at the label. The gradient is that of a larger or smaller mass.
        const V odds = pivot_exp / max(V(kTiny<T>), other_exps);
        const V focal = focal_factor(odds), slope = select(odds == 0, 0, odds * loss);
        mass = pivot_mass = focal * fma(slope, static_cast<T>(problem_.focal_gamma), mass);
        loss = loss * focal;
      }
      if (!kPlain && plan_.z_loss != 0) {
        // In the gradient, the z-loss acts as a mass of 2 z_loss lse that lies on no class.
        const V lse = logsumexp(r), half_mass = lse * plan_.z_loss;
        loss = fma(half_mass, lse, loss);
        mass = fma(half_mass, 2, mass), other_mass = fma(half_mass, 2, other_mass);
      }
      if_counted(r, loss).store(loss_ + r);

      const V at_pivot = kPlain ? -other_exps : other_mass * pivot_exp - pivot_mass * other_exps;
      if (problem_.is_unscaled) drop_scale_if_tiny(r, at_pivot * V::load(to_p + r));
      const V unit = V::load(scale + r) * V::load(to_p + r);
      (kPlain ? unit : unit * mass).store(factor + r);
      (unit * at_pivot).store(pivot + r);
      if (!kPlain && problem_.hessian.data) {
        (rest * V::load(to_p + r)).store(top_rest + r);
        (V::load(curvature + r) * (2 * plan_.z_loss)).store(z_curvature + r);
        (V::load(curvature + r) * mass).store(curvature + r);
      }
    }
  }

  double emit_losses() {
    double weighted[kMaxGroup];
    const bool has_row_weight = problem_.row_weight.data;
    const double unit = plan_.class_weights.unit;
    if (!has_row_weight && unit == 1) return emit_losses(loss_);
    for (Index r = 0; r < padded_rows; ++r)
      weighted[r] = loss_[r] * unit * (has_row_weight ? weight_[r] : 1);
    return emit_losses(weighted);
  }

  template <class From>
  double emit_losses(const From* losses) const {
    if (problem_.row_loss) write_column(losses, problem_.row_loss);
    if (problem_.reduction == Reduction::none) return 0;
    // Independent sums, so that the loop vectorises.
    constexpr int kSums = V::kLanes;
    double totals[kSums] = {};
    for (Index r = 0; r < padded_rows; r += kSums) {
      for (int i = 0; i < kSums; ++i) totals[i] += losses[r + i];
    }
    Vec<double> total = 0;
    for (int i = 0; i < kSums; i += total.kLanes) total = total + total.load(totals + i);
    return fold_lanes(total, Add{});
  }

  template <class From>
  void write_column(const From* values, void* column) const {
    const Type type = problem_.logits.type == Type::float64 ? Type::float64 : Type::float32;
    store(values, rows, type, advance(column, type, first), 1);
  }

  alignas(64) PerRow label_weight_, loss_;
  int spans_[kMaxGroup];
  double weight_[kMaxGroup];
  const Plan<T>& plan_;
  const StagedProblem& problem_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
