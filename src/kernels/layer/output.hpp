// The way from a layer's sums to its result: scale, residual, the epilogue, pooling and the store.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/io/pack_lanes.hpp"
#include "kernels/io/sink.hpp"
#include "kernels/layer/pixel_store.hpp"
#include "kernels/layer/regions.hpp"
#include "kernels/simd/tile.hpp"

namespace fastconv {
namespace {

template <class T>
class Output {
  using V = Vec<T>;

 public:
  // No call to add() brings more than `most_sums` sums.
  Output(const LayerCall& call, Index most_sums, Arena& arena)
      : call_(call),
        plan_(*call.plan),
        epilogue_(plan_.activation, plan_.activation_parameter),
        halves_(plan_.split ? 2 : 1),
        pooled_(plan_.reduction != Reduction::none),
        is_max_(plan_.reduction == Reduction::max),
        deferred_(is_max_ && epilogue_.traits.monotone),
        cells_(pooled_ ? plan_.regions[0].span * plan_.regions[1].span * plan_.regions[2].span : 0),
        tables_{{plan_.regions[0], arena}, {plan_.regions[1], arena}, {plan_.regions[2], arena}},
        affines_(arena.take<Affine<T>>(plan_.columns * halves_)),
        residual_(call.residual),
        activated_(arena.take<V>(most_sums)),
        staging_(arena.take<V>(call.residual.data ? most_sums : 0)),
        partial_(arena.take<V>(pooled_ ? plan_.regions[2].span : 0)),
        totals_(arena.take<V>(plan_.columns * halves_ * cells_ * (plan_.compensated ? 2 : 1))) {
    stores_pixels = !pooled_ && !plan_.split && !call.scale.data && call.out.strides[1] == sizeof(T) &&
                    (FilterLayout<T>(plan_).adjacent || (plan_.lanes == Lanes::groups && plan_.filters == 1));
    one_pass = stores_pixels && epilogue_.clamps &&
               (!call.residual.data || (residual_.native && call.residual.strides[1] == sizeof(T)));
    overlapping_ = !deferred_ && plan_.regions[2].size > plan_.regions[2].stride;
    const bool activated = deferred_ || overlapping_;  // elsewhere than in the reduction
    Activations::visit(activated ? kActivation<Identity> : plan_.activation, [&](auto entry) {
      using A = decltype(entry);
      reduce_ = reduce_rows<A, Sum<T>, T>;
      if constexpr (std::is_same_v<A, Identity> || !A::kTraits.monotone) {
        if (is_max_) reduce_ = reduce_rows<A, Max<T>, T>;
      }
    });
  }

  // With `shrunk`, the terms of each mean are made so small that their total cannot overflow.
  void select(const FilterLayout<T>& layout, const Panel& panel, bool shrunk) {
    shrink_ = 1;
    for (int axis = 0; shrunk && axis < 3; ++axis) {
      for (Index terms = 1; terms < plan_.regions[axis].extent; terms *= 2) shrink_ /= 2;
    }
    set_ = panel.set;
    const T* bias = reinterpret_cast<const T*>(call_.bias.data);
    for (Index column = 0; column < panel.columns; ++column) {
      const BlockFilters filters = filters_[column] = layout.filters(panel.set, panel.first_block + column);
      for (Index half = 0; half < halves_; ++half) {
        V values = {};
        if (bias && filters.step == 1) values = load_first<T>(bias + channel(column, half), filters.count);
        for (Index lane = 0; bias && filters.step != 1 && lane < filters.count; ++lane)
          values[lane] = bias[channel(column, half) + lane * filters.step];
        // The sigmoid's prescale is negative: before a maximum, it would pick the minimum.
        const T gain = deferred_ ? 1 : epilogue_.prescale * shrink_;
        affines_[column * halves_ + half] = {broadcast(half ? -gain : gain), values * gain,
                                             broadcast(epilogue_.parameter)};
      }
    }
  }

  void open(const Unit& unit, Index column) {
    if (!pooled_) return;
    for (int axis = 0; axis < 3; ++axis) tables_[axis].select(unit, axis);
    V* totals = totals_of(column, 0);
    for (V* const end = totals_of(column + 1, 0); totals < end; ++totals) *totals = identity();
  }

  // Takes the strip's rows from `y` on.
  void add(const Strip& strip, Index y, Index column, const Sums<T>& sums) {
    if (stores_pixels) return store_pixels(strip, y, {column, column + 1}, sums, 0);
    const Unit& unit = *strip.unit;
    const Index at[3] = {unit.start[0] + strip.z, unit.start[1] + strip.y + y, unit.start[2] + strip.x};
    if (call_.scale.data) scale(unit.image, at, strip.width, sums);
    if (call_.residual.data) add_residual(unit, column, at, strip.width, sums);
    for (Index half = 0; half < halves_; ++half) {
      const Affine<T>& affine = affines_[column * halves_ + half];
      if (!pooled_ && epilogue_.clamps && fills_squares(sums, strip.width)) {
        write(unit, column, half, at, sums, strip.width, epilogue_.clamp(affine));
        continue;
      }
      if (!pooled_ || overlapping_) epilogue_.apply(sums, strip.width, affine, activated_, strip.width);
      if (!pooled_) {
        write(unit, column, half, at, {activated_, sums.rows, strip.width}, strip.width);
      } else if (overlapping_) {
        pool(strip, strip.y + y, {activated_, sums.rows, strip.width}, {broadcast(T(1)), V{}},
             totals_of(column, half));
      } else {
        pool(strip, strip.y + y, sums, affine, totals_of(column, half));
      }
    }
  }

  // The same for several columns, whose sums are `column_step` apart, if the result's channels are adjacent.
  void store_pixels(const Strip& strip, Index y, Range columns, const Sums<T>& sums, Index column_step) {
    const Unit& unit = *strip.unit;
    const Index at[3] = {unit.start[0] + strip.z, unit.start[1] + strip.y + y, unit.start[2] + strip.x};
    for (Index column = columns.start; !one_pass && column < columns.stop; ++column) {
      const Sums<T> own = {sums.values + (column - columns.start) * column_step, sums.rows, sums.pitch};
      if (call_.residual.data) add_residual(unit, column, at, strip.width, own);
      epilogue_.apply(own, strip.width, affines_[column], own.values, own.pitch);
    }
    store_pixel_columns<kMaxColumns, T>(pixel_store(strip, y, columns, sums, column_step));
  }

  // What is left of that once the sums are as finish() takes them.
  PixelStore<T> pixel_store(const Strip& strip, Index y, Range columns, const Sums<T>& sums,
                            Index column_step) const {
    const Index* start = strip.unit->start;
    const auto pixels = [&](const Array& array) {
      return PixelRows{address_of(array, strip.unit->image, channel(columns.start, 0), start[0] + strip.z,
                                  start[1] + strip.y + y, start[2] + strip.x),
                       array.strides[3], array.strides[4]};
    };
    return {.finish = finish(columns),
            .sums = sums,
            .width = strip.width,
            .columns = columns.stop - columns.start,
            .column_step = column_step,
            .target = pixels(call_.out),
            .residual = one_pass && call_.residual.data ? pixels(call_.residual) : PixelRows{},
            .ahead = bytes_to_next(sums.rows, strip.width)};
  }

  PixelFinish<T> finish(Range columns) const {
    PixelFinish<T> finish;
    for (Index column = columns.start; column < columns.stop; ++column)
      finish.bias[column - columns.start] = one_pass ? affines_[column].bias : -V{};
    finish.floor = one_pass ? epilogue_.floor : -T(__builtin_inf());
    finish.ceiling = one_pass ? epilogue_.ceiling : T(__builtin_inf());
    finish.last_lanes = filters_[columns.stop - 1].count;
    return finish;
  }

  // Returns false if a mean is not finite, and might be if its terms were shrunk.
  bool close(const Unit& unit, Index column) {
    if (!pooled_) return true;
    bool finite = true;
    const Index rows = unit.count[1], width = unit.count[2];
    for (Index half = 0; half < halves_; ++half) {
      for (Index z = 0; z < unit.count[0]; ++z) {
        V* totals = totals_of(column, half) + z * rows * width;
        const Index at[3] = {unit.first[0] + z, unit.first[1], unit.first[2]};
        if (deferred_) {
          epilogue_.in_place({totals, 1, 0}, rows * width);
        } else if (plan_.reduction == Reduction::mean) {
          finite &= divide_by_area(at, rows, width, totals) || !epilogue_.traits.homogeneous;
        }
        write(unit, column, half, at, {totals, rows, width}, width);
      }
    }
    return finite;
  }

  bool stores_pixels;
  bool one_pass;  // finish() does all that there is to do

 private:
  Index bytes_to_next(Index rows, Index width) const {
    return call_.out.shape[3] > 1 ? rows * call_.out.strides[3] : width * call_.out.strides[4];
  }

  // Whether rows are stored as transposed squares, and take few more as they lie than they would end to end.
  bool fills_squares(const Sums<T>& sums, Index width) const {
    if (width == 1 || call_.out.strides[4] != sizeof(T)) return false;
    const Index count = sums.rows * width;
    return sums.pitch == width ||
           4 * (sums.rows * round_up(width, kLanes<T>) - round_up(count, kLanes<T>)) <= count;
  }

  V identity() const { return is_max_ ? Max<T>::identity() : Sum<T>::identity(); }

  Index channel(Index column, Index half) const {
    return filters_[column].first + half * plan_.groups * plan_.filters;
  }

  // Compensated totals are followed by their carries.
  V* totals_of(Index column, Index half) const {
    return totals_ + (column * halves_ + half) * cells_ * (plan_.compensated ? 2 : 1);
  }

  void scale(Index image, const Index* at, Index width, const Sums<T>& sums) const {
    const Index* strides = call_.scale.strides;
    const char* factors = call_.scale.data + image * strides[0] + set_ * strides[1] + at[0] * strides[2];
    for (Index y = 0; y < sums.rows; ++y) {
      const T* row = reinterpret_cast<const T*>(factors + (at[1] + y) * strides[3]) + at[2];
      V* values = sums.values + y * sums.pitch;
      for (Index x = 0; x < width; ++x) values[x] *= row[x];
    }
  }

  // A vector's lanes, as an array with images and channels holds them.
  struct LanePlaces {
    Index count, stride;
  };
  LanePlaces lanes_in(const Array& array, const Unit& unit, Index column) const {
    if (plan_.lanes == Lanes::images) return {unit.images, array.strides[0]};
    return {filters_[column].count, filters_[column].step * array.strides[1]};
  }

  void add_residual(const Unit& unit, Index column, const Index* at, Index width, const Sums<T>& sums) const {
    const auto [lanes, lane_stride] = lanes_in(call_.residual, unit, column);
    const Box box(residual_, at[0], {at[1], 1, sums.rows}, {at[2], 1, width});
    pack_planes(residual_, residual_.volume(unit.image, channel(column, 0)), lane_stride, lanes, box,
                activated_, width, reinterpret_cast<T*>(staging_));
    for (Index y = 0; y < sums.rows; ++y) {
      V* __restrict values = sums.values + y * sums.pitch;
      const V* __restrict terms = activated_ + y * width;
      for (Index x = 0; x < width; ++x) values[x] += terms[x];
    }
  }

  // Rows that lie in the same regions are reduced together, and once, however many regions those are.
  void pool(const Strip& strip, Index top, const Sums<T>& sums, const Affine<T>& affine, V* totals) {
    const Index* counts = strip.unit->count;
    const Range deep = tables_[0].touching(strip.z, strip.z + 1),
                across = tables_[2].touching(strip.x, strip.x + strip.width);
    const Index count = across.stop - across.start;
    for (Index y = top, end; y < top + sums.rows; y = end) {
      const Range down = tables_[1].touching(y, y + 1);
      end = min(top + sums.rows, min(tables_[1].ranges[down.start].stop, tables_[1].ranges[down.stop].start));
      const Index owners = (deep.stop - deep.start) * (down.stop - down.start);
      if (owners == 0) continue;
      const auto cell = [&](Index z, Index row) {
        return totals + (z * counts[1] + row) * counts[2] + across.start;
      };
      const bool in_place = owners == 1 && !plan_.compensated;
      for (Index i = 0; !in_place && i < count; ++i) partial_[i] = identity();
      reduce_({sums.values + (y - top) * sums.pitch, end - y, sums.pitch}, strip.x, strip.width, affine,
              tables_[2].ranges + across.start, count, in_place ? cell(deep.start, down.start) : partial_);
      for (Index z = deep.start; !in_place && z < deep.stop; ++z) {
        for (Index row = down.start; row < down.stop; ++row) merge_partial(cell(z, row), count);
      }
    }
  }

  void merge_partial(V* totals, Index count) const {
    for (Index i = 0; i < count; ++i) {
      if (plan_.compensated) {
        add_compensated(totals[i], totals[cells_ + i], partial_[i]);
      } else {
        totals[i] = is_max_ ? Max<T>::combine(totals[i], partial_[i]) : totals[i] + partial_[i];
      }
    }
  }

  // Returns whether the means are finite.
  bool divide_by_area(const Index* at, Index rows, Index width, V* totals) const {
    const auto length = [&](int axis, Index i) {
      const Regions& regions = plan_.regions[axis];
      return T(regions.size + (at[axis] + i < regions.extra * regions.pieces));
    };
    Vec<Bits<T>> not_finite = {};
    for (Index y = 0; y < rows; ++y) {
      const T area = length(0, 0) * length(1, y) * shrink_;
      for (Index x = 0; x < width; ++x, ++totals) {
        const V mean = *totals /= area * length(2, x);
        not_finite |= (Vec<Bits<T>>)(mean - mean);
      }
    }
    return !any_bits(not_finite);
  }

  template <class Finish = AsGiven>
  void write(const Unit& unit, Index column, Index half, const Index* at, const VectorRows<T>& given,
             Index width, const Finish& finish = {}) const {
    auto [values, rows, pitch] = given;
    const Index* strides = call_.out.strides;
    char* target = address_of(call_.out, unit.image, channel(column, half), at[0], at[1], at[2]);
    const auto [lanes, lane_stride] = lanes_in(call_.out, unit, column);
    const Index ahead = bytes_to_next(rows, width);
    if (pitch == width && strides[3] == width * strides[4]) width *= rows, rows = 1;
    for (Index y = 0; y < rows; ++y) {
      deinterleave<T>(values + y * pitch, width, lanes, target + y * strides[3], lane_stride, strides[4],
                      ahead, finish);
    }
  }

  const LayerCall& call_;
  const LayerPlan& plan_;
  const Epilogue<T> epilogue_;
  const Index halves_;
  const bool pooled_, is_max_;
  const bool deferred_;  // a monotone activation waits until after the maximum
  const Index cells_;
  RegionTable tables_[3];
  Affine<T>* const affines_;
  const Source<T> residual_;
  V *const activated_, *const staging_, *const partial_, *const totals_;
  bool overlapping_;  // regions share sums, so the activation is applied once, beforehand
  decltype(&reduce_rows<Identity, Sum<T>, T>) reduce_;
  T shrink_;
  Index set_;
  BlockFilters filters_[kMaxColumns];
};

}  // namespace
}  // namespace fastconv
