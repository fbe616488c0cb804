// Moves rows between a matrix and a tile in which class c of row r is at c * stride + r.
#pragma once

#include "tiles/lane_span.h"
#include "tiles/row_set.h"
#include "tiles/storage.h"
#include "tiles/transpose.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T>
class LaneMover {
 public:
  using Span = LaneSpan<T>;

  // A tile fits the first-level cache beside the logits and the output.
  static Index group_rows(const Problem& problem, bool /*streamed*/ = false) {
    const Index fitting = 8192 / sizeof(T) / problem.classes;
    return round_up(greater(1, lesser(lesser(kMaxGroup, problem.rows), fitting)), Span::kRows);
  }
  static Index staging_size(Index classes, Index rows) { return classes * rows; }

  LaneMover(const RowSet<T>& group, Index classes, Index rows, T* staging)
      : span{classes}, group_(group), stride_(rows), staging_(staging) {}

  const Span span;

  Plane<T> plane(T* buffer) const { return {buffer, 1, stride_}; }

  // Where to compute what `scatter` will write to `matrix`. Classes a power of two apart evict each
  // other, so only a matrix that is `streamed` through a single pass is used in place.
  template <class Void>
  FX_INLINE Plane<T> plane_for(const BasicMatrix<Void>& matrix, T* buffer,
                               bool streamed = false) const {
    const bool is_cleared = !std::is_const_v<Void> && !group_.all_count;
    const bool in_place = streamed && !is_cleared && matrix.data && matrix.type == kTypeOf<T> &&
                          row_stride(matrix) == 1 && span.classes <= kMostFetched &&
                          is_one_run(matrix);
    if (!in_place) return plane(buffer);
    return {static_cast<T*>(const_cast<void*>(row_start(matrix, group_.first))), 1,
            matrix.class_stride};
  }

  // The rows that pad the group are filled with zeros.
  Plane<const T> gather(const InputMatrix& matrix, T* tile, bool streamed = false) const {
    if (const Plane<T> given = plane_for(matrix, tile, streamed); given.data != tile) return given;
    const Index n = group_.rows, padded = group_.padded_rows, classes = span.classes;
    if (is_class_major(matrix)) {
      for_runs(matrix, [&](const void* start, Index r, Index length) {
        for (Index c = 0; c < classes; ++c) {
          prefetch_run(matrix, start, c, length);
          load(matrix.type, advance(start, matrix.type, c * matrix.class_stride),
               row_stride(matrix), length, tile + c * stride_ + r);
        }
      });
      for (Index c = 0; n < padded && c < classes; ++c) zero(tile + c * stride_ + n, padded - n);
    } else if (transposes_directly(matrix)) {
      rows_to_tile(static_cast<const T*>(row_start(matrix, group_.first)), row_stride(matrix),
                   tile);
    } else {
      for_staged(matrix, [&](const void* from, Index count, T* staged) {
        load(matrix.type, from, matrix.class_stride, count, staged);
      });
      zero(staging_ + n * classes, (padded - n) * classes);
      rows_to_tile(staging_, classes, tile);
    }
    return plane(tile);
  }

  // Rows that do not count get zeros, and so do all rows if `from` is empty.
  void scatter(Plane<T> from, const OutputMatrix& matrix) const {
    if (!from.data) {
      for (Index r = 0; r < group_.rows; ++r)
        store_zeros(span.classes, matrix.type, row_start(matrix, group_.first + r),
                    matrix.class_stride);
      return;
    }
    if (!group_.all_count) clear_uncounted(from);
    if (from.data == row_start(matrix, group_.first)) return;
    if (is_class_major(matrix)) {
      for_runs(matrix, [&](void* start, Index r, Index length) {
        for (Index c = 0; c < span.classes; ++c) {
          prefetch_run(matrix, start, c, length);
          store(from.data + c * stride_ + r, length, matrix.type,
                advance(start, matrix.type, c * matrix.class_stride), row_stride(matrix));
        }
      });
    } else if (transposes_directly(matrix)) {
      tile_to_rows(from.data, static_cast<T*>(row_start(matrix, group_.first)), row_stride(matrix));
    } else {
      tile_to_rows(from.data, staging_, span.classes);
      for_staged(matrix, [&](void* to, Index count, const T* staged) {
        store(staged, count, matrix.type, to, matrix.class_stride);
      });
    }
  }

  // The next group's memory.
  template <class Void>
  Stream look_ahead(const BasicMatrix<Void>& matrix, bool /*streamed*/ = false) const {
    if (!matrix.data || (is_class_major(matrix) && span.classes > kMostFetched))
      return {reinterpret_cast<std::uintptr_t>(&group_)};
    const Index size = size_of(matrix.type), row_bytes = row_stride(matrix) * size;
    const auto start = reinterpret_cast<std::uintptr_t>(row_start(matrix, group_.first));
    return {start + group_.rows * row_bytes, row_bytes,
            size * (is_class_major(matrix) ? matrix.class_stride : Span::kRows)};
  }

 private:
  // A tile of more classes would push what is fetched for the next one out of the cache again.
  static constexpr Index kMostFetched = 512;

  static void zero(T* values, Index n) { __builtin_memset(values, 0, n * sizeof(T)); }

  // With many classes, each has a short run on a page of its own, which no hardware foresees.
  template <class Void>
  FX_INLINE void prefetch_run(const BasicMatrix<Void>& matrix, const void* start, Index c,
                              Index length) const {
    constexpr Index kAhead = 12;
    if (c + kAhead >= span.classes) return;
    const auto* const first =
        static_cast<const char*>(advance(start, matrix.type, (c + kAhead) * matrix.class_stride));
    const Index bytes = length * size_of(matrix.type);
    for (Index offset = 0; offset < bytes + 63; offset += 64)
      __builtin_prefetch(first + lesser(offset, bytes - 1), 0, 2);
  }

  void clear_uncounted(const Plane<T> tile) const {
    const Span lanes = span;
    for (Index r = 0; r < group_.padded_rows; r += Span::kRows) {
      const auto counts = Span::Value::Mask::load(group_.label + r) >= 0;
      lanes.write(tile[r], [&](auto at) FX_LAMBDA { return select(counts, at.load(tile[r]), 0); });
    }
  }

  // Whether the group needs no padding, and its rows are evenly spaced.
  template <class Void>
  FX_INLINE bool is_one_run(const BasicMatrix<Void>& matrix) const {
    return group_.rows == group_.padded_rows &&
           run_length(matrix, group_.first, group_.rows) == group_.rows;
  }

  template <class Void>
  bool transposes_directly(const BasicMatrix<Void>& matrix) const {
    return has_native_rows<T>(matrix) && Transposer<T>::takes(span.classes, row_stride(matrix)) &&
           is_one_run(matrix);
  }

  template <class Void, class Body>
  void for_runs(const BasicMatrix<Void>& matrix, Body body) const {
    for (Index r = 0, length; r < group_.rows; r += length) {
      length = run_length(matrix, group_.first + r, group_.rows - r);
      body(row_start(matrix, group_.first + r), r, length);
    }
  }

  // Pairs pieces of the matrix with their place in the staging area, where rows have no gaps.
  template <class Void, class Body>
  void for_staged(const BasicMatrix<Void>& matrix, Body body) const {
    const Index classes = span.classes;
    for_runs(matrix, [&](Void* start, Index r, Index length) {
      if (row_stride(matrix) == classes * matrix.class_stride)
        return body(start, length * classes, staging_ + r * classes);
      for (Index i = 0; i < length; ++i) {
        body(advance(start, matrix.type, i * row_stride(matrix)), classes,
             staging_ + (r + i) * classes);
      }
    });
  }

  void rows_to_tile(const T* rows, Index row_step, T* tile) const {
    Transposer<T>::move(rows, row_step, group_.padded_rows, span.classes, tile, stride_);
  }
  void tile_to_rows(T* tile, T* rows, Index row_step) const {
    Transposer<T>::move(rows, row_step, group_.padded_rows, span.classes, tile, stride_);
  }

  const RowSet<T>& group_;
  const Index stride_;
  T* const staging_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
