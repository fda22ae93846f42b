// d_weight = d_out^T x and the column sums of d_out, for any card, dtype and shape.
#include "device/portable_gemm.cuh"
#include "device/weight_gradient.cuh"

struct Parameters {
  WeightGradient result;
  const Element *d_out, *x;
  int rows;  // that exist, of result.tokens
};

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerProcessor) weight_gradient(const __grid_constant__ Parameters p) {
  const WeightGradient& result = p.result;
  const int across = ceil_div(result.inputs, kTile), tiles = across * ceil_div(result.outputs, kTile);
  const int split = blockIdx.x / tiles, tile = blockIdx.x % tiles;
  const int output = tile / across * kTile, input = tile % across * kTile;
  const int2 steps = result.steps_of(split, ceil_div(result.tokens, kStepDepth));

  WarpSums sums;
  float column_sum = 0.f;
  // The tiles of one row of d_weight see the same d_out, and take turns at its column sums.
  const int share = tile % across;
  int wait = share;
  multiply(sums, Panel<false>(p.d_out, result.outputs, p.rows, output, steps.x, steps.y),
           Panel<false>(p.x, result.inputs, p.rows, input, steps.x, steps.y), [&](const auto& d_out) {
    if (wait-- > 0) return;
    wait = across - 1;
    if (threadIdx.x >= kTile) return;
    float part = 0.f;
#pragma unroll 8
    for (int token = 0; token < kStepDepth; ++token) part += widen(*d_out.at(token, threadIdx.x));
    column_sum += part;
  });

  if (threadIdx.x < kTile && output + threadIdx.x < result.outputs)
    result.bias[i64(split * across + share) * result.bias_stride + output + threadIdx.x] = column_sum;
#pragma unroll
  for (int band = 0; band < 4; ++band)
    result.store(sums.bands[band], split, output + WarpSums::row() + 16 * band, input + WarpSums::column());
}
