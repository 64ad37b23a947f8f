// Overlap-save convolution, one tile at a time. Small tiles are dealt out to the threads; all threads work
// together on each stage of a large one.
#include <new>

#include "kernels/rows/tile_io.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"

namespace fastconv {
namespace {

// Room for the transforms of one thread.
template <class T>
struct Lines {
  Lines(Arena&& arena, const TileFft<T>& fft, Index channels)
      : work(arena.take<Complex<T>>(fft.work_size)),
        spectra(arena.take<Complex<T>>(channels * fft.width)),
        sum(arena.take<Complex<T>>(fft.width)),
        filter(arena.take<Complex<T>>(fft.width)),
        rows(arena.take<T>(2 * fft.width)),
        bytes(arena.used()) {}

  Complex<T>*work, *spectra, *sum, *filter;
  T* rows;
  Index bytes;
};

// Runs the stages of one tile after another, alone or with the pool.
template <class T>
class TileWorker {
 public:
  TileWorker(const SpectralRows& plan, const TileFft<T>& fft, const FilterTraits<T>* traits, Arena& arena)
      : plan_(plan),
        problem_(plan.problem),
        fft_(fft),
        traits_(traits),
        channels_(problem_.weight.shape[1]),
        filters_(problem_.weight.shape[0] / problem_.groups),
        kernel_(problem_.weight.shape + 2),
        shape_{fft.depth, fft.folded ? 1 : 2 * fft.height,
               fft.folded ? 2 * fft.height * fft.width : fft.width},
        filter_strips_{0, min(fft.strips, ceil_div(kernel_[2], L))},
        tile_size_(fft.strips * fft.strip_pitch),
        filter_size_(plan.keep_spectra ? tile_size_ : filter_strips_.last * fft.strip_pitch),
        line_bytes_(Lines<T>(Arena(), fft, channels_).bytes),
        own_lines_(arena.take<char>(plan.share_tiles ? 0 : line_bytes_)),
        tiles_(arena.take<Complex<T>>(max(channels_, filters_) * tile_size_)),
        filter_tiles_(arena.take<Complex<T>>(channels_ * filters_ * filter_size_)) {}

  // `held` is the group whose filters the scratch holds.
  Status run(Index task, Index& held) {
    Index start[3], size[3];
    for (int a = 2; a >= 0; --a) {
      const Index length = problem_.out.shape[a + 2], count = ceil_div(length, plan_.step[a]);
      start[a] = task % count * plan_.step[a], task /= count;
      size[a] = min(plan_.step[a], length - start[a]);
    }
    const Index image = task % problem_.out.shape[0], group = task / problem_.out.shape[0];
    if (held != group) transform_filters(held = group);
    const Placement input = input_window(image, group, start, size);
    const Placement output = {image,
                              group * filters_,
                              {start[0], start[1], start[2]},
                              {size[0], size[1], size[2]},
                              {0, min(fft_.strips, ceil_div(size[2], L))},
                              streams_from_memory(problem_.out, problem_.cached_bytes)};
    const Source<T> source(problem_.x, problem_.boundary);
    const Outputs<T> box = {
        source,           source.volume(image, input.channel), channels_,
        problem_.windows, {start[0], start[1], start[2]},      {size[0], size[1], size[2]}};
    const Extremes data = pack_input(input, nullptr);
    bool scaled = false;
    for (Index f = 0; f < filters_; ++f) scaled |= traits_[output.channel + f].root != 1;
    const bool rounded = problem_.out.dtype < DType::f32;  // to the exact integers
    const bool plain = rounded || (!scaled && passes_screen(box, data.peak, Levels<T>::kFourierRange));
    plain ? convolve_plainly(input, output, data) : convolve_guarded(input, output, data, box);
    return status_;
  }

 private:
  static constexpr Index L = kLanes<T>;

  // Calls body(first, last, lines) for ranges that cover [0, count).
  template <class Body>
  void stage(Index count, Body body) {
    if (!plan_.share_tiles) return body(0, count, Lines<T>(Arena(own_lines_), fft_, channels_));
    if (status_ != Status::ok || count <= 0) return;
    status_ = parallel_for(count, problem_.threads, line_bytes_, [&](Index i, Worker& worker) {
      body(i, i + 1, Lines<T>(Arena(worker.scratch), fft_, channels_));
    });
  }

  Placement input_window(Index image, Index group, const Index* start, const Index* size) const {
    const auto origin = [&](int a) { return start[a] - problem_.windows[a].before; };
    const auto reach = [&](int a) { return min(shape_[a], size[a] + kernel_[a] - 1); };
    Inside columns = {0, fft_.folded ? fft_.width : reach(2)};
    if (problem_.boundary == Boundary::constant && !fft_.folded) {
      columns = inside({origin(2), 1, reach(2)}, problem_.x.shape[4]);
    }
    return {image,
            group * channels_,
            {origin(0), origin(1), origin(2)},
            {reach(0), reach(1), reach(2)},
            {columns.first / L, ceil_div(columns.last, L)},
            streams_from_memory(problem_.x, problem_.cached_bytes)};
  }

  Extremes pack(const Source<T>& source, const Placement& window, T scale, const Limiter<T>* limiter,
                Complex<T>* tile) {
    int peak = 0, negative = 0;
    stage(fft_.bands, [&](Index first, Index last, const Lines<T>& lines) {
      const Extremes own =
          pack_rows(fft_, source, window, scale, limiter, first * L, last * L, tile, lines.rows);
      if (own.negative) __atomic_store_n(&negative, 1, __ATOMIC_RELAXED);
      for (int seen = 0; own.peak > seen;) {
        if (__atomic_compare_exchange_n(&peak, &seen, own.peak, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
          break;
      }
    });
    return {Level(peak), negative != 0};
  }

  Extremes pack_input(Placement window, const Limiter<T>* limiter) {
    const Source<T> source(problem_.x, problem_.boundary);
    Extremes data;
    for (Index c = 0; c < channels_; ++c, ++window.channel)
      data.add(pack(source, window, 1, limiter, tiles_ + c * tile_size_));
    return data;
  }

  void transform_strips(Direction direction, Complex<T>* tile, Strips used) {
    stage(used.last - used.first, [&](Index first, Index last, const Lines<T>& lines) {
      for (Index s = used.first + first; s < used.first + last; ++s) {
        fft_.transform_strip(direction, tile + s * fft_.strip_pitch, lines.work);
      }
    });
  }

  // A filter that serves one tile stays half transformed, in its few strips, until each band is needed.
  void transform_filters(Index group) {
    const Source<T> source(problem_.weight);
    const T scale = T(1) / T(fft_.depth * fft_.height * fft_.width);
    for (Index pair = 0; pair < filters_ * channels_; ++pair) {
      const Placement window = {group * filters_ + pair / channels_,
                                pair % channels_,
                                {},
                                {kernel_[0], kernel_[1], kernel_[2]},
                                filter_strips_};
      Complex<T>*kept = filter_tiles_ + pair * filter_size_, *tile = plan_.keep_spectra ? tiles_ : kept;
      const T root = traits_[window.image].root;
      const Limiter<T> ordinary = {broadcast(Levels<T>::kNoSign), broadcast(1 / root / root)};
      pack(source, window, scale, root == 1 ? nullptr : &ordinary, tile);
      transform_strips(Direction::forward, tile, filter_strips_);
      if (!plan_.keep_spectra) continue;
      stage(fft_.bands, [&](Index first, Index last, const Lines<T>& lines) {
        for (Index band = first; band < last; ++band) {
          fft_.band_to_line(tile, filter_strips_, band, kept + band * fft_.width, lines.work);
        }
      });
    }
  }

  void multiply_band(Index band, Strips input, Strips output, const Lines<T>& lines) const {
    const Index width = fft_.width;
    for (Index c = 0; c < channels_; ++c) {
      fft_.band_to_line(tiles_ + c * tile_size_, input, band, lines.spectra + c * width, lines.work);
    }
    for (Index f = 0; f < filters_; ++f) {
      Complex<T>* sum = f == filters_ - 1 ? lines.spectra : lines.sum;
      for (Index c = 0; c < channels_; ++c) {
        const Complex<T>* filter = filter_tiles_ + (f * channels_ + c) * filter_size_;
        if (!plan_.keep_spectra) fft_.band_to_line(filter, filter_strips_, band, lines.filter, lines.work);
        const Complex<T>* w = plan_.keep_spectra ? filter + band * width : lines.filter;
        const Complex<T>* x = lines.spectra + c * width;
        for (Index i = 0; i < width; ++i) {
          Complex<T> product = x[i].times(w[i].re, -w[i].im);
          if (c > 0) product = product + sum[i];
          sum[i].re = product.re, sum[i].im = product.im;
        }
      }
      fft_.line_to_band(sum, band, output, tiles_ + f * tile_size_, lines.work);
    }
  }

  // Transforms the packed tile, and gives each filter's rows to the visitor that visit(filter, a spare line)
  // makes.
  template <class Visitor>
  void convolve(const Placement& input, const Placement& output, Visitor visit) {
    for (Index c = 0; c < channels_; ++c)
      transform_strips(Direction::forward, tiles_ + c * tile_size_, input.strips);
    stage(fft_.bands, [&](Index first, Index last, const Lines<T>& lines) {
      for (Index band = first; band < last; ++band) multiply_band(band, input.strips, output.strips, lines);
    });
    for (Index f = 0; f < filters_; ++f) {
      Complex<T>* tile = tiles_ + f * tile_size_;
      transform_strips(Direction::inverse, tile, output.strips);
      stage(fft_.bands, [&](Index first, Index last, const Lines<T>& lines) {
        unpack_rows(fft_, tile, first * L, last * L, output.size, visit(f, lines.rows));
      });
    }
  }

  T floor_of(Index filter, Extremes data) const {
    return data.negative ? -T(__builtin_inf()) : traits_[filter].floor;
  }

  char* target_of(const Placement& output, Index f, Position at) const {
    const Position& origin = output.origin;
    return address_of(problem_.out, output.image, output.channel + f, origin.z + at.z, origin.y + at.y,
                      origin.x + at.x);
  }

  void convolve_plainly(const Placement& input, const Placement& output, Extremes data) {
    const Array& out = problem_.out;
    const bool in_place =
        holds<T>(out) && out.strides[4] == sizeof(T) && problem_.activation == kActivation<Identity>;
    const bool prefetches = !fft_.folded && output.streams;
    convolve(input, output, [&](Index f, T* line) {
      const T floor = floor_of(output.channel + f, data),
              bias = element_or_zero<T>(problem_.bias, output.channel + f);
      return [=, &output, &out](Position at, Index count, auto unpack) FC_LAMBDA_INLINE {
        char* target = target_of(output, f, at);
        if (prefetches) prefetch_row(target, out, count);
        unpack(floor, bias, in_place ? target : reinterpret_cast<char*>(line));
        if (!in_place) finish_row(problem_, line, count, target);
      };
    });
  }

  FC_NOINLINE void convolve_guarded(const Placement& input, const Placement& output, Extremes data,
                                    const Outputs<T>& box) {
    Arena size;
    TileRepair<T>(box, filters_, size);
    const Scratch scratch(size.used());
    if (!scratch.data) status_ = Status::no_memory;
    if (status_ != Status::ok) return;
    Arena arena(scratch.data);
    TileRepair<T> repair(box, filters_, arena);
    repair.survey.look(box);
    repair.survey.set_floors(box.count[2], 0, Levels<T>::kFourierRange, data.peak);
    // In cycles. Outputs that are summed directly seldom fill their vectors.
    const RemedyPrices prices = {.pass = 55.0 * (channels_ + filters_) * tile_size_,
                                 .direct_sum = 2.0 * filters_ * (repair.taps() + 20) / L,
                                 .most_later_passes = kMostPasses};
    const Level limit =
        repair.outlier_limit(Levels<T>::kFourierRange + 6 * Levels<T>::kOctave, prices.pass / filters_);
    if (limit) repair.survey.cap(limit);
    Level ceilings[kMostPasses];
    const Remedies remedies = repair.survey.decide(Levels<T>::kFourierRange, prices, ceilings);

    for (Index pass = !remedies.first_pass; pass <= remedies.later_passes && !abandoned(); ++pass) {
      if (pass > 0) {
        Limiter<T> limiter;
        for (Index lane = 0; lane < L; ++lane) limiter.set(lane, ceilings[pass - 1]);
        pack_input(input, &limiter);
      }
      const T data_root = pass ? Levels<T>::root_of_scale(ceilings[pass - 1], Levels<T>::kOrdinaryData) : 1;
      convolve(input, output, [&](Index f, T* line) {
        const T floor = floor_of(output.channel + f, data),
                root = data_root * traits_[output.channel + f].root;
        return [=, &repair, &box](Position at, Index count, auto unpack) FC_LAMBDA_INLINE {
          unpack(floor, 0, line);
          repair.keep(f, at.z * box.count[1] + at.y, at.x, line, count, kFirstPass - pass, root);
        };
      });
    }

    if (remedies.direct) repair.read_input(limit);
    for (Index f = 0; f < filters_ && remedies.direct; ++f)
      repair.sum_directly(f, problem_.weight, output.channel + f);
    const bool adds_terms = limit || remedies.infinities;
    if (adds_terms) repair.read_input();
    for (Index f = 0; f < filters_; ++f) {
      if (adds_terms)
        repair.add_terms(f, problem_.weight, output.channel + f, limit ? limit : Levels<T>::kInfinite - 1);
      const T bias = element_or_zero<T>(problem_.bias, output.channel + f);
      stage(ceil_div(repair.rows(), L), [&](Index first, Index last, const Lines<T>&) {
        for (Index row = first * L; row < min(last * L, repair.rows()); ++row) {
          finish_row(problem_, repair.finished(f, row, bias), box.count[2],
                     target_of(output, f, {row / box.count[1], row % box.count[1], 0}));
        }
      });
    }
  }

  const SpectralRows& plan_;
  const RowProblem& problem_;
  const TileFft<T>& fft_;
  const FilterTraits<T>* const traits_;  // of each filter
  const Index channels_, filters_;       // of one group
  const Index* const kernel_;
  const Index shape_[3];  // of the real tile
  const Strips filter_strips_;
  const Index tile_size_, filter_size_, line_bytes_;
  char* const own_lines_;
  Complex<T>*const tiles_, *const filter_tiles_;
  Status status_ = Status::ok;
};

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
  TileWorker<T>(plan, fft, traits, size);
  // Shared tiles go through the pool's loop too, on one thread, because that is where Ctrl-C is noticed.
  int failure = int(Status::ok);
  const Status status = parallel_for(
      tasks, plan.share_tiles ? 1 : problem.threads, size.used(), [&](Index task, Worker& worker) {
        if (Status(__atomic_load_n(&failure, __ATOMIC_RELAXED)) != Status::ok) return;
        Arena arena(worker.scratch);
        const Status own = TileWorker<T>(plan, fft, traits, arena).run(task, worker.holds);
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
