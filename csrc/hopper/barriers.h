// How the warps of a specialised block wait for one another, and share out its registers.
#pragma once

// The warp's index, in a form that the compiler knows to be the same in all its lanes.
FK_FUNCTION int uniform_warp() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// True in one lane of a whole warp, always the same.
FK_FUNCTION bool is_leader() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

template <int REGISTERS>
FK_FUNCTION void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
FK_FUNCTION void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Stops the program with no message. fail() is a call, which would make every wgmma synchronous.
FK_FUNCTION void stop() { __trap(); }

// Ping-pong: one warpgroup waits until another passes it the turn.
FK_FUNCTION void await_turn(int group) {
  asm volatile("bar.sync %0, 256;" ::"r"(group + 1) : "memory");
}
FK_FUNCTION void pass_turn(int group) {
  asm volatile("bar.arrive %0, 256;" ::"r"(group + 1) : "memory");
}

// A barrier for some of a block's warps. There are eleven names.
FK_FUNCTION void meet(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name + 5), "r"(threads) : "memory");
}

// A phase ends once all its arrivals are in, and all the bytes that they announced.
struct Barrier {
  Index state;

  FK_FUNCTION void initialise(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  FK_FUNCTION void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  FK_FUNCTION void arrive_in_peer(int rank) {
    asm volatile(
        "{.reg .b32 peer; mapa.shared::cluster.u32 peer, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [peer];}" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }

  FK_FUNCTION void arrive_expecting(u32 bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Waits for the end of the current phase if it has this parity.
  FK_FUNCTION void wait(u32 parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Shows new barriers to TMA and to the cluster. A barrier must follow.
FK_FUNCTION void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
