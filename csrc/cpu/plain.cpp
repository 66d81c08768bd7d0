// The kernels for any processor. The compiler maps their vectors to NEON on Arm, and SSE2 on x86.
#include "worker.h"

namespace fusedk::cpu {
namespace {

constexpr int LANES = 4, REGISTERS = 16;
#include "vector.h"

inline Bits zero_extended(Halves x) { return __builtin_convertvector(x, Bits); }

// Both conversions make no subnormal float32, so they hold where those are flushed to zero.
constexpr std::uint32_t REBIAS = (127 - 15) << 23;

inline Vec from_float16(Halves x) {
  const Bits half = zero_extended(x), size = half & 0x7fffu;
  const Bits normal = (size << 13) + (size >= 0x7c00u ? Bits{} + 2 * REBIAS : Bits{} + REBIAS);
  const Vec subnormal = Vec(Bits(splat(0.5f)) | size) - 0.5f;  // The last bit of 0.5 is 2^-24.
  return with_sign_of(Vec(half << 16), size < 0x400u ? subnormal : Vec(normal));
}

inline Halves to_float16(Vec x) {
  const Vec size = magnitude(x);
  const Bits normal = (Bits(size) - REBIAS + 0xfffu + (Bits(size) >> 13 & 1u)) >> 13;
  const Bits subnormal = Bits(size + 0.5f) & 0x7ffu;
  const Bits beyond = x == x ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
  const Bits half = size < 0x1p-14f ? subnormal : size < 65536.0f ? normal : beyond;
  return __builtin_convertvector(half | (Bits(x) >> 16 & 0x8000u), Halves);
}

inline Bits load_bytes(const std::uint8_t* from) {
  return Bits{from[0], from[1], from[2], from[3]};
}

inline Bits load_words(const std::uint32_t* from, Index count) {
  Bits words = {};
  std::memcpy(&words, from, 4 * count);
  return words;
}

inline Vec from_float4(Bits x, Vec scale) {
  const Bits size = x & 7u;
  const Vec normal = Vec((size << 22) + Bits(splat(0.5f)));
  return with_sign_of(Vec(x << 28), size < 2u ? 2.0f * normal - 1.0f : normal) * scale;
}

#include "kernels.h"

}  // namespace

const Kernel* const PLAIN_KERNELS = KERNELS;

}  // namespace fusedk::cpu
