// The element-wise steps after a product, on one chunk of one row. See kernels/epilogue.py.
//
// Macros: ACTIVATION; DERIVATIVE, whether to multiply by its slope in place of applying it; ALL_STEPS.
#pragma once
#include "activation.cuh"
#include "dropout.cuh"

struct Epilogue {
  Element* out;
  Element* preactivation;  // read under DERIVATIVE; otherwise written, unless null
  const Element* residual;
  Dropout dropout;
  int rows, columns;

  // What a chunk needs from global memory, apart so that it can be fetched early.
  struct Inputs {
    Chunk operand;  // the pre-activation under DERIVATIVE, otherwise the residual
    int2 place;
  };

  DEVICE u64 load_key() const { return dropout.threshold ? dropout.load_key() : 0; }

  DEVICE Inputs fetch(int row, int column) const {
    Inputs inputs = {};
    const Element* source = DERIVATIVE ? preactivation : residual;
    if (row >= rows) return inputs;
    if (source) inputs.operand = load_chunk(source + i64(row) * columns + column, columns - column);
    if (dropout.threshold) inputs.place = dropout.locate(row);
    return inputs;
  }

  // Starts the operand's way from memory to the L2 cache.
  DEVICE void prefetch(int row, int column) const {
    const Element* source = DERIVATIVE ? preactivation : residual;
    if (source && row < rows && column < columns)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(source + i64(row) * columns + column));
  }

  // The steps that BERT leaves out around an activation are compiled in under ALL_STEPS alone.
  static constexpr bool kLateSteps = ACTIVATION == kIdentity || ALL_STEPS;

  DEVICE void finish(const Chunk& chunk, const Inputs& inputs, u64 key, int row, int column) const {
    const i64 offset = i64(row) * columns + column;
    const int remaining = row < rows ? columns - column : 0;
    if (ACTIVATION == kIdentity && !residual && !dropout.threshold) return store_chunk(out + offset, remaining, chunk);
    if (ACTIVATION != kIdentity && !DERIVATIVE && preactivation) store_chunk(preactivation + offset, remaining, chunk);

    Floats values = widen(chunk);
    Floats operand = widen(inputs.operand);
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
      values[i] = DERIVATIVE ? values[i] * slope<ACTIVATION>(operand[i]) : activate<ACTIVATION>(values[i]);
    if (kLateSteps && dropout.threshold) drop_chunk(values, dropout, key, inputs.place, column);
    if (kLateSteps && residual) {
      if (DERIVATIVE) operand = widen(load_chunk(residual + offset, remaining));
#pragma unroll
      for (int i = 0; i < kChunk; ++i) values[i] += operand[i];
    }
    store_chunk(out + offset, remaining, narrow(values));
  }
};
