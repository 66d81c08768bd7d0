// Choosing experts for tokens, and adding up what the experts give.
#pragma once
#include "rows.h"

// What becomes of an id outside the experts, in the order of OUT_OF_RANGE.
struct IdRange {
  Index experts;
  enum : Index { error, wrap, skip } outside;

  // An id that is skipped gives `experts`.
  Index expert_of(Index id) const {
    if (outside == skip) return id >= 0 && id < experts ? id : experts;
    return checked(id, experts, "an expert's id", outside == wrap);
  }
};

// The places of the `wanted` highest of `count` scores come first in `order`, from the highest
// down. NaN is the highest, and the earlier of two equal scores wins.
inline void find_highest(const float* scores, Index count, Index wanted, Index* order) {
  std::iota(order, order + count, 0);
  std::partial_sort(order, order + wanted, order + count, [scores](Index a, Index b) {
    const bool a_is_nan = std::isnan(scores[a]), b_is_nan = std::isnan(scores[b]);
    if (a_is_nan != b_is_nan) return a_is_nan;
    return a_is_nan || scores[a] == scores[b] ? a < b : scores[a] > scores[b];
  });
}

struct TopKParams {
  Shape shape;
  Rows scores, weights, ids;
  Index unit_rows, width, k, normalise;
};

inline void top_k(const TopKParams& p, Worker& worker) {
  float *scores = worker.scratch(padded(p.width)), *weights = worker.scratch(padded(p.k));
  std::vector<Index> order(p.width);
  for_each_row(p.shape, p.unit_rows, worker, [&](const Place& place) {
    p.scores.at(place).read(p.width, scores);
    find_highest(scores, p.width, p.k, order.data());
    const auto share = [&](Index rank) { return std::exp(scores[order[rank]] - scores[order[0]]); };
    double total = 0;
    for (Index rank = 0; rank < (p.normalise ? p.k : p.width); ++rank) total += share(rank);
    for (Index rank = 0; rank < p.k; ++rank) {
      weights[rank] = share(rank) / total;
      p.ids.at(place).set_integer(rank, order[rank]);
    }
    p.weights.at(place).write(p.k, weights);
  });
}

struct ChoiceParams {
  Shape shape;
  Rows shares, weights, ids;
  Index unit_rows;
  Row bias;
  Dtype score_dtype;
  Index width, k, groups, kept_groups, group_terms, normalise;
  Real excluded_score, eps, least_sum, scale;

  float as_score(float x) const { return rounded(splat(x), score_dtype)[0]; }
};

inline void exclude_groups(const ChoiceParams& p, float* scores, float* totals, Index* order) {
  const Index size = p.width / p.groups;
  for (Index group = 0; group < p.groups; ++group) {
    const float* own = scores + group * size;
    find_highest(own, size, p.group_terms, order);
    float total = 0;
    for (Index i = 0; i < p.group_terms; ++i) total += own[order[i]];
    totals[group] = p.as_score(total);
  }
  find_highest(totals, p.groups, p.kept_groups, order);
  for (Index rank = p.kept_groups; rank < p.groups; ++rank)
    std::fill_n(scores + order[rank] * size, size, p.as_score(p.excluded_score));
}

// The k experts with the highest share + bias, among the best groups, and their weights.
inline void choose_experts(const ChoiceParams& p, Worker& worker) {
  float *shares = worker.scratch(padded(p.width)), *bias = worker.scratch(padded(p.width));
  float *scores = worker.scratch(padded(p.width)), *spare = worker.scratch(padded(p.width));
  std::vector<Index> order(p.width);
  std::fill_n(bias, padded(p.width), 0.0f);
  if (p.bias) p.bias.read(p.width, bias);
  for_each_row(p.shape, p.unit_rows, worker, [&](const Place& place) {
    p.shares.at(place).read(p.width, shares);
    for (Index i = 0; i < p.width; i += LANES)
      store(rounded(load(shares + i) + load(bias + i), p.score_dtype), scores + i);
    if (p.kept_groups < p.groups) exclude_groups(p, scores, spare, order.data());
    find_highest(scores, p.width, p.k, order.data());
    float total = p.eps;
    for (Index rank = 0; rank < p.k; ++rank) total += shares[order[rank]];
    total = p.normalise ? std::max<float>(total, p.least_sum) : 1.0f;
    for (Index rank = 0; rank < p.k; ++rank) {
      spare[rank] = shares[order[rank]] / total * p.scale;
      p.ids.at(place).set_integer(rank, order[rank]);
    }
    p.weights.at(place).write(p.k, spare);
  });
}

struct CombineParams {
  Shape shape;
  Rows y, z, weights, residual;  // A row of z holds the results of all of a token's experts.
  Index unit_rows, width, k;
};

// y = the sum of weight * z over a token's experts, plus a residual.
inline void combine_rows(const CombineParams& p, Worker& worker) {
  float *sums = worker.scratch(padded(p.width)), *z = worker.scratch(padded(p.width));
  for_each_row(p.shape, p.unit_rows, worker, [&](const Place& place) {
    std::fill_n(sums, padded(p.width), 0.0f);
    for (Index choice = 0; choice < p.k; ++choice) {
      const float weight = p.weights.at(place).value(choice);
      p.z.at(place).from(choice * p.width).read(p.width, z);
      for (Index i = 0; i < p.width; i += LANES)
        store(load(sums + i) + weight * load(z + i), sums + i);
    }
    if (p.residual) add_row(p.residual.at(place), p.width, z, sums);
    p.y.at(place).write(p.width, sums);
  });
}
