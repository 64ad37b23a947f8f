// Lists of addresses, with one for each pixel of a batch.
#pragma once

#include "kernels/io/sink.hpp"
#include "kernels/layer/output.hpp"
#include "kernels/layer/tap_product.hpp"

namespace fastconv {
namespace {

// With room for what a tile prefetches from, past the end.
Address* take_pixel_list(Arena& arena, Index pixels) { return arena.take<Address>(pixels + 16 + 4); }

// Lists first + y * down + x * across for the strip's pixels. It may write a vector past them.
FC_INLINE void list_strip(const Strip& strip, Address first, Address down, Address across, Address* to) {
  const Vec<Address> steps = lane_numbers<Address>() * across;
  for (Index y = strip.rows, width = strip.width; y > 0; --y, first += down, to += width) {
    Vec<Address> values = first + steps;
    for (Index x = 0; x < width; x += kLanes<Address>, values += kLanes<Address> * across)
      store(to + x, values);
  }
}

// The spare rows of a tile repeat the last pixel, and store what it does.
FC_INLINE void end_list(Address* end) { fill_run(end, 4, end[-1]); }

// Small pixels lie so close that the processor's own prefetching follows them.
FC_INLINE bool has_small_pixels(const Array& array) { return array.strides[4] < 64; }

// Where a product stores its results, straight from the registers.
class ResultLists {
 public:
  ResultLists(const LayerCall& call, Index pixels, Arena& arena)
      : call_(call), targets_(take_pixel_list(arena, pixels)), residuals_(take_pixel_list(arena, pixels)) {}

  template <class T>
  void list(const Strip* strips, Index count, Index first_filter, TapProduct<T>& product) const {
    const auto list_array = [&](const Array& array, Address* list) {
      Address* to = list;
      for (const Strip* strip = strips; strip < strips + count; to += strip++->tiles) {
        const Index* start = strip->unit->start;
        const char* first = address_of(array, strip->unit->image, first_filter, start[0] + strip->z,
                                       start[1] + strip->y, start[2] + strip->x);
        list_strip(*strip, Address(first), array.strides[3], array.strides[4], to);
      }
      end_list(to);
      return list;
    };
    product.targets = list_array(call_.out, targets_);
    product.residuals = call_.residual.data ? list_array(call_.residual, residuals_) : nullptr;
    // The processor does not follow masked stores.
    product.target_ahead = has_small_pixels(call_.out) && call_.plan->prefetch ? 2048 : 0;
    product.fetches_targets = !has_small_pixels(call_.out);
  }

 private:
  const LayerCall& call_;
  Address *const targets_, *const residuals_;
};

}  // namespace
}  // namespace fastconv
