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

template <class T>
struct Sweep {
  const Program<T>& program;
  const T *weights, *packed;
  const Slot* slots;
  Index slot_count;
  Sums<T>* spare;  // room for two
  Activation activation;
  int columns;
  char* targets[kMaxColumns];
  T bias[kMaxColumns];
};

template <class Body>
FC_INLINE void for_each_sum(Body body) {
  FC_UNROLL
  for (int r = 0; r < kTileVectors; ++r) {
    FC_UNROLL
    for (int c = 0; c < kMaxColumns; ++c) body(r, c);
  }
}

template <bool Fused, class T>
FC_INLINE void add_products(Sums<T>& sums, const T* const (&data)[kTileVectors], const Index* offsets,
                            Index count, const T* weights, int first, int last) {
#define FC_COLUMNS(First, Last)                                                                    \
  case First * 4 + Last - 1:                                                                       \
    if constexpr (Last <= kMaxColumns) {                                                           \
      accumulate<Operand::vector, Operand::scalar, kTileVectors, kMaxColumns, First, Last, Fused>( \
          sums, data, offsets, count, weights);                                                    \
    }                                                                                              \
    break
  switch (first * 4 + last - 1) {
    FC_COLUMNS(0, 1);
    FC_COLUMNS(0, 2);
    FC_COLUMNS(0, 3);
    FC_COLUMNS(0, 4);
    FC_COLUMNS(1, 2);
    FC_COLUMNS(1, 3);
    FC_COLUMNS(1, 4);
    FC_COLUMNS(2, 3);
    FC_COLUMNS(2, 4);
    FC_COLUMNS(3, 4);
  }
#undef FC_COLUMNS
}

// Holds the finished chunks of a long sum.
template <class T>
class Chunks {
 public:
  explicit Chunks(Sums<T>* room) : sheaf_(room[0]), total_(room[1]) {}

  FC_INLINE void put_aside(Sums<T>& sums) {
    if (count_ % kSheaf) for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] += sheaf_[r][c]; });
    for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { sheaf_[r][c] = sums[r][c], sums[r][c] = Vec<T>{}; });
    if (++count_ % kSheaf) return;
    for_each_sum([&](int r, int c) FC_LAMBDA_INLINE {
      total_[r][c] = count_ == kSheaf ? sheaf_[r][c] : total_[r][c] + sheaf_[r][c];
    });
  }

  FC_INLINE void add_to(Sums<T>& sums) const {
    if (count_ % kSheaf) for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] += sheaf_[r][c]; });
    if (count_ >= kSheaf) for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] += total_[r][c]; });
  }

 private:
  std::size_t count_ = 0;
  Sums<T>&sheaf_, &total_;
};

template <class T, bool Fused>
FC_NOINLINE void run_sweep(const Sweep<T>& sweep) {
  const Program<T>& program = sweep.program;
  for (const Slot* slots = sweep.slots; slots < sweep.slots + sweep.slot_count; slots += kTileVectors) {
    const T* data[kTileVectors];
    FC_UNROLL
    for (int r = 0; r < kTileVectors; ++r) data[r] = sweep.packed + slots[r].packed;
    Sums<T> sums;
    for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] = Vec<T>{}; });
    Chunks<T> chunks(sweep.spare);
    const Index* offsets = program.offsets;
    const T* weights = sweep.weights;
    for (const Segment* s = program.segments; s < program.segments + program.segment_count; ++s) {
      if (s->kind == Segment::products) {
        add_products<Fused>(sums, data, offsets, s->count, weights, s->first,
                            min<int>(s->last, sweep.columns));
      } else if constexpr (!Fused) {
        const T sign = s->kind == Segment::mirrored_sums ? 1 : -1;
        for (Index k = 0; k < s->count; ++k) {
          FC_UNROLL
          for (int r = 0; r < kTileVectors; ++r) {
            const Vec<T> pair =
                load<T>(data[r] + offsets[k]) + sign * load<T>(data[r] + program.mirror - offsets[k]);
            sums[r][0] += unfused(pair * weights[k * kMaxColumns]);
          }
        }
      } else if constexpr (std::is_floating_point_v<T>) {
        chunks.put_aside(sums);
      }
      offsets += s->count, weights += s->count * kMaxColumns;
    }
    if constexpr (Fused && std::is_floating_point_v<T>) {
      chunks.add_to(sums);
      for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { sums[r][c] += sweep.bias[c]; });
      if (sweep.activation == Activation::relu) {
        for_each_sum([&](int r, int c)
                         FC_LAMBDA_INLINE { sums[r][c] = activate<Activation::relu>(sums[r][c]); });
      } else if (sweep.activation != Activation::none) {
        Vec<T> spilled[kMaxColumns * kTileVectors];
        for_each_sum([&](int r, int c) FC_LAMBDA_INLINE { spilled[c * kTileVectors + r] = sums[r][c]; });
        activate_run<T>(sweep.activation, spilled, sweep.columns * kTileVectors);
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
        if (c < columns) store_first(targets[c] + slot.target, sums[r][c], slot.lanes);
      }
    }
  }
}

}  // namespace
}  // namespace fastconv
