// The transform of one real tile, with the lanes along its rows.
//
// The upper and lower halves of the tile become the real and imaginary parts of a complex tile, whose row y
// is turned by y / height of a right angle. That evaluates the tile, as a polynomial, at the roots of
// t^height = i: a real transform for half the work, with nothing to untangle afterwards. It wraps around
// with a change of sign, which overlap-save discards anyway.
//
// The complex tile is stored in strips, one vector wide. Columns are transformed within each strip; then
// each band of rows is transposed, so that rows are transformed across lanes too. A long one-dimensional
// tile is folded into rows, and takes a twiddle between the two stages.
#pragma once

#include "kernels/math/fft.hpp"
#include "kernels/rows/interface.hpp"

namespace fastconv {
namespace {

// The strips of a tile outside this range are zero, or not wanted.
struct Strips {
  Index first, last;
};

enum class Direction { forward, inverse };

template <class T>
class TileFft {
 public:
  static constexpr Index L = kLanes<T>;

  struct Turn {
    T cos, sin;
  };

  // Tables are filled if the arena is real.
  TileFft(const SpectralRows& plan, Arena& arena)
      : along_z_(plan.radices[0], arena),
        along_y_(plan.radices[1], arena),
        along_x_(plan.radices[2], arena),
        depth(along_z_.size),
        height(along_y_.size),
        width(along_x_.size),
        strips(width / L),
        bands(ceil_div(depth * height, L)),
        strip_pitch(bands * L + 1),  // odd, to spread a row over the cache's sets
        work_size(max(depth, max(height, width))),
        folded(plan.folded),
        twists(arena.take<Turn>(height)),
        in_band_(arena.take<Complex<T>>(folded ? width : 0)),
        in_strip_(arena.take<Complex<T>>(folded ? bands : 0)),
        corners_(arena.take<Turn>(folded ? bands * strips : 0)) {
    if (twists) fill_tables();
  }

  void transform_strip(Direction direction, Complex<T>* strip, Complex<T>* work) const {
    for (Index z = 0; z < depth && height > 1; ++z) apply(along_y_, direction, strip + z * height, 1, work);
    for (Index y = 0; y < height && depth > 1; ++y) apply(along_z_, direction, strip + y, height, work);
  }

  // Finishes the transform of one band, into `width` points.
  FC_NOINLINE void band_to_line(const Complex<T>* tile, Strips used, Index band, Complex<T>* line,
                                Complex<T>* work) const {
    for (Index s = 0; s < strips; ++s) {
      if (s < used.first || s >= used.last) {
        for (Index i = 0; i < L; ++i) line[s * L + i] = Complex<T>{};
        continue;
      }
      const Complex<T>* block = tile + s * strip_pitch + band * L;
      if (folded) block = twiddle<Direction::forward>(block, band, s, line + s * L);
      transpose_block(block, line + s * L);
    }
    apply(along_x_, Direction::forward, line, 1, work);
  }

  FC_NOINLINE void line_to_band(Complex<T>* line, Index band, Strips used, Complex<T>* tile,
                                Complex<T>* work) const {
    apply(along_x_, Direction::inverse, line, 1, work);
    for (Index s = used.first; s < used.last; ++s) {
      Complex<T>* block = tile + s * strip_pitch + band * L;
      transpose_block(line + s * L, block);
      if (folded) twiddle<Direction::inverse>(block, band, s, block);
    }
  }

 private:
  // Exchanging the parts on both sides of a transform inverts it.
  static FC_INLINE void apply(const Fft<T>& fft, Direction direction, Complex<T>* points, Index stride,
                              Complex<T>* work) {
    Vec<T>* re = direction == Direction::forward ? &points->re : &points->im;
    Vec<T>* im = direction == Direction::forward ? &points->im : &points->re;
    fft.transform({re, im, 2 * stride}, {re, im, 2 * stride}, fft.output, work);
  }

  static FC_INLINE void transpose_block(const Complex<T>* source, Complex<T>* target) {
    for (int part = 0; part < 2; ++part) {
      Vec<T> rows[L];
      FC_UNROLL
      for (int i = 0; i < L; ++i) rows[i] = (&source->re)[2 * i + part];
      transpose(rows);
      FC_UNROLL
      for (int i = 0; i < L; ++i) (&target->re)[2 * i + part] = rows[i];
    }
  }

  // Point (y, x) turns by (y + 1/4) x / (height * width), kept as three factors so that the tables stay
  // small.
  template <Direction D>
  FC_INLINE Complex<T>* twiddle(const Complex<T>* block, Index band, Index strip, Complex<T>* target) const {
    const Turn corner = corners_[band * strips + strip];
    const Complex<T> first_row = in_strip_[band].times(corner.cos, corner.sin);
    const Complex<T>* steps = in_band_ + strip * L;
    for (Index i = 0; i < L; ++i) {
      const Complex<T> turn = steps[i].times(first_row.re, first_row.im);
      const Complex<T> point = block[i].times(turn.re, D == Direction::forward ? turn.im : -turn.im);
      target[i].re = point.re, target[i].im = point.im;
    }
    return target;
  }

  static Turn turn_by(Index numerator, Index denominator) {
    const double angle = 6.283185307179586 * double(numerator) / double(denominator);
    return {T(__builtin_cos(angle)), T(__builtin_sin(angle))};
  }

  void fill_tables() {
    for (Index y = 0; y < height; ++y) twists[y] = turn_by(y, 4 * height);
    if (!folded) return;
    const Index size = height * width;
    const auto set_lane = [](Complex<T>& point, Index lane, Turn turn) {
      point.re[lane] = turn.cos, point.im[lane] = turn.sin;
    };
    for (Index x = 0; x < width; ++x) {
      for (Index y = 0; y < L; ++y)
        set_lane(in_band_[x / L * L + y], x % L, turn_by((4 * y + 1) * x, 4 * size));
    }
    for (Index band = 0; band < bands; ++band) {
      for (Index x = 0; x < L; ++x) set_lane(in_strip_[band], x, turn_by(band * L * x, size));
      for (Index s = 0; s < strips; ++s) corners_[band * strips + s] = turn_by(band * L * s * L, size);
    }
  }

  Fft<T> along_z_, along_y_, along_x_;

 public:
  const Index depth, height, width;  // of the complex tile; the width is a whole number of vectors
  const Index strips, bands, strip_pitch, work_size;
  const bool folded;
  Turn* const twists;

 private:
  Complex<T>*const in_band_, *const in_strip_;
  Turn* const corners_;
};

}  // namespace
}  // namespace fastconv
