// The gradients of small pooling windows, with a stretch of an input row in the lanes.
//
// A strip is one vector wide. Going down it, permutations take each tap's column to its window's lane, and
// each window's share back to its columns. Sums wait in registers until no later window reaches their row.
#include "kernels/gradient/interface.hpp"
#include "kernels/pool/largest.hpp"
#include "kernels/simd/interleave.hpp"
#include "kernels/window.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

// Some rows of windows in some planes. It writes the input rows [top, bottom).
struct Band {
  Index plane, planes, first, last, top, bottom;
};

// A Side of 0 leaves the window to run time. Otherwise it is square, with this Stride.
template <class T, int Side, int Stride>
class StripWalker {
  static constexpr Index L = kLanes<T>;
  static constexpr int kMost = Side ? Side : kMaxStripSide;
  using Places = Vec<Bits<T>>;  // a row of the window, times L, plus a lane

 public:
  FC_INLINE StripWalker(const Unpooling& job, const Band& band, Index number)
      : job_(job),
        plan_(job.plan),
        band_(band),
        strip_(job.strips[number]),
        top_(input_position(plan_.vertical, band.first)),
        fetch_step_(job.plan.row_size / job.plan.strips + 1),
        fetched_(job.plan.ahead - strip_.input +
                 (job.plan.strips - 1 - number) * (band.last - band.first) * stride() * fetch_step_) {
    const char* table = job.permutations + number * (columns() + covers()) * kVectorBytes;
    for_each(columns(), [&](int j) { __builtin_memcpy(taps_ + j, table + j * kVectorBytes, kVectorBytes); });
    table += columns() * kVectorBytes;
    for_each(covers(),
             [&](int j) { __builtin_memcpy(windows_ + j, table + j * kVectorBytes, kVectorBytes); });
  }

  FC_INLINE void spread_means(Index plane) const {
    const T* row_divisors = reinterpret_cast<const T*>(job_.divisors);
    const Vec<T> divisors = load<T>(row_divisors + plan_.output_rows + strip_.output);
    walk(plane, [&](Index step, Vec<T> share, Vec<T>* sums) FC_LAMBDA_INLINE {
      share /= divisors * row_divisors[band_.first + step];
      Vec<T> column = windows_[0](share);
      for_each<1>(covers(), [&](int j) FC_LAMBDA_INLINE { column += windows_[j](share); });
      for_each(rows(),
               [&](int i) FC_LAMBDA_INLINE { sums[i] = i >= rows() - stride() ? column : sums[i] + column; });
    });
  }

  // In one loop, the chain from x to dx would be too long for the processor to overlap with the next.
  FC_INLINE void route_to_largest(Index plane) const {
    Vec<T> values[kMaxStripRows];
    Places places[kMaxStripRows], winners[kMaxStripRows];
    const bool nan = largest_in_columns<false>(plane, values, places);
    if (nan) largest_in_columns<true>(plane, values, places);
    for (Index step = 0; step < band_.last - band_.first; ++step)
      winners[step] = winner(values[step], places[step], nan);
    walk(plane, [&](Index step, Vec<T> share, Vec<T>* sums) FC_LAMBDA_INLINE {
      const Places place = places[step], winners_here = winners[step];
      Vec<T> column = windows_[0](winners_here) == place ? windows_[0](share) : Vec<T>{};
      for_each<1>(covers(), [&](int j) FC_LAMBDA_INLINE {
        column = windows_[j](winners_here) == place ? column + windows_[j](share) : column;
      });
      for_each(rows(), [&](int i) FC_LAMBDA_INLINE {
        const auto here = place == lane_numbers<Bits<T>>() + Bits<T>(i * L);
        sums[i] = i >= rows() - stride() ? (here ? column : Vec<T>{}) : here ? sums[i] + column : sums[i];
      });
    });
  }

  // Whole 2x2 windows need no places: each lane compares with the other column of its window. Returns false
  // if there may be a NaN, for which this is wrong.
  FC_INLINE bool route_in_pairs(Index plane) const {
    const Vec<int> words = lane_numbers<int>();
    const Vec<int> left = windows_[0](taps_[0](words)), right = windows_[0](taps_[1](words));
    const Vec<int> others = left == words ? right : left;
    Permutation<T> other;
    __builtin_memcpy(static_cast<void*>(&other), &others, sizeof others);
    const Places wins_ties = (Places)(left == words);
    const Index width = plan_.row_size;
    const T* x = reinterpret_cast<const T*>(job_.x) + start(plane);
    const T* later = x + fetched_;
    Vec<T> total{};
    walk(plane, [&](Index, Vec<T> share, Vec<T>* sums) FC_LAMBDA_INLINE {
      const Vec<T> upper = load_first<T>(x, strip_.inputs), lower = load_first<T>(x + width, strip_.inputs);
      fetch(later), fetch(later);
      x += 2 * width, total += upper + lower;
      const auto above = max(upper, other(upper)) >= max(lower, other(lower));
      const Vec<T> mine = above ? upper : lower, rival = other(mine), whole = windows_[0](share);
      const Vec<T> tied = mine == rival ? (Vec<T>)((Places)whole & wins_ties) : Vec<T>{};
      const Vec<T> column = mine > rival ? whole : tied;
      sums[0] = above ? column : Vec<T>{}, sums[1] = above ? Vec<T>{} : column;
    });
    return !any_nan(total);
  }

 private:
  FC_INLINE Index rows() const { return Side ? Side : plan_.vertical.kernel; }
  FC_INLINE Index stride() const { return Side ? Stride : plan_.vertical.stride; }
  FC_INLINE Index columns() const { return Side ? Side : plan_.horizontal.kernel; }
  FC_INLINE Index covers() const { return Side ? ceil_div(Side, Stride) : plan_.covers; }
  FC_INLINE Index start(Index plane) const {
    return (plane * plan_.rows + top_) * plan_.row_size + strip_.input;
  }

  FC_INLINE void fetch(const T*& later) const { __builtin_prefetch(later), later += fetch_step_; }

  template <int First = 0, class Visit>
  static FC_INLINE void for_each(Index count, Visit visit) {
    FC_UNROLL
    for (int i = First; i < kMost; ++i) {
      if (i < count) visit(i);
    }
  }

  // Down each window's columns. Unless it is Careful, it returns whether it had to be.
  template <bool Careful>
  FC_INLINE bool largest_in_columns(Index plane, Vec<T>* values, Places* places) const {
    const Index width = plan_.row_size;
    const T* x = reinterpret_cast<const T*>(job_.x) + start(plane);
    const T* later = x + fetched_;
    Vec<T> total{};
    for (Index step = 0, y = top_; step < band_.last - band_.first;
         ++step, y += stride(), x += stride() * width) {
      const auto find = [&](Index skipped, Index count) FC_LAMBDA_INLINE {
        const auto each_row = [&](auto visit) FC_LAMBDA_INLINE {
          for_each(count, [&](int i) FC_LAMBDA_INLINE { visit(i * L); });
        };
        const auto tap = [&](Index place) FC_LAMBDA_INLINE {
          return load_first<T>(x + (skipped + place / L) * width, strip_.inputs);
        };
        Vec<T> sum{};
        const Choice<T> best =
            Careful ? find_largest<T>(each_row, tap) : largest_if_no_nan<T>(each_row, tap, sum);
        values[step] = best.value, total += sum;
        places[step] = best.place + (lane_numbers<Bits<T>>() + Bits<T>(skipped * L));
      };
      const Index skipped = max<Index>(-y, 0);
      const bool whole = !Careful && y >= 0 && y + rows() <= plan_.rows;
      whole ? find(0, rows()) : find(skipped, min(rows(), plan_.rows - y) - skipped);
      for_each(stride(), [&](int) FC_LAMBDA_INLINE { fetch(later); });
    }
    return any_nan(total);
  }

  // Of each window's columns: the first place of the largest value, or the last of a NaN.
  FC_INLINE Places winner(Vec<T> values, Places places, bool nan) const {
    Vec<T> best = taps_[0](values);
    for_each<1>(columns(), [&](int j) FC_LAMBDA_INLINE { best = max(taps_[j](values), best); });
    Places first = broadcast(Bits<T>(kMost * L)), last = broadcast(Bits<T>(-1));
    for_each(columns(), [&](int j) FC_LAMBDA_INLINE {
      first = taps_[j](values) == best ? min(taps_[j](places), first) : first;
    });
    if (__builtin_expect(!nan, true)) return first;
    for_each(columns(),
             [&](int j) FC_LAMBDA_INLINE { last = max(taps_[j](values != values ? places : -1), last); });
    return last >= 0 ? last : first;
  }

  // add(step, dy, sums) adds a row of windows to the sums of the rows that they cover.
  template <class Add>
  FC_INLINE void walk(Index plane, Add add) const {
    const T* dy = reinterpret_cast<const T*>(job_.dy) + strip_.output +
                  (plane * plan_.output_rows + band_.first) * plan_.output_row_size;
    T* dx = reinterpret_cast<T*>(job_.dx) + start(plane);
    const T* later = dx + fetched_;
    Vec<T> sums[2 * kMost] = {};
    T elsewhere[L];  // takes the rows of other bands
    std::uint64_t y = top_ - band_.top;
    const auto write = [&](int i) FC_LAMBDA_INLINE {
      T* target = y++ < std::uint64_t(band_.bottom - band_.top) ? dx : elsewhere;
      store_first(advance(target, 0), sums[i], strip_.written);
      fetch(later);
      dx += plan_.row_size;
    };
    for (Index step = 0; step < band_.last - band_.first; ++step, dy += plan_.output_row_size) {
      __builtin_prefetch(dy + plan_.ahead / 4);
      add(step, load_first<T>(dy, strip_.outputs), sums);
      for_each(stride(), write);
      for_each(kMost, [&](int by) FC_LAMBDA_INLINE {
        if (by + 1 == stride()) for_each(kMost, [&](int i) FC_LAMBDA_INLINE { sums[i] = sums[i + by + 1]; });
      });
    }
    for_each(rows(), [&](int i) FC_LAMBDA_INLINE {
      if (y < std::uint64_t(band_.bottom - band_.top) || std::int64_t(y) < 0) write(i);
    });
  }

  const Unpooling& job_;
  const UnpoolingPlan plan_;
  const Band band_;
  const UnpooledStrip strip_;
  const Index top_;  // the first row that the first window would read
  // Between them the strips fetch a later band from end to end, which memory likes better than their order.
  const Index fetch_step_, fetched_;
  Permutation<T> taps_[kMost], windows_[kMost];
};

template <class T, bool Largest, int Side, int Stride>
FC_NOINLINE void unpool_strip(const Unpooling& job, const Band& band, Index number) {
  const StripWalker<T, Side, Stride> walker(job, band, number);
  for (Index plane = band.plane, end = plane + band.planes; plane < end; ++plane) {
    if constexpr (Largest) {
      if (Side != 2 || !walker.route_in_pairs(plane)) walker.route_to_largest(plane);
    } else {
      walker.spread_means(plane);
    }
  }
}

template <class T, bool Largest>
Status unpool_as(const Unpooling& job) {
  const UnpoolingPlan& plan = job.plan;
  const Window &down = plan.vertical, &across = plan.horizontal;
  const auto is = [&](Index side, Index stride) {
    return down.kernel == side && across.kernel == side && down.stride == stride && across.stride == stride;
  };
  const bool pairs = is(2, 2) && down.before == 0 && 2 * plan.output_rows <= plan.rows;
  const auto unpool = pairs      ? unpool_strip<T, Largest, 2, 2>
                      : is(3, 1) ? unpool_strip<T, Largest, 3, 1>
                      : is(3, 2) ? unpool_strip<T, Largest, 3, 2>
                      : is(3, 3) ? unpool_strip<T, Largest, 3, 3>
                                 : unpool_strip<T, Largest, 0, 0>;
  const Index per_plane = ceil_div(plan.output_rows, plan.band_rows);
  const Index bands = ceil_div(plan.planes, plan.band_planes) * per_plane;
  constexpr Index kBands = 8;  // in a task
  return parallel_for(ceil_div(bands, kBands), job.threads, 0, [&](Index task, Worker&) {
    for (Index number = task * kBands; number < min(bands, (task + 1) * kBands); ++number) {
      const Index plane = number / per_plane * plan.band_planes, own = number % per_plane * plan.band_rows;
      const Index last = min(own + plan.band_rows, plan.output_rows);
      const Band band{plane,
                      min(plan.band_planes, plan.planes - plane),
                      max<Index>(own - (down.kernel - 1) / down.stride, 0),
                      last,
                      max<Index>(input_position(down, own), 0),
                      last == plan.output_rows ? plan.rows : min(input_position(down, last), plan.rows)};
      // A strip's first lanes lack the windows to their left, so the next strip writes them again.
      for (Index strip = plan.strips - 1; strip >= 0; --strip) unpool(job, band, strip);
    }
  });
}

}  // namespace

Status FC_ISA::unpool_strips(const Unpooling& job) {
  if (kVectorBytes < 32) __builtin_trap();  // such vectors have no quick permutation, and are never planned
  if (job.plan.type == DType::f32) return job.x ? unpool_as<float, true>(job) : unpool_as<float, false>(job);
  return job.x ? unpool_as<double, true>(job) : unpool_as<double, false>(job);
}

}  // namespace fastconv
