// Rotary positions. See Rotation in core/positions.py. Its table has elements as wide as the heads'.
#pragma once
#include "numeric.cuh"

// Two neighbouring cosines or sines.
DEVICE float2 load_turn_pair(const Element* at) {
  if constexpr (kHalfPrecision) return unpack_as<kFloat16>(__ldg(reinterpret_cast<const u32*>(at)));
  else return __ldg(reinterpret_cast<const float2*>(at));
}

DEVICE float turn_in(const Chunk& turns, int i) {
  if constexpr (!kHalfPrecision) return __uint_as_float(turns.words[i]);
  const float2 pair = unpack_as<kFloat16>(turns.words[i / 2]);
  return i % 2 ? pair.y : pair.x;
}

// own * cosines + sign * partner * sines. Turning forward, the sign is -1 in the first half of a head.
DEVICE Chunk turned(const Chunk& own, const Chunk& partner, const Chunk& cosines, const Chunk& sines, float sign) {
  Floats values = widen(own);
  const Floats others = widen(partner);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) values[i] = fmaf(sign, others[i] * turn_in(sines, i), values[i] * turn_in(cosines, i));
  return narrow(values);
}
