// What kernels need of the platform, for Metal 3.2 and later. It offers what cuda.h offers.
// A "warp" is a SIMD-group. This file alone is written in Metal's own dialect:
// lowering/codegen/metal.py respells the others, and writes each kernel's first lines.
#pragma once
#pragma clang diagnostic ignored "-Wc++17-extensions"

#include <metal_stdlib>

// Torch writes this header out. It relies on the one above.
#include <c10/metal/error.h>

#define GLOBAL device
#define SHARED threadgroup
#define FK_FUNCTION inline __attribute__((always_inline))
#define FK_UNROLL _Pragma("clang loop unroll(full)")
#define FK_NO_UNROLL _Pragma("clang loop unroll(disable)")
// Unlike the variable itself, a reference to it can be captured by a lambda.
#define FK_SHARED(Type, name)      \
  threadgroup Type name##_storage; \
  threadgroup Type& name = name##_storage
#define FK_ASSERT_OFFSET(field, bytes) static_assert(true)  // Fields are set by name here.
#define FK_INFINITY INFINITY
#define FK_MATRIX_TILES "platform/metal_tiles.h"

using u16 = ushort;
using u32 = uint;
using Index = long;

uint fk_thread [[thread_index_in_threadgroup]];
uint fk_warps [[simdgroups_per_threadgroup]];
uint3 fk_block [[threadgroup_position_in_grid]];
uint3 fk_blocks [[threadgroups_per_grid]];
device c10::metal::ErrorMessages* constant fk_errors [[buffer(30)]];

FK_FUNCTION int thread_index() { return fk_thread; }
FK_FUNCTION u32 block_index() { return fk_block.x; }
FK_FUNCTION u32 block_count() { return fk_blocks.x; }
FK_FUNCTION u32 block_group() { return fk_block.y; }

FK_FUNCTION void barrier() {
  metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup | metal::mem_flags::mem_device);
}
FK_FUNCTION void warp_barrier() { metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup); }
FK_FUNCTION u32 ballot(bool vote) {
  return u32(metal::simd_vote::vote_t(metal::simd_ballot(vote)));
}
FK_FUNCTION float shuffle(float x, int lane) { return metal::simd_shuffle(x, ushort(lane)); }
FK_FUNCTION float shuffle_xor(float x, int mask) {
  return metal::simd_shuffle_xor(x, ushort(mask));
}

struct Votes {
  u32 of_warp[32];
};

FK_FUNCTION bool barrier_any(bool vote, threadgroup Votes& votes) {
  const u32 lane = fk_thread % 32, mine = ballot(vote);
  barrier();  // Every thread has read the previous votes.
  if (lane == 0) votes.of_warp[fk_thread / 32] = mine;
  barrier();
  return ballot(lane < fk_warps && votes.of_warp[lane]);
}

FK_FUNCTION void atomic_or(threadgroup u32* shared, u32 bits) {
  metal::atomic_fetch_or_explicit(reinterpret_cast<threadgroup metal::atomic_uint*>(shared), bits,
                                  metal::memory_order_relaxed);
}

FK_FUNCTION void atomic_add(threadgroup u32* shared, u32 term) {
  metal::atomic_fetch_add_explicit(reinterpret_cast<threadgroup metal::atomic_uint*>(shared), term,
                                   metal::memory_order_relaxed);
}

FK_FUNCTION int lowest_bit(u32 bits) { return metal::ctz(bits); }
FK_FUNCTION int count_bits(u32 bits) { return metal::popcount(bits); }
FK_FUNCTION float inverse_root(float x) { return metal::precise::rsqrt(x); }
FK_FUNCTION float fast_exp2(float x) { return metal::exp2(x); }
FK_FUNCTION float fast_reciprocal(float x) { return 1.0f / x; }
FK_FUNCTION float computed_here(float x) { return x; }
FK_FUNCTION float expf(float x) { return metal::precise::exp(x); }
FK_FUNCTION float logf(float x) { return metal::precise::log(x); }
FK_FUNCTION float sinf(float x) { return metal::precise::sin(x); }
FK_FUNCTION float cosf(float x) { return metal::precise::cos(x); }
FK_FUNCTION float tanhf(float x) { return metal::precise::tanh(x); }
FK_FUNCTION float sqrtf(float x) { return metal::precise::sqrt(x); }
FK_FUNCTION float powf(float x, float y) { return metal::precise::pow(x, y); }
FK_FUNCTION float atan2f(float y, float x) { return metal::precise::atan2(y, x); }
FK_FUNCTION float fmodf(float x, float y) { return metal::precise::fmod(x, y); }
FK_FUNCTION float floorf(float x) { return metal::floor(x); }
FK_FUNCTION float rintf(float x) { return metal::rint(x); }
FK_FUNCTION float fabsf(float x) { return metal::fabs(x); }
FK_FUNCTION float fmaxf(float x, float y) { return metal::fmax(x, y); }
FK_FUNCTION float fmaf(float x, float y, float z) { return metal::fma(x, y, z); }

// Metal has neither. This is approximation 7.1.26 of Abramowitz and Stegun, good to 2e-7.
FK_FUNCTION float erfcf(float x) {
  const float t = 1.0f / (1.0f + 0.3275911f * fabsf(x));
  const float high = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
  const float tail = t * (0.254829592f + t * (-0.284496736f + t * high)) * expf(-x * x);
  return x < 0.0f ? 2.0f - tail : tail;
}
FK_FUNCTION float erff(float x) { return x < 0.0f ? erfcf(-x) - 1.0f : 1.0f - erfcf(x); }

// Torch raises the message when the stream is next waited for.
FK_FUNCTION void fail(constant const char* message) { TORCH_REPORT_ERROR(fk_errors, message); }

FK_FUNCTION float bits_as_float(u32 bits) { return as_type<float>(bits); }
FK_FUNCTION u32 float_as_bits(float x) { return as_type<u32>(x); }
FK_FUNCTION float f16_to_float(u16 bits) { return float(as_type<half>(bits)); }
FK_FUNCTION u32 round_to_f16(float x) { return as_type<u16>(half(x)); }

// Values move in the widest pieces that their alignment allows.
template <int BYTES>
struct Piece {
  using Type = metal::vec<u32, BYTES / 4>;
};
template <>
struct Piece<4> {
  using Type = u32;
};
template <>
struct Piece<2> {
  using Type = u16;
};

#define FK_MOVES(space)                                                                       \
  template <class Value>                                                                      \
  FK_FUNCTION Value load_as(space const void* address) {                                      \
    using Part = typename Piece<alignof(Value)>::Type;                                        \
    Value value;                                                                              \
    FK_UNROLL                                                                                 \
    for (u32 i = 0; i < sizeof(Value) / sizeof(Part); ++i)                                    \
      reinterpret_cast<thread Part*>(&value)[i] = static_cast<space const Part*>(address)[i]; \
    return value;                                                                             \
  }                                                                                           \
  template <class Value>                                                                      \
  FK_FUNCTION void store_as(space void* address, Value value) {                               \
    using Part = typename Piece<alignof(Value)>::Type;                                        \
    FK_UNROLL                                                                                 \
    for (u32 i = 0; i < sizeof(Value) / sizeof(Part); ++i)                                    \
      static_cast<space Part*>(address)[i] = reinterpret_cast<thread Part*>(&value)[i];       \
  }

FK_MOVES(device)
FK_MOVES(threadgroup)

FK_FUNCTION void load_streaming(thread u32 (&words)[4], device const void* address) {
  const uint4 loaded = *static_cast<device const uint4*>(address);
  words[0] = loaded.x, words[1] = loaded.y, words[2] = loaded.z, words[3] = loaded.w;
}

// Params is a thread's own variable here. An index that is only known at run time would move all of
// it from registers to memory, so the element is copied.
template <class Element>
using Picked = const Element;

template <class Element, int N>
FK_FUNCTION Element pick(thread const Element (&elements)[N], int index) {
  Element picked = elements[0];
  FK_UNROLL
  for (int i = 1; i < N; ++i) {
    if (i == index) picked = elements[i];
  }
  return picked;
}

// A pointer of Params, from a buffer and a number of bytes.
template <class Pointer>
FK_FUNCTION void point(thread Pointer& field, device char* buffer, Index offset) {
  field = reinterpret_cast<Pointer>(buffer + offset);
}

// c[8 x 8] += a[8 x 8] b[8 x 8], where a lane has two neighbours in a row of each.
FK_FUNCTION void multiply_8x8(thread float* c, thread const float* a, thread const float* b) {
  metal::simdgroup_float8x8 left, right, accumulators;
  left.thread_elements()[0] = a[0], left.thread_elements()[1] = a[1];
  right.thread_elements()[0] = b[0], right.thread_elements()[1] = b[1];
  accumulators.thread_elements()[0] = c[0], accumulators.thread_elements()[1] = c[1];
  metal::simdgroup_multiply_accumulate(accumulators, left, right, accumulators);
  c[0] = accumulators.thread_elements()[0], c[1] = accumulators.thread_elements()[1];
}

#include "platform/plain.h"
