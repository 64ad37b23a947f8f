// Moves rows between arrays and the strips of a complex tile.
#pragma once

#include "kernels/io/pack.hpp"
#include "kernels/math/epilogue.hpp"
#include "kernels/rows/outliers.hpp"
#include "kernels/rows/tile_fft.hpp"

namespace fastconv {
namespace {

struct Position {
  Index z, y, x;
};

// A box of one channel of an array, placed at the corner of a tile.
struct Placement {
  Index image, channel;
  Position origin, size;
  Strips strips;
  bool streams = false;  // whether the array is too large for the caches
};

// Where in its tile the real (half 0) or imaginary (half 1) part of a complex row starts.
template <class T>
FC_INLINE Position row_start(const TileFft<T>& fft, Index z, Index y, int half) {
  y += half * fft.height;
  return fft.folded ? Position{0, 0, y * fft.width} : Position{z, y, 0};
}

FC_INLINE bool lies_in(Position at, Position size) { return at.z < size.z && at.y < size.y && at.x < size.x; }

template <class T, class Visitor>
FC_INLINE void for_each_row(const TileFft<T>& fft, Index first, Index last, Visitor visit) {
  last = min(last, fft.depth * fft.height);
  for (Index row = first, z = first / fft.height, y = first % fft.height; row < last; ++row) {
    visit(row, z, y);
    if (++y == fft.height) y = 0, ++z;
  }
}

// A tile's pieces of rows are too short for the hardware to prefetch. This asks for one further down.
FC_INLINE void prefetch_row(const char* row, const Array& array, Index count) {
  constexpr Index kRowsAhead = 6;
  row += kRowsAhead * array.strides[3];
  for (Index i = 0; i < count * array.itemsize + 63; i += 64) __builtin_prefetch(row + i, 0, 2);
}

// Fills rows [first, last) of a tile, leaving out the outliers if they are known. `lines` holds two rows.
// Returns whether there may be outliers.
template <class T>
FC_NOINLINE bool pack_rows(const TileFft<T>& fft, const Source<T>& source, const Placement window, T scale,
                           const Outliers<T>* outliers, Index first, Index last, Complex<T>* tile, T* lines) {
  constexpr Index L = kLanes<T>;
  const Index skipped = window.strips.first * L, strips = window.strips.last - window.strips.first;
  const Index count = strips * L, pitch = fft.strip_pitch;
  const char* volume = source.volume(window.image, window.channel);
  const bool in_place = source.native && source.array.strides[4] == sizeof(T) && !outliers;
  const bool prefetches = !fft.folded && window.streams;
  const auto read = [&](Position at, T* buffer) FC_LAMBDA_INLINE -> const char* {
    const Index x = window.origin.x + at.x + skipped;
    const char* line = lies_in(at, window.size)
                           ? source.line(volume, window.origin.z + at.z, window.origin.y + at.y)
                           : nullptr;
    if (line && prefetches) prefetch_row(line + x * source.array.strides[4], source.array, count);
    if (line && in_place && x >= 0 && x + count <= source.array.shape[4]) return line + x * sizeof(T);
    source.read_line(line, {x, 1, count}, buffer);
    if (outliers) outliers->replace_with_zeros(buffer, count);
    return reinterpret_cast<const char*>(buffer);
  };
  tile += window.strips.first * pitch;
  typename Guard<T>::Screen screen;
  for_each_row(fft, first, count > 0 ? last : first, [&](Index row, Index z, Index y) FC_LAMBDA_INLINE {
    const char* upper = read(row_start(fft, z, y, 0), lines);
    const char* lower = read(row_start(fft, z, y, 1), lines + fft.width);
    const T cos = fft.twists[y].cos * scale, sin = fft.twists[y].sin * scale;
    for (Index pair = 0; pair < strips; pair += 2) {
      Vec<T> values[4];
      FC_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Index s = min(pair + i, strips - 1);
        values[2 * i] = load<T>(upper + s * kVectorBytes),
                   values[2 * i + 1] = load<T>(lower + s * kVectorBytes);
        const Complex<T> point = Complex<T>{values[2 * i], values[2 * i + 1]}.times(cos, sin);
        tile[s * pitch + row].re = point.re, tile[s * pitch + row].im = point.im;
      }
      screen.add(values, 4);
    }
  });
  for (Index row = max(first, fft.depth * fft.height); row < last; ++row) {
    for (Index s = 0; s < strips; ++s) tile[s * pitch + row] = Complex<T>{};
  }
  return any_bits(screen.suspects());
}

// What a filter's sums still lack when they leave the tile.
template <class T>
struct Finish {
  T bias;
  Activation activation;
  Index channels;  // the length of the two arrays: zero if the tile has no outliers
  const Outliers<T>* outliers;
  const Taps<T>* taps;
};

// Sums of integers come out within a half of the right one. Adding this leaves it in the low bits.
template <class T>
void round_to_integers(T* values, Index count) {
  const Vec<T> rounder = broadcast(T(Bits<T>(3) << (Guard<T>::kMantissa - 1)));
  for (Index i = 0; i < count; i += kLanes<T>) {
    store(values + i, (Vec<Bits<T>>)(load<T>(values + i) + rounder) - (Vec<Bits<T>>)rounder);
  }
}

template <class T>
FC_NOINLINE void finish_row(const Finish<T>& finish, Position at, T* values, Index count, const Array& out,
                            char* target) {
  for (Index c = 0; c < finish.channels; ++c) {
    finish.outliers[c].add_terms(finish.taps[c], at.z, at.y, at.x, count, values);
  }
  if (finish.activation != kActivation<Identity>) {
    Epilogue<T>(finish.activation)
        .in_place({reinterpret_cast<Vec<T>*>(values), 1, 0}, ceil_div(count, kLanes<T>));
  }
  if (out.dtype >= DType::f32) return run_writer<T>(out)(values, count, target, out.strides[4]);
  round_to_integers(values, count);
  run_writer<Bits<T>>(out)(reinterpret_cast<Bits<T>*>(values), count, target, out.strides[4]);
}

// Writes what rows [first, last) of a tile hold of a window of `out`.
template <class T>
FC_NOINLINE void unpack_rows(const TileFft<T>& fft, const Complex<T>* tile, Index first, Index last,
                             const Finish<T>& finish, const Array& out, const Placement window, T* line) {
  constexpr Index L = kLanes<T>;
  const bool in_place = holds<T>(out) && out.strides[4] == sizeof(T) &&
                        finish.activation == kActivation<Identity> && !finish.channels;
  const Index pitch = fft.strip_pitch;
  const bool prefetches = !fft.folded && window.streams;
  const T bias = finish.bias;
  for_each_row(fft, first, last, [&](Index row, Index z, Index y) FC_LAMBDA_INLINE {
    for (int half = 0; half < 2; ++half) {
      const Position at = row_start(fft, z, y, half);
      if (!lies_in(at, window.size)) return;
      const Index count = min(fft.width, window.size.x - at.x);
      char* target = address_of(out, window.image, window.channel, window.origin.z + at.z,
                                window.origin.y + at.y, window.origin.x + at.x);
      if (prefetches) prefetch_row(target, out, count);
      const auto [cos, sin] = fft.twists[y];
      const T of_re = half ? -sin : cos, of_im = half ? cos : sin;
      char* to = in_place ? target : reinterpret_cast<char*>(line);
      const Complex<T>* point = tile + row;
      Index left = count;
      for (; left > L; left -= L, point += pitch, to += kVectorBytes) {
        store(to, point->re * of_re + (point->im * of_im + bias));
      }
      store_first(to, point->re * of_re + (point->im * of_im + bias), left);
      if (!in_place) finish_row(finish, at, line, count, out, target);
    }
  });
}

}  // namespace
}  // namespace fastconv
