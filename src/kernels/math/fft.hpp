// One-dimensional FFTs over lanes, as two or more passes of butterflies.
//
// There is one direction only. With F the transform of butterfly.hpp, the correlation of x with w is
// F(conj(F x) * F w) / N for real x. The first pass takes its input from a functor, so a caller can
// compute it on the fly; the last scatters through a table, so a caller can reorder or drop outputs.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/math/butterfly.hpp"
#include "kernels/simd/interleave.hpp"

namespace fastconv {
namespace {

constexpr int kMaxPasses = 5;

// Point n has its parts at re[n * stride] and im[n * stride].
template <class V>
struct Split {
  V* re;
  V* im;
  Index stride;
};

template <class T>
class Fft {
 public:
  // `radices` holds two to kMaxPasses factors of the size, then zeros. Tables are filled if the arena is
  // real.
  Fft(const Index* radices, Arena& arena) {
    for (; passes_ < kMaxPasses && radices[passes_] > 0; ++passes_) {
      radices_[passes_] = radices[passes_];
      coprime_ = coprime_ && gcd(size, radices[passes_]) == 1;
      size *= radices[passes_];
    }
    input = arena.take<std::int32_t>(size);
    output = arena.take<std::int32_t>(size);
    twiddles_ = arena.take<T>(2 * size * (passes_ - 1));
    if (input) fill_tables();
  }

  // load(position, x) fills the array x with points input[position], input[position + 1] and so on.
  // Result output[i] goes to target point order[i]. `work` holds `size` points; source and target may be one.
  // The last pass fetches as many points from `upcoming` into L1.
  template <class Load>
  FC_INLINE void transform_from(const Load& load, Split<Vec<T>> target, const std::int32_t* order,
                                Complex<T>* work, const Vec<T>* upcoming = nullptr) const {
    visit_radix(radices_[0],
                [&](auto radix) FC_LAMBDA_INLINE { first_pass<decltype(radix)::value, 1>(load, work); });
    finish(target, order, work, upcoming);
  }

  // Whether the first pass of two transforms at once fits the registers.
  bool takes_pairs() const { return 4 * radices_[0] + 8 <= kRegisters; }

  // The same for two, whose load(position, x, y) can share operands. `work` holds twice the points.
  template <class Load>
  FC_INLINE void transform_pair_from(const Load& load, const Split<Vec<T>> (&targets)[2],
                                     const std::int32_t* order, Complex<T>* work) const {
    visit_radix(radices_[0], [&](auto radix) FC_LAMBDA_INLINE {
      constexpr int R = decltype(radix)::value;
      if constexpr (4 * R + 8 <= kRegisters) first_pass<R, 2>(load, work);
    });
    for (Index i = 0; i < 2; ++i) finish(targets[i], order, work + i * size, nullptr);
  }

  FC_NOINLINE void transform(Split<const Vec<T>> source, Split<Vec<T>> target, const std::int32_t* order,
                             Complex<T>* work) const {
    const auto load = [source, input = input](Index position, auto& x) FC_LAMBDA_INLINE {
      FC_UNROLL
      for (unsigned j = 0; j < sizeof x / sizeof x[0]; ++j) {
        const Index at = input[position + j] * source.stride;
        x[j] = {in_register(source.re[at]), in_register(source.im[at])};
      }
    };
    transform_from(load, target, order, work);
  }

  Index size = 1;
  std::int32_t* input;   // the points in the order that the first pass reads them
  std::int32_t* output;  // the results in the order that the last pass makes them

 private:
  template <int R, int Transforms, class Load>
  FC_NOINLINE void first_pass(const Load& loader, Complex<T>* work) const {
    const Load load = loader;  // a copy, which the stores below cannot alias
    const Index count = size / R;
    for (Index b = 0; b < count; ++b) {
      Complex<T> x[Transforms][R];
      if constexpr (Transforms == 1) {
        load(b * R, x[0]);
      } else {
        load(b * R, x[0], x[1]);
      }
      Complex<T>* point = work + b;
      FC_UNROLL
      for (int i = 0; i < Transforms; ++i) {
        butterfly(x[i]);
        FC_UNROLL
        for (int k = 0; k < R; ++k, point = advance(point, count))
          point->re = x[i][k].re, point->im = x[i][k].im;
      }
    }
  }

  template <int R>
  static FC_INLINE void twiddled_butterfly(const Complex<T>* source, Index stride, const T* twiddles,
                                           Complex<T> (&x)[R]) {
    FC_UNROLL
    for (int j = 0; j < R; ++j)
      x[j] = {in_register(source[j * stride].re), in_register(source[j * stride].im)};
    if (twiddles) {
      FC_UNROLL
      for (int j = 1; j < R; ++j) x[j] = x[j].times(twiddles[2 * j], twiddles[2 * j + 1]);
    }
    butterfly(x);
  }

  template <int R>
  static FC_NOINLINE void middle_pass(Complex<T>* work, Index blocks, Index stride, const T* twiddles) {
    for (Index block = 0; block < blocks; ++block, work += R * stride) {
      for (Index i = 0; i < stride; ++i) {
        Complex<T> x[R];
        twiddled_butterfly(work + i, stride, twiddles && block ? twiddles + 2 * R * block : nullptr, x);
        FC_UNROLL
        for (int k = 0; k < R; ++k) work[k * stride + i].re = x[k].re, work[k * stride + i].im = x[k].im;
      }
    }
  }

  template <int R>
  static FC_NOINLINE void last_pass(const Complex<T>* work, Index size, const T* twiddles, Vec<T>* re,
                                    Vec<T>* im, Index stride, const std::int32_t* order,
                                    const Vec<T>* upcoming) {
    for (Index first = 0; first < size; first += R) {
      FC_UNROLL
      for (int i = 0; i < 2 * R && upcoming; i += 64 / kVectorBytes)
        __builtin_prefetch(upcoming + 2 * first + i);
      Complex<T> x[R];
      twiddled_butterfly(work + first, 1, twiddles && first ? twiddles + 2 * first : nullptr, x);
      FC_UNROLL
      for (int k = 0; k < R; ++k) {
        const Index at = order[first + k] * stride;
        re[at] = x[k].re, im[at] = x[k].im;
      }
    }
  }

  FC_INLINE void finish(Split<Vec<T>> target, const std::int32_t* order, Complex<T>* work,
                        const Vec<T>* upcoming) const {
    const auto twiddles = [&](int pass) { return coprime_ ? nullptr : twiddles_ + 2 * size * (pass - 1); };
    Index blocks = radices_[0];
    for (int pass = 1; pass < passes_ - 1; blocks *= radices_[pass++]) {
      visit_radix(radices_[pass], [&](auto radix) FC_LAMBDA_INLINE {
        constexpr int R = decltype(radix)::value;
        middle_pass<R>(work, blocks, size / (blocks * R), twiddles(pass));
      });
    }
    visit_radix(radices_[passes_ - 1], [&](auto radix) FC_LAMBDA_INLINE {
      last_pass<decltype(radix)::value>(work, size, twiddles(passes_ - 1), target.re, target.im,
                                        target.stride, order, upcoming);
    });
  }

  // Slot s of `work` has one digit for each pass, the first pass's being the most significant.
  void fill_tables() {
    const Index first_count = size / radices_[0];
    for (Index slot = 0; slot < size; ++slot) {
      Index point = coprime_ ? 0 : slot, result = 0, done = 1, rest = size;
      for (int pass = 0; pass < passes_; ++pass) {
        const Index radix = radices_[pass];
        rest /= radix;
        const Index digit = slot / rest % radix;
        if (coprime_) {
          point = (point + digit * (size / radix)) % size;
          while (result % radix != digit) result += done;
        } else {
          if (pass > 0 && slot % rest == 0) {
            const double angle = 6.283185307179586 * double(digit * result) / double(done * radix);
            T* twiddle = twiddles_ + 2 * (size * (pass - 1) + slot / rest);
            twiddle[0] = T(__builtin_cos(angle)), twiddle[1] = T(__builtin_sin(angle));
          }
          result += done * digit;
        }
        done *= radix;
      }
      input[slot % first_count * radices_[0] + slot / first_count] = std::int32_t(point);
      output[slot] = std::int32_t(result);
    }
  }

  Index radices_[kMaxPasses] = {};
  int passes_ = 0;
  bool coprime_ = true;
  T* twiddles_;
};

}  // namespace
}  // namespace fastconv
