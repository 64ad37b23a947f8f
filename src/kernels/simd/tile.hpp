// The register tile, where nearly all multiplications happen, and the matrix product built on it.
#pragma once

#include "kernels/simd/vec.hpp"

namespace fastconv {
namespace {

enum class Operand { scalar, vector };

template <Operand Kind, bool Shared, class T>
FC_INLINE Vec<T> fetch(const T* address) {
  if constexpr (Kind == Operand::vector) return Shared ? in_register(load<T>(address)) : load<T>(address);
  return broadcast(*address);
}

// Memory for a tile to fetch into L2 while it multiplies: one line for each step, `stride` bytes apart.
struct Prefetch {
  const char* line;
  Index stride;
  FC_INLINE void operator()() { __builtin_prefetch(line, 0, 2), line += stride; }
};
struct NoPrefetch {
  FC_INLINE void operator()() {}
};

// sums[r][c] += data[r][offsets[k]] * weights[k][c], over `depth` values of k and columns [First, Last).
// Each operand is a vector or a scalar to broadcast. Returns the weights that follow.
// Unless Fused, each product is rounded before it is added.
template <Operand Data, Operand Weight, int Rows, int Columns, int First = 0, int Last = Columns,
          bool Fused = true, class T, class Fetch = NoPrefetch>
FC_INLINE const T* accumulate(Vec<T> (&sums)[Rows][Columns], const T* const (&data)[Rows],
                              const Index* offsets, Index depth, const T* weights, Fetch prefetch = {}) {
  constexpr int kWeightStep = Weight == Operand::vector ? kLanes<T> : 1;
  for (Index k = 0; k < depth; ++k, weights += Columns * kWeightStep) {
    const Index offset = offsets[k];
    prefetch();
    Vec<T> w[Columns];
    FC_UNROLL
    for (int c = First; c < Last; ++c) w[c] = fetch<Weight, (Rows > 1)>(weights + c * kWeightStep);
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec<T> x = fetch<Data, (Last - First > 1)>(data[r] + offset);
      FC_UNROLL
      for (int c = First; c < Last; ++c) sums[r][c] += Fused ? x * w[c] : in_register(x * w[c]);
    }
  }
  return weights;
}

// A float sum of n equal terms can drift by n / 4 units in the last place, and the accuracy contract
// allows about 60. So sums run in registers for one chunk, and chunks are added in bundles.
constexpr Index kChunk = 128, kChunksInBundle = 32;

// The most columns that a tile takes, and the rows that then fill the registers.
constexpr int kMaxColumns = kRegisters / 8;
constexpr int rows_for(int columns) { return columns <= kMaxColumns / 2 ? 8 : 6; }

}  // namespace
}  // namespace fastconv
