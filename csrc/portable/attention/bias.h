// A bias is stored, or it is COMPUTED for each score as bias_of(inputs), from smaller tensors.
// Constants: Bias, COMPUTED, BiasInputs, UNIT_STEPS (a stored bias, or the inputs that vary by key,
// are contiguous along it), bias_of.
#pragma once
#include "portable/attention/heads.h"
#include "portable/expression/inputs.h"

// What an input varies with inside one head: not the key, only the key, or both query and key.
enum InputSet : u32 { BY_ROW = 1, BY_KEY = 2, BY_SCORE = 4 };

template <class Kind>
constexpr u32 set_of() {
  return !Kind::BY_COLUMN ? BY_ROW : Kind::ROW_AXES ? BY_SCORE : BY_KEY;
}

// A bit for each input that is in the set.
template <class... Kinds>
constexpr u32 members_of(u32 set, InputList<Kinds...>) {
  const u32 sets[] = {set_of<Kinds>()..., 0};
  u32 members = 0;
  for (int i = 0; i < int(sizeof...(Kinds)); ++i) members |= u32(sets[i] == set) << i;
  return members;
}

constexpr u32 INPUTS_BY_KEY = members_of(BY_KEY, BiasInputs{});
constexpr u32 INPUTS_BY_SCORE = members_of(BY_SCORE, BiasInputs{});

// [batch, head, query, key]
struct BiasInput {
  GLOBAL const void* data;
  Index batch_stride, head_stride, token_stride, step;
};

// The bias of one query. It holds the inputs of two neighbouring keys.
struct RowExpression {
  const BiasInput* tensors;
  Index batch, head, query;
  float inputs[2][BiasInputs::SLOTS];

  // Loads the inputs in SETS for N keys from `key` on. Two start at an even key.
  // Unless they are WITHIN the row, those past its `keys` are 0: clamped addresses would spill.
  template <u32 SETS, int N = 1, bool WITHIN = true, int I = 0>
  FK_FUNCTION void load_inputs(int key, int keys = 0) {
    if constexpr (I < BiasInputs::COUNT) {
      using Kind = typename Nth<I, BiasInputs>::Kind;
      if constexpr ((set_of<Kind>() & SETS) != 0) {
        using Element = typename Kind::Type;
        const BiasInput& x = tensors[I];
        GLOBAL const Element* row = static_cast<GLOBAL const Element*>(x.data) +
                                    batch * x.batch_stride + head * x.head_stride +
                                    (Kind::ROW_AXES ? query * x.token_stride : 0);
        if constexpr (Kind::PACKED && N == 2) {
          const Pack<Element, 2> pair =
              WITHIN || key < keys ? load<2>(row + key) : Pack<Element, 2>{};
          inputs[0][I] = pair[0], inputs[1][I] = pair[1];
        } else {
          const Index step = !Kind::BY_COLUMN ? 0 : UNIT_STEPS ? 1 : x.step;
          FK_UNROLL
          for (int n = 0; n < N; ++n) {
            const Element element = WITHIN || key + n < keys ? row[(key + n) * step] : Element{};
            inputs[n][I] = input_value(element);
          }
          if (N == 1) inputs[1][I] = inputs[0][I];
        }
      }
      load_inputs<SETS, N, WITHIN, I + 1>(key, keys);
    }
  }

  // Takes the inputs that vary by key alone from another query of the head.
  FK_FUNCTION void share_keys(const RowExpression& other) {
    FK_UNROLL
    for (int i = 0; i < BiasInputs::COUNT; ++i) {
      if (INPUTS_BY_KEY >> i & 1)
        inputs[0][i] = other.inputs[0][i], inputs[1][i] = other.inputs[1][i];
    }
  }

  // Whether the inputs that vary by score are the very same for these two keys.
  FK_FUNCTION bool agree(int key, int other_key) const {
    RowExpression a = *this, b = *this;
    a.load_inputs<BY_SCORE>(key), b.load_inputs<BY_SCORE>(other_key);
    bool same = true;
    FK_UNROLL
    for (int i = 0; i < BiasInputs::COUNT; ++i)
      same &= float_as_bits(a.inputs[0][i]) == float_as_bits(b.inputs[0][i]);
    return same;
  }
};

struct BiasExpression {
  BiasInput tensors[BiasInputs::SLOTS];

  FK_FUNCTION RowExpression at(Index batch, Index head, Index query) const {
    RowExpression row = {tensors, batch, head, query, {}};
    row.load_inputs<BY_ROW>(0);
    return row;
  }
};

using BiasSource = Choose<COMPUTED, BiasExpression, Heads<const Bias>>::Type;
using RowBias = Choose<COMPUTED, RowExpression, Row<const Bias>>::Type;
// A stored one is converted only when it is used, so that nothing waits for its load before then.
using BiasValue = Choose<COMPUTED, float, Bias>::Type;

FK_FUNCTION Bias bias_at(const Row<const Bias>& row, int key) { return row.data[key * row.step]; }

FK_FUNCTION float bias_at(RowExpression row, int key) {
  row.load_inputs<BY_KEY | BY_SCORE>(key);
  return bias_of(row.inputs[0]);
}
