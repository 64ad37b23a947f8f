// The guard for the row kernels: gathers a failing tile's outputs from passes, direct sums and infinities.
#pragma once

#include "kernels/guard/survey.hpp"
#include "kernels/io/sink.hpp"
#include "kernels/simd/tile.hpp"
#include "runtime/interrupt.hpp"

namespace fastconv {
namespace {

template <class T>
class TileRepair {
  static constexpr Index L = kLanes<T>;
  static constexpr int kSites = 8;  // vectors that are summed directly at a time

 public:
  TileRepair(const Outputs<T>& box, Index filters, Arena& arena)
      : box_(box),
        axes_{axis(0), axis(1), axis(2)},
        pitch_(round_up(box.count[2], kLanes<Level>)),
        survey(axes_, arena),
        patch_(axes_, box.channels, arena),
        sums_(arena.take<T>(filters * rows() * pitch_)),
        weights_(arena.take<T>(patch_.taps)),
        signs_(arena.take<std::int32_t>(box.windows[2].kernel + 1)) {}

  // Rows count through the box's planes.
  Index rows() const { return box_.count[0] * box_.count[1]; }
  Index taps() const { return patch_.taps; }
  T* sums(Index filter, Index row) const { return sums_ + (filter * rows() + row) * pitch_; }

  // Keeps those sums of a pass that it serves. They are multiplied by `root` twice.
  void keep(Index filter, Index row, Index x, const T* __restrict values, Index count, Level pass,
            T root) const {
    const Level* __restrict remedy = survey.remedies(0, row) + x;
    T* __restrict target = sums(filter, row) + x;
    for (Index i = 0; i < count; ++i) {
      const T served = values[i] * root * root, other = target[i];
      target[i] = remedy[i] == pass ? served : other;
    }
  }

  void read_input() { patch_.read(box_); }
  void select(const Array& weight, Index filter) { read_filters(weight, filter, 1, weights_); }

  FC_NOINLINE void sum_directly(Index filter) const {
    const T* sites[kSites];
    Index places[kSites], count = 0;
    for (Index row = 0; row < rows(); ++row) {
      const Level* remedy = survey.remedies(0, row);
      for (Index x = 0; x < box_.count[2]; ++x) {
        if (remedy[x] != kDirect) continue;
        sites[count] = patch_.site(row / box_.count[1], row % box_.count[1], x),
        places[count] = row * pitch_ + x;
        x += L - 1;
        if (++count < kSites) continue;
        if (taps() > 4096 && abandoned()) return;
        sum_sites(filter, sites, places, std::exchange(count, 0));
      }
    }
    if (count) sum_sites(filter, sites, places, count);
  }

  // A window's infinities decide its sum, and a run of them costs no more than one.
  FC_NOINLINE void add_infinities(Index filter) {
    for (Index i = 0; i < rows() * pitch_; ++i) {
      if (survey.remedies(0, 0)[i] == kInfinity) sums(filter, 0)[i] = 0;
    }
    const Index height = box_.windows[1].kernel, depth = box_.windows[0].kernel,
                width = box_.windows[2].kernel;
    const T* weights = weights_;
    for (Index line = 0; line < box_.channels * depth * height && !abandoned(); ++line, weights += width) {
      signs_[0] = 0;
      for (Index i = 0; i < width; ++i) signs_[i + 1] = signs_[i] + (weights[i] > 0) - (weights[i] < 0);
      for (Index row = 0; row < rows(); ++row) {
        const T* inputs = patch_.site(row / box_.count[1] + line / height % depth,
                                      row % box_.count[1] + line % height, 0, line / height / depth);
        add_infinities(inputs, sums(filter, row));
      }
    }
  }

  // A row's sums with their bias, once every remedy has run.
  T* finished(Index filter, Index row, T bias) const {
    const Level* __restrict remedy = survey.remedies(0, row);
    T* __restrict target = sums(filter, row);
    for (Index x = 0, count = pitch_; x < count; ++x) {
      const T sum = target[x], settled = remedy[x] == kNan ? T(__builtin_nan("")) : 0;
      target[x] = remedy[x] >= kNan ? settled : sum;
    }
    for (Index x = 0, count = bias != 0 ? pitch_ : 0; x < count; ++x) target[x] += bias;
    return target;
  }

 private:
  PackedAxis axis(int a) const { return PackedAxis::whole(box_.windows[a], box_.count[a]); }

  void sum_sites(Index filter, const T* (&sites)[kSites], const Index* places, Index count) const {
    for (Index i = count; i < kSites; ++i) sites[i] = sites[0];
    Vec<T> totals[kSites] = {};
    for (Index first = 0; first < taps(); first += kChunk * kChunksInBundle) {
      Vec<T> bundle[kSites] = {};
      for (Index k = first; k < min(taps(), first + kChunk * kChunksInBundle); k += kChunk) {
        Vec<T> chunk[kSites][1] = {};
        accumulate<Operand::vector, Operand::scalar>(chunk, sites, patch_.offsets + k,
                                                     min(kChunk, taps() - k), weights_ + k);
        for (int i = 0; i < kSites; ++i) bundle[i] += chunk[i][0];
      }
      for (int i = 0; i < kSites; ++i) totals[i] += bundle[i];
    }
    for (Index i = 0; i < count; ++i) {
      const Index x = places[i] % pitch_;
      for (Index lane = 0; lane < min(L, box_.count[2] - x); ++lane) {
        if (survey.remedies(0, 0)[places[i] + lane] == kDirect)
          sums(filter, 0)[places[i] + lane] = totals[i][lane];
      }
    }
  }

  // Infinities add up to a NaN unless their weights have one sign.
  void add_infinities(const T* inputs, T* __restrict outputs) const {
    const Index width = box_.windows[2].kernel, count = box_.count[2], length = count + width - 1;
    const std::int32_t* signs = signs_;
    const auto any_lane = [&](Index at, auto test) {
      return at + L > length || any_bits(test(load<T>(inputs + at)));
    };
    for (Index first = 0, last; first < length; first = last) {
      while (!any_lane(first, [](Vec<T> v) { return absolute(v) == T(__builtin_inf()); })) first += L;
      last = first + 1;
      if (first == length || Levels<T>::magnitude(inputs[first]) != Levels<T>::least(Levels<T>::kInfinite))
        continue;
      const T value = inputs[first];
      while (!any_lane(last, [value](Vec<T> v) { return v != value; })) last += L;
      while (last < length && inputs[last] == value) ++last;
      const auto term = [&](Index i) {
        const Index from = max<Index>(first - i, 0), to = min(last - i, width);
        return value * T((signs[to] - signs[from] == to - from) - (signs[to] - signs[from] == from - to));
      };
      Index i = max<Index>(first - width + 1, 0);
      for (; i < min(first, count); ++i) outputs[i] += term(i);
      if (const Index end = min(last - width + 1, count); i < end) {
        for (const T whole = term(i); i < end; ++i) outputs[i] += whole;
      }
      for (; i < min(last, count); ++i) outputs[i] += term(i);
    }
  }

  const Outputs<T>& box_;
  const PackedAxis axes_[3];
  const Index pitch_;

 public:
  Survey<T> survey;

 private:
  PlainPatch<T> patch_;
  T *const sums_, *const weights_;
  std::int32_t* const signs_;  // running sums of the signs of one row of weights
};

}  // namespace
}  // namespace fastconv
