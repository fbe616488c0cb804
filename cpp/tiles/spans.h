// The two ways to walk over classes. Each pass is written once, against the cursor of either.
//
// A span covers the classes of kRows rows, and `Value` holds one number for each of those rows.
//   each(body)         runs a body that takes a cursor
//   write(to, input, body)   stores what the body makes of `input`, which may be `to`
//   write_except(...)  the same in place, but one class of each row gets a given value
//   pick(values, cls)  one class of each row, or -inf if it lies outside the span
//   sum(body)          adds up the Pair that the body returns
//   long_sum(body)     the same for any number of classes, with one copy less of the body
//   largest(values)    the maximum, at least kLowest; a NaN may or may not show in it
#pragma once

#include "simd/vec.h"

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
  std::uintptr_t start;
  Index row_bytes = 0, class_bytes = 0;

  FX_INLINE void prefetch(Index row, Index cls, Index offset = 0) const {
    const auto address = start + row * row_bytes + cls * class_bytes + offset;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }
};

// No lane adds more terms than this in a row, which bounds the rounding error of a plain sum.
constexpr Index kPlainTerms = 64;

// Along one row: a vector holds neighbouring classes. Needs at least one register of them.
template <class T>
struct RowSpan {
  using Value = T;
  static constexpr Index kRows = 1;
  static constexpr int kParts = 4;
  static constexpr Index kStep = kParts * kWidth<T>;
  static constexpr Index kBlock = kPlainTerms * kStep;
  static constexpr Index stride = 1;

  Index classes;

  template <class U>
  static FX_INLINE U per_row(const U* at) {
    return *at;
  }
  static FX_INLINE void put(T* at, T x) { *at = x; }

  template <int N>
  struct Cursor {
    using V = Vec<T, N>;
    Index at;

    FX_INLINE V load(const T* values) const { return V::load(values + at); }
    FX_INLINE V per_class(const T* values) const { return load(values); }
    FX_INLINE void store(T* to, V x, const T*) const { x.store(to + at); }
    FX_INLINE void prefetch(const Stream& stream, Index row) const {
      for (unsigned line = 0; line < sizeof(V); line += 64) stream.prefetch(row, at, line);
    }
    FX_INLINE Vec<T> fold(V x) const { return fold_parts(x, Add{}); }
    FX_INLINE Vec<T> fold_max(V x) const { return fold_parts(x, Max{}); }
  };

  // A register at either end of the row. It runs first, and overlaps its neighbour. In their shared
  // lanes it stores the pass's input: right in place, and no load from an output not yet mapped.
  struct Edge : Cursor<1> {
    typename Vec<T>::Mask own;

    FX_INLINE void store(T* to, Vec<T> x, const T* input) const {
      select(own, x, this->load(input)).store(to + this->at);
    }
    FX_INLINE Vec<T> fold(Vec<T> x) const { return select(own, x, 0); }
  };

  static FX_INLINE Vec<Int<T>> lanes() {
    static constexpr Int<T> kLane[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return Vec<Int<T>>::load(kLane);
  }

  template <class Body>
  FX_INLINE void each(Body body, Index at = 0) const {
    if (const Index left = (classes - at) & (kWidth<T> - 1)) {
      body(Edge{{classes - kWidth<T>}, lanes() >= static_cast<Int<T>>(kWidth<T> - left)});
    }
    for (; at + kStep <= classes; at += kStep) body(Cursor<kParts>{at});
    for (; at + kWidth<T> <= classes; at += kWidth<T>) body(Cursor<1>{at});
  }

  template <class Body>
  FX_INLINE void write(T* to, const T* input, Body body) const {
    const auto step = [&](auto at) FX_LAMBDA { at.store(to, body(at), input); };
    // On a long row, aligned stores repay the head.
    const Index to_boundary = -reinterpret_cast<std::uintptr_t>(to) % kRegisterBytes / sizeof(T);
    const Index head = classes >= 8 * kStep ? to_boundary : 0;
    if (head) step(Edge{{0}, lanes() < static_cast<Int<T>>(head)});
    each(step, head);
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

  template <class Body>
  FX_INLINE Pair<T> long_sum(Body body) const {
    CompensatedSum<Vec<T>> first, second;
    for (Index end = classes, whole = classes / kStep * kStep; end > whole; end -= kWidth<T>) {
      const Index at = end - kWidth<T>;
      const Edge edge{{at}, lanes() >= static_cast<Int<T>>(whole - at)};
      const auto terms = body(edge);
      first.add(edge.fold(terms.first)), second.add(edge.fold(terms.second));
    }
    for (Index at = 0; at + kStep <= classes;) {
      Pair<Vec<T>> part{0, 0};
      for (const Index end = lesser(classes, at + kBlock); at + kStep <= end; at += kStep) {
        const Cursor<kParts> cursor{at};
        const auto terms = body(cursor);
        part = {part.first + cursor.fold(terms.first), part.second + cursor.fold(terms.second)};
      }
      first.add(part.first), second.add(part.second);
    }
    return {fold_lanes(first.value(), Add{}), fold_lanes(second.value(), Add{})};
  }

  FX_INLINE T largest(const T* values) const {
    Vec<T> top = kLowest<T>;
    each([&](auto cursor) FX_LAMBDA { top = Max{}(top, fold_parts(cursor.load(values), Max{})); });
    return fold_lanes(top, Max{});
  }

  FX_INLINE T pick(const T* values, Int<T> cls) const {
    return cls >= 0 && cls < classes ? values[cls] : -kInfinity<T>;
  }

  template <class Body>
  FX_INLINE void write_except(T* to, Int<T> cls, T exception, Body body) const {
    write(to, to, body);
    if (cls >= 0 && cls < classes) to[cls] = exception;
  }
};

// Across rows: a vector holds one class of neighbouring rows, and classes lie `stride` apart.
template <class T>
struct LaneSpan {
  static constexpr int kParts = kRegisterBytes == 64 ? 2 : 4;
  using Value = Vec<T, kParts>;
  static constexpr Index kRows = Value::kLanes;

  Index classes, stride;

  template <class U>
  static FX_INLINE Vec<U, kParts> per_row(const U* at) {
    return Vec<U, kParts>::load(at);
  }
  static FX_INLINE void put(T* at, Value x) { x.store(at); }

  struct Cursor {
    using V = Value;
    Index cls, at;

    FX_INLINE V load(const T* values) const { return V::load(values + at); }
    FX_INLINE V per_class(const T* values) const { return values[cls]; }
    FX_INLINE auto is(typename V::Mask classes) const {
      return classes == static_cast<Int<T>>(cls);
    }
    FX_INLINE void store(T* to, V x, const T*) const { x.store(to + at); }
    FX_INLINE void prefetch(const Stream& stream, Index row) const {
      for (unsigned line = 0; line < sizeof(V); line += 64) stream.prefetch(row, cls, line);
    }
  };

  template <class Body>
  FX_INLINE void each(Body body) const {
    for (Index cls = 0; cls < classes; ++cls) body(Cursor{cls, cls * stride});
  }

  template <class Body>
  FX_INLINE void write(T* to, const T* input, Body body) const {
    each([&](Cursor at) FX_LAMBDA { at.store(to, body(at), input); });
  }

  template <bool kIsLong = false, class Body>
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
    if (!kIsLong && classes <= kPlainTerms) return plain_sum(0, classes);
    CompensatedSum<Value> first, second;
    for (Index begin = 0; begin < classes; begin += kPlainTerms) {
      const Pair<Value> part = plain_sum(begin, lesser(classes, begin + kPlainTerms));
      first.add(part.first);
      second.add(part.second);
    }
    return {first.value(), second.value()};
  }

  template <class Body>
  FX_INLINE Pair<Value> long_sum(Body body) const {
    return sum<true>(body);
  }

  FX_INLINE Value largest(const T* values) const {
    Value top = kLowest<T>;
    each([&](Cursor cursor) FX_LAMBDA { top = Max{}(top, cursor.load(values)); });
    return top;
  }

  FX_INLINE Value pick(const T* values, typename Value::Mask cls) const {
    Value picked = -kInfinity<T>;
    each([&](Cursor at) FX_LAMBDA { picked = select(at.is(cls), at.load(values), picked); });
    return picked;
  }

  template <class Body>
  FX_INLINE void write_except(T* to, typename Value::Mask cls, Value exception, Body body) const {
    write(to, to, [&](Cursor at) FX_LAMBDA { return select(at.is(cls), exception, body(at)); });
  }
};

}  // namespace fused_xent::FUSED_XENT_TARGET
