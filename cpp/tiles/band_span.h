// Along four neighbouring rows at once, with a register for each. Short rows then share the ends of
// their loops, and hide each other's latency. Needs at least one register of classes.
#pragma once

#include "tiles/row_span.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T>
struct BandSpan {
  static constexpr bool kIsAcross = false;
  static constexpr Index kRows = 4;
  static constexpr Index kMostClasses = Ceilings<T>::kLongest - 1;
  using Value = Vec<T, kRows>;  // a row's number fills its register

  Index classes;

  template <class U>
  static FX_INLINE Vec<U, kRows> per_row(const U* at) {
    Vec<U, kRows> x;
    for (int i = 0; i < kRows; ++i) x.part[i] = at[i] - Native<U>{};
    return x;
  }
  static FX_INLINE void put(T* at, Value x) {
    for (int i = 0; i < kRows; ++i) at[i] = x.part[i][0];
  }

  // A class of each row.
  struct Classes {
    Index of[kRows];
  };
  static FX_INLINE Classes class_of(const Int<T>* at, Index first) {
    return {{at[0] - first, at[1] - first, at[2] - first, at[3] - first}};
  }

  struct Cursor {
    using V = Value;
    Index at;

    FX_INLINE V load(Plane<const T> values) const {
      V x;
      for (int i = 0; i < kRows; ++i) x.part[i] = read<Native<T>>(values[i].data + at);
      return x;
    }
    FX_INLINE V per_class(const T* values) const { return load({values, 0}); }
    FX_INLINE V bounded(V x, const Ceilings<T>& ceilings, Classes dropped) const {
      V bounds;
      for (int i = 0; i < kRows; ++i)
        bounds.part[i] = read<Native<T>>(ceilings.with_hole_at(dropped.of[i]) + at);
      return min(bounds, x);
    }
    FX_INLINE void store(Plane<T> to, V x, Plane<const T>) const {
      for (int i = 0; i < kRows; ++i) FUSED_XENT_TARGET::write(to[i].data + at, x.part[i]);
    }
    // As if the rows followed each other, which takes one address and not four.
    FX_INLINE void prefetch(const Stream& stream, Index row) const {
      for (unsigned line = 0; line < sizeof(V); line += 64) stream.prefetch(row, kRows * at, line);
    }
    FX_INLINE V own(V x) const { return x; }
  };

  // As in RowSpan.
  struct Edge : Cursor {
    typename Value::Mask is_own;

    FX_INLINE void store(Plane<T> to, Value x, Plane<const T> input) const {
      Cursor::store(to, select(is_own, x, this->load(input)), input);
    }
    FX_INLINE Value own(Value x) const { return select(is_own, x, 0); }
  };

  template <class Body>
  FX_INLINE void each(Body body) const {
    if (const Index left = classes & (kWidth<T> - 1)) {
      const auto is_own = (RowSpan<T>::lanes() >= static_cast<Int<T>>(kWidth<T> - left)).part[0];
      Edge edge{{classes - kWidth<T>}, {}};
      for (auto& part : edge.is_own.part) part = is_own;
      body(edge);
    }
    Index at = 0;
    do body(Cursor{at});
    while ((at += kWidth<T>)+kWidth<T> <= classes);
  }

  template <class Body>
  FX_INLINE void write(Plane<T> to, Body body) const {
    const Cursor tail{classes - kWidth<T>};
    const Value last = body(tail);
    for (Index at = 0; at < tail.at; at += kWidth<T>) Cursor{at}.store(to, body(Cursor{at}), to);
    tail.store(to, last, to);
  }

  template <class Body>
  FX_INLINE Pair<Value> sum(Body body) const {
    Value first = 0, second = 0;
    each([&](auto at) FX_LAMBDA {
      const Pair<Value> terms = body(at);
      first = first + at.own(terms.first), second = second + at.own(terms.second);
    });
    return {fold_each(first, Add{}), fold_each(second, Add{})};
  }

  FX_INLINE Value largest(Plane<const T> values) const {
    Value top = kLowest<T>;
    each([&](auto at) FX_LAMBDA { top = Max{}(top, at.load(values)); });
    return fold_each(top, Max{});
  }

  FX_INLINE Value pick(Plane<const T> values, Classes cls) const {
    Value picked;
    for (int i = 0; i < kRows; ++i)
      picked.part[i] = RowSpan<T>{classes}.pick(values[i], cls.of[i]) - Native<T>{};
    return picked;
  }

  template <class Body>
  FX_INLINE void write_except(Plane<T> to, Classes cls, Value exception, Body body) const {
    write(to, body);
    for (int i = 0; i < kRows; ++i) {
      if (is_below(cls.of[i], classes)) to[i].data[cls.of[i]] = exception.part[i][0];
    }
  }
};

}  // namespace fused_xent::FUSED_XENT_TARGET
