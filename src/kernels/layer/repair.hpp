// The guard for a tiled layer: judges each strip of a wave, and mends the sums of those that fail.
#pragma once

#include "kernels/guard/patch.hpp"
#include "kernels/guard/survey.hpp"
#include "kernels/layer/planes.hpp"
#include "kernels/layer/product.hpp"
#include "runtime/interrupt.hpp"

namespace fastconv {
namespace {

constexpr Index kMostLayerPasses = 3;  // after the first; each needs room for a wave's spectra

// The largest sum of a filter's magnitudes. It has the same bits whether or not the filters are packed yet,
// which can depend on the number of threads.
template <class T>
double largest_gain(const LayerCall& call) {
  const FilterLayout<T> layout(*call.plan);
  double gain = 0;
  for (Index i = 0; i < layout.sets * layout.panels; ++i) {
    const Panel panel = layout.panel(i / layout.panels, i % layout.panels);
    for (Index column = 0; column < panel.columns; ++column) {
      const BlockFilters filters = layout.filters(panel.set, panel.first_block + column);
      T sums[kLanes<T>] = {};
      if (call.prepared) {
        const Vec<T>* taps =
            reinterpret_cast<const Vec<T>*>(call.prepared) + layout.packed_offset(panel) + column;
        Vec<T> total{};
        for (Index tap = 0; tap < layout.taps; ++tap) total += absolute(taps[tap * panel.columns]);
        store(sums, total);
      } else {
        const T* taps = reinterpret_cast<const T*>(call.weight.data) + filters.first * layout.taps;
        for (Index tap = 0; tap < layout.taps; ++tap) {
          for (Index lane = 0; lane < filters.count; ++lane)
            sums[lane] += T(__builtin_fabs(taps[lane * filters.step * layout.taps + tap]));
        }
      }
      for (Index lane = 0; lane < filters.count; ++lane) gain = max<double>(gain, sums[lane]);
    }
  }
  return gain;
}

// An output may err in proportion to its bias too, so no window counts as dimmer than the level at which its
// terms could add up to the least bias. 0 if that is no help.
template <class T>
FC_NOINLINE Level level_of_biases(const LayerCall& call) {
  const LayerPlan& plan = *call.plan;
  if (!call.bias.data || call.scale.data || plan.split) return 0;  // a split's include its threshold
  const T* bias = reinterpret_cast<const T*>(call.bias.data);
  Bits<T> least = Levels<T>::kNoSign;
  for (Index f = 0; f < plan.groups * plan.filters; ++f) least = min(least, Levels<T>::magnitude(bias[f]));
  if (least == 0) return 0;
  const double gain = largest_gain<T>(call);
  // Rounded down, by more than the sums above can have lost.
  const double lost = 1 + FilterLayout<T>(plan).taps * (sizeof(T) == 4 ? 0x1p-22 : 0x1p-51);
  const int level = Levels<T>::of(Levels<T>::magnitude(T(__builtin_bit_cast(T, least) / gain / lost))) - 2;
  return level > 0 && Levels<T>::is_ordinary(level) ? level : 0;
}

template <class T>
class StripGuard {
  using V = Vec<T>;
  static constexpr Index kSites = 48;  // summed directly at a time
  static constexpr Index kProbedTaps = 24;

 public:
  struct Verdict {
    Extremes data;
    bool plain;  // the first pass serves every output
    Remedies remedies;
    LaterPass passes[kMostLayerPasses];
  };

  // What the transform is like. Its price is that of a pass over one tile, in multiplications.
  struct Tiles {
    Index rows, step, length;  // the outputs down and across, and the inputs across
    Level range;
    double price;
    Index later_passes;
  };

  StripGuard(const LayerCall& call, const Tiles& tiles, Index most_strips, Arena& arena)
      : call_(call),
        plan_(*call.plan),
        source_(call.x, plan_.boundary),
        tiles_(tiles),
        width_(min(plan_.strip * tiles.step, plan_.regions[2].extent)),
        rows_(tiles.rows * strip_depth(plan_)),
        area_(rows_ * width_),
        axes_{plan_.tile_depth > 1 ? phases(plan_.windows[0], strip_depth(plan_))
                                   : PackedAxis::by_tap(plan_.windows[0], 1),
              phases(plan_.windows[1], tiles.rows), phases(plan_.windows[2], width_)},
        verdicts_(arena.take<Verdict>(most_strips)),
        survey_(axes_, arena),
        patch_(axes_, plan_.channels, arena),
        remedies_(arena.take<std::int8_t>(most_strips * area_)),
        row_remedies_(arena.take<std::uint16_t>(most_strips * rows_)),
        mended_(arena.take<V>(plan_.columns * area_)),
        direct_sums_(arena.take<V>(2 * plan_.columns * kSites)) {}

  void start(Index set, const Wave& wave) {
    set_ = set, strips_ = wave.strips, patched_ = nullptr;
    for (Index i = 0; i < wave.strip_count; ++i) verdicts_[i] = {};
  }

  Verdict& verdict(const Strip& strip) const { return verdicts_[&strip - strips_]; }

  // Once the screen has seen all of the strip's planes.
  void judge(const Strip& strip) {
    Verdict& own = verdict(strip);
    if ((own.plain = passes_screen(outputs(strip), own.data.peak, tiles_.range))) return;
    survey_.look(outputs(strip));
    if (bias_level_ < 0) bias_level_ = level_of_biases<T>(call_);
    if (bias_level_) survey_.lift(bias_level_);
    survey_.set_floors(tiles_.step, tiles_.length, tiles_.range, bias_level_);
    // A pass also transforms its input again, and sorts its sums.
    const RemedyPrices prices = {1.3 * strip.tiles * tiles_.price, 1.2 * patch_.taps + 6,
                                 tiles_.later_passes};
    own.remedies = survey_.decide(tiles_.range, prices, own.passes);
    own.plain = true;
    for (Index y = 0; y < strip.depth * strip.rows; ++y) {
      const Level* found = survey_.remedies(0, y);
      std::int8_t* kept = remedies(strip, y);
      std::uint16_t present = 0;
      for (Index x = 0; x < strip.width; ++x) kept[x] = found[x], present |= bit(found[x]);
      own.plain &= (row_remedies(strip)[y] = present) == bit(kFirstPass);
    }
  }

  bool uses_pass(const Strip& strip, Index pass, Index top, Index rows) const {
    std::uint16_t present = 0;
    for (Index y = top; y < top + rows; ++y) present |= row_remedies(strip)[y];
    return present & bit(kFirstPass - pass);
  }

  // Keeps those sums of a later pass that it serves.
  void keep(const Strip& strip, Index pass, Index column, Index top, const Sums<T>& sums,
            FilterTraits<V> filters) {
    const Verdict& own = verdict(strip);
    const V root =
        filters.root * Levels<T>::root_of_scale(own.passes[pass - 1].ceiling, Levels<T>::kOrdinaryData);
    const V floor = own.data.negative ? broadcast(-T(__builtin_inf())) : filters.floor;
    for (Index y = 0; y < sums.rows; ++y) {
      const std::int8_t* remedy = remedies(strip, top + y);
      const V* row = sums.values + y * sums.pitch;
      V* target = mended_ + column * area_ + (top + y) * width_;
      for (Index x = 0, width = strip.width; x < width; ++x) {
        if (remedy[x] == kFirstPass - pass) target[x] = max(floor, row[x]) * root * root;
      }
    }
  }

  // A lone column's sums wait for mend(), which saves them a trip through memory.
  void sum_directly(const Strip& strip, const V* weights, Index columns) {
    if (std::exchange(patched_, &strip) != &strip) patch_.read(outputs(strip));
    weights_ = weights, columns_ = columns;
    if (columns > 1) sum_rows(strip, 0, strip.depth * strip.rows, mended_, width_);
  }

  // Replaces the sums that the first pass does not serve.
  FC_NOINLINE void mend(const Strip& strip, Index column, Index top, const Sums<T>& sums) {
    const Remedies& all = verdict(strip).remedies;
    const bool sums_now = (all.direct || all.infinities) && columns_ == 1;
    const int done = bit(kFirstPass) | (sums_now ? bit(kDirect) | bit(kInfinity) : 0);
    for (Index y = 0; y < sums.rows; ++y) {
      if (!(row_remedies(strip)[top + y] & ~done)) continue;
      const std::int8_t* remedy = remedies(strip, top + y);
      const V* mended = mended_ + column * area_ + (top + y) * width_;
      V* row = sums.values + y * sums.pitch;
      for (Index x = 0, width = strip.width; x < width; ++x) {
        if (bit(remedy[x]) & done) continue;
        row[x] = remedy[x] == kZero ? V{} : remedy[x] == kNan ? broadcast(T(__builtin_nan(""))) : mended[x];
      }
    }
    if (sums_now) sum_rows(strip, top, sums.rows, sums.values, sums.pitch);
  }

 private:
  struct Sites {
    // Returns whether it is full.
    FC_INLINE bool add(const T* site, Index place) {
      sites[count] = site, places[count] = place;
      return ++count == kSites;
    }

    const T* sites[kSites];
    Index places[kSites], count = 0;
  };

  FC_NOINLINE void sum_rows(const Strip& strip, Index top, Index rows, V* target, Index pitch) {
    Sites whole, probed;
    const auto finish = [&] { sum(whole, patch_.taps, target); };
    const auto add = [&](const T* site, Index place) FC_LAMBDA_INLINE {
      if (whole.add(site, place)) finish();
    };
    // Among infinities, the first few terms mostly make every sum a NaN already.
    const auto probe = [&] {
      for (Index i = 0, count = sum(probed, kProbedTaps, target); i < count; ++i) {
        bool is_open = false;
        for (Index column = 0; column < columns_; ++column) {
          const V sums = target[column * area_ + probed.places[i]];
          is_open |= any_bits(sums == sums);
        }
        if (is_open) add(probed.sites[i], probed.places[i]);
      }
    };
    const bool probes = patch_.taps >= 3 * kProbedTaps;
    for (Index y = top; y < top + rows; ++y) {
      if (!(row_remedies(strip)[y] & (bit(kDirect) | bit(kInfinity)))) continue;
      if (patch_.taps > 4096 && abandoned()) return;
      const std::int8_t* remedy = remedies(strip, y);
      const T* const site = patch_.site(y / strip.rows, y % strip.rows, 0);
      for (Index x = 0, width = strip.width, place = (y - top) * pitch; x < width; ++x) {
        if (remedy[x] == kDirect || (remedy[x] == kInfinity && !probes)) {
          add(site + x, place + x);
        } else if (remedy[x] == kInfinity && probed.add(site + x, place + x)) {
          probe();
        }
      }
    }
    probe(), finish();
  }

  // Sums the first taps of a list's outputs, and empties it. Returns how many there were.
  FC_NOINLINE Index sum(Sites& list, Index taps, V* target) {
    const Index count = std::exchange(list.count, 0), columns = columns_;
    if (count == 0) return 0;
    if (count % 2) list.sites[count] = list.sites[0];
    multiply<Operand::scalar, false>(Product<T>{.sites = list.sites,
                                                .rows = round_up(count, 2),
                                                .offsets = patch_.offsets,
                                                .depth = taps,
                                                .weights = weights_,
                                                .columns = columns,
                                                .out = direct_sums_,
                                                .spill = direct_sums_ + columns * kSites,
                                                .out_size = columns * kSites,
                                                .row_step = 1,
                                                .column_step = kSites});
    for (Index column = 0; column < columns; ++column, target += area_) {
      const V* const sums = direct_sums_ + column * kSites;
      for (Index i = 0; i < count; ++i) target[list.places[i]] = sums[i];
    }
    return count;
  }

  static PackedAxis phases(const Window& window, Index outputs) {
    return {window, phase_count(window), window.dilation, window.stride, 1, outputs};
  }

  static FC_INLINE std::uint16_t bit(int remedy) { return 1 << -remedy; }

  Outputs<T> outputs(const Strip& strip) const {
    const Index* start = strip.unit->start;
    return {source_,
            source_.volume(strip.unit->image, set_ * plan_.channels),
            plan_.channels,
            plan_.windows,
            {start[0] + strip.z, start[1] + strip.y, start[2] + strip.x},
            {strip.depth, strip.rows, strip.width}};
  }

  std::int8_t* remedies(const Strip& strip, Index y) const {
    return remedies_ + (&strip - strips_) * area_ + y * width_;
  }
  std::uint16_t* row_remedies(const Strip& strip) const { return row_remedies_ + (&strip - strips_) * rows_; }

  const LayerCall& call_;
  const LayerPlan& plan_;
  const Source<T> source_;
  const Tiles tiles_;
  const Index width_, rows_, area_;  // of the largest strip; rows are counted through its depth
  const PackedAxis axes_[3];
  Verdict* const verdicts_;
  Survey<T> survey_;
  PlainPatch<T> patch_;
  std::int8_t* const remedies_;
  std::uint16_t* const row_remedies_;  // a bit for each remedy in a row
  V *const mended_, *const direct_sums_;
  const V* weights_;
  Index set_, columns_;
  Level bias_level_ = -1;  // found when a strip first fails
  const Strip *strips_, *patched_;
};

}  // namespace
}  // namespace fastconv
