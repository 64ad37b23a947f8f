// What the kernels for the gradients of pooling share.
//
// The padded input is cut into cells, one stride on a side. Cell (r, q) is read only by window (r, q) and a
// few before it, its covers. For means, strips and pixels first stage rows of shares between margins of
// zeros. Each element of a cell then gathers from its covers, and is written once. For maxima, see
// unpool_walk.hpp and unpool_search.hpp.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/gradient/interface.hpp"
#include "kernels/simd/interleave.hpp"
#include "kernels/window.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

// How many elements a winner lies from some origin. In a lane of 64 bits both halves hold it.
using Place = Vec<int>;

template <class T, class Condition>
FC_INLINE Place choose(Condition condition, Place chosen, Place other) {
  return (Place)(condition ? (Vec<Bits<T>>)chosen : (Vec<Bits<T>>)other);
}

template <class T>
FC_INLINE auto same(Place a, Place b) {
  return (Vec<Bits<T>>)a == (Vec<Bits<T>>)b;
}

// The first of equal values wins. Comparisons are the bottleneck, so only a Careful search knows of NaNs, of
// which the last wins. It is run if the sum of the values shows that there may be one.
template <class T>
struct Winner {
  Vec<T> value;
  Place place;

  template <bool Careful>
  FC_INLINE void offer(Vec<T> other, Place where) {
    if constexpr (Careful) {
      const auto wins = (other > value) | (other != other);
      place = choose<T>(wins, where, place), value = wins ? other : value;
    } else {
      place = choose<T>(other > value, where, place), value = max(other, value);
    }
  }
};

// What each 32-bit word of a vector holds, when pixels lie side by side from `start` lanes before it.
template <class T>
struct PixelLanes {
  static constexpr int kWords = sizeof(T) / 4;

  explicit PixelLanes(Index channels, int start = 0)
      : pixel(quotient(numbers() + start, 1.0f / channels)),
        channel(numbers() + start - pixel * int(channels)) {}

  static FC_INLINE Place numbers() { return lane_numbers<int>() / kWords; }

  static FC_INLINE Place quotient(Place small, float reciprocal) {
    return __builtin_convertvector((__builtin_convertvector(small, Vec<float>) + 0.5f) * reciprocal, Place);
  }

  static FC_INLINE Permutation<T> taking(Place lanes) {
    const Place words = lanes * kWords + lane_numbers<int>() % kWords;
    Permutation<T> permutation;
    __builtin_memcpy(static_cast<void*>(&permutation), &words, sizeof words);
    return permutation;
  }

  Place pixel, channel;
};

// The vectors of a pixel. The last overlaps the one before, so only a Narrow pixel needs a mask.
template <class T, bool Narrow>
struct PixelVectors {
  Index channels;

  FC_INLINE Vec<T> read(const T* source) const {
    return Narrow ? load_first<T>(source, channels) : load<T>(source);
  }
  FC_INLINE void write(T* target, Vec<T> value) const {
    Narrow ? store_first(target, value, channels) : store(target, value);
  }

  // Calls visit(first channel).
  template <class Visit>
  FC_INLINE void for_each(Visit visit) const {
    if (Narrow) return visit(0);
    const Index last = channels - kLanes<T>;
    for (Index c = 0;; c = min(c + kLanes<T>, last)) {
      visit(c);
      if (c == last) break;
    }
  }
};

// Processors foresee neither loads nor stores that alternate between rows, so what comes next is fetched in
// order, a little with each of them. A step of 0 fetches nothing new.
struct Fetcher {
  const char* later;
  Index step;
  FC_INLINE void operator()() { __builtin_prefetch(later), later = advance(later + step, 0); }

  // Spreads so many elements over so many calls, if the plan fetches at all.
  template <class T>
  static Fetcher of(const UnpoolingPlan& plan, const T* now, Index elements, Index calls) {
    const Index step = plan.ahead ? min<Index>(ceil_div(elements * sizeof(T), calls), 64) : 0;
    return {reinterpret_cast<const char*>(now + plan.ahead), step};
  }
};

FC_INLINE Index covers(const Window& window) { return ceil_div(reach(window), window.stride); }
FC_INLINE Index cells(const Window& window, Index size) {
  return ceil_div(size + window.before, window.stride);
}

template <int Value>
using Known = std::integral_constant<int, Value>;

// Returns pick(side, stride) for the commonest square windows, and otherwise pick(0, 0).
template <bool Largest, class Pick>
auto with_form(const UnpoolingPlan& plan, Pick pick) {
  const auto is = [&](Index side, Index stride) {
    const auto along = [&](const Window& w) {
      return w.kernel == side && w.stride == stride && w.dilation == 1;
    };
    return along(plan.vertical) && along(plan.horizontal);
  };
  if constexpr (Largest) {
    if (is(5, 1)) return pick(Known<5>(), Known<1>());
  }
  return is(3, 2)   ? pick(Known<3>(), Known<2>())
         : is(3, 1) ? pick(Known<3>(), Known<1>())
                    : pick(Known<0>(), Known<0>());
}

// Calls visit(i) for each i in [First, count). Count is the same number if it is known, or else 0.
template <int Count, int First = 0, class Visit>
FC_INLINE void repeat(Index count, Visit visit) {
  if constexpr (Count > 0) {
    FC_UNROLL
    for (int i = First; i < Count; ++i) visit(i);
  } else {
    _Pragma("GCC unroll 1") for (Index i = First; i < count; ++i) visit(i);
  }
}

// Rows of cells in some planes.
struct Band {
  Index plane, planes, first, last;
};

// A Tasks is made from (job, arena). A worker calls start() once, and run(band) for each of its bands.
template <class Tasks>
Status for_each_band(const Unpooling& job) {
  const UnpoolingPlan& plan = job.plan;
  const Index rows = cells(plan.vertical, plan.rows), per_plane = ceil_div(rows, plan.band_rows);
  const Index bands = ceil_div(plan.planes, plan.band_planes) * per_plane;
  Arena size;
  Tasks(job, size);
  const auto run = [&](Index task, Worker& worker) {
    Arena arena(worker.scratch);
    Tasks tasks(job, arena);
    if (std::exchange(worker.holds, 0)) tasks.start();
    for (Index i = task * plan.bands_per_task, end = min(bands, i + plan.bands_per_task); i < end; ++i) {
      const Index plane = i / per_plane * plan.band_planes, first = i % per_plane * plan.band_rows;
      tasks.run(
          {plane, min(plan.band_planes, plan.planes - plane), first, min(first + plan.band_rows, rows)});
    }
  };
  return parallel_for(ceil_div(bands, plan.bands_per_task), job.threads, size.used(), run);
}

template <template <class, bool> class Tasks>
Status unpool(const Unpooling& job) {
  if (job.plan.type == DType::f32)
    return job.x ? for_each_band<Tasks<float, true>>(job) : for_each_band<Tasks<float, false>>(job);
  return job.x ? for_each_band<Tasks<double, true>>(job) : for_each_band<Tasks<double, false>>(job);
}

}  // namespace
}  // namespace fastconv
