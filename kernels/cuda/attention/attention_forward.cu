// Attention forward. A warpgroup owns 64 queries in each of its bands, and streams keys and values past an online softmax.
//
// Macros: GROUPS, BANDS, STAGES and BLOCKS (for each multiprocessor), beside attention_problem.cuh's.
#if HOPPER
#include "device/attention_hopper.cuh"
#else
#include "device/attention_portable.cuh"
#endif
#include "device/attention_positions.cuh"
#include "device/online_softmax.cuh"

using BlockWork = Work<GROUPS * BANDS>;

template <int kBands>
DEVICE void attend(const Parameters& p, const BlockWork& work, float2* statistics) {
  Engine<GROUPS * BANDS, 1, STAGES> engine(p, work, {kQuery}, kKey, kValue);
  if (!engine.has_rows()) return;
  const Softmax softmax(p, work.sequence, work.head);
  const AttentionDropout dropout(p.dropout, work.sequence, work.head);
  const Distances distances(p, work.sequence);

  OnlineSoftmax online[kBands];
  HeadSums context[kBands] = {};
  for (int step = 0; step == 0 || step < work.steps(); ++step) {
    Scores scores[kBands];
    Weights weights[kBands];
    u32 keep[kBands];
    engine.acquire(step);
    engine.start_scores(scores, 0, 0);
#pragma unroll
    for (int band = 0; DROPOUT && band < kBands; ++band) {
      keep[band] = dropout.draw(p.dropout, work.band(band).position / 16 + threadIdx.x / 32, work.other_tile_at(step), lane_index());
      settle(keep[band]);
    }
    engine.template finish<0>(scores, context);
    engine.release_before(step);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int position = work.band(band).position;
      distances.apply(p, scores[band], work.head, position + row_of(0), work.other_position_at(step));
      softmax.to_scores(scores[band], position, work.other_position_at(step), work.other_end());
      online[band].absorb(softmax, scores[band], step == 0, weights[band], context[band]);
      if (DROPOUT) weights[band].drop(keep[band]);
    }
    engine.start_sums(context, weights, 1);
  }
  engine.template finish<0>(context);

#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    const float2 factors = online[band].finish(statistics + band * kTile, row_of(0), work.band(band).rows, p.dropout.scale);
    store_rows(p.inputs[kContext], work.band(band), context[band], factors.x, factors.y);
  }
}

extern "C" __global__ void __launch_bounds__(GROUPS * 128, BLOCKS) attention_forward(const __grid_constant__ Parameters p) {
  const BlockWork work(p);
  if (work.rows <= 0) return;
  float2* statistics = p.statistics + i64(work.head) * p.query_rows + work.row;
  if (work.other_rows <= 0) {
    if (threadIdx.x < min(work.rows, GROUPS * BANDS * kTile)) statistics[threadIdx.x] = Softmax::absent();
    return clear_rows<BANDS>(p.inputs[kContext], work);
  }
  if (BANDS > 1 && work.rows > kTile) attend<BANDS>(p, work, statistics);
  else attend<1>(p, work, statistics);
}
