// Combining one value from each thread of a block, in a fixed order. Every thread gets the result.
#pragma once
#include "numeric.cuh"

template <class Value, class Combine>
DEVICE Value across_warp(Value value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

template <int kThreads, class Value, class Combine>
DEVICE Value across_block(Value value, Combine combine) {
  __shared__ Value shares[kThreads / 32];
  value = across_warp(value, combine);
  __syncthreads();  // An earlier call may still be reading the shares.
  if (lane_index() == 0) shares[threadIdx.x / 32] = value;
  __syncthreads();
  value = shares[0];
#pragma unroll
  for (int warp = 1; warp < kThreads / 32; ++warp) value = combine(value, shares[warp]);
  return value;
}

template <int kThreads, class Value>
DEVICE Value block_sum(Value value) { return across_block<kThreads>(value, [](Value a, Value b) { return a + b; }); }

template <int kThreads, class Value>
DEVICE Value block_max(Value value) { return across_block<kThreads>(value, [](Value a, Value b) { return max(a, b); }); }
