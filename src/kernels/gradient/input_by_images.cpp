// The input gradient of many small images, one image in each lane: dx[pixel + tap] gains the sum over filters
// of weight[filter][tap] * dy[filter][pixel]. As a forward convolution, most of that work would be padding.
#include "kernels/arena.hpp"
#include "kernels/gradient/interface.hpp"
#include "kernels/gradient/taps.hpp"
#include "kernels/simd/interleave.hpp"
#include "kernels/window.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

template <class T>
class ImageTasks {
  static constexpr Index L = kLanes<T>, kStaged = 128;

 public:
  explicit ImageTasks(const InputGradient& job)
      : job_(job),
        channels_(job.dx.shape[1] / job.groups),
        filters_(job.dy.shape[1] / job.groups),
        area_(job.vertical.kernel * job.horizontal.kernel),
        pixels_(job.dy.shape[2] * job.dy.shape[3]),
        wide_pixels_(pixels_ / kMaxColumns * kMaxColumns),
        cells_(job.dx.shape[2] * job.dx.shape[3]),
        pitch_(padded(job.horizontal, 3) * L),
        plane_(padded(job.vertical, 2) * pitch_),
        ranges_(ceil_div(channels_, job.task_size)) {}

  Status run() const {
    Arena size;
    carve(size);
    return parallel_for(ceil_div(job_.dx.shape[0], L) * job_.groups * ranges_, job_.threads, size.used(),
                        [&](Index task, Worker& worker) { run_task(task, worker); });
  }

 private:
  struct Buffers {
    Index* filters;                // offsets in the weights
    Index* slots;                  // where each value of an image's dy goes in the packed dy
    Index *taps, *pixels, *cells;  // offsets in the padded dx
    T *dy, *dx;
  };

  Index padded(const Window& window, int i) const {
    return max(window.before + job_.dx.shape[i], reach(window, job_.dy.shape[i]));
  }

  Buffers carve(Arena& arena) const {
    const Index channels = job_.task_size;
    return {arena.take<Index>(filters_),          arena.take<Index>(filters_ * pixels_),
            arena.take<Index>(channels * area_),  arena.take<Index>(pixels_),
            arena.take<Index>(channels * cells_), arena.take<T>(filters_ * pixels_ * L),
            arena.take<T>(channels * plane_)};
  }

  // Lists a (planes, rows, columns) grid of the padded dx.
  void list(Index* offsets, Index first, Index planes, Index rows, Index row_step, Index columns,
            Index column_step) const {
    for (Index plane = 0; plane < planes; ++plane) {
      for (Index y = 0; y < rows; ++y) {
        const Index start = first + plane * plane_ + y * row_step * pitch_;
        for (Index x = 0; x < columns; ++x) *offsets++ = start + x * column_step * L;
      }
    }
  }

  void fill_tables(const Buffers& tables) const {
    const Window &v = job_.vertical, &h = job_.horizontal;
    const Index channels = job_.task_size, filters = filters_, pixels = pixels_, wide = wide_pixels_;
    list(tables.taps, 0, channels, v.kernel, v.dilation, h.kernel, h.dilation);
    list(tables.pixels, 0, 1, job_.dy.shape[2], v.stride, job_.dy.shape[3], h.stride);
    list(tables.cells, v.before * pitch_ + h.before * L, channels, job_.dx.shape[2], 1, job_.dx.shape[3], 1);
    for (Index k = 0; k < filters; ++k) {
      tables.filters[k] = k * channels_ * area_;
      // The packed dy is [tile of pixels][filter][pixel], and the pixels left over are tiles of their own.
      Index* slots = tables.slots + k * pixels;
      for (Index i = 0; i < wide; ++i) {
        const Index column = i & (kMaxColumns - 1);
        slots[i] = ((i - column) * filters + k * kMaxColumns + column) * L;
      }
      for (Index i = wide; i < pixels; ++i) slots[i] = (i * filters + k) * L;
    }
  }

  void run_task(Index task, Worker& worker) const {
    Arena arena(worker.scratch);
    const Buffers buffers = carve(arena);
    Vec<T> staged[kStaged];
    const Index block = task / ranges_, group = block % job_.groups, image = block / job_.groups * L;
    const Index images = min(L, job_.dx.shape[0] - image), channel = task % ranges_ * job_.task_size;
    const Index channels = min(job_.task_size, channels_ - channel);
    if (worker.holds < 0) fill_tables(buffers);
    if (std::exchange(worker.holds, block) != block) {
      const Index length = filters_ * pixels_, step = length * job_.groups;
      const T* dy = reinterpret_cast<const T*>(job_.dy.data) + image * step + group * length;
      for (Index i = 0; i < length; i += kStaged) {
        const Index count = min(kStaged, length - i);
        interleave<T>(reinterpret_cast<const char*>(dy + i), step * sizeof(T), images, count, {staged});
        for (Index j = 0; j < count; ++j) store(buffers.dy + buffers.slots[i + j], staged[j]);
      }
    }
    __builtin_memset(buffers.dx, 0, channels * plane_ * sizeof(T));
    const T* weight =
        reinterpret_cast<const T*>(job_.weight.data) + (group * filters_ * channels_ + channel) * area_;
    for (Index i = 0; i < wide_pixels_; i += kMaxColumns)
      scatter<kMaxColumns>(buffers, weight, channels * area_, i);
    for (Index i = wide_pixels_; i < pixels_; ++i) scatter<1>(buffers, weight, channels * area_, i);

    const Index length = channels * cells_, step = job_.dx.shape[1] * cells_;
    T* dx = reinterpret_cast<T*>(job_.dx.data) + image * step + (group * channels_ + channel) * cells_;
    for (Index i = 0; i < length; i += kStaged) {
      const Index count = min(kStaged, length - i);
      for (Index j = 0; j < count; ++j) staged[j] = load<T>(buffers.dx + buffers.cells[i + j]);
      deinterleave<T>(staged, count, images, reinterpret_cast<char*>(dx + i), step * sizeof(T), sizeof(T));
    }
  }

  template <int Columns>
  FC_NOINLINE void scatter(const Buffers& buffers, const T* weight, Index taps, Index pixel) const {
    const Index* const tap_offsets = buffers.taps;
    T* targets[Columns];
    for (int c = 0; c < Columns; ++c) targets[c] = buffers.dx + buffers.pixels[pixel + c];
    for (Index k = 0; k < filters_; k += kChunk) {
      multiply_taps<Operand::scalar, Columns>(
          weight, [](Index tap) { return tap; }, 0, taps, buffers.filters + k, min(kChunk, filters_ - k),
          buffers.dy + (pixel * filters_ + k * Columns) * L,
          [&](Index tap, int column, Vec<T> sum) FC_LAMBDA_INLINE {
            T* target = targets[column] + tap_offsets[tap];
            store(target, load<T>(target) + sum);
          });
    }
  }

  const InputGradient& job_;
  const Index channels_, filters_;  // of one group
  const Index area_, pixels_, wide_pixels_, cells_, pitch_, plane_, ranges_;
};

}  // namespace

Status FC_ISA::input_gradient_by_images(const InputGradient& job) {
  if (job.dx.dtype == DType::f32) return ImageTasks<float>(job).run();
  return ImageTasks<double>(job).run();
}

}  // namespace fastconv
