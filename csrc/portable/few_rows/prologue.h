// The input of the GEMV, and the norm in front of it.
// Constants: NORM, NormAffine.
#pragma once

// An RMS norm's scale can be applied to the accumulators, which saves a pass over x. Not in
// float16, where an unscaled x times its weight could overflow.
constexpr bool SCALES_LAST = NORM == Norm::rms && !is_same<T, f16>;
constexpr bool MEASURES_FIRST = NORM != Norm::none && !SCALES_LAST;

struct Prologue {
  struct Params {
    GLOBAL const T* x;
    Index row_stride;
    Index tokens;
    NormAffine affine;
  };

  struct Shared {
    float mean[TOKENS], scale[TOKENS];
  };

  using NormWeights = NormAffine::Loaded<VECTOR>;

  const Params& p;
  SHARED Shared& shared;
  const Tokens tokens;

  FK_FUNCTION Prologue(const Params& p, SHARED Shared& shared, Tokens tokens, bool prefetches)
      : p(p), shared(shared), tokens(tokens) {
    if (NormAffine::HAS_WEIGHT && VECTOR > 1 && prefetches) {
      prefetch(p.affine.weight, DEPTH * sizeof(*p.affine.weight));
    }
  }

  FK_FUNCTION Vector load_raw(int token, int k) const {
    GLOBAL const T* row = p.x + tokens.input_row(token) * p.row_stride;
    return within_depth(k) ? load<VECTOR>(row + k) : Vector{};
  }

  FK_FUNCTION NormWeights load_weights(int k) const {
    return within_depth(k) ? p.affine.load<VECTOR>(k) : NormWeights{};
  }

  FK_FUNCTION void measure_rows(int warp, int lane) const {
    if constexpr (MEASURES_FIRST) {
      for (int token = warp; token < TOKENS; token += WARPS) {
        const float mean = NORM == Norm::layer ? moment<false>(token, lane, 0.0f) : 0.0f;
        const float scale = inverse_root(moment<true>(token, lane, mean) + p.affine.eps);
        if (lane == 0) shared.mean[token] = mean, shared.scale[token] = scale;
      }
      barrier();
    }
  }

  // What the weights are multiplied by. Adds the raw values' squares to `squares`.
  FK_FUNCTION void normalise(float (&values)[VECTOR], const Vector& x, const NormWeights& weights,
                             int token, int k, float& squares) const {
    FK_UNROLL
    for (int i = 0; i < VECTOR; ++i) {
      if constexpr (MEASURES_FIRST) {
        const float normalised = (x[i] - shared.mean[token]) * shared.scale[token];
        values[i] = within_depth(k) ? p.affine.apply(normalised, weights, i) : 0.0f;
      } else {
        squares += x[i] * x[i];
        values[i] = p.affine.weigh(x[i], weights, i);
      }
    }
  }

  FK_FUNCTION float final_scale(float squares) const {
    return SCALES_LAST ? inverse_root(squares * (1.0f / DEPTH) + p.affine.eps) : 1.0f;
  }

 private:
  template <bool SQUARED>
  FK_FUNCTION float moment(int token, int lane, float mean) const {
    float sum = 0.0f;
    for (int k = lane * VECTOR; k < DEPTH; k += 32 * VECTOR) {
      const Vector x = load_raw(token, k);
      FK_UNROLL
      for (int i = 0; i < VECTOR; ++i) sum += SQUARED ? (x[i] - mean) * (x[i] - mean) : x[i];
    }
    return lane_sum<32>(sum) / DEPTH;
  }
};
