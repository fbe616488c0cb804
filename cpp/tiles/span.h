// What the ways to walk over classes share. Each pass is written once, against the cursor of any.
//
// A span covers the classes of kRows rows, and `Value` holds one number for each of those rows.
//   each(body)         runs a body that takes a cursor
//   write(to, body)    stores what the body returns; it may read `to`
//   write_except(...)  the same, but one class of each row gets a given value
//   pick(values, cls)  one class of each row, or -inf if it lies outside the span
//   sum(body)          adds up the Pair that the body returns, over at most 64 blocks of classes
//   long_sum(body)     the same for any number, with one copy less of the body; not in a band
//   largest(values)    the maximum, at least kLowest; a NaN may or may not show in it
//
// A cursor loads, stores and prefetches at its place. Its `bounded` makes logits safe to
// exponentiate against a reference below their maximum, and puts -inf at one class of each row.
#pragma once

#include "tiles/row_set.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class V>
struct Pair {
  V first, second;
};
template <class V>
FX_INLINE Pair<V> pair(V first, V second = V(0)) {
  return {first, second};
}

// Memory to fetch ahead of its use, and how many bytes of it go with each row and each class.
struct Stream {
  // So many bytes ahead is enough for a pass that reads at a steady pace.
  static constexpr Index kNear = 8192;

  std::uintptr_t start;
  Index row_bytes = 0, class_bytes = 0;

  FX_INLINE void prefetch(Index row, Index cls, Index offset = 0) const {
    const auto address = start + row * row_bytes + cls * class_bytes + offset;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }
};

// No lane adds more terms than this in a row, which bounds the rounding error of a plain sum.
constexpr Index kPlainTerms = 64;

// Upper bounds for a run of classes: -inf at one, and `most` at the others. One minimum with them
// drops a label and keeps the other exponentials finite.
template <class T>
class Ceilings {
 public:
  static constexpr Index kLongest = 128;

  explicit Ceilings(T most) {
    for (T& value : values_) value = most;
    values_[kLongest] = -kInfinity<T>;
  }

  FX_INLINE const T* with_hole_at(Index cls) const { return values_ + kLongest - cls; }

 private:
  alignas(64) T values_[2 * kLongest];
};

}  // namespace fused_xent::FUSED_XENT_TARGET
