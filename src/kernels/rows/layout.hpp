// Where the input of one block of outputs, borders included, lies for a direct sum.
#pragma once

#include "kernels/rows/interface.hpp"
#include "kernels/window.hpp"

namespace fastconv {
namespace {

// (channel, image, depth, height, width), with pitches in elements. In place, it is one line of the input
// itself.
struct PackedLayout {
  PackedLayout(const DirectRows& plan, Index lanes, bool in_place)
      : slot_height(plan.along_row ? 1 : plan.tile_rows),
        slot_width(plan.along_row ? plan.tile_rows * lanes : lanes) {
    const Index outputs[3] = {plan.block[1], round_up(plan.block[2], slot_height),
                              round_up(plan.block[3], lanes) + slot_width - lanes};
    for (int a = 0; a < 3; ++a) axes[a] = PackedAxis::by_phase(plan.problem.windows[a], outputs[a]);
    axes[2].length = round_up(axes[2].length, lanes);
    row = axes[2].size();
    plane = row * axes[1].size();
    image = plane * axes[0].size();
    channel = (image * plan.block[0] / lanes | 1) * lanes;  // odd, to spread channels over the cache's sets
    if (in_place) channel = plan.problem.x.strides[1] / plan.problem.x.itemsize;
  }

  const Index slot_height, slot_width;  // the outputs that share their loads
  PackedAxis axes[3];
  Index row, plane, image, channel;
};

}  // namespace
}  // namespace fastconv
