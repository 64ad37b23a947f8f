// Chooses among the fused filters.
#include "kernels/filter/fused_box.hpp"
#include "kernels/filter/fused_differences.hpp"

namespace fastconv {

Status FC_ISA::filter_fused(const SeparableFilter& filter) {
  const DType type = filter.x.dtype;
  if (filter.passes[0].form != LineForm::mean)
    return type == DType::f32 ? run_differences<float>(filter) : run_differences<double>(filter);
  if (type == DType::f32) return BoxMeans<float>(filter).run();
  return type == DType::u8 ? BoxMeans<std::uint8_t>(filter).run() : BoxMeans<std::uint16_t>(filter).run();
}

}  // namespace fastconv
