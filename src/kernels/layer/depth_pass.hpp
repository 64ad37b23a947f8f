// The first pass over squares with a depth. A strip's last two rows are the first two of the strip below, so
// with few planes they are kept, and neither read nor transformed again.
#pragma once

#include "kernels/layer/squares.hpp"

namespace fastconv {
namespace {

template <class T>
class DepthPass {
  using V = Vec<T>;
  static constexpr Index L = kLanes<T>, N = kSquareInputs, M = kSquareOutputs, kShared = N - M;
  static constexpr Index kMostKeptBytes = 1 << 19;

 public:
  DepthPass(const LayerPlan& plan, bool squares, Planes<T>& planes, Arena& arena)
      : depth_(plan.tile_depth), planes_(planes), halo_size_(depth_ * kShared * planes.pitch) {
    const Index vectors = planes.count / L, size = 2 * vectors * halo_size_;
    if (!squares || depth_ == 1 || planes.count % L || size * kVectorBytes > kMostKeptBytes) return;
    halos_ = arena.take<Halo>(vectors);
    V* const rows = arena.take<V>(size);
    for (Index i = 0; halos_ && i < vectors; ++i)
      halos_[i] = {{}, rows + 2 * i * halo_size_, rows + (2 * i + 1) * halo_size_, {}};
  }

  // Fills in each slice's rows for a vector of planes, counted through the wave's strips from `first`. The
  // screen sees the rows that are read, and `kept` gets what it saw of the others. Returns the width.
  Index transform(const Strip& strip, Index first, Index lanes, Index outputs, SampleLines* slices,
                  Screen<T>& screen, Extremes& kept) {
    Halo* const halo = halos_ ? halos_ + first % planes_.count / L : nullptr;
    const Index top = halo && halo->above == site_of(strip, 0) ? kShared : 0, pitch = planes_.pitch;
    if (top) kept.add(halo->seen);
    SampleLines inputs[N];
    const Index width = planes_.view(first, lanes, inputs, top);
    for (Index z = 0; z < depth_; ++z) slices[z] = {{}, sizeof(V), 0, width};
    // The last rows go first, while the screen has seen no others.
    for (Index i = 0, y = M; i < N; ++i, y = (y + 1) % N) {
      V* const target = y < top          ? halo->rows + y * pitch
                        : halo && y >= M ? halo->spare + (y - M) * pitch
                                         : planes_.buffer + (y - top) * pitch;
      const Index slice_step = (y < top || (halo && y >= M) ? kShared : N) * pitch;
      for (Index z = 0; z < depth_; ++z)
        slices[z].starts[y] = reinterpret_cast<const char*>(target + z * slice_step);
      if (y < top) continue;
      SampleLines row = inputs[0];
      for (Index z = 0; z < depth_; ++z) row.starts[z] = inputs[z].starts[y - top];
      (depth_ == 4 ? forward_slices<4, T> : forward_slices<6, T>)(row, width, outputs, target, slice_step,
                                                                  screen);
      if (halo && y == N - 1) halo->seen = screen.all();
    }
    if (halo)
      halo->above = strip.rows == M ? site_of(strip, M) : Site{},
      halo->rows = std::exchange(halo->spare, halo->rows);
    return width;
  }

 private:
  struct Site {
    Index set, image, z, y, x, depth, width;
    bool operator==(const Site& other) const { return !__builtin_memcmp(this, &other, sizeof other); }
  };

  // The rows that a vector of planes kept, as [slice][row].
  struct Halo {
    Site above;  // the strip that starts with them
    V *rows, *spare;
    Extremes seen;
  };

  Site site_of(const Strip& strip, Index rows_down) const {
    const Index* start = strip.unit->start;
    return {planes_.set(),      strip.unit->image, start[0] + strip.z, start[1] + strip.y + rows_down,
            start[2] + strip.x, strip.depth,       strip.width};
  }

  const Index depth_;
  Planes<T>& planes_;
  const Index halo_size_;
  Halo* halos_ = nullptr;
};

}  // namespace
}  // namespace fastconv
