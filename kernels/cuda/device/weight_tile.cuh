// A block's tile of a weight, and the copies that are made from it. See kernels/core/weights.py.
//
// A tile is 64 x 64, and a thread has 4 x 4 of it. A weight with no FP8 copy counts as rows of 64.
#pragma once
#include "block.cuh"
#include "float8.cuh"

constexpr int kTile = 64, kThreads = 256;

struct TileRecord {
  u64 checksum;                       // never 0
  float largest;                      // magnitude
  float row_squares, column_squares;  // the largest sum of squares along one row, and along one column
  float scale;                        // with which the FP8 copies were written; 0 if they were not
};

struct WeightCopy {
  void *master, *rounded;
  u8 *float8, *transposed;
  TileRecord* records;  // of its own tiles
  i64 size;
  int columns, tiles, master_dtype, rounded_dtype;

  DEVICE bool has_float8() const { return float8 || transposed; }
};

struct Square {
  float at[4][4];
};

#define EACH_OF_SQUARE _Pragma("unroll") for (int i = 0; i < 4; ++i) _Pragma("unroll") for (int j = 0; j < 4; ++j)

// Where this thread's square lies.
struct TilePlace {
  i64 first, size;
  int row, column, columns;

  // A warp has 16 rows of 32 columns, so that both FP8 copies get runs of bytes.
  static DEVICE int across() { return lane_index() % 8 + threadIdx.x / 32 % 2 * 8; }
  static DEVICE int down() { return lane_index() / 8 + threadIdx.x / 64 * 4; }

  DEVICE TilePlace(const WeightCopy& weight, int tile) : columns(weight.columns) {
    const int tiles_across = ceil_div(columns, kTile);
    row = tile / tiles_across * kTile + 4 * down(), column = tile % tiles_across * kTile + 4 * across();
    first = i64(row) * columns + column, size = column < columns ? weight.size : 0;
  }

  DEVICE i64 index(int i, int j = 0) const { return first + i64(i) * columns + j; }
  DEVICE bool is_whole() const { return index(3, 3) < size; }

  // Elements past the end read as zero.
  DEVICE Square load(const void* data, int dtype = kFloat32) const {
    Square x;
    if (is_whole() && dtype == kFloat32 && u64(data) % 16 == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 four = static_cast<const float4*>(data)[index(i) / 4];
        x.at[i][0] = four.x, x.at[i][1] = four.y, x.at[i][2] = four.z, x.at[i][3] = four.w;
      }
    } else if (is_whole() && dtype != kFloat32 && u64(data) % 8 == 0) {
      const auto unpacked = [&](u32 pair) { return dtype == kFloat16 ? unpack_as<kFloat16>(pair) : unpack_as<kBfloat16>(pair); };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint2 four = static_cast<const uint2*>(data)[index(i) / 4];
        const float2 low = unpacked(four.x), high = unpacked(four.y);
        x.at[i][0] = low.x, x.at[i][1] = low.y, x.at[i][2] = high.x, x.at[i][3] = high.y;
      }
    } else {
      const int known = dtype == kFloat32 ? kFloat32 : dtype == kFloat16 ? kFloat16 : kBfloat16;  // spares load_any's other cases
      EACH_OF_SQUARE x.at[i][j] = index(i, j) < size ? load_any(data, index(i, j), known) : 0.f;
    }
    return x;
  }

  DEVICE void store(void* data, const Square& x, int dtype = kFloat32) const {
    if (is_whole() && u64(data) % 16 == 0) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* four = x.at[i];
        if (dtype == kFloat32) static_cast<float4*>(data)[index(i) / 4] = {four[0], four[1], four[2], four[3]};
        else static_cast<uint2*>(data)[index(i) / 4] = {pack_any(four[0], four[1], dtype), pack_any(four[2], four[3], dtype)};
      }
    } else {
      EACH_OF_SQUARE if (index(i, j) < size) store_any(data, index(i, j), dtype, x.at[i][j]);
    }
  }

  // Both sides of an FP8 weight are multiples of 16, so a square lies wholly inside or outside it.
  DEVICE void store_float8(const WeightCopy& weight, Square x, float scale) const {
    if (!is_whole()) return;
    const int rows = weight.size / columns;
    EACH_OF_SQUARE x.at[i][j] *= inverse_of_scale(scale);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (weight.float8) reinterpret_cast<u32*>(weight.float8)[index(i) / 4] = pack_float8(x.at[i][0], x.at[i][1], x.at[i][2], x.at[i][3]);
      if (weight.transposed)
        reinterpret_cast<u32*>(weight.transposed)[(i64(column + i) * rows + row) / 4] = pack_float8(x.at[0][i], x.at[1][i], x.at[2][i], x.at[3][i]);
    }
  }
};

// UMAC's NH hash: a sum of products of pairs, each element offset by a key for its place.
DEVICE u64 tile_checksum(const Square& x) {
  const auto keyed = [&](int i, int j) {
    const u32 key = (threadIdx.x * 16 + i * 4 + j + 1) * 0x9e3779b1u;
    return __float_as_uint(x.at[i][j]) + (key ^ key >> 15) * 0x85ebca6bu;
  };
  u64 sum = 0;
  EACH_OF_SQUARE if (j % 2) sum += u64(keyed(i, j - 1)) * keyed(i, j);
  sum = block_sum<kThreads>(sum);
  return sum ? sum : 1;
}

// Rows and columns are summed in the same order, so that a transposed master gives the same figures.
DEVICE void measure_tile(const Square& x, TileRecord& record) {
  __shared__ float shares[2][kTile][kTile / 4 + 1];
  float along_rows[4] = {}, along_columns[4] = {}, largest = 0.f;
  EACH_OF_SQUARE {
    along_rows[i] = fmaf(x.at[i][j], x.at[i][j], along_rows[i]), along_columns[j] = fmaf(x.at[i][j], x.at[i][j], along_columns[j]);
    largest = fmaxf(largest, fabsf(x.at[i][j]));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    shares[0][4 * TilePlace::down() + i][TilePlace::across()] = along_rows[i];
    shares[1][4 * TilePlace::across() + i][TilePlace::down()] = along_columns[i];
  }
  record.largest = block_max<kThreads>(largest);
  const int side = threadIdx.x / kTile;
  float sum = 0.f;
#pragma unroll
  for (int part = 0; part < kTile / 4; ++part) sum += shares[side % 2][threadIdx.x % kTile][part];
  record.row_squares = block_max<kThreads>(side == 0 ? sum : 0.f);
  record.column_squares = block_max<kThreads>(side == 1 ? sum : 0.f);
}

// The whole block writes a tile's copies and its record. The FP8 ones wait for later if `scale` is 0.
DEVICE void write_copies(const WeightCopy& weight, int tile, const Square& x, u64 checksum, float scale) {
  const TilePlace place(weight, tile);
  TileRecord record = {checksum, 0.f, 0.f, 0.f, scale};
  if (weight.rounded) place.store(weight.rounded, x, weight.rounded_dtype);
  if (weight.has_float8()) {
    if (scale != 0.f) place.store_float8(weight, x, scale);
    measure_tile(x, record);
  }
  if (threadIdx.x == 0 && weight.records) weight.records[tile] = record;
}
