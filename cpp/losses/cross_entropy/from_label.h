// Measuring with the label's logit as the reference, which needs no pass for the maximum. The label
// stays out of the total, so the loss is log1p of that, and a confident row is exact.
//
// A row whose maximum is out of its label's reach takes that maximum instead. A small total proves
// that it is within reach, so the maxima are found only after a large one, or when asked for
// `first`. The bits are the same either way.
#pragma once

#include "losses/cross_entropy/measure.h"

namespace fused_xent::FUSED_XENT_TARGET {

// Replaces each maximum by the label's logit if that is within reach. Returns whether all were.
template <class T, class Span>
FX_PASS bool prefer_labels(const Tile<T, Span>& tile, const Int<T>* labels, const T* label_logits,
                           T reach, T* references) {
  using Value = typename Span::Value;
  Value missed = 0;
  for (const Index r : tile.rows) {
    const Value top = Span::per_row(references + r), own = Span::per_row(label_logits + r);
    const auto is_near = reach >= top - own;
    Span::put(references + r, select(is_near, own, top));
    missed = missed + select(is_near | (Span::per_row(labels + r) < 0), Value(0), Value(1));
  }
  return add_lanes(missed) == 0;
}

// Whether the totals of the rows that count prove that their labels are within reach.
template <class T, Index kRows>
FX_INLINE bool are_small(const T (&totals)[kRows], const RowSet<T>& rows) {
  constexpr T kSmall = 4e15;  // about exp(kLabelReach - 1)
  if constexpr (kRows == 1) return totals[0] < kSmall;
  using V = PerRowVector<T>;
  V all = 0;
  for (Index r = 0; r < rows.padded_rows; r += V::kLanes)
    all = all + select(V::Mask::load(rows.label + r) >= 0, V::load(totals + r), 0);
  return add_lanes(all) < kSmall;
}

// Leaves e in the tile's exps, and returns whether any label was out of reach. `reload` restores
// the tile's logits for a second try. A block of a long row brings its label's logit in `sums`.
template <class T, class Span, Index kRows, class Reload>
FX_INLINE bool measure_from_label(const Plan<T>& plan, const Tile<T, Span>& tile,
                                  const Streams& streams, const RowSet<T>& rows,
                                  Sums<T, kRows>& sums, bool first, Reload reload) {
  const bool has_even_mass = plan.share != 0 && !plan.weights;
  const bool sums_masses = plan.has_mass && !has_even_mass;
  const auto measure = [&](T* picked) {
    const LabelsApart<T> labels{rows.label, picked};
    if (sums_masses)
      sum_masses(plan, tile, streams.probabilities, sums.reference, sums.mass, sums.gap);
    if (!has_even_mass) return exponentiate<Also::nothing>(plan, tile, streams, labels, sums);
    for (const Index r : tile.rows) Span::put(sums.mass + r, plan.share * tile.span.classes);
    exponentiate<Also::gap>(plan, tile, streams, labels, sums);
  };
  // A short row has been fetched by the time that its turn comes. Picking it earlier would wait for
  // memory.
  const bool picks_late = !first && !sums_masses && !Span::kIsAcross && kRows > 1 &&
                          tile.span.classes * sizeof(T) <= Stream::kNear / 2;
  if (kRows > 1 && !picks_late) pick_label_logits(tile, rows.label, sums.label_logit);
  if (!first) {
    if (!picks_late) {
      for (const Index r : tile.rows)
        Span::put(sums.reference + r, Span::per_row(sums.label_logit + r));
    }
    measure(picks_late ? sums.label_logit : nullptr);
    if (are_small(sums.total, rows)) return false;
    reload();
  }
  find_maxima(tile, sums.reference);
  const bool all_near =
      prefer_labels(tile, rows.label, sums.label_logit, plan.reach, sums.reference);
  measure(nullptr);
  return !all_near;
}

}  // namespace fused_xent::FUSED_XENT_TARGET
