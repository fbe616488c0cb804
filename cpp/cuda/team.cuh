// The threads that share a row: some lanes of a warp, a block, or a cluster of blocks.
#pragma once

#include "cuda/device.cuh"

namespace fused_xent::cuda {

using Index = std::int64_t;

constexpr int kBlockThreads = 256, kWarps = kBlockThreads / 32;
// Each reduction has its own place in shared memory, so none waits for the one before to be read.
constexpr int kMostReductions = 4, kMostValues = 8;
constexpr int kReductionBytes = kMostReductions * kMostValues * kWarps * 8;

struct Add {
  template <class T>
  FX_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};
// Skips a NaN.
struct Max {
  FX_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  FX_DEVICE double operator()(double a, double b) const { return fmax(a, b); }
};

// A sum of any length with the error of a single addition.
template <class T>
struct CompensatedSum {
  T sum = 0, lost = 0;

  FX_DEVICE void add(T term) {
    const T next = sum + term, taken = next - sum;
    lost += (sum - (next - taken)) + (term - taken);
    sum = next;
  }
  FX_DEVICE T value() const { return lost == lost ? sum + lost : sum; }
};

class Team {
 public:
  // `lanes` is a power of two up to 32, or kBlockThreads; only then may `blocks` exceed 1.
  FX_DEVICE Team(int lanes, int blocks) : lanes_(lanes), blocks_(blocks) {
    const int thread = thread_index(), block = static_cast<int>(block_index());
    mask_ = lanes >= 32 ? ~0u : ((1u << lanes) - 1) << (thread & 31 & -lanes);
    size = lanes * blocks;
    rank = block % blocks * lanes + thread % lanes;
    number = Index{block / blocks} * (kBlockThreads / lanes) + thread / lanes;
  }

  // Gives every member the same totals, combined in a fixed order. It is also a barrier.
  template <class T, int N, class Op>
  FX_DEVICE void reduce(T (&values)[N], Op op) {
    static_assert(N <= kMostValues);
    fold_lanes(values, op, lanes_ < 32 ? lanes_ : 32);
    sync_lanes(mask_);
    if (lanes_ <= 32) return;

    T* const mine =
        reinterpret_cast<T*>(shared_memory() + reductions_++ * (kReductionBytes / kMostReductions));
    const int thread = thread_index(), lane = thread % 32;
    if (lane == 0) {
      for (int i = 0; i < N; ++i) mine[i * kWarps + thread / 32] = values[i];
    }
    blocks_ > 1 ? sync_cluster() : sync_block();
    for (int block = 0; block < blocks_; ++block) {
      const T* theirs = blocks_ > 1 ? in_block(mine, block) : mine;
      for (int i = 0; i < N; ++i) {
        const T value = theirs[i * kWarps + lane % kWarps];
        values[i] = block == 0 ? value : op(values[i], value);
      }
    }
    fold_lanes(values, op, kWarps);
  }

  // A block's shared memory must outlast its neighbours' reads.
  FX_DEVICE void leave() const {
    if (blocks_ > 1) sync_cluster();
  }

  int size, rank;
  Index number;

 private:
  template <class T, int N, class Op>
  FX_DEVICE void fold_lanes(T (&values)[N], Op op, int width) const {
    for (int distance = width / 2; distance > 0; distance /= 2) {
      for (int i = 0; i < N; ++i)
        values[i] = op(values[i], shuffle_xor(mask_, values[i], distance));
    }
  }

  int lanes_, blocks_, reductions_ = 0;
  unsigned mask_;
};

}  // namespace fused_xent::cuda
