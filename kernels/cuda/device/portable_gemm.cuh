// The main loop of the portable GEMMs: one 128 x 128 tile for each block.
#pragma once
#include "portable_tile.cuh"

constexpr int kTile = 128, kStepDepth = 32;
// A warp has 64 rows. Wider shares read less shared memory, but float32 keeps two sets of sums.
constexpr int kWarpColumns = kHalfPrecision ? 64 : 32, kWarpsAcross = kTile / kWarpColumns, kThreads = 64 * kWarpsAcross;
constexpr int kStages = kHalfPrecision ? 3 : 2;
constexpr int kBlocksPerProcessor = kHalfPrecision && kAligned ? 2 : 1;

// A tile's lines of a matrix of `lines` x `depth`, which is stored in that order if kDepthMajor.
template <bool kDepthMajor>
struct Panel {
  using Tile = SharedTile<kDepthMajor ? kTile : kStepDepth, kDepthMajor ? kStepDepth : kTile>;
  const Element* next;
  int stride, lines_left, depth_left;

  // From line `line`, and the steps [first, end).
  DEVICE Panel(const Element* data, int lines, int depth, int line, int first, int end)
      : stride(kDepthMajor ? depth : lines), lines_left(lines - line), depth_left(min(depth, end * kStepDepth) - first * kStepDepth) {
    next = data + (kDepthMajor ? i64(line) * stride + first * kStepDepth : i64(first * kStepDepth) * stride + line);
  }

  // Past the last step this reads nothing, which spares the loop a branch.
  DEVICE void fetch_next(Tile& tile) {
    tile.template fetch<kThreads>(next, stride, kDepthMajor ? lines_left : depth_left, kDepthMajor ? depth_left : lines_left);
    next += kDepthMajor ? kStepDepth : i64(kStepDepth) * stride;
    depth_left -= kStepDepth;
  }
};

struct WarpSums {
  static constexpr int kCount = kWarpColumns / 2;
  float bands[4][kCount] = {};
  static DEVICE int row() { return threadIdx.x / 32 / kWarpsAcross * 64; }
  static DEVICE int column() { return threadIdx.x / 32 % kWarpsAcross * kWarpColumns; }
};

// `inspect` sees each tile of `a`. Shared memory is free afterwards.
template <bool kA, bool kB, class Inspect>
DEVICE void multiply(WarpSums& sums, Panel<kA> a, Panel<kB> b, Inspect inspect) {
  struct Stage {
    typename Panel<kA>::Tile a;
    typename Panel<kB>::Tile b;
  };
  Stage* const stages = reinterpret_cast<Stage*>(shared_memory);
  const auto fetch = [&](Stage& stage) {
    a.fetch_next(stage.a);
    b.fetch_next(stage.b);
    commit_copies();
  };
  int steps = ceil_div(a.depth_left, kStepDepth);
#pragma unroll
  for (int i = 0; i < kStages - 1; ++i) fetch(stages[i]);
#pragma unroll 1
  for (u32 current = 0, spent = kStages - 1; steps > 0; --steps, spent = current, current = current + 1 < kStages ? current + 1 : 0) {
    await_copies<kStages - 2>();
    __syncthreads();
    multiply_tiles<kStepDepth, kA, kB>(sums.bands, stages[current].a, WarpSums::row(), stages[current].b, WarpSums::column(),
                                       [&] { fetch(stages[spent]); });
    inspect(stages[current].a);
  }
  await_copies<0>();
  __syncthreads();
}
