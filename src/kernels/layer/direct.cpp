// The direct algorithm: copies each unit's input into a padded patch, then sums over channels and taps.
#include "kernels/io/pack_lanes.hpp"
#include "kernels/layer/driver.hpp"
#include "kernels/layer/in_place.hpp"
#include "kernels/layer/pixel_lists.hpp"
#include "kernels/layer/product.hpp"
#include "kernels/layer/sweep.hpp"

namespace fastconv {
namespace {

// Whether the input can stand in for its own patches.
template <class T>
bool needs_no_packing(const LayerCall& call) {
  const Array& x = call.x;
  Index room = call.plan->most_unpacked;
  for (const Index length : x.shape) room /= max<Index>(length, 1);
  return room > 0 && x.data && holds<T>(x) && is_aligned<T>(x) && !is_padded(call, 0) &&
         !is_padded(call, 1) && !is_padded(call, 2);
}

PackedAxis patch_axis(const LayerCall& call, int axis) {
  const LayerPlan& plan = *call.plan;
  const Window& window = plan.windows[axis];
  const Index extent = plan.regions[axis].extent;
  // Along a row in memory, copying the gaps too is quicker than picking out the values, but for every other.
  const bool dense = axis == 2 && call.x.strides[4] == call.x.itemsize;
  const PackedAxis one_run = dense ? PackedAxis::whole(window, extent) : PackedAxis::thinned(window, extent);
  const bool mostly_gaps = (dense && window.stride > 2 ? 4 : 1) * window.kernel * extent < one_run.size();
  return mostly_gaps ? PackedAxis::by_tap(window, extent) : one_run;
}

constexpr Index kChannelsAhead = 8;

template <class T>
class PatchStage : public PixelStrips {
  using V = Vec<T>;
  static constexpr Index L = kLanes<T>;

 public:
  PatchStage(const LayerCall& call, Arena& arena)
      : plan_(*call.plan),
        source_(call.x, plan_.boundary),
        axes_{patch_axis(call, 0), patch_axis(call, 1), patch_axis(call, 2)},
        scalar_data_(plan_.lanes == Lanes::filters),
        channels_last_(scalar_data_ && plan_.channels > 1 && call.x.strides[1] == call.x.itemsize),
        unpacked_(needs_no_packing<T>(call)),
        depth_(FilterLayout<T>(plan_).taps),
        rows_(round_up(plan_.batch, 2)),
        results_(call, rows_, arena),
        starts_(take_pixel_list(arena, rows_)) {
    slides_ = !scalar_data_ && plan_.filters == 1 && depth_ <= kChunk && plan_.windows[2].kernel > 1 &&
              plan_.windows[2].stride == 1 && plan_.windows[2].dilation == 1;
    steps_[2] = channels_last_ ? plan_.channels : scalar_data_ ? 1 : L;
    // Or one channel's taps would all fall in a few sets of L1.
    if (depth_ > plan_.channels && steps_[2] * sizeof(T) % 512 == 0) steps_[2] += 64 / sizeof(T);
    steps_[1] = steps_[2] * axes_[2].size();
    steps_[0] = steps_[1] * axes_[1].size();
    const Index volume = odd_lines(ceil_div(steps_[0] * axes_[0].size(), L)) * L;
    channel_step_ = channels_last_ ? 1 : volume;
    patch_size_ = channels_last_ ? volume : volume * plan_.channels;
    patches_ = arena.take<T>(plan_.wave * patch_size_ + kSlideOvershoot * L);
    staging_ = arena.take<T>(scalar_data_ ? 0 : L * axes_[2].size());
    sites_ = arena.take<const T*>(rows_);
    sums_ = arena.take<V>(plan_.columns * (rows_ + 1) + kSlideOvershoot);
    spill_ = arena.take<V>(depth_ > kChunk * kChunksInBundle ? plan_.columns * (rows_ + 1) : 0);
    offsets_ = arena.take<Index>(depth_);
    if (unpacked_) {
      for (int a = 0; a < 3; ++a) {
        axes_[a] = PackedAxis::whole(plan_.windows[a], 1);
        steps_[a] = call.x.shape[2 + a] > 1 ? call.x.strides[2 + a] / Index(sizeof(T)) : 0;
      }
      channel_step_ = call.x.strides[1] / Index(sizeof(T));
    }
    if (offsets_) list_taps(axes_, steps_, channel_step_, depth_, offsets_);
  }

  Index most_sums() const { return plan_.strip; }
  Index column_step() const { return rows_ + 1; }

  void pack_filters(const FilterLayout<T>& layout, const Panel& panel, const T* weight, V* packed) const {
    layout.pack(panel, weight, packed);
  }

  void load(Index set, const Wave& wave) {
    units_ = wave.units;
    for (Index i = 0; i < wave.unit_count && !unpacked_; ++i)
      pack_unit(set, wave.units[i], patches_ + i * patch_size_);
  }

  void select(const Panel& panel, const V* packed, const V*) {
    weights_ = packed, columns_ = panel.columns, set_ = panel.set, first_panel_ = panel.index == 0;
    first_filter_ = FilterLayout<T>(plan_).filters(panel.set, panel.first_block).first;
  }

  Computed compute(const Strip* strips, Index count, const Output<T>& output) {
    if (scalar_data_ && output.one_pass && depth_ <= kChunk) return compute_and_store(strips, count, output);
    const Index across = site_step(2), down = site_step(1);
    const T** site = sites_;
    V* sums = sums_;
    for (const Strip* strip = strips; strip < strips + count; ++strip) {
      const T* row = first_site(*strip);
      for (Index y = 0, width = strip->width; y < strip->rows; ++y, row += down) {
        if (slides_) {
          slide(reinterpret_cast<const V*>(row), width, offsets_, depth_, plan_.windows[2].kernel, weights_,
                sums);
          sums += width;
        } else {
          for (Index x = 0; x < width; ++x) *site++ = row + x * across;
        }
      }
    }
    if (slides_) return Computed::sums;
    if ((site - sites_) % 2) *site++ = sites_[0];
    Product<T> product{.sites = sites_,
                       .rows = site - sites_,
                       .offsets = offsets_,
                       .depth = depth_,
                       .weights = weights_,
                       .columns = columns_,
                       .out = sums_,
                       .spill = spill_,
                       .out_size = columns_ * (rows_ + 1),
                       .row_step = 1,
                       .column_step = rows_ + 1};
    if (depth_ == plan_.channels && first_panel_) aim_at_next_wave(*strips, product);
    scalar_data_ ? multiply<Operand::scalar, false>(product) : multiply<Operand::vector, false>(product);
    return Computed::sums;
  }

  Sums<T> sums(const Strip& strip, Index first_tile, Index column, Index) const {
    return {sums_ + column * (rows_ + 1) + first_tile, strip.rows, strip.width};
  }

 private:
  Index site_step(int axis) const { return axes_[axis].spacing * steps_[axis]; }

  const T* first_site(const Strip& strip) const {
    return patch_of(*strip.unit) + strip.z * site_step(0) + strip.y * site_step(1) + strip.x * site_step(2);
  }

  const T* patch_of(const Unit& unit) const {
    if (!unpacked_) return patches_ + (&unit - units_) * patch_size_;
    const T* corner = reinterpret_cast<const T*>(source_.volume(unit.image, set_ * plan_.channels));
    for (int a = 0; a < 3; ++a) corner += unit.start[a] * site_step(a);
    return corner;
  }

  // Short sums take as long to store as to compute, unless the two overlap.
  Computed compute_and_store(const Strip* strips, Index count, const Output<T>& output) const {
    Address* end = starts_;
    for (const Strip* strip = strips; strip < strips + count; end += strip++->tiles)
      list_strip(*strip, Address(first_site(*strip)), site_step(1) * sizeof(T), site_step(2) * sizeof(T),
                 end);
    end_list(end);
    const Tap<T> window = {.pixels = starts_, .weights = weights_};
    const PixelFinish<T> finish = output.finish({0, columns_});
    TapProduct<T> product{.taps = &window,
                          .tap_count = 1,
                          .rows = round_up(end - starts_, fewest_rows(columns_)),
                          .steps = depth_,
                          .out = sums_,
                          .finish = &finish,
                          .offsets = offsets_};
    results_.list(strips, count, first_filter_, product);
    multiply_tap_columns<Take::listed, kMaxColumns>(product, 0, columns_);
    return Computed::stored;
  }

  // A pointwise layer spends as long reading its input as multiplying, unless the two overlap.
  void aim_at_next_wave(const Strip& strip, Product<T>& product) const {
    const Index* strides = source_.array.strides;
    const Unit& unit = *strip.unit;
    const bool whole_images =
        unit.start[1] == 0 && unit.extent[1] * plan_.windows[1].stride >= source_.array.shape[3];
    const Index down = plan_.windows[1].stride * strides[3], across = plan_.windows[2].stride * strides[4];
    const char* here = source_.volume(unit.image, set_ * plan_.channels) +
                       (unit.start[0] + strip.z) * strides[2] + (unit.start[1] + strip.y) * down +
                       (unit.start[2] + strip.x) * across;
    const Index bytes = product.rows * source_.array.itemsize;
    product.upcoming = {here + plan_.wave * (whole_images ? strides[0] : unit.extent[1] * down),
                        channels_last_ ? bytes : strides[1]};
    product.lines = scalar_data_ ? ceil_div(bytes, 64) + 1 : 0;
  }

  void pack_unit(Index set, const Unit& unit, T* patch) const {
    const Index* strides = source_.array.strides;
    const bool by_group = plan_.lanes == Lanes::groups;
    const Index lanes = by_group ? min(L, plan_.groups - set * L) : unit.images;
    const Index lane_stride = by_group ? plan_.channels * strides[1] : strides[0];
    const Index first_channel = set * plan_.channels * (by_group ? L : 1);
    const Index channels = plan_.channels, pitch = steps_[1];
    const auto read = [&](const Box& box, T* target) {
      const char* volume = source_.volume(unit.image, first_channel);
      if (channels_last_) return pack_pixels(source_, volume, box, channels, {target, pitch, steps_[2]});
      for (Index c = 0; c < channels; ++c, volume += strides[1], target += channel_step_) {
        if (scalar_data_) {
          pack_values(source_, volume, box, {target, pitch},
                      c + kChannelsAhead < channels ? kChannelsAhead * strides[1] : 0);
        } else {
          pack_planes(source_, volume, lane_stride, lanes, box, reinterpret_cast<V*>(target), pitch / L,
                      staging_);
        }
      }
    };
    for_each_rectangle(axes_, unit.start, unit.extent,
                       [&](Index z, Samples y, Samples x, Index planes, Index rows, Index columns) {
                         read(Box(source_, z, y, x),
                              patch + planes * steps_[0] + rows * pitch + columns * steps_[2]);
                       });
  }

  const LayerPlan& plan_;
  const Source<T> source_;
  PackedAxis axes_[3];
  const bool scalar_data_, channels_last_, unpacked_;
  const Index depth_, rows_;
  const ResultLists results_;
  Address* const starts_;
  bool slides_;
  Index steps_[3], channel_step_, patch_size_;  // in values
  T *patches_, *staging_;
  const T** sites_;
  V *sums_, *spill_;
  Index* offsets_;
  const Unit* units_;
  const V* weights_;
  Index columns_, set_, first_filter_;
  bool first_panel_;
};

template <class T>
Status run_direct(const LayerCall& call) {
  if (call.plan->lanes == Lanes::outputs) return run_layer<T, SweepStage<T>>(call);
  return call.plan->in_place ? run_layer<T, InPlaceStage<T>>(call) : run_layer<T, PatchStage<T>>(call);
}

}  // namespace

Status FC_ISA::direct_layer(const LayerCall& call) {
  return call.plan->dtype == DType::f32 ? run_direct<float>(call) : run_direct<double>(call);
}

}  // namespace fastconv
