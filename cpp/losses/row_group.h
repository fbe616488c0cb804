// What every loss does once per row, for a group of rows at a time so that it is vectorised too.
#pragma once

#include "losses/labels.h"
#include "losses/tile.h"
#include "tiles/lane_span.h"

namespace fused_xent::FUSED_XENT_TARGET {

// No exponential below a maximum has this value.
constexpr int kNoClass = 2;
// Below this total only one class has e = 1. Above it, total - 1 cancels next to nothing.
constexpr double kLoneTop = 1.95;

// Enough registers to hide some latency, and not so many lanes that a group of one row wastes much.
template <class T>
using PerRowVector = Vec<T, kRegisterBytes == 64 ? 2 : 4>;

// Gives the lanes that no pass will write a value. Clearing whole columns would slow a tiny call.
template <class... T>
FX_INLINE void clear_rows(Index rows, T*... columns) {
  for (Index r = 0; r < rows; r += 32) (__builtin_memset(columns + r, 0, 32 * sizeof(T)), ...);
}

template <class T>
class RowGroup : public RowSet<T> {
 public:
  using V = PerRowVector<T>;
  using PerRow = T[kMaxGroup];
  using RowSet<T>::first, RowSet<T>::rows, RowSet<T>::padded_rows, RowSet<T>::label,
      RowSet<T>::all_count;

  explicit RowGroup(const Plan<T>& plan) : plan_(plan), problem_(plan.problem) {}

  // Reads the labels and row weights, and lists the spans of `kSpanRows` rows in which any counts.
  template <Index kSpanRows>
  SpanList open(Index first_row, Index n) {
    first = first_row, rows = n, padded_rows = round_up(n, greater(kSpanRows, V::kLanes));
    for (Index r = n / V::kLanes * V::kLanes; r < padded_rows; r += V::kLanes)
      typename V::Mask(kNotCounted).store(label + r);
    all_count = read_labels(problem_, first, n, label);
    if (problem_.row_weight.data) {
      read_row_weights(problem_, first, n, weight_);
      for (Index r = n; r < padded_rows; ++r) weight_[r] = 0;
      for (Index r = 0; r < n; ++r) label[r] = weight_[r] == 0 ? kNotCounted : label[r];
      for (Index r = 0; r < n; ++r) weight_[r] = label[r] < 0 ? 0 : weight_[r];
      Int<T> signs = 0;
      for (Index r = 0; r < n; ++r) signs |= label[r];
      all_count = signs >= 0;
    }
    scale_rows(plan_.gradient_scale, scale);
    Index count = 0;
    if (all_count) {
      count = divide_up(n, kSpanRows);
      for (int i = 0; i < count; ++i) spans_[i] = i * kSpanRows;
    } else {
      for (Index r = 0; r < n; r += kSpanRows) {
        Int<T> all_negative = -1;
        for (Index i = 0; i < kSpanRows; ++i) all_negative &= label[r + i];
        spans_[count] = static_cast<int>(r);
        count += all_negative >= 0;
      }
    }
    return {spans_, count};
  }

  // Writes the rows' losses, which it is given before their weights, and returns their sum.
  double emit_losses(PerRow& losses) const {
    const Index n = padded_rows;
    for (Index r = all_count ? rows / V::kLanes * V::kLanes : 0; r < n; r += V::kLanes)
      if_counted(r, V::load(losses + r)).store(losses + r);
    const bool has_row_weight = problem_.row_weight.data;
    const double unit = plan_.class_weights.unit;
    if (!has_row_weight && (unit == 1 || !problem_.row_loss)) return unit * emit_weighted(losses);
    double weighted[kMaxGroup];
    for (Index r = 0; r < n; ++r)
      weighted[r] = losses[r] * unit * (has_row_weight ? weight_[r] : 1);
    return emit_weighted(weighted);
  }

  alignas(64) PerRow scale;  // of the gradient

 protected:
  void scale_rows(double by, T* scales) const {
    const Index n = padded_rows;
    if (problem_.row_weight.data) {
      for (Index r = 0; r < n; ++r) scales[r] = static_cast<T>(weight_[r] * by);
    } else {
      for (Index r = 0; r < n; r += V::kLanes) V(static_cast<T>(by)).store(scales + r);
    }
  }

  FX_INLINE V if_counted(Index r, V x) const { return select(V::Mask::load(label + r) >= 0, x, 0); }

  template <class From>
  void write_column(const From* values, void* column) const {
    const Type type = problem_.logits.type == Type::float64 ? Type::float64 : Type::float32;
    store(values, rows, type, advance(column, type, first), 1);
  }

  const Plan<T>& plan_;
  const StagedProblem& problem_;

 private:
  template <class From>
  double emit_weighted(const From* losses) const {
    if (problem_.row_loss) write_column(losses, problem_.row_loss);
    if (problem_.reduction == Reduction::none) return 0;
    // Independent sums, so that the loop vectorises.
    using Wide = Vec<double, V::kLanes / kWidth<T>>;
    double totals[Wide::kLanes] = {};
    for (Index r = 0; r < padded_rows; r += Wide::kLanes) {
      for (int i = 0; i < Wide::kLanes; ++i) totals[i] += losses[r + i];
    }
    return add_lanes(Wide::load(totals));
  }

  alignas(64) int spans_[kMaxGroup];
  double weight_[kMaxGroup];
};

}  // namespace fused_xent::FUSED_XENT_TARGET
