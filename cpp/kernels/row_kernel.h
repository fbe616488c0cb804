// Rows of many classes, a vector along the row.
//
// A row is cut into blocks that fit the first-level cache. Each block is exponentiated against its
// own maximum, so the logits are read from memory once; a second sweep scales the stored
// exponentials. Blocks are independent, so threads can share a long row and get the same bits.
#pragma once

#include "kernels/outputs.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T>
class RowKernel {
  using Span = RowSpan<T>;
  // The last block takes a remainder that is shorter than a register.
  static constexpr Index kCapacity = Span::kBlock + kWidth<T>;
  static constexpr Index kPrefetchBytes = 8192;

  struct Block {
    Sums<T> sums;
    T to_row;  // turns the block's exponentials into the row's
    T best;
    Index best_class;
  };

  struct Row {
    const void *logits, *probabilities;
    void *out, *hessian;
    T *exps, *slopes;
  };

 public:
  static Index blocks_in(const Problem& problem) {
    return divide_up(problem.classes - kWidth<T> + 1, Span::kBlock);
  }

  static Index group_rows(const Problem& problem) {
    return blocks_in(problem) > 1 ? 1 : lesser(kMaxGroup, divide_up(4096, problem.classes));
  }

  static Index scratch_size(const Plan<T>& plan, Index rows) {
    const Problem& problem = plan.problem;
    return block_space(problem) + exp_space(plan, rows) +
           (keeps_slopes(plan) ? rows * problem.classes : 0);
  }

  // `threads` share each row.
  RowKernel(const Plan<T>& plan, Index rows, T* scratch, int threads)
      : plan_(plan),
        problem_(plan.problem),
        block_count_(blocks_in(problem_)),
        threads_(threads),
        blocks_(reinterpret_cast<Block*>(scratch)),
        exps_(scratch + block_space(problem_)),
        slopes_(exps_ + exp_space(plan, rows)),
        group_(plan) {}

  // Returns the sum of the rows' losses.
  double run(Index first, Index n) {
    group_.open(first, n);
    for (Index r = 0; r < group_.padded_rows; ++r) {
      group_.label_logit[r] = 0;
      if (group_.label[r] < 0) {
        group_.record(r, Sums<T>{0, 1, 0});
        if (problem_.prediction && r < n) problem_.prediction[first + r] = -1;
      } else if (block_count_ == 1) {
        Block block{};
        measure_block(locate(r), r, 0, kLowest<T>, block);
        group_.record(r, block.sums);
        if (problem_.prediction) problem_.prediction[first + r] = block.best_class;
      } else {
        measure_long_row(r);
      }
    }
    const double loss = group_.finish();
    if (!problem_.out.data) return loss;

    for (Index r = 0; r < n; ++r) {
      const Row row = locate(r);
      if (block_count_ == 1) {
        write_block(row, r, 0, {});
        continue;
      }
      for_blocks([&](Index begin, Index end, int) {
        // Backwards, to begin with the exponentials that are still in cache.
        for (Index b = end; b-- > begin;) {
          write_block(row, r, b, {group_.label[r] < 0 ? 0 : blocks_[b].to_row, b == top_block_});
        }
      });
    }
    return loss;
  }

 private:
  static bool keeps_slopes(const Plan<T>& plan) { return plan.keeps_exps && plan.problem.softcap; }
  static Index block_space(const Problem& problem) {
    return round_up(blocks_in(problem) * sizeof(Block), 64) / sizeof(T);
  }
  // The exponentials wait in the output itself if it has the right type.
  static Index exp_space(const Plan<T>& plan, Index rows) {
    return plan.keeps_exps && !has_native_rows<T>(plan.problem.out) ? rows * plan.problem.classes
                                                                    : 0;
  }

  FX_INLINE Row locate(Index r) const {
    const auto start = [&](const auto& matrix) {
      return matrix.data ? row_start(matrix, group_.first + r) : nullptr;
    };
    Row row{start(problem_.logits),
            start(problem_.probabilities),
            start(problem_.out),
            start(problem_.hessian),
            nullptr,
            nullptr};
    if (plan_.keeps_exps) {
      row.exps = has_native_rows<T>(problem_.out) ? static_cast<T*>(row.out)
                                                  : exps_ + r * problem_.classes;
      if (problem_.softcap) row.slopes = slopes_ + r * problem_.classes;
    }
    return row;
  }

  template <class Body>
  void for_blocks(const Body& body) const {
    parallel_for(block_count_, 4, 256, threads_, body);
  }

  FX_INLINE Span span_of(Index b) const {
    return {b + 1 == block_count_ ? problem_.classes - b * Span::kBlock : Span::kBlock};
  }

  // A block of a row as an array of T: in place, or converted into `buffer`.
  static FX_INLINE const T* fetch(const InputMatrix& matrix, const void* row, Index begin, Index n,
                                  T* buffer) {
    if (!row) return nullptr;
    if (has_native_rows<T>(matrix)) return static_cast<const T*>(row) + begin;
    load(matrix.type, advance(row, matrix.type, begin * matrix.class_stride), matrix.class_stride,
         n, buffer);
    return buffer;
  }

  static FX_INLINE void deliver(const T* values, const OutputMatrix& matrix, void* row, Index begin,
                                Index n) {
    void* to = advance(row, matrix.type, begin * matrix.class_stride);
    if (to != values) store(values, n, matrix.type, to, matrix.class_stride);
  }

  static void clear(const OutputMatrix& matrix, void* row, Index begin, Index n) {
    void* to = advance(row, matrix.type, begin * matrix.class_stride);
    if (matrix.class_stride == 1) {
      __builtin_memset(to, 0, n * size_of(matrix.type));
    } else {
      static constexpr T kZeros[kCapacity] = {};
      store(kZeros, n, matrix.type, to, matrix.class_stride);
    }
  }

  // What follows a block in memory, which is the next block or row in all but odd layouts.
  template <class Void>
  static FX_INLINE Stream ahead(const BasicMatrix<Void>& matrix, const void* row, Index begin,
                                const void* idle) {
    if (!row || matrix.class_stride != 1) return {reinterpret_cast<std::uintptr_t>(idle), 0};
    const Index size = size_of(matrix.type);
    return {reinterpret_cast<std::uintptr_t>(row) + begin * size + kPrefetchBytes, size};
  }

  static void find_best_class(const T* x, Index n, Block& block) {
    constexpr Index kLanes = LaneSpan<T>::kRows;
    T values[kLanes];
    Int<T> steps[kLanes];
    find_best(LaneSpan<T>{n / kLanes, kLanes}, x, values, steps);
    block.best = -kInfinity<T>, block.best_class = 0;
    const auto consider = [&](T value, Index cls) {
      if (beats(value, block.best) || (!beats(block.best, value) && cls < block.best_class)) {
        block.best = value, block.best_class = cls;
      }
    };
    for (Index lane = 0; lane < kLanes; ++lane) consider(values[lane], steps[lane] * kLanes + lane);
    for (Index cls = n / kLanes * kLanes; cls < n; ++cls) consider(x[cls], cls);
  }

  // A block whose maximum is below `top_so_far` cannot hold the row's top class.
  FX_INLINE void measure_block(const Row& row, Index r, Index b, T top_so_far, Block& block) {
    alignas(64) T buffer[kCapacity], spare[kCapacity];
    const Span span = span_of(b);
    const Index begin = b * Span::kBlock;
    const T* z = fetch(problem_.logits, row.logits, begin, span.classes, buffer);
    if (problem_.prediction) find_best_class(z, span.classes, block);
    if (problem_.softcap) {
      apply_softcap(span, plan_.softcap, z, buffer, row.slopes ? row.slopes + begin : spare);
      z = buffer;
    }
    const Index label = group_.label[r] - begin;
    if (label >= 0 && label < span.classes) group_.label_logit[r] = z[label];

    const Masses<T> masses{
        plan_, fetch(problem_.probabilities, row.probabilities, begin, span.classes, spare), begin};
    T* e = row.exps ? row.exps + begin : buffer;
    const Streams streams{ahead(problem_.logits, row.logits, begin, this),
                          ahead(problem_.out, row.out, begin, this),
                          ahead(problem_.probabilities, row.probabilities, begin, this)};
    block.sums = measure(span, masses, z, e, streams);
    if (block.sums.total < T(kLoneTop) && block.sums.max >= top_so_far) {
      set_top_apart(span, masses, e, block.sums);
    }
  }

  void measure_long_row(Index r) {
    const Row row = locate(r);
    for_blocks([&](Index begin, Index end, int) {
      T top = kLowest<T>;
      for (Index b = begin; b < end; ++b) {
        measure_block(row, r, b, top, blocks_[b]);
        if (blocks_[b].sums.max > top) top = blocks_[b].sums.max;
      }
    });
    group_.record(r, merge_blocks());
    if (!problem_.prediction) return;
    Index best = 0;
    for (Index b = 1; b < block_count_; ++b) {
      if (beats(blocks_[b].best, blocks_[best].best)) best = b;
    }
    problem_.prediction[group_.first + r] = best * Span::kBlock + blocks_[best].best_class;
  }

  Sums<T> merge_blocks() {
    top_block_ = 0;
    for (Index b = 1; b < block_count_; ++b) {
      // A block of -inf has the lowest finite maximum, and a total of 0.
      const Sums<T>& top = blocks_[top_block_].sums;
      if (blocks_[b].sums.max > top.max || top.total == 0) top_block_ = b;
    }
    Sums<T> row = blocks_[top_block_].sums;
    CompensatedSum<double> rest, mass, gap, spread, low_mass;
    for (Index b = 0; b < block_count_; ++b) {
      const Sums<T>& sums = blocks_[b].sums;
      const T to_row = blocks_[b].to_row = plan_.exp(Vec<T>(sums.max - row.max)).part[0][0];
      const double lead = static_cast<double>(row.max) - sums.max;
      rest.add(b == top_block_ ? sums.rest : static_cast<double>(sums.total) * to_row);
      if (plan_.has_mass) {
        mass.add(sums.mass);
        gap.add(sums.mass == 0 ? sums.gap : sums.gap + sums.mass * lead);
        low_mass.add(b == top_block_ ? sums.low_mass : sums.mass);
      }
      if (problem_.entropy && to_row != 0) spread.add((sums.spread + sums.total * lead) * to_row);
    }
    row.rest = static_cast<T>(rest.value());
    row.mass = static_cast<T>(mass.value());
    row.gap = static_cast<T>(gap.value());
    row.spread = static_cast<T>(spread.value());
    row.low_mass = static_cast<T>(low_mass.value());
    return row;
  }

  FX_INLINE void write_block(const Row& row, Index r, Index b, RowPart<T> part) const {
    alignas(64) T buffer[kCapacity], spare[kCapacity];
    const Span span = span_of(b);
    const Index begin = b * Span::kBlock;
    if (group_.label[r] < 0 || plan_.derivatives_vanish) {
      if (row.hessian) clear(problem_.hessian, row.hessian, begin, span.classes);
      return clear(problem_.out, row.out, begin, span.classes);
    }
    if (problem_.output == Output::log_softmax) {
      const T* z = fetch(problem_.logits, row.logits, begin, span.classes, buffer);
      if (problem_.softcap) apply_softcap(span, plan_.softcap, z, buffer, spare), z = buffer;
      T* out = has_native_rows<T>(problem_.out) ? static_cast<T*>(row.out) + begin : buffer;
      write_log_softmax(span, group_, r, plan_.inverse_temperature, z, out);
      return deliver(out, problem_.out, row.out, begin, span.classes);
    }

    T* const values = row.exps + begin;
    if (row.hessian) {
      write_hessian(span, group_, r, part, values, buffer);
      deliver(buffer, problem_.hessian, row.hessian, begin, span.classes);
    }
    const Masses<T> masses{
        plan_, fetch(problem_.probabilities, row.probabilities, begin, span.classes, spare), begin};
    write_gradient(span, group_, r, part, masses, values);
    const Index label = group_.label[r] - begin;
    if (plan_.has_labels && label >= 0 && label < span.classes) values[label] = group_.pivot[r];
    if (row.slopes && plan_.has_loss) multiply(span, row.slopes + begin, values);
    deliver(values, problem_.out, row.out, begin, span.classes);
  }

  const Plan<T>& plan_;
  const Problem& problem_;
  const Index block_count_;
  const int threads_;
  Block* const blocks_;
  T *const exps_, *const slopes_;
  Index top_block_ = 0;
  RowGroup<T> group_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
