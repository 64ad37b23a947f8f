// SIMD vectors. This is the only kernel file that names an instruction set.
//
// Everything in kernels/ is compiled once for each instruction set, so it lives in an unnamed namespace
// and uses no standard containers or algorithms: the linker would merge their copies, and AVX-512 code
// would run on a processor without it.
#pragma once

#include <type_traits>
#include <utility>

#include "runtime/types.hpp"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define FC_INLINE inline __attribute__((always_inline))
#define FC_LAMBDA_INLINE __attribute__((always_inline))
#define FC_NOINLINE __attribute__((noinline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define FC_UNROLL _Pragma("GCC unroll 32")
#define FC_HAS_SHUFFLEVECTOR __has_builtin(__builtin_shufflevector)  // GCC 11 lacks it

namespace fastconv {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

// What a float becomes when it is too large for an integer: the nearest one, or on x86 the least.
#if defined(__aarch64__)
constexpr bool kCastsSaturate = true;
#else
constexpr bool kCastsSaturate = false;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class V>
using Element = std::remove_cv_t<std::remove_reference_t<decltype(V{}[0])>>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// The signed integer as wide as a float.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;

// For scalars and vectors. Where either is NaN, both return b.
template <class T>
FC_INLINE constexpr T min(T a, T b) {
  return a < b ? a : b;
}
template <class T>
FC_INLINE constexpr T max(T a, T b) {
  return a > b ? a : b;
}
#if defined(__x86_64__)
// The instructions mean just that, but given a constant GCC compares and blends instead.
#if defined(__AVX512F__)
#define FC_EXTREME(name, suffix, a, b) _mm512_maskz_##name##_##suffix(-1, a, b)
#elif defined(__AVX2__)
#define FC_EXTREME(name, suffix, a, b) _mm256_##name##_##suffix(a, b)
#else
#define FC_EXTREME(name, suffix, a, b) _mm_##name##_##suffix(a, b)
#endif
FC_INLINE Vec<float> min(Vec<float> a, Vec<float> b) { return FC_EXTREME(min, ps, a, b); }
FC_INLINE Vec<float> max(Vec<float> a, Vec<float> b) { return FC_EXTREME(max, ps, a, b); }
FC_INLINE Vec<double> min(Vec<double> a, Vec<double> b) { return FC_EXTREME(min, pd, a, b); }
FC_INLINE Vec<double> max(Vec<double> a, Vec<double> b) { return FC_EXTREME(max, pd, a, b); }
#undef FC_EXTREME
#endif

FC_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
FC_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
constexpr Index gcd(Index a, Index b) { return a == 1 || b == 1 ? 1 : b == 0 ? a : gcd(b, a % b); }

template <class T>
FC_INLINE T max_keeping_nan(T a, T b) {
  // GCC would spend two comparisons and a blend.
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, Vec<float>>)
    return _mm512_mask_max_ps(a, _mm512_cmpord_ps_mask(a, a), a, b);
  if constexpr (std::is_same_v<T, Vec<double>>)
    return _mm512_mask_max_pd(a, _mm512_cmpord_pd_mask(a, a), a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, Vec<float>>) return _mm256_or_ps(_mm256_max_ps(a, b), (T)(a != a));
  if constexpr (std::is_same_v<T, Vec<double>>) return _mm256_or_pd(_mm256_max_pd(a, b), (T)(a != a));
#endif
  return a != a ? a : max(a, b);
}

template <class T>
FC_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};  // adding zero would not be free: it changes -0
}

template <class V>
FC_INLINE V absolute(V value) {
  using Mask = Vec<Bits<Element<V>>>;
  return (V)((Mask)value & ~(Mask)(-V{}));
}

template <class V>
FC_INLINE V with_sign_of(V magnitude, V sign) {
  using Mask = Vec<Bits<Element<V>>>;
  return (V)((Mask)magnitude | ((Mask)sign & (Mask)(-V{})));
}

// Makes the compiler hold a value in a register: it can neither load it again for each use, nor merge a
// product into the addition that follows.
template <class V>
FC_INLINE V in_register(V value) {
#if defined(__x86_64__)
  asm("" : "+v"(value));
#elif defined(__aarch64__)
  asm("" : "+w"(value));
#else
  asm("" : "+m"(value));
#endif
  return value;
}

// Stops the compiler from putting off a computation until its use, which can spill all that it needs.
template <class V>
FC_INLINE V computed_here(V value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// Loads and stores take any alignment.
template <class T>
FC_INLINE Vec<T> load(const void* source) {
  Vec<T> value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class V>
FC_INLINE void store(void* target, V value) {
  __builtin_memcpy(target, &value, sizeof value);
}

// The first `count` lanes, from 0 to all. Memory past them is not touched, and the other lanes load as 0.
template <class T>
FC_INLINE Vec<T> load_first(const void* source, Index count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return (Vec<T>)_mm512_maskz_loadu_epi32((1u << count) - 1, source);
  if constexpr (sizeof(T) == 8) return (Vec<T>)_mm512_maskz_loadu_epi64((1u << count) - 1, source);
  const Index bytes = count * sizeof(T);
  return (Vec<T>)_mm512_maskz_loadu_epi8(bytes < 64 ? (1ull << bytes) - 1 : ~0ull, source);
#else
#if defined(__AVX2__)
  if constexpr (sizeof(T) >= 4) {
    const auto mask = Vec<int>{0, 1, 2, 3, 4, 5, 6, 7} < int(count * sizeof(T) / 4);
    return (Vec<T>)_mm256_maskload_epi32(static_cast<const int*>(source), (__m256i)mask);
  }
#endif
  if (count == kLanes<T>) return load<T>(source);
  T lanes[kLanes<T>] = {};
  for (int i = 0; i < kLanes<T> - 1; ++i) {
    if (i < count) __builtin_memcpy(lanes + i, static_cast<const char*>(source) + i * sizeof(T), sizeof(T));
  }
  return load<T>(lanes);
#endif
}

template <class V>
FC_INLINE void store_first(void* target, V value, Index count) {
  using T = Element<V>;
#if defined(__AVX512F__)
  const Index bytes = count * sizeof(T);
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_epi32(target, (1u << count) - 1, (__m512i)value);
  if constexpr (sizeof(T) == 8) return _mm512_mask_storeu_epi64(target, (1u << count) - 1, (__m512i)value);
  _mm512_mask_storeu_epi8(target, bytes < 64 ? (1ull << bytes) - 1 : ~0ull, (__m512i)value);
#else
  // AVX2's masked store takes dozens of cycles on AMD processors; halves and quarters are quicker.
  if (count == kLanes<T>) return store(target, value);
  const char* from = reinterpret_cast<const char*>(&value);
  char* to = static_cast<char*>(target);
  FC_UNROLL
  for (int part = kLanes<T> / 2; part > 0; part /= 2) {
    if (count & part) {
      __builtin_memcpy(to, from, part * sizeof(T));
      to += part * sizeof(T);
      from += part * sizeof(T);
    }
  }
#endif
}

// Lane i of the result is lane Pick::lane(i) of a followed by b.
template <class Pick, class V, int... I>
FC_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#if FC_HAS_SHUFFLEVECTOR
  return __builtin_shufflevector(a, b, Pick::lane(I)...);
#else
  using Lanes = decltype(a == b);
  return __builtin_shuffle(a, b, Lanes{Element<Lanes>(Pick::lane(I))...});
#endif
}
template <class Pick, class V>
FC_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes<Element<V>>>{});
}

// The first lanes of a vector, as a shorter one; or all, as a longer one whose other lanes hold anything.
template <class To, class V, int... I>
FC_INLINE To resized(const V& value, std::integer_sequence<int, I...>) {
  constexpr int kGiven = sizeof(V) / sizeof(Element<V>);
#if FC_HAS_SHUFFLEVECTOR
  return __builtin_shufflevector(value, value, (I < kGiven ? I : -1)...);
#else
  return To{(I < kGiven ? value[I % kGiven] : Element<V>{})...};
#endif
}
template <class To, class V>
FC_INLINE To resized(const V& value) {
  return resized<To>(value, std::make_integer_sequence<int, sizeof(To) / sizeof(Element<V>)>{});
}

struct EvenLanes {
  static constexpr int lane(int i) { return 2 * i; }
};
struct OddLanes {
  static constexpr int lane(int i) { return 2 * i + 1; }
};

template <int Count>
struct Repeat {
  static constexpr int lane(int i) { return i % Count; }
};

// Fills a vector with copies of `Count` values.
template <class T, int Count>
FC_INLINE Vec<T> load_repeated(const void* source) {
  [[maybe_unused]] constexpr int kBytes = Count * sizeof(T);
#if defined(__AVX512F__)
  if constexpr (kBytes == 16)
    return (Vec<T>)_mm512_maskz_broadcast_f32x4(-1, _mm_loadu_ps((const float*)source));
  if constexpr (kBytes == 32)
    return (Vec<T>)_mm512_maskz_broadcast_f32x8(-1, _mm256_loadu_ps((const float*)source));
#elif defined(__AVX2__)
  if constexpr (kBytes == 16) return (Vec<T>)_mm256_broadcast_ps((const __m128*)source);
#endif
  if constexpr (kBytes == 8) {
    double pair;
    __builtin_memcpy(&pair, source, 8);
    return (Vec<T>)shuffle<Repeat<1>>(Vec<double>{pair}, Vec<double>{});
  }
  return shuffle<Repeat<Count>>(load_first<T>(source, Count), Vec<T>{});
}

// The same for the first `count` of them, with zeros for the others.
template <class T, int Count>
FC_INLINE Vec<T> load_first_repeated(const void* source, Index count) {
#if defined(__AVX512F__)
  if constexpr (Count * sizeof(T) == 16)  // a narrow load seldom straddles two cache lines
    return (Vec<T>)_mm512_maskz_broadcast_f32x4(
        -1, _mm_maskz_loadu_ps((1u << count * sizeof(T) / 4) - 1, source));
#endif
  return shuffle<Repeat<Count>>(load_first<T>(source, count), Vec<T>{});
}

// Interleaves one half of each group of lanes in a with the same half in b.
template <int Lanes, int Group, int Half>
struct Zip {
  static constexpr int lane(int i) {
    return i / Group * Group + Half * Group / 2 + i % Group / 2 + i % 2 * Lanes;
  }
};

// Alternates the even (or odd) blocks of lanes in a with those in b.
template <int Lanes, int Block, int Odd>
struct Alternate {
  static constexpr int lane(int i) { return (i & Block ? Lanes + i - Block : i) + Odd * Block; }
};

template <int Block, class V>
FC_INLINE void exchange_blocks(V* rows) {
  constexpr int L = kLanes<Element<V>>;
  if constexpr (Block < L) {
    FC_UNROLL
    for (int i = 0; i < L; ++i) {
      if (i & Block) continue;
      const V a = rows[i], b = rows[i + Block];
      rows[i] = shuffle<Alternate<L, Block, 0>>(a, b);
      rows[i + Block] = shuffle<Alternate<L, Block, 1>>(a, b);
    }
    exchange_blocks<2 * Block>(rows);
  }
}

// Transposes a square of vectors: first within 16-byte groups, where shuffles are cheapest, then the groups.
template <class V>
FC_INLINE void transpose(V* rows) {
  constexpr int L = kLanes<Element<V>>, G = 16 / sizeof(Element<V>);
  FC_UNROLL
  for (int first = 0; first < L; first += G) {
    FC_UNROLL
    for (int round = 1; round < G; round *= 2) {
      V zipped[G];
      FC_UNROLL
      for (int i = 0; i < G / 2; ++i) {
        zipped[2 * i] = shuffle<Zip<L, G, 0>>(rows[first + i], rows[first + i + G / 2]);
        zipped[2 * i + 1] = shuffle<Zip<L, G, 1>>(rows[first + i], rows[first + i + G / 2]);
      }
      FC_UNROLL
      for (int i = 0; i < G; ++i) rows[first + i] = zipped[i];
    }
  }
  exchange_blocks<G>(rows);
}

// The vector 0, 1, 2, ...
template <class T>
FC_INLINE Vec<T> lane_numbers() {
  Vec<T> numbers{};
  FC_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) numbers[i] = i;
  return numbers;
}

template <class V>
FC_INLINE bool any_bits(V value) {
  std::int64_t any = 0;
  for (int i = 0; i < kLanes<std::int64_t>; ++i) any |= ((Vec<std::int64_t>)value)[i];
  return any != 0;
}

template <class V>
FC_INLINE bool any_nan(V value) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_cmpunord_ps_mask(value, value);
  if constexpr (std::is_same_v<V, Vec<double>>) return _mm512_cmpunord_pd_mask(value, value);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)(value != value));
#endif
  return any_bits(value != value);
}

// A shuffle that is chosen at run time, for lanes of 32 or 64 bits.
template <class T>
class Permutation {
 public:
  void set(Index lane, Index from) {
    for (Index i = 0; i < kWords; ++i) words_[lane * kWords + i] = from * kWords + i;
  }

  // Packs `count` pixels of `channels` lanes, which lie `stride` pixels apart. Later lanes repeat the first.
  static FC_INLINE Permutation of_pixels(Index count, Index stride, Index channels) {
    const int words = channels * kWords;
    const Vec<int> word = lane_numbers<int>();
    const auto pixel = __builtin_convertvector((lane_numbers<float>() + 0.5f) / float(words), Vec<int>);
    const int gap = count > 1 ? (stride - 1) * words : 0;  // a lone pixel's stride may be huge
    Permutation result;
    result.words_ = pixel < int(count) ? word + pixel * gap : word % int(kWords);
    return result;
  }

  // Adding this to a permutation makes it take each value from `lanes` further on.
  static FC_INLINE Permutation shift(Index lanes) {
    Permutation result;
    result.words_ += int(lanes * kWords);
    return result;
  }
  FC_INLINE void operator+=(const Permutation& other) { words_ += other.words_; }

  template <class V>
  FC_INLINE V operator()(V value) const {
#if defined(__AVX512F__)
    return (V)_mm512_maskz_permutexvar_epi32(-1, (__m512i)words_, (__m512i)value);
#elif defined(__AVX2__)
    return (V)_mm256_permutevar8x32_epi32((__m256i)value, (__m256i)words_);
#else
    const Vec<int> words = (Vec<int>)value, from = words_ & 3;
    return (V)Vec<int>{words[from[0]], words[from[1]], words[from[2]], words[from[3]]};
#endif
  }

  // From the lanes of a, followed by those of b.
  template <class V>
  FC_INLINE V operator()(V a, V b) const {
#if defined(__AVX512F__)
    return (V)_mm512_permutex2var_epi32((__m512i)a, (__m512i)words_, (__m512i)b);
#else
    return (V)(words_ < kLanes<int> ? (*this)((Vec<int>)a) : (*this)((Vec<int>)b));
#endif
  }

 private:
  static constexpr Index kWords = sizeof(T) / 4;
  Vec<int> words_{};
};

// The lanes, of 32 or 64 bits, whose unsigned position is below a limit.
template <class T>
class LaneMask {
  using Positions = Vec<std::make_unsigned_t<Bits<T>>>;

 public:
  // load() gives 0 in the other lanes, and does not touch their memory.
#if defined(__AVX512F__)
  FC_INLINE LaneMask(Positions positions, Positions limit)
      : mask_(sizeof(T) == 4 ? _mm512_cmplt_epu32_mask((__m512i)positions, (__m512i)limit)
                             : _mm512_cmplt_epu64_mask((__m512i)positions, (__m512i)limit)) {}
  FC_INLINE Vec<T> load(const void* source) const {
    return (Vec<T>)(sizeof(T) == 4 ? _mm512_maskz_loadu_epi32(mask_, source)
                                   : _mm512_maskz_loadu_epi64(mask_, source));
  }
  FC_INLINE Vec<T> select(Vec<T> inside, Vec<T> outside) const {
    return (Vec<T>)(sizeof(T) == 4 ? _mm512_mask_blend_epi32(mask_, (__m512i)outside, (__m512i)inside)
                                   : _mm512_mask_blend_epi64(mask_, (__m512i)outside, (__m512i)inside));
  }

 private:
  const std::conditional_t<sizeof(T) == 4, __mmask16, __mmask8> mask_;
#else
  FC_INLINE LaneMask(Positions positions, Positions limit) : mask_((Vec<Bits<T>>)(positions < limit)) {}
  FC_INLINE Vec<T> load(const void* source) const {
#if defined(__AVX2__)
    return (Vec<T>)_mm256_maskload_epi32(static_cast<const int*>(source), (__m256i)mask_);
#else
    T lanes[kLanes<T>] = {};
    for (int i = 0; i < kLanes<T>; ++i) {
      if (mask_[i]) __builtin_memcpy(lanes + i, static_cast<const char*>(source) + i * sizeof(T), sizeof(T));
    }
    return fastconv::load<T>(lanes);
#endif
  }
  FC_INLINE Vec<T> select(Vec<T> inside, Vec<T> outside) const { return mask_ < 0 ? inside : outside; }

 private:
  const Vec<Bits<T>> mask_;
#endif
};

// Loads as many values of type Stored as a vector of T has lanes, and converts them. T is at least as wide.
template <class T, class Stored>
FC_INLINE Vec<T> load_widened(const void* source) {
  typedef Stored Narrow __attribute__((vector_size(kLanes<T> * sizeof(Stored))));
  Narrow narrow;
  __builtin_memcpy(&narrow, source, sizeof narrow);
  // GCC 12 would convert these in halves, or lane by lane.
  constexpr bool kWord = std::is_integral_v<T> && sizeof(T) == 4;
  constexpr bool kFromByte = kWord && std::is_same_v<Stored, std::uint8_t>;
  constexpr bool kFromShort = kWord && sizeof(Stored) == 2, kFromInt = std::is_same_v<Stored, std::int32_t>;
#if defined(__AVX512F__)
  if constexpr (kFromByte) return (Vec<T>)_mm512_maskz_cvtepu8_epi32(-1, (__m128i)narrow);
  if constexpr (kFromShort) {
    return (Vec<T>)(std::is_signed_v<Stored> ? _mm512_maskz_cvtepi16_epi32(-1, (__m256i)narrow)
                                             : _mm512_maskz_cvtepu16_epi32(-1, (__m256i)narrow));
  }
  if constexpr (kFromInt && sizeof(T) == 8) {
    return std::is_integral_v<T> ? (Vec<T>)_mm512_maskz_cvtepi32_epi64(-1, (__m256i)narrow)
                                 : (Vec<T>)_mm512_maskz_cvtepi32_pd(-1, (__m256i)narrow);
  }
#elif defined(__AVX2__)
  if constexpr (kFromByte) return (Vec<T>)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)narrow));
  if constexpr (kFromShort) {
    return (Vec<T>)(std::is_signed_v<Stored> ? _mm256_cvtepi16_epi32((__m128i)narrow)
                                             : _mm256_cvtepu16_epi32((__m128i)narrow));
  }
  if constexpr (kFromInt && sizeof(T) == 8) {
    return std::is_integral_v<T> ? (Vec<T>)_mm256_cvtepi32_epi64((__m128i)narrow)
                                 : (Vec<T>)_mm256_cvtepi32_pd((__m128i)narrow);
  }
#else
  (void)kFromShort, (void)kFromInt;
  if constexpr (kFromByte) {
    const auto bytes = (Vec<Stored>)Vec<int>{(int)narrow};
    const auto shorts = (Vec<std::uint16_t>)shuffle<Zip<16, 16, 0>>(bytes, Vec<Stored>{});
    return (Vec<T>)shuffle<Zip<8, 8, 0>>(shorts, Vec<std::uint16_t>{});
  }
#endif
  return __builtin_convertvector(narrow, Vec<T>);
}

// The same for the first `count` lanes.
template <class T, class Stored>
FC_INLINE Vec<T> load_first_widened(const void* source, Index count) {
  const Vec<Stored> narrow = load_first<Stored>(source, count);
  return load_widened<T, Stored>(&narrow);
}

// 2^t as 2^fraction, with the fraction in [-1/2, 1/2], and a whole power of two. The power overflows to
// infinity; it underflows to zero or the smallest normal number. A NaN gives a NaN fraction.
template <class V>
struct SplitPower {
  V fraction, whole;

  FC_INLINE V times_power(V value) const {
#if defined(__AVX512F__)
    if constexpr (sizeof(Element<V>) == 4) return _mm512_maskz_scalef_ps(-1, value, whole);
    if constexpr (sizeof(Element<V>) == 8) return _mm512_maskz_scalef_pd(-1, value, whole);
#else
    return value * whole;
#endif
  }
};

template <class V>
FC_INLINE SplitPower<V> split_power_of_two(V t) {
  using T = Element<V>;
#if defined(__AVX512F__)
  constexpr int kNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  if constexpr (sizeof(T) == 4) {
    const V fraction = _mm512_reduce_ps(t, kNearest);
    return {fraction, t - fraction};
  } else {
    const V fraction = _mm512_reduce_pd(t, kNearest);
    return {fraction, t - fraction};
  }
#else
  using Word = std::make_unsigned_t<Bits<T>>;
  constexpr int kMantissa = sizeof(T) == 4 ? 23 : 52, kBias = sizeof(T) == 4 ? 127 : 1023;
  // Adding this rounds t to an integer and leaves its biased exponent in the low bits.
  constexpr T kRounder = T(Word(3) << (kMantissa - 1)) + kBias;
  t = max(broadcast(T(1 - kBias)), min(broadcast(T(kBias + 1)), t));
  const V rounded = t + kRounder;
  return {t - (rounded - kRounder), (V)((Vec<Word>)rounded << kMantissa)};
#endif
}

}  // namespace
}  // namespace fastconv
