#pragma once

#include <cstdint>

namespace fused_xent {

// Work on the items [0, count), which threads claim in ranges of `least` to `most` items.
struct Job {
  std::int64_t count, least, most;
  int threads;
  // `slot` is below `threads`, and no two threads hold the same one. Must not throw.
  void (*run)(const void* context, std::int64_t begin, std::int64_t end, int slot);
  const void* context;
};

// Returns when every item is done. The caller works too, and alone if the pool is taken.
void run_job(const Job& job);

template <class Body>
void parallel_for(std::int64_t count, std::int64_t least, std::int64_t most, int threads,
                  const Body& body) {
  auto run = [](const void* context, std::int64_t begin, std::int64_t end, int slot) {
    (*static_cast<const Body*>(context))(begin, end, slot);
  };
  if (threads <= 1 || count <= least) return body(std::int64_t{0}, count, 0);
  run_job(Job{count, least, most, threads, run, &body});
}

}  // namespace fused_xent
