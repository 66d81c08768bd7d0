// Vectors of LANES elements, in the notation that GCC and Clang share.
#pragma once

using Vec = float __attribute__((vector_size(4 * LANES)));
using Bits = std::uint32_t __attribute__((vector_size(4 * LANES)));
using Integers = std::int32_t __attribute__((vector_size(4 * LANES)));
using Halves = std::uint16_t __attribute__((vector_size(2 * LANES)));

constexpr float INF = std::numeric_limits<float>::infinity();

// Each instruction set defines these.
inline Bits zero_extended(Halves x);
inline Vec from_float16(Halves x);
inline Halves to_float16(Vec x);
inline Bits load_bytes(const std::uint8_t* from);
inline Bits load_words(const std::uint32_t* from, Index count);  // And zeros after them.
inline Vec from_float4(Bits x, Vec scale);  // The MXFP4 number in the lowest bits, times `scale`.

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Rows in scratch memory are whole vectors long.
constexpr Index padded(Index count) { return ceil_div(count, LANES) * LANES; }

inline Vec splat(float x) { return x - Vec{}; }

inline Vec from_integers(Bits x) { return __builtin_convertvector(Integers(x), Vec); }

// These two ignore a NaN in `b`.
inline Vec larger(Vec a, Vec b) { return b > a ? b : a; }
inline Vec smaller(Vec a, Vec b) { return b < a ? b : a; }

inline Vec magnitude(Vec x) { return Vec(Bits(x) & 0x7fffffffu); }
inline Vec with_sign_of(Vec x, Vec positive) {
  return Vec(Bits(positive) | (Bits(x) & 0x80000000u));
}

using Quad = float __attribute__((vector_size(16)));

template <class Operation>
inline float reduced(Vec x, Operation operation) {
  Quad quads[LANES / 4];
  std::memcpy(quads, &x, sizeof(x));
  Quad all = quads[0];
  for (int i = 1; i < LANES / 4; ++i) all = operation(all, quads[i]);
  all = operation(all, Quad{all[2], all[3], all[2], all[3]});
  return operation(all[0], all[1]);
}

inline float sum_of(Vec x) {
  return reduced(x, [](auto a, auto b) { return a + b; });
}

inline float largest_of(Vec x) {
  return reduced(x, [](auto a, auto b) { return b > a ? b : a; });
}
