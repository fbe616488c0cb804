// One register of the instruction set FUSED_XENT_TARGET: all that differs between targets.
//
// No kernel may call an inline function from outside the target's namespace (std::min,
// std::vector): the linker keeps one copy of those, and it could be the AVX-512 one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(FUSED_XENT_AVX512) || defined(FUSED_XENT_AVX2)
#include <immintrin.h>
#elif defined(FUSED_XENT_NEON)
#include <arm_neon.h>
#endif

// A loop with registers of its own. It copies what it needs, out of reach of its own stores.
#define FX_PASS __attribute__((noinline))
// With a sanitizer's checks in every copy, forced inlining takes many minutes to compile.
#if defined(FUSED_XENT_QUICK_BUILD)
#define FX_LAMBDA
#else
#define FX_LAMBDA __attribute__((always_inline))
#endif
#define FX_INLINE inline FX_LAMBDA

namespace fused_xent::FUSED_XENT_TARGET {

using Index = std::int64_t;
using Half = std::uint16_t;

#if defined(FUSED_XENT_AVX512)
constexpr int kRegisterBytes = 64;
#elif defined(FUSED_XENT_AVX2)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif

constexpr bool kLittleEndian = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__;

template <class T, int Bytes>
struct NativeOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kRegisterBytes>
using Native = typename NativeOf<T, Bytes>::type;

template <class T>
constexpr int kWidth = kRegisterBytes / sizeof(T);

template <class To>
FX_INLINE To read(const void* from) {
  To value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class From>
FX_INLINE void write(void* to, From value) {
  __builtin_memcpy(to, &value, sizeof value);
}

namespace native {

using F32 = Native<float>;
using F64 = Native<double>;
using U32 = Native<std::uint32_t>;

// Every target defines:
//   fma             a * b + c, rounded once if kHasFma
//   max, min        NaN if b is NaN; either operand if a is
//   widen           from 16-bit values in memory to 32-bit lanes
//   load_float16, store_float16
//   load_chunks     the register's 16-byte chunks, from `step` bytes apart in memory
//   extract         one of those chunks
// One that kPermutesFreely takes any lanes of two registers in one instruction, and also defines:
//   look_up         entries of a table of two registers, by the low bits of each lane
//   scale           x * 2^floor(exponent)

#if defined(FUSED_XENT_AVX512)

constexpr bool kHasFma = true;
FX_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
FX_INLINE F64 fma(F64 a, F64 b, F64 c) { return _mm512_fmadd_pd(a, b, c); }
// The zero-masking forms compile to the same instructions, and GCC 12 does not warn about them.
FX_INLINE F32 max(F32 a, F32 b) { return _mm512_maskz_max_ps(0xffff, a, b); }
FX_INLINE F64 max(F64 a, F64 b) { return _mm512_maskz_max_pd(0xff, a, b); }
FX_INLINE F32 min(F32 a, F32 b) { return _mm512_maskz_min_ps(0xffff, a, b); }
FX_INLINE F64 min(F64 a, F64 b) { return _mm512_maskz_min_pd(0xff, a, b); }
FX_INLINE F32 look_up(const float* table, F32 bits) {
  return _mm512_permutex2var_ps(read<F32>(table), (__m512i)bits, read<F32>(table + 16));
}
FX_INLINE F64 look_up(const double* table, F64 bits) {
  return _mm512_permutex2var_pd(read<F64>(table), (__m512i)bits, read<F64>(table + 8));
}
FX_INLINE F32 scale(F32 x, F32 exponent) { return _mm512_maskz_scalef_ps(0xffff, x, exponent); }
FX_INLINE F64 scale(F64 x, F64 exponent) { return _mm512_maskz_scalef_pd(0xff, x, exponent); }
FX_INLINE U32 widen(const Half* from) {
  return (U32)_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(from));
}
FX_INLINE F32 load_float16(const Half* from) {
  return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
}
FX_INLINE void store_float16(Half* to, F32 x) {
  write(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}
FX_INLINE F32 load_chunks(const char* from, Index step) {
  __m512 x = _mm512_castps128_ps512(read<__m128>(from));
  x = _mm512_insertf32x4(x, read<__m128>(from + step), 1);
  x = _mm512_insertf32x4(x, read<__m128>(from + 2 * step), 2);
  return _mm512_insertf32x4(x, read<__m128>(from + 3 * step), 3);
}
template <int Chunk>
FX_INLINE __m128 extract(F32 x) {
  return _mm512_maskz_extractf32x4_ps(0xf, x, Chunk);
}

#elif defined(FUSED_XENT_AVX2)

constexpr bool kHasFma = true;
FX_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
FX_INLINE F64 fma(F64 a, F64 b, F64 c) { return _mm256_fmadd_pd(a, b, c); }
FX_INLINE F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
FX_INLINE F64 max(F64 a, F64 b) { return _mm256_max_pd(a, b); }
FX_INLINE F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
FX_INLINE F64 min(F64 a, F64 b) { return _mm256_min_pd(a, b); }
FX_INLINE U32 widen(const Half* from) { return (U32)_mm256_cvtepu16_epi32(read<__m128i>(from)); }
FX_INLINE F32 load_float16(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
FX_INLINE void store_float16(Half* to, F32 x) {
  write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
FX_INLINE F32 load_chunks(const char* from, Index step) {
  return _mm256_insertf128_ps(_mm256_castps128_ps256(read<__m128>(from)), read<__m128>(from + step),
                              1);
}
template <int Chunk>
FX_INLINE __m128 extract(F32 x) {
  return Chunk ? _mm256_extractf128_ps(x, 1) : _mm256_castps256_ps128(x);
}

#else

FX_INLINE U32 widen(const Half* from) {
  return __builtin_convertvector(read<Native<Half, 8> >(from), U32);
}
FX_INLINE F32 load_chunks(const char* from, Index) { return read<F32>(from); }
template <int Chunk>
FX_INLINE F32 extract(F32 x) {
  return x;
}

#if defined(FUSED_XENT_NEON)

constexpr bool kHasFma = true;
FX_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
FX_INLINE F64 fma(F64 a, F64 b, F64 c) { return vfmaq_f64(c, a, b); }
FX_INLINE F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
FX_INLINE F64 max(F64 a, F64 b) { return vmaxq_f64(a, b); }
FX_INLINE F32 min(F32 a, F32 b) { return vminq_f32(a, b); }
FX_INLINE F64 min(F64 a, F64 b) { return vminq_f64(a, b); }
FX_INLINE F32 load_float16(const Half* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
FX_INLINE void store_float16(Half* to, F32 x) { write(to, vcvt_f16_f32(x)); }

#else

constexpr bool kHasFma = false;
template <class R>
FX_INLINE R fma(R a, R b, R c) {
  return a * b + c;
}
template <class R>
FX_INLINE R max(R a, R b) {
  return a > b ? a : b;
}
template <class R>
FX_INLINE R min(R a, R b) {
  return a < b ? a : b;
}

// Subnormal halves go through a float whose last bit is worth 2^-24, never through a subnormal one.
FX_INLINE F32 load_float16(const Half* from) {
  const U32 half = widen(from), size = half & 0x7fff;
  const U32 normal = (size << 13) + (112u << 23);
  const U32 subnormal = (U32)((F32)(size | 0x3f000000) - 0.5f);
  const U32 bits = size < 0x400 ? subnormal : size >= 0x7c00 ? normal | 0x7f800000 : normal;
  return (F32)(bits | (half ^ size) << 16);
}
FX_INLINE void store_float16(Half* to, F32 x) {
  const U32 size = (U32)x & 0x7fffffff;
  const U32 normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const U32 subnormal = (U32)((F32)size + 0.5f) & 0x7ff;
  const U32 special = size > 0x7f800000 ? U32{} + 0x7e00 : U32{} + 0x7c00;
  const U32 bits = size < (113u << 23) ? subnormal : size >= (143u << 23) ? special : normal;
  using Halves = Native<Half, 8>;
  write(to, __builtin_convertvector(bits | ((U32)x ^ size) >> 16, Halves));
}

#endif
#endif

constexpr bool kPermutesFreely = kRegisterBytes == 64;
template <class T, class R>
R look_up(const T* table, R bits);
template <class R>
R scale(R x, R exponent);

// A load that stays one: GCC would repeat it for each shuffle that overwrites its operand.
template <class R>
FX_INLINE R read_once(const void* from) {
  R x = read<R>(from);
#if defined(FUSED_XENT_AVX512)
  asm("" : "+v"(x));
#endif
  return x;
}

// Calls body with each chunk's number as a compile-time constant.
template <int Chunk = 0, class Body>
FX_INLINE void for_chunks(Body body) {
  body(std::integral_constant<int, Chunk>{});
  if constexpr (Chunk + 1 < kRegisterBytes / 16) for_chunks<Chunk + 1>(body);
}

// Lane i of the result is lane Pick::at(i) of a followed by b.
template <class Pick, class R, std::size_t... I>
FX_INLINE R shuffle(R a, R b, std::index_sequence<I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){Pick::at(I)...});
#endif
}
template <class Pick, class R>
FX_INLINE R shuffle(R a, R b) {
  return shuffle<Pick>(a, b, std::make_index_sequence<sizeof a / sizeof a[0]>{});
}

FX_INLINE F32 load_bfloat16(const Half* from) { return (F32)(widen(from) << 16); }

struct HighHalves {
  static constexpr int at(int lane) { return 2 * lane + kLittleEndian; }
};

// These two store a pair of registers as one. This rounds to nearest even, except for a NaN, whose
// low bits could carry into its sign. It is the result of arithmetic, so its high bits alone are a
// NaN too.
FX_INLINE void store_two_bfloat16(Half* to, F32 a, F32 b) {
  const auto rounded = [](F32 x) FX_LAMBDA {
    return (Native<Half>)(x == x ? (U32)x + (0x7fff + ((U32)x >> 16 & 1)) : (U32)x);
  };
  write(to, shuffle<HighHalves>(rounded(a), rounded(b)));
}
FX_INLINE void store_two_float16(Half* to, F32 a, F32 b) {
  store_float16(to, a), store_float16(to + kWidth<float>, b);
}

}  // namespace native
}  // namespace fused_xent::FUSED_XENT_TARGET
