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
  multiply(sums, Matrix<true>{p.a, epilogue.rows, p.depth}, first_row,
           Matrix<B_DEPTH_MAJOR>{p.b, epilogue.columns, p.depth}, first_column,
           0, ceil_div(p.depth, kStepDepth), [](const auto&) {});

  auto& rounded = *reinterpret_cast<SharedTile<kTile, kTile>*>(shared_memory);
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int row = WarpSums::row() + i / 2 % 2 * 8 + lane_index() / 4;
    const int column = WarpSums::column() + i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
    const bool biased = p.bias && first_column + column < epilogue.columns;
    const float bias = biased ? widen(p.bias[first_column + column]) : 0.f;
#pragma unroll
    for (int band = 0; band < 4; ++band) *rounded.at(row + 16 * band, column) = narrow(sums.bands[band][i] + bias);
  }
  __syncthreads();

  using Piece = Band<kTile / kChunk, 2>;
  const u64 key = epilogue.load_key();
  for (int row = threadIdx.x / 32 * Piece::kRows; row < kTile; row += kThreads / 32 * Piece::kRows) {
    const Piece piece(epilogue, first_row + row, first_column);
    Chunk chunks[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      chunks[i] = load_whole_chunk(rounded.at(row + Piece::lane_row() + i * Piece::kDown, Piece::lane_chunk() * kChunk));
    piece.finish(epilogue, chunks, key);
  }
}
