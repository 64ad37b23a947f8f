// The guard for the row kernels: gathers a failing tile's outputs from passes and direct sums, and
// adds the terms of its infinities and outliers.
#pragma once

#include "kernels/guard/patch.hpp"
#include "kernels/guard/survey.hpp"
#include "kernels/io/sink.hpp"
#include "kernels/simd/tile.hpp"
#include "runtime/interrupt.hpp"

namespace fastconv {
namespace {

template <class Stored>
Array packed_array(Stored* data, DType dtype, const Index (&shape)[5]) {
  Array array = {};
  array.data = reinterpret_cast<char*>(data), array.dtype = dtype, array.rank = 5;
  Index stride = array.itemsize = sizeof(Stored);
  for (int a = 4; a >= 0; stride *= shape[a--]) array.shape[a] = shape[a], array.strides[a] = stride;
  return array;
}

template <class T>
class TileRepair {
  static constexpr Index L = kLanes<T>;
  static constexpr int kSites = 8;  // vectors that are summed directly at a time
  static constexpr Index kShortRun = 8;

  struct RunningSums {
    double weights;
    Index signs;
  };

 public:
  TileRepair(const Outputs<T>& box, Index filters, Arena& arena)
      : box_(box),
        axes_{axis(0), axis(1), axis(2)},
        pitch_(round_up(box.count[2], kLanes<Level>)),
        survey(axes_, arena),
        patch_(axes_, box.channels, arena),
        sums_(arena.take<T>(filters * rows() * pitch_)),
        weights_(arena.take<T>(patch_.taps)),
        running_(arena.take<RunningSums>(patch_.taps / box.windows[2].kernel * (box.windows[2].kernel + 1))) {
  }

  // Rows count through the box's planes.
  Index rows() const { return box_.count[0] * box_.count[1]; }
  Index input_count() const { return box_.channels * axes_[0].length * axes_[1].length * axes_[2].length; }
  Index taps() const { return patch_.taps; }
  T* sums(Index filter, Index row) const { return sums_ + (filter * rows() + row) * pitch_; }

  // Keeps those sums of a pass that it serves. They are multiplied by `root` twice.
  template <class U>
  void keep(Index filter, Index row, Index x, const U* __restrict values, Index count, Level pass,
            U root) const {
    const Level* __restrict remedy = survey.remedies(0, row) + x;
    T* __restrict target = sums(filter, row) + x;
    for (Index i = 0; i < count; ++i) {
      const T served = T(values[i] * root * root), other = target[i];
      target[i] = remedy[i] == pass ? served : other;
    }
  }

  void read_input(Level limit = 0) {
    patch_.read(box_);
    if (limit) patch_.take_out_above(limit, box_.channels);
  }

  // The level above which values are outliers: far from the rest, and in so few runs that their terms take
  // no longer than a pass or two. Outputs that hold one then err only as their own terms do. 0 if there is
  // none.
  Level outlier_limit(Level gap, double pass_cycles) {
    const Level limit = survey.below_gap(gap);
    if (!limit) return 0;
    read_input();
    return terms_are_quicker(limit, 2 * pass_cycles) ? limit : 0;
  }

  // Whether add_terms() takes under so many cycles for each filter.
  FC_NOINLINE bool terms_are_quicker(Level limit, double cycles) const {
    const Index width = box_.windows[2].kernel, lines = taps() / box_.channels / width;
    for_each_run(limit, [&](Index, Index, Index, Index first, Index last, T) {
      cycles -= lines * (20 + (last - first < kShortRun ? (last - first) * width / L
                                                        : 4 * width + (last - first) / L));
      return cycles > 0;
    });
    return cycles > 0;
  }

  FC_NOINLINE void sum_directly(Index filter, const Array& weight, Index index) const {
    read_filters(weight, index, 1, weights_);
    const T* sites[kSites];
    Index places[kSites], count = 0;
    for (Index row = 0; row < rows(); ++row) {
      const Level* remedy = survey.remedies(0, row);
      for (Index x = 0; x < box_.count[2]; ++x) {
        constexpr Index kStep = kLanes<Level>;
        while (x % kStep == 0 && x + kStep < pitch_ && !any_bits(load<Level>(remedy + x) == Level(kDirect)))
          x += kStep;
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

  // Starts the sums of the windows that hold an infinity. Returns whether that has settled them.
  FC_NOINLINE bool start_infinities(Index filter, const Array& weight, Index index) {
    read_filters(weight, index, 1, weights_);
    const T common = common_term(Levels<T>::kInfinite - 1);
    const Level* __restrict remedy = survey.remedies(0, 0);
    T* __restrict target = sums(filter, 0);
    for (Index i = 0, count = rows() * pitch_; i < count; ++i)
      target[i] = remedy[i] == kInfinity ? common : target[i];
    return common != 0;
  }

  // Marks the inputs that equal a value, in a packed array that it returns. Its data is null if none does.
  Array mark(T value, std::uint8_t* __restrict marks) const {
    const T* __restrict inputs = patch_.site(0, 0, 0);
    std::uint8_t any = 0;
    for (Index i = 0, count = input_count(); i < count; ++i) any |= marks[i] = inputs[i] == value;
    return packed_array(any ? marks : nullptr, DType::u8,
                        {1, box_.channels, axes_[0].length, axes_[1].length, axes_[2].length});
  }

  // Adds the terms of the values above a level, NaNs aside. A run of one value costs little more than its
  // ends.
  FC_NOINLINE void add_terms(Index filter, const Array& weight, Index index, Level limit) {
    read_filters(weight, index, 1, weights_);
    const Index depth = box_.windows[0].kernel, height = box_.windows[1].kernel,
                width = box_.windows[2].kernel;
    RunningSums* running = running_;
    for (const T *tap = weights_, *end = tap + taps(); tap < end; ++running) {
      *running = {};
      for (Index i = 0; i < width; ++i, ++tap, ++running)
        running[1] = {running->weights + *tap, running->signs + (*tap > 0) - (*tap < 0)};
    }
    for (T* row = weights_; row < weights_ + taps(); row += width) {
      for (Index i = 0; i < width / 2; ++i) row[i] = std::exchange(row[width - 1 - i], row[i]);
    }
    for_each_run(limit, [&](Index channel, Index z, Index y, Index first, Index last, T value) {
      for (Index dz = max<Index>(z - box_.count[0] + 1, 0); dz <= min(z, depth - 1); ++dz) {
        for (Index dy = max<Index>(y - box_.count[1] + 1, 0); dy <= min(y, height - 1); ++dy) {
          add_run((channel * depth + dz) * height + dy, first, last, value,
                  sums(filter, (z - dz) * box_.count[1] + y - dy));
        }
      }
      return true;
    });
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

  // The infinity that every term of an infinite value equals, or zero if their signs may differ.
  T common_term(Level limit) const {
    Index signs = 0;
    for (Index i = 0; i < taps(); ++i) signs += (weights_[i] > 0) - (weights_[i] < 0);
    if (max(signs, -signs) < taps()) return 0;
    T total = 0;
    for_each_run(limit, [&](Index, Index, Index, Index, Index, T value) {
      total += value;
      return total == total;
    });
    return total == total ? total * T(signs) : 0;
  }

  // Calls visit(channel, z, y, first, last, value) for each run of one value above a level, while it
  // returns true.
  template <class Visitor>
  void for_each_run(Level limit, Visitor visit) const {
    const Index length = axes_[2].length, height = axes_[1].length, depth = axes_[0].length;
    const T largest = __builtin_bit_cast(T, Levels<T>::largest(limit));
    for (Index line = 0; line < box_.channels * depth * height && !(line % 64 == 63 && abandoned()); ++line) {
      const T* inputs = patch_.site(0, line % (depth * height), 0, line / (depth * height));
      for (Index first = 0, last; first < length; first = last) {
        while (first + L < length && !any_bits(absolute(load<T>(inputs + first)) > largest)) first += L;
        const T value = inputs[first];
        last = first + 1;
        if (!(value > largest || value < -largest)) continue;
        while (last + L <= length && !any_bits(load<T>(inputs + last) != value)) last += L;
        while (last < length && inputs[last] == value) ++last;
        if (!visit(line / (depth * height), line / height % depth, line % height, first, last, value)) return;
      }
    }
  }

  // `value` fills inputs [first, last) of a row, which output i sees through taps first - i to last - i.
  void add_run(Index line, Index first, Index last, T value, T* __restrict outputs) const {
    const Index width = box_.windows[2].kernel, count = box_.count[2];
    if (last - first < kShortRun) {
      for (Index at = first; at < last; ++at) {
        Index i = max<Index>(at - width + 1, 0);
        const T* reversed = weights_ + (line + 1) * width - 1 - at + i;
        const Index end = min(at + 1, count);
        for (; i + L < end; i += L, reversed += L)
          store(outputs + i, load<T>(outputs + i) + value * load<T>(reversed));
        store_first(outputs + i,
                    load_first<T>(outputs + i, end - i) + value * load_first<T>(reversed, end - i), end - i);
      }
      return;
    }
    const RunningSums* running = running_ + line * (width + 1);
    const auto terms = [=, finite = value - value == 0](Index i) FC_LAMBDA_INLINE {
      const Index from = max<Index>(first - i, 0), to = min(last - i, width),
                  signs = running[to].signs - running[from].signs;
      if (finite) return T(value * (running[to].weights - running[from].weights));
      return value * T((signs == to - from) - (signs == from - to));  // NaN, unless the weights have one sign
    };
    Index i = max<Index>(first - width + 1, 0);
    if (value - value != 0 && max(running[width].signs, -running[width].signs) == width) {
      for (const T each = value * T(running[width].signs); i < min(last, count); ++i) outputs[i] += each;
      return;
    }
    for (; i < min(first, count); ++i) outputs[i] += terms(i);
    if (const Index end = min(last - width + 1, count); i < end) {
      for (const T whole = terms(i); i < end; ++i) outputs[i] += whole;
    }
    for (; i < min(last, count); ++i) outputs[i] += terms(i);
  }

  const Outputs<T>& box_;
  const PackedAxis axes_[3];
  const Index pitch_;

 public:
  Survey<T> survey;

 private:
  PlainPatch<T> patch_;
  T *const sums_, *const weights_;
  RunningSums* const running_;  // along each row of weights
};

}  // namespace
}  // namespace fastconv
