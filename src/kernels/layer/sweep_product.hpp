// The product of the sweep. A vector holds consecutive values of a channels-last result, so each lane has a
// weight of its own. A tile is that vector on several rows, which share the weights and most of their loads.
#pragma once

#include "kernels/layer/pixel_source.hpp"
#include "kernels/layer/product.hpp"

namespace fastconv {
namespace {

constexpr int kSweepRows = 8, kFewestSweepRows = 4, kSweepTaps = kRegisters > 16 ? 7 : 4;
constexpr Index kSlotsAhead = 384 / kVectorBytes;

// One vector of a row's results. The slots repeat every few pixels.
template <class T>
struct Slot {
  Permutation<T> picks;  // the first channel of each lane's group, counted from that of the first lane
  Vec<T> bias;
  const Vec<T>* weights;
  Index filter, count;            // of the first lane, and the lanes in use
  Index input, target, residual;  // bytes to the next slot's
  Index input_ahead;              // and to that of the slot to prefetch
};

// Some taps down the kernel. Tap t of the tile's row r reads rows[r + t].
struct Pass {
  const Address* rows;
  Index weights;
  int taps;
  bool ends_chunk;
};

// Where a slot reads what no earlier slot or tile has.
struct FreshRows {
  const Address* rows;
  Index offset;
};

template <class T>
struct Sweep {
  const Slot<T>*slots, *period, *slots_end;
  const FreshRows* fresh;  // up to one without rows; null if all the input is in the cache
  const Pass *passes, *passes_end;
  const Index *offsets, *offsets_end;  // in bytes, of each step: a tap across and a channel
  Index step_pitch;
  Index start, limit;  // where the first window starts, and the input's rows end, in bytes
  Index values, rows;  // of the result
  char* target;
  const char* residual;  // may be null
  Index target_pitch, residual_pitch;
};

template <int Rows, int Taps, class T, class Loader>
FC_INLINE void add_pass(const Sweep<T>& sweep, const Pass& pass, const Vec<T>* weights, Loader loader,
                        Vec<T> (&sums)[Rows]) {
  if constexpr (Taps < kSweepTaps) {
    if (pass.taps > Taps) return add_pass<Rows, Taps + 1>(sweep, pass, weights, loader, sums);
  }
  const Address* rows = pass.rows;
  const Index* offset = sweep.offsets;
  do {
    const auto read = loader(sweep.start + *offset);
    slide_taps<Rows, Taps>([&](int i) FC_LAMBDA_INLINE { return read(rows[i]); },
                           [&](int t) FC_LAMBDA_INLINE { return weights[t]; },
                           [&](int r) FC_LAMBDA_INLINE -> Vec<T>& { return sums[r]; });
    weights += sweep.step_pitch;
    rows = advance(rows, 0);  // they are too many to keep in registers
  } while (++offset < sweep.offsets_end);
}

template <int Rows, class T, class Loader>
FC_INLINE void add_passes(const Sweep<T>& sweep, const Vec<T>* weights, Loader loader, Vec<T> (&sums)[Rows]) {
  Vec<T> totals[Rows];
  bool carried = false;
  for (const Pass* pass = sweep.passes; pass < sweep.passes_end; ++pass) {
    add_pass<Rows, 1>(sweep, *pass, weights + pass->weights, loader, sums);
    if (__builtin_expect(pass->ends_chunk, false)) {
      FC_UNROLL
      for (int r = 0; r < Rows; ++r) totals[r] = carried ? totals[r] + sums[r] : sums[r], sums[r] = Vec<T>{};
      carried = true;
    }
  }
  if (__builtin_expect(carried, false)) {
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r] += totals[r];
  }
}

// The processor's own prefetching loses track of so many rows, and does not follow masked stores.
template <int Rows, class T>
FC_INLINE void prefetch_rows(const Sweep<T>& sweep, Index start) {
  for (const FreshRows* fresh = sweep.fresh; fresh->rows; ++fresh) {
    const Index at = start + fresh->offset;
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) __builtin_prefetch(pointer<char>(fresh->rows[r] + at), 0, 2);
  }
  const char* target = sweep.target + kSlotsAhead * kVectorBytes;
  FC_UNROLL
  for (int r = 0; r < Rows; ++r, target = advance(target, sweep.target_pitch)) __builtin_prefetch(target);
}

// Stores a slot's first `count` lanes, on some rows. Unless `clamp` can finish the sums, `finish` is given
// them.
template <int Rows, class T, class Finish>
FC_INLINE void put_slot(const Sweep<T>& sweep, const Slot<T>& slot, Index count, Index rows,
                        const Vec<T> (&sums)[Rows], const char* residual, char* target,
                        const PixelFinish<T>* clamp, const Finish& finish) {
  if (!clamp) {
    Vec<T> copies[Rows];
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) copies[r] = sums[r];
    return finish(copies, rows, slot.bias, count, residual, target);
  }
  const PixelFinish<T> own = {{slot.bias}, clamp->floor, clamp->ceiling, count};
  const auto put = [&](const char* terms) FC_LAMBDA_INLINE {
    FC_UNROLL
    for (int r = 0; r < Rows; ++r, target = advance(target, sweep.target_pitch)) {
      if (r < rows) own({sums[r]}, terms ? terms + r * sweep.residual_pitch : nullptr, target);
    }
  };
  residual ? put(residual) : put(nullptr);
}

// Without `Picks`, lane i reads the i-th value.
template <bool Picks, int Rows, class T, class Finish>
FC_NOINLINE void sweep_rows(const Sweep<T>& given, const PixelFinish<T>* clamp, const Finish& finish) {
  if constexpr (Rows > kFewestSweepRows) {
    if (given.rows < Rows) return sweep_rows<Picks, Rows - 1>(given, clamp, finish);
  }
  using V = Vec<T>;
  using Position = std::make_unsigned_t<Bits<T>>;
  Sweep<T> sweep = given;  // a copy, which the stores cannot alias
  const Index last_inside = sweep.limit - kVectorBytes - sweep.offsets_end[-1];
  for (const Slot<T>* slot = sweep.slots; sweep.values > 0;) {
    const auto pick = [picks = slot->picks](V x) FC_LAMBDA_INLINE { return Picks ? picks(x) : x; };
    const auto inside = [&](Index at) FC_LAMBDA_INLINE {
      return [=](Address row) FC_LAMBDA_INLINE { return pick(load<T>(pointer<char>(row + at))); };
    };
    const auto at_an_end = [&](Index at) FC_LAMBDA_INLINE {
      at = min(max<Index>(at, -kVectorBytes), sweep.limit);
      const Index before = max<Index>(-at, 0) / sizeof(T), end = min<Index>(sweep.limit - at, kVectorBytes);
      const LaneMask<T> mask(lane_numbers<Position>() - Position(before),
                             Vec<Position>{} + Position(end / sizeof(T) - before));
      return [=](Address row) FC_LAMBDA_INLINE { return pick(mask.load(pointer<char>(row + at))); };
    };
    if (sweep.fresh) prefetch_rows<Rows>(sweep, sweep.start + slot->input_ahead);
    V sums[Rows];
    FC_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r] = V{};
    const V* weights = slot->weights;
    sweep.start >= 0 && sweep.start <= last_inside ? add_passes(sweep, weights, inside, sums)
                                                   : add_passes(sweep, weights, at_an_end, sums);

    const Index count = min(slot->count, sweep.values), rows = Rows > kFewestSweepRows ? Rows : sweep.rows;
    put_slot(sweep, *slot, count, rows, sums, sweep.residual, sweep.target, clamp, finish);
    sweep.values -= count, sweep.start += slot->input;
    sweep.target += slot->target, sweep.residual += slot->residual;
    if (++slot == sweep.slots_end) slot = sweep.period;
  }
}

}  // namespace
}  // namespace fastconv
