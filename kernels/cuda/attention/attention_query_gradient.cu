// The first half of attention backward: a warpgroup owns 64 queries, and sums their gradient over the keys.
// It also leaves `delta` for the second half, and its share of a relative bias's gradient.
//
// With keep rate r, dS = P (keep dP - r delta) / r, and the last division waits for the store.
#if HOPPER
#include "device/attention_hopper.cuh"
#else
#include "device/attention_portable.cuh"
#endif
#include "device/attention_positions.cuh"

// This lane's share of sum(d_context * context) over a row, if it `exists`.
DEVICE float delta_share(const Parameters& p, int row, int head, bool exists) {
  float sum = 0.f;
#pragma unroll
  for (int first = 0; first < kHeadColumns; first += 4 * kChunk) {
    const int column = first + lane_index() % 4 * kChunk, remaining = exists ? HEAD_SIZE - column : 0;
    sum = add_dot(sum, load_chunk(p.inputs[kContext].at(row, head) + column, remaining),
                  load_chunk(p.inputs[kContextGradient].at(row, head) + column, remaining));
  }
  return sum;
}

extern "C" __global__ void __launch_bounds__(GROUPS * 128, BLOCKS) attention_query_gradient(const __grid_constant__ Parameters p) {
  const Work<GROUPS> work(p);
  if (work.rows <= 0) return;
  if (work.other_rows <= 0) return clear_rows(p.d_query, work);
  Engine<GROUPS, 2, STAGES> engine(p, work, {kQuery, kContextGradient}, kKey, kValue);
  if (!engine.has_rows()) return;
  const Softmax softmax(p, work.sequence, work.head);
  const AttentionDropout dropout(p.dropout, work.sequence, work.head);
  const Distances distances(p, work.sequence);
#if BIAS
  BucketSums& d_biases = *reinterpret_cast<BucketSums*>(shared_memory + engine.kBytes);
  d_biases.clear();
#endif

  float2 statistics[2];
  float deltas[2];
  const i64 first = i64(work.head) * p.query_rows + work.row;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = row_of(2 * half);
    statistics[half] = row < work.rows ? p.statistics[first + row] : Softmax::absent();
    deltas[half] = delta_share(p, work.row + row, work.head, row < work.rows);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    deltas[half] = sum_lanes<4>(deltas[half]) * p.dropout.keep_rate;
    if (row_of(2 * half) < work.rows && lane_index() % 4 == 0) p.delta[first + row_of(2 * half)] = deltas[half];
  }

  HeadSums d_query[1] = {};  // A second band is no faster here.
  for (int step = 0; step == 0 || step < work.steps(); ++step) {
    Scores scores[1], d_probabilities[1];
    engine.acquire(step);
    engine.start_scores(scores, 0, 0);
    u32 keep = DROPOUT ? dropout.draw(p.dropout, work.position / 16 + threadIdx.x / 32, work.other_tile_at(step), lane_index()) : 0;
    if (DROPOUT) settle(keep);
    engine.finish<0>(scores, d_query);
    engine.release_before(step);
    distances.apply(p, scores[0], work.head, work.position + row_of(0), work.other_position_at(step));
    softmax.to_scores(scores[0], work.position, work.other_position_at(step), work.other_end());
    engine.start_scores(d_probabilities, 1, 1);
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) scores[0][i] = softmax.probability(scores[0][i], statistics[i / 2 % 2].x, statistics[i / 2 % 2].y);
    engine.finish<0>(d_probabilities);

    Weights d_scores[1];
    const auto d_score = [&](int i) {
      return scores[0][i] * ((!DROPOUT || AttentionDropout::keeps(keep, i) ? d_probabilities[0][i] : 0.f) - deltas[i / 2 % 2]);
    };
#pragma unroll
    for (int pair = 0; pair < kTile / 4; ++pair) d_scores[0].set_pair(pair, d_score(2 * pair), d_score(2 * pair + 1));
#if BIAS
    d_biases.add(p, distances, work.position + row_of(0), work.other_position_at(step), d_score);
#endif
    engine.start_sums(d_query, d_scores, 0);
  }
  engine.finish<0>(d_query);
  turn_back(p, d_query[0], work.row + row_of(0));
  store_rows(p.d_query, work, d_query[0], p.scale * p.dropout.scale, p.scale * p.dropout.scale);
#if BIAS
  d_biases.store(p, work);
#endif
}
