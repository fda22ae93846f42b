// Copies any strided array into a contiguous one of a float dtype or int32.
#include "device/numeric.cuh"

constexpr int kMaxRank = 6, kThreads = 256, kPerThread = 4;

struct Parameters {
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

extern "C" __global__ void __launch_bounds__(kThreads) convert(const __grid_constant__ Parameters p) {
  const i64 first = (i64(blockIdx.x) * kThreads + threadIdx.x) * kPerThread;
  // Master weights take this way on every step.
  const bool narrows = p.source_dtype == kFloat32 && (p.dtype == kFloat16 || p.dtype == kBfloat16);
  if (narrows && p.rank == 0 && u64(p.source) % 16 == 0 && first + kPerThread <= p.size) {
    const float4 x = static_cast<const float4*>(p.source)[first / 4];
    static_cast<uint2*>(p.out)[first / 4] = {pack_any(x.x, x.y, p.dtype), pack_any(x.z, x.w, p.dtype)};
    return;
  }
  for (i64 index = first; index < min(first + kPerThread, p.size); ++index) {
    i64 from = p.rank ? 0 : index, rest = index;
    for (int axis = 0; axis < p.rank; rest /= p.shape[axis++]) from += rest % p.shape[axis] * p.strides[axis];
    if (p.dtype == kInt32) static_cast<int*>(p.out)[index] = load_integer(p.source, from, p.source_dtype);
    else store_any(p.out, index, p.dtype, load_any(p.source, from, p.source_dtype));
  }
}
