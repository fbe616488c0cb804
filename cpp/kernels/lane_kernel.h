// Few classes, or class-major data: a row per lane, so that nothing is summed across a vector.
#pragma once

#include "kernels/outputs.h"
#include "kernels/tile.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T>
class LaneKernel {
  using Span = LaneSpan<T>;
  using V = typename Span::Value;

 public:
  static Index group_rows(const Problem& problem) {
    const Index fitting = 16384 / sizeof(T) / problem.classes;
    return lesser(round_up(lesser(problem.rows, kMaxGroup), Span::kRows),
                  greater(fitting / Span::kRows, 1) * Span::kRows);
  }

  static Index scratch_size(const Plan<T>& plan, Index rows) {
    const Index classes = plan.problem.classes;
    return (1 + plan.has_probabilities + needs_side(plan)) * classes * rows +
           TileMover<T>::staging_size(classes, rows);
  }

  LaneKernel(const Plan<T>& plan, Index rows, T* scratch, int)
      : plan_(plan),
        problem_(plan.problem),
        span_{problem_.classes, rows},
        values_(scratch),
        probabilities_(values_ + problem_.classes * rows),
        side_(probabilities_ + plan.has_probabilities * problem_.classes * rows),
        mover_(problem_.classes, rows, side_ + needs_side(plan) * problem_.classes * rows),
        group_(plan) {}

  // Returns the sum of the rows' losses.
  double run(Index first, Index n) {
    group_.open(first, n);
    const Index padded = group_.padded_rows;
    mover_.gather(problem_.logits, first, n, padded, values_);
    if (plan_.has_probabilities)
      mover_.gather(problem_.probabilities, first, n, padded, probabilities_);
    if (problem_.prediction) predict();
    measure_rows();
    const double loss = group_.finish();
    if (!problem_.out.data) return loss;

    if (problem_.output == Output::log_softmax) {
      for_panels([&](Index r) FX_LAMBDA {
        write_log_softmax(span_, group_, r, plan_.inverse_temperature, values_ + r, values_ + r);
      });
    } else {
      if (problem_.hessian.data) write_hessians();
      write_gradients();
    }
    deliver(values_, problem_.out);
    return loss;
  }

 private:
  // The side tile holds the softcap's slopes, or the Hessian, or exponentials that nobody keeps.
  static bool needs_side(const Plan<T>& plan) {
    const Problem& problem = plan.problem;
    return problem.softcap || problem.hessian.data || problem.output == Output::log_softmax;
  }

  template <class Body>
  FX_INLINE void for_panels(Body body) const {
    for (Index r = 0, end = group_.padded_rows; r < end; r += Span::kRows) body(r);
  }

  FX_INLINE Masses<T> masses(Index r) const {
    return {plan_, plan_.has_probabilities ? probabilities_ + r : nullptr, 0};
  }

  void predict() const {
    T best[kMaxGroup];
    Int<T> classes[kMaxGroup];
    for_panels([&](Index r) { find_best(span_, values_ + r, best + r, classes + r); });
    for (Index r = 0; r < group_.rows; ++r) {
      problem_.prediction[group_.first + r] = group_.label[r] < 0 ? -1 : classes[r];
    }
  }

  // The memory of the group that starts at `first`, and how far it is to the next panel's.
  struct Lookahead {
    Stream stream;
    Index row_bytes;

    FX_INLINE Stream at(Index r) const { return {stream.start + r * row_bytes, stream.step}; }
  };

  template <class Void>
  Lookahead look_ahead(const BasicMatrix<Void>& matrix, Index first) const {
    if (!matrix.data || first >= problem_.rows)
      return {{reinterpret_cast<std::uintptr_t>(this), 0}, 0};
    const Index size = size_of(matrix.type);
    const Index step = is_class_major(matrix) ? matrix.class_stride : Span::kRows;
    return {{reinterpret_cast<std::uintptr_t>(row_start(matrix, first)), step * size},
            row_stride(matrix) * size};
  }

  void measure_rows() {
    const Span span = span_;
    if (problem_.softcap) {
      for_panels([&](Index r) FX_LAMBDA {
        apply_softcap(span, plan_.softcap, values_ + r, values_ + r, side_ + r);
      });
    }
    if (plan_.has_labels) {
      for (Index r = 0; r < group_.padded_rows; ++r) {
        group_.label_logit[r] = values_[greater(group_.label[r], 0) * span.stride + r];
      }
    }
    const Index next = group_.first + group_.rows;
    const Lookahead logits = look_ahead(problem_.logits, next),
                    out = look_ahead(problem_.out, next),
                    probabilities = look_ahead(problem_.probabilities, next);
    T* const exps = problem_.output == Output::log_softmax ? side_ : values_;
    for_panels([&](Index r) FX_LAMBDA {
      Sums<V> sums = measure(span, masses(r), values_ + r, exps + r,
                             {logits.at(r), out.at(r), probabilities.at(r)});
      set_top_apart(span, masses(r), exps + r, sums);
      group_.record(r, sums);
    });
  }

  void write_hessians() const {
    for_panels([&](Index r) FX_LAMBDA {
      write_hessian(span_, group_, r, RowPart<T>{}, values_ + r, side_ + r);
    });
    deliver(side_, problem_.hessian);
  }

  void write_gradients() const {
    const Span span = span_;
    T* const values = values_;
    for_panels([&](Index r) FX_LAMBDA {
      write_gradient(span, group_, r, RowPart<T>{}, masses(r), values + r);
    });
    if (plan_.has_labels) {
      for (Index r = 0; r < group_.rows; ++r) {
        values[greater(group_.label[r], 0) * span.stride + r] = group_.pivot[r];
      }
    }
    if (problem_.softcap && plan_.has_loss) {
      for_panels([&](Index r) FX_LAMBDA { multiply(span, side_ + r, values + r); });
    }
  }

  // Clears the rows that do not count, and writes the tile out.
  void deliver(T* tile, const OutputMatrix& matrix) const {
    Int<T> lowest = 0;
    for (Index r = 0; r < group_.rows; ++r) lowest |= group_.label[r];
    if (lowest < 0 || plan_.derivatives_vanish) {
      for_panels([&](Index r) FX_LAMBDA {
        const auto kept =
            (V::Mask::load(group_.label + r) >= 0) & (plan_.derivatives_vanish ? 0 : -1);
        span_.each([&](auto at)
                       FX_LAMBDA { at.store(tile + r, select(kept, at.load(tile + r), 0)); });
      });
    }
    mover_.scatter(tile, group_.first, group_.rows, group_.padded_rows, matrix);
  }

  const Plan<T>& plan_;
  const Problem& problem_;
  const Span span_;
  T* const values_;  // logits, then exponentials, then the output
  T *const probabilities_, *const side_;
  const TileMover<T> mover_;
  RowGroup<T> group_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
