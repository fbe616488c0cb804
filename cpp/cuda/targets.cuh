// Each row's label and weight, and the sums over rows.
#pragma once

#include "cuda/memory.cuh"

namespace fused_xent::cuda {

struct Target {
  Index label = 0;  // always a class
  bool is_bad = false;
  double weight = 1;  // 0 if the row does not count
};

FX_DEVICE Target read_target(const Problem& problem, Index row) {
  Target target;
  const Column &labels = problem.labels, &weights = problem.row_weight;
  if (weights.data) target.weight = read_as<double>(weights.type, weights.data, row);
  if (!labels.data) return target;

  Index label = -1;
  bool is_whole = true;
  if (labels.type == Type::int64) {
    label = static_cast<const std::int64_t*>(labels.data)[row];
  } else if (labels.type == Type::int32) {
    label = static_cast<const std::int32_t*>(labels.data)[row];
  } else {
    const double value = read_as<double>(labels.type, labels.data, row);
    is_whole = value >= -0x1p63 && value < 0x1p63 && value == floor(value);
    if (is_whole) label = static_cast<Index>(value);
  }
  if (is_whole && problem.has_ignore_index && label == problem.ignore_index) {
    target.weight = 0;
  } else if (label >= 0 && label < problem.classes) {
    target.label = label;
  } else {
    target.is_bad = true;
  }
  return target;
}

// A mean's divisor is on the device, unless the caller gave a number.
FX_DEVICE double divisor_of(const Problem& problem, const double* on_device) {
  if (problem.reduction != Reduction::mean) return 1;
  return on_device ? *on_device : problem.normalizer;
}

FX_DEVICE void write_per_row(const Problem& problem, void* column, Index row, double value) {
  if (!column) return;
  if (problem.logits.type == Type::float64) {
    static_cast<double*>(column)[row] = value;
  } else {
    static_cast<float*>(column)[row] = static_cast<float>(value);
  }
}

// Adds `count` terms in a fixed order: `terms`, or else the rows' shares of the denominator.
struct SumArguments {
  Problem problem;
  const double* terms;
  Index count, blocks;
  double* totals;  // one for each block
  // If given, the one block's total goes here, over the divisor.
  void* loss;
  const double* divisor;
};

FX_KERNEL(kBlockThreads) void sum_rows(FX_CONSTANT SumArguments arguments) {
  const Problem& problem = arguments.problem;
  Team team(kBlockThreads, 1);
  CompensatedSum<double> sum;
  for (Index row = team.number * team.size + team.rank; row < arguments.count;
       row += arguments.blocks * team.size) {
    if (arguments.terms) {
      sum.add(arguments.terms[row]);
    } else if (const Target target = read_target(problem, row); target.weight != 0) {
      sum.add(target.weight * (problem.labels.data && problem.class_weight
                                   ? problem.class_weight[target.label]
                                   : 1));
    }
  }
  double total[] = {sum.value()};
  team.reduce(total, Add{});
  if (team.rank != 0) return;
  if (!arguments.loss) {
    arguments.totals[team.number] = total[0];
    return;
  }
  const double divisor = divisor_of(problem, arguments.divisor),
               loss = divisor == 0 ? NAN : total[0] / divisor;
  write_per_row(problem, arguments.loss, 0, loss);
}

}  // namespace fused_xent::cuda
