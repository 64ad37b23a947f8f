// The gradients of whole windows that abut: means of any size, and maxima of squares up to 4x4. They do so
// little arithmetic that staging would cost as much again, so this is one pass, in the order of memory.
#include "kernels/gradient/unpool_walk.hpp"
#include "kernels/io/convert.hpp"

namespace fastconv {
namespace {

template <class T, bool Largest>
class BlockTasks {
  static constexpr Index L = kLanes<T>;

 public:
  BlockTasks(const Unpooling& job, Arena&)
      : job_(job),
        plan_(job.plan),
        lanes_(plan_.channels),
        width_(plan_.columns * plan_.channels),
        outputs_(plan_.output_columns * plan_.channels) {}

  void start() const {}

  void run(const Band& band) const {
    const Index side = plan_.vertical.kernel,
                rows = max<Index>(min(band.last, plan_.output_rows) - band.first, 0);
    const Index spare = min(band.last * side, plan_.rows) - (band.first + rows) * side;
    const Rows all{(band.plane * plan_.rows + band.first * side) * width_,
                   (band.plane * plan_.output_rows + band.first) * outputs_, band.planes, rows,
                   spare * width_};
    if constexpr (Largest) {
      side == 2 ? unpool<2>(all) : side == 3 ? unpool<3>(all) : unpool<4>(all);
    } else {
      side == 2 ? unpool<2>(all) : unpool<0>(all);
    }
  }

 private:
  // Rows of windows in some planes, each followed by `spare` elements that no window reads.
  struct Rows {
    Index input, output, planes, count, spare;
  };

  template <class Visit>
  FC_INLINE void for_each_row(const Rows rows, Index step, Visit visit) const {
    const T* dy = reinterpret_cast<const T*>(job_.dy) + rows.output;
    const T* x = reinterpret_cast<const T*>(Largest ? job_.x : job_.dx) + rows.input;
    T* dx = reinterpret_cast<T*>(job_.dx) + rows.input;
    const Index outputs = outputs_;
    for (Index plane = 0; plane < rows.planes; ++plane, x += rows.spare, dx += rows.spare) {
      for (Index row = 0; row < rows.count; ++row, x += step, dx += step, dy += outputs) visit(x, dy, dx);
      fill_run(dx, rows.spare, T(0));
    }
  }

  FC_INLINE Vec<T> divisor() const {
    const T* divisors = reinterpret_cast<const T*>(job_.divisors);
    return broadcast(Largest ? T(1) : divisors[0] * divisors[plan_.row_divisors]);
  }

  // A Side of 0 is left to run time.
  template <int Side, bool Careful = false>
  void unpool(const Rows& rows) const {
    if constexpr (Largest && Side == 2 && !Careful && kVectorBytes >= 32) {
      const bool unbroken = plan_.rows % 2 == 0 && plan_.columns % 2 == 0;
      if (unbroken && 2 * width_ <= L && by_short_rows(rows)) return;
    }
    const bool sure = plan_.channels >= L ? by_pixels<Largest * Side, false, Careful>(rows)
                      : plan_.channels * plan_.horizontal.kernel > L
                          ? by_pixels<Largest * Side, true, Careful>(rows)
                          : by_stretches<Side, Careful>(rows);
    if constexpr (Largest && !Careful) {
      if (!sure) unpool<Side, true>(rows);
    }
  }

  // Whole windows lie side by side in a vector. Returns false if there may be a NaN.
  template <int Side, bool Careful>
  FC_NOINLINE bool by_stretches(const Rows& rows) const {
    const int channels = plan_.channels, across = plan_.horizontal.kernel;
    const Index side = Side ? Side : plan_.vertical.kernel, width = width_, outputs = outputs_,
                ahead = plan_.ahead;
    const Index taken = L / (across * channels) * channels, step = taken * across;
    const Index whole = min(outputs / taken, width < L ? 0 : (width - L) / step + 1) * step;
    const Index rest = min(L, width - whole), rest_taken = min(outputs - whole / across, taken);
    const Place window = PixelLanes<T>::quotient(lanes_.pixel, 1.0f / across),
                column = lanes_.pixel - window * across;
    const Permutation<T> spread = PixelLanes<T>::taking(window * channels + lanes_.channel);
    // Two turns, by one column and by two, show each lane all those of its window.
    Permutation<T> turns[2];
    repeat<2>(0, [&](int i) FC_LAMBDA_INLINE {
      turns[i] = PixelLanes<T>::taking(PixelLanes<T>::numbers() +
                                       (i + 1 - ((column + i + 1 >= across) & across)) * channels);
    });
    const auto over_window = [&](auto values, auto combine) FC_LAMBDA_INLINE {
      const auto pairs = combine(values, turns[0](values));
      return Side == 2 ? pairs : combine(pairs, turns[1](Side == 3 ? values : pairs));
    };
    const auto is_left = same<T>(column, Place{});
    const Vec<T> by = divisor();
    Vec<T> total{};
    for_each_row(rows, side * width, [&](const T* x, const T* dy, T* dx) FC_LAMBDA_INLINE {
      // Lanes past the last whole window are written again by the next step, or have no share.
      const auto unpool = [&](Index at, Index lanes, Index shares) FC_LAMBDA_INLINE {
        const auto read = [&](const T* source) FC_LAMBDA_INLINE {
          __builtin_prefetch(source + ahead);
          return __builtin_constant_p(lanes) ? load<T>(source) : load_first<T>(source, lanes);
        };
        T* target = dx + at;
        const auto write = [&](Vec<T> value) FC_LAMBDA_INLINE {
          __builtin_constant_p(lanes) ? store(target, value) : store_first(target, value, lanes);
          __builtin_prefetch(target + ahead), target += width;
        };
        const Vec<T> share = spread(load_first<T>(dy, shares)), none{};
        __builtin_prefetch(dy + 8 * L);
        if constexpr (!Largest) {
          const Vec<T> mean = share / by + none;  // a negative divisor must not leave -0 where no window lies
          repeat<Side>(side, [&](Index) FC_LAMBDA_INLINE { write(mean); });
        } else if constexpr (Side == 2 && !Careful) {
          const Permutation<T>& other = turns[0];
          const Vec<T> upper = read(x + at), lower = read(x + at + width);
          const auto above = max(upper, other(upper)) >= max(lower, other(lower));
          const Vec<T> mine = above ? upper : lower, rival = other(mine);
          const Vec<T> won = mine > rival ? share : mine == rival ? (is_left ? share : none) : none;
          write(above ? won : none), write(above ? none : won), total += upper + lower;
        } else {
          Taps<T, Side, false> down;
          Vec<T> sum = -none;
          repeat<Side>(0, [&](int i) FC_LAMBDA_INLINE { sum += down.values[i] = read(x + at + i * width); });
          down.find_largest(), total += sum;
          const Vec<T> largest = over_window(down.largest, [](Vec<T> a, Vec<T> b) { return max(a, b); });
          // The least rank wins. A maximum has its tap's number, and a NaN the complement of that.
          Place rank = broadcast(Side * Side);
          repeat<Side>(0, [&](int i) FC_LAMBDA_INLINE {
            rank = choose<T>(down.values[Side - 1 - i] == largest, column + (Side - 1 - i) * Side, rank);
          });
          repeat<Careful ? Side : 0>(0, [&](int i) FC_LAMBDA_INLINE {
            rank = choose<T>(down.values[i] != down.values[i], ~(column + i * Side), rank);
          });
          rank = over_window(rank, [](Place a, Place b) { return min(a, b); });
          if (Careful) rank = max(rank, ~rank);
          repeat<Side>(
              0, [&](int i) FC_LAMBDA_INLINE { write(same<T>(rank, column + i * Side) ? share : none); });
        }
      };
      Index at = 0, left = outputs;
      for (; at < whole; at += step, dy += taken, left -= taken) unpool(at, L, taken);
      if (rest <= 0) return;
      unpool(at, rest, rest_taken);  // by itself, so that its masks are made once
      while (dy += taken, left -= taken, (at += step) < width)
        unpool(at, min(L, width - at), min(max<Index>(left, 0), taken));
    });
    return !any_nan(total);
  }

  // Whole rows of 2x2 windows lie in a vector, and follow each other without a gap.
  FC_NOINLINE bool by_short_rows(const Rows& rows) const {
    const int channels = plan_.channels, width = width_;
    const Index step = L / (2 * width) * 2 * width, size = rows.planes * rows.count * 2 * width;
    const PixelLanes<T> lines(width);
    const Place lower = lines.pixel & 1, right = lanes_.pixel & 1, own = 2 * lower + right;
    const Permutation<T> beside =
        PixelLanes<T>::taking(PixelLanes<T>::numbers() + (1 - 2 * right) * channels);
    const Permutation<T> across = PixelLanes<T>::taking(PixelLanes<T>::numbers() + (1 - 2 * lower) * width);
    const Place window = (lanes_.pixel - ((lines.pixel + 1) >> 1) * int(plan_.columns)) >> 1;
    const Permutation<T> spread = PixelLanes<T>::taking(window * channels + lanes_.channel);
    const T *x = reinterpret_cast<const T*>(job_.x) + rows.input,
            *dy = reinterpret_cast<const T*>(job_.dy) + rows.output;
    T* dx = reinterpret_cast<T*>(job_.dx) + rows.input;
    Vec<T> total{};
    const auto unpool = [&](Index at, Index lanes) FC_LAMBDA_INLINE {
      const Vec<T> values = in_register(load_first<T>(x + at, lanes)), pairs = max(values, beside(values));
      const Place ranks = choose<T>(values == max(pairs, across(pairs)), own, broadcast(4));
      const Place least = min(ranks, beside(ranks));
      const Vec<T> share = spread(load_first<T>(dy + at / 4, lanes / 4));
      store_first(dx + at, same<T>(min(least, across(least)), own) ? share : Vec<T>{}, lanes),
          total += values;
    };
    Index at = 0;
    for (; at + step <= size; at += step) unpool(at, step);
    unpool(at, size - at);
    return !any_nan(total);
  }

  // Channels are the lanes.
  template <int Side, bool Narrow, bool Careful>
  FC_NOINLINE bool by_pixels(const Rows& rows) const {
    const PixelVectors<T, Narrow> vectors{plan_.channels};
    const Index side = plan_.vertical.kernel, across = plan_.horizontal.kernel, channels = plan_.channels;
    const Index width = width_, covered = outputs_ * across, ahead = plan_.ahead;
    const Vec<T> by = divisor();
    Vec<T> total{};
    for_each_row(rows, side * width, [&](const T* x, const T* dy, T* dx) FC_LAMBDA_INLINE {
      for (Index at = 0; at < covered; at += across * channels, dy += channels) {
        vectors.for_each([&](Index c) FC_LAMBDA_INLINE {
          const Vec<T> share = vectors.read(dy + c);
          __builtin_prefetch(dy + c + 16 * L);
          if constexpr (Largest) {
            const auto for_each_tap = [&](auto* start, auto visit) FC_LAMBDA_INLINE {
              repeat<Side>(0, [&](int i) FC_LAMBDA_INLINE {
                auto* row = advance(start + i * width, 0);
                repeat<Side>(0, [&](int j) FC_LAMBDA_INLINE {
                  visit(i * Side + j, row + j * channels),
                      __builtin_prefetch(advance(row + ahead, 0) + j * channels);
                });
              });
            };
            Taps<T, Side * Side, Careful> taps;
            Vec<T> shares[Side * Side], sum = -Vec<T>{};
            for_each_tap(x + at + c, [&](int i, const T* tap) FC_LAMBDA_INLINE {
              sum += taps.values[i] = in_register(vectors.read(tap));
            });
            taps.find_largest(), taps.template hand_out<0>(share, broadcast(Side * Side), shares),
                total += sum;
            for_each_tap(dx + at + c, [&](int i, T* tap) FC_LAMBDA_INLINE { vectors.write(tap, shares[i]); });
          } else {
            const Vec<T> mean = share / by;
            T* target = dx + at + c;
            repeat<0>(across, [&](Index) FC_LAMBDA_INLINE {
              vectors.write(target, mean), __builtin_prefetch(target + ahead), target += channels;
            });
          }
        });
      }
      for (Index i = 0; i < max(Side, 1); ++i) fill_run(dx + i * width + covered, width - covered, T(0));
      for (Index i = 1; !Largest && i < side; ++i) __builtin_memcpy(dx + i * width, dx, width * sizeof(T));
    });
    return !any_nan(total);
  }

  const Unpooling& job_;
  const UnpoolingPlan& plan_;
  const PixelLanes<T> lanes_;
  const Index width_, outputs_;  // the elements in a row of x and of dy
};

}  // namespace

Status FC_ISA::unpool_blocks(const Unpooling& job) { return unpool<BlockTasks>(job); }

}  // namespace fastconv
