// Convolves one tile with a group's filters, stage by stage, alone or with the pool.
#pragma once

#include "kernels/rows/tile_io.hpp"
#include "runtime/parallel.hpp"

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

// The outputs of one tile.
struct TilePlace {
  Index image, group, start[3], size[3];
};

// For a complex vector, on its way into the transform or out of it.
constexpr double kPointCycles = 55;

template <class T>
class TileConvolver {
 public:
  TileConvolver(const SpectralRows& plan, const TileFft<T>& fft, const FilterTraits<T>* traits, Arena& arena)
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

  // Calls body(first, last, lines) for ranges that cover [0, count).
  template <class Body>
  void stage(Index count, Body body) {
    if (!plan_.share_tiles) return body(0, count, Lines<T>(Arena(own_lines_), fft_, channels_));
    if (status != Status::ok || count <= 0) return;
    status = parallel_for(count, problem_.threads, line_bytes_, [&](Index i, Worker& worker) {
      body(i, i + 1, Lines<T>(Arena(worker.scratch), fft_, channels_));
    });
  }

  Placement input_window(const TilePlace& place) const {
    const Index *start = place.start, *size = place.size;
    const auto origin = [&](int a) { return start[a] - problem_.windows[a].before; };
    const auto reach = [&](int a) { return min(shape_[a], size[a] + kernel_[a] - 1); };
    Inside columns = {0, fft_.folded ? fft_.width : reach(2)};
    if (problem_.boundary == Boundary::constant && !fft_.folded) {
      columns = inside({origin(2), 1, reach(2)}, problem_.x.shape[4]);
    }
    return {place.image,
            place.group * channels_,
            {origin(0), origin(1), origin(2)},
            {reach(0), reach(1), reach(2)},
            {columns.first / L, ceil_div(columns.last, L)},
            streams_from_memory(problem_.x, problem_.cached_bytes)};
  }

  Placement output_window(const TilePlace& place) const {
    return {place.image,
            place.group * filters_,
            {place.start[0], place.start[1], place.start[2]},
            {place.size[0], place.size[1], place.size[2]},
            {0, min(fft_.strips, ceil_div(place.size[2], L))},
            streams_from_memory(problem_.out, problem_.cached_bytes)};
  }

  FC_NOINLINE Extremes pack_input(Placement window, const Limiter<T>* limiter) {
    const Source<T> source(problem_.x, problem_.boundary);
    Extremes data;
    for (Index c = 0; c < channels_; ++c, ++window.channel)
      data.add(pack(source, window, 1, limiter, tiles_ + c * tile_size_));
    return data;
  }

  // A filter that serves one tile stays half transformed, in its few strips, until each band is needed.
  FC_NOINLINE void transform_filters(Index group) {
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
    return data.negative ? -T(__builtin_inf()) : traits(filter).floor;
  }

  const FilterTraits<T>& traits(Index filter) const { return traits_[filter]; }
  double pass_cycles() const { return kPointCycles * (channels_ + filters_) * tile_size_; }

  Status status = Status::ok;

 private:
  static constexpr Index L = kLanes<T>;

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

  void transform_strips(Direction direction, Complex<T>* tile, Strips used) {
    stage(used.last - used.first, [&](Index first, Index last, const Lines<T>& lines) {
      for (Index s = used.first + first; s < used.first + last; ++s) {
        fft_.transform_strip(direction, tile + s * fft_.strip_pitch, lines.work);
      }
    });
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
};

}  // namespace
}  // namespace fastconv
