// Moving elements of any dtype to and from float32 vectors.
#pragma once
#include "vector.h"

// As lowering/kernels/cpu/operands.py numbers them.
enum class Dtype : Index { float32, float16, bfloat16, boolean, int32, int64, uint8, int8 };

enum class Float16 : std::uint16_t {};
enum class BFloat16 : std::uint16_t {};

inline Index size_of(Dtype dtype) {
  constexpr Index SIZES[] = {4, 2, 2, 1, 4, 8, 1, 1};
  return SIZES[Index(dtype)];
}

// Calls `function` with a value of the floating type that `dtype` names.
template <class Function>
inline auto with_type(Dtype dtype, Function function) {
  if (dtype == Dtype::float32) return function(float{});
  return dtype == Dtype::float16 ? function(Float16{}) : function(BFloat16{});
}

template <class T>
inline Vec load(const T* from) {
  std::conditional_t<sizeof(T) == 4, Vec, Halves> raw;
  std::memcpy(&raw, from, sizeof(raw));
  if constexpr (std::is_same_v<T, float>) return raw;
  if constexpr (std::is_same_v<T, Float16>) return from_float16(raw);
  if constexpr (std::is_same_v<T, BFloat16>) return Vec(zero_extended(raw) << 16);
}

inline void store(Vec x, float* to) { std::memcpy(to, &x, sizeof(x)); }

inline void store(Vec x, Float16* to) {
  const Halves halves = to_float16(x);
  std::memcpy(to, &halves, sizeof(halves));
}

inline void store(Vec x, BFloat16* to) {
  const Bits nearest_even = (Bits(x) + 0x7fffu + (Bits(x) >> 16 & 1u)) >> 16;
  const Halves halves = __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7fc0u, Halves);
  std::memcpy(to, &halves, sizeof(halves));
}

// Up to a vector of elements `step` apart, and zeros after them.
template <class T>
__attribute__((noinline)) Vec gather(const T* from, Index count, Index step = 1) {
  T elements[LANES] = {};
  for (Index i = 0; i < std::min<Index>(count, LANES); ++i) elements[i] = from[i * step];
  return load(elements);
}

template <class T>
__attribute__((noinline)) void scatter(Vec x, T* to, Index count, Index step) {
  T elements[LANES];
  store(x, elements);
  for (Index i = 0; i < std::min<Index>(count, LANES); ++i) to[i * step] = elements[i];
}

inline Vec rounded(Vec x, Dtype dtype) {
  return with_type(dtype, [x](auto type) {
    decltype(type) elements[LANES];
    store(x, elements);
    return load(elements);
  });
}

// Evenly spaced elements of a tensor. Null `data` stands for an operand that is not given.
struct Row {
  char* data;
  Dtype dtype;
  Index step;

  explicit operator bool() const { return data; }
  Row moved(Index elements) const { return {data + elements * size_of(dtype), dtype, step}; }
  Row from(Index first) const { return moved(first * step); }

  // Fills `to` up to a whole vector, with zeros after the elements.
  __attribute__((noinline)) void read(Index count, float* to) const {
    with_type(dtype, [&, *this](auto type) {
      const auto* elements = reinterpret_cast<const decltype(type)*>(data);
      Index i = 0;
      for (; step == 1 && i + LANES <= count; i += LANES) store(load(elements + i), to + i);
      for (; i < count; i += LANES) store(gather(elements + i * step, count - i, step), to + i);
    });
  }

  __attribute__((noinline)) void write(Index count, const float* from) const {
    with_type(dtype, [&, *this](auto type) {
      auto* elements = reinterpret_cast<decltype(type)*>(data);
      Index i = 0;
      for (; step == 1 && i + LANES <= count; i += LANES) store(load(from + i), elements + i);
      for (; i < count; i += LANES) scatter(load(from + i), elements + i * step, count - i, step);
    });
  }

  float value(Index i) const {
    float values[LANES];
    from(i).read(1, values);
    return values[0];
  }

  Index integer(Index i) const {
    if (dtype == Dtype::int32) return reinterpret_cast<const std::int32_t*>(data)[i * step];
    return reinterpret_cast<const Index*>(data)[i * step];
  }

  void set_integer(Index i, Index value) const {
    if (dtype == Dtype::int32) {
      reinterpret_cast<std::int32_t*>(data)[i * step] = value;
    } else {
      reinterpret_cast<Index*>(data)[i * step] = value;
    }
  }
};

// A float among parameters, all of which are one word wide.
struct alignas(Index) Real {
  float value;
  operator float() const { return value; }
};
