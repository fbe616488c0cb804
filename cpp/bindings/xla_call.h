// The custom call that fused_xent/jax/_custom_call.py emits. It runs without Python.
//
// Its one attribute holds the Options. Targets are int32 labels or probabilities. The operands of
// kLoss and kGradient end with the traced options, and then the class weights.
#pragma once

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstring>

#include "bindings/c_order.h"
#include "bindings/xla_abi.h"
#include "runtime/stages.h"
#include "runtime/thread_pool.h"

namespace fused_xent::xla {

// The early gradient is that of the losses times `likely_upstream`, but for the rows in which that
// factor would lose digits. It comes after the column `is_unscaled`, which marks those.
enum Step {
  kLoss,      // logits, targets -> losses, and if asked the early gradient
  kGradient,  // logits, targets, upstream gradients -> gradient
  kRescale,  // early gradient, is_unscaled, upstream gradients or one for all -> gradient, in place
};

struct Options {
  double step, class_axis, likely_upstream, has_weight;
  double loss[5];  // in alphabetical order, with NaN for one that is traced
};

// The cell that `set_num_threads` writes.
inline const volatile int* thread_count = nullptr;
inline int minor_version = 0;

inline Type core_type(const Buffer& buffer) {
  switch (buffer.type) {
    case kFloat16:
      return Type::float16;
    case kBfloat16:
      return Type::bfloat16;
    case kFloat32:
      return Type::float32;
    default:
      return Type::float64;
  }
}

// Faulting in small pages costs several times as much as the kernel.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::int64_t bytes) {
#if defined(__linux__)
  if (bytes < 1 << 22) return;
  const auto skipped = -reinterpret_cast<std::uintptr_t>(data) % sysconf(_SC_PAGESIZE);
  madvise(static_cast<char*>(data) + skipped, bytes - skipped, MADV_HUGEPAGE);
#endif
}

// For float32 and float64.
inline double element(const void* data, Type type, std::int64_t i) {
  return type == Type::float32 ? static_cast<const float*>(data)[i]
                               : static_cast<const double*>(data)[i];
}

// A compiled program cannot raise, so a label that is no class makes its row NaN. A row without an
// upstream gradient still gets none.
inline void evaluate_with_bad_labels(StagedProblem problem) {
  const auto* const given = static_cast<const std::int32_t*>(problem.labels.data);
  const Column upstream = problem.row_weight;
  std::vector<std::int32_t> labels(given, given + problem.rows);
  std::vector<double> weights(problem.rows);
  for (std::int64_t r = 0; r < problem.rows; ++r) {
    weights[r] = upstream.data ? element(upstream.data, upstream.type, r) : 1;
    if ((given[r] < 0 || given[r] >= problem.classes) && given[r] != problem.ignore_index)
      labels[r] = 0, weights[r] = weights[r] == 0 ? 0 : NAN;
  }
  problem.labels.data = labels.data(), problem.row_weight = {weights.data(), Type::float64};
  evaluate_stages(problem);
}

// `traced` points to the operands that follow a step's own. `weights` must outlive the problem.
inline void read_loss(const Options& options, const Buffer* const* traced, Problem& problem,
                      std::vector<double>& weights) {
  double* const fields[] = {&problem.focal_gamma, &problem.label_smoothing, &problem.softcap,
                            &problem.temperature, &problem.z_loss};
  for (int i = 0; i < 5; ++i) {
    *fields[i] = options.loss[i];
    if (std::isnan(options.loss[i]))
      *fields[i] = element((*traced)->data, core_type(**traced), 0), ++traced;
  }
  if (!options.has_weight) return;
  weights.resize(problem.classes);
  for (std::int64_t c = 0; c < problem.classes; ++c)
    weights[c] = element((*traced)->data, core_type(**traced), c);
  problem.class_weight = weights.data();
}

// Zeros stay zeros, and so does a row without an upstream gradient, whatever the other factor is.
template <class T>
void rescale(const Problem& problem, std::int64_t inner, T* grad, const std::uint8_t* is_unscaled,
             const Buffer& factors, T likely) {
  const std::int64_t classes = problem.classes, least = 1 + (1 << 15) / classes;
  const T* upstream = static_cast<const T*>(factors.data);
  const std::int64_t given = factors.axes ? problem.rows : 1;
  // Comparing each with the next finds whether all are equal, at the speed of memory.
  const bool is_likely =
      *upstream == likely && !std::memcmp(upstream, upstream + 1, (given - 1) * sizeof(T));
  if (is_likely && !std::memchr(is_unscaled, true, problem.rows)) return;
  const std::vector<T> repeated(factors.axes ? 0 : problem.rows, *upstream);
  if (!factors.axes) upstream = repeated.data();
  // A row's scale is undone before it gets its own, because the product of the two could overflow.
  const auto undoing = [=, inverse = 1 / likely](std::int64_t r) {
    return is_unscaled[r] ? 1 : inverse;
  };
  const auto scaled = [](T x, T undo, T factor) {
    return (factor != 0 ? x : 0) * undo * (x != 0 ? factor : 0);
  };
  const auto rescale_rows = [=](std::int64_t begin, std::int64_t end, int) {
    for (std::int64_t r = begin; r < end; ++r) {
      if (is_likely && !is_unscaled[r]) continue;
      const T undo = undoing(r), factor = upstream[r];
      T* const row = grad + r * classes;
      if (const T both = undo * factor; std::isnormal(both)) {
        for (std::int64_t c = 0; c < classes; ++c) row[c] *= both;
      } else {
        for (std::int64_t c = 0; c < classes; ++c) row[c] = scaled(row[c], undo, factor);
      }
    }
  };
  const auto rescale_runs = [=](std::int64_t begin, std::int64_t end, int) {
    for (std::int64_t r = begin, run; r < end; r += run) {
      run = std::min(end - r, inner - r % inner);
      const auto rescale_run = [&](auto undo) {
        T* x = grad + r / inner * inner * classes + r % inner;
        for (std::int64_t c = 0; c < classes; ++c, x += inner) {
          for (std::int64_t i = 0; i < run; ++i) x[i] = scaled(x[i], undo(r + i), upstream[r + i]);
        }
      };
      if (std::memchr(is_unscaled + r, true, run)) {
        rescale_run(undoing);
      } else if (!is_likely) {
        rescale_run([undo = undoing(r)](std::int64_t) { return undo; });
      }
    }
  };
  inner == 1 ? parallel_for(problem.rows, least, 64 * least, problem.threads, rescale_rows)
             : parallel_for(problem.rows, least, 64 * least, problem.threads, rescale_runs);
}

inline void run(const Call& call) {
  const Buffer &logits = *call.operands.items[0], &targets = *call.operands.items[1],
               &grad = *call.results.items[call.results.count - 1];
  Options options;
  std::memcpy(&options, static_cast<const ArrayAttribute*>(call.attributes.items[0])->data,
              sizeof options);
  const auto class_axis = static_cast<std::int64_t>(options.class_axis);
  StagedProblem problem;
  problem.reduction = Reduction::none, problem.threads = *thread_count;
  problem.classes = logits.shape[class_axis], problem.rows = 1;
  std::int64_t inner = 1;
  for (std::int64_t axis = 0; axis < logits.axes; ++axis) {
    if (axis != class_axis) problem.rows *= logits.shape[axis];
    if (axis > class_axis) inner *= logits.shape[axis];
  }
  const Type type = core_type(logits);
  const std::int64_t bytes = problem.rows * problem.classes *
                             (type == Type::float64   ? 8
                              : type == Type::float32 ? 4
                                                      : 2);
  if (options.step == kRescale) {
    // XLA's partitioner forgets that the result should share the operand's memory.
    if (grad.data != logits.data) {
      prefer_huge_pages(grad.data, bytes);
      std::memcpy(grad.data, logits.data, bytes);
    }
    const auto in = [&](auto likely) {
      using T = decltype(likely);
      rescale(problem, inner, static_cast<T*>(grad.data),
              static_cast<const std::uint8_t*>(call.operands.items[1]->data),
              *call.operands.items[2], likely);
    };
    return type == Type::float32 ? in(static_cast<float>(options.likely_upstream))
                                 : in(options.likely_upstream);
  }
  std::vector<double> weights;
  read_loss(options, call.operands.items + (options.step == kLoss ? 2 : 3), problem, weights);
  set_c_order(problem.logits, logits.data, type, problem, inner);
  if (options.step == kLoss) {
    problem.row_loss = call.results.items[0]->data, problem.grad_scale = options.likely_upstream;
    if (call.results.count > 1)
      problem.is_unscaled = static_cast<bool*>(call.results.items[1]->data);
  } else {
    const Buffer& upstream = *call.operands.items[2];
    problem.row_weight = {upstream.data, core_type(upstream)};
  }
  if (grad.axes == logits.axes) {
    set_c_order(problem.out, grad.data, type, problem, inner);
    prefer_huge_pages(grad.data, bytes);
  }
  if (targets.axes == logits.axes) {
    set_c_order(problem.probabilities, targets.data, core_type(targets), problem, inner);
  } else {
    problem.labels = {targets.data, Type::int32};
  }
  try {
    evaluate_stages(problem);
  } catch (const BadLabel&) {
    evaluate_with_bad_labels(problem);
  }
}

inline Error* handle(Call* call) {
  if (Extension* const asked = call->prefix.extensions; asked && asked->kind == kMetadataQuery) {
    // Python registers the call only with versions that have these structs.
    Metadata& answer = *reinterpret_cast<MetadataQuery*>(asked)->answer;
    answer.version = {{sizeof(Version), nullptr}, 0, minor_version}, answer.traits = 0;
    return nullptr;
  }
  try {
    run(*call);
    return nullptr;
  } catch (const std::exception& failure) {
    NewError error{{sizeof error, nullptr}, failure.what(), kInternalError};
    return call->runtime->make_error(&error);
  }
}

}  // namespace fused_xent::xla
