// Finding where each token of a padded batch lies once packed. One block does it all. See ops/packing.py.
#pragma once
#include "numeric.cuh"

constexpr int kWarps = 32;  // of the kernels that run as one block

// Combines the values of lanes 0 to this one.
template <class Combine>
DEVICE int scan_lanes(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int other = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value = combine(value, other);
  }
  return value;
}

// One warp writes the running combination of term(0), term(1), ... to out[0, count).
template <class Term, class Combine>
DEVICE void scan(int* out, int count, Term term, Combine combine) {
  for (int first = 0, carried = 0; first < count; first += 32) {
    const int index = first + lane_index();
    const int value = combine(carried, scan_lanes(index < count ? term(index) : 0, combine));
    if (index < count) out[index] = value;
    carried = __shfl_sync(kAllLanes, value, 31);
  }
}

struct Plus {
  DEVICE int operator()(int a, int b) const { return a + b; }
};

struct MaskParameters {
  const void* mask;  // null: all ones
  int *offsets, *to_packed, *to_padded, *counts;
  int dtype, batch, length;
  int additive;  // -1: decide from the entries
};

DEVICE void index_entries(const MaskParameters& p) {
  enum Kind { kZero, kOne, kHidden, kOther };
  __shared__ int totals[4];
  const int warp = threadIdx.x / 32, lane = lane_index(), size = p.batch * p.length;
  if (threadIdx.x < 4) totals[threadIdx.x] = 0;
  __syncthreads();

  // Until the last pass, to_padded holds each entry's kind and offsets each row's count of zeros.
  for (int sequence = warp; sequence < p.batch; sequence += kWarps) {
    int own[4] = {};
#pragma unroll 4
    for (int index = sequence * p.length + lane; index < (sequence + 1) * p.length; index += 32) {
      const float value = p.mask ? load_any(p.mask, index, p.dtype) : 1.f;
      const int kind = value == 0.f ? kZero : value == 1.f ? kOne : value <= -1000.f ? kHidden : kOther;
      p.to_padded[index] = kind;
#pragma unroll
      for (int i = 0; i < 4; ++i) own[i] += kind == i;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      own[i] = __reduce_add_sync(kAllLanes, own[i]);
      if (lane == 0) atomicAdd(totals + i, own[i]);
    }
    if (lane == 0) p.offsets[sequence + 1] = own[kZero];
  }
  __syncthreads();

  const bool additive = p.additive < 0 ? totals[kHidden] > 0 : p.additive;
  const int kept = additive ? totals[kZero] : size - totals[kZero];
  if (warp == 0) {
    const auto length_before = [&](int i) { return i == 0 ? 0 : additive ? p.offsets[i] : p.length - p.offsets[i]; };
    scan(p.offsets, p.batch + 1, length_before, Plus());
    if (lane < 4) p.counts[lane] = lane == 0 ? kept : totals[lane];
  }
  for (int row = kept + threadIdx.x; row < size; row += kWarps * 32) p.to_packed[row] = -1;
  __syncthreads();

  for (int sequence = warp; sequence < p.batch; sequence += kWarps) {
    for (int first = 0, next = p.offsets[sequence]; first < p.length; first += 32) {
      const int index = sequence * p.length + first + lane;
      const bool inside = first + lane < p.length, keep = inside && (p.to_padded[index] == kZero) == additive;
      const u32 votes = __ballot_sync(kAllLanes, keep);
      const int row = next + __popc(votes & ((1u << lane) - 1));
      if (inside) p.to_padded[index] = keep ? row : -1;
      if (keep) p.to_packed[row] = index;
      next += __popc(votes);
    }
  }
}
