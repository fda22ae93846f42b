// One step of LAMB, in four kernels. kernels/cpu/lamb.py has the same arithmetic, plainly.
//
// Each parameter is a job, whose blocks take its tiles in turn and leave one partial sum each.
#include "device/jobs.cuh"
#include "device/weight_tile.cuh"

// What the gradients' norm decides for the whole step.
struct Decision {
  float norm;    // after unscaling, before clipping. If it is not finite, the step is skipped
  float factor;  // on every gradient
};

struct Settings {
  float learning_rate, gain1, gain2, eps, weight_decay;  // a gain is 1 - beta
};

struct Job {
  WeightCopy weight;
  const float* gradient;
  float *mean, *variance;
  float* gradient_squares;  // [blocks]
  float2* squares;          // [blocks]: of the weight and of its update
  const Decision* decision;
  const float *steps, *loss_scale;  // the scale is null if the gradients do not carry it
  const Settings* settings;
  int blocks;
};

DEVICE float add_squares(float sum, const Square& x, float factor = 1.f) {
  EACH_OF_SQUARE sum = fmaf(x.at[i][j] * factor, x.at[i][j] * factor, sum);
  return sum;
}

extern "C" __global__ void __launch_bounds__(kThreads) lamb_gradient_squares(const __grid_constant__ Jobs<Job> jobs) {
  await_earlier_kernels();
  int block;
  const Job& job = jobs.own(block);
  const float unscale = job.loss_scale ? 1.f / *job.loss_scale : 1.f;
  float sum = 0.f;
#pragma unroll 2
  for (int tile = block; tile < job.weight.tiles; tile += job.blocks) sum = add_squares(sum, TilePlace(job.weight, tile).load(job.gradient), unscale);
  sum = block_sum<kThreads>(sum);
  if (threadIdx.x == 0) job.gradient_squares[block] = sum;
}

struct DecideParameters {
  const float* gradient_squares;
  Decision* decision;
  float *norm, *steps, *loss_scale, *steps_since_overflow;
  float max_norm, clip_eps;
  int count, passes, scaled, growth_steps;
};

extern "C" __global__ void __launch_bounds__(1024) lamb_decide(const __grid_constant__ DecideParameters p) {
  await_earlier_kernels();
  double sum = 0.;
#pragma unroll 8
  for (int i = threadIdx.x; i < p.count; i += 1024) sum += p.gradient_squares[i];
  const float norm = sqrt(block_sum<1024>(sum)) / p.passes;
  if (threadIdx.x > 0) return;
  const bool finite = norm < infinity();
  const float scale = p.scaled ? *p.loss_scale : 1.f;
  *p.decision = {norm, fminf(1.f, p.max_norm / (norm + p.clip_eps)) / (scale * p.passes)};
  *p.norm = norm;
  *p.steps += finite;
  if (!p.scaled) return;
  const bool grows = finite && *p.steps_since_overflow + 1 >= p.growth_steps;
  *p.steps_since_overflow = finite && !grows ? *p.steps_since_overflow + 1 : 0.f;
  *p.loss_scale = grows ? fminf(2 * scale, 0x1p64f) : finite ? scale : fmaxf(scale / 2, 0x1p-24f);
}

// Adam's step with its bias corrections, plus the decay.
struct Direction {
  float mean_factor, variance_factor, eps, weight_decay;

  DEVICE Direction(const Settings& settings, float steps)
      : mean_factor(-1.f / expm1f(steps * log1pf(-settings.gain1))), variance_factor(-1.f / expm1f(steps * log1pf(-settings.gain2))),
        eps(settings.eps), weight_decay(settings.weight_decay) {}

  DEVICE float at(float weight, float mean, float variance) const {
    const float adam = mean == 0.f ? 0.f : mean * mean_factor / (sqrtf(variance * variance_factor) + eps);
    return fmaf(weight_decay, weight, adam);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads, 2) lamb_moments(const __grid_constant__ Jobs<Job> jobs) {
  await_earlier_kernels();
  int block;
  const Job& job = jobs.own(block);
  const Decision decision = *job.decision;
  if (!(decision.norm < infinity())) return;
  const Settings settings = *job.settings;
  const Direction direction(settings, *job.steps);
  float weight_squares = 0.f, update_squares = 0.f;
#pragma unroll 1
  for (int tile = block; tile < job.weight.tiles; tile += job.blocks) {
    const TilePlace place(job.weight, tile);
    const Square gradient = place.load(job.gradient), weight = place.load(job.weight.master);
    Square mean = place.load(job.mean), variance = place.load(job.variance);
    EACH_OF_SQUARE {
      const float g = gradient.at[i][j] * decision.factor;
      mean.at[i][j] = fmaf(settings.gain1, g - mean.at[i][j], mean.at[i][j]);
      variance.at[i][j] = fmaf(settings.gain2, fmaf(g, g, -variance.at[i][j]), variance.at[i][j]);
      const float update = direction.at(weight.at[i][j], mean.at[i][j], variance.at[i][j]);
      update_squares = fmaf(update, update, update_squares);
    }
    weight_squares = add_squares(weight_squares, weight);
    place.store(job.mean, mean);
    place.store(job.variance, variance);
  }
  const float2 sums = {block_sum<kThreads>(weight_squares), block_sum<kThreads>(update_squares)};
  if (threadIdx.x == 0) job.squares[block] = sums;
}

DEVICE float trust_ratio(const Job& job) {
  float2 sums = {};
  for (int i = threadIdx.x; i < job.blocks; i += kThreads) sums.x += job.squares[i].x, sums.y += job.squares[i].y;
  const float weight = sqrtf(block_sum<kThreads>(sums.x)), update = sqrtf(block_sum<kThreads>(sums.y));
  return job.settings->weight_decay != 0.f && weight > 0.f && update > 0.f ? weight / update : 1.f;
}

// FP8 copies keep their scale here. In the rare step that changes it, the next refresh writes them again.
extern "C" __global__ void __launch_bounds__(kThreads, 3) lamb_update(const __grid_constant__ Jobs<Job> jobs) {
  await_earlier_kernels();
  int block;
  const Job& job = jobs.own(block);
  if (!(job.decision->norm < infinity())) return;
  const Settings settings = *job.settings;
  const Direction direction(settings, *job.steps);
  const float rate = settings.learning_rate * trust_ratio(job);
#pragma unroll 1
  for (int tile = block; tile < job.weight.tiles; tile += job.blocks) {
    const TilePlace place(job.weight, tile);
    const float scale = job.weight.records ? job.weight.records[tile].scale : 0.f;
    const Square mean = place.load(job.mean), variance = place.load(job.variance);
    Square weight = place.load(job.weight.master);
    EACH_OF_SQUARE weight.at[i][j] = fmaf(-rate, direction.at(weight.at[i][j], mean.at[i][j], variance.at[i][j]), weight.at[i][j]);
    place.store(job.weight.master, weight);
    if (job.weight.records) write_copies(job.weight, tile, weight, tile_checksum(weight), scale);
  }
}
