// Across rows: a vector holds one class of neighbouring rows.
#pragma once

#include "tiles/span.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T>
struct LaneSpan {
  static constexpr int kParts = 4;
  using Value = Vec<T, kParts>;
  static constexpr bool kIsAcross = true;
  static constexpr Index kRows = Value::kLanes;

  Index classes;

  template <class U>
  static FX_INLINE Vec<U, kParts> per_row(const U* at) {
    return Vec<U, kParts>::load(at);
  }
  static FX_INLINE void put(T* at, Value x) { x.store(at); }
  static FX_INLINE auto class_of(const Int<T>* at, Index first) {
    return per_row(at) - static_cast<Int<T>>(first);
  }

  struct Cursor {
    using V = Value;
    Index cls;

    FX_INLINE V load(Plane<const T> values) const {
      return V::load(values.data + cls * values.class_step);
    }
    FX_INLINE V per_class(const T* values) const { return values[cls]; }
    FX_INLINE auto is(typename V::Mask classes) const {
      return classes == static_cast<Int<T>>(cls);
    }
    FX_INLINE V bounded(V x, const Ceilings<T>& ceilings, typename V::Mask dropped) const {
      // An exponential that is scaled by one instruction overflows by itself.
      if (!native::kPermutesFreely) x = min(V(*ceilings.with_hole_at(1)), x);
      return select(is(dropped), -kInfinity<T>, x);
    }
    FX_INLINE void store(Plane<T> to, V x, Plane<const T>) const {
      x.store(to.data + cls * to.class_step);
    }
    FX_INLINE void prefetch(const Stream& stream, Index row) const {
      for (unsigned line = 0; line < sizeof(V); line += 64) stream.prefetch(row, cls, line);
    }
  };

  template <class Body>
  FX_INLINE void each(Body body) const {
    for (Index cls = 0; cls < classes; ++cls) body(Cursor{cls});
  }

  template <class Body>
  FX_INLINE void write(Plane<T> to, Body body) const {
    each([&](Cursor at) FX_LAMBDA { at.store(to, body(at), to); });
  }

  template <bool kIsLong = false, class Body>
  FX_INLINE Pair<Value> sum(Body body) const {
    const auto plain_sum = [&](Index begin, Index end) FX_LAMBDA {
      Value first = 0, second = 0;
      for (Index cls = begin; cls < end; ++cls) {
        const Pair<Value> terms = body(Cursor{cls});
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

  FX_INLINE Value largest(Plane<const T> values) const {
    Value top = kLowest<T>;
    each([&](Cursor cursor) FX_LAMBDA { top = Max{}(top, cursor.load(values)); });
    return top;
  }

  FX_INLINE Value pick(Plane<const T> values, typename Value::Mask cls) const {
    if (2 * classes > 3 * kWidth<T>) {
      Int<T> of_row[kRows];
      T found[kRows];
      cls.store(of_row);
      for (Index r = 0; r < kRows; ++r)
        found[r] = is_below(of_row[r], classes) ? values.data[of_row[r] * values.class_step + r]
                                                : -kInfinity<T>;
      return Value::load(found);
    }
    Value picked = -kInfinity<T>;
    each([&](Cursor at) FX_LAMBDA { picked = select(at.is(cls), at.load(values), picked); });
    return picked;
  }

  template <class Body>
  FX_INLINE void write_except(Plane<T> to, typename Value::Mask cls, Value exception,
                              Body body) const {
    write(to, [&](Cursor at) FX_LAMBDA { return select(at.is(cls), exception, body(at)); });
  }
};

}  // namespace fused_xent::FUSED_XENT_TARGET
