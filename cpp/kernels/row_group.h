// The work that is done once per row, for a group of rows at a time so that it is vectorised too.
#pragma once

#include "kernels/labels.h"
#include "kernels/measure.h"

namespace fused_xent::FUSED_XENT_TARGET {

constexpr Index kMaxGroup = 256;
// No exponential has this value.
constexpr int kNoClass = 2;

template <class T>
class RowGroup {
 public:
  using V = typename LaneSpan<T>::Value;
  using PerRow = T[kMaxGroup];

  explicit RowGroup(const Plan<T>& plan) : plan_(plan), problem_(plan.problem) {}

  // Reads the labels and row weights. Rows beyond `n`, up to a whole vector, do not count.
  void open(Index first_row, Index n) {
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
  }

  // Records the sums of one row, or of a vector of rows.
  template <class Value>
  FX_INLINE void record(Index r, const Sums<Value>& sums) {
    write(top + r, sums.max), write(rest_ + r, sums.rest);
    if (plan_.has_mass) write(mass_ + r, sums.mass), write(gap_ + r, sums.gap);
    if (plan_.has_probabilities)
      write(low_mass_ + r, sums.low_mass), write(top_mass_ + r, sums.top_mass);
    if (problem_.entropy) write(spread_ + r, sums.spread);
  }

  // Turns the recorded sums into the coefficients below, and writes the per-row results.
  // Returns the sum of the rows' losses.
  double finish() {
    for (Index r = 0; r < padded_rows; r += V::kLanes) {
      // A NaN or +inf has made `rest` NaN. It is -1 in a row of -inf.
      const V rest = select(V::load(rest_ + r) >= 0, V::load(rest_ + r), kNaN<T>);
      rest.store(rest_ + r);
      log1p(rest).store(log_total + r);
      (1 / (rest + 1)).store(to_p + r);
    }
    if (problem_.logsumexp) emit(problem_.logsumexp, [&](Index r) { return logsumexp(r); });
    if (problem_.entropy) {
      emit(problem_.entropy, [&](Index r) {
        const V mean_gap = V::load(spread_ + r) * V::load(to_p + r);
        return fma(mean_gap, plan_.inverse_temperature, V::load(log_total + r));
      });
    }
    if (!plan_.has_loss) {
      copy_strided(to_p, 1, padded_rows, factor, 1);
      return 0;
    }
    const bool plain =
        !plan_.has_mass && !plan_.weights && plan_.z_loss == 0 && !problem_.hessian.data;
    plain ? find_losses<true>() : find_losses<false>();
    return emit_losses();
  }

  Index first, rows, padded_rows;
  alignas(64) Int<T> label[kMaxGroup];  // negative if the row does not count
  PerRow label_logit;                   // for the kernel to fill in, with record()
  PerRow top, log_total, to_p;
  PerRow factor, scale, pivot_at, pivot;    // see write_gradient
  PerRow top_rest, curvature, z_curvature;  // see write_hessian

 private:
  void scale_rows(double by, T* scales) const {
    if (problem_.row_weight.data) {
      for (Index r = 0; r < padded_rows; ++r) scales[r] = static_cast<T>(weight_[r] * by);
    } else {
      for (Index r = 0; r < padded_rows; r += V::kLanes) V(static_cast<T>(by)).store(scales + r);
    }
  }

  FX_INLINE V logsumexp(Index r) const {
    return fma(V::load(top + r), plan_.inverse_temperature, V::load(log_total + r));
  }

  FX_INLINE V if_counted(Index r, V x) const { return select(V::Mask::load(label + r) >= 0, x, 0); }

  template <class Compute>
  void emit(void* column, Compute compute) const {
    PerRow values;
    for (Index r = 0; r < padded_rows; r += V::kLanes) if_counted(r, compute(r)).store(values + r);
    write_column(values, column);
  }

  // The pivot is the class whose gradient could cancel: the label, or else the top class. Its
  // gradient is formed from the mass and the exponentials of the other classes.
  template <bool kPlain>
  void find_losses() {
    const Exp<T> exp = plan_.exp;
    if (!kPlain && problem_.hessian.data) scale_rows(plan_.hessian_scale, curvature);
    for (Index r = 0; r < padded_rows; r += V::kLanes) {
      const V rest = V::load(rest_ + r), log_sum = V::load(log_total + r);
      V mass = 1, gap, pivot_mass = 1, other_mass = 0, pivot_exp = 1;
      if (kPlain || plan_.has_labels) {
        const V shifted = V::load(label_logit + r) - V::load(top + r);
        pivot_exp = exp(shifted), gap = -shifted;
        if constexpr (!kPlain) {
          const V weight = plan_.weights ? V::load(label_weight_ + r) : V(1);
          mass = pivot_mass = weight * plan_.keep;
          gap = select(mass == 0, 0, mass * gap);
          if (plan_.has_mass) {
            const V smoothed = weight * plan_.share;
            pivot_mass = pivot_mass + smoothed, other_mass = V::load(mass_ + r) - smoothed;
            mass = mass + V::load(mass_ + r), gap = gap + V::load(gap_ + r);
          }
        }
      } else {
        mass = V::load(mass_ + r), gap = V::load(gap_ + r);
        pivot_mass = V::load(top_mass_ + r), other_mass = V::load(low_mass_ + r);
        select(rest < T(kLoneTop - 1.05), 1, V(kNoClass)).store(pivot_at + r);
      }

      V loss = fma(gap, plan_.inverse_temperature, kPlain ? log_sum : mass * log_sum);
      if (!kPlain && plan_.z_loss != 0) {
        const V lse = logsumexp(r), pull = lse * plan_.z_loss;
        loss = fma(pull, lse, loss);
        mass = fma(pull, 2, mass), other_mass = fma(pull, 2, other_mass);
      }
      if_counted(r, loss).store(loss_ + r);

      const V unit = V::load(scale + r) * V::load(to_p + r), other_exps = rest + (1 - pivot_exp);
      (kPlain ? unit : unit * mass).store(factor + r);
      const V push = kPlain ? -other_exps : other_mass * pivot_exp - pivot_mass * other_exps;
      (unit * push).store(pivot + r);
      if (!kPlain && problem_.hessian.data) {
        (rest * V::load(to_p + r)).store(top_rest + r);
        (V::load(curvature + r) * (2 * plan_.z_loss)).store(z_curvature + r);
        (V::load(curvature + r) * mass).store(curvature + r);
      }
    }
  }

  double emit_losses() {
    double losses[kMaxGroup];
    if (problem_.row_weight.data) {
      for (Index r = 0; r < padded_rows; ++r) losses[r] = loss_[r] * weight_[r];
    } else {
      for (Index r = 0; r < padded_rows; ++r) losses[r] = loss_[r];
    }
    if (problem_.row_loss) write_column(losses, problem_.row_loss);
    if (problem_.reduction == Reduction::none) return 0;
    Vec<double, 2> total = 0;
    for (Index r = 0; r < padded_rows; r += total.kLanes) total = total + total.load(losses + r);
    return fold_lanes(fold_parts(total, Add{}), Add{});
  }

  template <class From>
  void write_column(const From* values, void* column) const {
    const Type type = problem_.logits.type == Type::float64 ? Type::float64 : Type::float32;
    store(values, rows, type, advance(column, type, first), 1);
  }

  alignas(64) PerRow rest_, mass_, gap_, spread_, low_mass_, top_mass_, label_weight_, loss_;
  double weight_[kMaxGroup];
  const Plan<T>& plan_;
  const Problem& problem_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
