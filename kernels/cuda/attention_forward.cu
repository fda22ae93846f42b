// Attention forward. A warpgroup owns 64 queries, and streams keys and values past an online softmax.
//
// Macros: GROUPS, STAGES and BLOCKS (for each multiprocessor), beside attention_problem.cuh's.
#if HOPPER
#include "device/attention_hopper.cuh"
#else
#include "device/attention_portable.cuh"
#endif

// The running softmax of this thread's two rows.
struct OnlineSoftmax {
  // Any shift gives the same result while nothing overflows. So outside kExact, the first tile's largest
  // score serves until a tile's exponentials pass this sum, and most tiles never look for their maximum.
  static constexpr float kLargestSum = 4096.f;

  float shifts[2] = {-infinity(), -infinity()};
  float sums[2] = {};

  DEVICE float shift(int half) const { return Softmax::kExact && shifts[half] == -infinity() ? 0.f : shifts[half]; }

  DEVICE void recenter(const Softmax& softmax, const Scores& scores, HeadSums& context) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float largest = -infinity();
#pragma unroll
      for (int i = 2 * half; i < kTile / 2; i += 4) largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      const float before = shifts[half];
      shifts[half] = fmaxf(before, softmax.shift_for(largest));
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
      recenter(softmax, scores, context);
      exponentiate();
    }
    sums[0] += added[0];
    sums[1] += added[1];
  }
};

extern "C" __global__ void __launch_bounds__(GROUPS * 128, BLOCKS) attention_forward(const __grid_constant__ Parameters p) {
  const Work<GROUPS> work(p);
  if (work.rows <= 0) return;
  float2* statistics = p.statistics + i64(work.head) * p.query_rows + work.row;
  if (work.other_rows <= 0) {
    if (threadIdx.x < min(work.rows, GROUPS * kTile)) statistics[threadIdx.x] = Softmax::absent();
    return clear_rows(p.inputs[kContext], work);
  }
  Engine<GROUPS, 1, STAGES> engine(p, work, {kQuery}, kKey, kValue);
  if (!engine.has_rows()) return;
  const Softmax softmax(p, work.sequence, work.head);
  const AttentionDropout dropout(p.dropout, work.sequence, work.head);

  OnlineSoftmax online;
  HeadSums context = {};
  for (int step = 0; step == 0 || step < work.steps(); ++step) {
    Scores scores;
    Weights weights;
    engine.acquire(step);
    engine.start_scores(scores, 0, 0);
    u32 keep = DROPOUT ? dropout.draw(p.dropout, work.position / 16 + threadIdx.x / 32, step, lane_index()) : 0;
    if (DROPOUT) settle(keep);
    engine.finish<0>(scores, context);
    engine.release_before(step);
    softmax.to_scores(scores, work.position, step * kTile, work.other_rows);
    online.absorb(softmax, scores, step == 0, weights, context);
    if (DROPOUT) weights.drop(keep);
    engine.start_sums(context, weights, 1);
  }
  engine.finish<0>(context);

  float factors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = sum_lanes<4>(online.sums[half]);
    factors[half] = sum == 0.f ? 0.f : p.dropout.scale / sum;
    const int row = row_of(2 * half);
    if (row < work.rows && lane_index() % 4 == 0) statistics[row] = Softmax::statistics(online.shifts[half], sum);
  }
  store_rows(p.inputs[kContext], work, context, factors[0], factors[1]);
}
