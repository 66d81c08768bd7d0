// The experts that each token has chosen. An "assignment" is one token with one of its K experts.
// Constants: Id, K, WRAPS, SKIPS.
#pragma once

// [token, K]
template <class Element>
struct PerAssignment {
  GLOBAL const Element* data;
  Index token_stride, step;

  FK_FUNCTION GLOBAL const Element* at(u32 assignment) const {
    return data + assignment / K * token_stride + assignment % K * step;
  }
};

struct Choices {
  PerAssignment<Id> ids;
  Index experts;

  // An id out of range gives -1, and unless it is skipped it stops the program.
  FK_FUNCTION Index checked(Index id) const {
    if (WRAPS && id < 0) id += experts;
    if (id >= 0 && id < experts) return id;
    if (!SKIPS) fail("an id is out of range");
    return -1;
  }

  FK_FUNCTION Index expert(u32 assignment) const { return checked(*ids.at(assignment)); }
};

// Where the assignments lie once they are sorted by expert.
struct Routes {
  Choices choices;
  GLOBAL const int* offsets;
  GLOBAL const int* rank;
  Index rows;

  // The rows of COUNT assignments from `first` on, or -1 where one has none. A check would hold up
  // the loads after it, so each kind is loaded for all of them first. Before a wait, this
  // multiprocessor's cache may be STALE.
  template <bool STALE, int COUNT>
  FK_FUNCTION void find(u32 first, Index (&found)[COUNT]) const {
    using Word = typename Choose<STALE, const volatile int, const int>::Type;
    GLOBAL Word* starts = offsets;
    GLOBAL Word* ranks = rank;
    int within[COUNT], start[COUNT];
    FK_UNROLL
    for (int j = 0; j < COUNT; ++j) {
      GLOBAL typename Choose<STALE, const volatile Id, const Id>::Type* id =
          choices.ids.at(first + j);
      found[j] = *id, within[j] = ranks[first + j];
    }
    FK_UNROLL
    for (int j = 0; j < COUNT; ++j) found[j] = choices.checked(found[j]);
    FK_UNROLL
    for (int j = 0; j < COUNT; ++j) start[j] = starts[found[j] < 0 ? 0 : found[j]];
    FK_UNROLL
    for (int j = 0; j < COUNT; ++j) {
      const Index row = Index(start[j]) + within[j];
      const bool is_chosen = found[j] >= 0, fits = row >= 0 && row < rows;
      if (is_chosen && !fits) fail("an offset or a rank is out of range");
      found[j] = is_chosen && fits ? row : -1;
    }
  }
};
