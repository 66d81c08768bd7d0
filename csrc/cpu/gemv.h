// Linear layers that share their input: y = activation(norm(x) @ weight.T + bias), then times a
// second such GEMV or plus a residual.
//
// A unit of work is a block of tokens by a block of one layer's outputs. Each thread widens and
// normalises the tokens for itself, which costs less than waiting for another to do it.
#pragma once
#include "functions.h"
#include "norm.h"
#include "weights.h"

// The outputs of the unit just taken and of those that follow it for this worker, up to `most`.
inline Index take_outputs(Worker& worker, Index unit_outputs, Index most) {
  return std::min((1 + worker.take_more(ceil_div(most, unit_outputs) - 1)) * unit_outputs, most);
}

constexpr int MOST_LAYERS = 4;

struct GemvParams {
  Shape shape;
  Rows x, residual;
  Norm norm;
  struct Layer {
    Weight weight;
    Rows y;
    Index outputs;
  } layers[MOST_LAYERS];
  Weight up;  // Of a gated pair, whose gate is the only layer.
  Activation activation;
  Index depth, unit_tokens, unit_outputs, output_blocks;
  Index most_outputs;  // That a thread does at once, where its units follow one another.
};

inline void few_rows(const GemvParams& p, Worker& worker) {
  const Normaliser normalise(p.norm, p.depth, worker);
  const Weight& format = p.layers[0].weight;  // All have the same.
  const Panel x(worker, p.unit_tokens, format.arranged_width(p.depth));
  const Panel y(worker, p.unit_tokens, p.most_outputs), up(worker, p.unit_tokens, p.most_outputs);
  float* spare = worker.scratch(padded(p.most_outputs));
  const bool gated = bool(p.up.first);
  Index staged = -1;
  for (Index unit; worker.take(unit);) {
    const Index token = unit / p.output_blocks * p.unit_tokens;
    const Index tokens = std::min(p.unit_tokens, p.shape.rows - token);
    for (Index i = 0; staged != token && i < tokens; ++i) {
      p.x.at(p.shape.place_of(token + i)).read(p.depth, x[i]);
      normalise(x[i]);
      format.arrange(x[i], p.depth);
    }
    staged = token;

    const GemvParams::Layer* layer = p.layers;
    Index output = unit % p.output_blocks * p.unit_outputs;
    for (; output >= layer->outputs; ++layer)
      output -= ceil_div(layer->outputs, p.unit_outputs) * p.unit_outputs;
    const Index most = std::min(p.most_outputs, layer->outputs - output);
    const Index count = take_outputs(worker, p.unit_outputs, most);
    layer->weight.apply(x, tokens, p.depth, output, count, y, spare);
    if (gated) p.up.apply(x, tokens, p.depth, output, count, up, spare);

    for (Index i = 0; i < tokens; ++i) {
      for (Index j = 0; j < count; j += LANES) {
        const Vec result = activated(load(y[i] + j), p.activation);
        store(gated ? result * load(up[i] + j) : result, y[i] + j);
      }
      const Place place = p.shape.place_of(token + i);
      if (p.residual) add_row(p.residual.at(place).from(output), count, spare, y[i]);
      layer->y.at(place).from(output).write(count, y[i]);
    }
  }
}
