// Direct sums that read whole pixels where they lie. Each batch lists where its pixels are for each tap.
#pragma once

#include "kernels/layer/driver.hpp"
#include "kernels/layer/pixel_lists.hpp"
#include "kernels/layer/pixel_source.hpp"
#include "kernels/layer/tap_filters.hpp"

namespace fastconv {
namespace {

template <class T>
class InPlaceStage : public PixelStrips {
  using V = Vec<T>;
  using Words = Vec<Address>;  // unsigned, so that a position before the array compares as one past it
  static constexpr Index L = kLanes<T>, kWords = kLanes<Address>;

 public:
  InPlaceStage(const LayerCall& call, Arena& arena)
      : call_(call),
        plan_(*call.plan),
        windows_{plan_.windows[0], plan_.windows[1], plan_.windows[2]},
        kinds_{{plan_, plan_.lanes}, {plan_, plan_.mixed_tail ? Lanes::mixed : plan_.lanes}},
        source_(call, arena),
        rows_(round_up(plan_.batch, max<Index>(L, 4))),
        most_columns_(plan_.lanes == Lanes::channels ? min(L, plan_.filters) : plan_.columns),
        results_(call, rows_, arena) {
    for (int a = 0; a < 3; ++a) padded_[a] = !(a == 2 && plan_.joined_taps) && is_padded(call, a);
    if (plan_.joined_taps) windows_[2].kernel = 1;
    zeros_ = arena.take<T>(tap_channels(plan_) + kMaxColumns * L);
    if (zeros_) fill_run(zeros_, tap_channels(plan_) + kMaxColumns * L, T(0));
    origins_ = arena.take<Address>(plan_.wave);
    for (auto& list : lists_) list = take_pixel_list(arena, rows_);
    for (int a = 0; a < 3 && lists_[a]; ++a)
      fill_run(lists_[a], rows_, Address(0));                           // until an axis needs it
    pixels_ = take_pixel_list(arena, kinds_[1].taps_in_chunk * rows_);  // the tail's steps are no more
    taps_ = arena.take<Tap<T>>(kinds_[1].taps_in_chunk);
    sums_ = arena.take<V>(most_columns_ * column_step());
    totals_ = arena.take<V>(most_columns_ * column_step());
  }

  Index most_sums() const { return plan_.strip; }
  Index column_step() const { return rows_ + 1; }

  void pack_filters(const FilterLayout<T>& layout, const Panel& panel, const T* weight, V* packed) const {
    kinds_[layout.is_tail(panel)].pack(layout, panel, weight, packed);
  }

  void load(Index set, const Wave& wave) {
    units_ = wave.units;
    for (Index i = 0; i < wave.unit_count; ++i) origins_[i] = source_.load(set, units_[i], i);
  }

  void select(const Panel& panel, const V* packed, const V*) {
    const FilterLayout<T> layout(plan_);
    filters_ = &kinds_[layout.is_tail(panel)];
    weights_ = packed, columns_ = filters_->columns_of(layout, panel);
    first_filter_ = layout.filters(panel.set, panel.first_block).first;
    last_lanes_ = tap_channels(plan_) - (filters_->steps - 1) * filters_->step_channels;
    const Index filters = layout.filters(panel.set, panel.first_block).count;
    tile_columns_ = filters_->take == Take::few ? ceil_div(filters * kMixed<T>, L) : columns_;
    // Zero times an infinite weight is NaN.
    skips_ = !any_nan(packed[filters_->window * filters_->tap_vectors(columns_)]);
  }

  Computed compute(const Strip* strips, Index count, const Output<T>& output) {
    const bool by_channel = plan_.lanes == Lanes::channels, may_store = output.one_pass && !by_channel;
    const Batch batch = list_pixels(strips, count);
    const Index steps = filters_->steps, parts = filters_->parts, taps_in_chunk = filters_->taps_in_chunk;
    const PixelFinish<T> finish = output.finish({0, by_channel ? 1 : columns_});
    TapProduct<T> product{
        .taps = taps_,
        .rows = batch.rows,
        .columns = tile_columns_,
        .out = sums_,
        .column_step = column_step(),
        .input_ahead = source_.copies || has_small_pixels(call_.x) ? -1 : bytes_to_next_wave(),
        .input_pace = (source_.output_bytes[2] - 1) / steps + 1,
        .tap_steps = steps};
    if (may_store) results_.list(strips, count, first_filter_, product);
    // Chunks and bundles end at the same taps whichever are skipped, so a sum ignores its neighbours.
    Index chunk = 0, bundle = 0, bundles = 0;
    const auto multiply_chunk = [&](bool last) {
      for (Index part = 0, length = ceil_div(steps, parts); part < parts; ++part) {
        const Index own = (chunk * parts + part) / kChunksInBundle;
        if (product.add && own != bundle) add_sums(sums_, totals_, bundles++ > 0), product.add = false;
        product.first_step = part * length, product.steps = min(length, steps - part * length);
        product.last_lanes = part + 1 == parts ? last_lanes_ : L;
        if (last && part + 1 == parts && may_store && !bundles) product.finish = &finish;
        multiply_taps(filters_->take, product);
        bundle = own, product.add = true;
      }
      product.tap_count = 0;
    };
    for (Index z = batch.taps[0].first, end = 0; z < batch.taps[0].last; ++z) {
      for (Index y = batch.taps[1].first; y < batch.taps[1].last; ++y) {
        for (Index x = batch.taps[2].first; x < batch.taps[2].last; ++x) {
          const Index tap = (z * windows_[1].kernel + y) * windows_[2].kernel + x;
          if (tap >= end) {
            if (product.tap_count) multiply_chunk(false);
            chunk = tap / taps_in_chunk, end = (chunk + 1) * taps_in_chunk;
          }
          Tap<T>& own = taps_[product.tap_count];
          own = point_at({z, y, x}, batch, pixels_ + product.tap_count++ * rows_);
          own.leads = reads_first(windows_[1], y) && reads_first(windows_[2], x);
          own.weights = weights_ + tap * filters_->tap_vectors(columns_);
        }
      }
    }
    multiply_chunk(true);
    if (bundles) add_sums(totals_, sums_, true);
    if (by_channel && output.one_pass && is_one_map()) return store_map(strips, count, batch.rows, finish);
    if (by_channel) gather_filters(batch.rows);
    return product.finish ? Computed::stored : Computed::sums;
  }

  Sums<T> sums(const Strip& strip, Index first_tile, Index column, Index) const {
    return {sums_ + column * column_step() + first_tile, strip.rows, strip.width};
  }

 private:
  // For each pixel of a batch: where its window starts on each axis and in memory.
  enum List { kStarts = 3, kLists };

  struct Batch {
    Index rows;
    Inside taps[3];   // outside these, every pixel meets padding
    Inside whole[3];  // within these, none does
  };

  Index bytes_to_next_wave() const {
    int axis = 2;
    while (axis >= 0 && plan_.regions[axis].span >= call_.out.shape[2 + axis]) --axis;
    if (axis < 0) return plan_.wave * call_.x.strides[0];
    const Address outputs = plan_.wave * plan_.regions[axis].extent;
    return outputs * windows_[axis].stride * call_.x.strides[2 + axis];
  }

  Batch list_pixels(const Strip* strips, Index count) {
    const Window* windows = windows_;
    const Address down = windows[1].stride, across = windows[2].stride;
    Index least[3], most[3], row = 0;
    for (const Strip* strip = strips; strip < strips + count; row += strip++->tiles) {
      const Unit& unit = *strip->unit;
      const Index at[3] = {unit.start[0] + strip->z, unit.start[1] + strip->y, unit.start[2] + strip->x};
      const Index lengths[3] = {1, strip->rows, strip->width};
      Address start = origins_[&unit - units_];
      for (int a = 0; a < 3; ++a) {
        const Index first = input_position(windows[a], at[a]),
                    last = input_position(windows[a], at[a] + lengths[a] - 1);
        least[a] = row ? min(least[a], first) : first, most[a] = row ? max(most[a], last) : last;
        start += at[a] * source_.output_bytes[a];
        if (padded_[a]) list_strip(*strip, first, a == 1 ? down : 0, a == 2 ? across : 0, lists_[a] + row);
      }
      list_strip(*strip, start, source_.output_bytes[1], source_.output_bytes[2], lists_[kStarts] + row);
    }
    Batch batch = {round_up(row, plan_.lanes == Lanes::channels ? 4 : fewest_rows(tile_columns_))};
    for (Address* list : lists_) end_list(list + row);
    for (int a = 0; a < 3; ++a) {
      const Window& window = windows[a];
      batch.taps[a] = batch.whole[a] = {0, window.kernel};
      if (!padded_[a]) continue;
      const Inside early = inside({least[a], window.dilation, window.kernel}, call_.x.shape[2 + a]),
                   late = inside({most[a], window.dilation, window.kernel}, call_.x.shape[2 + a]);
      if (skips_) batch.taps[a] = {late.first, early.last};
      batch.whole[a] = {early.first, late.last};
    }
    return batch;
  }

  // If the tap meets padding for some pixel, its own list goes in `pixels`.
  FC_INLINE Tap<T> point_at(const Index (&tap)[3], const Batch& batch, Address* pixels) const {
    Address shifts[3], sizes[3], bytes = 0;
    bool whole = true;
    for (int a = 0; a < 3; ++a) {
      shifts[a] = tap[a] * windows_[a].dilation, sizes[a] = padded_[a] ? call_.x.shape[2 + a] : ~Address(0);
      bytes += tap[a] * source_.tap_bytes[a];
      whole &= tap[a] >= batch.whole[a].first && tap[a] < batch.whole[a].last;
    }
    if (whole) return {lists_[kStarts], Index(bytes)};
    const Address* const lists[4] = {lists_[0], lists_[1], lists_[2], lists_[kStarts]};
    const Words zeros = Words{} + Address(zeros_);
    for (Index row = 0, rows = batch.rows; row < rows; row += kWords) {
      Words addresses = fastconv::load<Address>(lists[kStarts] + row) + bytes;
      FC_UNROLL
      for (int a = 0; a < 3; ++a)
        addresses = fastconv::load<Address>(lists[a] + row) + shifts[a] < sizes[a] ? addresses : zeros;
      store(pixels + row, addresses);
    }
    return {pixels, 0, skips_ ? Address(zeros_) : 0};
  }

  void add_sums(const V* terms, V* target, bool add) const {
    for (Index i = 0; i < columns_ * column_step(); ++i) target[i] = add ? target[i] + terms[i] : terms[i];
  }

  // Adds up each filter's lanes, and gives it a lane of the first column.
  void gather_filters(Index rows) const {
    for (Index row = 0; row < rows; row += L) {
      V square[L] = {};
      for (Index filter = 0; filter < columns_; ++filter)
        square[filter] = lane_totals<L>(sums_ + filter * column_step() + row);
      transpose(square);
      FC_UNROLL
      for (int i = 0; i < L; ++i) sums_[row + i] = square[i];
    }
  }

  // Whether a row of the result, and of any residual, is a plain run of values.
  bool is_one_map() const {
    return call_.out.shape[1] == 1 && call_.out.strides[4] == sizeof(T) &&
           (!call_.residual.data || call_.residual.strides[4] == sizeof(T));
  }

  // A lone filter's totals are in the order of the result already.
  Computed store_map(const Strip* strips, Index count, Index rows, PixelFinish<T> finish) const {
    for (Index row = 0; row < rows; row += L) sums_[row / L] = lane_totals<L>(sums_ + row);
    finish.bias[0] = broadcast(finish.bias[0][0]);
    const T* totals = reinterpret_cast<const T*>(sums_);
    for (const Strip* strip = strips; strip < strips + count; ++strip) {
      const Index* start = strip->unit->start;
      for (Index y = 0, width = strip->width; y < strip->rows; ++y, totals += width) {
        for (Index x = 0; x < width; x += L) {
          const auto place = [&](const Array& array) FC_LAMBDA_INLINE {
            return address_of(array, strip->unit->image, 0, start[0] + strip->z, start[1] + strip->y + y,
                              start[2] + strip->x + x);
          };
          finish.last_lanes = min(L, width - x);
          finish({fastconv::load<T>(totals + x)}, call_.residual.data ? place(call_.residual) : nullptr,
                 place(call_.out));
        }
      }
    }
    return Computed::stored;
  }

  const LayerCall& call_;
  const LayerPlan& plan_;
  Window windows_[3];
  const TapFilters<T> kinds_[2];  // the second is for the tail
  const PixelSource<T> source_;
  const Index rows_, most_columns_;
  const ResultLists results_;
  const TapFilters<T>* filters_;
  T* zeros_;
  Address *origins_, *lists_[kLists], *pixels_;
  Tap<T>* taps_;
  V *sums_, *totals_;
  const Unit* units_;
  const V* weights_;
  Index columns_, tile_columns_, first_filter_, last_lanes_;
  bool padded_[3], skips_;
};

}  // namespace
}  // namespace fastconv
