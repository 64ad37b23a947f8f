// Direct sums for channels-last layers whose filters read few channels each, as depthwise ones do. The lanes
// run along a row of the result as it lies, from one pixel into the next, so none is idle however few the
// filters are. Tiles of several rows are swept from end to end.
#pragma once

#include "kernels/layer/driver.hpp"
#include "kernels/layer/sweep_product.hpp"

namespace fastconv {
namespace {

template <class T>
class SweepStage : public WholeUnits {
  using V = Vec<T>;
  using Words = Vec<Address>;
  static constexpr Index L = kLanes<T>, kWords = kLanes<Address>;
  static constexpr Index kSlotsInAPeriod = 16;  // after so many, a short last one wastes little

 public:
  SweepStage(const LayerCall& call, Arena& arena)
      : call_(call),
        plan_(*call.plan),
        source_(call, arena),
        residual_(call.residual),
        epilogue_(plan_.activation, plan_.activation_parameter),
        deep_(plan_.windows[0]),
        down_(plan_.windows[1]),
        across_(plan_.windows[2]),
        channels_(plan_.groups * plan_.channels),
        filters_(plan_.groups * plan_.filters),
        steps_(across_.kernel * plan_.channels),
        phases_(min(down_.stride / gcd(down_.stride, down_.dilation), down_.kernel)) {
    // Rows that lie a dilation apart share their loads, if there are enough of them for a tile.
    const Index spacing = down_.dilation / gcd(down_.stride, down_.dilation);
    shares_ = down_.kernel > phases_ && plan_.regions[1].extent / 3 >= spacing;
    spacing_ = shares_ ? spacing : 1, lists_in_a_plane_ = shares_ ? phases_ : down_.kernel;
    list_length_ = round_up(kSweepRows - 1 + ceil_div(down_.kernel, lists_in_a_plane_), kWords);
    const Index row_values = min(reach(across_, plan_.regions[2].extent), call.x.shape[4]) * channels_;
    zeros_ = arena.take<T>(row_values);
    lists_ = arena.take<Address>(deep_.kernel * lists_in_a_plane_ * list_length_);
    passes_ = arena.take<Pass>(deep_.kernel * down_.kernel);
    fresh_ = arena.take<FreshRows>(deep_.kernel * lists_in_a_plane_ * across_.kernel + 1);
    offsets_ = arena.take<Index>(steps_);
    slots_ = arena.take<Slot<T>>(kSlotsInAPeriod + (channels_ + filters_) / L + 3);
    if (!slots_ || !call.x.data) return;
    fill_run(zeros_, row_values, T(0));
    for (Index x = 0, *offset = offsets_; x < across_.kernel; ++x) {
      for (Index c = 0; c < plan_.channels; ++c)
        *offset++ = (x * across_.dilation * channels_ + c) * sizeof(T);
    }
    list_passes();
    list_fresh_rows();
    list_slots();
  }

  Index most_sums() const { return 0; }

  // The weights are [block][depth][step][tap down, by phase]. Each is followed by those of the next vector of
  // filters, or of the first filters again, so that a slot can start at any filter.
  void pack_filters(const FilterLayout<T>& layout, const Panel&, const T* weight, V* packed) const {
    const Index taps = layout.taps, blocks = ceil_div(filters_, L), last_lanes = filters_ - (blocks - 1) * L;
    V* const in_order = packed + blocks * 2 * taps;
    Permutation<T> again;
    for (Index lane = 0; lane < L; ++lane) again.set(lane, lane % filters_);
    for (Index block = 0; block < blocks; ++block) {
      const bool last = block + 1 == blocks;
      interleave<T>(reinterpret_cast<const char*>(weight + block * L * taps), taps * sizeof(T),
                    last ? last_lanes : L, taps, {in_order});
      V* target = packed + block * 2 * taps;
      for_each_weight([&](Index tap) FC_LAMBDA_INLINE {
        target[0] = target[1] = in_order[tap];
        if (last) store(reinterpret_cast<T*>(target) + last_lanes, again(target[-block * 2 * taps]));
        if (block > 0) target[1 - 2 * taps] = target[0];
        target += 2;
      });
    }
  }

  void load(Index, const Wave&) {}

  void select(const Panel&, const V* packed, const V*) { weights_ = reinterpret_cast<const T*>(packed); }

  void store_unit(const Unit& unit, const Output<T>& output) const {
    Inside read[3];  // the positions that the unit reads
    for (int a = 0; a < 3; ++a) {
      const Index first = input_position(plan_.windows[a], unit.start[a]);
      const Inside own = inside({first, 1, reach(plan_.windows[a], unit.extent[a])}, call_.x.shape[2 + a]);
      read[a] = {first + own.first, first + own.last};
    }
    const Index pixel_bytes = channels_ * sizeof(T);
    const Address origin = source_.load(0, unit, 0) + Address(read[2].first + across_.before) * pixel_bytes;
    Sweep<T> sweep{.slots = slots_,
                   .period = period_,
                   .slots_end = slots_end_,
                   .fresh = is_large(call_.x) || is_large(call_.out) ? fresh_ : nullptr,
                   .passes = passes_,
                   .passes_end = passes_end_,
                   .offsets = offsets_,
                   .offsets_end = offsets_ + steps_,
                   .weights = weights_,
                   .step_pitch = down_.kernel * 2 * L,
                   .start = (input_position(across_, unit.start[2]) - read[2].first) * pixel_bytes,
                   .limit = read[2].count() * pixel_bytes,
                   .values = unit.extent[2] * filters_,
                   .target_pitch = spacing_ * call_.out.strides[3],
                   .residual_pitch = call_.residual.data ? spacing_ * call_.residual.strides[3] : 0};
    const auto finish = [&](V* sums, V bias, Index count, const char* residual, char* target) {
      for (Index r = 0; residual && r < sweep.rows; ++r, residual += sweep.residual_pitch) {
        V terms = {};
        residual_.read(residual, call_.residual.strides[1], count, reinterpret_cast<T*>(&terms));
        sums[r] += terms;
      }
      epilogue_.in_place({sums, 1, 0}, sweep.rows, bias);
      deinterleave<T>(sums, sweep.rows, count, target, call_.out.strides[1], sweep.target_pitch);
    };
    const PixelFinish<T> clamp = output.finish({0, 1});
    const auto run = picks_ ? sweep_rows<true, kSweepRows, T, decltype(finish)>
                            : sweep_rows<false, kSweepRows, T, decltype(finish)>;
    // Tiles are of nearly equal height.
    const Index longest = ceil_div(unit.extent[1], spacing_), height = even_part(longest, kSweepRows);
    const Index long_phases = unit.extent[1] - (longest - 1) * spacing_;
    for (Index z = unit.start[0]; z < unit.start[0] + unit.extent[0]; ++z) {
      for (Index first = 0; first < longest; first += height) {
        for (Index phase = 0; phase < spacing_; ++phase) {
          const Index y = unit.start[1] + first * spacing_ + phase;
          sweep.rows = min(height, longest - (phase >= long_phases) - first);
          if (sweep.rows == 0) break;
          list_rows(origin, z, y, read);
          sweep.target = address_of(call_.out, unit.image, 0, z, y, unit.start[2]);
          if (call_.residual.data)
            sweep.residual = address_of(call_.residual, unit.image, 0, z, y, unit.start[2]);
          run(sweep, output.one_pass ? &clamp : nullptr, finish);
        }
      }
    }
  }

 private:
  static bool is_large(const Array& array) {
    constexpr Index kCachedBytes = 1 << 19;
    const Index* shape = array.shape;
    return shape[0] * shape[1] * shape[2] * shape[3] * shape[4] > kCachedBytes / array.itemsize;
  }

  // Visits a filter's weights in their packed order.
  template <class Visitor>
  FC_INLINE void for_each_weight(Visitor visit) const {
    const Index plane = down_.kernel * across_.kernel;
    for (Index z = 0; z < deep_.kernel; ++z) {
      for (Index x = 0; x < across_.kernel; ++x) {
        for (Index c = 0; c < plan_.channels; ++c) {
          for (Index phase = 0; phase < phases_; ++phase) {
            for (Index y = phase; y < down_.kernel; y += phases_)
              visit((c * deep_.kernel + z) * plane + y * across_.kernel + x);
          }
        }
      }
    }
  }

  void list_passes() {
    const Index most = shares_ ? min<Index>(kChunk / steps_, kSweepTaps) : 1;
    Pass* pass = passes_;
    for (Index z = 0, terms = 0; z < deep_.kernel; ++z) {
      for (Index phase = 0, place = z * steps_ * down_.kernel; phase < phases_; ++phase) {
        const Index count = ceil_div(down_.kernel - phase, phases_);
        for (Index done = 0, taps; done < count; done += taps, place += taps, terms += taps * steps_) {
          taps = even_part(count - done, most);
          if (terms + taps * steps_ > kChunk) pass[-1].ends_chunk = true, terms = 0;
          const Index list = z * lists_in_a_plane_ + phase + (shares_ ? 0 : done * phases_);
          *pass++ = {lists_ + list * list_length_ + (shares_ ? done : 0), place * 2 * L, int(taps), false};
        }
      }
    }
    passes_end_ = pass;
  }

  void list_fresh_rows() {
    FreshRows* fresh = fresh_;
    for (Index list = 0; list < deep_.kernel * lists_in_a_plane_; ++list) {
      const Index y = list % lists_in_a_plane_, last = (down_.kernel - 1 - y) / lists_in_a_plane_;
      if (!reads_first(deep_, list / lists_in_a_plane_) || !(shares_ || reads_first(down_, y))) continue;
      for (Index x = across_.kernel - 1; x >= 0 && reads_first(across_, x);
           x -= ceil_div(L, across_.dilation * channels_))
        *fresh++ = {lists_ + list * list_length_ + last, offsets_[x * plan_.channels]};
    }
    fresh->rows = nullptr;
  }

  // A row that is padding, or that only a spare row of the tile would read, is taken for zeros.
  FC_INLINE void list_rows(Address origin, Index z, Index y, const Inside (&read)[3]) const {
    const Words zeros = Words{} + Address(zeros_), lanes = lane_numbers<Address>();
    const Address step = spacing_ * down_.stride, step_bytes = spacing_ * source_.output_bytes[1];
    origin += z * source_.output_bytes[0] + y * source_.output_bytes[1];
    Address* list = lists_;
    for (Index plane = 0; plane < deep_.kernel; ++plane, origin += source_.tap_bytes[0]) {
      const Index depth = input_position(deep_, z, plane);
      const Address count = depth >= read[0].first && depth < read[0].last ? read[1].count() : 0;
      for (Index tap = 0; tap < lists_in_a_plane_; ++tap) {
        Words places = lanes * step + Address(input_position(down_, y, tap) - read[1].first);
        Words rows = lanes * step_bytes + (origin + tap * source_.tap_bytes[1]);
        for (Index i = 0; i < list_length_; i += kWords, list += kWords) {
          store(list, places < count ? rows : zeros);
          places += kWords * step, rows += kWords * step_bytes;
        }
      }
    }
  }

  // How many values a depthwise layer's pixels all start past a vector's boundary, if shorter slots are worth
  // it to read whole vectors. They must start on one for each pixel, where a stride leaves gaps.
  Index skew() const {
    const Index* strides = call_.x.strides;
    const bool alike = (strides[0] | strides[2] | strides[3] | strides[4]) % kVectorBytes == 0;
    const bool pays = plan_.channels * plan_.filters == 1 && (across_.stride == 1 || channels_ >= 8 * L);
    return alike && pays && !source_.copies ? Address(call_.x.data) % kVectorBytes / sizeof(T) : 0;
  }

  // A slot takes as many results as read within one vector of the input.
  void list_slots() {
    const auto is_dense = [&](const Array& array) { return array.strides[4] == filters_ * array.strides[1]; };
    const bool runs_on = is_dense(call_.out) && (!call_.residual.data || is_dense(call_.residual));
    const T* bias = reinterpret_cast<const T*>(call_.bias.data);
    const Index pixel_step = across_.stride * channels_, taps = deep_.kernel * down_.kernel * steps_;
    Index filter = 0, in_group = 0, pixels = 0, channel = 0;  // the last is counted from the first pixel's
    const Index skewed = runs_on && channels_ % L == 0 ? skew() : 0;
    Slot<T>* slot = slots_;
    period_ = slots_ + (skewed > 0);
    picks_ = false;
    for (bool ended = false; !ended; ++slot) {
      const Index first_channel = channel, first_filter = filter, first_pixel = pixels;
      const Index room = skewed ? L - (skewed + channel) % L : L;
      Index count = 0;
      *slot = Slot<T>{};
      for (; !ended && channel - first_channel < room && count < room; ++count) {
        picks_ |= channel - first_channel != count;
        slot->picks.set(count, channel - first_channel);
        slot->bias[count] = bias ? bias[filter] : 0;
        if (++in_group == plan_.filters) in_group = 0, channel += plan_.channels;
        if (++filter < filters_) continue;
        filter = 0, channel = ++pixels * pixel_step;
        ended = !skewed && (!runs_on || count + 1 == L || channel - first_channel >= L ||
                            slot - slots_ >= kSlotsInAPeriod);
      }
      ended |= skewed && pixels > 0 && filter == L - skewed;
      const auto bytes = [&](const Array& array) {
        return (pixels - first_pixel) * array.strides[4] + (filter - first_filter) * array.strides[1];
      };
      slot->count = count, slot->weights = first_filter / L * taps * 2 * L + first_filter % L;
      slot->input = (channel - first_channel) * sizeof(T);
      slot->target = bytes(call_.out), slot->residual = call_.residual.data ? bytes(call_.residual) : 0;
    }
    slots_end_ = slot;
    for (slot = slots_; slot < slots_end_; ++slot) {
      const Slot<T>* later = slot;
      for (Index i = 0; i < kSlotsAhead; ++i, later = later + 1 < slots_end_ ? later + 1 : period_)
        slot->input_ahead += later->input;
    }
  }

  const LayerCall& call_;
  const LayerPlan& plan_;
  const PixelSource<T> source_;
  const Source<T> residual_;
  const Epilogue<T> epilogue_;
  const Window deep_, down_, across_;
  const Index channels_, filters_, steps_, phases_;
  bool shares_, picks_;
  Index spacing_, lists_in_a_plane_, list_length_;
  T* zeros_;
  const T* weights_;
  Address* lists_;
  FreshRows* fresh_;
  Pass *passes_, *passes_end_;
  Index* offsets_;
  Slot<T>*slots_, *period_, *slots_end_;
};

}  // namespace
}  // namespace fastconv
