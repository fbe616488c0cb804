// The rows of a tile, and where their values lie in it.
#pragma once

#include "simd/vec.h"

namespace fused_xent::FUSED_XENT_TARGET {

constexpr Index kMaxGroup = 512;

// Consecutive rows of a problem. Those that pad them to a whole vector do not count.
template <class T>
struct RowSet {
  FX_INLINE bool counts(Index r) const { return label[r] >= 0; }

  alignas(64) Int<T> label[kMaxGroup];  // negative if the row does not count
  Index first = 0, rows = 0, padded_rows = 0;
  bool all_count = false;
};

template <class T>
struct Plane {
  T* data = nullptr;
  Index row_step = 0, class_step = 1;

  // The rows from `row` on. Where one row is meant, that passes for its address.
  FX_INLINE Plane operator[](Index row) const {
    return {data + row * row_step, row_step, class_step};
  }
  FX_INLINE operator T*() const { return data; }
  operator Plane<const T>() const { return {data, row_step, class_step}; }
};

// The first row of each span that is worth computing.
struct SpanList {
  const int* first;
  Index count;

  FX_INLINE const int* begin() const { return first; }
  FX_INLINE const int* end() const { return first + count; }
};

}  // namespace fused_xent::FUSED_XENT_TARGET
