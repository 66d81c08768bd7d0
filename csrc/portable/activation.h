// An activation of lowering/ops/products.py with its derivative, and the gate of mixture.py.
// Constants: Out, CLAMPED, ACTIVATION, and activation_of(), generated from the op's own function.
#pragma once

// A matrix product's epilogue competes with its main loop for issue slots, so 16-bit results use
// short formulas. Their error is still far below the rounding that follows.
constexpr bool SHORT_FORMULAS = sizeof(Out) == 2;

FK_FUNCTION float activate(float x) { return activation_of<SHORT_FORMULAS>(x); }

// The derivative of x * logistic(u), given x times that of u.
FK_FUNCTION float slope_of_swish(float u, float stretch) {
  const float s = logistic<SHORT_FORMULAS>(u);
  return s + stretch * s * (1.0f - s);
}

FK_FUNCTION float slope(float x) {
  switch (ACTIVATION) {
    case Activation::relu:
      return x <= 0.0f ? 0.0f : 1.0f;
    case Activation::relu_squared:
      return 2.0f * (x < 0.0f ? 0.0f : x);
    case Activation::silu:
      return slope_of_swish(x, x);
    case Activation::gelu:
      return normal_below<SHORT_FORMULAS>(x) + 0.39894228f * x * fast_exp(-0.5f * x * x);
    case Activation::gelu_tanh:
      return slope_of_swish(x * (1.59576912f + 0.07135482f * x * x),
                            x * (1.59576912f + 0.21406446f * x * x));
    case Activation::gelu_sigmoid:
      return slope_of_swish(1.702f * x, 1.702f * x);
    case Activation::sigmoid:
      return logistic<SHORT_FORMULAS>(x) * (1.0f - logistic<SHORT_FORMULAS>(x));
    case Activation::tanh:
      return 1.0f - tanhf(x) * tanhf(x);
    default:
      return 1.0f;
  }
}

struct Gate {
  Real limit, up_offset;

  FK_FUNCTION float apply(float gate, float up) const {
    return activate(capped(gate)) * factor(up);
  }

  // These two are the derivatives of apply().
  FK_FUNCTION float by_gate(float gate, float up) const {
    return CLAMPED && !(gate <= limit) ? 0.0f : slope(gate) * factor(up);
  }
  FK_FUNCTION float by_up(float gate, float up) const {
    return CLAMPED && !(fabsf(up) <= limit) ? 0.0f : activate(capped(gate));
  }

 private:
  // Unlike fminf, these keep NaN.
  FK_FUNCTION float capped(float x) const {
    const float most = limit;
    return CLAMPED && x > most ? most : x;
  }
  FK_FUNCTION float factor(float up) const {
    const float most = limit;
    return CLAMPED ? (up > most ? most : up < -most ? -most : up) + up_offset : up;
  }
};
