// The kernels for x86 processors with AVX-512.
#include "worker.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif

namespace fusedk::cpu {
namespace {

constexpr int LANES = 16, REGISTERS = 32;
#include "vector.h"

// The forms without a mask set off false warnings in GCC 12.
constexpr __mmask16 ALL = 0xffff;

inline Bits zero_extended(Halves x) { return Bits(_mm512_maskz_cvtepu16_epi32(ALL, __m256i(x))); }
inline Vec from_float16(Halves x) { return _mm512_maskz_cvtph_ps(ALL, __m256i(x)); }
inline Halves to_float16(Vec x) {
  return Halves(_mm512_maskz_cvtps_ph(ALL, x, _MM_FROUND_TO_NEAREST_INT));
}

inline Bits load_bytes(const std::uint8_t* from) {
  return Bits(
      _mm512_maskz_cvtepu8_epi32(ALL, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

inline Bits load_words(const std::uint32_t* from, Index count) {
  return Bits(_mm512_maskz_loadu_epi32(__mmask16((1u << count) - 1), from));
}

inline Vec from_float4(Bits x, Vec scale) {
  const Vec values = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return _mm512_maskz_permutexvar_ps(ALL, __m512i(x), values * scale);
}

#include "kernels.h"

}  // namespace

const Kernel* const AVX512_KERNELS = KERNELS;

}  // namespace fusedk::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
