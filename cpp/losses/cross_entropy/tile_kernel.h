// Rows that fit in a tile: a group of them is read, measured, finished and written while it stays
// in the cache. The Mover decides whether vectors lie along the rows or across them.
#pragma once

#include "losses/cross_entropy/from_label.h"
#include "losses/cross_entropy/from_top.h"
#include "losses/cross_entropy/outputs.h"
#include "tiles/argmax.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T, class Mover>
class TileKernel {
  using Span = typename Mover::Span;

 public:
  static Index group_rows(const Plan<T>& plan) {
    return Mover::group_rows(plan.problem, plan.streams);
  }

  static Index scratch_size(const Plan<T>& plan, Index rows, int /*threads*/) {
    return planes(plan) * plane_size(plan.problem, rows) +
           Mover::staging_size(plan.problem.classes, rows);
  }

  TileKernel(const Plan<T>& plan, Index rows, T* scratch, int /*threads*/)
      : plan_(plan),
        problem_(plan.problem),
        group_(plan, rows),
        values_(scratch),
        probabilities_(values_ + plane_size(problem_, rows)),
        side_(probabilities_ + plan.has_probabilities * plane_size(problem_, rows)),
        mover_(group_, problem_.classes, rows,
               scratch + planes(plan) * plane_size(problem_, rows)) {}

  // Returns the sum of the rows' losses.
  double run(Index first, Index n) {
    Tile<T, Span> tile{mover_.span, group_.template open<Span::kRows>(first, n),
                       problem_.first_class};
    if (problem_.statistics && !problem_.out.data) return group_.finish();
    if (plan_.has_probabilities)
      tile.probabilities = mover_.gather(problem_.probabilities, probabilities_);
    tile.out = mover_.plane_for(problem_.out, values_, plan_.streams);
    tile.side = mover_.plane_for(problem_.hessian, side_);
    // The log-softmax needs its logits twice.
    tile.exps = problem_.output == Output::log_softmax ? tile.side : work(tile);

    read_logits(tile);
    const bool overwrites_logits =
        problem_.out.data == problem_.logits.data && tile.exps.data != values_;
    const bool maxima_first = met_far_ || overwrites_logits;
    const Streams streams(mover_, problem_, plan_.streams && !maxima_first);
    if (plan_.measures_from_label) {
      met_far_ = measure_from_label(plan_, tile, streams, group_, group_.sums, maxima_first,
                                    [&] { read_logits(tile); });
    } else if constexpr (!std::is_same_v<Span, BandSpan<T>>) {
      if (plan_.has_labels && !problem_.statistics)
        pick_label_logits(tile, group_.label, group_.sums.label_logit);
      measure_from_top(plan_, tile, streams, group_.sums);
    }
    const double loss = group_.finish();
    if (!problem_.out.data) return loss;

    write_outputs(plan_, mover_, tile, group_);
    if (plan_.zero_derivatives) tile.out = tile.side = {};
    mover_.scatter(tile.out, problem_.out);
    if (problem_.hessian.data) mover_.scatter(tile.side, problem_.hessian);
    return loss;
  }

 private:
  static Index plane_size(const Problem& problem, Index rows) {
    return round_up(rows * problem.classes, 16);
  }

  static Index planes(const Plan<T>& plan) {
    const Problem& problem = plan.problem;
    return 1 + plan.has_probabilities +
           (problem.softcap || problem.hessian.data || problem.output == Output::log_softmax);
  }

  // Where the logits become exponentials. Across rows, the output's classes are too far apart.
  // A band is too short to repay the maxima that overwriting the logits would need.
  FX_INLINE Plane<T> work(const Tile<T, Span>& tile) const {
    const bool is_in_place = problem_.out.data == problem_.logits.data;
    return Span::kIsAcross || (Span::kRows > 1 && is_in_place) ? mover_.plane(values_) : tile.out;
  }

  void read_logits(Tile<T, Span>& tile) const {
    tile.logits = mover_.gather(problem_.logits, values_, plan_.streams);
    if (problem_.prediction) predict(tile);
    if (problem_.softcap) apply_softcap(plan_.softcap, tile, work(tile));
  }

  void predict(const Tile<T, Span>& tile) const {
    T best[kMaxGroup];
    Int<T> classes[kMaxGroup];
    for (const Index r : tile.rows) find_best<T>(tile.span, tile.logits[r], best + r, classes + r);
    for (Index r = 0; r < group_.rows; ++r)
      problem_.prediction[group_.first + r] = group_.counts(r) ? classes[r] : -1;
  }

  const Plan<T>& plan_;
  const StagedProblem& problem_;
  CrossEntropyRows<T> group_;
  T *const values_, *const probabilities_, *const side_;
  const Mover mover_;
  bool met_far_ = false;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
