// Finds the level of each window in a box that failed the screen, and the cheapest remedy for its output.
//
// An output whose window is much dimmer than the tile's peak can be summed directly. Or it can be taken from
// another pass of the transform, without the values above some ceiling, none of which lie in its window. One
// such pass serves all the windows within the transform's range of that ceiling.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/guard/screen.hpp"

namespace fastconv {
namespace {

// Where an output comes from. Negative, so that it can take the place of its window's level.
enum Remedy : Level {
  kPadding = -1,
  kZero = -2,
  kNan = -3,
  kInfinity = -4,  // its window holds one, and no NaN
  kDirect = -5,
  kFirstPass = -6,  // on the data as it is; later passes count down from here
};

constexpr Index kMostPasses = 160;                         // enough to step through all of float64
constexpr Level kSetAside = kFirstPass - 1 - kMostPasses;  // the caller has a remedy of its own

struct LaterPass {
  Level ceiling;
  bool wide;  // in float64, for float32 data
};

struct Remedies {
  bool first_pass, direct, infinities;  // whether any output needs these
  Index later_passes;
};

// Each is in the same unit, for the same filters.
struct RemedyPrices {
  double pass, direct_sum;
  Index most_later_passes;
  double wide_pass = 0, wide_setup = 0;  // if the caller has such passes; the first pays for the set-up
};

template <class T>
class Survey {
  static constexpr Index kStep = kLanes<Level>, kPiece = 2048, kWidened = 4096;

 public:
  // `axes` are packed by phase, for the largest box.
  Survey(const PackedAxis* axes, Arena& arena) : axes_{axes[0], axes[1], axes[2]} {
    const Index width = round_up(axes[2].length, kStep), size = axes[0].length * axes[1].length * width;
    line_ = arena.take<T>(min(width, kPiece));
    loudest_ = arena.take<Bits<T>>(min(width, kPiece));
    floors_ = arena.take<Level>(width);
    grid_ = arena.take<Level>(size + width + kStep);
    remedies_ = arena.take<Level>(size);
  }

  // Fills in each output's level. It also finds each input column's peak, for set_floors().
  FC_NOINLINE void look(const Outputs<T>& box) {
    for (int a = 0; a < 3; ++a) count_[a] = box.count[a], lengths_[a] = axes_[a].run_length(box.count[a]);
    pitch = round_up(count_[2], kStep), width_ = round_up(lengths_[2], kStep);
    size_ = count_[0] * count_[1] * pitch;
    fill_run(remedies_, size_, Level(0));
    fill_run(floors_, width_, Level(0));
    for (Index run = 0; run < axes_[0].runs * axes_[1].runs * axes_[2].runs; ++run) {
      const Index runs[3] = {run / axes_[2].runs / axes_[1].runs, run / axes_[2].runs % axes_[1].runs,
                             run % axes_[2].runs};
      read_levels(box, runs);
      for (Index a = 1, step = width_; a >= 0; step *= lengths_[a--])
        slide(grid_, lengths_[0] * lengths_[1] * width_, axes_[a].taps(runs[a]), axes_[a].shift * step);
      for (Index z = 0; z < count_[0]; ++z) {
        for (Index y = 0; y < count_[1]; ++y)
          raise(remedies_ + (z * count_[1] + y) * pitch, grid_ + (z * lengths_[1] + y) * width_, pitch);
      }
    }
    for (Index end = pitch; end <= size_; end += pitch)
      fill_run(remedies_ + end - pitch + count_[2], pitch - count_[2], Level(kPadding));
  }

  // The first pass serves an output whose level is within `range` of its tile's peak. Tiles lie side by side,
  // each making `step` outputs from `length` inputs, and any of them may also hold a value up to `beyond`.
  void set_floors(Index step, Index length, Level range, Level beyond = 0) {
    for (Index x = 0; x < count_[2]; x += step) {
      Level peak = beyond;
      for (Index i = x, end = min(x + length, lengths_[2]); i < end; ++i) peak = max(peak, floors_[i]);
      const Level floor = Levels<T>::is_ordinary(peak) ? peak - range : Levels<T>::kInfinite;
      fill_run(floors_ + x, min(step, count_[2] - x), floor);
    }
    fill_run(floors_ + count_[2], pitch - count_[2], Levels<T>::kInfinite);
  }

  // The highest level under the topmost gap of so many levels, or 0 if there is no such gap near the top.
  Level below_gap(Level gap) const {
    Level level = highest(Levels<T>::kInfinite);
    for (Level step = 0, next; step < 6 && (next = highest(level - gap / 2)) > 0; ++step, level = next) {
      if (lowest(next) - next >= gap) return next;
    }
    return 0;
  }

  // For a caller that leaves the values above a level out of every remedy, and adds their terms itself.
  void cap(Level limit) {
    assign([limit](Vec<Level> levels, Index) { return (levels > limit) & (levels < Levels<T>::kInfinite); },
           limit);
  }

  // For a caller whose outputs may err as if their windows held this level. Those of zeros stay exact.
  void lift(Level least) {
    assign([least](Vec<Level> levels, Index) { return (levels > 0) & (levels < least); }, least);
  }

  // From the dimmest window that needs a sum to the brightest.
  int spread() const { return highest(Levels<T>::kInfinite) - lowest(0); }

  // These two are for a box of one row. Its inputs' levels last until set_floors().
  const Level* input_levels() const { return floors_; }
  void set_aside(Inside outputs) { fill_run(remedies_ + outputs.first, outputs.count(), kSetAside); }

  // Replaces each level with a remedy, and lists the later passes.
  FC_NOINLINE Remedies decide(Level range, const RemedyPrices& prices, LaterPass* passes) {
    const auto is_worth_a_pass = [&](Index outputs) { return outputs * prices.direct_sum > prices.pass; };
    Remedies chosen = {};
    chosen.infinities = sort_out();
    const auto above_its_floor = [this](Vec<Level> levels, Index x) {
      return levels >= load<Level>(floors_ + x);
    };
    const auto pending = [](Vec<Level> levels, Index) { return levels > 0; };
    Index left = count(pending);
    const Index first = count(above_its_floor);
    double wide_price = prices.wide_pass + prices.wide_setup;
    const auto is_worth_a_wide_pass = [&] {
      return prices.wide_pass && left * prices.direct_sum > wide_price &&
             outweighs(wide_price, range, prices, left);
    };
    bool wide = is_worth_a_wide_pass();
    chosen.first_pass = !wide && is_worth_a_pass(first);
    if (chosen.first_pass && is_worth_a_pass(left - first)) {
      // A later pass will run anyway. Where NaNs spoil only some tiles, it serves the others too.
      const Level floor = max(highest(Levels<T>::kInfinite) - range, 1);
      chosen.first_pass =
          is_worth_a_pass(left - count([floor](Vec<Level> levels, Index) { return levels >= floor; }));
    }
    if (chosen.first_pass) assign(above_its_floor, kFirstPass), left -= first;
    while (left > 0) {
      if (!is_worth_a_pass(left) || chosen.later_passes == prices.most_later_passes) {
        assign(pending, kDirect), chosen.direct = true;
        break;
      }
      const Level ceiling = highest(Levels<T>::kInfinite),
                  floor = max(ceiling - (wide ? Levels<T>::kWideRange : range), 1);
      const auto in_range = [floor](Vec<Level> levels, Index) { return levels >= floor; };
      const Index served = count(in_range);
      if (is_worth_a_pass(served)) {
        passes[chosen.later_passes++] = {ceiling, wide};
        if (wide) wide_price = prices.wide_pass;
        assign(in_range, kFirstPass - chosen.later_passes);
      } else {
        assign(in_range, kDirect), chosen.direct = true;
      }
      left -= served, wide = is_worth_a_wide_pass();
    }
    return chosen;
  }

  const Level* remedies(Index z, Index y) const { return remedies_ + (z * count_[1] + y) * pitch; }

  Index pitch;

 private:
  static FC_INLINE void raise(Level* target, const Level* source, Index count) {
    for (Index i = 0; i < count; i += kStep)
      store(target + i, max(load<Level>(target + i), load<Level>(source + i)));
  }

  // Whether passes and direct sums would cost more than this, for the windows that a wide pass would serve.
  bool outweighs(double price, Level range, const RemedyPrices& prices, Index left) const {
    const Level ceiling = highest(Levels<T>::kInfinite), least = max(ceiling - Levels<T>::kWideRange, 1);
    Index served = 0;
    for (Level floor = ceiling; floor > least && served < left && price >= 0;) {
      floor = max<int>(floor - range, least);
      const Index more = count([floor](Vec<Level> levels, Index) { return levels >= floor; }) - served;
      price -= min(prices.pass, more * prices.direct_sum), served += more;
    }
    return price < 0;
  }

  // The largest level of any channel, at each input of one phase. A few rows at a time, while they are in L1,
  // are then widened along the row.
  void read_levels(const Outputs<T>& box, const Index* runs) {
    Samples samples[3];
    for (int a = 0; a < 3; ++a) samples[a] = axes_[a].samples(runs[a], box.first[a], box.count[a]);
    const Index width = width_;
    fill_run(line_, min(width, kPiece), T(0));
    Level *row = grid_, *widened = grid_;
    const auto widen = [&](Level* end) {
      fill_run(end, kStep, Level(0));
      slide(widened, end - widened, axes_[2].taps(runs[2]), axes_[2].shift), widened = end;
    };
    for (Index z = 0; z < lengths_[0]; ++z) {
      for (Index y = 0; y < lengths_[1]; ++y, row += width) {
        const char* line = box.source.line(box.volume, samples[0].start + z * samples[0].step,
                                           samples[1].start + y * samples[1].step);
        for (Index x = 0; x < width; x += kPiece) {
          const auto [start, step, count] = samples[2];
          read_piece(box, line, {start + x * step, step, min(count - x, kPiece)}, row + x);
        }
        raise(floors_, row, width);
        if (row + width - widened >= kWidened) widen(row + width);
      }
    }
    widen(row);
    fill_run(row, width + kStep, Level(0));
  }

  FC_INLINE void read_piece(const Outputs<T>& box, const char* line, Samples samples,
                            Level* __restrict levels) {
    const Index width = round_up(samples.count, kStep);
    Bits<T>* __restrict loudest = loudest_;
    const T* values = line_;
    if (width_ > kPiece) fill_run(line_ + samples.count, width - samples.count, T(0));
    for (Index c = 0; c < box.channels; ++c) {
      box.source.read_line(line ? line + c * box.source.array.strides[1] : line, samples, line_);
      for (Index x = 0; x < width; x += kLanes<T>) {
        const Vec<Bits<T>> magnitudes = load<Bits<T>>(values + x) & Levels<T>::kNoSign;
        store(loudest + x, c ? max(magnitudes, load<Bits<T>>(loudest + x)) : magnitudes);
      }
    }
    for (Index x = 0; x < width / kStep * kStep; ++x) levels[x] = Levels<T>::of(loudest[x]);
  }

  // Widens each level to the largest of `taps`, by doubling. What runs over the end of a row reaches no
  // output.
  static void slide(Level* levels, Index size, Index taps, Index step) {
    for (Index covered = 1; covered < taps; covered *= 2) {
      const Index shift = min(covered, taps - covered) * step;
      raise(levels, levels + shift, size - shift);
    }
  }

  // Settles the outputs that need no sum. Returns whether any window holds an infinity.
  bool sort_out() {
    constexpr Level kInfinite = Levels<T>::kInfinite;
    Vec<Level> infinities = {};
    for (Index i = 0; i < size_; i += kStep) {
      Vec<Level> levels = load<Level>(remedies_ + i);
      infinities |= levels == kInfinite;
      levels = levels == kInfinite ? Level(kInfinity) : levels > kInfinite ? Level(kNan) : levels;
      store(remedies_ + i, levels == 0 ? Level(kZero) : levels);
    }
    return any_bits(infinities);
  }

  template <class Visitor>
  FC_INLINE void for_each_vector(Visitor visit) const {
    const Index width = pitch;
    for (Level *row = remedies_, *end = row + size_; row < end; row += width) {
      for (Index x = 0; x < width; x += kStep) visit(row + x, x);
    }
  }

  template <class Test>
  Index count(Test test) const {
    Vec<std::int32_t> totals = {};
    for_each_vector([&](const Level* at, Index x) FC_LAMBDA_INLINE {
      const auto pairs = (Vec<std::int32_t>)(test(load<Level>(at), x) & 1);
      totals += (pairs & 1) + (pairs >> 16);
    });
    Index total = 0;
    for (int i = 0; i < kLanes<std::int32_t>; ++i) total += totals[i];
    return total;
  }

  template <class Test>
  void assign(Test test, Level remedy) {
    for_each_vector([&](Level* at, Index x) FC_LAMBDA_INLINE {
      const Vec<Level> levels = load<Level>(at);
      store(at, test(levels, x) ? remedy : levels);
    });
  }

  Level highest(Level below) const {
    Level level = 0;
    for (Index i = 0; i < size_; ++i) level = max<Level>(level, remedies_[i] < below ? remedies_[i] : 0);
    return level;
  }

  Level lowest(Level above) const {
    Level level = Levels<T>::kInfinite;
    for (Index i = 0; i < size_; ++i)
      level = min<Level>(level, remedies_[i] > above ? remedies_[i] : Levels<T>::kInfinite);
    return level;
  }

  const PackedAxis axes_[3];
  Index count_[3], lengths_[3];  // of the outputs, and of one phase of their inputs
  Index width_, size_;           // the pitch of the grid, and the length of the remedies
  T* line_;
  Bits<T>* loudest_;
  Level *floors_, *grid_, *remedies_;
};

}  // namespace
}  // namespace fastconv
