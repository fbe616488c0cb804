// Where a matrix's rows lie, and conversion between its storage type and the arithmetic type T.
#pragma once

#include "fused_xent/fused_xent.h"
#include "simd/vec.h"

namespace fused_xent::FUSED_XENT_TARGET {

constexpr Index size_of(Type type) {
  if (type == Type::float16 || type == Type::bfloat16) return 2;
  return type == Type::float32 || type == Type::int32 ? 4 : 8;
}

template <class T>
constexpr Type kTypeOf = sizeof(T) == 4 ? Type::float32 : Type::float64;

template <class Void>
FX_INLINE Void* advance(Void* at, Type type, Index elements) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return static_cast<Byte*>(at) + elements * size_of(type);
}

template <class Void>
FX_INLINE Void* row_start(const BasicMatrix<Void>& matrix, Index row) {
  Index offset = 0;
  for (int axis = matrix.axes - 1; axis > 0; --axis) {
    offset += row % matrix.shape[axis] * matrix.strides[axis];
    row /= matrix.shape[axis];
  }
  return advance(matrix.data, matrix.type, offset + row * matrix.strides[0]);
}

template <class Void>
FX_INLINE Index row_stride(const BasicMatrix<Void>& matrix) {
  return matrix.strides[matrix.axes - 1];
}

// How many of the `count` rows from `row` on lie row_stride() apart.
template <class Void>
FX_INLINE Index run_length(const BasicMatrix<Void>& matrix, Index row, Index count) {
  if (matrix.axes == 1) return count;
  const Index length = matrix.shape[matrix.axes - 1];
  return lesser(count, length - row % length);
}

// Whether neighbouring rows lie closer than neighbouring classes.
template <class Void>
bool is_class_major(const BasicMatrix<Void>& matrix) {
  return __builtin_llabs(matrix.class_stride) > greater(1, __builtin_llabs(row_stride(matrix)));
}

// Whether the rows can be used where they are, as arrays of T.
template <class T, class Void>
FX_INLINE bool has_native_rows(const BasicMatrix<Void>& matrix) {
  return matrix.type == kTypeOf<T> && matrix.class_stride == 1;
}

template <class From, class To>
void copy_strided(const From* __restrict from, Index from_stride, Index n, To* __restrict to,
                  Index to_stride) {
  if (from_stride == 1 && to_stride == 1) {
    for (Index i = 0; i < n; ++i) to[i] = static_cast<To>(from[i]);
  } else {
    for (Index i = 0; i < n; ++i) to[i * to_stride] = static_cast<To>(from[i * from_stride]);
  }
}

template <auto load_register, class T>
void load_halves(const Half* from, Index stride, Index n, T* to) {
  constexpr Index kStep = kWidth<float>;
  if constexpr (std::is_same_v<T, float>) {
    if (stride == 1 && n >= kStep) {
#pragma GCC unroll 4
      for (Index i = 0; i < n - kStep; i += kStep) write(to + i, load_register(from + i));
      return write(to + n - kStep, load_register(from + n - kStep));
    }
  }
  for (Index i = 0; i < n; i += kStep) {
    Half packed[kStep] = {};
    float wide[kStep];
    copy_strided(from + i * stride, stride, lesser(kStep, n - i), packed, 1);
    write(wide, load_register(packed));
    copy_strided(wide, 1, lesser(kStep, n - i), to + i, 1);
  }
}

template <auto store_registers, class T>
void store_halves(const T* from, Index n, Half* to, Index stride) {
  constexpr Index kStep = kWidth<float>;
  Half packed[2 * kStep];
  if constexpr (std::is_same_v<T, float>) {
    if (stride == 1 && n >= kStep) {
      Index i = 0;
#pragma GCC unroll 2
      for (; i + 2 * kStep < n; i += 2 * kStep)
        store_registers(to + i, read<native::F32>(from + i), read<native::F32>(from + i + kStep));
      // The last two registers overlap the others, and perhaps each other.
      const Index last = n - kStep, before = greater(0, last - kStep);
      store_registers(packed, read<native::F32>(from + before), read<native::F32>(from + last));
      __builtin_memcpy(to + before, packed, sizeof packed / 2);
      __builtin_memcpy(to + last, packed + kStep, sizeof packed / 2);
      return;
    }
  }
  for (Index i = 0; i < n; i += kStep) {
    float wide[kStep] = {};
    copy_strided(from + i, 1, lesser(kStep, n - i), wide, 1);
    store_registers(packed, read<native::F32>(wide), native::F32{});
    copy_strided(packed, 1, lesser(kStep, n - i), to + i * stride, stride);
  }
}

// Reads n values of a floating type, `stride` elements apart.
template <class T>
FX_PASS void load(Type type, const void* from, Index stride, Index n, T* to) {
  const Half* halves = static_cast<const Half*>(from);
  if (type == Type::float16) return load_halves<native::load_float16>(halves, stride, n, to);
  if (type == Type::bfloat16) return load_halves<native::load_bfloat16>(halves, stride, n, to);
  if (type == Type::float32) return copy_strided(static_cast<const float*>(from), stride, n, to, 1);
  copy_strided(static_cast<const double*>(from), stride, n, to, 1);
}

template <class T>
FX_PASS void store(const T* from, Index n, Type type, void* to, Index stride) {
  Half* halves = static_cast<Half*>(to);
  if (type == Type::float16)
    return store_halves<native::store_two_float16>(from, n, halves, stride);
  if (type == Type::bfloat16)
    return store_halves<native::store_two_bfloat16>(from, n, halves, stride);
  if (type == Type::float32) return copy_strided(from, 1, n, static_cast<float*>(to), stride);
  copy_strided(from, 1, n, static_cast<double*>(to), stride);
}

inline void store_zeros(Index n, Type type, void* to, Index stride) {
  const Index size = size_of(type), piece = stride == 1 ? n : 1;
  for (Index i = 0; i < n; i += piece)
    __builtin_memset(advance(to, type, i * stride), 0, piece * size);
}

// Uninitialised memory on a cache-line boundary. Throws std::bad_alloc.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index n) : raw_(n ? ::operator new(n * sizeof(T) + 63) : nullptr) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(raw_); }
  T* get() const {
    return reinterpret_cast<T*>((reinterpret_cast<std::uintptr_t>(raw_) + 63) & -64);
  }

 private:
  void* raw_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
