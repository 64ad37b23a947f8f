// The input gradient with channels first, and lanes along the rows. Pixels a stride apart form a phase, which
// is a unit-stride convolution of dy with a few of the taps. A band of dy is copied between margins of zeros,
// so that its rows are one run, and the phases of a few channels are then interleaved while still in cache.
#include "kernels/arena.hpp"
#include "kernels/gradient/interface.hpp"
#include "kernels/io/convert.hpp"
#include "kernels/simd/tile.hpp"
#include "kernels/window.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

constexpr int kMostChannels = kRegisters * 3 / 16;  // in a register tile
constexpr int vectors_for(int channels) { return 2 * channels <= kMostChannels ? 8 : 4; }

// Pixel i * stride + phase(tap) of dx has that tap's share of output i + shift(tap).
struct PhasedAxis : Window {
  PhasedAxis(const Window& window, Index size)
      : Window(window), cells(ceil_div(size, stride)), lowest(shift(kernel - 1)), highest(shift(0)) {}

  Index phase(Index tap) const { return ((tap * dilation - before) % stride + stride) % stride; }
  Index shift(Index tap) const { return (phase(tap) + before - tap * dilation) / stride; }

  const Index cells, lowest, highest;
};

template <class T>
struct Product {
  const T *dy, *weights;  // the latter are [depth][channel]
  const Index* offsets;
  Index depth;
  T* sums;  // [channel][cell]
  Index channel_step;
};

// Returns how many vectors it took: as many as it has registers for, of those that are left.
template <int Channels, int Vectors = vectors_for(Channels), class T>
FC_NOINLINE Index multiply(const Product<T>& product, Index left) {
  constexpr int L = kLanes<T>, kFewer = Vectors > 4 ? Vectors - 2 : Vectors - 1;
  if constexpr (Vectors > 1) {
    if (left < Vectors) return multiply<Channels, kFewer>(product, left);
  }
  const T *rows[Vectors], *weights = product.weights;
  for (int v = 0; v < Vectors; ++v) rows[v] = product.dy + v * L;
  for (Index k = 0; k < product.depth; k += kChunk) {
    Vec<T> sums[Vectors][Channels] = {};
    weights = accumulate<Operand::vector, Operand::scalar>(sums, rows, product.offsets + k,
                                                           min(kChunk, product.depth - k), weights);
    T* target = product.sums;
    const Index step = product.channel_step;
    FC_UNROLL
    for (int c = 0; c < Channels; ++c, target += step) {
      FC_UNROLL
      for (int v = 0; v < Vectors; ++v)
        store(target + v * L, k ? load<T>(target + v * L) + sums[v][c] : sums[v][c]);
    }
  }
  return Vectors;
}

template <class T, int Channels = kMostChannels>
auto multiplier(Index channels) -> Index (*)(const Product<T>&, Index) {
  if constexpr (Channels > 1) {
    if (channels < Channels) return multiplier<T, Channels - 1>(channels);
  }
  return multiply<Channels, vectors_for(Channels), T>;
}

template <class T>
class PhaseTasks {
  static constexpr Index L = kLanes<T>;

 public:
  explicit PhaseTasks(const InputGradient& job)
      : job_(job),
        down_(job.vertical, job.dx.shape[2]),
        across_(job.horizontal, job.dx.shape[3]),
        channels_(job.dx.shape[1] / job.groups),
        filters_(job.dy.shape[1] / job.groups),
        area_(down_.kernel * across_.kernel),
        phases_(down_.stride * across_.stride),
        tiles_(ceil_div(channels_, kMostChannels)),
        margin_(max<Index>(-across_.lowest, 0)),
        pitch_(max(across_.cells,
                   job.dy.shape[3] + max(margin_, across_.cells + across_.highest - job.dy.shape[3]))),
        // An odd number of vectors, so that filters fall in different sets of L1.
        plane_((ceil_div((job.task_size + down_.highest - down_.lowest) * pitch_ + margin_, L) | 1) * L),
        cells_(round_up(job.task_size * pitch_, L) + L) {}

  Status run() const {
    Arena size;
    carve(size);
    const int packers = job_.dy.shape[1] * channels_ * area_ > 1 << 15 ? job_.threads : 1;
    const Status packed =
        parallel_for(job_.groups * tiles_, packers, size.used(), [&](Index task, Worker& worker) {
          pack_weights(buffers_of(worker, false), task / tiles_, task % tiles_);
        });
    if (packed != Status::ok) return packed;
    const Index bands = ceil_div(down_.cells, job_.task_size), parts = job_.channel_parts;
    return parallel_for(job_.dx.shape[0] * job_.groups * bands * parts, job_.threads, size.used(),
                        [&](Index task, Worker& worker) {
                          const Buffers buffers = buffers_of(worker, true);
                          const Index band = task / parts, map = band / bands, part = task % parts;
                          const Index first = band % bands * job_.task_size;
                          const Index rows = min(job_.task_size, down_.cells - first);
                          if (std::exchange(worker.holds, band) != band)
                            copy_band(buffers.dy, map, first, rows);
                          for (Index tile = part * tiles_ / parts; tile < (part + 1) * tiles_ / parts; ++tile)
                            run_tile(buffers, map, first, rows, tile);
                        });
  }

 private:
  // For a vector of a row of dx that starts at some phase: each lane's cell, and its phase.
  struct Interleaving {
    Permutation<T> cells;
    Vec<Bits<T>> phases;
  };

  struct Buffers {
    Index *taps, *starts;  // the taps in the order of their phases, and where each phase's start
    Index* offsets;        // in dy: [phase][filter][tap]
    Interleaving* interleavings;
    T *dy, *sums;  // [filter][row][column] and [phase][channel][cell]
  };

  Index copy_size() const { return filters_ * plane_ + max<Index>(across_.highest, 0) + 2 * L; }

  Buffers carve(Arena& arena) const {
    return {arena.take<Index>(area_),
            arena.take<Index>(phases_ + 1),
            arena.take<Index>(filters_ * area_),
            arena.take<Interleaving>(across_.stride),
            arena.take<T>(copy_size()),
            arena.take<T>(phases_ * kMostChannels * cells_)};
  }

  Buffers buffers_of(Worker& worker, bool multiplies) const {
    Arena arena(worker.scratch);
    const Buffers buffers = carve(arena);
    if (worker.holds >= 0) return buffers;
    Index count = 0, *offset = buffers.offsets;
    for (Index phase = 0; phase < phases_; ++phase) {
      const Index first = buffers.starts[phase] = count, *const own = offset;
      for (Index i = 0; i < down_.kernel; ++i) {
        for (Index j = 0; j < across_.kernel && down_.phase(i) == phase / across_.stride; ++j) {
          if (across_.phase(j) != phase % across_.stride) continue;
          buffers.taps[count++] = i * across_.kernel + j;
          *offset++ = (down_.shift(i) - down_.lowest) * pitch_ + across_.shift(j) + margin_;
        }
      }
      for (const Index* earlier = own; offset < own + filters_ * (count - first);)
        *offset++ = *earlier++ + plane_;
    }
    buffers.starts[phases_] = count;
    if (!multiplies) return worker.holds = 0, buffers;
    for (Index start = 0; start < across_.stride; ++start) {
      for (Index lane = 0, cell = 0, phase = start; lane < L; ++lane) {
        buffers.interleavings[start].cells.set(lane, cell), buffers.interleavings[start].phases[lane] = phase;
        if (++phase == across_.stride) phase = 0, ++cell;
      }
    }
    fill_run(buffers.dy, copy_size(), T(0));
    return buffers;
  }

  Index first_channel(Index tile) const { return tile * channels_ / tiles_; }
  T* packed_weights(Index group, Index tile) const {
    return reinterpret_cast<T*>(job_.packed.data) +
           (group * channels_ + first_channel(tile)) * filters_ * area_;
  }

  void pack_weights(const Buffers& buffers, Index group, Index tile) const {
    const Index channels = first_channel(tile + 1) - first_channel(tile), area = area_, filters = filters_;
    const T* source = reinterpret_cast<const T*>(job_.weight.data) +
                      (group * filters * channels_ + first_channel(tile)) * area;
    T* const packed = packed_weights(group, tile);
    // A few filters at a time, so that their lines stay in L1 from tap to tap.
    for (Index first_filter = 0; first_filter < filters; first_filter += 8) {
      const Index count = min<Index>(8, filters - first_filter), step = channels_ * area;
      for (Index phase = 0; phase < phases_; ++phase) {
        const Index first = buffers.starts[phase], taps = buffers.starts[phase + 1] - first;
        for (Index t = 0; t < taps; ++t) {
          const T* from = source + first_filter * step + buffers.taps[first + t];
          T* to = packed + (first * filters + first_filter * taps + t) * channels;
          for (Index k = 0; k < count; ++k, from += step, to += taps * channels) {
            __builtin_prefetch(from + 8 * step + (first + t) * (channels - 1));
            FC_UNROLL
            for (int c = 0; c < kMostChannels; ++c) {
              if (c < channels) to[c] = from[c * area];
            }
          }
        }
      }
    }
  }

  FC_NOINLINE void copy_band(T* copy, Index map, Index first, Index rows) const {
    const Index height = job_.dy.shape[2], width = job_.dy.shape[3], pitch = pitch_,
                whole = (width - 1) / L * L;
    const Index top = first + down_.lowest, bottom = first + rows + down_.highest;
    const T* plane = reinterpret_cast<const T*>(job_.dy.data) + map * filters_ * height * width;
    for (Index k = 0; k < filters_; ++k, plane += height * width) {
      T* target = copy + k * plane_ + margin_;
      for (Index y = top; y < bottom; ++y, target += pitch) {
        if (y < 0 || y >= height) {
          fill_run(target, width, T(0));
          continue;
        }
        const T* row = plane + y * width;
        for (Index x = 0; x <= whole; x += L) __builtin_prefetch(row + x + 4 * height * width);
        for (Index x = 0; x < whole; x += L) store(target + x, load<T>(row + x));
        store_first(target + whole, load_first<T>(row + whole, width - whole), width - whole);
      }
    }
  }

  void run_tile(const Buffers& buffers, Index map, Index first, Index rows, Index tile) const {
    const Index channel = first_channel(tile), channels = first_channel(tile + 1) - channel;
    const Index height = job_.dx.shape[2], width = job_.dx.shape[3], top = first * down_.stride;
    const Index lines = min(rows * down_.stride, height - top),
                vectors = ceil_div((rows - 1) * pitch_ + across_.cells, L);
    T* const dx = reinterpret_cast<T*>(job_.dx.data) + ((map * channels_ + channel) * height + top) * width;
    const auto multiply_some = multiplier<T>(channels);
    const T* const weights = packed_weights(map % job_.groups, tile);
    // Each product fetches a part of dx, in proportion to its length.
    const Index fetched = ceil_div(lines * width, area_ * vectors);
    Index at = 0, allowed = 0;
    for (Index phase = 0; phase < phases_; ++phase) {
      const Index start = buffers.starts[phase] * filters_,
                  taps = buffers.starts[phase + 1] - buffers.starts[phase];
      Product<T> product{buffers.dy,
                         weights + start * channels,
                         buffers.offsets + start,
                         taps * filters_,
                         buffers.sums + phase * kMostChannels * cells_,
                         cells_};
      for (Index left = taps ? vectors : 0; left > 0;) {
        const Index done = multiply_some(product, left == 5 ? 3 : left);
        left -= done, product.dy += done * L, product.sums += done * L;
        for (allowed = min(allowed + fetched * taps * done, lines * width); at < allowed;
             at += 64 / sizeof(T)) {
          for (Index c = 0; c < channels; ++c) __builtin_prefetch(dx + c * height * width + at, 0, 2);
        }
      }
    }
    for (Index c = 0; c < channels; ++c) {
      const T* sums = buffers.sums + c * cells_;
      T* target = dx + c * height * width;
      switch (across_.stride) {
        case 1:
          interleave_phases<1>(buffers, sums, lines, target);
          break;
        case 2:
          interleave_phases<2>(buffers, sums, lines, target);
          break;
        case 3:
          interleave_phases<3>(buffers, sums, lines, target);
          break;
        case 4:
          interleave_phases<4>(buffers, sums, lines, target);
          break;
        default:
          interleave_phases<0>(buffers, sums, lines, target);
      }
    }
  }

  // A Stride of 0 is left to run time.
  template <int Stride>
  FC_NOINLINE void interleave_phases(const Buffers& buffers, const T* sums, Index lines, T* row) const {
    const Index stride = Stride ? Stride : across_.stride, width = job_.dx.shape[3],
                step = kMostChannels * cells_;
    const Interleaving* const interleavings = buffers.interleavings;
    const Index whole_cells = L / stride, extra = L % stride;
    for (Index y = 0, row_phase = 0; y < lines; ++y, row += width) {
      const Index* starts = buffers.starts + row_phase * stride;
      const T* cell = sums + row_phase * stride * step;
      if (++row_phase == down_.stride) row_phase = 0, sums += pitch_;
      if (starts[0] == starts[stride]) {
        fill_run(row, width, T(0));
        continue;
      }
      unsigned present = 0;  // the phases that have taps
      for (Index p = 0; p < stride; ++p) present |= unsigned(starts[p] < starts[p + 1]) << p;
      const auto phase = [&](Index p) FC_LAMBDA_INLINE {
        return present >> p & 1 ? load<T>(cell + p * step) : Vec<T>{};
      };
      for (Index x = 0, start = 0; x < width; x += L, cell += whole_cells) {
        Vec<T> values = phase(0);
        if constexpr (Stride == 2) {
          values = shuffle<Zip<L, L, 0>>(values, phase(1));
        } else if constexpr (Stride != 1) {
          const Interleaving lanes = interleavings[start];
          values = lanes.cells(values);
          for (Index p = 1; p < stride; ++p)
            values = lanes.phases == Bits<T>(p) ? lanes.cells(phase(p)) : values;
          if ((start += extra) >= stride) start -= stride, ++cell;
        }
        x + L <= width ? store(row + x, values) : store_first(row + x, values, width - x);
      }
    }
  }

  const InputGradient& job_;
  const PhasedAxis down_, across_;
  const Index channels_, filters_;  // of one group
  const Index area_, phases_, tiles_;
  const Index margin_, pitch_, plane_;  // of the copy of dy
  const Index cells_;                   // the room for one phase of one channel
};

}  // namespace

Status FC_ISA::input_gradient_by_phases(const InputGradient& job) {
  return job.dx.dtype == DType::f32 ? PhaseTasks<float>(job).run() : PhaseTasks<double>(job).run();
}

}  // namespace fastconv
