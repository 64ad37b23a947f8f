// The sweep's product for wide pixels of a depthwise layer, where a stride leaves rows little to share. A
// tile is a few vectors of a few adjacent pixels, so memory is read in order, and not from rows that compete
// for one set of L1.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/layer/sweep_product.hpp"

namespace fastconv {
namespace {

constexpr int kSweepVectors = 4, kSweepPixels = kRegisters / 8;

// The sweep has one row, and its slots are those of one pixel. Only the first and the last can be short.
template <class T>
class PixelSweep {
  using V = Vec<T>;
  using Words = Vec<Address>;

 public:
  PixelSweep(Index taps, Arena& arena)
      : pitch_(round_up(taps, kLanes<Address>)),
        rows_(arena.take<Address>(pitch_)),
        offsets_(arena.take<Address>(pitch_)),
        weights_(arena.take<Index>(taps)),
        windows_(arena.take<Address>(kSweepPixels * pitch_)) {}

  // The windows start `step` bytes apart. A tile's pixels take the place of its rows. Rows of
  // padding are passed over if the weights are finite: zero times infinity is NaN.
  template <class Finish>
  FC_NOINLINE void run(Sweep<T> sweep, Index pixels, Index step, Address zeros, bool finite,
                       const PixelFinish<T>* clamp, const Finish& finish) {
    taps_ = 0;
    for (const Pass* pass = sweep.passes; pass < sweep.passes_end; ++pass) {
      if (finite && *pass->rows == zeros) continue;
      for (Index i = 0; i < sweep.offsets_end - sweep.offsets; ++i, ++taps_) {
        rows_[taps_] = *pass->rows, offsets_[taps_] = sweep.offsets[i];
        weights_[taps_] = (pass->weights + i * sweep.step_pitch) * kSweepVectors;
      }
    }
    for (const Index most = even_part(pixels, kSweepPixels); pixels > 0; pixels -= most) {
      sweep.rows = min(most, pixels);
      for (Index p = 0; p < sweep.rows; ++p, sweep.start += step) {
        for (Index tap = 0; tap < taps_; tap += kLanes<Address>) {
          const Words at = load<Address>(offsets_ + tap) + Address(sweep.start);
          store(windows_ + p * pitch_ + tap,
                at < Address(sweep.limit) ? load<Address>(rows_ + tap) + at : Words{} + zeros);
        }
      }
      run_pixels<kSweepPixels>(sweep, clamp, finish);
      sweep.target += most * sweep.target_pitch, sweep.residual += most * sweep.residual_pitch;
    }
  }

 private:
  // How far a tile lies into its pixels, in bytes.
  struct Place {
    Index input, target, residual;
  };

  template <int Pixels, class Finish>
  FC_INLINE void run_pixels(const Sweep<T>& sweep, const PixelFinish<T>* clamp, const Finish& finish) const {
    if constexpr (Pixels > 1) {
      if (sweep.rows < Pixels) return run_pixels<Pixels - 1>(sweep, clamp, finish);
    }
    Place place = {};
    for (Index done = 0; done < sweep.slots_end - sweep.slots; done += kSweepVectors)
      run_tile<Pixels, kSweepVectors>(sweep, sweep.slots + done, place, clamp, finish);
  }

  template <int Pixels, int Vectors, class Finish>
  FC_INLINE void run_tile(const Sweep<T>& sweep, const Slot<T>* slots, Place& place,
                          const PixelFinish<T>* clamp, const Finish& finish) const {
    if constexpr (Vectors > 1) {
      if (sweep.slots_end - slots < Vectors)
        return run_tile<Pixels, Vectors - 1>(sweep, slots, place, clamp, finish);
    }
    V sums[Vectors][Pixels];
    for_tile<Vectors, Pixels>([&](int v, int p) FC_LAMBDA_INLINE { sums[v][p] = V{}; });
    const Index* weight = weights_;
    const Index first = place.input, second = first + slots->count * sizeof(T),
                last_lanes = slots[Vectors - 1].count;
    for (const Address *tap = windows_, *end = tap + taps_; tap < end; ++tap) {
      const V* weights = slots->weights + *weight++;
      V w[Vectors];
      FC_UNROLL
      for (int v = 0; v < Vectors; ++v) w[v] = in_register(weights[v]);
      for_tile<Vectors, Pixels>([&, pitch = pitch_](int v, int p) FC_LAMBDA_INLINE {
        const char* values = pointer<char>(tap[p * pitch]) + (v ? second + (v - 1) * kVectorBytes : first);
        sums[v][p] += (v + 1 < Vectors ? load<T>(values) : load_first<T>(values, last_lanes)) * w[v];
      });
    }
    place.input = second + (Vectors - 1) * kVectorBytes;
    FC_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      put_slot(sweep, slots[v], slots[v].count, Pixels, sums[v],
               sweep.residual ? sweep.residual + place.residual : nullptr, sweep.target + place.target, clamp,
               finish);
      place.target += slots[v].target, place.residual += slots[v].residual;
    }
  }

  const Index pitch_;
  Address *const rows_, *const offsets_;  // these three are for each tap
  Index* const weights_;
  Address* const windows_;  // each tap's address, for each pixel of a tile
  Index taps_;
};

}  // namespace
}  // namespace fastconv
