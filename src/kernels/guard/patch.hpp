// A plain copy of a box's input, for the outputs that are summed directly.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/guard/screen.hpp"

namespace fastconv {
namespace {

template <class T>
class PlainPatch {
 public:
  PlainPatch(const PackedAxis* axes, Index channels, Arena& arena)
      : taps(channels * axes[0].window.kernel * axes[1].window.kernel * axes[2].window.kernel),
        offsets(arena.take<Index>(taps)),
        axes_{axes[0], axes[1], axes[2]},
        row_(axes[2].size()),
        plane_(row_ * axes[1].size()),
        volume_(plane_ * axes[0].size()),
        values_(arena.take<T>(channels * volume_ + kLanes<T>)) {}

  FC_NOINLINE void read(const Outputs<T>& box) {
    if (!std::exchange(listed_, true)) list_taps(axes_, {plane_, row_, 1}, volume_, taps, offsets);
    for_each_rectangle(axes_, box.first, box.count,
                       [&](Index z, Samples y, Samples x, Index planes, Index rows, Index columns) {
                         const Box rectangle(box.source, z, y, x);
                         T* target = values_ + planes * plane_ + rows * row_ + columns;
                         for (Index c = 0; c < box.channels; ++c, target += volume_)
                           pack_values(box.source, box.volume + c * box.source.array.strides[1], rectangle,
                                       {target, row_});
                       });
  }

  void take_out_above(Level limit, Index channels) {
    const Bits<T> largest = Levels<T>::largest(limit);
    for (T *value = values_, *end = value + channels * volume_; value < end; ++value)
      *value = Levels<T>::magnitude(*value) > largest ? 0 : *value;
  }

  // What the first tap of an output reads.
  const T* site(Index z, Index y, Index x, Index channel = 0) const {
    return values_ + channel * volume_ + z * plane_ + y * row_ + x;
  }

  const Index taps;
  Index* const offsets;  // from a site to each of its taps

 private:
  const PackedAxis axes_[3];
  const Index row_, plane_, volume_;
  T* const values_;
  bool listed_ = false;
};

}  // namespace
}  // namespace fastconv
