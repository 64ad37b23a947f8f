// The transforms of a wave's tiles: one set for each pass that the guard asks for.
#pragma once

#include "kernels/layer/depth_pass.hpp"
#include "kernels/layer/repair.hpp"

namespace fastconv {
namespace {

// Spectra are [point][part][tile of the strip][strip][plane]. The fused product walks one tile alone, so for
// it they are [tile of the strip][strip][plane][point][part]. Streamed filters meet only a few planes at a
// time, so for them it is [point][vector of planes][strip][tile of the strip][lane].
template <class T>
struct SpectraLayout {
  static constexpr Index L = kLanes<T>;

  SpectraLayout(const LayerPlan& plan, Index strips, Index values)
      : planes(plane_count(plan)),
        blocked(plan.stream_filters && planes % L == 0),
        strip_step(blocked ? plan.strip * L : planes),
        tile_step(blocked ? L : round_up(strips * planes, L)),
        block_step(blocked ? odd_lines(strips * plan.strip) * L : L),
        part_step(odd_lines((blocked ? planes / L * block_step : plan.strip * tile_step) / L)),
        plane_step(odd_lines(ceil_div(values, L)) * L),
        size(plan.fused_product ? plan.strip * tile_step * plane_step : values * part_step * L) {}

  Index slot(Index strip, Index tile) const { return strip * strip_step + tile * tile_step; }
  Index offset(Index plane) const { return plane / L * block_step + plane % L; }

  const Index planes;
  const bool blocked;
  const Index strip_step, tile_step, block_step, part_step, plane_step, size;  // the fourth is in vectors
};

template <class T, class Transform>
class InputSpectra {
  using V = Vec<T>;
  static constexpr Index L = kLanes<T>, kParts = Transform::kParts;

 public:
  struct Sizes {
    Index points, step, passes;  // the second is the outputs across a tile
  };

  InputSpectra(const LayerPlan& plan, const SpectraLayout<T>& layout, Sizes sizes, const Transform& transform,
               const ShortTiles<T>& short_tiles, Planes<T>& planes, StripGuard<T>& guard, Arena& arena)
      : offsets(arena.take<Index>(layout.planes)),
        plan_(plan),
        layout_(layout),
        sizes_(sizes),
        transform_(transform),
        short_tiles_(short_tiles),
        planes_(planes),
        guard_(guard),
        depth_pass_(plan, transform.squares, planes, arena),
        spectrum_(arena.take<V>(plan.fused_product ? kParts * sizes.points : 0)),
        spectra_(arena.take<T>(sizes.passes * layout.size)) {
    for (Index plane = 0; offsets && plane < layout.planes; ++plane) offsets[plane] = layout.offset(plane);
  }

  // Takes a vector of planes, counted through the wave's strips from `first`. The first pass shows the guard
  // what it finds.
  void transform(const Wave& wave, Index first, Index pass) {
    strips_ = wave.strips;
    const Index lanes = min(L, wave.strip_count * layout_.planes - first);
    const Index slot =
        layout_.blocked ? layout_.slot(first / layout_.planes, 0) + offsets[first % layout_.planes] : first;
    T* const spectra = spectra_ + pass * layout_.size + slot * (plan_.fused_product ? layout_.plane_step : 1);
    if (pass) return forward(gather_limited(first, lanes, pass), lanes, spectra);
    Screen<T> screen;
    if (transform_.squares) {
      if constexpr (kParts == 1) forward_as_squares(first, lanes, reinterpret_cast<V*>(spectra), screen);
    } else {
      const auto gathered = planes_.gather(first, lanes);
      for (Index y = 0; y < gathered.rows; ++y)
        screen.add(planes_.buffer + y * planes_.pitch, gathered.width);
      forward(gathered, lanes, spectra);
    }
    if (first % layout_.planes + L <= layout_.planes) {
      guard_.verdict(strips_[first / layout_.planes]).data.add(screen.all());
    } else {
      for_each_lane(first, lanes, [&](Index lane, auto& verdict) { verdict.data.add(screen.lane(lane)); });
    }
  }

  // Appends where a product finds each part of a strip's tiles.
  const T** list_sites(const Strip& strip, Index tiles, Index pass, const T** site) const {
    const T* spectra = spectra_ + pass * layout_.size;
    for (Index tile = 0; tile < tiles; ++tile) {
      const Index slot = layout_.slot(&strip - strips_, tile);
      *site++ = spectra + (plan_.fused_product ? slot * layout_.plane_step : slot);
      if (kParts == 2 && !plan_.fused_product) *site++ = spectra + slot + layout_.part_step * L;
    }
    return site;
  }

  Index* const offsets;  // from a site to each plane

 private:
  using Gathered = typename Planes<T>::Gathered;

  Index tiles_in(Index width) const { return ceil_div(width - plan_.tile[1] + sizes_.step, sizes_.step); }

  void forward(Gathered gathered, Index lanes, T* spectra) {
    const Index tiles = tiles_in(gathered.width), part_step = layout_.part_step;
    Lines<const V> strip = {planes_.buffer, planes_.pitch, sizes_.step};
    transform_.begin_strip(planes_.buffer, planes_.pitch, gathered.width);
    if (!plan_.fused_product) {
      return transform_.forward(strip, tiles, gathered.rows,
                                {reinterpret_cast<V*>(spectra), kParts * part_step, layout_.tile_step / L},
                                part_step);
    }
    for (Index tile = 0; tile < tiles; ++tile, strip.data += strip.next) {
      transform_.forward(strip, 1, gathered.rows, {spectrum_, kParts, 0}, 1);
      deinterleave<T>(spectrum_, kParts * sizes_.points, lanes,
                      reinterpret_cast<char*>(spectra + tile * layout_.tile_step * layout_.plane_step),
                      layout_.plane_step * sizeof(T), sizeof(T));
    }
  }

  void forward_as_squares(Index first, Index lanes, V* spectra, Screen<T>& screen) {
    const Index depth = plan_.tile_depth, point_step = depth * layout_.part_step,
                next = layout_.tile_step / L;
    const Strip& strip = strips_[first / layout_.planes];
    const EdgeOutputs edge = short_tiles_.edge(strip);
    SampleLines slices[kSquareInputs];
    if (depth == 1) {
      const Index tiles = tiles_in(planes_.view(first, lanes, slices));
      return forward_squares<true>(slices[0], tiles, edge, {spectra, point_step, next}, screen);
    }
    const Index tiles = tiles_in(
        depth_pass_.transform(strip, first, lanes, edge.deep, slices, screen, guard_.verdict(strip).data));
    for (Index z = 0; z < depth; ++z, spectra += layout_.part_step)
      forward_squares<false>(slices[z], tiles, edge, {spectra, point_step, next}, screen);
  }

  // Calls visit(lane, its strip's verdict) for the planes from `first` on.
  template <class Visitor>
  FC_INLINE void for_each_lane(Index first, Index lanes, Visitor visit) const {
    for (Index lane = 0, strip = first / layout_.planes, plane = first % layout_.planes; lane < lanes;
         ++lane) {
      visit(lane, guard_.verdict(strips_[strip]));
      if (++plane == layout_.planes) plane = 0, ++strip;
    }
  }

  FC_NOINLINE Gathered gather_limited(Index first, Index lanes, Index pass) {
    Limiter<T> limiter;
    for_each_lane(first, lanes, [&](Index lane, const auto& verdict) {
      if (pass <= verdict.remedies.later_passes) limiter.set(lane, verdict.passes[pass - 1].ceiling);
    });
    if (!any_bits(limiter.scale)) return {};
    const auto gathered = planes_.gather(first, lanes);
    for (V *row = planes_.buffer, *end = row + gathered.rows * planes_.pitch; row < end;
         row += planes_.pitch) {
      for (Index x = 0; x < gathered.width; ++x) row[x] = limiter(row[x]);
    }
    return gathered;
  }

  const LayerPlan& plan_;
  const SpectraLayout<T>& layout_;
  const Sizes sizes_;
  const Transform& transform_;
  const ShortTiles<T>& short_tiles_;
  Planes<T>& planes_;
  StripGuard<T>& guard_;
  DepthPass<T> depth_pass_;
  V* const spectrum_;
  T* const spectra_;
  const Strip* strips_;
};

}  // namespace
}  // namespace fastconv
