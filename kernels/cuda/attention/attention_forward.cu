// Attention forward. A warpgroup owns 64 queries, and streams keys and values past an online softmax.
//
// Macros: GROUPS, STAGES and BLOCKS (for each multiprocessor), beside attention_problem.cuh's.
#if HOPPER
#include "device/attention_hopper.cuh"
#else
#include "device/attention_portable.cuh"
#endif
#include "device/attention_positions.cuh"
#include "device/online_softmax.cuh"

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
  const Distances distances(p, work.sequence);

  OnlineSoftmax online;
  HeadSums context = {};
  for (int step = 0; step == 0 || step < work.steps(); ++step) {
    Scores scores;
    Weights weights;
    engine.acquire(step);
    engine.start_scores(scores, 0, 0);
    u32 keep = DROPOUT ? dropout.draw(p.dropout, work.position / 16 + threadIdx.x / 32, work.other_tile_at(step), lane_index()) : 0;
    if (DROPOUT) settle(keep);
    engine.finish<0>(scores, context);
    engine.release_before(step);
    distances.apply(p, scores, work.head, work.position + row_of(0), work.other_position_at(step));
    softmax.to_scores(scores, work.position, work.other_position_at(step), work.other_end());
    online.absorb(softmax, scores, step == 0, weights, context);
    if (DROPOUT) weights.drop(keep);
    engine.start_sums(context, weights, 1);
  }
  engine.finish<0>(context);

  const float2 factors = online.finish(statistics, row_of(0), work.rows, p.dropout.scale);
  store_rows(p.inputs[kContext], work, context, factors.x, factors.y);
}
