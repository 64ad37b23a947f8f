// Means over boxes. Integers are truncated after each axis, as in SciPy. Floats are summed in float64, and
// rounded once.
#pragma once

#include "kernels/filter/fused_box_sums.hpp"
#include "kernels/io/pack.hpp"

namespace fastconv {
namespace {

// Under every boundary, a vector of a row's margin is a permutation of one vector of the row.
template <class T>
class Margins {
 public:
  // For a buffer that starts at column `left`, and is read from `first` to `end`.
  Margins(const FusedAxis& across, Index first, Index end, Index left) {
    if (across.boundary == Boundary::constant) return;
    const auto add = [&](Index x) {
      Part& part = parts_[count_++];
      const Index from = min(min(across.place(x), across.place(x + L - 1)), across.size - L);
      part.to = x - left, part.from = from - left;
      for (Index lane = 0; lane < L; ++lane) part.lanes.set(lane, across.place(x + lane) - from);
    };
    for (Index x = 0; x > first; x -= L) add(x - L);
    for (Index x = across.size; x < end; x += L) add(x);
  }

  FC_INLINE void fill(T* values, Index rows, Index pitch) const {
    for (Index m = 0; m < count_; ++m) {
      const Part part = parts_[m];
      for (Index i = 0; i < rows * pitch; i += pitch)
        store(values + i + part.to, part.lanes(load<T>(values + i + part.from)));
    }
  }

 private:
  static constexpr Index L = kLanes<T>;
  struct Part {
    Permutation<T> lanes;
    Index to, from;
  } parts_[kLongestFusedMean / L + 2];
  Index count_ = 0;
};

// A group of planes is summed along the depth into a ring of rows for each. A group of rows, from a ring or
// from an image itself, is summed down into a band. The band's rows get their margins and are summed across.
template <class Stored>
class BoxMeans {
  using T = std::conditional_t<std::is_integral_v<Stored>, int, double>;
  static constexpr Index kLine = 64 / sizeof(T), kMargin = 48, kItem = sizeof(Stored), kLargeGroup = 16;
  static constexpr Index kMostRows = kLongestFusedMean + kLargeGroup - 1;

 public:
  explicit BoxMeans(const SeparableFilter& filter) : volume_(filter) {
    auto& [deep, down, across] = volume_.axes;
    // Long rows are read faster, but with few taps it matters more that the band stays in L1.
    const Index widest = down.taps < 7 ? max<Index>(filter.l1_bytes / 10 / sizeof(T), 256) : 2048;
    if (across.boundary != Boundary::wrap) across.block = even_part(across.size, widest);
    deep.block = deep.taps == 1 ? 1 : min<Index>(group(deep.taps), 8);
    rows_ = group(down.taps);
    // Each task starts on rows that nothing has fetched ahead, so a large image has large ones.
    const Index outputs = max<Index>(min<Index>(down.size * across.size / 6, 1 << 19), 1 << 16);
    down.block = even_part(down.size, max<Index>(outputs / across.block, 4 * down.taps), rows_);
    pitch_ = (ceil_div(across.block + across.taps + 2 * kMargin, kLine) | 1) * kLine;
    ring_pitch_ = (ceil_div(across.block + across.taps, kLine) | 1) * kLine;
    ring_rows_ = deep.taps > 1 ? down.taps - 1 + rows_ : 0;
    finish_ = band_finisher<Stored, T>(across.taps);
  }

  Status run() const {
    Arena sizes;
    carve(sizes);
    return volume_.for_each_tile(sizes.used(), [&](const FusedTile& tile, auto* scratch) {
      Arena arena(scratch);
      run_tile(tile, carve(arena));
    });
  }

 private:
  struct Buffers {
    T *band, *rings;
    Stored* filled;
  };

  // The windows of a group must have a term in common, or meet end to end.
  static Index group(Index taps) { return taps < 7 ? 4 : taps < 15 || kRegisters < 32 ? 8 : kLargeGroup; }

  template <class From>
  static auto group_summer(Index rows) {
    constexpr int kMost = kRegisters < 32 ? 8 : kLargeGroup;
    return rows == 4   ? sum_row_group<4, From, T>
           : rows == 8 ? sum_row_group<8, From, T>
                       : sum_row_group<kMost, From, T>;
  }

  Index ring_size() const { return (ring_rows_ | 1) * ring_pitch_; }

  Buffers carve(Arena& arena) const {
    return {arena.take<T>(rows_ * pitch_),
            arena.take<T>(ring_rows_ ? volume_.axes[0].block * ring_size() : 0),
            arena.take<Stored>(ring_pitch_)};
  }

  void run_tile(const FusedTile& tile, Buffers buffers) const {
    const auto [deep, down, across] = volume_.axes;
    const Index after = across.taps - 1 - across.before, width = tile.end[2] - tile.first[2];
    // The columns that are read. A last strip can be too short to fill a vector or to mirror its own margin.
    const Index right = min(tile.end[2] + after, across.size);
    const Index left = max<Index>(min(tile.first[2] - across.before, right - kLongestFusedMean), 0);
    const Index count = right - left, rows = rows_, reach = down.taps - 1 + rows;
    const Index planes = tile.end[0] - tile.first[0];
    const double fill = volume_.filter.fill, scale = 1. / (deep.taps * down.taps * across.taps);
    const T ring_fill = T(std::is_integral_v<T> ? fill : fill * deep.taps);
    const T band_fill = T(std::is_integral_v<T> ? fill : fill * deep.taps * down.taps);
    T* const band = buffers.band + kMargin;
    // Spare lanes are summed too, and integers that the scratch held could overflow.
    if (across.boundary == Boundary::constant || std::is_integral_v<T>)
      fill_run<T>(buffers.band, rows * pitch_, across.boundary == Boundary::constant ? band_fill : 0);
    fill_run(buffers.filled, count, Stored(fill));
    const Margins<T> margins(across, tile.first[2] - across.before, tile.end[2] + after, left);
    const Index front = tile.first[0] - deep.before, depth = deep.taps - 1 + deep.block;
    const char* const filled = reinterpret_cast<char*>(buffers.filled);
    const char *sources[kMostRows], *fronts[kMostRows], *ring[2 * kMostRows];
    for (Index k = 0; k < depth; ++k)
      fronts[k] =
          deep.place(front + k) < 0 ? nullptr : tile.x + deep.place(front + k) * deep.from + left * kItem;
    for (Index k = 0; k < ring_rows_; ++k)
      ring[k] = ring[k + ring_rows_] = reinterpret_cast<char*>(buffers.rings + k * ring_pitch_);
    Index entered = tile.first[1] - down.before, slot = 0;
    for (Index y = tile.first[1]; y < tile.end[1]; y += rows) {
      const Index top = y - down.before;
      for (; ring_rows_ && entered < top + reach; ++entered, slot = slot + 1 == ring_rows_ ? 0 : slot + 1) {
        T* target = buffers.rings + slot * ring_pitch_;
        const Index row = down.place(entered);
        if (row < 0) {
          for (Index z = 0; z < planes; ++z) fill_run(target + z * ring_size(), count, ring_fill);
          continue;
        }
        for (Index k = 0; k < depth; ++k) sources[k] = fronts[k] ? fronts[k] + row * down.from : filled;
        group_summer<Stored>(deep.block)(sources, deep.taps, 0, count, target, ring_size());
      }
      for (Index z = 0; z < planes; ++z) {
        if (ring_rows_) {
          group_summer<T>(rows)(ring + slot, down.taps, z * ring_size(), count, band, pitch_);
        } else {
          for (Index k = 0; k < reach; ++k) {
            const Index row = down.place(top + k);
            sources[k] = row < 0 ? filled : fronts[0] + row * down.from;
          }
          group_summer<Stored>(rows)(sources, down.taps, 0, count, band, pitch_);
        }
        margins.fill(band, rows, pitch_);
        char* out = tile.out + (tile.first[0] + z) * deep.to + y * down.to + tile.first[2] * kItem;
        const char* next =
            tile.x + (front + deep.taps - 1 + z) * deep.from + (top + reach) * down.from + left * kItem;
        finish_({band + tile.first[2] - left + after, pitch_, min(rows, tile.end[1] - y), width, scale, out,
                 down.to, next, down.from});
      }
    }
  }

  FusedVolume volume_;
  Index rows_, pitch_, ring_pitch_, ring_rows_;
  decltype(&finish_band<3, Stored, T>) finish_;
};

}  // namespace
}  // namespace fastconv
