// What lies past the edge of an array. The binding takes the names from here, and pack.hpp the rule.
#pragma once

#include "runtime/types.hpp"

namespace fastconv {

// These are scipy.ndimage's names: reflect repeats the edge sample, and mirror does not.
enum class Boundary { constant, wrap, reflect, mirror, nearest };
static const char* const kBoundaryNames[] = {"constant", "wrap", "reflect", "mirror", "nearest", nullptr};

// Where position i of an extended axis lies in the array, or -1 for the fill value.
static inline __attribute__((always_inline)) Index fold(Index i, Index size, Boundary boundary) {
  if (i >= 0 && i < size) return i;
  if (boundary == Boundary::constant || size == 0) return -1;
  if (boundary == Boundary::nearest || size == 1) return i < 0 ? 0 : size - 1;
  const Index period = boundary == Boundary::wrap      ? size
                       : boundary == Boundary::reflect ? 2 * size
                                                       : 2 * size - 2;
  i = (i % period + period) % period;
  return i < size ? i : boundary == Boundary::reflect ? period - 1 - i : period - i;
}

}  // namespace fastconv
