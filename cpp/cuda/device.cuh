// All that the kernels use of CUDA. The tests replace this file to run them on a CPU.
#pragma once

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#define FX_DEVICE __device__ __forceinline__
#define FX_KERNEL(threads) __global__ __launch_bounds__(threads)
#define FX_CONSTANT const __grid_constant__

namespace fused_xent::cuda {

using Float16 = __half;
using BFloat16 = __nv_bfloat16;

FX_DEVICE int thread_index() { return threadIdx.x; }
FX_DEVICE std::int64_t block_index() { return blockIdx.x; }
FX_DEVICE void sync_lanes(unsigned mask) { __syncwarp(mask); }
FX_DEVICE void sync_block() { __syncthreads(); }

template <class T>
FX_DEVICE T shuffle_xor(unsigned mask, T value, int distance) {
  return __shfl_xor_sync(mask, value, distance);
}

FX_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// Older cards never get a launch with clusters.
FX_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  cooperative_groups::this_cluster().sync();
#endif
}
template <class T>
FX_DEVICE T* in_block(T* shared, [[maybe_unused]] int block) {
#if __CUDA_ARCH__ >= 900
  return cooperative_groups::this_cluster().map_shared_rank(shared, block);
#else
  return shared;
#endif
}

// 16 aligned bytes from global to shared memory, visible to this thread after finish_copies().
FX_DEVICE void start_copy(void* to, const void* from) { __pipeline_memcpy_async(to, from, 16); }
FX_DEVICE void finish_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

// Within 2 ulp, exactly 1 at 0, and 0 where it would be subnormal.
FX_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    check(cudaSetDevice(device));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

struct Limits {
  bool has_clusters;
  int shared_bytes;  // for one block
};

template <class Arguments>
Limits limits_of(void (*kernel)(Arguments), int device) {
  int clusters = 0, shared_bytes = 0;
  cudaFuncAttributes attributes;
  check(cudaDeviceGetAttribute(&clusters, cudaDevAttrClusterLaunch, device));
  check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncGetAttributes(&attributes, kernel));
  shared_bytes -= static_cast<int>(attributes.sharedSizeBytes);
  if (attributes.maxDynamicSharedSizeBytes < shared_bytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  }
  // A new card can run code that was built for an old one, without the cluster instructions.
  return {clusters && attributes.ptxVersion >= 90, shared_bytes};
}

struct Grid {
  std::int64_t blocks;
  int threads, cluster, shared_bytes;
};

template <class Arguments>
void launch(void (*kernel)(Arguments), const Grid& grid, void* stream, const Arguments& arguments) {
  if (grid.blocks > INT32_MAX) throw std::runtime_error("CUDA: too many rows for one launch");
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(grid.blocks);
  config.blockDim = static_cast<unsigned>(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &cluster;
  config.numAttrs = grid.cluster > 1;
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

}  // namespace fused_xent::cuda
