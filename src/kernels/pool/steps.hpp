// Picks the steps that suit a plan's types. The tile driver calls them through pointers, a tile at a time,
// and so is compiled once instead of once for each type.
#pragma once

#include "kernels/pool/along.hpp"
#include "kernels/pool/direct.hpp"
#include "kernels/pool/finish.hpp"
#include "kernels/pool/fold.hpp"
#include "kernels/pool/interface.hpp"
#include "kernels/pool/sliding.hpp"

namespace fastconv {
namespace {

// One way of loading lines.
struct Loading {
  FoldFunction fold;
  Adjustment adjustment;
  // If not null, the lines must first be converted to the type that `fold` reads.
  void (*convert_and_fold)(const Fold&, const Array& elements, FoldFunction);
};

struct Steps {
  Index size, output_size;  // of an accumulator and an output element
  Array elements;           // the input's type, and in strides[0] the step along its lines
  Loading accumulators, values, scaled_values, counts;
  void (*clear)(const Grid&, const Extent&);
  void (*join)(const Grid&, const Grid&, const Extent&);
  void (*absorb)(char*, Index, const char*, double);
  AlongFunction pairs, triples, pick, runs;
  FinishFunction finish, repair;
  Index flip;
  DirectFunction direct;  // null unless the plan asks for it
  Index direct_flip;
};

Index size_of(DType dtype) {
  return visit_dtype(dtype, [](auto type) -> Index { return sizeof(typename decltype(type)::type); });
}

template <class T>
void convert_and_fold(const Fold& fold, const Array& elements, FoldFunction fold_native) {
  // Not run_reader(), which would compile many conversions that no plan asks for.
  const auto read = visit_dtype(elements.dtype, [&](auto type) -> RunReader<T> {
    using Stored = typename decltype(type)::type;
    if constexpr (std::is_integral_v<T>
                      ? std::is_integral_v<Stored> && sizeof(Stored) <= sizeof(T)
                      : std::is_same_v<Stored, T> || (sizeof(T) == 8 && sizeof(Stored) >= 4)) {
      return elements.swapped ? read_run<T, Stored, (sizeof(Stored) > 1)> : read_run<T, Stored, false>;
    }
    return nullptr;
  });
  fold_converted<T>(fold, read, elements.strides[0], fold_native);
}

// T is the type that the loader's input has, or is converted to.
template <class Op, class Loader, class T = typename Op::T>
Loading loading(const Array& elements, const Adjustment& adjustment = {}) {
  const bool is_float = elements.dtype >= DType::f32;
  const bool direct = !elements.swapped && elements.itemsize == sizeof(T) &&
                      elements.strides[0] == sizeof(T) && is_float == std::is_floating_point_v<T>;
  return {fold_lines<Op, Loader>, adjustment, direct ? nullptr : convert_and_fold<T>};
}

// Images mostly hold these types, so they are widened as they are loaded.
template <class Op, template <class, class> class Loader>
void prefer_widening(Steps& steps) {
  using T = typename Op::T;
  const Array& elements = steps.elements;
  if (elements.swapped || elements.strides[0] != elements.itemsize) return;
  const FoldFunction fold = elements.dtype == DType::u8    ? fold_lines<Op, Loader<T, std::uint8_t>>
                            : elements.dtype == DType::u16 ? fold_lines<Op, Loader<T, std::uint16_t>>
                            : elements.dtype == DType::i16 ? fold_lines<Op, Loader<T, std::int16_t>>
                                                           : nullptr;
  if (fold) steps.values = {fold, steps.values.adjustment, nullptr};
}

template <class Op>
void use_operation(Steps& steps) {
  using T = typename Op::T;
  steps.size = sizeof(T);
  steps.accumulators = {fold_lines<Op, Plain<T>>, {}, nullptr};
  steps.clear = clear_lines<Op>;
  steps.join = join_heads_and_tails<Op>;
  steps.absorb = absorb<Op>;
  steps.pairs = reduce_pairs<Op, 2>;
  steps.triples = reduce_pairs<Op, 3>;
  steps.pick = reduce_and_pick<Op>;
  steps.runs = reduce_runs<Op>;
}

template <class Op>
void use_direct(Steps& steps, const ReducePlan& plan) {
  if (plan.direct == DirectPass::across) steps.direct = reduce_across<Op, Plain<typename Op::T>>;
  if constexpr (kVectorBytes > 16) {  // narrower vectors have no quick permutation
    if (plan.direct == DirectPass::one_vector) steps.direct = reduce_small_windows<Op, 1>;
    if (plan.direct == DirectPass::two_vectors) steps.direct = reduce_small_windows<Op, 2>;
    if (plan.direct == DirectPass::sliding) {
      const bool along = plan.axes[plan.rank - 2].kernel > 1, three = plan.axes[plan.rank - 3].kernel == 3;
      steps.direct = three ? (along ? slide_down<Op, 3, true> : slide_down<Op, 3, false>)
                           : (along ? slide_down<Op, 5, true> : slide_down<Op, 5, false>);
    }
  }
}

template <class T>
void use_float_sum(Steps& steps, const ReducePlan& plan) {
  using Op = Sum<T>;
  use_operation<Op>(steps);
  double scale = 1;
  for (Index a = 0; a < plan.rank; ++a) {
    for (Index reach = 1; reach < plan.axes[a].kernel; reach *= 2) scale /= 2;
  }
  steps.values = plan.skip_nan ? loading<Op, Scaled<T>>(steps.elements, {0, 1, 0})
                               : loading<Op, Plain<T>>(steps.elements);
  steps.scaled_values =
      loading<Op, Scaled<T>>(steps.elements, {0, scale / 2, plan.skip_nan ? 0 : __builtin_nan("")});
  steps.counts = loading<Op, Counted<T>>(steps.elements);
  use_direct<Op>(steps, plan);
  steps.finish = finish_sums<T, T>;
  steps.repair = repair_sums<T>;
}

template <class T>
void use_integer_sum(Steps& steps, const ReducePlan& plan) {
  using Word = std::make_unsigned_t<T>;  // which wraps
  using Op = Sum<Word>;
  use_operation<Op>(steps);
  steps.values = loading<Op, Plain<Word>, T>(steps.elements);
  if constexpr (sizeof(T) == 4) prefer_widening<Op, Widened>(steps);
  steps.finish = plan.output_type == DType::f64 ? finish_sums<double, T> : finish_bits<std::int64_t, T>;
  if constexpr (sizeof(T) == 4) {
    if (plan.output_type == DType::f32) steps.finish = finish_sums<float, T>;
    if (plan.direct == DirectPass::byte_pairs && plan.axes[plan.rank - 2].before == 0)
      steps.direct = plan.output_type == DType::f32 ? halve_bytes<float> : halve_bytes<double>;
    if (steps.output_size == 1) steps.finish = finish_rounded<std::int8_t>;
    if (steps.output_size == 2) steps.finish = finish_rounded<std::int16_t>;
  }
}

template <class T>
void use_float_max(Steps& steps, const ReducePlan& plan) {
  steps.flip = plan.reduction == Reduction::min ? kSignBit<T> : 0;
  if (plan.skip_nan) {
    use_operation<Max<Bits<T>>>(steps);
    steps.values = loading<Max<Bits<T>>, Ranked<T>, T>(steps.elements, {steps.flip, 0, 0});
    steps.finish = finish_bits<Bits<T>, Bits<T>, true>;
  } else {
    use_operation<Max<T>>(steps);
    use_direct<Max<T>>(steps, plan);
    steps.values = steps.flip ? loading<Max<T>, Flipped<T>>(steps.elements, {steps.flip, 0, 0})
                              : loading<Max<T>, Plain<T>>(steps.elements);
    steps.finish = finish_bits<Bits<T>, Bits<T>>;
  }
}

template <class T>
void use_integer_max(Steps& steps, const ReducePlan& plan) {
  using Op = Max<T>;
  use_operation<Op>(steps);
  const DType dtype = steps.elements.dtype;
  steps.flip = (plan.reduction == Reduction::min ? -1 : 0) ^
               (dtype == DType::u32 || dtype == DType::u64 ? kSignBit<T> : 0);
  steps.values = loading<Op, Flipped<T>>(steps.elements, {steps.flip, 0, 0});
  steps.finish = finish_bits<T, T>;
  if constexpr (sizeof(T) == 4) {
    prefer_widening<Op, Flipped>(steps);
    if (steps.output_size == 1) steps.finish = finish_bits<std::int8_t, T>;
    if (steps.output_size == 2) steps.finish = finish_bits<std::int16_t, T>;
    if (plan.direct == DirectPass::across) {
      // Nothing changes lane, so the values stay as narrow as they are.
      steps.direct = steps.output_size == 1 ? reduce_across<Max<std::int8_t>, Flipped<std::int8_t>>
                                            : reduce_across<Max<std::int16_t>, Flipped<std::int16_t>>;
      const bool is_signed = dtype == DType::i8 || dtype == DType::i16;
      steps.direct_flip = steps.flip ^ (is_signed ? 0 : Index(1) << (8 * steps.output_size - 1));
    }
  }
}

Steps choose_steps(const ReducePlan& plan) {
  Steps steps{};
  steps.output_size = size_of(plan.output_type);
  steps.elements.dtype = plan.input_type;
  steps.elements.swapped = plan.swapped;
  steps.elements.itemsize = size_of(steps.elements.dtype);
  steps.elements.strides[0] = plan.axes[plan.rank - 1].input_step;
  const bool sum = plan.reduction == Reduction::sum;
  switch (plan.accumulator_type) {
    case DType::i32:
      sum ? use_integer_sum<std::int32_t>(steps, plan) : use_integer_max<std::int32_t>(steps, plan);
      break;
    case DType::i64:
      sum ? use_integer_sum<std::int64_t>(steps, plan) : use_integer_max<std::int64_t>(steps, plan);
      break;
    case DType::f32:
      sum ? use_float_sum<float>(steps, plan) : use_float_max<float>(steps, plan);
      break;
    default:
      sum ? use_float_sum<double>(steps, plan) : use_float_max<double>(steps, plan);
  }
  return steps;
}

}  // namespace
}  // namespace fastconv
