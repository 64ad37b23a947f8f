#include "runtime/cpu.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace fastconv {

#if defined(__x86_64__)
namespace {

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The registers that the operating system saves when it switches threads.
unsigned saved_registers() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

}  // namespace

// __builtin_cpu_supports would need a support library that Clang does not link on every system.
Isa supported_isa() {
  constexpr unsigned kYmm = 0x06, kZmm = 0xe0;
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return Isa::baseline;
  if (!has_all(saved_registers(), kYmm)) return Isa::baseline;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has_all(b, bit_AVX2)) return Isa::baseline;
  const bool avx512 = has_all(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
  return avx512 && has_all(saved_registers(), kZmm) ? Isa::avx512 : Isa::avx2;
}
#else
Isa supported_isa() { return Isa::baseline; }
#endif

}  // namespace fastconv
