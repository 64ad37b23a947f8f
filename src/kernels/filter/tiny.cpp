// Works on a copy of the whole array in float64, one line at a time.
#include "kernels/filter/tiny.hpp"

#include "kernels/filter/separable_output.hpp"
#include "kernels/filter/separable_sums.hpp"
#include "kernels/io/pack.hpp"

namespace fastconv {
namespace {

constexpr Index L = kLanes<double>;

// Calls visit(its start, its first element's number) for each row.
template <class Visitor>
void for_each_row(const Array& array, Index count, Visitor visit) {
  const int last = array.rank - 1;
  Index index[kMaxRank] = {};
  char* row = array.data;
  for (Index first = 0; first < count; first += array.shape[last]) {
    visit(row, first);
    for (int a = last - 1; a >= 0; row -= array.shape[a] * array.strides[a], index[a--] = 0) {
      row += array.strides[a];
      if (++index[a] < array.shape[a]) break;
    }
  }
}

FC_INLINE void copy_line(const double* source, Index from, Index count, double* target, Index to) {
  if (from == 1 && to == 1) return copy_run<double>(source, count, target);
  for (Index i = 0; i < count; ++i) target[i * to] = source[i * from];
}

// A long window is the end of one group of `size` values and the start of the next.
template <class Combine>
void combine_windows(const double* line, Index size, Index count, double* results, Combine combine) {
  if (size <= 12) {
    for (Index i = 0; i < count; i += L) {
      Vec<double> value = load<double>(line + i);
      for (Index k = 1; k < size; ++k) value = combine(value, load<double>(line + i + k));
      store(results + i, value);
    }
    return;
  }
  for (Index first = 0; first < count; first += size) {
    const Index windows = min(size, count - first);
    double end = line[first + size - 1];
    for (Index i = size - 1; i >= 0; end = combine(end, line[first + max<Index>(--i, 0)])) {
      if (i < windows) results[first + i] = end;
    }
    double start = 0;
    for (Index i = 1; i < windows; ++i) {
      const double newest = line[first + size + i - 1];
      start = i == 1 ? newest : combine(start, newest);
      results[first + i] = combine(results[first + i], start);
    }
  }
}

class TinyLines {
 public:
  explicit TinyLines(const TinyFilter& job) : job_(job) {}

  // False for weights that are mirrored only up to round-off.
  bool read_weights() {
    const Index size = job_.weights.shape[0], step = job_.weights.strides[0];
    const bool reversed = job_.operation == TinyOperation::convolve;
    run_reader<double>(job_.weights)(job_.weights.data + reversed * (size - 1) * step,
                                     reversed ? -step : step, size, weights_);
    double uneven = 0, even = 0;
    for (Index k = 0; k < size; ++k) offsets_[k] = k;
    for (Index k = 0; k < size / 2; ++k) {
      uneven = max_keeping_nan(uneven, __builtin_fabs(weights_[k] - weights_[size - 1 - k]));
      even = max_keeping_nan(even, __builtin_fabs(weights_[k] + weights_[size - 1 - k]));
    }
    form_ = size % 2 == 0 ? LineForm::in_order
            : uneven == 0 ? LineForm::symmetric
            : even == 0   ? LineForm::antisymmetric
                          : LineForm::in_order;
    return size % 2 == 0 || ((uneven == 0 || uneven > 1e-15) && (even == 0 || even > 1e-15));
  }

  // The elements of a line lie `step` apart.
  void filter_axis(const LinePass& pass, double* values, Index total, Index count, Index step) {
    pass_ = pass;
    const Index halo = pass_.size - 1, before = pass_.before, length = count + halo;
    // Past its first period, a long window's margin repeats itself.
    const Index period = pass_.boundary == Boundary::wrap      ? count
                         : pass_.boundary == Boundary::reflect ? 2 * count
                         : pass_.boundary == Boundary::mirror  ? max<Index>(2 * count - 2, 1)
                                                               : length;
    for (Index i = 0; i < halo; ++i) {
      const Index side = i < before ? 0 : before, position = i - before + (i >= before) * count;
      places_[i] = i - side < period ? fold(position, count, pass_.boundary) : places_[i - period];
    }
    store(line_ + length, Vec<double>{});
    for (double* block = values; block < values + total; block += count * step) {
      for (double* first = block; first < block + step; ++first) {
        copy_line(first, step, count, line_ + before, 1);
        for (Index i = 0; i < halo; ++i)
          line_[i + (i >= before) * count] = places_[i] < 0 ? job_.fill : first[places_[i] * step];
        filter_line(count);
        copy_line(results_, 1, count, first, step);
      }
    }
  }

 private:
  template <LineForm Form>
  void weigh(Index count) {
    for (Index i = 0; i < count; i += L) {
      Vec<double> sums[1];
      sum_along<Form>(sums, line_ + i, offsets_, weights_, pass_.size);
      store(results_ + i, sums[0]);
    }
  }

  void filter_line(Index count) {
    const Index size = pass_.size;
    if (job_.operation == TinyOperation::mean) {
      combine_windows(line_, size, count, results_, [](auto a, auto b) { return a + b; });
      for (Index i = 0; i < count; ++i) results_[i] /= size;
    } else if (job_.operation == TinyOperation::minimum) {
      combine_windows(line_, size, count, results_, [](auto a, auto b) { return min(a, b); });
    } else if (job_.operation == TinyOperation::maximum) {
      combine_windows(line_, size, count, results_, [](auto a, auto b) { return max(a, b); });
    } else if (form_ == LineForm::in_order) {
      weigh<LineForm::in_order>(count);
    } else {
      form_ == LineForm::symmetric ? weigh<LineForm::symmetric>(count)
                                   : weigh<LineForm::antisymmetric>(count);
    }
  }

  const TinyFilter& job_;
  LinePass pass_;
  LineForm form_ = LineForm::mean;
  double weights_[kMostTinyTaps], line_[kMostTiny + kMostTinyTaps + L], results_[kMostTiny + L];
  Index offsets_[kMostTinyTaps];
  std::int16_t places_[kMostTinyTaps];
};

}  // namespace

Status FC_ISA::filter_tiny(const TinyFilter& job) {
  const Array &x = job.x, &out = job.out;
  const int last = x.rank - 1;
  Index total = 1;
  for (int a = 0; a <= last; ++a) total *= x.shape[a];
  TinyLines lines(job);
  double values[kMostTiny];
  const RunReader<double> read = run_reader<double>(x);
  for_each_row(x, total,
               [&](char* row, Index first) { read(row, x.strides[last], x.shape[last], values + first); });
  bool suits = !job.weights.data || lines.read_weights();
  if (job.operation == TinyOperation::minimum || job.operation == TinyOperation::maximum) {
    // Not for a NaN, or an integer that has been rounded.
    const double limit = x.dtype < DType::f32 ? 0x1p53 - 1 : __builtin_inf();
    for (Index i = 0; i < total; ++i) suits &= __builtin_fabs(values[i]) <= limit;
  }
  if (!(*job.done = suits)) return Status::ok;
  for (Index a = 0, step = total; a <= job.last_axis; ++a) {
    step /= x.shape[a];
    if (a < job.first_axis) continue;
    lines.filter_axis(job.passes[a], values, total, x.shape[a], step);
    if (a < job.last_axis) run_rounder<double>(out.dtype)(values, total);
  }
  const RunWriter<double> write = run_writer<double>(out);
  for_each_row(out, total, [&](char* row, Index first) {
    write(values + first, out.shape[last], row, out.strides[last]);
  });
  return Status::ok;
}

}  // namespace fastconv
