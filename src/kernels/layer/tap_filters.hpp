// The filters of the in-place algorithm, in the order that its product takes them.
#pragma once

#include "kernels/layer/tap_product.hpp"

namespace fastconv {
namespace {

template <class T>
class TapFilters {
  using V = Vec<T>;
  static constexpr Index L = kLanes<T>;

 public:
  TapFilters(const LayerPlan& plan, Lanes lanes)
      : take(kind_of(lanes)),
        window(FilterLayout<T>(plan).taps / tap_channels(plan)),
        step_channels(take == Take::vector ? L
                      : take == Take::few  ? kMixed<T>
                                           : 1),
        steps(ceil_div(tap_channels(plan), step_channels)),
        taps_in_chunk(min(max<Index>(kChunk / steps, 1), window)),
        parts(ceil_div(steps, kChunk)),
        plan_(plan) {}

  Index tap_vectors(Index columns) const { return steps * (take == Take::few ? kMixed<T> : columns); }

  Index columns_of(const FilterLayout<T>& layout, const Panel& panel) const {
    return plan_.lanes == Lanes::channels ? layout.filters(panel.set, panel.first_block).count
                                          : panel.columns;
  }

  // A panel's weights are [tap][step][column], and then a vector that is NaN unless all of them are finite.
  void pack(const FilterLayout<T>& layout, const Panel& panel, const T* weight, V* packed) const {
    const bool by_channel = plan_.lanes == Lanes::channels;
    const Index columns = columns_of(layout, panel), tap_step = tap_vectors(columns);
    const Index dense_step = plan_.channels * columns;
    for (Index column = 0; column < columns; ++column) {
      const BlockFilters filters = layout.filters(panel.set, panel.first_block + (by_channel ? 0 : column));
      const T* from = weight + (filters.first + (by_channel ? column : 0)) * layout.taps;
      if (!by_channel) {
        interleave<T>(reinterpret_cast<const char*>(from), layout.taps * sizeof(T), filters.count,
                      layout.taps, {packed + column, dense_step, layout.taps / plan_.channels, columns});
      }
      for (Index k = 0; by_channel && k < steps; ++k, from += L * window) {
        V* const target = packed + k * columns + column;
        const Index lanes = min(L, plan_.channels - k * L);
        if (window == 1) *target = load_first<T>(from, lanes);
        if (window > 1)
          interleave<T>(reinterpret_cast<const char*>(from), window * sizeof(T), lanes, window,
                        {target, tap_step});
      }
    }
    if (take == Take::few) spread_taps(packed, tap_step);
    packed[window * tap_step] = nan_unless_finite(packed, window * tap_step);
  }

  const Take take;
  const Index window, step_channels, steps;  // the first is the number of taps
  const Index taps_in_chunk, parts;          // a chunk is several taps, or a part of one

 private:
  static Take kind_of(Lanes lanes) {
    if (lanes == Lanes::mixed) return Take::few;
    return lanes == Lanes::filters ? Take::value : Take::vector;
  }

  // Gives each tap whole steps. The last moves first, because they move up.
  void spread_taps(V* packed, Index tap_step) const {
    const Index channels = tap_channels(plan_);
    for (Index tap = window - 1; tap >= 0; --tap) {
      V* const target = packed + tap * tap_step;
      for (Index c = tap_step - 1; c >= 0 && tap_step > channels; --c)
        target[c] = c < channels ? packed[tap * channels + c] : V{};
      for (Index c = 0; c < tap_step; c += kMixed<T>) mix_channels(target + c);
    }
  }

  // From a vector for each channel, to the channels of each filter side by side.
  static FC_INLINE void mix_channels(V* weights) {
    constexpr int kHalf = kMixed<T> / 2;
    FC_UNROLL
    for (int round = 1; round < kMixed<T>; round *= 2) {
      V zipped[kMixed<T>];
      FC_UNROLL
      for (int i = 0; i < kHalf; ++i) {
        zipped[2 * i] = shuffle<Zip<L, L, 0>>(weights[i], weights[i + kHalf]);
        zipped[2 * i + 1] = shuffle<Zip<L, L, 1>>(weights[i], weights[i + kHalf]);
      }
      FC_UNROLL
      for (int i = 0; i < kMixed<T>; ++i) weights[i] = zipped[i];
    }
  }

  const LayerPlan& plan_;
};

}  // namespace
}  // namespace fastconv
