// dweight[filter][tap] is the sum over pixels of x[pixel + tap] * dy[filter][pixel]: the forward tile, with
// taps as its rows, dy as its weights and pixels as its depth.
#include "kernels/arena.hpp"
#include "kernels/gradient/patch.hpp"
#include "kernels/gradient/taps.hpp"
#include "kernels/math/reducers.hpp"
#include "kernels/simd/interleave.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

template <class T>
struct Product {
  const T* x;
  const Index *tap_offsets, *pixel_offsets, *later_offsets;  // the last is null unless x is read in place
  const Index* order;                                        // which tap each of the offsets is for
  Index taps, depth;
  const T* dy;              // [depth][columns] vectors
  Vec<T>*sums, *bias_sums;  // [column][tap] and [column]; no bias sums if another task has them
};

template <Operand Data, int Columns, class T>
FC_NOINLINE void multiply(const Product<T>& product) {
  multiply_taps<Data, Columns>(
      product.x, [offsets = product.tap_offsets](Index tap) { return offsets[tap]; }, 0, product.taps,
      product.pixel_offsets, product.depth, product.dy,
      [sums = product.sums, taps = product.taps, order = product.order](Index tap, int column, Vec<T> sum)
          FC_LAMBDA_INLINE { sums[column * taps + order[tap]] += sum; },
      product.later_offsets);
  if (!product.bias_sums) return;
  Vec<T> totals[Columns] = {};
  for (Index i = 0; i < product.depth; ++i) {
    FC_UNROLL
    for (int c = 0; c < Columns; ++c) totals[c] += load<T>(product.dy + (i * Columns + c) * kLanes<T>);
  }
  for (int c = 0; c < Columns; ++c) product.bias_sums[c] += totals[c];
}

template <Operand Data, int Columns = kMaxColumns, class T>
void multiply_columns(const Product<T>& product, Index columns) {
  if constexpr (Columns > 1) {
    if (columns < Columns) return multiply_columns<Data, Columns - 1>(product, columns);
  }
  multiply<Data, Columns>(product);
}

template <class T>
class FilterGradientTasks {
  static constexpr Index L = kLanes<T>;

 public:
  explicit FilterGradientTasks(const FilterGradient& job)
      : job_(job),
        plan_(job.plan),
        filter_lanes_(plan_.lanes_hold_filters ? L : 1),
        pixel_lanes_(L / filter_lanes_),
        area_(plan_.vertical.kernel * plan_.horizontal.kernel),
        channels_(job.x.shape[1] / plan_.groups),
        filters_(job.dy.shape[1] / plan_.groups),
        taps_(channels_ * area_),
        patch_(job, round_up(plan_.panel.columns, pixel_lanes_),
               min(channels_, ceil_div(plan_.taps_per_task, area_) + 1)),
        tile_filters_(plan_.tile_columns * filter_lanes_),
        filter_ranges_(ceil_div(filters_, tile_filters_ * plan_.tiles_per_task)),
        tap_ranges_(ceil_div(taps_, plan_.taps_per_task)),
        tile_sums_((plan_.taps_per_task + 1) * plan_.tile_columns),
        panels_{ceil_div(job.dy.shape[0], plan_.panel.images), ceil_div(job.dy.shape[3], plan_.panel.rows),
                ceil_div(job.dy.shape[4], plan_.panel.columns)} {}

  Status run() const {
    Arena size;
    carve(size);
    return parallel_for(job_.sums.shape[0] * plan_.groups * filter_ranges_ * tap_ranges_, job_.threads,
                        size.used(), [&](Index task, Worker& worker) { run_task(task, worker); });
  }

 private:
  struct Buffers {
    Index *tap_offsets, *order, *pixel_offsets, *later_offsets;
    T *patch, *dy;
    Vec<T>* sums;
  };

  Buffers carve(Arena& arena) const {
    const Index depth = plan_.panel.images * plan_.panel.rows * ceil_div(plan_.panel.columns, pixel_lanes_);
    return {arena.take<Index>(plan_.taps_per_task),
            arena.take<Index>(plan_.taps_per_task),
            arena.take<Index>(depth),
            arena.take<Index>(depth),
            arena.take<T>(patch_.elements()),
            arena.take<T>(depth * plan_.tile_columns * L),
            arena.take<Vec<T>>(tile_sums_ * plan_.tiles_per_task)};
  }

  void run_task(Index task, Worker& worker) const {
    Arena arena(worker.scratch);
    const Buffers buffers = carve(arena);
    const auto next_digit = [&](Index base) { return std::exchange(task, task / base) % base; };
    const Index tap = next_digit(tap_ranges_) * plan_.taps_per_task;
    const Index filter = next_digit(filter_ranges_) * tile_filters_ * plan_.tiles_per_task;
    const Index group = next_digit(plan_.groups), slice = task;
    const Index taps = min(plan_.taps_per_task, taps_ - tap);
    const Index channel = tap / area_, channels = (tap + taps - 1) / area_ + 1 - channel;
    if (std::exchange(worker.holds, tap) != tap) list_taps(tap, taps, buffers);

    const auto for_each_tile = [&](auto visit) {
      for (Index i = 0, at = filter; i < plan_.tiles_per_task && at < filters_; ++i, at += tile_filters_) {
        Vec<T>* sums = buffers.sums + i * tile_sums_;
        visit(group * filters_ + at, min(tile_filters_, filters_ - at), sums,
              tap == 0 ? sums + tile_sums_ - plan_.tile_columns : nullptr);
      }
    };
    __builtin_memset(buffers.sums, 0, tile_sums_ * plan_.tiles_per_task * sizeof(Vec<T>));
    const Index first = (job_.first_slice + slice) * plan_.panels_per_slice;
    const Index last = min(first + plan_.panels_per_slice, panels_.images * panels_.rows * panels_.columns);
    for (Index panel = first; panel < last; ++panel) {
      const Panel start{panel / panels_.columns / panels_.rows * plan_.panel.images,
                        panel / panels_.columns % panels_.rows * plan_.panel.rows,
                        panel % panels_.columns * plan_.panel.columns};
      const Panel size{min(plan_.panel.images, job_.dy.shape[0] - start.images),
                       min(plan_.panel.rows, job_.dy.shape[3] - start.rows),
                       min(plan_.panel.columns, job_.dy.shape[4] - start.columns)};
      const T* x = patch_.read(start, size, group * channels_ + channel, channels, buffers.patch);
      const Index depth = list_pixels(size, buffers.pixel_offsets);
      const Index* later = patch_.in_place() ? list_later(depth, buffers) : nullptr;
      for_each_tile([&](Index at, Index count, Vec<T>* sums, Vec<T>* bias_sums) {
        const Product<T> product{x,
                                 buffers.tap_offsets,
                                 buffers.pixel_offsets,
                                 std::exchange(later, nullptr),
                                 buffers.order,
                                 taps,
                                 depth,
                                 buffers.dy,
                                 sums,
                                 bias_sums};
        const T* dy = reinterpret_cast<const T*>(job_.dy.data) + start.images * dy_step(0) + at * dy_step(1) +
                      start.rows * dy_step(3) + start.columns * dy_step(4);
        if (plan_.lanes_hold_filters) {
          pack_filter_lanes(dy, size, count, buffers.dy);
          multiply_columns<Operand::scalar>(product, ceil_div(count, L));
        } else {
          pack_row_lanes(dy, size, count, buffers.dy);
          multiply_columns<Operand::vector>(product, count);
        }
      });
    }
    T* weights = reinterpret_cast<T*>(job_.sums.data) + slice * job_.sums.shape[1];
    T* biases = weights + job_.dy.shape[1] * taps_;
    for_each_tile([&](Index at, Index count, Vec<T>* sums, Vec<T>* bias_sums) {
      write_sums(sums, taps, count, weights + at * taps_ + tap, taps_);
      if (bias_sums) write_sums(bias_sums, 1, count, biases + at, 1);
    });
  }

  Index dy_step(int axis) const { return job_.dy.strides[axis] / Index(sizeof(T)); }

  // Where channels lie side by side they go first, so that a register tile reads one cache line of each
  // pixel.
  void list_taps(Index first, Index count, const Buffers& buffers) const {
    const Index width = plan_.horizontal.kernel, step = patch_.steps.channel;
    for (Index start = 0, listed = 0; start < min(area_, count); ++start) {
      const Index tap = first % area_ + start;
      Index offset = tap / area_ * step + patch_.tap_offset(tap % area_ / width, tap % width);
      for (Index i = start; i < count; i += area_, offset += step) {
        const Index place = step == 1 ? listed++ : i;
        buffers.tap_offsets[place] = offset, buffers.order[place] = i;
      }
    }
  }

  Index list_pixels(const Panel& size, Index* offsets) const {
    const Steps steps = patch_.steps;
    Index count = 0;
    for (Index n = 0; n < size.images; ++n) {
      for (Index y = 0; y < size.rows; ++y) {
        for (Index x = 0; x < size.columns; x += pixel_lanes_) {
          offsets[count++] = n * steps.image + y * steps.row + x * steps.column;
        }
      }
    }
    return count;
  }

  // The first product to read x in place fetches it for the next register tiles, each channel in turn.
  const Index* list_later(Index depth, const Buffers& buffers) const {
    const Index channels = ceil_div(tap_rows(plan_.tile_columns), area_), step = patch_.steps.channel;
    for (Index i = 0, turn = 0; i < depth; ++i, turn = turn + 1 < channels ? turn + 1 : 0)
      buffers.later_offsets[i] = buffers.pixel_offsets[i] + (step == 1 ? L : channels + turn) * step;
    return buffers.later_offsets;
  }

  void pack_filter_lanes(const T* dy, const Panel& size, Index filters, T* packed) const {
    const Index pixels = size.rows * size.columns, width = round_up(filters, L);
    const Index filter_step = dy_step(1), pixel_step = dy_step(job_.dy.shape[4] > 1 ? 4 : 3);
    for (Index n = 0; n < size.images; ++n, dy += dy_step(0), packed += pixels * width) {
      for (Index k = 0; k < filters; k += L) {
        const Index count = min(L, filters - k);
        if (filter_step == 1) {
          for (Index i = 0; i < pixels; ++i) {
            store(packed + i * width + k, load_first<T>(dy + i * pixel_step + k, count));
          }
        } else {
          interleave<T>(reinterpret_cast<const char*>(dy + k * filter_step), filter_step * sizeof(T), count,
                        pixels, {reinterpret_cast<Vec<T>*>(packed + k), width / L});
        }
      }
    }
  }

  void pack_row_lanes(const T* dy, const Panel size, Index filters, T* packed) const {
    const Index image_step = dy_step(0), filter_step = dy_step(1), row_step = dy_step(3);
    const Index column_step = dy_step(4);
    for (Index k = 0; k < filters; ++k) {
      T* target = packed + k * L;
      for (Index n = 0; n < size.images; ++n) {
        const T* row = dy + n * image_step + k * filter_step;
        for (Index y = 0; y < size.rows; ++y, row += row_step) {
          for (Index x = 0; x < size.columns; x += L, target += filters * L) {
            const Index count = min(L, size.columns - x);
            store(target, column_step == 1 ? load_first<T>(row + x, count) : Vec<T>{});
            for (Index i = 0; column_step != 1 && i < count; ++i) target[i] = row[(x + i) * column_step];
          }
        }
      }
    }
  }

  void write_sums(const Vec<T>* sums, Index taps, Index filters, T* target, Index filter_step) const {
    for (Index k = 0; k < filters; k += filter_lanes_, sums += taps) {
      T* filter = target + k * filter_step;
      if (plan_.lanes_hold_filters) {
        deinterleave<T>(sums, taps, min(L, filters - k), reinterpret_cast<char*>(filter),
                        filter_step * sizeof(T), sizeof(T));
      } else {
        for (Index tap = 0; tap < taps; ++tap) filter[tap] = across_lanes<Sum<T>>(sums[tap])[0];
      }
    }
  }

  const FilterGradient& job_;
  const FilterGradientPlan& plan_;
  const Index filter_lanes_, pixel_lanes_;
  const Index area_, channels_, filters_, taps_;  // of one group
  const Patch<T> patch_;
  const Index tile_filters_, filter_ranges_, tap_ranges_, tile_sums_;
  const Panel panels_;  // how many there are along each axis
};

}  // namespace

Status FC_ISA::filter_gradient(const FilterGradient& job) {
  if (job.sums.dtype == DType::f32) return FilterGradientTasks<float>(job).run();
  return FilterGradientTasks<double>(job).run();
}

}  // namespace fastconv
