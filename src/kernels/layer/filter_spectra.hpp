// The transforms of a panel's filters, followed by each column's traits.
#pragma once

#include "kernels/layer/repair.hpp"
#include "kernels/layer/streamed.hpp"

namespace fastconv {
namespace {

// Spectra are [point][plane][column][part], or [plane][point][part] for the fused product.
template <class T, class Transform>
class FilterSpectra {
  using V = Vec<T>;
  static constexpr Index kParts = Transform::kParts;

 public:
  FilterSpectra(const LayerPlan& plan, Index points, const Transform& transform, Planes<T>& planes,
                const StreamedFilters<T>& streamed)
      : plan_(plan), points_(points), transform_(transform), planes_(planes), streamed_(streamed) {}

  // In vectors.
  static Index size(const LayerPlan& plan, Index points) {
    return traits_offset(plan, points) + round_up(2 * plan.columns, 4);
  }

  const FilterTraits<V>* traits(const V* spectra) const {
    return reinterpret_cast<const FilterTraits<V>*>(spectra + traits_offset(plan_, points_));
  }

  template <class Interrupted>
  void transform(Index columns, const V* packed, V* spectra, Interrupted interrupted) const {
    const Index size = traits_offset(plan_, points_);
    const Index point_step = plan_.fused_product ? kParts : size / points_;
    const Index plane_step = plan_.fused_product ? size / planes_.count : columns * kParts;
    auto* traits = reinterpret_cast<FilterTraits<V>*>(spectra + size);
    V ordinary[kMaxColumns];
    for (Index column = 0; column < columns; ++column) {
      Screen<T> screen;
      screen.add(packed + column, FilterLayout<T>(plan_).taps, columns);
      for (Index lane = 0; lane < kLanes<T>; ++lane) {
        const Extremes weights = screen.lane(lane);
        const auto [floor, root] = filter_traits<T>({weights.peak, weights.negative || !weights.peak});
        traits[column].floor[lane] = floor, traits[column].root[lane] = root;
      }
      ordinary[column] = 1 / traits[column].root / traits[column].root;
    }
    if (kParts == 1 && StreamedFilters<T>::suits(plan_)) {
      for (Index z = 0; z < plan_.tile_depth && !plan_.stream_filters; ++z)
        streamed_.transform(packed, planes_.count, columns, ordinary, z, spectra + z * point_step,
                            plan_.tile_depth * point_step);
      return;
    }
    for (Index plane = 0; plane < planes_.count && !interrupted(); ++plane) {
      for (Index column = 0; column < columns; ++column) {
        const Index rows =
            planes_.gather_taps(plane, packed + column, columns, ordinary[column], transform_.filter_scale());
        transform_.forward_filter(planes_.buffer, planes_.pitch, rows,
                                  spectra + plane * plane_step + column * kParts, point_step);
      }
    }
  }

 private:
  static Index traits_offset(const LayerPlan& plan, Index points) {
    if (plan.stream_filters) return 0;
    return plan.fused_product ? plane_count(plan) * odd_lines(kParts * points)
                              : points * odd_lines(plane_count(plan) * plan.columns * kParts);
  }

  const LayerPlan& plan_;
  const Index points_;
  const Transform& transform_;
  Planes<T>& planes_;
  const StreamedFilters<T>& streamed_;
};

}  // namespace
}  // namespace fastconv
