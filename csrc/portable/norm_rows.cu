// A norm as a pass of its own; norm/row.h has the formula. With a QUANTISED_BLOCK, y is also
// quantised, in blocks of so many channels.
// Constants: THREADS, QUANTISED_BLOCK, and those of the headers.
#include "portable/norm/row.h"
#include "portable/quantised.h"

struct Params {
  NormRows norm;
  Rows<u8> values;
  Rows<float> scales;
  Scaling scaling;
};

static_assert(THREADS % TEAM == 0 && (TEAM <= 32 || TEAM == THREADS));

// One array for each reduction, so that one barrier each is enough.
struct Shared {
  float sums[4][THREADS / 32], amaxes[THREADS / 32];
};

struct TeamInBlock {
  SHARED Shared& shared;
  int sums;

  FK_FUNCTION float sum(float x) { return team_sum<TEAM>(x, shared.sums[sums++]); }
};

// A block is either the whole row, or one vector each of some neighbouring lanes.
template <int BLOCK, int N>
FK_FUNCTION void quantise(const Pack<Out, N> (&y)[ITEMS], const Row<u8>& values, bool has_values,
                          const Row<float>& scales, const Scaling& scaling, int width,
                          SHARED float* of_warp) {
  constexpr bool WHOLE = BLOCK >= ITEMS * TEAM * VECTOR;
  constexpr int LANES = WHOLE ? TEAM : BLOCK / VECTOR, TOGETHER = WHOLE ? ITEMS : 1;
  FK_UNROLL
  for (int first = 0; first < ITEMS; first += TOGETHER) {
    float amax = 0.0f;
    FK_UNROLL
    for (int item = first; item < first + TOGETHER; ++item) amax = amax_of(amax, y[item]);
    const float scale = scaling.scale(team_amax<LANES>(amax, of_warp)), inverse = 1.0f / scale;
    if (channel(first) % BLOCK == 0 && channel(first) < width)
      scales.data[channel(first) / BLOCK * scales.step] = scale;
    if (!has_values) continue;
    FK_UNROLL
    for (int item = first; item < first + TOGETHER; ++item) {
      const auto scaled = [&](int i) { return y[item][i] * inverse; };
      Quantised<N>::of(scaled).template store<true>(values, channel(item), width);
    }
  }
}

FK_KERNEL(norm_rows, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const int width = p.norm.width;
  const Index rows = p.norm.shape.rows;
  const Index row = Index(block_from_end()) * (THREADS / TEAM) + thread_index() / TEAM;
  const Place place = p.norm.shape.locate(smaller(row, rows - 1));
  release_successor();
  wait_for_predecessors();

  TeamInBlock team = {shared, 0};
  Pack<Out, VECTOR> y[ITEMS] = {};
  norm_row(p.norm, RowAt{place}, row < rows, team,
           [&](int item, const Pack<Out, VECTOR>& vector) { y[item] = vector; });
  FK_UNROLL
  for (int item = 0; item < ITEMS; ++item) {
    if ((!QUANTISED_BLOCK || p.norm.y.data) && channel(item) < width && row < rows)
      p.norm.y.at(place).store(channel(item), y[item]);
  }
  if constexpr (QUANTISED_BLOCK > 0) {
    quantise<QUANTISED_BLOCK>(y, p.values.at(place), p.values.data, p.scales.at(place), p.scaling,
                              row < rows ? width : 0, shared.amaxes);
  }
}
