// Along one row: a vector holds neighbouring classes. Needs at least one register of them.
#pragma once

#include "tiles/span.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T>
struct RowSpan {
  using Value = T;
  static constexpr bool kIsAcross = false;
  static constexpr Index kRows = 1;
  static constexpr int kParts = 4;
  static constexpr Index kStep = kParts * kWidth<T>;
  static constexpr Index kBlock = kPlainTerms * kStep;

  Index classes;

  template <class U>
  static FX_INLINE U per_row(const U* at) {
    return *at;
  }
  static FX_INLINE void put(T* at, T x) { *at = x; }
  static FX_INLINE Int<T> class_of(const Int<T>* at, Index first) {
    return *at - static_cast<Int<T>>(first);
  }

  template <int N>
  struct Cursor {
    using V = Vec<T, N>;
    Index at;

    FX_INLINE V load(const T* values) const { return V::load(values + at); }
    FX_INLINE V per_class(const T* values) const { return load(values); }
    FX_INLINE V bounded(V x, const Ceilings<T>& ceilings, Int<T> dropped) const {
      // No branch could foresee the label.
      const Index lane = dropped - at, is_here = -Index{is_below(lane, kStep)};
      return min(V::load(ceilings.with_hole_at(kStep + ((lane - kStep) & is_here))), x);
    }
    FX_INLINE void store(T* to, V x, const T*) const { x.store(to + at); }
    FX_INLINE void prefetch(const Stream& stream, Index row) const {
      for (unsigned line = 0; line < sizeof(V); line += 64) stream.prefetch(row, at, line);
    }
    FX_INLINE Vec<T> fold(V x) const { return fold_parts(x, Add{}); }
    FX_INLINE Vec<T> fold_max(V x) const { return fold_parts(x, Max{}); }
  };

  // The register at the end of the row. It runs first, and overlaps its neighbour. In their shared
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

  // Calls `after_block` after every kBlock classes.
  template <class Body, class AfterBlock = void (*)()>
  FX_INLINE void each(Body body, AfterBlock after_block = [] {}) const {
    if (const Index left = classes & (kWidth<T> - 1)) {
      body(Edge{{classes - kWidth<T>}, lanes() >= static_cast<Int<T>>(kWidth<T> - left)});
    }
    Index at = 0;
    while (at + kStep <= classes) {
      body(Cursor<kParts>{at});
      if (__builtin_expect((at += kStep) % kBlock == 0, 0)) after_block();
    }
    for (; at + kWidth<T> <= classes; at += kWidth<T>) body(Cursor<1>{at});
  }

  template <class Body>
  FX_INLINE void write(T* to, Body body) const {
    // The ends are read first and stored last, so that the stores between them are aligned, and no
    // load in place has to wait for a store that it overlaps.
    const Index tail = classes - kWidth<T>;
    const Vec<T> first = body(Cursor<1>{0}), last = body(Cursor<1>{tail});
    Index at = -reinterpret_cast<std::uintptr_t>(to) % kRegisterBytes / sizeof(T);
    for (; at + kStep <= classes; at += kStep) body(Cursor<kParts>{at}).store(to + at);
    for (; at < tail; at += kWidth<T>) body(Cursor<1>{at}).store(to + at);
    first.store(to), last.store(to + tail);
  }

  template <class Body>
  FX_INLINE Pair<T> sum(Body body) const {
    Vec<T> first = 0, second = 0, earlier_first = 0, earlier_second = 0;
    each(
        [&](auto cursor) FX_LAMBDA {
          const auto terms = body(cursor);
          first = first + cursor.fold(terms.first);
          second = second + cursor.fold(terms.second);
        },
        [&]() FX_LAMBDA {
          earlier_first = earlier_first + first, earlier_second = earlier_second + second;
          first = second = 0;
        });
    return {add_lanes(earlier_first + first), add_lanes(earlier_second + second)};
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
    return is_below(cls, classes) ? values[cls] : -kInfinity<T>;
  }

  template <class Body>
  FX_INLINE void write_except(T* to, Int<T> cls, T exception, Body body) const {
    write(to, body);
    if (is_below(cls, classes)) to[cls] = exception;
  }
};

}  // namespace fused_xent::FUSED_XENT_TARGET
