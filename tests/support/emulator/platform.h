// The platform header of the CPU emulator: each thread of a kernel is a fiber.
// It offers what csrc/platform/cuda.h offers.
#pragma once

#include <math.h>
#include <stddef.h>
#include <string.h>

#include "scheduler.h"

#define FK_FUNCTION inline
#define FK_UNROLL
#define FK_NO_UNROLL
#define FK_SHARED(Type, name)               \
  static_assert(sizeof(Type) <= 48 * 1024); \
  Type& name = *static_cast<Type*>(emulator::shared_memory())
#define FK_KERNEL(name, threads, resident_blocks) \
  static void body(const Params& p);              \
  extern "C" void name(const void* params) {      \
    Params aligned;                               \
    memcpy(&aligned, params, sizeof(Params));     \
    body(aligned);                                \
  }                                               \
  static void body(const Params& p)
#define FK_ASSERT_OFFSET(field, bytes) static_assert(offsetof(Params, field) == bytes)
#define FK_INFINITY INFINITY

using u16 = unsigned short;
using u32 = unsigned;
using Index = long long;

#include "platform/one_space.h"

inline int thread_index() { return emulator::thread_index(); }
inline u32 block_index() { return emulator::block_index(); }
inline u32 block_count() { return emulator::block_count(); }
inline u32 block_group() { return emulator::block_group(); }

inline float bits_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 float_as_bits(float x) { return __builtin_bit_cast(u32, x); }

inline bool barrier_any(bool vote, Votes&) { return emulator::block_barrier(vote); }
inline void barrier() { emulator::block_barrier(false); }

inline u32 ballot(bool vote) { return emulator::ballot(vote); }

inline float shuffle(float x, int lane) {
  return bits_as_float(emulator::exchange({float_as_bits(x)})[lane].words[0]);
}
inline float shuffle_xor(float x, int mask) { return shuffle(x, thread_index() % 32 ^ mask); }

inline void warp_barrier() { emulator::exchange({}); }
inline void atomic_or(u32* shared, u32 bits) { *shared |= bits; }
inline void atomic_add(u32* shared, u32 term) { *shared += term; }
inline u32 take_ticket(u32* counter, u32 last) {
  const u32 ticket = *counter;
  *counter = ticket >= last ? 0 : ticket + 1;
  return ticket;
}

inline int lowest_bit(u32 bits) { return __builtin_ctz(bits); }
inline int count_bits(u32 bits) { return __builtin_popcount(bits); }
inline float fast_exp2(float x) { return exp2f(x); }
inline float fast_reciprocal(float x) { return 1.0f / x; }
inline float computed_here(float x) { return x; }
inline float rough_tanh(float x) { return tanhf(x); }
inline float inverse_root(float x) { return 1.0f / sqrtf(x); }
inline void fail(const char* message) { emulator::fail(message); }

inline float f16_to_float(u16 bits) { return __builtin_bit_cast(_Float16, bits); }

inline u32 round_to_f16_pair(float low, float high) {
  const auto round = [](float x) -> u32 { return __builtin_bit_cast(u16, _Float16(x)); };
  return round(low) | round(high) << 16;
}

inline u32 round_to_bf16_pair(float low, float high) {
  const auto round = [](float x) -> u32 {
    const u32 bits = float_as_bits(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

inline u32 fma_f16_pairs(u32 a, u32 b, u32 c) {
  const auto at = [=](int shift) {
    return f16_to_float(a >> shift) * f16_to_float(b >> shift) + f16_to_float(c >> shift);
  };
  return round_to_f16_pair(at(0), at(16));
}

inline u32 fma_bf16_pairs(u32 a, u32 b, u32 c) {
  const auto at = [=](int shift) {
    const auto number = [=](u32 pair) { return bits_as_float(pair >> shift << 16); };
    return number(a) * number(b) + number(c);
  };
  return round_to_bf16_pair(at(0), at(16));
}

inline u32 zip_halves(u32 a, u32 b, bool high) {
  return high ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16;
}

inline u32 mask_and_set(u32 x, u32 mask, u32 bits) { return (x & mask) | bits; }

inline void load_streaming(u32 (&words)[4], const void* address) {
  if (size_t(address) % 16) fail("misaligned address");
  memcpy(words, address, 16);
}

// A word holds N numbers.
template <int N = 2, class Decode>
void emulate_mma(float* c, const u32 (&a)[4], const u32 (&b)[2], Decode decode) {
  const emulator::Message* lanes = emulator::exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
  const int lane = thread_index() % 32;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8 * N; ++k) {
      const int word = k / N, shift = k % N * 32 / N;
      const u32 left = lanes[lane / 4 * 4 + word % 4].words[i / 2 + word / 4 * 2];
      const u32 right = lanes[(lane % 4 * 2 + i % 2) * 4 + word % 4].words[4 + word / 4];
      c[i] += decode(left >> shift) * decode(right >> shift);
    }
  }
}

inline float tf32_to_float(u32 bits) { return bits_as_float(bits & 0xffffe000u); }

inline void mma_f16(float* c, const u32 (&a)[4], const u32 (&b)[2]) {
  emulate_mma(c, a, b, f16_to_float);
}
inline void mma_bf16(float* c, const u32 (&a)[4], const u32 (&b)[2]) {
  emulate_mma(c, a, b, [](u32 bits) { return bits_as_float(bits << 16); });
}
inline void mma_tf32(float* c, const u32 (&a)[4], const u32 (&b)[2]) {
  emulate_mma<1>(c, a, b, tf32_to_float);
}
inline void mma_e4m3(float* c, const u32 (&a)[4], const u32 (&b)[2]) {
  emulate_mma<4>(c, a, b, [](u32 bits) {
    const u32 half = (bits & 0x80) << 8 | (bits & 0x7f) << 7;
    return f16_to_float((bits & 0x7f) == 0x7f ? 0x7fff : half) * 256.0f;
  });
}

// Launches do not overlap here.
inline void release_successor() {}
inline void wait_for_predecessors() {}
inline void prefetch_line(const void*) {}
inline void prefetch_nearest(const void*) {}
inline void prefetch(const void* address, u32 bytes) {
  if (size_t(address) % 16 || bytes % 16) fail("misaligned prefetch");
}

inline void cluster_announce() { emulator::cluster_arrive(); }
inline void cluster_await_peers() { emulator::cluster_wait(); }

#include "hopper/barriers.h"
#include "hopper/counters.h"

struct Mailbox {
  Barrier barrier;

  void open(u32 bytes) { barrier.initialise(1), barrier.arrive_expecting(bytes); }
  void await_all() { barrier.wait(0); }

  template <class... Floats>
  void send(void* shared, int rank, Floats... floats) {
    const float values[sizeof...(floats) > 1 ? 4 : 1] = {floats...};
    if (size_t(shared) % sizeof(values)) fail("misaligned letter");
    memcpy(emulator::in_peer(shared, rank), values, sizeof(values));
    static_cast<Mailbox*>(emulator::in_peer(this, rank))->barrier.count(0, -int(sizeof(values)));
  }
};
