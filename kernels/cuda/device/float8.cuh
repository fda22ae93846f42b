// Rounding to FP8 (E4M3). See kernels/core/float8.py.
#pragma once
#include "numeric.cuh"

DEVICE float scale_for(float bound) {
  const u32 exponent = __float_as_uint(bound) >> 23 & 0xff;
  return __uint_as_float((exponent == 0xff ? exponent : max(exponent, 34u) - 7) << 23);
}

// Exact for a finite power of two.
DEVICE float inverse_of_scale(float scale) { return __uint_as_float(0x7f000000u - __float_as_uint(scale)); }

// Four values in one register, `a` at the lowest address. Callers make sure of the card.
DEVICE u32 pack_float8(float a, float b, float c, float d) {
  u32 word = 0;
#if __CUDA_ARCH__ >= 890
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high};}" : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d));
#endif
  return word;
}

// Float8Matrix.facts
struct alignas(16) Float8Facts {
  float scale, longest_row, largest_bias, unused;
};

struct Float8Rows {
  u8* values;
  float2* scales;  // of each row: its scale and its length
};

#ifdef DTYPE
// Stores a chunk divided by `scale`, if `remaining` is positive.
DEVICE void store_float8(u8* target, int remaining, const Floats& x, float scale) {
  const float by = inverse_of_scale(scale);
  const u32 low = pack_float8(x[0] * by, x[1] * by, x[2] * by, x[3] * by), high = pack_float8(x[4] * by, x[5] * by, x[6] * by, x[7] * by);
  asm volatile("{.reg .pred p; setp.gt.s32 p, %3, 0; @p st.global.v2.u32 [%2], {%0, %1};}" ::"r"(low), "r"(high), "l"(target), "r"(remaining));
}
#endif
