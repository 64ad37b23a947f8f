// The short way out for a channels-last result: residual, bias, ReLU or ReLU6 and the store, in one pass.
#pragma once

#include "kernels/layer/work.hpp"
#include "kernels/simd/tile.hpp"

namespace fastconv {
namespace {

// What turns a pixel's sums, for some columns, into its results.
template <class T>
struct PixelFinish {
  Vec<T> bias[kMaxColumns];
  T floor, ceiling;
  Index last_lanes;

  // The residual may be null.
  template <int Columns>
  FC_INLINE void operator()(const Vec<T> (&sums)[Columns], const char* residual, char* target) const {
    FC_UNROLL
    for (int c = 0; c < Columns; ++c) {
      const Index lanes = c + 1 < Columns ? kLanes<T> : last_lanes;
      const Vec<T> sum = residual ? sums[c] + load_first<T>(residual + c * kVectorBytes, lanes) : sums[c];
      store_first(target + c * kVectorBytes, min(broadcast(ceiling), max(broadcast(floor), sum + bias[c])),
                  lanes);
    }
  }
};

struct PixelRows {
  char* first;
  Index row_stride, stride;
};

template <class T>
struct PixelStore {
  PixelFinish<T> finish;
  Sums<T> sums;
  Index width, columns, column_step;
  PixelRows target, residual;  // the second may be null, with strides of zero
  Index ahead;                 // the next call will store so many bytes further on
};

template <int Columns, class T>
FC_NOINLINE void store_pixel_columns(const PixelStore<T>& job) {
  if constexpr (Columns > 1) {
    if (job.columns < Columns) return store_pixel_columns<Columns - 1>(job);
  }
  const PixelStore<T> own = job;  // a copy, which the stores cannot alias
  for (Index y = 0; y < own.sums.rows; ++y) {
    const Vec<T>* row = own.sums.values + y * own.sums.pitch;
    char* target = own.target.first + y * own.target.row_stride;
    const char* residual = own.residual.first + y * own.residual.row_stride;
    for (Index x = 0; x < own.width; ++x, target += own.target.stride, residual += own.residual.stride) {
      Vec<T> sums[Columns];
      FC_UNROLL
      for (int c = 0; c < Columns; ++c) {
        sums[c] = row[c * own.column_step + x];
        __builtin_prefetch(target + c * kVectorBytes + own.ahead, 0, 2);
        if (residual) __builtin_prefetch(residual + c * kVectorBytes + own.ahead, 0, 2);
      }
      own.finish(sums, residual, target);
    }
  }
}

}  // namespace
}  // namespace fastconv
