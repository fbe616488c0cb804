// The exponential, logarithm and tanh on vectors, over just the ranges that softmax needs.
#pragma once

#include "simd/vec.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T>
struct Format;

// kExp2 and kExp2m1 are minimax fits of P in 2^f = 1 + f P(f) on [-1/2, 1/2], for the relative
// error of 2^f and of 2^f - 1. kSteps holds 2^(j / kStepCount), and kExp2InStep is the fit for
// half of such a step. kAtanh is the series of atanh(s) / s in s^2.
template <>
struct Format<float> {
  using Bits = std::uint32_t;
  static constexpr int kMantissa = 23, kBias = 127;
  static constexpr float kExp2[] = {
      // 9.1e-8
      0.69314698f, 0.24022242f, 0.055507338f, 0.0096715139f, 0.0013264708f};
  static constexpr float kExp2m1[] = {
      // 1.1e-8
      0.69314719f, 0.24022650f, 0.055503574f, 0.0096182376f, 0.0013390735f, 0.00015403487f};
  static constexpr int kStepCount = 32;
  alignas(64) static constexpr float kSteps[kStepCount] = {
      1.0f,       1.0218972f, 1.0442737f, 1.0671405f, 1.0905077f, 1.1143868f, 1.1387886f,
      1.1637249f, 1.1892071f, 1.2152474f, 1.2418578f, 1.269051f,  1.2968396f, 1.3252367f,
      1.3542556f, 1.38391f,   1.4142135f, 1.4451808f, 1.4768262f, 1.5091645f, 1.5422108f,
      1.5759809f, 1.6104903f, 1.6457555f, 1.6817929f, 1.7186193f, 1.7562522f, 1.7947091f,
      1.8340081f, 1.8741677f, 1.9152066f, 1.9571441f};
  static constexpr float kExp2InStep[] = {0.69315733f, 0.24022650f};  // 5.3e-8
  static constexpr float kAtanh[] = {1, 1.f / 3, 1.f / 5, 1.f / 7, 1.f / 9};
};

template <>
struct Format<double> {
  using Bits = std::uint64_t;
  static constexpr int kMantissa = 52, kBias = 1023;
  static constexpr double kExp2[] = {// 2.2e-16
                                     0.6931471805599492,     0.240226506959091,
                                     0.05550410866448175,    0.009618129107983146,
                                     0.0013333558225809333,  0.00015403529994264457,
                                     1.5252659423067633e-05, 1.3215653576687206e-06,
                                     1.0208323792209512e-07, 7.038183678439454e-09};
  static constexpr double kExp2m1[] = {
      // 1.8e-17
      0.6931471805599453,     0.24022650695910097,   0.055504108664821236,  0.009618129107607065,
      0.001333355814653169,   0.000154035304414815,  1.525273370115269e-05, 1.3215442723789385e-06,
      1.0178121327090158e-07, 7.072561780381749e-09, 4.4455328267299275e-10};
  static constexpr int kStepCount = 16;
  alignas(64) static constexpr double kSteps[kStepCount] = {1.0,
                                                            1.0442737824274138,
                                                            1.0905077326652577,
                                                            1.1387886347566916,
                                                            1.189207115002721,
                                                            1.241857812073484,
                                                            1.2968395546510096,
                                                            1.3542555469368927,
                                                            1.4142135623730951,
                                                            1.4768261459394993,
                                                            1.5422108254079407,
                                                            1.6104903319492543,
                                                            1.681792830507429,
                                                            1.7562521603732995,
                                                            1.8340080864093424,
                                                            1.9152065613971474};
  static constexpr double kExp2InStep[] = {// 7.0e-18
                                           0.6931471805599468,    0.24022650695909908,
                                           0.055504108652133795,  0.00961812911217598,
                                           0.0013333818524981817, 0.00015403349607057183};
  static constexpr double kAtanh[] = {1,       1. / 3,  1. / 5,  1. / 7,  1. / 9,
                                      1. / 11, 1. / 13, 1. / 15, 1. / 17, 1. / 19};
};

// ln 2 and its reciprocal, each as a double and what the double leaves over.
constexpr double kLn2 = 0.6931471805599453, kLn2Rest = 2.3190468138462996e-17;
constexpr double kLog2E = 1.4426950408889634, kLog2ERest = 2.0355273740931033e-17;

// From the coefficient `kFirst` on.
template <int kFirst = 0, class V, class T, int K>
FX_INLINE V polynomial(V x, const T (&coefficients)[K]) {
  V sum = coefficients[K - 1];
#pragma GCC unroll 16
  for (int k = K - 2; k >= kFirst; --k) sum = fma(sum, x, coefficients[k]);
  return sum;
}

// power (1 + part). Without an FMA, power * part could be flushed where the result is not.
template <class V>
FX_INLINE V times_1_plus(V power, V part) {
  return native::kHasFma ? fma(power, part, power) : (part + 1) * power;
}

// exp(x / unit) for x / unit <= 80, within 3 ulp. The division is part of the range reduction, so
// it costs no time and no accuracy. Exactly 1 at 0, never above 1 below 0, 0 where it would be
// subnormal, NaN for NaN.
template <class T>
class Exp {
 public:
  explicit Exp(double unit) : unit_(static_cast<T>(unit)) {
    const double rate = kLog2E / unit;
    rate_ = static_cast<T>(rate);
    floor_ = static_cast<T>(-Format<T>::kBias / rate);
    if constexpr (native::kHasFma) {
      const double rest = (__builtin_fma(-rate, unit, kLog2E) + kLog2ERest) / unit;
      low_ = static_cast<T>((rate - rate_) + rest);
    } else {
      // With half of its bits clear, high_ times any exponent is exact.
      const double period = kLn2 * unit;
      const double rest = __builtin_fma(kLn2, unit, -period) + kLn2Rest * unit;
      const T rounded = static_cast<T>(period);
      const Bits bits = read<Bits>(&rounded) & ~Bits{0xfff};
      high_ = read<T>(&bits);
      low_ = static_cast<T>((period - high_) + rest);
    }
  }

  // kUnitIs1 saves a step, and adds up to |x| / 4 ulp: less than one rounding of x does.
  template <bool kUnitIs1 = false, int N>
  FX_INLINE Vec<T, N> operator()(Vec<T, N> x) const {
    if constexpr (native::kPermutesFreely) {
      // Adding this rounds to a step, and leaves its number in the low bits.
      constexpr T kRound = T(Bits{3} << (Format<T>::kMantissa - 1)) / Format<T>::kStepCount;
      x = max(floor_, x);
      const Vec<T, N> rounded = fma(x, rate_, kRound), n = rounded - kRound;
      const Vec<T, N> f = remainder<kUnitIs1>(x, -n), step = look_up(Format<T>::kSteps, rounded);
      return scale(fma(polynomial(f, Format<T>::kExp2InStep), f * step, step), n);
    } else {
      Vec<T, N> power;
      const Vec<T, N> f = reduce<kUnitIs1>(x, power);
      return fma(polynomial(f, Format<T>::kExp2), f, 1) * power;
    }
  }

  // The same for x <= 0, and itself minus 1 within 3 ulp of that.
  template <int N>
  FX_INLINE Vec<T, N> operator()(Vec<T, N> x, Vec<T, N>& minus_1) const {
    Vec<T, N> power;
    const Vec<T, N> f = reduce(x, power), curve = f * f * polynomial<1>(f, Format<T>::kExp2m1);
    // The linear term is added last, with the fewest roundings. Near 0 it is just x / unit.
    Vec<T, N> part = fma(f, Format<T>::kExp2m1[0], curve);
    if constexpr (!native::kHasFma) part = select(power == 1, x / unit_ + curve, part);
    minus_1 = fma(power, part, power - 1);
    return times_1_plus(power, part);
  }

 private:
  using Bits = typename Format<T>::Bits;

  // Returns f in [-1/2, 1/2] and a power of two such that exp(x / unit) = power * 2^f.
  template <bool kUnitIs1 = false, int N>
  FX_INLINE Vec<T, N> reduce(Vec<T, N> x, Vec<T, N>& power) const {
    // Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    constexpr T kRound = T(Bits{3} << (Format<T>::kMantissa - 1)) + Format<T>::kBias;
    x = max(floor_, x);
    const Vec<T, N> rounded = fma(x, rate_, kRound), minus_n = kRound - rounded;
    power = (rounded.template as<Bits>() << Format<T>::kMantissa).template as<T>();
    return remainder<kUnitIs1>(x, minus_n);
  }

  // x / (unit ln 2) - n.
  template <bool kUnitIs1, int N>
  FX_INLINE Vec<T, N> remainder(Vec<T, N> x, Vec<T, N> minus_n) const {
    if constexpr (native::kHasFma && kUnitIs1) return fma(x, rate_, minus_n);
    if constexpr (native::kHasFma) return fma(x, low_, fma(x, rate_, minus_n));
    return fma(minus_n, low_, fma(minus_n, high_, x)) * rate_;
  }

  T unit_, rate_, floor_, low_, high_ = 0;
};

// A positive normal x as 2^exponent (1 + f), with 1 + f between the square roots of 1/2 and 2.
template <class T, int N>
struct Logarithm {
  using V = Vec<T, N>;
  V f, exponent;

  FX_INLINE explicit Logarithm(V x) {
    using Bits = typename Format<T>::Bits;
    constexpr int kMantissa = Format<T>::kMantissa;
    constexpr T kInteger = T(Bits{1} << kMantissa);
    const auto least = V(T(0.7071067811865476)).template as<Bits>();
    const auto bits = x.template as<Bits>() + (V(1).template as<Bits>() - least);
    f = ((bits & ((Bits{1} << kMantissa) - 1)) + least).template as<T>() - 1;
    exponent = ((bits >> kMantissa) | V(kInteger).template as<Bits>()).template as<T>() -
               (kInteger + Format<T>::kBias);
  }

  // log(x) within 4 ulp. It is finite for any x, even 0 or NaN.
  FX_INLINE V value() const {
    const V twice_s = f / fma(f, T(0.5), 1);
    const V series = polynomial(twice_s * twice_s * T(0.25), Format<T>::kAtanh);
    return fma(twice_s, series, exponent * T(kLn2));
  }
};

// log(1 + x) for finite x > -1, within 4 ulp however small x is. NaN for NaN.
template <class T, int N>
FX_INLINE Vec<T, N> log1p(Vec<T, N> x) {
  Logarithm<T, N> log(x + 1);
  const auto is_reduced = (x >= T(0.4143)) | (x < T(-0.293));
  log.f = select(is_reduced, log.f, x), log.exponent = select(is_reduced, log.exponent, 0);
  return log.value();
}

// cap * tanh(x / cap) within 4 ulp, and its slope within 6, in the tails too.
// Infinities pass through with slope 1.
template <class T>
class Softcap {
 public:
  explicit Softcap(double cap)
      : exp_(cap / 2),
        minus_half_cap_(static_cast<T>(-cap / 2)),
        linear_below_(static_cast<T>(cap * 0x1p-27)) {}

  template <int N>
  FX_INLINE Vec<T, N> operator()(Vec<T, N> x, Vec<T, N>& slope) const {
    using V = Vec<T, N>;
    const auto sign = V(T(-0.0)).template as<Int<T>>();
    const V minus_size = (x.template as<Int<T>>() | sign).template as<T>();
    V decay_minus_1;
    const V decay = exp_(minus_size, decay_minus_1);
    const V minus_tanh = decay_minus_1 / (decay_minus_1 + 2), tanh_plus_1 = 1 - minus_tanh;
    // As tanh = (1 - decay) (1 + tanh) / 2, the quotient's roundings reach only the smaller term.
    const V first_term = decay_minus_1 * minus_half_cap_;
    const V size = fma(-first_term, minus_tanh, first_term);
    const V capped =
        (size.template as<Int<T>>() | (x.template as<Int<T>>() & sign)).template as<T>();
    const auto unchanged = (minus_size == -kInfinity<T>) | (minus_size > -linear_below_);
    slope = select(unchanged, 1, decay * tanh_plus_1 * tanh_plus_1);
    return select(unchanged, x, capped);
  }

 private:
  Exp<T> exp_;
  T minus_half_cap_, linear_below_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
