// Token ids, embedding lookups and their gradients. See ops/embedding.py.
#include "device/mask_index.cuh"

constexpr int kTables = 4;       // words, token types, positions and task types
constexpr int kThreads = 128;    // of the kernels that have a warp for each row
constexpr int kGroupRows = 64;

DEVICE i64 own_row() { return i64(blockIdx.x) * (kThreads / 32) + threadIdx.x / 32; }

struct Ids {
  const void* data;  // null: the default
  i64 batch_stride, token_stride;
  int dtype, table_rows;

  DEVICE i64 at(int sequence, int token, i64 otherwise) const {
    if (!data) return otherwise;
    const i64 index = sequence * batch_stride + token * token_stride;
    return dtype == kInt64 ? static_cast<const i64*>(data)[index] : static_cast<const int*>(data)[index];
  }
  DEVICE int checked(i64 id) const { return id >= 0 && id < table_rows ? int(id) : -1; }
};

struct TokenParameters {
  MaskParameters mask;
  Ids words, types, positions;
  int4* lookups;    // packed
  int count_after;  // -1: positions are column numbers
};

// RoBERTa's positions: a running count, within a sequence, of the words that are not padding.
struct WordCounter {
  const TokenParameters& p;
  int before = 0;  // of the sequence that the last 32 entries ended in

  DEVICE WordCounter(const TokenParameters& p, const Run& run) : p(p) {
    if (!is_needed() || run.first == run.end) return;
    for (int token = lane_index(); token < run.first % p.mask.length; token += 32)
      before += p.words.at(run.first / p.mask.length, token, 0) != p.count_after;
    before = __reduce_add_sync(kAllLanes, before);
  }

  DEVICE bool is_needed() const { return !p.positions.data && p.count_after >= 0; }

  // The warp calls this for its next 32 entries.
  DEVICE int position_of(i64 word, int token) {
    const int lane = lane_index();
    const u32 own_sequence = (kAllLanes >> (31 - lane)) & (kAllLanes << max(lane - token, 0));
    const int count = (token > lane ? before : 0) + __popc(__ballot_sync(kAllLanes, word != p.count_after) & own_sequence);
    before = __shfl_sync(kAllLanes, count, 31);
    return p.count_after + (word != p.count_after) * count;
  }
};

extern "C" __global__ void __launch_bounds__(kWarps * 32) index_tokens(const __grid_constant__ TokenParameters p) {
  __shared__ int totals[2];  // of bad tokens, and of sequences that start with padding
  await_earlier_kernels();
  if (threadIdx.x < 2) totals[threadIdx.x] = 0;
  const int kept = index_entries(p.mask);
  for (int row = kept + threadIdx.x; row < p.mask.rows; row += kWarps * 32) p.lookups[row] = {};

  struct Entry { i64 word, type, position; int token, row; };
  const auto load = [&](u32 entry) {
    const int sequence = entry / p.mask.length, token = entry % p.mask.length;
    return Entry{p.words.at(sequence, token, 0), p.types.at(sequence, token, 0), p.positions.at(sequence, token, token), token, p.mask.to_padded[entry]};
  };
  const Run run = Run::of_warp(p.mask);
  WordCounter counter(p, run);
  int bad = 0, left_padded = 0;
  run.for_each(load, [&](int entry, Entry given) {
    if (counter.is_needed()) given.position = counter.position_of(given.word, given.token);
    if (entry >= run.end) return;
    const int4 lookup = {p.words.checked(given.word), p.types.checked(given.type), p.positions.checked(given.position), 0};
    if (u32(given.row) < u32(p.mask.rows)) p.lookups[given.row] = lookup;
    bad += (lookup.x | lookup.y | lookup.z) < 0;
    left_padded += given.token == 0 && given.row < 0;
  });
  if (bad) atomicAdd(totals, bad);
  if (left_padded) atomicAdd(totals + 1, left_padded);
  __syncthreads();
  if (threadIdx.x < 2) p.mask.counts[4 + threadIdx.x] = totals[threadIdx.x];
}

struct EmbedParameters {
  const int4* lookups;
  const Element* tables[kTables];  // null: the model has none
  Element* out;
  int table_rows[kTables];
  int rows, width;
};

extern "C" __global__ void __launch_bounds__(kThreads) embed(const __grid_constant__ EmbedParameters p) {
  await_earlier_kernels();
  const i64 row = own_row();
  if (row >= p.rows) return;
  const int4 lookup = p.lookups[row];
  const int ids[kTables] = {lookup.x, lookup.y, lookup.z, lookup.w};
#pragma unroll 2
  for (int column = lane_index() * kChunk; column < p.width; column += 32 * kChunk) {
    Floats sums = {};
#pragma unroll
    for (int table = 0; table < kTables; ++table) {
      const bool inside = u32(ids[table]) < u32(p.table_rows[table]);
      const Floats values = widen(load_chunk(p.tables[table] + i64(ids[table]) * p.width + column, inside ? p.width - column : 0));
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sums[i] += inside || !p.tables[table] ? values[i] : __int_as_float(0x7fc00000);
    }
    store_chunk(p.out + row * p.width + column, p.width - column, narrow(sums));
  }
}

// Rows are summed by id in two steps, in order and without atomics. First each group of kGroupRows rows adds
// those of one id into the place of the first of them, its leader. Then each row of the result adds its leaders.
struct SumParameters {
  const Element* x;
  const int* ids;
  float* partials;  // [rows, width in whole chunks], of which only the leaders' rows are written
  int* leaders;     // [rows]: a leader's id, and -1 for any other row
  void* out;
  i64 id_stride;
  int rows, width, count, out_dtype;
  int skipped;      // -1: none

  DEVICE float* partial(i64 row, int column) const { return partials + row * (ceil_div(width, kChunk) * kChunk) + column; }
};

constexpr int kLaneChunks = 4, kWarpColumns = 32 * kChunk * kLaneChunks;

// A chunk of partial sums, or zeros unless `remaining` is positive.
DEVICE Floats load_floats(const float* source, int remaining) {
  Floats x = {};
#pragma unroll
  for (int i = 0; i < kChunk; i += 4)
    asm volatile("{.reg .pred p; setp.gt.s32 p, %5, 0; @p ld.global.v4.f32 {%0, %1, %2, %3}, [%4];}"
                 : "+f"(x[i]), "+f"(x[i + 1]), "+f"(x[i + 2]), "+f"(x[i + 3]) : "l"(source + i), "r"(remaining));
  return x;
}

DEVICE Floats widen(const Floats& x) { return x; }

DEVICE void store_floats(float* target, const Floats& x) {
#pragma unroll
  for (int i = 0; i < kChunk; i += 4) reinterpret_cast<float4*>(target)[i / 4] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
}

// A warp adds the rows in [first, end) whose id is `id`, in order. load(row, column, remaining) gives a chunk,
// and store(column, sums) takes one. Each sum waits for its rows in turn, so kTogether of them are loaded at once.
template <int kTogether, class Load, class Store>
DEVICE void sum_matches(int width, const int* ids, i64 id_stride, int first, int end, int id, Load load, Store store) {
  constexpr int kAhead = 8;
  for (int left = lane_index() * kChunk; left - lane_index() * kChunk < width; left += kWarpColumns) {
    Floats sums[kLaneChunks] = {};
    const auto add_rows = [&](int top, u32 matches) {
#pragma unroll 1
      while (matches) {
        decltype(load(0, 0, 0)) chunks[kTogether][kLaneChunks];
#pragma unroll
        for (int i = 0; i < kTogether; ++i, matches &= matches - 1) {
#pragma unroll
          for (int j = 0, column = left; j < kLaneChunks; ++j, column += 32 * kChunk)
            chunks[i][j] = load(top + __ffs(matches) - 1, column, matches ? width - column : 0);
        }
#pragma unroll
        for (int i = 0; i < kTogether * kLaneChunks; ++i) {
          const Floats values = widen(chunks[i / kLaneChunks][i % kLaneChunks]);
#pragma unroll
          for (int e = 0; e < kChunk; ++e) sums[i % kLaneChunks][e] += values[e];
        }
      }
    };
    for (int top = first; top < end; top += 32 * kAhead) {
      u32 own = 0;  // bit i: this lane's row of the i-th 32
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int row = top + 32 * i + lane_index();
        own |= (ids[min(row, end - 1) * id_stride] == id && row < end) << i;
      }
#pragma unroll 1
      for (u32 runs = __reduce_or_sync(kAllLanes, own); runs; runs &= runs - 1) {
        const int i = __ffs(runs) - 1;
        add_rows(top + 32 * i, __ballot_sync(kAllLanes, own >> i & 1));
      }
    }
#pragma unroll
    for (int j = 0, column = left; j < kLaneChunks; ++j, column += 32 * kChunk)
      if (column < width) store(column, sums[j]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 4) sum_groups(const __grid_constant__ SumParameters p) {
  await_earlier_kernels();
  if (own_row() >= p.rows) return;
  const int row = own_row(), id = p.ids[row * p.id_stride], first = row / kGroupRows * kGroupRows;
  bool follows = id == p.skipped || id < 0;
  for (int other = first + lane_index(); other < row; other += 32) follows |= p.ids[other * p.id_stride] == id;
  follows = __any_sync(kAllLanes, follows);
  if (lane_index() == 0) p.leaders[row] = follows ? -1 : id;
  if (follows) return;
  sum_matches<kHalfPrecision ? 4 : 2>(
      p.width, p.ids, p.id_stride, row, min(first + kGroupRows, p.rows), id,
      [&](i64 source, int column, int remaining) { return load_chunk(p.x + source * p.width + column, remaining); },
      [&](int column, const Floats& sums) { store_floats(p.partial(row, column), sums); });
}

extern "C" __global__ void __launch_bounds__(kThreads) sum_leaders(const __grid_constant__ SumParameters p) {
  await_earlier_kernels();
  const i64 id = own_row();
  if (id >= p.count) return;
  const auto store = [&](int column, const Floats& sums) {
    const i64 at = id * p.width + column;
    if (kAligned && p.out_dtype == kFloat32) return store_floats(static_cast<float*>(p.out) + at, sums);
    if (kAligned && p.out_dtype == DTYPE) return store_whole_chunk(static_cast<Element*>(p.out) + at, narrow(sums));
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      if (column + i < p.width) store_any(p.out, at + i, p.out_dtype, sums[i]);
  };
  sum_matches<2>(p.width, p.leaders, 1, 0, p.rows, id,
                 [&](int row, int column, int remaining) { return load_floats(p.partial(row, column), remaining); }, store);
}
