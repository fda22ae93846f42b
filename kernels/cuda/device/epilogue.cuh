// The element-wise steps after a product. See kernels/core/epilogue.py.
//
// Macros: ACTIVATION; DERIVATIVE, whether to multiply by its slope in place of applying it; DROPOUT;
// ALL_STEPS, whether dropout or a residual follows an activation, which in BERT they never do;
// GATED; ROTARY, the head size if heads are rotated. FLOAT8, whether the operands are FP8, in which
// case an activation's result is written in FP8 too. Only Hopper's product has those three.
#pragma once
#include "dropout.cuh"
#include "float8.cuh"
#include "gate.cuh"
#include "rotary.cuh"

// A gated product takes its weight's gate and up halves in turn, 64 columns of each, so that one warp has both.
constexpr bool kInterleaved = GATED && !DERIVATIVE;
constexpr int kInterleave = 64;
constexpr bool kWritesFloat8 = FLOAT8 && ACTIVATION != kIdentity;

struct Epilogue {
  Element* out;            // may be null under kWritesFloat8
  Element* preactivation;  // read under DERIVATIVE; otherwise written, unless null
  const Element* residual;
  Dropout dropout;
  int rows, columns;       // under GATED, of one half
  const Element* turns;
  int rotated_columns;
  const float2* input_scales;
  const Float8Facts* weight_facts;
  Float8Rows float8;

  static constexpr bool kLateSteps = ACTIVATION == kIdentity || ALL_STEPS;

  DEVICE u64 load_key() const { return DROPOUT ? dropout.load_key() : 0; }
  // The matrix that is read alongside the product, if any.
  DEVICE const Element* operand() const { return DERIVATIVE ? preactivation : kLateSteps ? residual : nullptr; }

  // For a column of the product: the same in `out`, and which half of the weight it comes from.
  static DEVICE int out_column(int column) { return kInterleaved ? u32(column) / (2 * kInterleave) * kInterleave + u32(column) % kInterleave : column; }
  static DEVICE bool is_up(int column) { return kInterleaved && column & kInterleave; }
  DEVICE int weight_column(int column) const { return out_column(column) + is_up(column) * columns; }

  // A warp starts 16 rows of the operand on their way to the L2 cache.
  template <int kWidth>
  DEVICE void prefetch_operand(int row, int column) const {
    row += lane_index() / 2, column += lane_index() % 2 * 64;
    if (!operand() || row >= rows) return;
#pragma unroll
    for (int along = 0; along < kWidth; along += 128) {
#pragma unroll
      for (int half = 0; half <= GATED; ++half)
        if (column + along < columns)
          asm volatile("prefetch.global.L2 [%0];" ::"l"(operand() + (i64(row) * (1 + GATED) + half) * columns + column + along));
    }
  }
};

// A warp's unit of epilogue work: a lane has kCount chunks, one below the other, and a row has kAcross lanes.
//
// Making a band starts its loads. A GEMM has few warps, so each step takes all the chunks in straight-line
// code, which lets their latencies overlap.
template <int kAcross, int kCount>
struct Band {
  static constexpr int kDown = 32 / kAcross, kRows = kDown * kCount, kColumns = kAcross * kChunk;
  int row, column;  // of this lane's first chunk
  int rows_left;    // for this lane, from there on
  i64 offset;
  Chunk operands[kCount];
  Chunk seconds[kCount];  // where there are two operands: the ups beside the gates, or the sines beside the cosines
  float lengths[kCount];  // of the FP8 input's rows
  int2 places[ChunkDropout<kCount>::kCalls];  // of the rows for which this lane draws

  static DEVICE int lane_row() { return lane_index() / kAcross; }
  static DEVICE int lane_chunk() { return lane_index() % kAcross; }

  // The top of a region of `rows` by `columns`, down which it can move.
  DEVICE Band(const Epilogue& e, int first_row, int first_column, int rows = kRows, int columns = kColumns)
      : row(first_row + lane_row()), column(e.out_column(first_column + lane_chunk() * kChunk)), offset(i64(row) * e.columns + column),
        operands{}, seconds{}, lengths{}, places{} {
    const bool inside = lane_chunk() * kChunk < columns && column < e.columns;
    rows_left = inside ? min(rows, e.rows - first_row) - lane_row() : 0;
    start_loads(e);
  }

  DEVICE void move_down(const Epilogue& e) {
    row += kRows, rows_left -= kRows, offset += i64(kRows) * e.columns;
    start_loads(e);
  }

  DEVICE void start_loads(const Epilogue& e) {
    if constexpr (ROTARY) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Element* cosines = e.turns + i64(row + i * kDown) * ROTARY + (column & (ROTARY / 2 - 1));
        const int wanted = column < e.rotated_columns ? remaining(e, i) : 0;
        operands[i] = load_chunk(cosines, wanted), seconds[i] = load_chunk(cosines + ROTARY / 2, wanted);
      }
    } else if constexpr (GATED && DERIVATIVE) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Element* gates = e.preactivation + gate_offset(e, i);
        operands[i] = load_chunk(gates, remaining(e, i)), seconds[i] = load_chunk(gates + e.columns, remaining(e, i));
      }
    } else if (DERIVATIVE || e.operand()) {
      load(e, e.operand(), operands);
    }
    if constexpr (kWritesFloat8) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) lengths[i] = e.input_scales[min(row + i * kDown, e.rows - 1)].y;
    }
    if constexpr (DROPOUT) {
#pragma unroll
      for (int i = 0; i < ChunkDropout<kCount>::kCalls; ++i)
        places[i] = e.dropout.locate(min(row + ChunkDropout<kCount>::drawn_chunk(i) * kDown, e.rows - 1));
    }
  }

  // For load_chunk, which asks only whether that is positive when rows are whole chunks.
  DEVICE int remaining(const Epilogue& e, int i) const {
    return kAligned ? rows_left - i * kDown : i * kDown < rows_left ? e.columns - column : 0;
  }

  // Of chunk i, in a matrix whose rows hold gates and then ups.
  DEVICE i64 gate_offset(const Epilogue& e, int i) const { return 2 * (offset + i64(i * kDown) * e.columns) - column; }

  DEVICE void load(const Epilogue& e, const Element* matrix, Chunk (&chunks)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) chunks[i] = load_chunk(matrix + offset + i64(i * kDown) * e.columns, remaining(e, i));
  }

  DEVICE void store(const Epilogue& e, Element* matrix, const Chunk (&chunks)[kCount], bool wanted = true) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) store_chunk(matrix + offset + i64(i * kDown) * e.columns, wanted ? remaining(e, i) : 0, chunks[i]);
  }

  DEVICE Floats activated(const Chunk& chunk, int i) const {
    Floats values = widen(chunk);
    const Floats at = widen(operands[i]);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) values[j] = DERIVATIVE ? values[j] * slope<ACTIVATION>(at[j]) : activate<ACTIVATION>(values[j]);
    return values;
  }

  // chunks = skips + dropout(activated(chunks)), where `keeps` and `scale` are the dropout.
  template <class Keeps>
  DEVICE void combine(Chunk (&chunks)[kCount], const Chunk* skips, Keeps keeps, float scale) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Floats values = activated(chunks[i], i);
      Floats sums = widen(skips[i]);
#pragma unroll
      for (int j = 0; j < kChunk; ++j) sums[j] = fmaf(keeps(i, j) ? values[j] : 0.f, scale, sums[j]);
      chunks[i] = narrow(sums);
    }
  }

  // The other half of a head is a few lanes away.
  DEVICE void finish_rotation(const Epilogue& e, const Chunk (&products)[kCount]) const {
    constexpr int kLanesAway = ROTARY / 2 / kChunk;
    const bool turns = column < e.rotated_columns;
    if (!__any_sync(kAllLanes, turns)) return store(e, e.out, products);
    Chunk chunks[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Chunk partner;
#pragma unroll
      for (int word = 0; word < Chunk::kWords; ++word) partner.words[word] = __shfl_xor_sync(kAllLanes, products[i].words[word], kLanesAway);
      chunks[i] = turned(products[i], partner, operands[i], seconds[i], lane_index() & kLanesAway ? 1.f : -1.f);
#pragma unroll
      for (int word = 0; word < Chunk::kWords; ++word) chunks[i].words[word] = turns ? chunks[i].words[word] : products[i].words[word];
    }
    store(e, e.out, chunks);
  }

  // The lane with a chunk of gates and the one with its ups swap halves, and each finishes four elements.
  DEVICE void finish_gate(const Epilogue& e, const Chunk (&products)[kCount]) const {
    const bool up = e.is_up(lane_chunk() * kChunk);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      u32 results[2];
#pragma unroll
      for (int word = 0; word < 2; ++word) {
        const u32 low = products[i].words[word], high = products[i].words[word + 2];
        const u32 received = __shfl_xor_sync(kAllLanes, up ? low : high, kInterleave / kChunk);
        const float2 gates = unpack(up ? received : low), ups = unpack(up ? high : received);
        results[word] = pack(gated(gates.x, ups.x), gated(gates.y, ups.y));
      }
      asm volatile("{.reg .pred p; setp.gt.s32 p, %3, 0; @p st.global.v2.u32 [%2], {%0, %1};}"
                   ::"r"(results[0]), "r"(results[1]), "l"(e.out + offset + i64(i * kDown) * e.columns + up * kChunk / 2), "r"(remaining(e, i)));
      store_chunk(e.preactivation + gate_offset(e, i) + up * e.columns, e.preactivation ? remaining(e, i) : 0, products[i]);
    }
  }

  DEVICE void finish_gate_gradient(const Epilogue& e, const Chunk (&products)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const GateGradients gradients(products[i], operands[i], seconds[i]);
      store_chunk(e.out + gate_offset(e, i), remaining(e, i), gradients.gates);
      store_chunk(e.out + gate_offset(e, i) + e.columns, remaining(e, i), gradients.ups);
    }
  }

  // No warp sees a whole row of the result, so its scale comes from a bound. By Cauchy-Schwarz, a product is at
  // most the two rows' lengths multiplied. An activation adds nothing to that, and a slope only 13%.
  DEVICE void finish_in_float8(const Epilogue& e, const Chunk (&products)[kCount]) const {
    const Float8Facts facts = *e.weight_facts;
    Chunk chunks[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Floats values = activated(products[i], i);
      const float scale = scale_for(fmaf(lengths[i], facts.longest_row, DERIVATIVE ? 0.f : facts.largest_bias));
      store_float8(e.float8.values + offset + i64(i * kDown) * e.columns, remaining(e, i), values, scale);
      asm volatile("{.reg .pred p; setp.gt.s32 p, %2, 0; @p st.global.v2.f32 [%1], {%0, 0f00000000};}"
                   ::"f"(scale), "l"(e.float8.scales + row + i * kDown), "r"(column == 0 ? remaining(e, i) : 0));
      chunks[i] = narrow(values);
    }
    store(e, e.out, chunks, e.out);
    if (!DERIVATIVE) store(e, e.preactivation, products, e.preactivation);
  }

  // The whole warp calls this with the rounded products.
  DEVICE void finish(const Epilogue& e, const Chunk (&products)[kCount], u64 key) const {
    static_assert(!(GATED || ROTARY) || (kHalfPrecision && kAligned && !DROPOUT), "paired.py sees to it");
    if constexpr (ROTARY) finish_rotation(e, products);
    else if constexpr (kInterleaved) finish_gate(e, products);
    else if constexpr (GATED) finish_gate_gradient(e, products);
    else if constexpr (kWritesFloat8) finish_in_float8(e, products);
    else finish_steps(e, products, key);
  }

  DEVICE void finish_steps(const Epilogue& e, const Chunk (&products)[kCount], u64 key) const {
    Chunk chunks[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) chunks[i] = products[i];
    Chunk late_skips[kCount] = {};
    if (DERIVATIVE && ALL_STEPS && e.residual) load(e, e.residual, late_skips);
    const Chunk* skips = DERIVATIVE ? late_skips : operands;

    if constexpr (DROPOUT) {
      const ChunkDropout<kCount> dropout(e.dropout, key, [&](int call) { return int3{column, places[call].y, places[call].x}; });
      combine(chunks, skips, [&](int i, int j) { return dropout.keeps(i, j); }, e.dropout.scale);
    } else if (ALL_STEPS) {
      combine(chunks, skips, [](int, int) { return true; }, 1.f);
    } else if (ACTIVATION != kIdentity) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) chunks[i] = narrow(activated(chunks[i], i));
    } else if (e.residual) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) chunks[i] = add(chunks[i], skips[i]);
    }
    store(e, e.out, chunks);
    // Last, since a register cannot be reused until its store has read it.
    if (ACTIVATION != kIdentity && !DERIVATIVE) store(e, e.preactivation, products, e.preactivation);
  }
};
