// Overlap-save convolution, one tile at a time. Small tiles are dealt out to the threads; all threads work
// together on each stage of a large one.
#include <new>

#include "kernels/rows/tile_guard.hpp"

namespace fastconv {
namespace {

template <class T>
void convolve_plainly(const SpectralRows& plan, TileConvolver<T>& tile, const TilePlace& place,
                      Extremes data) {
  const RowProblem& problem = plan.problem;
  const Array& out = problem.out;
  const Placement output = tile.output_window(place);
  const bool in_place =
      holds<T>(out) && out.strides[4] == sizeof(T) && problem.activation == kActivation<Identity>;
  const bool prefetches = !plan.folded && output.streams;
  tile.convolve(tile.input_window(place), output, [&](Index f, T* line) {
    const T floor = tile.floor_of(output.channel + f, data),
            bias = element_or_zero<T>(problem.bias, output.channel + f);
    return [=, &output, &out, &problem](Position at, Index count, auto unpack) FC_LAMBDA_INLINE {
      char* target = target_of(out, output, f, at);
      if (prefetches) prefetch_row(target, out, count);
      unpack(floor, bias, in_place ? target : reinterpret_cast<char*>(line));
      if (!in_place) finish_row(problem, line, count, target);
    };
  });
}

// `held` is the group whose filters the convolver's scratch holds.
template <class T>
Status run_tile(const SpectralRows& plan, TileConvolver<T> tile, Index task, Index& held) {
  const RowProblem& problem = plan.problem;
  TilePlace place;
  Index *const start = place.start, *const size = place.size;
  for (int a = 2; a >= 0; --a) {
    const Index length = problem.out.shape[a + 2], count = ceil_div(length, plan.step[a]);
    start[a] = task % count * plan.step[a], task /= count;
    size[a] = min(plan.step[a], length - start[a]);
  }
  place.image = task % problem.out.shape[0], place.group = task / problem.out.shape[0];
  if (held != place.group) tile.transform_filters(held = place.group);
  const Placement input = tile.input_window(place);
  const Source<T> source(problem.x, problem.boundary);
  const Outputs<T> box = {source,
                          source.volume(place.image, input.channel),
                          problem.weight.shape[1],
                          problem.windows,
                          {start[0], start[1], start[2]},
                          {size[0], size[1], size[2]}};
  const Extremes data = tile.pack_input(input, nullptr);
  const Index filters = problem.weight.shape[0] / problem.groups;
  bool scaled = false;
  for (Index f = 0; f < filters; ++f) scaled |= tile.traits(place.group * filters + f).root != 1;
  const bool rounded = problem.out.dtype < DType::f32;  // to the exact integers
  if (rounded || (!scaled && passes_screen(box, data.peak, Levels<T>::kFourierRange))) {
    convolve_plainly(plan, tile, place, data);
  } else {
    convolve_guarded(plan, tile, place, data, box);
  }
  return tile.status;
}

// Returns whether every weight is finite.
template <class T>
bool describe_filters(const Array& weight, T* values, Index taps, FilterTraits<T>* traits) {
  const Index vectors = ceil_div(taps, kLanes<T>);
  for (Index filter = 0; filter < weight.shape[0]; ++filter) {
    store(values + (vectors - 1) * kLanes<T>, Vec<T>{});
    read_filters(weight, filter, 1, values);
    Screen<T> screen;
    screen.add(reinterpret_cast<const Vec<T>*>(values), vectors);
    if (screen.all().peak >= Levels<T>::kInfinite) return false;
    traits[filter] = filter_traits<T>(screen.all());
  }
  return true;
}

template <class T>
Status prepare(const SpectralRows& plan) {
  Arena arena(plan.tables);
  TileFft<T>* place = arena.take<TileFft<T>>(1);
  const TileFft<T> fft(plan, arena);
  if (place) new (place) TileFft<T>(fft);
  *plan.table_bytes = arena.used();
  return Status::ok;
}

template <class T>
Status correlate(const SpectralRows& plan) {
  const RowProblem& problem = plan.problem;
  const Index* shape = problem.weight.shape;
  const Index taps = shape[1] * shape[2] * shape[3] * shape[4], filter_bytes = round_up(taps * sizeof(T), 64);
  const Scratch described(filter_bytes + shape[0] * sizeof(FilterTraits<T>));
  if (!described.data) return Status::no_memory;
  auto* const traits = reinterpret_cast<FilterTraits<T>*>(described.data + filter_bytes);
  *problem.finite_weights =
      describe_filters(problem.weight, reinterpret_cast<T*>(described.data), taps, traits);
  if (!*problem.finite_weights) return Status::ok;
  const TileFft<T>& fft = *reinterpret_cast<const TileFft<T>*>(plan.tables);
  Index tasks = problem.groups * problem.out.shape[0];
  for (int a = 0; a < 3; ++a) tasks *= ceil_div(problem.out.shape[a + 2], plan.step[a]);
  Arena size;
  TileConvolver<T>(plan, fft, traits, size);
  // Shared tiles go through the pool's loop too, on one thread, because that is where Ctrl-C is noticed.
  int failure = int(Status::ok);
  const Status status = parallel_for(
      tasks, plan.share_tiles ? 1 : problem.threads, size.used(), [&](Index task, Worker& worker) {
        if (Status(__atomic_load_n(&failure, __ATOMIC_RELAXED)) != Status::ok) return;
        Arena arena(worker.scratch);
        const Status own = run_tile(plan, TileConvolver<T>(plan, fft, traits, arena), task, worker.holds);
        if (own != Status::ok) __atomic_store_n(&failure, int(own), __ATOMIC_RELAXED);
      });
  return status == Status::ok ? Status(failure) : status;
}

}  // namespace

Status FC_ISA::prepare_rows_spectral(const SpectralRows& plan) {
  return plan.problem.arithmetic == DType::f32 ? prepare<float>(plan) : prepare<double>(plan);
}

Status FC_ISA::correlate_rows_spectral(const SpectralRows& plan) {
  return plan.problem.arithmetic == DType::f32 ? correlate<float>(plan) : correlate<double>(plan);
}

}  // namespace fastconv
