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
  TileWorker(const SpectralRows& plan, const TileFft<T>& fft, Arena& arena)
      : plan_(plan),
        problem_(plan.problem),
        fft_(fft),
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
    pack_input(input, nullptr) ? convolve_guarded(input, output) : convolve(input, output, nullptr, nullptr);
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

  bool pack(const Source<T>& source, const Placement& window, T scale, const Outliers<T>* outliers,
            Complex<T>* tile) {
    bool suspect = false;
    stage(fft_.bands, [&](Index first, Index last, const Lines<T>& lines) {
      if (pack_rows(fft_, source, window, scale, outliers, first * L, last * L, tile, lines.rows)) {
        __atomic_store_n(&suspect, true, __ATOMIC_RELAXED);
      }
    });
    return suspect;
  }

  bool pack_input(Placement window, const Outliers<T>* outliers) {
    const Source<T> source(problem_.x, problem_.boundary);
    bool suspect = false;
    for (Index c = 0; c < channels_; ++c, ++window.channel) {
      suspect |= pack(source, window, 1, outliers ? outliers + c : nullptr, tiles_ + c * tile_size_);
    }
    return suspect;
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
      pack(source, window, scale, nullptr, tile);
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

  void convolve(const Placement& input, Placement output, const Outliers<T>* outliers, Taps<T>* taps) {
    for (Index c = 0; c < channels_; ++c) {
      transform_strips(Direction::forward, tiles_ + c * tile_size_, input.strips);
    }
    stage(fft_.bands, [&](Index first, Index last, const Lines<T>& lines) {
      for (Index band = first; band < last; ++band) multiply_band(band, input.strips, output.strips, lines);
    });
    for (Index f = 0; f < filters_; ++f, ++output.channel) {
      Complex<T>* tile = tiles_ + f * tile_size_;
      transform_strips(Direction::inverse, tile, output.strips);
      const Finish<T> finish = {element_or_zero<T>(problem_.bias, output.channel), problem_.activation,
                                outliers ? channels_ : 0, outliers, taps};
      for (Index c = 0; c < finish.channels; ++c) {
        if (outliers[c].needs_taps) taps[c].read(problem_.weight, output.channel, c);
      }
      stage(fft_.bands, [&](Index first, Index last, const Lines<T>& lines) {
        unpack_rows(fft_, tile, first * L, last * L, finish, problem_.out, output, lines.rows);
      });
    }
  }

  FC_NOINLINE void convolve_guarded(const Placement& input, const Placement& output) {
    if (status_ != Status::ok) return;
    const auto allocate = [&](Arena& arena, Outliers<T>& outliers, Taps<T>& taps) {
      outliers.allocate(arena, shape_, kernel_);
      taps.allocate(arena, kernel_[0] * kernel_[1], kernel_[2]);
    };
    Arena one_channel;
    Outliers<T> no_outliers;
    Taps<T> no_taps;
    allocate(one_channel, no_outliers, no_taps);
    const Scratch scratch(channels_ * (one_channel.used() + sizeof no_outliers + sizeof no_taps) + 128);
    if (!scratch.data) return void(status_ = Status::no_memory);
    Arena arena(scratch.data);
    Outliers<T>* outliers = arena.take<Outliers<T>>(channels_);
    Taps<T>* taps = arena.take<Taps<T>>(channels_);
    const Source<T> source(problem_.x, problem_.boundary);
    bool found = false;
    for (Index c = 0; c < channels_; ++c) {
      allocate(arena, outliers[c], taps[c]);
      const char* volume = source.volume(input.image, input.channel + c);
      const Index packed = fft_.folded ? shape_[2] : input.strips.last * L;
      for (Index row = 0; row < shape_[0] * shape_[1]; ++row) {
        const Position at = {row / shape_[1], row % shape_[1], 0};
        T* values = outliers[c].values + row * shape_[2];
        const Index count = lies_in(at, input.size) ? min(packed, round_up(input.size.x, fft_.width)) : 0;
        source.read_line(source.line(volume, input.origin.z + at.z, input.origin.y + at.y),
                         {input.origin.x, 1, count}, values);
        fill_run(values + count, shape_[2] - count, T(0));
      }
      found |= outliers[c].find();
    }
    if (found) pack_input(input, outliers);
    convolve(input, output, found ? outliers : nullptr, taps);
  }

  const SpectralRows& plan_;
  const RowProblem& problem_;
  const TileFft<T>& fft_;
  const Index channels_, filters_;  // of one group
  const Index* const kernel_;
  const Index shape_[3];  // of the real tile
  const Strips filter_strips_;
  const Index tile_size_, filter_size_, line_bytes_;
  char* const own_lines_;
  Complex<T>*const tiles_, *const filter_tiles_;
  Status status_ = Status::ok;
};

// Whether each weight is finite, and the largest so moderate that its spectrum keeps every digit.
template <class T>
bool are_ordinary(const Array& weight) {
  using Guard = Guard<T>;
  constexpr Index kPiece = 512;
  const RunReader<T> read = run_reader<T>(weight);
  const Index* shape = weight.shape;
  typename Guard::Magnitude peak = 0;
  for (Index plane = 0; plane < shape[0] * shape[1] * shape[2]; ++plane) {
    const Index volume = plane / shape[2];
    const char* corner = address_of(weight, volume / shape[1], volume % shape[1], plane % shape[2], 0, 0);
    for (Index y = 0; y < shape[3]; ++y) {
      for (Index x = 0; x < shape[4]; x += kPiece) {
        T piece[kPiece];
        const Index count = min(kPiece, shape[4] - x);
        read(corner + y * weight.strides[3] + x * weight.strides[4], weight.strides[4], count, piece);
        for (Index i = 0; i < count; ++i) peak = max(peak, Guard::magnitude(piece[i]));
      }
    }
  }
  const int exponent = peak >> Guard::kMantissa;
  return peak == 0 || (exponent > 2 * Guard::kMantissa && exponent < Guard::kUnsafe);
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
  *problem.finite_weights = are_ordinary<T>(problem.weight);
  if (!*problem.finite_weights) return Status::ok;
  const TileFft<T>& fft = *reinterpret_cast<const TileFft<T>*>(plan.tables);
  Index tasks = problem.groups * problem.out.shape[0];
  for (int a = 0; a < 3; ++a) tasks *= ceil_div(problem.out.shape[a + 2], plan.step[a]);
  Arena size;
  TileWorker<T>(plan, fft, size);
  // Shared tiles go through the pool's loop too, on one thread, because that is where Ctrl-C is noticed.
  int failure = int(Status::ok);
  const Status status = parallel_for(
      tasks, plan.share_tiles ? 1 : problem.threads, size.used(), [&](Index task, Worker& worker) {
        if (Status(__atomic_load_n(&failure, __ATOMIC_RELAXED)) != Status::ok) return;
        Arena arena(worker.scratch);
        const Status own = TileWorker<T>(plan, fft, arena).run(task, worker.holds);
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
