// Reads runs of any element type, stride, alignment and byte order as the type that a kernel computes in.
#pragma once

#include "kernels/simd/vec.hpp"

namespace fastconv {
namespace {

template <class T>
struct Type {
  using type = T;
};

// Calls visit(Type<T>{}) with the C++ type of `dtype`.
template <class Visitor>
FC_INLINE auto visit_dtype(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::b8:
      return visit(Type<bool>{});
    case DType::i8:
      return visit(Type<std::int8_t>{});
    case DType::u8:
      return visit(Type<std::uint8_t>{});
    case DType::i16:
      return visit(Type<std::int16_t>{});
    case DType::u16:
      return visit(Type<std::uint16_t>{});
    case DType::i32:
      return visit(Type<std::int32_t>{});
    case DType::u32:
      return visit(Type<std::uint32_t>{});
    case DType::i64:
      return visit(Type<std::int64_t>{});
    case DType::u64:
      return visit(Type<std::uint64_t>{});
    case DType::f32:
      return visit(Type<float>{});
    default:
      return visit(Type<double>{});
  }
}

// Not every compiler has a type for half precision.
struct Half {
  std::uint16_t bits;

  template <class T>
  FC_INLINE explicit operator T() const {
    const std::uint32_t size = bits & 0x7fff, sign = std::uint32_t(bits & 0x8000) << 16;
    const std::uint32_t normal = (size << 13) + ((size >= 0x7c00 ? 224u : 112u) << 23);
    const std::uint32_t subnormal = __builtin_bit_cast(std::uint32_t, float(int(size)) * 0x1p-24f);
    return T(__builtin_bit_cast(float, sign | (size < 0x400 ? subnormal : normal)));
  }
};

// Whether the array's elements can be loaded as T without conversion.
template <class T>
FC_INLINE bool holds(const Array& array) {
  const auto same = [](auto type) { return std::is_same_v<typename decltype(type)::type, T>; };
  return !array.swapped && array.dtype != DType::f16 && visit_dtype(array.dtype, same);
}

template <class Stored, bool Swapped = false>
FC_INLINE Stored read_element(const char* source) {
  if constexpr (std::is_same_v<Stored, bool>) {
    return *source != 0;  // NumPy's booleans can hold any byte
  } else {
    Stored value;
    if constexpr (Swapped) {
      std::conditional_t<sizeof value == 2, std::uint16_t, std::make_unsigned_t<Bits<Stored>>> bits;
      __builtin_memcpy(&bits, source, sizeof bits);
      if constexpr (sizeof bits == 2) bits = __builtin_bswap16(bits);
      if constexpr (sizeof bits == 4) bits = __builtin_bswap32(bits);
      if constexpr (sizeof bits == 8) bits = __builtin_bswap64(bits);
      __builtin_memcpy(&value, &bits, sizeof value);
    } else {
      __builtin_memcpy(&value, source, sizeof value);
    }
    return value;
  }
}

template <class T>
FC_INLINE void copy_run(const void* source, Index count, void* target) {
  const char* from = static_cast<const char*>(source);
  char* to = static_cast<char*>(target);
  for (; count > kLanes<T>; count -= kLanes<T>, from += kVectorBytes, to += kVectorBytes) {
    Vec<T> value = load<T>(from);
    asm("" : "+r"(from));  // or the loop becomes a call to memcpy, which is slow on short runs
    store(to, value);
  }
  store_first(to, load_first<T>(from, count), count);
}

template <class T>
FC_INLINE void fill_run(T* target, Index count, T value) {
  for (; count > kLanes<T>; count -= kLanes<T>, target += kLanes<T>) store(target, broadcast(value));
  store_first(target, broadcast(value), count);
}

// Whether values so many bytes apart are worth picking out of whole vectors.
template <class T>
FC_INLINE bool can_pick(Index stride, Index count) {
  constexpr Index kSize = sizeof(T);
  return kSize >= 4 && kLanes<T> >= 8 && stride > kSize && stride < kVectorBytes && stride % kSize == 0 &&
         count >= 8;
}

// Copies every step-th value of some rows, as many at a time as lie in two vectors.
template <class T>
FC_NOINLINE void pick_rows(const char* source, Index step, Index count, T* target, Index rows = 1,
                           Index row_stride = 0, Index pitch = 0) {
  constexpr Index L = kLanes<T>;
  const Index together = unsigned(2 * L - 1) / unsigned(step) + 1;
  const auto picks = Permutation<T>::of_pixels(together, step, 1);
  Index x = 0;
  for (Index y = 0; y < rows; ++y) {
    const char* from = source + y * row_stride;
    for (x = 0; x + L < count; x += together, from += together * step * sizeof(T))
      store(target + y * pitch + x, picks(load<T>(from), load<T>(from + kVectorBytes)));
  }
  for (; x < count; x += together) {
    const Index lanes = min(count - x, together), span = (lanes - 1) * step + 1;
    const char* from = source + x * step * sizeof(T);
    for (Index y = 0; y < rows; ++y, from += row_stride) {
      const Vec<T> high = span > L ? load_first<T>(from + kVectorBytes, span - L) : Vec<T>{};
      store_first(target + y * pitch + x, picks(load_first<T>(from, min(span, L)), high), lanes);
    }
  }
}

// Reads `count` elements that lie `stride` bytes apart.
template <class T>
using RunReader = void (*)(const char* source, Index stride, Index count, T* target);

template <class T, class Stored, bool Swapped>
void read_run(const char* __restrict source, Index stride, Index count, T* __restrict target) {
  constexpr Index kSize = sizeof(Stored), L = kLanes<T>;
  Index i = 0;
  if constexpr (std::is_same_v<T, Stored> && !Swapped) {
    if (stride == kSize) return copy_run<T>(source, count, target);
    if (stride == 2 * kSize) {
      for (; i + L < count; i += L) {
        const char* pair = source + i * stride;
        store(target + i, shuffle<EvenLanes>(load<T>(pair), load<T>(pair + kVectorBytes)));
      }
      if (i < count) {
        const Index span = 2 * (count - i) - 1;
        const char* pair = source + i * stride;
        const Vec<T> high = span > L ? load_first<T>(pair + kVectorBytes, span - L) : Vec<T>{};
        store_first(target + i, shuffle<EvenLanes>(load_first<T>(pair, min(span, L)), high), count - i);
      }
      return;
    }
    if constexpr (kSize >= 4) {
      if (can_pick<T>(stride, count)) return pick_rows(source, stride / kSize, count, target);
    }
  } else if (stride == kSize) {
    for (; i < count; ++i) target[i] = T(read_element<Stored, Swapped>(source + i * kSize));
  }
  for (; i < count; ++i) target[i] = T(read_element<Stored, Swapped>(source + i * stride));
}

template <class T>
RunReader<T> run_reader(const Array& array) {
  if (array.dtype == DType::f16) return array.swapped ? read_run<T, Half, true> : read_run<T, Half, false>;
  return visit_dtype(array.dtype, [&](auto type) -> RunReader<T> {
    using Stored = typename decltype(type)::type;
    return array.swapped ? read_run<T, Stored, (sizeof(Stored) > 1)> : read_run<T, Stored, false>;
  });
}

}  // namespace
}  // namespace fastconv
