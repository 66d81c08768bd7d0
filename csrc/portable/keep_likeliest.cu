// Hides all but the highest scores of each row, with no sort. A block finds its row's threshold
// digit by digit, from histograms of the scores' masses. A mass is 1, or BY_PROBABILITY that as an
// integer, so no sum depends on the order of the atomics. Constants: T, VECTOR, THREADS.
#include "portable/logits.h"
#include "portable/routing/ranks.h"
#include "portable/team.h"

constexpr int DIGIT_BITS = 11, BUCKETS = 1 << DIGIT_BITS, RUN = 32, RUNS = BUCKETS / RUN;
constexpr float WHOLE_MASS = 2147483648.0f;

struct Params {
  GLOBAL T* scores;
  GLOBAL T* kept;
  GLOBAL const float* share;  // Of the mass, that stays. Or else `count` scores do.
  Index classes, count;
};

// The least key that stays, and the mass that may still go once all below it have.
struct Threshold {
  u32 key, budget;
};

struct Shared {
  u32 buckets[BUCKETS], runs[RUNS];
  Threshold found;
  float peaks[THREADS / 32], totals[THREADS / 32];
};

// The inverse of key_of().
FK_FUNCTION float score_of(u32 key) {
  return bits_as_float(key >> 31 ? key & 0x7fffffffu : 0u - key);
}

template <int N, class Visit>
FK_FUNCTION void visit_each(int first, const Pack<T, N>& scores, Visit visit) {
  FK_UNROLL
  for (int i = 0; i < N; ++i) visit(first + i, scores[i]);
}

template <class Visit>
FK_FUNCTION void for_each_score(const Logits& row, Visit visit) {
  for_each_vector(row, true, [&](int first, const auto& x) { visit_each(first, x, visit); });
}

// Takes from the budget the buckets that fit in it, and gives the first that does not.
FK_FUNCTION u32 spend(u32& budget, SHARED const Shared& shared) {
  u32 total = 0, run = 0;
  for (int i = 0; i < RUNS; ++i) total += shared.runs[i];
  budget = smaller(budget, total - 1);  // One score always stays.
  while (shared.runs[run] <= budget) budget -= shared.runs[run++];
  u32 bucket = run * RUN;
  while (shared.buckets[bucket] <= budget) budget -= shared.buckets[bucket++];
  return bucket;
}

// `key(index, score)` has so many `digits`, and some `mass(score)` is not 0.
template <class Key, class Mass>
FK_FUNCTION Threshold find_threshold(const Logits& row, SHARED Shared& shared, u32 budget,
                                     int digits, Key key, Mass mass) {
  Threshold found = {0, budget};
  FK_NO_UNROLL
  for (int shift = (digits - 1) * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
    for (int i = thread_index(); i < BUCKETS; i += THREADS) shared.buckets[i] = 0;
    barrier();
    for_each_score(row, [&](int index, float score) {
      const u32 digit = (key(index, score) >> shift) ^ (found.key << DIGIT_BITS);
      if (digit >= BUCKETS) return;  // Its higher digits are not the threshold's.
      if (const u32 own = mass(score)) atomic_add(&shared.buckets[digit], own);
    });
    barrier();
    if (const int run = thread_index(); run < RUNS) {
      u32 sum = 0;
      for (int i = 0; i < RUN; ++i) sum += shared.buckets[run * RUN + (run + i) % RUN];
      shared.runs[run] = sum;
    }
    barrier();
    if (thread_index() == 0) {
      const u32 digit = spend(found.budget, shared);
      shared.found.key = (found.key << DIGIT_BITS) | digit, shared.found.budget = found.budget;
    }
    barrier();
    found = {shared.found.key, shared.found.budget};
  }
  return found;
}

template <int N, class Stays>
FK_FUNCTION void store_kept(GLOBAL T* kept, int first, const Pack<T, N>& scores, Stays stays) {
  float values[N];
  FK_UNROLL
  for (int i = 0; i < N; ++i) values[i] = stays(first + i, scores[i]) ? scores[i] : -FK_INFINITY;
  store(kept + first, Pack<T, N>::of(values));
}

FK_KERNEL(keep_likeliest, THREADS, 1) {
  FK_SHARED(Shared, shared);
  const Index start = block_index() * p.classes;
  const Logits row = Logits::of({p.scores + start, 1}, p.classes, start);
  release_successor();
  wait_for_predecessors();

  const auto higher = [](float a, float b) { return a > b || a != a ? a : b; };  // NaN wins.
  float peak = -FK_INFINITY;
  for_each_score(row, [&](int, float score) { peak = higher(peak, score); });
  peak = team_reduce<THREADS>(peak, shared.peaks, higher);
  const auto by_score = [](int, float score) { return key_of(score); };
  u32 least = 0, first_tie = 0;
  if (!BY_PROBABILITY && peak == peak) {
    const u32 budget = u32(p.classes - p.count);
    least = find_threshold(row, shared, budget, 3, by_score, [](float) { return 1u; }).key;
  } else if (BY_PROBABILITY && fabsf(peak) < FK_INFINITY) {
    float total = 0.0f;
    for_each_score(row, [&](int, float score) { total += fast_exp(score - peak); });
    const float unit = WHOLE_MASS / team_sum<THREADS>(total, shared.totals);
    const auto mass = [&](float score) { return u32(fast_exp(score - peak) * unit + 0.5f); };
    const u32 budget = u32((1.0f - *p.share) * WHOLE_MASS);
    const Threshold found = find_threshold(row, shared, budget, 3, by_score, mass);
    least = found.key;
    // What is left of the budget drops the first of the equal scores.
    const auto by_index = [](int index, float) { return u32(index); };
    const auto of_tie = [&](float score) { return key_of(score) == least ? mass(score) : 0u; };
    if (found.budget >= mass(score_of(least)))
      first_tie = find_threshold(row, shared, found.budget, 2, by_index, of_tie).key;
  }
  for_each_vector(row, true, [&](int first, const auto& x) {
    store_kept(p.kept + start, first, x, [&](int index, float score) {
      return key_of(score) > least || (key_of(score) == least && u32(index) >= first_tie);
    });
  });
}
