// The two ways to walk over classes. Each pass is written once, against the cursor of either.
//
// A span has `Value`, what it holds per row, and these loops over a body that takes a cursor:
//   each(body)              runs it
//   sum(body)               adds up the Pair that it returns
//   largest(values)         the maximum, at least kLowest; a NaN may or may not show in it
#pragma once

#include "kernels/vec.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class V>
struct Pair {
  V first, second;
};
template <class V>
FX_INLINE Pair<V> pair(V first, V second = V(0)) {
  return {first, second};
}

// Memory that a later pass will touch: a step of a span covers `step` more bytes of it.
struct Stream {
  std::uintptr_t start;
  Index step;

  FX_INLINE void prefetch(Index position) const {
    __builtin_prefetch(reinterpret_cast<const void*>(start + position * step), 0, 2);
  }
};

// No lane adds more terms than this in a row, which bounds the rounding error of a plain sum.
constexpr Index kPlainTerms = 64;

// Along one row: a vector holds neighbouring classes. Needs at least one register of them.
template <class T>
struct RowSpan {
  using Value = T;
  static constexpr int kParts = 4;
  static constexpr Index kStep = kParts * kWidth<T>;
  static constexpr Index kBlock = kPlainTerms * kStep;

  Index classes;

  static FX_INLINE T per_row(const T* at) { return *at; }

  template <int N>
  struct Cursor {
    using V = Vec<T, N>;
    Index at;

    FX_INLINE V load(const T* values) const { return V::load(values + at); }
    FX_INLINE V per_class(const T* values) const { return load(values); }
    FX_INLINE void store(T* values, V x) const { x.store(values + at); }
    FX_INLINE void prefetch(const Stream& stream) const {
      for (int lane = 0; lane < V::kLanes; lane += 64 / sizeof(T)) stream.prefetch(at + lane);
    }
    FX_INLINE Vec<T> fold(V x) const { return fold_parts(x, Add{}); }
  };

  // The last register of the row. It overlaps the one before, whose lanes it leaves alone.
  struct Tail : Cursor<1> {
    typename Vec<T>::Mask own;

    FX_INLINE void store(T* values, Vec<T> x) const {
      Cursor<1>::store(values, select(own, x, this->load(values)));
    }
    FX_INLINE Vec<T> fold(Vec<T> x) const { return select(own, x, 0); }
  };

  template <class Body>
  FX_INLINE void each(Body body) const {
    // The tail goes first: last, it would wait for the store that it overlaps.
    if (const Index left = classes & (kWidth<T> - 1)) {
      static constexpr Int<T> kLane[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
      const auto own = Vec<Int<T>>::load(kLane) >= static_cast<Int<T>>(kWidth<T> - left);
      body(Tail{{classes - kWidth<T>}, own});
    }
    Index at = 0;
    for (; at + kStep <= classes; at += kStep) body(Cursor<kParts>{at});
    for (; at + kWidth<T> <= classes; at += kWidth<T>) body(Cursor<1>{at});
  }

  template <class Body>
  FX_INLINE Pair<T> sum(Body body) const {
    Vec<T> first = 0, second = 0;
    each([&](auto cursor) FX_LAMBDA {
      const auto terms = body(cursor);
      first = first + cursor.fold(terms.first);
      second = second + cursor.fold(terms.second);
    });
    return {fold_lanes(first, Add{}), fold_lanes(second, Add{})};
  }

  FX_INLINE T largest(const T* values) const {
    Vec<T> top = kLowest<T>;
    each([&](auto cursor) FX_LAMBDA { top = Max{}(top, fold_parts(cursor.load(values), Max{})); });
    return fold_lanes(top, Max{});
  }
};

// Across rows: a vector holds one class of neighbouring rows, and classes lie `stride` apart.
template <class T>
struct LaneSpan {
  using Value = Vec<T, 2>;
  static constexpr Index kRows = Value::kLanes;

  Index classes, stride;

  static FX_INLINE Value per_row(const T* at) { return Value::load(at); }

  struct Cursor {
    using V = Value;
    Index cls, at;

    FX_INLINE V load(const T* values) const { return V::load(values + at); }
    FX_INLINE V per_class(const T* values) const { return values[cls]; }
    FX_INLINE void store(T* values, V x) const { x.store(values + at); }
    FX_INLINE void prefetch(const Stream& stream) const {
      stream.prefetch(cls);
      if (sizeof(V) > 64) Stream{stream.start + 64, stream.step}.prefetch(cls);
    }
  };

  template <class Body>
  FX_INLINE void each(Body body) const {
    for (Index cls = 0; cls < classes; ++cls) body(Cursor{cls, cls * stride});
  }

  template <class Body>
  FX_INLINE Pair<Value> sum(Body body) const {
    const auto plain_sum = [&](Index begin, Index end) FX_LAMBDA {
      Value first = 0, second = 0;
      for (Index cls = begin; cls < end; ++cls) {
        const Pair<Value> terms = body(Cursor{cls, cls * stride});
        first = first + terms.first;
        second = second + terms.second;
      }
      return pair(first, second);
    };
    if (classes <= kPlainTerms) return plain_sum(0, classes);
    CompensatedSum<Value> first, second;
    for (Index begin = 0; begin < classes; begin += kPlainTerms) {
      const Pair<Value> part = plain_sum(begin, lesser(classes, begin + kPlainTerms));
      first.add(part.first);
      second.add(part.second);
    }
    return {first.value(), second.value()};
  }

  FX_INLINE Value largest(const T* values) const {
    Value top = kLowest<T>;
    each([&](Cursor cursor) FX_LAMBDA { top = Max{}(top, cursor.load(values)); });
    return top;
  }
};

}  // namespace fused_xent::FUSED_XENT_TARGET
