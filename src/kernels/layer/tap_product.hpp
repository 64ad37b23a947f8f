// The product of the in-place algorithm. Each tap of each output has a pointer of its own, to a pixel whose
// channels are adjacent, so nothing needs padding and a tile can pass over a tap that meets only padding.
#pragma once

#include "kernels/layer/pixel_store.hpp"
#include "kernels/layer/product.hpp"
#include "kernels/window.hpp"

namespace fastconv {
namespace {

using Address = std::uint64_t;  // a window may start outside the array, where no pointer can

template <class T>
FC_INLINE const T* pointer(Address address) {
  return reinterpret_cast<const T*>(address);
}

template <class T>
struct Tap {
  const Address* pixels;  // for each row
  Index shift;            // bytes to add to those
  Address padding;        // a pixel that adds nothing, or zero if none is listed
  const Vec<T>* weights;  // [step][column]
  bool leads;             // it may be the first to read a pixel
};

// What a step along the channels takes from a pixel.
enum class Take {
  value,   // for every lane and column
  listed,  // the same, but from a listed place: one tap is then the whole window
  few,     // channels, repeated for each filter of every column
  vector,  // of channels, for every column
};

// out[column][row] = the sum, over some taps and some steps, of pixel * weight.
template <class T>
struct TapProduct {
  const Tap<T>* taps;
  Index tap_count, rows, columns;
  Index first_step, steps;
  Index last_lanes;  // that may be read of the last vector
  Vec<T>* out;
  Index column_step;
  bool add;
  // Unless null, this takes the sums in place of `out`. The rows' residuals may be null too.
  const PixelFinish<T>* finish;
  const Address *targets, *residuals;
  // The processor's own prefetching loses track of a tile. So a tile fetches the targets of the next but one,
  // and the input that lies so many bytes further on, unless that is negative.
  bool fetches_targets;
  Index input_ahead;
  Address input_pace;    // the bytes from one pixel to the next, shared out among
  Index tap_steps;       // so many steps
  Index target_ahead;    // unless zero: small targets are fetched by their bytes too, from further on
  const Index* offsets;  // of listed steps, in values
};

template <class V>
FC_INLINE V nan_unless_finite(const V* weights, Index count) {
  Vec<Bits<Element<V>>> bits = {};
  for (Index i = 0; i < count; ++i) bits |= (decltype(bits))(weights[i] - weights[i]);
  return (V)bits;
}

constexpr Index kTilesAhead = 3;

// The rows are a multiple of this.
constexpr int fewest_rows(Index columns) { return rows_for(columns) / 2 % 2 ? 2 : 4; }

// Totals each `Count` adjacent lanes of as many vectors.
template <int Count, class V>
FC_INLINE V lane_totals(const V* values) {
  if constexpr (Count == 1) {
    return *values;
  } else {
    const V a = lane_totals<Count / 2>(values), b = lane_totals<Count / 2>(values + Count / 2);
    return shuffle<EvenLanes>(a, b) + shuffle<OddLanes>(a, b);
  }
}

// A lone column has too few sums to keep the multipliers busy, so every other step has its own.
constexpr bool has_odd_sums(Take kind, int columns) {
  return (kind == Take::value || kind == Take::listed) && columns == 1 && kRegisters > 16;
}

template <Take Kind, int Rows, int Columns, class T>
FC_INLINE void add_tap(const TapProduct<T>& p, const Tap<T>& tap, Index row, Index column,
                       Index weights_ahead, Vec<T> (&sums)[Rows][Columns], Vec<T> (&odd)[Rows][Columns]) {
  using V = Vec<T>;
  Address pixels[Rows];
  FC_UNROLL
  for (int r = 0; r < Rows; ++r) pixels[r] = tap.pixels[row + r];
  if (tap.padding) {
    Address needed = 0;
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) needed |= pixels[r] ^ tap.padding;
    if (!needed) return;
  }
  constexpr Index kStepBytes = sizeof(T) * (Kind == Take::value || Kind == Take::listed ? 1
                                            : Kind == Take::few                         ? kMixed<T>
                                                                                        : kLanes<T>);
  const Index pitch = Kind == Take::vector ? p.columns : Kind == Take::few ? kMixed<T> : Columns;
  const Index lanes = p.last_lanes;
  const V* weights = tap.weights + p.first_step * pitch + column;
  Index at = tap.shift + p.first_step * kStepBytes;
  const Index end = at + p.steps * kStepBytes;
  // Input from memory takes longer than a tile to come, and stalls it if it is asked for all at once.
  const Address pace = Rows * p.input_pace;
  Address later = pixels[0] + tap.shift + (kTilesAhead * p.tap_steps + p.first_step) * pace;
  const auto step = [&](V(&totals)[Rows][Columns], auto read) FC_LAMBDA_INLINE {
    if (Kind == Take::value || Kind == Take::few)
      __builtin_prefetch(pointer<char>(later), 0, 2), later += pace;
    V w[Columns];
    FC_UNROLL
    for (int c = 0; c < Columns; ++c) w[c] = in_register(weights[c]);
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      V x = read(pixels[r] + at);
      if constexpr (Columns > 1 && Kind == Take::vector) x = in_register(x);
      FC_UNROLL
      for (int c = 0; c < Columns; ++c) totals[r][c] += x * w[c];
    }
    weights += pitch, at += kStepBytes;
  };
  const auto value = [](Address pixel) FC_LAMBDA_INLINE { return broadcast(*pointer<T>(pixel)); };
  if constexpr (Kind == Take::value || Kind == Take::few) {
    // So many short runs would defeat the processor's own prefetching.
    for (Index line = at; end - at >= 64 && line < end + 63; line += 64) {
      FC_UNROLL
      for (int r = 0; r < Rows; ++r)
        __builtin_prefetch(pointer<char>(tap.pixels[row + Rows + r] + min(line, end - 1)));
    }
  }
  if constexpr (Kind == Take::few) {
    const Index whole = end - (lanes < kMixed<T> ? kStepBytes : 0);
    while (at < whole)
      step(sums,
           [](Address pixel) FC_LAMBDA_INLINE { return load_repeated<T, kMixed<T>>(pointer<char>(pixel)); });
    if (at < end)
      step(sums, [lanes](Address pixel) FC_LAMBDA_INLINE {
        return load_first_repeated<T, kMixed<T>>(pointer<char>(pixel), lanes);
      });
  } else if constexpr (Kind == Take::listed) {
    const auto listed = [&](V(&totals)[Rows][Columns], Index k) FC_LAMBDA_INLINE {
      at = p.offsets[k] * sizeof(T);
      step(totals, value);
    };
    Index k = 0;
    for (; has_odd_sums(Kind, Columns) && k + 1 < p.steps; k += 2) listed(sums, k), listed(odd, k + 1);
    for (; k < p.steps; ++k) listed(sums, k);
  } else if constexpr (Kind == Take::value) {
    if constexpr (has_odd_sums(Kind, Columns)) {
      while (at + kStepBytes < end) step(sums, value), step(odd, value);
      if (at < end) step(sums, value);
    } else {
      do {
        if (Columns > kMaxColumns / 2)
          __builtin_prefetch(pointer<char>(Address(weights) + weights_ahead), 0, 2);
        step(sums, value);
      } while (at < end);
    }
  } else {
    while (at + kStepBytes < end)
      step(sums, [](Address pixel) FC_LAMBDA_INLINE { return load<T>(pointer<char>(pixel)); });
    step(sums,
         [lanes](Address pixel) FC_LAMBDA_INLINE { return load_first<T>(pointer<char>(pixel), lanes); });
  }
}

template <int Rows, int Columns, class Body>
FC_INLINE void for_tile(Body body) {
  FC_UNROLL
  for (int i = 0; i < Rows * Columns; ++i) body(i % Rows, i / Rows);
}

template <bool MayFinish, int Rows, int Columns, class T>
FC_INLINE void put_tile(const TapProduct<T>& p, Index row, Index column, Vec<T> (&sums)[Rows][Columns]) {
  const Index column_step = p.column_step;
  Vec<T>* const out = p.out + column * column_step + row;
  if (p.add)
    for_tile<Rows, Columns>([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] += out[c * column_step + r]; });
  if (!MayFinish || !p.finish)
    return for_tile<Rows, Columns>([&](int r, int c)
                                       FC_LAMBDA_INLINE { out[c * column_step + r] = sums[r][c]; });
  const PixelFinish<T> finish = *p.finish;
  const Address *const targets = p.targets + row, *const residuals = p.residuals;
  FC_UNROLL
  for (int r = 0; r < Rows; ++r)
    finish(sums[r], pointer<char>(residuals ? residuals[row + r] : 0), reinterpret_cast<char*>(targets[r]));
}

template <Take Kind, int Rows, int Columns, class T>
FC_INLINE void multiply_tap_tile(const TapProduct<T>& p, Index row, Index column, Index weights_ahead) {
  using V = Vec<T>;
  constexpr int kResults = Kind == Take::few ? 1 : Columns;
  if (Kind != Take::vector && p.finish && p.fetches_targets) {
    for (int i = 0; i < (p.residuals ? 2 : 1); ++i) {
      const Address* list = i ? p.residuals : p.targets;
      for_tile<Rows, kResults>([&](int r, int c) FC_LAMBDA_INLINE {
        __builtin_prefetch(pointer<char>(list[row + 2 * Rows + r] + (c + 1) * kVectorBytes - 1));
      });
    }
  }
  if (Kind != Take::vector && p.finish && p.target_ahead) {
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) __builtin_prefetch(pointer<char>(p.targets[row + r] + p.target_ahead));
  }
  if (Kind == Take::vector && p.input_ahead >= 0) {
    const Index bytes = p.steps * kVectorBytes;
    for (const Tap<T>*tap = p.taps, *end = tap + p.tap_count; tap < end && column == 0; ++tap) {
      const Index first = tap->shift + p.first_step * kVectorBytes + p.input_ahead;
      for (Index line = 0; tap->leads && line < bytes; line += 64) {
        FC_UNROLL
        for (int r = 0; r < Rows; ++r)
          __builtin_prefetch(pointer<char>(tap->pixels[row + r] + first + line), 0, 2);
      }
    }
  }
  V sums[Rows][Columns], odd[Rows][Columns];
  for_tile<Rows, Columns>([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] = odd[r][c] = V{}; });
  for (const Tap<T>*tap = p.taps, *end = tap + p.tap_count; tap < end; ++tap)
    add_tap<Kind>(p, *tap, row, column, weights_ahead, sums, odd);
  if constexpr (has_odd_sums(Kind, Columns))
    for_tile<Rows, Columns>([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] += odd[r][c]; });
  if constexpr (Kind == Take::few) {
    V totals[Rows][1];
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      V parts[kMixed<T>] = {};
      FC_UNROLL
      for (int c = 0; c < Columns; ++c) parts[c] = sums[r][c];
      totals[r][0] = lane_totals<kMixed<T>>(parts);
    }
    put_tile<true>(p, row, column, totals);
  } else {
    put_tile<Kind != Take::vector>(p, row, column, sums);
  }
}

template <Take Kind, int Columns, class T>
FC_NOINLINE void multiply_tap_columns(const TapProduct<T>& product, Index column, Index columns) {
  if constexpr (Columns > 1) {
    if (columns < Columns) return multiply_tap_columns<Kind, Columns - 1>(product, column, columns);
  }
  const TapProduct<T> p = product;  // a copy, which the stores cannot alias
  constexpr Index kStepBytes = Columns * kVectorBytes;
  Index row = 0, line = 0;
  const auto tile = [&](auto rows) FC_LAMBDA_INLINE {
    // The first few tiles each fetch a share of the weights that follow.
    multiply_tap_tile<Kind, decltype(rows)::value, Columns>(
        p, row, column, line < kStepBytes ? p.tap_count * p.steps * kStepBytes + line : 0);
    row += rows, line += 64;
  };
  while (p.rows - row >= rows_for(Columns)) tile(std::integral_constant<int, rows_for(Columns)>{});
  while (row < p.rows) tile(std::integral_constant<int, fewest_rows(Columns)>{});
}

template <class T>
void multiply_taps(Take kind, const TapProduct<T>& p) {
  if (kind == Take::value) return multiply_tap_columns<Take::value, kMaxColumns>(p, 0, p.columns);
  if (kind == Take::few) return multiply_tap_columns<Take::few, kMixed<T>>(p, 0, p.columns);
  for (Index column = 0, count; column < p.columns; column += count) {
    count = even_part(p.columns - column, kMaxColumns);
    multiply_tap_columns<Take::vector, kMaxColumns>(p, column, count);
  }
}

}  // namespace
}  // namespace fastconv
