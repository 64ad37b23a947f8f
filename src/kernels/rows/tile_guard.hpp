// Runs the remedies of a tile that failed the screen.
//
// Beside more passes of its own transform, it can make one in float64. That has a far wider range for float32
// data, and can be as short as a stretch of a line needs.
#pragma once

#include "kernels/rows/repair.hpp"
#include "kernels/rows/tile_convolver.hpp"
#include "kernels/rows/tile_stretches.hpp"
#include "runtime/scratch.hpp"

namespace fastconv {
namespace {

// Calls body(arena, false) to learn the size, and then body(arena, true) with memory.
template <class Body>
void with_scratch(Status& status, Body body) {
  Arena size;
  body(size, false);
  const Scratch scratch(size.used());
  if (!scratch.data) status = Status::no_memory;
  Arena arena(scratch.data);
  if (status == Status::ok) body(arena, true);
}

template <class T>
class TileGuard {
 public:
  TileGuard(const SpectralRows& plan, TileConvolver<T>& tile, const TilePlace& place, Extremes data,
            const Outputs<T>& box, Arena& arena)
      : plan_(plan),
        problem_(plan.problem),
        tile_(tile),
        place_(place),
        data_(data),
        box_(box),
        filters_(problem_.weight.shape[0] / problem_.groups),
        first_filter_(place.group * filters_),
        repair_(box, filters_, arena),
        peaks_(arena.take<Level>(plan.folded ? repair_.input_count() / LineLevels::kBlock + 1 : 0)),
        stretches_(arena.take<Stretch>(plan.folded ? kMostStretches : 0)),
        wide_traits_(arena.take<FilterTraits<double>>(first_filter_ + filters_)) {}

  void run() {
    constexpr Level kRange = Levels<T>::kFourierRange;
    Survey<T>& survey = repair_.survey;
    const RemedyPrices prices = price_remedies();
    survey.look(box_);
    const Level limit = repair_.outlier_limit(kRange + 6 * Levels<T>::kOctave, prices.pass / filters_);
    if (limit) survey.cap(limit);
    if (plan_.folded) run_stretches(prices);
    survey.set_floors(box_.count[2], 0, kRange, data_.peak);
    LaterPass passes[kMostPasses];
    const Remedies remedies = survey.decide(kRange, prices, passes);
    if (remedies.first_pass) keep_pass(tile_, place_, kFirstPass, 1);
    run_later_passes(passes, remedies.later_passes);

    if (remedies.direct) repair_.read_input(limit);
    for (Index f = 0; f < filters_ && remedies.direct; ++f)
      repair_.sum_directly(f, problem_.weight, first_filter_ + f);
    if (limit || remedies.infinities) repair_.read_input();
    bool settled = true;
    for (Index f = 0; f < filters_ && remedies.infinities; ++f)
      settled &= repair_.start_infinities(f, problem_.weight, first_filter_ + f);
    if (limit || !settled) add_terms(limit, prices);
    for (Index f = 0; f < filters_; ++f) write(f);
  }

 private:
  static constexpr Index L = kLanes<T>;
  static constexpr Index kCountBase = 1 << 23;  // whose square a transform in float64 gets right to a half

  // In cycles. Outputs that are summed directly seldom fill their vectors.
  RemedyPrices price_remedies() const {
    const double pass = tile_.pass_cycles();
    return {.pass = pass,
            .direct_sum = 2.0 * filters_ * (repair_.taps() + 20) / L,
            .most_later_passes = kMostPasses,
            .wide_pass = sizeof(T) == 4 ? 2.2 * pass : 0,
            .wide_setup = 1.2 * pass * box_.channels * filters_ / (box_.channels + filters_) + kTableCycles};
  }

  // Transforms the packed tile, and keeps the sums that it serves. They are multiplied by `data_root` twice.
  template <class U>
  FC_NOINLINE void keep_pass(TileConvolver<U>& tile, const TilePlace& place, Level remedy, double data_root) {
    const Index skipped = place.start[2] - place_.start[2], height = box_.count[1];
    tile.convolve(tile.input_window(place), tile.output_window(place), [&](Index f, U* line) {
      const U floor = tile.floor_of(first_filter_ + f, data_),
              root = U(data_root) * tile.traits(first_filter_ + f).root;
      return [=, &repair = repair_](Position at, Index count, auto unpack) FC_LAMBDA_INLINE {
        unpack(floor, 0, line);
        repair.keep(f, at.z * height + at.y, skipped + at.x, line, count, remedy, root);
      };
    });
  }

  // A pass without the values above a ceiling.
  template <class U>
  void run_pass(TileConvolver<U>& tile, const TilePlace& place, Level ceiling, Level remedy) {
    if (abandoned()) return;
    Limiter<U> limiter;
    double root = 1;
    if constexpr (std::is_same_v<T, U>) {
      for (Index lane = 0; lane < L; ++lane) limiter.set(lane, ceiling);
      root = Levels<T>::root_of_scale(ceiling, Levels<T>::kOrdinaryData);
    } else {
      // The survey saw the input rounded to float32.
      const double largest = __builtin_bit_cast(float, Levels<T>::largest(ceiling));
      limiter = {broadcast(Levels<U>::magnitude(largest + max(largest * 0x1p-24, 0x1p-150))), broadcast(1.0)};
    }
    tile.pack_input(tile.input_window(place), &limiter);
    keep_pass(tile, place, remedy, root);
    if (tile.status != Status::ok) tile_.status = tile.status;
  }

  void run_later_passes(const LaterPass* passes, Index count) {
    Index wide = 0;
    for (Index i = 0; i < count; ++i) {
      if (!passes[i].wide) run_pass(tile_, place_, passes[i].ceiling, kFirstPass - 1 - i);
      wide += passes[i].wide;
    }
    if (!wide) return;
    SpectralRows plan = plan_;
    plan.keep_spectra = wide > 1;
    with_scratch(tile_.status, [&](Arena& arena, bool is_real) {
      const TileFft<double> fft(plan, arena);
      TileConvolver<double> tile(plan, fft, wide_traits_, arena);
      if (!is_real) return;
      transform_wide_filters(tile);
      for (Index i = 0; i < count; ++i) {
        if (passes[i].wide) run_pass(tile, place_, passes[i].ceiling, kFirstPass - 1 - i);
      }
    });
  }

  void run_stretches(const RemedyPrices& prices) {
    const Index transforms = box_.channels + filters_ + box_.channels * filters_;
    const Index count =
        list_stretches(repair_.survey, box_.count[2], box_.windows[2].kernel,
                       kPointCycles * transforms / (2 * kLanes<double>), prices, peaks_, stretches_);
    // Stretches of one size share their tables.
    for (Index size = kShortestLine, left = count; left > 0; size *= 2) {
      Index here = 0;
      for (Index i = 0; i < count; ++i) here += stretches_[i].line_size() == size;
      if (!here) continue;
      left -= here;
      const SpectralRows plan = line_plan(plan_, size);
      with_scratch(tile_.status, [&](Arena& arena, bool is_real) {
        const TileFft<double> fft(plan, arena);
        for (Index i = 0; i < count && is_real; ++i) {
          if (stretches_[i].line_size() == size) run_stretch(plan, fft, stretches_[i]);
        }
      });
    }
  }

  void run_stretch(SpectralRows plan, const TileFft<double>& fft, const Stretch& stretch) {
    Array& weight = plan.problem.weight;
    Window& window = plan.problem.windows[2];
    weight.data += stretch.taps.first * weight.strides[4], window.before -= stretch.taps.first;
    weight.shape[4] = window.kernel = stretch.taps.count();
    TilePlace place = place_;
    place.start[2] += stretch.outputs.first, place.size[2] = stretch.outputs.count();
    repair_.survey.set_aside(stretch.outputs);
    with_scratch(tile_.status, [&](Arena& arena, bool is_real) {
      TileConvolver<double> tile(plan, fft, wide_traits_, arena);
      if (!is_real) return;
      transform_wide_filters(tile);
      run_pass(tile, place, stretch.ceiling, kSetAside);
    });
  }

  // Those of the outliers if there is a limit, and of the infinities.
  void add_terms(Level limit, const RemedyPrices& prices) {
    const double counting = prices.wide_setup + max(prices.wide_pass, prices.pass);
    if (!limit) {
      limit = Levels<T>::kInfinite - 1;
      if (repair_.taps() < kCountBase && !repair_.terms_are_quicker(limit, counting / filters_))
        return count_infinities();
    }
    for (Index f = 0; f < filters_; ++f) repair_.add_terms(f, problem_.weight, first_filter_ + f, limit);
  }

  // One transform counts, as two digits, the weights of either sign that meet an infinity in each window. A
  // zero weight counts as both, and so gives NaN.
  FC_NOINLINE void count_infinities() {
    const Index *shape = problem_.weight.shape, count = filters_ * repair_.taps(), height = box_.count[1];
    SpectralRows plan = plan_;
    RowProblem& problem = plan.problem;
    plan.keep_spectra = false, problem.groups = 1, problem.boundary = Boundary::constant;
    for (Window& window : problem.windows) window.before = 0;
    const TilePlace place = {0, 0, {}, {box_.count[0], box_.count[1], box_.count[2]}};
    with_scratch(tile_.status, [&](Arena& arena, bool is_real) {
      double* const digits = arena.take<double>(count);
      std::uint8_t* const marks = arena.take<std::uint8_t>(repair_.input_count());
      problem.weight = packed_array(digits, DType::f64, {filters_, shape[1], shape[2], shape[3], shape[4]});
      const TileFft<double> fft(plan, arena);
      TileConvolver<double> tile(plan, fft, wide_traits_, arena);
      if (!is_real) return;
      read_filters(problem_.weight, first_filter_, filters_, digits);
      for (Index i = 0; i < count; ++i)
        digits[i] = (T(digits[i]) >= 0) + (T(digits[i]) <= 0) * double(kCountBase);
      for (Index f = 0; f < filters_; ++f) wide_traits_[f] = {0, 1};
      tile.transform_filters(0);
      for (int sign = 1; sign >= -1; sign -= 2) {
        const T infinity = sign * T(__builtin_inf());
        if (!(problem.x = repair_.mark(infinity, marks)).data) continue;
        tile.pack_input(tile.input_window(place), nullptr);
        tile.convolve(tile.input_window(place), tile.output_window(place), [&](Index f, double* line) {
          return [=, &repair = repair_](Position at, Index length, auto unpack) FC_LAMBDA_INLINE {
            unpack(0, 0.5, line);
            T* sums = repair.sums(f, at.z * height + at.y) + at.x;
            for (Index i = 0; i < length; ++i) {
              const double high = double(int(line[i] * (1.0 / kCountBase))),
                           low = line[i] - high * kCountBase;
              sums[i] += (low >= 1 ? infinity : 0) - (high >= 1 ? infinity : 0);
            }
          };
        });
      }
      if (tile.status != Status::ok) tile_.status = tile.status;
    });
  }

  void transform_wide_filters(TileConvolver<double>& tile) {
    for (Index f = first_filter_; f < first_filter_ + filters_; ++f)
      wide_traits_[f] = {tile_.traits(f).floor, sizeof(T) == 8 ? double(tile_.traits(f).root) : 1};
    tile.transform_filters(place_.group);
  }

  void write(Index f) {
    const Placement output = tile_.output_window(place_);
    const T bias = element_or_zero<T>(problem_.bias, first_filter_ + f);
    const Index rows = repair_.rows(), height = box_.count[1];
    tile_.stage(ceil_div(rows, L), [&](Index first, Index last, const Lines<T>&) {
      for (Index row = first * L; row < min(last * L, rows); ++row) {
        finish_row(problem_, repair_.finished(f, row, bias), box_.count[2],
                   target_of(problem_.out, output, f, {row / height, row % height, 0}));
      }
    });
  }

  const SpectralRows& plan_;
  const RowProblem& problem_;
  TileConvolver<T>& tile_;
  const TilePlace& place_;
  const Extremes data_;
  const Outputs<T>& box_;
  const Index filters_, first_filter_;
  TileRepair<T> repair_;
  Level* const peaks_;
  Stretch* const stretches_;
  FilterTraits<double>* const wide_traits_;
};

// The convolver holds the packed tile.
template <class T>
FC_NOINLINE void convolve_guarded(const SpectralRows& plan, TileConvolver<T>& tile, const TilePlace& place,
                                  Extremes data, const Outputs<T>& box) {
  with_scratch(tile.status, [&](Arena& arena, bool is_real) {
    TileGuard<T> guard(plan, tile, place, data, box, arena);
    if (is_real) guard.run();
  });
}

}  // namespace
}  // namespace fastconv
