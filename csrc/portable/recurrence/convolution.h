// One token of a short causal convolution, then SiLU. Constants: T, TAPS, HISTORY.
#pragma once
#include "portable/expression/functions.h"
#include "portable/recurrence/axes.h"

// Each tensor's axes are batch, token, channel and place in time, where it has them.
struct Convolution {
  FourAxes<T> history;
  FourAxes<const T> x, weight, bias;  // The last may be null.
};

// A channel's inputs, oldest first, and its filter.
struct Window {
  T inputs[HISTORY + 1];
  float taps[TAPS], bias;

  FK_FUNCTION void load_past(const Convolution& p, int batch, int channel) {
    FK_UNROLL
    for (int i = 0; i < HISTORY; ++i) inputs[i] = p.history.at(batch, 0, channel, i);
    FK_UNROLL
    for (int i = 0; i < TAPS; ++i) taps[i] = to_float(p.weight.at(0, 0, channel, i));
    bias = p.bias.data ? to_float(p.bias.at(0, 0, channel, 0)) : 0.0f;
  }

  FK_FUNCTION T result(const Convolution& p, int batch, int channel) {
    inputs[HISTORY] = p.x.at(batch, 0, channel, 0);
    float sum = bias;
    FK_UNROLL
    for (int i = 0; i < TAPS; ++i) sum += taps[i] * to_float(inputs[HISTORY + 1 - TAPS + i]);
    return from_float<T>(sum * logistic<sizeof(T) == 2>(sum));
  }

  FK_FUNCTION void shift(const Convolution& p, int batch, int channel) const {
    FK_UNROLL
    for (int i = 0; i < HISTORY; ++i) p.history.at(batch, 0, channel, i) = inputs[i + 1];
  }
};
