// The table of rotary positions, and turning heads in place where no other kernel can do it on its way.
#include "device/rotary.cuh"

constexpr int kThreads = 256, kRowsEach = 8;

struct TurnsParameters {
  const int2* coordinates;
  const int* origins;  // null: rows are neighbours
  Element* turns;
  int rows, pairs;
  float frequencies[64];
};

// A thread takes one pair of a head in several rows.
extern "C" __global__ void __launch_bounds__(kThreads) make_turns(const __grid_constant__ TurnsParameters p) {
  const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x, first = index / p.pairs * kRowsEach;
  const int pair = index % p.pairs;
  const float frequency = p.frequencies[pair];
  await_earlier_kernels();
  int positions[kRowsEach];
#pragma unroll
  for (int i = 0; i < kRowsEach; ++i) {
    const int row = min(first + i, i64(p.rows - 1)), rank = p.coordinates[row].y;
    positions[i] = p.origins ? p.origins[row] - p.origins[row - rank] : rank;
  }
#pragma unroll
  for (int i = 0; i < kRowsEach; ++i) {
    if (first + i >= p.rows) return;
    // Whole turns come off in float64, which leaves the float32 angle exact and spares sincosf its slow path.
    const double turns = double(__fmul_rn(positions[i], frequency)) * 0.15915494309189535;
    float sine, cosine;
    sincospif(float(2 * (turns - rint(turns))), &sine, &cosine);
    const i64 at = (first + i) * 2 * p.pairs + pair;
    store_any(p.turns, at, kHalfPrecision ? kFloat16 : kFloat32, cosine);
    store_any(p.turns, at + p.pairs, kHalfPrecision ? kFloat16 : kFloat32, sine);
  }
}

struct RotateParameters {
  Element* data;
  const Element* turns;
  int rows, heads, pairs, row_stride, head_stride;
  float direction;  // -1 turns back
};

// A thread takes a chunk of a head's first half, and the same of its second.
extern "C" __global__ void __launch_bounds__(kThreads) rotate(const __grid_constant__ RotateParameters p) {
  await_earlier_kernels();
  const u32 chunks = ceil_div(p.pairs, kChunk), across = chunks * p.heads;
  const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x, row = index / across;
  if (row >= p.rows) return;
  const u32 along = index - row * across;
  const int column = along % chunks * kChunk, remaining = p.pairs - column;
  Element* first = p.data + row * p.row_stride + i64(along / chunks) * p.head_stride + column;
  const Element* turns = p.turns + row * 2 * p.pairs + column;
  const Chunk x = load_chunk(first, remaining), y = load_chunk(first + p.pairs, remaining);
  const Chunk cosines = load_chunk(turns, remaining), sines = load_chunk(turns + p.pairs, remaining);
  store_chunk(first, remaining, turned(x, y, cosines, sines, -p.direction));
  store_chunk(first + p.pairs, remaining, turned(y, x, cosines, sines, p.direction));
}
