// Dropout of attention's weights. lowering/ops/dropout.py describes the generator. One call of it
// serves four scores, which a lane has whether its two rows are queries or keys.
#pragma once

struct DropoutParams {
  GLOBAL const Index* seeds;
  Index batch_stride, head_stride;
  Index threshold;  // In the high half of a word.
  Real gain;        // Of the weights that are kept.
};

struct Dropout {
  u32 seed = 0, offset = 0, threshold = 0;

  FK_FUNCTION Dropout(const DropoutParams& p, int batch, int head) {
    if constexpr (DROPS) {
      const Index both = p.seeds[batch * p.batch_stride + head * p.head_stride];
      seed = u32(both), offset = u32(both >> 32), threshold = u32(p.threshold);
    }
  }

  struct Draw {
    u32 words[2], threshold;

    // Whether the weight is kept that is so many eights after the query and after the key.
    FK_FUNCTION bool keeps(int query_eights, int key_eights) const {
      return (key_eights ? words[query_eights] : words[query_eights] << 16) >= threshold;
    }
  };

  // Neither the query nor the key has its bit 3 set.
  FK_FUNCTION Draw draw(u32 query, u32 key) const {
    u32 first = key, second = query ^ offset;
    FK_UNROLL
    for (u32 round = 0; round < 7; ++round) {
      const unsigned long product = (unsigned long)first * 0xD256D193u;
      first = u32(product >> 32) ^ (seed + round * 0x9E3779B9u) ^ second, second = u32(product);
    }
    return {{first, second}, threshold};
  }
};
