// The cross-entropy of each row of logits, and perhaps its gradient in the logits' place.
#pragma once
#include "functions.h"
#include "rows.h"

struct LossParams {
  Shape shape;
  Rows logits, labels, losses;
  Index unit_rows, classes, ignore_index, in_place, capped;
  Real smoothing, scale, cap, gain;
};

// The sum of `term(i)` over whole vectors, in blocks, which keeps the error of a long row small.
template <class Term>
inline float blockwise_sum(Index count, Term term) {
  double total = 0;
  for (Index first = 0; first < count; first += 32 * LANES) {
    Vec part = {};
    for (Index i = first; i < std::min<Index>(first + 32 * LANES, count); i += LANES)
      part += term(i);
    total += sum_of(part);
  }
  return total;
}

class RowLoss {
 public:
  RowLoss(const LossParams& p, Worker& worker)
      : p_(p),
        logits_(worker.scratch(padded(p.classes))),
        powers_(worker.scratch(padded(p.classes))) {}

  float of(Row row, Index label) {
    const float peak = read(row);
    total_ = blockwise_sum(p_.classes, [&](Index i) {
      const Vec power = exponential(load(logits_ + i) - peak);
      store(power, powers_ + i);
      return power;
    });
    float expected = logits_[label] - peak;
    if (p_.smoothing != 0) {
      std::fill(logits_ + p_.classes, logits_ + padded(p_.classes), peak);
      const float sum =
          blockwise_sum(p_.classes, [&](Index i) { return load(logits_ + i) - peak; });
      expected = (1 - p_.smoothing) * expected + p_.smoothing * sum / p_.classes;
    }
    return std::log(total_) - expected;
  }

  // For the row that was last given to `of`.
  void write_gradient(Row row, Index label) const {
    const float share = 1 / total_, floor = p_.smoothing / p_.classes;
    for (Index i = 0; i < p_.classes; i += LANES)
      store(load(powers_ + i) * share - floor, powers_ + i);
    powers_[label] -= 1 - p_.smoothing;
    for (Index i = 0; i < p_.classes; i += LANES) {
      Vec slope = load(powers_ + i) * (p_.scale * p_.gain);
      if (p_.capped) slope *= p_.cap.value - load(logits_ + i) * load(logits_ + i) / p_.cap.value;
      store(slope, powers_ + i);
    }
    row.write(p_.classes, powers_);
  }

  void write_zeros(Row row) const {
    std::fill_n(powers_, padded(p_.classes), 0.0f);
    row.write(p_.classes, powers_);
  }

 private:
  // Scales and caps the logits, and gives the highest.
  float read(Row row) const {
    row.read(p_.classes, logits_);
    for (Index i = 0; (p_.capped || p_.scale != 1) && i < p_.classes; i += LANES) {
      const Vec scaled = load(logits_ + i) * p_.scale.value;
      store(p_.capped ? hyperbolic_tangent(scaled) * p_.cap.value : scaled, logits_ + i);
    }
    std::fill(logits_ + p_.classes, logits_ + padded(p_.classes), -INF);
    Vec peaks = splat(-INF);
    for (Index i = 0; i < p_.classes; i += LANES) peaks = larger(peaks, load(logits_ + i));
    return largest_of(peaks);
  }

  const LossParams& p_;
  float *const logits_, *const powers_;
  float total_ = 0;
};

inline void cross_entropy(const LossParams& p, Worker& worker) {
  RowLoss row_loss(p, worker);
  for_each_row(p.shape, p.unit_rows, worker, [&](const Place& place) {
    const Row row = p.logits.at(place);
    const Index label = p.labels.at(place).integer(0);
    float loss[LANES] = {};
    if (label != p.ignore_index) {
      loss[0] = row_loss.of(row, checked(label, p.classes, "a label"));
      if (p.in_place) row_loss.write_gradient(row, label);
    } else if (p.in_place) {
      row_loss.write_zeros(row);
    }
    p.losses.at(place).write(1, loss);
  });
}
