// Copies any strided arrays into contiguous ones of a float dtype or int32. One launch serves several.
#include "device/jobs.cuh"

constexpr int kMaxRank = 6, kThreads = 256, kPerThread = 4;

struct Job {
  const void* source;
  void* out;
  i64 size;
  i64 shape[kMaxRank], strides[kMaxRank];  // innermost first
  int rank;                                // 0: contiguous
  int source_dtype, dtype;
};

DEVICE int load_integer(const void* data, i64 index, int dtype) {
  if (dtype == kInt32) return static_cast<const int*>(data)[index];
  if (dtype != kInt64) return __float2int_rz(load_any(data, index, dtype));
  return int(max(-0x80000000ll, min(0x7fffffffll, static_cast<const i64*>(data)[index])));
}

extern "C" __global__ void __launch_bounds__(kThreads) convert(const __grid_constant__ Jobs<Job> jobs) {
  await_earlier_kernels();
  int block;
  const Job& job = jobs.own(block);
  const i64 first = (i64(block) * kThreads + threadIdx.x) * kPerThread;
  // Master weights take this way on every step.
  const bool narrows = job.source_dtype == kFloat32 && (job.dtype == kFloat16 || job.dtype == kBfloat16);
  if (narrows && job.rank == 0 && u64(job.source) % 16 == 0 && first + kPerThread <= job.size) {
    const float4 x = static_cast<const float4*>(job.source)[first / 4];
    static_cast<uint2*>(job.out)[first / 4] = {pack_any(x.x, x.y, job.dtype), pack_any(x.z, x.w, job.dtype)};
    return;
  }
  for (i64 index = first; index < min(first + kPerThread, job.size); ++index) {
    i64 from = job.rank ? 0 : index, rest = index;
    for (int axis = 0; axis < job.rank; rest /= job.shape[axis++]) from += rest % job.shape[axis] * job.strides[axis];
    if (job.dtype == kInt32) static_cast<int*>(job.out)[index] = load_integer(job.source, from, job.source_dtype);
    else store_any(job.out, index, job.dtype, load_any(job.source, from, job.source_dtype));
  }
}
