// What the persistent attention kernels on Hopper share.
#pragma once
#include "attention_problem.cuh"

static_assert(HOPPER && !Softmax::kExact && HEAD_SIZE <= kBox, "half precision, a head within one box, no mask");

struct alignas(1024) Box {
  u8 bytes[kBoxBytes];
};

DEVICE Barrier barrier(u64& word) { return {shared_address(&word)}; }

template <int kCount>
DEVICE void init_barriers(u64 (&words)[kCount], int arrivals) {
  for (u64& word : words) barrier(word).init(arrivals);
}

DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Which item of a sorted list `worker` takes in `round`. Dealing back and forth evens out the shares.
DEVICE u32 dealt(u32 round, u32 worker, u32 workers) { return round * workers + (round % 2 ? workers - 1 - worker : worker); }

// The thread's number in its warpgroup. Reading it anew is cheaper than registers kept for what follows from it.
DEVICE u32 own_thread() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread % 128;
}

// row_of(0) within the warpgroup.
DEVICE int own_row() {
  const u32 thread = own_thread();
  return thread / 32 * 16 + thread % 32 / 4;
}

// Writes the first `rows` of a warpgroup's 64, from `target` on, times the `factors` of each thread's two.
// They pass through `box`, where a warp overwrites its own 16 rows only.
DEVICE void store_through(Box& box, Element* target, int row_stride, int rows, const HeadSums& sums, float2 factors) {
  constexpr int kAcross = kHeadColumns / kChunk, kDown = 32 / kAcross;
  const u32 thread = own_thread(), lane = thread % 32, top = thread / 32 * 16;
  const u32 first = shared_address(&box) + swizzled(top + lane % 16, lane / 16);
  __syncwarp();
#pragma unroll
  for (int j = 0; j < kHeadColumns / 16; ++j) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float factor = i % 2 ? factors.y : factors.x;
      pairs[i] = pack(sums[8 * j + 2 * i] * factor, sums[8 * j + 2 * i + 1] * factor);
    }
    store_matrices(first ^ j * 32, pairs);
  }
  __syncwarp();
  const u32 row = top + lane / kAcross, chunk = lane % kAcross;
  Chunk chunks[16 / kDown];
#pragma unroll
  for (int i = 0; i < 16 / kDown; ++i) chunks[i] = load_whole_chunk(box.bytes + swizzled(row + i * kDown, chunk));
  target += i64(row) * row_stride + chunk * kChunk;
  rows = chunk * kChunk < HEAD_SIZE ? rows - row : 0;
#pragma unroll
  for (int i = 0; i < 16 / kDown; ++i) store_chunk(target + i64(i * kDown) * row_stride, rows - i * kDown, chunks[i]);
}
