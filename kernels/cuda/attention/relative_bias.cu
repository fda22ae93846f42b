// Spreads a table of biases by bucket into one by distance, which attention reads with no search.
// See RelativeBias in core/positions.py, and device/attention_positions.cuh.
#include "device/numeric.cuh"

struct Parameters {
  const void* table;  // [2 * count, heads]
  float* biases;      // [heads, 2 * span + 1], divided by the scale
  int* buckets;       // [2 * span + 1]
  int dtype, count, span;
  float scale;
  int starts[16];
};

// A block for each head.
extern "C" __global__ void __launch_bounds__(512) spread_biases(const __grid_constant__ Parameters p) {
  await_earlier_kernels();
  for (int at = threadIdx.x; at <= 2 * p.span; at += blockDim.x) {
    const int distance = at - p.span;
    int bucket = distance > 0 ? p.count : 0;
    for (int i = 1; i < p.count; ++i) bucket += abs(distance) >= p.starts[i];
    p.biases[i64(blockIdx.x) * (2 * p.span + 1) + at] = load_any(p.table, bucket * gridDim.x + blockIdx.x, p.dtype) / p.scale;
    if (blockIdx.x == 0) p.buckets[at] = bucket;
  }
}
