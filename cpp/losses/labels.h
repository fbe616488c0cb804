// Reading labels, and the scan that checks them and finds the mean's denominator.
#pragma once

#include "runtime/kernels.h"
#include "runtime/thread_pool.h"
#include "tiles/storage.h"

namespace fused_xent::FUSED_XENT_TARGET {

constexpr int kNotCounted = -1, kBadLabel = -2;

constexpr bool kLittleEndian = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__;

// In each chunk, every other word of the first register and then of the second.
template <int First>
struct EveryOther {
  static constexpr int at(int lane) {
    return lane / 4 * 4 + lane % 2 * 2 + First + lane % 4 / 2 * kWidth<float>;
  }
};

template <class Label, class I>
void decode_labels(const StagedProblem& problem, Index first, Index n, I* __restrict classes) {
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
  if constexpr (std::is_same_v<Label, std::int64_t> && sizeof(I) == 4) {
    // Compilers narrow these slowly, so compare their low and high words apart.
    using V = Vec<I>;
    for (; i + V::kLanes <= n; i += V::kLanes) {
      const char* from = reinterpret_cast<const char*>(labels + i);
      const native::F32 a = native::load_chunks(from, 32), b = native::load_chunks(from + 16, 32);
      V low, high;
      low.part[0] = (Native<I>)native::shuffle<EveryOther<!kLittleEndian>>(a, b);
      high.part[0] = (Native<I>)native::shuffle<EveryOther<kLittleEndian>>(a, b);
      const V checked = select((high == 0) & (low >= 0) & (low < I(end)), low, kBadLabel);
      select((low == I(skipped)) & (high == I(skipped >> 32)), I(if_ignored), checked)
          .store(classes + i);
    }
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
  }
}

// Each row's class, kNotCounted or kBadLabel. Without labels every row counts, as class 0.
template <class I>
void read_labels(const StagedProblem& problem, Index first, Index n, I* classes) {
  if (!problem.labels.data) {
    for (Index i = 0; i < n; ++i) classes[i] = 0;
    return;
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

constexpr Index kScanRows = 1024;

template <class I>
LabelScan scan_rows(const StagedProblem& problem, Index first, Index n, double* row_weights) {
  I classes[kScanRows];
  read_labels(problem, first, n, classes);
  I counted = 0, bad = 0;
  for (Index i = 0; i < n; ++i) counted += classes[i] >= 0, bad += classes[i] == kBadLabel;
  for (Index i = 0; bad; ++i) {
    if (classes[i] == kBadLabel) return {0, first + i};
  }
  const double* class_weight = problem.labels.data ? problem.class_weight : nullptr;
  if (!class_weight && !problem.row_weight.data && !row_weights)
    return {static_cast<double>(counted), -1};

  double weights[kScanRows];
  read_row_weights(problem, first, n, weights);
  for (Index i = 0; i < n; ++i) weights[i] = classes[i] >= 0 ? weights[i] : 0;
  if (row_weights) copy_strided(weights, 1, n, row_weights + first, 1);
  if (class_weight) {
    for (Index i = 0; i < n; ++i) weights[i] *= weights[i] == 0 ? 0 : class_weight[classes[i]];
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
