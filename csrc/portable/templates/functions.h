// What a generated expression may call, besides the platform's functions.
#pragma once

// SHORT is for a 16-bit activation. An expression may magnify the error, so templates never set it.
template <bool SHORT>
FK_FUNCTION float logistic(float x) {
  return SHORT ? fast_reciprocal(1.0f + fast_exp(-x)) : 1.0f / (1.0f + expf(-x));
}

// The normal distribution function. The polynomial is a fit to the logarithm of its tail, which
// leaves GELU within 3e-6.
template <bool SHORT>
FK_FUNCTION float normal_below(float x) {
  if constexpr (!SHORT) return 0.5f * (1.0f + erff(x * 0.70710678f));
  const float a = fabsf(x);
  const float cubic =
      -0.460634931f + a * (-0.0508001376f + a * (0.00652386884f - a * 0.000374584332f));
  const float tail = fast_exp2(-1.0f + a * (-1.15075126f + a * cubic));
  return x < 0.0f ? tail : 1.0f - tail;
}

// Metal has no expm1.
FK_FUNCTION float exp_less_one(float x) {
  const float t = tanhf(0.5f * x);
  return fabsf(x) < 1.0f ? 2.0f * t / (1.0f - t) : expf(x) - 1.0f;
}

// Unlike fmaxf and fminf, these keep NaN.
FK_FUNCTION float maximum(float a, float b) { return a > b || a != a ? a : b; }
FK_FUNCTION float minimum(float a, float b) { return a < b || a != a ? a : b; }

FK_FUNCTION float power(float x, float exponent) {
  return exponent == 2.0f ? x * x : exponent == 3.0f ? x * x * x : powf(x, exponent);
}
