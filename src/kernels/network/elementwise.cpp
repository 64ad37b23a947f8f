// Plain loops, which the compiler vectorises for each instruction set.
#include "kernels/math/activation.hpp"
#include "kernels/network/interface.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

constexpr Index kTaskLength = 8192;

template <class A, class T>
void scale_by_derivative(T* __restrict gradient, const T* __restrict y, Index count, T gain, T slope) {
  if constexpr (A::kTraits.differentiable) {  // the binding refuses the others
    for (Index i = 0; i < count; ++i) gradient[i] *= slope * A::derivative(y[i], gain);
  }
}

template <class T>
Status activation_gradient_as(const ActivationGradient& job) {
  const Index length = job.y.shape[0];
  return parallel_for(ceil_div(length, kTaskLength), job.threads, 0, [&](Index task, Worker&) {
    const Index start = task * kTaskLength;
    Activations::visit(job.activation, [&](auto entry) {
      scale_by_derivative<decltype(entry), T>(reinterpret_cast<T*>(job.gradient.data) + start,
                                              reinterpret_cast<const T*>(job.y.data) + start,
                                              min(kTaskLength, length - start), job.gain, job.slope);
    });
  });
}

// The moments of a weight that gets no gradient would decay into subnormal numbers, which are slow.
template <class T>
FC_INLINE T flushed(T value) {
  return value * value < T(1e-36) ? 0 : value;
}

template <class T>
Status descend_as(const DescentStep& step) {
  T* __restrict value = reinterpret_cast<T*>(step.value.data);
  T* __restrict mean = reinterpret_cast<T*>(step.mean.data);
  T* __restrict square = reinterpret_cast<T*>(step.square.data);
  const T* __restrict gradient = reinterpret_cast<const T*>(step.gradient.data);
  const T rate = step.rate, keep = step.keep, momentum = step.momentum, mean_rate = step.mean_rate;
  const T square_momentum = step.square_momentum, square_rate = 1 - step.square_momentum,
          epsilon = step.epsilon;
  const Index length = step.value.shape[0];
  for (Index i = 0; i < length; ++i) mean[i] = flushed(momentum * mean[i] + mean_rate * gradient[i]);
  if (!square) {
    for (Index i = 0; i < length; ++i) value[i] = keep * value[i] - rate * mean[i];
    return Status::ok;
  }
  for (Index i = 0; i < length; ++i) {
    square[i] = square_momentum * square[i] + square_rate * gradient[i] * gradient[i] + T(1e-36);
    const T root = sizeof(T) == 4 ? __builtin_sqrtf(square[i]) : __builtin_sqrt(square[i]);
    value[i] = keep * value[i] - rate * mean[i] / (root + epsilon);
  }
  return Status::ok;
}

}  // namespace

Status FC_ISA::activation_gradient(const ActivationGradient& job) {
  return job.y.dtype == DType::f32 ? activation_gradient_as<float>(job) : activation_gradient_as<double>(job);
}

Status FC_ISA::describe_activation(const ActivationQuery& query) {
  Activations::visit(query.activation, [&](auto entry) { *query.traits = decltype(entry)::kTraits; });
  return Status::ok;
}

Status FC_ISA::descend(const DescentStep& step) {
  return step.value.dtype == DType::f32 ? descend_as<float>(step) : descend_as<double>(step);
}

}  // namespace fastconv
