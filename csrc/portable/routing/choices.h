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

  // -1 if it has none. Before a wait, this multiprocessor's cache may be STALE.
  template <bool STALE = false>
  FK_FUNCTION Index row(u32 assignment) const {
    using Word = typename Choose<STALE, const volatile int, const int>::Type;
    GLOBAL typename Choose<STALE, const volatile Id, const Id>::Type* id =
        choices.ids.at(assignment);
    GLOBAL Word *starts = offsets, *ranks = rank;
    const Index within = ranks[assignment], expert = choices.checked(*id);
    const Index row = starts[expert < 0 ? 0 : expert] + within;
    if (expert >= 0 && (row < 0 || row >= rows)) fail("an offset or a rank is out of range");
    return expert >= 0 && row >= 0 && row < rows ? row : -1;
  }
};
