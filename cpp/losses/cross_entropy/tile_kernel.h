// Rows that fit in a tile: a group of them is read, measured, finished and written while it stays
// in the first-level cache. The Mover decides whether vectors lie along the rows or across them.
#pragma once

#include "losses/cross_entropy/outputs.h"
#include "tiles/argmax.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T, class Mover>
class TileKernel {
  using Span = typename Mover::Span;

 public:
  static Index group_rows(const Problem& problem) { return Mover::group_rows(problem); }

  static Index scratch_size(const Plan<T>& plan, Index rows) {
    const Index planes = 1 + plan.has_probabilities + needs_side(plan.problem);
    return planes * plane_size(plan.problem, rows) +
           Mover::staging_size(plan.problem.classes, rows);
  }

  TileKernel(const Plan<T>& plan, Index rows, T* scratch, int /*threads*/)
      : plan_(plan),
        problem_(plan.problem),
        group_(plan),
        values_(scratch),
        probabilities_(values_ + plane_size(problem_, rows)),
        side_(probabilities_ + plan.has_probabilities * plane_size(problem_, rows)),
        mover_(group_, problem_.classes, rows,
               side_ + needs_side(problem_) * plane_size(problem_, rows)) {}

  // Returns the sum of the rows' losses.
  double run(Index first, Index n) {
    Tile<T, Span> tile{mover_.span, group_.template open<Span::kRows>(first, n),
                       problem_.first_class};
    if (problem_.statistics && !problem_.out.data) return group_.finish();
    tile.logits = mover_.gather(problem_.logits, values_);
    if (plan_.has_probabilities)
      tile.probabilities = mover_.gather(problem_.probabilities, probabilities_);
    tile.values = mover_.plane_for(problem_.out, values_);
    tile.side = mover_.plane_for(problem_.hessian, side_);

    if (problem_.prediction) predict(tile);
    if (problem_.softcap) apply_softcap(plan_.softcap, tile);
    if (plan_.has_labels && !problem_.statistics)
      pick_label_logits(tile, group_.label, group_.label_logit);
    const Plane<T> output = tile.values;
    if (problem_.output == Output::log_softmax) tile.values = tile.side;
    const Streams streams{mover_.look_ahead(problem_.logits), mover_.look_ahead(problem_.out),
                          mover_.look_ahead(problem_.probabilities)};
    measure(plan_, tile, streams, group_.sums);
    tile.values = output;
    const double loss = group_.finish();
    if (!problem_.out.data) return loss;

    write_outputs(plan_, tile, group_);
    if (plan_.zero_derivatives) tile.values = tile.side = {};
    mover_.scatter(tile.values, problem_.out);
    if (problem_.hessian.data) mover_.scatter(tile.side, problem_.hessian);
    return loss;
  }

 private:
  static Index plane_size(const Problem& problem, Index rows) {
    return round_up(rows * problem.classes, 16);
  }

  // The log-softmax needs its logits twice, so its exponentials go to the side.
  static bool needs_side(const Problem& problem) {
    return problem.softcap || problem.hessian.data || problem.output == Output::log_softmax;
  }

  void predict(const Tile<T, Span>& tile) const {
    T best[kMaxGroup];
    Int<T> classes[kMaxGroup];
    for (const Index r : tile.rows) find_best(tile.span, tile.logits[r], best + r, classes + r);
    for (Index r = 0; r < group_.rows; ++r)
      problem_.prediction[group_.first + r] = group_.counts(r) ? classes[r] : -1;
  }

  const Plan<T>& plan_;
  const StagedProblem& problem_;
  RowGroup<T> group_;
  T *const values_, *const probabilities_, *const side_;
  const Mover mover_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
