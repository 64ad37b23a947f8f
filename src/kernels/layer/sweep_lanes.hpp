// What the lanes of the sweep hold: the slots along a row, and the filters in the order that they take them.
#pragma once

#include "kernels/layer/sweep_pixels.hpp"

namespace fastconv {
namespace {

template <class T>
class SweepLanes {
  using V = Vec<T>;
  static constexpr Index L = kLanes<T>;
  static constexpr Index kSlotsInAPeriod = 16;  // after so many, a short last one wastes little

 public:
  SweepLanes(const LayerCall& call, bool reads_a_copy, Arena& arena)
      : call_(call),
        plan_(*call.plan),
        channels_(plan_.groups * plan_.channels),
        filters_(plan_.groups * plan_.filters),
        taps_(FilterLayout<T>(plan_).taps) {
    const Index most_slots = kSlotsInAPeriod + (channels_ + filters_) / L + 3;
    first = arena.take<Slot<T>>(most_slots);
    shifted_ = arena.take<V>(most_slots * taps_);
    if (first && call.x.data) list(reads_a_copy);
  }

  // The weights are [block][depth][step][tap down, by phase]. The first filters follow the last again, so
  // that a slot can start at any filter.
  void pack(const T* weight, V* packed) const {
    const Index taps = taps_, blocks = ceil_div(filters_, L), last_lanes = filters_ - (blocks - 1) * L;
    V *const last = packed + (blocks - 1) * taps, *const spare = last + taps;
    for (Index block = 0; block < blocks; ++block) {
      interleave<T>(reinterpret_cast<const char*>(weight + block * L * taps), taps * sizeof(T),
                    block + 1 == blocks ? last_lanes : L, taps, {spare});
      V* target = packed + block * taps;
      for_each_weight([&](Index tap) FC_LAMBDA_INLINE { *target++ = spare[tap]; });
    }
    Permutation<T> filled, following;
    for (Index lane = 0; lane < L; ++lane) {
      filled.set(lane, lane < last_lanes ? lane : L + (lane - last_lanes) % filters_);
      following.set(lane, (L + lane - last_lanes) % filters_ % L);
    }
    for (Index tap = 0; tap < taps; ++tap)
      spare[tap] = following(packed[tap]), last[tap] = filled(last[tap], packed[tap]);
  }

  // Gives each slot its weights. One that starts within a block gets a copy, which loads twice as fast. The
  // slots of a pixel's tile all do, side by side.
  void select(const V* packed) {
    if (std::exchange(packed_, packed) == packed) return;
    const Index step = plan_.sweep_tile == SweepTile::pixel ? kSweepVectors : 1;
    finite = step > 1 && !any_nan(nan_unless_finite(packed, ceil_div(filters_, L) * taps_));
    for (Index i = 0; i < end - first; ++i) {
      Slot<T>& slot = first[i];
      const V* const block = packed + slot.filter / L * taps_;
      V* const copy = shifted_ + (i - i % step) * taps_ + i % step;
      slot.weights = slot.filter % L || step > 1 ? copy : block;
      if (slot.weights == block) continue;
      Permutation<T> shift = Permutation<T>::of_pixels(1, 1, L);
      shift += Permutation<T>::shift(slot.filter % L);
      for (Index tap = 0; tap < taps_; ++tap) copy[tap * step] = shift(block[tap], block[taps_ + tap]);
    }
  }

  Slot<T>*first, *period, *end;  // after the last slot comes `period` again
  bool finite;                   // the weights, if the tiles are pixels
  bool picks;                    // whether some lane reads another value than that in its own place

 private:
  // Visits a filter's weights in their packed order.
  template <class Visitor>
  FC_INLINE void for_each_weight(Visitor visit) const {
    const auto& [deep, down, across] = plan_.windows;
    const Index phases = phases_of(down), plane = down.kernel * across.kernel;
    for (Index z = 0; z < deep.kernel; ++z) {
      for (Index x = 0; x < across.kernel; ++x) {
        for (Index c = 0; c < plan_.channels; ++c) {
          for (Index phase = 0; phase < phases; ++phase) {
            for (Index y = phase; y < down.kernel; y += phases)
              visit((c * deep.kernel + z) * plane + y * across.kernel + x);
          }
        }
      }
    }
  }

  // How many values a depthwise layer's pixels all start past a vector's boundary, if shorter slots are worth
  // it to read whole vectors. They must start on one for each pixel, where a stride leaves gaps.
  Index skew() const {
    const Index* strides = call_.x.strides;
    const bool alike = (strides[0] | strides[2] | strides[3] | strides[4]) % kVectorBytes == 0;
    const bool pays =
        plan_.channels * plan_.filters == 1 && (plan_.windows[2].stride == 1 || channels_ >= 8 * L);
    return alike && pays ? Address(call_.x.data) % kVectorBytes / sizeof(T) : 0;
  }

  // A slot takes as many results as read within one vector of the input.
  void list(bool reads_a_copy) {
    const auto is_dense = [&](const Array& array) { return array.strides[4] == filters_ * array.strides[1]; };
    const bool runs_on = is_dense(call_.out) && (!call_.residual.data || is_dense(call_.residual));
    const T* bias = reinterpret_cast<const T*>(call_.bias.data);
    const Index pixel_step = plan_.windows[2].stride * channels_;
    Index filter = 0, in_group = 0, pixels = 0, channel = 0;  // the last is counted from the first pixel's
    const bool one_pixel = plan_.sweep_tile == SweepTile::pixel;
    const Index skewed = (runs_on || one_pixel) && !reads_a_copy && channels_ % L == 0 ? skew() : 0;
    Slot<T>* slot = first;
    period = first + (skewed > 0);
    picks = false;
    for (bool ended = false; !ended; ++slot) {
      const Index first_channel = channel, first_filter = filter, first_pixel = pixels;
      const Index room = skewed ? L - (skewed + channel) % L : L;
      Index count = 0;
      *slot = Slot<T>{};
      for (; !ended && channel - first_channel < room && count < room; ++count) {
        picks |= channel - first_channel != count;
        slot->picks.set(count, channel - first_channel);
        slot->bias[count] = bias ? bias[filter] : 0;
        if (++in_group == plan_.filters) in_group = 0, channel += plan_.channels;
        if (++filter < filters_) continue;
        filter = 0, channel = ++pixels * pixel_step;
        ended = one_pixel || (!skewed && (!runs_on || count + 1 == L || channel - first_channel >= L ||
                                          slot - first >= kSlotsInAPeriod));
      }
      ended |= skewed && pixels > 0 && filter == L - skewed;
      const auto bytes = [&](const Array& array) {
        return (pixels - first_pixel) * array.strides[4] + (filter - first_filter) * array.strides[1];
      };
      slot->count = count, slot->filter = first_filter;
      slot->input = (channel - first_channel) * sizeof(T);
      slot->target = bytes(call_.out), slot->residual = call_.residual.data ? bytes(call_.residual) : 0;
    }
    end = slot;
    for (slot = first; slot < end; ++slot) {
      const Slot<T>* later = slot;
      for (Index i = 0; i < kSlotsAhead; ++i, later = later + 1 < end ? later + 1 : period)
        slot->input_ahead += later->input;
    }
  }

  const LayerCall& call_;
  const LayerPlan& plan_;
  const Index channels_, filters_, taps_;
  const V* packed_ = nullptr;
  V* shifted_;
};

}  // namespace
}  // namespace fastconv
