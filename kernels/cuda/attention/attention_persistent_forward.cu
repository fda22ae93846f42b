// Attention forward on Hopper, where there is no mask and a head fits one box.
//
// The softmax is a long chain of dependent instructions, so the card is busy only while all four of a
// multiprocessor's warpgroups are in it. Blocks are therefore persistent, and producer warps do all else ahead
// of them. Two warpgroups form a team, which shares the keys and values of one head for 128 queries.
#include "device/attention_persistent.cuh"
#include "device/attention_positions.cuh"
#include "device/online_softmax.cuh"

constexpr int kTeams = 2, kStages = 5;

// One of the plan's tiles, for one head. The list ends in one with no rows.
struct alignas(16) Item {
  int rows, keys, position, key_position;
  Element* context;
  float2* statistics;
  AttentionDropout dropout;
#if WINDOW || BIAS
  Distances distances;
  int head;
#endif
};

struct Signals {
  Item items[2];
  u64 item_full[2], item_empty[2], stage_full[kStages], stage_empty[kStages];
};

struct Shared {
  Box queries[kTeams][2][2];        // for two items in turn, each warpgroup's
  Box stages[kTeams][kStages][2];   // K, V
  Signals signals[kTeams];
};
static_assert(sizeof(Shared) == 225 * 1024, "attention.py reserves this much");

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

// Run by one thread for each team.
DEVICE void produce(const Parameters& p, int team) {
  Signals& signals = shared().signals[team];
  Cursor<2> turn;
  Cursor<kStages> cursor;
#pragma unroll 1
  for (u32 round = 0;; ++round, turn.advance()) {
    const u32 index = dealt(round, team * gridDim.x + blockIdx.x, kTeams * gridDim.x), rank = index / p.heads;
    const u32 head = index - rank * p.heads;
    const int4 tile = rank < p.tile_count ? __ldg(p.tiles + rank) : int4{};
    const int row = tile.z + tile.y, rows = tile.w - tile.y, first_row = p.other_offsets[tile.x];
    const int2 reach = reach_of(p, tile.y, kPlanRows, tile.x < p.sequences ? p.other_offsets[tile.x + 1] - first_row : 0);
    const int first_key = first_row + reach.x, keys = reach.y - reach.x;

    const Barrier ready = barrier(signals.item_full[turn.stage]);
    barrier(signals.item_empty[turn.stage]).wait(turn.parity ^ 1);
    Item& item = signals.items[turn.stage];
    item.rows = rows, item.keys = keys, item.position = tile.y;
    if (rows <= 0) return ready.arrive();
    item.context = p.inputs[kContext].at(row, head);
    item.statistics = p.statistics + u64(head) * u32(p.query_rows) + u32(row);
    if (DROPOUT) item.dropout = AttentionDropout(p.dropout, tile.x, head);
#if WINDOW || BIAS
    item.key_position = reach.x, item.distances = Distances(p, tile.x), item.head = head;
#endif
    publish_to_async_proxy();  // an earlier item's context went out through these boxes
    ready.expect((rows > kTile ? 2 : 1) * kBoxBytes);
    const u32 queries = shared_address(shared().queries[team][turn.stage]);
    p.maps[kQuery].load_head(queries, ready, head, row, rows);
    if (rows > kTile) p.maps[kQuery].load_head(queries + kBoxBytes, ready, head, row + kTile, rows - kTile);

#pragma unroll 1
    for (int key = first_key, left = keys; left > 0; key += kTile, left -= kTile, cursor.advance()) {
      const Barrier full = barrier(signals.stage_full[cursor.stage]);
      const u32 stage = shared_address(shared().stages[team][cursor.stage]);
      barrier(signals.stage_empty[cursor.stage]).wait(cursor.parity ^ 1);
      full.expect(2 * kBoxBytes);
      p.maps[kKey].load_head(stage, full, head, key, left);
      p.maps[kValue].load_head(stage + kBoxBytes, full, head, key, left);
    }
  }
}

struct Consumer {
  const Parameters& p;
  const int team, group;
  Signals& signals = shared().signals[team];
  Cursor<kStages> cursor;
  int previous = 0;  // the stage of the last step

  // Waits for the next step's keys, and gives their stage.
  DEVICE int acquire() {
    const int stage = cursor.stage;
    barrier(signals.stage_full[stage]).wait(cursor.parity);
    cursor.advance();
    return stage;
  }

  DEVICE void release(int stage) const {
    if (elect_one()) barrier(signals.stage_empty[stage]).arrive();
  }

  // Lets the stages of the keys [first, end) go by.
  DEVICE void pass_over(int first, int end) {
#pragma unroll 1
    for (int key = first; key < end; key += kTile) release(acquire());
  }

  // The team streams `keys` keys. A window leaves each warpgroup only some of them.
  DEVICE void attend(const Item& item, Box& queries, int rows, int keys) {
    const int position = WINDOW ? uniform(item.position) + group * kTile : item.position + group * kTile;
    const int key_position = WINDOW ? uniform(item.key_position) : 0;
    const int2 reach = reach_of(p, position, kTile, key_position + keys);
    const int first = (reach.x - key_position) / kTile, end = reach.y - key_position;
    const Softmax softmax(p, 0, 0);
    const AttentionDropout dropout = item.dropout;
    const int query_block = item.position / 16 + group * 4 + own_thread() / 32;
    const Operand<true> first_query(shared_address(&queries)), first_key(shared_address(shared().stages[team]));
    OnlineSoftmax online;
    HeadSums context = {};
    if (keys > 0) {
      if (WINDOW) pass_over(0, first * kTile);
#pragma unroll 1
      for (int step = first; step == first || step * kTile < end; ++step) {
        Scores scores;
        Weights weights;
        const int stage = acquire();
        start_product<HEAD_SIZE>(scores, first_query, first_key.further(2 * stage));
        u32 keep = DROPOUT ? dropout.draw(p.dropout, query_block, key_position / kTile + step, lane_index()) : 0;
        if (DROPOUT) settle(keep);
        finish_products<0>(scores, context);
        if (step > first) release(previous);
        previous = stage;
#if WINDOW || BIAS
        item.distances.apply(p, scores, item.head, position + own_row(), key_position + step * kTile);
#endif
        softmax.to_scores(scores, 0, step * kTile, keys);
        online.absorb(softmax, scores, step == first, weights, context);
        if (DROPOUT) weights.drop(keep);
        start_product(context, weights.words, first_key.further(2 * stage + 1).transposed());
      }
    }
    const float2 factors = online.finish(item.statistics + group * kTile, own_row(), rows, p.dropout.scale);
    const int row_stride = p.inputs[kContext].row_stride;
    Element* target = item.context + i64(group * kTile) * row_stride;
    finish_products<0>(context);
    if (keys > 0) release(previous);
    store_through(queries, target, row_stride, rows, context, factors);
    if (WINDOW && keys > 0) pass_over(ceil_div(end, kTile) * kTile, keys);
  }

  DEVICE void run() {
    for (Cursor<2> turn;; turn.advance()) {
      barrier(signals.item_full[turn.stage]).wait(turn.parity);
      const Item& item = signals.items[turn.stage];
      const int rows = uniform(item.rows), keys = uniform(item.keys);
      if (rows <= 0) return;
      if (rows > group * kTile) {
        attend(item, shared().queries[team][turn.stage][group], rows - group * kTile, keys);
      } else {
        pass_over(0, keys);
      }
      barrier(signals.item_empty[turn.stage]).arrive();
    }
  }
};

extern "C" __global__ void __launch_bounds__(640, 1) attention_persistent_forward(const __grid_constant__ Parameters p) {
  if (threadIdx.x < kTeams) {
    Signals& signals = shared().signals[threadIdx.x];
    init_barriers(signals.item_full, 1);
    init_barriers(signals.item_empty, 256);
    init_barriers(signals.stage_full, 1);
    init_barriers(signals.stage_empty, 8);
    publish_barriers();
  }
  __syncthreads();
  await_earlier_kernels();
  const int warp = warp_index();
  if (warp < 8 * kTeams) {
    grow_registers<112>();
    Consumer{p, warp / 8, warp / 4 % 2}.run();
  } else {
    shrink_registers<32>();
    if (warp < 9 * kTeams && elect_one()) produce(p, warp - 8 * kTeams);
  }
}
