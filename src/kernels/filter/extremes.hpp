// Maxima and minima over any footprint, as a few passes that each combine a few shifted runs.
#pragma once

#include "kernels/filter/extreme_runs.hpp"
#include "kernels/filter/order_blocks.hpp"
#include "kernels/filter/shuffled_runs.hpp"

namespace fastconv {
namespace {

struct Pass {
  ExtremeStep kind;
  std::int32_t line_taps, block_taps, extra_columns;
};

const Combiners& combiners(const OrderFilter& job, bool has_nan) {
  return *visit_dtype(job.x.dtype, [&](auto type) -> const Combiners* {
    using T = typename decltype(type)::type;
    constexpr bool kFloat = std::is_floating_point_v<T>;
    if (job.method == OrderMethod::maximum)
      return has_nan ? &kCombiners<Extreme<T, true, kFloat>> : &kCombiners<Extreme<T, true, false>>;
    return has_nan ? &kCombiners<Extreme<T, false, kFloat>> : &kCombiners<Extreme<T, false, false>>;
  });
}

bool fills_with_nan(const OrderFilter& job) {
  if (job.x.dtype == DType::f32) return __builtin_isnan(fill_word<float>(job));
  return job.x.dtype == DType::f64 && __builtin_isnan(fill_word<double>(job));
}

// Packs a plane whose every row is already the extreme of `packed_rows` rows of the input. The boundary
// along the row can be applied to these just as well.
template <class Word>
bool pack_columns(const OrderFilter& job, const Array& plane, Samples y, Samples x, char* target, Index pitch,
                  char* spare_row) {
  constexpr Index kMostSources = kMostPackedRows + kStripRows - 1;
  const Index height = job.packed_rows, sources = height + kStripRows - 1;
  const Word fill = fill_word<Word>(job);
  Array strip = plane;
  strip.shape[3] = kStripRows, strip.strides[3] = 0;
  const Source<Word> source(strip, job.boundary, fill, job.pixel);
  const Box box(source, plane.data ? 0 : -1, {0, 1, kStripRows}, x);
  bool has_nan = fills_with_nan(job), spare_is_filled = false;

  const auto combine = [&](const char* const* rows, char* to, Index to_pitch, Index bytes) {
    if (!has_nan) has_nan = combiners(job, false).strip(rows, height, to, to_pitch, bytes);
    if (has_nan) combiners(job, true).strip(rows, height, to, to_pitch, bytes);
  };
  for (Index top = 0; top < y.count; top += kStripRows) {
    const Target<Word> lines{reinterpret_cast<Word*>(target + top * pitch), pitch / Index(sizeof(Word))};
    pack(source, box, lines, [&](Index offset, Index count_of_rows, Index count, Word* to) {
      const Index first = (to - lines.values) / lines.pitch;
      const char* rows[kMostSources];
      for (Index i = 0; i < sources; ++i) {
        const Index row = fold(y.start + top + first + i, plane.shape[3], job.boundary);
        rows[i] = row < 0 ? spare_row : plane.data + row * plane.strides[3] + offset;
        if (row < 0 && !spare_is_filled) fill_run(reinterpret_cast<Word*>(spare_row), x.count, fill);
        spare_is_filled |= row < 0;
      }
      if (count >= kLanes<Word>)
        return combine(rows, reinterpret_cast<char*>(to), pitch, count * sizeof(Word));
      Vec<Word> copies[kMostSources], results[kStripRows];
      for (Index i = 0; i < sources; ++i)
        copies[i] = load_first<Word>(rows[i], count), rows[i] = reinterpret_cast<const char*>(copies + i);
      combine(rows, reinterpret_cast<char*>(results), kVectorBytes, kVectorBytes);
      for (Index i = 0; i < count_of_rows; ++i) store_first(to + i * lines.pitch, results[i], count);
    });
  }
  return has_nan;
}

void combine_in_block(const OrderFilter& job, char* block, Index bytes, const Index* offsets, bool has_nan) {
  const CombineRuns* combine = combiners(job, has_nan).runs;
  for (auto pass = reinterpret_cast<const Pass*>(job.steps); pass->kind == ExtremeStep::in_block; ++pass) {
    const char* sources[kMostExtremeTaps];
    for (int i = 0; i < pass->block_taps; ++i) sources[i] = block + *offsets++;
    bytes -= offsets[-1];
    combine[pass->block_taps - 2](sources, block, bytes, block);
  }
}

constexpr Index kShuffledBytes = 7 * kVectorBytes;

// One short run along the row, of floats that are not NaN.
template <class T, bool Greatest>
FC_NOINLINE void combine_by_shuffles(const Plane plane, Index size) {
  const Vec<T> neutral = broadcast(T(Greatest ? -__builtin_inf() : __builtin_inf()));
  for (Index y = 0; y < plane.rows; ++y) {
    for (Index start = 0; start < plane.width; start += kShuffledBytes) {
      Index x = min(start, plane.width - kShuffledBytes);  // the last tile overlaps the one before it
      Vec<T> results[kShuffledBytes / kVectorBytes];
      combine_neighbours<(kLongestShuffledRun - 1) / kLanes<T>>(
          results, reinterpret_cast<const T*>(plane.in + y * plane.pitch + x), size, neutral,
          [](Vec<T> a, Vec<T> b) FC_LAMBDA_INLINE { return Extreme<T, Greatest, false>::combine(a, b); });
      FC_UNROLL
      for (const Vec<T>& result : results) {
        __builtin_prefetch(plane.upcoming + y * plane.upcoming_pitch + x, 0, 2);
        store(plane.out + y * plane.out_pitch + x, result), x += kVectorBytes;
      }
    }
  }
}

void combine_in_rows(const OrderFilter& job, const Plane& plane) {
  if constexpr (kShufflesRuns) {
    const Index size = job.row_run;
    const bool suits =
        size > 3 && size <= kLongestShuffledRun && !plane.has_nan && plane.width >= kShuffledBytes;
    const bool greatest = job.method == OrderMethod::maximum;
    if (suits && job.x.dtype == DType::f32)
      return (greatest ? combine_by_shuffles<float, true> : combine_by_shuffles<float, false>)(plane, size);
    if (suits && job.x.dtype == DType::f64)
      return (greatest ? combine_by_shuffles<double, true> : combine_by_shuffles<double, false>)(plane, size);
  }
  const CombineRuns* combine = combiners(job, plane.has_nan).runs;
  const Pass* first = reinterpret_cast<const Pass*>(job.steps);
  const Index* first_offset = plane.offsets;
  for (; first->kind == ExtremeStep::in_block; ++first) first_offset += first->block_taps;
  for (Index y = 0; y < plane.rows; ++y) {
    const Index* offset = first_offset;
    char* out = plane.out + y * plane.out_pitch;
    for (const Pass* pass = first;; ++pass) {
      const char* sources[kMostExtremeTaps];
      const int count = pass->line_taps + pass->block_taps;
      for (int i = 0; i < count; ++i)
        sources[i] = (i < pass->line_taps ? plane.work : plane.in + y * plane.pitch) + *offset++;
      if (pass->kind == ExtremeStep::result) {
        combine[count - 2](sources, out, plane.width, plane.upcoming + y * plane.upcoming_pitch);
        break;
      }
      const Index bytes = plane.width + pass->extra_columns * job.x.itemsize;
      combine[count - 2](sources, plane.work, round_up(bytes, kVectorBytes), out);
    }
  }
}

BlockMethod extreme_method(const OrderFilter& job) {
  BlockMethod method{combine_in_rows, combine_in_block};
  if (job.packed_rows > 1) {
    method.pack = visit_word(job.x, [](auto word) -> PackPlane { return pack_columns<decltype(word)>; });
  } else if (job.x.dtype == DType::f32) {
    method.pack = pack_mapped<float, Unchanged<float>>;
  } else if (job.x.dtype == DType::f64) {
    method.pack = pack_mapped<double, Unchanged<double>>;
  }
  return method;
}

}  // namespace
}  // namespace fastconv
