// Direct sums for channels-last layers whose filters read few channels each, as depthwise ones do. The lanes
// run along a row of the result as it lies, from one pixel into the next, so none is idle however few the
// filters are. Tiles of several rows are swept from end to end.
#pragma once

#include "kernels/layer/driver.hpp"
#include "kernels/layer/sweep_lanes.hpp"
#include "kernels/layer/sweep_pixels.hpp"

namespace fastconv {
namespace {

template <class T>
class SweepStage : public WholeUnits {
  using V = Vec<T>;
  using Words = Vec<Address>;
  static constexpr Index L = kLanes<T>, kWords = kLanes<Address>;

 public:
  SweepStage(const LayerCall& call, Arena& arena)
      : call_(call),
        plan_(*call.plan),
        residual_(call.residual),
        epilogue_(plan_.activation, plan_.activation_parameter),
        deep_(plan_.windows[0]),
        down_(plan_.windows[1]),
        across_(plan_.windows[2]),
        channels_(plan_.groups * plan_.channels),
        filters_(plan_.groups * plan_.filters),
        steps_(across_.kernel * plan_.channels),
        phases_(phases_of(down_)),
        shares_(plan_.sweep_tile == SweepTile::sharing_rows),
        spacing_(shares_ ? phase_dilation(down_) : 1),
        lists_in_a_plane_(shares_ ? phases_ : down_.kernel),
        source_(call, arena, shares_),
        lanes_(call, source_.copies, arena),
        pixels_(by_pixel() ? deep_.kernel * down_.kernel * steps_ : 0, arena) {
    list_length_ = round_up(kSweepRows - 1 + ceil_div(down_.kernel, lists_in_a_plane_), kWords);
    const Index row_values =
        max<Index>(min(reach(across_, plan_.regions[2].extent), call.x.shape[4]), 1) * channels_;
    zeros_ = arena.take<T>(row_values);
    lists_ = arena.take<Address>(deep_.kernel * lists_in_a_plane_ * list_length_);
    passes_ = arena.take<Pass>(deep_.kernel * down_.kernel);
    fresh_ = arena.take<FreshRows>(deep_.kernel * lists_in_a_plane_ * across_.kernel + 1);
    offsets_ = arena.take<Index>(steps_);
    if (!zeros_ || !call.x.data) return;
    fill_run(zeros_, row_values, T(0));
    for (Index x = 0, *offset = offsets_; x < across_.kernel; ++x) {
      for (Index c = 0; c < plan_.channels; ++c)
        *offset++ = (x * across_.dilation * channels_ + c) * sizeof(T);
    }
    list_passes();
    list_fresh_rows();
  }

  Index most_sums() const { return 0; }

  void pack_filters(const FilterLayout<T>&, const Panel&, const T* weight, V* packed) const {
    lanes_.pack(weight, packed);
  }

  void load(Index, const Wave&) {}

  void select(const Panel&, const V* packed, const V*) { lanes_.select(packed); }

  void store_unit(const Unit& unit, const Output<T>& output) {
    Inside read[3];  // the positions that the unit reads
    for (int a = 0; a < 3; ++a) {
      const Index first = input_position(plan_.windows[a], unit.start[a]);
      const Inside own = inside({first, 1, reach(plan_.windows[a], unit.extent[a])}, call_.x.shape[2 + a]);
      read[a] = {first + own.first, first + own.last};
    }
    const Index pixel_bytes = channels_ * sizeof(T);
    const Address origin = source_.load(0, unit, 0) + Address(read[2].first + across_.before) * pixel_bytes;
    Sweep<T> sweep{.slots = lanes_.first,
                   .period = lanes_.period,
                   .slots_end = lanes_.end,
                   .fresh = plan_.prefetch ? fresh_ : nullptr,
                   .passes = passes_,
                   .passes_end = passes_end_,
                   .offsets = offsets_,
                   .offsets_end = offsets_ + steps_,
                   .step_pitch = down_.kernel};
    const auto finish = [&](V* sums, Index rows, V bias, Index count, const char* residual, char* target) {
      for (Index r = 0; residual && r < rows; ++r, residual += sweep.residual_pitch) {
        V terms = {};
        residual_.read(residual, call_.residual.strides[1], count, reinterpret_cast<T*>(&terms));
        sums[r] += terms;
      }
      epilogue_.in_place({sums, 1, 0}, rows, bias);
      deinterleave<T>(sums, rows, count, target, call_.out.strides[1], sweep.target_pitch);
    };
    const PixelFinish<T> clamp = output.finish({0, 1});
    const auto run = lanes_.picks ? sweep_rows<true, kSweepRows, T, decltype(finish)>
                                  : sweep_rows<false, kSweepRows, T, decltype(finish)>;
    const auto sweep_tile = [&](const Tile& tile) {
      if (tile.rows == 0 || tile.width == 0) return;
      const auto pitch = [&](const Array& array) {
        return by_pixel() ? array.strides[4] : tile.down * array.strides[3] + tile.across * array.strides[4];
      };
      const auto corner = [&](const Array& array) {
        return address_of(array, unit.image, 0, tile.z, tile.y, tile.x);
      };
      list_rows(origin, tile, read);
      sweep.start = (input_position(across_, tile.x) - read[2].first) * pixel_bytes;
      sweep.limit = (read[2].count() - (tile.rows - 1) * tile.across * across_.stride) * pixel_bytes;
      sweep.values = tile.width * filters_, sweep.rows = tile.rows;
      sweep.target = corner(call_.out), sweep.target_pitch = pitch(call_.out);
      if (call_.residual.data)
        sweep.residual = corner(call_.residual), sweep.residual_pitch = pitch(call_.residual);
      const PixelFinish<T>* const own = output.one_pass ? &clamp : nullptr;
      if (!by_pixel()) return run(sweep, own, finish);
      pixels_.run(sweep, tile.width, across_.stride * pixel_bytes, Address(zeros_), lanes_.finite, own,
                  finish);
    };
    for (Index z = unit.start[0]; z < unit.start[0] + unit.extent[0]; ++z)
      plan_.sweep_tile == SweepTile::folded_row ? for_each_folded_tile(unit, z, sweep_tile)
                                                : for_each_tile(unit, z, sweep_tile);
  }

 private:
  bool by_pixel() const { return plan_.sweep_tile == SweepTile::pixel; }

  // Each row of a tile lies so many outputs down and across from the one before.
  struct Tile {
    Index z, y, x, width, rows, down, across;
  };

  // Tiles are of nearly equal height.
  template <class Visitor>
  FC_INLINE void for_each_tile(const Unit& unit, Index z, Visitor visit) const {
    const Index longest = ceil_div(unit.extent[1], spacing_);
    const Index height = by_pixel() ? 1 : even_part(longest, kSweepRows);
    const Index long_phases = unit.extent[1] - (longest - 1) * spacing_;
    for (Index first = 0; first < longest; first += height) {
      for (Index phase = 0; phase < spacing_; ++phase) {
        const Index rows = min(height, longest - (phase >= long_phases) - first);
        visit(
            {z, unit.start[1] + first * spacing_ + phase, unit.start[2], unit.extent[2], rows, spacing_, 0});
      }
    }
  }

  // The rows of a tile meet padding in the same places, so the ends of a folded row go by themselves.
  template <class Visitor>
  FC_INLINE void for_each_folded_tile(const Unit& unit, Index z, Visitor visit) const {
    const Index x = unit.start[2], width = unit.extent[2];
    const Inside clear = inside({input_position(across_, x), across_.stride, width},
                                max<Index>(call_.x.shape[4] - reach(across_) + 1, 0));
    const Index stretch = clear.count() / kSweepRows, rest = clear.first + stretch * kSweepRows;
    for (Index y = unit.start[1]; y < unit.start[1] + unit.extent[1]; ++y) {
      visit({z, y, x, clear.first, 1, 0, 0});
      visit({z, y, x + clear.first, stretch, kSweepRows, 0, stretch});
      visit({z, y, x + rest, width - rest, 1, 0, 0});
    }
  }

  void list_passes() {
    const Index most = shares_ ? min<Index>(kChunk / steps_, kSweepTaps) : 1;
    Pass* pass = passes_;
    for (Index z = 0, terms = 0; z < deep_.kernel; ++z) {
      for (Index phase = 0, place = z * steps_ * down_.kernel; phase < phases_; ++phase) {
        const Index count = ceil_div(down_.kernel - phase, phases_);
        for (Index done = 0, taps; done < count; done += taps, place += taps, terms += taps * steps_) {
          taps = even_part(count - done, most);
          if (terms + taps * steps_ > kChunk) pass[-1].ends_chunk = true, terms = 0;
          const Index list = z * lists_in_a_plane_ + phase + (shares_ ? 0 : done * phases_);
          *pass++ = {lists_ + list * list_length_ + (shares_ ? done : 0), place, int(taps), false};
        }
      }
    }
    passes_end_ = pass;
  }

  void list_fresh_rows() {
    FreshRows* fresh = fresh_;
    for (Index list = 0; list < deep_.kernel * lists_in_a_plane_; ++list) {
      const Index y = list % lists_in_a_plane_, last = (down_.kernel - 1 - y) / lists_in_a_plane_;
      if (!reads_first(deep_, list / lists_in_a_plane_) || !(shares_ || reads_first(down_, y))) continue;
      for (Index x = across_.kernel - 1; x >= 0 && reads_first(across_, x);
           x -= ceil_div(L, across_.dilation * channels_))
        *fresh++ = {lists_ + list * list_length_ + last, offsets_[x * plan_.channels]};
    }
    fresh->rows = nullptr;
  }

  // A row that is padding, or that only a spare row of the tile would read, is taken for zeros.
  FC_INLINE void list_rows(Address origin, const Tile& tile, const Inside (&read)[3]) const {
    const Index z = tile.z, y = tile.y;
    const Words zeros = Words{} + Address(zeros_), lanes = lane_numbers<Address>();
    const Address step = tile.down * down_.stride,
                  step_bytes = tile.down * source_.output_bytes[1] + tile.across * source_.output_bytes[2];
    origin += z * source_.output_bytes[0] + y * source_.output_bytes[1];
    const Address needed = shares_ ? list_length_ : tile.rows;
    Address* list = lists_;
    for (Index plane = 0; plane < deep_.kernel; ++plane, origin += source_.tap_bytes[0]) {
      const Index depth = input_position(deep_, z, plane);
      const Address count = depth >= read[0].first && depth < read[0].last ? read[1].count() : 0;
      for (Index tap = 0; tap < lists_in_a_plane_; ++tap) {
        Words places = lanes * step + Address(input_position(down_, y, tap) - read[1].first);
        Words rows = lanes * step_bytes + (origin + tap * source_.tap_bytes[1]);
        for (Index i = 0; i < list_length_; i += kWords, list += kWords) {
          store(list, places < count && lanes + i < needed ? rows : zeros);
          places += kWords * step, rows += kWords * step_bytes;
        }
      }
    }
  }

  const LayerCall& call_;
  const LayerPlan& plan_;
  const Source<T> residual_;
  const Epilogue<T> epilogue_;
  const Window deep_, down_, across_;
  const Index channels_, filters_, steps_, phases_;
  const bool shares_;
  const Index spacing_, lists_in_a_plane_;
  const PixelSource<T> source_;
  SweepLanes<T> lanes_;
  PixelSweep<T> pixels_;
  Index list_length_;
  T* zeros_;
  Address* lists_;
  FreshRows* fresh_;
  Pass *passes_, *passes_end_;
  Index* offsets_;
};

}  // namespace
}  // namespace fastconv
