// Attention of one token over cached keys and values, a block for each head of each sequence.
//
// A team of lanes holds one key, a chunk each. The block's teams take the keys in turn, each with a running
// softmax of its own, and are merged in a fixed order. The cache is read once and nothing else is stored.
//
// Macros: HEAD_SIZE.
#include "device/numeric.cuh"

constexpr int kThreads = 128;
constexpr int kAhead = 4;  // keys whose loads a team has in flight
constexpr int kTeam = HEAD_SIZE <= 32 ? 4 : HEAD_SIZE <= 64 ? 8 : HEAD_SIZE <= 128 ? 16 : 32;
constexpr int kTeams = kThreads / kTeam;
static_assert(HEAD_SIZE <= kTeam * kChunk, "a team holds a whole head");

struct Parameters {
  const Element* rows;  // [batch, 3, heads, size] for steps, [batch, heads, size] for memory
  const int* counts;    // the position, or each sequence's length
  Element *keys, *values, *context;
  i64 sequence_stride, key_stride;
  int heads, longest;
  float scale;
};

DEVICE int team_index() { return threadIdx.x / kTeam; }
DEVICE int own_column() { return threadIdx.x % kTeam * kChunk; }
DEVICE Chunk load_own(const Element* head) { return load_chunk(head + own_column(), HEAD_SIZE - own_column()); }

DEVICE i64 cache_offset(const Parameters& p) {
  return blockIdx.x / p.heads * p.sequence_stride + i64(blockIdx.x % p.heads) * HEAD_SIZE;
}

// exp(score - largest), where a score of minus infinity stands for no key at all.
DEVICE float weight_of(float score, float largest) {
  return score == -infinity() ? 0.f : fast_exp2((score - largest) * kLog2E);
}

struct Partial {
  float largest, total;
  Floats sums;
};

DEVICE Partial attend_as_team(const Parameters& p, const Floats& query, int length) {
  const Element *keys = p.keys + cache_offset(p), *values = p.values + cache_offset(p);
  Partial own = {-infinity(), 0.f, {}};
  // Every thread makes the same number of rounds, because the shuffles need whole warps.
  for (int first = 0; first < length; first += kAhead * kTeams) {
    Chunk key[kAhead] = {}, value[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int index = first + i * kTeams + team_index();
      if (index < length) key[i] = load_own(keys + index * p.key_stride), value[i] = load_own(values + index * p.key_stride);
    }
    float scores[kAhead], largest = own.largest;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const Floats elements = widen(key[i]);
      float product = 0.f;
#pragma unroll
      for (int j = 0; j < kChunk; ++j) product = fmaf(query[j], elements[j], product);
      product = sum_lanes<kTeam>(product);
      scores[i] = first + i * kTeams + team_index() < length ? __fmul_rn(product, p.scale) : -infinity();
      largest = fmaxf(largest, scores[i]);
    }
    const float rescaling = weight_of(own.largest, largest);
    own.largest = largest;
    own.total *= rescaling;
#pragma unroll
    for (int j = 0; j < kChunk; ++j) own.sums[j] *= rescaling;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const float weight = weight_of(scores[i], largest);
      const Floats elements = widen(value[i]);
      own.total += weight;
#pragma unroll
      for (int j = 0; j < kChunk; ++j) own.sums[j] = fmaf(weight, elements[j], own.sums[j]);
    }
  }
  return own;
}

DEVICE void attend(const Parameters& p, const Chunk& query, int length) {
  __shared__ float maxima[kTeams], totals[kTeams], sums[kTeams][kTeam * kChunk];
  const Partial own = attend_as_team(p, widen(query), length);
  if (own_column() == 0) maxima[team_index()] = own.largest, totals[team_index()] = own.total;
#pragma unroll
  for (int j = 0; j < kChunk; ++j) sums[team_index()][own_column() + j] = own.sums[j];
  __syncthreads();

  for (int column = threadIdx.x; column < HEAD_SIZE; column += kThreads) {
    float largest = -infinity(), total = 0.f, sum = 0.f;
#pragma unroll
    for (int team = 0; team < kTeams; ++team) largest = fmaxf(largest, maxima[team]);
#pragma unroll
    for (int team = 0; team < kTeams; ++team) {
      const float weight = weight_of(maxima[team], largest);
      total = fmaf(weight, totals[team], total);
      sum = fmaf(weight, sums[team][column], sum);
    }
    p.context[i64(blockIdx.x) * HEAD_SIZE + column] = narrow(total == 0.f ? 0.f : sum / total);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) attend_to_steps(const __grid_constant__ Parameters p) {
  const i64 width = i64(p.heads) * HEAD_SIZE;
  const Element* head = p.rows + blockIdx.x / p.heads * 3 * width + i64(blockIdx.x % p.heads) * HEAD_SIZE;
  const Chunk query = load_own(head);
  const int position = max(0, min(*p.counts, p.longest - 1));
  if (team_index() < 2) {  // the first team stores the key, and the second the value
    Element* target = (team_index() ? p.values : p.keys) + cache_offset(p) + position * p.key_stride;
    store_chunk(target + own_column(), HEAD_SIZE - own_column(), load_own(head + (1 + team_index()) * width));
  }
  __syncthreads();
  attend(p, query, position + 1);
}

extern "C" __global__ void __launch_bounds__(kThreads) attend_to_memory(const __grid_constant__ Parameters p) {
  attend(p, load_own(p.rows + i64(blockIdx.x) * HEAD_SIZE), min(p.counts[blockIdx.x / p.heads], p.longest));
}

struct PositionParameters {
  int* position;
  int value;
};

extern "C" __global__ void __launch_bounds__(kThreads) set_position(const __grid_constant__ PositionParameters p) {
  if (threadIdx.x == 0) *p.position = p.value;
}
