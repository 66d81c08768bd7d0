// Two ways for a warp to do attention's two GEMMs on a tile of 16 keys.
//
// In both, lane l works for query row l / 4. With t = l % 4, it gets that row's scores for keys
// 2t, 2t + 1, 2t + 8 and 2t + 9, and sums channels 16t to 16t + 15 of each 64 of the result.
#pragma once
#include FK_KEYS

constexpr int VALUE_CHUNKS = (VALUE_WIDTH + 63) / 64;

using Vector = Pack<T, VECTOR>;
using Accumulators = float[VALUE_CHUNKS][16];

FK_FUNCTION int key_in_tile(int t, int i) { return i / 2 * 8 + 2 * t + i % 2; }

// Any dtype and alignment, on any device.
struct ScalarCore {
  const int lane;
  const Row<const T> query;

  FK_FUNCTION ScalarCore(int lane, Row<const T> query) : lane(lane), query(query) {}

  FK_FUNCTION void score(float (&scores)[4], const KeyTile& keys, const ValueTile&) {
    for (int channel = 0; channel < KEY_WIDTH; channel += VECTOR) {
      const Vector q = query.load<VECTOR>(channel);
      FK_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Vector k = keys.load(key_in_tile(lane % 4, i), channel);
        FK_UNROLL
        for (int j = 0; j < VECTOR; ++j) scores[i] += q[j] * k[j];
      }
    }
  }

  FK_FUNCTION void accumulate(Accumulators& accumulators, const float (&weights)[4],
                              const ValueTile& values) {
    FK_NO_UNROLL
    for (int t = 0; t < 4; ++t) {
      FK_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float weight = shuffle(weights[i], lane / 4 * 4 + t);
        FK_UNROLL
        for (int n = 0; n < 16 * VALUE_CHUNKS; n += VECTOR) {
          const Vector v = values.load(key_in_tile(t, i), n / 16 * 64 + lane % 4 * 16 + n % 16);
          FK_UNROLL
          for (int j = 0; j < VECTOR; ++j) accumulators[n / 16][n % 16 + j] += weight * v[j];
        }
      }
    }
  }
};

// 16-bit types. The queries are the upper 8 rows of an mma. Keys and values go from global memory
// straight into fragments: the order of channels matters neither in a sum nor between columns.
template <class Element>
struct TensorCore {
  static constexpr int KEY_CHUNKS = (KEY_WIDTH + 31) / 32;
  static_assert(sizeof(Pack<Element, VECTOR>) == 16);

  const int g, t;
  Pack<Element, VECTOR> q[KEY_CHUNKS] = {}, v[VALUE_CHUNKS][4];

  FK_FUNCTION TensorCore(int lane, Row<const T> query) : g(lane / 4), t(lane % 4) {
    FK_UNROLL
    for (int c = 0; c < KEY_CHUNKS; ++c) {
      if (32 * c + 8 * t < KEY_WIDTH) q[c] = query.load<VECTOR>(32 * c + 8 * t);
    }
  }

  FK_FUNCTION void score(float (&scores)[4], const KeyTile& keys, const ValueTile& values) {
    Pack<Element, VECTOR> k[KEY_CHUNKS][2];
    FK_UNROLL
    for (int n = 0; n < 2 * KEY_CHUNKS; ++n)
      k[n / 2][n % 2] = keys.load(n % 2 * 8 + g, n / 2 * 32 + 8 * t);
    // Asked for now, the values arrive with the keys.
    FK_UNROLL
    for (int n = 0; n < 4 * VALUE_CHUNKS; ++n) {
      v[n / 4][n % 4] = values.load(key_in_tile(t, n % 4), n / 4 * 64 + 8 * g);
    }
    warp_barrier();  // Or the assembler delays those loads until the keys are in.
    float products[2][4] = {};
    FK_UNROLL
    for (int n = 0; n < 4 * KEY_CHUNKS; ++n) {
      const int c = n / 4, word = n & 2, half = n % 2;
      mma<Element>(products[half], {q[c].words[word], 0u, q[c].words[word + 1], 0u},
                   {k[c][half].words[word], k[c][half].words[word + 1]});
    }
    FK_UNROLL
    for (int i = 0; i < 4; ++i) scores[i] = products[i / 2][i % 2];
  }

  FK_FUNCTION void accumulate(Accumulators& accumulators, const float (&weights)[4],
                              const ValueTile&) {
    const u32 a[4] = {round_pair<Element>(weights[0], weights[1]), 0u,
                      round_pair<Element>(weights[2], weights[3]), 0u};
    FK_UNROLL
    for (int n = 0; n < 8 * VALUE_CHUNKS; ++n) {
      // Column g of this mma is channel 8g + j of the chunk.
      const int c = n / 8, j = n % 8;
      float product[4] = {accumulators[c][j], accumulators[c][8 + j], 0.0f, 0.0f};
      mma<Element>(product, a,
                   {zip_halves(v[c][0].words[j / 2], v[c][1].words[j / 2], j % 2),
                    zip_halves(v[c][2].words[j / 2], v[c][3].words[j / 2], j % 2)});
      accumulators[c][j] = product[0], accumulators[c][8 + j] = product[1];
    }
  }
};

using Core = Choose<TENSOR_CORES, TensorCore<T>, ScalarCore>::Type;
