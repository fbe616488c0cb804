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
};

#undef FX_EACH

struct Add {
  template <class V>
  FX_INLINE V operator()(V a, V b) const {
    return a + b;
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

// Combines the lanes of `x` into one value.
template <class T, class Op, int Distance = kWidth<T> / 2>
FX_INLINE T fold_lanes(Vec<T> x, Op op) {
  if constexpr (Distance == 0) {
    return x.part[0][0];
  } else {
    Vec<T> other;
    other.part[0] = native::shuffle<SwapLanes<Distance>>(x.part[0], x.part[0]);
    return fold_lanes<T, Op, Distance / 2>(op(x, other), op);
  }
}

template <class T>
FX_INLINE T select(bool condition, T a, T b) {
  return condition ? a : b;
}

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
    total.add(fold_lanes(fold_parts(lanes.value(), Add{}), Add{}));
  }
  for (; i < n; ++i) total.add(terms[i]);
  return total.value();
}

}  // namespace fused_xent::FUSED_XENT_TARGET
