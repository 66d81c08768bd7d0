// Two ways for a warp to multiply its weights by the input. In both, lane l holds pair l / 4 of
// each tile, and part l % 4 of each stage.
#pragma once

struct WarpAccumulators {
  float products[2][TOKENS][PAIRS];
  float squares[TOKENS];
};

// Any dtype, on any device.
struct ScalarCore {
  const int lane;
  float products[TILES][2][TOKENS] = {};
  float squares[TOKENS] = {};

  FK_FUNCTION explicit ScalarCore(int lane) : lane(lane) {}

  FK_FUNCTION void begin_batch(const Prologue&, int) {}
  FK_FUNCTION void clear_products() {}  // Its blocks are not PERSISTENT.

  FK_FUNCTION void multiply(const Prologue& prologue, const Weights (&weights)[TILES][2], int,
                            int k) {
    const auto norm = prologue.load_weights(k);
    float dequantised[2 * TILES][VECTOR];
    FK_UNROLL
    for (int row = 0; row < 2 * TILES; ++row) {
      FK_UNROLL
      for (int i = 0; i < VECTOR; ++i)
        dequantised[row][i] = computed_here(weights[row / 2][row % 2][i]);
    }
    FK_UNROLL
    for (int token = 0; token < TOKENS; ++token) {
      float x[VECTOR];
      prologue.normalise(x, prologue.load_raw(token, k), norm, token, k, squares[token]);
      FK_UNROLL
      for (int row = 0; row < 2 * TILES; ++row) {
        float sum = products[row / 2][row % 2][token];
        FK_UNROLL
        for (int i = 0; i < VECTOR; ++i) sum += dequantised[row][i] * x[i];
        products[row / 2][row % 2][token] = computed_here(sum);
      }
    }
  }

  FK_FUNCTION void publish(SHARED WarpAccumulators& accumulators) const {
    FK_UNROLL
    for (int token = 0; token < TOKENS; ++token) {
      FK_UNROLL
      for (int row = 0; row < 2 * TILES; ++row) {
        const float sum = lane_sum<4>(products[row / 2][row % 2][token]);
        if (lane % 4 == 0) accumulators.products[row % 2][token][row / 2 * 8 + lane / 4] = sum;
      }
      if constexpr (SCALES_LAST) {
        const float sum = lane_sum<4>(squares[token]);
        if (lane == 0) accumulators.squares[token] = sum;
      }
    }
  }
};

// 16-bit types. A tile is the 16 rows of an mma, and tokens are its 8 columns. A sum does not
// depend on the order of its terms, so both operands go in as they lie in memory, unshuffled.
//
// With fewer than 8 tokens, each takes FOLD columns, which hold FOLD consecutive stages of it. One
// load then serves all those stages; of each stage's mma, only its own columns are kept.
// A float32 token takes TERMS times as many columns, for the bfloat16 terms that add up to it.
template <class Element, int SPAN = FOLD * TERMS, int COLUMN_TILES = TOKENS * SPAN / 8>
struct TensorCore {
  static_assert(TOKENS * SPAN == 8 * COLUMN_TILES && STAGES % FOLD == 0 &&
                sizeof(Pack<Element, VECTOR>) % 16 == 0);

  // Whether a stage's products are made apart from the accumulators.
  static constexpr bool APART = FOLD > 1 || Weights::HAS_FACTOR;

  const int column, part;
  float products[TILES][COLUMN_TILES][4] = {};
  float squares[COLUMN_TILES] = {};
  Pack<Element, VECTOR> inputs[STAGES / FOLD][COLUMN_TILES];

  FK_FUNCTION explicit TensorCore(int lane) : column(lane / 4), part(lane % 4) {}

  FK_FUNCTION void begin_batch(const Prologue& prologue, int first_k) {
    FK_UNROLL
    for (int group = 0; group < STAGES / FOLD; ++group) {
      const int k = first_k + (group * FOLD + column % FOLD) * STAGE_K;
      const auto norm = prologue.load_weights(k);
      FK_UNROLL
      for (int c = 0; c < COLUMN_TILES; ++c) {
        const int token = (8 * c + column) / SPAN;
        const Vector raw = prologue.load_raw(token, k);
        float x[VECTOR];
        prologue.normalise(x, raw, norm, token, k, squares[c]);
        FK_UNROLL
        for (int i = 0; i < VECTOR / 2; ++i) inputs[group][c].words[i] = input_pair(raw, x, i);
        if constexpr (TILE_ROWS > 1) deal_pairs(inputs[group][c].words);
      }
    }
  }

  FK_FUNCTION void clear_products() {
    FK_UNROLL
    for (int i = 0; i < 4 * TILES * COLUMN_TILES; ++i)
      products[i / 4 / COLUMN_TILES][i / 4 % COLUMN_TILES][i % 4] = 0.0f;
  }

  // Four lanes that each have a run of 16 pairs get those pairs in turn, as tiled weights have
  // them.
  FK_FUNCTION void deal_pairs(u32* pairs) const {
    u32 dealt[16];
    FK_UNROLL
    for (int first = 0; first < 16; first += 4) {
      u32* row = pairs + first;  // Of a 4 x 4 matrix, which two exchanges transpose.
      FK_UNROLL
      for (int n = 0; n < 4; ++n) {
        const int bit = 1 + n / 2, low = n % 2 * (3 - bit), high = low + bit;
        const float sent = bits_as_float(part & bit ? row[low] : row[high]);
        const u32 received = float_as_bits(shuffle_xor(sent, bit));
        row[low] = part & bit ? received : row[low], row[high] = part & bit ? row[high] : received;
      }
      FK_UNROLL
      for (int i = 0; i < 4; ++i) dealt[4 * i + first / 4] = row[i];
    }
    FK_UNROLL
    for (int i = 0; i < 16; ++i) pairs[i] = dealt[i];
  }

  // The two inputs that meet a pair of weights.
  FK_FUNCTION u32 input_pair(const Vector& raw, const float* x, int pair) const {
    const int first = Weights::place(pair, 0), second = Weights::place(pair, 1);
    if constexpr (TERMS > 1) {
      const auto bits = [&](int i) {
        return float_as_bits(bf16_term(x[i], column / FOLD % TERMS));
      };
      return zip_halves(bits(first), bits(second), true);
    }
    if (NORM != Norm::none) return round_pair<Element>(x[first], x[second]);
    if (second == first + 1) return raw.words[pair];
    return zip_halves(raw.words[first / 2], raw.words[second / 2], first % 2);
  }

  FK_FUNCTION void multiply(const Prologue&, const Weights (&weights)[TILES][2], int stage, int) {
    bool usual = true;
    FK_UNROLL
    for (int row = 0; row < 2 * TILES; ++row) usual &= weights[row / 2][row % 2].is_usual();
    if (Weights::IS_ALWAYS_USUAL || !ballot(!usual)) return accumulate<true>(weights, stage);
    accumulate<false>(weights, stage);
  }

  template <bool USUAL>
  FK_FUNCTION void accumulate(const Weights (&weights)[TILES][2], int stage) {
    FK_UNROLL
    for (int n = 0; n < TILES * COLUMN_TILES; ++n) {
      const Weights& first = weights[n / COLUMN_TILES][0];
      const Weights& second = weights[n / COLUMN_TILES][1];
      const u32* x = inputs[stage / FOLD][n % COLUMN_TILES].words;
      float* total = products[n / COLUMN_TILES][n % COLUMN_TILES];
      float of_stage[4] = {};
      FK_UNROLL
      for (int i = 0; i < VECTOR / 2; i += 2) {
        mma<Element>(APART ? of_stage : total,
                     {first.pair<USUAL>(i), second.pair<USUAL>(i), first.pair<USUAL>(i + 1),
                      second.pair<USUAL>(i + 1)},
                     {x[i], x[i + 1]});
      }
      FK_UNROLL
      for (int i = 0; APART && i < 4; ++i) {
        if ((2 * part + i % 2) % FOLD == stage % FOLD)
          total[i] += of_stage[i] * (i < 2 ? first : second).factor();
      }
    }
  }

  FK_FUNCTION void publish(SHARED WarpAccumulators& accumulators) const {
    FK_UNROLL
    for (int c = 0; c < COLUMN_TILES; ++c) {
      FK_UNROLL
      for (int row = 0; row < 2 * TILES; ++row) {
        // Of the result, this lane has two columns of the pair with the index `column`.
        const float* mine = products[row / 2][c] + row % 2 * 2;
        const int pair = row / 2 * 8 + column, token = (8 * c + 2 * part) / SPAN;
        if constexpr (SPAN == 1) {
          accumulators.products[row % 2][token][pair] = mine[0];
          accumulators.products[row % 2][token + 1][pair] = mine[1];
        } else {
          const float sum = lane_sum<SPAN / 2>(mine[0] + mine[1]);
          if (2 * part % SPAN == 0) accumulators.products[row % 2][token][pair] = sum;
        }
      }
      if constexpr (SCALES_LAST) {
        const float sum = lane_sum<4 * FOLD>(squares[c]);
        if (part == 0 && column % FOLD == 0) accumulators.squares[(8 * c + column) / FOLD] = sum;
      }
    }
  }
};

using Core = Choose<TENSOR_CORES, TensorCore<Choose<TERMS == 1, T, bf16>::Type>, ScalarCore>::Type;
