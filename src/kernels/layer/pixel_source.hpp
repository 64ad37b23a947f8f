// Where the in-place algorithm finds its pixels: in the input, if its channels are adjacent and of the plan's
// type, and otherwise in a copy of what each unit reads.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/io/pack.hpp"
#include "kernels/layer/tap_product.hpp"

namespace fastconv {
namespace {

// The plan's own padding does not tell: a subgrid of a dilated layer may be shorter than the plan's.
bool is_padded(const LayerCall& call, int axis) {
  if (!call.x.data) return false;  // only measuring
  const Window& window = call.plan->windows[axis];
  const Index outputs = region(call.plan->regions[axis], call.out.shape[2 + axis] - 1).stop;
  return window.before > 0 || reach(window, outputs) > call.x.shape[2 + axis];
}

template <class T>
bool is_aligned(const Array& array) {
  Address bits = Address(array.data);
  for (int a = 0; a < 5; ++a) bits |= array.shape[a] > 1 ? array.strides[a] : 0;
  return bits % sizeof(T) == 0;
}

// A pixel is at its unit's origin, plus output * output_bytes and tap * tap_bytes for each axis.
template <class T>
class PixelSource {
  static constexpr Index L = kLanes<T>;

 public:
  // With `keeps_rows`, a copy has each row once, so that outputs can share it.
  PixelSource(const LayerCall& call, Arena& arena, bool keeps_rows = false)
      : plan_(*call.plan),
        source_(call.x),
        channels_(plan_.channels * (plan_.lanes == Lanes::outputs ? plan_.groups : 1)) {
    const Array& x = call.x;
    const bool dense = plan_.joined_taps || plan_.lanes == Lanes::outputs;  // no gap follows a pixel
    Index bytes = dense ? channels_ * sizeof(T) : odd_lines(ceil_div(channels_, L)) * kVectorBytes;
    copies = (plan_.joined_taps && is_padded(call, 2)) || !source_.native || !is_aligned<T>(x) ||
             (channels_ > 1 && x.strides[1] != sizeof(T)) ||
             (dense && x.shape[4] > 1 && x.strides[4] != bytes);
    for (int a = 2; a >= 0; --a) {
      const Window& window = plan_.windows[a];
      const Index extent = plan_.regions[a].extent, whole = reach(window, extent);
      const Index length = a == 2 && plan_.joined_taps ? whole : min(x.shape[2 + a], whole);
      by_tap_[a] = copies && a < (keeps_rows ? 1 : 2) && window.kernel * extent < length;
      strides_[a] = copies || (dense && a == 2) ? bytes : x.strides[2 + a];
      output_bytes[a] = Address(strides_[a]) * (by_tap_[a] ? 1 : window.stride);
      tap_bytes[a] = Address(strides_[a]) * (by_tap_[a] ? extent : window.dilation);
      bytes *= by_tap_[a] ? window.kernel * extent : length;
    }
    unit_bytes_ = copies ? bytes : 0;
    copy_ = arena.take<char>(plan_.wave * unit_bytes_);
  }

  // Returns the origin of the wave's unit `index`.
  Address load(Index set, const Unit& unit, Index index) const {
    const char* const volume = source_.volume(unit.image, set * plan_.channels);
    char* const copy = copy_ + index * unit_bytes_;
    Address origin = copies ? Address(copy) : Address(volume);
    for (int a = 0; a < 3; ++a) {
      const Index first = !copies ? 0 : first_copied(unit, a);
      origin -= by_tap_[a] ? unit.start[a] * output_bytes[a]
                           : Address(first + plan_.windows[a].before) * strides_[a];
    }
    if (copies) copy_unit(unit, volume, copy);
    return origin;
  }

  bool copies;
  Address output_bytes[3], tap_bytes[3];

 private:
  // A copy holds no padding, but at the sides of joined taps.
  Index first_copied(const Unit& unit, int axis) const {
    const Index start = input_position(plan_.windows[axis], unit.start[axis]);
    return axis == 2 && plan_.joined_taps ? start : max<Index>(start, 0);
  }

  // Calls visit(position in the input, place in the copy, count) for runs of adjacent positions.
  template <class Visitor>
  FC_INLINE void for_each_run(const Unit& unit, int axis, Visitor visit) const {
    const Window& window = plan_.windows[axis];
    const Index size = source_.array.shape[2 + axis];
    if (!by_tap_[axis]) {
      const Index start = input_position(window, unit.start[axis]);
      const Inside own = inside({start, 1, reach(window, unit.extent[axis])}, size);
      if (own.count()) visit(start + own.first, start + own.first - first_copied(unit, axis), own.count());
      return;
    }
    for (Index i = 0; i < unit.extent[axis]; ++i) {
      const Index start = input_position(window, unit.start[axis] + i);
      const Inside own = inside({start, window.dilation, window.kernel}, size);
      for (Index tap = own.first; tap < own.last; ++tap)
        visit(start + tap * window.dilation, tap * plan_.regions[axis].extent + i, 1);
    }
  }

  void copy_unit(const Unit& unit, const char* volume, char* copy) const {
    const Index* from = source_.array.strides;
    Index column = 0, margin = 0, width = 0;
    for_each_run(unit, 2,
                 [&](Index x, Index place, Index count) { column = x, margin = place, width = count; });
    const bool one_line = from[3] == width * from[4] && strides_[1] == width * strides_[2];
    for_each_run(unit, 0, [&](Index z, Index plane, Index planes) {
      for (; planes > 0; --planes, ++z, ++plane) {
        for_each_run(unit, 1, [&](Index y, Index row, Index rows) {
          for (Index i = 0; i < (one_line ? 1 : rows); ++i) {
            T* const target = reinterpret_cast<T*>(copy + plane * strides_[0] + (row + i) * strides_[1]);
            if (plan_.joined_taps && !one_line) {
              fill_run(target, margin * channels_, T(0));
              fill_run(target + (margin + width) * channels_,
                       strides_[1] / sizeof(T) - (margin + width) * channels_, T(0));
            }
            copy_line(volume + z * from[2] + (y + i) * from[3] + column * from[4],
                      one_line ? rows * width : width, target + margin * channels_);
          }
        });
      }
    });
  }

  void copy_line(const char* line, Index count, T* target) const {
    const Index channel_stride = source_.array.strides[1], stride = source_.array.strides[4];
    const Index cell = strides_[2] / sizeof(T);
    if (source_.native && stride == sizeof(T) && cell % L == 0) {
      for (Index c = 0; c < channels_; c += L)
        interleave<T>(line + c * channel_stride, channel_stride, min(L, channels_ - c), count,
                      {reinterpret_cast<Vec<T>*>(target + c), cell / L}, 128);
      return;
    }
    const Index together = cell == channels_ && stride == channels_ * channel_stride ? count : 1;
    for (Index x = 0; x < count; x += together)
      source_.read(line + x * stride, channel_stride, together * channels_, target + x * cell);
  }

  const LayerPlan& plan_;
  const Source<T> source_;
  const Index channels_;  // that a set reads
  bool by_tap_[3];  // the copy has a run for each tap, because the windows leave most of the axis unread
  Index strides_[3], unit_bytes_;
  char* copy_;
};

}  // namespace
}  // namespace fastconv
