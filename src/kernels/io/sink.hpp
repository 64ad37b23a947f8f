// The way out of a kernel: writes runs of sums as any element type, at any stride.
#pragma once

#include "kernels/io/convert.hpp"

namespace fastconv {
namespace {

// Floats become integers as in scipy.ndimage: truncated, then wrapped.
template <class Stored, class T>
FC_INLINE Stored cast_sum(T value) {
  if constexpr (std::is_floating_point_v<Stored> || std::is_integral_v<T>) {
    return Stored(value);
  } else if constexpr (std::is_same_v<Stored, bool>) {
    return (value >= 1) | (value <= -1);
  } else if constexpr (std::is_same_v<Stored, std::uint64_t>) {
    return value < 0 ? Stored(std::int64_t(value)) : Stored(value);
  } else if constexpr (sizeof(Stored) == 8 || std::is_same_v<Stored, std::uint32_t>) {
    return Stored(std::int64_t(value));
  } else if constexpr (kCastsSaturate && sizeof(T) == 8) {
    // A vectorised cast would wrap, where the scalar one at the end of the same run does not.
    return Stored(std::int32_t(value < -0x1p31 ? -0x1p31 : value > 0x1p31 - 1 ? 0x1p31 - 1 : value));
  } else {
    return Stored(std::int32_t(value));
  }
}

template <class T>
using RunWriter = void (*)(const T* source, Index count, char* target, Index stride);

template <class T, class Stored>
void write_run(const T* __restrict source, Index count, char* __restrict target, Index stride) {
  const auto write = [&](Index step) FC_LAMBDA_INLINE {
    for (Index i = 0; i < count; ++i) {
      const Stored value = cast_sum<Stored>(source[i]);
      __builtin_memcpy(target + i * step, &value, sizeof value);
    }
  };
  if (stride != sizeof(Stored)) return write(stride);
  if constexpr (std::is_same_v<T, Stored>) return copy_run<T>(source, count, target);
  write(sizeof(Stored));
}

template <class T>
RunWriter<T> run_writer(const Array& array) {
  return visit_dtype(array.dtype,
                     [](auto type) -> RunWriter<T> { return write_run<T, typename decltype(type)::type>; });
}

// Element i of an optional one-dimensional array.
template <class T>
T element_or_zero(const Array& array, Index i) {
  T value = 0;
  if (array.data) run_reader<T>(array)(array.data + i * array.strides[0], 0, 1, &value);
  return value;
}

// Whether an array has contiguous rows, and is too large for a cache of this size.
FC_INLINE bool streams_from_memory(const Array& array, Index cache_bytes) {
  const Index* shape = array.shape;
  return array.strides[4] == array.itemsize &&
         shape[0] * shape[1] * shape[2] * shape[3] * shape[4] * array.itemsize > cache_bytes;
}

FC_INLINE char* address_of(const Array& array, Index image, Index channel, Index z, Index y, Index x) {
  const Index* strides = array.strides;
  return array.data + image * strides[0] + channel * strides[1] + z * strides[2] + y * strides[3] +
         x * strides[4];
}

// Reads `count` filters, from `first` on, in the order of their taps.
template <class T>
void read_filters(const Array& weight, Index first, Index count, T* target) {
  // Axes that follow one another in memory are read as one run.
  Index shape[5] = {count, weight.shape[1], weight.shape[2], weight.shape[3], weight.shape[4]};
  Index stride = weight.strides[4];
  for (int a = 3; a >= 0 && (shape[a] == 1 || shape[4] == 1 || weight.strides[a] == shape[4] * stride); --a) {
    if (shape[4] == 1) stride = weight.strides[a];
    shape[4] *= shape[a], shape[a] = 1;
  }
  const RunReader<T> read = run_reader<T>(weight);
  for (Index f = 0; f < shape[0]; ++f) {
    for (Index c = 0; c < shape[1]; ++c) {
      for (Index z = 0; z < shape[2]; ++z) {
        for (Index y = 0; y < shape[3]; ++y, target += shape[4])
          read(address_of(weight, first + f, c, z, y, 0), stride, shape[4], target);
      }
    }
  }
}

}  // namespace
}  // namespace fastconv
