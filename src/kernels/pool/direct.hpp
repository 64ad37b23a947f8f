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
  // For slide_down, whose source starts with the first window's first row: the rows that hold data, and if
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

  FC_INLINE void set_divisor(double divisor) { divisor_ = T(divisor); }
  FC_INLINE bool all_finite() const { return !any_bits(not_finite_); }

 private:
  const Adjustment adjustment_;
  const char* const factors_;
  T divisor_;
  const T reciprocal_;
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

// Reduces the windows along a stretch of a line. Each tap is one permutation of the stretch, whatever the
// stride, dilation and channel count.
template <class Op>
class AlongStretch {
  using T = typename Op::T;
  using Position = std::make_unsigned_t<Bits<T>>;

 public:
  explicit AlongStretch(const Direct& direct)
      : first_tap_(
            Permutation<T>::of_pixels(direct.windows.count, direct.windows.stride, direct.windows.channels)),
        next_tap_(Permutation<T>::shift(direct.windows.dilation * direct.windows.channels)),
        positions_(lane_numbers<Position>() - Position(direct.first_valid)),
        valid_(broadcast(Position(direct.last_valid - direct.first_valid))) {}

  // Which lanes hold data, of the vector at element x of a line.
  FC_INLINE LaneMask<T> inside(Index x) const { return {positions_ + Position(x), valid_}; }

  FC_INLINE Vec<T> fold(const LaneMask<T>& inside, const char* source, const Tap* taps, Index count) const {
    Vec<T> total = inside.load(source);
    for (Index t = 1; t < count; ++t) total = Op::combine(total, inside.load(source + taps[t].offset));
    return std::is_same_v<Op, Sum<T>> ? total : inside.select(total, Op::identity());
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

  const auto reduce = [&](const char* line, Index x) FC_LAMBDA_INLINE {
    const auto folded = [&](Index at) FC_LAMBDA_INLINE {
      return along.fold(along.inside(at), line + at * kSize, taps, tap_count);
    };
    return Vectors == 1 ? along.reduce(kernel, folded(x)) : along.reduce(kernel, folded(x), folded(x + L));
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
      const char* ahead = line + fold.ahead.distance;
      for (Index x = 0, from = 0; x < width;
           x += written, from += advance, ahead += advance * kSize * fold.ahead.rate) {
        const Vec<T> result = finish(reduce(line, from), x);
        if (fold.ahead.distance) fetch(ahead, target + x * kSize);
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

// Windows of `Side` rows with a stride of 1. Loads are what limits those, so this goes down strips one vector
// wide, loads each row once, and keeps its result in a register while it is needed. The taps are those of the
// outer axes. `Along` says whether the windows also span `Side` columns.
template <class Op, int Side, bool Along>
bool slide_down(const Direct& direct) {
  using T = typename Op::T;
  constexpr Index L = kLanes<T>, kSize = sizeof(T);
  const Fold fold = direct.fold;
  const Index written = Along ? direct.windows.count * direct.windows.channels : L;
  const Index newest =
      fold.taps[fold.tap_count - 1].offset + fold.ahead.distance;  // earlier taps were read before
  const Index first_row = direct.first_row, last_row = direct.last_row, rows = fold.extent.rows;
  const AlongStretch<Op> along(direct);
  Finisher<Op, Plain<T>> finish(direct);
  for (Index p = 0; p < fold.extent.planes; ++p) {
    const double* const divisors = direct.factors ? direct.row_divisors + p * rows : nullptr;
    for (Index x = 0; x < fold.extent.width; x += written) {
      const Index from = x * direct.windows.stride, lanes = min(L, fold.extent.width - x);
      const LaneMask<T> inside = along.inside(from);
      const char* source = fold.source.line(p, 0) + from * kSize;
      const auto next_row = [&](bool exists) FC_LAMBDA_INLINE {
        const char* line = source;
        source += fold.source.row;
        if (!exists) return Op::identity();
        const Vec<T> folded = along.fold(inside, line, fold.taps, fold.tap_count);
        return Along ? along.reduce(Side, folded) : folded;
      };
      // held[i] is the reduction of the last i + 1 rows.
      Vec<T> held[Side];
      FC_UNROLL
      for (int i = 0; i < Side; ++i) held[i] = Op::identity();
      const auto push = [&](Vec<T> row) FC_LAMBDA_INLINE {
        FC_UNROLL
        for (int i = Side - 1; i > 0; --i) held[i] = Op::combine(held[i - 1], row);
        held[0] = row;
      };
      FC_UNROLL
      for (int r = 0; r < Side - 1; ++r) push(next_row(r >= first_row && r < last_row));
      char* target = fold.target.line(p, 0) + x * kSize;
      for (Index r = 0; r < rows; ++r, target += fold.target.row) {
        if (fold.ahead.distance) {
          __builtin_prefetch(source + newest);
          __builtin_prefetch(target + fold.ahead.distance, 1);
        }
        push(next_row(r + Side - 1 < last_row));
        if (divisors) finish.set_divisor(divisors[r]);
        // Lanes past `written` are overwritten by the next strip.
        store_first(target, finish(held[Side - 1], x), lanes);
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
