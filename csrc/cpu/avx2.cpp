// The kernels for x86 processors with AVX2, FMA and F16C.
#include "worker.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace fusedk::cpu {
namespace {

constexpr int LANES = 8, REGISTERS = 16;
#include "vector.h"

inline Bits zero_extended(Halves x) { return Bits(_mm256_cvtepu16_epi32(__m128i(x))); }
inline Vec from_float16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
inline Halves to_float16(Vec x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

inline Bits load_bytes(const std::uint8_t* from) {
  return Bits(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

inline Bits load_words(const std::uint32_t* from, Index count) {
  const Integers present = Integers{0, 1, 2, 3, 4, 5, 6, 7} < int(count);
  return Bits(_mm256_maskload_epi32(reinterpret_cast<const int*>(from), __m256i(present)));
}

inline Vec from_float4(Bits x, Vec scale) {
  const Vec sizes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return with_sign_of(Vec(x << 28), _mm256_permutevar8x32_ps(sizes * scale, __m256i(x)));
}

#include "kernels.h"

}  // namespace

const Kernel* const AVX2_KERNELS = KERNELS;

}  // namespace fusedk::cpu

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
