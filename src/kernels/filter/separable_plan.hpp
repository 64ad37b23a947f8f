// Cuts a chain of passes into stages, and each stage into blocks. Each call does so anew.
//
// A stage is one trip through memory, for up to three passes. Its block is a pile of slabs along the `deep`
// axis; a slab has rows along `down` and lanes along `across`. Slabs stream through a ring, so only the last
// two axes have margins that neighbouring blocks compute twice. Where those cost more than another trip, the
// later passes become a stage that works on the output in place.
#pragma once

#include "kernels/filter/separable_means.hpp"
#include "kernels/filter/separable_turned.hpp"
#include "kernels/window.hpp"

namespace fastconv {
namespace {

struct StageAxis {
  Index size = 1, from = 0, to = 0;  // the strides of the input and the output, in bytes
  const LinePass* pass = nullptr;
  Index block = 1;

  Index halo() const { return pass ? pass->size - 1 : 0; }
  Index before() const { return pass ? pass->before : 0; }
  Index blocks() const { return ceil_div(size, block); }
  Index place(Index i) const { return fold(i, size, pass ? pass->boundary : Boundary::constant); }
  bool contains(const StageAxis& inner) const {
    return from == inner.from * inner.size && to == inner.to * inner.size;
  }
};

template <class T>
class Stage {
 public:
  Stage(const SeparableFilter& filter, const Array& x, const Array& out, int first, int count, bool in_place)
      : passes(filter.passes + first), pass_count(count), in_place(in_place) {
    double window = 1;
    for (int p = 0; p < count; ++p) window *= passes[p].size;
    if (count > 1 && window > 0x1p36) return;  // its sizes could overflow
    StageAxis axes[kMaxRank];
    if (!assign_axes(axes, list_axes(x, out, axes))) return;
    choose_slab(filter);
    choose_depth(filter);
  }

  Index tasks() const {
    Index count = deep.blocks() * down.blocks() * across.blocks();
    for (int b = 0; b < batch_count; ++b) count *= batches[b].size;
    return count;
  }

  bool streams_a_long_mean() const {
    return deep.pass && deep.pass->form == LineForm::mean && deep.pass->size > kLongestPlainMean;
  }

  bool scans(const LinePass& pass) const {
    return &pass == across.pass && pixel == 1 && pass.form == LineForm::mean &&
           pass.size >= kLeastScannedMean;
  }

  const LinePass* passes;
  int pass_count;
  bool in_place;
  StageAxis deep, down, across, batches[kMaxRank];
  int batch_count = 0;
  Index pixel = 1;  // the elements at each place across; that axis's strides are those of one element
  Index band = 1;   // the slabs that leave the ring together
  Index pitch = 0, slab = 0;  // in elements
  double cycles = 1e300;

 private:
  static constexpr Index L = kLanes<T>, kLine = 64 / sizeof(T);
  static constexpr Index kShortRow = 28;  // costs more to start than its elements cost to gather

  // From the output's innermost outwards. Neighbours without a pass are joined where memory allows.
  int list_axes(const Array& x, const Array& out, StageAxis* axes) {
    int count = 0, kept = 0;
    for (int a = x.rank - 1; a >= 0; --a) {
      StageAxis axis{x.shape[a], x.strides[a], out.strides[a]};
      for (int p = 0; p < pass_count; ++p) axis.pass = passes[p].axis == a ? passes + p : axis.pass;
      if (axis.size == 1 && !axis.pass) continue;
      elements_ *= axis.size;
      int i = count++;
      for (; i > 0 && max(axes[i - 1].to, -axes[i - 1].to) > max(axis.to, -axis.to); --i)
        axes[i] = axes[i - 1];
      axes[i] = axis;
    }
    for (int i = 1; i < count; ++i) {
      if (!axes[kept].pass && !axes[i].pass && axes[i].contains(axes[kept])) {
        axes[kept].size *= axes[i].size;
      } else {
        axes[++kept] = axes[i];
      }
    }
    return kept + 1;
  }

  bool assign_axes(StageAxis* axes, int count) {
    if (count > 1 && !axes[0].pass && axes[0].size < kRunVectors * L && axes[1].contains(axes[0])) {
      pixel = axes[0].size, axes[1].from = axes[0].from, axes[1].to = axes[0].to;
      ++axes, --count;
    }
    int lanes = 0;
    for (int i = 1; i < count && pixel == 1 && axes[lanes].size < kShortRow; ++i) {
      if (axes[i].size >= 4 * axes[lanes].size) lanes = i;
    }
    across = axes[lanes], gathers_ = lanes > 0;
    for (int i = count - 1; i >= 0; --i) {
      if (i == lanes || !axes[i].pass) continue;
      if (down.pass) return false;
      (deep.pass ? down : deep) = axes[i];
    }
    for (int i = 0; i < count; ++i) {
      if (i != lanes && !axes[i].pass) (deep.pass || deep.size > 1 ? batches[batch_count++] : deep) = axes[i];
    }
    return true;
  }

  // For one vector.
  static double pass_cycles(const LinePass& pass) {
    return pass.form == LineForm::mean ? 4 + 3 * mean_levels(pass.size)
                                       : 3 + (sizeof(T) == 8 ? 0.5 : 0.35) * pass.size;
  }

  void choose_slab(const SeparableFilter& filter) {
    // A band reads the ring once for all its slabs, which matters when the ring is too large for L1.
    const bool is_short = deep.halo() < 2 || (deep.halo() < 5 && deep.pass->form == LineForm::mean);
    band = is_short || streams_a_long_mean()
               ? 1
               : min<Index>(deep.size, deep.halo() < 48 ? kRunVectors : 2 * kRunVectors);
    const Index slabs = deep.halo() + 2 * band + 2, halo = across.halo() * pixel;
    const Index room = filter.l2_bytes / 2 / sizeof(T) / slabs;
    const Index row = filter.l1_bytes / (streams_a_long_mean() ? 8 : 4) / sizeof(T);
    Index width = down.pass ? max(row / 4, 4 * halo)
                            : max(min(row, room - halo), (deep.pass || halo > row / 4 ? 4 : 16) * halo);
    if (across.pass) width = min(width, Index(filter.longest_task_cycles * L / pass_cycles(*across.pass)));
    width = max(width, kRunVectors * L);
    across.block = in_place && across.pass
                       ? across.size
                       : even_part(across.size, ceil_div(width, pixel), pixel > 1 ? L : kRunVectors * L);
    pitch = round_up(round_up(across.block * pixel, L) + halo, kLine);
    // An odd number of cache lines spreads the rows and slabs that a sum reads over all the cache's sets.
    if (down.pass) pitch = (pitch / kLine | 1) * kLine;
    const Index height = max(room / pitch - down.halo(), max<Index>(3 * down.halo(), 1));
    down.block = in_place ? down.size : even_part(down.size, height);
    // The levels of a mean read up to a vector past the last row.
    slab = ((pitch * (down.block + down.halo()) / kLine + 1) | 1) * kLine;
  }

  void choose_depth(const SeparableFilter& filter) {
    // For each output: the work before the deep pass, which a block repeats for its halo, and the rest.
    const double row = across.block * pixel, wide = pitch / row, tall = 1 + double(down.halo()) / down.block;
    double spread = wide * tall, early = spread * (2.0 / L + gathers_) + tall * 60 / row,
           late = 1.5 + gathers_;
    bool is_early = deep.pass;
    for (const LinePass* pass = passes; pass < passes + pass_count; ++pass) {
      spread /= pass == across.pass ? wide : pass == down.pass ? tall : 1;
      is_early &= pass != deep.pass;
      (is_early ? early : late) += spread * pass_cycles(*pass) / L;
    }
    const double spill = double(slab) * (deep.halo() + 2 * band + 2) * sizeof(T) / filter.l2_bytes;
    if (spill > 1) late += wide * tall * (4.0 / L + spill / 16);

    // The count of threads plays no part, since a long mean's last bits depend on where its block starts.
    deep.block = deep.size;
    if (!in_place || !deep.pass) {
      const double total = elements_ * (early + late), others = tasks();
      const double wanted = min(total / (2 * filter.cycles_worth_a_thread), 64.0);
      const double shared =
          max(deep.size * others / max(wanted, 1.0), 12 * deep.halo() * early / (early + late));
      const double brief = max(deep.size * others * filter.longest_task_cycles / total, 1.0 + deep.halo());
      deep.block = even_part(deep.size, Index(min(min(shared, brief), 1e15)) + 1, band);
    }
    cycles = elements_ * (early * (1 + double(deep.halo()) / deep.block) + late) + 1000;
  }

  double elements_ = 1;
  bool gathers_ = false;
};

// Sets counts[p] to the passes of the stage that starts at pass p, for the cheapest whole.
template <class T>
void choose_stages(const SeparableFilter& filter, int* counts) {
  double rest[kMaxRank + 1] = {};
  for (int first = filter.pass_count - 1; first >= 0; --first) {
    const bool in_place = first > 0 || filter.x.data == filter.out.data;
    for (int count = 1; count <= min(3, filter.pass_count - first); ++count) {
      const Stage<T> stage(filter, first ? filter.out : filter.x, filter.out, first, count, in_place);
      // A result that is merged needs an array of its own between stages.
      const double cycles =
          stage.cycles * (first && filter.merge != Merge::store ? 2 : 1) + rest[first + count];
      if (count == 1 || cycles < rest[first]) rest[first] = cycles, counts[first] = count;
    }
  }
}

}  // namespace
}  // namespace fastconv
