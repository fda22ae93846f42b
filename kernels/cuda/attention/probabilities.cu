// Softmax, dropout and masks over scores that lie in memory. See ops/probabilities.py and keep_bits.py.
#include "device/dropout.cuh"

constexpr int kThreads = 128;

DEVICE i64 thread_number() { return i64(blockIdx.x) * kThreads + threadIdx.x; }

struct HidingParameters {
  const float* flags;
  float* out;
  i64 size;
};

extern "C" __global__ void __launch_bounds__(kThreads) hiding_mask(const __grid_constant__ HidingParameters p) {
  const i64 index = thread_number();
  if (index < p.size) p.out[index] = p.flags[index] != 0.f ? -infinity() : 0.f;
}

struct FactorParameters {
  float* out;
  Dropout dropout;
  int heads, queries, keys;
};

// A warp for each 16 queries x 64 keys, which is how the attention kernels draw.
extern "C" __global__ void __launch_bounds__(kThreads) attention_factors(const __grid_constant__ FactorParameters p) {
  const i64 warp = thread_number() / 32;
  const int across = ceil_div(p.keys, 64), down = ceil_div(p.queries, 16), lane = lane_index();
  const int key_block = warp % across, query_block = warp / across % down;
  const i64 head = warp / across / down;
  if (head >= p.heads) return;
  const u32 word = AttentionDropout(p.dropout, 0, head).draw(p.dropout, query_block, key_block, lane);
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int query = 16 * query_block + i / 2 % 2 * 8 + lane / 4, key = 64 * key_block + i / 4 * 8 + lane % 4 * 2 + i % 2;
    if (query < p.queries && key < p.keys)
      p.out[(head * p.queries + query) * p.keys + key] = AttentionDropout::keeps(word, i) ? p.dropout.scale : 0.f;
  }
}

struct DrawParameters {
  u8* bits;
  u64 threshold;
  i64 size;
  Dropout dropout;  // for its key alone
  int heads, queries, keys;
};

// A thread for each byte, whose bits may belong to several rows.
extern "C" __global__ void __launch_bounds__(kThreads) draw_keep_bits(const __grid_constant__ DrawParameters p) {
  const i64 first = thread_number() * 8;
  if (first >= p.size) return;
  const u64 key = p.dropout.load_key();
  u32 byte = 0;
  for (int bit = 0; bit < 8 && first + bit < p.size; ++bit) {
    const i64 row = (first + bit) / p.keys, matrix = row / p.queries;
    const u32 column = (first + bit) % p.keys;
    const uint4 draws = philox(key, {column / 4, u32(row % p.queries), u32(matrix / p.heads), u32(matrix % p.heads)});
    const u32 draw = column & 2 ? (column & 1 ? draws.w : draws.z) : (column & 1 ? draws.y : draws.x);
    byte |= u32(draw >= p.threshold) << bit;
  }
  p.bits[first / 8] = byte;
}

struct CopyParameters {
  const u8* given;
  u8* bits;
  i64 stride, size;
};

extern "C" __global__ void __launch_bounds__(kThreads) copy_keep_bits(const __grid_constant__ CopyParameters p) {
  const i64 index = thread_number();
  if (index < p.size) p.bits[index] = p.given[index * p.stride];
}

// Both directions give each row to a warp.
struct Rows {
  const float* source;  // the scores, or the gradient of the dropped probabilities
  const u8* bits;
  void* probabilities;
  void* out;            // the dropped probabilities, or the gradient of the scores
  i64 rows;
  int keys, probability_dtype, out_dtype;
  float scale;

  DEVICE float drop(float value, i64 index) const { return bits[index / 8] >> (index % 8) & 1 ? value * scale : 0.f; }
};

struct SoftmaxParameters {
  Rows rows;
  const void* mask;
  i64 mask_strides[4];
  int mask_dtype, heads, queries;
};

DEVICE float rounded_to(int dtype, float value) {
  if (dtype == kFloat16) return unpack_as<kFloat16>(pack_as<kFloat16>(value, 0.f)).x;
  return dtype == kBfloat16 ? unpack_as<kBfloat16>(pack_as<kBfloat16>(value, 0.f)).x : value;
}

extern "C" __global__ void __launch_bounds__(kThreads) softmax_dropout(const __grid_constant__ SoftmaxParameters p) {
  const Rows& r = p.rows;
  const i64 row = thread_number() / 32;
  if (row >= r.rows) return;
  const i64 first = row * r.keys, matrix = row / p.queries;
  const i64 mask_first =
      matrix / p.heads * p.mask_strides[0] + matrix % p.heads * p.mask_strides[1] + row % p.queries * p.mask_strides[2];
  const auto score = [&](int key) {
    return r.source[first + key] + load_any(p.mask, mask_first + key * p.mask_strides[3], p.mask_dtype);
  };

  float largest = -infinity(), total = 0.f;
  for (int key = lane_index(); key < r.keys; key += 32) largest = fmaxf(largest, score(key));
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  if (largest == -infinity()) largest = 0.f;
  for (int key = lane_index(); key < r.keys; key += 32) total += expf(score(key) - largest);
  total = sum_lanes(total);
  if (total == 0.f) total = 1.f;

  for (int key = lane_index(); key < r.keys; key += 32) {
    const float probability = rounded_to(r.probability_dtype, expf(score(key) - largest) / total);
    store_any(r.probabilities, first + key, r.probability_dtype, probability);
    store_any(r.out, first + key, r.out_dtype, r.drop(probability, first + key));
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) softmax_dropout_gradient(const __grid_constant__ Rows r) {
  const i64 row = thread_number() / 32;
  if (row >= r.rows) return;
  const i64 first = row * r.keys + lane_index(), end = (row + 1) * r.keys;
  float mean = 0.f;
  for (i64 i = first; i < end; i += 32) mean = fmaf(load_any(r.probabilities, i, r.probability_dtype), r.drop(r.source[i], i), mean);
  mean = sum_lanes(mean);
  for (i64 i = first; i < end; i += 32)
    store_any(r.out, i, r.out_dtype, load_any(r.probabilities, i, r.probability_dtype) * (r.drop(r.source[i], i) - mean));
}
