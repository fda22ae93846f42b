// The second half of attention backward: a warpgroup owns 64 keys and values, and sums their gradients
// over the queries. Each result has one owner, so there are no atomics and the bits repeat.
#if HOPPER
#include "device/attention_hopper.cuh"
#else
#include "device/attention_portable.cuh"
#endif
#include "device/attention_positions.cuh"
#include "device/attention_transposed.cuh"

struct Exchange {
  QueryFacts facts;
  KeepWords keep;
};
static_assert(sizeof(Exchange) <= 1280, "attention.py reserves this much");

extern "C" __global__ void __launch_bounds__(GROUPS * 128, BLOCKS) attention_key_gradient(const __grid_constant__ Parameters p) {
  const Work<GROUPS> work(p);
  if (work.rows <= 0) return;
  if (work.other_rows <= 0) {
    clear_rows(p.d_key, work);
    return clear_rows(p.d_value, work);
  }
  Engine<GROUPS, 2, STAGES> engine(p, work, {kKey, kValue}, kQuery, kContextGradient);
  if (!engine.has_rows()) return;
  const Softmax softmax(p, work.sequence, work.head);
  const AttentionDropout dropout(p.dropout, work.sequence, work.head);
  const Distances distances(p, work.sequence);
  const int thread = threadIdx.x % 128, group = threadIdx.x / 128;
  // Two copies, used in turn, need only one barrier a step.
  Exchange* exchanges = reinterpret_cast<Exchange*>(shared_memory + engine.kBytes) + 2 * group;

  // Half of the threads fetch a query's statistics, and half its delta, one step ahead.
  const auto fetch_fact = [&](int step) {
    const int query = step * kTile + thread % kTile;
    const i64 at = i64(work.head) * p.query_rows + work.other_row + query;
    if (query >= work.other_rows) return thread < kTile ? Softmax::absent() : float2{};
    return thread < kTile ? p.statistics[at] : float2{p.delta[at], 0.f};
  };

  HeadSums d_key[1] = {}, d_value[1] = {};  // The registers hold only one band.
  float2 fact = fetch_fact(0);
  for (int step = 0; step == 0 || step < work.steps(); ++step) {
    Exchange& exchange = exchanges[step % 2];
    if (thread < kTile) exchange.facts.set_statistics(thread, fact);
    else exchange.facts.set_delta(thread - kTile, fact.x);
    fact = fetch_fact(step + 1);
    if (DROPOUT) exchange.keep.set(thread, dropout.draw(p.dropout, work.other_tile_at(step) * 4 + thread / 32, work.position / kTile + group, lane_index()));

    Scores scores[1], d_probabilities[1];
    engine.acquire(step);
    engine.finish<0>(d_key, d_value);
    engine.start_scores(scores, 0, 0);
    engine.start_scores(d_probabilities, 1, 1);
    engine.release_before(step);
    engine.sync_since_acquire();
    const u32 keep = DROPOUT ? exchange.keep.gather() : 0;
    engine.finish<1>(scores);
    distances.apply<true>(p, scores[0], work.head, work.position + row_of(0), work.other_position_at(step));
    to_probabilities(scores[0], softmax, exchange.facts, Shifts(exchange.facts), work.other_position_at(step), work.position);
    engine.finish<0>(d_probabilities);

    Weights kept[1], d_scores[1];
    to_gradients(kept[0], d_scores[0], scores[0], d_probabilities[0], exchange.facts, keep);
    engine.start_sums(d_value, kept, 1);
    engine.start_sums(d_key, d_scores, 0);
  }
  engine.finish<0>(d_key, d_value);
  turn_back(p, d_key[0], work.row + row_of(0));
  store_rows(p.d_key, work, d_key[0], p.scale * p.dropout.scale, p.scale * p.dropout.scale);
  store_rows(p.d_value, work, d_value[0], p.dropout.scale, p.dropout.scale);
}
