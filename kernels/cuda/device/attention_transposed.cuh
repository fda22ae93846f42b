// The step of attention backward on a transposed tile, whose rows are 64 keys and columns 64 queries.
// That leaves the probabilities and score gradients in registers as the left sides of dV and dK.
#pragma once
#include "attention_problem.cuh"

// What a tile needs to know of its 64 queries, in shared memory.
struct QueryFacts {
  float4 pairs[kTile / 2];  // two queries' shifts, then their deltas
  float factors[Softmax::kExact ? kTile : 4];

  DEVICE void set_statistics(int query, float2 statistics) {
    (&pairs[query / 2].x)[query % 2] = statistics.x;
    if constexpr (Softmax::kExact) factors[query] = statistics.y;
  }
  DEVICE void set_delta(int query, float delta) { (&pairs[query / 2].z)[query % 2] = delta; }
};

// A tile's dropout words. They are drawn in the forward layout, so they change hands in shared memory.
struct alignas(16) KeepWords {
  u32 words[128];  // [key pair % 4][query pair % 4][query / 16][query % 2]

  // `thread` is the one in a forward warpgroup that would hold `word`.
  DEVICE void set(int thread, u32 word) { words[thread % 4 * 32 + thread % 32 / 8 * 8 + thread / 32 * 2 + thread / 4 % 2] = word; }

  // This thread's 32 decisions in the transposed tile, for `keeps`.
  DEVICE u32 gather() const {
    const int key = lane_index() / 4, shift = key % 2 * 8 + 6 - threadIdx.x / 32 % 4 * 2;
    const uint4* own = reinterpret_cast<const uint4*>(words + key / 2 * 32 + lane_index() % 4 * 8);
    const uint4 low = own[0], high = own[1];
    const u32 sources[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    u32 gathered = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) gathered += (sources[i] >> shift & 0x30003u) << 2 * i;
    return gathered;
  }

  static DEVICE bool keeps(u32 gathered, int index) {
    return gathered & 1u << (index / 4 % 2 * 16 + index / 8 * 4 + index % 2 * 2 + 1 - index / 2 % 2);
  }
};

// The shifts of this thread's columns.
struct Shifts {
  float2 pairs[kTile / 8];

  DEVICE explicit Shifts(const QueryFacts& facts) {
#pragma unroll
    for (int j = 0; j < kTile / 8; ++j) pairs[j] = *reinterpret_cast<const float2*>(facts.pairs + column_of(4 * j) / 2);
  }
};

// Turns products into probabilities. The rows start at position `key`, and the columns at `query`.
DEVICE void to_probabilities(Scores& scores, const Softmax& softmax, const QueryFacts& facts, const Shifts& shifts, int query, int key) {
#pragma unroll
  for (int i = 0; i < kTile / 2; ++i) {
    const float score = softmax.score(scores[i], query + column_of(i), key + row_of(i));
    const float shift = i % 2 ? shifts.pairs[i / 4].y : shifts.pairs[i / 4].x;
    scores[i] = softmax.probability(score, shift, Softmax::kExact ? facts.factors[column_of(i)] : 1.f);
  }
}

// With keep rate r: `kept` = keep P, and `d_scores` = P (keep dP - r delta). Both still lack a factor 1 / r.
DEVICE void to_gradients(Weights& kept, Weights& d_scores, const Scores& probabilities, const Scores& d_probabilities,
                         const QueryFacts& facts, u32 keep) {
#pragma unroll
  for (int pair = 0; pair < kTile / 4; ++pair) {
    const float4& known = facts.pairs[column_of(2 * pair) / 2];
    float weights[2], gradients[2];
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int i = 2 * pair + e;
      const float delta = e ? known.w : known.z;
      weights[e] = !DROPOUT || KeepWords::keeps(keep, i) ? probabilities[i] : 0.f;
      gradients[e] = DROPOUT ? fmaf(weights[e], d_probabilities[i], -probabilities[i] * delta)
                             : probabilities[i] * (d_probabilities[i] - delta);
    }
    kept.set_pair(pair, weights[0], weights[1]);
    d_scores.set_pair(pair, gradients[0], gradients[1]);
  }
}
