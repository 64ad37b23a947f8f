// The input of a tiled algorithm, as planes that a small unit-stride, two-dimensional kernel runs over.
//
// A strided convolution is a sum of unit-stride ones, one for each phase of the stride, and a 3-D one is a
// sum of 2-D ones. So every (depth tap, phase down, phase across, channel) counts as a channel of its own.
#pragma once

#include "kernels/guard/screen.hpp"
#include "kernels/io/pack_lanes.hpp"
#include "kernels/layer/driver.hpp"

namespace fastconv {
namespace {

// As PackedAxis::by_phase has them: the planner never combines a stride with a dilation here.
FC_INLINE Index phase_count(const Window& axis) { return min(axis.stride, axis.kernel); }
FC_INLINE Index phase_kernel(const Window& axis) {
  return (axis.kernel - 1) * axis.dilation / axis.stride + 1;
}

FC_INLINE Index plane_count(const LayerPlan& plan) {
  return plan.windows[0].kernel * phase_count(plan.windows[1]) * phase_count(plan.windows[2]) * plan.channels;
}

template <class T>
class Planes {
  using V = Vec<T>;
  static constexpr Index L = kLanes<T>, kRowsAhead = 4;

 public:
  // A buffer holds `rows` by `width` vectors, `pitch` apart.
  Planes(const LayerCall& call, Index rows, Index width, Arena& arena)
      : count(plane_count(*call.plan)),
        pitch(odd_lines(width)),
        buffer(arena.take<V>(rows * pitch)),
        plan_(*call.plan),
        source_(call.x, plan_.boundary),
        rows_(rows),
        width_(width),
        halo_{phase_kernel(plan_.windows[1]) - 1, phase_kernel(plan_.windows[2]) - 1},
        staged_size_(odd_lines(rows * ceil_div(width, L)) * L),
        staging_(arena.take<T>(L * staged_size_)),
        origins_(arena.take<Origin>(count)) {
    Origin* origin = origins_;
    for (Index z = 0; origin && z < plan_.windows[0].kernel; ++z) {
      for (Index y = 0; y < phase_count(plan_.windows[1]); ++y) {
        for (Index x = 0; x < phase_count(plan_.windows[2]); ++x) {
          for (Index channel = 0; channel < plan_.channels; ++channel) *origin++ = {channel, z, y, x};
        }
      }
    }
  }

  void select(Index set, const Wave& wave) { set_ = set, strips_ = wave.strips; }

  // What gather() found to be in use.
  struct Gathered {
    Index rows, width;
  };

  // Fills the buffer's lanes with `lanes` planes, counted through the wave's strips from `first`.
  Gathered gather(Index first, Index lanes) {
    Place places[L];
    Index rows = 0, width = 0;
    Index strip = first / count, plane = first % count;
    const bool side_by_side = origins_[plane].channel + lanes <= plan_.channels;
    for (Index lane = 0; lane < (side_by_side ? 1 : lanes); ++lane) {
      places[lane] = locate(strips_[strip], plane);
      rows = max(rows, places[lane].rows), width = max(width, places[lane].width);
      if (++plane == count) plane = 0, ++strip;
    }
    if (side_by_side) {
      pack_planes(source_, places[0].volume, source_.array.strides[1], lanes, box(places[0]), buffer, pitch,
                  staging_);
    } else {
      // These planes share no common stride, so they are copied side by side first.
      for (Index lane = 0; lane < lanes; ++lane) {
        const Box own = box(places[lane]);
        T* const staged = staging_ + lane * staged_size_;
        if (own.y.count < rows || own.x.count < width) fill_run(staged, rows * width, T(0));
        pack_values(source_, places[lane].volume, own, {staged, width}, kRowsAhead * own.row_stride);
      }
      interleave<T>(reinterpret_cast<const char*>(staging_), staged_size_ * sizeof(T), lanes, rows * width,
                    {buffer, 1, width, pitch});
    }
    clear_around(rows, width);
    return {rows, width};
  }

  // Fills the buffer with one plane's taps, from weights packed `columns` apart. Returns its rows.
  Index gather_taps(Index plane, const V* weights, Index columns, V ordinary, T scale) {
    if (plane == 0) clear_around(0, 0);
    for (Index y = 0; y <= halo_[0]; ++y) {
      for (Index x = 0; x <= halo_[1]; ++x) buffer[y * pitch + x] = V{};
    }
    for_each_tap(plane, [&](Index y, Index x, Index tap) {
      buffer[y * pitch + x] = weights[tap * columns] * ordinary * scale;
    });
    return halo_[0] + 1;
  }

  const Index count, pitch;
  V* const buffer;

 private:
  struct Origin {
    Index channel, z, y, x;  // the first tap of the kernel that reads the plane
  };
  struct Place {
    const char* volume;
    Index z, y, x, rows, width;
  };

  FC_INLINE Place locate(const Strip& strip, Index plane) const {
    const Origin& origin = origins_[plane];
    const auto input = [&](int axis, Index output, Index tap) {
      return input_position(plan_.windows[axis], strip.unit->start[axis] + output, tap);
    };
    return {source_.volume(strip.unit->image, set_ * plan_.channels + origin.channel),
            input(0, strip.z, origin.z),
            input(1, strip.y, origin.y),
            input(2, strip.x, origin.x),
            strip.rows + halo_[0],
            strip.width + halo_[1]};
  }

  FC_INLINE Box box(const Place& place) const {
    return {source_,
            place.z,
            {place.y, plan_.windows[1].stride, place.rows},
            {place.x, plan_.windows[2].stride, place.width}};
  }

  // Calls visit(row, column, index among the filter's taps) for the taps that read a plane.
  template <class Visitor>
  FC_INLINE void for_each_tap(Index plane, Visitor visit) const {
    const Origin& origin = origins_[plane];
    const Window &down = plan_.windows[1], &across = plan_.windows[2];
    const Index slice = origin.channel * plan_.windows[0].kernel + origin.z;
    for (Index y = origin.y, row = 0; y < down.kernel; y += down.stride, row += down.dilation) {
      for (Index x = origin.x, column = 0; x < across.kernel; x += across.stride, column += across.dilation) {
        visit(row, column, (slice * down.kernel + y) * across.kernel + x);
      }
    }
  }

  void clear_around(Index rows, Index width) const {
    for (Index y = 0; y < rows_; ++y) {
      for (Index x = y < rows ? width : 0; x < width_; ++x) buffer[y * pitch + x] = V{};
    }
  }

  const LayerPlan& plan_;
  const Source<T> source_;
  const Index rows_, width_, halo_[2], staged_size_;
  T* const staging_;
  Origin* const origins_;
  Index set_;
  const Strip* strips_;
};

}  // namespace
}  // namespace fastconv
