// A gated activation or its gradient, after a product that cannot run it itself. See core/epilogue.py.
//
// Macros: ACTIVATION; DERIVATIVE.
#include "device/gate.cuh"

struct Parameters {
  const Element* preactivation;  // [rows, 2 * columns]
  const Element* d_gated;        // [rows, columns], under DERIVATIVE
  Element* out;
  int rows, columns;
};

constexpr int kThreads = 256;

extern "C" __global__ void __launch_bounds__(kThreads) gate(const __grid_constant__ Parameters p) {
  const u32 across = ceil_div(p.columns, kChunk);
  const i64 index = i64(blockIdx.x) * kThreads + threadIdx.x, row = index / across;
  if (row >= p.rows) return;
  const int column = (index - row * across) * kChunk, remaining = p.columns - column;
  const i64 narrow_at = row * p.columns + column, wide_at = narrow_at + row * p.columns;
  const Chunk gates = load_chunk(p.preactivation + wide_at, remaining);
  const Chunk ups = load_chunk(p.preactivation + wide_at + p.columns, remaining);
  if constexpr (DERIVATIVE) {
    const GateGradients gradients(load_chunk(p.d_gated + narrow_at, remaining), gates, ups);
    store_chunk(p.out + wide_at, remaining, gradients.gates);
    store_chunk(p.out + wide_at + p.columns, remaining, gradients.ups);
  } else {
    Floats values = widen(gates);
    const Floats factors = widen(ups);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = gated(values[i], factors[i]);
    store_chunk(p.out + narrow_at, remaining, narrow(values));
  }
}
