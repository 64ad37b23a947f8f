// Small windows in one pass from input to output, with nothing stored between. They do so little arithmetic
// that each further pass, even over L1, would cost as much as the whole job.
#pragma once

#include "kernels/pool/along.hpp"
#include "kernels/pool/fold.hpp"

namespace fastconv {
namespace {

constexpr Index kWriteAhead = 2048;

// A fold whose target is the output, and whose width is the output's.
struct Direct {
  Fold fold;
  double divisor;
  const char* factors;  // if not null, further divisors: one for each element of a line
  Windows windows;      // along the lines; `count` is how many one step takes
  // A source line starts with its first window, and only these of its elements hold data.
  Index first_valid, last_valid;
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
        reciprocal_(kDivides ? T(1 / direct.divisor) : T(1)),
        multiplies_(!factors_ &&
                    read_element<std::uint64_t>(reinterpret_cast<const char*>(&direct.divisor)) << 12 == 0) {}

  FC_INLINE Vec<T> operator()(Vec<T> total, Index x) {
    if constexpr (kDivides) {
      not_finite_ |= (Vec<std::int64_t>)(total - total);
      if (multiplies_) return total * reciprocal_;
      return total / (factors_ ? load<T>(factors_ + x * sizeof(T)) * divisor_ : broadcast(divisor_));
    } else {
      return Loader::adjust(total, adjustment_);  // a second flip undoes the first
    }
  }

  FC_INLINE bool all_finite() const { return !any_bits(not_finite_); }

 private:
  const Adjustment adjustment_;
  const char* const factors_;
  const T divisor_, reciprocal_;
  const bool multiplies_;  // which is exact if the divisor is a power of two
  Vec<std::int64_t> not_finite_{};
};

// No pooling along the lines.
template <class Op, class Loader>
bool reduce_across(const Direct& direct) {
  Finisher<Op, Loader> finish(direct);
  fold_lines_through<Op, Loader>(direct.fold, finish);
  return finish.all_finite();
}

// Folds a stretch of `Vectors` vectors across the lines. Each tap along the lines is then one permutation of
// that stretch, whatever the stride, dilation and channel count. A `Side` of 0 leaves the window's size to
// run time.
template <class Op, int Vectors, int Side>
bool reduce_square(const Direct& direct) {
  using T = typename Op::T;
  using Position = std::make_unsigned_t<Bits<T>>;
  constexpr Index L = kLanes<T>, kSize = sizeof(T);
  const Fold fold = direct.fold;
  const auto [at_once, kernel, stride, dilation, channels] = direct.windows;
  const Index taps = Side ? Side : fold.tap_count, columns = Side ? Side : kernel;
  const Index width = fold.extent.width, written = at_once * channels, advance = written * stride;
  Tap few_taps[Side + 1];
  for (int t = 0; t < Side; ++t) few_taps[t] = fold.taps[t];
  const Tap* const lines = Side ? few_taps : fold.taps;
  const auto first_tap = Permutation<T>::of_pixels(at_once, stride, channels);
  const auto next_tap = Permutation<T>::shift(dilation * channels);
  const Vec<Position> first_positions = lane_numbers<Position>() - Position(direct.first_valid);
  const Vec<Position> valid = broadcast(Position(direct.last_valid - direct.first_valid));
  Finisher<Op, Plain<T>> finish(direct);

  const auto reduce = [&](const char* source, const char* ahead, Vec<Position> positions,
                          Index x) FC_LAMBDA_INLINE {
    Vec<T> folded[2];
    FC_UNROLL
    for (int v = 0; v < Vectors; ++v, source += kVectorBytes, positions += Position(L)) {
      const LaneMask<T> inside(positions, valid);
      Vec<T> total = inside.load(source);
      for (Index t = 1; t < taps; ++t) total = Op::combine(total, inside.load(source + lines[t].offset));
      if (fold.ahead.distance && v * kVectorBytes % 64 == 0) {
        for (Index t = 0; t < taps; ++t)
          __builtin_prefetch(ahead + v * 64 * fold.ahead.rate + lines[t].ahead);
      }
      folded[v] = std::is_same_v<Op, Sum<T>> ? total : inside.select(total, Op::identity());
    }
    auto tap = first_tap;
    const auto pick = [&]() FC_LAMBDA_INLINE {
      return Vectors == 1 ? tap(folded[0]) : tap(folded[0], folded[1]);
    };
    Vec<T> total = pick();
    for (Index t = 1; t < columns; ++t) {
      tap += next_tap;
      total = Op::combine(total, pick());
    }
    return finish(total, x);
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
      Vec<Position> positions = first_positions;
      for (Index x = 0; x < width; x += written, source += advance * kSize, positions += Position(advance)) {
        const Vec<T> result = reduce(source, ahead, positions, x);
        ahead += advance * kSize * fold.ahead.rate;
        __builtin_prefetch(target + x * kSize + kWriteAhead, 1);
        if (__builtin_expect(x <= room, true)) {
          store(target + x * kSize, result);
        } else {
          store_first(target + x * kSize, result, min(written, width - x));
        }
      }
    }
  }
  return finish.all_finite();
}

template <class Op, int Vectors>
bool reduce_small_windows(const Direct& direct) {
  const Index side = direct.fold.tap_count == direct.windows.kernel ? direct.fold.tap_count : 0;
  if (side == 2) return reduce_square<Op, Vectors, 2>(direct);
  return side == 3 ? reduce_square<Op, Vectors, 3>(direct) : reduce_square<Op, Vectors, 0>(direct);
}

}  // namespace
}  // namespace fastconv
