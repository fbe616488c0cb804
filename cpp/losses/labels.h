// Reading labels, and the scan that checks them and finds the mean's denominator.
#pragma once

#include "runtime/kernels.h"
#include "runtime/thread_pool.h"
#include "simd/math.h"
#include "tiles/row_set.h"
#include "tiles/storage.h"
#include "tiles/transpose.h"

namespace fused_xent::FUSED_XENT_TARGET {

constexpr int kNotCounted = -1, kBadLabel = -2;

// Decodes the whole vectors among `n` labels, and returns how many labels that was. `signs` becomes
// negative if any does not count.
template <class V, class Label, class I, class Decode>
FX_INLINE Index decode_vectors(const Label* labels, Index n, I* classes, I& signs, Decode decode) {
  V all = 0;
  Index i = 0;
  for (; i + V::kLanes <= n; i += V::kLanes) {
    for (unsigned line = 0; line < V::kLanes; line += 64 / sizeof(Label))
      __builtin_prefetch(labels + i + line + kMaxGroup);
    const V decoded = decode(labels + i);
    if constexpr (sizeof(typename V::Element) == sizeof(I)) {
      decoded.store(classes + i);
    } else {
      typename V::Element lanes[V::kLanes];
      decoded.store(lanes);
      for (int lane = 0; lane < V::kLanes; ++lane) classes[i + lane] = static_cast<I>(lanes[lane]);
    }
    all = all | decoded;
  }
  signs = -I{fold_lanes(fold_parts(all, Or{}), Or{}) < 0};
  return i;
}

// Returns whether all are classes that count.
template <class Label, class I>
bool decode_labels(const StagedProblem& problem, Index first, Index n, I* __restrict classes) {
  const Label* labels = static_cast<const Label*>(problem.labels.data) + first;
  // A type that holds every label and every class exactly. Narrow lanes are faster.
  using Wide = std::conditional_t<std::is_integral_v<Label>,
                                  std::conditional_t<sizeof(I) == 4, Label, Index>, double>;
  const Wide end = static_cast<Wide>(problem.all_classes());
  const Wide ignored = static_cast<Wide>(problem.ignore_index);
  const bool fits = std::is_integral_v<Wide> || static_cast<double>(ignored) < 0x1p63;
  const bool ignores =
      problem.has_ignore_index && fits && static_cast<Index>(ignored) == problem.ignore_index;
  const Wide if_ignored = ignores ? kNotCounted : kBadLabel;
  const Wide skipped = ignores ? ignored : -1;
  Index i = 0;
  I signs = 0;
  // Compilers vectorise these two cases badly, or not at all.
  if constexpr (std::is_same_v<Label, std::int64_t> && sizeof(I) == 4) {
    using V = Vec<I, 2>;
    i = decode_vectors<V>(labels, n, classes, signs, [&](const Label* from) FX_LAMBDA {
      V low, high;
      for (int part = 0; part < 2; ++part) {
        const auto words = Block<float, 2>::from_rows(from + part * kWidth<I>);
        low.part[part] = (Native<I>)words.part[!kLittleEndian];
        high.part[part] = (Native<I>)words.part[kLittleEndian];
      }
      const V checked =
          select((high == 0) & (low.template as<std::uint32_t>() < end), low, kBadLabel);
      return select((low == I(skipped)) & (high == I(skipped >> 32)), I(if_ignored), checked);
    });
  } else if constexpr (std::is_floating_point_v<Label>) {
    using V = Vec<Label, 2>;
    // Adding this rounds a smaller number to an integer, which is then in the low bits.
    constexpr Label kRound = Index{1} << Format<Label>::kMantissa;
    const Label narrow_skipped = Label(skipped) == skipped ? Label(skipped) : kNaN<Label>;
    i = decode_vectors<typename V::Mask>(
        labels, end < kRound ? n : 0, classes, signs, [&](const Label* from) FX_LAMBDA {
          const V label = V::load(from), rounded = label + kRound;
          const auto whole =
              rounded.template as<Int<Label>>() - V(kRound).template as<Int<Label>>();
          const auto is_class = (label >= 0) & (label < Label(end)) & (rounded - kRound == label);
          return select(label == narrow_skipped, Int<Label>(if_ignored),
                        select(is_class, whole, kBadLabel));
        });
  }
  for (; i < n; ++i) {
    const Wide label = labels[i], other = label == skipped ? if_ignored : kBadLabel;
    if constexpr (std::is_integral_v<Label>) {
      using Unsigned = std::make_unsigned_t<Wide>;
      classes[i] =
          static_cast<I>(((Unsigned(label) < Unsigned(end)) & (label != skipped)) ? label : other);
    } else {
      const Wide in_range = ((label >= 0) & (label < end) & (label != skipped)) ? label : other;
      const I whole = static_cast<I>(in_range);
      classes[i] = static_cast<Wide>(whole) == in_range ? whole : kBadLabel;
    }
    signs |= classes[i];
  }
  return signs >= 0;
}

// Each row's class, kNotCounted or kBadLabel. Without labels every row counts, as class 0.
// Returns whether all count.
template <class I>
bool read_labels(const StagedProblem& problem, Index first, Index n, I* classes) {
  if (!problem.labels.data) {
    for (Index i = 0; i < n; ++i) classes[i] = 0;
    return true;
  }
  switch (problem.labels.type) {
    case Type::int32:
      return decode_labels<std::int32_t>(problem, first, n, classes);
    case Type::float32:
      return decode_labels<float>(problem, first, n, classes);
    case Type::float64:
      return decode_labels<double>(problem, first, n, classes);
    default:
      return decode_labels<std::int64_t>(problem, first, n, classes);
  }
}

inline void read_row_weights(const StagedProblem& problem, Index first, Index n, double* weights) {
  const Column& column = problem.row_weight;
  if (column.data)
    return load(column.type, advance(column.data, column.type, first), 1, n, weights);
  for (Index i = 0; i < n; ++i) weights[i] = 1;
}

// The weight of each row's class, or 0 if the row does not count.
template <class I, class T>
FX_PASS void weights_of(const I* __restrict labels, Index n, const T* __restrict by_class,
                        Index classes, T* __restrict weights) {
  Index i = 0;
  if constexpr (native::kPermutesFreely) {
    T table[2 * kWidth<T>] = {};
    const bool fits = classes <= 2 * kWidth<T>;
    if (fits) copy_strided(by_class, 1, classes, table, 1);
    for (; fits && i + kWidth<T> <= n; i += kWidth<T>) {
      Int<T> lanes[kWidth<T>];
      for (int lane = 0; lane < kWidth<T>; ++lane)
        lanes[lane] = static_cast<Int<T>>(labels[i + lane]);
      const auto label = Vec<Int<T>>::load(lanes);
      select(label >= 0, look_up(table, label.template as<T>()), 0).store(weights + i);
    }
  }
#pragma GCC unroll 4
  for (Index j = i; j < n; ++j) weights[j] = by_class[labels[j] < 0 ? 0 : labels[j]];
  for (; i < n; ++i) weights[i] = labels[i] < 0 ? 0 : weights[i];
}

constexpr Index kScanRows = 1024;

template <class I>
LabelScan scan_rows(const StagedProblem& problem, Index first, Index n, double* row_weights) {
  const double* class_weight = problem.labels.data ? problem.class_weight : nullptr;
  const bool has_weights = class_weight || problem.row_weight.data || row_weights;
  I classes[kScanRows];
  I counted = static_cast<I>(n), bad = 0;
  if (!read_labels(problem, first, n, classes)) {
    for (Index i = 0; i < n; ++i) counted -= classes[i] < 0, bad += classes[i] == kBadLabel;
  }
  for (Index i = 0; bad; ++i) {
    if (classes[i] == kBadLabel) return {0, first + i};
  }
  if (!has_weights) return {static_cast<double>(counted), -1};

  double weights[kScanRows];
  if (!problem.row_weight.data && !row_weights) {
    weights_of(classes, n, class_weight, problem.all_classes(), weights);
    return {sum(weights, n), -1};
  }
  read_row_weights(problem, first, n, weights);
  for (Index i = 0; i < n; ++i) weights[i] = classes[i] >= 0 ? weights[i] : 0;
  if (row_weights) copy_strided(weights, 1, n, row_weights + first, 1);
  if (class_weight) {
    double by_class[kScanRows];
    weights_of(classes, n, class_weight, problem.all_classes(), by_class);
    for (Index i = 0; i < n; ++i) weights[i] *= weights[i] == 0 ? 0 : by_class[i];
  }
  return {sum(weights, n), -1};
}

inline LabelScan scan(const StagedProblem& problem, double* row_weights) {
  const auto scan_part = [&](Index part) {
    const Index first = part * kScanRows, n = lesser(kScanRows, problem.rows - first);
    return problem.all_classes() <= INT32_MAX
               ? scan_rows<std::int32_t>(problem, first, n, row_weights)
               : scan_rows<std::int64_t>(problem, first, n, row_weights);
  };
  const Index parts = divide_up(problem.rows, kScanRows);
  if (parts == 1) return scan_part(0);

  const Buffer<LabelScan> scans(parts);
  parallel_for(parts, 32, 1024, problem.threads, [&](Index begin, Index end, int) {
    for (Index part = begin; part < end; ++part) scans.get()[part] = scan_part(part);
  });
  CompensatedSum<double> total;
  for (Index part = 0; part < parts; ++part) {
    if (scans.get()[part].bad_row >= 0) return scans.get()[part];
    total.add(scans.get()[part].denominator);
  }
  return {total.value(), -1};
}

}  // namespace fused_xent::FUSED_XENT_TARGET
