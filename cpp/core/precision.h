// When float arithmetic lacks the range for a problem. Internal linkage keeps each instruction
// set's copy apart.
#pragma once

#include "fused_xent/fused_xent.h"

namespace fused_xent {

static inline bool is_extreme(double x) {
  const double size = __builtin_fabs(x);
  return (size > 0x1p30) | ((size < 0x1p-30) & (size != 0));
}

static inline bool has_extreme_options(const Problem& problem) {
  return is_extreme(problem.temperature) || is_extreme(problem.softcap) ||
         is_extreme(problem.z_loss) || is_extreme(problem.label_smoothing) ||
         is_extreme(problem.grad_scale) || is_extreme(problem.normalizer);
}

}  // namespace fused_xent
