// Filters that pick one value from each window by its order: the least, the greatest, or any rank.
#pragma once

#include "kernels/interface.hpp"

namespace fastconv {

enum class OrderMethod {
  minimum,  // these two run ExtremeSteps
  maximum,
  network,             // runs NetworkSteps
  median_3_rows_of_3,  // for these, the taps are those of the window's first row
  median_3_rows_of_9,
  median_5_rows_of_5,
  median_7_rows_of_7,
  by_taps  // needs no steps, only the window's taps and a rank
};

// Each is followed by three numbers: taps in the line, taps in the block, and a count of extra columns.
enum class ExtremeStep {
  in_block,  // replaces the packed block; these come first
  in_line,   // replaces a line of scratch, once for each row of the result
  result
};

constexpr int kMostExtremeTaps = 6;

// The rows of a box can be combined while they are packed, a strip of results at a time.
constexpr int kStripRows = 8, kMostPackedRows = 128;

// A network works on groups of sorted vectors, which it names by their first vector's place in the scratch.
enum class NetworkStep {
  sort,        // target, count of taps; the greatest value fills the group up
  merge,       // two groups, the target of their lower half, and of their upper half
  merge_low,   // the same, for one of the halves
  merge_high,  //
  select       // a count of pairs of vectors, then the pairs: the least of their maxima is the next row
};

constexpr int kNetworkGroup = 8;

struct OrderFilter {
  Array x, out;  // of one type and of one rank, which is at least two
  Array fill;    // one value of that type; null means zero
  Window windows[kMaxRank];
  Index block[kMaxRank];  // the most outputs of one task
  Boundary boundary;
  Index pixel;  // see Source
  OrderMethod method;
  const std::int32_t* steps;
  const std::int32_t* taps;  // their places along each axis, in the order that the steps take them
  Index tap_count;
  Index window_taps;  // a rank's list ends with so many that make up one window
  Index rank;         // for by_taps
  Index row_run;      // the length of an extreme's one run along the row, if that is all that its steps do
  Index tile_rows;    // the results of one run through a network
  Index network_vectors;  // its scratch
  Index packed_rows;  // one, or the window's height from three on; `windows` then gives one, and x has dense
                      // rows
  int threads;
};

FC_DECLARE_KERNEL(filter_by_order, OrderFilter)

}  // namespace fastconv
