// The commonest short filters, with all their passes in one loop that reads the array where it lies.
#pragma once

#include "kernels/filter/separable.hpp"

namespace fastconv {

constexpr int kLongestFusedMean = 33;

inline bool is_derivative(const SeparableFilter& filter) {
  return filter.passes[0].form == LineForm::antisymmetric;
}

// Whether the passes run along the last two or three axes, over dense rows of one type. Only a derivative may
// take them out of turn.
inline bool has_fusable_layout(const SeparableFilter& filter) {
  const Array &x = filter.x, &out = filter.out;
  const int count = filter.pass_count, last = x.rank - 1;
  if (count < 2 || count > 3 || x.data == out.data || x.dtype != out.dtype || x.swapped) return false;
  for (int p = 0; p < count; ++p) {
    const int axis = filter.passes[p].axis, first = x.rank - count;
    if (is_derivative(filter) ? axis < first : axis != first + p) return false;
  }
  return x.strides[last] == x.itemsize && out.strides[last] == x.itemsize &&
         x.shape[last] >= kLongestFusedMean;
}

// Whether filter_fused can run it. The passes must be means; or all [1, -2, 1], whose results are added; or
// [-1, 0, 1] and then [1, c, 1].
inline bool can_fuse(const SeparableFilter& filter) {
  if (!has_fusable_layout(filter)) return false;
  const DType type = filter.x.dtype;
  const double fill = filter.fill, most = type == DType::u8 ? 0xff : type == DType::u16 ? 0xffff : 0x1p127;
  const bool is_float = type == DType::f32 || type == DType::f64;
  if (!(fill <= most && fill >= (is_float ? -most : 0)) ||
      fill != (is_float ? double(float(fill)) : int(fill)))
    return false;
  if (is_derivative(filter))  // the fill value of its second pass is not one of the input
    return is_float && filter.pass_count == 2 && filter.passes[1].boundary != Boundary::constant &&
           filter.passes[0].boundary != Boundary::constant;
  if (filter.passes[0].form != LineForm::mean) return is_float;
  for (int p = 0; p < filter.pass_count; ++p) {
    if (filter.passes[p].size < 3 || filter.passes[p].size > kLongestFusedMean) return false;
  }
  // A row that wraps cannot be cut into strips.
  const LinePass& across = filter.passes[filter.pass_count - 1];
  return (type == DType::f32 || type == DType::u8 || type == DType::u16) && across.size % 2 &&
         (across.boundary != Boundary::wrap || filter.x.shape[across.axis] <= 2048);
}

FC_DECLARE_KERNEL(filter_fused, SeparableFilter)

}  // namespace fastconv
