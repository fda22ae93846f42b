// Adds up float32 partial sums in a fixed order, and rounds once. One launch serves several arrays.
#include "device/jobs.cuh"

struct Job {
  const float* partials;  // [count, stride], stride a multiple of 4
  void* out;
  i64 size, stride;
  int count, dtype;
  int depth;              // threads that share one group of four sums
};

constexpr int kThreads = 256;

DEVICE void add(float4& sum, float4 term) { sum.x += term.x, sum.y += term.y, sum.z += term.z, sum.w += term.w; }

extern "C" __global__ void __launch_bounds__(kThreads) reduce(const __grid_constant__ Jobs<Job> jobs) {
  __shared__ float4 shares[kThreads];
  await_earlier_kernels();
  int block;
  const Job job = jobs.own(block);
  const int across = kThreads / job.depth, share = threadIdx.x / across;
  const i64 first = (i64(block) * across + threadIdx.x % across) * 4;

  float4 sum = {};
  if (first < job.size) {
#pragma unroll 8
    for (int index = share; index < job.count; index += job.depth)
      add(sum, *reinterpret_cast<const float4*>(job.partials + index * job.stride + first));
  }
  shares[threadIdx.x] = sum;
  __syncthreads();
  if (share > 0) return;
#pragma unroll 8
  for (int other = 1; other < job.depth; ++other) add(sum, shares[other * across + threadIdx.x]);

  if (first + 4 > job.size) {
    const float tail[3] = {sum.x, sum.y, sum.z};
#pragma unroll
    for (int i = 0; i < 3; ++i)
      if (first + i < job.size) store_any(job.out, first + i, job.dtype, tail[i]);
  } else if (job.dtype == kFloat32) {
    static_cast<float4*>(job.out)[first / 4] = sum;
  } else {
    static_cast<uint2*>(job.out)[first / 4] = {pack_any(sum.x, sum.y, job.dtype), pack_any(sum.z, sum.w, job.dtype)};
  }
}
