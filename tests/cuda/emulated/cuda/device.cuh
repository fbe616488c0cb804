// Stands in for cpp/cuda/device.cuh, so that the kernels run on a CPU. Each CUDA thread is a
// coroutine that runs until it meets a barrier. This checks indexing, arithmetic and the barriers'
// pairing; it says nothing of speed, of the CUDA calls, or of the hardware's memory model.
#pragma once

#include <math.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <stdexcept>
#include <utility>
#include <vector>

#define FX_DEVICE inline
#define FX_KERNEL(threads)
#define FX_CONSTANT const

namespace fused_xent::cuda {

using Float16 = _Float16;
struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float x) {
    std::uint32_t word;
    std::memcpy(&word, &x, 4);
    bits = x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  explicit operator float() const {
    const std::uint32_t word = std::uint32_t{bits} << 16;
    float x;
    std::memcpy(&x, &word, 4);
    return x;
  }
  std::uint16_t bits;
};

namespace emulator {

struct Thread {
  ucontext_t context;
  std::int64_t mailbox = 0;
  bool done = false;
  std::vector<std::pair<void*, const void*>> copies;
};
struct Barrier {
  int waiting = 0, passed = 0;
};

// One cluster runs at a time.
inline struct {
  std::vector<Thread> threads;
  std::vector<std::vector<char>> shared;
  std::map<std::pair<int, unsigned>, Barrier> barriers;
  std::function<void()> kernel;
  ucontext_t scheduler;
  std::int64_t first_block, progress;
  int current, block_threads;
} state;

inline void wait_at(int scope, unsigned which, int members) {
  Barrier& barrier = state.barriers[{scope, which}];
  const int passed = barrier.passed;
  ++state.progress;
  if (++barrier.waiting == members) barrier = {0, passed + 1};
  while (barrier.passed == passed)
    swapcontext(&state.threads[state.current].context, &state.scheduler);
}

inline void run_thread() {
  state.kernel();
  state.threads[state.current].done = true;
  ++state.progress;
}

inline bool block_has_left(int block) {
  const auto first = state.threads.begin() + block * state.block_threads;
  return std::all_of(first, first + state.block_threads, [](const Thread& t) { return t.done; });
}

}  // namespace emulator

inline int thread_index() { return emulator::state.current % emulator::state.block_threads; }
inline int block_in_cluster() { return emulator::state.current / emulator::state.block_threads; }
inline std::int64_t block_index() { return emulator::state.first_block + block_in_cluster(); }
inline void sync_lanes(unsigned mask) {
  emulator::wait_at(emulator::state.current / 32, mask, __builtin_popcount(mask));
}
inline void sync_block() {
  emulator::wait_at(-1, block_in_cluster(), emulator::state.block_threads);
}
inline void sync_cluster() { emulator::wait_at(-2, 0, emulator::state.threads.size()); }
inline char* shared_memory() { return emulator::state.shared[block_in_cluster()].data(); }

template <class T>
T shuffle_xor(unsigned mask, T value, int distance) {
  using emulator::state;
  if (!(mask >> state.current % 32 & mask >> (state.current ^ distance) % 32 & 1)) std::abort();
  std::memcpy(&state.threads[state.current].mailbox, &value, sizeof value);
  sync_lanes(mask);
  std::memcpy(&value, &state.threads[state.current ^ distance].mailbox, sizeof value);
  sync_lanes(mask);
  return value;
}

template <class T>
T* in_block(T* shared, int block) {
  if (emulator::block_has_left(block)) std::abort();
  return reinterpret_cast<T*>(emulator::state.shared[block].data() +
                              (reinterpret_cast<char*>(shared) - shared_memory()));
}

inline void start_copy(void* to, const void* from) {
  const std::vector<char>& shared = emulator::state.shared[block_in_cluster()];
  if (reinterpret_cast<std::uintptr_t>(from) % 16 || to >= shared.data() + shared.size())
    std::abort();
  emulator::state.threads[emulator::state.current].copies.emplace_back(to, from);
}
inline void finish_copies() {
  for (const auto& [to, from] :
       std::exchange(emulator::state.threads[emulator::state.current].copies, {}))
    std::memcpy(to, from, 16);
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

struct DeviceGuard {
  explicit DeviceGuard(int) {}
};

struct Limits {
  bool has_clusters;
  int shared_bytes;
};

// Device 0 is like Hopper, and device 1 like an old card.
template <class Kernel>
Limits limits_of(Kernel, int device) {
  return device == 0 ? Limits{true, 227 << 10} : Limits{false, 48 << 10};
}

struct Grid {
  std::int64_t blocks;
  int threads, cluster, shared_bytes;
};

template <class Arguments>
void launch(void (*kernel)(Arguments), const Grid& grid, void*, const Arguments& arguments) {
  using emulator::state;
  constexpr int kStackBytes = 1 << 15;
  static const auto stacks = std::make_unique<char[]>(2048 * kStackBytes);
  static std::mt19937 random;
  const int count = grid.threads * grid.cluster;
  state.kernel = [&] { kernel(arguments); };
  state.block_threads = grid.threads;
  for (state.first_block = 0; state.first_block < grid.blocks; state.first_block += grid.cluster) {
    state.threads.assign(count, {});
    state.shared.assign(grid.cluster, std::vector<char>(grid.shared_bytes, -1));  // NaN
    state.barriers.clear();
    std::vector<int> order(count);
    for (int i = 0; i < count; ++i) {
      ucontext_t& context = state.threads[order[i] = i].context;
      getcontext(&context);
      context.uc_stack = {&stacks[i * kStackBytes], 0, kStackBytes};
      context.uc_link = &state.scheduler;
      makecontext(&context, emulator::run_thread, 0);
    }
    // A new order each time, so that a missing barrier changes the result.
    std::shuffle(order.begin(), order.end(), random);
    for (int left = count; left > 0;) {
      state.progress = 0;
      for (const int i : order) {
        if (state.threads[state.current = i].done) continue;
        swapcontext(&state.scheduler, &state.threads[i].context);
        left -= state.threads[i].done;
      }
      if (!state.progress) throw std::runtime_error("the threads wait for each other");
    }
  }
}

}  // namespace fused_xent::cuda
