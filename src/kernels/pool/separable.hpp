// Reduces the windows of one tile in two passes. The first folds whole lines, over every axis but the last,
// into scratch. The second runs along that scratch as if it were one long line, so short rows waste no lanes.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/pool/steps.hpp"

namespace fastconv {
namespace {

class SeparableReducer {
 public:
  SeparableReducer(const ReducePlan& plan, const Steps& steps, Arena& arena)
      : plan_(plan),
        steps_(steps),
        planes_(plan.axes[plan.rank - 4]),
        rows_(plan.axes[plan.rank - 3]),
        columns_(plan.axes[plan.rank - 2]),
        channels_(plan.axes[plan.rank - 1].size),
        pixel_(channels_ * steps.size),
        buffer_bytes_(
            round_up(planes_.tile * rows_.tile * pitch(columns_.tile) * pixel_ + 2 * kOverrun, 64)) {
    lines_ = arena.take<char>(buffer_bytes_);
    for (char*& buffer : work_) buffer = arena.take<char>(buffer_bytes_);
    Index across = plan.piece ? columns_.kernel / plan.piece : 1, levels = 0;
    for (Index a = 0; a < plan.rank - 2; ++a) across *= min(plan.axes[a].kernel, plan.axes[a].size);
    const Index along = plan.piece                                            ? pitch(1)
                        : columns_.kernel > kSlidingOverlap * columns_.stride ? 1
                                                                              : columns_.kernel;
    for (Index taps = max(across, along); taps > kFanIn; taps = ceil_div(taps, kFanIn)) {
      ++levels;
    }
    partials_ = arena.take<char>(levels * kFanIn * buffer_bytes_);
  }

  Index buffer_bytes() const { return buffer_bytes_; }

  // The results stay valid until the next call.
  Grid reduce(const Tile& tile, const Loading& loading) {
    const Index pixels = pitch(tile.columns), line_count = tile.planes * tile.rows;
    const Index start = tile.first_column * columns_.stride - columns_.before;
    const Index end = start + reach(columns_, tile.columns);
    const Index first = max<Index>(start, 0), last = min(end, columns_.size);
    Grid lines{lines_, tile.rows * pixels * pixel_, pixels * pixel_};
    Tile part = tile;
    part.input += first * columns_.input_step;
    if (plan_.piece || first > start || last < end) {
      steps_.clear(lines, {1, 1, line_count * pixels * channels_});
    }
    if (plan_.piece) {
      const Index piece = plan_.piece, pieces = (last - first) / piece, step = piece * columns_.input_step;
      part.outer = tile.outer.times(pieces, step);
      fold_rows(part, loading, lines, piece);
      part.outer = tile.outer, part.input += pieces * step;
      fold_rows(part, loading, lines.at(piece * pixel_), (last - first) % piece);
      return {along(lines_, {line_count, pixels, pixels, 1, channels_}), tile.rows * pixel_, pixel_};
    }
    if (first == start && reads_in_place(tile, loading) && (columns_.size - end) * pixel_ >= kOverrun) {
      lines.data = part.input + tile.first_plane * planes_.stride * planes_.input_step +
                   tile.first_row * rows_.stride * rows_.input_step;
    } else {
      fold_rows(part, loading, lines.at((first - start) * pixel_), last - first);
    }
    const Index outputs = pixels / columns_.stride, count = (line_count - 1) * outputs + tile.columns;
    char* results =
        along(lines.data, {count, columns_.kernel, columns_.stride, columns_.dilation, channels_});
    return {results, tile.rows * outputs * pixel_, outputs * pixel_};
  }

  void fold(const Loading& loading, Fold fold) const {
    fold.adjustment = loading.adjustment;
    loading.convert_and_fold ? loading.convert_and_fold(fold, steps_.elements, loading.fold)
                             : loading.fold(fold);
  }

 private:
  static constexpr Index kFanIn = 8;
  static constexpr Index kSlidingOverlap = 12;  // windows that overlap more are worked out at every position

  // Pixels from one line of scratch to the next: a multiple of the stride, so that windows run on across
  // lines.
  Index pitch(Index columns) const {
    return plan_.piece ? 2 * plan_.piece : round_up(reach(columns_, columns), columns_.stride);
  }

  // A single line of accumulators needs no first pass.
  bool reads_in_place(const Tile& tile, const Loading& loading) const {
    return loading.fold == steps_.accumulators.fold && !loading.convert_and_fold && tile.outer.total() == 1 &&
           tile.planes * tile.rows == 1 && planes_.kernel == 1 && rows_.kernel == 1 && columns_.kernel > 1;
  }

  // Folds taps [first, first + count). Many are split into a tree of partial results, so that sums do not
  // drift.
  void fold_taps(const Loading& loading, const Grid& source, const Grid& target, const Extent& extent,
                 const Taps& taps, Index first, Index count, char* partials, const ReadAhead& ahead) const {
    if (count == 0) return steps_.clear(target, extent);
    Tap listed[kMaxTaps];
    // The processor prefetches only so many distant streams at once.
    const Index at_once = extent.width * steps_.size > 512 ? kFanIn : kMaxTaps / 2;
    if (count <= at_once) {
      taps.list(first, count, listed);
      return fold(loading, {source, target, extent, listed, count, {}, ahead});
    }
    Index share = at_once;
    while (share * kFanIn < count) share *= kFanIn;
    const Index parts = ceil_div(count, share), line = extent.width * steps_.size;
    const Index part_bytes = round_up(extent.planes * extent.rows * line, 64);
    const Grid partial{partials, extent.rows * line, line};
    for (Index i = 0, done = 0; i < parts; ++i) {
      const Index now = min(ceil_div(count, parts), count - done);
      listed[i].offset = i * part_bytes;
      fold_taps(loading, source, partial.at(i * part_bytes), extent, taps, first + done, now,
                partials + parts * part_bytes, ahead);
      done += now;
    }
    steps_.accumulators.fold({partial, target, extent, listed, parts, {}, {}});
  }

  // Folds `count` rows from `first` on. Each takes only `kernel` rows of its window, after skipping
  // `skipped`.
  void fold_row_windows(const Tile& tile, const Loading& loading, Index first, Index count, Index skipped,
                        Index kernel, const Grid& target, Index width) const {
    PoolAxis rows = rows_;
    rows.before -= skipped, rows.kernel = kernel;
    for_each_part(tile, planes_, rows, first, count,
                  [&](const Grid& source, const Taps& taps, const Run& deep, const Run& down) {
                    fold_taps(loading, source,
                              target.from(deep.output - tile.first_plane, down.output - first),
                              {deep.count, down.count, width}, taps, 0, taps.total(), partials_, tile.ahead);
                  });
  }

  void fold_rows(const Tile& tile, const Loading& loading, const Grid& target, Index pixels) const {
    const Index width = pixels * channels_, kernel = rows_.kernel, stride = rows_.stride;
    if (width <= 0) return;
    if (plan_.shared_rows <= 1) {
      return fold_row_windows(tile, loading, tile.first_row, tile.rows, 0, kernel, target, width);
    }
    const Grid tails{work_[0], target.plane, target.row};
    for (Index r = 0; r < tile.rows; r += plan_.shared_rows) {
      const Index first = tile.first_row + r, others = min(plan_.shared_rows, tile.rows - r) - 1;
      const Grid heads = target.from(0, r);
      fold_row_windows(tile, loading, first, others, 0, stride, heads, width);
      fold_row_windows(tile, loading, first + others, 1, 0, kernel - others * stride, heads.from(0, others),
                       width);
      fold_row_windows(tile, loading, first + 1, others, kernel - stride, stride, tails.from(0, 1), width);
      steps_.join(heads, tails, {tile.planes, others + 1, width});
    }
  }

  char* spare(const char* used, const char* also_used = nullptr) const {
    int i = 0;
    while (work_[i] == used || work_[i] == also_used) ++i;
    return work_[i];
  }

  // The window at each of `pixels` positions. A long one is four windows of a quarter the length, and what is
  // left over, so it costs the logarithm of its length.
  char* slide(char* source, Index pixels, Index kernel, Index dilation) const {
    const Index parts = kernel > 6 ? 4 : 0, part = kernel / 4, step = dilation * pixel_;
    char* shorter = part > 1 ? slide(source, pixels + (kernel - part) * dilation, part, dilation) : source;
    Tap taps[kMaxTaps];
    Index count = 0;
    for (Index i = 0; i < parts; ++i) taps[count++].offset = shorter - source + i * part * step;
    for (Index i = parts * part; i < kernel; ++i) taps[count++].offset = i * step;
    char* target = spare(source, shorter);
    steps_.accumulators.fold(
        {{source, 0, 0}, {target, 0, 0}, {1, 1, pixels * channels_}, taps, count, {}, {}});
    return target;
  }

  char* along(char* source, Windows windows) const {
    auto& [count, kernel, stride, dilation, channels] = windows;
    const auto apply = [&](AlongFunction function, const Windows& with) {
      char* target = spare(source);
      function(source, target, with);
      return target;
    };
    const bool runs = channels == 1 && dilation == 1;
    while (runs && kernel % 2 == 0 && stride % 2 == 0 && stride <= 8) {
      kernel /= 2, stride /= 2;
      source = apply(steps_.pairs, {(count - 1) * stride + kernel, 2, 2, 1, 1});
    }
    if (kernel > 1 && (stride == 1 || kernel > stride * (stride < 4 ? 3 : kSlidingOverlap))) {
      source = slide(source, (count - 1) * stride + 1, kernel, dilation);
      kernel = 1;
    }
    if (kernel == 1 && stride == 1) return source;
    if (runs && kernel == 3 && stride == 2) return apply(steps_.triples, windows);
    if (runs && kernel > 4 && stride > 3) return apply(steps_.runs, windows);
    if (pixel_ <= kVectorBytes && kernel <= kMaxTaps / 2) return apply(steps_.pick, windows);
    char* target = spare(source);
    fold_taps(steps_.accumulators, {source, 0, stride * pixel_}, {target, 0, pixel_}, {1, count, channels},
              Taps().times(kernel, dilation * pixel_), 0, kernel, partials_, {});
    return target;
  }

  const ReducePlan& plan_;
  const Steps& steps_;
  const PoolAxis &planes_, &rows_, &columns_;
  const Index channels_, pixel_, buffer_bytes_;
  char *lines_, *work_[3], *partials_;
};

}  // namespace
}  // namespace fastconv
