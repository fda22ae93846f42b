// Hopper's warpgroup matrix instructions, over boxes that tma.cuh laid out.
//
// Accumulator 4 * j + 2 * h + e of lane 4 * g + t in warp w is row 16 * w + 8 * h + g, column 8 * j + 2 * t + e.
#pragma once
#include "tma.cuh"

// An operand in shared memory: consecutive boxes, each 64 further along M or N, and all 64 deep.
// With kDepthMajor a box's rows run along the summed dimension; otherwise across it.
template <bool kDepthMajor>
struct Operand {
  u32 low;  // the descriptor's address, and its distance between boxes

  DEVICE Operand(u32 address) : low((address & 0x3ffff) >> 4 | (kBoxBytes >> 4) << 16) {}

  // The same boxes, read the other way.
  DEVICE Operand<!kDepthMajor> transposed() const { return reinterpret_cast<const Operand<!kDepthMajor>&>(*this); }

  DEVICE Operand further(int boxes) const {
    Operand moved = *this;
    moved.low += boxes * (kBoxBytes >> 4);
    return moved;
  }

  // The descriptor of the `step`th 16 of the depth: 1,024 bytes between groups of 8 rows, 128-byte swizzle.
  DEVICE u64 at(int step) const {
    constexpr u64 kHigh = u64(1024 >> 4) << 32 | 1ull << 62;
    return kHigh | (low + step * ((kDepthMajor ? 32 : 2048) >> 4));
  }
};

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory"); }

// Keeps the compiler from moving uses of these registers across a fence or a wait.
template <int kCount>
DEVICE void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
DEVICE void pin(u32 (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." PTX_TYPE "." PTX_TYPE " "
#define BIND_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define BIND_16(d, i) BIND_4(d, i), BIND_4(d, i + 4), BIND_4(d, i + 8), BIND_4(d, i + 12)
#define BIND_32(d, i) BIND_16(d, i), BIND_16(d, i + 16)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 NAMES_32 ", " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_96 NAMES_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_128 NAMES_96 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// d (64 x N) = a (64 x 16) b (16 x N), plus d if `add`.
template <int kCount, bool kA, bool kB>
DEVICE void wgmma(float (&d)[kCount], Operand<kA> a, Operand<kB> b, int step, bool add) {
#define INPUTS "l"(a.at(step)), "l"(b.at(step)), "r"(int(add)), "n"(int(!kA)), "n"(int(!kB))
  if constexpr (kCount == 16) {
    asm volatile("{.reg .pred add; setp.ne.b32 add, %18, 0;" WGMMA(32) "{" NAMES_16 "}, %16, %17, add, 1, 1, %19, %20;}"
                 : BIND_16(d, 0) : INPUTS);
  } else if constexpr (kCount == 32) {
    asm volatile("{.reg .pred add; setp.ne.b32 add, %34, 0;" WGMMA(64) "{" NAMES_32 "}, %32, %33, add, 1, 1, %35, %36;}"
                 : BIND_32(d, 0) : INPUTS);
  } else if constexpr (kCount == 64) {
    asm volatile("{.reg .pred add; setp.ne.b32 add, %66, 0;" WGMMA(128) "{" NAMES_64 "}, %64, %65, add, 1, 1, %67, %68;}"
                 : BIND_32(d, 0), BIND_32(d, 32) : INPUTS);
  } else if constexpr (kCount == 96) {
    asm volatile("{.reg .pred add; setp.ne.b32 add, %98, 0;" WGMMA(192) "{" NAMES_96 "}, %96, %97, add, 1, 1, %99, %100;}"
                 : BIND_32(d, 0), BIND_32(d, 32), BIND_32(d, 64) : INPUTS);
  } else {
    static_assert(kCount == 128, "N is 32, 64, 128, 192 or 256");
    asm volatile("{.reg .pred add; setp.ne.b32 add, %130, 0;" WGMMA(256) "{" NAMES_128 "}, %128, %129, add, 1, 1, %131, %132;}"
                 : BIND_32(d, 0), BIND_32(d, 32), BIND_32(d, 64), BIND_32(d, 96) : INPUTS);
  }
#undef INPUTS
}

// The same in FP8, whose boxes are 128 deep. A step is 32 of those, and so as many bytes as before.
template <int kCount>
DEVICE void wgmma_float8(float (&d)[kCount], Operand<true> a, Operand<true> b, int step, bool add) {
#define WGMMA_FLOAT8(N) "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 "
#define INPUTS "l"(a.at(step)), "l"(b.at(step)), "r"(int(add))
  if constexpr (kCount == 32) {
    asm volatile("{.reg .pred add; setp.ne.b32 add, %34, 0;" WGMMA_FLOAT8(64) "{" NAMES_32 "}, %32, %33, add, 1, 1;}"
                 : BIND_32(d, 0) : INPUTS);
  } else if constexpr (kCount == 64) {
    asm volatile("{.reg .pred add; setp.ne.b32 add, %66, 0;" WGMMA_FLOAT8(128) "{" NAMES_64 "}, %64, %65, add, 1, 1;}"
                 : BIND_32(d, 0), BIND_32(d, 32) : INPUTS);
  } else if constexpr (kCount == 96) {
    asm volatile("{.reg .pred add; setp.ne.b32 add, %98, 0;" WGMMA_FLOAT8(192) "{" NAMES_96 "}, %96, %97, add, 1, 1;}"
                 : BIND_32(d, 0), BIND_32(d, 32), BIND_32(d, 64) : INPUTS);
  } else {
    static_assert(kCount == 128, "N is 64, 128, 192 or 256");
    asm volatile("{.reg .pred add; setp.ne.b32 add, %130, 0;" WGMMA_FLOAT8(256) "{" NAMES_128 "}, %128, %129, add, 1, 1;}"
                 : BIND_32(d, 0), BIND_32(d, 32), BIND_32(d, 64), BIND_32(d, 96) : INPUTS);
  }
#undef INPUTS
}

// d (64 x N) += a (64 x 16) b (16 x N), where `a` is 64 x 64 packed accumulators.
template <int kCount, bool kB>
DEVICE void wgmma(float (&d)[kCount], const u32 (&a)[16], Operand<kB> b, int step) {
#define INPUTS "r"(a[4 * step]), "r"(a[4 * step + 1]), "r"(a[4 * step + 2]), "r"(a[4 * step + 3]), "l"(b.at(step)), "n"(int(!kB))
  if constexpr (kCount == 16) {
    asm volatile(WGMMA(32) "{" NAMES_16 "}, {%16, %17, %18, %19}, %20, 1, 1, 1, %21;" : BIND_16(d, 0) : INPUTS);
  } else if constexpr (kCount == 32) {
    asm volatile(WGMMA(64) "{" NAMES_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, %37;" : BIND_32(d, 0) : INPUTS);
  } else {
    static_assert(kCount == 64, "N is 32, 64 or 128");
    asm volatile(WGMMA(128) "{" NAMES_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, %69;" : BIND_32(d, 0), BIND_32(d, 32) : INPUTS);
  }
#undef INPUTS
}

// Starts d = `a` times `b` transposed. Each is 64 rows of `kDepth` elements, in boxes side by side.
template <int kDepth>
DEVICE void start_product(float (&d)[32], Operand<true> a, Operand<true> b) {
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < ceil_div(kDepth, 16); ++k) wgmma(d, a.further(k / 4), b.further(k / 4), k % 4, k > 0);
  wgmma_commit();
}

// Starts d += `a` times `b`.
template <int kCount>
DEVICE void start_product(float (&d)[kCount], u32 (&a)[16], Operand<false> b) {
  pin(d);
  pin(a);
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < 4; ++k) wgmma(d, a, b, k);
  wgmma_commit();
}

// Waits for all but the last `kPending` products started, and hands back their `results`.
template <int kPending, class... Results>
DEVICE void finish_products(Results&... results) {
  wgmma_wait<kPending>();
  (pin(results), ...);
}

// Stores 16 x 16 packed accumulators. Lane l gives the address of row l % 16, chunk l / 16.
DEVICE void store_matrices(u32 address, const u32* pairs) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]) : "memory");
}
