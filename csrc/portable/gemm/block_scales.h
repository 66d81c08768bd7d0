#pragma once

// [outer batch, block of rows, block of the sum]
template <class Element>
struct BlockScales {
  GLOBAL Element* data;
  Index outer_stride, row_stride, depth_stride;

  FK_FUNCTION GLOBAL Element* at(Index outer, Index row_block, Index depth_block) const {
    return data + outer * outer_stride + row_block * row_stride + depth_block * depth_stride;
  }
};
