// Softmax over scores that come a tile at a time.
#pragma once
#include "attention_problem.cuh"

// The running softmax of this thread's two rows.
struct OnlineSoftmax {
  // Any shift gives the same result while nothing overflows. So outside kExact, the first tile's largest
  // score serves until a tile's exponentials pass this sum, and most tiles never look for their maximum.
  static constexpr float kLargestSum = 4096.f;

  // A window may hide a row's whole first tile. From a finite shift, its first visible key overflows that sum.
  static DEVICE float lowest_shift() { return WINDOW && !Softmax::kExact ? -1e30f : -infinity(); }

  float shifts[2] = {lowest_shift(), lowest_shift()};
  float sums[2] = {};

  DEVICE float shift(int half) const { return Softmax::kExact && shifts[half] == -infinity() ? 0.f : shifts[half]; }

  DEVICE void recenter(const Softmax& softmax, const Scores& scores, bool first, HeadSums& context) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = -infinity();
#pragma unroll
      for (int i = 2 * half; i < kTile / 2; i += 4) largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      const float before = shifts[half];
      shifts[half] = fmaxf(before, softmax.shift_for(largest));
      if (first) continue;
      const float factor = Softmax::rescaling(before, shift(half));
      sums[half] *= factor;
#pragma unroll
      for (int i = 2 * half; i < kHeadColumns / 2; i += 4) context[i] *= factor, context[i + 1] *= factor;
    }
  }

  DEVICE void absorb(const Softmax& softmax, const Scores& scores, bool first, Weights& weights, HeadSums& context) {
    float added[2];
    const auto exponentiate = [&] {
#pragma unroll
      for (int pair = 0; pair < kTile / 4; ++pair) {
        const float low = softmax.exponential(scores[2 * pair], shift(pair % 2));
        const float high = softmax.exponential(scores[2 * pair + 1], shift(pair % 2));
        added[pair % 2] = pair < 2 ? low + high : added[pair % 2] + (low + high);
        weights.set_pair(pair, low, high);
      }
    };
    bool stale = Softmax::kExact || first;
    if (!stale) {
      exponentiate();
      stale = __any_sync(kAllLanes, added[0] + added[1] > kLargestSum);
    }
    if (stale) {
      recenter(softmax, scores, first, context);
      exponentiate();
    }
    sums[0] += added[0];
    sums[1] += added[1];
  }

  // Writes the `statistics` of those of this thread's rows that lie before `rows`, and gives their contexts' factors.
  DEVICE float2 finish(float2* statistics, int first_row, int rows, float scale) const {
    const float totals[2] = {sum_lanes<4>(sums[0]), sum_lanes<4>(sums[1])};
    const bool lower = lane_index() % 2;
    const int row = first_row + 8 * lower;
    const float2 own = Softmax::statistics(lower ? shifts[1] : shifts[0], lower ? totals[1] : totals[0]);
    if (lane_index() % 4 < 2 && row < rows) statistics[row] = own;
    const auto factor = [&](float sum) { return sum == 0.f ? 0.f : kHalfPrecision ? __fdividef(scale, sum) : scale / sum; };
    return {factor(totals[0]), factor(totals[1])};
  }
};
