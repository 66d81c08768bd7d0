// One layer of a mixture: each row goes through the expert that its id names.
//
// A unit of work is all the rows of one expert by a block of its outputs, so an expert's weights
// are read once, in place. Each thread sorts the rows for itself.
#pragma once
#include "gemv.h"
#include "routing.h"

// [experts, N, K].
struct ExpertWeights {
  Weight weight;
  Index weight_stride, bias_stride, scale_stride;  // From one expert to the next.

  Weight of(Index expert) const {
    Weight chosen = weight;
    chosen.first = weight.first.moved(expert * weight_stride);
    chosen.bias = weight.bias.moved(expert * bias_stride);
    chosen.quantisation.scales.first =
        weight.quantisation.scales.first.moved(expert * scale_stride);
    return chosen;
  }
};

struct ExpertParams {
  Shape shape;
  Rows y, x, ids;
  IdRange range;
  ExpertWeights first, up;  // `first` is the gate, if there is one.
  Index interleaved;        // Whether the outputs of `first` alternate between gate and up.
  Activation activation;
  Real limit, up_offset;
  Index depth, outputs, unit_rows, unit_outputs, most_outputs;
};

// The rows by expert. Those that are skipped come last, as if they had an expert of their own.
struct SortedRows {
  std::vector<Index> rows, experts, starts;  // The last two are of the experts that have rows.

  explicit SortedRows(const ExpertParams& p) : rows(p.shape.rows) {
    std::vector<Index> chosen(p.shape.rows), next(p.range.experts + 1);
    for (Index row = 0; row < p.shape.rows; ++row)
      ++next[chosen[row] = p.range.expert_of(p.ids.at(p.shape.place_of(row)).integer(0))];
    starts.push_back(0);
    for (Index expert = 0; expert <= p.range.experts; ++expert) {
      if (!next[expert]) continue;
      experts.push_back(expert);
      starts.push_back(starts.back() + std::exchange(next[expert], starts.back()));
    }
    for (Index row = 0; row < p.shape.rows; ++row) rows[next[chosen[row]]++] = row;
  }
};

class ExpertLayer {
 public:
  ExpertLayer(const ExpertParams& p, Worker& worker)
      : p_(p),
        x_(worker, p.unit_rows, p.first.weight.arranged_width(p.depth)),
        y_(worker, p.unit_rows, 2 * p.most_outputs),
        up_(worker, p.unit_rows, p.most_outputs),
        spare_(worker.scratch(padded(2 * p.most_outputs))) {}

  // For at most `unit_rows` rows and `most_outputs` outputs.
  void run(Index expert, const Index* rows, Index row_count, Index output, Index count) {
    if (expert == p_.range.experts) {
      y_.clear(row_count, count);
    } else {
      stage(rows, row_count);
      const Index parts = 1 + p_.interleaved;
      p_.first.of(expert).apply(x_, row_count, p_.depth, parts * output, parts * count, y_, spare_);
      if (p_.up.weight.first)
        p_.up.of(expert).apply(x_, row_count, p_.depth, output, count, up_, spare_);
      for (Index i = 0; i < row_count; ++i) activate(y_[i], up_[i], count);
    }
    for (Index i = 0; i < row_count; ++i)
      p_.y.at(p_.shape.place_of(rows[i])).from(output).write(count, y_[i]);
  }

 private:
  void stage(const Index* rows, Index row_count) {
    if (std::exchange(staged_, rows) == rows) return;
    for (Index i = 0; i < row_count; ++i) {
      p_.x.at(p_.shape.place_of(rows[i])).read(p_.depth, x_[i]);
      p_.first.weight.arrange(x_[i], p_.depth);
    }
  }

  void activate(float* y, float* up, Index count) const {
    for (Index j = 0; p_.interleaved && j < padded(count); ++j) {
      up[j] = j < count ? y[2 * j + 1] : 0.0f;
      y[j] = j < count ? y[2 * j] : 0.0f;
    }
    const bool gated = p_.interleaved || p_.up.weight.first;
    const Vec limit = splat(p_.limit);
    for (Index j = 0; j < count; j += LANES) {
      Vec result = activated(smaller(load(y + j), limit), p_.activation);
      if (gated) result *= larger(smaller(load(up + j), limit), -limit) + p_.up_offset.value;
      store(result, y + j);
    }
  }

  const ExpertParams& p_;
  const Panel x_, y_, up_;
  float* const spare_;
  const Index* staged_ = nullptr;
};

inline void expert_rows(const ExpertParams& p, Worker& worker) {
  const SortedRows sorted(p);
  ExpertLayer layer(p, worker);
  const Index blocks = ceil_div(p.outputs, p.unit_outputs);
  for (Index unit; worker.take(unit);) {
    const Index output = unit % blocks * p.unit_outputs;
    const Index count =
        take_outputs(worker, p.unit_outputs, std::min(p.most_outputs, p.outputs - output));
    // The plan has units for as many experts as could be chosen.
    const std::size_t group = unit / blocks;
    if (group >= sorted.experts.size()) continue;
    const Index end = sorted.starts[group + 1];
    for (Index first = sorted.starts[group]; first < end; first += p.unit_rows) {
      layer.run(sorted.experts[group], &sorted.rows[first], std::min(p.unit_rows, end - first),
                output, count);
    }
  }
}
