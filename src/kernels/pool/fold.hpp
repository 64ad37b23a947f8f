// Reductions across lines, with the lanes along them: no value changes lane.
#pragma once

#include "kernels/pool/loaders.hpp"

namespace fastconv {
namespace {

constexpr int kMaxTaps = 64;  // a longer chain of additions would drift

// Each line of the target becomes the reduction of the lines at the taps' offsets from the source's.
// Nothing outside the lines is touched.
struct Fold {
  Grid source, target;
  Extent extent;
  const Tap* taps;
  Index tap_count;
  Adjustment adjustment;
  ReadAhead ahead;
};

using FoldFunction = void (*)(const Fold&);

template <class Op, class Loader, int Vectors, class Load, class Finish>
FC_INLINE void fold_vectors(const Fold& fold, const char* source, char* target, const Index (&at)[Vectors],
                            Load load_lanes, Index lanes, Finish& finish) {
  using T = typename Op::T;
  constexpr Index kSize = sizeof(typename Loader::Stored);
  const auto tap = [&](int t, int i) FC_LAMBDA_INLINE {
    if (fold.ahead.distance && i * kLanes<T> * kSize % 64 == 0) {
      __builtin_prefetch(source + fold.ahead.distance + at[i] * kSize * fold.ahead.rate + fold.taps[t].ahead);
    }
    return Loader::adjust(load_lanes(source + at[i] * kSize + fold.taps[t].offset), fold.adjustment);
  };
  Vec<T> total[Vectors];
  FC_UNROLL
  for (int i = 0; i < Vectors; ++i) total[i] = tap(0, i);
  for (int t = 1; t < fold.tap_count; ++t) {
    FC_UNROLL
    for (int i = 0; i < Vectors; ++i) total[i] = Op::combine(total[i], tap(t, i));
  }
  if constexpr (Vectors == 1) return store_first(target, finish(total[0], 0), lanes);
  FC_UNROLL
  for (int i = 0; i < Vectors; ++i) store(target + at[i] * sizeof(T), finish(total[i], at[i]));
}

template <class Body>
FC_INLINE void for_each_line(const Fold& fold, Body body) {
  for (Index p = 0; p < fold.extent.planes; ++p) {
    const char* source = fold.source.line(p, 0);
    char* target = fold.target.line(p, 0);
    for (Index r = 0; r < fold.extent.rows; ++r, source += fold.source.row, target += fold.target.row) {
      body(source, target);
    }
  }
}

// Stores finish(total, x) for the vector at element x of a line.
template <class Op, class Loader, class Finish>
FC_INLINE void fold_lines_through(const Fold& given, Finish& finish) {
  using T = typename Op::T;
  using Stored = typename Loader::Stored;
  constexpr Index L = kLanes<T>;
  const Fold fold = given;  // a copy, which stores cannot alias
  const Index width = fold.extent.width;
  if (width <= L) {
    const auto first = [&](const char* at)
                           FC_LAMBDA_INLINE { return load_first_widened<T, Stored>(at, width); };
    return for_each_line(fold, [&](const char* source, char* target) FC_LAMBDA_INLINE {
      fold_vectors<Op, Loader>(fold, source, target, {0}, first, width, finish);
    });
  }
  const auto whole = [](const char* at) FC_LAMBDA_INLINE { return load_widened<T, Stored>(at); };
  for_each_line(fold, [&](const char* source, char* target) FC_LAMBDA_INLINE {
    // The last vector steps back to end with the line, and so needs no mask.
    const Index last = width - L;
    Index x = 0;
    if (width >= 16 * L) {  // a long line repays a step that lets its loads start on cache lines
      x = -reinterpret_cast<std::uintptr_t>(source) % (L * sizeof(Stored)) / sizeof(Stored);
      fold_vectors<Op, Loader>(fold, source, target, {0, x}, whole, L, finish);
      x += L;
    }
    for (; x + 4 * L <= width; x += 4 * L) {
      fold_vectors<Op, Loader>(fold, source, target, {x, x + L, x + 2 * L, x + 3 * L}, whole, L, finish);
    }
    if (x + 2 * L < width) {
      fold_vectors<Op, Loader>(fold, source, target, {x, x + L, min(x + 2 * L, last), last}, whole, L,
                               finish);
    } else if (x < width) {
      fold_vectors<Op, Loader>(fold, source, target, {min(x, last), last}, whole, L, finish);
    }
  });
}

template <class Op, class Loader>
void fold_lines(const Fold& fold) {
  const auto unchanged = [](Vec<typename Op::T> total, Index) FC_LAMBDA_INLINE { return total; };
  fold_lines_through<Op, Loader>(fold, unchanged);
}

template <class Op>
void clear_lines(const Grid& grid, const Extent& extent) {
  for (Index p = 0; p < extent.planes; ++p) {
    for (Index r = 0; r < extent.rows; ++r) {
      fill_run(reinterpret_cast<typename Op::T*>(grid.line(p, r)), extent.width, Op::identity()[0]);
    }
  }
}

// For input that no loader reads directly: converts stretches of each line first, and folds those.
template <class T>
void fold_converted(const Fold& fold, RunReader<T> read, Index step, FoldFunction fold_native) {
  constexpr Index kRoom = 16384 / sizeof(T);
  alignas(64) T converted[kRoom];
  const Index stretch = kRoom / fold.tap_count / kLanes<T> * kLanes<T>;
  Tap taps[kMaxTaps];
  for (int t = 0; t < fold.tap_count; ++t) taps[t].offset = t * stretch * sizeof(T);
  Fold part{
      {reinterpret_cast<char*>(converted), 0, 0}, {}, {1, 1, 0}, taps, fold.tap_count, fold.adjustment, {}};
  for_each_line(fold, [&](const char* source, char* target) {
    for (Index x = 0; x < fold.extent.width; x += stretch) {
      part.extent.width = min(stretch, fold.extent.width - x);
      part.target.data = target + x * sizeof(T);
      for (int t = 0; t < fold.tap_count; ++t) {
        read(source + fold.taps[t].offset + x * step, step, part.extent.width, converted + t * stretch);
      }
      fold_native(part);
    }
  });
}

// The method of van Herk, Gil and Werman, for windows that all hold a common part: three operations an
// output, whatever their length. Row r of `heads` is what window r holds before window r + 1 starts, and its
// last row is the common part. Row r of `tails` is what window r holds past the end of window r - 1. The
// results replace the heads.
template <class Op>
void join_heads_and_tails(const Grid& heads, const Grid& tails, const Extent& extent) {
  using T = typename Op::T;
  const Index rows = extent.rows, step = heads.row, tail_step = tails.row;
  const auto join = [&](char* head, const char* tail, auto load_lanes, auto store_lanes) FC_LAMBDA_INLINE {
    Vec<T> total = load_lanes(head + (rows - 1) * step);
    for (Index r = rows - 2; r >= 0; --r) {
      total = Op::combine(load_lanes(head + r * step), total);
      store_lanes(head + r * step, total);
    }
    total = Op::identity();
    for (Index r = 1; r < rows; ++r) {
      total = Op::combine(total, load_lanes(tail + r * tail_step));
      store_lanes(head + r * step, Op::combine(load_lanes(head + r * step), total));
    }
  };
  const Index whole = extent.width / kLanes<T>, rest = extent.width % kLanes<T>;
  for (Index p = 0; p < extent.planes; ++p) {
    char *head = heads.line(p, 0), *tail = tails.line(p, 0);
    for (Index i = 0; i < whole; ++i, head += kVectorBytes, tail += kVectorBytes) {
      join(head, tail, [](const char* at) { return load<T>(at); }, [](char* at, Vec<T> v) { store(at, v); });
    }
    if (rest == 0) continue;
    join(
        head, tail, [&](const char* at) { return load_first<T>(at, rest); },
        [&](char* at, Vec<T> v) { store_first(at, v, rest); });
  }
}

// Lets `times` copies of a value take part in each of `count` results.
template <class Op>
void absorb(char* results, Index count, const char* value, double times) {
  using T = typename Op::T;
  const Vec<T> extra = broadcast(Op::repeated(read_element<T>(value), times));
  for (; count > 0; count -= kLanes<T>, results += kVectorBytes) {
    const Index lanes = min<Index>(count, kLanes<T>);
    store_first(results, Op::combine(load_first<T>(results, lanes), extra), lanes);
  }
}

}  // namespace
}  // namespace fastconv
