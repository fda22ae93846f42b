// The activations and their slopes. NaN passes through each activation.
#pragma once
#include "numeric.cuh"

// The order of ACTIVATIONS in epilogue.py.
enum Activation : int { kIdentity, kGeluErf, kGeluTanh, kRelu, kSwish };

constexpr float kTanhScale = 1.5957691216057308f;  // 2 sqrt(2 / pi)
constexpr float kTanhCubic = 0.044715f;
constexpr float kTailEnd = 6.5f;

DEVICE float relu(float x) {
  float y;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(y) : "f"(x));
  return y;
}

// The normal distribution's mass below -t, for t in [0, kTailEnd], within 3e-7: a minimax fit of its
// logarithm. That is a thousandth of float16's rounding, at a third of the cost of erff.
DEVICE float normal_tail(float t) {
  float power = 2.95216778e-05f;
  power = fmaf(power, t, -0.0007239228f);
  power = fmaf(power, t, 0.00789584126f);
  power = fmaf(power, t, -0.0530904904f);
  power = fmaf(power, t, -0.459020048f);
  power = fmaf(power, t, -1.15112388f);
  return fast_exp2(fmaf(power, t, -1.f));
}

DEVICE float sigmoid(float x) {
  if constexpr (!kHalfPrecision) return 1.f / (1.f + expf(-x));
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(1.f + fast_exp2(-kLog2E * x)));
  return y;
}

template <int kActivation>
DEVICE float sigmoid_gate(float x) {
  return sigmoid(kActivation == kSwish ? x : x * fmaf(x * x, kTanhScale * kTanhCubic, kTanhScale));
}

template <int kActivation>
DEVICE float activate(float x) {
  if constexpr (kActivation == kIdentity) return x;
  else if constexpr (kActivation == kRelu) return relu(x);
  else if constexpr (kActivation != kGeluErf) return x * sigmoid_gate<kActivation>(x);
  else if constexpr (!kHalfPrecision) return x * normcdff(x);
  else {
    const float t = fminf(fabsf(x), kTailEnd);
    return fmaf(-t, normal_tail(t), relu(x));
  }
}

template <int kActivation>
DEVICE float slope(float x) {
  if constexpr (kActivation == kIdentity) return 1.f;
  else if constexpr (kActivation == kRelu) return x > 0.f ? 1.f : 0.f;
  else if constexpr (kActivation != kGeluErf) {
    const float gate = sigmoid_gate<kActivation>(x);
    const float inner = kActivation == kSwish ? 1.f : fmaf(x * x, 3 * kTanhScale * kTanhCubic, kTanhScale);
    return fmaf(x * gate * (1.f - gate), inner, gate);
  } else if constexpr (!kHalfPrecision) return fmaf(x * 0.3989422804014327f, expf(-0.5f * x * x), normcdff(x));
  else {
    const float t = fminf(fabsf(x), kTailEnd);
    const float density = fast_exp2(fmaf(t * t, -0.5f * kLog2E, -1.3257480647361592f));  // log2(sqrt(2 pi))
    const float below = fmaf(-t, density, normal_tail(t));
    return x < 0.f ? below : 1.f - below;
  }
}
