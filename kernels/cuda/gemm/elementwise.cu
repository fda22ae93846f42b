// An epilogue with no product before it.
#include "device/epilogue.cuh"

struct Parameters {
  Epilogue epilogue;
  const Element* x;
};

constexpr int kWarps = 8, kCount = 2;
using Piece = Band<32, kCount>;

extern "C" __global__ void __launch_bounds__(kWarps * 32) elementwise(const __grid_constant__ Parameters p) {
  const u32 across = ceil_div(p.epilogue.columns, Piece::kColumns);
  const i64 index = i64(blockIdx.x) * kWarps + threadIdx.x / 32;
  const Piece piece(p.epilogue, index / across * Piece::kRows, index % across * Piece::kColumns);
  Chunk chunks[kCount];
  piece.load(p.epilogue, p.x, chunks);
  piece.finish(p.epilogue, chunks, p.epilogue.load_key());
}
