// The sweep's product for wide pixels of a depthwise layer, where a stride leaves rows little to share. A
// tile is several vectors of one pixel, so memory is read in order, and not from rows that compete for a set
// of L1.
#pragma once

#include "kernels/layer/sweep_product.hpp"

namespace fastconv {
namespace {

constexpr int kSweepVectors = 8;

// Where one pixel's window lies, and what takes its results.
struct PixelSite {
  const Address *taps, *taps_end;
  Index first;  // of the tile, in bytes from each of those
  char* target;
  const char* residual;  // may be null
};

// Only the first and the last slot of a pixel can be short.
template <int Vectors, class T, class Finish>
FC_INLINE void sweep_vectors(const Slot<T>* slots, Index count, PixelSite& site, const PixelFinish<T>* clamp,
                             const Finish& finish) {
  if constexpr (Vectors > 1) {
    if (count < Vectors) return sweep_vectors<Vectors - 1>(slots, count, site, clamp, finish);
  }
  Vec<T> sums[Vectors];
  FC_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[v] = Vec<T>{};
  const Vec<T>* weights = slots->weights;
  const Index second = site.first + slots->count * sizeof(T), last_lanes = slots[Vectors - 1].count;
  for (const Address* tap = site.taps; tap < site.taps_end; ++tap, weights += kSweepVectors) {
    const char* const others = advance(pointer<char>(*tap + second), 0);
    FC_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const char* values = v ? others + (v - 1) * kVectorBytes : pointer<char>(*tap + site.first);
      sums[v] += (v + 1 < Vectors ? load<T>(values) : load_first<T>(values, last_lanes)) * weights[v];
    }
  }
  site.first = second + (Vectors - 1) * kVectorBytes;
  const auto put = [&](auto each) FC_LAMBDA_INLINE {
    FC_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      each(sums[v], slots[v], v);
    }
  };
  if (clamp && !site.residual) {
    char* target = site.target;
    put([&, floor = clamp->floor, ceiling = clamp->ceiling](Vec<T> sum, const Slot<T>& slot,
                                                            int v) FC_LAMBDA_INLINE {
      const bool whole = v > 0 && v + 1 < Vectors;
      PixelFinish<T>{{slot.bias}, floor, ceiling, whole ? kLanes<T> : slot.count}({sum}, nullptr, target);
      target += whole ? kVectorBytes : slot.target;
    });
    site.target = target;
  } else {
    put([&](Vec<T> sum, const Slot<T>& slot, int) FC_LAMBDA_INLINE {
      finish(&sum, slot.bias, slot.count, site.residual, site.target);
      site.target += slot.target, site.residual += slot.residual;
    });
  }
}

// The sweep has one row, and its slots are those of one pixel. `taps` has room for two windows.
template <class T, class Finish>
FC_NOINLINE void sweep_pixels(const Sweep<T>& sweep, Index pixels, Index pixel_step, Address zeros,
                              Address* taps, const PixelFinish<T>* clamp, const Finish& finish) {
  const Index slots = sweep.slots_end - sweep.slots, steps = sweep.offsets_end - sweep.offsets;
  const Index count = (sweep.passes_end - sweep.passes) * steps;
  const auto list = [&](Address* list, auto address) FC_LAMBDA_INLINE {
    for (const Pass* pass = sweep.passes; pass < sweep.passes_end; ++pass) {
      for (Index step = 0; step < steps; ++step)
        list[pass->weights + step * sweep.step_pitch] = address(*pass->rows, sweep.offsets[step]);
    }
  };
  list(taps, [](Address row, Index offset) { return row + offset; });
  PixelSite site = {.target = sweep.target, .residual = sweep.residual};
  for (Index start = sweep.start; pixels > 0; --pixels, start += pixel_step) {
    const bool at_an_end = start < 0 || start + sweep.offsets_end[-1] >= sweep.limit;
    if (at_an_end) {
      list(taps + count, [&](Address row, Index offset) {
        return Address(start + offset) < Address(sweep.limit) ? row + start + offset : zeros;
      });
    }
    site.taps = taps + at_an_end * count, site.taps_end = site.taps + count, site.first = at_an_end ? 0 : start;
    for (Index done = 0; done < slots; done += kSweepVectors)
      sweep_vectors<kSweepVectors>(sweep.slots + done, slots - done, site, clamp, finish);
  }
}

}  // namespace
}  // namespace fastconv
