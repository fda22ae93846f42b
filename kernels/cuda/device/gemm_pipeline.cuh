// The main loop of every Hopper GEMM: a ring of stages that one thread fills and warpgroups multiply.
#pragma once
#include "wgmma.cuh"

// Each of `kGroups` consumer warpgroups owns 64 rows of a tile. The two blocks of a pair (`kPaired`) take
// tiles one above the other, and each fetches half of the B operand for both.
// FP8 operands are fetched as if two elements were one, so a step is twice as deep.
template <int kGroups, int kColumns, int kStages, bool kPaired, bool kADepthMajor, bool kBDepthMajor, bool kFloat8 = false>
struct GemmPipeline {
  static constexpr int kRows = kGroups * kBox;
  static constexpr int kBlocks = kPaired ? 2 : 1;
  static constexpr int kStageBytes = (kGroups + kColumns / kBox) * kBoxBytes;
  static constexpr int kBytes = kStages * kStageBytes;
  static constexpr int kBarriers = 2 * kStages;

  u32 stages;
  Barrier full, empty;
  Cursor<kStages> cursor;
  int previous = 0;  // the stage of the last step started

  DEVICE GemmPipeline(u32 stages, Barrier barriers) : stages(stages), full(barriers), empty(barriers[kStages]) {}

  static DEVICE int rank() { return blockIdx.x % kBlocks; }
  DEVICE u32 stage_address() const { return stages + cursor.stage * kStageBytes; }

  // One thread initialises; then the whole block calls sync_blocks.
  DEVICE void init(int reading_warps) const {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(1);
      empty[stage].init(reading_warps * kBlocks);
    }
    publish_barriers();
  }

  // Also needed before leaving: a block must outlive its partner's arrivals at its barriers.
  static DEVICE void sync_blocks() {
    if constexpr (kPaired) sync_cluster();
    else __syncthreads();
  }

  // Fetches steps [first, end) of 64 along the depth, for a tile of `columns` columns.
  DEVICE void produce(const TensorMap& a, const TensorMap& b, int row, int column, int columns, int first, int end) {
    produce(a, b, row, column, columns, first, end, [](int same) { return same; });
  }

  // The same, where `source` says at which of B's columns a box of the tile starts.
  template <class Source>
  DEVICE void produce(const TensorMap& a, const TensorMap& b, int row, int column, int columns, int first, int end, Source source) {
#pragma unroll 1
    for (int depth = first * kBox; depth < end * kBox; depth += kBox, cursor.advance()) {
      const Barrier done = full[cursor.stage];
      empty[cursor.stage].wait(cursor.parity ^ 1);
      done.expect((kGroups + columns / kBox) * kBoxBytes);
#pragma unroll
      for (int box = 0; box < kGroups; ++box) {
        const int at = row + box * kBox;
        a.load(stage_address() + box * kBoxBytes, done, kADepthMajor ? at : depth, kADepthMajor ? depth : at);
      }
#pragma unroll
      for (int turn = 0; turn < kColumns / kBox / kBlocks; ++turn) {
        const int box = turn * kBlocks + rank(), at = source(column + box * kBox);
        if (box * kBox >= columns) break;
        const u32 target = stage_address() + (kGroups + box) * kBoxBytes;
        if constexpr (kPaired) b.load_to_pair(target, done, kBDepthMajor ? at : depth, kBDepthMajor ? depth : at);
        else b.load(target, done, kBDepthMajor ? at : depth, kBDepthMajor ? depth : at);
      }
    }
  }

  DEVICE void await_stage() const { full[cursor.stage].wait(cursor.parity); }

  // Every reading warp calls this once for each stage.
  DEVICE void release(int stage) const {
    if constexpr (kPaired) {
      if (lane_index() < kBlocks) empty[stage].arrive_at(lane_index());
    } else {
      if (lane_index() == 0) empty[stage].arrive();
    }
  }

  // Starts sums = the product over `steps` (at least 1) stages. `meanwhile()` runs under each step.
  template <int kCount, class Meanwhile>
  DEVICE void multiply(float (&sums)[kCount], int group, int steps, Meanwhile meanwhile) {
    const Operand<kADepthMajor> first_a(stages + group * kBoxBytes);
    const Operand<kBDepthMajor> first_b(stages + kGroups * kBoxBytes);
    int step = 0;
#pragma unroll 1
    do {
      const int boxes = cursor.stage * (kStageBytes / kBoxBytes);
      await_stage();
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < kBox / 16; ++k) {
        if constexpr (kFloat8) wgmma_float8(sums, first_a.further(boxes), first_b.further(boxes), k, step > 0 || k > 0);
        else wgmma(sums, first_a.further(boxes), first_b.further(boxes), k, step > 0 || k > 0);
      }
      wgmma_commit();
      const int done = previous;
      previous = cursor.stage;
      cursor.advance();
      wgmma_wait<1>();
      if (step > 0) release(done);
      meanwhile();
    } while (++step < steps);
  }

  // Waits for the last step.
  template <int kCount>
  DEVICE void drain(float (&sums)[kCount]) const {
    finish_products<0>(sums);
    release(previous);
  }
};
