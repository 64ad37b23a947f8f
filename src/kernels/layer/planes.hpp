// The input of a tiled algorithm, as planes that a small unit-stride, two-dimensional kernel runs over.
//
// A strided convolution is a sum of unit-stride ones, one for each phase of the stride, and a 3-D one is a
// sum of 2-D ones. So every (depth tap, phase down, phase across, channel) counts as a channel of its own.
// Where the depth is transformed too, a plane has several slices, and depth taps make no planes.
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

FC_INLINE Index depth_planes(const LayerPlan& plan) {
  return plan.tile_depth > 1 ? 1 : plan.windows[0].kernel;
}

FC_INLINE Index plane_count(const LayerPlan& plan) {
  return depth_planes(plan) * phase_count(plan.windows[1]) * phase_count(plan.windows[2]) * plan.channels;
}

// A few lines of vectors that lie `stride` bytes apart. Each starts at sample `first`. Samples outside
// [first, last) are zero, as are all those of a null line.
struct SampleLines {
  const char* starts[6];
  Index stride, first, last;
  Index ahead = 0, ahead_stride = 0;  // from a line's start to what a later strip needs, and from there on
};

template <class T>
class Planes {
  using V = Vec<T>;
  static constexpr Index L = kLanes<T>, kRowsAhead = 4;

 public:
  // A buffer holds `rows` by `width` vectors, `pitch` apart, for each slice.
  Planes(const LayerCall& call, Index rows, Index width, Arena& arena)
      : count(plane_count(*call.plan)),
        pitch(odd_lines(width)),
        buffer(arena.take<V>(call.plan->tile_depth * rows * pitch)),
        plan_(*call.plan),
        source_(call.x, plan_.boundary),
        rows_(rows),
        width_(width),
        halo_{phase_kernel(plan_.windows[1]) - 1, phase_kernel(plan_.windows[2]) - 1},
        staged_size_(odd_lines(rows * ceil_div(width, L)) * L),
        staging_(arena.take<T>(L * staged_size_)),
        origins_(arena.take<Origin>(count)) {
    Origin* origin = origins_;
    for (Index z = 0; origin && z < depth_planes(plan_); ++z) {
      for (Index y = 0; y < phase_count(plan_.windows[1]); ++y) {
        for (Index x = 0; x < phase_count(plan_.windows[2]); ++x) {
          for (Index channel = 0; channel < plan_.channels; ++channel) *origin++ = {channel, z, y, x};
        }
      }
    }
  }

  void select(Index set, const Wave& wave) { set_ = set, strips_ = wave.strips; }
  Index set() const { return set_; }

  // What gather() found to be in use: the rows from the first slice's first to the last slice's last.
  struct Gathered {
    Index rows, width;
  };

  // Fills the buffer's lanes with `lanes` planes, counted through the wave's strips from `first`. Their
  // rows above `top` are left out.
  Gathered gather(Index first, Index lanes, Index top = 0) {
    Gathered used = {};
    for (Index slice = 0; slice < plan_.tile_depth; ++slice) {
      const Gathered own = gather_slice(first, lanes, slice, top);
      clear_around(slice, own, rows_ - top);
      used = {slice * rows_ + own.rows, max(used.width, own.width)};
    }
    return used;
  }

  // The same planes as each slice's rows, which are the array's own if its pixels have these lanes side by
  // side. Returns their width.
  Index view(Index first, Index lanes, SampleLines* slices, Index top = 0) {
    const Strip& strip = strips_[first / count];
    const Index plane = first % count;
    const bool in_place = source_.native && source_.array.strides[1] == sizeof(T) &&
                          source_.pads_with_fill() && origins_[plane].channel + L <= plan_.channels;
    const Index width = in_place ? strip.width + halo_[1] : gather(first, lanes, top).width;
    for (Index slice = 0; slice < plan_.tile_depth; ++slice) {
      if (!in_place) {
        slices[slice] = buffered(slice, width);
        continue;
      }
      const Place place = locate(strip, plane, slice, top, L);
      const Box own = box(place);
      slices[slice] = {};
      for (Index y = own.down.first; y < own.down.last; ++y)
        slices[slice].starts[y] = place.volume + own.offset + (y - own.down.first) * own.row_stride;
      // Slices that lie in the array agree on their samples, and the first speaks for all.
      if (own.down.count() > 0) {
        slices[0].stride = own.stride, slices[0].first = own.across.first, slices[0].last = own.across.last;
        slices[0].ahead = strip.rows * own.row_stride, slices[0].ahead_stride = own.stride;
        // Memory is quickest in order, so of dense pixels each vector of planes fetches a run of its own.
        if (own.stride == count * Index(sizeof(T)))
          slices[0].ahead += plane * sizeof(T) * (own.across.count() - 1), slices[0].ahead_stride = sizeof(V);
      }
    }
    return width;
  }

  SampleLines buffered(Index slice, Index width) const {
    SampleLines lines = {{}, sizeof(V), 0, width};
    for (Index y = 0; y < rows_; ++y)
      lines.starts[y] = reinterpret_cast<const char*>(buffer + (slice * rows_ + y) * pitch);
    return lines;
  }

  // Fills the buffer with one plane's taps, from weights packed `columns` apart. Returns a slice's rows.
  Index gather_taps(Index plane, const V* weights, Index columns, V ordinary, T scale) {
    for (Index slice = 0; slice < plan_.windows[0].kernel / depth_planes(plan_); ++slice) {
      V* const taps = buffer + slice * rows_ * pitch;
      if (plane == 0) clear_around(slice, {}, rows_);
      for (Index y = 0; y <= halo_[0]; ++y) {
        for (Index x = 0; x <= halo_[1]; ++x) taps[y * pitch + x] = V{};
      }
      for_each_tap(plane, slice, [&](Index y, Index x, Index tap) {
        taps[y * pitch + x] = weights[tap * columns] * ordinary * scale;
      });
    }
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
    Index lanes;  // of channels in a row
  };

  FC_INLINE Gathered gather_slice(Index first, Index lanes, Index slice, Index top) {
    V* const target = buffer + slice * rows_ * pitch;
    const Index channel_stride = source_.array.strides[1];
    Place places[L];
    Index runs = 0, rows = 0, width = 0;
    for (Index lane = 0, strip = first / count, plane = first % count; lane < lanes; ++runs) {
      const Place& place = places[runs] = locate(strips_[strip], plane, slice, top, lanes - lane);
      rows = max(rows, place.rows), width = max(width, place.width);
      lane += place.lanes, plane += place.lanes;
      if (plane == count) plane = 0, ++strip;
    }
    if (runs == 1) {
      pack_planes(source_, places[0].volume, channel_stride, lanes, box(places[0]), target, pitch, staging_);
    } else if (channel_stride == source_.array.itemsize && plan_.channels > 2) {
      for (Index y = 0; y < rows; ++y) fill_run(reinterpret_cast<T*>(target + y * pitch), width * L, T(0));
      T* cells = reinterpret_cast<T*>(target);
      for (const Place* place = places; place < places + runs; cells += place++->lanes)
        pack_pixels(source_, place->volume, box(*place), place->lanes, {cells, pitch * L, L, Ready::margins});
    } else {
      // These planes share no common stride, so they are copied side by side first.
      T* staged = staging_;
      for (const Place* place = places; place < places + runs; ++place) {
        const Box own = box(*place);
        for (Index lane = 0; lane < place->lanes; ++lane, staged += staged_size_) {
          if (own.y.count < rows || own.x.count < width) fill_run(staged, rows * width, T(0));
          pack_values(source_, place->volume + lane * channel_stride, own, {staged, width},
                      kRowsAhead * own.row_stride);
        }
      }
      interleave<T>(reinterpret_cast<const char*>(staging_), staged_size_ * sizeof(T), lanes, rows * width,
                    {target, 1, width, pitch});
    }
    return {rows, width};
  }

  FC_INLINE Place locate(const Strip& strip, Index plane, Index slice, Index top, Index most_lanes) const {
    const Origin& origin = origins_[plane];
    const auto input = [&](int axis, Index output, Index tap) {
      return input_position(plan_.windows[axis], strip.unit->start[axis] + output, tap);
    };
    const bool needed = slice < strip.depth + plan_.windows[0].kernel - 1;
    return {source_.volume(strip.unit->image, set_ * plan_.channels + origin.channel),
            input(0, strip.z, origin.z + slice),
            input(1, strip.y + top, origin.y),
            input(2, strip.x, origin.x),
            needed ? strip.rows + halo_[0] - top : 0,
            strip.width + halo_[1],
            min(most_lanes, plan_.channels - origin.channel)};
  }

  FC_INLINE Box box(const Place& place) const {
    return {source_,
            place.z,
            {place.y, plan_.windows[1].stride, place.rows},
            {place.x, plan_.windows[2].stride, place.width}};
  }

  // Calls visit(row, column, index among the filter's taps) for the taps that read a plane.
  template <class Visitor>
  FC_INLINE void for_each_tap(Index plane, Index slice, Visitor visit) const {
    const Origin& origin = origins_[plane];
    const Window &down = plan_.windows[1], &across = plan_.windows[2];
    const Index sheet = origin.channel * plan_.windows[0].kernel + origin.z + slice;
    for (Index y = origin.y, row = 0; y < down.kernel; y += down.stride, row += down.dilation) {
      for (Index x = origin.x, column = 0; x < across.kernel; x += across.stride, column += across.dilation) {
        visit(row, column, (sheet * down.kernel + y) * across.kernel + x);
      }
    }
  }

  void clear_around(Index slice, Gathered used, Index rows) const {
    for (Index y = 0; y < rows; ++y) {
      for (Index x = y < used.rows ? used.width : 0; x < width_; ++x)
        buffer[(slice * rows_ + y) * pitch + x] = V{};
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
