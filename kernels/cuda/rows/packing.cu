// Mask indices, batch plans and copies of rows. See ops/packing.py and core/sequences.py.
#include "device/jobs.cuh"
#include "device/mask_index.cuh"

constexpr int kTileRows = 128;

extern "C" __global__ void __launch_bounds__(kWarps * 32) index_mask(const __grid_constant__ MaskParameters p) {
  await_earlier_kernels();
  index_entries(p);
}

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

struct RowCopy {
  const u8* source;
  const int* index;  // null: each row comes from the same row
  u8* out;
  i64 row_bytes;
  u64 fill;          // repeated over a row that has no source
  int rows, index_size, source_rows;
};

template <class Unit>
DEVICE void copy_row(u8* target, const u8* source, int units, Unit fill) {
  constexpr int kAhead = 4;
  for (int first = lane_index(); first < units; first += 32 * kAhead) {
    Unit held[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i)
      held[i] = source && first + 32 * i < units ? reinterpret_cast<const Unit*>(source)[first + 32 * i] : fill;
#pragma unroll
    for (int i = 0; i < kAhead; ++i)
      if (first + 32 * i < units) reinterpret_cast<Unit*>(target)[first + 32 * i] = held[i];
  }
}

// A warp for each row.
extern "C" __global__ void __launch_bounds__(256) copy_rows(const __grid_constant__ Jobs<RowCopy> jobs) {
  await_earlier_kernels();
  int block;
  const RowCopy& job = jobs.own(block);
  const int row = block * 8 + threadIdx.x / 32;
  if (row >= job.rows) return;
  const int from = !job.index ? row : row < job.index_size ? job.index[row] : -1;
  const u8* source = from >= 0 && from < job.source_rows ? job.source + from * job.row_bytes : nullptr;
  u8* target = job.out + row * job.row_bytes;
  const u32 low = job.fill, high = job.fill >> 32;
  if ((job.row_bytes | u64(job.source) | u64(job.out)) % 16 == 0) copy_row<uint4>(target, source, job.row_bytes / 16, uint4{low, high, low, high});
  else copy_row<u16>(target, source, job.row_bytes / 2, u16(job.fill >> lane_index() % 4 * 16));
}
