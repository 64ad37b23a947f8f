// Pooling that singles out a place in each window: maxima with their indices, stochastic pooling, and
// gradients.
#include "kernels/math/reducers.hpp"
#include "kernels/pool/along.hpp"
#include "kernels/pool/largest.hpp"
#include "kernels/pool/sweep.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

template <class V>
struct RunningSum {
  V sum{}, excess{};
  FC_INLINE void add(V value) { add_compensated(sum, excess, value); }
};

template <class T>
class Selector {
  static constexpr Index L = kLanes<T>;
  using Word = Bits<T>;
  using Places = Vec<Word>;

  using Choice = fastconv::Choice<T>;  // a place is a position relative to the window's first

 public:
  explicit Selector(const SelectArguments& arguments)
      : plan_(*arguments.plan),
        sweep_(plan_, L),
        input_(reinterpret_cast<const T*>(arguments.input)),
        given_(reinterpret_cast<const T*>(arguments.given)),
        output_(reinterpret_cast<T*>(arguments.output)),
        indices_(reinterpret_cast<Index*>(arguments.indices)),
        step_(sweep_.stride * sweep_.channels),
        ahead_(plan_.ahead),
        wide_(sweep_.channels == 1 && sweep_.at_once <= 2 && plan_.axes[2].kernel > 4 &&
              plan_.axes[2].dilation == 1),
        pick_(Permutation<T>::of_pixels(sweep_.at_once, sweep_.stride, min(sweep_.channels, L))) {
    for (Index i = 0; i < L; ++i) {
      const Index pixel = i / sweep_.channels, channel = i % sweep_.channels;
      spread_.set(i, pixel / sweep_.stride * sweep_.channels + channel);
      lane_start_[i] = pixel < sweep_.at_once ? pixel * sweep_.stride : 0;
      lane_channel_[i] = channel;
    }
  }

  void run(const Band& band) const {
    if (plan_.selection == Selection::largest) {
      return sweep_.for_each_strip(band, wide_, [&](const Strip& strip) { pool_largest(strip); });
    }
    if constexpr (std::is_floating_point_v<T>) {
      if (plan_.selection != Selection::drawn && plan_.selection != Selection::expected)
        return propagate(band);
      sweep_.for_each_strip(band, false, [&](const Strip& strip) { pool_by_weight(strip); });
    }
  }

 private:
  FC_INLINE Vec<T> tap(const Chunk& chunk, Index position) const {
    return load_first<T>(input_ + chunk.input + position * sweep_.channels,
                         (chunk.windows - 1) * step_ + chunk.channels);
  }

  FC_INLINE Vec<T> given(const Chunk& chunk) const {
    return load_first<T>(given_ + chunk.output, chunk.windows * chunk.channels);
  }

  FC_INLINE void fetch(const T* array, const Footprint& window, const Chunk& chunk) const {
    if (!ahead_) return;
    if (given_) __builtin_prefetch(given_ + chunk.output + ahead_ / 4);
    window.for_each_row([&](Index row) FC_LAMBDA_INLINE {
      const T* later = array + chunk.input + row * sweep_.channels + ahead_;
      __builtin_prefetch(later);
      if (step_ > L) __builtin_prefetch(later + sweep_.channels);
    });
  }

  FC_INLINE Choice largest(const Footprint& window, const Chunk& chunk) const {
    fetch(input_, window, chunk);
    return find_largest<T>([&](auto visit) FC_LAMBDA_INLINE { window.for_each(visit); },
                           [&](Index position) FC_LAMBDA_INLINE { return tap(chunk, position); });
  }

  // For windows so wide that few start within a vector: the lanes share one window instead.
  FC_INLINE Choice largest_of_wide(const Footprint& window, const Chunk& chunk) const {
    const Places lanes = lane_numbers<Word>();
    Choice best{Max<T>::identity(), Places{}};
    window.for_each_row([&](Index row) FC_LAMBDA_INLINE {
      const T* values = input_ + chunk.input + row;
      Index x = 0;
      for (; x + L < window.taps[2]; x += L) best.offer(load_run<T>(values + x), lanes + Word(row + x));
      const Index rest = window.taps[2] - x;
      __builtin_prefetch(values + x + ahead_);
      best.offer(lanes < Word(rest) ? load_first<T>(values + x, rest) : Max<T>::identity(),
                 lanes + Word(row + x));
    });
    const Vec<T> value = across_lanes<Max<T>>(best.value);
    const Places earliest = best.value == value ? -1 - best.place : Max<Word>::identity();
    const Places rank = across_lanes<Max<Word>>(best.value != best.value ? best.place : earliest);
    const Word place = rank[0] < 0 ? -1 - rank[0] : rank[0];
    return {broadcast(input_[chunk.input + place]), broadcast(place)};
  }

  // Calls visit(self, chunk, choice). `self` is a copy of this, which stores cannot alias.
  template <class Visit>
  FC_INLINE void for_each_largest(const Strip& strip, Visit visit) const {
    const Selector self = *this;
    if (wide_) {
      return self.sweep_.template for_each_chunk<0>(
          strip, [&](const Footprint& window, const Chunk& chunk)
                     FC_LAMBDA_INLINE { visit(self, chunk, self.largest_of_wide(window, chunk)); });
    }
    self.sweep_.template for_each_chunk<3>(
        strip, [&](const Footprint& window, const Chunk& chunk)
                   FC_LAMBDA_INLINE { visit(self, chunk, self.largest(window, chunk)); });
  }

  FC_INLINE Places positions(const Chunk& chunk, Places places) const {
    return pick_(places) + lane_start_ + Word(chunk.position);
  }

  FC_INLINE void write(const Chunk& chunk, const Choice& choice) const {
    constexpr Index kHalf = kLanes<Index>;
    const Index count = chunk.windows * chunk.channels;
    store_first(output_ + chunk.output, pick_(choice.value), count);
    if (!indices_) return;
    Word chosen[L];
    store(chosen, positions(chunk, choice.place));
    Index* indices = indices_ + chunk.output;
    if (ahead_) __builtin_prefetch(indices + ahead_ / 4, 1);
    store_first(indices, load_widened<Index, Word>(chosen), min(count, kHalf));
    if (L > kHalf && count > kHalf)
      store_first(indices + kHalf, load_widened<Index, Word>(chosen + L - kHalf), count - kHalf);
  }

  FC_NOINLINE void pool_largest(const Strip& strip) const {
    for_each_largest(strip, [](const Selector& self, const Chunk& chunk, const Choice& choice)
                                FC_LAMBDA_INLINE { self.write(chunk, choice); });
  }

  // Weights are scaled by the window's largest value, so that their sums neither overflow nor vanish.
  FC_NOINLINE void pool_by_weight(const Strip& strip) const {
    constexpr T kSmallest = sizeof(T) == 4 ? __FLT_MIN__ : __DBL_MIN__;
    const Selector self = *this;
    const bool draws = plan_.selection == Selection::drawn;
    self.sweep_.template for_each_chunk<2>(
        strip, [&](const Footprint& window, const Chunk& chunk) FC_LAMBDA_INLINE {
          Choice choice = self.largest(window, chunk);
          const auto ordinary = (choice.value > 0) & (choice.value < T(__builtin_inf()));
          const Vec<T> unit = min(max(choice.value, broadcast(kSmallest)), broadcast(1 / kSmallest)),
                       scale = 1 / unit;
          RunningSum<Vec<T>> total, passed;
          window.for_each([&](Index position) FC_LAMBDA_INLINE {
            const Vec<T> weight = self.tap(chunk, position) * scale;
            total.add(weight);
            if (!draws) passed.add(weight * weight);
          });
          if (draws) {
            const Vec<T> drawn = self.spread_(self.given(chunk)) * total.sum;
            window.for_each([&](Index position) FC_LAMBDA_INLINE {
              const Vec<T> value = self.tap(chunk, position);
              const auto reached = ordinary & (passed.sum <= drawn) & (value > 0);
              choice.value = reached ? value : choice.value;
              choice.place = reached ? broadcast(Word(position)) : choice.place;
              passed.add(value * scale);
            });
          } else {
            choice.value = ordinary ? min(passed.sum / total.sum * unit, choice.value) : choice.value;
          }
          self.write(chunk, choice);
        });
  }

  // A band alone writes the input rows from its first window's start to the next band's. So it also visits
  // the earlier windows that reach into those rows.
  void propagate(Band band) const {
    const PoolAxis &rows = plan_.axes[1], &columns = plan_.axes[2];
    const Index row_size = columns.size * sweep_.channels, next = band.first_row + band.rows;
    const auto start = [&](Index row) {
      return min(max<Index>(row * rows.stride - rows.before, 0), rows.size) * row_size;
    };
    const Index first = start(band.first_row),
                last = next == rows.outputs ? rows.size * row_size : start(next);
    const bool mean = plan_.selection == Selection::mean_gradient;
    const Index bare = mean && columns.size == columns.outputs * columns.stride ? start(next) : first;
    for (Index plane = band.first_plane; plane < band.first_plane + band.planes && bare < last; ++plane) {
      __builtin_memset(output_ + plane * rows.size * row_size + bare, 0, (last - bare) * sizeof(T));
    }
    if (!mean) {
      band.first_row = max<Index>(band.first_row - (reach(rows, 1) - 1) / rows.stride, 0);
      band.rows = next - band.first_row;
    }
    sweep_.for_each_strip(band, wide_ && !mean, [&](const Strip& strip) {
      mean ? fill_windows(strip) : scatter(strip, first, last);
    });
  }

  // Adds to those of the chosen elements that lie in [first, last) of their planes.
  FC_NOINLINE void scatter(const Strip& strip, Index first, Index last) const {
    const Index channel = (strip.first.input - strip.first.position * sweep_.channels) % sweep_.channels;
    const Places lanes = lane_channel_ + Word(channel - first);
    for_each_largest(
        strip, [&](const Selector& self, const Chunk& chunk, const Choice& choice) FC_LAMBDA_INLINE {
          std::make_unsigned_t<Word> chosen[L];
          store(chosen, self.positions(chunk, choice.place) * Word(self.sweep_.channels) + lanes);
          T* origin = self.output_ + chunk.input - chunk.position * self.sweep_.channels - channel + first;
          const T* gradients = self.given_ + chunk.output;
          __builtin_prefetch(gradients + self.ahead_ / 4);
          _Pragma("GCC unroll 1") for (Index i = 0; i < chunk.windows * chunk.channels; ++i) {
            if (chosen[i] < std::uint64_t(last - first)) origin[chosen[i]] += gradients[i];
          }
        });
  }

  // For means whose windows abut.
  FC_NOINLINE void fill_windows(const Strip& strip) const {
    const Selector self = *this;
    const T divisor = T(plan_.divisor);
    self.sweep_.template for_each_chunk<0>(
        strip, [&](const Footprint& window, const Chunk& chunk) FC_LAMBDA_INLINE {
          const Vec<T> share = self.given(chunk) / divisor;
          const auto at = [&](Index position) FC_LAMBDA_INLINE {
            return self.output_ + chunk.input + position * self.sweep_.channels;
          };
          self.fetch(self.output_, window, chunk);
          if (self.step_ <= L) {
            window.for_each_row([&](Index row) FC_LAMBDA_INLINE {
              store_first(at(row), self.spread_(share), chunk.windows * self.step_);
            });
          } else if (self.sweep_.channels == 1) {
            window.for_each_row([&](Index row) FC_LAMBDA_INLINE { fill_run(at(row), self.step_, share[0]); });
          } else {
            window.for_each([&](Index position)
                                FC_LAMBDA_INLINE { store_first(at(position), share, chunk.channels); });
          }
        });
  }

  const SelectPlan& plan_;
  const Sweep sweep_;
  const T *const input_, *const given_;
  T* const output_;
  Index* const indices_;
  const Index step_, ahead_;  // in elements: from window to window, and to what is fetched for later
  const bool wide_;
  Permutation<T> pick_, spread_;  // from the lanes of the input to those of the windows, and back
  Places lane_start_, lane_channel_;
};

template <class T>
Status select_as(const SelectArguments& arguments) {
  const SelectPlan& plan = *arguments.plan;
  const Selector<T> selector(arguments);
  const Index bands = ceil_div(plan.planes, plan.planes_per_band) * bands_per_plane(plan);
  constexpr Index kBands = 8;  // in a task
  return parallel_for(ceil_div(bands, kBands), arguments.threads, 0, [&](Index task, Worker&) {
    for (Index band = task * kBands; band < min(bands, (task + 1) * kBands); ++band)
      selector.run(band_of(plan, band));
  });
}

}  // namespace

Status FC_ISA::select_in_windows(const SelectArguments& arguments) {
  const DType type = arguments.plan->type;
  if (type == DType::i64) return select_as<std::int64_t>(arguments);
  return type == DType::f32 ? select_as<float>(arguments) : select_as<double>(arguments);
}

}  // namespace fastconv
