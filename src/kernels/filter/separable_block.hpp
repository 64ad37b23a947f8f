// Runs all the passes of a stage on one block while it is in cache.
#pragma once

#include "kernels/filter/separable_site.hpp"

namespace fastconv {
namespace {

template <class T>
class Block {
 public:
  Block(const StageJob<T>& job, Arena& arena) : job_(job), stage_(job.stage), site_(job, arena) {
    const Index slab = stage_.slab, halo = stage_.deep.halo(), rows = stage_.down.block + stage_.down.halo();
    ring_slots_ = halo + stage_.band;
    // In place, the margin past the end is read first, before the slabs that it repeats are overwritten.
    tail_slots_ = stage_.in_place ? halo - stage_.deep.before() : 0;
    ring_ = arena.take<T>(ring_slots_ * slab);
    tail_ = arena.take<T>(tail_slots_ * slab);
    band_ = arena.take<T>(stage_.deep.pass ? stage_.band * slab : 0);
    spare_size_ = stage_.pass_count == 1 && job.stores_directly ? 0 : slab;
    for (T*& spare : spares_) spare = arena.take<T>(spare_size_);
    started_ = arena.take<T>(stage_.streams_a_long_mean() ? slab : 0);
    int levels = 0;
    for (int p = 0; p < stage_.pass_count; ++p) {
      const LinePass& pass = stage_.passes[p];
      weights_[p] = arena.take<T>(pass.weights ? pass.size : 0);
      if (!pass.weights && p != job.deep_step && !stage_.scans(pass))
        levels = max(levels, mean_levels(pass.size));
    }
    levels_ = arena.take<T>(levels * (slab + kSlack) + kSlack);
    const Index chunk =
        stage_.across.pass && stage_.scans(*stage_.across.pass) ? scan_chunk<T>(stage_.across.pass->size) : 0;
    scanned_ = arena.take<T>(chunk ? chunk + stage_.pitch / chunk + 2 : 0);
    deep_offsets_ = arena.take<Index>(ring_slots_);
    down_offsets_ = arena.take<Index>(rows);
    const Index column = job.turns
                             ? TurnedPass<T>::column_length(
                                   job.longest_piece + stage_.across.halo() * stage_.pixel, stage_.pixel)
                             : 0;
    column_ = arena.take<T>(column * kLanes<T>),
    column_end_ = column_ ? column_ + column * kLanes<T> : nullptr;
    const bool weighs = stage_.across.pass && stage_.across.pass->weights;
    across_places_ = job.turns ? column / stage_.pixel : weighs ? stage_.across.pass->size : 0;
    across_offsets_ = arena.take<Index>(across_places_);
    merged_ = arena.take<double>(job.merge == Merge::store ? 0 : stage_.pitch);
  }

  // Once for each thread. Lanes past the end of a row hold leftovers, and subnormal ones would be slow.
  void prepare() {
    const Index slab = stage_.slab;
    if (stage_.pass_count > 1 || !stage_.scans(*stage_.passes)) fill_run<T>(ring_, ring_slots_ * slab, 0);
    for (T* spare : spares_) fill_run<T>(spare, spare_size_, 0);
    for (int p = 0; p < stage_.pass_count; ++p) {
      const LinePass& pass = stage_.passes[p];
      for (Index k = 0; k < pass.size && pass.weights; ++k) weights_[p][k] = T(pass.weights[k]);
    }
    for (Index y = 0; y < stage_.down.block + stage_.down.halo(); ++y) down_offsets_[y] = y * stage_.pitch;
    for (Index k = 0; k < across_places_; ++k)
      across_offsets_[k] = k * stage_.pixel * (job_.turns ? kLanes<T> : 1);
    if (job_.turns) fill_run<T>(column_, column_end_ - column_, 0);
  }

  void run(Index task) {
    site_.locate(task);
    in_ring_ = {site_.down.length, site_.across.length};
    for (int p = 0; p < job_.deep_step; ++p) in_ring_ = after(job_.steps[p], in_ring_);
    const Index halo = stage_.deep.halo(), total = site_.deep.count + halo;
    for (Index i = 0; i < tail_slots_; ++i) enter(total - tail_slots_ + i, tail_ + i * stage_.slab);
    for (Index done = 0, entered = 0, slot = 0; done < site_.deep.count;) {
      const Index count = min(stage_.band, site_.deep.count - done), oldest = done % ring_slots_;
      if (job_.looks_ahead) ahead_ = site_.look_ahead(done + count);
      for (; entered < done + count + halo; ++entered, slot = slot + 1 == ring_slots_ ? 0 : slot + 1) {
        const Index saved = entered - (total - tail_slots_);
        T* target = ring_ + slot * stage_.slab;
        saved < 0 ? enter(entered, target) : copy_run<T>(tail_ + saved * stage_.slab, stage_.slab, target);
      }
      if (stage_.deep.pass) sum_deep(oldest, count, done);
      for (Index i = 0; i < count; ++i) leave(done++, stage_.deep.pass ? band_ + i * stage_.slab : ring_);
    }
  }

 private:
  static constexpr Index kSlack = 2 * kLanes<T>;  // a mean's levels read past the ends of their runs
  using Step = typename StageJob<T>::Step;

  struct Extent {
    Index rows, width;
  };

  Extent after(const Step& step, Extent extent) const {
    return step.pass == stage_.down.pass ? Extent{site_.down.count, extent.width}
                                         : Extent{extent.rows, site_.across.count};
  }

  // Reads a slab, and runs the passes that come before the deep one.
  void enter(Index slab, T* slot) {
    if (stage_.deep.place(site_.deep.start + slab) < 0) return fill_run(slot, stage_.slab, job_.fill);
    T* values = job_.deep_step > 0 ? spares_[0] : slot;
    for (Index y = 0; y < site_.down.length; ++y)
      site_.read_row(site_.input_row(slab, y), values + y * stage_.pitch);
    Extent extent{site_.down.length, site_.across.length};
    for (int p = 0; p < job_.deep_step; ++p) {
      T* target = p + 1 == job_.deep_step ? slot : spares_[1];
      extent = sum_within(p, values, extent, target), values = target;
    }
  }

  // Runs the passes that come after the deep one, and writes the slab.
  void leave(Index slab, T* values) {
    Extent extent = in_ring_;
    for (int p = job_.deep_step + 1; p < stage_.pass_count; ++p)
      extent = sum_within(p, values, extent, spares_[p % 2], slab), values = spares_[p % 2];
    if (job_.stores_directly) return;
    for (Index y = 0; y < site_.down.count; ++y, values += stage_.pitch) {
      if (job_.merge == Merge::store) {
        job_.write(values, site_.across.count, site_.output_row(slab, y), stage_.across.to);
      } else {
        job_.write(values, site_.across.count, reinterpret_cast<char*>(merged_), job_.out.itemsize);
        job_.merger(job_.merge, merged_, site_.across.count, site_.output_row(slab, y), stage_.across.to);
      }
    }
  }

  bool is_direct(int p) const { return job_.stores_directly && p + 1 == stage_.pass_count; }

  Finish<T> finish_of(int p) const {
    const Finish<T>& finish = job_.steps[p].finish;
    return is_direct(p) ? finish.into_output(site_.across.count, job_.out.itemsize < Index(sizeof(T)))
                        : finish;
  }

  // A pass down or across one slab.
  Extent sum_within(int p, T* values, Extent extent, T* target, Index slab = 0) {
    const Step& step = job_.steps[p];
    const Index pitch = stage_.pitch, size = step.pass->size;
    const Extent result = after(step, extent);
    const bool is_down = step.pass == stage_.down.pass;
    // Earlier passes have summed the fill value too.
    if (p > 0 && step.pass->boundary == Boundary::constant) {
      if (is_down)
        for_each_outside(site_.down, [&](Index y) { fill_run(values + y * pitch, extent.width, job_.fill); });
      for (Index y = 0; y < extent.rows && !is_down; ++y)
        for_each_outside(site_.across, [&](Index i) { values[y * pitch + i] = job_.fill; });
    }
    const Index all_rows = (result.rows - 1) * pitch + result.width;
    const Finish<T> finish = finish_of(p);
    const auto row = [&](Index y) {
      return is_direct(p) ? reinterpret_cast<T*>(site_.output_row(slab, y)) : target + y * pitch;
    };
    const auto mean = [&](const T* source, Index distance, Index count, T* to) {
      mean_by_levels(source, distance, size, count, to, levels_, stage_.slab + kSlack, finish, ahead_);
    };
    if (is_down && is_long_mean(*step.pass)) {
      mean(values, pitch, all_rows, target);
    } else if (is_down) {
      const Index to = is_direct(p) ? stage_.down.to / job_.out.itemsize : pitch;
      step.sum({values, down_offsets_, weights_[p], size, result.rows, result.width, row(0), to}, finish,
               ahead_);
    } else if (job_.turns) {
      const TurnedPass<T> turned{step.sum,           finish,  weights_[p],    size, stage_.pixel, pitch,
                                 job_.longest_piece, column_, across_offsets_};
      turned.run(values, result.rows, result.width, target, ahead_);
    } else if (stage_.scans(*step.pass)) {
      for (Index y = 0; y < result.rows; ++y)
        mean_by_scans(values + y * pitch, size, result.width, row(y), scanned_, finish);
    } else {
      for (Index y = 0; y < result.rows; ++y, values += pitch) {
        step.pass->form == LineForm::mean && !job_.along_row
            ? mean(values, stage_.pixel, result.width, row(y))
            : (job_.along_row ? job_.along_row : step.sum)(
                  {values, across_offsets_, weights_[p], size, 1, result.width, row(y), 0}, finish, ahead_);
      }
    }
    if (step.round) step.round(target, all_rows);
    return result;
  }

  // Sums `count` slabs into the band. The first one's window starts at slot `oldest` of the ring.
  void sum_deep(Index oldest, Index count, Index first) {
    const Finish<T> finish = finish_of(job_.deep_step);
    const bool direct = is_direct(job_.deep_step);
    T* target = direct ? reinterpret_cast<T*>(site_.output_row(first, 0)) : band_;
    const Step& step = job_.steps[job_.deep_step];
    const Index slab = stage_.slab, size = step.pass->size;
    const Index length = (in_ring_.rows - 1) * stage_.pitch + in_ring_.width;
    if (!stage_.streams_a_long_mean()) {
      for (Index k = 0, slot = oldest; k < size + count - 1;
           ++k, slot = slot + 1 == ring_slots_ ? 0 : slot + 1)
        deep_offsets_[k] = slot * slab;
      step.sum({ring_, deep_offsets_, weights_[job_.deep_step], size, count, length, target,
                direct ? stage_.deep.to / job_.out.itemsize : slab},
               finish, ahead_);
    } else if (oldest > 0) {
      const T* end = ring_ + oldest * slab;
      mean_of_parts(end, started_, end - slab, oldest == 1, length, target, finish, ahead_);
    } else {
      // The ring holds one whole window. Each slot becomes the sum from there to the end.
      const Index pair[] = {0, slab};
      for (T* slot = ring_ + (size - 2) * slab; slot > ring_; slot -= slab)
        step.sum({slot, pair, nullptr, 2, 1, length, slot, 0}, {}, ahead_);
      step.sum({ring_, pair, nullptr, 2, 1, length, target, 0}, finish, ahead_);
    }
    for (Index i = 0; i < count && step.round; ++i) step.round(band_ + i * slab, length);
  }

  const StageJob<T>& job_;
  const Stage<T>& stage_;
  Site<T> site_;
  Index ring_slots_, tail_slots_, spare_size_, across_places_;
  T *column_, *column_end_;
  T *ring_, *tail_, *band_, *spares_[2], *started_, *levels_, *scanned_, *weights_[3];
  Index *deep_offsets_, *down_offsets_, *across_offsets_;
  double* merged_;
  Lookahead ahead_{};
  Extent in_ring_;
};

}  // namespace
}  // namespace fastconv
