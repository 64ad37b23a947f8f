// The terms of a direct sum, listed as the register tile walks them.
//
// An unaligned load takes twice as long as a multiplication, so each loaded vector feeds several columns
// of the tile. Columns are filters; with one or two filters they are consecutive output rows as well, and
// then the first and last input rows reach only some of them.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/io/sink.hpp"
#include "kernels/math/epilogue.hpp"
#include "kernels/rows/layout.hpp"
#include "kernels/simd/tile.hpp"

namespace fastconv {
namespace {

constexpr int kTileVectors = rows_for(kMaxColumns);

// `count` terms of one kind. Most kinds are a range of columns that the terms feed.
struct Segment {
  static constexpr int kEnd = -1, kEndOfChunk = -2, kMirroredSums = -3, kMirroredDifferences = -4;
  static constexpr int columns(int first, int last) { return first * 8 + last; }
  int first() const { return kind < 0 ? 0 : kind / 8; }
  int last() const { return kind < 0 ? 1 : kind % 8; }

  std::int32_t kind, count;
};

// Column c is filter c % filters of the tile, at output row c / filters. Every tile of filters shares the
// segments and offsets.
template <class T>
class Program {
 public:
  Program(const DirectRows& plan, const PackedLayout& layout)
      : plan_(plan), row_runs_(layout.axes[1].runs), rows(plan.tile_rows) {
    const Index* shape = plan.problem.weight.shape;
    const Index group_filters = shape[0] / plan.problem.groups;
    filters = min<Index>(group_filters, kMaxColumns);
    tiles = filters == group_filters ? 1 : ceil_div(group_filters, filters);
    taps_ = shape[1] * shape[2] * shape[3] * shape[4];
    is_three_by_three = suits_three_by_three();
    // Zeros can split the columns that one place feeds into two segments.
    capacity_ = shape[1] * shape[2] * (shape[3] + row_runs_ * (rows - 1)) * shape[4] * (sparse() ? 2 : 1);
    if (plan.along_row) capacity_ = shape[1] * shape[2] * (shape[4] + (rows - 1) * kLanes<T>);
  }

  void allocate(Arena& arena) {
    // At worst each term is a segment, and a marker follows each chunk and the whole list.
    const Index most_segments = capacity_ + capacity_ / kChunk + 1;
    segments_ = arena.take<Segment>(most_segments);
    last_tile_ = tiles > 1 ? arena.take<Segment>(most_segments) : segments_;
    offsets = arena.take<Index>(capacity_);
    weights_ = arena.take<T>(plan_.problem.groups * tiles * capacity_ * kMaxColumns);
    sources_ = arena.take<Index>(capacity_);
    plain_ = arena.take<T>(filters * taps_);
  }

  // Returns whether the weights are finite.
  bool write(const PackedLayout& layout) {
    const Index group_filters = plan_.problem.weight.shape[0] / plan_.problem.groups;
    bool finite = true;
    for (Index group = 0; group < plan_.problem.groups; ++group) {
      for (Index tile = 0; tile < tiles; ++tile) {
        const Index count = min(filters, group_filters - tile * filters);
        finite &= read_tile(group * group_filters + tile * filters, count);
        for (Index i = 0; i < taps_ && sparse(); ++i) skips_zeros |= plain_[i] == 0;
        T* target = const_cast<T*>(weights(group, tile));
        if (is_three_by_three && !skips_zeros) {
          copy_run<T>(plain_, taps_, target);
          continue;
        }
        if (group + tile == 0) list_terms(layout, group_filters);
        spread_weights(count, target);
      }
    }
    return finite;
  }

  const Segment* segments(Index tile) const { return tile == tiles - 1 ? last_tile_ : segments_; }

  const T* weights(Index group, Index tile) const {
    return weights_ + (group * tiles + tile) * capacity_ * kMaxColumns;
  }

  const T* plain_weights() const { return plain_; }  // of the last filter

 private:
  bool suits_three_by_three() const {
    const RowProblem& problem = plan_.problem;
    const auto is_dense = [](Window axis) { return axis.kernel == 3 && axis.stride * axis.dilation == 1; };
    return std::is_floating_point_v<T> && taps_ == 9 && rows == kMaxColumns && is_dense(problem.windows[1]) &&
           is_dense(problem.windows[2]) &&
           (problem.activation == kActivation<Identity> || problem.activation == kActivation<Relu>);
  }

  bool sparse() const { return plan_.summation == Summation::nonzero_in_order; }

  bool read_tile(Index first, Index count) {
    read_filters(plan_.problem.weight, first, count, plain_);
    int not_finite = 0;
    for (Index i = 0; i < count * taps_; ++i) not_finite |= plain_[i] - plain_[i] != 0;
    return !not_finite;
  }

  void append(int kind, Index count) {
    const bool chunked = std::is_floating_point_v<T> && plan_.summation == Summation::fastest;
    for (Index part; count > 0; count -= part) {
      if (chunked && in_chunk_ == kChunk)
        segments_[segment_count_++] = {Segment::kEndOfChunk, 0}, in_chunk_ = 0;
      part = min(count, chunked ? kChunk - in_chunk_ : Index(1) << 20);
      in_chunk_ += part;
      Segment* previous = segment_count_ ? segments_ + segment_count_ - 1 : nullptr;
      if (previous && previous->kind == kind && previous->count < 1 << 20) {
        previous->count += part;
      } else {
        segments_[segment_count_++] = {kind, std::int32_t(part)};
      }
    }
  }

  void append_rows(Index first, Index last, Index count) {
    append(Segment::columns(first * filters, last * filters), count);
  }

  void list_terms(const PackedLayout& layout, Index group_filters) {
    plan_.summation == Summation::along_line ? list_line(layout) : list_window(layout);
    segments_[segment_count_] = {Segment::kEnd, 0};
    if (tiles == 1) return;
    const int remainder = Segment::columns(0, group_filters - (tiles - 1) * filters);
    for (Index s = 0; s <= segment_count_; ++s) {
      last_tile_[s] = {segments_[s].kind < 0 ? segments_[s].kind : remainder, segments_[s].count};
    }
  }

  // Lists the terms at one row of the block. Output row r takes its weights from `tap - r * row_taps()` on.
  void list_row(const PackedAxis& across, Index offset, Index tap, Index first, Index last) {
    const Index width = plan_.problem.weight.shape[4];
    const auto list = [&](Index x) {
      offsets[terms_] = offset + across.place(x), sources_[terms_++] = tap + x;
    };
    if (!skips_zeros) {
      for (Index x = 0; x < width; ++x) list(x);
      return append_rows(first, last, width);
    }
    for (Index x = 0; x < width; ++x) {
      for (Index begin = first, end; begin < last; begin = end + 1) {
        for (end = begin; end < last && plain_[tap + x - end * row_taps()] != 0;) ++end;
        if (end > begin) list(x), append_rows(begin, end, 1);
      }
    }
  }

  Index row_taps() const { return plan_.along_row ? kLanes<T> : row_runs_ * plan_.problem.weight.shape[4]; }

  // Each load serves one tap of each of a few neighbouring vectors of outputs.
  void list_along_row(Index offset, Index tap) {
    constexpr Index L = kLanes<T>;
    const Index width = plan_.problem.weight.shape[4];
    for (Index x = 0, end = 0; x < width + (rows - 1) * L;) {
      const Index first = x < width ? 0 : (x - width) / L + 1, last = min(rows, x / L + 1);
      end = min(width + first * L, last < rows ? last * L : width + rows * L);
      append_rows(first, last, end - x);
      for (; x < end; ++x) offsets[terms_] = offset + x, sources_[terms_++] = tap + x;
    }
  }

  void list_window(const PackedLayout& layout) {
    const Index* shape = plan_.problem.weight.shape;
    const PackedAxis& down = layout.axes[1];
    for (Index c = 0; c < shape[1]; ++c) {
      for (Index z = 0; z < shape[2]; ++z) {
        const Index plane = c * layout.channel + layout.axes[0].place(z) * layout.plane;
        if (plan_.along_row) list_along_row(plane, (c * shape[2] + z) * shape[4]);
        for (Index run = 0; run < down.runs && !plan_.along_row; ++run) {
          const Index height = down.taps(run);
          for (Index i = 0; i < height + rows - 1; ++i) {
            list_row(layout.axes[2], plane + (run * down.length + i * down.shift) * layout.row,
                     ((c * shape[2] + z) * shape[3] + run + i * down.runs) * shape[4],
                     max<Index>(0, i - height + 1), min(rows, i + 1));
          }
        }
      }
    }
  }

  // Whether the weights read the same backwards, times `sign`, but for the rounding of their computation.
  bool mirrors(int sign) const {
    const auto size = [](double value) { return __builtin_fabs(value); };
    double peak = 0;
    for (Index i = 0; i < taps_; ++i) peak = max(peak, size(plain_[i]));
    for (Index i = 0; i < taps_ / 2; ++i) {
      if (!(size(plain_[i] - sign * plain_[taps_ - 1 - i]) <= 0x1p-52 * min(1.0, 1024 * peak))) return false;
    }
    return taps_ % 2 == 1;
  }

  // The centre and then pairs from the outside in, or else the last tap and then the others.
  void list_line(const PackedLayout& layout) {
    const Index* shape = plan_.problem.weight.shape;
    const Index pitch = shape[2] > 1 ? layout.plane : shape[3] > 1 ? layout.row : layout.axes[2].place(1);
    const int kind = mirrors(1)    ? Segment::kMirroredSums
                     : mirrors(-1) ? Segment::kMirroredDifferences
                                   : Segment::columns(0, 1);
    const Index lead = kind >= 0 ? taps_ - 1 : taps_ / 2;
    for (; terms_ <= lead; ++terms_) {
      sources_[terms_] = terms_ == 0 ? lead : terms_ - 1;
      offsets[terms_] = sources_[terms_] * pitch;
    }
    mirror = (taps_ - 1) * pitch;
    append_rows(0, 1, 1);
    append(kind, lead);
  }

  void spread_weights(Index count, T* target) const {
    Index shifts[kMaxColumns];
    for (Index row = 0, c = 0; row < rows; ++row) {
      for (Index f = 0; f < filters; ++f) shifts[c++] = min(f, count - 1) * taps_ - row * row_taps();
    }
    const Index* sources = sources_;
    for (Index s = 0; s < segment_count_; ++s) {
      const Segment segment = segments_[s];
      for (int c = segment.first(); c < segment.last(); ++c) {
        for (Index k = 0; k < segment.count; ++k)
          target[k * kMaxColumns + c] = plain_[sources[k] + shifts[c]];
      }
      sources += segment.count, target += segment.count * kMaxColumns;
    }
  }

  const DirectRows& plan_;
  const Index row_runs_;
  Index taps_, capacity_, terms_ = 0, in_chunk_ = 0, segment_count_ = 0;
  Segment *segments_, *last_tile_;  // which may have fewer filters
  Index* sources_;                  // for each term, the tap that output row 0 would take
  T *weights_, *plain_;

 public:
  Index rows, filters, tiles;  // of one tile, and the tiles of one group
  Index* offsets;
  bool is_three_by_three;  // whether three_by_three.hpp takes the filter, whose weights then stay in plain
                           // order
  bool skips_zeros = false;
  Index mirror = 0;  // a mirrored term at one offset has its partner at this minus that
};

}  // namespace
}  // namespace fastconv
