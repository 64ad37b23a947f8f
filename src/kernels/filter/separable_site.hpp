// A stage's arrays, and the way from one of its blocks to their rows.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/filter/separable_neighbours.hpp"
#include "kernels/filter/separable_output.hpp"
#include "kernels/filter/separable_plan.hpp"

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
      if (step.pass == stage.across.pass && stage.pixel == 1) along_row = neighbour_summer<T>(*step.pass);
    }
    turns = stage.across.pass && !along_row &&
            TurnedPass<T>::suits(*stage.across.pass, stage.pixel,
                                 stage.across.block * stage.pixel * stage.down.block);
    longest_piece = min(max<Index>(filter.l1_bytes / 2 / kVectorBytes, 2 * stage.across.halo() * stage.pixel),
                        stage.pitch);
    const LinePass* last = stage.passes + stage.pass_count - 1;
    const StageAxis& axis = last == stage.deep.pass   ? stage.deep
                            : last == stage.down.pass ? stage.down
                                                      : stage.across;
    stores_directly = merge == Merge::store && (holds<T>(out) || out.dtype == DType::f32) &&
                      stage.across.to == out.itemsize && axis.to % out.itemsize == 0 &&
                      (&axis == &stage.deep   ? !stage.down.pass
                       : &axis == &stage.down ? !is_long_mean(*last)
                                              : !turns);
    Index bytes = x.itemsize + out.itemsize;
    for (int a = 0; a < x.rank; ++a) bytes *= x.shape[a];
    // Short whole rows follow one another closely enough for the processor to fetch them by itself.
    looks_ahead = bytes > 4 * filter.l2_bytes && (stage.pitch > 256 || stage.across.blocks() > 1);
  }

  const Stage<T>& stage;
  const Array &x, &out;
  const Merge merge;
  const T fill;
  const RunReader<T> read = run_reader<T>(x);
  const RunWriter<T> write = run_writer<T>(out);
  const RunMerger merger = run_merger(out.dtype);
  Step steps[3];
  RunSummer<T> along_row = nullptr;  // for the pass across, if it has a loop of its own
  int deep_step = -1;
  bool looks_ahead, turns;
  bool stores_directly;  // whether the last pass writes the output itself
  Index longest_piece;
};

// A block's outputs along an axis, and which of the places that they read lie inside the array.
struct Part {
  Index first, count, start, length;
  Inside within;
};

template <class Visitor>
FC_INLINE void for_each_outside(const Part& part, Visitor visit) {
  for (Index i = 0; i < part.within.first; ++i) visit(i);
  for (Index i = part.within.last; i < part.length; ++i) visit(i);
}

// Where a block lies. Unlike those of io/pack.hpp, its axes each have a boundary of their own.
template <class T>
class Site {
 public:
  Site(const StageJob<T>& job, Arena& arena) : job_(job), stage_(job.stage) {
    const Index rows = stage_.down.block + stage_.down.halo();
    by_runs_ = stage_.pixel == 1 && stage_.across.halo() >= 64 && stage_.across.size > 2;
    margin_ = arena.take<Index>(by_runs_ ? 0 : stage_.across.halo() * stage_.pixel);
    lines_ = arena.take<const char*>(job.looks_ahead ? 2 * stage_.band * rows * (stage_.pitch / 8 + 2) : 0);
  }

  void locate(Index task) {
    const Index pixel = stage_.pixel;
    Index same_task = task;
    const Part places = cut(stage_.across, same_task);
    across = cut(stage_.across, task, pixel), down = cut(stage_.down, task), deep = cut(stage_.deep, task);
    x_ = job_.x.data, out_ = job_.out.data + down.first * stage_.down.to + across.first * stage_.across.to;
    for (int b = 0; b < stage_.batch_count; task /= stage_.batches[b++].size) {
      const StageAxis& axis = stage_.batches[b];
      x_ += task % axis.size * axis.from, out_ += task % axis.size * axis.to;
    }
    if (by_runs_) return;
    Index* column = margin_;
    for_each_outside(places, [&](Index i) {
      const Index place = stage_.across.place(places.start + i);
      for (Index part = 0; part < pixel; ++part) *column++ = place < 0 ? -1 : place * pixel + part;
    });
  }

  // Where a row of the block starts in the array, at column zero. Null if it is all fill.
  FC_INLINE const char* input_row(Index slab, Index row) const {
    const Index z = stage_.deep.place(deep.start + slab), y = stage_.down.place(down.start + row);
    return z < 0 || y < 0 ? nullptr : x_ + z * stage_.deep.from + y * stage_.down.from;
  }

  FC_INLINE char* output_row(Index slab, Index row) const {
    return out_ + (deep.first + slab) * stage_.deep.to + row * stage_.down.to;
  }

  // Lists what the band from output `first` on will read and write.
  Lookahead look_ahead(Index first) {
    const char** end = lines_;
    const auto list = [&](const char* start, Index bytes) FC_LAMBDA_INLINE {
      for (Index i = 0; i < bytes; i += 64) *end++ = start + i;
      *end++ = start + bytes - 1;
    };
    const Index from = stage_.across.from, to = stage_.across.to;
    for (Index slab = first; slab < min(first + stage_.band, deep.count); ++slab) {
      for (Index y = 0; y < down.length && from == job_.x.itemsize; ++y) {
        if (const char* row = input_row(slab + stage_.deep.halo(), y))
          list(row + (across.start + across.within.first) * from, across.within.count() * from);
      }
      for (Index y = 0; y < down.count && to == job_.out.itemsize; ++y)
        list(output_row(slab, y), across.count * to);
    }
    const Index work = stage_.pass_count * stage_.band * down.count * across.count;
    return {lines_, end, ceil_div((end - lines_) * kRunVectors * kLanes<T>, work)};
  }

  FC_INLINE void read_row(const char* row, T* target) const {
    if (!row) return fill_run(target, across.length, job_.fill);
    const Index stride = stage_.across.from, start = across.start;
    const Inside within = across.within;
    job_.read(row + (start + within.first) * stride, stride, within.count(), target + within.first);
    if (by_runs_)
      return read_runs(row, 0, within.first, target), read_runs(row, within.last, across.length, target);
    const Index* columns = margin_;
    for_each_outside(across, [&](Index i) FC_LAMBDA_INLINE {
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

  Part deep, down, across;

 private:
  // A long margin is a few runs that go forwards or backwards, or one value throughout.
  FC_NOINLINE void read_runs(const char* row, Index first, Index last, T* target) const {
    const StageAxis& axis = stage_.across;
    const Boundary boundary = axis.pass->boundary;
    for (Index count; first < last; first += count) {
      const Index place = axis.place(across.start + first);
      if (boundary == Boundary::constant || boundary == Boundary::nearest) {
        T value = job_.fill;
        if (place >= 0) job_.read(row + place * axis.from, 0, 1, &value);
        return fill_run(target + first, last - first, value);
      }
      const Index step = axis.place(across.start + first + 1) - place;
      count = min(last - first, step == 1 ? axis.size - place : step == -1 ? place + 1 : 1);
      job_.read(row + place * axis.from, step * axis.from, count, target + first);
    }
  }

  static Part cut(const StageAxis& axis, Index& task, Index pixel = 1) {
    const Index first = task % axis.blocks() * axis.block, count = min(axis.block, axis.size - first);
    const Samples read{(first - axis.before()) * pixel, 1, (count + axis.halo()) * pixel};
    task /= axis.blocks();
    return {first * pixel, count * pixel, read.start, read.count, inside(read, axis.size * pixel)};
  }

  const StageJob<T>& job_;
  const Stage<T>& stage_;
  bool by_runs_;
  Index* margin_;  // the column that each place outside the array repeats, or -1
  const char** lines_;
  const char* x_;
  char* out_;
};

}  // namespace
}  // namespace fastconv
