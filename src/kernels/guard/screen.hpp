// The guard keeps a transform's round-off local.
//
// A transform errs evenly over its tile, in proportion to the tile's peak. An output may take that error only
// if its own window holds a value near enough to the peak. This file has the quick test that ordinary data
// passes; survey.hpp decides what to do for a tile that fails it.
#pragma once

#include "kernels/io/pack.hpp"

namespace fastconv {
namespace {

// The top 16 bits of a magnitude, with the last one set if any below it is. Levels are ordered as magnitudes
// are, only zero has level 0, and a NaN lies above infinity.
using Level = std::int16_t;

template <class T>
struct Levels {
  using Magnitude = Bits<T>;
  static constexpr int kMantissa = sizeof(T) == 4 ? 23 : 52, kBias = sizeof(T) == 4 ? 127 : 1023;
  static constexpr int kDropped = 8 * sizeof(T) - 16, kOctave = 1 << (kMantissa - kDropped);
  static constexpr Magnitude kNoSign = ~(Magnitude(1) << (8 * sizeof(T) - 1));
  static constexpr Level kInfinite = (2 * kBias + 1) * kOctave;

  // How far below a tile's peak a window may lie. The contract allows 1e-4 or 1e-10 of the window, and a
  // transform's worst error, as a share of the peak, is under 1.5e-6 or 4e-15 (FFT), 4e-6 or 1e-14
  // (Winograd).
  static constexpr Level kFourierRange = (sizeof(T) == 4 ? 6 : 14) * kOctave;
  static constexpr Level kWinogradRange = (sizeof(T) == 4 ? 4 : 12) * kOctave;
  static constexpr Level kWideRange = (sizeof(T) == 4 ? 34 : 14) * kOctave;  // of an FFT in float64
  // Values this much further down fit in what is left of the allowance, so their terms may be left out.
  static constexpr Level kNegligible = (sizeof(T) == 4 ? 20 : 36) * kOctave;

  // Data and weights within so many octaves of 1 have spectra that neither overflow nor lose digits.
  static constexpr int kOrdinaryData = kBias * 2 / 5, kOrdinaryWeights = kBias / 4;

  static FC_INLINE Magnitude magnitude(T value) { return __builtin_bit_cast(Magnitude, value) & kNoSign; }

  static FC_INLINE Level of(Magnitude bits) {
    constexpr Magnitude kLow = (Magnitude(1) << kDropped) - 1;
    using Word = std::make_unsigned_t<Magnitude>;
    return Level(Word(bits | ((bits & kLow) + kLow)) >> kDropped);
  }

  // The least and the largest magnitude that are sure to reach a level, and not to pass it.
  static Magnitude least(Level level) { return Magnitude(level) << kDropped; }
  static Magnitude largest(Level level) { return level % 2 ? least(level + 1) - 1 : least(level); }

  static int exponent(Level level) { return level / kOctave - kBias; }
  static bool is_ordinary(Level level) { return max(exponent(level), -exponent(level)) <= kOrdinaryData; }

  // The root of the power of two that values up to this level are divided by: 1, if they are ordinary. Sums
  // are multiplied by the roots twice, so that nothing overflows on the way.
  static T root_of_scale(Level level, int ordinary) {
    const int power = max(1 - kBias, min(exponent(level), kBias - 1));
    const int root = level == 0 || max(power, -power) <= ordinary ? 0 : power / 2;
    return __builtin_bit_cast(T, Magnitude(kBias + root) << kMantissa);
  }
};

// What the screen has seen of some values.
struct Extremes {
  Level peak = 0;
  bool negative = false;

  void add(Extremes other) { peak = max(peak, other.peak), negative |= other.negative; }
};

// Watches values as they are packed, in each lane apart.
template <class T>
class Screen {
 public:
  FC_INLINE void add(Vec<T> a, Vec<T> b) {
    peak_ = max(peak_, max((Vec<Bits<T>>)a & Levels<T>::kNoSign, (Vec<Bits<T>>)b & Levels<T>::kNoSign));
    lowest_[0] = min(a, lowest_[0]), lowest_[1] = min(b, lowest_[1]);
  }

  FC_INLINE void add(const Vec<T>* values, Index count, Index step = 1) {
    for (Index i = 0; i < count; i += 2) add(values[i * step], values[min(i + 1, count - 1) * step]);
  }

  FC_INLINE Extremes lane(Index i) const {
    return {Levels<T>::of(peak_[i]), lowest_[0][i] < 0 || lowest_[1][i] < 0};
  }

  FC_INLINE Extremes all() const {
    Bits<T> peak = 0;
    for (int i = 0; i < kLanes<T>; ++i) peak = max(peak, peak_[i]);
    return {Levels<T>::of(peak), any_bits(min(lowest_[0], lowest_[1]) < 0)};
  }

 private:
  Vec<Bits<T>> peak_ = {};
  Vec<T> lowest_[2] = {};
};

// What a transform needs to know about one filter, or a vector of them.
template <class Value>
struct FilterTraits {
  Value floor;  // of its sums on data that is never negative: zero or minus infinity
  Value root;   // of its scale
};

template <class T>
FilterTraits<T> filter_traits(Extremes weights) {
  return {weights.negative ? -T(__builtin_inf()) : 0,
          Levels<T>::root_of_scale(weights.peak, Levels<T>::kOrdinaryWeights)};
}

// Takes out the values above a level, and scales the others. Windows that hold none of those are unchanged.
template <class T>
struct Limiter {
  void set(Index lane, Level ceiling) {
    const T root = Levels<T>::root_of_scale(ceiling, Levels<T>::kOrdinaryData);
    largest[lane] = Levels<T>::largest(ceiling), scale[lane] = 1 / root / root;
  }

  FC_INLINE Vec<T> operator()(Vec<T> values) const {
    return (((Vec<Bits<T>>)values & Levels<T>::kNoSign) > largest ? Vec<T>{} : values) * scale;
  }

  Vec<Bits<T>> largest = {};
  Vec<T> scale = {};
};

// A box of outputs, and the channels that their windows read.
template <class T>
struct Outputs {
  const Source<T>& source;
  const char* volume;  // of the first channel
  Index channels;
  const Window* windows;
  Index first[3], count[3];
};

// Inputs along one axis that lie in the array, and in every window from one output up to the `next`.
struct SharedInputs {
  Index start, stop, next;
};

FC_INLINE SharedInputs shared_inputs(const Window& window, Index output, Index last, Index size,
                                     Index length) {
  const Index start = input_position(window, output);
  if (window.dilation > 1) {
    const Inside taps = inside({start, window.dilation, window.kernel}, size);
    const Index middle = start + (taps.first + taps.last) / 2 * window.dilation;
    return {middle, middle + (taps.count() > 0), output + 1};
  }
  const Index stop = min(start + window.kernel, size), from = max(max<Index>(start, 0), stop - length);
  // Windows that the array's end cuts short each hold the last one.
  if (stop == size) return {max(from, input_position(window, last)), stop, last + 1};
  return {from, stop,
          (window.stride == 1 ? from + window.before : (from + window.before) / window.stride) + 1};
}

template <class T>
FC_NOINLINE bool any_reaches(const Outputs<T>& box, const SharedInputs (&along)[3], Bits<T> least) {
  const Index* strides = box.source.array.strides;
  for (Index c = 0; c < box.channels; ++c) {
    for (Index z = along[0].start; z < along[0].stop; ++z) {
      for (Index y = along[1].start; y < along[1].stop; ++y) {
        const char* line = box.volume + c * strides[1] + z * strides[2] + y * strides[3];
        for (Index x = along[2].start; x < along[2].stop; ++x) {
          if (Levels<T>::magnitude(box.source.value(line + x * strides[4])) >= least) return true;
        }
      }
    }
  }
  return false;
}

// True only if every window holds a value of this level or above. Neighbouring windows share half their
// inputs, and on ordinary data the first of those settles them all.
template <class T>
FC_NOINLINE bool every_window_reaches(const Outputs<T>& box, Level level) {
  constexpr Index kAtOnce = 64;
  const Array& array = box.source.array;
  const Bits<T> least = Levels<T>::least(level);
  const auto shared = [&](int a, Index output) FC_LAMBDA_INLINE {
    const Index kernel = box.windows[a].kernel,
                length = box.channels >= 16 && kernel <= 3 ? 1 : (kernel + 1) / 2;
    return shared_inputs(box.windows[a], output, box.first[a] + box.count[a] - 1, array.shape[2 + a], length);
  };
  // After a ReLU any one channel is often zero, but a vector of them seldom is.
  const bool pixels = box.source.native && array.strides[1] == sizeof(T) && box.channels >= kLanes<T>;
  const auto first_reaches = [&](const char* first) FC_LAMBDA_INLINE {
    return pixels ? any_bits(((Vec<Bits<T>>)load<T>(first) & Levels<T>::kNoSign) >= least)
                  : Levels<T>::magnitude(box.source.value(first)) >= least;
  };
  const auto ends = [&](int a, Index output) { return output >= box.first[a] + box.count[a]; };
  for (Index x = box.first[2]; !ends(2, x);) {
    SharedInputs columns[kAtOnce], deep, down;
    Index count = 0;
    for (; count < kAtOnce && !ends(2, x); x = columns[count++].next) {
      columns[count] = shared(2, x);
      if (columns[count].start >= columns[count].stop) return false;
    }
    for (Index z = box.first[0]; !ends(0, z); z = deep.next) {
      deep = shared(0, z);
      for (Index y = box.first[1]; !ends(1, y); y = down.next) {
        down = shared(1, y);
        if (deep.start >= deep.stop || down.start >= down.stop) return false;
        const char* line = box.volume + deep.start * array.strides[2] + down.start * array.strides[3];
        for (const SharedInputs* across = columns; across < columns + count; ++across) {
          if (!first_reaches(line + across->start * array.strides[4]) &&
              !any_reaches(box, {deep, down, *across}, least))
            return false;
        }
      }
    }
  }
  return true;
}

// Whether the transform of a box's input, as it is, serves all of its outputs.
template <class T>
bool passes_screen(const Outputs<T>& box, Level peak, Level range) {
  return peak == 0 || (Levels<T>::is_ordinary(peak) && every_window_reaches(box, peak - range));
}

}  // namespace
}  // namespace fastconv
