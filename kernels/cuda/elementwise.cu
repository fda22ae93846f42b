// An epilogue with no product before it.
#include "device/epilogue.cuh"

struct Parameters {
  Epilogue epilogue;
  const Element* x;
};

constexpr int kThreads = 256, kChunksPerThread = 2;

extern "C" __global__ void __launch_bounds__(kThreads) elementwise(const __grid_constant__ Parameters p) {
  const Epilogue& epilogue = p.epilogue;
  const u32 across = ceil_div(epilogue.columns, kChunk);
  const i64 first = i64(blockIdx.x) * kThreads * kChunksPerThread;
  const int first_row = first / across;
  const u64 key = epilogue.load_key();

  int rows[kChunksPerThread], columns[kChunksPerThread];
  Chunk chunks[kChunksPerThread];
  Epilogue::Inputs inputs[kChunksPerThread];
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) {
    const u32 index = u32(first - i64(first_row) * across) + i * kThreads + threadIdx.x;
    const int row = rows[i] = first_row + index / across, column = columns[i] = index % across * kChunk;
    chunks[i] = load_chunk(p.x + i64(row) * epilogue.columns + column, row < epilogue.rows ? epilogue.columns - column : 0);
    inputs[i] = epilogue.fetch(row, column);
  }
#pragma unroll
  for (int i = 0; i < kChunksPerThread; ++i) epilogue.finish(chunks[i], inputs[i], key, rows[i], columns[i]);
}
