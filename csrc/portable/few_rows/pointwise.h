// The epilogue of one layer, or if GATED of a pair: expression/epilogue.h, after the biases.
// Constants: GATED, Out, BIASES (a bit for each layer that has one), and those of the header.
#pragma once
#include "portable/adapters.h"
#include "portable/expression/epilogue.h"

struct Epilogue {
  struct Params {
    Layer layers[2];  // If not GATED, the same layer twice.
    Adapters adapters[2];
    struct {
      Index weight, bias, scales;
    } expert_strides[2];
    Index outputs;
    EpilogueTensors tensors;
    GLOBAL Out* y;
    Index y_stride;
  };

  struct Shared {};

  const Params& p;
  const int block, pair, token;
  const bool finishes;
  const Index expert;
  Bias bias[2] = {};
  InputValues<Inputs, 1> inputs[2];

  FK_FUNCTION Epilogue(const Params& p, int block, int pair, int token, bool finishes, Index expert)
      : p(p), block(block), pair(pair), token(token), finishes(finishes), expert(expert) {}

  // Past the edge, this is the first of the last `rows`.
  FK_FUNCTION WeightRow weight_row(int of_pair, int member, int rows = 1) const {
    return layer(member).row(smaller(output(of_pair, member), p.outputs - rows));
  }

  FK_FUNCTION void prepare(SHARED Shared&, int) {
    FK_UNROLL
    for (int member = 0; member < 2; ++member) {
      const Layer own = layer(member);  // Behind a branch, the load would be waited for.
      if (BIASES >> member & 1) bias[member] = own.bias[real_output(member) * own.bias_stride];
      if (finishes) p.adapters[member].prefetch_output(real_output(member));
    }
  }

  FK_FUNCTION void load_operands() {
    FK_UNROLL
    for (int member = 0; member < (GATED ? 1 : 2); ++member)
      inputs[member].load(p.tensors.inputs, RowIndex{0, 0, token}, output(pair, member), p.outputs);
  }

  FK_FUNCTION void finish(float first, float second, SHARED Shared&) const {
    float accumulators[2] = {first + to_float(bias[0]), second + to_float(bias[1])};
    FK_UNROLL
    for (int member = 0; ADAPTERS > 0 && finishes && member < 2; ++member)
      accumulators[member] += p.adapters[member].term(token, real_output(member));
    FK_UNROLL
    for (int member = 0; member < (GATED ? 1 : 2); ++member) {
      if (!stores(member)) continue;
      const float x = activation_of(accumulators[member], accumulators[1]);
      const Index column = output(pair, member);
      if constexpr (KEEPS) {
        p.tensors.kept[token * p.tensors.kept_stride + column] =
            from_float<Kept>(kept(x, inputs[member], 0));
      }
      p.y[token * p.y_stride + column] = from_float<Out>(finished(x, inputs[member], 0));
    }
  }

 private:
  FK_FUNCTION Layer layer(int member) const {
    Layer chosen = p.layers[member];
    chosen.weight += expert * p.expert_strides[member].weight;
    chosen.bias += expert * p.expert_strides[member].bias;
    chosen.scales += expert * p.expert_strides[member].scales;
    return chosen;
  }

  FK_FUNCTION Index output(int of_pair, int member) const {
    return (GATED ? Index(block) : 2 * Index(block) + member) * PAIRS + of_pair;
  }

  FK_FUNCTION Index real_output(int member) const {
    return smaller(output(pair, member), p.outputs - 1);
  }

  FK_FUNCTION bool stores(int member) const { return finishes && output(pair, member) < p.outputs; }
};
