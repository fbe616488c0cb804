// Between rows that hold their classes side by side, and registers that hold one class of many
// rows.
#pragma once

#include "simd/vec.h"

namespace fused_xent::FUSED_XENT_TARGET {

// K classes of kWidth<T> rows. A register is made of chunks that shuffles never leave, and the same
// chunk of all K registers holds as many rows as it has lanes.
//
// Interleaving the two halves of n values sends place i to 2 i modulo n - 1. A transposition
// multiplies by the number of rows, or divides by K, so it is a few such rounds or their inverse.
template <class T, int K, int kChunkBytes = native::kPermutesFreely ? kRegisterBytes : 16>
struct Block {
  static constexpr int kChunk = kChunkBytes / sizeof(T);

  Native<T> part[K];

  // Unless K is kChunk, the rows must have no gaps.
  static FX_INLINE Block from_rows(const void* rows, Index row_step = K) {
    Block block;
#pragma GCC unroll 32
    for (int i = 0; i < K; ++i) {
      const char* const from = static_cast<const char*>(rows) + offset(i, row_step) * sizeof(T);
      block.part[i] = kChunk == kWidth<T>
                          ? native::read_once<Native<T>>(from)
                          : (Native<T>)native::load_chunks(from, kChunkBytes * row_step);
    }
    return block.template shuffled<!kIsPowerOf2>();
  }

  FX_INLINE void to_rows(T* rows, Index row_step = K) const {
    const Block block = shuffled<kIsPowerOf2>();
#pragma GCC unroll 32
    for (int i = 0; i < K; ++i) {
      T* const to = rows + offset(i, row_step);
      if constexpr (kChunk == kWidth<T>) {
        write(to, block.part[i]);
      } else {
        native::for_chunks([&](auto chunk) FX_LAMBDA {
          constexpr int kAt = decltype(chunk)::value;
          write(to + kAt * kChunk * row_step, native::extract<kAt>((native::F32)block.part[i]));
        });
      }
    }
  }

 private:
  static constexpr bool kIsPowerOf2 = (K & (K - 1)) == 0;
  static constexpr int kRounds = __builtin_ctz(kIsPowerOf2 ? K : kChunk);

  static FX_INLINE Index offset(int i, Index row_step) {
    return i * (K == kChunk ? row_step : kChunk);
  }

  // Interleaves one half of each chunk of two registers.
  template <int kFirstHalf, int kSecondHalf>
  struct Zip {
    static constexpr int at(int lane) {
      const int start = lane % 2 ? kWidth<T> + kSecondHalf * kChunk / 2 : kFirstHalf * kChunk / 2;
      return start + lane / kChunk * kChunk + lane % kChunk / 2;
    }
  };

  // The even or the odd lanes of each chunk of one register, and then those of another.
  template <int kFirstParity, int kSecondParity>
  struct Unzip {
    static constexpr int at(int lane) {
      const int start = lane % kChunk < kChunk / 2 ? kFirstParity : kWidth<T> + kSecondParity;
      return start + lane / kChunk * kChunk + 2 * lane % kChunk;
    }
  };

  template <std::size_t... J>
  FX_INLINE Block zipped(std::index_sequence<J...>) const {
    return {{native::shuffle<Zip<J % 2, (K + J) % 2>>(part[J / 2], part[(K + J) / 2])...}};
  }

  template <std::size_t... J>
  FX_INLINE Block unzipped(std::index_sequence<J...>) const {
    return {{native::shuffle<Unzip<2 * J / K, (2 * J + 1) / K>>(part[2 * J % K],
                                                                part[(2 * J + 1) % K])...}};
  }

  template <bool kZips, int kLeft = kRounds>
  FX_INLINE Block shuffled() const {
    if constexpr (kLeft == 0) {
      return *this;
    } else if constexpr (kZips) {
      return zipped(std::make_index_sequence<K>{}).template shuffled<kZips, kLeft - 1>();
    } else {
      return unzipped(std::make_index_sequence<K>{}).template shuffled<kZips, kLeft - 1>();
    }
  }
};

// A tile has class c of row r at c * stride + r, and a whole number of registers of rows.
template <class T>
class Transposer {
 public:
  // Rows of up to so many classes and no gaps have code of their own, which wastes no lanes.
  static constexpr int kMostDense = native::kPermutesFreely ? 24 : 7;
  // Other rows go in squares, and must be as wide as one.
  static constexpr int kSquare = 16 / sizeof(T);

  static bool takes(Index classes, Index row_step) {
    return classes >= kSquare || row_step == classes;
  }

  template <class U>
  static void move(U* rows, Index row_step, Index n, Index classes, T* tile, Index stride) {
    if (classes > kMostDense || row_step != classes) {
      for (Index next = 0; next < classes; next += kSquare) {
        const Index c = lesser(next, classes - kSquare);
        move_blocks<kSquare, 16>(rows + c, row_step, n, tile + c * stride, stride);
      }
    } else {
      move_dense(std::make_index_sequence<kMostDense>{}, rows, n, classes, tile, stride);
    }
  }

 private:
  template <class U, std::size_t... K>
  static void move_dense(std::index_sequence<K...>, U* rows, Index n, Index classes, T* tile,
                         Index stride) {
    constexpr int kChunkBytes = Block<T, 1>::kChunk * sizeof(T);
    static constexpr void (*kMoves[])(U*, Index, Index, T*,
                                      Index) = {move_blocks<K + 1, kChunkBytes, U>...};
    kMoves[classes - 1](rows, classes, n, tile, stride);
  }

  // Rows that are const go to the tile, and others come from it.
  template <int K, int kChunkBytes, class U>
  static void move_blocks(U* rows, Index row_step, Index n, T* tile, Index stride) {
    for (Index r = 0; r < n; r += kWidth<T>) {
      Block<T, K, kChunkBytes> block;
      if constexpr (std::is_const_v<U>) block = block.from_rows(rows + r * row_step, row_step);
      T* at = tile + r;
#pragma GCC unroll 32
      for (int c = 0; c < K; ++c, at += stride) {
        if constexpr (std::is_const_v<U>) {
          write(at, block.part[c]);
        } else {
          block.part[c] = native::read_once<Native<T>>(at);
        }
      }
      if constexpr (!std::is_const_v<U>) block.to_rows(rows + r * row_step, row_step);
    }
  }
};

}  // namespace fused_xent::FUSED_XENT_TARGET
