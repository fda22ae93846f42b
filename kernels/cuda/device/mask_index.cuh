// Finding where each token of a padded batch lies once packed. One block does it all. See ops/packing.py.
#pragma once
#include "numeric.cuh"

constexpr int kWarps = 32;  // of the kernels that run as one block

struct MaskParameters {
  const void* mask;  // null: all ones
  int *offsets, *to_packed, *to_padded;
  int* counts;       // may be in host memory, so it is only written
  int dtype, batch, length;
  int rows;          // of to_packed
  int additive;      // -1: decide from the entries
};

// A warp's share of the flattened batch: the entries [first, end), whatever sequences they belong to.
struct Run {
  int first, end;

  static DEVICE Run of_warp(const MaskParameters& p) {
    const int size = p.batch * p.length, span = 32 * ceil_div(size, 32 * kWarps), first = min(int(threadIdx.x / 32) * span, size);
    return {first, first + min(span, size - first)};
  }

  // The warp calls visit(entry, load(entry)) for 32 entries at a time; from `end` on, with the last one's value.
  // One block has few warps to hide a load behind, so each starts several together.
  template <class Load, class Visit>
  DEVICE void for_each(Load load, Visit visit) const {
    constexpr int kAhead = 4;
    for (int top = first; top < end; top += 32 * kAhead) {
      decltype(load(0)) values[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) values[i] = load(min(top + 32 * i + lane_index(), end - 1));
#pragma unroll
      for (int i = 0; i < kAhead; ++i)
        if (top + 32 * i < end) visit(top + 32 * i + lane_index(), values[i]);
    }
  }
};

// Gives the number of tokens kept. A thread may then read the entries of `to_padded` that `Run` gives it.
DEVICE int index_entries(const MaskParameters& p) {
  enum Kind { kZero, kOne, kHidden, kOther };
  __shared__ int shares[4][kWarps];
  const int warp = threadIdx.x / 32, lane = lane_index();
  const Run run = Run::of_warp(p);

  // Until the second pass, to_padded holds each entry's kind.
  int counts[4] = {};
  const auto classify = [&](int entry, float value) {
    if (entry >= run.end) return;
    const int kind = value == 0.f ? kZero : value == 1.f ? kOne : value <= -1000.f ? kHidden : kOther;
    p.to_padded[entry] = kind;
#pragma unroll
    for (int i = 0; i < 4; ++i) counts[i] += kind == i;
  };
  // What tokenizers give gets a loop of its own, since load_any's branches keep loads apart.
  if (p.mask && p.dtype == kInt64) run.for_each([&](int entry) { return static_cast<const i64*>(p.mask)[entry]; }, classify);
  else run.for_each([&](int entry) { return p.mask ? load_any(p.mask, entry, p.dtype) : 1.f; }, classify);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    counts[i] = __reduce_add_sync(kAllLanes, counts[i]);
    if (lane == 0) shares[i][warp] = counts[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4; ++i) counts[i] = __reduce_add_sync(kAllLanes, shares[i][lane]);

  const bool additive = p.additive < 0 ? counts[kHidden] > 0 : p.additive;
  const int kept = additive ? counts[kZero] : p.batch * p.length - counts[kZero];
  if (threadIdx.x == 0) p.counts[0] = kept, p.counts[1] = counts[kOne], p.counts[2] = counts[kHidden], p.counts[3] = counts[kOther];
  for (int row = kept + threadIdx.x; row < p.rows; row += kWarps * 32) p.to_packed[row] = -1;
  // The second pass writes the offset of each sequence that has entries.
  for (int sequence = (p.length ? p.batch : 0) + threadIdx.x; sequence <= p.batch; sequence += kWarps * 32) p.offsets[sequence] = kept;

  const int zeros_before = __reduce_add_sync(kAllLanes, lane < warp ? shares[kZero][lane] : 0);
  int next = additive ? zeros_before : run.first - zeros_before;
  run.for_each([&](int entry) { return p.to_padded[entry]; }, [&](u32 entry, int kind) {
    const bool inside = entry < run.end, keep = inside && (kind == kZero) == additive;
    const u32 votes = __ballot_sync(kAllLanes, keep);
    const int row = next + __popc(votes & ((1u << lane) - 1));
    next += __popc(votes);
    if (!inside) return;
    p.to_padded[entry] = keep ? row : -1;
    if (keep && row < p.rows) p.to_packed[row] = entry;
    if (entry % p.length == 0) p.offsets[entry / p.length] = row;
  });
  return kept;
}
