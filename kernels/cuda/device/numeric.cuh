// Element types and 8-element chunks. Everything is PTX, so that NVRTC needs no CUDA headers.
//
// Macros: DTYPE, the element type; ALIGNED, whether every row is whole chunks on 16-byte boundaries.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// The order of NUMPY_DTYPES in buffer.py.
enum Dtype : int { kFloat32, kFloat16, kBfloat16, kFloat64, kBool, kUint8, kInt8, kInt16, kInt32, kInt64 };

constexpr u32 kAllLanes = 0xffffffffu;
constexpr float kLog2E = 1.4426950408889634f;
constexpr int kChunk = 8;

__host__ DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
DEVICE float infinity() { return __int_as_float(0x7f800000); }
DEVICE int lane_index() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the value is the same across the warp.
DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

// A kernel that `starts_early` (runtime.py) may begin while the one before it ends. Every thread must come here
// before it touches global memory.
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

template <int kLanes = 32>
DEVICE float sum_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Two 16-bit floats in one register, `low` at the lower address.
template <int kDtype>
DEVICE u32 pack_as(float low, float high) {
  u32 pair;
  if constexpr (kDtype == kFloat16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <int kDtype>
DEVICE float2 unpack_as(u32 pair) {
  if constexpr (kDtype == kBfloat16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  float2 values;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(values.x), "=f"(values.y) : "r"(pair));
  return values;
}

// One element of an array whose dtype is known only at run time.
DEVICE float load_any(const void* data, i64 index, int dtype) {
  switch (dtype) {
    case kFloat32: return static_cast<const float*>(data)[index];
    case kFloat16: return unpack_as<kFloat16>(static_cast<const u16*>(data)[index]).x;
    case kBfloat16: return unpack_as<kBfloat16>(static_cast<const u16*>(data)[index]).x;
    case kFloat64: return static_cast<const double*>(data)[index];
    case kInt8: return static_cast<const signed char*>(data)[index];
    case kInt16: return static_cast<const short*>(data)[index];
    case kInt32: return static_cast<const int*>(data)[index];
    case kInt64: return static_cast<const i64*>(data)[index];
    default: return static_cast<const u8*>(data)[index];
  }
}

DEVICE u32 pack_any(float low, float high, int dtype) {
  return dtype == kFloat16 ? pack_as<kFloat16>(low, high) : pack_as<kBfloat16>(low, high);
}

DEVICE void store_any(void* data, i64 index, int dtype, float value) {
  if (dtype == kFloat32) static_cast<float*>(data)[index] = value;
  else static_cast<u16*>(data)[index] = pack_any(value, 0.f, dtype);
}

#ifdef DTYPE
constexpr bool kHalfPrecision = DTYPE != kFloat32;
constexpr bool kAligned = ALIGNED;

#if DTYPE == 0
using Element = float;
DEVICE float widen(Element x) { return x; }
DEVICE Element narrow(float x) { return x; }
#else
using Element = u16;
DEVICE float widen(Element x) { return unpack_as<DTYPE>(x).x; }
DEVICE Element narrow(float x) { return pack_as<DTYPE>(x, 0.f); }
#endif

#if DTYPE == 1
#define PTX_TYPE "f16"
#else
#define PTX_TYPE "bf16"
#endif

DEVICE u32 pack(float low, float high) { return pack_as<DTYPE>(low, high); }
DEVICE float2 unpack(u32 pair) { return unpack_as<DTYPE>(pair); }

// Eight consecutive elements, as they lie in memory.
struct alignas(16) Chunk {
  static constexpr int kWords = kChunk * sizeof(Element) / 4;
  u32 words[kWords];
};

struct Floats {
  float at[kChunk];
  DEVICE float& operator[](int i) { return at[i]; }
  DEVICE float operator[](int i) const { return at[i]; }
};

DEVICE Floats widen(const Chunk& chunk) {
  Floats values;
#pragma unroll
  for (int i = 0; i < Chunk::kWords; ++i) {
    if constexpr (kHalfPrecision) {
      const float2 pair = unpack(chunk.words[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    } else {
      values[i] = __uint_as_float(chunk.words[i]);
    }
  }
  return values;
}

DEVICE Chunk narrow(const Floats& values) {
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < Chunk::kWords; ++i) {
    if constexpr (kHalfPrecision) chunk.words[i] = pack(values[2 * i], values[2 * i + 1]);
    else chunk.words[i] = __float_as_uint(values[i]);
  }
  return chunk;
}

// The sums, each rounded once.
DEVICE Chunk add(Chunk a, const Chunk& b) {
  constexpr u32 kOnes = DTYPE == kFloat16 ? 0x3c003c00 : 0x3f803f80;
#pragma unroll
  for (int i = 0; i < Chunk::kWords; ++i) {
    if constexpr (kHalfPrecision) asm("fma.rn." PTX_TYPE "x2 %0, %0, %1, %2;" : "+r"(a.words[i]) : "r"(kOnes), "r"(b.words[i]));
    else a.words[i] = __float_as_uint(__uint_as_float(a.words[i]) + __uint_as_float(b.words[i]));
  }
  return a;
}

DEVICE float add_dot(float sum, const Chunk& a, const Chunk& b) {
  const Floats left = widen(a), right = widen(b);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sum = fmaf(left[i], right[i], sum);
  return sum;
}

DEVICE Chunk load_whole_chunk(const void* source) {
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < Chunk::kWords; i += 4) {
    const uint4 part = static_cast<const uint4*>(source)[i / 4];
    chunk.words[i] = part.x, chunk.words[i + 1] = part.y, chunk.words[i + 2] = part.z, chunk.words[i + 3] = part.w;
  }
  return chunk;
}

DEVICE void store_whole_chunk(void* target, const Chunk& chunk) {
#pragma unroll
  for (int i = 0; i < Chunk::kWords; i += 4)
    static_cast<uint4*>(target)[i / 4] = {chunk.words[i], chunk.words[i + 1], chunk.words[i + 2], chunk.words[i + 3]};
}

// From global memory, where `remaining` elements exist from `source` on; it may be negative. The others read
// as zero. The predicate is explicit because the compiler would branch around each access.
DEVICE Chunk load_chunk(const Element* source, int remaining) {
  Chunk chunk = {};
  if constexpr (kAligned) {
#pragma unroll
    for (int i = 0; i < Chunk::kWords; i += 4)
      asm volatile("{.reg .pred p; setp.gt.s32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
                   : "+r"(chunk.words[i]), "+r"(chunk.words[i + 1]), "+r"(chunk.words[i + 2]), "+r"(chunk.words[i + 3])
                   : "l"(source + i), "r"(remaining));
  } else {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i >= remaining) continue;
      if constexpr (kHalfPrecision) chunk.words[i / 2] |= u32(source[i]) << (i % 2 * 16);
      else chunk.words[i] = __float_as_uint(source[i]);
    }
  }
  return chunk;
}

DEVICE void store_chunk(Element* target, int remaining, const Chunk& chunk) {
  if constexpr (kAligned) {
#pragma unroll
    for (int i = 0; i < Chunk::kWords; i += 4)
      asm volatile("{.reg .pred p; setp.gt.s32 p, %5, 0; @p st.global.v4.u32 [%4], {%0, %1, %2, %3};}"
                   ::"r"(chunk.words[i]), "r"(chunk.words[i + 1]), "r"(chunk.words[i + 2]), "r"(chunk.words[i + 3]),
                   "l"(target + i), "r"(remaining));
  } else {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i >= remaining) continue;
      if constexpr (kHalfPrecision) target[i] = u16(chunk.words[i / 2] >> (i % 2 * 16));
      else target[i] = __uint_as_float(chunk.words[i]);
    }
  }
}
#endif

template <int kCount>
DEVICE void fill(float (&values)[kCount], float value) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = value;
}

// Dynamic shared memory. No kernel that uses it has static shared memory, so the alignment holds.
extern __shared__ __align__(1024) u8 shared_memory[];

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
