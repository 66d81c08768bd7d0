#pragma once

// [batch, token, head, channel], or for a state [sequence, head, row, column].
template <class Element>
struct FourAxes {
  GLOBAL Element* data;
  Index strides[4];

  FK_FUNCTION GLOBAL Element& at(Index a, Index b, Index c, Index d) const {
    return data[a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3]];
  }
};
