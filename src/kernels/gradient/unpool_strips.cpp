// The gradients of pooling with a stretch of a row in the lanes, for few channels side by side.
// It gathers down strips one vector wide, and permutes each cover back to its columns.
#include "kernels/gradient/unpool_search.hpp"
#include "kernels/gradient/unpool_walk_strips.hpp"

namespace fastconv {
namespace {

template <class T, bool Largest>
class StripTasks {
  static constexpr Index L = kLanes<T>;

 public:
  StripTasks(const Unpooling& job, Arena& arena)
      : job_(job),
        plan_(job.plan),
        lanes_(plan_.channels),
        width_(plan_.columns * plan_.channels),
        outputs_(plan_.output_columns * plan_.channels),
        halo_(covers(plan_.vertical) - 1),
        left_((covers(plan_.horizontal) - 1) * plan_.channels),
        pitch_(Largest ? outputs_
                       : round_up(max(cells(plan_.horizontal, plan_.columns) * plan_.channels + left_,
                                      outputs_ + L),
                                  L)),
        plane_((halo_ + plan_.band_rows) * pitch_),
        size_(round_up(left_, L) + round_up(plan_.band_planes * plane_, L) + L),
        memory_(arena.take<T>(size_)),
        columns_(arena.take<Vec<T>>(!Largest * (halo_ + plan_.band_rows))) {}

  void start() const {
    if (!Largest) __builtin_memset(memory_, 0, size_ * sizeof(T));
  }

  void run(const Band& band) const {
    const Index first = max<Index>(band.first - halo_, 0), last = min(band.last, plan_.output_rows);
    if (Largest && job_.indices) return pool(band, last);
    with_form<Largest>(plan_, [&](auto side, auto stride) {
      if constexpr (!Largest) {
        stage_means(band, first, last), gather<side, stride>(band);
      } else if constexpr (side > 0) {
        plan_.scatters ? scatter_shares(band, first, last) : walk_strips<T, side, stride>(job_, lanes_, band);
      } else {
        scatter_shares(band, first, last);
      }
    });
  }

 private:
  // Where the band's first cell would start in x or dx. Places count from there.
  Index origin(const Band& band) const {
    return (band.plane * plan_.rows + input_position(plan_.vertical, band.first)) * width_;
  }
  T* line(const Band& band, Index row) const {
    return memory_ + round_up(left_, L) + (row - band.first + halo_) * pitch_;
  }
  const T* dy(const Band& band, Index row) const {
    return reinterpret_cast<const T*>(job_.dy) + (band.plane * plan_.output_rows + row) * outputs_;
  }
  void clear(T* shares) const { __builtin_memset(shares, 0, outputs_ * sizeof(T)); }

  FC_NOINLINE void stage_means(const Band& band, Index first, Index last) const {
    if (band.last - band.first < cells(plan_.vertical, plan_.rows)) {  // or these lines are never written
      for (Index row = band.first - halo_; row < 0; ++row) clear(line(band, row));
      for (Index row = max(last, band.first - halo_); row < band.last; ++row) clear(line(band, row));
    }
    const T *down = reinterpret_cast<const T*>(job_.divisors), *across = down + plan_.row_divisors;
    const Index last_divisor = plan_.row_divisors - 1;
    const Index outputs = outputs_, whole = (outputs - 1) / L * L, pitch = pitch_, ahead = plan_.ahead / 4;
    const T* source = dy(band, first);
    for (Index plane = 0; plane < band.planes; ++plane) {
      T* target = line(band, first) + plane * plane_;
      for (Index row = first; row < last; ++row, source += outputs, target += pitch) {
        const Vec<T> rows = broadcast(down[min(row, last_divisor)]);
        const auto divide = [&](Index i, Vec<T> gradient) FC_LAMBDA_INLINE {
          __builtin_prefetch(source + i + ahead);
          store(target + i, gradient / (rows * load<T>(across + i)));
        };
        for (Index i = 0; i < whole; i += L) divide(i, load<T>(source + i));
        divide(whole, load_first<T>(source + whole, outputs - whole));
      }
    }
  }

  FC_NOINLINE void stage_winners(const Band& band, Index first, Index last, T* dx, Index size) const {
    const Window &down = plan_.vertical, &across = plan_.horizontal;
    const Index channels = plan_.channels, most = plan_.windows_per_step,
                pooled = plan_.output_rows * outputs_;
    const Loop planes{band.planes, plan_.rows * width_, pooled};
    const Index row_step = down.stride * width_;
    Loop steps{0, most * across.stride * channels, most * channels};
    Search<T> s;
    s.origin = reinterpret_cast<const T*>(job_.x) + origin(band);
    s.row_step = down.dilation * width_, s.columns = across.kernel, s.column_step = channels;
    const Index count = band.planes * max<Index>(last - first, 0) * ceil_div(plan_.output_columns, most);
    // Two short rows of windows can share a step, one in each vector.
    const bool pairs = width_ <= L && 2 * outputs_ <= L && most == plan_.output_columns;
    s.chores.plan_clearing(dx, size * sizeof(T), count);
    if (count == 0) return;
    s.chores.plan_fetching(plan_, s.origin, plan_.ahead, count);
    const Chores each_row = s.chores;
    for (Index row = first, run; row < last; row += run) {
      const Index top = input_position(down, row), below = plan_.rows - top - reach(down);
      const Inside taps = inside({top, down.dilation, down.kernel}, plan_.rows);
      run = top >= 0 && below >= 0 ? min(below / down.stride + 1, last - row) : 1, s.rows = taps.count();
      const Index together = pairs && run > 1 ? 2 : 1;
      const Loop rows{run / together, together * row_step, together * outputs_};
      run = rows.count * together, s.chores.fetches = together * each_row.fetches,
      s.chores.clears = together * each_row.clears;
      for (Index column = 0; column < plan_.output_columns; column += steps.count * most) {
        const Index windows = min(most, plan_.output_columns - column), left = input_position(across, column);
        const Index start = max<Index>(left, 0), beyond = plan_.columns - left - reach(across, most);
        const Index pixels = min(left + reach(across, windows), plan_.columns) - start;
        steps.count = left >= 0 && beyond >= 0 ? beyond / (most * across.stride) + 1 : 1;
        s.inputs = min(pixels * channels, L), s.outputs = together * windows * channels;
        s.second = together > 1 ? row_step : L;
        s.second_inputs = together > 1 ? s.inputs : pixels * channels - s.inputs;
        const Place in_second = lanes_.pixel >= int(together > 1 ? windows : L);
        s.lowest = lanes_.channel + (in_second & int(L)), s.highest = s.lowest + int((pixels - 1) * channels);
        s.starts = s.lowest +
                   ((lanes_.pixel - (in_second & int(windows))) * int(across.stride) + int(left - start)) *
                       int(channels);
        // The search itself has registers for two loops.
        const bool three = steps.count > 1 && rows.count > 1;
        s.inner = steps.count > 1 ? steps : rows, s.outer = three ? rows : planes;
        for_each_step(three ? planes : Loop{1},
                      (row - band.first) * row_step + taps.first * s.row_step + start * channels,
                      dy(band, row) + column * channels, line(band, row) + column * channels,
                      [&](Index x, const T* dy, T* staged) {
                        s.x = x, s.dy = dy, s.staged = staged;
                        search(s.rows <= s.columns ? s.columns : 0, [&](auto side, auto careful) {
                          return (s.second_inputs ? search_strips<T, 2, side, careful>
                                                  : search_strips<T, 1, side, careful>)(s);
                        });
                      });
      }
    }
  }

  // The forward pass with indices is the same search, for one channel.
  FC_NOINLINE void pool(const Band& band, Index last) const {
    if (band.first >= last) return;
    stage_winners(band, band.first, last, memory_, 0);
    const Index count = (last - band.first) * outputs_,
                start = (band.plane * plan_.output_rows + band.first) * outputs_;
    const T *const x = reinterpret_cast<const T*>(job_.x) + origin(band), *places = line(band, band.first);
    T* maxima = reinterpret_cast<T*>(job_.dx) + start;
    Index* indices = reinterpret_cast<Index*>(job_.indices) + start;
    for (Index plane = 0; plane < band.planes; ++plane, places += count, maxima += count, indices += count) {
      const Index corner = (input_position(plan_.vertical, band.first) - plane * plan_.rows) * width_;
      const auto place = [&](Index i) { return *reinterpret_cast<const int*>(places + i); };
      for (Index i = 0; i < count; ++i) indices[i] = corner + place(i);
      _Pragma("GCC unroll 4") for (Index i = 0; i < count; ++i) maxima[i] =
          read_element<T>(reinterpret_cast<const char*>(x + place(i)));
    }
  }

  void scatter_shares(const Band& band, Index first, Index last) const {
    const Index top = input_position(plan_.vertical, band.first), start = max<Index>(-top, 0) * width_;
    const Index bottom = min(input_position(plan_.vertical, band.last), plan_.rows);
    const Index end = ((band.planes - 1) * plan_.rows + bottom - top) * width_;
    T* const dx = reinterpret_cast<T*>(job_.dx) + origin(band);
    if (start >= end) return;
    stage_winners(band, first, last, dx + start, end - start);
    const Index own = min(band.first, last),
                shared = bottom < plan_.rows ? min(max(band.last - halo_, own), last) : last;
    const Index inner = (band.planes - 1) * plan_.output_rows + shared - own;
    scatter_within(dy(band, first), line(band, first), (own - first) * outputs_, dx, start, end);
    scatter(dy(band, own), line(band, own), inner * outputs_, dx, halo_ + left_ > 0,
            reinterpret_cast<const T*>(job_.x) + origin(band) + end, plan_.ahead ? 0 : end - start);
    scatter_within(dy(band, shared), line(band, shared), (last - shared) * outputs_, dx, start, end);
  }

  // A Side of 0 leaves the window to run time.
  template <int Side, int Stride>
  FC_NOINLINE void gather(const Band& band) const {
    const Window &down = plan_.vertical, &across = plan_.horizontal;
    const Index channels = plan_.channels, width = width_, pixels = L / channels;
    const Index top = input_position(down, band.first);
    const int stride = Side ? Stride : across.stride;
    const float reciprocal = 1.0f / stride;
    Strip strip;
    strip.first = max<Index>(-top, 0),
    strip.rows = min(input_position(down, band.last), plan_.rows) - top - strip.first;
    if (strip.rows <= 0) return;
    T* const dx = reinterpret_cast<T*>(job_.dx) + origin(band);
    const T* const shares = line(band, band.first - halo_);
    Fetcher fetch = Fetcher::of(plan_, dx, width, ceil_div(plan_.columns, pixels));
    const Index whole_cells = pixels / stride, extra = pixels % stride, plane_size = plan_.rows * width;
    Index cell = across.before / stride, phase = across.before % stride;
    for (Index x = 0; x < width; x += pixels * channels) {
      const Place window = PixelLanes<T>::quotient(lanes_.pixel + int(phase), reciprocal);
      strip.phases = lanes_.pixel + int(phase) - window * stride;
      strip.spread = PixelLanes<T>::taking(window * int(channels) + lanes_.channel);
      strip.count = min(L, width - x);  // the next strip writes the last lanes again
      for (Index plane = 0; plane < band.planes; ++plane) {
        const T* staged = shares + plane * plane_ + cell * channels;
        const Index at = plane * plane_size + x;
        if constexpr (Side > 0) {
          walk<Side, Stride>(strip, staged, dx + at, fetch);
        } else {
          halo_ + left_ ? walk_any<true>(strip, staged, dx + at, fetch)
                        : walk_any<false>(strip, staged, dx + at, fetch);
        }
      }
      cell += whole_cells, phase += extra;
      if (phase >= stride) phase -= stride, ++cell;
    }
  }

  struct Strip {
    Permutation<T> spread;     // from cells to their columns
    Place phases;              // each column's number in its cell
    Index count, first, rows;  // the lanes and rows that are written
  };

  // The shares of a cover, in the columns that it reads.
  FC_INLINE Vec<T> covering(const Strip& strip, const T* staged, int columns) const {
    return same<T>(strip.phases < columns, Place{}) ? Vec<T>{} : strip.spread(load<T>(staged));
  }

  // Sums wait in registers until no later window reaches their row.
  template <int Side, int Stride>
  FC_INLINE void walk(const Strip& strip, const T* staged, T* dx, Fetcher& fetch) const {
    constexpr int kCovers = ceil_div(Side, Stride);
    const Index channels = plan_.channels, width = width_, pitch = pitch_;
    Vec<T> sums[Side] = {};
    // Only the window's rows from `first` on lie in the band.
    const auto add_windows = [&](int first) FC_LAMBDA_INLINE {
      Vec<T> column;
      repeat<kCovers>(0, [&](int b) FC_LAMBDA_INLINE {
        const T* cover = staged - b * channels;
        const bool whole = (b + 1) * Stride <= Side;
        const Vec<T> share = whole ? strip.spread(load<T>(cover)) : covering(strip, cover, Side - b * Stride);
        column = b ? column + share : share;
      });
      repeat<Side>(0, [&](int i) FC_LAMBDA_INLINE {
        if (i >= first) sums[i] = i >= Side - Stride ? column : sums[i] + column;
      });
      staged += pitch;
    };
    const auto move_up = [&]() FC_LAMBDA_INLINE {
      for (int i = 0; i < Side - Stride; ++i) sums[i] = sums[i + Stride];
    };
    for (int a = kCovers - 1; a > 0; --a) add_windows(a * Stride), move_up();
    for (Index y = -strip.first; y < strip.rows; move_up()) {
      add_windows(0);
      repeat<Stride>(0, [&](int i) FC_LAMBDA_INLINE {
        if (std::uint64_t(y++) < std::uint64_t(strip.rows)) store_first(dx, sums[i], strip.count), fetch();
        dx = advance(dx + width, 0);
      });
    }
  }

  // A mean's gradient is summed along the rows, and then down the columns.
  template <bool Overlaps>
  FC_INLINE void walk_any(const Strip& strip, const T* staged, T* dx, Fetcher& fetch) const {
    const Index channels = plan_.channels, width = width_, pitch = pitch_;
    const Index height = plan_.vertical.kernel, down = plan_.vertical.stride;
    const int breadth = plan_.horizontal.kernel, across = plan_.horizontal.stride;
    Vec<T>* column = columns_;
    const auto along_row = [&]() FC_LAMBDA_INLINE {
      Vec<T> sum = covering(strip, staged, breadth);
      const T* cover = staged;
      for (int left = breadth - across; Overlaps && left > 0; left -= across)
        sum += covering(strip, cover -= channels, left);
      staged += pitch;
      return Overlaps ? *column++ = sum : sum;
    };
    for (Index a = 0; Overlaps && a < halo_; ++a) along_row();
    dx += strip.first * width;
    for (Index y = -strip.first; y < strip.rows; y += down) {
      const Vec<T> latest = along_row();
      Index i = max<Index>(-y, 0);
      const Index end = min(down, strip.rows - y);
      for (const Index covered = min(end, height); i < covered; ++i, dx += width) {
        Vec<T> sum = latest;
        const Vec<T>* earlier = column - 1;
        for (Index row = i + down; Overlaps && row < height; row += down) sum += *--earlier;
        store_first(dx, sum, strip.count), fetch();
      }
      for (; i < end; ++i, dx += width) store_first(dx, Vec<T>{}, strip.count), fetch();
    }
  }

  const Unpooling& job_;
  const UnpoolingPlan& plan_;
  const PixelLanes<T> lanes_;
  const Index width_, outputs_;  // the elements in a row of x and of dy
  const Index halo_, left_;      // the margins: lines above, and elements before each line
  const Index pitch_, plane_, size_;
  T* const memory_;
  Vec<T>* const columns_;  // of one strip: each row of windows, summed along the row
};

}  // namespace

Status FC_ISA::unpool_strips(const Unpooling& job) {
  // Narrower vectors have no quick permutation, and are never planned.
  if constexpr (kVectorBytes >= 32) return unpool<StripTasks>(job);
  __builtin_trap();
}

}  // namespace fastconv
