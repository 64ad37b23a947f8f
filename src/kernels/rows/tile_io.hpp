// Moves rows between arrays and the strips of a complex tile.
#pragma once

#include "kernels/guard/screen.hpp"
#include "kernels/io/sink.hpp"
#include "kernels/math/epilogue.hpp"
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

FC_INLINE char* target_of(const Array& out, const Placement& box, Index channel, Position at) {
  const Position& origin = box.origin;
  return address_of(out, box.image, box.channel + channel, origin.z + at.z, origin.y + at.y, origin.x + at.x);
}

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

// Fills rows [first, last) of a tile, through a limiter or else the screen. `lines` holds two rows.
template <class T>
FC_NOINLINE Extremes pack_rows(const TileFft<T>& fft, const Source<T>& source, const Placement window,
                               T scale, const Limiter<T>* limiter, Index first, Index last, Complex<T>* tile,
                               T* lines) {
  constexpr Index L = kLanes<T>;
  const Index skipped = window.strips.first * L, strips = window.strips.last - window.strips.first;
  const Index count = strips * L, pitch = fft.strip_pitch;
  const char* volume = source.volume(window.image, window.channel);
  const bool in_place = source.native && source.array.strides[4] == sizeof(T);
  const bool prefetches = !fft.folded && window.streams;
  const auto read = [&](Position at, T* buffer) FC_LAMBDA_INLINE -> const char* {
    const Index x = window.origin.x + at.x + skipped;
    const char* line = lies_in(at, window.size)
                           ? source.line(volume, window.origin.z + at.z, window.origin.y + at.y)
                           : nullptr;
    if (line && prefetches) prefetch_row(line + x * source.array.strides[4], source.array, count);
    if (line && in_place && x >= 0 && x + count <= source.array.shape[4]) return line + x * sizeof(T);
    source.read_line(line, {x, 1, count}, buffer);
    return reinterpret_cast<const char*>(buffer);
  };
  tile += window.strips.first * pitch;
  Screen<T> screen;
  for_each_row(fft, first, count > 0 ? last : first, [&](Index row, Index z, Index y) FC_LAMBDA_INLINE {
    const char* upper = read(row_start(fft, z, y, 0), lines);
    const char* lower = read(row_start(fft, z, y, 1), lines + fft.width);
    const T cos = fft.twists[y].cos * scale, sin = fft.twists[y].sin * scale;
    const auto put = [&](auto seen) FC_LAMBDA_INLINE {
      for (Index s = 0; s < strips; ++s) {
        const Complex<T> point =
            seen(load<T>(upper + s * kVectorBytes), load<T>(lower + s * kVectorBytes)).times(cos, sin);
        tile[s * pitch + row].re = point.re, tile[s * pitch + row].im = point.im;
      }
    };
    if (limiter) {
      put([limit = *limiter](Vec<T> re, Vec<T> im)
              FC_LAMBDA_INLINE { return Complex<T>{limit(re), limit(im)}; });
    } else {
      put([&](Vec<T> re, Vec<T> im) FC_LAMBDA_INLINE { return screen.add(re, im), Complex<T>{re, im}; });
    }
  });
  for (Index row = max(first, fft.depth * fft.height); row < last; ++row) {
    for (Index s = 0; s < strips; ++s) tile[s * pitch + row] = Complex<T>{};
  }
  return screen.all();
}

// Sums of integers come out within a half of the right one. Adding this leaves it in the low bits.
template <class T>
void round_to_integers(T* values, Index count) {
  const Vec<T> rounder = broadcast(T(Bits<T>(3) << (Levels<T>::kMantissa - 1)));
  for (Index i = 0; i < count; i += kLanes<T>) {
    store(values + i, (Vec<Bits<T>>)(load<T>(values + i) + rounder) - (Vec<Bits<T>>)rounder);
  }
}

// Activates sums that have their bias, and writes them to a run of `out`.
template <class T>
FC_NOINLINE void finish_row(const RowProblem& problem, T* values, Index count, char* target) {
  const Array& out = problem.out;
  if (problem.activation != kActivation<Identity>)
    Epilogue<T>(problem.activation, problem.activation_parameter)
        .in_place({reinterpret_cast<Vec<T>*>(values), 1, 0}, ceil_div(count, kLanes<T>));
  if (out.dtype >= DType::f32) return run_writer<T>(out)(values, count, target, out.strides[4]);
  round_to_integers(values, count);
  run_writer<Bits<T>>(out)(reinterpret_cast<Bits<T>*>(values), count, target, out.strides[4]);
}

// Writes `count` sums of the upper (half 0) or lower part of a complex row, none below `floor`, plus a bias.
template <class T>
FC_INLINE void unpack_row(const TileFft<T>& fft, const Complex<T>* point, Index y, int half, Index count,
                          T floor, T bias, char* target) {
  constexpr Index L = kLanes<T>;
  const auto [cos, sin] = fft.twists[y];
  const T of_re = half ? -sin : cos, of_im = half ? cos : sin;
  const Vec<T> least = broadcast(floor < 0 ? floor : bias);
  for (const Index pitch = fft.strip_pitch; count > L; count -= L, point += pitch, target += kVectorBytes)
    store(target, max(least, point->re * of_re + (point->im * of_im + bias)));
  store_first(target, max(least, point->re * of_re + (point->im * of_im + bias)), count);
}

// Calls visit(position in the tile, count, unpack) for what rows [first, last) hold of a box of outputs.
// unpack(floor, bias, target) writes those sums.
template <class T, class Visitor>
FC_NOINLINE void unpack_rows(const TileFft<T>& fft, const Complex<T>* tile, Index first, Index last,
                             Position size, Visitor visit) {
  for_each_row(fft, first, last, [&](Index row, Index z, Index y) FC_LAMBDA_INLINE {
    for (int half = 0; half < 2; ++half) {
      const Position at = row_start(fft, z, y, half);
      if (!lies_in(at, size)) return;
      const Index count = min(fft.width, size.x - at.x);
      visit(at, count, [&](T floor, T bias, void* target) FC_LAMBDA_INLINE {
        unpack_row(fft, tile + row, y, half, count, floor, bias, static_cast<char*>(target));
      });
    }
  });
}

}  // namespace
}  // namespace fastconv
