// Chooses a kernel and spreads its groups of rows over threads. Built once per instruction set.
#include "runtime/kernels.h"

#include "losses/cross_entropy/long_row_kernel.h"
#include "losses/cross_entropy/tile_kernel.h"
#include "losses/divergence/kernel.h"
#include "losses/entropy_kernel.h"
#include "tiles/lane_mover.h"

namespace fused_xent::FUSED_XENT_TARGET {
namespace {

// Less work than this does not pay for waking a thread, or for claiming a range.
constexpr Index kElementsPerThread = 1 << 15, kLeastClaim = 1 << 13;
// Long ranges keep two threads from faulting in the same huge page.
constexpr Index kMostClaim = 1 << 22;
// A row's own bookkeeping costs about as much as this many classes.
constexpr Index kRowCost = 4;
// Up to these, transposing rows into lanes costs less than walking along a band, or along one row.
constexpr Index kLanesOrBand = 31, kLanesOrRow = 96;

// The total has the same bits on any number of threads: groups are fixed, and added in order.
template <class Kernel, class T>
double run_groups(const Plan<T>& plan, int threads, int threads_per_row) {
  const Problem& problem = plan.problem;
  const Index rows = Kernel::group_rows(plan), groups = divide_up(problem.rows, rows);
  threads = static_cast<int>(lesser(threads, groups));
  // A page between the threads' scratch keeps the hardware's prefetcher from stealing lines.
  const Index scratch_size =
      round_up(Kernel::scratch_size(plan, rows, threads_per_row), 16) + 4096 / sizeof(T);
  const Buffer<T> scratch(threads * scratch_size);
  const Buffer<double> losses(groups);
  const Index cost = rows * (problem.classes + kRowCost);
  parallel_for(groups, divide_up(kLeastClaim, cost), divide_up(kMostClaim, cost), threads,
               [&](Index begin, Index end, int slot) {
                 Kernel kernel(plan, rows, scratch.get() + slot * scratch_size, threads_per_row);
                 for (Index group = begin; group < end; ++group) {
                   const Index first = group * rows;
                   losses.get()[group] = kernel.run(first, lesser(rows, problem.rows - first));
                 }
               });
  return sum(losses.get(), groups);
}

// For contiguous rows this depends on their width and the options alone, and so do their bits.
template <class T>
bool suits_lanes(const Problem& problem, Index most_classes) {
  if (problem.classes <= most_classes) return true;
  // A tile of wide rows must be a small part of the logits.
  const Index least_rows = (problem.classes > 4096 ? 8 : 1) * PerRowVector<T>::kLanes;
  // Rows are cheap to transpose into lanes, but classes far apart are slow to gather into a row.
  const auto has_lanes = [&](const auto& matrix) {
    return matrix.data && is_class_major(matrix) && run_length(matrix, 0, problem.rows) >= 4;
  };
  return problem.rows >= least_rows &&
         (has_lanes(problem.logits) || has_lanes(problem.probabilities) || has_lanes(problem.out));
}

template <template <class, class> class Kernel, class T>
double run_whole_rows(const Plan<T>& plan, int threads) {
  return suits_lanes<T>(plan.problem, kLanesOrRow)
             ? run_groups<Kernel<T, LaneMover<T>>>(plan, threads, 1)
             : run_groups<Kernel<T, RowMover<T>>>(plan, threads, 1);
}

template <class T>
double run_in(const StagedProblem& problem, double divisor) {
  const Plan<T> plan(problem, divisor);
  const Index worthwhile = problem.rows * (problem.classes + kRowCost) / kElementsPerThread;
  const int threads = static_cast<int>(greater(1, lesser(problem.threads, worthwhile)));
  if (problem.divergence) return run_whole_rows<DivergenceKernel>(plan, threads);
  if (problem.is_entropy) return run_whole_rows<EntropyKernel>(plan, threads);
  const bool has_one_pass = plan.measures_from_label && !problem.softcap;
  if (suits_lanes<T>(problem, plan.streams && !problem.prediction ? kLanesOrBand : kLanesOrRow))
    return run_groups<TileKernel<T, LaneMover<T>>>(plan, threads, 1);
  if (has_one_pass && problem.classes <= BandSpan<T>::kMostClasses)
    return run_groups<TileKernel<T, RowMover<T, BandSpan<T>>>>(plan, threads, 1);
  if (problem.classes <= LongRowKernel<T>::widest_tile(plan)) {
    return run_groups<TileKernel<T, RowMover<T>>>(plan, threads, 1);
  }
  const int sharers = static_cast<int>(lesser(threads, problem.classes / (kElementsPerThread / 2)));
  const bool too_few_rows = problem.rows < 2 * sharers && problem.rows % threads != 0;
  if (too_few_rows) return run_groups<LongRowKernel<T>>(plan, 1, sharers);
  return run_groups<LongRowKernel<T>>(plan, threads, 1);
}

double run(const StagedProblem& problem, double divisor) {
  if (problem.rows == 0) return 0;
  if (problem.statistics && !problem.out.data && problem.classes > 1) {
    // Finishing reads no logits. With one width, every shard adds up the rows in the same order.
    StagedProblem narrow = problem;
    narrow.classes = 1, narrow.other_classes = problem.all_classes() - 1;
    return run(narrow, divisor);
  }
  return float_suffices(problem) ? run_in<float>(problem, divisor)
                                 : run_in<double>(problem, divisor);
}

}  // namespace

#define FX_QUOTE(name) #name
#define FX_NAME(name) FX_QUOTE(name)
const Kernels kernels{FX_NAME(FUSED_XENT_TARGET), scan, run};

}  // namespace fused_xent::FUSED_XENT_TARGET
