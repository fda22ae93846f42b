// Mask indices, row gathers and batch plans. See ops/packing.py and sequences.py.
#include "device/numeric.cuh"

constexpr int kWarps = 32;  // of the two kernels that run as one block
constexpr int kTileRows = 128;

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
  const void* mask;
  int *offsets, *to_packed, *to_padded, *counts;
  int dtype, batch, length;
  int additive;  // -1: decide from the entries
};

extern "C" __global__ void __launch_bounds__(kWarps * 32) index_mask(const __grid_constant__ MaskParameters p) {
  await_earlier_kernels();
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
      const float value = load_any(p.mask, index, p.dtype);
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

struct PlanParameters {
  const int* given;  // null: equal lengths
  int4* tiles;  // followed by the order
  int2* coordinates;
  int* offsets;
  int count, rows, tile_count;
};

extern "C" __global__ void __launch_bounds__(kWarps * 32) plan(const __grid_constant__ PlanParameters p) {
  await_earlier_kernels();
  const int warp = threadIdx.x / 32, lane = lane_index();
  if (warp == 0) {
    // The clamp and the running maximum make any offsets safe for the kernels that trust them.
    const auto offset = [&](int i) {
      if (i == 0 || i > p.count) return i ? p.rows : 0;
      return p.given ? min(p.given[i], p.rows) : p.rows / p.count * i;
    };
    scan(p.offsets, p.count + 2, offset, [](int a, int b) { return max(a, b); });
  }
  for (int tile = threadIdx.x; tile < p.tile_count + p.count; tile += kWarps * 32) p.tiles[tile] = {};
  __syncthreads();

  for (int sequence = warp; sequence <= p.count; sequence += kWarps) {
    const int begin = p.offsets[sequence], end = p.offsets[sequence + 1];
    for (int row = begin + lane; row < end; row += 32) p.coordinates[row] = {sequence, row - begin};
  }

  // A counting sort by length in steps of 64, with one warp for each bucket.
  const auto length_of = [&](int sequence) { return sequence <= p.count ? p.offsets[sequence + 1] - p.offsets[sequence] : 0; };
  const auto bucket_of = [](int length) { return min(ceil_div(length, 64), kWarps) - 1; };
  int next_tile = 0, next_rank = 0;
  for (int sequence = lane; sequence <= p.count; sequence += 32) {
    if (bucket_of(length_of(sequence)) <= warp) continue;
    next_tile += ceil_div(length_of(sequence), kTileRows);
    next_rank += sequence < p.count;
  }
  next_tile = __reduce_add_sync(kAllLanes, next_tile);
  next_rank = __reduce_add_sync(kAllLanes, next_rank);
  for (int first = 0; first <= p.count; first += 32) {
    const int sequence = first + lane, length = length_of(sequence);
    const int own = bucket_of(length) == warp ? ceil_div(length, kTileRows) : 0, ranked = own && sequence < p.count;
    const int end = next_tile + scan_lanes(own, Plus()), rank = next_rank + scan_lanes(ranked, Plus());
    for (int tile = 0; tile < own; ++tile) p.tiles[end - own + tile] = {sequence, tile * kTileRows, p.offsets[sequence], length};
    if (ranked) p.tiles[p.tile_count + rank - 1] = {sequence, 0, p.offsets[sequence], length};
    next_tile = __shfl_sync(kAllLanes, end, 31);
    next_rank = __shfl_sync(kAllLanes, rank, 31);
  }
}

struct GatherParameters {
  const u8* x;
  const int* index;
  u8* out;
  i64 row_bytes;
  int rows, source_rows;
};

template <class Unit>
DEVICE void copy_row(u8* target, const u8* source, int units) {
  constexpr int kAhead = 4;
  for (int first = lane_index(); first < units; first += 32 * kAhead) {
    Unit held[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i)
      if (source && first + 32 * i < units) held[i] = reinterpret_cast<const Unit*>(source)[first + 32 * i];
#pragma unroll
    for (int i = 0; i < kAhead; ++i)
      if (first + 32 * i < units) reinterpret_cast<Unit*>(target)[first + 32 * i] = held[i];
  }
}

// A warp for each row.
extern "C" __global__ void __launch_bounds__(256) gather_rows(const __grid_constant__ GatherParameters p) {
  await_earlier_kernels();
  const int row = blockIdx.x * 8 + threadIdx.x / 32;
  if (row >= p.rows) return;
  const int from = p.index[row];
  const u8* source = from >= 0 && from < p.source_rows ? p.x + from * p.row_bytes : nullptr;
  if (p.row_bytes % 16 == 0) copy_row<uint4>(p.out + row * p.row_bytes, source, p.row_bytes / 16);
  else copy_row<u16>(p.out + row * p.row_bytes, source, p.row_bytes / 2);
}
