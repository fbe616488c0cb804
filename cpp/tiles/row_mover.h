// Moves rows between a matrix and a tile that keeps them as rows. Native rows stay where they are.
#pragma once

#include "tiles/row_set.h"
#include "tiles/row_span.h"
#include "tiles/storage.h"

namespace fused_xent::FUSED_XENT_TARGET {

// Covers the classes from `first_class` on, of the rows of a group that count.
template <class T, class AlongRows = RowSpan<T>>
class RowMover {
 public:
  using Span = AlongRows;

  // A tile fits the first-level cache beside the logits and the output. If it is `streamed` through
  // one pass that has arithmetic to hide that, the second level will do, and its rows share more.
  static Index group_rows(const Problem& problem, bool streamed = false) {
    const Index fitting = divide_up((streamed ? 65536 : 8192) / sizeof(T), problem.classes);
    return round_up(lesser(lesser(kMaxGroup, problem.rows), fitting), Span::kRows);
  }
  static Index staging_size(Index, Index) { return 0; }

  RowMover(const RowSet<T>& group, Index classes, Index /*rows*/, T* /*staging*/,
           Index first_class = 0)
      : span{classes}, group_(group), first_class_(first_class) {}

  const Span span;

  Plane<T> plane(T* buffer) const { return {buffer, span.classes}; }

  // Where to compute what `scatter` will write to `matrix`.
  template <class Void>
  FX_INLINE Plane<T> plane_for(const BasicMatrix<Void>& matrix, T* buffer,
                               bool /*streamed*/ = false) const {
    const bool in_place = matrix.data && has_native_rows<T>(matrix) &&
                          group_.rows % Span::kRows == 0 &&
                          run_length(matrix, group_.first, group_.rows) == group_.rows;
    if (!in_place) return plane(buffer);
    return {static_cast<T*>(const_cast<void*>(start(matrix, 0))), row_stride(matrix)};
  }

  FX_INLINE Plane<const T> gather(const InputMatrix& matrix, T* buffer,
                                  bool /*streamed*/ = false) const {
    const Plane<T> to = plane_for(matrix, buffer);
    if (to.data != buffer) return to;
    for_pieces(matrix, [&](const void* from, Index r, Index n) {
      load(matrix.type, from, matrix.class_stride, n, to[r].data);
    });
    return to;
  }

  // Rows that do not count get zeros, and so do all rows if `from` is empty.
  void scatter(Plane<T> from, const OutputMatrix& matrix) const {
    if (from.data && from.data != start(matrix, 0)) {
      for_pieces(matrix, [&](void* to, Index r, Index n) {
        store(from[r].data, n, matrix.type, to, matrix.class_stride);
      });
    }
    if (from.data && group_.all_count) return;
    // Listing them first saves a branch that no CPU could foresee.
    int cleared[kMaxGroup], count = 0;
    for (int r = 0; r < group_.rows; ++r)
      cleared[count] = r, count += !from.data | !group_.counts(r);
    for (const int r : SpanList{cleared, count})
      store_zeros(span.classes, matrix.type, start(matrix, r), matrix.class_stride);
  }

  // What lies a little further on, which is the next rows or classes in all but odd layouts.
  template <class Void>
  FX_INLINE Stream look_ahead(const BasicMatrix<Void>& matrix, bool streamed = false) const {
    if (!matrix.data || matrix.class_stride != 1)
      return {reinterpret_cast<std::uintptr_t>(&group_)};
    const Index size = size_of(matrix.type),
                ahead = streamed ? Stream::kNear : group_.rows * span.classes * size;
    return {reinterpret_cast<std::uintptr_t>(start(matrix, 0)) + ahead, row_stride(matrix) * size,
            size};
  }

  template <class Void>
  FX_INLINE Stream look_here(const BasicMatrix<Void>& matrix) const {
    Stream stream = look_ahead(matrix);
    stream.start -= group_.rows * span.classes * stream.class_bytes;
    return stream;
  }

 private:
  template <class Void>
  Void* start(const BasicMatrix<Void>& matrix, Index r) const {
    return advance(row_start(matrix, group_.first + r), matrix.type,
                   first_class_ * matrix.class_stride);
  }

  // Calls body(address, first row, elements) for the rows that count. Rows that
  // follow each other in memory make one piece.
  template <class Void, class Body>
  void for_pieces(const BasicMatrix<Void>& matrix, Body body) const {
    const bool dense = row_stride(matrix) == span.classes * matrix.class_stride;
    for (Index r = 0, n; r < group_.rows; r += n) {
      const Index most = dense ? run_length(matrix, group_.first + r, group_.rows - r) : 1;
      for (n = 1; n < most && group_.counts(r + n) == group_.counts(r);) ++n;
      if (group_.counts(r)) body(start(matrix, r), r, n * span.classes);
    }
  }

  const RowSet<T>& group_;
  const Index first_class_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
