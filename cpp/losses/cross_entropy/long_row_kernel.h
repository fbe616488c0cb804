// Rows too long for a tile, one at a time.
//
// A row is cut into blocks that fit the first-level cache. Each block is exponentiated against its
// own reference, so the logits are read from memory once; the second sweep scales the stored
// exponentials. Blocks are independent, so threads can share a row and get the same bits.
#pragma once

#include "losses/cross_entropy/from_label.h"
#include "losses/cross_entropy/from_top.h"
#include "losses/cross_entropy/outputs.h"
#include "tiles/argmax.h"
#include "tiles/row_mover.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T>
class LongRowKernel {
  using Span = RowSpan<T>;

  struct Measured {
    Sums<T, 1> sums;
    RowPart<T> part;
    T best;
    Int<T> best_class;
  };

 public:
  // The last block takes a remainder that is shorter than a register.
  static constexpr Index kLongestBlock = Span::kBlock + kWidth<T> - 1;

  static Index group_rows(const Plan<T>&) { return 1; }

  static Index scratch_size(const Plan<T>& plan, Index) {
    return block_space(plan.problem) + exp_space(plan) +
           (keeps_slopes(plan) ? plan.problem.classes : 0);
  }

  // `threads` share each row.
  LongRowKernel(const Plan<T>& plan, Index, T* scratch, int threads)
      : plan_(plan),
        problem_(plan.problem),
        block_count_(blocks_in(problem_)),
        threads_(threads),
        blocks_(reinterpret_cast<Measured*>(scratch)),
        exps_(scratch + block_space(problem_)),
        slopes_(exps_ + exp_space(plan)),
        group_(plan) {}

  // Returns the row's loss.
  double run(Index row, Index) {
    rows_ = group_.template open<1>(row, 1);
    if (group_.counts(0)) {
      if (plan_.has_labels && !problem_.statistics) group_.sums.label_logit[0] = label_logit();
      for_blocks([&](Index begin, Index end, int) {
        T top = kLowest<T>;
        bool met_far = met_far_;
        for (Index b = begin; b < end; ++b) {
          met_far |= measure_block(b, top, met_far);
          if (blocks_[b].sums.reference[0] > top) top = blocks_[b].sums.reference[0];
        }
      });
      if (!problem_.statistics) merge_blocks();
      met_far_ = group_.sums.reference[0] != group_.sums.label_logit[0];
    }
    if (problem_.prediction) problem_.prediction[row] = group_.counts(0) ? best_class() : -1;
    const double loss = group_.finish();
    if (!problem_.out.data) return loss;

    for_blocks([&](Index begin, Index end, int) {
      // Backwards, to begin with the exponentials that are still in cache.
      for (Index b = end; b-- > begin;) write_block(b);
    });
    return loss;
  }

 private:
  static Index blocks_in(const Problem& problem) {
    return divide_up(problem.classes - kWidth<T> + 1, Span::kBlock);
  }
  static bool keeps_slopes(const Plan<T>& plan) { return plan.keeps_exps && plan.problem.softcap; }
  static Index block_space(const Problem& problem) {
    return round_up(blocks_in(problem) * sizeof(Measured), 64) / sizeof(T);
  }
  // The exponentials wait in the output itself if it has the right type.
  static Index exp_space(const Plan<T>& plan) {
    return plan.keeps_exps && !has_native_rows<T>(plan.problem.out) ? plan.problem.classes : 0;
  }

  template <class Body>
  void for_blocks(const Body& body) const {
    parallel_for(block_count_, 4, 256, threads_, body);
  }

  FX_INLINE RowMover<T> mover_for(Index b) const {
    const Index begin = b * Span::kBlock;
    return {group_, b + 1 == block_count_ ? problem_.classes - begin : Span::kBlock, 1, nullptr,
            begin};
  }

  struct Buffers {
    alignas(64) T values[kLongestBlock + 1], exps[kLongestBlock + 1],
        probabilities[kLongestBlock + 1], side[kLongestBlock + 1];
  };

  // What must last from the first sweep to the second lies in the row's scratch.
  FX_INLINE Tile<T, Span> tile_for(Index b, const RowMover<T>& mover, Buffers& buffers) const {
    const Index begin = b * Span::kBlock;
    Tile<T, Span> tile{mover.span, rows_, problem_.first_class + begin};
    if (plan_.has_probabilities)
      tile.probabilities = mover.gather(problem_.probabilities, buffers.probabilities);
    tile.exps =
        plan_.keeps_exps ? mover.plane_for(problem_.out, exps_ + begin) : mover.plane(buffers.exps);
    tile.out = mover.plane_for(problem_.out, buffers.values);
    tile.side =
        mover.plane_for(problem_.hessian, keeps_slopes(plan_) ? slopes_ + begin : buffers.side);
    return tile;
  }

  // It is -inf if another shard has the label.
  T label_logit() const {
    const InputMatrix& logits = problem_.logits;
    const Index cls = group_.label[0] - problem_.first_class;
    if (cls < 0 || cls >= problem_.classes) return -kInfinity<T>;
    T x;
    load(logits.type,
         advance(row_start(logits, group_.first), logits.type, cls * logits.class_stride), 1, 1,
         &x);
    Vec<T> slope;
    return problem_.softcap ? plan_.softcap(Vec<T>(x), slope).part[0][0] : x;
  }

  // Returns whether the block lay out of the label's reach.
  bool measure_block(Index b, T top_so_far, bool expects_far) {
    Buffers buffers;
    Measured& block = blocks_[b] = {};
    block.sums.label_logit[0] = group_.sums.label_logit[0];
    if (problem_.statistics) block.sums.reference[0] = group_.sums.reference[0];
    const RowMover<T> mover = mover_for(b);
    Tile<T, Span> tile = tile_for(b, mover, buffers);
    tile.logits = mover.gather(problem_.logits, buffers.values);
    if (problem_.prediction) find_best(tile.span, tile.logits.data, &block.best, &block.best_class);
    if (problem_.softcap) apply_softcap(plan_.softcap, tile, mover.plane(buffers.values));
    const bool maxima_first = expects_far || tile.exps.data == tile.logits.data;
    const Streams streams(mover, problem_, plan_.streams && !maxima_first);
    if (plan_.measures_from_label)
      return measure_from_label(plan_, tile, streams, group_, block.sums, maxima_first, [] {});
    measure_from_top(plan_, tile, streams, block.sums, top_so_far);
    return false;
  }

  Index best_class() const {
    Index best = 0;
    for (Index b = 1; b < block_count_; ++b) {
      if (beats(blocks_[b].best, blocks_[best].best)) best = b;
    }
    return best * Span::kBlock + blocks_[best].best_class;
  }

  void merge_blocks() {
    Index top_block = 0;
    for (Index b = 1; b < block_count_; ++b) {
      if (blocks_[b].sums.reference[0] > blocks_[top_block].sums.reference[0]) top_block = b;
    }
    auto& row = group_.sums;
    row.reference[0] = blocks_[top_block].sums.reference[0];
    row.top_mass[0] = blocks_[top_block].sums.top_mass[0];
    CompensatedSum<double> whole, rest, mass, gap, spread, low_mass;
    for (Index b = 0; b < block_count_; ++b) {
      const Sums<T, 1>& sums = blocks_[b].sums;
      const T to_row = plan_.exp(Vec<T>(sums.reference[0] - row.reference[0])).part[0][0];
      blocks_[b].part = {to_row, b == top_block};
      const double below_top = static_cast<double>(row.reference[0]) - sums.reference[0],
                   total = sums.total[0];
      whole.add(total * to_row);
      rest.add(b == top_block ? sums.rest[0] : total * to_row);
      if (plan_.has_mass) {
        mass.add(sums.mass[0]);
        gap.add(sums.mass[0] == 0 ? sums.gap[0] : sums.gap[0] + sums.mass[0] * below_top);
        low_mass.add(b == top_block ? sums.low_mass[0] : sums.mass[0]);
      }
      if (problem_.entropy && to_row != 0)
        spread.add((sums.spread[0] + total * below_top) * to_row);
    }
    row.total[0] = static_cast<T>(whole.value());
    row.rest[0] = static_cast<T>(rest.value());
    row.mass[0] = static_cast<T>(mass.value());
    row.gap[0] = static_cast<T>(gap.value());
    row.spread[0] = static_cast<T>(spread.value());
    row.low_mass[0] = static_cast<T>(low_mass.value());
  }

  void write_block(Index b) const {
    Buffers buffers;
    const RowMover<T> mover = mover_for(b);
    Tile<T, Span> tile = tile_for(b, mover, buffers);
    if (!group_.counts(0) || plan_.zero_derivatives) {
      tile.out = tile.side = {};
    } else {
      if (!plan_.keeps_exps) tile.logits = mover.gather(problem_.logits, buffers.values);
      write_outputs(plan_, tile, group_, blocks_[b].part);
    }
    mover.scatter(tile.out, problem_.out);
    if (problem_.hessian.data) mover.scatter(tile.side, problem_.hessian);
  }

  const Plan<T>& plan_;
  const StagedProblem& problem_;
  const Index block_count_;
  const int threads_;
  Measured* const blocks_;
  T *const exps_, *const slopes_;
  SpanList rows_{};
  CrossEntropyRows<T> group_;
  bool met_far_ = false;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
