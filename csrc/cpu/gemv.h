// Linear layers that share their input: y = activation(norm(x) @ weight.T + bias), then times a
// second such GEMV or plus a residual.
//
// A unit of work is a block of tokens by a block of one layer's outputs. Each thread widens and
// normalises the tokens for itself, which costs less than waiting for another to do it.
#pragma once
#include "functions.h"
#include "norm.h"
#include "tiles.h"

// [N, K], contiguous along one of the two.
struct Weight {
  Row first;  // Its step is along K.
  Index output_stride;
  Row bias;

  // y = x @ weight.T + bias, for `count` outputs from `output` on. `spare` has room for as many.
  void apply(Panel x, Index tokens, Index depth, Index output, Index count, Panel y,
             float* spare) const {
    const Row corner = first.moved(output * output_stride);
    if (first.step == 1) {
      multiply_transposed(x, tokens, {corner, output_stride}, count, depth, y);
    } else {
      // With few tokens memory is the limit, and it is read best a few rows at a time.
      const Index rows = tokens <= 4 ? ROWS_AHEAD : 64;
      for (Index k = 0; k < depth; k += rows) {
        multiply(x.from(0, k), tokens, {corner.from(k), first.step}, count,
                 std::min(rows, depth - k), y, k ? Sums::added : Sums::fresh);
      }
    }
    add_bias(tokens, output, count, y, spare);
  }

  void add_bias(Index tokens, Index output, Index count, Panel y, float* spare) const {
    for (Index i = 0; i < tokens; ++i) {
      std::fill(y[i] + count, y[i] + padded(count), 0.0f);
      if (bias) add_row(bias.from(output), count, spare, y[i]);
    }
  }
};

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
  const Panel x(worker, p.unit_tokens, p.depth);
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
