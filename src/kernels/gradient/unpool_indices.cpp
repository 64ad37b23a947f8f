// The gradient of max pooling, from the indices of the maxima. It needs to know nothing of the windows.
#include "kernels/gradient/unpool.hpp"
#include "kernels/io/convert.hpp"
#include "kernels/math/reducers.hpp"

namespace fastconv {
namespace {

constexpr Index kClearedBytes = 8 << 10;  // at a time
constexpr int kAbreast = 4;

// Some planes of dx. They are cleared just ahead of the indices, to be still in cache for their
// shares. So one comparison tells both that an index is valid and that its pixel is ready.
template <class T>
struct Target {
  // Clears from pixel `first` to a little past `pixel`, and returns where that ends.
  FC_NOINLINE Index clear(Index first, Index pixel) const {
    const Index end = min(pixel + 1 + kClearedBytes / Index(sizeof(T)) / pitch, pixels), count = end - first;
    T* start = dx + first * pitch;
    if (count == pixels) {
      __builtin_memset(start, 0, planes * pixels * pitch * sizeof(T));
    } else {
      for (Index i = 0; i < planes; ++i)
        __builtin_memset(start + i * pixels * pitch, 0, count * pitch * sizeof(T));
    }
    return end;
  }

  T* dx;
  Index pixels, pitch, planes;
};

// visit_all(add) calls add(index, share, pixel 0 of their channel) for each window, until one is refused.
template <class T, class VisitAll>
FC_INLINE bool add_shares(const Target<T>& target, Index pitch, VisitAll visit_all) {
  std::uint64_t cleared = target.clear(0, 0);
  const bool valid = visit_all([&](const Index* index, const T* share, T* origin) FC_LAMBDA_INLINE {
    const std::uint64_t pixel = read_element<Index>(reinterpret_cast<const char*>(index));
    if (__builtin_expect(pixel >= cleared, false)) {
      if (pixel >= std::uint64_t(target.pixels)) return false;
      cleared = target.clear(cleared, pixel);
    }
    return origin[pixel * pitch] += read_element<T>(reinterpret_cast<const char*>(share)), true;
  });
  if (Index(cleared) < target.pixels) target.clear(cleared, target.pixels);
  return valid;
}

// Neighbouring windows often have one winner, and each addition to it waits for the last. So planes go
// abreast.
template <class T, int Planes, bool OneChannel>
FC_NOINLINE bool add_planes(const IndexedUnpooling& job, const T* dy, const Index* indices, T* dx) {
  const Index channels = OneChannel ? 1 : job.channels, outputs = job.outputs * channels,
              size = job.pixels * channels;
  return add_shares<T>({dx, job.pixels, channels, Planes}, channels, [&](auto add) FC_LAMBDA_INLINE {
    Index c = 0;
    Fetcher next_shares{reinterpret_cast<const char*>(dy + Planes * outputs), Planes * sizeof(T)};
    Fetcher next_indices{reinterpret_cast<const char*>(indices + Planes * outputs), Planes * sizeof(Index)};
    for (const T* const end = dy + outputs; dy < end;
         dy = advance(dy + 1, 0), indices = advance(indices + 1, 0)) {
      FC_UNROLL
      for (int i = 0; i < Planes; ++i) {
        if (!add(indices + i * outputs, dy + i * outputs, dx + c + i * size)) return false;
      }
      c = c + 1 == channels ? 0 : c + 1;
      if (Planes > 1) next_shares(), next_indices();
    }
    return true;
  });
}

template <class T>
FC_NOINLINE bool add_pixels(const IndexedUnpooling& job, const T* dy, const Index* indices, T* dx) {
  const Index channels = job.channels;
  return add_shares<T>({dx, job.pixels, channels, 1}, channels, [&](auto add) FC_LAMBDA_INLINE {
    for (Index left = job.outputs; left > 0; --left, dy += channels, indices += channels) {
      Index c = 0;
      for (; c + kAbreast <= channels; c += kAbreast) {
        T* const origin = advance(dx + c, 0);
        __builtin_prefetch(indices + c + 256), __builtin_prefetch(dy + c + 256);
        FC_UNROLL
        for (int i = 0; i < kAbreast; ++i) {
          if (!add(indices + c + i, dy + c + i, origin + i)) return false;
        }
      }
      for (; c < channels; ++c) {
        if (!add(indices + c, dy + c, dx + c)) return false;
      }
    }
    return true;
  });
}

// For a pixel that may win so many windows that a plain sum would drift.
template <class T>
FC_NOINLINE bool add_carefully(const IndexedUnpooling& job, const T* dy, const Index* indices, T* dx,
                               T* excess) {
  const Index channels = job.channels;
  fill_run(dx, job.pixels * channels, T(0)), fill_run(excess, job.pixels * channels, T(0));
  for (Index left = job.outputs; left > 0; --left) {
    for (Index c = 0; c < channels; ++c) {
      const std::uint64_t pixel = read_element<Index>(reinterpret_cast<const char*>(indices++));
      if (pixel >= std::uint64_t(job.pixels)) return false;
      const Index at = pixel * channels + c;
      add_compensated(dx[at], excess[at], read_element<T>(reinterpret_cast<const char*>(dy++)));
    }
  }
  return true;
}

template <class T>
Status unpool_as(const IndexedUnpooling& job) {
  const auto run = [&](Index task, Worker& worker) {
    const Index first = task * job.task_planes, last = min(first + job.task_planes, job.planes);
    for (Index plane = first, count; plane < last; plane += count) {
      const Index at = plane * job.outputs * job.channels;
      const T* dy = reinterpret_cast<const T*>(job.dy) + at;
      const Index* indices = reinterpret_cast<const Index*>(job.indices) + at;
      T* dx = reinterpret_cast<T*>(job.dx) + plane * job.pixels * job.channels;
      count = !job.compensated && job.channels < 2 * kAbreast && last - plane >= kAbreast ? kAbreast : 1;
      const auto add = job.channels == 1
                           ? (count > 1 ? add_planes<T, kAbreast, true> : add_planes<T, 1, true>)
                       : count > 1 ? add_planes<T, kAbreast, false>
                                   : add_pixels<T>;
      const bool valid = job.compensated
                             ? add_carefully(job, dy, indices, dx, reinterpret_cast<T*>(worker.scratch))
                             : add(job, dy, indices, dx);
      if (!valid) return __atomic_store_n(job.strayed, 1, __ATOMIC_RELAXED);
    }
  };
  const Index scratch_bytes = job.compensated ? job.pixels * job.channels * sizeof(T) : 0;
  return parallel_for(ceil_div(job.planes, job.task_planes), job.threads, scratch_bytes, run);
}

}  // namespace

Status FC_ISA::unpool_indices(const IndexedUnpooling& job) {
  return job.type == DType::f32 ? unpool_as<float>(job) : unpool_as<double>(job);
}

}  // namespace fastconv
