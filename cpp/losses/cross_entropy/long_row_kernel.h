// Rows too long for a tile, one at a time.
//
// A row is cut into blocks that fit the cache. Each block is exponentiated against its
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
  // Rows up to this width go whole. A streamed one needs blocks only for threads to share it.
  static Index widest_tile(const Plan<T>& plan) {
    return plan.streams ? 2 * kStreamedBlock - 1 : Span::kBlock + kWidth<T> - 1;
  }

  static Index group_rows(const Plan<T>&) { return 1; }

  static Index scratch_size(const Plan<T>& plan, Index, int threads) {
    return block_space(plan) + threads * kBuffers * buffer_size(plan) + exp_space(plan) +
           (keeps_slopes(plan) ? plan.problem.classes : 0);
  }

  // `threads` share each row.
  LongRowKernel(const Plan<T>& plan, Index, T* scratch, int threads)
      : plan_(plan),
        problem_(plan.problem),
        block_size_(block_size(plan)),
        block_count_(blocks_in(plan)),
        buffer_size_(buffer_size(plan)),
        threads_(threads),
        blocks_(reinterpret_cast<Measured*>(scratch)),
        buffers_(scratch + block_space(plan)),
        exps_(buffers_ + threads * kBuffers * buffer_size_),
        slopes_(exps_ + exp_space(plan)),
        group_(plan, 1) {}

  // Returns the row's loss.
  double run(Index row, Index) {
    rows_ = group_.template open<1>(row, 1);
    if (group_.counts(0)) {
      if (plan_.has_labels && !problem_.statistics) group_.sums.label_logit[0] = label_logit();
      for_blocks([&](Index begin, Index end, int slot) {
        T top = kLowest<T>;
        bool met_far = met_far_;
        for (Index b = begin; b < end; ++b) {
          met_far |= measure_block(b, slot, top, met_far);
          if (blocks_[b].sums.reference[0] > top) top = blocks_[b].sums.reference[0];
        }
      });
      if (!problem_.statistics) merge_blocks();
      met_far_ = group_.sums.reference[0] != group_.sums.label_logit[0];
    }
    if (problem_.prediction) problem_.prediction[row] = group_.counts(0) ? best_class() : -1;
    const double loss = group_.finish();
    if (!problem_.out.data) return loss;

    for_blocks([&](Index begin, Index end, int slot) {
      // Backwards, to begin with the exponentials that are still in cache.
      for (Index b = end; b-- > begin;) write_block(b, slot);
    });
    return loss;
  }

 private:
  static constexpr Index kStreamedBlock = 16384;
  // Each thread has these for one block.
  enum { kValues, kExps, kProbabilities, kSide, kBuffers };

  // Few large blocks are made even, so that the threads that share them are.
  static Index block_size(const Plan<T>& plan) {
    const Index classes = plan.problem.classes;
    if (!plan.streams) return Span::kBlock;
    return round_up(divide_up(classes, round_up(divide_up(classes, kStreamedBlock), 2)),
                    Span::kStep);
  }
  // The last block takes a remainder that is shorter than a register.
  static Index blocks_in(const Plan<T>& plan) {
    return divide_up(plan.problem.classes - kWidth<T> + 1, block_size(plan));
  }
  static Index buffer_size(const Plan<T>& plan) { return block_size(plan) + kWidth<T>; }
  static bool keeps_slopes(const Plan<T>& plan) { return plan.keeps_exps && plan.problem.softcap; }
  static Index block_space(const Plan<T>& plan) {
    return round_up(blocks_in(plan) * sizeof(Measured), 64) / sizeof(T);
  }
  // The exponentials wait in the output itself if it has the right type.
  static Index exp_space(const Plan<T>& plan) {
    return plan.keeps_exps && !has_native_rows<T>(plan.problem.out) ? plan.problem.classes : 0;
  }

  template <class Body>
  void for_blocks(const Body& body) const {
    parallel_for(block_count_, plan_.streams ? 1 : 4, 256, threads_, body);
  }

  FX_INLINE RowMover<T> mover_for(Index b) const {
    const Index begin = b * block_size_;
    return {group_, b + 1 == block_count_ ? problem_.classes - begin : block_size_, 1, nullptr,
            begin};
  }

  FX_INLINE T* buffer(int slot, int which) const {
    return buffers_ + (slot * kBuffers + which) * buffer_size_;
  }

  // What must last from the first sweep to the second lies in the row's scratch.
  FX_INLINE Tile<T, Span> tile_for(Index b, const RowMover<T>& mover, int slot) const {
    const Index begin = b * block_size_;
    Tile<T, Span> tile{mover.span, rows_, problem_.first_class + begin};
    if (plan_.has_probabilities)
      tile.probabilities = mover.gather(problem_.probabilities, buffer(slot, kProbabilities));
    tile.exps = plan_.keeps_exps ? mover.plane_for(problem_.out, exps_ + begin)
                                 : mover.plane(buffer(slot, kExps));
    tile.out = mover.plane_for(problem_.out, buffer(slot, kValues));
    tile.side = mover.plane_for(problem_.hessian,
                                keeps_slopes(plan_) ? slopes_ + begin : buffer(slot, kSide));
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
  bool measure_block(Index b, int slot, T top_so_far, bool expects_far) {
    Measured& block = blocks_[b] = {};
    block.sums.label_logit[0] = group_.sums.label_logit[0];
    if (problem_.statistics) block.sums.reference[0] = group_.sums.reference[0];
    const RowMover<T> mover = mover_for(b);
    Tile<T, Span> tile = tile_for(b, mover, slot);
    tile.logits = mover.gather(problem_.logits, buffer(slot, kValues));
    if (problem_.prediction) find_best(tile.span, tile.logits.data, &block.best, &block.best_class);
    if (problem_.softcap) apply_softcap(plan_.softcap, tile, mover.plane(buffer(slot, kValues)));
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
    return best * block_size_ + blocks_[best].best_class;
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

  void write_block(Index b, int slot) const {
    const RowMover<T> mover = mover_for(b);
    Tile<T, Span> tile = tile_for(b, mover, slot);
    if (!group_.counts(0) || plan_.zero_derivatives) {
      tile.out = tile.side = {};
    } else {
      if (!plan_.keeps_exps) tile.logits = mover.gather(problem_.logits, buffer(slot, kValues));
      write_outputs(plan_, mover, tile, group_, blocks_[b].part);
    }
    mover.scatter(tile.out, problem_.out);
    if (problem_.hessian.data) mover.scatter(tile.side, problem_.hessian);
  }

  const Plan<T>& plan_;
  const StagedProblem& problem_;
  const Index block_size_, block_count_, buffer_size_;
  const int threads_;
  Measured* const blocks_;
  T *const buffers_, *const exps_, *const slopes_;
  SpanList rows_{};
  CrossEntropyRows<T> group_;
  bool met_far_ = false;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
