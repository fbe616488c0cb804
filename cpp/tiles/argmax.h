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
  // Counting from the row's end makes the first class the largest.
  using Places = Vec<Int<T>>;
  const auto later = [](Places a, Places b) FX_LAMBDA { return select(a > b, a, b); };
  const Places to_end = static_cast<Int<T>>(span.classes) - span.lanes();
  const T top = span.largest(x);
  Places of_top = 0, of_nan = 0;
  for (Index next = 0; next < span.classes; next += kWidth<T>) {
    const Index at = lesser(next, span.classes - kWidth<T>);
    const auto logits = Vec<T>::load(x + at);
    const Places places = to_end - static_cast<Int<T>>(at);
    of_top = later(of_top, select(logits == top, places, 0));
    of_nan = later(of_nan, select(logits != logits, places, 0));
  }
  const Int<T> nan = fold_lanes(of_nan, later), found = nan ? nan : fold_lanes(of_top, later);
  *cls = found ? static_cast<Int<T>>(span.classes - found) : 0;
  *value = x[*cls];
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
