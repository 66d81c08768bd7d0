// Rows of tensors that share RANK leading axes, each tensor with strides of its own.
#pragma once

// GEMMs write their last rows last and read their first rows first. A pass between two of them
// that starts at the end finds its input in L2, and leaves its output there.
FK_FUNCTION u32 block_from_end() { return block_count() - 1 - block_index(); }

struct Place {
  u32 index[RANK];
};

struct Shape {
  Index rows;
  Index sizes[RANK];

  FK_FUNCTION Place locate(u32 row) const {
    Place place;
    FK_UNROLL
    for (int axis = RANK - 1; axis > 0; --axis) {
      place.index[axis] = row % u32(sizes[axis]);
      row /= u32(sizes[axis]);
    }
    place.index[0] = row;
    return place;
  }
};

template <class T>
struct Rows {
  GLOBAL T* data;
  Index strides[RANK];
  Index step;

  FK_FUNCTION Index offset(const Place& place) const {
    Index elements = 0;
    FK_UNROLL
    for (int axis = 0; axis < RANK; ++axis) elements += place.index[axis] * strides[axis];
    return elements;
  }

  FK_FUNCTION Row<T> at(const Place& place) const { return {data + offset(place), step}; }
};

// A row, as expression/inputs.h wants it.
struct RowAt {
  Place place;

  template <int>
  FK_FUNCTION Index offset(const Rows<const void>& x) const {
    return x.offset(place);
  }
};
