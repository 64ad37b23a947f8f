// Each output is a dot product of its phase's taps with a run of the input. A task packs the input of one
// block of outputs, and makes a vector of them at a time.
#include "kernels/arena.hpp"
#include "kernels/io/pack.hpp"
#include "kernels/io/sink.hpp"
#include "kernels/polyphase/interface.hpp"
#include "kernels/simd/tile.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

constexpr Index kBlockOutputs = 2048, kBlockInputs = 4096, kTaskProducts = Index(1) << 24;

// Lane i of the result is the sum of the lanes of vector i.
template <int Block = 1, class V>
FC_INLINE V lane_sums(V* vectors) {
  constexpr int L = kLanes<Element<V>>;
  if constexpr (Block == L) {
    return vectors[0];
  } else {
    FC_UNROLL
    for (int i = 0; i < L / Block / 2; ++i) {
      const V a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = shuffle<Alternate<L, Block, 0>>(a, b) + shuffle<Alternate<L, Block, 1>>(a, b);
    }
    return lane_sums<2 * Block>(vectors);
  }
}

template <class T>
class Resampler {
 public:
  explicit Resampler(const Polyphase& plan)
      : plan_(plan),
        count_(plan.out.shape[4]),
        lines_(plan.out.shape[2] * plan.out.shape[3]),
        longest_(ceil_div(plan.taps.shape[0], plan.up)),
        whole_((longest_ - 1) / L * L),
        period_(round_up(L, plan.up / gcd(plan.up, plan.down))),
        stride_(period_ * plan.down / plan.up),
        listed_(min(period_, count_) + L),
        sparse_(plan.down / plan.up >= longest_) {
    const Index most = min(sparse_ ? kBlockOutputs : min(kBlockOutputs, kBlockInputs * plan.up / plan.down),
                           kTaskProducts / longest_);
    block_ = round_up(min(max<Index>(most, 1), count_), L);
    // Interleaved signals share cache lines, and short ones share a task.
    together_ = max<Index>(min<Index>(plan.out.shape[3], 4), most / block_);
  }

  Status run() {
    Arena shared_size, own_size;
    allocate(shared_size);
    const Scratch shared(shared_size.used());
    if (!shared.data) return Status::no_memory;
    Arena arena(shared.data);
    allocate(arena);
    list_phases();
    buffers(own_size);
    const Index blocks = ceil_div(count_, block_);
    return parallel_for(blocks * ceil_div(lines_, together_), plan_.threads, own_size.used(),
                        [&](Index task, Worker& worker) {
                          run_task(task / blocks * together_, task % blocks * block_, worker);
                        });
  }

 private:
  static constexpr Index L = kLanes<T>;
  using Mask = decltype(Vec<T>{} < Vec<T>{});

  struct Buffers {
    T *inputs, *sums;
  };

  void allocate(Arena& arena) {
    firsts_ = arena.take<Index>(listed_);
    taps_ = arena.take<Vec<T>>(listed_ * (whole_ / L + 1));
    masks_ = arena.take<Mask>(listed_);
    one_phase_ = arena.take<T>(whole_ + L);
  }

  Buffers buffers(Arena& arena) const {
    return {arena.take<T>(sparse_ ? L * (whole_ + L) : block_ * plan_.down / plan_.up + whole_ + 2 * L),
            arena.take<T>(block_)};
  }

  // The list runs a vector past the period, so that any vector of outputs finds its phases side by side.
  void list_phases() {
    const Index up = plan_.up, length = plan_.taps.shape[0], pitch = plan_.taps.strides[0];
    const RunReader<T> read = run_reader<T>(plan_.taps);
    for (Index m = 0; m < listed_; ++m) {
      const Index place = m * plan_.down + plan_.start, earliest = place - length + 1;
      const Index first = earliest > 0 ? ceil_div(earliest, up) : earliest / up;
      const Index tap = place - first * up, count = (tap + up) / up;
      firsts_[m] = first;
      masks_[m] = lane_numbers<T>() < T(count - whole_);
      store(one_phase_ + whole_, Vec<T>{});
      if (count > 0) read(plan_.taps.data + tap * pitch, count > 1 ? -up * pitch : pitch, count, one_phase_);
      for (Index k = 0; k <= whole_; k += L) taps_[k / L * listed_ + m] = load<T>(one_phase_ + k);
    }
  }

  // Output i of the vector reads from run_of(i) on.
  template <class RunOf>
  FC_INLINE Vec<T> sum_vector(Index phase, RunOf run_of) const {
    const T* runs[L];
    Vec<T> sums[L], total{};
    const Vec<T>*taps = taps_ + phase, *last_taps = taps + whole_ / L * listed_;
    FC_UNROLL
    for (int i = 0; i < L; ++i) {
      runs[i] = run_of(i);
      sums[i] = (Vec<T>)((Mask)load<T>(runs[i] + whole_) & masks_[phase + i]) * last_taps[i];
    }
    for (Index k = 0;;) {
      for (const Index end = min(k + kChunk * L, whole_); k < end; k += L, taps += listed_) {
        FC_UNROLL
        for (int i = 0; i < L; ++i) sums[i] += load<T>(runs[i] + k) * taps[i];
      }
      total += lane_sums(sums);
      if (k == whole_) return total;
      FC_UNROLL
      for (int i = 0; i < L; ++i) sums[i] = Vec<T>{};
    }
  }

  // Where most of the input meets no tap, each output's run is read in place, or copied alone.
  FC_NOINLINE void sum_sparsely(const Source<T>& source, const char* line, Index first, Index count,
                                Buffers own) const {
    const bool in_place = source.native && source.array.strides[4] == sizeof(T);
    for (Index m = 0, phase = first % period_, origin = first / period_ * stride_; m < count; m += L) {
      const Index* firsts = firsts_ + phase;
      const T* runs[L];
      for (Index i = 0; i < L; ++i) {
        const Index start = origin + firsts[i];
        T* copy = own.inputs + i * (whole_ + L);
        const bool is_inside = in_place && start >= 0 && start + whole_ + L <= source.array.shape[4];
        runs[i] = is_inside ? reinterpret_cast<const T*>(line) + start : copy;
        if (!is_inside) source.read_line(m + i < count ? line : nullptr, {start, 1, longest_}, copy);
      }
      store(own.sums + m, sum_vector(phase, [&](int i) FC_LAMBDA_INLINE { return runs[i]; }));
      if ((phase += L) >= period_) phase -= period_, origin += stride_;
    }
  }

  void run_task(Index first_line, Index first_output, Worker& worker) const {
    Arena arena(worker.scratch);
    const Buffers own = buffers(arena);
    const Array& out = plan_.out;
    const Source<T> source(plan_.x, plan_.boundary);
    const Index count = min(block_, count_ - first_output), first_phase = first_output % period_;
    const Samples inputs = {first_output / period_ * stride_ + firsts_[first_phase], 1,
                            round_up(count, L) * plan_.down / plan_.up + longest_ + 1};
    for (Index line = first_line; line < min(first_line + together_, lines_); ++line) {
      const Index z = line / out.shape[3], y = line % out.shape[3];
      const char* signal = source.line(source.volume(0, 0), z, y);
      if (sparse_) {
        sum_sparsely(source, signal, first_output, count, own);
      } else {
        source.read_line(signal, inputs, own.inputs);
        for (Index m = 0, phase = first_phase, origin = -firsts_[phase]; m < count; m += L) {
          const auto run_of = [&](int i)
                                  FC_LAMBDA_INLINE { return own.inputs + (origin + firsts_[phase + i]); };
          store(own.sums + m, sum_vector(phase, run_of));
          if ((phase += L) >= period_) phase -= period_, origin += stride_;
        }
      }
      write_run<T, T>(own.sums, count, address_of(out, 0, 0, z, y, first_output), out.strides[4]);
    }
  }

  const Polyphase& plan_;
  const Index count_, lines_;
  const Index longest_, whole_;  // the most taps of a phase, and those that fill vectors in every phase
  const Index period_, stride_;  // outputs, at least a vector of them, and the inputs after which all repeats
  const Index listed_;
  const bool sparse_;       // whether the outputs' runs of input do not overlap
  Index block_, together_;  // the outputs and the lines of a task
  Index* firsts_;           // the first input of each phase
  Vec<T>* taps_;            // (vector, phase), in the order of the inputs and filled up with zeros
  Mask* masks_;  // of the inputs that a phase's last vector takes, so that a NaN beside them does not spread
  T* one_phase_;
};

}  // namespace

Status FC_ISA::filter_polyphase(const Polyphase& plan) {
  return plan.out.dtype == DType::f32 ? Resampler<float>(plan).run() : Resampler<double>(plan).run();
}

}  // namespace fastconv
