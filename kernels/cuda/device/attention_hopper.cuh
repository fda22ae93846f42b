// The attention kernels' engine on Hopper: TMA fills a ring of stages, and wgmma multiplies asynchronously.
//
// An engine holds `kOwned` tiles of the block's own rows, and streams two tiles of the other side's rows
// at each step. attention_portable.cuh has the same interface. There is no producer warp: leaving it out
// lets two blocks share a multiprocessor, and one's softmax hide behind the other's products.
#pragma once
#include "attention_problem.cuh"

static_assert(kHalfPrecision && kAligned, "the copy engine moves whole chunks of 16-bit elements");

constexpr int kTileBoxes = ceil_div(HEAD_SIZE, kBox), kTileBytes = kTileBoxes * kBoxBytes;

template <int kGroups, int kOwned, int kStages>
struct Engine {
  static constexpr int kStagesAt = kGroups * kOwned * kTileBytes;
  static constexpr int kBarriersAt = kStagesAt + kStages * 2 * kTileBytes;
  static constexpr int kBytes = kBarriersAt + 128;

  const Parameters& p;
  const Work<kGroups>& work;
  const Input first_streamed, second_streamed;
  const int warp = warp_index();
  Cursor<kStages> cursor;

  static DEVICE u32 base() { return shared_address(shared_memory); }
  static DEVICE Barrier full() { return {base() + kBarriersAt}; }
  static DEVICE Barrier empty() { return full()[kStages]; }
  static DEVICE Barrier owned_full() { return full()[2 * kStages]; }
  static DEVICE u32 streamed_tile(int stage, int which) { return base() + kStagesAt + (2 * stage + which) * kTileBytes; }

  DEVICE void fetch_tile(u32 tile, Barrier done, Input input, int row, int remaining) const {
#pragma unroll
    for (int box = 0; box < kTileBoxes; ++box) p.maps[input].load_head(tile + box * kBoxBytes, done, work.head, row, remaining, box * kBox);
  }

  DEVICE void fetch(int step) const {
    const int stage = step % kStages, row = work.other_row + step * kTile, remaining = work.other_rows - step * kTile;
    full()[stage].expect(2 * kTileBytes);
    fetch_tile(streamed_tile(stage, 0), full()[stage], first_streamed, row, remaining);
    fetch_tile(streamed_tile(stage, 1), full()[stage], second_streamed, row, remaining);
  }

  // The whole block constructs it, for at least one step. Afterwards a warpgroup with no rows must leave.
  DEVICE Engine(const Parameters& p, const Work<kGroups>& work, const Input (&owned)[kOwned], Input first, Input second)
      : p(p), work(work), first_streamed(first), second_streamed(second) {
    if (warp == 0 && elect_one()) {
      const int groups = min(kGroups, ceil_div(work.rows, kTile));
      for (int stage = 0; stage < kStages; ++stage) {
        full()[stage].init(1);
        empty()[stage].init(4 * groups);
      }
      owned_full().init(1);
      publish_barriers();
      owned_full().expect(groups * kOwned * kTileBytes);
      for (int group = 0; group < groups; ++group) {
#pragma unroll
        for (int which = 0; which < kOwned; ++which)
          fetch_tile(base() + (group * kOwned + which) * kTileBytes, owned_full(), owned[which],
                     work.row + group * kTile, work.rows - group * kTile);
      }
      for (int step = 0; step < min(kStages, work.steps()); ++step) fetch(step);
    }
    __syncthreads();
  }

  DEVICE bool has_rows() const { return warp / 4 * kTile < work.rows; }

  DEVICE void acquire(int step) {
    if (step == 0) owned_full().wait(0);
    else cursor.advance();
    full()[cursor.stage].wait(cursor.parity);
  }

  // Gives up the step before `step`, whose products must have finished. With a second warpgroup, the
  // refill lags by a step so that it seldom waits for it.
  DEVICE void release_before(int step) const {
    constexpr int kLag = kGroups > 1 ? 2 : 1;
    if (step > 0 && lane_index() == 0) empty()[cursor.stage ? cursor.stage - 1 : kStages - 1].arrive();
    const int stale = step - kLag;
    if (warp == 0 && stale >= 0 && stale + kStages < work.steps()) {
      empty()[stale % kStages].wait(stale / kStages % 2);
      if (elect_one()) fetch(stale + kStages);
    }
  }

  // After this, the warpgroup sees what it wrote to shared memory before `acquire`.
  DEVICE void sync_since_acquire() const {
    // Constant barrier numbers, or the block would reserve all sixteen.
    if (threadIdx.x < 128) asm volatile("bar.sync 1, 128;" ::: "memory");
    else asm volatile("bar.sync 2, 128;" ::: "memory");
  }

  // Starts scores = owned tile `owned` times streamed tile `streamed`, transposed. A warpgroup has one band.
  DEVICE void start_scores(Scores (&scores)[1], int owned, int streamed) const {
    start_product<HEAD_SIZE>(scores[0], base() + (warp / 4 * kOwned + owned) * kTileBytes, streamed_tile(cursor.stage, streamed));
  }

  // Starts sums += weights times streamed tile `streamed`.
  DEVICE void start_sums(HeadSums (&sums)[1], Weights (&weights)[1], int streamed) const {
    start_product(sums[0], weights[0].words, streamed_tile(cursor.stage, streamed));
  }

  template <int kPending, class... Results>
  DEVICE void finish(Results&... results) const { finish_products<kPending>(results[0]...); }
};
