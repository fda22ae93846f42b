// The activations and their slopes. NaN passes through each activation.
#pragma once
#include "numeric.cuh"

// The order of ACTIVATIONS in epilogue.py.
enum Activation : int { kIdentity, kGeluErf, kGeluTanh, kRelu, kSwish, kTanh };

constexpr float kTanhScale = 1.5957691216057308f;  // 2 sqrt(2 / pi)
constexpr float kTanhCubic = 0.044715f;

DEVICE float relu(float x) {
  float y;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(y) : "f"(x));
  return y;
}

// 2 to the power of a polynomial in t, whose coefficients come highest first.
template <class... Rest>
DEVICE float exp2_of_polynomial(float t, float sum, Rest... rest) {
  ((sum = fmaf(sum, t, rest)), ...);
  return fast_exp2(sum);
}

// Half precision gets erf GELU and its slope at -t, for t >= 0, from weighted minimax fits of their logarithms,
// at a third of the cost of erff. They are within 3e-6 and 2e-6, far below float16's rounding. The polynomials
// fall without bound, so a large t needs no clamp.
DEVICE float normal_tail(float t) {
  return exp2_of_polynomial(t, -0.00043526973f, 0.0068340795f, -0.051301125f, -0.46034738f, -1.1507996f, -1.f);
}

DEVICE float gelu_slope_below(float t) {
  constexpr float kRoot = 0.75179152f;
  return (kRoot - t) * exp2_of_polynomial(t, -1.3682218e-05f, 0.0002770779f, -0.0025146503f, 0.0138788065f,
                                          -0.05379818f, -0.56123877f, -0.3830761f, -0.5884084f);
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
  else if constexpr (kActivation == kTanh) return tanhf(x);
  else if constexpr (kActivation != kGeluErf) return x * sigmoid_gate<kActivation>(x);
  else if constexpr (!kHalfPrecision) return x * normcdff(x);
  else return fmaf(-fabsf(x), normal_tail(fabsf(x)), relu(x));
}

template <int kActivation>
DEVICE float slope(float x) {
  if constexpr (kActivation == kIdentity) return 1.f;
  else if constexpr (kActivation == kRelu) return x > 0.f ? 1.f : 0.f;
  else if constexpr (kActivation == kTanh) return fmaf(-tanhf(x), tanhf(x), 1.f);
  else if constexpr (kActivation != kGeluErf) {
    const float gate = sigmoid_gate<kActivation>(x);
    const float inner = kActivation == kSwish ? 1.f : fmaf(x * x, 3 * kTanhScale * kTanhCubic, kTanhScale);
    return fmaf(x * gate * (1.f - gate), inner, gate);
  } else if constexpr (!kHalfPrecision) return fmaf(x * 0.3989422804014327f, expf(-0.5f * x * x), normcdff(x));
  else {
    const float below = gelu_slope_below(fabsf(x));
    return x < 0.f ? below : 1.f - below;
  }
}
