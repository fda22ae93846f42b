// out = epilogue(A B + bias) on Hopper. A is [rows, depth]; B is [columns, depth] under B_DEPTH_MAJOR.
//
// Blocks are persistent. One thread fetches operands, and the consumer warps multiply. When a tile's sums are
// ready a warp only rounds them. It runs their epilogue piece by piece between the next tile's steps, where
// it would wait for the tensor cores anyway, so GELU, dropout and the residual cost them no time.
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
  static constexpr int kRows = Pipeline::kRows, kWarpRows = 16;
  // A tile of 256 columns passes through staging in two parts, which leaves room for a fourth stage.
  static constexpr bool kTwoParts = kColumns == 256;
  static constexpr int kPartColumns = kTwoParts ? kColumns / 2 : kColumns;
  static constexpr int kPartBoxes = kPartColumns / kBox;
  static constexpr int kStripBytes = kGroups * kBoxBytes;  // of staging, for each 64 columns
  static constexpr int kBarriersAt = Pipeline::kBytes + kPartBoxes * kStripBytes;

  using Strip = Band<kBox / kChunk, 4>;  // a warp's rows of 64 columns
  using Piece = Band<kBox / kChunk, 2>;  // half of that, which is all that fits beside the sums
  using Part = u32[kPartBoxes][kBox / 4];

  struct Item {
    int row, column, columns;
  };

  // A warp's rounded rows of the last tile. Their first part is in staging, and the second in `waiting`.
  struct Backlog {
    Item rows;
    Part waiting;
    u64 key;  // of the dropout
  };

  const Parameters& p;
  Pipeline pipeline;

  DEVICE explicit Product(const Parameters& p)
      : p(p), pipeline(shared_address(shared_memory), Barrier{shared_address(shared_memory + kBarriersAt)}) {}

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

  // Staging turns the tensor cores' layout into whole chunks of rows. A warp touches only its own rows of it.
  static DEVICE void stage(const Part& pairs) {
    const int row = threadIdx.x / 32 * kWarpRows + lane_index() % 16;
    const u32 first = shared_address(shared_memory + Pipeline::kBytes) + swizzled(row, lane_index() / 16);
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kPartColumns / 16; ++j) store_matrices((first ^ j % 4 * 32) + j / 4 * kStripBytes, pairs[j / 4] + j % 4 * 4);
    __syncwarp();
  }

  // Band `index` of the backlog, counting down a strip and then across. Making it starts its loads.
  template <class Rows>
  DEVICE Rows start(const Item& rows, u32 index) const {
    constexpr u32 kDown = kWarpRows / Rows::kRows;
    return Rows(p.epilogue, rows.row + index % kDown * Rows::kRows, rows.column + index / kDown * kBox);
  }

  template <class Rows>
  DEVICE void finish(const Rows& band, const Backlog& backlog, u32 index) const {
    constexpr int kCount = Rows::kRows / Rows::kDown;
    constexpr u32 kDown = kWarpRows / Rows::kRows;
    if (kTwoParts && index == kPartBoxes * kDown) stage(backlog.waiting);
    const u32 first_row = threadIdx.x / 32 * kWarpRows + index % kDown * Rows::kRows;
    const u8* source = shared_memory + Pipeline::kBytes + index / kDown % kPartBoxes * kStripBytes + first_row * 128;
    Chunk chunks[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) chunks[i] = load_whole_chunk(source + swizzled(Rows::lane_row() + i * Rows::kDown, Rows::lane_chunk()));
    band.finish(p.epilogue, chunks, backlog.key);
  }

  template <int kWidth>
  DEVICE void consume_item(Item item, int warp, float (&registers)[kColumns / 2], Backlog& backlog) {
    u32 bias[kWidth / kBox];
#pragma unroll
    for (int box = 0; box < kWidth / kBox; ++box) {
      const int column = item.column + box * kBox + 2 * lane_index();
      bias[box] = p.bias && column < p.epilogue.columns ? *reinterpret_cast<const u32*>(p.bias + column) : 0;
    }

    // The pieces are spread evenly over the steps.
    const u32 pieces = backlog.rows.columns / kBox * (kWarpRows / Piece::kRows);
    u32 index = 0, credit = 0;
    Piece piece = start<Piece>(backlog.rows, 0);
    float(&sums)[kWidth / 2] = reinterpret_cast<float(&)[kWidth / 2]>(registers);
    pipeline.consume(sums, warp / 4, p.steps, [&] {
#pragma unroll 1
      for (credit += pieces; credit >= p.steps; credit -= p.steps) {
        finish(piece, backlog, index);
        if (++index < pieces) piece = start<Piece>(backlog.rows, index);
      }
    });
    round_part(backlog.waiting, sums, bias, 0);
    stage(backlog.waiting);
    if constexpr (kWidth > kPartColumns) round_part(backlog.waiting, sums, bias, 1);
    backlog.rows = {item.row + warp * kWarpRows, item.column, item.columns};
  }

  // With no sums to hold, the last tile goes in whole strips, each fetched while another is finished.
  DEVICE void finish_all(const Backlog& backlog) const {
    const u32 strips = backlog.rows.columns / kBox;
    Strip next = start<Strip>(backlog.rows, 0);
#pragma unroll 1
    for (u32 index = 0; index < strips; ++index) {
      const Strip strip = next;
      if (index + 1 < strips) next = start<Strip>(backlog.rows, index + 1);
      finish(strip, backlog, index);
    }
  }

  DEVICE void consume(int warp) {
    Backlog backlog;
    backlog.rows = {};
    backlog.key = p.epilogue.load_key();
    float sums[kColumns / 2];  // halves share them, or the compiler would keep both sets
    for_each_item([&](Item item) {
      if (item.columns == kColumns) consume_item<kColumns>(item, warp, sums, backlog);
      else if constexpr (kTwoParts) consume_item<kPartColumns>(item, warp, sums, backlog);
    });
    finish_all(backlog);
  }

  DEVICE void run() {
    if (threadIdx.x == 0) {
      p.a.prefetch();
      p.b.prefetch();
      pipeline.init(kGroups * 4);
    }
    Pipeline::sync_blocks();
    const int warp = warp_index();
    if (warp < 4 * kGroups) {
      if constexpr (kGroups > 1) grow_registers<240>();
      consume(warp);
    } else {
      if constexpr (kGroups > 1) shrink_registers<24>();
      if (warp == 4 * kGroups && elect_one()) {
        for_each_item([&](Item item) { pipeline.produce(p.a, p.b, item.row, item.column, item.columns, 0, p.steps); });
      }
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

extern "C" __global__ void __launch_bounds__(384, 1)
product_128x128(const __grid_constant__ Parameters p) { Product<2, 128, 6, false>(p).run(); }

extern "C" __global__ void __launch_bounds__(160, 1)
product_64x128(const __grid_constant__ Parameters p) { Product<1, 128, 8, false>(p).run(); }

extern "C" __global__ void __launch_bounds__(160, 1)
product_64x64(const __grid_constant__ Parameters p) { Product<1, 64, 12, false>(p).run(); }
