// Copies the input under a panel so that, for every tap, neighbouring outputs read neighbouring values.
#pragma once

#include "kernels/gradient/interface.hpp"
#include "kernels/io/pack_lanes.hpp"

namespace fastconv {
namespace {

// Distances, in elements, between the values that neighbouring channels, images and outputs read.
struct Steps {
  Index channel, image, row, column;
};

template <class T>
class Patch {
 public:
  // It holds so many channels at most.
  Patch(const FilterGradient& job, Index columns, Index channels)
      : source_(job.x),
        rows_(PackedAxis::by_phase(job.plan.vertical, job.plan.panel.rows)),
        columns_(column_axis(job.plan, columns)),
        in_place_(job.plan.lanes_hold_filters && readable_in_place(job)),
        by_pixels_(!in_place_ && job.plan.lanes_hold_filters && channels >= 4 &&
                   job.x.strides[1] == job.x.itemsize),
        cell_(by_pixels_ ? channels : 1),
        elements_(in_place_ ? 0 : channels * job.plan.panel.images * rows_.size() * columns_.size()) {
    const Index *strides = job.x.strides, plane = rows_.size() * columns_.size(), size = sizeof(T);
    steps = in_place_ ? Steps{strides[1] / size, strides[0] / size, strides[3] / size * rows_.window.stride,
                              strides[4] / size * job.plan.horizontal.stride}
                      : Steps{by_pixels_ ? 1 : plane * job.plan.panel.images, plane * cell_,
                              columns_.size() * cell_, columns_.spacing * cell_};
  }

  Index elements() const { return elements_; }
  bool in_place() const { return in_place_; }

  Index tap_offset(Index row, Index column) const {
    if (!in_place_) return rows_.place(row) * steps.row + columns_.place(column) * cell_;
    const Index* strides = source_.array.strides;
    return (row * rows_.window.dilation * strides[3] + column * columns_.window.dilation * strides[4]) /
           Index(sizeof(T));
  }

  // Returns the value that the first tap of the first channel reads for the panel's first pixel.
  const T* read(const Panel& start, const Panel& size, Index channel, Index channels, T* buffer) const {
    if (in_place_) {
      return reinterpret_cast<const T*>(source_.volume(start.images, channel)) + start.rows * steps.row +
             start.columns * steps.column;
    }
    for (Index row_run = 0; row_run < rows_.runs; ++row_run) {
      for (Index run = 0; run < columns_.runs; ++run) {
        const Box box(source_, 0, rows_.samples(row_run, start.rows, size.rows),
                      {input_position(columns_.window, start.columns, run), columns_.step, columns_.length});
        T* target = buffer + row_run * rows_.length * steps.row + run * columns_.length * cell_;
        for (Index n = 0; by_pixels_ && n < size.images; ++n)
          pack_pixels(source_, source_.volume(start.images + n, channel), box, channels,
                      {target + n * steps.image, steps.row, cell_});
        for (Index c = 0; !by_pixels_ && c < channels; ++c) {
          for (Index n = 0; n < size.images; ++n) {
            pack_values(source_, source_.volume(start.images + n, channel + c), box,
                        {target + c * steps.channel + n * steps.image, steps.row},
                        2 * source_.array.strides[1]);
          }
        }
      }
    }
    return buffer;
  }

  Steps steps;

 private:
  // Only vectors need their values side by side, and whole rows copy faster than every other value.
  static PackedAxis column_axis(const FilterGradientPlan& plan, Index columns) {
    const Window& window = plan.horizontal;
    const bool as_it_lies = plan.lanes_hold_filters && window.stride <= 4 && window.dilation <= columns;
    return as_it_lies ? PackedAxis::whole(window, columns) : PackedAxis::by_phase(window, columns);
  }

  // Values that are broadcast one at a time can lie anywhere, as long as none of them is padding.
  static bool readable_in_place(const FilterGradient& job) {
    const auto unpadded = [&](const Window& window, int i) {
      return window.before == 0 && reach(window, job.dy.shape[i]) <= job.x.shape[i];
    };
    Index address_bits = reinterpret_cast<std::intptr_t>(job.x.data);
    for (int i = 0; i < job.x.rank; ++i) address_bits |= job.x.strides[i];
    return holds<T>(job.x) && address_bits % Index(sizeof(T)) == 0 && unpadded(job.plan.vertical, 3) &&
           unpadded(job.plan.horizontal, 4);
  }

  const Source<T> source_;
  const PackedAxis rows_, columns_;
  const bool in_place_, by_pixels_;  // the latter keeps channels that come last side by side
  const Index cell_, elements_;
};

}  // namespace
}  // namespace fastconv
