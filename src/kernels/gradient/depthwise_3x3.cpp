// The gradients of 3x3 depthwise convolution, whose weights and their gradients all fit in the registers.
//
// It walks along one axis of the arrays as they lie, and copies nothing. With channels last they are the
// lanes, and it walks along a row. With channels first a stretch of a row is, and it walks down the map.
#include "kernels/gradient/channel_maps.hpp"
#include "kernels/math/reducers.hpp"

namespace fastconv {
namespace {

constexpr Index kSummed = 64;  // steps whose sums stay in registers

// One line of x and dx, and the few of dy that read it, each through one tap across the walk.
template <class T>
struct Walk {
  const T *x, *dy;
  T* dx;  // may be null
  Index size, outputs, before;
  Index step, dy_step, dy_across;
  const Vec<T>* weights;  // [tap across][tap along]
  Vec<T>* sums;           // the same, with a fourth along for the sum of dy
  // What follows is fetched in order, which processors do not foresee for such strides.
  const T *later_x, *later_dy;
  Index fetch_step, dy_fetch_step;
  Index lanes, first_output, output_columns;  // with channels first: of x, and where each line of dy starts
  Permutation<T> spread;                      // at stride 2, from windows to their columns
};

template <class T, int Stride, int Lines, bool ChannelsLast>
FC_NOINLINE void walk(Walk<T>& given) {
  using Position = std::make_unsigned_t<Bits<T>>;
  constexpr int kKept = 3 - Stride;
  const auto mask = [&](int line) FC_LAMBDA_INLINE {
    return LaneMask<T>(lane_numbers<Position>() + Position(given.first_output - line),
                       broadcast(Position(given.output_columns)));
  };
  const LaneMask<T> inside[] = {mask(0), mask(1), mask(2)};
  const Permutation<T> spread = given.spread;
  const Index step = given.step, lanes = given.lanes, across = ChannelsLast ? given.dy_across : 1;
  const std::uint64_t size = given.size, written = given.dx ? size : 0;
  const Index to_dx =
      given.dx ? reinterpret_cast<const char*>(given.dx) - reinterpret_cast<const char*>(given.x) : 0;
  const auto in_dx = [&](const T* x) FC_LAMBDA_INLINE { return (char*)x + to_dx; };
  const T *x = given.x - given.before * step, *dy = given.dy, *later_x = given.later_x,
          *later_dy = given.later_dy;
  std::uint64_t position = -given.before;
  const auto read = [&](int i) FC_LAMBDA_INLINE {
    if (position + i >= size) return Vec<T>{};
    return ChannelsLast ? load<T>(x + i * step) : load_first<T>(x + i * step, lanes);
  };
  const auto write = [&](Vec<T> value) FC_LAMBDA_INLINE {
    if (position++ < written) ChannelsLast ? store(in_dx(x), value) : store_first(in_dx(x), value, lanes);
    x = advance(x + step, 0);
  };

  Vec<T> weights[Lines][3], values[3], dx[3] = {};
  FC_UNROLL
  for (int i = 0; i < 3 * Lines; ++i) weights[i / 3][i % 3] = given.weights[i / 3 * 3 * Stride + i % 3];
  for (int i = 0; i < kKept; ++i) values[i] = read(i);
  for (Index left = given.outputs; left > 0; left -= kSummed) {
    Vec<T> sums[Lines][4] = {};
    for (Index steps = min(left, kSummed); steps > 0; --steps, dy = advance(dy + given.dy_step, 0)) {
      FC_UNROLL
      for (int i = kKept; i < 3; ++i) {
        values[i] = read(i);
        __builtin_prefetch(later_x, 0, 2), __builtin_prefetch(in_dx(later_x), 0, 2);
        later_x = advance(later_x + given.fetch_step, 0);
      }
      __builtin_prefetch(later_dy, 0, 2), later_dy = advance(later_dy + given.dy_fetch_step, 0);
      FC_UNROLL
      for (int line = 0; line < Lines; ++line) {
        Vec<T> share = ChannelsLast ? load<T>(dy - line * across) : inside[line].load(dy - line);
        share = in_register(!ChannelsLast && Stride > 1 ? spread(share) : share);
        FC_UNROLL
        for (int i = 0; i < 3; ++i) {
          dx[i] = line == 0 && i >= kKept ? weights[line][i] * share : dx[i] + weights[line][i] * share;
          sums[line][i] += values[i] * share;
        }
        sums[line][3] += share;
      }
      FC_UNROLL
      for (int i = 0; i < Stride; ++i) write(dx[i]);
      FC_UNROLL
      for (int i = 0; i < kKept; ++i) values[i] = values[i + Stride], dx[i] = dx[i + Stride];
    }
    Vec<T>* const totals = given.sums;
    FC_UNROLL
    for (int i = 0; i < 4 * Lines; ++i) totals[i / 4 * 4 * Stride + i % 4] += sums[i / 4][i % 4];
  }
  for (int i = 0; i < kKept; ++i) write(dx[i]);
  while (position < size) write(Vec<T>{});
  given.later_x = later_x, given.later_dy = later_dy;
}

template <class T, int Stride, bool ChannelsLast>
class WalkTasks {
  static constexpr Index L = kLanes<T>;

 public:
  WalkTasks(const ChannelGradient& job, Arena& arena)
      : job_(job),
        units_(job.plan.block_vectors * (ChannelsLast ? 1 : L)),
        weights_(arena.take<Vec<T>>(9 * (ChannelsLast ? units_ : 1))),
        sums_(arena.take<Vec<T>>(12 * units_)) {}

  void start() const {}

  void begin(const ChannelBand<T>& band) const {
    __builtin_memset(sums_, 0, 12 * units_ * sizeof(Vec<T>));
    for (Index v = 0; ChannelsLast && v * L < band.channels; ++v)
      interleave<T>(job_.weight.data + first_channel(band, v) * 9 * sizeof(T), 9 * sizeof(T), L, 9,
                    {weights_ + 9 * v});
  }

  void run(const ChannelBand<T>& band) const { ChannelsLast ? walk_rows(band) : walk_columns(band); }

  // The middle tap of every window meets the data, so the sum of dy through it is the bias's gradient.
  void end(const ChannelBand<T>& band, Index slice) const {
    T* weights = reinterpret_cast<T*>(job_.sums.data) + slice * job_.sums.shape[1];
    T* biases = weights + job_.x.shape[1] * 9;
    for (Index v = 0; ChannelsLast && v * L < band.channels; ++v) {
      // Of a last vector that overlaps the one before, only the new lanes are this task's to write.
      const Vec<T>* sums = sums_ + 12 * v;
      for (Index c = band.channel + v * L, lane = c - first_channel(band, v); lane < L; ++c, ++lane) {
        for (int tap = 0; tap < 9; ++tap) weights[c * 9 + tap] = sums[tap / 3 * 4 + tap % 3][lane];
        biases[c] = sums[4 + 3][lane];
      }
    }
    const auto odd = odd_lanes();
    for (Index c = 0; !ChannelsLast && c < band.channels; ++c) {
      const auto total = [&](int column, int row) FC_LAMBDA_INLINE {
        const Vec<T> sum = sums_[12 * c + column / Stride * Stride * 4 + row];
        return across_lanes<Sum<T>>(Stride == 1   ? sum
                                    : column == 1 ? (odd ? sum : Vec<T>{})
                                                  : (odd ? Vec<T>{} : sum))[0];
      };
      for (int tap = 0; tap < 9; ++tap) weights[(band.channel + c) * 9 + tap] = total(tap % 3, tap / 3);
      biases[band.channel + c] = total(1, 3);
    }
  }

 private:
  // The last vector of a pixel ends with it.
  Index first_channel(const ChannelBand<T>& band, Index vector) const {
    return min(band.channel + vector * L, job_.x.shape[1] - L);
  }

  FC_INLINE auto odd_lanes() const {
    return ((lane_numbers<Bits<T>>() + Bits<T>(job_.plan.horizontal.before)) & 1) != 0;
  }

  static T* at(const ChannelBand<T>& band, const Array& array, Index row) {
    return reinterpret_cast<T*>(band.address(array, row));
  }

  void walk_rows(const ChannelBand<T>& band) const {
    const Index channels = job_.x.shape[1], rows = band.bottom - band.top,
                vectors = ceil_div(band.channels, L);
    const Index before = job_.plan.vertical.before, output_rows = job_.dy.shape[3];
    Walk<T> w{};
    w.size = job_.x.shape[4], w.before = job_.plan.horizontal.before;
    w.step = w.dy_step = channels, w.dy_across = job_.dy.shape[4] * channels;
    w.later_x = at(band, job_.x, band.bottom),
    w.later_dy = at(band, job_.dy, (band.bottom + before) / Stride);
    w.fetch_step = ceil_div(w.size * channels, vectors * Stride * job_.dy.shape[4]),
    w.dy_fetch_step = ceil_div(channels, vectors * Stride);
    for (Index v = 0; v < vectors; ++v) {
      const Index c = first_channel(band, v) - band.channel;
      for (Index y = band.top; y < band.top + rows; ++y) {
        const Index last = min((y + before) / Stride, output_rows - 1), tap = y + before - last * Stride;
        const Index lines = tap > 2 ? 0 : min((2 - tap) / Stride, last) + 1, first_tap = min<Index>(tap, 2);
        w.x = at(band, job_.x, y) + c, w.dy = at(band, job_.dy, last) + c;
        w.dx = job_.dx.data ? at(band, job_.dx, y) + c : nullptr, w.outputs = lines ? job_.dy.shape[4] : 0;
        w.weights = weights_ + 9 * v + 3 * first_tap, w.sums = sums_ + 12 * v + 4 * first_tap;
        lines <= 1   ? walk<T, Stride, 1, true>(w)
        : lines == 2 ? walk<T, Stride, 2, true>(w)
                     : walk<T, Stride, 4 - Stride, true>(w);
      }
    }
  }

  void walk_columns(const ChannelBand<T>& band) const {
    const Index width = job_.x.shape[4], map = job_.x.shape[3] * width, before = job_.plan.horizontal.before;
    const Index strips = ceil_div(width, L), outputs = job_.dy.shape[3] * job_.dy.shape[4];
    const Index ahead = ceil_div(16 * L, map);  // in maps
    const auto odd = odd_lanes();
    Walk<T> w{};
    w.size = job_.x.shape[3], w.outputs = job_.dy.shape[3], w.before = job_.plan.vertical.before;
    w.step = width, w.dy_step = w.output_columns = job_.dy.shape[4], w.weights = weights_;
    w.fetch_step = ceil_div(map, strips * Stride * w.outputs), w.dy_fetch_step = ceil_div(w.dy_step, strips);
    for (Index lane = 0; Stride > 1 && lane < L; ++lane)
      w.spread.set(lane, (lane + before) / Stride - before / Stride);
    for (Index c = 0; c < band.channels; ++c) {
      const T* weight = reinterpret_cast<const T*>(job_.weight.data) + (band.channel + c) * 9;
      FC_UNROLL
      for (int i = 0; i < 9; ++i) {
        const int column = i / 3, row = i % 3;
        const Vec<T> own = broadcast(weight[row * 3 + column]);
        weights_[i] = Stride == 1 ? own : odd ? broadcast(column ? T(0) : weight[row * 3 + 1]) : own;
      }
      const T *x = at(band, job_.x, 0) + c * map, *dy = at(band, job_.dy, 0) + c * outputs;
      const bool last = c + ahead >= band.channels;  // then what follows is in the next image
      const Index skipped = ahead + last * (job_.x.shape[1] - band.channels);
      w.later_x = x + skipped * map, w.later_dy = dy + skipped * outputs, w.sums = sums_ + 12 * c;
      for (Index column = 0; column < width; column += L) {
        w.lanes = min(L, width - column), w.first_output = (column + before) / Stride;
        w.x = x + column, w.dy = dy + w.first_output;
        w.dx = job_.dx.data ? at(band, job_.dx, 0) + c * map + column : nullptr;
        walk<T, Stride, 4 - Stride, false>(w);
      }
    }
  }

  const ChannelGradient& job_;
  const Index units_;  // vectors of channels, or channels
  Vec<T>*const weights_, *const sums_;
};

template <class T, int Stride>
Status walk_with(const ChannelGradient& job) {
  if (job.plan.channels_last) return for_each_band<T, WalkTasks<T, Stride, true>>(job);
  return for_each_band<T, WalkTasks<T, Stride, false>>(job);
}

template <class T>
Status walk_as(const ChannelGradient& job) {
  return job.plan.vertical.stride == 1 ? walk_with<T, 1>(job) : walk_with<T, 2>(job);
}

}  // namespace

Status FC_ISA::depthwise_gradients_3x3(const ChannelGradient& job) {
  return job.dy.dtype == DType::f32 ? walk_as<float>(job) : walk_as<double>(job);
}

}  // namespace fastconv
