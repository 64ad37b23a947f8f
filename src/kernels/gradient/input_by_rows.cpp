// The input gradient of few channels, with lanes along the rows. A matrix product gives each tap's share of
// a run of pixels, which is then added where that tap read. As a forward convolution, each value of dy would
// be loaded to serve only as many sums as there are channels.
#include "kernels/arena.hpp"
#include "kernels/gradient/interface.hpp"
#include "kernels/gradient/taps.hpp"
#include "kernels/io/convert.hpp"
#include "kernels/simd/interleave.hpp"
#include "kernels/window.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

template <class T>
class RowTasks {
  static constexpr Index L = kLanes<T>, kRun = kMaxColumns * L;

 public:
  explicit RowTasks(const InputGradient& job)
      : job_(job),
        across_(PackedAxis::by_phase(job.horizontal, job.dy.shape[3])),
        channels_(job.dx.shape[1] / job.groups),
        filters_(job.dy.shape[1] / job.groups),
        taps_(channels_ * job.vertical.kernel * job.horizontal.kernel),
        pitch_(across_.size() + L),
        bands_(ceil_div(job.dx.shape[2], job.task_size)) {}

  Status run() const {
    Arena size;
    carve(size);
    return parallel_for(job_.dx.shape[0] * job_.groups * bands_, job_.threads, size.used(),
                        [&](Index task, Worker& worker) { run_task(task, worker); });
  }

 private:
  struct Buffers {
    Index* filters;  // offsets in the weights
    T* dy;           // [filter][pixel of the run]
    T* shares;       // [tap][pixel of the run]
    T* band;         // [channel][row of dx][position in a patch]
  };

  Buffers carve(Arena& arena) const {
    return {arena.take<Index>(filters_), arena.take<T>(kChunk * kRun), arena.take<T>(taps_ * kRun),
            arena.take<T>(channels_ * job_.task_size * pitch_)};
  }

  void run_task(Index task, Worker& worker) const {
    Arena arena(worker.scratch);
    const Buffers buffers = carve(arena);
    const Window& down = job_.vertical;
    const Index image = task / bands_ / job_.groups, group = task / bands_ % job_.groups;
    const Index top = task % bands_ * job_.task_size, rows = min(job_.task_size, job_.dx.shape[2] - top);
    const Index height = job_.dy.shape[2], width = job_.dy.shape[3], halo = reach(down) - 1;
    // The rows of dy that touch this band; those near its edges are multiplied by its neighbour too.
    const auto [first, last] = inside({halo - down.before - top, down.stride, height}, rows + halo);
    const T* dy = reinterpret_cast<const T*>(job_.dy.data) + image * job_.dy.shape[1] * height * width +
                  group * filters_ * (job_.channels_last ? 1 : height * width);
    for (Index k = 0; k < filters_; ++k) buffers.filters[k] = (group * filters_ + k) * taps_;
    fill_run(buffers.band, channels_ * rows * pitch_, T(0));
    for (Index pixel = first * width; pixel < last * width; pixel += kRun) {
      const Index count = min(kRun, last * width - pixel);
      multiply(buffers, dy + pixel * (job_.channels_last ? job_.dy.shape[1] : 1), count);
      for (Index done = 0; done < count;) {
        const Index y = (pixel + done) / width, x = (pixel + done) % width,
                    length = min(count - done, width - x);
        add_shares(buffers.shares + done, length, buffers.band + x, y * down.stride - down.before - top,
                   rows);
        done += length;
      }
    }
    const Index* strides = job_.dx.strides;
    for (Index c = 0; c < channels_; ++c) {
      char* plane = job_.dx.data + image * strides[0] + (group * channels_ + c) * strides[1];
      for (Index y = 0; y < rows; ++y) {
        write_row(buffers.band + (c * rows + y) * pitch_,
                  reinterpret_cast<T*>(plane + (top + y) * strides[2]));
      }
    }
  }

  FC_NOINLINE void multiply(const Buffers buffers, const T* dy, Index count) const {
    const Index plane = job_.dy.shape[2] * job_.dy.shape[3];
    fill_run(buffers.shares, taps_ * kRun, T(0));
    for (Index k = 0; k < filters_; k += kChunk) {
      const Index depth = min(kChunk, filters_ - k);
      for (Index x = 0, pixel = job_.dy.shape[1]; job_.channels_last && x < kRun; x += L) {
        interleave<T>(reinterpret_cast<const char*>(dy + x * pixel + k), pixel * sizeof(T),
                      max<Index>(0, min(L, count - x)), depth,
                      {reinterpret_cast<Vec<T>*>(buffers.dy + x), kMaxColumns},
                      (k + kChunk < filters_ ? kChunk : kRun * pixel - k) * sizeof(T));
      }
      for (Index i = 0; !job_.channels_last && i < depth; ++i, dy += plane) {
        FC_UNROLL
        for (Index x = 0; x < kRun; x += L) {
          __builtin_prefetch(dy + kRun + x, 0, 2);  // there are too many streams for the processor to follow
          store(buffers.dy + i * kRun + x, load_first<T>(dy + x, max<Index>(0, min(L, count - x))));
        }
      }
      multiply_taps<Operand::scalar, kMaxColumns>(
          reinterpret_cast<const T*>(job_.weight.data), [](Index tap) { return tap; }, 0, taps_,
          buffers.filters + k, depth, buffers.dy,
          [&](Index tap, int column, Vec<T> sum) FC_LAMBDA_INLINE {
            T* share = buffers.shares + tap * kRun + column * L;
            store(share, load<T>(share) + sum);
          });
    }
  }

  // Taps in one row of a filter overlap in the band, so they are kept apart in time: a load that partly
  // overlaps a recent store stalls.
  FC_NOINLINE void add_shares(const T* shares, Index length, T* band, Index first_row, Index rows) const {
    const Index height = job_.vertical.kernel, width = job_.horizontal.kernel,
                dilation = job_.vertical.dilation;
    const Index channels = channels_, pitch = pitch_;
    const auto [first, last] = inside({first_row, dilation, height}, rows);
    for (Index j = 0; j < width; ++j) {
      const Index position = across_.place(j);
      for (Index x = 0; x < length; x += L) {
        const Index count = min(L, length - x);
        for (Index c = 0; c < channels; ++c) {
          for (Index i = first; i < last; ++i) {
            T* target = band + (c * rows + first_row + i * dilation) * pitch + position + x;
            store(target,
                  load<T>(target) + load_first<T>(shares + ((c * height + i) * width + j) * kRun + x, count));
          }
        }
      }
    }
  }

  void write_row(const T* patch, T* row) const {
    const Index size = job_.dx.shape[3], step = job_.dx.strides[3] / Index(sizeof(T)), stride = across_.step;
    for (Index x = 0; x < size; ++x) row[x * step] = 0;
    for (Index run = 0; run < across_.runs; ++run, patch += across_.length) {
      const Index start = input_position(across_.window, 0, run);
      const auto [first, last] = inside({start, stride, across_.length}, size);
      for (Index i = first; i < last; ++i) row[(start + i * stride) * step] += patch[i];
    }
  }

  const InputGradient& job_;
  const PackedAxis across_;
  const Index channels_, filters_, taps_;  // of one group
  const Index pitch_, bands_;
};

}  // namespace

Status FC_ISA::input_gradient_by_rows(const InputGradient& job) {
  return job.dx.dtype == DType::f32 ? RowTasks<float>(job).run() : RowTasks<double>(job).run();
}

}  // namespace fastconv
