// The loop nest that all algorithms share. A Stage turns input into sums:
//
//   strip_rows, strip_width    the most outputs in a strip
//   pack_filters(...)          puts a panel's weights in the order that it multiplies them
//   load(set, wave)            packs or transforms a wave's input
//   select(panel, ...)         takes a panel's filters
//   compute(strips, ...)       multiplies one batch, and may store its results too
//   sums(strip, ..., y)        finishes some of a strip's rows, from y on, counted through its depth
//   store_unit(unit, ...)      does the work of those two, and stores the results
#pragma once

#include <new>

#include "kernels/layer/output.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"

namespace fastconv {
namespace {

enum class Computed { sums, stored };

struct Wave {
  Unit* units;
  Strip* strips;
  Index unit_count, strip_count;
};

// What the direct stages share. Their tiles are pixels, and a batch has the sums of all its columns at once.
struct PixelStrips {
  // A strip takes whole rows while they fit, so that narrow maps need few calls.
  static Index strip_width(const LayerPlan& plan) { return min(plan.strip, plan.regions[2].extent); }
  static Index strip_rows(const LayerPlan& plan) { return plan.strip / strip_width(plan); }
  static Index tiles(const Strip& strip) { return strip.rows * strip.width; }
  static Index spectra_size(const LayerPlan&) { return 0; }
};

struct WholeUnits : PixelStrips {};  // for a stage with store_unit()

template <class Stage>
Index strips_per_unit(const LayerPlan& plan) {
  return ceil_div(plan.regions[0].extent, strip_depth(plan)) *
         ceil_div(plan.regions[1].extent, Stage::strip_rows(plan)) *
         ceil_div(plan.regions[2].extent, Stage::strip_width(plan));
}

// One thread's state. It lives at the start of that thread's scratch.
template <class T, class Stage>
class Workspace {
  static constexpr bool kPixelStrips = std::is_base_of_v<PixelStrips, Stage>;
  static constexpr bool kStoresUnits = std::is_base_of_v<WholeUnits, Stage>;

 public:
  Workspace(const LayerCall& call, Arena& arena)
      : call_(call),
        plan_(*call.plan),
        layout_(plan_),
        stage_(call, arena),
        output_(call, stage_.most_sums(), arena),
        own_filters_(arena.take<Vec<T>>(packs_as_it_goes(call) ? plan_.columns * layout_.block_size : 0)),
        wave_{arena.take<Unit>(plan_.wave), arena.take<Strip>(plan_.wave * strips_per_unit<Stage>(plan_)), 0,
              0} {}

  static Workspace& of(const LayerCall& call, Worker& worker) {
    if (worker.holds < 0) {
      Arena arena(worker.scratch);
      Workspace* place = arena.take<Workspace>(1);
      new (place) Workspace(call, arena);
    }
    return *reinterpret_cast<Workspace*>(worker.scratch);
  }

  static Index bytes(const LayerCall& call) {
    Arena arena;
    arena.take<Workspace>(1);
    const Workspace measured(call, arena);
    return arena.used();
  }

  static Index images_per_unit(const LayerPlan& plan) { return plan.lanes == Lanes::images ? kLanes<T> : 1; }

  static Index unit_count(const LayerCall& call) {
    Index count = ceil_div(call.out.shape[0], images_per_unit(*call.plan));
    for (int axis = 0; axis < 3; ++axis)
      count *= ceil_div(call.out.shape[2 + axis], call.plan->regions[axis].span);
    return count;
  }

  // Filters that only one task reads are packed by that task, and then are still in the cache.
  static bool packs_as_it_goes(const LayerCall& call) {
    const FilterLayout<T> layout(*call.plan);
    return call.step == LayerStep::prepare_and_run && !call.plan->keep_spectra &&
           unit_count(call) <= call.plan->wave && layout.sets * layout.panels >= 2 * call.threads;
  }

  // With nothing prepared, the panel goes into this thread's scratch.
  Vec<T>* filters_of(const Panel& panel, Vec<T>* prepared) const {
    return prepared ? prepared + layout_.packed_offset(panel) : own_filters_;
  }

  void prepare(const Panel& panel, Vec<T>* prepared) {
    Vec<T>* packed = filters_of(panel, prepared);
    stage_.pack_filters(layout_, panel, reinterpret_cast<const T*>(call_.weight.data), packed);
    if constexpr (!kPixelStrips) {
      if (plan_.keep_spectra) stage_.transform_filters(panel, packed, spectra(panel, prepared));
    }
  }

  void load(Index set, Index first_unit, Index count) {
    wave_.unit_count = count;
    wave_.strip_count = 0;
    for (Index i = 0; i < count; ++i) list_strips(wave_.units[i] = locate(first_unit + i));
    stage_.load(set, wave_);
  }

  void run(const Panel& panel, Vec<T>* prepared) {
    if (!prepared) prepare(panel, prepared);
    stage_.select(panel, filters_of(panel, prepared),
                  plan_.keep_spectra ? spectra(panel, prepared) : nullptr);
    output_.select(layout_, panel, false);
    if constexpr (kStoresUnits) {
      for (Index i = 0; i < wave_.unit_count; ++i) stage_.store_unit(wave_.units[i], output_);
    } else {
      run_wave(panel);
    }
  }

 private:
  void run_wave(const Panel& panel) {
    const Strip *const begin = wave_.strips, *const end = begin + wave_.strip_count;
    if (run_strips(panel, begin, end)) return;
    output_.select(layout_, panel, true);
    for (const Strip *first = begin, *last = first; first < end; first = last) {
      while (last < end && last->unit == first->unit) ++last;
      if (first->unit->overflowed) run_strips(panel, first, last);
    }
  }

  // Returns false if some unit overflowed.
  bool run_strips(const Panel& panel, const Strip* begin, const Strip* end) {
    bool finite = true;
    for (const Strip* strip = begin; strip < end;) {
      const Strip* last = strip;
      for (Index tiles = 0; last < end && (tiles += last->tiles) <= plan_.batch;) ++last;
      if (stage_.compute(strip, last - strip, output_) == Computed::stored) strip = last;
      for (Index tile = 0; strip < last; tile += strip->tiles, ++strip) {
        if constexpr (kPixelStrips) {
          if (output_.stores_pixels) {
            output_.store_pixels(*strip, 0, {0, panel.columns}, stage_.sums(*strip, tile, 0, 0),
                                 stage_.column_step());
            continue;
          }
        }
        const bool opens = strip == begin || strip[-1].unit != strip->unit;
        const bool closes = strip + 1 == end || strip[1].unit != strip->unit;
        if (opens) strip->unit->overflowed = false;
        for (Index column = 0; column < panel.columns; ++column) {
          if (opens) output_.open(*strip->unit, column);
          Strip slice = *strip;
          for (Index z = 0; z < strip->depth; ++z, ++slice.z) {
            for (Index y = 0; y < strip->rows;) {
              const Sums<T> sums = stage_.sums(*strip, tile, column, z * strip->rows + y);
              output_.add(slice, y, column, sums);
              y += sums.rows;
            }
          }
          if (closes && !output_.close(*strip->unit, column)) strip->unit->overflowed = true, finite = false;
        }
      }
    }
    return finite;
  }

  Vec<T>* spectra(const Panel& panel, Vec<T>* prepared) const {
    const Index index = panel.set * layout_.panels + panel.index;
    return prepared + layout_.packed_size() + index * Stage::spectra_size(plan_);
  }

  Unit locate(Index index) const {
    Unit unit;
    for (int axis = 2; axis >= 0; --axis) {
      const Regions& regions = plan_.regions[axis];
      const Index length = call_.out.shape[2 + axis], units = ceil_div(length, regions.span);
      unit.first[axis] = index % units * regions.span;
      unit.count[axis] = min(regions.span, length - unit.first[axis]);
      unit.start[axis] = region(regions, unit.first[axis]).start;
      unit.extent[axis] = region(regions, unit.first[axis] + unit.count[axis] - 1).stop - unit.start[axis];
      index /= units;
    }
    unit.image = index * images_per_unit(plan_);
    unit.images = min(images_per_unit(plan_), call_.out.shape[0] - unit.image);
    return unit;
  }

  void list_strips(Unit& unit) {
    const Index depth = strip_depth(plan_), height = Stage::strip_rows(plan_),
                width = Stage::strip_width(plan_);
    for (Index z = 0; z < unit.extent[0]; z += depth) {
      for (Index y = 0; y < unit.extent[1]; y += height) {
        for (Index x = 0; x < unit.extent[2]; x += width) {
          Strip& strip = wave_.strips[wave_.strip_count++];
          strip = {&unit,
                   z,
                   y,
                   x,
                   min(depth, unit.extent[0] - z),
                   min(height, unit.extent[1] - y),
                   min(width, unit.extent[2] - x),
                   0};
          strip.tiles = stage_.tiles(strip);
        }
      }
    }
  }

  const LayerCall& call_;
  const LayerPlan& plan_;
  const FilterLayout<T> layout_;
  Stage stage_;
  Output<T> output_;
  Vec<T>* const own_filters_;
  Wave wave_;
};

template <class T, class Stage>
Status run_layer(LayerCall call) {
  using Space = Workspace<T, Stage>;
  if (call.step >= LayerStep::run && call.out.shape[0] == 0) return Status::ok;
  const LayerPlan plan = call.step >= LayerStep::run ? fitted(*call.plan, call.x, call.out) : *call.plan;
  call.plan = &plan;
  const FilterLayout<T> layout(plan);
  const Index panels = layout.sets * layout.panels, scratch_bytes = Space::bytes(call);
  const Index prepared_bytes =
      (layout.packed_size() + (plan.keep_spectra ? panels * Stage::spectra_size(plan) : 0)) * kVectorBytes;
  if (call.step == LayerStep::measure) {
    *call.prepared_bytes = prepared_bytes, *call.scratch_bytes = scratch_bytes;
    return Status::ok;
  }

  const bool packs_first = !Space::packs_as_it_goes(call);
  const Scratch temporary(call.prepared || !packs_first ? 0 : prepared_bytes);
  Vec<T>* const prepared =
      packs_first ? reinterpret_cast<Vec<T>*>(call.prepared ? call.prepared : temporary.data) : nullptr;
  if (packs_first && !prepared) return Status::no_memory;
  call.prepared = reinterpret_cast<char*>(prepared);
  if (packs_first && call.step != LayerStep::run) {
    constexpr Index kBytesWorthAThread = 1 << 17;
    const int threads = int(min<Index>(call.threads, 1 + prepared_bytes / kBytesWorthAThread));
    const Status status = parallel_for(panels, threads, scratch_bytes, [&](Index task, Worker& worker) {
      Space::of(call, worker).prepare(layout.panel(task / layout.panels, task % layout.panels), prepared);
      worker.holds = 0;
    });
    if (status != Status::ok || call.step == LayerStep::prepare) return status;
  }

  // Waves are of nearly equal size. Consecutive tasks share one, so a thread seldom loads it twice.
  const Index units = Space::unit_count(call);
  Index waves = ceil_div(units, plan.wave);
  while (packs_first && waves < units && panels * waves < 8 * call.threads && panels * waves % call.threads)
    ++waves;
  // Threads that share a wave each transform it, and write to neighbouring lines. Small spectra are the
  // cheaper thing to go through twice.
  const Index outputs =
      call.out.shape[0] * call.out.shape[1] * call.out.shape[2] * call.out.shape[3] * call.out.shape[4];
  if (plan.keep_spectra && !plan.stream_filters && layout.sets == 1 &&
      prepared_bytes / 8 < outputs * Index(sizeof(T)))
    waves = min(units, round_up(waves, call.threads));
  // The longer waves are spread among the threads, unless they are so many that the product could overflow.
  const auto first_unit = [&](Index wave) {
    const Index longer = units % waves;
    return wave * (units / waves) + (waves >> 31 ? min(wave, longer) : wave * longer / waves);
  };
  const bool sets_share_lines = call.x.strides[1] == call.x.itemsize;
  return parallel_for(panels * waves, call.threads, scratch_bytes, [&](Index task, Worker& worker) {
    Space& space = Space::of(call, worker);
    const Index input = task / layout.panels;
    const Index set = sets_share_lines ? input % layout.sets : input / waves;
    const Index wave = sets_share_lines ? input / layout.sets : input % waves;
    if (worker.holds != input) {
      space.load(set, first_unit(wave), first_unit(wave + 1) - first_unit(wave));
      worker.holds = input;
    }
    space.run(layout.panel(set, task % layout.panels), prepared);
  });
}

}  // namespace
}  // namespace fastconv
