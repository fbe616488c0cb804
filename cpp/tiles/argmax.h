// The first class of the largest logit. As in NumPy, the first NaN beats everything.
#pragma once

#include "tiles/band_span.h"
#include "tiles/lane_span.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class V>
FX_INLINE auto beats(V x, V best) {
  return (x > best) | ((x != x) & (best == best));
}

// For each row of the span, the best value and its class.
template <class T>
void find_best(const LaneSpan<T> span, Plane<const T> x, T* values, Int<T>* classes) {
  using V = typename LaneSpan<T>::Value;
  V best = -kInfinity<T>;
  typename V::Mask best_class = 0;
  span.each([&](auto at) FX_LAMBDA {
    const auto better = beats(at.load(x), best);
    best = select(better, at.load(x), best);
    best_class = select(better, static_cast<Int<T>>(at.cls), best_class);
  });
  best.store(values);
  best_class.store(classes);
}

template <class T>
void find_best(const RowSpan<T> span, const T* x, T* value, Int<T>* cls) {
  constexpr Index kLanes = LaneSpan<T>::kRows;
  T values[kLanes], best = -kInfinity<T>;
  Int<T> steps[kLanes];
  Index best_class = 0;
  find_best(LaneSpan<T>{span.classes / kLanes}, {x, 1, kLanes}, values, steps);
  const auto consider = [&](T candidate, Index c) {
    if (beats(candidate, best) || (!beats(best, candidate) && c < best_class))
      best = candidate, best_class = c;
  };
  for (Index lane = 0; lane < kLanes; ++lane) consider(values[lane], steps[lane] * kLanes + lane);
  for (Index c = span.classes / kLanes * kLanes; c < span.classes; ++c) consider(x[c], c);
  *value = best, *cls = static_cast<Int<T>>(best_class);
}

template <class T>
void find_best(const BandSpan<T> span, Plane<const T> x, T* values, Int<T>* classes) {
  for (Index i = 0; i < span.kRows; ++i)
    find_best(RowSpan<T>{span.classes}, x[i].data, values + i, classes + i);
}

// A class with the largest value, for a row in which a NaN is caught elsewhere.
template <class T>
Index find_top(const RowSpan<T> span, const T* x) {
  constexpr Index kBlock = 8 * RowSpan<T>::kStep;
  T best = kLowest<T>;
  Index first = 0;
  for (Index begin = 0; begin < span.classes; begin += kBlock) {
    const Index from = lesser(begin, greater(0, span.classes - kBlock));
    const T top = RowSpan<T>{lesser(kBlock, span.classes)}.largest(x + from);
    if (top > best) best = top, first = from;
  }
  while (x[first] != best && first + 1 < span.classes) ++first;
  return first;
}

}  // namespace fused_xent::FUSED_XENT_TARGET
