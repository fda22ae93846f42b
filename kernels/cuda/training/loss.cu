// Mean cross-entropy, and its gradient. A block takes one row of logits. See ops/loss.py.
#include "device/block.cuh"

constexpr int kThreads = 256;

struct Parameters {
  const Element* logits;  // [rows, columns], of which the first `classes` count
  const int* labels;      // negative: the row is ignored
  float4* row_figures;    // the largest logit, the sum of exponentials relative to it, the loss, and 1 for a hit
  const float* earlier;   // a loss to add, or null
  const float* d_loss;
  float *loss, *accuracy;
  Element* d_logits;
  int rows, columns, classes, count;
};

// Calls visit(column, logits) for each of this thread's chunks. Those that are no class are minus infinity.
template <class Visit>
DEVICE void for_each_chunk(const Parameters& p, Visit visit) {
#pragma unroll 4
  for (int column = threadIdx.x * kChunk; column < p.columns; column += kThreads * kChunk) {
    Floats logits = widen(load_chunk(p.logits + i64(blockIdx.x) * p.columns + column, p.columns - column));
#pragma unroll
    for (int i = 0; i < kChunk; ++i) logits[i] = column + i < p.classes ? logits[i] : -infinity();
    visit(column, logits);
  }
}

DEVICE float exponential(float x) { return kHalfPrecision ? fast_exp2(x * kLog2E) : expf(x); }

extern "C" __global__ void __launch_bounds__(kThreads) row_losses(const __grid_constant__ Parameters p) {
  await_earlier_kernels();
  float largest = -infinity();
  for_each_chunk(p, [&](int, const Floats& logits) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) largest = fmaxf(largest, logits[i]);
  });
  largest = block_max<kThreads>(largest);
  float sum = 0.f;
  int prediction = p.classes;  // the first of the largest
  for_each_chunk(p, [&](int column, const Floats& logits) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      sum += exponential(logits[i] - largest);
      if (logits[i] == largest) prediction = min(prediction, column + i);
    }
  });
  sum = block_sum<kThreads>(sum), prediction = -block_max<kThreads>(-prediction);
  if (threadIdx.x > 0) return;
  const int label = p.labels[blockIdx.x];
  const float own = u32(label) < u32(p.classes) ? widen(p.logits[i64(blockIdx.x) * p.columns + label]) : __int_as_float(0x7fc00000);
  p.row_figures[blockIdx.x] = {largest, sum, label < 0 ? 0.f : logf(sum) + (largest - own), float(prediction == label)};
}

extern "C" __global__ void __launch_bounds__(kThreads) mean_loss(const __grid_constant__ Parameters p) {
  await_earlier_kernels();
  double loss = 0., hits = 0.;
  for (int row = threadIdx.x; row < p.rows; row += kThreads) loss += p.row_figures[row].z, hits += p.row_figures[row].w;
  loss = block_sum<kThreads>(loss), hits = block_sum<kThreads>(hits);
  if (threadIdx.x == 0) *p.loss = float(loss / p.count) + (p.earlier ? *p.earlier : 0.f), *p.accuracy = hits / p.count;
}

extern "C" __global__ void __launch_bounds__(kThreads) loss_gradient(const __grid_constant__ Parameters p) {
  await_earlier_kernels();
  const int label = p.labels[blockIdx.x];
  const float4 figures = p.row_figures[blockIdx.x];
  const float weight = *p.d_loss / p.count, inverse = 1.f / figures.y;
  for_each_chunk(p, [&](int column, Floats values) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = label < 0 ? 0.f : fmaf(exponential(values[i] - figures.x), inverse, -float(column + i == label)) * weight;
    store_chunk(p.d_logits + i64(blockIdx.x) * p.columns + column, p.columns - column, narrow(values));
  });
}
