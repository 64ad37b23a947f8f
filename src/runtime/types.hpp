// What crosses from the binding into the kernels. Plain data only: a function defined here would be
// compiled for every instruction set, and the linker would keep an arbitrary copy.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastconv {

using Index = std::int64_t;

enum class Status { ok, no_memory, interrupted };

enum class DType { b8, i8, u8, i16, u16, i32, u32, i64, u64, f32, f64, f16 };  // the last is only read

constexpr int kMaxRank = 8;

// A view of a NumPy array. Elements may be misaligned, and strides (in bytes) negative or zero.
struct Array {
  char* data;
  int rank;
  DType dtype;
  bool swapped;  // not in the machine's byte order
  Index itemsize;
  Index shape[kMaxRank];
  Index strides[kMaxRank];
};

}  // namespace fastconv
