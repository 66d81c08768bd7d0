// Number types, vectors and reductions. Comes after the platform header and before a kernel's
// constants, which may name anything here.
#pragma once

using u8 = unsigned char;
using i8 = signed char;

// Their values are their bits.
enum class f16 : u16 {};
enum class bf16 : u16 {};
enum class e4m3fn : unsigned char {};  // fp8.h converts these four.
enum class e5m2 : unsigned char {};
enum class e4m3fnuz : unsigned char {};
enum class e5m2fnuz : unsigned char {};

// Every field of a kernel's Params takes eight bytes, so the launcher needs no layout rules.
struct alignas(8) Real {
  float value;
  FK_FUNCTION operator float() const { return value; }
};

enum class Operation { add, multiply, fill };
enum class Reduction { sum, max, min };
enum class GatePass { none, forward, backward };  // hopper/gemm/staged_output.h
enum class FloatForm { none, tf32, split };       // gemm/float32.py
enum class Norm { none, rms, layer };
enum class Choice { none, ids, offsets };                   // few_rows/expert.h
enum class Groups { ids, offsets, ends, counts, lengths };  // gemm/groups.py

// A tensor that an epilogue reads. Its address depends on AXES indices of the row: none, the row's
// number, or that and its sequence's. If PACKED, a vector of its columns is one load.
template <class Element, int AXES, bool COLUMNS, bool VECTORS>
struct Input {
  using Type = Element;
  static constexpr int ROW_AXES = AXES;
  static constexpr bool BY_COLUMN = COLUMNS, PACKED = VECTORS;
};

template <class... Inputs>
struct InputList {
  static constexpr int COUNT = sizeof...(Inputs), SLOTS = COUNT ? COUNT : 1;  // No array is empty.
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <bool FIRST, class A, class B>
struct Choose {
  using Type = A;
};
template <class A, class B>
struct Choose<false, A, B> {
  using Type = B;
};

// These two are not FK_FUNCTIONs, which HIP refuses in a constant outside any function.
template <class N>
constexpr N smaller(N a, N b) {
  return a < b ? a : b;
}

template <class N>
constexpr N ceil_div(N a, N b) {
  return (a + b - 1) / b;
}

// The extent of a block that takes in a whole axis.
constexpr int WHOLE = 1 << 30;

constexpr float LOG2_E = 1.44269504f;

FK_FUNCTION float fast_exp(float x) { return fast_exp2(x * LOG2_E); }

FK_FUNCTION float to_float(float x) { return x; }
FK_FUNCTION float to_float(f16 x) { return f16_to_float(u16(x)); }
FK_FUNCTION float to_float(bf16 x) { return bits_as_float(u32(x) << 16); }

template <class T>
FK_FUNCTION u32 round_pair(float low, float high) {
  return is_same<T, f16> ? round_to_f16_pair(low, high) : round_to_bf16_pair(low, high);
}

template <class T>
FK_FUNCTION T from_float(float x) {
  if constexpr (is_same<T, float>) {
    return x;
  } else {
    return T(u16(round_pair<T>(x, 0.0f)));
  }
}

template <class T>
FK_FUNCTION float rounded_to(float x) {
  return to_float(from_float<T>(x));
}

// Terms 0, 1 and 2 are bfloat16 numbers that add up to `x`, and term 3 is zero. Each has eight of
// its bits, which is what is left between two cuts. An infinite `x` is all in term 0.
FK_FUNCTION float bf16_term(float x, int term) {
  const auto cut = [&](int terms) {
    const u32 kept = terms == 0 ? 0u : terms == 1 ? 0xffff0000u : terms == 2 ? 0xffffff00u : ~0u;
    return bits_as_float(float_as_bits(x) & kept);
  };
  const float part = cut(term + 1) - cut(term);
  return term == 0 || fabsf(x) != FK_INFINITY ? part : 0.0f;
}

template <class T>
FK_FUNCTION void mma(float* c, const u32 (&a)[4], const u32 (&b)[2]) {
  is_same<T, f16> ? mma_f16(c, a, b) : mma_bf16(c, a, b);
}

// Rounds a float32, once a tensor core has dropped its low bits. The largest must not overflow.
FK_FUNCTION u32 as_tf32(u32 bits) {
  return fabsf(bits_as_float(bits)) < 0x1p127f ? bits + 0x1000u : bits;
}

constexpr u32 NEGATIVE_ZEROS = 0x80008000u;  // Added to a pair of products, it changes neither.

template <class T>
FK_FUNCTION u32 fma_pairs(u32 a, u32 b, u32 c = NEGATIVE_ZEROS) {
  return is_same<T, f16> ? fma_f16_pairs(a, b, c) : fma_bf16_pairs(a, b, c);
}

// N consecutive elements, moved as whole words.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  static constexpr bool PAIRED = sizeof(T) == 2 && N > 1;
  using Word = typename Choose<PAIRED || sizeof(T) == 4, u32, u16>::Type;
  Word words[PAIRED ? N / 2 : N];

  FK_FUNCTION float operator[](int i) const {
    if constexpr (is_same<T, float>) {
      return bits_as_float(words[i]);
    } else if constexpr (is_same<T, bf16> && PAIRED) {
      return bits_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    } else {
      return to_float(T(u16(u32(words[i / 2]) >> (i % 2 * 16))));
    }
  }

  static FK_FUNCTION Pack of(const float* values) {
    Pack pack;
    FK_UNROLL
    for (int i = 0; i < N; i += PAIRED ? 2 : 1) {
      if constexpr (is_same<T, float>) {
        pack.words[i] = float_as_bits(values[i]);
      } else {
        pack.words[i / 2] = Word(round_pair<T>(values[i], PAIRED ? values[i + PAIRED] : 0.0f));
      }
    }
    return pack;
  }
};

// What a pointer points to, without its `const` and its address space.
template <class T>
FK_FUNCTION T by_value(T);
template <class Pointer>
using Pointee = decltype(by_value(*Pointer()));

template <int N, class Pointer>
FK_FUNCTION Pack<Pointee<Pointer>, N> load(Pointer address) {
  return load_as<Pack<Pointee<Pointer>, N>>(address);
}

template <int N, class Pointer>
FK_FUNCTION void store(Pointer address, const Pack<Pointee<Pointer>, N>& pack) {
  store_as(address, pack);
}

// The same to global memory, for long runs of stores: NVRTC cuts the later ones into words.
template <class T, int N>
FK_FUNCTION void store_whole(GLOBAL T* address, const Pack<T, N>& pack) {
#ifdef FK_VECTOR_STORE
  if constexpr (sizeof(pack) % 16 == 0) {
    FK_UNROLL
    for (int i = 0; i < int(sizeof(pack)) / 16; ++i)
      store_vector(address + i * 16 / sizeof(T), pack.words + 4 * i);
    return;
  }
#endif
  store_as(address, pack);
}

// One row of a tensor. Its channels may be strided only where they are moved one at a time.
template <class T>
struct Row {
  GLOBAL T* data;
  Index step;

  template <int N>
  FK_FUNCTION auto load(Index channel) const {
    return ::load<N>(data + (N == 1 ? channel * step : channel));
  }

  template <int N>
  FK_FUNCTION void store(Index channel, const Pack<T, N>& pack) const {
    ::store<N>(data + (N == 1 ? channel * step : channel), pack);
  }
};

// The sum over each group of LANES consecutive lanes, in all of them.
template <int LANES>
FK_FUNCTION float lane_sum(float x) {
  FK_UNROLL
  for (int mask = 1; mask < LANES; mask *= 2) x += shuffle_xor(x, mask);
  return x;
}

// What a norm does after dividing by the root. Rounding = float means none.
template <class Weight, class Rounding, bool WEIGHTED, bool BIASED>
struct Affine {
  static constexpr bool HAS_WEIGHT = WEIGHTED;
  GLOBAL const Weight* weight;
  GLOBAL const Weight* bias;
  Real eps;
  Real offset;

  template <int N>
  struct Loaded {
    Pack<Weight, N> weight, bias;
  };

  template <int N>
  FK_FUNCTION Loaded<N> load(int channel) const {
    Loaded<N> loaded = {};
    if constexpr (WEIGHTED) loaded.weight = ::load<N>(weight + channel);
    if constexpr (BIASED) loaded.bias = ::load<N>(bias + channel);
    return loaded;
  }

  // Brings both as far as L2. They must be whole vectors.
  FK_FUNCTION void prefetch_all(int width) const {
    if constexpr (WEIGHTED) prefetch(weight, width * sizeof(Weight));
    if constexpr (BIASED) prefetch(bias, width * sizeof(Weight));
  }

  template <int N>
  FK_FUNCTION float weigh(float x, const Loaded<N>& loaded, int i) const {
    return WEIGHTED ? x * (loaded.weight[i] + offset) : x;
  }

  template <int N>
  FK_FUNCTION float apply(float normalised, const Loaded<N>& loaded, int i) const {
    const float x = weigh(rounded_to<Rounding>(normalised), loaded, i);
    return BIASED ? x + loaded.bias[i] : x;
  }
};

// The slot that a position names. One out of range stops the program, and is -1 until it stops.
FK_FUNCTION Index checked_slot(Index position, Index slots, bool wrap) {
  const Index slot = wrap && position < 0 ? position + slots : position;
  if (slot >= 0 && slot < slots) return slot;
  fail("a cache position is out of range");
  return -1;
}
