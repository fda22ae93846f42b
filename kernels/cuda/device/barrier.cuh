// Hopper's asynchronous barriers, and rings of stages guarded by them.
#pragma once
#include "numeric.cuh"

// An mbarrier, by its shared-memory address.
struct Barrier {
  u32 address;

  DEVICE Barrier operator[](int index) const { return {address + 8 * index}; }
  DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // Arrives at the same barrier of block `rank` of the cluster.
  DEVICE void arrive_at(int rank) const {
    asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(address), "r"(rank) : "memory");
  }
  // Arrives, and holds the phase open until copies have delivered `bytes`.
  DEVICE void expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // Waits for the end of the phase with this parity. On a fresh barrier, parity 1 has already ended.
  DEVICE void wait(u32 parity) const {
    asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra AGAIN;}" ::"r"(address), "r"(parity) : "memory");
  }
};

// A position in a ring of stages, with the parity of the laps made.
template <int kStages>
struct Cursor {
  int stage = 0;
  u32 parity = 0;

  DEVICE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Makes this thread's ordinary shared-memory writes visible to the tensor cores and the copy engine.
DEVICE void publish_to_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// One lane of a converged warp.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int kRegisters>
DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters)); }

template <int kRegisters>
DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters)); }
