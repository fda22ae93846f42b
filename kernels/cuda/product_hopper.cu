// out = epilogue(A B + bias) on Hopper. A is [rows, depth]; B is [columns, depth] under B_DEPTH_MAJOR.
//
// Blocks are persistent, and their warps have three roles. The producer fetches operands. Consumers
// multiply, then only round each tile into a staging area. Finishers take it from there and run the
// epilogue under the next tile's multiplication, so GELU, dropout and the residual cost no tensor-core time.
#include "device/epilogue.cuh"
#include "device/gemm_pipeline.cuh"

struct Parameters {
  TensorMap a, b;
  Epilogue epilogue;
  const Element* bias;
  int steps;        // of 64 along the depth
  int whole_tiles;  // later tiles are cut in two, which evens out the last wave
  int items;        // whole tiles and halves
};

template <int kGroups, int kColumns, int kStages, bool kPaired>
struct Product {
  using Pipeline = GemmPipeline<kGroups, kColumns, kStages, kPaired, true, B_DEPTH_MAJOR>;
  static constexpr int kRows = Pipeline::kRows;
  // A tile of 256 columns passes through staging in two parts, which leaves room for a fourth stage.
  static constexpr bool kTwoParts = kColumns == 256;
  static constexpr int kPartColumns = kTwoParts ? kColumns / 2 : kColumns;
  static constexpr int kPartBoxes = kPartColumns / kBox;
  static constexpr int kStripBytes = kGroups * kBoxBytes;  // of staging, for each 64 columns
  // A wide wgmma needs more registers than a block of over 12 warps may have.
  static constexpr int kFinishers = kColumns > 128 ? 3 : 4;
  static constexpr int kBarriersAt = Pipeline::kBytes + kPartBoxes * kStripBytes;

  using Piece = Band<kBox / kChunk, 4>;
  using Part = u32[kPartBoxes][kBox / 4];

  struct Item {
    int row, column, columns;
  };

  const Parameters& p;
  Pipeline pipeline;
  Barrier staged, drained;
  u32 staging_parity = 0;

  DEVICE explicit Product(const Parameters& p)
      : p(p),
        pipeline(shared_address(shared_memory), Barrier{shared_address(shared_memory + kBarriersAt)}),
        staged(pipeline.full[Pipeline::kBarriers]),
        drained(staged[1]) {}

  template <class Visit>
  DEVICE void for_each_item(Visit visit) const {
    const int across = ceil_div(p.epilogue.columns, kColumns);
    for (int index = blockIdx.x / Pipeline::kBlocks; index < p.items; index += gridDim.x / Pipeline::kBlocks) {
      const int half = kTwoParts ? index - p.whole_tiles : -1;
      const int tile = half < 0 ? index : p.whole_tiles + half / 2;
      const int row = (tile / across * Pipeline::kBlocks + Pipeline::rank()) * kRows;
      const int column = tile % across * kColumns;
      visit(half < 0 ? Item{row, column, kColumns} : Item{row, column + half % 2 * kPartColumns, kPartColumns});
    }
  }

  // The producer is a tile ahead of the finishers, so it also starts their operand's way to the L2 cache.
  DEVICE void produce() {
    const Epilogue& epilogue = p.epilogue;
    for_each_item([&](Item item) {
      const int rows = epilogue.operand() ? min(kRows, epilogue.rows - item.row) : 0;
      const int columns = min(item.columns, epilogue.columns - item.column);
      if (elect_one()) pipeline.produce(p.a, p.b, item.row, item.column, item.columns, 0, min(p.steps, kStages));
      __syncwarp();
#pragma unroll 1
      for (int row = lane_index(); row < rows; row += 32) {
        const Element* first = epilogue.operand() + i64(item.row + row) * epilogue.columns + item.column;
#pragma unroll
        for (int column = 0; column < kColumns; column += kBox)
          if (column < columns) prefetch_to_l2(first + column);
      }
      __syncwarp();
      if (elect_one()) pipeline.produce(p.a, p.b, item.row, item.column, item.columns, kStages, p.steps);
      __syncwarp();
    });
  }

  // Adds the bias to part `part` of the sums and rounds it. Each lane holds one pair of every 64 biases.
  template <int kCount, int kBoxes>
  DEVICE void round_part(Part& pairs, const float (&sums)[kCount], const u32 (&bias)[kBoxes], int part) const {
    const auto round_with = [&](auto bias_of) {
#pragma unroll
      for (int j = 0; j < kPartColumns / 8; ++j) {
        const float* own = sums + part * kPartColumns / 2 + 4 * j;
        const float2 add = bias_of(part * kPartBoxes + j / 8, j % 8 * 4 + lane_index() % 4);
        pairs[j / 8][j % 8 * 2] = pack(own[0] + add.x, own[1] + add.y);
        pairs[j / 8][j % 8 * 2 + 1] = pack(own[2] + add.x, own[3] + add.y);
      }
    };
    if (p.bias) round_with([&](int box, int lane) { return unpack(__shfl_sync(kAllLanes, bias[box], lane)); });
    else round_with([](int, int) { return float2{-0.f, -0.f}; });  // adding -0 compiles to nothing
  }

  DEVICE void stage(const Part& pairs) {
    const int row = threadIdx.x / 32 * 16 + lane_index() % 16;
    const u32 first = shared_address(shared_memory + Pipeline::kBytes) + swizzled(row, lane_index() / 16);
    drained.wait(staging_parity ^= 1);
#pragma unroll
    for (int j = 0; j < kPartColumns / 16; ++j) store_matrices((first ^ j % 4 * 32) + j / 4 * kStripBytes, pairs[j / 4] + j % 4 * 4);
    staged.arrive();
  }

  // A tile's second part waits in registers until half way through the next tile, when staging is free.
  struct Deferred {
    Part pairs;
    bool waiting = false;
  };

  template <int kWidth>
  DEVICE void consume_item(Item item, int group, float (&registers)[kColumns / 2], Deferred& deferred) {
    u32 bias[kWidth / kBox];
#pragma unroll
    for (int box = 0; box < kWidth / kBox; ++box) {
      const int column = item.column + box * kBox + 2 * lane_index();
      bias[box] = p.bias && column < p.epilogue.columns ? *reinterpret_cast<const u32*>(p.bias + column) : 0;
    }
    float(&sums)[kWidth / 2] = reinterpret_cast<float(&)[kWidth / 2]>(registers);
    const int flush_step = kTwoParts && deferred.waiting ? (p.steps - 1) / 2 : -1;
    pipeline.consume(sums, group, p.steps, [&](int step) {
      if (kTwoParts && step == flush_step) stage(deferred.pairs);
    });
    round_part(deferred.pairs, sums, bias, 0);
    stage(deferred.pairs);
    deferred.waiting = kWidth > kPartColumns;
    if constexpr (kWidth > kPartColumns) round_part(deferred.pairs, sums, bias, 1);
  }

  DEVICE void consume(int group) {
    Deferred deferred;
    float sums[kColumns / 2];  // halves share them, or the compiler would keep both sets
    for_each_item([&](Item item) {
      if (item.columns == kColumns) consume_item<kColumns>(item, group, sums, deferred);
      else if constexpr (kTwoParts) consume_item<kPartColumns>(item, group, sums, deferred);
    });
    if (deferred.waiting) stage(deferred.pairs);
  }

  // The warps take turns at the pieces of a part, and each fetches its next while it finishes one.
  DEVICE void finish_part(int row, int column, u32& index, u64 key) {
    constexpr int kPieces = kRows / Piece::kRows * kPartBoxes;
    const Epilogue& epilogue = p.epilogue;
    const auto start = [&](u32 index) {
      return Piece(epilogue, row + index / kPartBoxes * Piece::kRows, column + index % kPartBoxes * kBox);
    };
    Piece next = start(index);
#pragma unroll 1
    for (; index < kPieces; index += kFinishers) {
      const Piece piece = next;
      const bool last = index + kFinishers >= kPieces;
      if (!last) next = start(index + kFinishers);
      // Only the first piece has to wait. But the wait is a loop, and without one here the assembler sinks
      // those loads below the arithmetic that should hide them.
      staged.wait(staging_parity);
      const u8* source = shared_memory + Pipeline::kBytes + index % kPartBoxes * kStripBytes + index / kPartBoxes * Piece::kRows * 128;
      Chunk chunks[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) chunks[i] = load_whole_chunk(source + swizzled(Piece::lane_row() + i * Piece::kDown, Piece::lane_chunk()));
      if (last) drained.arrive();
      piece.finish(epilogue, chunks, key);
    }
    staging_parity ^= 1;
    index -= kPieces;
  }

  DEVICE void finish() {
    const u64 key = p.epilogue.load_key();
    u32 index = warp_index() - 4 * kGroups;  // the turns go on from part to part
    for_each_item([&](Item item) {
#pragma unroll 1
      for (int part = 0; part < item.columns; part += kPartColumns) finish_part(item.row, item.column + part, index, key);
    });
  }

  DEVICE void run() {
    if (threadIdx.x == 0) {
      p.a.prefetch();
      p.b.prefetch();
      staged.init(kGroups * 128);
      drained.init(kFinishers * 32);
      pipeline.init(kGroups * 4);
    }
    Pipeline::sync_blocks();
    const int warp = warp_index();
    if (warp < 4 * kGroups) {
      if constexpr (kTwoParts) grow_registers<192>();
      consume(warp / 4);
    } else {
      if constexpr (kTwoParts) shrink_registers<120>();
      if (warp < 4 * kGroups + kFinishers) finish();
      else produce();
    }
    __syncwarp();
    if constexpr (kPaired) sync_cluster();
  }
};

// These match _TILINGS in product_hopper.py.
extern "C" __global__ void __launch_bounds__(384, 1) __cluster_dims__(2, 1, 1)
product_128x256(const __grid_constant__ Parameters p) { Product<2, 256, 4, true>(p).run(); }

extern "C" __global__ void __launch_bounds__(384, 1)
product_128x192(const __grid_constant__ Parameters p) { Product<2, 192, 4, false>(p).run(); }

extern "C" __global__ void __launch_bounds__(416, 1)
product_128x128(const __grid_constant__ Parameters p) { Product<2, 128, 6, false>(p).run(); }

extern "C" __global__ void __launch_bounds__(288, 1)
product_64x128(const __grid_constant__ Parameters p) { Product<1, 128, 8, false>(p).run(); }

extern "C" __global__ void __launch_bounds__(288, 1)
product_64x64(const __grid_constant__ Parameters p) { Product<1, 64, 12, false>(p).run(); }
