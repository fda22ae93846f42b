// Dropout-add-LayerNorm, forward and backward. A team of ROW_WARPS warps holds one row in registers.
//
// Macros: WIDTH; ROW_WARPS; THREADS, which is one team if that has several warps; BIAS, whether forward adds
// one; SKIP, whether backward adds the gradient of a path around the norm; FLOAT8, whether the result that
// a product reads next is written in FP8 too.
#include "device/block.cuh"
#include "device/dropout.cuh"
#include "device/float8.cuh"

constexpr int kTeam = 32 * ROW_WARPS, kTeams = THREADS / kTeam;
constexpr int kChunks = ceil_div(WIDTH, kTeam * kChunk);
static_assert(ROW_WARPS == 1 || kTeams == 1, "a team of several warps synchronises as a block");

DEVICE int column_of(int chunk) { return (chunk * kTeam + threadIdx.x % kTeam) * kChunk; }
DEVICE int remaining_at(int chunk) { return (chunk + 1) * kTeam * kChunk <= WIDTH ? kChunk : WIDTH - column_of(chunk); }

DEVICE Chunk load_own(const Element* matrix, i64 row, int chunk) {
  return load_chunk(matrix + row * WIDTH + column_of(chunk), remaining_at(chunk));
}

DEVICE void store_own(Element* matrix, i64 row, int chunk, const Chunk& values) {
  store_chunk(matrix + row * WIDTH + column_of(chunk), remaining_at(chunk), values);
}

DEVICE void clear_row(Element* matrix, i64 row) {
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk)
    if (matrix) store_own(matrix, row, chunk, Chunk{});
}

DEVICE ChunkDropout<kChunks> draw_row(const Dropout& dropout, u64 key, int2 place) {
  return {dropout, key, [&](int call) { return int3{column_of(ChunkDropout<kChunks>::drawn_chunk(call)), place.y, place.x}; }};
}

DEVICE float row_mean(float sum) {
  sum = sum_lanes(sum);
  if constexpr (ROW_WARPS > 1) {
    __shared__ float shares[ROW_WARPS];
    __syncthreads();
    if (lane_index() == 0) shares[threadIdx.x / 32] = sum;
    __syncthreads();
    sum = 0.f;
#pragma unroll
    for (int warp = 0; warp < ROW_WARPS; ++warp) sum += shares[warp];
  }
  return sum / WIDTH;  // a true division, so that a constant row's mean is exact
}

template <class Combine>
DEVICE float across_row(float value, Combine combine) {
  return ROW_WARPS > 1 ? across_block<THREADS>(value, combine) : across_warp(value, combine);
}

// The team writes its row with the scale of the largest element. It starts from the rounded values, so that
// it gives the same bits inside a norm as alone.
DEVICE void store_float8_row(const Float8Rows& rows, i64 row, const Floats (&exact)[kChunks]) {
  if constexpr (!FLOAT8) return;
  Floats values[kChunks];
  float largest = 0.f, squares = 0.f;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    values[chunk] = widen(remaining_at(chunk) > 0 ? narrow(exact[chunk]) : Chunk{});
#pragma unroll
    for (int i = 0; i < kChunk; ++i) largest = fmaxf(largest, fabsf(values[chunk][i])), squares = fmaf(values[chunk][i], values[chunk][i], squares);
  }
  const float scale = scale_for(across_row(largest, [](float a, float b) { return fmaxf(a, b); }));
  squares = across_row(squares, [](float a, float b) { return a + b; });
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) store_float8(rows.values + row * WIDTH + column_of(chunk), remaining_at(chunk), values[chunk], scale);
  if (threadIdx.x % kTeam == 0) rows.scales[row] = {scale, sqrtf(squares)};
}

struct ForwardParameters {
  const Element *x, *residual, *gain, *bias;
  const int* real_rows;  // null: all
  Element *out, *summed;
  float2* statistics;
  Dropout dropout;
  int rows;
  float eps;
  Float8Rows float8;
};

#if FLOAT8
// For the rows that no norm has written: a first layer's input.
extern "C" __global__ void __launch_bounds__(THREADS) round_rows(const __grid_constant__ ForwardParameters p) {
  await_earlier_kernels();
  const int row = blockIdx.x * kTeams + threadIdx.x / kTeam;
  if (row >= p.rows) return;
  Floats values[kChunks];
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) values[chunk] = widen(load_own(p.x, row, chunk));
  store_float8_row(p.float8, row, values);
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) norm_forward(const __grid_constant__ ForwardParameters p) {
  await_earlier_kernels();
  // From the last row up: the product before has left those in the L2 cache, and the next begins with the first.
  const int row = (gridDim.x - 1 - blockIdx.x) * kTeams + threadIdx.x / kTeam;
  if (row >= p.rows) return;
  Chunk x[kChunks], residual[kChunks] = {};
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    x[chunk] = load_own(p.x, row, chunk);
    if (p.residual) residual[chunk] = load_own(p.residual, row, chunk);
  }
  if (p.real_rows && row >= *p.real_rows) {
    clear_row(p.out, row);
    clear_row(p.summed, row);
    store_float8_row(p.float8, row, {});
    if (threadIdx.x % kTeam == 0) p.statistics[row] = {};
    return;
  }

  if (p.dropout.threshold) {
    const auto dropout = draw_row(p.dropout, p.dropout.load_key(), p.dropout.locate(row));
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Floats values = widen(x[chunk]);
      Floats sums = widen(residual[chunk]);
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        if (dropout.keeps(chunk, i)) sums[i] = fmaf(values[i], p.dropout.scale, sums[i]);
      store_own(p.summed, row, chunk, x[chunk] = narrow(sums));
    }
  } else if (p.residual) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) store_own(p.summed, row, chunk, x[chunk] = add(x[chunk], residual[chunk]));
  }

  // Two passes, because the mean of squares loses a small spread around a large mean.
  Floats values[kChunks];
  float sum = 0.f, squares = 0.f;
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    values[chunk] = widen(x[chunk]);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum += values[chunk][i];
  }
  const float mean = row_mean(sum);
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      values[chunk][i] -= mean;
      if (i < remaining_at(chunk)) squares = fmaf(values[chunk][i], values[chunk][i], squares);
    }
  }
  const float inverse = 1.f / sqrtf(row_mean(squares) + p.eps);
  if (threadIdx.x % kTeam == 0) p.statistics[row] = {mean, inverse};
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    const Floats gain = widen(load_own(p.gain, 0, chunk)), bias = widen(BIAS ? load_own(p.bias, 0, chunk) : Chunk{});
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[chunk][i] = fmaf(values[chunk][i] * inverse, gain[i], bias[i]);
    store_own(p.out, row, chunk, narrow(values[chunk]));
  }
  store_float8_row(p.float8, row, values);
}

struct BackwardParameters {
  const Element *d_out, *summed, *gain;
  const float2* statistics;
  const int* real_rows;
  Element *d_summed, *d_x;
  float *gain_partials, *bias_partials;  // [blocks, stride]
  Dropout dropout;
  int rows, stride;
  const Element* d_skip;
  Float8Rows float8;
};

struct BackwardRow {
  Chunk d_out[kChunks], summed[kChunks], d_skip[kChunks];
  float2 statistics;
  int2 place;

  DEVICE void load(const BackwardParameters& p, int row) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      d_out[chunk] = load_own(p.d_out, row, chunk);
      summed[chunk] = load_own(p.summed, row, chunk);
      if constexpr (SKIP) d_skip[chunk] = load_own(p.d_skip, row, chunk);
    }
    statistics = p.statistics[row];
    place = p.dropout.locate(row);
  }
};

// Adds the teams' sums, in order, and writes this block's row of `partials`.
DEVICE void store_partials(float* partials, const Floats (&sums)[kChunks]) {
  __shared__ float shares[kTeams][kTeam * kChunk];
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kChunk; ++i) shares[threadIdx.x / kTeam][column_of(0) + i] = sums[chunk][i];
    __syncthreads();
    for (int own = threadIdx.x; own < min(kTeam * kChunk, WIDTH - chunk * kTeam * kChunk); own += THREADS) {
      float sum = 0.f;
#pragma unroll
      for (int team = 0; team < kTeams; ++team) sum += shares[team][own];
      partials[chunk * kTeam * kChunk + own] = sum;
    }
  }
}

// Persistent: each team strides over the rows, and fetches the next while it works on one.
extern "C" __global__ void __launch_bounds__(THREADS, 1) norm_backward(const __grid_constant__ BackwardParameters p) {
  await_earlier_kernels();
  const int real_rows = p.real_rows ? *p.real_rows : p.rows;
  const i64 stride = gridDim.x * kTeams;
  const u64 key = p.dropout.load_key();
  Floats d_gain[kChunks] = {}, d_bias[kChunks] = {};

  i64 row = blockIdx.x * kTeams + threadIdx.x / kTeam;
  BackwardRow next;
  if (row < real_rows) next.load(p, row);
  for (; row < real_rows; row += stride) {
    Floats normalized[kChunks], scaled[kChunks];
    const float mean = next.statistics.x, inverse = next.statistics.y;
    const int2 place = next.place;
    float sum = 0.f, along = 0.f;
    Chunk d_skip[kChunks];
#pragma unroll
    for (int chunk = 0; SKIP && chunk < kChunks; ++chunk) d_skip[chunk] = next.d_skip[chunk];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Floats d_out = widen(next.d_out[chunk]), summed = widen(next.summed[chunk]);
      const Floats gain = widen(load_own(p.gain, 0, chunk));
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        normalized[chunk][i] = (summed[i] - mean) * inverse;
        scaled[chunk][i] = d_out[i] * gain[i];
        d_gain[chunk][i] = fmaf(d_out[i], normalized[chunk][i], d_gain[chunk][i]);
        d_bias[chunk][i] += d_out[i];
        sum += scaled[chunk][i];
        along = fmaf(scaled[chunk][i], normalized[chunk][i], along);
      }
    }
    if (row + stride < real_rows) next.load(p, row + stride);
    const float offset = row_mean(sum) * inverse, tilt = row_mean(along) * inverse;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) scaled[chunk][i] = fmaf(-tilt, normalized[chunk][i], fmaf(scaled[chunk][i], inverse, -offset));
      if constexpr (SKIP) {
        const Floats around = widen(d_skip[chunk]);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) scaled[chunk][i] += around[i];
      }
      store_own(p.d_summed, row, chunk, narrow(scaled[chunk]));
    }
    if (p.d_x) {
      const auto dropout = draw_row(p.dropout, key, place);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) scaled[chunk][i] = dropout.keeps(chunk, i) ? scaled[chunk][i] * p.dropout.scale : 0.f;
        store_own(p.d_x, row, chunk, narrow(scaled[chunk]));
      }
    }
    store_float8_row(p.float8, row, scaled);
  }
  for (; row < p.rows; row += stride) {
    clear_row(p.d_summed, row);
    clear_row(p.d_x, row);
    store_float8_row(p.float8, row, {});
  }
  store_partials(p.gain_partials + i64(blockIdx.x) * p.stride, d_gain);
  store_partials(p.bias_partials + i64(blockIdx.x) * p.stride, d_bias);
}
