// Self-attention backward in one kernel, on Hopper: five products for each tile where the two-kernel form
// has seven, and one exponential and dropout draw where it has two.
//
// Persistent blocks take whole heads of whole sequences, longest first. A pass covers four key tiles, two for
// each consumer warpgroup, which keeps their dK and dV in registers and steps through the query tiles. The
// score gradients of a step meet in shared memory, where one warpgroup multiplies them into that tile's dQ.
// Between passes dQ waits in float32 scratch. One block does all of a head in a fixed order, so there are
// no atomics and the bits repeat.
//
// The producer warpgroup runs ahead: it starts the copies, sums delta and draws the dropout bits.
#include "device/attention_persistent.cuh"
#include "device/attention_positions.cuh"
#include "device/attention_transposed.cuh"

static_assert(!WINDOW && !BIAS, "those take the two kernels");

constexpr int kPassTiles = 4, kKeySlots = 6, kStages = 3;
constexpr int kNearSteps = 8;  // up to so many query tiles, a block reuses one scratch, for the L2 cache

struct Shared {
  Box keys[kKeySlots][2];           // K, V
  Box queries[kStages][2];          // Q, dO
  Box d_scores[2][kPassTiles];      // [key][query], for two steps in turn
  Box context;                      // O, for delta
  QueryFacts facts[kStages];
  KeepWords keep[kStages][kPassTiles];
  u64 keys_full[kKeySlots], keys_empty[kKeySlots];
  u64 stage_loaded[kStages], stage_full[kStages], stage_empty[kStages];
  u64 d_scores_full[2], d_scores_empty[2];
};
static_assert(sizeof(Shared) == 224 * 1024, "attention.py reserves this much");

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory); }

// Up to four key tiles of one head of one sequence.
struct Pass {
  int sequence, head, row, length;
  int first_tile;
  int first_slot;  // below 2 * kKeySlots, which gives the lap's parity too
  int first_scratch_tile;

  DEVICE int steps() const { return (length + kTile - 1) >> 6; }
  DEVICE int tiles() const { return min(kPassTiles, steps() - first_tile); }
  DEVICE bool is_last() const { return first_tile + kPassTiles >= steps(); }
  DEVICE u32 slot(int tile) const { return lapped(first_slot + tile) - slot_parity(tile) * kKeySlots; }
  DEVICE u32 slot_parity(int tile) const { return lapped(first_slot + tile) >= kKeySlots; }
  static DEVICE int lapped(int slot) { return slot < 2 * kKeySlots ? slot : slot - 2 * kKeySlots; }
};

template <class Visit>
DEVICE void for_each_pass(const Parameters& p, Visit visit) {
  Pass pass = {};
  for (u32 round = 0;; ++round) {
    const u32 index = dealt(round, blockIdx.x, gridDim.x);
    const u32 rank = index / p.heads;
    if (rank >= p.sequences) return;
    const int4 entry = __ldg(p.tiles + rank);
    pass.sequence = uniform(entry.x), pass.head = uniform(index - rank * p.heads);
    pass.row = uniform(entry.z), pass.length = uniform(entry.w);
    // Scratch has kNearSteps tiles for each block, then one for each head and query tile.
    const int far = pass.head * (p.query_rows / kTile + p.sequences) + pass.row / kTile + pass.sequence;
    pass.first_scratch_tile = pass.steps() <= kNearSteps ? blockIdx.x * kNearSteps : gridDim.x * kNearSteps + far;
    for (pass.first_tile = 0; pass.first_tile < pass.steps(); pass.first_tile += kPassTiles) {
      visit(pass);
      pass.first_slot = Pass::lapped(pass.first_slot + pass.tiles());
    }
  }
}

struct Producer {
  const Parameters& p;
  const int thread = threadIdx.x % 128;
  const bool leads = warp_index() % 4 == 0;
  Cursor<kStages> cursor;

  DEVICE void fetch(Box& box, Barrier done, Input input, const Pass& pass, int tile) const {
    p.maps[input].load_head(shared_address(&box), done, pass.head, pass.row + tile * kTile, pass.length - tile * kTile);
  }

  DEVICE void fetch_keys(const Pass& pass, int first, int end) const {
#pragma unroll 1
    for (int tile = first; leads && tile < min(end, pass.tiles()); ++tile) {
      const int slot = pass.slot(tile);
      const Barrier full = barrier(shared().keys_full[slot]);
      barrier(shared().keys_empty[slot]).wait(pass.slot_parity(tile) ^ 1);
      if (!elect_one()) continue;
      publish_to_async_proxy();  // gradients went out through the slot
      full.expect(2 * kBoxBytes);
      fetch(shared().keys[slot][0], full, kKey, pass, pass.first_tile + tile);
      fetch(shared().keys[slot][1], full, kValue, pass, pass.first_tile + tile);
    }
  }

  DEVICE void fetch_queries(const Pass& pass, int step) const {
    const Barrier loaded = barrier(shared().stage_loaded[cursor.stage]);
    loaded.expect((pass.first_tile == 0 ? 3 : 2) * kBoxBytes);
    if (pass.first_tile == 0) fetch(shared().context, loaded, kContext, pass, step);
    fetch(shared().queries[cursor.stage][1], loaded, kContextGradient, pass, step);
    fetch(shared().queries[cursor.stage][0], loaded, kQuery, pass, step);
    // This warpgroup will wait for the next two, so they start their way from memory now.
    const int next = (step + 1) * kTile;
    if (pass.first_tile > 0 || next >= pass.length) return;
    p.maps[kContext].prefetch_head(pass.head, pass.row + next, pass.length - next);
    p.maps[kContextGradient].prefetch_head(pass.head, pass.row + next, pass.length - next);
    p.maps[kQuery].prefetch_head(pass.head, pass.row + next, pass.length - next);
  }

  // Two threads share a query's sum.
  DEVICE float sum_delta() const {
    float sum = 0.f;
#pragma unroll 2
    for (int i = 0; i < 4; ++i) {
      const u32 at = swizzled(thread / 2, thread % 2 * 4 + i);
      sum += add_dot(0.f, load_whole_chunk(shared().context.bytes + at), load_whole_chunk(shared().queries[cursor.stage][1].bytes + at));
    }
    asm volatile("bar.sync 1, 128;" ::: "memory");  // before the next step's copy overwrites the context
    return sum_lanes<2>(sum) * p.dropout.keep_rate;
  }

  // Of a query's two threads, the even one supplies its shift and the odd one its delta, which the first
  // pass sums and leaves for the others.
  DEVICE void fill_stage(const Pass& pass, int step, const AttentionDropout& dropout) const {
    const int query = step * kTile + thread / 2;
    const bool exists = query < pass.length, odd = thread % 2;
    const i64 at = i64(pass.head) * p.query_rows + pass.row + query;
    float fact = odd ? 0.f : infinity();
    if (exists && (!odd || pass.first_tile > 0)) fact = *(odd ? p.delta + at : &p.statistics[at].x);
    barrier(shared().stage_empty[cursor.stage]).wait(cursor.parity ^ 1);
    if (leads && elect_one()) fetch_queries(pass, step);
#pragma unroll 1
    for (int tile = 0; DROPOUT && tile < pass.tiles(); ++tile)
      shared().keep[cursor.stage][tile].set(thread, dropout.draw(p.dropout, step * 4 + thread / 32, pass.first_tile + tile, lane_index()));
    barrier(shared().stage_loaded[cursor.stage]).wait(cursor.parity);
    if (pass.first_tile == 0) {
      const float delta = sum_delta();
      if (odd) fact = delta;
      if (odd && exists && !pass.is_last()) p.delta[at] = delta;
    }
    QueryFacts& facts = shared().facts[cursor.stage];
    if (odd) facts.set_delta(thread / 2, fact);
    else facts.set_statistics(thread / 2, {fact, 1.f});
    barrier(shared().stage_full[cursor.stage]).arrive();
  }

  DEVICE void run() {
    for_each_pass(p, [&](const Pass& pass) {
      const AttentionDropout dropout(p.dropout, pass.sequence, pass.head);
      fetch_keys(pass, 0, 2);
#pragma unroll 1
      for (int step = 0; step < pass.steps(); ++step, cursor.advance()) {
        fill_stage(pass, step, dropout);
        // These two slots are the last pass's until it ends, so the first step must not wait for them.
        if (step == 0) fetch_keys(pass, 2, kPassTiles);
      }
    });
  }
};

struct Consumer {
  const Parameters& p;
  const int group = warp_index() / 4;
  Cursor<kStages> cursor;
  u32 turn = 0;  // counts every step that this block has made

  struct Sums {
    HeadSums d_key, d_value;
  };

  static DEVICE void release(u64& empty) {
    __syncwarp();
    if (lane_index() == 0) barrier(empty).arrive();
  }

  DEVICE void await_free_d_scores() const { barrier(shared().d_scores_empty[turn % 2]).wait(turn / 2 % 2 ^ 1); }

  template <bool kFirstOfStep>
  DEVICE void work_on_tile(const Pass& pass, int step, int tile, u32 keys, Sums& sums) const {
    const u32 queries = shared_address(shared().queries[cursor.stage]);
    const QueryFacts& facts = shared().facts[cursor.stage];
    Scores scores, d_probabilities;
    if (step == 0) barrier(shared().keys_full[pass.slot(tile)]).wait(pass.slot_parity(tile));
    start_product<HEAD_SIZE>(scores, keys, queries);
    start_product<HEAD_SIZE>(d_probabilities, keys + kBoxBytes, queries + kBoxBytes);
    const u32 keep = DROPOUT ? shared().keep[cursor.stage][tile].gather() : 0;
    const Shifts shifts(facts);
    if (kFirstOfStep) await_free_d_scores();
    finish_products<1>(scores);
    to_probabilities(scores, Softmax(p, 0, 0), facts, shifts, 0, 0);
    finish_products<0>(d_probabilities);

    Weights kept, d_scores;
    to_gradients(kept, d_scores, scores, d_probabilities, facts, keep);
    // A key past the end is zero, but its probability may have overflowed, and dQ sums over the keys.
    const int remaining = pass.length - (pass.first_tile + tile) * kTile;
    if (remaining < kTile) {
      const int rows_left = remaining - own_row();
#pragma unroll
      for (int i = 0; i < Weights::kWords; ++i)
        if (i % 2 * 8 >= rows_left) d_scores.words[i] = 0;
    }
    start_product(sums.d_value, kept.words, queries + kBoxBytes);
    start_product(sums.d_key, d_scores.words, queries);
    const u32 first = shared_address(&shared().d_scores[turn % 2][tile]) + swizzled(threadIdx.x / 32 % 4 * 16 + lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int j = 0; j < 4; ++j) store_matrices(first ^ j * 32, d_scores.words + 4 * j);
    finish_products<0>(sums.d_key, sums.d_value);
  }

  // Writes a warpgroup's 64 rows, which are tile `tile` of the sequence.
  static DEVICE void store_tile(const Heads& heads, const Pass& pass, int tile, const HeadSums& sums, float factor) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int position = tile * kTile + own_row() + 8 * half;
      store_row(position < pass.length ? heads.at(pass.row + position, pass.head) : nullptr, sums, half, factor);
    }
  }

  // The dQ of query tile `step`, from the score gradients of the turn before this one.
  DEVICE void sum_query_gradient(const Pass& pass, int step) const {
    const u32 last = turn - 1;
    HeadSums d_query;
    barrier(shared().d_scores_full[last % 2]).wait(last / 2 % 2);
    float4* scratch = p.scratch + u64(u32(pass.first_scratch_tile + step)) * (kTile * kTile / 4) + threadIdx.x % 128;
    float4 earlier[kHeadColumns / 8];
#pragma unroll
    for (int i = 0; i < kHeadColumns / 8; ++i) earlier[i] = pass.first_tile > 0 ? scratch[128 * i] : float4{};

    int tile = 0, slot = pass.slot(0);
#pragma unroll 1
    do {
      const Operand<false> a(shared_address(&shared().d_scores[last % 2][tile])), b(shared_address(shared().keys[slot]));
      wgmma_begin();
#pragma unroll
      for (int k = 0; k < 4; ++k) wgmma(d_query, a, b, k, tile > 0 || k > 0);
      wgmma_commit();
      slot = slot + 1 < kKeySlots ? slot + 1 : 0;
    } while (++tile < pass.tiles());
    finish_products<0>(d_query);
    release(shared().d_scores_empty[last % 2]);

    HeadSums total;
#pragma unroll
    for (int i = 0; i < kHeadColumns / 2; ++i) total[i] = d_query[i] + (&earlier[i / 4].x)[i % 4];
    if (pass.is_last()) {
      if (ROTARY) turn_back(p, total, pass.row + step * kTile + own_row());
      return store_tile(p.d_query, pass, step, total, p.scale * p.dropout.scale);
    }
#pragma unroll
    for (int i = 0; i < kHeadColumns / 8; ++i) scratch[128 * i] = {total[4 * i], total[4 * i + 1], total[4 * i + 2], total[4 * i + 3]};
  }

  DEVICE void run_pass(const Pass& pass) {
    const int near = group, far = group + 2;
    const u32 near_keys = shared_address(shared().keys[pass.slot(near)]), far_keys = shared_address(shared().keys[pass.slot(far)]);
    Sums sums[2] = {};
    finish_products<0>(sums[0].d_key, sums[0].d_value, sums[1].d_key, sums[1].d_value);  // zeroed here, and not under a product
    for (int step = 0;; ++step, ++turn, cursor.advance()) {
      if (step < pass.steps()) {
        barrier(shared().stage_full[cursor.stage]).wait(cursor.parity);
        if (near < pass.tiles()) work_on_tile<true>(pass, step, near, near_keys, sums[0]);
        else await_free_d_scores();
      }
      // A step's dQ comes half a step late, when both warpgroups have long finished its score gradients.
      // They take turns at it, unless the second has a tile fewer.
      if (step > 0 && group == (pass.tiles() % 2 ? 1 : turn % 2)) sum_query_gradient(pass, step - 1);
      if (step == pass.steps()) break;
      if (far < pass.tiles()) work_on_tile<false>(pass, step, far, far_keys, sums[1]);
      publish_to_async_proxy();
      barrier(shared().d_scores_full[turn % 2]).arrive();
      barrier(shared().stage_empty[cursor.stage]).arrive();
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int own = group + 2 * i, position = (pass.first_tile + own) * kTile;
      if (own < pass.tiles()) {
        Box& values = shared().keys[pass.slot(own)][1];  // which no other warpgroup reads
        const auto store = [&](const Heads& heads, const HeadSums& sums, float factor) {
          store_through(values, heads.at(pass.row + position, pass.head), heads.row_stride, pass.length - position, sums, {factor, factor});
        };
        if (ROTARY) turn_back(p, sums[i].d_key, pass.row + position + own_row());
        store(p.d_key, sums[i].d_key, p.scale * p.dropout.scale);
        store(p.d_value, sums[i].d_value, p.dropout.scale);
      }
#pragma unroll 1
      for (int tile = 2 * i; tile < min(2 * i + 2, pass.tiles()); ++tile) {
        // Waiting first keeps a warpgroup from freeing a slot twice before the other has freed it once.
        barrier(shared().keys_full[pass.slot(tile)]).wait(pass.slot_parity(tile));
        barrier(shared().keys_empty[pass.slot(tile)]).arrive();
      }
    }
  }

  DEVICE void clear_spare_rows() const {
    for (i64 row = p.other_offsets[p.sequences] + blockIdx.x * 8 + threadIdx.x / 32; row < p.query_rows; row += gridDim.x * 8) {
#pragma unroll 1
      for (int column = lane_index() * kChunk; column < p.heads * HEAD_SIZE; column += 32 * kChunk) {
        store_whole_chunk(p.d_query.at(row, column / HEAD_SIZE) + column % HEAD_SIZE, {});
        store_whole_chunk(p.d_key.at(row, column / HEAD_SIZE) + column % HEAD_SIZE, {});
        store_whole_chunk(p.d_value.at(row, column / HEAD_SIZE) + column % HEAD_SIZE, {});
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(384, 1) attention_fused_gradient(const __grid_constant__ Parameters p) {
  if (threadIdx.x == 0) {
    init_barriers(shared().keys_full, 1);
    init_barriers(shared().keys_empty, 256);
    init_barriers(shared().stage_loaded, 1);
    init_barriers(shared().stage_full, 128);
    init_barriers(shared().stage_empty, 256);
    init_barriers(shared().d_scores_full, 256);
    init_barriers(shared().d_scores_empty, 4);
    publish_barriers();
  }
  __syncthreads();
  await_earlier_kernels();
  if (warp_index() < 8) {
    grow_registers<232>();
    Consumer consumer{p};
    consumer.clear_spare_rows();
    for_each_pass(p, [&](const Pass& pass) { consumer.run_pass(pass); });
  } else {
    shrink_registers<40>();
    Producer{p}.run();
  }
}
