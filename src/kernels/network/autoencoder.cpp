// The two passes of a sparse autoencoder's cost. Rows go through all the products of a pass in blocks, and
// each elementwise step is done while its operands are in cache, as they are packed for the next product.
#include "kernels/math/activation.hpp"
#include "kernels/math/reducers.hpp"
#include "kernels/network/interface.hpp"
#include "kernels/network/product.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

constexpr Index kBlockRows = 120;  // whole register tiles

template <class T>
Matrix<T> matrix(const Array& array) {
  return {reinterpret_cast<T*>(array.data), array.shape[array.rank - 1]};
}

// The floor keeps subnormal numbers, which are slow, out of the products.
template <class V>
FC_INLINE V sigmoid(V z) {
  using T = Element<V>;
  return Sigmoid::apply(max(broadcast(T(-40)), z) * T(Sigmoid::kPrescale), z);
}

template <class T>
FC_INLINE Vec<T> load_row(Matrix<T> rows, Index y, Index x) {
  return load_first<T>(rows.row(y) + x, min<Index>(kLanes<T>, rows.row_step - x));
}

template <class T>
void pack(Panels<T>& panels, const Array& weight) {
  panels.fill(weight.shape[0],
              [rows = matrix<T>(weight)](Index y, Index x) FC_LAMBDA_INLINE { return load_row(rows, y, x); });
}

// The block of an array's rows that follows the one at `first`.
Upcoming after(const Array& array, Index first) {
  const auto row = [&](Index y) { return array.data + min(y, array.shape[0]) * array.strides[0]; };
  return {row(first + kBlockRows), row(first + 2 * kBlockRows)};
}

template <class T>
class Encoder {
 public:
  Encoder(const AutoencoderPass& job, Arena& arena)
      : job_(job), weight_(arena, job.x.shape[1], job.hidden.shape[1]) {}

  void run() {
    const Matrix<T> x = matrix<T>(job_.x), hidden = matrix<T>(job_.hidden);
    const T* bias = matrix<T>(job_.bias).values;
    T* totals = matrix<T>(job_.hidden_sums).values;
    pack(weight_, job_.weight);
    for (Index first = 0; first < job_.x.shape[0]; first += kBlockRows) {
      const Index rows = min(kBlockRows, job_.x.shape[0] - first);
      Upcoming upcoming = after(job_.x, first);
      multiply(x.from_row(first), rows, weight_, hidden.from_row(first), false, upcoming);
      for (Index h = 0; h < hidden.row_step; h += kLanes<T>) {
        const Vec<T> shift = load<T>(bias + h);
        Vec<T> sum{};
        T* z = hidden.row(first) + h;
        for (Index y = 0; y < rows; ++y, z += hidden.row_step) {
          const Vec<T> activation = sigmoid(load<T>(z) + shift);
          store(z, activation), sum += activation;
        }
        store(totals + h, load<T>(totals + h) + sum);
      }
    }
  }

 private:
  const AutoencoderPass& job_;
  Panels<T> weight_;
};

template <class T>
class Decoder {
 public:
  Decoder(const AutoencoderPass& job, Arena& arena)
      : job_(job),
        visible_(job.x.shape[1]),
        units_(job.weight.shape[0]),
        weight_(arena, units_, visible_),
        backward_(arena, visible_, units_),
        errors_(arena, kBlockRows, visible_),
        deltas_(arena, kBlockRows, units_),
        error_{arena.take<T>(kBlockRows * job.bias.shape[0]), job.bias.shape[0]},
        delta_{arena.take<T>(kBlockRows * job.hidden.shape[1]), job.hidden.shape[1]} {}

  void run() {
    pack(weight_, job_.weight), pack(backward_, job_.backward);
    for (Index first = 0; first < job_.x.shape[0]; first += kBlockRows) {
      const Index rows = min(kBlockRows, job_.x.shape[0] - first);
      const Matrix<T> x = matrix<T>(job_.x).from_row(first), hidden = matrix<T>(job_.hidden).from_row(first);
      Upcoming none, next_x = after(job_.x, first), next_hidden = after(job_.hidden, first);
      multiply(hidden, rows, weight_, error_, false, none);
      find_errors(x, rows);
      multiply(hidden.transposed(), units_, errors_, matrix<T>(job_.decoder_gradient), true, none);
      multiply(error_, rows, backward_, delta_, false, next_x);
      find_deltas(hidden, rows);
      multiply(x.transposed(), visible_, deltas_, matrix<T>(job_.encoder_gradient), true, next_hidden);
    }
  }

 private:
  // Calls fill(), and adds the sums of the columns that it gives to an array's.
  template <class Value>
  static FC_INLINE void fill_and_sum(Panels<T>& panels, Index rows, const Array& sums, Value value) {
    Vec<T> sum{};
    T* totals = matrix<T>(sums).values;
    panels.fill(rows, [&](Index y, Index x) FC_LAMBDA_INLINE {
      const Vec<T> result = value(y, x);
      sum += result;
      if (y == rows - 1) store(totals + x, load<T>(totals + x) + std::exchange(sum, Vec<T>{}));
      return result;
    });
  }

  FC_NOINLINE void find_errors(const Matrix<T> x, Index rows) {
    const T* bias = matrix<T>(job_.bias).values;
    const Matrix<T> sums = error_;
    const bool squashes = job_.squashes;
    Vec<T> squares{};
    fill_and_sum(errors_, rows, job_.visible_sums, [&](Index y, Index v) FC_LAMBDA_INLINE {
      const Vec<T> z = load<T>(sums.row(y) + v) + load<T>(bias + v);
      const Vec<T> output = !squashes ? z : lane_numbers<T>() < T(x.row_step - v) ? sigmoid(z) : Vec<T>{};
      Vec<T> error = output - load_row(x, y, v);
      squares += error * error;
      if (squashes) error *= output * (1 - output);
      store(sums.row(y) + v, error);
      return error;
    });
    *job_.squares += across_lanes<Sum<T>>(squares)[0];
  }

  FC_NOINLINE void find_deltas(const Matrix<T> hidden, Index rows) {
    const T* slope = matrix<T>(job_.slope).values;
    fill_and_sum(deltas_, rows, job_.hidden_sums, [=, delta = delta_](Index y, Index h) FC_LAMBDA_INLINE {
      const Vec<T> activation = load<T>(hidden.row(y) + h);
      return (load<T>(delta.row(y) + h) + load<T>(slope + h)) * (activation * (1 - activation));
    });
  }

  const AutoencoderPass& job_;
  const Index visible_, units_;
  Panels<T> weight_, backward_, errors_, deltas_;
  const Matrix<T> error_, delta_;
};

template <class Pass>
Status run_pass(const AutoencoderPass& job) {
  Arena size;
  Pass(job, size);
  return parallel_for(1, 1, size.used(), [&](Index, Worker& worker) {
    Arena arena(worker.scratch);
    Pass(job, arena).run();
  });
}

}  // namespace

Status FC_ISA::autoencoder_pass(const AutoencoderPass& job) {
  const bool single = job.x.dtype == DType::f32;
  if (job.backward.data) return single ? run_pass<Decoder<float>>(job) : run_pass<Decoder<double>>(job);
  return single ? run_pass<Encoder<float>>(job) : run_pass<Encoder<double>>(job);
}

}  // namespace fastconv
