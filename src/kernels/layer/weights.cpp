// What the filters' values allow: a transform's round-off averages out only over taps of like size.
#include "kernels/guard/screen.hpp"
#include "kernels/layer/interface.hpp"

namespace fastconv {
namespace {

// Of one filter's taps, scaled by root squared.
struct Norms {
  double sum, squares;
  double coherent;    // the squares of its totals over the channels, which is what identical channels meet
  double at_one_tap;  // the largest part of `sum` at one place of the window
  double repeated;    // the part of `sum` whose taps equal those of the channel before
};

template <class T>
FC_INLINE Norms norms(const T* taps, Index channels, Index window, T root) {
  using V = Vec<T>;
  constexpr Index L = kLanes<T>;
  const Index together = max<Index>(L / window, 1), size = channels * window;  // short windows share a vector
  V squares = {}, repeated = {};
  T sum = 0, coherent = 0, at_one_tap = 0;
  for (Index first = 0; first < window; first += L) {
    const Index length = min(L, window - first);
    V totals = {}, sums = {};
    const auto add = [&](Index at, Index lanes) FC_LAMBDA_INLINE {
      const V values = load_first<T>(taps + at, lanes), scaled = values * root * root;
      totals += scaled, sums += absolute(scaled), squares += scaled * scaled;
      if (at >= window)
        repeated += values == load_first<T>(taps + at - window, lanes) ? absolute(scaled) : V{};
    };
    add(first, length);
    Index at = first + window;
    for (; at + together * length <= size; at += together * window) add(at, together * length);
    if (at < size) add(at, size - at);
    for (Index tap = 0; tap < length; ++tap) {
      T total = 0, size = 0;
      for (Index i = 0; i < together; ++i) total += totals[i * length + tap], size += sums[i * length + tap];
      coherent += total * total, sum += size, at_one_tap = max(at_one_tap, size);
    }
  }
  T square = 0, same = 0;
  for (Index lane = 0; lane < L; ++lane) square += squares[lane], same += repeated[lane];
  return {sum, square, coherent, at_one_tap, same};
}

template <class T>
WeightTraits survey(const Array& weight) {
  const Index channels = weight.shape[1], window = weight.shape[2], count = channels * window;
  WeightTraits worst = {};
  for (Index filter = 0; filter < weight.shape[0]; ++filter) {
    const T* taps = reinterpret_cast<const T*>(weight.data) + filter * count;
    Norms own = norms(taps, channels, window, T(1));
    if (!(own.squares > 1e-30 && own.squares < 1e24)) {  // the squares may have left the type's range
      Bits<T> peak = 0;
      for (Index i = 0; i < count; ++i) peak = max(peak, Levels<T>::magnitude(taps[i]));
      if (Levels<T>::of(peak) >= Levels<T>::kInfinite) return {__builtin_inf(), 0};
      if (peak == 0) continue;
      own = norms(taps, channels, window, 1 / Levels<T>::root_of_scale(Levels<T>::of(peak), 0));
    }
    const double between_channels = __builtin_sqrt(max(own.coherent - own.squares, 0.0));
    // A tile errs most at the corners of its window, and a filter's other taps usually dilute that.
    const double focus = 1 + 3 * max(own.at_one_tap / own.sum - 0.4, 0.0);
    worst = {max(worst.peakedness, focus * __builtin_sqrt(max(own.squares, own.coherent)) / own.sum),
             max(worst.repetition, max(own.repeated, between_channels) / own.sum)};
  }
  return worst;
}

}  // namespace

Status FC_ISA::survey_weights(const WeightQuery& query) {
  *query.traits =
      query.weight.dtype == DType::f32 ? survey<float>(query.weight) : survey<double>(query.weight);
  return Status::ok;
}

}  // namespace fastconv
