// Sums, means, maxima and minima over windows in any number of dimensions: splits the output into tiles, has
// each one reduced, and applies the padding value and the divisor.
#include "kernels/pool/separable.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

// How many positions of an output's window lie in [first, last).
FC_INLINE double overlap(const PoolAxis& axis, Index output, Index first, Index last) {
  return double(
      inside({input_position(axis, output) - first, axis.dilation, axis.kernel}, last - first).count());
}
FC_INLINE double counted(const PoolAxis& axis, Index output) {
  return overlap(axis, output, axis.counted_first, axis.counted_last);
}
FC_INLINE double present(const PoolAxis& axis, Index output) { return overlap(axis, output, 0, axis.size); }

class TileWorker {
 public:
  TileWorker(const ReduceArguments& arguments, const Steps& steps, Arena& arena)
      : arguments_(arguments),
        plan_(*arguments.plan),
        steps_(steps),
        planes_(plan_.axes[plan_.rank - 4]),
        rows_(plan_.axes[plan_.rank - 3]),
        columns_(plan_.axes[plan_.rank - 2]),
        channels_(plan_.axes[plan_.rank - 1]),
        reducer_(plan_, steps, arena),
        factors_(arena.take<char>(2 * reducer_.buffer_bytes())),
        packed_(arena.take<char>(2 * reducer_.buffer_bytes())),
        line_factors_(arena.take<double>(planes_.tile * rows_.tile)) {}

  void run(Index first_tile, Index count) {
    for (Index a = plan_.rank - 1; a >= 0; --a) {
      const Index tiles = ceil_div(plan_.axes[a].outputs, plan_.axes[a].tile);
      corner_[a] = first_tile % tiles * plan_.axes[a].tile;
      first_tile /= tiles;
    }
    for (; count > 0; --count) {
      run_tile();
      for (Index a = plan_.rank - 1; a >= 0 && (corner_[a] += plan_.axes[a].tile) >= plan_.axes[a].outputs;
           --a) {
        corner_[a] = 0;
      }
    }
  }

 private:
  void run_tile() {
    const Index* inner = corner_ + plan_.rank - 4;
    Tile tile;
    tile.input = arguments_.input;
    tile.first_plane = inner[0], tile.planes = min(planes_.tile, planes_.outputs - inner[0]);
    tile.first_row = inner[1], tile.rows = min(rows_.tile, rows_.outputs - inner[1]);
    tile.first_column = inner[2], tile.columns = min(columns_.tile, columns_.outputs - inner[2]);
    const Index line_offset = tile.first_column * columns_.stride * columns_.input_step;
    tile.ahead = {plan_.ahead_distance + (plan_.ahead_rate - 1) * line_offset, plan_.ahead_rate};
    char* output = arguments_.output;
    for (Index a = 0; a < plan_.rank; ++a) output += corner_[a] * plan_.axes[a].output_step;
    Taps outer[ReducePlan::kMaxAxes - 3];
    for (Index a = 0; a < plan_.rank - 4; ++a) {
      const PoolAxis& axis = plan_.axes[a];
      const Run run = run_from(axis, corner_[a], corner_[a] + 1);
      tile.input += run.start * axis.input_step;
      tile.outer = outer[a + 1] = outer[a].times(run.taps, axis.dilation * axis.input_step);
    }

    const Index size = steps_.output_size, width = tile.columns * channels_.size;
    const bool scattered = channels_.output_step != size || columns_.output_step != channels_.size * size;
    const Grid target{output, planes_.output_step, rows_.output_step};
    Finish finish{};
    finish.target = scattered ? Grid{packed_, tile.rows * width * size, width * size} : target;
    finish.extent = {tile.planes, tile.rows, width};
    finish.flip = steps_.flip;
    finish.divisor = plan_.divisor, finish.reciprocal = plan_.reciprocal;
    finish.scale = steps_.scaled_values.adjustment.scale;
    if (plan_.divisor_kind == Divisor::counted_positions) count_positions(tile, finish);
    if (plan_.divisor_kind == Divisor::values_not_nan) count_values(tile, finish);
    if (!steps_.direct) finish.source = reduce(tile, steps_.values);
    if (!(steps_.direct ? reduce_directly(tile, finish) : steps_.finish(flattened(finish)))) {
      finish.source = reduce(tile, steps_.scaled_values);
      steps_.repair(flattened(finish));
    }
    if (scattered) scatter(tile, target);
  }

  bool reduce_directly(const Tile& tile, const Finish& finish) const {
    const Index start = tile.first_column * columns_.stride - columns_.before, channels = channels_.size;
    Tap listed[kMaxTaps];
    Direct direct;
    direct.factors = finish.factors.data, direct.reciprocal = plan_.reciprocal;
    direct.windows = {plan_.windows_per_step, columns_.kernel, columns_.stride, columns_.dilation, channels};
    direct.first_valid = max<Index>(-start, 0) * channels;
    direct.last_valid = min(reach(columns_, tile.columns), columns_.size - start) * channels;
    PoolAxis rows = rows_;
    Tile part = tile;
    if (plan_.direct == DirectPass::sliding) {
      // The rows are the kernel's business, so here each is a window by itself and lies inside the array.
      const Index top = tile.first_row * rows.stride - rows.before;
      direct.first_row = -top, direct.last_row = rows.size - top;
      part.input -= rows.before * rows.input_step;
      rows.kernel = 1, rows.before = 0, rows.size = rows.outputs;
    }
    bool finite = true;
    for_each_part(part, planes_, rows, tile.first_row, tile.rows,
                  [&](const Grid& source, const Taps& taps, const Run& deep, const Run& down) {
                    const Index p = deep.output - tile.first_plane, r = down.output - tile.first_row;
                    const Extent extent{deep.count, down.count, finish.extent.width};
                    if (taps.total() == 0) return steps_.clear(finish.target.from(p, r), extent);
                    taps.list(0, taps.total(), listed);
                    direct.fold = {source.at(start * columns_.input_step),
                                   finish.target.from(p, r),
                                   extent,
                                   listed,
                                   taps.total(),
                                   {steps_.direct_flip, 0, 0},
                                   tile.ahead};
                    direct.row_divisors = line_factors_ + p * tile.rows + r;
                    direct.divisor = direct.factors ? *direct.row_divisors : plan_.divisor;
                    finite &= steps_.direct(direct);
                  });
    return finite;
  }

  // Joins lines that follow each other without a gap, in the source and in the target.
  Finish flattened(Finish finish) const {
    auto& [planes, rows, width] = finish.extent;
    const auto spaced = [&](Index Grid::* step, Index elements) {
      return finish.source.*step == elements * steps_.size &&
             finish.target.*step == elements * steps_.output_size;
    };
    if (finish.line_factors || (rows > 1 && !spaced(&Grid::row, width))) return finish;
    width *= rows, rows = 1;
    if (spaced(&Grid::plane, width)) width *= planes, planes = 1;
    return finish;
  }

  Grid reduce(const Tile& tile, const Loading& loading) {
    const Grid results = reducer_.reduce(tile, loading);
    if (plan_.filled) absorb_fill(tile, loading, results);
    return results;
  }

  // Only the last block along an axis can reach past the array.
  void absorb_fill(const Tile& tile, const Loading& loading, const Grid& results) const {
    char fill[8];
    const Tap tap{};
    const Index pixel = channels_.size * steps_.size;
    reducer_.fold(loading, {{(char*)plan_.fill, 0, 0}, {fill, 0, 0}, {1, 1, 1}, &tap, 1, {}, {}});
    double area = 1, outer = 1;
    for (Index a = 0; a < plan_.rank; ++a) area *= plan_.axes[a].kernel;
    for (Index a = 0; a < plan_.rank - 4; ++a) outer *= present(plan_.axes[a], corner_[a]);
    const Index others = tile.columns - 1;
    const double last_columns = present(columns_, tile.first_column + others);
    for (Index p = 0; p < tile.planes; ++p) {
      for (Index r = 0; r < tile.rows; ++r) {
        const double lines =
            outer * present(planes_, tile.first_plane + p) * present(rows_, tile.first_row + r);
        const double missing = area - lines * columns_.kernel, last_missing = area - lines * last_columns;
        char* line = results.line(p, r);
        if (missing > 0) steps_.absorb(line, others * channels_.size, fill, missing);
        if (last_missing > 0) steps_.absorb(line + others * pixel, channels_.size, fill, last_missing);
      }
    }
  }

  template <class Out>
  void count_columns(const Tile& tile) const {
    Out* factor = reinterpret_cast<Out*>(factors_);
    for (Index x = 0; x < tile.columns; ++x, factor += channels_.size) {
      fill_run(factor, channels_.size, Out(counted(columns_, tile.first_column + x)));
    }
  }

  void count_positions(const Tile& tile, Finish& finish) {
    if (counted_column_ != tile.first_column) {
      steps_.output_size == 4 ? count_columns<float>(tile) : count_columns<double>(tile);
      counted_column_ = tile.first_column;
    }
    double outer = 1;
    for (Index a = 0; a < plan_.rank - 4; ++a) outer *= counted(plan_.axes[a], corner_[a]);
    for (Index r = 0; r < tile.rows; ++r) line_factors_[r] = outer * counted(rows_, tile.first_row + r);
    for (Index p = tile.planes - 1; p >= 0; --p) {
      const double depth = counted(planes_, tile.first_plane + p);
      for (Index r = 0; r < tile.rows; ++r) line_factors_[p * tile.rows + r] = depth * line_factors_[r];
    }
    finish.factors = {factors_, 0, 0};
    finish.line_factors = line_factors_;
  }

  void count_values(Tile tile, Finish& finish) {
    tile.ahead.distance = 0;  // the pass over the values does the fetching
    const Grid counts = reduce(tile, steps_.counts);
    __builtin_memcpy(factors_, counts.data, tile.planes * counts.plane);
    finish.factors = {factors_, counts.plane, counts.row};
  }

  // For an output whose memory order is not the input's.
  void scatter(const Tile& tile, const Grid& target) const {
    visit_dtype(plan_.output_type, [&](auto type) {
      constexpr Index kSize = sizeof(typename decltype(type)::type);
      const char* source = packed_;
      for (Index line = 0; line < tile.planes * tile.rows; ++line) {
        char* pixel = target.line(line / tile.rows, line % tile.rows);
        for (Index x = 0; x < tile.columns; ++x, pixel += columns_.output_step) {
          for (Index c = 0; c < channels_.size; ++c, source += kSize) {
            __builtin_memcpy(pixel + c * channels_.output_step, source, kSize);
          }
        }
      }
    });
  }

  const ReduceArguments& arguments_;
  const ReducePlan& plan_;
  const Steps& steps_;
  const PoolAxis &planes_, &rows_, &columns_, &channels_;
  SeparableReducer reducer_;
  char *const factors_, *const packed_;
  double* const line_factors_;
  Index corner_[ReducePlan::kMaxAxes];  // the tile's first output along each axis
  Index counted_column_ = -1;
};

}  // namespace

Status FC_ISA::reduce_windows(const ReduceArguments& arguments) {
  const ReducePlan& plan = *arguments.plan;
  const Steps steps = choose_steps(plan);
  Index tiles = 1;
  for (Index a = 0; a < plan.rank; ++a) tiles *= ceil_div(plan.axes[a].outputs, plan.axes[a].tile);
  Arena sizing;
  TileWorker(arguments, steps, sizing);
  const auto run = [&](Index task, Worker& worker) {
    Arena arena(worker.scratch);
    const Index first = task * plan.tiles_per_task;
    TileWorker(arguments, steps, arena).run(first, min(plan.tiles_per_task, tiles - first));
  };
  return parallel_for(ceil_div(tiles, plan.tiles_per_task), arguments.threads, sizing.used(), run);
}

}  // namespace fastconv
