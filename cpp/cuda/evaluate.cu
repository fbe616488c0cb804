// Chooses a kernel and a team for the rows, and enqueues the work.
#include "cuda/evaluate.h"

#include <algorithm>

#include "core/float_mode.h"
#include "core/precision.h"
#include "cuda/row_kernel.cuh"

namespace fused_xent::cuda {
namespace {

constexpr Index divide_up(Index n, Index unit) { return (n + unit - 1) / unit; }

// Several blocks on a multiprocessor let one compute while the others wait for memory. The first
// figure is preferred, and beyond the second a row is read again rather than held.
constexpr Index kPreferredBytes = 40 << 10, kMostBytes = 112 << 10;
constexpr int kLargestCluster = 8;

template <class S>
Grid choose_team(RowArguments& arguments, const Limits& limits) {
  const Problem& problem = arguments.problem;
  // A skewed row touches one slot more.
  const Index slots = divide_up(problem.classes + Slot<S>::kSize - 1, Slot<S>::kSize);
  const Index row_step = std::abs(problem.logits.strides[problem.logits.axes - 1]);
  // Where neighbouring rows lie together, a lane for each row keeps the accesses coalesced.
  const bool class_major = row_step == 1 && problem.rows >= 4096;

  int lanes = 1, blocks = 1;
  if (!class_major) {
    while (lanes < 32 && 4 * lanes < slots) lanes *= 2;
    if (slots > 9 * 32) lanes = kBlockThreads;
    while (limits.has_clusters && blocks < kLargestCluster && 16 * slots > blocks * kPreferredBytes)
      blocks *= 2;
  }
  const Index held_bytes = divide_up(slots, lanes * blocks) * 16 * kBlockThreads;
  arguments.lanes = lanes, arguments.blocks = blocks;
  arguments.held = held_bytes <= std::min<Index>(kMostBytes, limits.shared_bytes - kReductionBytes);
  return {divide_up(problem.rows, kBlockThreads / lanes) * blocks, kBlockThreads, blocks,
          static_cast<int>(kReductionBytes + (arguments.held ? held_bytes : 0))};
}

template <class S>
void launch_rows(RowArguments& arguments, const Launch& where) {
  const Problem& problem = arguments.problem;
  auto kernel = solve_rows<S, double, false>;
  if constexpr (sizeof(S) < 8) {
    const bool plain = problem.labels.data && problem.label_smoothing == 0 &&
                       problem.softcap == 0 && !problem.hessian.data && !problem.entropy &&
                       !problem.prediction && !(problem.class_weight && problem.z_loss != 0);
    // The host cannot see whether the class weights fit a float.
    const bool float_suffices = !has_extreme_options(problem) && (plain || !problem.class_weight);
    if (float_suffices) kernel = plain ? solve_rows<S, float, true> : solve_rows<S, float, false>;
  }
  const Grid grid = choose_team<S>(arguments, limits_of(kernel, where.device));
  launch(kernel, grid, where.stream, arguments);
}

// Many terms are summed in parts first.
void launch_sum(SumArguments arguments, const Launch& where) {
  const Index parts = std::min(kPartialSums, arguments.count / 2048);
  if (parts > 1) {
    double* const partial = where.workspace + 1;
    const SumArguments first{arguments.problem, arguments.terms, arguments.count, parts,
                             partial,           nullptr,         nullptr};
    launch(sum_rows, {parts, kBlockThreads, 1, kReductionBytes}, where.stream, first);
    arguments.terms = partial, arguments.count = parts;
  }
  launch(sum_rows, {1, kBlockThreads, 1, kReductionBytes}, where.stream, arguments);
}

}  // namespace

void evaluate(const Problem& problem, const Launch& where) {
  const FloatMode mode;
  const DeviceGuard guard(where.device);
  const double* divisor = where.normalizer;
  if (problem.reduction == Reduction::mean && !divisor && problem.normalizer < 0) {
    launch_sum({problem, nullptr, problem.rows, 1, where.workspace, nullptr, nullptr}, where);
    divisor = where.workspace;
  }

  const bool reduces = problem.reduction != Reduction::none;
  double* const losses = reduces ? where.workspace + 1 + kPartialSums : nullptr;
  const double rate = 1.4426950408889634 / problem.temperature;
  const float rate_below = std::nextafter(static_cast<float>(rate), 0.0f);
  RowArguments arguments{problem, divisor,    where.grad_scale,
                         losses,  1,          1,
                         false,   rate_below, static_cast<float>(rate - rate_below)};
  if (problem.rows > 0) {
    switch (problem.logits.type) {
      case Type::float16:
        launch_rows<Float16>(arguments, where);
        break;
      case Type::bfloat16:
        launch_rows<BFloat16>(arguments, where);
        break;
      case Type::float32:
        launch_rows<float>(arguments, where);
        break;
      default:
        launch_rows<double>(arguments, where);
    }
  }
  if (reduces) launch_sum({problem, losses, problem.rows, 1, nullptr, where.loss, divisor}, where);
}

}  // namespace fused_xent::cuda
