// Small windows in one pass from input to output, with nothing stored between. They do so little arithmetic
// that each further pass, even over L1, would cost as much as the whole job.
#pragma once

#include "kernels/pool/along.hpp"
#include "kernels/pool/finish.hpp"
#include "kernels/pool/fold.hpp"

namespace fastconv {
namespace {

// A fold whose target is the output, and whose width is the output's.
struct Direct {
  Fold fold;
  double divisor, reciprocal;  // as in Finish
  const char* factors;         // if not null, further divisors: one for each element of a line
  Windows windows;             // along the lines; `count` is how many one step takes
  // A source line starts with its first window, and only these of its elements hold data.
  Index first_valid, last_valid;
  // For sliding.hpp, whose source starts with the first window's first row: the rows that hold data, and if
  // there are factors, each row's divisor.
  Index first_row, last_row;
  const double* row_divisors;
};

// Returns whether every sum was finite.
using DirectFunction = bool (*)(const Direct&);

// What Finish does, for a vector at a time.
template <class Op, class Loader>
class Finisher {
  using T = typename Op::T;
  static constexpr bool kDivides = std::is_same_v<Op, Sum<T>>;

 public:
  explicit Finisher(const Direct& direct)
      : adjustment_(direct.fold.adjustment),
        factors_(direct.factors),
        divisor_(kDivides ? T(direct.divisor) : T(1)),
        reciprocal_(kDivides ? T(direct.reciprocal) : T(0)),
        multiplies_(direct.reciprocal != 0) {}

  FC_INLINE Vec<T> operator()(Vec<T> total, Index x) {
    if constexpr (kDivides) {
      not_finite_ |= (Vec<std::int64_t>)(total - total);
      if (multiplies_) return total * reciprocal_;
      return total / (factors_ ? load<T>(factors_ + x * sizeof(T)) * divisor_ : broadcast(divisor_));
    } else {
      return Loader::adjust(total, adjustment_);  // a second flip undoes the first
    }
  }

  FC_INLINE void set_divisor(double divisor) { divisor_ = T(divisor); }
  FC_INLINE bool all_finite() const { return !any_bits(not_finite_); }

 private:
  const Adjustment adjustment_;
  const char* const factors_;
  T divisor_;
  const T reciprocal_;
  const bool multiplies_;
  Vec<std::int64_t> not_finite_{};
};

// No pooling along the lines.
template <class Op, class Loader>
bool reduce_across(const Direct& direct) {
  Finisher<Op, Loader> finish(direct);
  fold_lines_through<Op, Loader>(direct.fold, finish);
  return finish.all_finite();
}

// Means of unsigned bytes over abutting pairs of columns, with no padding before them. Each pair is loaded as
// one number. The results can be larger than the input, so their stores must not wait for a pass of their
// own.
template <class Out>
bool halve_bytes(const Direct& direct) {
  constexpr Index L = kLanes<int>;
  const Fold fold = direct.fold;
  const Index width = fold.extent.width, valid = direct.last_valid;
  Finisher<Sum<Out>, Plain<Out>> finish(direct);
  for_each_line(fold, [&](const char* source, char* target) FC_LAMBDA_INLINE {
    const auto step = [&](Index x, Index bytes, Index outputs) FC_LAMBDA_INLINE {
      Vec<int> sums{};
      for (Index t = 0; t < fold.tap_count; ++t) {
        const char* line = source + 2 * x + fold.taps[t].offset;
        const auto part = load_first<std::uint8_t>(line, bytes);
        const auto pairs =
            load_widened<int, std::uint16_t>(__builtin_constant_p(bytes) ? line : (const char*)&part);
        sums += (pairs & 255) + (pairs >> 8);
        __builtin_prefetch(source + fold.ahead.distance + 2 * x * fold.ahead.rate + fold.taps[t].ahead);
      }
      FC_UNROLL
      for (Index i = 0; i < L; i += kLanes<Out>) {
        char* at = target + (x + i) * sizeof(Out);
        const Vec<Out> means = finish(load_as<Out, int>((const char*)&sums + i * sizeof(int)), x + i);
        if (i < outputs) store_first(at, means, min<Index>(outputs - i, kLanes<Out>));
        __builtin_prefetch(at + kWriteAhead, 1);
      }
    };
    Index x = 0;
    for (; 2 * (x + L) <= valid; x += L) step(x, 2 * L, L);
    if (x < width) step(x, valid - 2 * x, width - x);
  });
  return true;
}

// Reduces the windows along a stretch of a line. Each tap is one permutation of the stretch, whatever the
// stride, dilation and channel count.
template <class Op>
class AlongStretch {
  using T = typename Op::T;

 public:
  using Position = std::make_unsigned_t<Bits<T>>;

  explicit AlongStretch(const Direct& direct)
      : first_tap_(
            Permutation<T>::of_pixels(direct.windows.count, direct.windows.stride, direct.windows.channels)),
        next_tap_(Permutation<T>::shift(direct.windows.dilation * direct.windows.channels)),
        positions_(lane_numbers<Position>() - Position(direct.first_valid)),
        valid_(broadcast(Position(direct.last_valid - direct.first_valid))) {}

  // Where each lane lies, for the vector at element x of a line, and which of such positions hold data.
  FC_INLINE Vec<Position> positions(Index x) const { return positions_ + Position(x); }
  FC_INLINE LaneMask<T> inside(Vec<Position> positions) const { return {positions, valid_}; }

  FC_INLINE Vec<T> fold(const LaneMask<T>& inside, const char* source, const Tap* taps, Index count) const {
    Vec<T> total = inside.load(source);
    for (Index t = 1; t < count; ++t) total = Op::combine(total, inside.load(source + taps[t].offset));
    return padded(inside, total);
  }

  FC_INLINE Vec<T> padded(const LaneMask<T>& inside, Vec<T> loaded) const {
    return std::is_same_v<Op, Sum<T>> ? loaded : inside.select(loaded, Op::identity());
  }

  template <class... Vectors>
  FC_INLINE Vec<T> reduce(Index kernel, Vectors... stretch) const {
    auto tap = first_tap_;
    Vec<T> total = tap(stretch...);
    for (Index t = 1; t < kernel; ++t) {
      tap += next_tap_;
      total = Op::combine(total, tap(stretch...));
    }
    return total;
  }

 private:
  const Permutation<T> first_tap_, next_tap_;
  const Vec<Position> positions_, valid_;
};

// Folds a stretch of `Vectors` vectors across the lines. Then reduces along that. A `Side` of 0 leaves the
// window's size to run time.
template <class Op, int Vectors, int Side>
bool reduce_square(const Direct& direct) {
  using T = typename Op::T;
  constexpr Index L = kLanes<T>, kSize = sizeof(T);
  const Fold fold = direct.fold;
  const Index tap_count = Side ? Side : fold.tap_count, kernel = Side ? Side : direct.windows.kernel;
  const Index width = fold.extent.width, written = direct.windows.count * direct.windows.channels;
  const Index advance = written * direct.windows.stride;
  Tap few_taps[Side + 1];
  for (int t = 0; t < Side; ++t) few_taps[t] = fold.taps[t];
  const Tap* const taps = Side ? few_taps : fold.taps;
  const AlongStretch<Op> along(direct);
  Finisher<Op, Plain<T>> finish(direct);

  using Position = typename AlongStretch<Op>::Position;
  const auto reduce = [&](const char* source, Vec<Position> positions) FC_LAMBDA_INLINE {
    const auto folded = [&](int v) FC_LAMBDA_INLINE {
      return along.fold(along.inside(positions + Position(v * L)), source + v * kVectorBytes, taps,
                        tap_count);
    };
    return Vectors == 1 ? along.reduce(kernel, folded(0)) : along.reduce(kernel, folded(0), folded(1));
  };
  const auto fetch = [&](const char* ahead, const char* target) FC_LAMBDA_INLINE {
    for (Index t = 0; t < tap_count; ++t) {
      __builtin_prefetch(ahead + taps[t].ahead);
      if (Vectors * kVectorBytes > 64) __builtin_prefetch(ahead + 64 * fold.ahead.rate + taps[t].ahead);
    }
    __builtin_prefetch(target + kWriteAhead, 1);
  };

  // A whole vector may be stored if it ends within outputs that are still to be written.
  const Index rows = fold.extent.rows, dense_rows = fold.target.row == width * kSize ? rows : 1;
  const Index room_step = dense_rows > 1 ? width : 0;
  for (Index p = 0; p < fold.extent.planes; ++p) {
    const char* line = fold.source.line(p, 0);
    char* target = fold.target.line(p, 0);
    Index room = dense_rows * width - L;
    for (Index r = rows; r > 0; --r, line += fold.source.row, target += fold.target.row, room -= room_step) {
      const char *source = line, *ahead = line + fold.ahead.distance;
      Vec<Position> positions = along.positions(0);
      Index x = 0;
      do {
        const Vec<T> result = finish(reduce(source, positions), x);
        if (fold.ahead.distance) fetch(ahead, target + x * kSize);
        source += advance * kSize, ahead += advance * kSize * fold.ahead.rate, positions += Position(advance);
        keep_in_register(source), keep_in_register(ahead);
        if (__builtin_expect(x <= room, true)) {
          store(target + x * kSize, result);
        } else {
          store_first(target + x * kSize, result, min(written, width - x));
        }
      } while ((x += written) < width);
    }
  }
  return finish.all_finite();
}

template <class Op, int Vectors>
bool reduce_small_windows(const Direct& direct) {
  const Index side = direct.fold.tap_count == direct.windows.kernel ? direct.fold.tap_count : 0;
  if (side == 2) return reduce_square<Op, Vectors, 2>(direct);
  if (side == 3) return reduce_square<Op, Vectors, 3>(direct);
  if (side == 4) return reduce_square<Op, Vectors, 4>(direct);
  return side == 5 ? reduce_square<Op, Vectors, 5>(direct) : reduce_square<Op, Vectors, 0>(direct);
}

}  // namespace
}  // namespace fastconv
