// What cuBLASLt's products need beside them. Every row is whole chunks.
#include "device/numeric.cuh"

struct Parameters {
  const Element* source;
  void* out;
  int rows, columns;
};

constexpr int kWarps = 8, kThreads = 32 * kWarps, kTile = 64, kSummedRows = 128;

// A block for each 64 x 64 tile.
extern "C" __global__ void __launch_bounds__(kThreads) transpose(const __grid_constant__ Parameters p) {
  __shared__ Element tile[kTile][kTile + 4 / sizeof(Element)];  // An odd count of words spreads a column over the banks.
  constexpr int kAcross = kTile / kChunk, kChunks = kTile * kAcross;
  const int across = ceil_div(p.columns, kTile), top = blockIdx.x / across * kTile, left = blockIdx.x % across * kTile;
#pragma unroll
  for (int i = threadIdx.x; i < kChunks; i += kThreads) {
    const int row = i / kAcross, column = i % kAcross * kChunk;
    const Chunk chunk = load_chunk(p.source + i64(top + row) * p.columns + left + column, min(p.rows - top - row, p.columns - left - column));
#pragma unroll
    for (int j = 0; j < Chunk::kWords; ++j) reinterpret_cast<u32*>(&tile[row][column])[j] = chunk.words[j];
  }
  __syncthreads();
#pragma unroll
  for (int i = threadIdx.x; i < kChunks; i += kThreads) {
    const int column = i / kAcross, row = i % kAcross * kChunk;
    Floats values;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[j] = widen(tile[row + j][column]);
    Element* const target = static_cast<Element*>(p.out) + i64(left + column) * p.rows + top + row;
    store_chunk(target, min(p.rows - top - row, p.columns - left - column), narrow(values));
  }
}

// `out` is float32, with a row of partial sums for each 128 rows. A block takes 256 columns of those.
extern "C" __global__ void __launch_bounds__(kThreads) sum_columns(const __grid_constant__ Parameters p) {
  __shared__ float shares[kWarps][kThreads];
  const int across = ceil_div(p.columns, kThreads), run = blockIdx.x / across, left = blockIdx.x % across * kThreads;
  const int warp = threadIdx.x / 32, column = left + lane_index() * kChunk;
  constexpr int kInFlight = 8;
  Floats sums = {};
  for (int first = run * kSummedRows + warp; first < (run + 1) * kSummedRows; first += kInFlight * kWarps) {
    Chunk chunks[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = first + i * kWarps;
      chunks[i] = load_chunk(p.source + i64(row) * p.columns + column, min(p.rows - row, p.columns - column));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Floats values = widen(chunks[i]);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) sums[j] += values[j];
    }
  }
#pragma unroll
  for (int j = 0; j < kChunk; ++j) shares[warp][lane_index() * kChunk + j] = sums[j];
  __syncthreads();
  float sum = 0.f;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) sum += shares[other][threadIdx.x];
  if (left + threadIdx.x < p.columns) static_cast<float*>(p.out)[i64(run) * p.columns + left + threadIdx.x] = sum;
}
