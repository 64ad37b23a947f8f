// Winograd tiles of every size, as passes along one axis at a time.
#pragma once

#include "kernels/layer/squares.hpp"

namespace fastconv {
namespace {

enum class Pass { input, filter, output };

template <Pass Which, int N, int M, class V>
FC_NOINLINE void winograd_lines(const Lines<const V>& from, const Lines<V>& to, Index count) {
  Lines<const V> source = from;
  Lines<V> target = to;
  for (; count > 0; --count, source.data += source.next, target.data += target.next) {
    V x[N];
    FC_UNROLL
    for (int j = 0; j < N; ++j)
      x[j] = Which == Pass::filter && j > N - M ? V{} : in_register(source.data[j * source.step]);
    if constexpr (Which == Pass::input) winograd_input(x);
    if constexpr (Which == Pass::filter) winograd_filter<N - M + 1, Element<V>>(x);
    if constexpr (Which == Pass::output) winograd_output<M>(x);
    FC_UNROLL
    for (int j = 0; j < (Which == Pass::output ? M : N); ++j) target.data[j * target.step] = x[j];
  }
}

// The output pass down every column of `Tiles` tiles, on products that never leave the registers.
template <int N, int M, int Tiles, class T>
FC_INLINE void winograd_fused_tiles(const FusedProduct<T>& product, const T* const* sites, Index columns,
                                    Vec<T>* middles, Index middle_size) {
  const Index planes = product.planes, data_step = product.data_step, weight_step = product.weight_step;
  const Vec<T>* const weights = product.weights;
  const T* data[Tiles];
  FC_UNROLL
  for (int t = 0; t < Tiles; ++t) data[t] = sites[t];
  for (Index first = 0; first < columns * N; first += N, middles += M) {
    Vec<T> x[Tiles][N];
    const auto plane = [&](Index at, const Vec<T>* w, bool add) FC_LAMBDA_INLINE {
      FC_UNROLL
      for (int j = 0; j < N; ++j) {
        const Vec<T> weight = in_register(w[j]);
        FC_UNROLL
        for (int t = 0; t < Tiles; ++t)
          x[t][j] = add ? x[t][j] + weight * data[t][at + j] : weight * data[t][at + j];
      }
    };
    plane(first, weights + first, false);
    for (Index c = 1; c < planes; ++c) plane(first + c * data_step, weights + first + c * weight_step, true);
    FC_UNROLL
    for (int t = 0; t < Tiles; ++t) {
      winograd_output<M>(x[t]);
      FC_UNROLL
      for (int j = 0; j < M; ++j) middles[t * middle_size + j] = x[t][j];
    }
  }
}

template <int N, int M, class T>
FC_NOINLINE void winograd_fused(const FusedProduct<T>& product, Index columns, Vec<T>* middles,
                                Index middle_size) {
  constexpr int kTiles = kRegisters / 8;
  Index i = 0;
  for (; i + kTiles <= product.tiles; i += kTiles)
    winograd_fused_tiles<N, M, kTiles>(product, product.sites + i, columns, middles + i * middle_size,
                                       middle_size);
  for (; i < product.tiles; ++i)
    winograd_fused_tiles<N, M, 1>(product, product.sites + i, columns, middles + i * middle_size,
                                  middle_size);
}

template <class V>
struct WinogradAxis {
  using Function = void (*)(const Lines<const V>&, const Lines<V>&, Index);

  WinogradAxis(Index size, Index outputs) : size(size), outputs(outputs) {
    switch (size * 10 + outputs) {
      case 42:
        choose<4, 2>();
        break;
      case 43:
        choose<4, 3>();
        break;
      case 62:
        choose<6, 2>();
        break;
      case 63:
        choose<6, 3>();
        break;
      case 64:
        choose<6, 4>();
        break;
      case 65:
        choose<6, 5>();
        break;
      default:
        choose<1, 1>();
    }
  }

  template <int N, int M>
  void choose() {
    input = winograd_lines<Pass::input, N, N, V>;
    filter = winograd_lines<Pass::filter, N, M, V>;
    output = winograd_lines<Pass::output, N, M, V>;
    fused = winograd_fused<N, M, Element<V>>;
  }

  const Index size, outputs;
  Function input, filter, output;
  decltype(&winograd_fused<1, 1, Element<V>>) fused;
};

// The same interface as Fourier. A tile's middle is [slice][column][row], and its spectrum
// [column][row][slice]. Squares put off every pass until the last, so their middle is a spectrum.
template <class T>
class Winograd {
  using V = Vec<T>;
  static constexpr Index kLargest = 6;

 public:
  static constexpr Index kParts = 1, kRowsAtOnce = kLargest - 1;

  static Index columns(const LayerPlan& plan) { return plan.tile[1]; }

  Winograd(const LayerPlan& plan, const Index* steps, Arena&)
      : squares(!plan.fused_product && plan.tile[0] == kSquareInputs && plan.tile[1] == kSquareInputs &&
                steps[0] == kSquareOutputs && steps[1] == kSquareOutputs),
        deep_(plan.tile_depth, strip_depth(plan)),
        down_(plan.tile[0], steps[0]),
        across_(plan.tile[1], steps[1]) {}

  Index slice_size() const { return across_.size * (squares ? down_.size : down_.outputs); }
  Index middle_size() const { return (squares ? deep_.size : deep_.outputs) * slice_size() + 1; }
  T filter_scale() const { return 1; }

  // The passes that neighbouring tiles share, in place.
  void begin_strip(V* strip, Index pitch, Index width) const {
    const Index slice_step = down_.size * pitch;
    for (V* row = strip; deep_.size > 1 && row < strip + slice_step; row += pitch)
      deep_.input({row, slice_step, 1}, {row, slice_step, 1}, width);
    for (V* slice = strip; down_.size > 1 && slice < strip + deep_.size * slice_step; slice += slice_step)
      down_.input({slice, pitch, 1}, {slice, pitch, 1}, width);
  }

  void forward(const Lines<const V>& tiles, Index count, Index, const Lines<V>& spectra, Index) const {
    const Index column_step = deep_.size * down_.size * spectra.step;
    if (count == 1 && deep_.size == 1)
      return across_.input({tiles.data, 1, tiles.step}, {spectra.data, column_step, spectra.step},
                           down_.size);
    const V* row = tiles.data;
    for (Index z = 0; z < deep_.size; ++z) {
      for (Index y = 0; y < down_.size; ++y, row += tiles.step) {
        across_.input({row, 1, tiles.next},
                      {spectra.data + (y * deep_.size + z) * spectra.step, column_step, spectra.next}, count);
      }
    }
  }

  void forward_filter(const V* taps, Index pitch, Index rows, V* spectrum, Index point_step) const {
    constexpr Index kArea = kLargest * kLargest;
    V half[kArea], slices[kLargest * kArea];
    const bool flat = deep_.size == 1;
    const Index step = flat ? point_step : 1;
    for (Index z = 0; z <= deep_.size - deep_.outputs; ++z, taps += down_.size * pitch) {
      across_.filter({taps, 1, pitch}, {half, kLargest, 1}, rows);
      down_.filter({half, 1, kLargest}, {flat ? spectrum : slices + z * kArea, step, down_.size * step},
                   across_.size);
    }
    if (!flat)
      deep_.filter({slices, kArea, 1}, {spectrum, point_step, deep_.size * point_step},
                   down_.size * across_.size);
  }

  void inverse_columns(V* products, Index point_step, Index count, Index u, V* middle) const {
    const Index row_step = deep_.size * point_step;
    for (V* row = products; deep_.size > 1 && row < products + down_.size * row_step; row += row_step)
      deep_.output({row, point_step, 1}, {row, point_step, 1}, count);
    middle += u * down_.outputs;
    for (Index z = 0; z < deep_.outputs; ++z)
      down_.output({products + z * point_step, row_step, 1}, {middle + z * slice_size(), 1, middle_size()},
                   count);
  }

  void multiply_and_invert_columns(const FusedProduct<T>& product, V* middles) const {
    down_.fused(product, across_.size, middles, middle_size());
  }

  void inverse_rows(const V* middle, Index tile_step, Index count, Index, V* target, Index pitch,
                    Index step) const {
    if (squares) return invert_squares(middle, tile_step * middle_size(), count, target, pitch);
    for (Index y = 0; y < down_.outputs; ++y) {
      across_.output({middle + y, down_.outputs, tile_step * middle_size()}, {target + y * pitch, 1, step},
                     count);
    }
  }

  // Squares with a depth: the rows of all the slices, while each tile is in L1.
  void inverse_slices(const V* middle, Index tile_step, Index count, V* target, Index pitch) const {
    constexpr Index kArea = kSquareInputs * kSquareInputs;
    V slices[kRowsAtOnce * kArea];
    for (; count > 0; --count, middle += tile_step * middle_size(), target += kSquareOutputs) {
      deep_.output({middle, 1, deep_.size}, {slices, kArea, 1}, kArea);
      for (Index z = 0; z < deep_.outputs; ++z)
        invert_squares(slices + z * kArea, 0, 1, target + z * kSquareOutputs * pitch, pitch);
    }
  }

  const bool squares;

 private:
  const WinogradAxis<V> deep_, down_, across_;
};

}  // namespace
}  // namespace fastconv
