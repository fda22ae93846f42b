// The attention kernels' engine for any card, dtype and head size. attention_hopper.cuh explains the
// interface. Here a product is finished when the call that starts it returns.
//
// Shared memory is slower than `mma.sync`. So one warpgroup may own two tiles, its bands, and use each
// fragment that it loads of a streamed tile for both.
#pragma once
#include "attention_problem.cuh"
#include "portable_tile.cuh"

template <int kTiles, int kOwned, int kStages>
struct Engine {
  static_assert(GROUPS == 1 && kStages <= 2, "one warpgroup, with one or two stages");
  using Tile = SharedTile<kTile, kHeadColumns>;
  using OwnedTiles = SharedTile<kTiles * kTile, kHeadColumns>;
  static constexpr int kBytes = (kTiles * kOwned + 2 * kStages) * sizeof(Tile);

  const Parameters& p;
  const Work<kTiles>& work;
  const Input first_streamed, second_streamed;
  int stage = 0;

  static DEVICE OwnedTiles& owned_tiles(int which) { return reinterpret_cast<OwnedTiles*>(shared_memory)[which]; }
  static DEVICE Tile& streamed_tile(int stage, int which) { return reinterpret_cast<Tile*>(&owned_tiles(kOwned))[2 * stage + which]; }

  template <class Target>
  DEVICE void fetch_tile(Target& tile, Input input, int row, int remaining) const {
    tile.template fetch<128>(p.inputs[input].at(row, work.head), p.inputs[input].row_stride, remaining, HEAD_SIZE);
  }

  DEVICE void fetch(int step) const {
    if (step < work.steps()) {
      const int row = work.other_row + step * kTile, remaining = work.other_rows - step * kTile;
      fetch_tile(streamed_tile(step % kStages, 0), first_streamed, row, remaining);
      fetch_tile(streamed_tile(step % kStages, 1), second_streamed, row, remaining);
    }
    commit_copies();
  }

  DEVICE Engine(const Parameters& p, const Work<kTiles>& work, const Input (&owned)[kOwned], Input first, Input second)
      : p(p), work(work), first_streamed(first), second_streamed(second) {
#pragma unroll
    for (int which = 0; which < kOwned; ++which) fetch_tile(owned_tiles(which), owned[which], work.row, work.rows);
    if constexpr (kStages == 2) fetch(0);
  }

  DEVICE bool has_rows() const { return true; }

  DEVICE void acquire(int step) {
    if constexpr (kStages == 1) {
      __syncthreads();
      fetch(step);
    }
    await_copies<0>();
    __syncthreads();
    if constexpr (kStages == 2) fetch(step + 1);  // That barrier has also freed the other stage.
    stage = step % kStages;
  }

  DEVICE void release_before(int) const {}
  DEVICE void sync_since_acquire() const {}  // Its barrier has served.

  template <int kBands>
  DEVICE void start_scores(Scores (&scores)[kBands], int owned, int streamed) const {
#pragma unroll
    for (int i = 0; i < kBands * kTile / 2; ++i) scores[i / (kTile / 2)][i % (kTile / 2)] = 0.f;
    multiply_tiles<kHeadColumns, true, true>(scores, owned_tiles(owned), threadIdx.x / 32 * 16, streamed_tile(stage, streamed), 0, [] {}, kTile);
  }

  template <int kBands>
  DEVICE void start_sums(HeadSums (&sums)[kBands], Weights (&weights)[kBands], int streamed) const {
    static_assert(kHalfPrecision || kBands == 1, "float32 has no fragments to share");
    const Tile& b = streamed_tile(stage, streamed);
    if constexpr (kHalfPrecision) {
#pragma unroll
      for (int depth = 0; depth < kTile; depth += 16) {
#pragma unroll
        for (int i = 0; i < kHeadColumns / 2; i += 8) {
          u32 right[4];
          b.template load_matrices<false, false>(right, 2 * i, depth);
#pragma unroll
          for (int band = 0; band < kBands; ++band) mma(sums[band] + i, weights[band].words + depth / 4, right);
        }
      }
    } else {
      // Each of a row's four lanes lends its weights in turn.
#pragma unroll 1
      for (int lender = 0; lender < 4; ++lender) {
#pragma unroll
        for (int i = 0; i < Weights::kWords; ++i) {
          if (i / 2 % 2) continue;
          const float upper = __uint_as_float(__shfl_sync(kAllLanes, weights[0].words[i], lender, 4));
          const float lower = __uint_as_float(__shfl_sync(kAllLanes, weights[0].words[i + 2], lender, 4));
          add_outer_product<false>(sums[0], upper, lower, b, 0, i / 4 * 8 + 2 * lender + i % 2);
        }
      }
    }
  }

  template <int kPending, class... Results>
  DEVICE void finish(Results&...) const {}
};
