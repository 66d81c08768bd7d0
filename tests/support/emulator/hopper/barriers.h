// Stands in for csrc/hopper/barriers.h.
#pragma once

#define FK_LARGE_SHARED(Type, name)                      \
  static_assert(sizeof(Type) <= emulator::SHARED_BYTES); \
  Type& name = *static_cast<Type*>(emulator::shared_memory())

inline int uniform_warp() { return thread_index() / 32; }
inline bool is_leader() { return thread_index() % 32 == 0; }

template <int>
void shrink_registers() {}
template <int>
void grow_registers() {}

inline void stop() { fail("the kernel stopped"); }

inline void await_turn(int group) { emulator::named_barrier(group, 256, true); }
inline void pass_turn(int group) { emulator::named_barrier(group, 256, false); }
inline void meet(int name, int threads) { emulator::named_barrier(4 + name, threads, true); }

struct Barrier {
  int bytes;
  unsigned char arrivals, pending, parity;

  void initialise(int count) { bytes = parity = 0, arrivals = pending = count; }

  void count(int arrived, int more_bytes) {
    if (arrived > pending) fail("too many arrivals at a barrier");
    pending -= arrived, bytes += more_bytes;
    if (!pending && !bytes) pending = arrivals, parity ^= 1;
  }

  void arrive() { count(1, 0); }
  void arrive_in_peer(int rank) { static_cast<Barrier*>(emulator::in_peer(this, rank))->arrive(); }
  void arrive_expecting(u32 expected) { count(1, expected); }
  void wait(u32 current) { emulator::wait_while_equal(&parity, current); }
};

inline void publish_barriers() {}
