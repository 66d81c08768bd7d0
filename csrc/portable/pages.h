// Where a cache has each number, and how it stores them. lowering/ops/pages.py has the layouts.
// Constants: Cached, PAGE (its slots; 1 in a cache without pages), SHUFFLED.
#pragma once
#include "portable/fp8.h"

constexpr int RUN = 16 / sizeof(Cached);
constexpr bool SCALED = sizeof(Cached) == 1;

// A shuffled cache cuts the channels of keys into runs, and the slots of VALUES.
struct PageStrides {
  Index page, slot, run, channel;

  template <bool VALUES>
  FK_FUNCTION Index to_slot(Index page_index, int in_page) const {
    return page_index * page +
           (SHUFFLED && VALUES ? in_page / RUN * run + in_page % RUN : in_page * slot);
  }

  // N channels from `first` are neighbours, unless N is 1 or they are shuffled values.
  template <bool VALUES, int N>
  FK_FUNCTION Index to_channel(int first) const {
    if (SHUFFLED && !VALUES) return first / RUN * run + first % RUN;
    return SHUFFLED || N == 1 ? first * channel : first;
  }
};

// Two numbers in 8 bits each, the first in the low half.
template <class Element>
FK_FUNCTION u32 encode_pair(float low, float high) {
  if constexpr (is_same<Element, e4m3fn>) {
    return round_to_e4m3_pair(low, high);
  } else {
    return u32(Fp8<Element>::encode(low)) | u32(Fp8<Element>::encode(high)) << 8;
  }
}

// Number i of a word's four.
template <class Element>
FK_FUNCTION float dequantise_byte(u32 word, int i) {
  if constexpr (is_same<Element, e4m3fn>) {
    return e4m3_value(word, i);
  } else {
    return Fp8<Element>::decode(Element(word >> 8 * i & 0xff));
  }
}

// N numbers, as one vector unless they are APART, and then `step` from each other.
template <int N, bool APART, class Element>
FK_FUNCTION void store_cached(GLOBAL Element* to, Index step, const float* values) {
  if constexpr (sizeof(Element) > 1 && !APART) {
    store_whole(to, Pack<Element, N>::of(values));
  } else if constexpr (N >= 4 && !APART) {
    Pack<float, N / 4> bits = {};
    FK_UNROLL
    for (int i = 0; i < N; i += 2)
      bits.words[i / 4] |= encode_pair<Element>(values[i], values[i + 1]) << i % 4 * 8;
    store_as(to, bits);
  } else {
    FK_UNROLL
    for (int i = 0; i < N; ++i) {
      if constexpr (sizeof(Element) == 1) {
        to[APART ? i * step : i] = Element(encode_pair<Element>(values[i], 0.0f) & 0xff);
      } else {
        to[i * step] = from_float<Element>(values[i]);
      }
    }
  }
}

// The same the other way, or zeros unless they exist. Every 8-bit number is exact in `Wide`.
template <class Wide, int N, bool APART, class Element>
FK_FUNCTION Pack<Wide, N> load_cached(GLOBAL const Element* from, Index step, bool exists) {
  float values[N];
  if constexpr (sizeof(Element) > 1 && !APART) {
    return exists ? load<N>(from) : Pack<Wide, N>{};
  } else if constexpr (N >= 4 && !APART) {
    using Bits = Pack<float, N / 4>;
    const Bits bits = exists ? load_as<Bits>(from) : Bits{};
    FK_UNROLL
    for (int i = 0; i < N; ++i) values[i] = dequantise_byte<Element>(bits.words[i / 4], i % 4);
  } else {
    FK_UNROLL
    for (int i = 0; i < N; ++i) {
      const Element number = exists ? from[APART ? i * step : i] : Element(0);
      if constexpr (sizeof(Element) == 1) {
        values[i] = dequantise_byte<Element>(u32(number), 0);
      } else {
        values[i] = to_float(number);
      }
    }
  }
  return Pack<Wide, N>::of(values);
}
