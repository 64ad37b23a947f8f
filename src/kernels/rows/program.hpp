// The terms of a direct sum, listed as the register tile walks them.
//
// An unaligned load takes twice as long as a multiplication, so each loaded vector feeds several columns
// of the tile. Columns are filters; with one or two filters they are consecutive output rows as well, and
// then the first and last input rows reach only some of them.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/rows/interface.hpp"
#include "kernels/rows/sink.hpp"
#include "kernels/tile.hpp"

namespace fastconv {
namespace {

constexpr int kTileVectors = rows_for(kMaxColumns);

// One axis of a packed block, on which consecutive outputs read consecutive places whatever the stride.
// Run r holds every stride-th sample from tap r on, and serves taps r, r + runs and so on. The planner picks
// a run for each phase of the stride or, where the dilation is wider than the block, for each tap.
struct PackedAxis {
  PackedAxis() = default;
  PackedAxis(const Axis& axis, Index runs, Index outputs)
      : runs(runs),
        shift(runs < axis.kernel ? runs * axis.dilation / axis.stride : 1),
        halo((axis.kernel - 1) / runs * shift),
        length(outputs + halo) {}

  Index place(Index tap) const { return runs == 1 ? tap * shift : tap % runs * length + tap / runs * shift; }
  Index size() const { return runs * length; }

  Index runs, shift, halo, length;
};

// A block of input as (channel, image, depth, height, width), with pitches in elements.
struct PackedLayout {
  PackedLayout(const DirectRows& plan, Index tile_rows, Index lanes) {
    const Index outputs[3] = {plan.block[1], round_up(plan.block[2], tile_rows),
                              round_up(plan.block[3], lanes)};
    for (int a = 0; a < 3; ++a) axes[a] = PackedAxis(plan.problem.axes[a], plan.runs[a], outputs[a]);
    axes[2].length = round_up(axes[2].length, lanes);
    row = axes[2].size();
    plane = row * axes[1].size();
    image = plane * axes[0].size();
    channel = (image * plan.block[0] / lanes | 1) * lanes;  // odd, to spread channels over the cache's sets
  }

  PackedAxis axes[3];
  Index row, plane, image, channel;
};

// `count` terms that feed columns [first, last).
struct Segment {
  enum Kind : std::int8_t { products, ends_chunk, mirrored_sums, mirrored_differences };
  Kind kind;
  std::int8_t first, last;
  std::int32_t count;
};

// Column c is filter c % filters of the tile, at output row c / filters. Every tile of filters shares the
// segments and offsets.
template <class T>
class Program {
 public:
  Program(const DirectRows& plan, Index tile_rows) : plan_(plan), rows(tile_rows) {
    const Index* shape = plan.problem.weight.shape;
    const Index group_filters = shape[0] / plan.problem.groups;
    filters = min<Index>(group_filters, kMaxColumns);
    tiles = filters == group_filters ? 1 : ceil_div(group_filters, filters);
    taps_ = shape[1] * shape[2] * shape[3] * shape[4];
    // Zeros can split the columns that one place feeds into two segments.
    capacity_ = shape[1] * shape[2] * (shape[3] + plan.runs[1] * (rows - 1)) * shape[4] * (sparse() ? 2 : 1);
  }

  void allocate(Arena& arena) {
    segments = arena.take<Segment>(capacity_ + 2);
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
        finite &= read_filters(group * group_filters + tile * filters, count);
        if (group + tile == 0) {
          plan_.summation == Summation::along_line ? list_line(layout) : list_window(layout);
        }
        spread_weights(count, const_cast<T*>(weights(group, tile)));
      }
    }
    return finite;
  }

  const T* weights(Index group, Index tile) const {
    return weights_ + (group * tiles + tile) * capacity_ * kMaxColumns;
  }

 private:
  bool sparse() const { return plan_.summation == Summation::nonzero_in_order; }

  bool read_filters(Index first, Index count) {
    const Array& weight = plan_.problem.weight;
    // Axes that follow one another in memory are read as one run.
    Index shape[5] = {count, weight.shape[1], weight.shape[2], weight.shape[3], weight.shape[4]};
    Index stride = weight.strides[4];
    for (int a = 3; a >= 0 && (shape[a] == 1 || shape[4] == 1 || weight.strides[a] == shape[4] * stride);
         --a) {
      if (shape[4] == 1) stride = weight.strides[a];
      shape[4] *= shape[a], shape[a] = 1;
    }
    const RunReader<T> read = run_reader<T>(weight);
    T* target = plain_;
    for (Index f = 0; f < shape[0]; ++f) {
      for (Index c = 0; c < shape[1]; ++c) {
        for (Index z = 0; z < shape[2]; ++z) {
          for (Index y = 0; y < shape[3]; ++y, target += shape[4]) {
            read(address_of(weight, first + f, c, z, y, 0), stride, shape[4], target);
          }
        }
      }
    }
    int wild = 0;
    for (Index i = 0; i < count * taps_; ++i) wild |= plain_[i] - plain_[i] != 0;
    return !wild;
  }

  // Extends the segments by `count` terms.
  void append(Index first_row, Index last_row, Index count, Segment::Kind kind = Segment::products) {
    const std::int8_t first = first_row * filters, last = last_row * filters;
    const bool chunked = std::is_floating_point_v<T> && plan_.summation == Summation::fastest;
    for (Index part; count > 0; count -= part) {
      if (chunked && in_chunk_ == kChunk) {
        segments[segment_count++] = {Segment::ends_chunk, 0, 0, 0};
        in_chunk_ = 0;
      }
      part = min(count, chunked ? kChunk - in_chunk_ : Index(1) << 20);
      in_chunk_ += part;
      Segment* previous = segment_count ? segments + segment_count - 1 : nullptr;
      if (previous && previous->kind == kind && previous->first == first && previous->last == last &&
          previous->count < 1 << 30) {
        previous->count += part;
      } else {
        segments[segment_count++] = {kind, first, last, std::int32_t(part)};
      }
    }
  }

  // Lists the terms at one row of the block. Output row r takes its weights from `tap - r * row_taps()` on.
  void list_row(const PackedAxis& across, Index offset, Index tap, Index first, Index last) {
    const Index width = plan_.problem.weight.shape[4];
    const auto list = [&](Index x) {
      offsets[terms_] = offset + across.place(x), sources_[terms_++] = tap + x;
    };
    if (!skips_zeros_) {
      for (Index x = 0; x < width; ++x) list(x);
      return append(first, last, width);
    }
    for (Index x = 0; x < width; ++x) {
      for (Index begin = first, end; begin < last; begin = end + 1) {
        for (end = begin; end < last && plain_[tap + x - end * row_taps()] != 0;) ++end;
        if (end > begin) list(x), append(begin, end, 1);
      }
    }
  }

  Index row_taps() const { return plan_.runs[1] * plan_.problem.weight.shape[4]; }

  void list_window(const PackedLayout& layout) {
    const Index* shape = plan_.problem.weight.shape;
    const PackedAxis& down = layout.axes[1];
    for (Index i = 0; i < taps_ && sparse(); ++i) skips_zeros_ |= plain_[i] == 0;
    for (Index c = 0; c < shape[1]; ++c) {
      for (Index z = 0; z < shape[2]; ++z) {
        const Index plane = c * layout.channel + layout.axes[0].place(z) * layout.plane;
        for (Index run = 0; run < down.runs; ++run) {
          const Index height = down.runs == 1 ? shape[3] : ceil_div(shape[3] - run, down.runs);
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
    const Index pitch = shape[2] > 1 ? layout.plane : shape[3] > 1 ? layout.row : 1;
    const Segment::Kind kind = mirrors(1)    ? Segment::mirrored_sums
                               : mirrors(-1) ? Segment::mirrored_differences
                                             : Segment::products;
    const Index lead = kind == Segment::products ? taps_ - 1 : taps_ / 2;
    for (; terms_ <= lead; ++terms_) {
      sources_[terms_] = terms_ == 0 ? lead : terms_ - 1;
      offsets[terms_] = sources_[terms_] * pitch;
    }
    mirror = (taps_ - 1) * pitch;
    append(0, 1, 1);
    append(0, 1, lead, kind);
  }

  void spread_weights(Index count, T* target) const {
    Index shifts[kMaxColumns];
    for (Index row = 0, c = 0; row < rows; ++row) {
      for (Index f = 0; f < filters; ++f) shifts[c++] = min(f, count - 1) * taps_ - row * row_taps();
    }
    const Index* sources = sources_;
    for (Index s = 0; s < segment_count; ++s) {
      const Segment segment = segments[s];
      for (int c = segment.first; c < segment.last; ++c) {
        for (Index k = 0; k < segment.count; ++k)
          target[k * kMaxColumns + c] = plain_[sources[k] + shifts[c]];
      }
      sources += segment.count, target += segment.count * kMaxColumns;
    }
  }

  const DirectRows& plan_;
  Index taps_, capacity_, terms_ = 0, in_chunk_ = 0;
  bool skips_zeros_ = false;
  Index* sources_;  // for each term, the tap that output row 0 would take
  T *weights_, *plain_;

 public:
  Index rows, filters, tiles;  // of one tile, and the tiles of one group
  Segment* segments;
  Index segment_count = 0;
  Index* offsets;
  Index mirror = 0;  // a mirrored term at one offset has its partner at this minus that
};

}  // namespace
}  // namespace fastconv
