// A problem's options as the constants that the kernels use, in the arithmetic type T.
#pragma once

#include "core/precision.h"
#include "kernels/math.h"
#include "kernels/storage.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T>
struct Plan {
  Plan(const Problem& given, double divisor)
      : problem(given),
        exp(given.temperature),
        softcap(given.softcap ? given.softcap : 1),
        inverse_temperature(static_cast<T>(1 / given.temperature)),
        keep(static_cast<T>(1 - given.label_smoothing)),
        share(static_cast<T>(given.label_smoothing / given.classes)),
        z_loss(static_cast<T>(given.z_loss)),
        gradient_scale(given.grad_scale / divisor / given.temperature),
        hessian_scale(1 / divisor / given.temperature / given.temperature),
        has_labels(given.labels.data),
        has_probabilities(given.probabilities.data),
        has_mass(has_probabilities || given.label_smoothing != 0),
        has_loss(given.output == Output::gradient),
        keeps_exps(given.out.data && given.output != Output::log_softmax),
        derivatives_vanish(has_loss && divisor == 0),
        weight_storage(given.class_weight ? given.classes : 0),
        weights(given.class_weight ? weight_storage.get() : nullptr) {
    if (weights) copy_strided(given.class_weight, 1, given.classes, weight_storage.get(), 1);
  }

  const Problem& problem;
  const Exp<T> exp;
  const Softcap<T> softcap;
  const T inverse_temperature;
  // Class c carries the target mass weights[c] * (keep * q[c] + share).
  const T keep, share;
  const T z_loss;
  const double gradient_scale, hessian_scale;
  const bool has_labels, has_probabilities;
  // Whether mass lies on classes other than a label. The label's own `keep` is handled per row.
  const bool has_mass;
  const bool has_loss, keeps_exps, derivatives_vanish;
  const Buffer<T> weight_storage;
  const T* const weights;
};

// Whether float arithmetic has the range for these options. It never depends on a row's values.
inline bool float_suffices(const Problem& problem) {
  int found = has_extreme_options(problem);
  if (problem.class_weight) {
    for (Index c = 0; c < problem.classes; ++c) found |= is_extreme(problem.class_weight[c]);
  }
  return !found && problem.logits.type != Type::float64 && problem.classes <= INT32_MAX;
}

}  // namespace fused_xent::FUSED_XENT_TARGET
