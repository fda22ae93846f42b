// Gated activations, such as GeGLU and SwiGLU. Macro: ACTIVATION.
#pragma once
#include "activation.cuh"

DEVICE float gated(float gate, float up) { return activate<ACTIVATION>(gate) * up; }

struct GateGradients {
  Chunk gates, ups;

  DEVICE GateGradients(const Chunk& d_gated, const Chunk& gate_chunk, const Chunk& up_chunk) {
    const Floats upstream = widen(d_gated), gate = widen(gate_chunk), up = widen(up_chunk);
    Floats d_gate, d_up;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      d_gate[i] = upstream[i] * up[i] * slope<ACTIVATION>(gate[i]);
      d_up[i] = gated(gate[i], upstream[i]);
    }
    gates = narrow(d_gate), ups = narrow(d_up);
  }
};
