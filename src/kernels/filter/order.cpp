// Extremes and ranks: chooses the method that the blocks are handed to.
#include "kernels/filter/extremes.hpp"
#include "kernels/filter/ranks.hpp"

namespace fastconv {
namespace {

BlockMethod method_of(const OrderFilter& job) {
  if (job.method == OrderMethod::minimum || job.method == OrderMethod::maximum) return extreme_method(job);
  if (job.x.itemsize == 1) return rank_method<std::uint8_t>(job);
  if (job.x.itemsize == 2) return rank_method<std::uint16_t>(job);
  if (job.x.itemsize == 4) return rank_method<std::int32_t>(job);
  const bool as_floats = job.x.dtype == DType::f64 && job.method != OrderMethod::by_taps;
  return as_floats ? rank_method<double>(job) : rank_method<std::int64_t>(job);
}

}  // namespace

Status FC_ISA::filter_by_order(const OrderFilter& job) { return Blocks(job, method_of(job)).run(); }

}  // namespace fastconv
