// The main loop of the portable GEMMs: one 128 x 128 tile for a block of 256 threads.
#pragma once
#include "portable_tile.cuh"

constexpr int kTile = 128, kStepDepth = 32, kThreads = 256;
constexpr int kStages = kHalfPrecision ? 3 : 2;
constexpr int kBlocksPerProcessor = kHalfPrecision && kAligned ? 2 : 1;

// A matrix of `lines` x `depth`, stored in that order if kDepthMajor.
template <bool kDepthMajor>
struct Matrix {
  using Tile = SharedTile<kDepthMajor ? kTile : kStepDepth, kDepthMajor ? kStepDepth : kTile>;
  const Element* data;
  int lines, depth;

  DEVICE void fetch(Tile& tile, int line, int step) const {
    const int at = step * kStepDepth;
    if constexpr (kDepthMajor) tile.template fetch<kThreads>(data + i64(line) * depth + at, depth, lines - line, depth - at);
    else tile.template fetch<kThreads>(data + i64(at) * lines + line, lines, depth - at, lines - line);
  }
};

// A warp's share of the tile: 64 rows x 32 columns.
struct WarpSums {
  float bands[4][16] = {};
  static DEVICE int row() { return threadIdx.x / 128 * 64; }
  static DEVICE int column() { return threadIdx.x / 32 % 4 * 32; }
};

// Sums the steps [first, end). `inspect` sees each tile of `a`. Shared memory is free afterwards.
template <bool kA, bool kB, class Inspect>
DEVICE void multiply(WarpSums& sums, Matrix<kA> a, int row, Matrix<kB> b, int column, int first, int end, Inspect inspect) {
  struct Stage {
    typename Matrix<kA>::Tile a;
    typename Matrix<kB>::Tile b;
  };
  Stage* stages = reinterpret_cast<Stage*>(shared_memory);
  const auto fetch = [&](int step) {
    if (step < end) {
      a.fetch(stages[step % kStages].a, row, step);
      b.fetch(stages[step % kStages].b, column, step);
    }
    commit_copies();
  };
  for (int step = first; step < first + kStages - 1; ++step) fetch(step);
  for (int step = first; step < end; ++step) {
    await_copies<kStages - 2>();
    __syncthreads();
    fetch(step + kStages - 1);
    const Stage& stage = stages[step % kStages];
    multiply_tiles<kStepDepth, kA, kB>(sums.bands, stage.a, WarpSums::row(), stage.b, WarpSums::column());
    inspect(stage.a);
  }
  __syncthreads();
}
