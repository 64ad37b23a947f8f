// The gradient of max pooling for any window: it finds each winner again, and then scatters the shares.
#pragma once

#include "kernels/gradient/unpool.hpp"
#include "kernels/io/convert.hpp"

namespace fastconv {
namespace {

// A search leaves the paths to memory idle. So with each step it fetches a little of the next x, and clears a
// little of the dx that is about to be scattered to.
struct Chores {
  Fetcher fetch{};
  Index fetches = 0, clears = 0;
  char* uncleared = nullptr;

  template <class T>
  void plan_fetching(const UnpoolingPlan& plan, const T* now, Index elements, Index steps) {
    if (!plan.ahead) return;
    fetches = ceil_div(elements * sizeof(T), 64 * steps);
    fetch = Fetcher::of(plan, now, elements, fetches * steps);
  }

  // What cannot be shared out in whole vectors is cleared at once.
  void plan_clearing(void* start, Index bytes, Index steps) {
    const Index head = min<Index>(-reinterpret_cast<std::uintptr_t>(start) % kVectorBytes, bytes);
    uncleared = static_cast<char*>(start) + head,
    clears = steps ? (bytes - head) / (steps * kVectorBytes) : 0;
    const Index shared = clears * steps * kVectorBytes;
    __builtin_memset(start, 0, head), __builtin_memset(uncleared + shared, 0, bytes - head - shared);
  }

  FC_INLINE void step(const Chores& counts) {
    _Pragma("GCC unroll 1") for (Index i = counts.fetches; i > 0; --i) fetch();
    _Pragma("GCC unroll 1") for (Index i = counts.clears; i > 0; --i) {
      store(uncleared, Place{});
      uncleared = advance(uncleared + kVectorBytes, 0);
    }
  }
};

// One level of a nest of loops, with its steps in elements.
struct Loop {
  Index count, x, staged;
};

// Steps of one window or a few, all of which the edges cut in the same way.
template <class T>
struct Search {
  const T *origin, *dy;
  Index x;    // counts from the origin, as places do
  T* staged;  // the places, which lie as their shares do from `dy` on
  Loop outer, inner;
  Index inputs, outputs;  // the elements that a step reads, of x (by strips, in its first vector) and of dy
  Index second, second_inputs;                 // by strips: how far on another vector lies, and what it reads
  Index rows, row_step, columns, column_step;  // of taps
  Chores chores;
  Place starts, lowest,
      highest;  // by strips, lanes: each window's first, and the bounds of its channel's data
};

// Calls visit(x, dy, staged).
template <class T, class Visit>
FC_INLINE void for_each_step(const Loop& loop, Index x, const T* dy, T* staged, Visit visit) {
  Index left = loop.count;
  do {
    visit(x, dy, staged);
    x = advance(x + loop.x, 0), dy = advance(dy + loop.staged, 0), staged = advance(staged + loop.staged, 0);
  } while (--left);
}

// With a stretch of a row in the lanes: first down the columns as they lie, and then permutations take each
// tap's column to its window's lane. A tap over the padding repeats the nearest row or column, which changes
// no maximum. Returns whether there may be a NaN. A Side of 0 is left to run time.
template <class T, int Vectors, int Side, bool Careful = false>
FC_NOINLINE bool search_strips(Search<T>& given) {
  constexpr int L = kLanes<T>;
  const Index columns = given.columns, inputs[] = {given.inputs, given.second_inputs},
              outputs = given.outputs, second = given.second;
  const Place lanes = PixelLanes<T>::numbers(), row_step = broadcast(int(given.row_step));
  Chores chores = given.chores;
  Permutation<T> picks[Side ? Side : 2 * L];
  repeat<Side>(columns, [&](int j) FC_LAMBDA_INLINE {
    const Place lane = given.starts + j * int(given.column_step);
    picks[j] = PixelLanes<T>::taking(min(max(lane, given.lowest), given.highest));
  });
  const T* rows[max(Side, 1)] = {given.origin};
  Place row_places[max(Side, 1)][Vectors];
  repeat<max(Side, 1)>(0, [&](int i) FC_LAMBDA_INLINE {
    const Index offset = min<Index>(i, given.rows - 1) * given.row_step;
    rows[i] = advance(given.origin + offset, 0);
    repeat<Vectors>(
        0, [&](int v) FC_LAMBDA_INLINE { row_places[i][v] = in_register(lanes + int(offset + v * second)); });
  });
  // The whole chain of a step is too long for the processor to overlap, so its second half waits a step.
  Winner<T> waiting[Vectors] = {};
  Place start{};
  T* target = given.staged;
  const auto finish = [&]() FC_LAMBDA_INLINE {
    const auto tap = [&](int j, auto part) FC_LAMBDA_INLINE {
      return Vectors == 1 ? picks[j](waiting[0].*part)
                          : picks[j](waiting[0].*part, waiting[Vectors - 1].*part);
    };
    constexpr auto kValue = &Winner<T>::value;
    constexpr auto kPlace = &Winner<T>::place;
    Vec<T> best = tap(0, kValue);
    repeat<Side, 1>(columns, [&](int j) FC_LAMBDA_INLINE { best = max(tap(j, kValue), best); });
    Place first = choose<T>(tap(0, kValue) == best, tap(0, kPlace), broadcast(__INT_MAX__)),
          last = broadcast(-1);
    repeat<Side, !Careful>(columns, [&](int j) FC_LAMBDA_INLINE {
      const Vec<T> value = tap(j, kValue);
      first = choose<T>(value == best, min(tap(j, kPlace), first), first);
      if (Careful) last = choose<T>(value != value, max(tap(j, kPlace), last), last);
    });
    // Unsigned, because a window with a NaN has no first maximum.
    const auto winners =
        Place(Vec<unsigned>(Careful ? last >= 0 ? last : first : first) + Vec<unsigned>(start));
    store_first(target, (Vec<T>)winners, outputs);
  };
  Vec<T> total{};
  const auto step = [&](Index at, const T* dy, T* staged) FC_LAMBDA_INLINE {
    Winner<T> down[Vectors];
    Vec<T> sums[Vectors];
    Place row{};
    const T* x = rows[0] + at;
    const auto read = [&](int v)
                          FC_LAMBDA_INLINE { return in_register(load_first<T>(x + v * second, inputs[v])); };
    repeat<Vectors>(0, [&](int v) FC_LAMBDA_INLINE { down[v] = {sums[v] = read(v), row_places[0][v]}; });
    repeat<Side, 1>(given.rows, [&](int i) FC_LAMBDA_INLINE {
      x = Side ? rows[i] + at : x + given.row_step, row += row_step;
      repeat<Vectors>(0, [&](int v) FC_LAMBDA_INLINE {
        const Vec<T> value = read(v);
        down[v].template offer<Careful>(value, Side ? row_places[i][v] : row_places[0][v] + row);
        sums[v] += value;
      });
    });
    total += Vectors == 1 ? sums[0] : sums[0] + sums[Vectors - 1];
    __builtin_prefetch(dy + 8 * L);
    finish();  // the first time, what it stores is overwritten
    repeat<Vectors>(0, [&](int v) FC_LAMBDA_INLINE { waiting[v] = down[v]; });
    start = broadcast(int(at)), target = staged;
    if (!Careful) chores.step(given.chores);
  };
  for_each_step(given.outer, given.x, given.dy, given.staged,
                [&](auto... line) FC_LAMBDA_INLINE { for_each_step(given.inner, line..., step); });
  finish();
  given.chores.fetch.later = chores.fetch.later, given.chores.uncleared = chores.uncleared;
  return any_nan(total);
}

// With channels in the lanes. Each row of taps is searched alone, so that the processor can overlap them.
template <class T, bool Narrow, int Side, bool Careful = false>
FC_NOINLINE bool search_pixels(Search<T>& given) {
  const PixelVectors<T, Narrow> vectors{given.inputs};
  const Index rows = given.rows, row_step = given.row_step, columns = given.columns, step = given.column_step;
  const Place lanes = PixelLanes<T>::numbers(), down = broadcast(int(row_step)),
              across = broadcast(int(step));
  Chores chores = given.chores;
  Vec<T> total{};
  for_each_step(given.inner, given.x, given.dy, given.staged,
                [&](Index at, const T* dy, T* staged) FC_LAMBDA_INLINE {
                  vectors.for_each([&](Index c) FC_LAMBDA_INLINE {
                    const auto search_row = [&](const T* x) FC_LAMBDA_INLINE {
                      Vec<T> sum = in_register(vectors.read(x));
                      Winner<T> best{sum, {}};
                      Place place{};
                      repeat<Side, 1>(columns, [&](Index) FC_LAMBDA_INLINE {
                        const Vec<T> value = in_register(vectors.read(x += step));
                        best.template offer<Careful>(value, place += across), sum += value;
                      });
                      total += sum;
                      return best;
                    };
                    const T* x = advance(given.origin + at + c, 0);
                    Winner<T> best = search_row(x);
                    Place row{};
                    repeat<(Side > 3 ? 0 : Side), 1>(rows, [&](Index) FC_LAMBDA_INLINE {
                      const Winner<T> next = search_row(x = advance(x + row_step, 0));
                      best.template offer<Careful>(next.value, next.place + (row += down));
                    });
                    const Place winners = best.place + (lanes + int(at + c));
                    __builtin_prefetch(dy + c + 16 * kLanes<T>);
                    vectors.write(staged + c, (Vec<T>)winners);
                    if (!Careful) chores.step(given.chores);
                  });
                });
  given.chores.fetch.later = chores.fetch.later, given.chores.uncleared = chores.uncleared;
  return any_nan(total);
}

// Calls attempt(side, careful), with a side that is known if it is small.
template <class Attempt>
FC_INLINE void search(Index side, Attempt attempt) {
  const auto with = [&](auto known) FC_LAMBDA_INLINE { return attempt(known, Known<0>()); };
  const bool nan = side == 2   ? with(Known<2>())
                   : side == 3 ? with(Known<3>())
                   : side == 4 ? with(Known<4>())
                   : side == 5 ? with(Known<5>())
                               : with(Known<0>());
  if (nan) attempt(Known<0>(), Known<1>());
}

// Adds `count` shares at their places, or stores them if no two windows overlap. That is all in cache, so
// meanwhile it fetches the `size` elements that come `next`.
template <class T>
FC_NOINLINE void scatter(const T* dy, const T* places, Index count, T* origin, bool adds,
                         const T* next = nullptr, Index size = 0) {
  const auto each = [&](auto put) FC_LAMBDA_INLINE {
    const auto one = [&](Index i) FC_LAMBDA_INLINE {
      put(origin + *reinterpret_cast<const int*>(places + i), dy + i);
    };
    Fetcher fetch{reinterpret_cast<const char*>(size ? next : dy),
                  min<Index>(2 * size * sizeof(T) / max<Index>(count, 1), 64)};
    Index i = 0;
    for (; i + 8 <= count; i += 8) {
      repeat<8>(0, [&](int j) FC_LAMBDA_INLINE {
        one(i + j);
        if (j % 2) fetch();
      });
    }
    for (; i < count; ++i) one(i);
  };
  if (adds)
    return each([](T* target, const T* share)
                    FC_LAMBDA_INLINE { *target += read_element<T>(reinterpret_cast<const char*>(share)); });
  each([](T* target, const T* share) FC_LAMBDA_INLINE { __builtin_memcpy(target, share, sizeof(T)); });
}

// The same for windows on the edge of a band, which alone writes the places [first, last).
template <class T>
FC_NOINLINE void scatter_within(const T* dy, const T* places, Index count, T* origin, Index first,
                                Index last) {
  T elsewhere[8] = {};
  for (Index i = 0; i < count; ++i) {
    const Index place = *reinterpret_cast<const int*>(places + i);
    T* const targets[2] = {elsewhere + i % 8, origin + place};  // a branch could not be foreseen
    *targets[std::uint64_t(place - first) < std::uint64_t(last - first)] +=
        read_element<T>(reinterpret_cast<const char*>(dy + i));
  }
}

}  // namespace
}  // namespace fastconv
