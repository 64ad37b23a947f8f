// The pooling regions of a unit, and the sums that are folded into them.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/layer/work.hpp"
#include "kernels/math/reducers.hpp"

namespace fastconv {
namespace {

// The regions of one unit along one axis, in the unit's own coordinates.
class RegionTable {
 public:
  RegionTable(const Regions& regions, Arena& arena)
      : ranges(arena.take<Range>(regions.span + 1)),
        first_over(arena.take<Index>(regions.extent)),
        regions_(regions) {}

  void select(const Unit& unit, int axis) {
    if (unit.first[axis] == selected_) return;
    selected_ = unit.first[axis];
    Index position = 0;
    for (Index i = 0; i < unit.count[axis]; ++i) {
      const auto [start, stop] = region(regions_, selected_ + i);
      ranges[i] = {start - unit.start[axis], stop - unit.start[axis]};
      while (position < ranges[i].stop) first_over[position++] = i;
    }
    ranges[unit.count[axis]] = {position, position};  // ends every search
  }

  // The regions that touch positions [start, stop).
  FC_INLINE Range touching(Index start, Index stop) const {
    Index last = first_over[stop - 1];
    while (ranges[last].start < stop) ++last;
    return {first_over[start], last};
  }

  Range* const ranges;
  Index* const first_over;  // for each position, the first region that ends after it

 private:
  const Regions& regions_;
  Index selected_ = -1;
};

// Folds the part of each region that lies in columns [x, x + width) of the rows into its total.
template <class A, class Op, class T>
FC_NOINLINE void reduce_rows(const Sums<T>& sums, Index x, Index width, const Affine<T>& affine,
                             const Range* ranges, Index count, Vec<T>* totals) {
  const auto [gain, bias, parameter] = affine;
  const Index rows = sums.rows, pitch = sums.pitch;
  const auto begin = [gain = gain, bias = bias](const Vec<T>* sum)
                         FC_LAMBDA_INLINE { return begin_activation<A>(*sum * gain + bias); };
  const auto end = [parameter = parameter](auto begun)
                       FC_LAMBDA_INLINE { return A::apply(begun, parameter); };
  const auto at = [&](const Vec<T>* sum) FC_LAMBDA_INLINE { return end(begin(sum)); };
  for (Index i = 0; i < count; ++i) {
    const Index start = max(ranges[i].start, x), length = min(ranges[i].stop, x + width) - start;
    const Vec<T>* row = sums.values + (start - x);
    if (rows == 2 && length == 2) {  // the commonest window, and too small for loops
      const Vec<T> left = Op::combine(at(row), at(row + pitch)),
                   right = Op::combine(at(row + 1), at(row + pitch + 1));
      totals[i] = Op::combine(totals[i], Op::combine(left, right));
      continue;
    }
    Vec<T> total = totals[i];
    Index y = 0;
    for (; y + 2 <= rows; y += 2, row += 2 * pitch) {
      auto next_upper = begin(row), next_lower = begin(row + pitch);
      Vec<T> upper = Op::identity(), lower = upper;
      for (Index j = 1; j < length; ++j) {
        upper = Op::combine(upper, end(std::exchange(next_upper, begin(row + j))));
        lower = Op::combine(lower, end(std::exchange(next_lower, begin(row + pitch + j))));
      }
      total = Op::combine(
          total, Op::combine(Op::combine(upper, end(next_upper)), Op::combine(lower, end(next_lower))));
    }
    if (y < rows) {
      Vec<T> only = at(row);
      for (Index j = 1; j < length; ++j) only = Op::combine(only, at(row + j));
      total = Op::combine(total, only);
    }
    totals[i] = total;
  }
}

}  // namespace
}  // namespace fastconv
