// GEMVs with 8-bit and 4-bit integer weights. The rows that they multiply stay float32.
//
// A vector of words holds a "stripe" of weights: a vector of them for each place in a word. A place
// is masked but not shifted down, so the inputs that meet it are divided by as much beforehand.
// Zero points multiply the sum of the inputs, and scales the sum of the products.
#pragma once
#include "tiles.h"

// One number for each block of a weight.
struct Grid {
  Row first;
  Index row_stride;

  Row row(Index i) const { return first.moved(i * row_stride); }
};

// A stored `q` stands for (q - zero_point - zero) * scale, or (q - zero_point) * scale + zero.
struct Quantisation {
  Grid scales, zeros;
  Index row_shift, depth_shift;  // A block's sides are these powers of two.
  Index zero_point, adds_zeros;
  Index is_signed, high_first;  // The latter is of a byte's nibbles.
};

// Rows `first` to `first + count` of a weight.
struct IntegerRows {
  const char* data;
  Index row_bytes, first, count, depth;
  const Quantisation& quantisation;
};

template <int BITS>
struct Stripes {
  static constexpr int PLACES = 32 / BITS, WEIGHTS = PLACES * LANES;
  // A stripe of inputs is a vector for each place, their sum, and that times -zero_point.
  static constexpr int SUM = WEIGHTS, SHIFTED_SUM = SUM + LANES, INPUTS = SHIFTED_SUM + LANES;

  static Index arranged_width(Index depth) { return ceil_div(depth, WEIGHTS) * INPUTS; }

  static void arrange(float* row, Index depth, const Quantisation& q) {
    const float zero_point = q.zero_point + (q.is_signed ? 128 : 0);
    for (Index stripe = ceil_div(depth, WEIGHTS) - 1; stripe >= 0; --stripe) {
      float given[WEIGHTS] = {}, *arranged = row + stripe * INPUTS;
      std::copy_n(row + stripe * WEIGHTS, std::min<Index>(WEIGHTS, depth - stripe * WEIGHTS),
                  given);
      Vec sum = {};
      FK_UNROLL
      for (int place = 0; place < PLACES; ++place) {
        Vec inputs = {};
        FK_UNROLL
        for (int lane = 0; lane < LANES; ++lane)
          inputs[lane] = given[lane * PLACES + (place ^ q.high_first)];
        sum += inputs;
        store(place + 1 < PLACES ? inputs / float(1 << place * BITS) : inputs,
              arranged + place * LANES);
      }
      store(sum, arranged + SUM);
      store(sum * -zero_point, arranged + SHIFTED_SUM);
    }
  }

  // The last place is shifted down, or its highest bit would be a sign.
  static Vec numbers(Bits words, int place) {
    const int low = place * BITS;
    return from_integers(place + 1 < PLACES ? words & ((1u << BITS) - 1) << low : words >> low);
  }
};

template <class T>
inline Vec splat_of(T x) {
  using Pairs = std::uint16_t __attribute__((vector_size(4 * LANES)));
  if constexpr (std::is_same_v<T, BFloat16>) {
    return Vec(Bits(Pairs{} + std::uint16_t(x)) << 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return from_float16(Halves{} + std::uint16_t(x));
  } else {
    return splat(x);
  }
}

// `of(i)` in each lane of the i-th of so many PARTS.
template <int PARTS, class Of>
inline auto by_part(Of of) {
  Integers part = {};
  FK_UNROLL
  for (int lane = 0; lane < LANES; ++lane) part[lane] = lane * PARTS / LANES;
  auto all = of(0);
  FK_UNROLL
  for (int i = 1; i < PARTS; ++i) all = part == i ? of(i) : all;
  return all;
}

// The number of each lane's block, in a stripe that has BLOCKS blocks from `first` on.
template <int BLOCKS, class T>
inline Vec by_lane(const char* row, Index first, Index last) {
  const T* numbers = reinterpret_cast<const T*>(row) + first;
  if constexpr (std::is_same_v<T, BFloat16> && BLOCKS > 1) {
    const auto pair = [=](int i) {
      std::uint32_t word;
      std::memcpy(&word, numbers + 2 * i, sizeof(word));
      return Bits{} + word;
    };
    const Bits shifts = by_part<BLOCKS>([=](int i) { return Bits{} + (i % 2 ? 0u : 16u); });
    if (first + BLOCKS <= last + 1) return Vec(by_part<BLOCKS / 2>(pair) << shifts & 0xffff0000u);
  }
  return by_part<BLOCKS>(
      [=](int i) { return splat_of(numbers[i ? std::min<Index>(i, last - first) : 0]); });
}

template <int BLOCKS>
inline Vec zeros_by_lane(const char* row, Dtype dtype, Index first, Index last) {
  if (dtype == Dtype::uint8) return by_lane<BLOCKS, std::uint8_t>(row, first, last);
  if (dtype == Dtype::int8) return by_lane<BLOCKS, std::int8_t>(row, first, last);
  return with_type(dtype,
                   [=](auto type) { return by_lane<BLOCKS, decltype(type)>(row, first, last); });
}

// What the kernel is compiled for.
template <int BITS, int STRIPE_BLOCKS, class ScaleType, bool WITH_ZEROS>
struct IntegerFormat : Stripes<BITS> {
  using Scale = ScaleType;
  static constexpr int BLOCKS = STRIPE_BLOCKS;
  static constexpr bool MAY_BE_SIGNED = BITS == 8, HAS_ZEROS = WITH_ZEROS;
};

// y[i][j] = x[i] . w[j], for ROWS rows of x and all rows of w, in dot_tiles' order.
template <int ROWS, class Format>
__attribute__((noinline)) void integer_tiles(Panel x, const IntegerRows& w, Panel y) {
  constexpr int COLUMNS = ROWS == 1 ? 4 : REGISTERS / 8;
  const Quantisation q = w.quantisation;
  const Index apart = ceil_div(w.count, COLUMNS), last_block = (w.depth - 1) >> q.depth_shift;
  const Index row_words = w.depth / Format::PLACES;
  const Bits signs = Bits{} + (q.is_signed ? 0x80808080u : 0u);
  for (Index first = 0; first < apart; ++first) {
    const char *rows[COLUMNS], *scales[COLUMNS], *zeros[COLUMNS];
    FK_UNROLL
    for (int j = 0; j < COLUMNS; ++j) {
      const Index row = w.first + std::min(first + j * apart, w.count - 1);
      rows[j] = w.data + row * w.row_bytes;
      scales[j] = q.scales.row(row >> q.row_shift).data;
      __builtin_prefetch(scales[j] + 256);
      if (Format::HAS_ZEROS) zeros[j] = q.zeros.row(row >> q.row_shift).data;
    }
    Vec sums[ROWS][COLUMNS] = {};
    const auto add_stripe = [&](Index word, Index count) __attribute__((always_inline)) {
      const Panel inputs = x.from(0, word / LANES * Format::INPUTS);
      const Index block = word * Format::PLACES >> q.depth_shift;
      const Index last = count == LANES ? block + Format::BLOCKS - 1 : last_block;
      FK_UNROLL
      for (int j = 0; j < COLUMNS; ++j) {
        const auto* from = streamed(reinterpret_cast<const std::uint32_t*>(rows[j]) + word);
        Bits words = count == LANES ? Bits(load(reinterpret_cast<const float*>(from)))
                                    : load_words(from, count);
        if (Format::MAY_BE_SIGNED) words ^= signs;
        Vec products[ROWS];
        FK_UNROLL
        for (int i = 0; i < ROWS; ++i) products[i] = load(inputs[i] + Format::SHIFTED_SUM);
        FK_UNROLL
        for (int place = 0; place < Format::PLACES; ++place) {
          const Vec numbers = Format::numbers(words, place);
          FK_UNROLL
          for (int i = 0; i < ROWS; ++i) products[i] += numbers * load(inputs[i] + place * LANES);
        }
        const Vec scale = by_lane<Format::BLOCKS, typename Format::Scale>(scales[j], block, last);
        FK_UNROLL
        for (int i = 0; i < ROWS; ++i) sums[i][j] += products[i] * scale;
        if constexpr (Format::HAS_ZEROS) {
          const Vec zero =
              zeros_by_lane<Format::BLOCKS>(zeros[j], q.zeros.first.dtype, block, last);
          const Vec offset = q.adds_zeros ? zero : -zero * scale;
          FK_UNROLL
          for (int i = 0; i < ROWS; ++i) sums[i][j] += load(inputs[i] + Format::SUM) * offset;
        }
      }
    };
    Index word = 0;
    for (; word + LANES <= row_words; word += LANES) add_stripe(word, LANES);
    if (word < row_words) add_stripe(word, row_words - word);
    FK_UNROLL
    for (int i = 0; i < ROWS; ++i) {
      FK_UNROLL
      for (int j = 0; j < COLUMNS; ++j)
        y[i][std::min(first + j * apart, w.count - 1)] = sum_of(sums[i][j]);
    }
  }
}

template <class Format>
inline void integer_strips(Panel x, Index rows, const IntegerRows& w, Panel y) {
  Index row = 0;
  for (; row + 3 <= rows; row += 3) integer_tiles<3, Format>(x.from(row, 0), w, y.from(row, 0));
  for (; row < rows; ++row) integer_tiles<1, Format>(x.from(row, 0), w, y.from(row, 0));
}

// y = x @ w.T, for arranged rows. The narrowest block has 32 weights.
template <int BITS, int BLOCKS = std::max(Stripes<BITS>::WEIGHTS / 32, 1)>
inline void multiply_integers(Panel x, Index rows, const IntegerRows& w, Panel y) {
  const Quantisation& q = w.quantisation;
  if constexpr (BLOCKS > 1) {
    if (Stripes<BITS>::WEIGHTS >> q.depth_shift < BLOCKS)
      return multiply_integers<BITS, BLOCKS / 2>(x, rows, w, y);
  }
  with_type(q.scales.first.dtype, [&](auto type) {
    using Scale = decltype(type);
    if (q.zeros.first)
      return integer_strips<IntegerFormat<BITS, BLOCKS, Scale, true>>(x, rows, w, y);
    integer_strips<IntegerFormat<BITS, BLOCKS, Scale, false>>(x, rows, w, y);
  });
}
