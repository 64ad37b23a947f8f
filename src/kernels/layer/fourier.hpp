// The two-dimensional FFT of a real tile. Rows are transformed two at a time, as the real and imaginary
// parts of one; the half of the spectrum that symmetry implies is never stored.
//
// A spectrum is a list of points, column after column, each column in the order that its inverse reads it.
// A middle, which is a tile after the inverse of its columns, is [pair of rows][column][row][part].
#pragma once

#include "kernels/layer/work.hpp"
#include "kernels/math/fft.hpp"

namespace fastconv {
namespace {

template <class T>
class Fourier {
  using V = Vec<T>;
  static constexpr Index kPairPoint = 4;                // vectors: both parts of two rows
  static constexpr Index kMostFetchedBytes = 14 << 10;  // more would crowd a row's transform out of L1

 public:
  static constexpr Index kParts = 2, kRowsAtOnce = 2;
  static constexpr bool squares = false;

  static Index columns(const LayerPlan& plan) { return plan.tile[1] / 2 + 1; }

  // `steps` are the outputs that a tile yields, down and across.
  Fourier(const LayerPlan& plan, const Index* steps, Arena& arena)
      : down_(plan.radices[0], arena),
        across_(plan.radices[1], arena),
        columns_(columns(plan)),
        rows_(round_up(steps[0], 2)),
        pair_size_(kPairPoint * (columns_ | 1)),
        work_(arena.take<Complex<T>>(max(2 * down_.size, across_.size))),
        pair_(arena.take<V>(2 * across_.size)),
        half_(arena.take<V>(columns_ * odd_lines(2 * (down_.size + 1)))),
        spectrum_order_(arena.take<std::int32_t>(down_.size)),
        row_order_(arena.take<std::int32_t>(down_.size)),
        mirror_(arena.take<Mirror>(across_.size)) {
    if (!mirror_) return;
    for (Index position = 0; position < down_.size; ++position) row_order_[down_.input[position]] = position;
    for (Index i = 0; i < down_.size; ++i) spectrum_order_[i] = row_order_[down_.output[i]];
    // Rows that wrap around are all sent to one spare row.
    for (Index i = 0; i < down_.size; ++i) row_order_[i] = row_place(min<Index>(down_.output[i], rows_));
    for (Index position = 0; position < across_.size; ++position) {
      const Index u = across_.input[position];
      mirror_[position] = {std::int32_t((u < columns_ ? u : across_.size - u) * kPairPoint * kVectorBytes),
                           T(u < columns_ ? 1 : -1)};
    }
  }

  // Vectors that one tile takes between the column and the row transforms.
  Index middle_size() const { return (rows_ / 2 + 1) * pair_size_; }
  Index slice_size() const { return middle_size(); }

  // forward() doubles, for both operands, and the inverse multiplies by the area.
  T filter_scale() const { return T(0.25 / double(down_.size * across_.size)); }

  void begin_strip(V*, Index, Index) const {}

  // The elements of a tile are its rows, and those of a spectrum its points.
  void forward(const Lines<const V>& tiles, Index count, Index rows, const Lines<V>& spectra,
               Index part_step) const {
    for (Index i = 0; i < count; ++i)
      forward_tile(tiles.data + i * tiles.next, tiles.step, rows, spectra.data + i * spectra.next,
                   spectra.step, part_step);
  }

  // Rows from `rows` on are zero; one of them is read if `rows` is odd.
  void forward_tile(const V* tile, Index pitch, Index rows, V* spectrum, Index point_step,
                    Index part_step) const {
    const Index width = across_.size, half_step = odd_lines(2 * (down_.size + 1));
    for (Index y = 0; y < rows; y += 2) {
      across_.transform({tile + y * pitch, tile + (y + 1) * pitch, 1}, {pair_, pair_ + 1, 2}, across_.output,
                        work_);
      for (Index u = 0; u < columns_; ++u) {
        const V *a = pair_ + 2 * u, *b = pair_ + (u ? 2 * (width - u) : 0);
        V* target = half_ + u * half_step + 2 * y;
        target[0] = a[0] + b[0], target[1] = a[1] - b[1];
        target[2] = a[1] + b[1], target[3] = b[0] - a[0];
      }
    }
    for (Index u = 0; u < columns_; ++u, spectrum += down_.size * point_step) {
      V* column = half_ + u * half_step;
      for (Index i = 2 * round_up(rows, 2); i < 2 * down_.size; ++i) column[i] = V{};
      down_.transform({column, column + 1, 2}, {spectrum, spectrum + part_step, point_step}, spectrum_order_,
                      work_);
    }
  }

  void forward_filter(const V* taps, Index pitch, Index rows, V* spectrum, Index point_step) const {
    forward_tile(taps, pitch, rows, spectrum, point_step, 1);
  }

  // Column u of `count` tiles. Their products lie side by side, with points `point_step` apart.
  void inverse_columns(const V* products, Index point_step, Index count, Index u, V* middle) const {
    for (Index i = 0; i < count; ++i, products += 2, middle += middle_size()) {
      const auto load = [products, point_step](Index position, auto& x) FC_LAMBDA_INLINE {
        const V* point = products + position * point_step;
        FC_UNROLL
        for (unsigned j = 0; j < sizeof x / sizeof x[0]; ++j, point += point_step)
          x[j] = {in_register(point[0]), in_register(point[1])};
      };
      down_.transform_from(load, column_of(middle, u), row_order_, work_);
    }
  }

  // The same for every column, making the products on the way: the multipliers work while the adders do
  // the butterflies. A column of the filters stays in L1 for all the tiles.
  void multiply_and_invert_columns(const FusedProduct<T>& product, V* middles) const {
    for (Index u = 0; u < columns_; ++u) {
      const Index first = 2 * u * down_.size;
      const auto products = [&](Index tile, Index other) {
        return Products{{product.sites[tile] + first, product.sites[other] + first},
                        product.weights + first,
                        product.planes,
                        product.data_step,
                        product.weight_step};
      };
      Index tile = 0;
      for (; tile + 1 < product.tiles && down_.takes_pairs(); tile += 2) {
        V* const middle = middles + tile * middle_size();
        down_.transform_pair_from(products(tile, tile + 1),
                                  {column_of(middle, u), column_of(middle + middle_size(), u)}, row_order_,
                                  work_);
      }
      for (; tile < product.tiles; ++tile)
        down_.transform_from(products(tile, tile), column_of(middles + tile * middle_size(), u), row_order_,
                             work_);
    }
  }

  // Rows y and y + 1 of `count` tiles, `tile_step` middles apart, side by side and `step` outputs each.
  // Each tile also writes what wraps around, which the next one overwrites.
  void inverse_rows(const V* middle, Index tile_step, Index count, Index y, V* target, Index pitch,
                    Index step) const {
    // Middles are in L2. The last pass has loads to spare, and fetches the rows that come next.
    const V* const next_pair = middle + (y + 2 < rows_ ? (y / 2 + 1) * pair_size_ : middle_size());
    for (middle += y / 2 * pair_size_; count > 0; --count, target += step) {
      const auto load = [middle, mirror = mirror_](Index position, auto& x) FC_LAMBDA_INLINE {
        FC_UNROLL
        for (unsigned j = 0; j < sizeof x / sizeof x[0]; ++j) {
          const V* rows =
              reinterpret_cast<const V*>(reinterpret_cast<const char*>(middle) + mirror[position + j].offset);
          const T sign = mirror[position + j].sign;
          x[j] = {rows[0] - rows[3] * sign, rows[2] + rows[1] * sign};
        }
      };
      middle += tile_step * middle_size();
      const V* upcoming = pair_size_ * kVectorBytes > kMostFetchedBytes ? nullptr
                          : count > 1                                   ? middle
                                                                        : next_pair;
      across_.transform_from(load, {target, target + pitch, 1}, across_.output, work_, upcoming);
    }
  }

 private:
  // Where a point of a row's spectrum is stored, and whether as itself (1) or as its conjugate (-1).
  struct Mirror {
    std::int32_t offset;  // bytes
    T sign;
  };

  // One column of the products of one tile, or of two that share each load of the weights.
  struct Products {
    static constexpr Index kWeightsAhead = 24, kDataAhead = 48;

    const T* data[2];
    const V* weights;
    Index planes, data_step, weight_step;

    template <int R, class... Other>
    FC_INLINE void operator()(Index position, Complex<T> (&x)[R], Other&... other) const {
      const T *d = data[0] + 2 * position, *e = data[1] + 2 * position;
      const V* w = weights + 2 * position;
      // The processor prefetches for a load that walks evenly, so each plane needs loads of its own.
      FC_UNROLL
      for (Index c = 0; c < kMostFusedPlanes;
           ++c, d = advance(d, data_step), e = advance(e, data_step), w = advance(w, weight_step)) {
        if (c > 0 && c == planes) break;
        FC_UNROLL
        for (int j = 0; j < R; ++j) {
          // A pair leaves loads to spare, and each column is too short for the processor to catch on.
          if constexpr (sizeof...(other) > 0) {
            __builtin_prefetch(w + 2 * j + kWeightsAhead), __builtin_prefetch(w + 2 * j + kWeightsAhead + 1);
            if (j == 0) __builtin_prefetch(d + kDataAhead), __builtin_prefetch(e + kDataAhead);
          }
          const Complex<T> weight = {in_register(w[2 * j]), in_register(w[2 * j + 1])};
          const auto add = [&](Complex<T>& sum, const T* point) FC_LAMBDA_INLINE {
            if (c == 0) sum = weight.times_conjugate(point[0], point[1]);
            if (c > 0) sum.add_times_conjugate(weight, point[0], point[1]);
          };
          add(x[j], d + 2 * j), (add(other[j], e + 2 * j), ...);
        }
      }
    }
  };

  // From a column's first row to row y, in complex numbers.
  Index row_place(Index y) const { return y / 2 * (pair_size_ / 2) + y % 2; }

  // Where a column's inverse goes.
  FC_INLINE Split<V> column_of(V* middle, Index u) const {
    V* column = middle + u * kPairPoint;
    // A last row with no partner would otherwise be paired with whatever the scratch held.
    if (rows_ > down_.size) column[2 * row_place(down_.size)] = column[2 * row_place(down_.size) + 1] = V{};
    return {column, column + 1, 2};
  }

  const Fft<T> down_, across_;
  const Index columns_, rows_, pair_size_;
  Complex<T>* const work_;
  V *const pair_, *const half_;
  std::int32_t *const spectrum_order_, *const row_order_;
  Mirror* const mirror_;
};

}  // namespace
}  // namespace fastconv
