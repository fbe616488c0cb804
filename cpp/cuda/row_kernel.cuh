// A team finds one row's loss and gradient. The names and formulas are those of the CPU kernels.
//
// S is the storage type and T the arithmetic type. The plain form leaves out, at compile time,
// smoothing, probability targets, the softcap and all extras but the logsumexp. It applies a class
// weight in double, with the row's.
#pragma once

#include "cuda/targets.cuh"

namespace fused_xent::cuda {

struct RowArguments {
  Problem problem;
  const double *divisor, *grad_scale;  // or null, for the Problem's numbers
  double* losses;                      // or null
  int lanes, blocks;                   // of a team
  bool held;
  // log2(e) / temperature in two positive parts, so that -inf stays -inf.
  float rate, rate_rest;
};

template <class S, class T, bool kPlain>
class RowSolver {
  static constexpr int kSize = Slot<S>::kSize;
  // What the second reduction adds up. The plain form needs only the first two.
  enum { kOthers, kTies, kOtherMass, kPivotMass, kGap, kSpread, kSums = kPlain ? 2 : 6 };

 public:
  FX_DEVICE RowSolver(const RowArguments& arguments, Team& team)
      : arguments_(arguments),
        problem_(arguments.problem),
        team_(team),
        row_(team.number),
        logits_(Row<const S>::of(problem_.logits, row_, problem_.classes)),
        out_(Row<S>::of(problem_.out, row_, problem_.classes)),
        hessian_(Row<S>::of(problem_.hessian, row_, problem_.classes)),
        slots_(logits_,
               out_.data && out_.stride == 1 ? out_.skew(0)
               : logits_.stride == 1         ? logits_.skew(0)
                                             : 0,
               team, arguments.held),
        target_(read_target(problem_, row_)),
        first_probability_(row_offset(problem_.probabilities, row_)),
        keep_(static_cast<T>(1 - problem_.label_smoothing)),
        share_(static_cast<T>(problem_.label_smoothing) / problem_.classes),
        cap_(kPlain ? 0 : static_cast<T>(problem_.softcap)),
        has_mass_(!kPlain && (problem_.probabilities.data || problem_.label_smoothing != 0)) {}

  FX_DEVICE void run() {
    const double divisor = divisor_of(problem_, arguments_.divisor);
    if (target_.weight == 0) {
      if (team_.rank == 0) write_results(target_.is_bad ? NAN : 0, 0, 0, -1);
      return slots_.clear(out_), slots_.clear(hessian_);
    }
    slots_.fetch();
    // Read ahead of the reductions' barriers: after them, the output may overwrite it.
    const T label_logit = capped(convert<T>(logits_.data[target_.label * logits_.stride]));
    const Index prediction = !kPlain && problem_.prediction ? predict() : 0;
    find_top();
    T sums[kMostValues] = {};
    add_up(sums);

    // A NaN or +inf has made `others` NaN, and so has a row of -inf.
    const T rest = target_.is_bad ? NAN : sums[kOthers] + (sums[kTies] - 1);
    const T to_p = 1 / (1 + rest), log_total = log1p(rest);
    const T inverse = 1 / static_cast<T>(problem_.temperature), lse = top_ * inverse + log_total;
    const double weight =
        target_.weight *
        (kPlain && problem_.class_weight ? problem_.class_weight[target_.label] : 1);
    T mass = sums[kOtherMass] + sums[kPivotMass], gap = sums[kGap];
    T pivot_exp = 1, pivot_mass = sums[kPivotMass], other_mass = sums[kOtherMass];
    if (problem_.labels.data) {
      const T on_label = keep_ * weight_of(target_.label);
      pivot_exp = exponential(label_logit), pivot_mass += on_label, mass += on_label;
      if (on_label != 0 && weight != 0) gap += on_label * (top_ - label_logit);
    }
    const T z_loss = static_cast<T>(problem_.z_loss), pull = z_loss != 0 ? 2 * z_loss * lse : 0;
    if (team_.rank == 0) {
      const T loss = mass * log_total + gap * inverse + (z_loss != 0 ? pull / 2 * lse : 0);
      write_results(loss * weight, lse, log_total + sums[kSpread] * to_p * inverse, prediction);
    }
    if (!out_.data) return;
    if (divisor == 0) return slots_.clear(out_), slots_.clear(hessian_);

    const double unit = weight / (divisor * problem_.temperature);
    if (!kPlain && hessian_.data)
      write_hessian(static_cast<T>(unit * inverse), mass + pull, rest, to_p);
    const T scale = static_cast<T>(
        unit * (arguments_.grad_scale ? *arguments_.grad_scale : problem_.grad_scale));
    const T pivot = (other_mass + pull) * pivot_exp - pivot_mass * (rest + (1 - pivot_exp));
    write_gradient(scale * to_p * (mass + pull), scale, scale * to_p * pivot, sums[kTies] == 1);
  }

 private:
  FX_DEVICE bool is_class(Index c) const { return c >= 0 && c < problem_.classes; }
  FX_DEVICE T weight_of(Index c) const {
    return !kPlain && problem_.class_weight ? static_cast<T>(problem_.class_weight[c]) : 1;
  }

  // The target mass, less a label's own `keep`.
  FX_DEVICE T mass_of(Index c) const {
    if (!is_class(c)) return 0;
    const InputMatrix& q = problem_.probabilities;
    return weight_of(c) *
           (q.data ? keep_ * read_as<T>(q.type, q.data, first_probability_ + c * q.class_stride) +
                         share_
                   : share_);
  }

  FX_DEVICE bool caps(T x) const { return !kPlain && cap_ != 0 && fabs(x) != INFINITY; }
  FX_DEVICE T capped(T x) const { return caps(x) ? cap_ * tanh(x / cap_) : x; }
  FX_DEVICE T slope(T x) const {
    const T decay = exp(-2 * fabs(x / cap_));
    return 4 * decay / ((1 + decay) * (1 + decay));
  }

  FX_DEVICE T exponential(T z) const {
    const T shifted = z - top_;
    if constexpr (sizeof(T) == 4) {
      return fast_exp2(fmaf(shifted, arguments_.rate, shifted * arguments_.rate_rest));
    } else {
      // Near exp's limit, the rounding of the quotient would use up the error bound.
      const T temperature = problem_.temperature, quotient = shifted / temperature,
              e = exp(quotient);
      return e > 0 ? e + e * (fma(-quotient, temperature, shifted) / temperature) : e;
    }
  }

  FX_DEVICE void find_top() {
    T top[] = {-INFINITY};
    slots_.each([&](Index, const Slot<S>& slot) {
      for (int i = 0; i < kSize; ++i) top[0] = Max{}(top[0], capped(convert<T>(slot.values[i])));
    });
    team_.reduce(top, Max{});
    top_ = top[0];
  }

  // The first NaN, or else the first of the largest logits. Doubles hold a class exactly.
  FX_DEVICE Index predict() {
    T largest[] = {-INFINITY};
    slots_.each([&](Index, const Slot<S>& slot) {
      for (int i = 0; i < kSize; ++i) largest[0] = Max{}(largest[0], convert<T>(slot.values[i]));
    });
    team_.reduce(largest, Max{});
    double minus_first[] = {-INFINITY, -INFINITY};
    slots_.each([&](Index first, const Slot<S>& slot) {
      for (int i = 0; i < kSize; ++i) {
        const T x = convert<T>(slot.values[i]);
        if (x != x) minus_first[0] = Max{}(minus_first[0], static_cast<double>(-first - i));
        if (x == largest[0] && is_class(first + i))
          minus_first[1] = Max{}(minus_first[1], static_cast<double>(-first - i));
      }
    });
    team_.reduce(minus_first, Max{});
    return static_cast<Index>(-(minus_first[0] > -INFINITY ? minus_first[0] : minus_first[1]));
  }

  FX_DEVICE void add_up(T (&sums)[kMostValues]) {
    CompensatedSum<T> running[kSums];
    slots_.each([&](Index first, const Slot<S>& slot) {
      T terms[kMostValues] = {};
      for (int i = 0; i < kSize; ++i) {
        const T z = capped(convert<T>(slot.values[i])), e = exponential(z), gap = top_ - z;
        const bool is_top = gap == 0;
        terms[kOthers] += is_top ? 0 : e, terms[kTies] += is_top;
        if (!kPlain && e != 0) terms[kSpread] += e * gap;
        if (!has_mass_) continue;
        const T a = mass_of(first + i);
        const bool is_pivot = problem_.labels.data ? first + i == target_.label : is_top;
        terms[kOtherMass] += is_pivot ? 0 : a, terms[kPivotMass] += is_pivot ? a : 0;
        if (a != 0) terms[kGap] += a * gap;
      }
      for (int k = 0; k < kSums; ++k) running[k].add(terms[k]);
    });
    T found[kSums];
    for (int k = 0; k < kSums; ++k) found[k] = running[k].value();
    team_.reduce(found, Add{});
    for (int k = 0; k < kSums; ++k) sums[k] = found[k];
  }

  FX_DEVICE void write_results(double loss, T lse, T entropy, Index prediction) const {
    if (arguments_.losses) arguments_.losses[row_] = loss;
    write_per_row(problem_, problem_.row_loss, row_, loss);
    write_per_row(problem_, problem_.logsumexp, row_, lse);
    write_per_row(problem_, problem_.entropy, row_, entropy);
    if (problem_.prediction) problem_.prediction[row_] = prediction;
  }

  // It goes before the gradient, which may overwrite logits that are not held.
  FX_DEVICE void write_hessian(T scale, T mass, T rest, T to_p) const {
    const T z_loss = static_cast<T>(problem_.z_loss);
    slots_.each([&](Index first, Slot<S> slot) {
      for (int i = 0; i < kSize; ++i) {
        const T z = convert<T>(slot.values[i]), p = exponential(z) * to_p;
        slot.values[i] =
            convert<S>(scale * p * ((z == top_ ? rest * to_p : 1 - p) * mass + 2 * z_loss * p));
      }
      hessian_.store(first, slot);
    });
  }

  // The pivot is the label, or else the top class if that stands alone.
  FX_DEVICE void write_gradient(T factor, T scale, T pivot, bool top_is_alone) const {
    const bool has_label = problem_.labels.data;
    slots_.each([&](Index first, Slot<S> slot) {
      const Index offset = target_.label - first;
      const int label_at =
          has_label && offset >= 0 && offset < kSize ? static_cast<int>(offset) : -1;
      for (int i = 0; i < kSize; ++i) {
        const T x = convert<T>(slot.values[i]), z = capped(x);
        T g = exponential(z) * factor;
        if (has_mass_) g -= mass_of(first + i) * scale;
        if (i == label_at || (!kPlain && !has_label && top_is_alone && z == top_)) g = pivot;
        slot.values[i] = convert<S>(caps(x) ? g * slope(x) : g);
      }
      out_.store(first, slot);
    });
  }

  const RowArguments& arguments_;
  const Problem& problem_;
  Team& team_;
  const Index row_;
  const Row<const S> logits_;
  const Row<S> out_, hessian_;
  const Slots<S> slots_;
  const Target target_;
  const Index first_probability_;
  const T keep_, share_, cap_;
  const bool has_mass_;
  T top_ = 0;
};

template <class S, class T, bool kPlain>
FX_KERNEL(kBlockThreads)
void solve_rows(FX_CONSTANT RowArguments arguments) {
  Team team(arguments.lanes, arguments.blocks);
  if (team.number < arguments.problem.rows) RowSolver<S, T, kPlain>(arguments, team).run();
  team.leave();
}

}  // namespace fused_xent::cuda
