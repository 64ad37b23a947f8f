// Cuts a line that fades through many ranges into stretches of outputs, each of one range.
//
// Where a signal falls steeply under a long kernel, most taps meet values too small to matter. A stretch
// leaves those taps out, so a short transform serves it, where a pass would take the whole line.
#pragma once

#include "kernels/guard/survey.hpp"
#include "kernels/rows/interface.hpp"

namespace fastconv {
namespace {

constexpr Index kMostStretches = 1024, kShortestLine = 128;
constexpr double kTableCycles = 100e3;  // to fill those of a transform

struct Stretch {
  Inside outputs, taps;
  Level ceiling;

  Index line_size() const {
    Index size = kShortestLine;
    while (size < outputs.count() + taps.count() - 1) size *= 2;
    return size;
  }
};

// The plan for one folded line, whose size is a power of two.
inline SpectralRows line_plan(SpectralRows plan, Index size) {
  Index height = 8;
  while (8 * height * height <= size) height *= 2;
  const Index lengths[] = {height, size / 2 / height};
  for (int a = 0; a < 2; ++a) {
    Index rest = lengths[a], *radices = plan.radices[a + 1];
    for (int pass = 0; pass < 5; ++pass) {
      radices[pass] = pass > 1 && rest == 1 ? 0 : rest == 16 ? 4 : min<Index>(rest, 8);
      rest /= max<Index>(radices[pass], 1);
    }
  }
  plan.keep_spectra = plan.share_tiles = false;
  return plan;
}

// Finds where a line's inputs reach a level, from the peaks of its blocks.
class LineLevels {
 public:
  static constexpr Index kBlock = 256;

  LineLevels(const Level* levels, Index count, Level* peaks) : levels_(levels), peaks_(peaks) {
    for (Index first = 0; first < count; first += kBlock) {
      Level peak = 0;
      for (Index i = first, end = min(first + kBlock, count); i < end; ++i) peak = max(peak, levels[i]);
      peaks[first / kBlock] = peak;
    }
  }

  // The least part of `among` outside which no level is this high. One inside must be.
  Inside reaching(Inside among, Level level) const {
    Index first = among.first / kBlock, last = (among.last - 1) / kBlock;
    while (peaks_[first] < level) ++first;
    while (peaks_[last] < level) --last;
    first = max(first * kBlock, among.first), last = min((last + 1) * kBlock, among.last);
    while (levels_[first] < level) ++first;
    while (levels_[last - 1] < level) --last;
    return {first, last};
  }

 private:
  const Level *levels_, *peaks_;
};

// Lists the stretches that are quicker than a pass, if together they beat the other remedies. Their
// transforms take `sample_cycles` for each sample.
template <class T>
Index list_stretches(const Survey<T>& survey, Index outputs, Index kernel, double sample_cycles,
                     const RemedyPrices& prices, Level* peaks, Stretch* stretches) {
  constexpr int kRange = Levels<T>::kWideRange;
  const int spread = survey.spread();
  if (spread <= 2 * kRange) return 0;
  const double pass = prices.wide_pass ? prices.wide_pass : prices.pass;
  const double budget = min(pass * spread / kRange, outputs * prices.direct_sum);
  const Level* levels = survey.remedies(0, 0);
  const LineLevels line(survey.input_levels(), outputs + kernel - 1, peaks);
  double cycles = 3 * kTableCycles;
  Index count = 0;
  for (Index first = 0, last; first < outputs && cycles < budget && count < kMostStretches; first = last) {
    last = first + 1;
    if (levels[first] <= 0 || levels[first] >= Levels<T>::kInfinite) continue;
    Level floor = levels[first], ceiling = floor;
    const auto extends_by = [&](Index more) FC_LAMBDA_INLINE {
      if (last + more > outputs) return false;
      Level low = floor, high = ceiling;
      for (Index i = last; i < last + more; ++i) low = min(low, levels[i]), high = max(high, levels[i]);
      if (low <= 0 || high >= Levels<T>::kInfinite || high - low > kRange) return false;
      return floor = low, ceiling = high, last += more, true;
    };
    while (extends_by(128)) continue;
    while (extends_by(1)) continue;
    const Inside inputs =
        line.reaching({first, last + kernel - 1}, max(ceiling - kRange - Levels<T>::kNegligible, 1));
    const Stretch stretch = {
        {first, last}, {max<Index>(inputs.first - last + 1, 0), min(inputs.last - first, kernel)}, ceiling};
    const double own = sample_cycles * stretch.line_size() + 3000;
    if (own < pass) stretches[count++] = stretch;
    cycles += min(own, pass);
  }
  return cycles < budget ? count : 0;
}

}  // namespace
}  // namespace fastconv
