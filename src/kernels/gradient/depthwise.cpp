// The gradients of depthwise convolution, with channels in the lanes.
//
// A band of dy is copied between margins of zeros, and each input pixel then gathers from the windows that
// read it. Pixels a stride apart form a phase, and gather through the same taps.
#include "kernels/gradient/channel_maps.hpp"

namespace fastconv {
namespace {

struct Tap {
  Index offset, number;  // among the shares, and in the kernel
};

// Each share that is loaded serves both dx and the weight's gradient, unless only dx is wanted.
template <class T, bool Sums>
class GatherTasks {
  static constexpr Index L = kLanes<T>;
  static constexpr int kTile = kRegisters / 4;  // pixels that gather together

 public:
  GatherTasks(const ChannelGradient& job, Arena& arena)
      : job_(job),
        plan_(job.plan),
        down_(plan_.vertical),
        across_(plan_.horizontal),
        width_(job.input().shape[4]),
        area_(down_.kernel * across_.kernel),
        margin_((reach(across_) - 1) / across_.stride),
        pitch_(margin_ + max(job.dy.shape[4], last_window(across_, width_ - 1) + 1)),
        // It is odd, so that channels fall in different sets of L1.
        plane_((((plan_.band_rows + reach(down_) - 2) / down_.stride + 1) * pitch_ + kTile) | 1) {
    taps_ = arena.take<Tap>(area_);
    phases_ = arena.take<Index>(down_.stride * across_.stride + 1);
    shares_ = arena.take<Vec<T>>(plan_.block_vectors * plane_);
    copy_ = arena.take<Vec<T>>(!plan_.channels_last * plan_.band_rows * width_);
    const Index weights = plan_.block_vectors * (area_ + 1);
    weights_ = arena.take<Vec<T>>(weights);
    sums_ = arena.take<Vec<T>>(weights), totals_ = arena.take<Vec<T>>(weights);
  }

  void start() {
    Index count = 0;
    for (Index phase = 0; phase < down_.stride * across_.stride; ++phase) {
      phases_[phase] = count;
      for (Index i = 0, y = 0; i < down_.kernel; ++i, y += down_.dilation) {
        if (y % down_.stride != phase / across_.stride) continue;
        for (Index j = 0, x = 0; j < across_.kernel; ++j, x += across_.dilation) {
          if (x % across_.stride == phase % across_.stride)
            taps_[count++] = {-(y / down_.stride * pitch_ + x / across_.stride), i * across_.kernel + j};
        }
      }
    }
    phases_[down_.stride * across_.stride] = count;
    clear(shares_, plan_.block_vectors * plane_);
  }

  void begin(const ChannelBand<T>& band) {
    for (Index c = 0, i = 0; c < band.channels; c += L, i += area_ + 1) {
      interleave<T>(job_.weight.data + (band.channel + c) * area_ * sizeof(T), area_ * sizeof(T),
                    min(L, band.channels - c), area_, {weights_ + i});
      if (Sums) clear(sums_ + i, area_ + 1), clear(totals_ + i, area_ + 1);
      const T* bias = reinterpret_cast<const T*>(job_.bias.data);
      weights_[i + area_] =
          bias ? load_first<T>(bias + band.channel + c, min(L, band.channels - c)) : Vec<T>{};
    }
  }

  void run(const ChannelBand<T>& band) {
    top_share_ = first_window(down_, band.top);
    const Index end = last_window(down_, band.bottom - 1) + 1;
    const Index first = max<Index>(top_share_, 0), last = max(min(end, job_.dy.shape[3]), first);
    for (Index c = 0; c < band.channels && !band.whole; c += L) {
      Vec<T>* plane = shares_ + c / L * plane_;
      clear(plane, (first - top_share_) * pitch_);
      clear(plane + (last - top_share_) * pitch_, max<Index>(end - last, 0) * pitch_);
    }
    if (first < last) read_shares(band, first, last);
    const Maps<T> x = Sums ? band.read(job_.x, band.top, band.bottom, copy_) : Maps<T>{};
    gather_rows(band, x, job_.dx.data ? band.maps(job_.dx, band.top, copy_) : Maps<T>{});
    if (job_.dx.data) band.write(job_.dx, copy_);
    for (Index i = 0; Sums && i < ceil_div(band.channels, L) * (area_ + 1); ++i)
      totals_[i] += std::exchange(sums_[i], Vec<T>{});
  }

  void end(const ChannelBand<T>& band, Index slice) const {
    for (Index c = 0, i = 0; Sums && c < band.channels; c += L, i += area_ + 1) {
      T* target = reinterpret_cast<T*>(job_.sums.data) + slice * job_.sums.shape[1];
      const Index lanes = min(L, band.channels - c), channel = band.channel + c;
      deinterleave<T>(totals_ + i, area_, lanes, reinterpret_cast<char*>(target + channel * area_),
                      area_ * sizeof(T), sizeof(T));
      store_first(target + job_.x.shape[1] * area_ + channel, totals_[i + area_], lanes);
    }
  }

 private:
  static void clear(Vec<T>* vectors, Index count) { __builtin_memset(vectors, 0, count * sizeof(Vec<T>)); }

  // Where a row of dy starts among the shares.
  Index share(Index row) const { return (row - top_share_) * pitch_ + margin_; }

  FC_NOINLINE void read_shares(const ChannelBand<T>& band, Index first, Index last) const {
    const Index columns = job_.dy.shape[4], channels = band.channels, plane = plane_,
                pixel = job_.dy.shape[1];
    const Index first_own = band.top ? last_window(down_, band.top - 1) + 1 : 0;  // for the bias
    if (!plan_.channels_last) {
      interleave<T>(band.address(job_.dy, first), job_.dy.strides[1], channels, (last - first) * columns,
                    {shares_ + share(first), 1, columns, pitch_}, band.ahead(job_.dy, last - first));
    }
    for (Index row = first; row < last; ++row) {
      Vec<T>* shares = shares_ + share(row);
      const T* dy = reinterpret_cast<const T*>(band.address(job_.dy, row));
      for (Index x = 0, copied = plan_.channels_last * columns; x < copied; ++x, dy += pixel) {
        Vec<T>* target = shares + x;
        Index c = 0;
        for (; c + L <= channels; c += L, target += plane)
          *target = load<T>(dy + c), __builtin_prefetch(dy + c + 1024);
        if (c < channels) *target = load_first<T>(dy + c, channels - c);
      }
      for (Index v = 0; Sums && v * L < channels; ++v, shares += plane) {
        if (row >= first_own) {
          for (Index x = 0; x < columns; x += 64) {
            const Index stop = min<Index>(x + 64, columns);
            Vec<T> sum{};
            Index i = x;
            for (; i + 4 <= stop; i += 4)
              sum += (shares[i] + shares[i + 1]) + (shares[i + 2] + shares[i + 3]);
            for (; i < stop; ++i) sum += shares[i];
            sums_[v * (area_ + 1) + area_] += sum;
          }
        }
      }
    }
  }

  // Pixels of one phase in one row. Where the channels come first, dx takes the place of x.
  struct Run {
    const T* x;
    T* dx;
    Index step, ahead, channels;
    const Vec<T>* shares;
    const Tap *first, *last;
  };

  FC_NOINLINE void gather_rows(const ChannelBand<T>& band, const Maps<T> x, const Maps<T> dx) const {
    const Maps<T> shape = dx.origin ? dx : x;
    const Index stride = across_.stride, whole = width_ / stride, longer = width_ % stride;
    const Index left_phase = across_.before % stride, left_window = across_.before / stride;
    Index row = last_window(down_, band.top), row_phase = (band.top + down_.before) % down_.stride;
    for (Index y = band.top; y < band.bottom; ++y) {
      Index window = share(row) + left_window, phase = left_phase;
      for (Index column = 0; column < min(stride, width_); ++column) {
        const Index* range = phases_ + row_phase * stride + phase;
        const Run run{x.at(y, column), dx.at(y, column), stride * shape.pixel, shape.row,
                      band.channels,   shares_ + window, taps_ + range[0],     taps_ + range[1]};
        const Index pixels = whole + (column < longer);
        plan_.channels_last ? gather_run<true>(run, pixels) : gather_run<false>(run, pixels);
        if (++phase == stride) phase = 0, ++window;
      }
      if (++row_phase == down_.stride) row_phase = 0, ++row;
    }
  }

  template <bool InPlace>
  FC_INLINE void gather_run(const Run& run, Index pixels) const {
    Index done = 0;
    for (; done + kTile <= pixels; done += kTile) gather<InPlace, kTile>(run, done, kTile);
    if (pixels - done > kTile / 2) return gather<InPlace, kTile>(run, done, pixels - done);
    if (pixels - done > 1) return gather<InPlace, kTile / 2>(run, done, pixels - done);
    if (pixels > done) gather<InPlace, 1>(run, done, 1);
  }

  template <bool InPlace, int Pixels>
  FC_INLINE void gather(const Run& run, Index first, Index count) const {
    const Index channels = InPlace ? run.channels : L, plane = plane_, sums = area_ + 1;
    const Vec<T>*shares = run.shares + first, *weights = weights_;
    Vec<T>* dweights = sums_;
    for (Index c = 0; c < channels; c += L, shares += plane, weights += sums, dweights += sums) {
      const Index lanes = min(L, channels - c), start = first * run.step + c;
      Vec<T> dx[Pixels], x[Pixels];
      const T* source = Sums ? run.x + start : nullptr;
      FC_UNROLL
      for (int p = 0; p < Pixels; ++p) {
        x[p] = Vec<T>{}, dx[p] = Sums ? Vec<T>{} : weights[sums - 1];
        if (!Sums || p >= count) continue;
        x[p] = InPlace ? load_first<T>(source, lanes) : load<T>(source);
        if (InPlace) __builtin_prefetch(source + run.ahead, 0, 2);
        source = advance(source, run.step);
      }
      for (const Tap* tap = run.first; tap < run.last; ++tap) {
        const Vec<T>* dy = advance(shares + tap->offset, 0);
        const Vec<T> weight = weights[tap->number];
        Vec<T> dweight[2];
        FC_UNROLL
        for (int p = 0; p < Pixels; ++p) {
          const Vec<T> share = in_register(dy[p]);
          dx[p] += weight * share;
          dweight[p % 2] = p < 2 ? x[p] * share : dweight[p % 2] + x[p] * share;
        }
        if (Sums) dweights[tap->number] += Pixels > 1 ? dweight[0] + dweight[Pixels > 1] : dweight[0];
      }
      if (!run.dx) continue;
      T* target = run.dx + start;
      FC_UNROLL
      for (int p = 0; p < Pixels; ++p) {
        if (p >= count) break;
        InPlace ? store_first(target, dx[p], lanes) : store(target, dx[p]);
        if (InPlace) __builtin_prefetch(target + run.ahead, 0, 2);
        target = advance(target, run.step);
      }
    }
  }

  const ChannelGradient& job_;
  const ChannelGradientPlan& plan_;
  const Window down_, across_;
  const Index width_, area_;
  const Index margin_, pitch_, plane_;  // of one vector's shares
  Tap* taps_;
  Index* phases_;  // where each one's taps start
  Vec<T>*shares_, *copy_;
  Vec<T>*weights_, *sums_, *totals_;  // [vector][tap, and then the bias]; sums of a band, totals of a slice
  Index top_share_ = 0;               // the row of dy that the shares start with
};

template <class T>
Status gather_as(const ChannelGradient& job) {
  return job.x.data ? for_each_band<T, GatherTasks<T, true>>(job)
                    : for_each_band<T, GatherTasks<T, false>>(job);
}

}  // namespace

Status FC_ISA::depthwise_gradients(const ChannelGradient& job) {
  return job.dy.dtype == DType::f32 ? gather_as<float>(job) : gather_as<double>(job);
}

}  // namespace fastconv
