// Copies by Hopper's tensor memory accelerator. tensor_map.py makes the maps.
//
// Every copy moves one box: 64 rows of 64 16-bit elements, with the 128-byte swizzle.
#pragma once
#include "barrier.cuh"

constexpr int kBox = 64;
constexpr int kBoxBytes = kBox * kBox * 2;

struct alignas(64) TensorMap {
  u8 opaque[128];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  // From a matrix map. Elements outside the matrix arrive as zeros.
  DEVICE void load(u32 target, Barrier done, int row, int column) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(target), "l"(this), "r"(done.address), "r"(column), "r"(row) : "memory");
  }

  // The same, to both blocks of a cluster of two.
  DEVICE void load_to_pair(u32 target, Barrier done, int row, int column) const {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%3, %4}], [%2], %5;"
                 ::"r"(target), "l"(this), "r"(done.address), "r"(column), "r"(row), "h"(u16(3)) : "memory");
  }

  // From a heads map: one head of the rows from `row` on, with zeros after the first `remaining` (at least 1).
  // The box starts at the head's element `column`, and has zeros past its last.
  DEVICE void load_head(u32 target, Barrier done, int head, int row, int remaining, int column = 0) const {
    const int count = min(remaining, kBox);
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
                 ::"r"(target), "l"(this), "r"(done.address), "r"(column), "r"(head), "r"(kBox - count), "r"(row + count) : "memory");
  }

  // The same rows, only as far as the L2 cache.
  DEVICE void prefetch_head(int head, int row, int remaining) const {
    const int count = min(remaining, kBox);
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {0, %1, %2, %3}];"
                 ::"l"(this), "r"(head), "r"(kBox - count), "r"(row + count) : "memory");
  }
};

// Where 16-byte chunk `chunk` of row `row` lies in a box.
DEVICE u32 swizzled(u32 row, u32 chunk) { return row * 128 + (chunk ^ row % 8) * 16; }
