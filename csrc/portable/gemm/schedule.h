// Where a grouped GEMM's tiles lie. schedule_groups.cu works that out on the device.
#pragma once

// Groups of rows have one of these for each tile of rows, from index 1 on; the `end` at index 0
// is their number. A group's tiles are visited in rasterisation groups, which share `b` in L2.
// Groups along K have one each, of which only `start` and `end` count.
struct Scheduled {
  int group, top, height;  // The rasterisation group's first tile, and its number of tiles.
  int start, end;          // That group's first row, and the row after the GEMM group's last.
};
