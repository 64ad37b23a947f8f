// Chooses, at run time, among the builds of each kernel.
#pragma once

#include "runtime/types.hpp"

namespace fastconv {

enum class Isa { baseline, avx2, avx512 };

// The widest instruction set that the processor and the operating system support.
Isa supported_isa();

}  // namespace fastconv

// FC_INSTRUCTION_SETS is the one decision on what is built: setup.py reads it through the compiler.
// FC_DECLARE_KERNEL declares `Status name(const Arguments&)` in each of those namespaces, where a file in
// kernels/ defines it, and `name(isa, arguments)`, which the binding calls.
#if defined(__x86_64__)
#define FC_INSTRUCTION_SETS "avx512 avx2 baseline"
#define FC_DECLARE_KERNEL(name, Arguments)                                       \
  namespace baseline {                                                           \
  Status name(const Arguments&);                                                 \
  }                                                                              \
  namespace avx2 {                                                               \
  Status name(const Arguments&);                                                 \
  }                                                                              \
  namespace avx512 {                                                             \
  Status name(const Arguments&);                                                 \
  }                                                                              \
  inline Status name(Isa isa, const Arguments& arguments) {                      \
    if (isa == Isa::avx512) return avx512::name(arguments);                      \
    return isa == Isa::avx2 ? avx2::name(arguments) : baseline::name(arguments); \
  }
#else
#define FC_INSTRUCTION_SETS "baseline"
#define FC_DECLARE_KERNEL(name, Arguments) \
  namespace baseline {                     \
  Status name(const Arguments&);           \
  }                                        \
  inline Status name(Isa, const Arguments& arguments) { return baseline::name(arguments); }
#endif
