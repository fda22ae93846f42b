// Brings the copies of master weights up to date. Where LAMB has written them, this only confirms it.
#include "device/jobs.cuh"
#include "device/weight_tile.cuh"

struct Job {
  WeightCopy weight;
  const TileRecord* sharing;  // the tiles of all the weights that share this one's scale
  Float8Facts *facts, *transposed_facts;
  const void* bias;
  int sharing_count, bias_size, bias_dtype;
  int blocks;
  int kept;  // whether the records are those of earlier copies, and not new memory
};

// A block for each tile.
extern "C" __global__ void __launch_bounds__(kThreads) round_weights(const __grid_constant__ Jobs<Job> jobs) {
  await_earlier_kernels();
  int tile;
  const Job& job = jobs.own(tile);
  const Square x = TilePlace(job.weight, tile).load(job.weight.master, job.weight.master_dtype);
  const u64 recorded = job.kept ? job.weight.records[tile].checksum : 0, checksum = job.kept ? tile_checksum(x) : 1;
  if (checksum != recorded) write_copies(job.weight, tile, x, checksum, 0.f);
}

// Finds each weight's scale from its records, and writes the tiles that do not have that scale yet.
extern "C" __global__ void __launch_bounds__(kThreads) scale_weights(const __grid_constant__ Jobs<Job> jobs) {
  await_earlier_kernels();
  int block;
  const Job& job = jobs.own(block);
  const WeightCopy& weight = job.weight;
  float largest = 0.f;
  for (int i = threadIdx.x; i < job.sharing_count; i += kThreads) largest = fmaxf(largest, job.sharing[i].largest);
  const float scale = scale_for(block_max<kThreads>(largest));

  if (block == job.blocks) {  // one more than those that take tiles
    float row_squares = 0.f, column_squares = 0.f, bias = 0.f;
    for (int i = threadIdx.x; i < job.sharing_count; i += kThreads)
      row_squares = fmaxf(row_squares, job.sharing[i].row_squares), column_squares = fmaxf(column_squares, job.sharing[i].column_squares);
    for (int i = threadIdx.x; i < job.bias_size; i += kThreads) bias = fmaxf(bias, fabsf(load_any(job.bias, i, job.bias_dtype)));
    row_squares = block_max<kThreads>(row_squares), column_squares = block_max<kThreads>(column_squares), bias = block_max<kThreads>(bias);
    const int across = ceil_div(weight.columns, kTile), down = weight.tiles / across;
    if (threadIdx.x == 0 && job.facts) *job.facts = {scale, sqrtf(row_squares * across), bias, 0.f};
    if (threadIdx.x == 0 && job.transposed_facts) *job.transposed_facts = {scale, sqrtf(column_squares * down), bias, 0.f};
    return;
  }
#pragma unroll 2
  for (int tile = block; tile < weight.tiles; tile += job.blocks) {
    if (job.kept && weight.records[tile].scale == scale) continue;
    const TilePlace place(weight, tile);
    place.store_float8(weight, place.load(weight.master, weight.master_dtype), scale);
  }
  __syncthreads();
  for (int tile = block + threadIdx.x * job.blocks; tile < weight.tiles; tile += kThreads * job.blocks) weight.records[tile].scale = scale;
}
