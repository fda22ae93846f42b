// Where a weight-gradient GEMM puts its sums. The tokens may be split into runs, each with its own copy.
#pragma once
#include "numeric.cuh"

struct WeightGradient {
  void* weight;      // [splits, outputs, inputs], or the last two swapped if `transposed`
  float* bias;       // [shares, outputs]: partial column sums of the output gradient
  i64 split_stride;
  int bias_stride;
  int dtype;
  int transposed;
  int outputs, inputs, tokens;
  int splits;

  // The steps [x, y) of one split, out of `steps`.
  DEVICE int2 steps_of(int split, int steps) const {
    return {int(i64(steps) * split / splits), int(i64(steps) * (split + 1) / splits)};
  }

  // Stores one warp's 16 rows of accumulators.
  template <int kCount>
  DEVICE void store(const float (&sums)[kCount], int split, int first_output, int first_input) const {
    const int output = first_output + lane_index() / 4, input = first_input + lane_index() % 4 * 2;
    const i64 down = transposed ? 1 : inputs, across = transposed ? outputs : 1;
    const i64 first = split * split_stride + output * down + input * across;
    const auto for_each_pair = [&](auto store_pair) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const int row = i / 2 % 2 * 8, column = i / 4 * 8;
        if (output + row < outputs && input + column < inputs)
          store_pair(first + row * down + column * across, input + column, sums[i], sums[i + 1]);
      }
    };
    if (!kAligned || transposed) {
      for_each_pair([&](i64 at, int column, float x, float y) {
        store_any(weight, at, dtype, x);
        if (kAligned || column + 1 < inputs) store_any(weight, at + across, dtype, y);
      });
    } else if (dtype == kFloat32) {
      for_each_pair([&](i64 at, int, float x, float y) { static_cast<float2*>(weight)[at >> 1] = {x, y}; });
    } else {
      for_each_pair([&](i64 at, int, float x, float y) { static_cast<u32*>(weight)[at >> 1] = pack_any(x, y, dtype); });
    }
  }
};
