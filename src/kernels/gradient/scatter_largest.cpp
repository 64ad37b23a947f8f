// The gradient of max pooling, with channels in the lanes: each window finds its largest value again, and
// adds its share there. A band alone writes its rows, so windows on its edges are visited by both neighbours.
#include "kernels/gradient/channel_maps.hpp"
#include "kernels/pool/largest.hpp"

namespace fastconv {
namespace {

// Neighbouring windows of one shape.
template <class T>
struct WindowRun {
  const T *x, *dy;
  T* dx;
  Index windows, channels, rows, columns;
  Index row_step, column_step, window_step, dy_step;
  Index ahead;
  Index first_row, last_row;  // of the taps that are written
  bool strided;
  bool adds;  // otherwise windows abut, and dx starts unwritten

  template <class Visit>
  FC_INLINE void for_each_vector(Visit visit) const {
    constexpr Index L = kLanes<T>;
    const T* shares = dy;
    for (Index left = windows, at = 0; left > 0; --left, at += window_step, shares += dy_step) {
      Index c = 0;
      for (; c + L <= channels; c += L) visit(at + c, shares + c, L);
      if (c < channels) visit(at + c, shares + c, channels - c);
    }
  }
};

// For any window and any values. Several vectors are searched together, since each comparison waits for the
// last, and the shares are then added a lane at a time.
template <class T>
class LaneScatter {
  static constexpr int kTogether = 4;

 public:
  explicit LaneScatter(const WindowRun<T>& run) : run_(run) {}

  FC_INLINE void add(Index at, const T* dy, Index lanes) {
    waiting_[count_++] = {at, lanes, dy};
    if (count_ == kTogether) flush();
  }

  FC_NOINLINE void flush() {
    if (count_ == 0) return;
    for (int i = count_; i < kTogether; ++i) waiting_[i] = waiting_[0];
    Bits<T> places[kTogether][kLanes<T>];
    search(places);
    for (int i = 0; i < count_; ++i) scatter(waiting_[i], places[i]);
    count_ = 0;
  }

 private:
  struct Vector {
    Index at, lanes;
    const T* dy;
  };

  template <class Visit>
  FC_INLINE void for_each_tap(Index first_row, Index last_row, Visit visit) const {
    for (Index y = first_row, step = run_.column_step, columns = run_.columns; y < last_row; ++y) {
      for (Index j = 0, place = y * run_.row_step; j < columns; ++j, place += step) visit(place);
    }
  }

  FC_INLINE void search(Bits<T> (*places)[kLanes<T>]) const {
    const auto tap = [&](int i, Index place) FC_LAMBDA_INLINE {
      return load_first<T>(run_.x + waiting_[i].at + place, waiting_[i].lanes);
    };
    const auto each_tap = [&](auto visit) FC_LAMBDA_INLINE { for_each_tap(0, run_.rows, visit); };
    Choice<T> best[kTogether];
    Vec<T> sum{};
    FC_UNROLL
    for (int i = 0; i < kTogether; ++i) best[i].value = tap(i, 0), best[i].place = Vec<Bits<T>>{};
    each_tap([&](Index place) FC_LAMBDA_INLINE {
      const Vec<Bits<T>> here = in_register(broadcast(Bits<T>(place)));
      Vec<T> values[kTogether];
      FC_UNROLL
      for (int i = 0; i < kTogether; ++i) best[i].offer_number(values[i] = tap(i, place), here);
      sum += (values[0] + values[1]) + (values[2] + values[3]);
    });
    FC_UNROLL
    for (int i = 0; i < kTogether; ++i) store(places[i], best[i].place);
    for (int i = 0; any_nan(sum) && i < count_; ++i)
      store(places[i], find_largest<T>(each_tap, [&](Index place) { return tap(i, place); }).place);
  }

  FC_INLINE void scatter(const Vector vector, const Bits<T>* places) const {
    T* dx = run_.dx + vector.at;
    if (!run_.adds) {
      for_each_tap(run_.first_row, run_.last_row,
                   [&](Index place) FC_LAMBDA_INLINE { store_first(dx + place, Vec<T>{}, vector.lanes); });
    }
    const Index rows = run_.last_row - run_.first_row;
    if (rows == run_.rows) {
      FC_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        if (i == vector.lanes) break;
        dx[places[i] + i] += vector.dy[i];
      }
      return;
    }
    T elsewhere = 0;
    const std::uint64_t first = run_.first_row * run_.row_step, owned = rows * run_.row_step;
    for (Index i = 0; i < vector.lanes; ++i)
      *(places[i] - first < owned ? dx + places[i] + i : &elsewhere) += vector.dy[i];
  }

  const WindowRun<T>& run_;
  Vector waiting_[kTogether];
  int count_ = 0;
};

template <class T>
FC_NOINLINE void scatter_by_lanes(const WindowRun<T>& run) {
  LaneScatter<T> lanes(run);
  run.for_each_vector([&](Index at, const T* dy, Index count) FC_LAMBDA_INLINE { lanes.add(at, dy, count); });
  lanes.flush();
}

// Small windows write all their taps, a vector at a time. One that the edge cuts short repeats its last.
template <int Side, bool Adds, class T>
FC_NOINLINE void scatter(const WindowRun<T>& given) {
  const WindowRun<T> run = given;
  Index rows[Side], columns[Side];
  for (int i = 0; i < Side; ++i)
    rows[i] = min<Index>(i, run.rows - 1) * run.row_step,
    columns[i] = min<Index>(i, run.columns - 1) * run.column_step;
  rows[0] = columns[0] = 0;
  const auto place = [&](int tap) FC_LAMBDA_INLINE { return rows[tap / Side] + columns[tap % Side]; };
  const unsigned written = (1u << run.last_row) - (1u << run.first_row);
  run.for_each_vector([&](Index at, const T* dy, Index lanes) FC_LAMBDA_INLINE {
    const auto read = [&](const T* source) FC_LAMBDA_INLINE {
      return __builtin_constant_p(lanes) ? load<T>(source) : load_first<T>(source, lanes);
    };
    const T* x = advance(run.x + at, 0);
    T* dx = advance(run.dx + at, 0);
    Vec<T> values[Side * Side], best, probe;
    FC_UNROLL
    for (int i = 0; i < Side * Side; ++i) {
      values[i] = in_register(read(x + place(i)));
      best = i ? max(values[i], best) : values[i], probe = i ? probe + values[i] : values[i];
    }
    __builtin_prefetch(dy + run.ahead / 4);
    FC_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i == 0 || run.strided)
        __builtin_prefetch(x + place(Side * Side - 1 - i / 2 * Side - i % 2) + run.ahead);
      if (!Adds) __builtin_prefetch(dx + place(i / 2 * Side + i % 2) + run.ahead);
    }
    if (__builtin_expect(any_nan(probe), false)) {
      WindowRun<T> one = given;
      one.x = x, one.dx = dx, one.dy = dy, one.windows = 1, one.channels = lanes;
      return scatter_by_lanes(one);
    }
    Vec<T> share = read(dy);
    FC_UNROLL
    for (int y = 0; y < Side; ++y) {
      Vec<T>* row = values + y * Side;
      const bool writes = written >> y & 1;
      FC_UNROLL
      for (int j = 0; j < Side; ++j) {
        const auto wins = row[j] == best;
        row[j] = wins ? share : Vec<T>{};
        share = wins ? Vec<T>{} : share;  // the first of equal values has it all
      }
      if (!writes) continue;
      FC_UNROLL
      for (int j = 0; Adds && j < Side; ++j) row[j] += read(dx + place(y * Side + j));
      FC_UNROLL
      for (int j = Side - 1; j >= 0; --j) {
        T* target = dx + place(y * Side + j);
        __builtin_constant_p(lanes) ? store(target, row[j]) : store_first(target, row[j], lanes);
      }
    }
  });
}

template <class T>
class LargestTasks {
 public:
  LargestTasks(const ChannelGradient& job, Arena& arena)
      : job_(job),
        down_(job.plan.vertical),
        across_(job.plan.horizontal),
        height_(job.x.shape[3]),
        width_(job.x.shape[4]) {
    const Index rows = !job.plan.channels_last * min(job.plan.band_rows + 2 * reach(down_), height_);
    x_ = arena.take<Vec<T>>(rows * width_), dx_ = arena.take<Vec<T>>(rows * width_);
    dy_ = arena.take<Vec<T>>(!job.plan.channels_last *
                             ((job.plan.band_rows + reach(down_)) / down_.stride + 1) * job.dy.shape[4]);
  }

  void start() {}
  void begin(const ChannelBand<T>&) {}
  void end(const ChannelBand<T>&, Index) {}

  void run(const ChannelBand<T>& band) {
    const Index first = max<Index>(first_window(down_, band.top), 0);
    const Index last = min(last_window(down_, band.bottom - 1) + 1, job_.dy.shape[3]);
    const Maps<T> dx = band.maps(job_.dx, band.top, dx_);
    const auto abuts = [](const Window& window) {
      return window.kernel == window.stride && window.dilation == 1;
    };
    const bool adds = !abuts(down_) || !abuts(across_);
    const Index covered = adds ? 0 : min(input_position(across_, job_.dy.shape[4]), width_);
    Index cleared = band.top;
    const auto clear = [&](Index rows, Index column) {  // just in time, so that the rows are still in cache
      for (; cleared < min(rows, band.bottom); ++cleared) {
        if (column < width_)
          __builtin_memset(dx.at(cleared, column), 0, (width_ - column) * dx.pixel * sizeof(T));
      }
    };
    if (first < last) {
      const Index bottom = min(input_position(down_, last - 1) + reach(down_), height_);
      const Maps<T> x = band.read(job_.x, max<Index>(input_position(down_, first), 0), bottom, x_);
      const Maps<T> dy = band.read(job_.dy, first, last, dy_);
      for (Index row = first; row < last; ++row) {
        clear(input_position(down_, row) + reach(down_), covered);
        scatter_row(band, x, dy, dx, row, adds);
      }
    }
    clear(height_, 0);
    band.write(job_.dx, dx_);
  }

 private:
  void scatter_row(const ChannelBand<T>& band, Maps<T> x, Maps<T> dy, Maps<T> dx, Index row,
                   bool adds) const {
    const Inside rows = inside({input_position(down_, row), down_.dilation, down_.kernel}, height_);
    const Index top = input_position(down_, row, rows.first);
    const Inside own = inside({top - band.top, down_.dilation, rows.count()}, band.bottom - band.top);
    WindowRun<T> run;
    run.channels = job_.plan.channels_last ? band.channels : kLanes<T>;
    run.rows = rows.count(), run.first_row = own.first, run.last_row = own.last;
    run.row_step = down_.dilation * x.row, run.column_step = across_.dilation * x.pixel;
    run.window_step = across_.stride * x.pixel, run.dy_step = dy.pixel, run.ahead = 512, run.adds = adds,
    run.strided = across_.stride > 1;
    for (Index column = 0; column < job_.dy.shape[4]; column += run.windows) {
      const Index left = input_position(across_, column), room = width_ - left - reach(across_);
      const Inside taps = inside({left, across_.dilation, across_.kernel}, width_);
      const Index start = left + taps.first * across_.dilation;
      run.windows = left >= 0 && room >= 0 ? room / across_.stride + 1 : 1;
      run.columns = taps.count();
      run.x = x.at(top, start), run.dx = dx.at(top, start), run.dy = dy.at(row, column);
      const Index side = max(run.rows, run.columns);
      if (adds) {
        side <= 3 ? scatter<3, true>(run) : scatter_by_lanes(run);
      } else {
        side <= 2 ? scatter<2, false>(run) : side == 3 ? scatter<3, false>(run) : scatter_by_lanes(run);
      }
    }
  }

  const ChannelGradient& job_;
  const Window down_, across_;
  const Index height_, width_;
  Vec<T>*x_, *dx_, *dy_;
};

}  // namespace

Status FC_ISA::scatter_to_largest(const ChannelGradient& job) {
  if (job.dy.dtype == DType::f32) return for_each_band<float, LargestTasks<float>>(job);
  return for_each_band<double, LargestTasks<double>>(job);
}

}  // namespace fastconv
