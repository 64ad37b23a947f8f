// Reductions along one line with a stride, where values must change lane. All of them may read and write up
// to kOverrun bytes past the ends of their lines.
#pragma once

#include "kernels/pool/loaders.hpp"

namespace fastconv {
namespace {

constexpr Index kOverrun = 3 * kVectorBytes;
constexpr Index kRunAhead = 4096;  // runs may be read straight from the input

// `count` windows over pixels of `channels` elements; kernel, stride and dilation are in pixels.
struct Windows {
  Index count, kernel, stride, dilation, channels;
};

using AlongFunction = void (*)(const char* source, char* target, const Windows&);

// Stride 2, one channel.
template <class Op, int Kernel>
void reduce_pairs(const char* source, char* target, const Windows& windows) {
  using T = typename Op::T;
  for (Index left = windows.count; left > 0; left -= kLanes<T>) {
    Vec<T> total = combine_neighbours<Op>(load<T>(source), load<T>(source + kVectorBytes));
    if constexpr (Kernel == 3) {
      const char* next = source + 2 * sizeof(T);
      total = Op::combine(total, shuffle<EvenLanes>(load<T>(next), load<T>(next + kVectorBytes)));
    }
    store(target, total);
    source += 2 * kVectorBytes;
    target += kVectorBytes;
  }
}

// A few taps, and pixels that fit in a vector: reduces at every position and keeps the lanes that are wanted.
template <class Op>
void reduce_and_pick(const char* source, char* target, const Windows& given) {
  using T = typename Op::T;
  const auto [count, kernel, stride, dilation, channels] = given;
  const Index at_once = (kLanes<T> - channels) / (stride * channels) + 1, pixel = channels * sizeof(T);
  const auto wanted = Permutation<T>::of_pixels(at_once, stride, channels);
  for (Index left = count; left > 0; left -= at_once) {
    Vec<T> total = load<T>(source);
    for (Index t = 1; t < kernel; ++t) total = Op::combine(total, load<T>(source + t * dilation * pixel));
    store(target, wanted(total));
    source += at_once * stride * pixel;
    target += at_once * pixel;
  }
}

template <class T>
FC_INLINE Vec<T> load_run(const void* source) {
  __builtin_prefetch(static_cast<const char*>(source) + kRunAhead);
  return load<T>(source);
}

// Reduces whole vectors to one, by halves so that a sum does not drift.
template <class Op>
Vec<typename Op::T> reduce_vectors(const char* source, Index count) {
  using T = typename Op::T;
  if (count > 64) {
    const Vec<T> first = reduce_vectors<Op>(source, count / 2);
    const Vec<T> second = reduce_vectors<Op>(source + count / 2 * kVectorBytes, count - count / 2);
    return Op::combine(first, in_register(second));  // Clang 19 and later crash if they make this a loop
  }
  Vec<T> totals[4] = {Op::identity(), Op::identity(), Op::identity(), Op::identity()};
  for (; count >= 4; count -= 4) {
    FC_UNROLL
    for (int i = 0; i < 4; ++i, source += kVectorBytes)
      totals[i] = Op::combine(totals[i], load_run<T>(source));
  }
  for (; count > 0; --count, source += kVectorBytes) totals[0] = Op::combine(totals[0], load<T>(source));
  return Op::combine(Op::combine(totals[0], totals[1]), Op::combine(totals[2], totals[3]));
}

// Long windows of one channel: each becomes one vector, and a tree of shuffles turns as many of those as
// there are lanes into one vector of results.
template <class Op>
void reduce_runs(const char* source, char* target, const Windows& windows) {
  using T = typename Op::T;
  constexpr int L = kLanes<T>;
  const Index whole = (windows.kernel - 1) / L, step = windows.stride * sizeof(T);
  const auto in_last = lane_numbers<Bits<T>>() < Bits<T>(windows.kernel - whole * L);
  Vec<T> totals[L] = {};
  for (Index left = windows.count; left > 0; left -= L, target += kVectorBytes) {
    const auto reduce = [&](Index vectors) FC_LAMBDA_INLINE {
      for (Index i = 0, count = min<Index>(left, L); i < count; ++i, source += step) {
        Vec<T> total = in_last ? load_run<T>(source + vectors * kVectorBytes) : Op::identity();
        if (vectors > 12) {
          total = Op::combine(reduce_vectors<Op>(source, vectors), total);
        } else {
          for (Index v = vectors - 1; v >= 0; --v)
            total = Op::combine(load_run<T>(source + v * kVectorBytes), total);
        }
        totals[i] = total;
      }
    };
    whole == 3 && std::is_floating_point_v<T> ? reduce(3) : reduce(whole);  // 7x7 maps end most networks
    Vec<T> tree[2 * L - 1];
    FC_UNROLL
    for (int i = 0; i < L; ++i) tree[i] = totals[i];
    FC_UNROLL
    for (int i = 0; i < L - 1; ++i) tree[L + i] = combine_neighbours<Op>(tree[2 * i], tree[2 * i + 1]);
    store(target, tree[2 * L - 2]);
  }
}

}  // namespace
}  // namespace fastconv
