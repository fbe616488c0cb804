// A problem's options as the constants that the kernels use, in the arithmetic type T.
#pragma once

#include "runtime/stages.h"
#include "simd/math.h"
#include "tiles/row_span.h"
#include "tiles/storage.h"

namespace fused_xent::FUSED_XENT_TARGET {

// Class weights over a power of two that brings them within 1, so that no sum of finite terms
// overflows on their account. That unit goes with the row's weight, in double.
template <class T>
struct ClassWeights {
  explicit ClassWeights(const StagedProblem& problem)
      : storage(problem.class_weight ? problem.all_classes() : 0) {
    const double* const given = problem.class_weight;
    if (!given) return;
    double largest = 0;
    for (Index c = 0; c < problem.all_classes(); ++c) {
      if (__builtin_fabs(given[c]) > largest) largest = __builtin_fabs(given[c]), heaviest = c;
    }
    if (largest > 0x1p-500 && largest < 0x1p500)
      unit = __builtin_ldexp(2, __builtin_ilogb(largest));
    const double inverse = 1 / unit;
    for (Index c = 0; c < problem.all_classes(); ++c)
      storage.get()[c] = static_cast<T>(given[c] * inverse);
    if (problem.label_smoothing == 0) return;
    const Index after = problem.all_classes() - heaviest - 1;
    without_heaviest =
        static_cast<T>((sum(given, heaviest) + sum(given + heaviest + 1, after)) * inverse);
  }

  const Buffer<T> storage;
  double unit = 1;
  // The one class whose weight could swallow the others in their sum.
  Index heaviest = 0;
  T without_heaviest = 0;
};

// A label's logit is its row's reference if it lies at most this far below the maximum, in units of
// the temperature. A difference of this size rounds by 2e-6 in float. Beyond it, the label's
// probability is below a double's rounding of 1.
constexpr double kLabelReach = 37;

// Whether the kernel may measure from the label. The top class is then not kept apart, and the
// logsumexp is only as exact as the label's own term of the loss, which must outweigh the others.
inline bool can_measure_from_label(const StagedProblem& problem) {
  if (!problem.labels.data || problem.measured || problem.statistics || problem.hessian.data ||
      problem.logsumexp || problem.entropy) {
    return false;
  }
  const double smoothing = problem.label_smoothing;
  if (smoothing == 0 && problem.z_loss == 0) return true;
  double lightest = 1, mean = 1;
  if (const double* const weights = problem.class_weight) {
    lightest = mean = sum(weights, problem.classes) / problem.classes;
    for (Index c = 0; c < problem.classes; ++c)
      lightest = weights[c] < lightest ? weights[c] : lightest;
  }
  return lightest > 0 && lightest * (1 - smoothing) >= smoothing * mean / 4 + 16 * problem.z_loss;
}

template <class T>
struct Plan {
  Plan(const StagedProblem& given, double divisor)
      : problem(given),
        class_weights(given),
        weights(given.class_weight ? class_weights.storage.get() : nullptr),
        exp(given.temperature),
        softcap(given.softcap ? given.softcap : 1),
        focal_exp(given.focal_gamma ? 1 / given.focal_gamma : 1),
        ceilings(static_cast<T>(2 * kLabelReach * given.temperature)),
        reach(static_cast<T>(kLabelReach * given.temperature)),
        inverse_temperature(static_cast<T>(1 / given.temperature)),
        keep(static_cast<T>(1 - given.label_smoothing)),
        share(static_cast<T>(given.label_smoothing / given.all_classes())),
        z_loss(static_cast<T>(given.z_loss / class_weights.unit)),
        gradient_scale(class_weights.unit * given.grad_scale / divisor / given.temperature),
        unscaled(static_cast<T>(class_weights.unit / given.temperature)),
        hessian_scale(class_weights.unit / divisor / given.temperature / given.temperature),
        has_labels(given.labels.data),
        has_probabilities(given.probabilities.data),
        has_mass(has_probabilities || given.label_smoothing != 0),
        measures_from_label(can_measure_from_label(given)),
        streams(measures_from_label && given.logits.type == kTypeOf<T> && !given.softcap &&
                !(has_mass && weights)),
        has_loss(given.output == Output::gradient),
        keeps_exps(given.out.data && given.output != Output::log_softmax),
        zero_derivatives(has_loss && divisor == 0) {}

  const StagedProblem& problem;
  const ClassWeights<T> class_weights;
  const T* const weights;
  const Exp<T> exp;
  const Softcap<T> softcap;
  const Exp<T> focal_exp;
  const Ceilings<T> ceilings;
  const T reach, inverse_temperature;
  // Class c carries the target mass weights[c] * (keep * q[c] + share).
  const T keep, share;
  const T z_loss;
  const double gradient_scale;
  const T unscaled;  // what is left of it for a row that `is_unscaled` marks
  const double hessian_scale;
  const bool has_labels, has_probabilities;
  // Whether mass lies on classes other than a label. The label's own `keep` is handled per row.
  const bool has_mass;
  const bool measures_from_label;
  // Whether the pass of exponentials is the only one that reads all logits.
  const bool streams;
  const bool has_loss, keeps_exps, zero_derivatives;
};

inline bool is_extreme(double x) {
  const double size = __builtin_fabs(x);
  return (size > 0x1p30) | ((size < 0x1p-30) & (size != 0));
}

// Whether float arithmetic has the range for these options. It never depends on a row's values.
inline bool float_suffices(const StagedProblem& problem) {
  // The focal factor's error is gamma times that of 1 - p.
  int found = problem.focal_gamma > 5;
  for (const double option :
       {problem.temperature, problem.softcap, problem.z_loss, problem.focal_gamma,
        problem.label_smoothing, problem.grad_scale, problem.normalizer}) {
    found |= is_extreme(option);
  }
  if (const Divergence* divergence = problem.divergence) {
    found |= is_extreme(divergence->teacher_share) || is_extreme(divergence->student_share) ||
             is_extreme(divergence->teacher_softcap) || problem.probabilities.type == Type::float64;
  }
  if (problem.class_weight) {
    for (Index c = 0; c < problem.all_classes(); ++c) found |= is_extreme(problem.class_weight[c]);
  }
  return !found && problem.logits.type != Type::float64 && problem.all_classes() <= INT32_MAX;
}

}  // namespace fused_xent::FUSED_XENT_TARGET
