// Runs all the passes of a stage on one block while it is in cache. separable_plan.hpp has the terms.
#include "kernels/arena.hpp"
#include "kernels/filter/separable_output.hpp"
#include "kernels/filter/separable_plan.hpp"
#include "kernels/io/pack.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

// What the blocks of a stage share.
template <class T>
struct StageJob {
  struct Step {
    const LinePass* pass;
    RunSummer<T> sum;
    Finish<T> finish;
    RunRounder<T> round;  // for the types that `finish` leaves
  };

  StageJob(const SeparableFilter& filter, const Stage<T>& stage, const Array& x, const Array& out,
           Merge merge)
      : stage(stage), x(x), out(out), merge(merge), fill(T(filter.fill)) {
    for (int p = 0; p < stage.pass_count; ++p) {
      Step& step = steps[p] = {stage.passes + p, run_summer<T>(stage.passes[p].form), {}, nullptr};
      if (step.pass->form == LineForm::mean) step.finish.divide_by(step.pass->size);
      if (p + 1 < stage.pass_count && !step.finish.round_to(out.dtype))
        step.round = run_rounder<T>(out.dtype);
      if (step.pass == stage.deep.pass) deep_step = p;
    }
    Index bytes = x.itemsize + out.itemsize;
    for (int a = 0; a < x.rank; ++a) bytes *= x.shape[a];
    looks_ahead = bytes > 4 * filter.l2_bytes;
  }

  const Stage<T>& stage;
  const Array &x, &out;
  const Merge merge;
  const T fill;
  const RunReader<T> read = run_reader<T>(x);
  const RunWriter<T> write = run_writer<T>(out);
  const RunMerger merger = run_merger(out.dtype);
  Step steps[3];
  int deep_step = -1;
  bool looks_ahead;
};

template <class T>
class Block {
 public:
  Block(const StageJob<T>& job, Arena& arena) : job_(job), stage_(job.stage) {
    const Index slab = stage_.slab, halo = stage_.deep.halo(), rows = stage_.down.block + stage_.down.halo();
    ring_slots_ = halo + stage_.band;
    // In place, the margin past the end is read first, before the slabs that it repeats are overwritten.
    tail_slots_ = stage_.in_place ? halo - stage_.deep.before() : 0;
    ring_ = arena.take<T>((ring_slots_ + tail_slots_) * slab);
    band_ = arena.take<T>(stage_.band * slab);
    for (T*& spare : spares_) spare = arena.take<T>(slab);
    started_ = arena.take<T>(stage_.streams_a_long_mean() ? slab : 0);
    int levels = 0;
    for (int p = 0; p < stage_.pass_count; ++p) {
      const LinePass& pass = stage_.passes[p];
      weights_[p] = arena.take<T>(pass.weights ? pass.size : 0);
      if (!pass.weights && p != job.deep_step) levels = max(levels, mean_levels(pass.size));
    }
    levels_ = arena.take<T>(levels * (slab + kSlack) + kSlack);
    deep_offsets_ = arena.take<Index>(ring_slots_);
    down_offsets_ = arena.take<Index>(rows);
    across_offsets_ = arena.take<Index>(stage_.across.halo() + 1);
    margin_ = arena.take<Index>(stage_.across.halo() * stage_.pixel);
    merged_ = arena.take<double>(job.merge == Merge::store ? 0 : stage_.pitch);
    lines_ = arena.take<const char*>(job.looks_ahead ? 2 * stage_.band * rows * (stage_.pitch / 8 + 2) : 0);
  }

  // Once for each thread. Lanes past the end of a row hold leftovers, and subnormal ones would be slow.
  void prepare() {
    const Index slab = stage_.slab;
    fill_run<T>(ring_, ring_slots_ * slab, 0);
    for (T* spare : spares_) fill_run<T>(spare, slab, 0);
    for (int p = 0; p < stage_.pass_count; ++p) {
      const LinePass& pass = stage_.passes[p];
      for (Index k = 0; k < pass.size && pass.weights; ++k) weights_[p][k] = T(pass.weights[k]);
    }
    for (Index y = 0; y < stage_.down.block + stage_.down.halo(); ++y) down_offsets_[y] = y * stage_.pitch;
    for (Index k = 0; k <= stage_.across.halo(); ++k) across_offsets_[k] = k * stage_.pixel;
  }

  void run(Index task) {
    locate(task);
    const Index halo = stage_.deep.halo(), total = deep_.count + halo;
    for (Index i = 0; i < tail_slots_; ++i)
      enter(total - tail_slots_ + i, ring_ + (ring_slots_ + i) * stage_.slab);
    for (Index done = 0, entered = 0, slot = 0; done < deep_.count;) {
      const Index count = min(stage_.band, deep_.count - done), oldest = done % ring_slots_;
      if (job_.looks_ahead) look_ahead(done + count);
      for (; entered < done + count + halo; ++entered, slot = slot + 1 == ring_slots_ ? 0 : slot + 1) {
        const Index saved = entered - (total - tail_slots_);
        T* target = ring_ + slot * stage_.slab;
        saved < 0 ? enter(entered, target)
                  : copy_run<T>(ring_ + (ring_slots_ + saved) * stage_.slab, stage_.slab, target);
      }
      if (stage_.deep.pass) sum_deep(oldest, count);
      for (Index i = 0; i < count; ++i) leave(done++, stage_.deep.pass ? band_ + i * stage_.slab : ring_);
    }
  }

 private:
  static constexpr Index kSlack = 2 * kLanes<T>;  // a mean's levels read past the ends of their runs
  using Step = typename StageJob<T>::Step;

  // The block's outputs along an axis, and which of the places that they read lie inside the array.
  struct Part {
    Index first, count, start, length;
    Inside within;
  };
  struct Extent {
    Index rows, width;
  };

  static Part cut(const StageAxis& axis, Index& task, Index pixel = 1) {
    const Index first = task % axis.blocks() * axis.block, count = min(axis.block, axis.size - first);
    const Samples read{(first - axis.before()) * pixel, 1, (count + axis.halo()) * pixel};
    task /= axis.blocks();
    return {first * pixel, count * pixel, read.start, read.count, inside(read, axis.size * pixel)};
  }

  void locate(Index task) {
    const Index pixel = stage_.pixel;
    across_ = cut(stage_.across, task, pixel), down_ = cut(stage_.down, task), deep_ = cut(stage_.deep, task);
    x_ = job_.x.data, out_ = job_.out.data + down_.first * stage_.down.to + across_.first * stage_.across.to;
    for (int b = 0; b < stage_.batch_count; task /= stage_.batches[b++].size) {
      const StageAxis& axis = stage_.batches[b];
      x_ += task % axis.size * axis.from, out_ += task % axis.size * axis.to;
    }
    Index* column = margin_;
    for_each_outside(across_, [&](Index i) {
      const Index place = stage_.across.place(across_.start / pixel + i / pixel);
      *column++ = place < 0 ? -1 : place * pixel + i % pixel;
    });
    in_ring_ = {down_.length, across_.length};
    for (int p = 0; p < job_.deep_step; ++p) in_ring_ = after(job_.steps[p], in_ring_);
  }

  template <class Visitor>
  static FC_INLINE void for_each_outside(const Part& part, Visitor visit) {
    for (Index i = 0; i < part.within.first; ++i) visit(i);
    for (Index i = part.within.last; i < part.length; ++i) visit(i);
  }

  Extent after(const Step& step, Extent extent) const {
    return step.pass == stage_.down.pass ? Extent{down_.count, extent.width}
                                         : Extent{extent.rows, across_.count};
  }

  // Where a row of the block starts in the array, at column zero. Null if it is all fill.
  FC_INLINE const char* input_row(Index slab, Index row) const {
    const Index z = stage_.deep.place(deep_.start + slab), y = stage_.down.place(down_.start + row);
    return z < 0 || y < 0 ? nullptr : x_ + z * stage_.deep.from + y * stage_.down.from;
  }

  FC_INLINE char* output_row(Index slab, Index row) const {
    return out_ + (deep_.first + slab) * stage_.deep.to + row * stage_.down.to;
  }

  // Lists what the band from output `first` on will read and write.
  void look_ahead(Index first) {
    const char** end = lines_;
    const auto list = [&](const char* start, Index bytes) FC_LAMBDA_INLINE {
      for (Index i = 0; i < bytes; i += 64) *end++ = start + i;
      *end++ = start + bytes - 1;
    };
    const Index from = stage_.across.from, to = stage_.across.to;
    for (Index slab = first; slab < min(first + stage_.band, deep_.count); ++slab) {
      for (Index y = 0; y < down_.length && from == job_.x.itemsize; ++y) {
        if (const char* row = input_row(slab + stage_.deep.halo(), y))
          list(row + (across_.start + across_.within.first) * from, across_.within.count() * from);
      }
      for (Index y = 0; y < down_.count && to == job_.out.itemsize; ++y)
        list(output_row(slab, y), across_.count * to);
    }
    const Index work = stage_.pass_count * stage_.band * down_.count * across_.count;
    ahead_ = {lines_, end, ceil_div((end - lines_) * kRunVectors * kLanes<T>, work)};
  }

  FC_INLINE void read_row(const char* row, T* target) const {
    if (!row) return fill_run(target, across_.length, job_.fill);
    const Index stride = stage_.across.from, start = across_.start;
    const Inside within = across_.within;
    job_.read(row + (start + within.first) * stride, stride, within.count(), target + within.first);
    const Index* columns = margin_;
    for_each_outside(across_, [&](Index i) FC_LAMBDA_INLINE {
      const Index column = *columns++;
      if (column - start >= within.first && column - start < within.last) {
        target[i] = target[column - start];
      } else if (column < 0) {
        target[i] = job_.fill;
      } else {
        job_.read(row + column * stride, 0, 1, target + i);
      }
    });
  }

  // Reads a slab, and runs the passes that come before the deep one.
  void enter(Index slab, T* slot) {
    if (stage_.deep.place(deep_.start + slab) < 0) return fill_run(slot, stage_.slab, job_.fill);
    T* values = job_.deep_step > 0 ? spares_[0] : slot;
    for (Index y = 0; y < down_.length; ++y) read_row(input_row(slab, y), values + y * stage_.pitch);
    Extent extent{down_.length, across_.length};
    for (int p = 0; p < job_.deep_step; ++p) {
      T* target = p + 1 == job_.deep_step ? slot : spares_[1];
      extent = sum_within(p, values, extent, target), values = target;
    }
  }

  // Runs the passes that come after the deep one, and writes the slab.
  void leave(Index slab, T* values) {
    Extent extent = in_ring_;
    for (int p = job_.deep_step + 1; p < stage_.pass_count; ++p)
      extent = sum_within(p, values, extent, spares_[p % 2]), values = spares_[p % 2];
    for (Index y = 0; y < down_.count; ++y, values += stage_.pitch) {
      if (job_.merge == Merge::store) {
        job_.write(values, across_.count, output_row(slab, y), stage_.across.to);
      } else {
        job_.write(values, across_.count, reinterpret_cast<char*>(merged_), job_.out.itemsize);
        job_.merger(job_.merge, merged_, across_.count, output_row(slab, y), stage_.across.to);
      }
    }
  }

  // A pass down or across one slab.
  Extent sum_within(int p, T* values, Extent extent, T* target) {
    const Step& step = job_.steps[p];
    const Index pitch = stage_.pitch, size = step.pass->size;
    const Extent result = after(step, extent);
    const bool is_down = step.pass == stage_.down.pass;
    // Earlier passes have summed the fill value too.
    if (p > 0 && step.pass->boundary == Boundary::constant) {
      if (is_down)
        for_each_outside(down_, [&](Index y) { fill_run(values + y * pitch, extent.width, job_.fill); });
      for (Index y = 0; y < extent.rows && !is_down; ++y)
        for_each_outside(across_, [&](Index i) { values[y * pitch + i] = job_.fill; });
    }
    const Index all_rows = (result.rows - 1) * pitch + result.width;
    if (step.pass->form == LineForm::mean) {
      mean_by_levels(values, is_down ? pitch : stage_.pixel, size, all_rows, target, levels_,
                     stage_.slab + kSlack, step.finish, ahead_);
    } else if (is_down) {
      step.sum({values, down_offsets_, weights_[p], size, result.rows, result.width, target, pitch},
               step.finish, ahead_);
    } else {
      for (Index y = 0; y < result.rows; ++y) {
        step.sum(
            {values + y * pitch, across_offsets_, weights_[p], size, 1, result.width, target + y * pitch, 0},
            step.finish, ahead_);
      }
    }
    if (step.round) step.round(target, all_rows);
    return result;
  }

  // Sums `count` slabs into the band. The first one's window starts at slot `oldest` of the ring.
  void sum_deep(Index oldest, Index count) {
    const Step& step = job_.steps[job_.deep_step];
    const Index slab = stage_.slab, size = step.pass->size;
    const Index length = (in_ring_.rows - 1) * stage_.pitch + in_ring_.width;
    if (!stage_.streams_a_long_mean()) {
      for (Index k = 0, slot = oldest; k < size + count - 1;
           ++k, slot = slot + 1 == ring_slots_ ? 0 : slot + 1)
        deep_offsets_[k] = slot * slab;
      step.sum({ring_, deep_offsets_, weights_[job_.deep_step], size, count, length, band_, slab},
               step.finish, ahead_);
    } else if (oldest > 0) {
      const T* end = ring_ + oldest * slab;
      mean_of_parts(end, started_, end - slab, oldest == 1, length, band_, step.finish, ahead_);
    } else {
      // The ring holds one whole window. Each slot becomes the sum from there to the end.
      const Index pair[] = {0, slab};
      for (T* slot = ring_ + (size - 2) * slab; slot > ring_; slot -= slab)
        step.sum({slot, pair, nullptr, 2, 1, length, slot, 0}, {}, ahead_);
      step.sum({ring_, pair, nullptr, 2, 1, length, band_, 0}, step.finish, ahead_);
    }
    for (Index i = 0; i < count && step.round; ++i) step.round(band_ + i * slab, length);
  }

  const StageJob<T>& job_;
  const Stage<T>& stage_;
  Index ring_slots_, tail_slots_;
  T *ring_, *band_, *spares_[2], *started_, *levels_, *weights_[3];
  Index *deep_offsets_, *down_offsets_, *across_offsets_;
  Index* margin_;  // the column that each place outside the array repeats, or -1
  double* merged_;
  const char** lines_;
  Lookahead ahead_{};
  Part deep_, down_, across_;
  Extent in_ring_;
  const char* x_;
  char* out_;
};

template <class T>
Status run_stage(const SeparableFilter& filter, const StageJob<T>& job) {
  Arena sizes;
  Block<T>{job, sizes};
  const int threads = int(min<double>(filter.threads, 1 + job.stage.cycles / filter.cycles_worth_a_thread));
  return parallel_for(job.stage.tasks(), threads, sizes.used(), [&](Index task, Worker& worker) {
    Arena arena(worker.scratch);
    Block<T> block(job, arena);
    if (worker.holds < 0) block.prepare(), worker.holds = 0;
    block.run(task);
  });
}

// Every stage but the last writes to `between`.
template <class T>
Status run_stages(const SeparableFilter& filter, const int* counts, const Array& between) {
  Status status = Status::ok;
  for (int first = 0; first < filter.pass_count && status == Status::ok; first += counts[first]) {
    const bool is_last = first + counts[first] == filter.pass_count;
    const Array &x = first ? between : filter.x, &out = is_last ? filter.out : between;
    const Stage<T> stage(filter, x, out, first, counts[first], x.data == out.data);
    status = run_stage<T>(filter, {filter, stage, x, out, is_last ? filter.merge : Merge::store});
  }
  return status;
}

template <class T>
Status run_filter(const SeparableFilter& filter) {
  int counts[kMaxRank];
  choose_stages<T>(filter, counts);
  if (filter.merge == Merge::store || counts[0] == filter.pass_count)
    return run_stages<T>(filter, counts, filter.out);
  Array between = filter.out;
  Index bytes = between.itemsize;
  for (int a = between.rank - 1; a >= 0; bytes *= between.shape[a--]) between.strides[a] = bytes;
  const Scratch memory(bytes);
  between.data = memory.data;
  return memory.data ? run_stages<T>(filter, counts, between) : Status::no_memory;
}

}  // namespace

namespace FC_ISA {
Status filter_separable(const SeparableFilter& filter) {
  return filter.arithmetic == DType::f32 ? run_filter<float>(filter) : run_filter<double>(filter);
}
}  // namespace FC_ISA
}  // namespace fastconv
