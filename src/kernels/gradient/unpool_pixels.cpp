// The gradients of pooling with channels in the lanes: of arrays as they lie if their channels come last, or
// else of transposed copies of a few maps. A row of windows is staged, and then a row of cells is written.
#include "kernels/gradient/unpool_search.hpp"
#include "kernels/gradient/unpool_walk_pixels.hpp"

namespace fastconv {
namespace {

template <class T, bool Largest>
class PixelTasks {
  static constexpr Index L = kLanes<T>;

 public:
  PixelTasks(const Unpooling& job, Arena& arena)
      : job_(job),
        plan_(job.plan),
        down_(plan_.vertical),
        across_(plan_.horizontal),
        transposes_(plan_.channels == 1),
        channels_(transposes_ ? L : plan_.channels),
        pixel_(round_up(channels_, L)),
        width_(plan_.columns * channels_),
        outputs_(plan_.output_columns * channels_),
        halo_(covers(down_) - 1),
        left_((covers(across_) - 1) * pixel_),
        cells_(cells(across_, plan_.columns)),
        line_(left_ + cells_ * pixel_),
        ring_(arena.take<T>(!Largest         ? line_ * (halo_ + 2)
                            : plan_.scatters ? outputs_
                                             : carried_vectors<T>(plan_, channels_) * L)),
        lines_(arena.take<T*>(halo_ + 1)) {
    const Index windows = plan_.band_rows + halo_;
    x_ = arena.take<T>(transposes_ * Largest * min(reach(down_, windows), plan_.rows) * width_);
    dy_ = arena.take<T>(transposes_ * windows * outputs_);
    dx_ = arena.take<T>(transposes_ * min(plan_.band_rows * down_.stride, plan_.rows) * width_);
  }

  void start() const {
    if (Largest) return;
    __builtin_memset(ring_, 0, (halo_ + 1) * line_ * sizeof(T));
    for (Index a = 0; a <= halo_; ++a) lines_[a] = ring_ + a * line_ + left_;
  }

  void run(const Band& band) const {
    if (!transposes_) {
      for (Index plane = band.plane; plane < band.plane + band.planes; ++plane) {
        const Index start = plane * plan_.rows * width_;
        unpool_rows(band, Largest ? reinterpret_cast<const T*>(job_.x) + start : nullptr,
                    reinterpret_cast<const T*>(job_.dy) + plane * plan_.output_rows * outputs_,
                    reinterpret_cast<T*>(job_.dx) + start);
      }
      return;
    }
    const auto input_row = [&](Index row) { return min(max<Index>(row - down_.before, 0), plan_.rows); };
    const Index first = max<Index>(band.first - halo_, 0), last = min(band.last, plan_.output_rows);
    const Index read = input_row(first * down_.stride), top = input_row(band.first * down_.stride);
    const Index bottom = input_row(band.last * down_.stride), map = plan_.rows * plan_.columns * sizeof(T);
    const Index ahead = bottom - top == plan_.rows ? L * map : (bottom - top) * plan_.columns * sizeof(T);
    const auto at = [&](Index row) { return band.plane * map + row * plan_.columns * sizeof(T); };
    if (first < last) {
      const Index line = plan_.output_columns * sizeof(T), pooled = plan_.output_rows * line;
      interleave<T>(job_.dy + band.plane * pooled + first * line, pooled, band.planes,
                    (last - first) * plan_.output_columns, {reinterpret_cast<Vec<T>*>(dy_)},
                    2 * kVectorBytes);
      if (Largest) {
        interleave<T>(job_.x + at(read), map, band.planes,
                      (input_row(reach(down_, last)) - read) * plan_.columns, {reinterpret_cast<Vec<T>*>(x_)},
                      ahead);
      }
    }
    unpool_rows(band, x_ - read * width_, dy_ - first * outputs_, dx_ - top * width_);
    deinterleave<T>(reinterpret_cast<Vec<T>*>(dx_), (bottom - top) * plan_.columns, band.planes,
                    job_.dx + at(top), map, sizeof(T), ahead);
  }

 private:
  // Each array is given by where its row 0 would be.
  void unpool_rows(const Band& band, const T* x, const T* dy, T* dx) const {
    with_form<Largest>(plan_, [&](auto side, auto stride) {
      if constexpr (!Largest) {
        channels_ < L ? share_means<side, stride, true>(band, dy, dx)
                      : share_means<side, stride, false>(band, dy, dx);
      } else if constexpr (side > 0) {
        if (plan_.scatters) return scatter_shares(band, x, dy, dx);
        (channels_ < L ? walk_pixels<T, side, stride, true>
                       : walk_pixels<T, side, stride, false>)(plan_, band, channels_, x, dy, dx, ring_);
      } else {
        scatter_shares(band, x, dy, dx);
      }
    });
  }

  template <int Side, int Stride, bool Narrow>
  FC_NOINLINE void share_means(const Band& band, const T* dy, T* dx) const {
    for (Index row = band.first - halo_; row < band.last; ++row) {
      T* line = lines_[halo_];
      for (Index a = 0; a <= halo_; ++a) line = std::exchange(lines_[a], line);
      if (row < 0 || row >= plan_.output_rows) {
        __builtin_memset(line, 0, plan_.output_columns * pixel_ * sizeof(T));
      } else {
        stage_means<Narrow>(row, dy + row * outputs_);
      }
      if (row >= band.first) gather<Side, Stride, Narrow>(input_position(down_, row), dx);
    }
  }

  void scatter_shares(const Band& band, const T* x, const T* dy, T* dx) const {
    const Index top = max<Index>(input_position(down_, band.first), 0);
    const Index bottom = min(input_position(down_, band.last), plan_.rows);
    Index cleared = top;
    if (top >= bottom) return;
    for (Index row = max<Index>(band.first - halo_, 0); row < min(band.last, plan_.output_rows); ++row) {
      const Index start = input_position(down_, row), end = min(start + reach(down_), plan_.rows);
      const Index fresh = max<Index>(min(end, bottom) - cleared, 0);  // just in time, to be still in cache
      stage_winners(row, x, dy, dx + cleared * width_, fresh * width_);
      cleared += fresh;
      if (max<Index>(start, 0) >= top && end <= bottom) {
        scatter(dy + row * outputs_, ring_, outputs_, dx, halo_ + left_ > 0);
      } else {
        scatter_within(dy + row * outputs_, ring_, outputs_, dx, top * width_, bottom * width_);
      }
    }
    __builtin_memset(dx + cleared * width_, 0, (bottom - cleared) * width_ * sizeof(T));
  }

  template <bool Narrow>
  FC_INLINE void stage_means(Index row, const T* dy) const {
    const PixelVectors<T, Narrow> vectors{channels_};
    const T *divisors = reinterpret_cast<const T*>(job_.divisors),
            down = divisors[min(row, plan_.row_divisors - 1)];
    const T *across = divisors + plan_.row_divisors, *const end = across + plan_.output_columns;
    for (T* staged = lines_[0]; across < end; ++across, dy += vectors.channels) {
      const Vec<T> divisor = broadcast(down * *across);
      vectors.for_each([&](Index c) FC_LAMBDA_INLINE {
        __builtin_prefetch(dy + c + 32 * L);
        store(staged, vectors.read(dy + c) / divisor), staged += L;
      });
    }
  }

  FC_INLINE void stage_winners(Index row, const T* x, const T* dy, T* dx, Index size) const {
    const Inside rows = inside({input_position(down_, row), down_.dilation, down_.kernel}, plan_.rows);
    Search<T> s;
    s.origin = x, s.inputs = channels_;
    s.inner = {0, across_.stride * channels_, channels_};
    s.rows = rows.count(), s.row_step = down_.dilation * width_, s.column_step = across_.dilation * channels_;
    const Index steps = plan_.output_columns * pixel_ / L, top = input_position(down_, row, rows.first);
    s.chores.plan_fetching(plan_, x + (input_position(down_, row) + reach(down_)) * width_ - plan_.ahead,
                           min(down_.stride, plan_.rows) * width_, steps);
    s.chores.plan_clearing(dx, size * sizeof(T), steps);
    for (Index column = 0; column < plan_.output_columns; column += s.inner.count) {
      const Index left = input_position(across_, column), beyond = plan_.columns - left - reach(across_);
      const Inside taps = inside({left, across_.dilation, across_.kernel}, plan_.columns);
      s.inner.count = left >= 0 && beyond >= 0 ? beyond / across_.stride + 1 : 1, s.columns = taps.count();
      s.x = top * width_ + input_position(across_, column, taps.first) * channels_;
      s.dy = dy + row * outputs_ + column * channels_, s.staged = ring_ + column * channels_;
      search(s.rows == s.columns || s.columns > 3 ? s.columns : 0, [&](auto side, auto careful) {
        return (channels_ < L ? search_pixels<T, true, side, careful>
                              : search_pixels<T, false, side, careful>)(s);
      });
    }
  }

  // Calls visit(first cell, end, columns) for runs of cells that the edges cut in the same way.
  template <class Visit>
  FC_INLINE void for_each_run(Index across, Visit visit) const {
    for (Index cell = across_.before / across, end; cell < cells_; cell = end) {
      const Inside columns = inside({input_position(across_, cell), 1, across}, plan_.columns);
      end = columns.count() == across ? (plan_.columns + across_.before) / across : cell + 1;
      visit(cell, end, columns);
    }
  }

  // With a Side of 0 the window is left to run time.
  template <int Side, int Stride, bool Narrow>
  FC_NOINLINE void gather(Index top, T* dx) const {
    constexpr int N = Side ? ceil_div(Side, max(Stride, 1)) : 1;
    const PixelVectors<T, Narrow> vectors{channels_};
    const Index down = Side ? Stride : down_.stride, across = Side ? Stride : across_.stride;
    const Index width = width_, back = pixel_;
    const Inside rows = inside({top, 1, down}, plan_.rows);
    if (rows.count() == 0) return;
    if constexpr (!Side) return gather_any<Narrow>(rows, dx + (top + rows.first) * width);
    const T* lines[N];
    repeat<N>(0, [&](int a) FC_LAMBDA_INLINE { lines[a] = lines_[a]; });
    Fetcher fetch =
        Fetcher::of(plan_, dx + (top + rows.last) * width - plan_.ahead, vectors.channels, back / L);
    // The side is the cell's if it is whole and known, or else 0.
    const auto write_cell = [&](auto side, Index cell, Inside rows, Inside columns) FC_LAMBDA_INLINE {
      const Index corner =
          (top + rows.first) * width + (input_position(across_, cell) + columns.first) * vectors.channels;
      Index at = cell * back;
      vectors.for_each([&](Index c) FC_LAMBDA_INLINE {
        Vec<T> shares[N * N];
        repeat<N * N>(0,
                      [&](int n) FC_LAMBDA_INLINE { shares[n] = load<T>(lines[n / N] + at - n % N * back); });
        T* row = advance(dx + corner + c, 0);
        repeat<side>(rows.count(), [&](Index i) FC_LAMBDA_INLINE {
          T* target = row;
          repeat<side>(columns.count(), [&](Index j) FC_LAMBDA_INLINE {
            Vec<T> sum{}, part{};  // each row of covers has a sum of its own, to keep the chains short
            repeat<N * N>(0, [&](int n) FC_LAMBDA_INLINE {
              const Index y = rows.first + i + n / N * down, x = columns.first + j + n % N * across;
              if (y >= Side) return;
              if (n % N == 0 || x < Side) part = n % N ? part + shares[n] : shares[n];
              if (n % N == N - 1) sum = n < N ? part : sum + part;
            });
            vectors.write(target, sum), fetch();
            target += vectors.channels;
          });
          row += width;
        });
        at += L;
      });
    };
    for_each_run(across, [&](Index cell, Index end, Inside columns) FC_LAMBDA_INLINE {
      if (Side && rows.count() == Stride && columns.count() == Stride) {
        for (; cell < end; ++cell) write_cell(Known<Stride>(), cell, {0, Stride}, {0, Stride});
      } else {
        for (; cell < end; ++cell) write_cell(Known<0>(), cell, rows, columns);
      }
    });
  }

  // A mean's gradient is summed down the columns, and then along the row.
  template <bool Narrow>
  FC_INLINE void gather_any(Inside rows, T* dx) const {
    const PixelVectors<T, Narrow> vectors{channels_};
    const Index back = pixel_, across = across_.stride, breadth = across_.kernel, size = line_;
    T* const summed = ring_ + (halo_ + 1) * size + left_;
    Index held = 1;  // how many lines `line` is the sum of
    const T* line = lines_[0];
    for (Index i = rows.first; i < rows.last; ++i, dx += width_) {
      const Index lines = ceil_div(max<Index>(down_.kernel - i, 0), down_.stride);
      if (lines == 0) {
        __builtin_memset(dx, 0, width_ * sizeof(T));
        continue;
      }
      if (std::exchange(held, lines) != lines) {
        line = lines_[0];
        for (Index a = 1; a < lines; line = summed, a += 2) {
          const T *next = lines_[a], *const after = a + 1 < lines ? lines_[a + 1] : nullptr;
          for (Index e = -left_, end = size + e; e < end; e += L)
            store(summed + e,
                  load<T>(line + e) + (after ? load<T>(next + e) + load<T>(after + e) : load<T>(next + e)));
        }
      }
      T* target = dx;
      for_each_run(across, [&](Index cell, Index end, Inside columns) FC_LAMBDA_INLINE {
        for (const T* shares = line + cell * back; cell < end; ++cell, shares += back) {
          for (Index j = columns.first; j < columns.last; ++j, target += vectors.channels) {
            const T* own = shares;
            if (j >= breadth) {
              vectors.for_each([&](Index c) FC_LAMBDA_INLINE { vectors.write(target + c, Vec<T>{}); });
            } else if (j + across >= breadth) {
              vectors.for_each([&](Index c)
                                   FC_LAMBDA_INLINE { vectors.write(target + c, load<T>(own)), own += L; });
            } else {
              vectors.for_each([&](Index c) FC_LAMBDA_INLINE {
                const T* cover = own - back;
                Vec<T> sum = load<T>(own) + load<T>(cover);
                for (Index x = j + 2 * across; x < breadth; x += across) sum += load<T>(cover -= back);
                vectors.write(target + c, sum), own += L;
              });
            }
          }
        }
      });
    }
  }

  const Unpooling& job_;
  const UnpoolingPlan& plan_;
  const Window &down_, &across_;
  const bool transposes_;
  const Index channels_, pixel_;  // the elements of a pixel, and of a staged one
  const Index width_, outputs_;   // of a row of x and of dy
  const Index halo_, left_;       // the margins: lines above, and elements before each line
  const Index cells_;
  const Index line_;  // the length of a line of shares
  T* const ring_;     // lines of shares, a line of places, or what a walk carries
  T** const lines_;   // the staged rows of windows, from the latest back
  T *x_, *dy_, *dx_;  // transposed copies
};

}  // namespace

Status FC_ISA::unpool_pixels(const Unpooling& job) { return unpool<PixelTasks>(job); }

}  // namespace fastconv
