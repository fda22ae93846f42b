// Copies and batched products over strided views, of any size and alignment. See ops/strided.py.
#include "device/portable_tile.cuh"

constexpr int kMaxRank = 5, kThreads = 128, kTile = 64, kStepDepth = 32;
static_assert(!kAligned, "a view's alignment is known only at run time");

struct CopyParameters {
  const Element* source;
  Element* target;
  i64 chunks;
  i64 source_strides[kMaxRank], target_strides[kMaxRank];
  int shape[kMaxRank];
  int whole;  // rows are aligned whole chunks, and the scale is 1
  float scale;
};

// A thread for each chunk of the last axis.
extern "C" __global__ void __launch_bounds__(kThreads) copy_view(const __grid_constant__ CopyParameters p) {
  constexpr int kLast = kMaxRank - 1;
  i64 rest = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (rest >= p.chunks) return;
  const int across = ceil_div(p.shape[kLast], kChunk), column = rest % across * kChunk;
  const Element* source = p.source + column * p.source_strides[kLast];
  Element* target = p.target + column * p.target_strides[kLast];
  rest /= across;
#pragma unroll
  for (int axis = kLast - 1; axis >= 0; --axis) {
    const i64 index = rest % p.shape[axis];
    rest /= p.shape[axis];
    source += index * p.source_strides[axis];
    target += index * p.target_strides[axis];
  }
  if (p.whole) return store_whole_chunk(target, load_whole_chunk(source));
  for (int i = 0; i < min(kChunk, p.shape[kLast] - column); ++i)
    target[i * p.target_strides[kLast]] = narrow(widen(source[i * p.source_strides[kLast]]) * p.scale);
}

struct View {
  void* data;
  i64 batch_stride, head_stride, row_stride, column_stride;

  DEVICE i64 offset(int batch, int head, int row, int column) const {
    return batch * batch_stride + head * head_stride + row * row_stride + column * column_stride;
  }
};

struct ProductParameters {
  View a, b, out;
  int heads, rows, columns, depth, out_dtype;
  float scale;
};

// The lines of one factor that a block multiplies.
struct Factor {
  const Element* data;
  i64 line_stride, depth_stride;
  int lines;

  // Fills tile[line][depth], with zeros beyond the matrix. Neighbouring threads read along the contiguous axis.
  DEVICE void fetch(SharedTile<kTile, kStepDepth>& tile, int first, int end) const {
    const bool depth_major = depth_stride == 1;
#pragma unroll 4
    for (int i = threadIdx.x; i < kTile * kStepDepth; i += kThreads) {
      const int line = depth_major ? i / kStepDepth : i % kTile, depth = depth_major ? i % kStepDepth : i / kTile;
      const bool inside = line < lines && first + depth < end;
      *tile.at(line, depth) = inside ? data[line * line_stride + (first + depth) * depth_stride] : Element(0);
    }
  }
};

// A block for each 64 x 64 tile of the result, and a warp for 16 of its rows.
extern "C" __global__ void __launch_bounds__(kThreads) batched_product(const __grid_constant__ ProductParameters p) {
  __shared__ SharedTile<kTile, kStepDepth> left, right;
  const int across = ceil_div(p.columns, kTile), down = ceil_div(p.rows, kTile);
  const int first_column = blockIdx.x % across * kTile, first_row = blockIdx.x / across % down * kTile;
  const int matrix = blockIdx.x / across / down, batch = matrix / p.heads, head = matrix % p.heads;
  const Factor a = {static_cast<const Element*>(p.a.data) + p.a.offset(batch, head, first_row, 0),
                    p.a.row_stride, p.a.column_stride, p.rows - first_row};
  const Factor b = {static_cast<const Element*>(p.b.data) + p.b.offset(batch, head, 0, first_column),
                    p.b.column_stride, p.b.row_stride, p.columns - first_column};

  const int band = threadIdx.x / 32 * 16;
  float sums[1][kTile / 2] = {};
  for (int first = 0; first < p.depth; first += kStepDepth) {
    a.fetch(left, first, p.depth);
    b.fetch(right, first, p.depth);
    __syncthreads();
    multiply_tiles<kStepDepth, true, true>(sums, left, band, right, 0, [] {});
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < kTile / 2; ++i) {
    const int row = first_row + band + i / 2 % 2 * 8 + lane_index() / 4;
    const int column = first_column + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
    if (row < p.rows && column < p.columns)
      store_any(p.out.data, p.out.offset(batch, head, row, column), p.out_dtype, sums[0][i] * p.scale);
  }
}
