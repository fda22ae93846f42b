// out = epilogue(A B + bias) on Hopper. A is [rows, depth]; B is [columns, depth] under B_DEPTH_MAJOR.
//
// Blocks are persistent. One thread fetches operands, and the consumer warps multiply. When a tile's sums are
// ready a warp only rounds them. It runs their epilogue piece by piece between the next tile's steps, where
// it would wait for the tensor cores anyway, so GELU, dropout and the residual cost them little time.
#include "device/epilogue.cuh"
#include "device/gemm_pipeline.cuh"

struct Parameters {
  TensorMap a, b;
  Epilogue epilogue;
  const Element* bias;
  const int* real_rows;  // if not null, the tiles below them are skipped; see SpareRows in runtime.py
  int steps;        // of 64 along the depth
  int whole_tiles;  // later tiles are cut in two, which evens out the last wave
  int items;        // whole tiles and halves
  int across;       // whole tiles side by side
  int2 stride;      // from one of a block's tiles to its next: so many across, and so many down
};

template <int kColumns>
struct Tile {
  static constexpr int kWidth = kColumns, kChunks = kColumns / kChunk;
  static constexpr int kAcross = kChunks > 16 ? 32 : kChunks;  // lanes on a row
  int row, column;
};

template <class Rows>
struct Products {
  Chunk chunks[Rows::kRows / Rows::kDown];
};

template <int kGroups, int kColumns, int kStages, bool kPaired>
struct Product {
  using Pipeline = GemmPipeline<kGroups, kColumns, kStages, kPaired, true, B_DEPTH_MAJOR, FLOAT8>;
  using Whole = Tile<kColumns>;
  // Staging turns the tensor cores' layout into whole chunks of rows. Each warp has its own, for half its rows.
  static constexpr int kWarpRows = 16, kStagedRows = 8, kPitch = 2 * kColumns + 16;
  static constexpr int kBarriersAt = Pipeline::kBytes + 4 * kGroups * kStagedRows * kPitch;

  // A piece must take less time than a step, so it is one chunk for each lane, or the two that share a dropout draw.
  // FP8 has half the steps, and two pieces in one step would have the second wait for its loads.
  using Piece = Band<Whole::kAcross, DROPOUT || FLOAT8 ? 2 : 1>;
  // Shared memory answers slowly under the tensor cores, and an activation cannot start without its input.
  static constexpr bool kReadsAhead = ACTIVATION != kIdentity && !DERIVATIVE && Piece::kRows < kStagedRows;

  // A warp's rounded rows of the last tile. The upper ones are in staging, and the lower ones in `waiting`.
  struct Backlog {
    Piece piece;
    int pieces;
    Products<Piece> products;  // of that piece, under kReadsAhead
    int row, column;
    u32 waiting[Whole::kChunks];
  };

  const Parameters& p;
  Pipeline pipeline;
  u64 key;  // of the dropout

  DEVICE explicit Product(const Parameters& p)
      : p(p), pipeline(shared_address(shared_memory), Barrier{shared_address(shared_memory + kBarriersAt)}) {}

  static DEVICE u8* staging() { return shared_memory + Pipeline::kBytes + threadIdx.x / 32 * (kStagedRows * kPitch); }

  // The whole tiles and the items that hold real rows. The rule for halves is that of product_hopper.py.
  DEVICE uint2 count_tiles() const {
    if (!p.real_rows) return {u32(p.whole_tiles), u32(p.items)};
    const u32 rows = *p.real_rows, clusters = gridDim.x / Pipeline::kBlocks;
    const u32 tiles = rows > p.epilogue.rows ? 0 : ceil_div(rows, Pipeline::kRows * Pipeline::kBlocks) * p.across;
    const u32 last_wave = tiles % clusters, halved = kColumns == 256 && 2 * last_wave <= clusters ? last_wave : 0;
    return {tiles - halved, tiles + halved};
  }

  // A block's half tile, if it has one, is its last. The tensor cores idle between tiles, so no division is there.
  template <class Visit>
  DEVICE void for_each_tile(Visit visit) const {
    const auto [whole_tiles, items] = count_tiles();
    const u32 across = p.across;
    const auto row_of = [](u32 y) { return int(y * Pipeline::kBlocks + Pipeline::rank()) * Pipeline::kRows; };
    u32 index = blockIdx.x / Pipeline::kBlocks;
    for (u32 x = index % across, y = index / across; index < whole_tiles; index += gridDim.x / Pipeline::kBlocks) {
      visit(Whole{row_of(y), int(x) * kColumns});
      x += p.stride.x, y += p.stride.y;
      if (x >= across) x -= across, ++y;
    }
    if constexpr (kColumns == 256) {
      const u32 half = index - whole_tiles, tile = whole_tiles + half / 2;
      if (index < items) visit(Tile<kColumns / 2>{row_of(tile / across), int(tile % across * 2 + half % 2) * kColumns / 2});
    }
  }

  // Lane j has the biases of chunk j, and every lane needs one pair of each chunk. Staging is free just now.
  template <int kChunks>
  static DEVICE void spread_biases(float2 (&pairs)[kChunks], const Chunk& own) {
    float2(&table)[4][kChunks + 2] = *reinterpret_cast<float2(*)[4][kChunks + 2]>(staging());
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (lane_index() < kChunks) table[i][lane_index()] = unpack(own.words[i]);
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kChunks; j += 2) reinterpret_cast<float4&>(pairs[j]) = reinterpret_cast<float4&>(table[lane_index() % 4][j]);
  }

  template <class Shape>
  static DEVICE void stage(const u32* pairs) {
    const u32 first = shared_address(staging()) + lane_index() % 8 * kPitch + lane_index() / 8 * 16;
    __syncwarp();
#pragma unroll
    for (int j = 0; j < Shape::kChunks; j += 4) store_matrices(first + 16 * j, pairs + j);
    __syncwarp();
  }

  // The products of the band that starts at row `first` of the backlog.
  template <class Shape, class Rows>
  static DEVICE Products<Rows> unstage(u32 first) {
    const u8* source = staging() + Rows::lane_row() * kPitch + min(Rows::lane_chunk(), Shape::kChunks - 1) * 16;
    Products<Rows> products;
#pragma unroll
    for (int i = 0; i < Rows::kRows / Rows::kDown; ++i)
      products.chunks[i] = load_whole_chunk(source + (first % kStagedRows + i * Rows::kDown) * kPitch);
    return products;
  }

  // The next piece's loads start first. Any later, the wait for the next step's operands would wait for them too.
  DEVICE void finish_piece(Backlog& backlog, u32 first) const {
    const Piece piece = backlog.piece;
    const Products<Piece> products = kReadsAhead ? backlog.products : unstage<Whole, Piece>(first);
    backlog.piece.move_down(p.epilogue);
    if (kReadsAhead) backlog.products = unstage<Whole, Piece>(first + Piece::kRows);
    piece.finish(p.epilogue, products.chunks, key);
    if (first + (1 + kReadsAhead) * Piece::kRows == kStagedRows) stage<Whole>(backlog.waiting);
  }

  // Multiplies `tile` while it works off the backlog, and leaves it as the next one.
  template <class Shape>
  DEVICE void consume_tile(Shape tile, int warp, float (&sums)[Shape::kWidth / 2], Backlog& backlog) {
    const int bias_column = tile.column + lane_index() * kChunk;
    const Chunk bias = load_chunk(p.bias + p.epilogue.weight_column(bias_column), p.bias ? p.epilogue.columns - Epilogue::out_column(bias_column) : 0);
    float scales[3] = {};  // under FLOAT8: of this lane's two rows, and of the weight
    if constexpr (FLOAT8) {
      const int row = tile.row + warp * kWarpRows + lane_index() / 4, last = p.epilogue.rows - 1;
      scales[0] = p.epilogue.input_scales[min(row, last)].x, scales[1] = p.epilogue.input_scales[min(row + 8, last)].x;
      scales[2] = p.epilogue.weight_facts->scale;
    }
    u32 first = 0, credit = 0;
    pipeline.multiply(sums, warp / 4, p.steps, [&] {
#pragma unroll 1
      for (credit += backlog.pieces; credit >= p.steps; credit -= p.steps, first += Piece::kRows) finish_piece(backlog, first);
    });

    // All that can go before the wait does, since this warp has no product queued after it.
    backlog.row = tile.row + warp * kWarpRows, backlog.column = tile.column, backlog.pieces = kWarpRows / Piece::kRows;
    backlog.piece = Piece(p.epilogue, backlog.row, tile.column, kWarpRows, Shape::kWidth);
    asm volatile("" : "+l"(backlog.piece.offset), "+r"(backlog.piece.rows_left));  // computed by now
    p.epilogue.prefetch_operand<Shape::kWidth>(backlog.row, tile.column);
    if constexpr (FLOAT8) pin(scales);  // so that the first step did not wait for them
    const float factors[2] = {scales[0] * scales[2], scales[1] * scales[2]};
    const auto biased = [&](int i, float bias) { return FLOAT8 ? fmaf(sums[i], factors[i / 2 % 2], bias) : sums[i] + bias; };
    u32 upper[Shape::kChunks];
    const auto round_with = [&](auto bias_of) {
      pipeline.drain(sums);
#pragma unroll
      for (int j = 0; j < Shape::kChunks; ++j) {
        upper[j] = pack(biased(4 * j, bias_of(j).x), biased(4 * j + 1, bias_of(j).y));
        backlog.waiting[j] = pack(biased(4 * j + 2, bias_of(j).x), biased(4 * j + 3, bias_of(j).y));
      }
      stage<Shape>(upper);
    };
    if (p.bias) {
      alignas(16) float2 biases[Shape::kChunks];
      spread_biases(biases, bias);
      round_with([&](int j) { return biases[j]; });
    } else {
      round_with([](int) { return float2{-0.f, -0.f}; });  // adding -0 compiles to nothing
    }
    if (kReadsAhead) backlog.products = unstage<Whole, Piece>(0);
  }

  // With no sums to hold, the last tile goes in larger bands, each fetched while another is finished.
  template <class Shape>
  DEVICE void finish_all(Backlog& backlog) const {
    using Rows = Band<Shape::kAcross, Shape::kAcross == 8 ? 2 : 4>;
    Rows next(p.epilogue, backlog.row, backlog.column, kWarpRows, Shape::kWidth);
#pragma unroll 1
    for (u32 first = 0; first < kWarpRows; first += Rows::kRows) {
      const Rows band = next;
      next.move_down(p.epilogue);
      band.finish(p.epilogue, unstage<Shape, Rows>(first).chunks, key);
      if (first + Rows::kRows == kStagedRows) stage<Shape>(backlog.waiting);
    }
    backlog.pieces = 0;
  }

  DEVICE void consume(int warp) {
    key = p.epilogue.load_key();
    Backlog backlog = {Piece(p.epilogue, 0, 0, 0), 0};
    float sums[kColumns / 2];  // a half tile shares them, or the compiler would keep both sets
    for_each_tile([&](auto tile) {
      using Shape = decltype(tile);
      consume_tile(tile, warp, reinterpret_cast<float(&)[Shape::kWidth / 2]>(sums), backlog);
      if constexpr (Shape::kWidth < kColumns) finish_all<Shape>(backlog);
    });
    if (backlog.pieces) finish_all<Whole>(backlog);
  }

  DEVICE void run() {
    if (threadIdx.x == 0) {
      p.a.prefetch();
      p.b.prefetch();
      pipeline.init(kGroups * 4);
    }
    Pipeline::sync_blocks();
    await_earlier_kernels();
    const int warp = warp_index();
    if (warp < 4 * kGroups) {
      if constexpr (kGroups > 1) grow_registers<240>();
      consume(warp);
    } else {
      if constexpr (kGroups > 1) shrink_registers<24>();
      if (warp == 4 * kGroups && elect_one()) {
        const auto source = [&](int column) { return p.epilogue.weight_column(column); };
        for_each_tile([&](auto tile) { pipeline.produce(p.a, p.b, tile.row, tile.column, tile.kWidth, 0, p.steps, source); });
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
product_128x128(const __grid_constant__ Parameters p) { Product<2, 128, 6, false>(p).run(); }

extern "C" __global__ void __launch_bounds__(160, 1)
product_64x128(const __grid_constant__ Parameters p) { Product<1, 128, 8, false>(p).run(); }

#if !GATED || DERIVATIVE  // These widths would part gates from their ups.
extern "C" __global__ void __launch_bounds__(384, 1)
product_128x192(const __grid_constant__ Parameters p) { Product<2, 192, 4, false>(p).run(); }

extern "C" __global__ void __launch_bounds__(160, 1)
product_64x64(const __grid_constant__ Parameters p) { Product<1, 64, 12, false>(p).run(); }
#endif
