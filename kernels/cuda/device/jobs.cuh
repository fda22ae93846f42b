// Several small jobs in one launch, each with a run of the grid's blocks. jobs.py packs them.
#pragma once
#include "numeric.cuh"

template <class Job>
struct Jobs {
  static constexpr int kMost = 12;
  int first_blocks[kMost];  // past the grid, if the job is unused
  Job jobs[kMost];

  // This block's job, and its number among that job's blocks.
  DEVICE const Job& own(int& block) const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < kMost; ++i) index += blockIdx.x >= first_blocks[i];
    block = blockIdx.x - first_blocks[index];
    return jobs[index];
  }
};
