// Moves rows between a matrix and a tile in which class c of row r is at c * stride + r.
#pragma once

#include "losses/row_group.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T>
class LaneMover {
  static constexpr int kChunk = 16 / sizeof(T);
  using Square = Native<T>[kChunk];

 public:
  using Span = LaneSpan<T>;

  static Index group_rows(const Problem& problem) {
    const Index fitting = kTileBytes / sizeof(T) / problem.classes;
    return round_up(greater(1, lesser(lesser(kMaxGroup, problem.rows), fitting)), Span::kRows);
  }
  // Rows narrower than a chunk are read and written a whole chunk at a time.
  static Index staging_size(Index classes, Index rows) { return classes * rows + kChunk; }

  LaneMover(const RowGroup<T>& group, Index classes, Index rows, T* staging)
      : span{classes, rows}, group_(group), staging_(staging) {}

  const Span span;

  Plane<T> plane_for(const OutputMatrix&, T* buffer) const { return {buffer, 1}; }

  // The rows that pad the group are filled with zeros.
  Plane<const T> gather(const InputMatrix& matrix, T* tile) const {
    const Index n = group_.rows, padded = group_.padded_rows, classes = span.classes;
    if (is_class_major(matrix)) {
      for_runs(matrix, [&](const void* start, Index r, Index length) {
        for (Index c = 0; c < classes; ++c) {
          prefetch_run(matrix, start, c, length);
          load(matrix.type, advance(start, matrix.type, c * matrix.class_stride),
               row_stride(matrix), length, tile + c * span.stride + r);
        }
      });
      for (Index c = 0; n < padded && c < classes; ++c)
        zero(tile + c * span.stride + n, padded - n);
    } else if (transposes_directly(matrix)) {
      rows_to_tile(static_cast<const T*>(row_start(matrix, group_.first)), row_stride(matrix),
                   tile);
    } else {
      for_staged(matrix, [&](const void* from, Index count, T* staged) {
        load(matrix.type, from, matrix.class_stride, count, staged);
      });
      zero(staging_ + n * classes, (padded - n) * classes + kChunk);
      rows_to_tile(staging_, classes, tile);
    }
    return {tile, 1};
  }

  // Rows that do not count get zeros, and so do all rows if `from` is empty.
  void scatter(Plane<T> from, const OutputMatrix& matrix) const {
    if (!from.data) {
      for (Index r = 0; r < group_.rows; ++r)
        store_zeros(span.classes, matrix.type, row_start(matrix, group_.first + r),
                    matrix.class_stride);
      return;
    }
    if (!group_.all_count) clear_uncounted(from.data);
    if (is_class_major(matrix)) {
      for_runs(matrix, [&](void* start, Index r, Index length) {
        for (Index c = 0; c < span.classes; ++c) {
          prefetch_run(matrix, start, c, length);
          store(from.data + c * span.stride + r, length, matrix.type,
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
  Stream look_ahead(const BasicMatrix<Void>& matrix) const {
    // A wide tile would push what is fetched now out of the cache again.
    if (!matrix.data || (is_class_major(matrix) && span.classes > 512))
      return {reinterpret_cast<std::uintptr_t>(&group_)};
    const Index size = size_of(matrix.type), row_bytes = row_stride(matrix) * size;
    const auto start = reinterpret_cast<std::uintptr_t>(row_start(matrix, group_.first));
    return {start + group_.rows * row_bytes, row_bytes,
            size * (is_class_major(matrix) ? matrix.class_stride : Span::kRows)};
  }

 private:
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

  void clear_uncounted(T* tile) const {
    const Span lanes = span;
    for (Index r = 0; r < group_.padded_rows; r += Span::kRows) {
      const auto counts = Span::Value::Mask::load(group_.label + r) >= 0;
      lanes.write(tile + r, tile + r,
                  [&](auto at) FX_LAMBDA { return select(counts, at.load(tile + r), 0); });
    }
  }

  template <class Void>
  bool transposes_directly(const BasicMatrix<Void>& matrix) const {
    return has_native_rows<T>(matrix) && span.classes >= kChunk &&
           group_.rows == group_.padded_rows &&
           run_length(matrix, group_.first, group_.rows) == group_.rows;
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

  // Interleaves the low or the high halves of each chunk of two registers.
  template <int Side>
  struct Zip {
    static constexpr int at(int lane) {
      return lane / kChunk * kChunk + Side * kChunk / 2 + lane % kChunk / 2 + lane % 2 * kWidth<T>;
    }
  };

  // Transposes each square of chunks. Shuffles that stay within a chunk are the cheap ones.
  static FX_INLINE void transpose(Square& square) {
    for (int round = 1; round < kChunk; round *= 2) {
      Square next;
      for (int i = 0; i < kChunk / 2; ++i) {
        next[2 * i] = native::shuffle<Zip<0>>(square[i], square[i + kChunk / 2]);
        next[2 * i + 1] = native::shuffle<Zip<1>>(square[i], square[i + kChunk / 2]);
      }
      for (int i = 0; i < kChunk; ++i) square[i] = next[i];
    }
  }

  void rows_to_tile(const T* rows, Index row_step, T* tile) const {
    const Index classes = span.classes, stride = span.stride, n = group_.padded_rows;
    for (Index next = 0; next < classes; next += kChunk) {
      const Index c = greater(0, lesser(next, classes - kChunk));
      for (Index r = 0; r < n; r += kWidth<T>) {
        Square square;
        for (int i = 0; i < kChunk; ++i) {
          const char* from = reinterpret_cast<const char*>(rows + (r + i) * row_step + c);
          square[i] = (Native<T>)native::load_chunks(from, 16 * row_step);
        }
        transpose(square);
        for (int i = 0; i < kChunk; ++i) {
          if (i < classes) write(tile + (c + i) * stride + r, square[i]);
        }
      }
    }
  }

  void tile_to_rows(const T* tile, T* rows, Index row_step) const {
    const Index classes = span.classes, stride = span.stride, n = group_.padded_rows;
    for (Index next = 0; next < classes; next += kChunk) {
      const Index c = greater(0, lesser(next, classes - kChunk));
      for (Index r = 0; r < n; r += kWidth<T>) {
        Square square;
        for (int i = 0; i < kChunk; ++i) {
          square[i] = read<Native<T>>(tile + lesser(c + i, classes - 1) * stride + r);
        }
        transpose(square);
        // In the order of the rows: what a narrow row spills, the next one overwrites.
        native::for_chunks([&](auto chunk) FX_LAMBDA {
          constexpr int kAt = decltype(chunk)::value;
          for (int i = 0; i < kChunk; ++i) {
            write(rows + (r + kAt * kChunk + i) * row_step + c,
                  native::extract<kAt>((native::F32)square[i]));
          }
        });
      }
    }
  }

  const RowGroup<T>& group_;
  T* const staging_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
