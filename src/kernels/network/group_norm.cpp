// One pass finds the moments of runs of pixels, and a second applies them. Each lane is a channel.
#include "kernels/network/group_norm.hpp"

#include "kernels/arena.hpp"
#include "kernels/math/activation.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

constexpr Index kRunValues = 1 << 15, kShortestRun = 64, kLongestRun = 1024;
constexpr Index kRowsTogether = 8;  // their sums stay in registers
constexpr Index kLeastValuesForAThread = 1 << 15;

template <class T>
class Normalizer {
 public:
  explicit Normalizer(const GroupNorm& job)
      : job_(job),
        images_(job.x.shape[0]),
        pixels_(job.x.shape[1]),
        channels_(job.x.shape[2]),
        width_(round_up(channels_, kLanes<T>)),
        run_length_(min(max(kRunValues / channels_, kShortestRun), kLongestRun)),
        runs_(ceil_div(pixels_, run_length_)) {}

  Status run() {
    const Scratch scratch(carve(Arena()));
    if (!scratch.data) return Status::no_memory;
    carve(Arena(scratch.data));
    const int threads = min<Index>(job_.threads, 1 + images_ * pixels_ * channels_ / kLeastValuesForAThread);
    const auto in_parallel = [&](Index tasks, void (Normalizer::*part)(Index) const) {
      return parallel_for(tasks, threads, 0, [&](Index task, Worker&) { (this->*part)(task); });
    };
    void (Normalizer::*apply)(Index) const = nullptr;
    Activations::visit(job_.activation, [&](auto entry) { apply = &Normalizer::apply_run<decltype(entry)>; });
    Status status = in_parallel(images_ * runs_, &Normalizer::measure_run);
    if (status == Status::ok) status = in_parallel(images_, &Normalizer::combine_runs);
    return status == Status::ok ? in_parallel(images_ * runs_, apply) : status;
  }

 private:
  Index carve(Arena arena) {
    moments_ = arena.take<double>(images_ * runs_ * 2 * width_);
    terms_ = arena.take<T>(images_ * 3 * width_);
    return arena.used();
  }

  Index length_of(Index run) const { return min(run_length_, pixels_ - run % runs_ * run_length_); }

  char* start_of(Index run, const Array& array) const {
    return array.data + run / runs_ * array.strides[0] + run % runs_ * run_length_ * array.strides[1];
  }

  // The sums are in double and about the run's first pixel, so that neither a large offset nor the square
  // of a large float costs any accuracy.
  void measure_run(Index run) const {
    constexpr Index L = kLanes<double>;
    const Index length = length_of(run), pitch = job_.x.strides[1], channels = channels_;
    const char* const first = start_of(run, job_.x);
    double* const sums = moments_ + run * 2 * width_;
    double* const squares = sums + width_;
    __builtin_memset(sums, 0, 2 * width_ * sizeof(double));
    for (Index start = 0; start < length; start += kRowsTogether) {
      const Index stop = min(start + kRowsTogether, length);
      const auto add = [&](Index c, auto read) {
        const char* const column = first + c * sizeof(T);
        const Vec<double> origin = read(column);
        Vec<double> sum = {}, square = {};
        for (Index row = start; row < stop; ++row) {
          const Vec<double> deviation = read(column + row * pitch) - origin;
          sum += deviation, square += deviation * deviation;
        }
        store(sums + c, load<double>(sums + c) + sum);
        store(squares + c, load<double>(squares + c) + square);
      };
      Index c = 0;
      for (; c + L <= channels; c += L) add(c, [](const char* at) { return load_widened<double, T>(at); });
      if (c < channels)
        add(c, [&](const char* at) { return load_first_widened<double, T>(at, channels - c); });
    }
    for (Index c = 0; c < channels; ++c) {  // into the mean, and the squares about it
      const double shift = sums[c] / length;
      squares[c] -= sums[c] * shift;
      sums[c] = reinterpret_cast<const T*>(first)[c] + shift;
    }
  }

  void combine_runs(Index image) const {
    const Index members = channels_ / job_.groups;
    const T* const weight = reinterpret_cast<const T*>(job_.weight.data);
    const T* const bias = reinterpret_cast<const T*>(job_.bias.data);
    T* const terms = terms_ + image * 3 * width_;
    __builtin_memset(terms, 0, 3 * width_ * sizeof(T));
    for (Index first = 0; first < channels_; first += members) {
      const auto average = [&](auto term) {
        double total = 0;
        for (Index run = 0; run < runs_; ++run) {
          const double* const means = moments_ + (image * runs_ + run) * 2 * width_;
          const double length = min(run_length_, pixels_ - run * run_length_);
          for (Index c = first; c < first + members; ++c) total += term(length, means[c], means[width_ + c]);
        }
        return total / (pixels_ * members);
      };
      const double mean = average([](double length, double own, double) { return length * own; });
      const double variance = average([&](double length, double own, double squares) {
        return squares + length * (own - mean) * (own - mean);
      });
      const double inverse_deviation = 1 / __builtin_sqrt(variance + job_.epsilon);
      for (Index c = first; c < first + members; ++c) {
        const double gain = weight ? weight[c] * inverse_deviation : inverse_deviation;
        terms[c] = mean;
        terms[width_ + c] = gain;
        terms[2 * width_ + c] = (bias ? bias[c] : 0) - (mean - terms[c]) * gain;
      }
    }
  }

  template <class A>
  void apply_run(Index run) const {
    constexpr Index L = kLanes<T>;
    const Index channels = channels_, width = width_;
    const Index source_pitch = job_.x.strides[1], target_pitch = job_.out.strides[1];
    const T* const terms = terms_ + run / runs_ * 3 * width;
    const Vec<T> parameter = broadcast(T(job_.activation_parameter));
    const auto result = [&](Vec<T> x, Index c) {
      const Vec<T> z = (x - load<T>(terms + c)) * load<T>(terms + width + c) + load<T>(terms + 2 * width + c);
      return A::apply(z * T(A::kPrescale), parameter);
    };
    const char* source = start_of(run, job_.x);
    char* target = start_of(run, job_.out);
    for (Index rows = length_of(run); rows > 0; --rows, source += source_pitch, target += target_pitch) {
      Index c = 0;
      for (; c + L <= channels; c += L)
        store(target + c * sizeof(T), result(load<T>(source + c * sizeof(T)), c));
      if (const Index rest = channels - c)
        store_first(target + c * sizeof(T), result(load_first<T>(source + c * sizeof(T), rest), c), rest);
    }
  }

  const GroupNorm& job_;
  const Index images_, pixels_, channels_, width_, run_length_, runs_;
  double* moments_;  // [image][run][mean, squares][width]
  T* terms_;         // [image][centre, gain, offset][width]
};

}  // namespace

Status FC_ISA::group_norm(const GroupNorm& job) {
  return job.x.dtype == DType::f32 ? Normalizer<float>(job).run() : Normalizer<double>(job).run();
}

}  // namespace fastconv
