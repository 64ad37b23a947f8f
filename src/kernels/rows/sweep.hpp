// Runs a program over a packed block, one register tile at a time.
#pragma once

#include "kernels/rows/program.hpp"

namespace fastconv {
namespace {

// One vector of outputs in each column of the tile. A tile takes any kTileVectors slots, so it stays full
// however narrow the image is.
struct Slot {
  Index packed, target;         // in elements and in bytes
  std::int32_t lanes, columns;  // how many of each lie inside the result
};

template <class T>
using Sums = Vec<T>[kTileVectors][kMaxColumns];

// Memory to prefetch a little of with each tile, so that it arrives while the arithmetic runs.
struct Stream {
  const char* next;
  Index lines_per_tile;

  FC_INLINE void prefetch() {
    for (Index i = 0; i < lines_per_tile; ++i, next += 64) __builtin_prefetch(next, 0, 2);
  }
};

template <class T>
struct Sweep {
  const Program<T>& program;
  const Segment* segments;
  const Index* offsets;
  const T *weights, *packed;
  const Slot* slots;
  Index slot_count;
  Sums<T>* spare;  // room for two
  Activation activation;
  double activation_parameter;
  int columns;
  char* targets[kMaxColumns];
  T bias[kMaxColumns];
  Stream next_input;
  Index target_ahead;  // bytes to results that are worth prefetching, or zero
  bool narrows;        // whether float64 sums are stored as float32
  Inside data;         // if not empty, the packed block holds only zeros outside it, and the offsets ascend
  // Unless null, each tile's sums of the terms before these, and where they go until later terms are added.
  Sums<T>*earlier, *unfinished;
};

template <class Body>
FC_INLINE void for_each_sum(Body body) {
  FC_UNROLL
  for (int r = 0; r < kTileVectors; ++r) {
    FC_UNROLL
    for (int c = 0; c < kMaxColumns; ++c) body(r, c);
  }
}

FC_INLINE Vec<float> narrow(Vec<double> values) {
  typedef float Half __attribute__((vector_size(kVectorBytes / 2)));
  return resized<Vec<float>>(__builtin_convertvector(values, Half));
}

template <bool MayNarrow, class V>
FC_INLINE void store_sums(char* target, V sums, Index lanes, bool narrows, Index ahead) {
  if (ahead) __builtin_prefetch(target + ahead, 0, 2);  // the processor does not follow masked stores
  if constexpr (MayNarrow) {
    if (narrows) return store_first(target, narrow(sums), lanes);
  }
  store_first(target, sums, lanes);
}

// Where a tile is in its program.
template <class T>
struct Cursor {
  const Segment* segment;
  const Index* offsets;
  const T* weights;

  FC_INLINE void advance() { offsets += segment->count, weights += segment->count * kMaxColumns, ++segment; }
};

// Tries each range of columns in the order that a window meets them. The branches are predicted, where the
// jump of a switch would cost a short segment as much as its arithmetic.
template <bool Fused, int First = 0, int Last = 1, class T>
FC_INLINE void add_products(Sums<T>& sums, const T* const (&data)[kTileVectors], Cursor<T>& at) {
  if (at.segment->kind == Segment::columns(First, Last)) {
    if (at.segment->count <= 0) __builtin_unreachable();
    accumulate<Operand::vector, Operand::scalar, kTileVectors, kMaxColumns, First, Last, Fused>(
        sums, data, at.offsets, at.segment->count, at.weights);
    at.advance();
  }
  if constexpr (Last < kMaxColumns) {
    add_products<Fused, First, Last + 1>(sums, data, at);
  } else if constexpr (First + 1 < kMaxColumns) {
    add_products<Fused, First + 1, First + 2>(sums, data, at);
  }
}

template <class T>
FC_INLINE void add_mirrored(Sums<T>& sums, const T* const (&data)[kTileVectors], Index mirror,
                            Cursor<T>& at) {
  const T sign = at.segment->kind == Segment::kMirroredSums ? 1 : -1;
  for (Index k = 0; k < at.segment->count; ++k) {
    FC_UNROLL
    for (int r = 0; r < kTileVectors; ++r) {
      const Vec<T> pair = load<T>(data[r] + at.offsets[k]) + sign * load<T>(data[r] + mirror - at.offsets[k]);
      sums[r][0] += in_register(pair * at.weights[k * kMaxColumns]);
    }
  }
  at.advance();
}

// Holds the finished chunks of a long sum.
template <class T>
class Chunks {
 public:
  explicit Chunks(Sums<T>* room) : bundle_(room[0]), total_(room[1]) {}

  FC_INLINE void put_aside(Sums<T>& sums) {
    if (count_ % kChunksInBundle)
      for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] += bundle_[r][c]; });
    for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { bundle_[r][c] = sums[r][c], sums[r][c] = Vec<T>{}; });
    if (++count_ % kChunksInBundle) return;
    for_each_sum([&](int r, int c) FC_LAMBDA_INLINE {
      total_[r][c] = count_ == kChunksInBundle ? bundle_[r][c] : total_[r][c] + bundle_[r][c];
    });
  }

  FC_INLINE void add_to(Sums<T>& sums) const {
    if (count_ % kChunksInBundle)
      for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] += bundle_[r][c]; });
    if (count_ >= kChunksInBundle)
      for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] += total_[r][c]; });
  }

 private:
  std::size_t count_ = 0;
  Sums<T>&bundle_, &total_;
};

template <class T, bool Fused>
FC_NOINLINE void run_sweep(const Sweep<T>& sweep) {
  const Program<T>& program = sweep.program;
  Stream next_input = sweep.next_input;
  const bool narrows = sweep.narrows;
  const Index ahead = sweep.target_ahead;
  const bool skips = sweep.data.count() > 0;
  for (const Slot *slots = sweep.slots, *end = slots + sweep.slot_count; slots < end; slots += kTileVectors) {
    next_input.prefetch();
    const T* data[kTileVectors];
    FC_UNROLL
    for (int r = 0; r < kTileVectors; ++r) data[r] = sweep.packed + slots[r].packed;
    Sums<T> sums;
    for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] = Vec<T>{}; });
    const Index first_offset =
        sweep.data.first - kLanes<T> - slots[min<Index>(kTileVectors, end - slots) - 1].packed;
    const Index last_offset = sweep.data.last - slots[0].packed;
    Chunks<T> chunks(sweep.spare);
    for (Cursor<T> at = {sweep.segments, sweep.offsets, sweep.weights};;) {
      if (Fused && skips && at.segment->kind >= 0 &&
          (at.offsets[0] >= last_offset || at.offsets[at.segment->count - 1] < first_offset)) {
        at.advance();
      } else {
        add_products<Fused>(sums, data, at);
      }
      if (at.segment->kind == Segment::kEnd) break;
      if (at.segment->kind >= 0) continue;
      if constexpr (!Fused) {
        add_mirrored(sums, data, program.mirror, at);
      } else if constexpr (std::is_floating_point_v<T>) {
        chunks.put_aside(sums);
        ++at.segment;
      }
    }
    if constexpr (Fused && std::is_floating_point_v<T>) {
      chunks.add_to(sums);
      const Index tile = (slots - sweep.slots) / kTileVectors;
      const auto for_each_column = [&](auto body) FC_LAMBDA_INLINE {
        FC_UNROLL
        for (int c = 0; c < kMaxColumns; ++c) {
          FC_UNROLL
          for (int r = 0; r < kTileVectors; ++r)
            if (c < sweep.columns) body(r, c);
        }
      };
      if (sweep.earlier)
        for_each_column([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] += sweep.earlier[tile][r][c]; });
      if (sweep.unfinished) {
        for_each_column([&](int r, int c) FC_LAMBDA_INLINE { sweep.unfinished[tile][r][c] = sums[r][c]; });
        continue;
      }
      for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] += sweep.bias[c]; });
      if (sweep.activation == kActivation<Relu>) {
        for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] = Relu::apply(sums[r][c], Vec<T>{}); });
      } else if (sweep.activation != kActivation<Identity>) {
        Vec<T> spilled[kMaxColumns * kTileVectors];
        for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { spilled[c * kTileVectors + r] = sums[r][c]; });
        Epilogue<T>(sweep.activation, sweep.activation_parameter)
            .in_place({spilled, 1, 0}, sweep.columns * kTileVectors);
        for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] = spilled[c * kTileVectors + r]; });
      }
    }
    char* targets[kMaxColumns];
    FC_UNROLL
    for (int c = 0; c < kMaxColumns; ++c) targets[c] = sweep.targets[c];
    FC_UNROLL
    for (int r = 0; r < kTileVectors; ++r) {
      const Slot slot = slots[r];
      const int columns = min(slot.columns, sweep.columns);
      FC_UNROLL
      for (int c = 0; c < kMaxColumns; ++c) {
        if (c < columns) store_sums<!Fused>(targets[c] + slot.target, sums[r][c], slot.lanes, narrows, ahead);
      }
    }
  }
}

}  // namespace
}  // namespace fastconv
