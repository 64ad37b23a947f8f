// Cuts an array with dense rows into the tasks of a fused filter.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/filter/fused.hpp"
#include "kernels/filter/separable_finish.hpp"
#include "kernels/window.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

// An image is a volume of one plane, with no pass along its depth.
struct FusedAxis {
  Index size = 1, from = 0, to = 0;  // the strides of the input and the output, in bytes
  Index taps = 1, before = 0, block = 1;
  Boundary boundary = Boundary::nearest;

  FC_INLINE Index place(Index i) const { return fold(i, size, boundary); }
};

struct FusedTile {
  const char* x;
  char* out;
  Index first[3], end[3];
};

struct FusedVolume {
  explicit FusedVolume(const SeparableFilter& filter) : filter(filter) {
    for (int p = 0; p < filter.pass_count; ++p) {
      const LinePass& pass = filter.passes[p];
      const int a = pass.axis;
      axes[3 - filter.x.rank + a] = {filter.x.shape[a], filter.x.strides[a], filter.out.strides[a], pass.size,
                                     pass.before,       filter.x.shape[a],   pass.boundary};
    }
  }

  // Calls visit(tile, scratch) for each block.
  template <class Visitor>
  Status for_each_tile(std::size_t scratch, Visitor visit) const {
    const int batches = filter.x.rank - filter.pass_count;
    Index tasks = 1, elements = 1;
    for (const FusedAxis& axis : axes) tasks *= ceil_div(axis.size, axis.block);
    for (int a = 0; a < filter.x.rank; ++a)
      elements *= filter.x.shape[a], tasks *= a < batches ? filter.x.shape[a] : 1;
    const int threads = int(min<double>(filter.threads, 1 + elements / filter.cycles_worth_a_thread));
    return parallel_for(tasks, threads, scratch, [&](Index task, Worker& worker) {
      FusedTile tile{filter.x.data, filter.out.data, {}, {}};
      // Neighbours along the first axis with a pass come in turn, since they share the most input.
      for (int a = 0; a < 3; ++a) {
        const Index count = ceil_div(axes[a].size, axes[a].block);
        tile.first[a] = task % count * axes[a].block, task /= count;
        tile.end[a] = min(tile.first[a] + axes[a].block, axes[a].size);
      }
      for (int a = batches - 1; a >= 0; task /= filter.x.shape[a--]) {
        const Index i = task % filter.x.shape[a];
        tile.x += i * filter.x.strides[a], tile.out += i * filter.out.strides[a];
      }
      visit(tile, worker.scratch);
    });
  }

  const SeparableFilter& filter;
  FusedAxis axes[3];
};

template <class T, class Stored>
FC_INLINE Vec<T> load_as(const void* source) {
  if constexpr (sizeof(T) == 8 && sizeof(Stored) == 4) {
    HalfOfFloats half;
    __builtin_memcpy(&half, source, sizeof half);
    return doubles(half);
  } else {
    return load_widened<T, Stored>(source);
  }
}

}  // namespace
}  // namespace fastconv
