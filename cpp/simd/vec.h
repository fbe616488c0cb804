// Vec<T, N>: N registers used as one vector. Their instructions interleave, which hides latency.
#pragma once

#include "simd/native.h"

namespace fused_xent::FUSED_XENT_TARGET {

// The integer of T's size: labels and masks that line up with lanes of T.
template <class T>
using Int = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

template <class T>
constexpr T kInfinity = __builtin_inf();
template <class T>
constexpr T kNaN = __builtin_nan("");
template <class T>
constexpr T kTiny = sizeof(T) == 4 ? __FLT_MIN__ : __DBL_MIN__;
template <class T>
constexpr T kLowest = sizeof(T) == 4 ? -__FLT_MAX__ : -__DBL_MAX__;

constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
constexpr Index greater(Index a, Index b) { return a < b ? b : a; }
// Whether 0 <= i < end.
constexpr bool is_below(Index i, Index end) {
  return static_cast<std::uint64_t>(i) < static_cast<std::uint64_t>(end);
}
constexpr Index divide_up(Index n, Index unit) { return (n + unit - 1) / unit; }
constexpr Index round_up(Index n, Index unit) { return divide_up(n, unit) * unit; }

#define FX_EACH(Result, expression)                                                    \
  Result result;                                                                       \
  _Pragma("GCC unroll 4") for (int i = 0; i < N; ++i) { result.part[i] = expression; } \
  return result

template <class T, int N = 1>
struct Vec {
  using Element = T;
  using Mask = Vec<Int<T>, N>;
  static constexpr int kLanes = N * kWidth<T>;

  Native<T> part[N];

  Vec() = default;
  FX_INLINE Vec(T x) {
#pragma GCC unroll 4
    for (int i = 0; i < N; ++i) part[i] = x - Native<T>{};
  }

  static FX_INLINE Vec load(const T* from) { FX_EACH(Vec, read<Native<T>>(from + i * kWidth<T>)); }
  FX_INLINE void store(T* to) const {
#pragma GCC unroll 4
    for (int i = 0; i < N; ++i) write(to + i * kWidth<T>, part[i]);
  }

  // The same bits as lanes of U.
  template <class U>
  FX_INLINE Vec<U, N> as() const {
    using Other = Vec<U, N>;
    FX_EACH(Other, (Native<U>)part[i]);
  }

#define FX_OPERATOR(Result, op)                                           \
  friend FX_INLINE Result operator op(Vec a, Vec b) {                     \
    FX_EACH(Result, (decltype(+result.part[0]))(a.part[i] op b.part[i])); \
  }
  FX_OPERATOR(Vec, +)
  FX_OPERATOR(Vec, -)
  FX_OPERATOR(Vec, *)
  FX_OPERATOR(Vec, /)
  FX_OPERATOR(Vec, &)
  FX_OPERATOR(Vec, |)
  FX_OPERATOR(Mask, ==)
  FX_OPERATOR(Mask, !=)
  FX_OPERATOR(Mask, <)
  FX_OPERATOR(Mask, >)
  FX_OPERATOR(Mask, >=)
#undef FX_OPERATOR

  friend FX_INLINE Vec operator<<(Vec a, int bits) { FX_EACH(Vec, a.part[i] << bits); }
  friend FX_INLINE Vec operator>>(Vec a, int bits) { FX_EACH(Vec, a.part[i] >> bits); }
  friend FX_INLINE Vec operator-(Vec a) { FX_EACH(Vec, -a.part[i]); }
  friend FX_INLINE Vec select(Mask mask, Vec a, Vec b) {
    FX_EACH(Vec, mask.part[i] ? a.part[i] : b.part[i]);
  }
  friend FX_INLINE Vec fma(Vec a, Vec b, Vec c) {
    FX_EACH(Vec, native::fma(a.part[i], b.part[i], c.part[i]));
  }
  // NaN if b is NaN; either operand if a is.
  friend FX_INLINE Vec max(Vec a, Vec b) { FX_EACH(Vec, native::max(a.part[i], b.part[i])); }
  friend FX_INLINE Vec min(Vec a, Vec b) { FX_EACH(Vec, native::min(a.part[i], b.part[i])); }
  friend FX_INLINE Vec look_up(const T* table, Vec bits) {
    FX_EACH(Vec, native::look_up(table, bits.part[i]));
  }
  friend FX_INLINE Vec scale(Vec x, Vec exponent) {
    FX_EACH(Vec, native::scale(x.part[i], exponent.part[i]));
  }
};

#undef FX_EACH

struct Add {
  template <class V>
  FX_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};
struct Or {
  template <class V>
  FX_INLINE V operator()(V a, V b) const {
    return a | b;
  }
};
struct Max {
  template <class V>
  FX_INLINE V operator()(V a, V b) const {
    return max(b, a);
  }
};

// Combines the registers of `x` into one.
template <class T, int N, class Op>
FX_INLINE Vec<T> fold_parts(Vec<T, N> x, Op op) {
  if constexpr (N == 1) {
    return x;
  } else {
    Vec<T, N / 2> low, high;
    for (int i = 0; i < N / 2; ++i) low.part[i] = x.part[i], high.part[i] = x.part[N / 2 + i];
    return fold_parts(op(low, high), op);
  }
}

template <int Distance>
struct SwapLanes {
  static constexpr int at(int lane) { return lane ^ Distance; }
};

// Combines the lanes of `x` that are a multiple of `Period` apart.
template <int Period, class T, class Op, int Distance = kWidth<T> / 2>
FX_INLINE Vec<T> fold_runs(Vec<T> x, Op op) {
  if constexpr (Distance < Period) {
    return x;
  } else {
    Vec<T> other;
    other.part[0] = native::shuffle<SwapLanes<Distance>>(x.part[0], x.part[0]);
    return fold_runs<Period, T, Op, Distance / 2>(op(x, other), op);
  }
}

template <class T, class Op>
FX_INLINE T fold_lanes(Vec<T> x, Op op) {
  return fold_runs<1>(x, op).part[0][0];
}

// Lanes with the bit `Distance` come from the second of two registers, and the others from the
// first.
template <class T, int Distance, bool kSwapped>
struct Alternate {
  static constexpr int at(int lane) {
    return (lane ^ (kSwapped ? Distance : 0)) + (lane & Distance ? kWidth<T> : 0);
  }
};
// In each run of `Period` lanes, that at `Lane`.
template <int Period, int Lane>
struct Repeat {
  static constexpr int at(int lane) { return lane / Period * Period + Lane % Period; }
};

// Fills each register with the combination of its own lanes. The registers share each step, and
// which of them holds a value does not change its result.
template <class T, class Op>
FX_INLINE Vec<T, 4> fold_each(Vec<T, 4> x, Op op) {
  const auto merge = [op](auto distance, Native<T> a, Native<T> b) FX_LAMBDA {
    Vec<T> kept, swapped;
    kept.part[0] = native::shuffle<Alternate<T, distance, false>>(a, b);
    swapped.part[0] = native::shuffle<Alternate<T, distance, true>>(a, b);
    return op(kept, swapped).part[0];
  };
  constexpr int kPeriod = lesser(4, kWidth<T>);
  Vec<T> low, high;
  low.part[0] = merge(std::integral_constant<int, 1>{}, x.part[0], x.part[1]);
  high.part[0] = merge(std::integral_constant<int, 1>{}, x.part[2], x.part[3]);
  if constexpr (kPeriod == 4) {
    low.part[0] = merge(std::integral_constant<int, 2>{}, low.part[0], high.part[0]);
    high = low = fold_runs<4>(low, op);
  }
  x.part[0] = native::shuffle<Repeat<kPeriod, 0>>(low.part[0], low.part[0]);
  x.part[1] = native::shuffle<Repeat<kPeriod, 1>>(low.part[0], low.part[0]);
  x.part[2] = native::shuffle<Repeat<kPeriod, 2>>(high.part[0], high.part[0]);
  x.part[3] = native::shuffle<Repeat<kPeriod, 3>>(high.part[0], high.part[0]);
  return x;
}

template <class T>
FX_INLINE T select(bool condition, T a, T b) {
  return condition ? a : b;
}

template <class T, int N>
FX_INLINE T add_lanes(Vec<T, N> x) {
  return fold_lanes(fold_parts(x, Add{}), Add{});
}
inline float add_lanes(float x) { return x; }
inline double add_lanes(double x) { return x; }

// A sum of any length with the error of a single addition. V is a Vec or a double.
template <class V>
class CompensatedSum {
 public:
  FX_INLINE void add(V term) {
    const V next = sum_ + term, taken = next - sum_;
    lost_ = lost_ + ((sum_ - (next - taken)) + (term - taken));
    sum_ = next;
  }
  // After an infinite term the correction is NaN, and the plain sum is right.
  FX_INLINE V value() const { return select(lost_ == lost_, sum_ + lost_, sum_); }

 private:
  V sum_ = V(0), lost_ = V(0);
};

// The order of the additions depends on n alone.
inline double sum(const double* terms, Index n) {
  using V = Vec<double, 2>;
  CompensatedSum<double> total;
  Index i = 0;
  if (n >= 4 * V::kLanes) {
    CompensatedSum<V> lanes;
    for (; i + V::kLanes <= n; i += V::kLanes) lanes.add(V::load(terms + i));
    total.add(add_lanes(lanes.value()));
  }
  for (; i < n; ++i) total.add(terms[i]);
  return total.value();
}

}  // namespace fused_xent::FUSED_XENT_TARGET
