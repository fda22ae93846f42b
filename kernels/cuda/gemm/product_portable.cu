// out = epilogue(A B + bias) for any card, dtype and shape. B is [columns, depth] under B_DEPTH_MAJOR.
#include "device/epilogue.cuh"
#include "device/portable_gemm.cuh"

struct Parameters {
  Epilogue epilogue;
  const Element *a, *b, *bias;
  int depth;
};

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerProcessor) product(const __grid_constant__ Parameters p) {
  const Epilogue& epilogue = p.epilogue;
  const int across = ceil_div(epilogue.columns, kTile);
  const int first_row = blockIdx.x / across * kTile, first_column = blockIdx.x % across * kTile;

  WarpSums sums;
  const int steps = ceil_div(p.depth, kStepDepth);
  multiply(sums, Panel<true>(p.a, epilogue.rows, p.depth, first_row, 0, steps),
           Panel<B_DEPTH_MAJOR>(p.b, epilogue.columns, p.depth, first_column, 0, steps), [](const auto&) {});

  auto& rounded = *reinterpret_cast<SharedTile<kTile, kTile>*>(shared_memory);
  const auto bias_of = [&](int column) { return p.bias && first_column + column < epilogue.columns ? widen(p.bias[first_column + column]) : 0.f; };
#pragma unroll
  for (int i = 0; i < WarpSums::kCount; i += 2) {
    const int row = WarpSums::row() + i / 2 % 2 * 8 + lane_index() / 4, column = WarpSums::column() + i / 4 * 8 + lane_index() % 4 * 2;
    const float2 bias = {bias_of(column), bias_of(column + 1)};
#pragma unroll
    for (int band = 0; band < 4; ++band) {
      const float2 pair = {sums.bands[band][i] + bias.x, sums.bands[band][i + 1] + bias.y};
      if constexpr (kHalfPrecision) *reinterpret_cast<u32*>(rounded.at(row + 16 * band, column)) = pack(pair.x, pair.y);
      else *reinterpret_cast<float2*>(rounded.at(row + 16 * band, column)) = pair;
    }
  }
  __syncthreads();

  // A warp goes down its rows, and fetches each piece's operands while it finishes another.
  constexpr int kWarpRows = kTile / (kThreads / 32), kCount = kHalfPrecision ? 4 : 2;
  using Piece = Band<kTile / kChunk, kCount>;
  const u64 key = epilogue.load_key();
  const int top = threadIdx.x / 32 * kWarpRows;
  Piece next(epilogue, first_row + top, first_column, kWarpRows);
#pragma unroll 1
  for (int row = top; row < top + kWarpRows; row += Piece::kRows) {
    const Piece piece = next;
    next.move_down(epilogue);
    Chunk chunks[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      chunks[i] = load_whole_chunk(rounded.at(row + Piece::lane_row() + i * Piece::kDown, Piece::lane_chunk() * kChunk));
    piece.finish(epilogue, chunks, key);
  }
}
