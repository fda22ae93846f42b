// Shared-memory tiles and warp-level products for any card from sm_80 on.
//
// Accumulators have wgmma.cuh's layout: 4 * j + 2 * h + e of lane 4 * g + t is row 8 * h + g, column
// 8 * j + 2 * t + e. float32 is multiplied by plain FMA in that layout, never as TF32.
#pragma once
#include "numeric.cuh"

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory"); }

// kRows x kColumns elements. Rows are padded by 16 bytes, which spreads them over the banks.
template <int kRows, int kColumns>
struct SharedTile {
  static constexpr int kPitch = kColumns + 16 / sizeof(Element);
  alignas(16) Element data[kRows * kPitch];

  DEVICE Element* at(int row, int column) { return data + row * kPitch + column; }
  DEVICE const Element* at(int row, int column) const { return data + row * kPitch + column; }

  // Of a lane's own element, moved so far down and along. Hiding the first from the compiler has it keep that in
  // one register and the moves in the instructions, where it would compute every address anew.
  DEVICE u32 address_of(int own_row, int own_column, int down, int along) const {
    u32 own = shared_address(at(own_row, own_column));
    asm("" : "+r"(own));
    return own + (down * kPitch + along) * u32(sizeof(Element));
  }

  // Starts copying from `source`, of which `rows` x `columns` exist. The rest becomes zero.
  template <int kThreads>
  DEVICE void fetch(const Element* source, i64 stride, int rows, int columns) {
    constexpr int kAcross = kColumns / kChunk, kDown = kThreads / kAcross;
    static_assert(kThreads % kAcross == 0 && kRows % kDown == 0, "every thread copies as many chunks, one below the other");
    const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * kChunk;
    const Element* from = source + row * stride + column;
    rows = column < columns ? rows - row : 0;
#pragma unroll
    for (int down = 0; down < kRows; down += kDown, from += kDown * stride) {
      if constexpr (kAligned) {
#pragma unroll
        for (int i = 0; i < kChunk; i += 16 / sizeof(Element))
          asm volatile("{.reg .pred absent; setp.le.s32 absent, %2, %3; cp.async.cg.shared.global [%0], [%1], 16, absent;}"
                       ::"r"(address_of(row, column, down, i)), "l"(from + i), "r"(rows), "r"(down) : "memory");
      } else {
        store_whole_chunk(at(row + down, column), load_chunk(from, down < rows ? columns - column : 0));
      }
    }
  }

  // Element `depth` of line `line`, where the lines are the M or N side of a product.
  template <bool kDepthMajor>
  DEVICE const Element* of_line(int line, int depth) const { return kDepthMajor ? at(line, depth) : at(depth, line); }

  // Four 8 x 8 matrices of 16 lines x 16 depths: in an A operand's order, or as two B operands.
  template <bool kDepthMajor, bool kForA>
  DEVICE void load_matrices(u32 (&pairs)[4], int line, int depth) const {
    const int low = lane_index() / 8 % 2 * 8, high = lane_index() / 16 * 8, row = lane_index() % 8;
    const int own_line = (kForA ? low : high) + (kDepthMajor ? row : 0), own_depth = (kForA ? high : low) + (kDepthMajor ? 0 : row);
    const u32 address = kDepthMajor ? address_of(own_line, own_depth, line, depth) : address_of(own_depth, own_line, depth, line);
    if constexpr (kDepthMajor)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address) : "memory");
    else
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address) : "memory");
  }
};

// Eight accumulators (16 x 16) += a (16 x 16) b (16 x 16).
DEVICE void mma(float* sums, const u32* a, const u32 (&b)[4]) {
#pragma unroll
  for (int j = 0; j < 2; ++j)
    asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_TYPE "." PTX_TYPE ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[4 * j]), "+f"(sums[4 * j + 1]), "+f"(sums[4 * j + 2]), "+f"(sums[4 * j + 3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * j]), "r"(b[2 * j + 1]));
}

// One step of a float32 product: `upper` and `lower` belong to this lane's two rows.
template <bool kDepthMajor, int kCount, class Tile>
DEVICE void add_outer_product(float (&sums)[kCount], float upper, float lower, const Tile& b, int line, int depth) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float right = widen(*b.template of_line<kDepthMajor>(line + i / 4 * 8 + lane_index() % 4 * 2 + i % 2, depth));
    sums[i] = fmaf(i / 2 % 2 ? lower : upper, right, sums[i]);
  }
}

// One warp's sums (16 * kBands x 2 * kCount) += the lines of `a` from `a_line` times those of `b` from `b_line`.
// `meanwhile()` runs once, when the products have begun. The bands start `band_stride` lines apart.
template <int kDepth, bool kADepthMajor, bool kBDepthMajor, int kBands, int kCount, class TileA, class TileB, class Meanwhile>
DEVICE void multiply_tiles(float (&sums)[kBands][kCount], const TileA& a, int a_line, const TileB& b, int b_line, Meanwhile meanwhile,
                           int band_stride = 16) {
  if constexpr (kHalfPrecision) {
#pragma unroll
    for (int depth = 0; depth < kDepth; depth += 16) {
      u32 left[kBands][4], right[4];
#pragma unroll
      for (int band = 0; band < kBands; ++band) a.template load_matrices<kADepthMajor, true>(left[band], a_line + band_stride * band, depth);
#pragma unroll
      for (int i = 0; i < kCount; i += 8) {
        b.template load_matrices<kBDepthMajor, false>(right, b_line + 2 * i, depth);
#pragma unroll
        for (int band = 0; band < kBands; ++band) mma(sums[band] + i, left[band], right);
      }
      if (depth == 0) meanwhile();
    }
  } else {
    meanwhile();
    // Summing each tile apart keeps the rounding error of a long sum low.
    float part[kBands][kCount] = {};
#pragma unroll 2
    for (int depth = 0; depth < kDepth; ++depth) {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const int line = a_line + band_stride * band + lane_index() / 4;
        add_outer_product<kBDepthMajor>(part[band], widen(*a.template of_line<kADepthMajor>(line, depth)),
                                        widen(*a.template of_line<kADepthMajor>(line + 8, depth)), b, b_line, depth);
      }
    }
#pragma unroll
    for (int i = 0; i < kBands * kCount; ++i) sums[i / kCount][i % kCount] += part[i / kCount][i % kCount];
  }
}
