// The gradients of whole windows that abut: means of any size, and 2x2 maxima. They do so little arithmetic
// that staging would cost as much again, so this is one pass, in the order of memory.
#include "kernels/gradient/unpool.hpp"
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
    if (plan_.channels >= L) {
      if (!by_pixels<false>(all)) by_pixels<true>(all);
    } else if (!Largest) {
      side == 2 ? by_stretches<2, false>(all) : by_stretches<0, false>(all);
    } else if (!by_stretches<2, false>(all)) {
      by_stretches<2, true>(all);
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

  template <bool Careful>
  static FC_INLINE Place winner(const Vec<T> (&taps)[4]) {
    Winner<T> best{taps[0], {}};
    repeat<4, 1>(0, [&](int i) FC_LAMBDA_INLINE { best.template offer<Careful>(taps[i], broadcast(i)); });
    return best.place;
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
    const Place window = PixelLanes<T>::quotient(lanes_.pixel, 1.0f / across), column = lanes_.pixel & 1;
    const Place left = PixelLanes<T>::numbers() - column * channels;
    const Permutation<T> spread = PixelLanes<T>::taking(window * channels + lanes_.channel);
    const Permutation<T> other = PixelLanes<T>::taking(left + (1 - column) * channels);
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
        } else {
          const Vec<T> upper = read(x + at), lower = read(x + at + width);
          if constexpr (Careful) {
            const Place place =
                winner<true>({is_left ? upper : other(upper), is_left ? other(upper) : upper,
                              is_left ? lower : other(lower), is_left ? other(lower) : lower});
            write(same<T>(place, column) ? share : none), write(same<T>(place, column + 2) ? share : none);
          } else {
            const auto above = max(upper, other(upper)) >= max(lower, other(lower));
            const Vec<T> mine = above ? upper : lower, rival = other(mine);
            const Vec<T> won = mine > rival ? share : mine == rival ? (is_left ? share : none) : none;
            write(above ? won : none), write(above ? none : won), total += upper + lower;
          }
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

  // Channels are the lanes.
  template <bool Careful>
  FC_NOINLINE bool by_pixels(const Rows& rows) const {
    const PixelVectors<T, false> vectors{plan_.channels};
    const Index side = plan_.vertical.kernel, across = plan_.horizontal.kernel, channels = plan_.channels;
    const Index width = width_, covered = outputs_ * across, ahead = plan_.ahead;
    const Vec<T> by = divisor();
    Vec<T> total{};
    for_each_row(rows, side * width, [&](const T* x, const T* dy, T* dx) FC_LAMBDA_INLINE {
      for (Index at = 0; at < covered; at += across * channels, dy += channels) {
        vectors.for_each([&](Index c) FC_LAMBDA_INLINE {
          const Vec<T> share = load<T>(dy + c);
          __builtin_prefetch(dy + c + 16 * L);
          if constexpr (Largest) {
            const auto tap = [&](int i)
                                 FC_LAMBDA_INLINE { return at + c + i / 2 * width + i % 2 * channels; };
            Vec<T> taps[4];
            repeat<4>(0, [&](int i) FC_LAMBDA_INLINE {
              taps[i] = in_register(load<T>(x + tap(i))), __builtin_prefetch(x + tap(i) + ahead);
            });
            const Place place = winner<Careful>(taps);
            repeat<4>(0, [&](int i) FC_LAMBDA_INLINE {
              store(dx + tap(i), same<T>(place, broadcast(i)) ? share : Vec<T>{});
              __builtin_prefetch(dx + tap(i) + ahead);
            });
            total += (taps[0] + taps[1]) + (taps[2] + taps[3]);
          } else {
            const Vec<T> mean = share / by;
            T* target = dx + at + c;
            repeat<0>(across, [&](Index) FC_LAMBDA_INLINE {
              store(target, mean), __builtin_prefetch(target + ahead), target += channels;
            });
          }
        });
      }
      for (Index i = 0; i < (Largest ? 2 : 1); ++i) fill_run(dx + i * width + covered, width - covered, T(0));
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
