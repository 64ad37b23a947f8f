// The inner loops of maximum and minimum filters. Lengths are in bytes, and at least one vector.
#pragma once

#include "kernels/filter/order_interface.hpp"
#include "kernels/math/reducers.hpp"
#include "kernels/simd/interleave.hpp"

namespace fastconv {
namespace {

// To keep NaN takes three operations instead of one, so it is done only in blocks that hold one.
template <class Stored, bool Greatest, bool KeepsNan>
struct Extreme {
  static constexpr bool kBoolean = std::is_same_v<Stored, bool>;
  static constexpr bool kLosesNan = std::is_floating_point_v<Stored> && !KeepsNan;
  using T = std::conditional_t<kBoolean, std::uint8_t, Stored>;

  static FC_INLINE Vec<T> combine(Vec<T> a, Vec<T> b) {
    if constexpr (KeepsNan) {
      return Greatest ? Max<T>::combine(a, b) : -Max<T>::combine(-a, -b);
    } else {
      return Greatest ? max(a, b) : min(a, b);
    }
  }
};

// Packs floats as they are, and watches for NaN.
template <class T>
struct Unchanged {
  explicit Unchanged(DType) {}
  FC_INLINE Vec<T> operator()(Vec<T> value) const { return value; }
  FC_INLINE Vec<int> nan_lanes(Vec<T> value) const { return (Vec<int>)(value != value); }
};

// The target may be a source, as long as no source lies before it and `bytes` is whole vectors. Meanwhile
// as many bytes are fetched from `upcoming`.
template <class Op, int Count>
void combine_runs(const char* const* sources, char* target, Index bytes, const char* upcoming) {
  using T = typename Op::T;
  const char* runs[Count];
  FC_UNROLL
  for (int i = 0; i < Count; ++i) runs[i] = sources[i];
  const auto combine = [&](Index x) FC_LAMBDA_INLINE {
    Vec<T> value = load<T>(runs[0] + x);
    FC_UNROLL
    for (int i = 1; i < Count; ++i) value = Op::combine(value, load<T>(runs[i] + x));
    if constexpr (Op::kBoolean) value = min(value, broadcast(T(1)));  // NumPy's booleans can hold any byte
    store(target + x, value);
  };
  const Index last = bytes - kVectorBytes;
  Index x = 0;
  for (; x + 128 <= last; x += 128) {
    __builtin_prefetch(upcoming + x, 0, 2), __builtin_prefetch(upcoming + x + 64, 0, 2);
    FC_UNROLL
    for (int i = 0; i < 128; i += kVectorBytes) combine(x + i);
  }
  _Pragma("GCC unroll 1") for (; x < last; x += kVectorBytes) combine(x);
  combine(last);
}

// The extremes of `Rows` windows, one below the other and at least so high, which share their middle rows.
// Returns whether a NaN may have been lost.
template <class Op, int Rows>
FC_INLINE bool combine_rows(const char* const* rows, Index height, char* target, Index pitch, Index bytes) {
  using T = typename Op::T;
  Vec<int> nan{};
  for (Index start = 0; start < bytes; start += kVectorBytes) {
    const Index x = min(start, bytes - kVectorBytes);
    Vec<T> sum{};  // shows a NaN, and keeps off the units that compare
    const auto read = [&](Index row) FC_LAMBDA_INLINE {
      const Vec<T> value = load<T>(rows[row] + x);
      if constexpr (Op::kLosesNan) sum += value;
      return value;
    };
    Vec<T> upper[Rows], lower = read(Rows - 1);
    for (Index row = Rows; row < height; ++row) lower = Op::combine(lower, read(row));
    upper[Rows - 1] = lower;
    FC_UNROLL
    for (int i = Rows - 2; i >= 0; --i) upper[i] = Op::combine(upper[i + 1], read(i));
    store(target + x, upper[0]);
    FC_UNROLL
    for (int i = 1; i < Rows; ++i) {
      lower = i == 1 ? read(height) : Op::combine(lower, read(height + i - 1));
      store(target + i * pitch + x, Op::combine(upper[i], lower));
    }
    if constexpr (Op::kLosesNan) nan |= (Vec<int>)(sum != sum);
  }
  return any_bits(nan);
}

// The same for a whole strip of windows that are three rows high.
template <class Op>
FC_INLINE bool combine_three_rows(const char* const* given, char* target, Index pitch, Index bytes) {
  using T = typename Op::T;
  const char* rows[kStripRows + 2];
  __builtin_memcpy(rows, given, sizeof rows);
  Vec<int> nan{};
  for (Index start = 0; start < bytes; start += kVectorBytes) {
    const Index x = min(start, bytes - kVectorBytes);
    Vec<T> values[kStripRows + 2], sum{};
    FC_UNROLL
    for (int i = 0; i < kStripRows + 2; ++i) {
      values[i] = load<T>(rows[i] + x);
      if constexpr (Op::kLosesNan) sum += values[i];
    }
    char* to = target + x;
    FC_UNROLL
    for (int i = 0; i < kStripRows; ++i, to = advance(to, pitch)) {
      const Vec<T> shared = Op::combine(values[i | 1], values[(i | 1) + 1]);
      store(to, Op::combine(shared, values[i + i % 2 * 2]));
    }
    if constexpr (Op::kLosesNan) nan |= (Vec<int>)(sum != sum);
  }
  return any_bits(nan);
}

template <class Op>
bool combine_strip(const char* const* rows, Index height, char* target, Index pitch, Index bytes) {
  if (height == 3) return combine_three_rows<Op>(rows, target, pitch, bytes);
  if (height >= kStripRows) return combine_rows<Op, kStripRows>(rows, height, target, pitch, bytes);
  bool lost_nan = false;
  for (Index top = 0; top < kStripRows; top += 4)
    lost_nan |= combine_rows<Op, 4>(rows + top, height, target + top * pitch, pitch, bytes);
  return lost_nan;
}

using CombineRuns = void (*)(const char* const* sources, char* target, Index bytes, const char* upcoming);

struct Combiners {
  CombineRuns runs[kMostExtremeTaps - 1];  // by the count of sources, from two on
  bool (*strip)(const char* const* rows, Index height, char* target, Index pitch, Index bytes);
};

template <class Op>
constexpr Combiners kCombiners = {
    {combine_runs<Op, 2>, combine_runs<Op, 3>, combine_runs<Op, 4>, combine_runs<Op, 5>, combine_runs<Op, 6>},
    combine_strip<Op>};

}  // namespace
}  // namespace fastconv
