// The two copies around a transposed convolution's phases, for which NumPy's inner loops would be too short.
#include "kernels/gradient/interface.hpp"
#include "kernels/io/convert.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

constexpr Index kTaskValues = 1 << 15;
constexpr Index kSwappedFilters = 32, kSwappedChannels = 8;  // in a tile

// Copies `Taps` taps, at these offsets, of some filters and channels. Either array's rows may all fall in one
// set of L1, so only a few are in use at a time.
template <int Taps, class T>
FC_NOINLINE void swap_taps(const Array& weight, const char* source, const Index* tap_offsets, Index filters,
                           Index channels, T* target, Index filter_step, Index channel_step) {
  const Index filter_stride = weight.strides[0], channel_stride = weight.strides[1];
  Index offsets[Taps];
  for (int i = 0; i < Taps; ++i) offsets[i] = tap_offsets[i];
  for (Index k = 0; k < filters; ++k, source += filter_stride, target += filter_step) {
    for (Index c = 0; c < channels; ++c) {
      const char* from = source + c * channel_stride;
      __builtin_prefetch(from + 2 * kSwappedChannels * channel_stride, 0, 2);
      FC_UNROLL
      for (int i = 0; i < Taps; ++i) target[c * channel_step + i] = read_element<T>(from + offsets[i]);
    }
  }
}

template <class T>
Status swap_channels_as(const SwappedFilters& job) {
  const Array& weight = job.weight;
  const Index *shape = weight.shape, *strides = weight.strides, taps = shape[2] * shape[3] * shape[4];
  const Index filters = shape[0] / job.groups, blocks = ceil_div(filters, kSwappedFilters);
  const int threads = shape[0] * shape[1] * taps > 2 * kTaskValues ? job.threads : 1;
  return parallel_for(job.groups * blocks, threads, taps * sizeof(Index), [&](Index task, Worker& worker) {
    Index* offsets = reinterpret_cast<Index*>(worker.scratch);
    for (Index tap = 0, listed = !std::exchange(worker.holds, 0); !listed && tap < taps; ++tap) {
      offsets[tap] = tap / shape[4] / shape[3] * strides[2] + tap / shape[4] % shape[3] * strides[3] +
                     tap % shape[4] * strides[4];
    }
    const Index group = task / blocks, first = task % blocks * kSwappedFilters,
                count = min(kSwappedFilters, filters - first);
    for (Index c = 0; c < shape[1]; c += kSwappedChannels) {
      const char* source = weight.data + (group * filters + first) * strides[0] + c * strides[1];
      T* target = reinterpret_cast<T*>(job.swapped.data) + ((group * shape[1] + c) * filters + first) * taps;
      for (Index tap = 0, step; tap < taps; tap += step) {
        step = taps - tap >= 4 ? 4 : taps - tap >= 2 ? 2 : 1;
        const auto swap = step == 4 ? swap_taps<4, T> : step == 2 ? swap_taps<2, T> : swap_taps<1, T>;
        swap(weight, source, offsets + tap, count, min(kSwappedChannels, shape[1] - c), target + tap, taps,
             filters * taps);
      }
    }
  });
}

// Takes a value of each of two phases in turn. A null phase is zeros.
template <class T>
FC_INLINE void zip_row(const T* even, const T* odd, Index length, T* row) {
  constexpr Index L = kLanes<T>;
  for (Index x = 0; x < length; x += 2 * L) {
    const Index left = min(length - x, 2 * L);
    const Vec<T> a = even ? load_first<T>(even + x / 2, (left + 1) / 2) : Vec<T>{};
    const Vec<T> b = odd ? load_first<T>(odd + x / 2, left / 2) : Vec<T>{};
    store_first(row + x, shuffle<Zip<L, L, 0>>(a, b), min(left, L));
    if (left > L) store_first(row + x + L, shuffle<Zip<L, L, 1>>(a, b), left - L);
    __builtin_prefetch(row + x + 32 * L, 1), __builtin_prefetch(row + x + 33 * L, 1);
  }
}

template <class T>
Status merge_phases_as(const MergedPhases& job) {
  const Index height = job.out.shape[2], width = job.out.shape[3], maps = job.out.shape[0] * job.out.shape[1];
  const Index per_task = ceil_div(kTaskValues, height * width);
  return parallel_for(ceil_div(maps, per_task), job.threads, 0, [&](Index task, Worker&) {
    for (Index map = task * per_task; map < min(maps, (task + 1) * per_task); ++map) {
      T* row = reinterpret_cast<T*>(job.out.data) + map * height * width;
      const T* lines[4];
      for (int i = 0; i < 4; ++i) {
        const Array& phase = job.phases[i];
        lines[i] = !phase.data
                       ? nullptr
                       : reinterpret_cast<const T*>(phase.data + map / job.out.shape[1] * phase.strides[0] +
                                                    map % job.out.shape[1] * phase.strides[1]);
      }
      for (Index y = 0; y < height; ++y, row += width) {
        const T** pair = lines + y % 2 * 2;
        zip_row(pair[0], pair[1], width, row);
        if (pair[0]) pair[0] += (width + 1) / 2;
        if (pair[1]) pair[1] += width / 2;
      }
    }
  });
}

}  // namespace

Status FC_ISA::swap_channels(const SwappedFilters& job) {
  return job.weight.dtype == DType::f32 ? swap_channels_as<float>(job) : swap_channels_as<double>(job);
}

Status FC_ISA::merge_phases(const MergedPhases& job) {
  return job.out.dtype == DType::f32 ? merge_phases_as<float>(job) : merge_phases_as<double>(job);
}

}  // namespace fastconv
