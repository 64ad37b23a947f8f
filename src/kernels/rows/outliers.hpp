// The NaNs, infinities and outliers of one tile. They go through the transform as zeros, and their terms are
// added to the outputs afterwards. A region of one such value costs far less than its terms.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/io/sink.hpp"
#include "kernels/math/guard.hpp"

namespace fastconv {
namespace {

// One filter's weights for one channel, each row reversed, with its running sums.
template <class T>
struct Taps {
  void allocate(Arena& arena, Index rows, Index width) {
    weights = arena.take<T>(rows * width);
    sums = arena.take<double>(rows * (width + 1));
    signs = arena.take<std::int32_t>(rows * (width + 1));
  }

  void read(const Array& weight, Index filter, Index channel) {
    const Index height = weight.shape[3], width = weight.shape[4];
    for (Index row = 0; row < weight.shape[2] * height; ++row) {
      T* w = weights + row * width;
      run_reader<T>(weight)(address_of(weight, filter, channel, row / height, row % height, width - 1),
                            -weight.strides[4], width, w);
      const Index at = row * (width + 1);
      sums[at] = 0, signs[at] = 0;
      for (Index i = 0; i < width; ++i) {
        sums[at + i + 1] = sums[at + i] + w[i];
        signs[at + i + 1] = signs[at + i] + (w[i] > 0) - (w[i] < 0);
      }
    }
  }

  T* weights;
  double* sums;
  std::int32_t* signs;
};

template <class T>
class Outliers {
 public:
  // Both shapes are (depth, height, width).
  void allocate(Arena& arena, const Index* tile, const Index* kernel) {
    tile_ = tile, kernel_ = kernel, size_ = tile[0] * tile[1] * tile[2];
    values = arena.take<T>(size_);
    sees_nan_ = arena.take<std::uint8_t>(size_ + kVectorBytes);
    marks_ = arena.take<std::uint64_t>(size_ / 64 + 1);
    changes_ = arena.take<std::uint64_t>(size_ / 64 + 1);
  }

  // Looks through `values`, and returns whether any stand out.
  bool find() {
    limit_ = plainly_has_no_gap() ? Guard<T>::magnitude(T(__builtin_inf())) - 1
                                  : Guard<T>::outlier_limit(values, size_, 1);
    has_nans_ = needs_taps = false;
    for (Index first = 0; first < size_; first += 64) mark(first, min<Index>(64, size_ - first));
    if (has_nans_) spread_nans();
    return has_nans_ || needs_taps;
  }

  void replace_with_zeros(T* line, Index count) const {
    const auto limit = limit_;
    for (Index i = 0; i < count; ++i) line[i] = Guard<T>::magnitude(line[i]) > limit ? 0 : line[i];
  }

  // Adds their terms to the `count` outputs from (z, y, x) on.
  void add_terms(const Taps<T>& taps, Index z, Index y, Index x, Index count, T* outputs) const {
    if (has_nans_) {
      const std::uint8_t* sees_nan = sees_nan_ + (z * tile_[1] + y) * tile_[2] + x;
      for (Index i = 0; i < count; ++i) outputs[i] = sees_nan[i] ? T(__builtin_nan("")) : outputs[i];
    }
    if (!needs_taps) return;
    for (Index dz = 0; dz < min(kernel_[0], tile_[0] - z); ++dz) {
      for (Index dy = 0; dy < min(kernel_[1], tile_[1] - y); ++dy) {
        const Index start = ((z + dz) * tile_[1] + y + dy) * tile_[2] + x;
        const Index end = start + min(count + kernel_[2] - 1, tile_[2] - x);
        for (Index first = next_bit(marks_, start, end), last; first < end;
             first = next_bit(marks_, last, end)) {
          last = min(end, next_bit(changes_, first + 1, end));
          add_run(taps, dz * kernel_[1] + dy, values[first], first - start, last - start, count, outputs);
        }
      }
    }
  }

  T* values;        // the tile
  bool needs_taps;  // whether there is anything but NaNs

 private:
  // The guard's histogram takes longer than the transform. Most tiles that come here have only NaNs, or a
  // value near zero beside the padding, and a vectorised look at their top binary orders shows as much.
  bool plainly_has_no_gap() const {
    using G = Guard<T>;
    const auto order = [&](Index i) {
      const std::int32_t exponent = G::magnitude(values[i]) >> G::kMantissa;
      return exponent > 2 * G::kBias ? 0 : exponent;
    };
    std::int32_t top = 0;
    for (Index i = 0; i < size_; ++i) top = max(top, order(i));
    std::uint32_t present = 0,
                  near_top = 0;  // bit d stands for d orders below the top; the last for the rest
    for (Index i = 0; i < size_; ++i) {
      const std::uint32_t counts = order(i) != 0, depth = min(top - order(i), 31);
      present |= counts << depth, near_top += counts & (depth < 31);
    }
    for (std::uint32_t rest = present; rest > 1; rest >>= 1) {
      if ((rest & ((1u << G::kGap) - 2)) == 0) return false;
    }
    const bool few = near_top <= size_ / 8;
    return top >= G::kHuge ? top < G::kUnsafe && !few && present != 1 : !(few && present >> 31);
  }

  void mark(Index first, Index count) {
    const T* __restrict chunk = values + first;
    std::uint8_t* __restrict sees_nan = sees_nan_ + first;
    const auto limit = limit_;
    int nans = 0, wild = 0;
    for (Index i = 0; i < count; ++i) {
      sees_nan[i] = chunk[i] != chunk[i];
      nans += chunk[i] != chunk[i], wild += Guard<T>::magnitude(chunk[i]) > limit;
    }
    std::uint64_t bits = 0, repeats = 0;
    for (Index i = 0; i < count && wild > nans; ++i) {
      bits |= std::uint64_t(Guard<T>::magnitude(chunk[i]) > limit && !sees_nan[i]) << i;
      repeats |= std::uint64_t(first + i > 0 && chunk[i] == chunk[i - 1]) << i;
    }
    marks_[first / 64] = bits, changes_[first / 64] = ~repeats;
    has_nans_ |= nans > 0, needs_taps |= bits != 0;
  }

  static Index next_bit(const std::uint64_t* words, Index from, Index end) {
    for (; from < end; from = (from | 63) + 1) {
      if (const std::uint64_t bits = words[from / 64] >> from % 64) return from + __builtin_ctzll(bits);
    }
    return end;
  }

  // Widens each mark to a window by doubling. What runs over the end of a row reaches only outputs that are
  // discarded, or comes from the zeros before the data.
  void spread_nans() {
    using Byte = std::uint8_t;
    store(sees_nan_ + size_, Vec<Byte>{});
    for (Index a = 2, pitch = 1; a >= 0; pitch *= tile_[a--]) {
      for (Index covered = 1; covered < kernel_[a]; covered *= 2) {
        const Index shift = min(covered, kernel_[a] - covered) * pitch;
        for (Byte *at = sees_nan_, *end = at + size_ - shift; at < end; at += kVectorBytes) {
          store(at, load<Byte>(at) | load<Byte>(at + shift));
        }
      }
    }
  }

  // `value` fills positions [first, last) of an input row. Output i sees position p through reversed tap
  // i - p + width - 1.
  void add_run(const Taps<T>& taps, Index row, T value, Index first, Index last, Index count,
               T* __restrict outputs) const {
    constexpr Index L = kLanes<T>;
    const Index width = kernel_[2], enters = first - width + 1, leaves = last - width + 1;
    if (last - first < 4) {
      for (Index start = enters; start < leaves; ++start) {
        for (Index i = max<Index>(0, start), end = min(count, start + width); i < end; i += L) {
          const Index lanes = min(L, end - i);
          const Vec<T> weights = load_first<T>(taps.weights + row * width + i - start, lanes);
          store_first(outputs + i, load_first<T>(outputs + i, lanes) + value * weights, lanes);
        }
      }
      return;
    }
    // add(i, from, to) adds the terms of taps [from, to). Each end either moves with i or stays, and a
    // loop for each case leaves nothing to clamp.
    const auto sweep = [&](auto add) FC_LAMBDA_INLINE {
      const auto clip = [&](Index i) { return max<Index>(0, min(i, count)); };
      Index i = clip(enters);
      for (const Index end = clip(min(first, leaves)); i < end; ++i) add(i, 0, i - enters + 1);
      for (const Index end = clip(first); i < end; ++i) add(i, i - leaves + 1, i - enters + 1);
      for (const Index end = clip(leaves); i < end; ++i) add(i, 0, width);
      for (const Index end = clip(last); i < end; ++i) add(i, i - leaves + 1, width);
    };
    const double* __restrict sums = taps.sums + row * (width + 1);
    const std::int32_t* __restrict signs = taps.signs + row * (width + 1);
    if (value - value == 0) {
      return sweep([&](Index i, Index from, Index to) { outputs[i] += T(value * (sums[to] - sums[from])); });
    }
    // Infinities add up to a NaN unless their weights have one sign.
    sweep([&](Index i, Index from, Index to) {
      const std::int32_t sign = signs[to] - signs[from], terms = to - from;
      outputs[i] += value * T((sign == terms) - (sign == -terms));
    });
  }

  const Index *tile_, *kernel_;
  Index size_;
  typename Guard<T>::Magnitude limit_;
  bool has_nans_;
  std::uint8_t* sees_nan_;  // for each output
  std::uint64_t* marks_;    // a bit for each value that stands out and is no NaN
  std::uint64_t* changes_;  // a bit wherever a run of one such value may end
};

}  // namespace
}  // namespace fastconv
