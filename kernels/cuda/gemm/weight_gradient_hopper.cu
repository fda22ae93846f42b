// d_weight = d_out^T x and the column sums of d_out, on Hopper. Both operands are [tokens, features].
//
// Two spare warps sum the columns from the stages that the product needs anyway, so the bias gradient
// reads no memory. The tiles of one row of d_weight see the same d_out, and take turns.
#include "device/gemm_pipeline.cuh"
#include "device/weight_gradient.cuh"

// One launch takes up to two layers with the same tokens, whose tiles together fill the card better.
struct Parameters {
  TensorMap maps[2][2];  // each layer's d_out and x
  WeightGradient results[2];
  int first_tiles, tiles;
};

constexpr int kColumns = 256;
using Pipeline = GemmPipeline<2, kColumns, 4, true, false, false>;

struct Item {
  int layer, output, input, split, first, end;
};

template <class Visit>
DEVICE void for_each_item(const Parameters& p, Visit visit) {
  for (int index = blockIdx.x / 2; index < p.tiles * p.results[0].splits; index += gridDim.x / 2) {
    const int split = index / p.tiles, layer = index % p.tiles >= p.first_tiles;
    const int tile = index % p.tiles - layer * p.first_tiles, across = ceil_div(p.results[layer].inputs, kColumns);
    const int2 steps = p.results[0].steps_of(split, ceil_div(p.results[0].tokens, kBox));
    visit(Item{layer, (tile / across * 2 + Pipeline::rank()) * Pipeline::kRows, tile % across * kColumns, split, steps.x, steps.y});
  }
}

// Each warp takes one box; a lane takes two chunks of every eighth row.
DEVICE void sum_columns(Pipeline& pipeline, const WeightGradient& result, Item item) {
  const int across = ceil_div(result.inputs, kColumns), turn = item.input / kColumns;
  const int box = threadIdx.x / 32 % 2, chunk = lane_index() / 8 * 2;
  float sums[2 * kChunk] = {};
#pragma unroll 1
  for (int step = item.first, next = item.first + turn; step < item.end; ++step, pipeline.cursor.advance()) {
    pipeline.await_stage();
    if (step == next) {
      next += across;
      const u8* stage = shared_memory + pipeline.cursor.stage * Pipeline::kStageBytes + box * kBoxBytes;
#pragma unroll
      for (int part = 0; part < 16; ++part) {
        const Floats values = widen(load_whole_chunk(stage + part / 2 * 1024 + swizzled(lane_index() % 8, chunk + part % 2)));
#pragma unroll
        for (int i = 0; i < kChunk; ++i) sums[part % 2 * kChunk + i] += values[i];
      }
    }
    __syncwarp();
    pipeline.release(pipeline.cursor.stage);
  }
  const int output = item.output + box * kBox + chunk * kChunk;
  float* target = result.bias + i64(item.split * across + turn) * result.bias_stride + output;
#pragma unroll
  for (int i = 0; i < 2 * kChunk; ++i) {
    const float total = sum_lanes<8>(sums[i]);
    if (lane_index() % 8 == 0 && output + i < result.outputs) target[i] = total;
  }
}

extern "C" __global__ void __launch_bounds__(352, 1) __cluster_dims__(2, 1, 1)
weight_gradient(const __grid_constant__ Parameters p) {
  Pipeline pipeline(shared_address(shared_memory), Barrier{shared_address(shared_memory + Pipeline::kBytes)});
  if (threadIdx.x == 0) {
    pipeline.init(10);
  }
  Pipeline::sync_blocks();
  await_earlier_kernels();
  const int warp = warp_index();
  if (warp < 8) {
    for_each_item(p, [&](Item item) {
      float sums[kColumns / 2];
      pipeline.multiply(sums, warp / 4, item.end - item.first, [] {});
      pipeline.drain(sums);
      const WeightGradient result = p.results[item.layer];
      result.store(sums, item.split, item.output + warp * 16, item.input);
    });
  } else if (warp < 10) {
    for_each_item(p, [&](Item item) { sum_columns(pipeline, p.results[item.layer], item); });
  } else if (warp == 10 && elect_one()) {
    for_each_item(p, [&](Item item) {
      pipeline.produce(p.maps[item.layer][0], p.maps[item.layer][1], item.output, item.input, kColumns, item.first, item.end);
    });
  }
  __syncwarp();
  Pipeline::sync_blocks();
}
