// The gradient of means on maps so small that all their shares fit in two vectors, with channels first. Rows
// that short would leave most lanes empty, so each vector of a map is a sum of permutations of the shares.
#include "kernels/gradient/unpool.hpp"

namespace fastconv {
namespace {

template <class T>
class MapTasks {
  static constexpr Index L = kLanes<T>;

 public:
  MapTasks(const Unpooling& job, Arena& arena)
      : job_(job),
        plan_(job.plan),
        size_(plan_.rows * plan_.columns),
        outputs_(plan_.output_rows * plan_.output_columns),
        together_(plan_.windows_per_step / outputs_),
        covers_(covers(plan_.vertical) * covers(plan_.horizontal)),
        spreads_(arena.take<Permutation<T>>(ceil_div(together_ * size_, L) * covers_)),
        divisors_(arena.take<T>(2 * L)) {}

  void start() const {
    const T *down = reinterpret_cast<const T*>(job_.divisors), *across = down + plan_.row_divisors;
    for (Index i = 0, y = 0, x = 0; i < 2 * L; ++i) {
      divisors_[i] = down[y] * across[x];
      if (++x == plan_.output_columns) x = 0, y = y + 1 < plan_.output_rows ? y + 1 : 0;
    }
    Permutation<T>* spread = spreads_;
    for (Index at = 0; at < together_ * size_; at += L) {
      const PixelLanes<T> maps(size_, at);
      const Place y = PixelLanes<T>::quotient(maps.channel, 1.0f / plan_.columns),
                  x = maps.channel - y * int(plan_.columns);
      for (Index a = 0; a < covers(plan_.vertical); ++a) {
        const Place row = cover(plan_.vertical, plan_.output_rows, y, a);
        for (Index b = 0; b < covers(plan_.horizontal); ++b) {
          const Place column = cover(plan_.horizontal, plan_.output_columns, x, b);
          const Place lane = maps.pixel * int(outputs_) + row * int(plan_.output_columns) + column;
          *spread++ = PixelLanes<T>::taking((row | column) < 0 ? broadcast(int(2 * L - 1)) : lane);
        }
      }
    }
  }

  void run(const Band& band) const {
    covers_ == 1   ? unpool<1>(band)
    : covers_ == 4 ? unpool<4>(band)
    : covers_ == 9 ? unpool<9>(band)
                   : unpool<0>(band);
  }

 private:
  // The window `back` before the last to start at or before a position, or a negative number if it misses
  // that.
  static Place cover(const Window& window, Index outputs, Place position, Index back) {
    const Place padded = position + int(window.before);
    const Place number = PixelLanes<T>::quotient(padded, 1.0f / window.stride) - int(back);
    const Place tap = padded - number * int(window.stride);
    return ((number < int(outputs)) & (tap < int(window.kernel))) ? number : broadcast(-1);
  }

  // The last lane of the shares is never loaded, and so is zero.
  template <int Covers>
  FC_NOINLINE void unpool(const Band& band) const {
    const Index size = size_, outputs = outputs_, count = Covers ? Covers : covers_, together = together_;
    const Permutation<T>* const spreads = spreads_;
    const Vec<T> by[] = {load<T>(divisors_), load<T>(divisors_ + L)};
    const T* dy = reinterpret_cast<const T*>(job_.dy) + band.plane * outputs;
    T* dx = reinterpret_cast<T*>(job_.dx) + band.plane * size;
    const auto unpool_maps = [&](Index maps, Index steps) FC_LAMBDA_INLINE {
      const Index shares = maps * outputs, whole = (maps * size - 1) / L * L, rest = maps * size - whole;
      for (; steps > 0; --steps, dy += shares, dx += whole + rest) {
        const Vec<T> first = load_first<T>(dy, min(shares, L)) / by[0];
        const Vec<T> second = shares > L ? load_first<T>(dy + L, shares - L) / by[1] : Vec<T>{};
        const Permutation<T>* spread = spreads;
        const auto next = [&]() FC_LAMBDA_INLINE {
          Vec<T> sum{};
          repeat<Covers>(count, [&](Index) FC_LAMBDA_INLINE { sum += (*spread++)(first, second); });
          return sum;
        };
        for (Index at = 0; at < whole; at += L) store(dx + at, next()), __builtin_prefetch(dx + at + 32 * L);
        store_first(dx + whole, next(), rest);
      }
    };
    unpool_maps(together, band.planes / together);
    if (band.planes % together) unpool_maps(band.planes % together, 1);
  }

  const Unpooling& job_;
  const UnpoolingPlan& plan_;
  const Index size_, outputs_, together_, covers_;  // the third is how many maps a step takes
  Permutation<T>* const spreads_;                   // [vector of dx][cover]
  T* const divisors_;
};

}  // namespace

Status FC_ISA::unpool_maps(const Unpooling& job) {
  return job.plan.type == DType::f32 ? for_each_band<MapTasks<float>>(job)
                                     : for_each_band<MapTasks<double>>(job);
}

}  // namespace fastconv
