// The loss on a CUDA device. Every pointer of the Problem is a device pointer.
#pragma once

#include "fused_xent/fused_xent.h"

namespace fused_xent::cuda {

constexpr std::int64_t kPartialSums = 256;

struct Launch {
  int device;
  void* stream;
  double* workspace;  // rows + kPartialSums + 1 of them
  void* loss;         // for the mean or the sum, in the type of `row_loss`
  // If given, these take the place of the Problem's numbers.
  const double *normalizer, *grad_scale;
};

// Enqueues the work and returns: no synchronisation, and no allocation. A bad label gives a NaN
// row. Throws std::runtime_error if a CUDA call fails.
void evaluate(const Problem& problem, const Launch& launch);

}  // namespace fused_xent::cuda
