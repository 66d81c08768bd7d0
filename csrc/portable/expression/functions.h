// What a generated expression may call, besides the platform's functions.
#pragma once

// An epilogue competes with its GEMM's main loop for issue slots, so a value that is rounded to 16
// bits takes a ROUGH approximation. Its error is still far below that rounding.
template <bool ROUGH>
FK_FUNCTION float exponential(float x) {
  return ROUGH ? fast_exp(x) : expf(x);
}

template <bool ROUGH>
FK_FUNCTION float logistic(float x) {
  return ROUGH ? fast_reciprocal(1.0f + fast_exp(-x)) : 1.0f / (1.0f + expf(-x));
}

// The normal distribution function. The polynomial is a fit to the logarithm of its tail, which
// leaves GELU within 3e-6.
template <bool ROUGH>
FK_FUNCTION float normal_below(float x) {
  if constexpr (!ROUGH) return 0.5f * (1.0f + erff(x * 0.70710678f));
  const float a = fabsf(x);
  const float cubic =
      -0.460634931f + a * (-0.0508001376f + a * (0.00652386884f - a * 0.000374584332f));
  const float tail = fast_exp2(-1.0f + a * (-1.15075126f + a * cubic));
  return x < 0.0f ? tail : 1.0f - tail;
}

// Metal has neither expm1 nor log1p.
FK_FUNCTION float exp_less_one(float x) {
  const float t = tanhf(0.5f * x);
  return fabsf(x) < 1.0f ? 2.0f * t / (1.0f - t) : expf(x) - 1.0f;
}

// The quotient makes up for the rounding of the sum.
FK_FUNCTION float log_one_plus(float x) {
  const float sum = 1.0f + x;
  return sum == 1.0f || x == FK_INFINITY ? x : logf(sum) * (x / (sum - 1.0f));
}

// Unlike fmaxf and fminf, these keep NaN.
FK_FUNCTION float maximum(float a, float b) { return a > b || a != a ? a : b; }
FK_FUNCTION float minimum(float a, float b) { return a < b || a != a ? a : b; }
