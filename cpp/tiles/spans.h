// The two ways to walk over classes. Each pass is written once, against the cursor of either.
//
// A span covers the classes of kRows rows, and `Value` holds one number for each of those rows.
//   each(body)         runs a body that takes a cursor
//   write(to, body)    stores what the body returns; it may read `to`
//   write_except(...)  the same, but one class of each row gets a given value
//   pick(values, cls)  one class of each row, or -inf if it lies outside the span
//   sum(body)          adds up the Pair that the body returns
//   long_sum(body)     the same for any number of classes, with one copy less of the body
//   largest(values)    the maximum, at least kLowest; a NaN may or may not show in it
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

// Along one row: a vector holds neighbouring classes. Needs at least one register of them.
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

  // Calls `after_block` between blocks.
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

// Along four neighbouring rows at once, with a register for each. Short rows then share the ends of
// their loops, and hide each other's latency. Needs at least one register of classes.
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

// Across rows: a vector holds one class of neighbouring rows.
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
