// Pooling that singles out a place in each window: maxima with their indices, stochastic pooling, and
// gradients.
//
// A vector covers a stretch of an input row, and each lane works on the window that would start there. One
// permutation then picks the lanes at which windows really start, so any stride and channel count is one
// code.
#include "kernels/pool/taps.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

// A position is a pixel's number within its plane.
struct Window {
  Index taps[3], steps[3];

  // Visits the positions relative to the first, in order.
  template <class Visit>
  FC_INLINE void for_each(Visit visit) const {
    for (Index z = 0; z < taps[0]; ++z) {
      for (Index y = 0; y < taps[1]; ++y) {
        for (Index x = 0; x < taps[2]; ++x) visit(z * steps[0] + y * steps[1] + x * steps[2]);
      }
    }
  }
};

// The windows that one vector serves.
struct Chunk {
  Index input, output;  // of the first, in elements
  Index position;
  Index windows, channels;
};

template <class T>
class Selector {
  static constexpr Index L = kLanes<T>;
  using Word = Bits<T>;
  using Places = Vec<Word>;

  struct Choice {
    Vec<T> value;
    Places place;  // a position relative to the window's first
  };

 public:
  explicit Selector(const SelectArguments& arguments)
      : plan_(*arguments.plan),
        rows_(plan_.axes[1]),
        columns_(plan_.axes[2]),
        input_(reinterpret_cast<const T*>(arguments.input)),
        given_(reinterpret_cast<const T*>(arguments.given)),
        output_(reinterpret_cast<T*>(arguments.output)),
        indices_(reinterpret_cast<Index*>(arguments.indices)),
        channels_(plan_.channels),
        step_(columns_.stride * channels_),
        at_once_(max<Index>(L / step_, 1)),
        row_size_(columns_.size * channels_),
        plane_size_(plan_.axes[0].size * rows_.size * row_size_) {
    for (Index i = 0; i < L; ++i) {
      const Index pixel = i / channels_, channel = i % channels_, window = pixel / columns_.stride;
      if (pixel < at_once_) pick_.set(i, pixel * step_ + channel);
      spread_.set(i, window * channels_ + channel);
      lane_pixel_[i] = pixel, lane_channel_[i] = channel, lane_column_[i] = pixel % columns_.stride;
    }
  }

  Index bands() const { return plan_.axes[0].outputs * ceil_div(rows_.outputs, rows_.tile); }

  void run(Index task) const {
    const Index per_depth = ceil_div(rows_.outputs, rows_.tile), band = task % bands();
    Band part;
    part.first_plane = task / bands() * plan_.planes_per_task;
    part.last_plane = min(part.first_plane + plan_.planes_per_task, plan_.planes);
    part.depth = run_from(plan_.axes[0], band / per_depth, band / per_depth + 1);
    part.first_row = band % per_depth * rows_.tile;
    part.last_row = min(part.first_row + rows_.tile, rows_.outputs);
    if (plan_.selection == Selection::largest) return pool_largest(part);
    if constexpr (std::is_floating_point_v<T>) {
      if (plan_.selection == Selection::drawn || plan_.selection == Selection::expected)
        return pool_by_weight(part);
      propagate(part);
    }
  }

 private:
  struct Band {
    Index first_plane, last_plane, first_row, last_row;
    Run depth;
  };

  template <class Visit>
  FC_INLINE void for_each_chunk(const Band& band, const Run& rows, const Run& columns, const Window& window,
                                Visit visit) const {
    const Index channels = channels_, at_once = at_once_, stride = columns_.stride;
    const Index output_row = columns_.outputs * channels, row_step = rows_.stride * columns_.size;
    for (Index plane = band.first_plane; plane < band.last_plane; ++plane) {
      const Index slice = plane * plan_.axes[0].outputs + band.depth.output, input = plane * plane_size_;
      Index output = (slice * rows_.outputs + rows.output) * output_row + columns.output * channels;
      Index row = (band.depth.start * rows_.size + rows.start) * columns_.size + columns.start;
      for (Index r = 0; r < rows.count; ++r, row += row_step, output += output_row) {
        for (Index x = 0; x < columns.count; x += at_once) {
          const Index position = row + x * stride, windows = min(at_once, columns.count - x);
          Index c = 0;
          do {
            visit(window, Chunk{input + position * channels + c, output + x * channels + c, position, windows,
                                min(L, channels - c)});
          } while ((c += L) < channels);
        }
      }
    }
  }

  // If `Unroll`, 2x2 windows get code of their own.
  template <bool Unroll, class Visit>
  FC_INLINE void for_each_chunk(const Band& band, Visit visit) const {
    const Index down = rows_.dilation * columns_.size,
                deeper = plan_.axes[0].dilation * rows_.size * columns_.size;
    for (Index r = band.first_row; r < band.last_row;) {
      const Run rows = run_from(rows_, r, band.last_row);
      for (Index x = 0; x < columns_.outputs;) {
        const Run columns = run_from(columns_, x, columns_.outputs);
        if (Unroll && band.depth.taps == 1 && rows.taps == 2 && columns.taps == 2) {
          for_each_chunk(band, rows, columns, {{1, 2, 2}, {0, down, columns_.dilation}}, visit);
        } else {
          const Window window{{band.depth.taps, rows.taps, columns.taps}, {deeper, down, columns_.dilation}};
          for_each_chunk(band, rows, columns, window, visit);
        }
        x += columns.count;
      }
      r += rows.count;
    }
  }

  FC_INLINE Vec<T> tap(const Chunk& chunk, Index position) const {
    return load_first<T>(input_ + chunk.input + position * channels_,
                         (chunk.windows - 1) * step_ + chunk.channels);
  }

  FC_INLINE Vec<T> given(const Chunk& chunk) const {
    return load_first<T>(given_ + chunk.output, chunk.windows * chunk.channels);
  }

  // The first of equal values wins, and the last of several NaNs.
  FC_INLINE Choice largest(const Window& window, const Chunk& chunk) const {
    Choice best{tap(chunk, 0), Places{}};
    window.for_each([&](Index position) FC_LAMBDA_INLINE {
      if (__builtin_constant_p(position) && position == 0) return;
      const Vec<T> value = tap(chunk, position);
      best.place = value > best.value ? broadcast(Word(position)) : best.place;
      best.place = value != value ? broadcast(Word(position)) : best.place;
      best.value = max_keeping_nan(value, best.value);
    });
    return best;
  }

  FC_INLINE Places positions(const Chunk& chunk, Places places) const {
    return pick_(places) + lane_pixel_ * Word(columns_.stride) + Word(chunk.position);
  }

  FC_INLINE void write(const Chunk& chunk, const Choice& choice) const {
    const Index count = chunk.windows * chunk.channels;
    store_first(output_ + chunk.output, pick_(choice.value), count);
    if (!indices_) return;
    Word chosen[L];
    store(chosen, positions(chunk, choice.place));
    for (Index i = 0; i < count; i += kLanes<Index>) {
      store_first(indices_ + chunk.output + i, load_widened<Index, Word>(chosen + i),
                  min<Index>(count - i, kLanes<Index>));
    }
  }

  void pool_largest(const Band& band) const {
    const Selector self = *this;  // a copy, which stores cannot alias
    self.for_each_chunk<true>(band, [&](const Window& window, const Chunk& chunk)
                                        FC_LAMBDA_INLINE { self.write(chunk, self.largest(window, chunk)); });
  }

  // Weights are relative to the window's largest value, so that their sum neither overflows nor vanishes.
  void pool_by_weight(const Band& band) const {
    for_each_chunk<false>(band, [&](const Window& window, const Chunk& chunk) FC_LAMBDA_INLINE {
      const Choice best = largest(window, chunk);
      const auto ordinary = (best.value > 0) & (best.value < T(__builtin_inf()));
      const auto weight = [&](Index position) FC_LAMBDA_INLINE { return tap(chunk, position) / best.value; };
      RunningSum total, squares;
      window.for_each([&](Index position) FC_LAMBDA_INLINE {
        total.add(weight(position));
        squares.add(weight(position) * weight(position));
      });
      Choice choice = best;
      if (plan_.selection == Selection::expected) {
        choice.value = ordinary ? squares.sum / total.sum * best.value : best.value;
      } else {
        const Vec<T> drawn = spread_(given(chunk)) * total.sum;
        RunningSum passed;
        window.for_each([&](Index position) FC_LAMBDA_INLINE {
          const Vec<T> value = tap(chunk, position);
          const auto reached = ordinary & (passed.sum <= drawn) & (value > 0);
          choice.value = reached ? value : choice.value;
          choice.place = reached ? broadcast(Word(position)) : choice.place;
          passed.add(value / best.value);
        });
      }
      write(chunk, choice);
    });
  }

  // Kahan's summation.
  struct RunningSum {
    Vec<T> sum{}, excess{};
    FC_INLINE void add(Vec<T> value) {
      const Vec<T> corrected = value - excess, next = sum + corrected;
      excess = (next - sum) - corrected;
      sum = next;
    }
  };

  // A band alone writes the input rows from its first window's start to the next band's. So it also visits
  // the earlier windows that reach into those rows.
  void propagate(Band band) const {
    const auto start = [&](Index row) {
      const Index position = min(max<Index>(row * rows_.stride - rows_.before, 0), rows_.size);
      return (row == rows_.outputs ? rows_.size : position) * columns_.size;
    };
    const Index first = start(band.first_row), last = start(band.last_row);
    const bool covered = plan_.abutting && columns_.size == columns_.outputs * columns_.stride;
    const Index bare = covered ? min(band.last_row * rows_.stride * columns_.size, last) : first;
    for (Index plane = band.first_plane; plane < band.last_plane && bare < last; ++plane) {
      __builtin_memset(output_ + plane * plane_size_ + bare * channels_, 0,
                       (last - bare) * channels_ * sizeof(T));
    }
    if (plan_.selection == Selection::mean_gradient) return fill_windows<false>(band);
    if (plan_.abutting) return fill_windows<true>(band);
    band.first_row = max<Index>(band.first_row - (rows_.kernel - 1) * rows_.dilation / rows_.stride, 0);
    const Selector self = *this;
    self.for_each_chunk<false>(band, [&](const Window& window, const Chunk& chunk) FC_LAMBDA_INLINE {
      const Places chosen = self.positions(chunk, self.largest(window, chunk).place);
      T* origin = self.output_ + chunk.input - chunk.position * self.channels_;
      for (Index i = 0; i < chunk.windows * chunk.channels; ++i) {
        if (chosen[i] < first || chosen[i] >= last) continue;
        origin[chosen[i] * self.channels_ + self.lane_channel_[i]] += self.given_[chunk.output + i];
      }
    });
  }

  // Abutting windows write each element once, and so need no scattering.
  template <bool OnlyLargest>
  void fill_windows(const Band& band) const {
    const Selector self = *this;
    const T divisor = T(plan_.divisor);
    self.for_each_chunk<true>(band, [&](const Window& window, const Chunk& chunk) FC_LAMBDA_INLINE {
      Vec<T> gradient = OnlyLargest ? self.given(chunk) : self.given(chunk) / divisor;
      Places place{};
      if constexpr (OnlyLargest) place = self.largest(window, chunk).place;
      const auto fill = [&](Index position, Index lanes) FC_LAMBDA_INLINE {
        const Vec<T> share = !OnlyLargest ? gradient : place == Word(position) ? gradient : Vec<T>{};
        store_first(self.output_ + chunk.input + position * self.channels_, share, lanes);
      };
      if (self.step_ > L) {
        return window.for_each([&](Index position) FC_LAMBDA_INLINE { fill(position, chunk.channels); });
      }
      gradient = self.spread_(gradient);
      place = self.spread_(self.pick_(place)) - self.lane_column_;
      for (Index y = 0; y < window.taps[1]; ++y) fill(y * window.steps[1], chunk.windows * self.step_);
    });
  }

  const SelectPlan& plan_;
  const PoolAxis &rows_, &columns_;
  const T *const input_, *const given_;
  T* const output_;
  Index* const indices_;
  const Index channels_, step_, at_once_, row_size_, plane_size_;
  Permutation<T> pick_, spread_;  // from the lanes of the input to those of the windows, and back
  Places lane_pixel_, lane_channel_, lane_column_;
};

template <class T>
Status select_as(const SelectArguments& arguments) {
  const Selector<T> selector(arguments);
  const Index tasks = ceil_div(arguments.plan->planes, arguments.plan->planes_per_task) * selector.bands();
  return parallel_for(tasks, arguments.threads, 0, [&](Index task, Worker&) { selector.run(task); });
}

}  // namespace

Status FC_ISA::select_in_windows(const SelectArguments& arguments) {
  const DType type = DType(arguments.plan->type);
  if (type == DType::i64) return select_as<std::int64_t>(arguments);
  return type == DType::f32 ? select_as<float>(arguments) : select_as<double>(arguments);
}

}  // namespace fastconv
