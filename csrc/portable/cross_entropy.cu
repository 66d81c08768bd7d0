// The cross-entropy of each row of logits, by a block. IN_PLACE, a second pass replaces the logits
// with their gradients. The softmax is of `logit * scale`, or if CAPPED of `tanh(that) * cap`.
// Constants: T, RANK, VECTOR, THREADS, IN_PLACE, SMOOTHED, SCALED, CAPPED.
#include "portable/logits.h"
#include "portable/rows.h"
#include "portable/team.h"

constexpr u32 GEMM_STEP = 64;  // They read at most so many rows past their bound.

struct Params {
  Shape shape;
  Rows<T> logits;
  Rows<const Index> labels;
  Rows<float> losses;
  Rows<float> log_sum_exp;  // The row's maximum, and the rest. Null if it is not wanted.
  GLOBAL const int* bound;  // Of the GEMMs that read the gradients, if they have one.
  Index misalignment;       // Of the logits, in elements.
  Index classes, ignore_index;
  Real smoothing, scale, cap, gain;
};

struct Shared {
  float peaks[THREADS / 32], totals[THREADS / 32], gaps[THREADS / 32];
};

// What happens to a logit on its way to the softmax.
struct Adjustment {
  float scale, cap;

  FK_FUNCTION float operator()(float x) const {
    if constexpr (SCALED) x *= scale;
    return CAPPED ? tanhf(x) * cap : x;
  }

  FK_FUNCTION float slope(float x) const {
    const float inner = SCALED ? scale : 1.0f, t = CAPPED ? tanhf(x * inner) : 0.0f;
    return CAPPED ? inner * cap * (1.0f - t * t) : inner;
  }
};

// The sum of exp(x - peak) so far. The peak starts finite, so that logits of -inf add nothing.
struct Denominator {
  Adjustment adjusted;
  float peak = -3.4028234e38f, total = 0.0f;

  template <int N>
  FK_FUNCTION void add(const Pack<T, N>& x) {
    float values[N], highest = peak;
    FK_UNROLL
    for (int i = 0; i < N; ++i) values[i] = adjusted(x[i]), highest = fmaxf(highest, values[i]);
    raise(highest);
    FK_UNROLL
    for (int i = 0; i < N; ++i) total += fast_exp(values[i] - peak);
  }

  FK_FUNCTION void raise(float highest) { total *= fast_exp(peak - highest), peak = highest; }

  template <int N>
  FK_FUNCTION float gaps_to_peak(const Pack<T, N>& x) const {
    float gaps = 0.0f;
    FK_UNROLL
    for (int i = 0; i < N; ++i) gaps += peak - adjusted(x[i]);
    return gaps;
  }

  // `label` counts from the first of these logits. The targets are already times `gain`.
  template <int N>
  FK_FUNCTION Pack<T, N> gradients(const Pack<T, N>& x, int label, float gain, float label_target,
                                   float other_target) const {
    const float share = gain / total;
    float values[N];
    FK_UNROLL
    for (int i = 0; i < N; ++i) {
      const float target = i == label ? label_target : other_target;
      values[i] = (fast_exp(adjusted(x[i]) - peak) * share - target) * adjusted.slope(x[i]);
    }
    return Pack<T, N>::of(values);
  }
};

FK_KERNEL(cross_entropy, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const Place place = p.shape.locate(block_from_end());
  const Index start = p.misalignment + p.logits.offset(place);
  const Logits row = Logits::of(p.logits.at(place), p.classes, start);
  release_successor();
  wait_for_predecessors();

  const Index label = *p.labels.at(place).data;
  const bool ignored = label == p.ignore_index,
             counts = !ignored && label >= 0 && label < p.classes;
  if (!ignored && !counts && thread_index() == 0) fail("a label is out of range");
  const float smoothing = SMOOTHED ? float(p.smoothing) : 0.0f, gain = p.gain;
  Denominator sum = {{float(p.scale), float(p.cap)}};
  float loss = 0.0f, peak = 0.0f, rest = 0.0f;
  if (counts) {
    const float chosen = sum.adjusted(row.all.load<1>(label)[0]);
    for_each_vector(row, true, [&](int, const auto& x) { sum.add(x); });
    sum.raise(
        team_reduce<THREADS>(sum.peak, shared.peaks, [](float a, float b) { return fmaxf(a, b); }));
    sum.total = team_sum<THREADS>(sum.total, shared.totals);
    peak = sum.peak, rest = logf(sum.total), loss = peak - chosen;
    if constexpr (SMOOTHED) {  // A sum of the logits themselves could overflow, or cancel.
      float gaps = 0.0f;
      for_each_vector(row, true, [&](int, const auto& x) { gaps += sum.gaps_to_peak(x); });
      const float mean_gap = team_sum<THREADS>(gaps, shared.gaps) / p.classes;
      loss = (1.0f - smoothing) * loss + smoothing * mean_gap;
    }
    loss += rest;
  }
  if (thread_index() == 0) {
    *p.losses.at(place).data = loss;
    if (p.log_sum_exp.data) {
      GLOBAL float* terms = p.log_sum_exp.at(place).data;
      terms[0] = peak, terms[1] = rest;
    }
  }
  if constexpr (IN_PLACE) {
    if (p.bound && block_from_end() >= u32(*p.bound) + GEMM_STEP) return;
    const float other = SMOOTHED ? gain * smoothing / p.classes : 0.0f,
                own = gain * (1.0f - smoothing) + other;
    for_each_vector(row, counts, [&](int first, auto x) {
      row.all.store(first,
                    counts ? sum.gradients(x, label - first, gain, own, other) : decltype(x){});
    });
  }
}
