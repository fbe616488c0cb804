// The stages of a call apart, for rows whose classes are spread over several processes.
#pragma once

#include "fused_xent/fused_xent.h"

namespace fused_xent {

// One row's statistics. _backends/protocol.py defines them, and has the same layout.
struct Statistics {
  double max, rest, mass, gap, low_mass, top_mass, label_logit;
};

struct Divergence {
  double teacher_share, student_share;  // of the mixture
  double teacher_softcap;
};

// The matrices hold one shard of the classes. Labels and class weights refer to all of them.
struct StagedProblem : Problem {
  std::int64_t first_class = 0, other_classes = 0;
  std::int64_t all_classes() const { return classes + other_classes; }

  // If given, this receives each row's statistics, and the call ends there.
  Statistics* measured = nullptr;
  // If given, these are the whole rows' statistics, and the call finishes and writes from them.
  const Statistics* statistics = nullptr;

  // For a gradient that will be scaled again. If given, a row whose scaled gradient would come near
  // to being flushed gets neither `grad_scale` nor its row weight, and this column says which.
  bool* is_unscaled = nullptr;

  // If given, the loss is this divergence, and `probabilities` holds the teacher's logits.
  const Divergence* divergence = nullptr;
  // If set, `logits` holds weights, and a row's loss is their entropy.
  bool is_entropy = false;
};

double evaluate_stages(const StagedProblem& problem);

// Returns the mean's denominator. `row_weights`, if given, receives 0 for an ignored row.
double scan(const StagedProblem& problem, double* row_weights);

}  // namespace fused_xent
