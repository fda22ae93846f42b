// Dropout bits. kernels/core/dropout.py defines them; this file must draw the same.
#pragma once
#include "numeric.cuh"

struct Dropout {
  const u64* key_pointer;   // null: use `key`
  u64 key;
  const int2* coordinates;  // each row's (sequence, position); null: (0, row)
  u32 site;
  u32 threshold;            // 0: no dropout
  float scale;
  float keep_rate;
  u32 threshold_planes[8];  // all ones where the threshold's bit is 0

  DEVICE u64 load_key() const { return key_pointer ? *key_pointer : key; }
  DEVICE int2 locate(int row) const { return coordinates ? coordinates[row] : int2{0, row}; }
};

// (low, high). Written in C++, each product would cost a second instruction.
DEVICE uint2 multiply_wide(u32 a, u32 b) {
  uint2 halves;
  asm("{.reg .b64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide;}" : "=r"(halves.x), "=r"(halves.y) : "r"(a), "r"(b));
  return halves;
}

DEVICE uint4 philox(u64 key, uint4 counter) {
#pragma unroll
  for (u32 round = 0; round < 7; ++round) {
    const uint2 first = multiply_wide(counter.x, 0xD2511F53u), second = multiply_wide(counter.z, 0xCD9E8D57u);
    counter = {second.y ^ counter.y ^ (u32(key) + round * 0x9E3779B9u), second.x,
               first.y ^ counter.w ^ (u32(key >> 32) + round * 0xBB67AE85u), first.x};
  }
  return counter;
}

// The decisions of kCount chunks of one thread.
template <int kCount>
struct ChunkDropout {
  uint2 draws[kCount];
  u32 largest_dropped;

  // One Philox call covers 16 columns, so neighbouring lanes share the calls: each draws for every other chunk.
  static constexpr int kCalls = ceil_div(kCount, 2);
  static DEVICE int drawn_chunk(int call) { return min(2 * call + int(threadIdx.x % 2), kCount - 1); }

  // `counter(call)` gives the (column, position, sequence) of `drawn_chunk(call)`. The whole warp must come
  // here, with each odd lane's chunks right after its even neighbour's.
  template <class Counter>
  DEVICE ChunkDropout(const Dropout& dropout, u64 key, Counter counter) : largest_dropped((dropout.threshold << 24) - 1) {
    const bool odd = threadIdx.x % 2;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const int other = i + 1 < kCount ? i + 1 : i;
      const int3 at = counter(i / 2);
      const uint4 words = philox(key, {u32(at.x) / 16, u32(at.y), u32(at.z), dropout.site});
      const uint2 received = {__shfl_xor_sync(kAllLanes, odd ? words.x : words.z, 1),
                              __shfl_xor_sync(kAllLanes, odd ? words.y : words.w, 1)};
      draws[other] = odd ? uint2{words.z, words.w} : received;
      draws[i] = odd ? received : uint2{words.x, words.y};
    }
  }

  DEVICE bool keeps(int chunk, int element) const {
    return (element < 4 ? draws[chunk].x : draws[chunk].y) << (24 - element % 4 * 8) > largest_dropped;
  }
};

// The decisions of one head of one sequence, a word for each thread's share of 16 queries x 64 keys.
struct AttentionDropout {
  uint4 seed;

  DEVICE AttentionDropout(const Dropout& dropout, int sequence, int head)
      : seed(philox(dropout.load_key(), {u32(head), 0xffffffffu, u32(sequence), dropout.site})) {}

  // The word of lane `lane` in a warp that holds queries from 16 * `query_block`, and keys from 64 * `key_block`.
  DEVICE u32 draw(const Dropout& dropout, int query_block, int key_block, int lane) const {
    const u32 row = query_block * 8 + lane / 4, column = key_block * 4 + lane % 4;
    u32 kept = dropout.threshold < 256 ? ~0u : 0u;
    const u32 possible = kept;
#pragma unroll
    for (u32 call = 0; call < 2; ++call) {
      const uint4 words = philox(0, {seed.x ^ row, seed.y, seed.z ^ (2 * column + call), seed.w});
      const u32 planes[4] = {words.x, words.y, words.z, words.w};
      // Compares 32 numbers with the threshold at once, from the lowest bit up. 0xe8 is the majority.
#pragma unroll
      for (int bit = 0; bit < 4; ++bit)
        asm("lop3.b32 %0, %0, %1, %2, 0xe8;" : "+r"(kept) : "r"(planes[bit]), "r"(dropout.threshold_planes[4 * call + bit]));
    }
    return kept & possible;
  }

  // Whether accumulator `index` of the thread that drew `word` is kept.
  static DEVICE bool keeps(u32 word, int index) { return word & 1u << (index % 4 * 8 + 7 - index / 4); }

  // An AND mask for accumulators 2 * `pair` and 2 * `pair` + 1, once packed into 16 bits each.
  static DEVICE u32 pair_mask(u32 word, int pair) {
    u32 mask;  // a selector of 8 + n fills a byte with the top bit of byte n
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(mask) : "r"(word << pair / 2), "r"(pair % 2 ? 0xbbaa : 0x9988));
    return mask;
  }
};
