// The activations of lowering/ops/products.py.
#pragma once

FK_FUNCTION float logistic(float x) { return 1.0f / (1.0f + expf(-x)); }

template <Activation KIND>
FK_FUNCTION float activate(float x) {
  const float positive = x < 0.0f ? 0.0f : x;  // Unlike fmaxf, this keeps NaN.
  switch (KIND) {
    case Activation::relu:
      return positive;
    case Activation::relu_squared:
      return positive * positive;
    case Activation::silu:
      return x * logistic(x);
    case Activation::gelu:
      return 0.5f * x * (1.0f + erff(x * 0.70710678f));
    case Activation::gelu_tanh:
      return 0.5f * x * (1.0f + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    case Activation::gelu_sigmoid:
      return x * logistic(1.702f * x);
    case Activation::sigmoid:
      return logistic(x);
    case Activation::tanh:
      return tanhf(x);
    default:
      return x;
  }
}
