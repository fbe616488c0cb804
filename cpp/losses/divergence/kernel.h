// The divergence from a teacher, on tiles of whole rows.
//
// A class's log ratio needs sums over its row, so the passes cannot go block by block. The first
// reads both inputs from memory, and the others find them in the cache. Ordinary wide rows take the
// shorter way of centred.h.
#pragma once

#include "losses/divergence/centred.h"
#include "losses/row_group.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T, class Mover>
class DivergenceKernel {
  using Span = typename Mover::Span;
  using PerRow = typename RowGroup<T>::PerRow;
  using V = typename RowGroup<T>::V;

  // The planes of scratch. The terms u take the place of the teacher's exponentials.
  enum { kStudent, kTeacher, kStudentExps, kTeacherExps, kSlopes, kPlanes };
  // The probability above which the top class stands alone.
  static constexpr T kLeastLoneTop = 1 / (kLoneTop - 0.05);

 public:
  static Index group_rows(const Plan<T>& plan) { return Mover::group_rows(plan.problem); }

  static Index scratch_size(const Plan<T>& plan, Index rows, int /*threads*/) {
    return kPlanes * plane_size(plan.problem, rows) +
           Mover::staging_size(plan.problem.classes, rows);
  }

  DivergenceKernel(const Plan<T>& plan, Index rows, T* scratch, int /*threads*/)
      : plan_(plan),
        problem_(plan.problem),
        group_(plan),
        centred_(plan),
        scratch_(scratch),
        plane_size_(plane_size(problem_, rows)),
        mover_(group_, problem_.classes, rows, scratch + kPlanes * plane_size_) {
    clear_rows(rows, student_max_, teacher_max_, at_top_, to_p_, to_t_, shift_, loss_, sum_of_u_,
               gain_);
  }

  // Returns the sum of the rows' losses.
  double run(Index first, Index n) {
    const Divergence& divergence = *problem_.divergence;
    const SpanList all_rows = rows_ = group_.template open<Span::kRows>(first, n);
    teacher_ = read(problem_.probabilities, divergence.teacher_softcap, kTeacher);
    student_ = read(problem_.logits, problem_.softcap, kStudent);
    if constexpr (Span::kRows == 1) {
      sum_wide_rows();
    } else {
      sum_any_rows();
    }
    rows_ = all_rows;
    if (problem_.out.data) {
      const Plane<T> out = mover_.plane_for(problem_.out, buffer(kStudentExps));
      write_gradient(out);
      mover_.scatter(plan_.zero_derivatives ? Plane<T>{} : out, problem_.out);
    }
    return group_.emit_losses(loss_);
  }

 private:
  void sum_wide_rows() {
    const Stream ahead[] = {mover_.look_ahead(problem_.logits),
                            mover_.look_ahead(problem_.probabilities),
                            mover_.look_here(problem_.out)};
    const SpanList all_rows = rows_;
    CentredResult<T> results[kMaxGroup];
    int others[kMaxGroup];
    rows_ = {others, 0};
    for (const int r : all_rows) {
      results[r] = centred_.run(student_[r], teacher_[r], plane(kStudentExps)[r],
                                plane(kTeacherExps)[r], ahead, r);
      if (!results[r].is_exact) others[rows_.count++] = r;
    }
    if (rows_.count) sum_any_rows();
    for (const int r : all_rows) {
      const CentredResult<T>& row = results[r];
      if (row.is_exact)
        loss_[r] = row.loss, sum_of_u_[r] = row.sum_of_u, gain_[r] = row.gain,
        to_p_[r] = row.inverse_total;
    }
  }

  void sum_any_rows() {
    const Divergence& divergence = *problem_.divergence;
    find_maxima();
    for (Index r = 0; r < group_.padded_rows; r += V::kLanes) {
      // Beyond this a row is far from its teacher, and the gain is not used.
      const V below_max = V::load(at_top_ + r) - V::load(student_max_ + r);
      (1 / max(V(T(0x1p-60)), plan_.exp(below_max))).store(to_gain_ + r);
      V(1).store(gain_ + r);
    }
    exponentiate();
    choose_ratios();
    if (divergence.teacher_share == 0) {
      sum_terms(KullbackLeibler<T, false>{plan_.inverse_temperature});
    } else if (divergence.student_share == 0) {
      sum_terms(KullbackLeibler<T, true>{plan_.inverse_temperature});
    } else {
      sum_terms(JensenShannon<T>{T(divergence.teacher_share), T(divergence.student_share)});
    }
  }

  static Index plane_size(const Problem& problem, Index rows) {
    return round_up(rows * problem.classes, 16);
  }
  T* buffer(int which) const { return scratch_ + which * plane_size_; }
  Plane<T> plane(int which) const { return mover_.plane(buffer(which)); }

  Plane<const T> read(const InputMatrix& matrix, double cap, int which) const {
    Tile<T, Span> tile{mover_.span, rows_};
    tile.logits = mover_.gather(matrix, buffer(which));
    tile.side = plane(kSlopes);
    if (cap) apply_softcap(Softcap<T>(cap), tile, plane(which));
    return tile.logits;
  }

  FX_PASS void find_maxima() {
    const Span span = mover_.span;
    Int<T> classes[kMaxGroup];
    for (const Index r : rows_) {
      find_best<T>(span, teacher_[r], teacher_max_ + r, classes + r);
      Span::put(student_max_ + r, span.largest(student_[r]));
      Span::put(at_top_ + r, span.pick(student_[r], span.per_row(classes + r)));
    }
  }

  // Also sums e (exp(d) - 1) over the teacher's e, where d is the difference of the two logits,
  // less that at the teacher's top class.
  FX_PASS void exponentiate() {
    const Span span = mover_.span;
    const Exp<T> exp = plan_.exp;
    const T per_logit = plan_.inverse_temperature;
    const Stream streams[] = {mover_.look_ahead(problem_.logits),
                              mover_.look_ahead(problem_.probabilities)};
    for (const Index r : rows_) {
      const auto s = student_[r], t = teacher_[r];
      const auto student_e = plane(kStudentExps)[r], teacher_e = plane(kTeacherExps)[r];
      const auto student_max = span.per_row(student_max_ + r),
                 teacher_max = span.per_row(teacher_max_ + r);
      const auto top = exact_difference(span.per_row(at_top_ + r), teacher_max);
      const auto to_gain = span.per_row(to_gain_ + r);
      const auto student = span.long_sum([&](auto at) FX_LAMBDA {
        at.prefetch(streams[0], r);
        const auto e = exp(at.load(s) - student_max);
        at.store(student_e, e, s);
        return pair(e);
      });
      const auto teacher = span.long_sum([&](auto at) FX_LAMBDA {
        at.prefetch(streams[1], r);
        const auto e = exp(at.load(t) - teacher_max);
        const auto own = exact_difference(at.load(s), at.load(t));
        const auto d = ((own.first - top.first) + (own.second - top.second)) * per_logit;
        at.store(teacher_e, e, t);
        return pair(e, select(minus_abs(d) > T(-kNear), e * (d + excess_series(d)),
                              fma(at.load(student_e), to_gain, -e)));
      });
      Span::put(to_p_ + r, student.first), Span::put(to_t_ + r, teacher.first);
      Span::put(shift_ + r, teacher.second);
    }
  }

  // r = ((s - student_base) - (t - teacher_base) - difference) / temperature - shift. Near the
  // teacher the bases are 0, so that the logits are subtracted first and nothing else cancels.
  void choose_ratios() {
    for (Index r = 0; r < group_.padded_rows; r += V::kLanes) {
      const V student_total = V::load(to_p_ + r), teacher_total = V::load(to_t_ + r);
      const V student_max = V::load(student_max_ + r), teacher_max = V::load(teacher_max_ + r);
      const V at_top = V::load(at_top_ + r);
      const V far_shift = log1p(student_total - 1) - log1p(teacher_total - 1);
      const auto is_near =
          minus_abs(fma(student_max - at_top, plan_.inverse_temperature, far_shift)) > T(-kNear);
      select(is_near, log1p(V::load(shift_ + r) / teacher_total), far_shift).store(shift_ + r);
      select(is_near, 0, student_max).store(student_base_ + r);
      select(is_near, 0, teacher_max).store(teacher_base_ + r);
      const Pair<V> top = exact_difference(at_top, teacher_max);
      select(is_near, top.first, 0).store(difference_ + r);
      select(is_near, top.second, 0).store(lost_ + r);
      // A NaN or +inf has made a total NaN. In a row of -inf it is 0 or NaN.
      select((student_total >= 1) & (teacher_total >= 1), 1 / student_total, kNaN<T>)
          .store(to_p_ + r);
      (1 / teacher_total).store(to_t_ + r);
    }
  }

  template <class Terms>
  FX_PASS void sum_terms(const Terms terms) {
    const Span span = mover_.span;
    const T per_logit = plan_.inverse_temperature;
    for (const Index r : rows_) {
      const auto s = student_[r], t = teacher_[r];
      const auto student_e = plane(kStudentExps)[r], teacher_e = plane(kTeacherExps)[r];
      const auto student_base = span.per_row(student_base_ + r),
                 teacher_base = span.per_row(teacher_base_ + r);
      const auto difference = span.per_row(difference_ + r), shift = span.per_row(shift_ + r);
      const auto lost = span.per_row(lost_ + r);
      const auto to_p = span.per_row(to_p_ + r), to_t = span.per_row(to_t_ + r);
      const auto found = span.long_sum([&](auto at) FX_LAMBDA {
        const auto whole = exact_difference(at.load(s) - student_base, at.load(t) - teacher_base);
        const auto gap = (whole.first - difference) + (whole.second - lost);
        const auto ratio = fma(gap, per_logit, -shift);
        // It is NaN at a class that is masked on both sides.
        const auto own = terms(select(ratio == ratio, ratio, 0), gap, at.load(student_e) * to_p,
                               at.load(teacher_e) * to_t);
        at.store(teacher_e, own.second, teacher_e);
        return own;
      });
      Span::put(loss_ + r, found.first + (to_p - to_p));
      // An infinite sum of u makes the whole gradient NaN.
      Span::put(sum_of_u_ + r, (found.second + (found.second - found.second)) * to_p);
    }
  }

  // The gradient sums to 0. At a top class that is alone, that finds it without cancelling.
  FX_PASS void write_gradient(const Plane<T> out) {
    const Span span = mover_.span;
    using Value = typename Span::Value;
    for (const Index r : rows_) {
      const auto e = plane(kStudentExps)[r], u = plane(kTeacherExps)[r], slopes = plane(kSlopes)[r];
      const Value minus_pull = -span.per_row(sum_of_u_ + r), scale = span.per_row(group_.scale + r);
      const Value top_at =
          select(span.per_row(to_p_ + r) > kLeastLoneTop, Value(1), Value(kNoClass));
      const Value gain = span.per_row(gain_ + r);
      const auto gradient = [&](auto at)
                                FX_LAMBDA { return fma(at.load(e), minus_pull, at.load(u)); };
      Value at_top = minus_pull - minus_pull;
      if (Span::kRows > 1 || to_p_[r] > kLeastLoneTop) {
        at_top = at_top - span.long_sum([&](auto at) FX_LAMBDA {
                                return pair(select(at.load(e) == top_at, 0, gradient(at)));
                              })
                              .first;
      }
      const auto scaled = [&](auto at) FX_LAMBDA {
        return select(at.load(e) == top_at, at_top, gradient(at)) * gain * scale;
      };
      if (problem_.softcap) {
        span.write(out[r], [&](auto at) FX_LAMBDA { return scaled(at) * at.load(slopes); });
      } else {
        span.write(out[r], scaled);
      }
    }
  }

  const Plan<T>& plan_;
  const StagedProblem& problem_;
  RowGroup<T> group_;
  const CentredDivergence<T> centred_;
  T* const scratch_;
  const Index plane_size_;
  const Mover mover_;
  SpanList rows_{};
  Plane<const T> student_, teacher_;
  // `at_top_` is the student's logit at the teacher's top class, and `to_gain_` turns the student's
  // exponentials into ones that are 1 there. `to_p_`, `to_t_` and `shift_` first hold sums.
  alignas(64) PerRow student_max_, teacher_max_, at_top_, to_gain_, to_p_, to_t_;
  PerRow student_base_, teacher_base_, difference_, lost_, shift_, loss_, sum_of_u_, gain_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
