// Reading and writing rows in 16-byte slots, whatever their width and alignment.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "cuda/team.cuh"
#include "fused_xent/fused_xent.h"

namespace fused_xent::cuda {

// Half types convert by way of float.
template <class To, class From>
FX_DEVICE To convert(From x) {
  if constexpr (sizeof(To) == 2 || sizeof(From) == 2)
    return static_cast<To>(static_cast<float>(x));
  else
    return static_cast<To>(x);
}

template <class T>
FX_DEVICE T read_as(Type type, const void* data, Index at) {
  if (type == Type::float32) return convert<T>(static_cast<const float*>(data)[at]);
  if (type == Type::bfloat16) return convert<T>(static_cast<const BFloat16*>(data)[at]);
  if (type == Type::float16) return convert<T>(static_cast<const Float16*>(data)[at]);
  return convert<T>(static_cast<const double*>(data)[at]);
}

template <class Void>
FX_DEVICE Index row_offset(const BasicMatrix<Void>& matrix, Index row) {
  Index offset = 0;
  for (int axis = matrix.axes - 1; axis > 0; --axis) {
    offset += row % matrix.shape[axis] * matrix.strides[axis];
    row /= matrix.shape[axis];
  }
  return offset + row * matrix.strides[0];
}

template <class S>
struct alignas(16) Slot {
  static constexpr int kSize = 16 / sizeof(S);
  S values[kSize];
};

struct alignas(16) Words {
  std::uint32_t at[4];
};

// As one 16-byte access, which a copy of the members would not be.
template <class S>
FX_DEVICE Slot<S> read_slot(const void* from) {
  const Words words = *static_cast<const Words*>(from);
  Slot<S> slot;
  memcpy(static_cast<void*>(&slot), &words, 16);
  return slot;
}

template <class S>
FX_DEVICE void write_slot(void* to, const Slot<S>& slot) {
  Words words;
  memcpy(&words, &slot, 16);
  *static_cast<Words*>(to) = words;
}

// One row of S, which may be const. A slot starts at any class, and may hang over either end.
template <class S>
struct Row {
  using Value = std::remove_const_t<S>;
  static constexpr int kSize = Slot<Value>::kSize;

  S* data;
  Index stride, classes;

  template <class Void>
  static FX_DEVICE Row of(const BasicMatrix<Void>& matrix, Index row, Index classes) {
    return {matrix.data ? static_cast<S*>(matrix.data) + row_offset(matrix, row) : nullptr,
            matrix.class_stride, classes};
  }

  // How many elements past a 16-byte boundary a class lies.
  FX_DEVICE int skew(Index cls) const {
    return static_cast<int>((reinterpret_cast<std::uintptr_t>(data) / sizeof(S) + cls) % kSize);
  }
  FX_DEVICE bool spans(Index first, Index count) const {
    return stride == 1 && first >= 0 && first + count <= classes;
  }
  FX_DEVICE bool is_whole(Index first) const { return spans(first, kSize) && skew(first) == 0; }

  // Classes beyond the ends are masked.
  FX_DEVICE Slot<Value> load(Index first) const {
    if (is_whole(first)) return read_slot<Value>(data + first);
    if (spans(first - skew(first), 2 * kSize)) return load_across(first);
    Slot<Value> slot;
    for (int i = 0; i < kSize; ++i) {
      const Index c = first + i;
      slot.values[i] = c >= 0 && c < classes ? data[c * stride] : convert<Value>(-INFINITY);
    }
    return slot;
  }

  FX_DEVICE void store(Index first, const Slot<Value>& slot) const {
    if (is_whole(first)) return write_slot(data + first, slot);
    for (int i = 0; i < kSize; ++i) {
      if (first + i >= 0 && first + i < classes) data[(first + i) * stride] = slot.values[i];
    }
  }

 private:
  // Two aligned reads, shifted together. Constant indices keep the words in registers.
  FX_DEVICE Slot<Value> load_across(Index first) const {
    const int bytes = skew(first) * sizeof(S);
    const Words* from = reinterpret_cast<const Words*>(data + first - skew(first));
    const Words low = from[0], high = from[1];
    std::uint32_t w[8];
    for (int i = 0; i < 4; ++i) w[i] = low.at[i], w[4 + i] = high.at[i];
    for (int i = 0; i < 6; ++i) w[i] = bytes & 8 ? w[i + 2] : w[i];
    for (int i = 0; i < 5; ++i) w[i] = bytes & 4 ? w[i + 1] : w[i];
    for (int i = 0; i < 4; ++i) w[i] = bytes & 2 ? w[i] >> 16 | w[i + 1] << 16 : w[i];
    Slot<Value> slot;
    memcpy(static_cast<void*>(&slot), w, 16);
    return slot;
  }
};

// A thread's slots of the logits. If `held`, they are read from global memory once, and kept in the
// thread's own part of shared memory.
template <class S>
class Slots {
 public:
  // Slots start `skew` classes early, so that they are aligned where it matters most.
  FX_DEVICE Slots(Row<const S> row, int skew, const Team& team, bool held)
      : row_(row),
        first_(Index{team.rank} * Slot<S>::kSize - skew),
        step_(team.size * Slot<S>::kSize),
        held_(held) {}

  FX_DEVICE void fetch() const {
    if (!held_) return;
    char* place = first_place();
    for (Index first = first_; first < row_.classes; first += step_, place += 16 * kBlockThreads) {
      row_.is_whole(first) ? start_copy(place, row_.data + first)
                           : write_slot(place, row_.load(first));
    }
    finish_copies();
  }

  // Calls body(the slot's first class, the slot).
  template <class Body>
  FX_DEVICE void each(Body body) const {
    const char* place = first_place();
    for (Index first = first_; first < row_.classes; first += step_, place += 16 * kBlockThreads) {
      body(first, held_ ? read_slot<S>(place) : row_.load(first));
    }
  }

  FX_DEVICE void clear(Row<S> out) const {
    for (Index first = first_; out.data && first < row_.classes; first += step_)
      out.store(first, Slot<S>{});
  }

 private:
  static FX_DEVICE char* first_place() {
    return shared_memory() + kReductionBytes + 16 * thread_index();
  }

  const Row<const S> row_;
  const Index first_;
  const int step_;
  const bool held_;
};

}  // namespace fused_xent::cuda
