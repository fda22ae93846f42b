// What in attention depends on where tokens stand: a window, a bias by distance, and turning gradients back
// from rotary positions. See core/positions.py. A kernel with none of the three compiles none of this.
//
// Macros: WINDOW; BIAS; ROTARY.
#pragma once
#include "attention_problem.cuh"
#include "rotary.cuh"

// The distances from queries to keys within one sequence.
struct Distances {
  const int* origins;  // of its rows, if it has gaps; otherwise null, and rows are as far apart as their tokens
  int last;

  DEVICE Distances(const Parameters& p, int sequence) : origins(nullptr), last(0) {
    if (!(WINDOW || BIAS) || !p.origins || sequence >= p.sequences) return;
    const int* own = p.origins + p.other_offsets[sequence];
    last = p.other_offsets[sequence + 1] - p.other_offsets[sequence] - 1;
    if (last > 0 && own[last] - own[0] != last) origins = own;
  }

  // Calls visit(accumulator, its column's position minus its row's). `own` is the position of this thread's
  // upper row, and `streamed` that of the tile's first column. Every distance stays within `limit`, and one
  // within `limit` - 2 * kTile is exact.
  template <class Visit>
  DEVICE void for_each(int own, int streamed, int limit, Visit visit) const {
    if (origins) {
      const int from[2] = {__ldg(origins + min(own, last)), __ldg(origins + min(own + 8, last))};
#pragma unroll
      for (int i = 0; i < kTile / 2; ++i)
        visit(i, max(-limit, min(limit, __ldg(origins + min(streamed + column_of(i), last)) - from[i / 2 % 2])));
    } else {
      // A thread's 32 elements lie on 18 diagonals, at constant offsets, so the compiler shares their lookups.
      const int first = max(kTile - limit, min(limit - kTile, streamed + column_of(0) - own));
#pragma unroll
      for (int i = 0; i < kTile / 2; ++i) visit(i, first + (i / 4 - i / 2 % 2) * 8 + i % 2);
    }
  }

  // Adds the bias to a tile of unscaled products, and hides those outside the window. Its rows are keys if kTransposed.
  template <bool kTransposed = false>
  DEVICE void apply(const Parameters& p, Scores& products, int head, int own, int streamed) const {
    if constexpr (BIAS) {
      const float* biases = p.biases + i64(head) * (2 * p.span + 1) + p.span;
      for_each(own, streamed, p.span, [&](int i, int distance) { products[i] += __ldg(biases + (kTransposed ? -distance : distance)); });
    }
    if constexpr (WINDOW) {
      for_each(own, streamed, p.window + 2 * kTile, [&](int i, int distance) {
        if (u32(distance + p.window) > u32(2 * p.window)) products[i] = -infinity();
      });
    }
  }
};

// A warpgroup's sums of score gradients by bucket. Each thread adds to its own, so the order is fixed.
struct BucketSums {
  static constexpr int kBuckets = 32;  // MOST_BUCKETS in positions.py
  float sums[kBuckets][128];

  DEVICE void clear() {
#pragma unroll
    for (int bucket = 0; bucket < kBuckets; ++bucket) sums[bucket][threadIdx.x] = 0.f;
  }

  template <class Gradient>
  DEVICE void add(const Parameters& p, const Distances& distances, int query, int key, Gradient d_score) {
    const int* buckets = p.buckets + p.span;
    const int first = key + column_of(0) - query;
    if (abs(first) >= p.span - kTile) {  // All are in one of the outermost buckets, and gaps only take them further.
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < kTile / 2; ++i) sum += d_score(i);
      sums[__ldg(buckets + (first > 0 ? p.span : -p.span))][threadIdx.x] += sum;
    } else {
      distances.for_each(query, key, p.span, [&](int i, int distance) { sums[__ldg(buckets + distance)][threadIdx.x] += d_score(i); });
    }
  }

  // Writes the block's sums to its head's column in its row of the partial sums.
  DEVICE void store(const Parameters& p, const Work<1>& work) const {
    __syncthreads();
    float* partials = p.bias_partials + i64(work.row / kTile + work.sequence) * p.bias_stride + work.head;
    for (int bucket = threadIdx.x / 32; bucket < p.bucket_count; bucket += 4) {
      const float* own = sums[bucket] + lane_index();
      const float sum = sum_lanes((own[0] + own[32]) + (own[64] + own[96]));
      if (lane_index() == 0) partials[bucket * p.heads] = sum * p.dropout.scale;
    }
  }
};

// Takes the gradient of rotated queries or keys to that of the unrotated ones. `row` is this thread's upper
// one, in the packed tensor. A thread holds both features of each of its pairs.
DEVICE void turn_back(const Parameters& p, HeadSums& sums, int row) {
  if constexpr (ROTARY) {
    static_assert(!ROTARY || HEAD_SIZE % 16 == 0, "half a head is whole groups of 8 columns");
#pragma unroll
    for (int i = 0; i < HEAD_SIZE / 4; i += 2) {
      const Element* turns = p.turns + i64(min(row + i / 2 % 2 * 8, p.query_rows - 1)) * HEAD_SIZE + column_of(i);
      const float2 cosines = load_turn_pair(turns), sines = load_turn_pair(turns + HEAD_SIZE / 2);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const float x = sums[i + e], y = sums[i + e + HEAD_SIZE / 4];
        const float cosine = e ? cosines.y : cosines.x, sine = e ? sines.y : sines.x;
        sums[i + e] = fmaf(y, sine, x * cosine);
        sums[i + e + HEAD_SIZE / 4] = fmaf(-x, sine, y * cosine);
      }
    }
  }
}
