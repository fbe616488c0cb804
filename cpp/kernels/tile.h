// Moves a group of rows between a matrix and a tile, in which class c of row r is at c * stride +
// r.
#pragma once

#include "kernels/storage.h"

namespace fused_xent::FUSED_XENT_TARGET {

template <class T>
class TileMover {
  static constexpr int kChunk = 16 / sizeof(T);
  using Square = Native<T>[kChunk];

 public:
  // Rows narrower than a chunk are read and written a whole chunk at a time.
  static constexpr Index staging_size(Index classes, Index stride) { return classes * stride + 16; }

  TileMover(Index classes, Index stride, T* staging)
      : classes_(classes), stride_(stride), staging_(staging) {}

  // Rows from `n` to `padded` are filled with zeros.
  void gather(const InputMatrix& matrix, Index first, Index n, Index padded, T* tile) const {
    if (is_class_major(matrix)) {
      for_runs(matrix, first, n, [&](const void* start, Index r, Index length) {
        for (Index c = 0; c < classes_; ++c) {
          load(matrix.type, advance(start, matrix.type, c * matrix.class_stride),
               row_stride(matrix), length, tile + c * stride_ + r);
        }
      });
      for (Index c = 0; n < padded && c < classes_; ++c) zero(tile + c * stride_ + n, padded - n);
    } else if (transposes_directly(matrix, first, n, padded)) {
      rows_to_tile(static_cast<const T*>(row_start(matrix, first)), row_stride(matrix), n, tile);
    } else {
      for_staged(matrix, first, n, [&](const void* from, Index count, T* staged) {
        load(matrix.type, from, matrix.class_stride, count, staged);
      });
      zero(staging_ + n * classes_, (padded - n) * classes_ + kChunk);
      rows_to_tile(staging_, classes_, padded, tile);
    }
  }

  void scatter(const T* tile, Index first, Index n, Index padded,
               const OutputMatrix& matrix) const {
    if (is_class_major(matrix)) {
      for_runs(matrix, first, n, [&](void* start, Index r, Index length) {
        for (Index c = 0; c < classes_; ++c) {
          store(tile + c * stride_ + r, length, matrix.type,
                advance(start, matrix.type, c * matrix.class_stride), row_stride(matrix));
        }
      });
    } else if (transposes_directly(matrix, first, n, padded)) {
      tile_to_rows(tile, n, static_cast<T*>(row_start(matrix, first)), row_stride(matrix));
    } else {
      tile_to_rows(tile, padded, staging_, classes_);
      for_staged(matrix, first, n, [&](void* to, Index count, const T* staged) {
        store(staged, count, matrix.type, to, matrix.class_stride);
      });
    }
  }

 private:
  static void zero(T* values, Index n) { __builtin_memset(values, 0, n * sizeof(T)); }

  template <class Void>
  bool transposes_directly(const BasicMatrix<Void>& matrix, Index first, Index n,
                           Index padded) const {
    return has_native_rows<T>(matrix) && classes_ >= kChunk && n == padded &&
           run_length(matrix, first, n) == n;
  }

  template <class Void, class Body>
  static void for_runs(const BasicMatrix<Void>& matrix, Index first, Index n, Body body) {
    for (Index r = 0, length; r < n; r += length) {
      length = run_length(matrix, first + r, n - r);
      body(row_start(matrix, first + r), r, length);
    }
  }

  // Pairs pieces of the matrix with their place in the staging area, where rows have no gaps.
  template <class Void, class Body>
  void for_staged(const BasicMatrix<Void>& matrix, Index first, Index n, Body body) const {
    for_runs(matrix, first, n, [&](Void* start, Index r, Index length) {
      if (row_stride(matrix) == classes_ * matrix.class_stride) {
        return body(start, length * classes_, staging_ + r * classes_);
      }
      for (Index i = 0; i < length; ++i) {
        body(advance(start, matrix.type, i * row_stride(matrix)), classes_,
             staging_ + (r + i) * classes_);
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

  void rows_to_tile(const T* rows, Index row_step, Index n, T* tile) const {
    const Index classes = classes_, stride = stride_;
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

  void tile_to_rows(const T* tile, Index n, T* rows, Index row_step) const {
    const Index classes = classes_, stride = stride_;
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

  const Index classes_, stride_;
  T* const staging_;
};

}  // namespace fused_xent::FUSED_XENT_TARGET
