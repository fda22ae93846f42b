// What the attention kernels are given, and which part of it one warpgroup works on.
//
// Macros: HEAD_SIZE; MASKED; DROPOUT; HOPPER; WINDOW.
#pragma once
#include "dropout.cuh"

#if HOPPER
#include "wgmma.cuh"
#endif

constexpr int kTile = 64;        // rows of a warpgroup, and of a streamed tile
constexpr int kPlanRows = 128;   // TILE_ROWS in sequences.py
constexpr int kHeadColumns = HEAD_SIZE <= 32 ? 32 : HEAD_SIZE <= 64 ? 64 : 128;

using Scores = float[kTile / 2];
using HeadSums = float[kHeadColumns / 2];

struct Heads {
  Element* data;
  int row_stride, head_stride;

  DEVICE Element* at(i64 row, int head) const { return data + row * row_stride + i64(head) * head_stride; }
};

enum Input { kQuery, kKey, kValue, kContext, kContextGradient };

struct Parameters {
#if HOPPER
  TensorMap maps[5];
#endif
  Heads inputs[5];  // forward writes the context
  Heads d_query, d_key, d_value;
  float2* statistics;        // [heads, query_rows]; see Softmax
  float* delta;              // [heads, query_rows]: sum(d_context * context) * keep rate
  const int4* tiles;         // of the side that the blocks own
  const int* other_offsets;  // of the side that they stream
  const float* mask;
  i64 mask_strides[4];
  Dropout dropout;
  int mask_rows, mask_columns;
  int sequences, heads, query_rows;
  float scale;
  float4* scratch;           // of attention_fused_gradient.cu
  int tile_count;
  // Of attention_positions.cuh.
  int window;                // a query sees keys up to this far away
  const int* origins;        // see Sequences; may be null
  const float* biases;       // these two are relative_bias.cu's
  const int* buckets;
  float* bias_partials;      // [tiles, bias_stride]
  const Element* turns;
  int span, bucket_count, bias_stride;
};

// The positions [x, y) of the other side's `length` that `rows` rows from `position` on need. They start on a
// tile. Gaps only take tokens further apart, so nothing else lies in the window.
DEVICE int2 reach_of(const Parameters& p, int position, int rows, int length) {
  if constexpr (!WINDOW) return {0, length};
  return {max(position - p.window, 0) / kTile * kTile, position + min(rows + p.window, length - position)};
}

// A block owns kTiles tiles of rows of one head of one sequence, and streams past the other side's.
template <int kTiles>
struct Work {
  static constexpr int kBlocksPerTile = kPlanRows / (kTiles * kTile);
  int sequence, head;
  int position;  // in the sequence, of the block's first row
  int row;       // the same, in the packed tensor
  int rows;      // how many exist from there on; the block has no work unless this is positive
  int other_position, other_row, other_rows;  // the same, of what it streams

  DEVICE explicit Work(const Parameters& p) {
    const int index = blockIdx.x / kBlocksPerTile;
    const int4 tile = p.tiles[index / p.heads];
    sequence = tile.x;
    head = index % p.heads;
    position = tile.y + blockIdx.x % kBlocksPerTile * kTiles * kTile;
    row = tile.z + position;
    rows = tile.w - position;
    other_row = p.other_offsets[sequence];
    other_rows = sequence < p.sequences ? p.other_offsets[sequence + 1] - other_row : 0;
    const int2 reach = reach_of(p, position, kTiles * kTile, other_rows);
    other_position = reach.x, other_row += reach.x, other_rows = reach.y - reach.x;
  }

  // The same from one of the later tiles on.
  DEVICE Work band(int index) const {
    Work later = *this;
    later.position += index * kTile, later.row += index * kTile, later.rows -= index * kTile;
    return later;
  }

  DEVICE int steps() const { return ceil_div(other_rows, kTile); }
  DEVICE int other_position_at(int step) const { return other_position + step * kTile; }
  DEVICE int other_tile_at(int step) const { return other_position / kTile + step; }
  DEVICE int other_end() const { return other_position + other_rows; }
};

// Where accumulator `index` of this thread lies: its row in the block, and its column.
DEVICE int row_of(int index) { return threadIdx.x / 32 * 16 + index / 2 % 2 * 8 + lane_index() / 4; }
DEVICE int column_of(int index) { return index / 4 * 8 + lane_index() % 4 * 2 + index % 2; }

// A probability is exponential(score, shift) * factor, and a row's statistics are (shift, factor).
//
// Half precision without a mask folds the scale and the factor into one FMA, and its shift is a base-2
// log-sum-exp. The other cases are kExact: the shift is the row's largest score, which survives masks
// of -1e38 and keeps float32's last digits.
struct Softmax {
  static constexpr bool kExact = MASKED || !kHalfPrecision;
  const Parameters& p;
  const float* mask;

  DEVICE Softmax(const Parameters& p, int sequence, int head)
      : p(p), mask(p.mask + sequence * p.mask_strides[0] + head * p.mask_strides[1]) {}

  DEVICE float score(float product, int query, int key) const {
    if constexpr (MASKED) {
      const i64 at = min(query, p.mask_rows - 1) * p.mask_strides[2] + min(key, p.mask_columns - 1) * p.mask_strides[3];
      return fmaf(product, p.scale, mask[at]);
    }
    return kExact ? __fmul_rn(product, p.scale) : product;
  }

  DEVICE float shift_for(float score) const { return kExact ? score : score * (p.scale * kLog2E); }
  static DEVICE float rescaling(float from, float to) { return fast_exp2((from - to) * (kExact ? kLog2E : 1.f)); }

  DEVICE float exponential(float score, float shift) const {
    return fast_exp2(kExact ? (score - shift) * kLog2E : fmaf(score, p.scale * kLog2E, -shift));
  }

  DEVICE float probability(float score, float shift, float factor) const {
    return kExact ? exponential(score, shift) * factor : exponential(score, shift);
  }

  static DEVICE float2 statistics(float shift, float sum) {
    if (sum == 0.f) return absent();
    return kExact ? float2{shift, 1.f / sum} : float2{shift + __log2f(sum), 1.f};
  }

  // The statistics of a row whose probabilities are all zero.
  static DEVICE float2 absent() { return {infinity(), 0.f}; }

  // Turns a tile of products with rows from `query` and columns from `key` into scores, and hides keys
  // from `keys` on.
  DEVICE void to_scores(Scores& products, int query, int key, int keys) const {
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) products[i] = score(products[i], query + row_of(i), key + column_of(i));
    if (key + kTile <= keys) return;
    const int remaining = keys - key - column_of(0);
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i)
      if (i / 4 * 8 + i % 2 >= remaining) products[i] = -infinity();
  }
};

// A tile of probabilities or score gradients, rounded to the dtype, as the left side of the next product.
struct Weights {
  static constexpr int kWords = kHalfPrecision ? kTile / 4 : kTile / 2;
  u32 words[kWords];

  DEVICE void set_pair(int pair, float low, float high) {
    if constexpr (kHalfPrecision) words[pair] = pack(low, high);
    else words[2 * pair] = __float_as_uint(low), words[2 * pair + 1] = __float_as_uint(high);
  }

  DEVICE void drop(u32 keep) {
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      words[i] &= kHalfPrecision ? AttentionDropout::pair_mask(keep, i) : -u32(AttentionDropout::keeps(keep, i));
  }
};

// Lane t of each four ends up with everyone's word t.
DEVICE void transpose_quad(u32 (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i & distance) continue;
      const u32 received = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + distance], distance);
      words[i] = upper ? received : words[i];
      words[i + distance] = upper ? words[i + distance] : received;
    }
  }
}

// Writes one of this thread's two rows, times `factor`. A null `target` discards it.
DEVICE void store_row(Element* target, const HeadSums& sums, int half, float factor) {
  if constexpr (kHalfPrecision) {
#pragma unroll
    for (int first = 0; first < kHeadColumns; first += 32) {
      Chunk chunk;
      u32 words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = first / 2 + 4 * j + 2 * half;
        words[j] = pack(sums[i] * factor, sums[i + 1] * factor);
      }
      transpose_quad(words);
#pragma unroll
      for (int j = 0; j < 4; ++j) chunk.words[j] = words[j];
      const int column = first + lane_index() % 4 * kChunk;
      store_chunk(target + column, target ? HEAD_SIZE - column : 0, chunk);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kHeadColumns / 2; ++i)
      if (i / 2 % 2 == half && target && column_of(i) < HEAD_SIZE) target[column_of(i)] = narrow(sums[i] * factor);
  }
}

template <int kTiles>
DEVICE void store_rows(const Heads& heads, const Work<kTiles>& work, const HeadSums& sums, float upper, float lower) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = row_of(2 * half);
    store_row(row < work.rows ? heads.at(work.row + row, work.head) : nullptr, sums, half, half ? lower : upper);
  }
}

template <int kBands = 1, int kTiles>
DEVICE void clear_rows(const Heads& heads, const Work<kTiles>& work) {
#pragma unroll
  for (int band = 0; band < kBands; ++band) store_rows(heads, work.band(band), HeadSums{}, 0.f, 0.f);
}

// Has `word` computed by now, under the product in flight, and not where it is first used.
DEVICE void settle(u32& word) { asm volatile("" : "+r"(word)::"memory"); }
