// The entropy of rows of weights, which need not sum to 1. A negative weight makes its row NaN.
#pragma once

#include "losses/row_group.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T, class Mover>
class EntropyKernel {
  using Span = typename Mover::Span;
  using V = typename RowGroup<T>::V;

 public:
  static Index group_rows(const Plan<T>& plan) { return Mover::group_rows(plan.problem); }

  static Index scratch_size(const Plan<T>& plan, Index rows, int /*threads*/) {
    return rows * plan.problem.classes + Mover::staging_size(plan.problem.classes, rows);
  }

  EntropyKernel(const Plan<T>& plan, Index rows, T* scratch, int /*threads*/)
      : problem_(plan.problem),
        group_(plan),
        scratch_(scratch),
        mover_(group_, problem_.classes, rows, scratch + rows * problem_.classes) {
    clear_rows(rows, rests_, terms_);
  }

  // Relative to the largest weight no sum overflows, and without that weight none loses the rest.
  double run(Index first, Index n) {
    const SpanList rows = group_.template open<Span::kRows>(first, n);
    const Plane<const T> weights = mover_.gather(problem_.logits, scratch_);
    const Stream ahead = mover_.look_ahead(problem_.logits);
    const Span span = mover_.span;
    for (const Index r : rows) {
      const auto p = weights[r];
      const auto top = span.largest(p);
      const auto tops = span.long_sum([&](auto at) FX_LAMBDA {
        using Part = typename decltype(at)::V;
        return pair(select(at.load(p) == top, 1, select(at.load(p) < 0, kNaN<T>, Part(0))));
      });
      const auto others = span.long_sum([&](auto at) FX_LAMBDA {
        at.prefetch(ahead, r);
        const auto ratio = at.load(p) / top;
        const Logarithm log(ratio);
        return pair(select(ratio == 1, 0, ratio), ratio * log.value());
      });
      Span::put(rests_ + r, select(top > 0, (tops.first - 1) + others.first, kNaN<T>));
      Span::put(terms_ + r, others.second);
    }
    for (Index r = 0; r < group_.padded_rows; r += V::kLanes) {
      const V rest = V::load(rests_ + r);
      (log1p(rest) - V::load(terms_ + r) / (rest + 1)).store(terms_ + r);
    }
    return group_.emit_losses(terms_);
  }

 private:
  const StagedProblem& problem_;
  RowGroup<T> group_;
  T* const scratch_;
  const Mover mover_;
  alignas(64) typename RowGroup<T>::PerRow rests_, terms_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
