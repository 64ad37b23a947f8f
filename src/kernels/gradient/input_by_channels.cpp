// The input gradient with dx's channels in the lanes: dx[pixel + tap] gains the sum over filters of
// dy[filter][pixel] * weight[filter][tap]. The weights that a vector of channels needs lie side by side for
// each filter, so they are read once, as they lie. That decides the time where they are large and the maps
// small.
#include "kernels/arena.hpp"
#include "kernels/gradient/interface.hpp"
#include "kernels/gradient/taps.hpp"
#include "kernels/math/epilogue.hpp"
#include "kernels/simd/interleave.hpp"
#include "kernels/window.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

// A column is one tap of one vector of channels.
template <class T>
struct Product {
  const T* dy;
  const Index *sources, *targets;  // of each pixel, in dy and in the sums
  Index pixels;
  const Index *filters, *later;  // offsets in dy: to multiply, and unless null to fetch
  Index depth;
  const Vec<T>* weights;  // [filter][column]
  const Index* columns;   // offsets in the sums
  Vec<T>* sums;
};

template <class T, int Columns = kMaxColumns>
FC_NOINLINE void multiply(const Product<T>& product, Index columns) {
  if constexpr (Columns > 1) {
    if (columns < Columns) return multiply<T, Columns - 1>(product, columns);
  }
  Vec<T>* sums[Columns];
  for (int c = 0; c < Columns; ++c) sums[c] = product.sums + product.columns[c];
  multiply_taps<Operand::scalar, Columns>(
      product.dy, [sources = product.sources](Index pixel) { return sources[pixel]; }, 0, product.pixels,
      product.filters, product.depth, reinterpret_cast<const T*>(product.weights),
      [&, targets = product.targets](Index pixel, int column, Vec<T> sum)
          FC_LAMBDA_INLINE { sums[column][targets[pixel]] += sum; },
      product.later);
}

template <class T>
class ChannelTasks {
  static constexpr Index L = kLanes<T>;

 public:
  explicit ChannelTasks(const InputGradient& job)
      : job_(job),
        down_(job.vertical),
        across_(job.horizontal),
        channels_(job.dx.shape[1] / job.groups),
        filters_(job.dy.shape[1] / job.groups),
        area_(down_.kernel * across_.kernel),
        vectors_(ceil_div(ceil_div(channels_, L), job.channel_parts)),
        blocks_(ceil_div(channels_, vectors_ * L)),
        rows_(min(job.task_size, job.dx.shape[2])),
        images_(job.task_size / rows_),
        bands_(ceil_div(job.dx.shape[2], rows_)),
        pieces_(ceil_div(job.dx.shape[0], images_) * bands_),
        pitch_(max(across_.before + job.dx.shape[3], reach(across_, job.dy.shape[3]))),
        epilogue_(job.activation, job.activation_parameter) {}

  Status run() const {
    Arena size;
    carve(size);
    return parallel_for(job_.groups * blocks_ * pieces_, job_.threads, size.used(),
                        [&](Index task, Worker& worker) { run_task(task, worker); });
  }

 private:
  struct Buffers {
    Index *filters, *later, *columns, *slots, *sources, *targets;
    Vec<T>*staged, *weights, *sums;  // the last are [vector of channels][image][row][column], with margins
  };

  // Some rows of dx in some images. Their sums also have the rows from `origin` on that their windows reach.
  struct Piece {
    Index image, images, top, rows, origin, height;
    Index plane(Index pitch) const { return images * height * pitch; }
  };

  Buffers carve(Arena& arena) const {
    const Index columns = vectors_ * area_, margin = reach(down_) - 1;
    const Index pixels = images_ * ceil_div(rows_ + margin, down_.stride) * job_.dy.shape[3];
    return {arena.take<Index>(kChunk),
            arena.take<Index>(kChunk),
            arena.take<Index>(columns),
            arena.take<Index>(2 * columns),
            arena.take<Index>(pixels),
            arena.take<Index>(pixels),
            arena.take<Vec<T>>(area_),
            arena.take<Vec<T>>((pieces_ > 1 ? filters_ : min(filters_, kChunk)) * columns),
            arena.take<Vec<T>>(vectors_ * images_ * (rows_ + 2 * margin) * pitch_)};
  }

  static Index step(const Array& array, int axis) { return array.strides[axis] / Index(sizeof(T)); }

  void run_task(Index task, Worker& worker) const {
    Arena arena(worker.scratch);
    const Buffers buffers = carve(arena);
    const Index block = task / pieces_, group = block / blocks_, channel = block % blocks_ * vectors_ * L;
    const Index channels = min(vectors_ * L, channels_ - channel), columns = ceil_div(channels, L) * area_;
    const bool packed = std::exchange(worker.holds, block) == block;
    Piece piece;
    const Index pixels = list_pixels(task % pieces_, piece, buffers), plane = piece.plane(pitch_);
    for (Index i = 0; i < columns; ++i) {
      const Index row = i % area_ / across_.kernel, column = i % across_.kernel;
      buffers.columns[i] = i / area_ * plane + row * down_.dilation * pitch_ + column * across_.dilation;
    }
    for (Index k = 0; k < kChunk; ++k) {
      buffers.filters[k] = k * step(job_.dy, 1);
      buffers.later[k] = buffers.filters[k] + (job_.channels_last ? (8 + k % 8) * job_.dy.shape[1] : 2 * L);
    }
    __builtin_memset(buffers.sums, 0, ceil_div(channels, L) * plane * kVectorBytes);
    const Index chunk = even_part(filters_, kChunk), width = even_part(columns, kMaxColumns);
    for (Index k = 0; k < filters_; k += chunk) {
      const Index depth = min(chunk, filters_ - k), filter = group * filters_ + k;
      Vec<T>* const weights = buffers.weights + (pieces_ > 1) * k * columns;
      if (!packed) pack(buffers, filter, depth, channel, channels, width, weights);
      for (Index i = 0; i < columns; i += width) {
        multiply<T>({reinterpret_cast<const T*>(job_.dy.data) + filter * step(job_.dy, 1), buffers.sources,
                     buffers.targets, pixels, buffers.filters, i ? nullptr : buffers.later, depth,
                     weights + i * depth, buffers.columns + i, buffers.sums},
                    min(width, columns - i));
      }
    }
    for (Index c = 0; c < channels; c += L)
      write(piece, buffers.sums + c / L * plane, group * channels_ + channel + c, min(L, channels - c));
  }

  Index list_pixels(Index number, Piece& piece, const Buffers& buffers) const {
    piece.image = number / bands_ * images_, piece.images = min(images_, job_.dx.shape[0] - piece.image);
    piece.top = number % bands_ * rows_, piece.rows = min(rows_, job_.dx.shape[2] - piece.top);
    const Index margin = reach(down_) - 1;
    const Inside rows =
        inside({margin - down_.before - piece.top, down_.stride, job_.dy.shape[2]}, piece.rows + margin);
    const Index start = rows.count() ? input_position(down_, rows.first) : piece.top;
    piece.origin = min(start, piece.top);
    piece.height =
        max(rows.count() ? start + reach(down_, rows.count()) : 0, piece.top + piece.rows) - piece.origin;
    const Index width = job_.dy.shape[3], column_step = step(job_.dy, 3), stride = across_.stride;
    Index *sources = buffers.sources, *targets = buffers.targets;
    for (Index n = 0; n < piece.images; ++n) {
      for (Index y = rows.first; y < rows.last; ++y) {
        const Index source = (piece.image + n) * step(job_.dy, 0) + y * step(job_.dy, 2);
        const Index target = (n * piece.height + input_position(down_, y) - piece.origin) * pitch_;
        for (Index x = 0; x < width; ++x)
          *sources++ = source + x * column_step, *targets++ = target + x * stride;
      }
    }
    return sources - buffers.sources;
  }

  // Into [tile of `width` columns][filter][column].
  FC_NOINLINE void pack(const Buffers& buffers, Index filter, Index depth, Index channel, Index channels,
                        Index width, Vec<T>* packed) const {
    const Index area = area_, columns = ceil_div(channels, L) * area, pitch = channels_ * area;
    Index *const starts = buffers.slots, *const steps = starts + columns;
    for (Index i = 0; i < columns; ++i) {
      const Index first = i / width * width;
      starts[i] = first * depth + i - first, steps[i] = min(width, columns - first);
    }
    const T* source = reinterpret_cast<const T*>(job_.weight.data) + filter * pitch + channel * area;
    for (Index k = 0; k < depth; ++k, source += pitch) {
      for (Index c = 0, i = 0; c < channels; c += L) {
        const Index lanes = min(L, channels - c);
        const T* taps = source + c * area;
        for (Index at = 0; at < lanes * area; at += 64 / sizeof(T)) __builtin_prefetch(taps + 6 * pitch + at);
        if (area == 1) {
          buffers.staged[0] = load_first<T>(taps, lanes);
        } else {
          interleave<T>(reinterpret_cast<const char*>(taps), area * sizeof(T), lanes, area, {buffers.staged});
        }
        for (Index tap = 0; tap < area; ++tap, ++i) packed[starts[i] + k * steps[i]] = buffers.staged[tap];
      }
    }
  }

  FC_NOINLINE void write(const Piece& piece, Vec<T>* sums, Index channel, Index lanes) const {
    const Array& dx = job_.dx;
    const Vec<T> bias =
        job_.bias.data ? load_first<T>(job_.bias.data + channel * sizeof(T), lanes) : Vec<T>{};
    const Index width = dx.shape[3], pixel_stride = dx.strides[width > 1 ? 3 : 2];
    const Affine<T> affine{broadcast(epilogue_.prescale), bias * epilogue_.prescale,
                           broadcast(epilogue_.parameter)};
    for (Index n = 0; n < piece.images; ++n) {
      const Index first = (n * piece.height + piece.top - piece.origin) * pitch_ + across_.before;
      epilogue_.apply({sums + first, piece.rows, pitch_}, width, affine, sums,
                      width);  // which drops the margins
      deinterleave<T>(
          sums, piece.rows * width, lanes,
          dx.data + (piece.image + n) * dx.strides[0] + channel * dx.strides[1] + piece.top * dx.strides[2],
          dx.strides[1], pixel_stride, bands_ > 1 ? piece.rows * dx.strides[2] : dx.strides[0]);
    }
  }

  const InputGradient& job_;
  const Window &down_, &across_;
  const Index channels_, filters_;  // of one group
  const Index area_;
  const Index vectors_, blocks_;                // of channels: in a task, and the tasks that a group needs
  const Index rows_, images_, bands_, pieces_;  // in a piece; the pieces of an image, and of the batch
  const Index pitch_;                           // of the sums
  const Epilogue<T> epilogue_;
};

}  // namespace

Status FC_ISA::input_gradient_by_channels(const InputGradient& job) {
  return job.dx.dtype == DType::f32 ? ChannelTasks<float>(job).run() : ChannelTasks<double>(job).run();
}

}  // namespace fastconv
