// Attention's two kinds of product on mma.sync, for a warp's strips of 16 tokens. Float32 is
// rounded to TF32, or if FLOATS are split, is the sum of two such numbers.
// Constants: T, FLOATS, THREADS.
#pragma once
#include "ampere/fragments.h"
#include "portable/attention/heads.h"

constexpr int VECTOR = 16 / sizeof(T);

// Some tokens of a head. A spare vector in each row keeps its loads free of bank conflicts.
template <int TOKENS, int WIDTH>
struct Tile {
  static constexpr int COLUMNS = ceil_div(WIDTH, 16) * 16, VECTORS = COLUMNS / VECTOR;
  Pack<T, VECTOR> rows[TOKENS][VECTORS + 1];

  // What lies past the last token or channel becomes zero.
  FK_FUNCTION void load(const Heads<const T>& x, int batch, int head, int tile, int tokens) {
    const T* first = x.at(batch, head, tile * TOKENS).data;
    const u32 left = tokens - tile * TOKENS;
    FK_UNROLL
    for (u32 start = 0; start < TOKENS * VECTORS; start += THREADS) {
      const u32 token = (start + thread_index()) / VECTORS,
                vector = (start + thread_index()) % VECTORS;
      const bool present = token < left && VECTOR * vector < WIDTH;
      if (TOKENS * VECTORS % THREADS == 0 || token < TOKENS)
        copy_vector(&rows[token][vector],
                    present ? first + token * x.token_stride + VECTOR * vector : first, present);
    }
    commit_copies();
  }
};

// The `a` of one mma(), or the `b` of two.
struct Operand {
  static constexpr float GAIN = 0x1p11f;  // Keeps the remainders of tiny numbers exact.
  u32 words[4], remainders[4];

  // Once the words are loaded.
  FK_FUNCTION void prepare() {
    FK_UNROLL
    for (int i = 0; FLOATS != FloatForm::none && i < 4; ++i) {
      const u32 rounded = as_tf32(words[i]), kept = rounded & 0xffffe000u;
      remainders[i] =
          float_as_bits((bits_as_float(words[i]) - bits_as_float(kept)) * GAIN) + 0x1000u;
      words[i] = FLOATS == FloatForm::split ? kept : rounded;
    }
  }
};

// Products that are added to N of a lane's accumulators. Tensor cores truncate as they add, so
// those of split floats are added outside them, and the remainders' are kept apart until the end.
template <int N>
struct Products {
  float corrections[FLOATS == FloatForm::split ? N : 1] = {};

  // To the 16 columns from accumulator `first` on.
  FK_FUNCTION void add(float* sums, int first, const Operand& a, const Operand& b) {
    FK_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const int n = first + 2 * i;
      const u32 columns[] = {b.words[i], b.words[i + 1]};
      if constexpr (FLOATS == FloatForm::split) {
        float products[4] = {};
        mma_tf32(products, a.words, columns);
        mma_tf32(corrections + n, a.remainders, columns);
        mma_tf32(corrections + n, a.words, {b.remainders[i], b.remainders[i + 1]});
        FK_UNROLL
        for (int j = 0; j < 4; ++j) sums[n + j] += products[j];
      } else if constexpr (FLOATS == FloatForm::tf32) {
        mma_tf32(sums + n, a.words, columns);
      } else {
        mma<T>(sums + n, a.words, columns);
      }
    }
  }

  // An infinite operand has no remainder.
  FK_FUNCTION void finish(float* sums) const {
    FK_UNROLL
    for (int n = 0; FLOATS == FloatForm::split && n < N; ++n) {
      if (fabsf(sums[n]) < FK_INFINITY)
        sums[n] = fmaf(corrections[n], 1.0f / Operand::GAIN, sums[n]);
    }
  }
};

// scores += own other^T, for the strips from token `first` of `own` on.
template <int STRIPS, int N, class Own, class Other>
FK_FUNCTION void add_scores(float (&scores)[STRIPS][N], const Own& own, int first,
                            const Other& other, int lane) {
  Products<N> products[STRIPS];
  FK_UNROLL
  for (int vector = 0; vector < Own::VECTORS; vector += 2) {
    Operand a[STRIPS], b;
    if (FLOATS == FloatForm::split) warp_barrier();  // Or loads start so early that they spill.
    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip) {
      load_fragments<false>(a[strip].words,
                            &own.rows[first + 16 * strip + lane % 16][vector + lane / 16]);
      a[strip].prepare();
    }
    FK_UNROLL
    for (int token = 0; token < 2 * N; token += 16) {
      load_fragments<false>(b.words,
                            &other.rows[token + lane / 16 * 8 + lane % 8][vector + lane / 8 % 2]);
      b.prepare();
      FK_UNROLL
      for (int strip = 0; strip < STRIPS; ++strip)
        products[strip].add(scores[strip], token / 2, a[strip], b);
    }
  }
  FK_UNROLL
  for (int strip = 0; strip < STRIPS; ++strip) products[strip].finish(scores[strip]);
}

// weighted += weights other. The order within a sum is free, so with floats the mma() takes its
// tokens in the order that the accumulators hold them.
template <int STRIPS, int M, int N, class Other>
FK_FUNCTION void add_weighted(float (&weighted)[STRIPS][M], const float (&weights)[STRIPS][N],
                              const Other& other, int lane) {
  Products<Other::COLUMNS / 2> products[STRIPS];
  FK_UNROLL
  for (int token = 0; token < 2 * N; token += 2 * VECTOR) {
    Operand a[STRIPS], b;
    if (FLOATS == FloatForm::split) warp_barrier();
    FK_UNROLL
    for (int strip = 0; strip < STRIPS; ++strip) {
      const auto held = Pack<T, VECTOR>::of(weights[strip] + token / 2);
      FK_UNROLL
      for (int i = 0; i < 4; ++i)
        a[strip].words[i] = held.words[sizeof(T) == 2 ? i : i % 2 * 2 + i / 2];
      a[strip].prepare();
    }
    FK_UNROLL
    for (int column = 0; column < Other::COLUMNS; column += 16) {
      if constexpr (sizeof(T) == 2) {
        load_fragments<true>(b.words, &other.rows[token + lane % 16][column / 8 + lane / 16]);
      } else {
        FK_UNROLL
        for (int i = 0; i < 4; ++i)
          b.words[i] = other.rows[token + lane % 4 * 2 + i % 2][column / 4 + i / 2 * 2 + lane / 16]
                           .words[lane / 4 % 4];
      }
      b.prepare();
      FK_UNROLL
      for (int strip = 0; strip < STRIPS; ++strip)
        products[strip].add(weighted[strip], column / 2, a[strip], b);
    }
  }
  FK_UNROLL
  for (int strip = 0; strip < STRIPS; ++strip) products[strip].finish(weighted[strip]);
}
