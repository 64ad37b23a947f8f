// The FFT and Winograd algorithms: transform tiles of the input, multiply by the transformed filters at
// each point, and transform back. The forward transform has a plane of the input in each lane; from the
// product on, lanes hold filters.
#include "kernels/layer/fourier.hpp"
#include "kernels/layer/planes.hpp"
#include "kernels/layer/product.hpp"
#include "kernels/layer/winograd.hpp"
#include "runtime/interrupt.hpp"

namespace fastconv {
namespace {

template <class T, class Transform>
class TiledStage {
  using V = Vec<T>;
  static constexpr Index L = kLanes<T>, kParts = Transform::kParts;

 public:
  TiledStage(const LayerCall& call, Arena& arena)
      : plan_(*call.plan),
        steps_{step(plan_, 0), step(plan_, 1)},
        most_strips_(plan_.wave * strips_per_unit<TiledStage>(plan_)),
        strip_inputs_((plan_.strip - 1) * steps_[1] + plan_.tile[1]),
        transform_(plan_, steps_, arena),
        planes_(call, most_strips_, round_up(plan_.tile[0], kParts), strip_inputs_, arena),
        points_(points(plan_)),
        slot_size_(round_up(most_strips_ * planes_.count, L)),
        part_step_(odd_lines(plan_.strip * slot_size_ / L)),
        plane_step_(odd_lines(ceil_div(kParts * points_, L)) * L),
        product_step_(odd_lines(round_up(plan_.batch, 2) * plan_.columns * kParts)),
        row_pitch_(odd_lines(strip_inputs_)) {
    const bool fused = plan_.fused_product;
    inputs_ =
        arena.take<T>(fused ? plan_.strip * slot_size_ * plane_step_ : points_ * kParts * part_step_ * L);
    spectrum_ = arena.take<V>(fused ? kParts * points_ : 0);
    own_spectra_ = arena.take<V>(plan_.keep_spectra ? 0 : spectra_size(plan_));
    products_ = arena.take<V>(fused ? 0 : plan_.tile[0] * product_step_);
    spill_ = arena.take<V>(planes_.count > kChunk * kChunksInBundle ? plan_.tile[0] * product_step_ : 0);
    middles_ = arena.take<V>(plan_.batch * plan_.columns * transform_.middle_size());
    rows_ = arena.take<V>(most_sums());
    sites_ = arena.take<const T*>(round_up(plan_.batch * kParts, 2));
    offsets_ = arena.take<Index>(planes_.count);
    for (Index plane = 0; offsets_ && plane < planes_.count; ++plane) offsets_[plane] = plane;
  }

  static Index strip_rows(const LayerPlan& plan) { return step(plan, 0); }
  static Index strip_width(const LayerPlan& plan) { return plan.strip * step(plan, 1); }
  Index tiles(const Strip& strip) const { return ceil_div(strip.width, steps_[1]); }
  Index most_sums() const { return Transform::kRowsAtOnce * row_pitch_; }

  // Filter spectra are [point][plane][column][part], or [plane][point][part] for the fused product.
  static Index spectra_size(const LayerPlan& plan) {
    return plan.fused_product ? plane_count(plan) * odd_lines(kParts * points(plan))
                              : points(plan) * odd_lines(plane_count(plan) * plan.columns * kParts);
  }

  void transform_filters(const Panel& panel, const V* packed, V* spectra) {
    const Index size = spectra_size(plan_);
    const Index point_step = plan_.fused_product ? kParts : size / points_;
    const Index plane_step = plan_.fused_product ? size / planes_.count : panel.columns * kParts;
    for (Index plane = 0; plane < planes_.count && !interrupted(); ++plane) {
      for (Index column = 0; column < panel.columns; ++column) {
        const Index rows =
            planes_.gather_taps(plane, packed + column, panel.columns, transform_.filter_scale());
        transform_.forward_filter(planes_.buffer, planes_.pitch, rows,
                                  spectra + plane * plane_step + column * kParts, point_step);
      }
    }
  }

  // Input spectra are [point][part][tile of the strip][strip][plane]. The fused product walks one tile
  // alone, so for it they are [tile of the strip][strip][plane][point][part].
  void load(Index set, const Wave& wave) {
    strips_ = wave.strips;
    planes_.select(set, wave);
    const Index total = wave.strip_count * planes_.count;
    for (Index first = 0; first < total && !interrupted(); first += L) {
      const Index lanes = min(L, total - first);
      const auto [rows, tiles] = planes_.gather(first, lanes);
      for (Index tile = 0; tile < tiles; ++tile) {
        const V* input = planes_.buffer + tile * steps_[1];
        const Index slot = tile * slot_size_ + first;
        if (plan_.fused_product) {
          transform_.forward(input, planes_.pitch, rows, spectrum_, kParts, 1);
          deinterleave<T>(spectrum_, kParts * points_, lanes,
                          reinterpret_cast<char*>(inputs_ + slot * plane_step_), plane_step_ * sizeof(T),
                          sizeof(T));
        } else {
          transform_.forward(input, planes_.pitch, rows, reinterpret_cast<V*>(inputs_ + slot),
                             kParts * part_step_, part_step_);
        }
      }
    }
  }

  void select(const Panel& panel, const V* packed, const V* spectra) {
    if (!spectra && packed != packed_) transform_filters(panel, packed, own_spectra_);
    packed_ = packed, columns_ = panel.columns;
    spectra_ = spectra ? spectra : own_spectra_;
  }

  void compute(const Strip* strips, Index count) {
    const T** site = sites_;
    for (const Strip* strip = strips; strip < strips + count; ++strip) {
      for (Index tile = 0; tile < strip->tiles; ++tile) {
        const Index slot = tile * slot_size_ + (strip - strips_) * planes_.count;
        *site++ = inputs_ + (plan_.fused_product ? slot * plane_step_ : slot);
        if (kParts == 2 && !plan_.fused_product) *site++ = inputs_ + slot + part_step_ * L;
      }
    }
    if (plan_.fused_product) {
      transform_.multiply_and_invert_columns(
          {sites_, site - sites_, planes_.count, plane_step_, spectra_, odd_lines(kParts * points_)},
          middles_);
    } else {
      compute_by_matrix((site - sites_) / kParts);
    }
  }

  Sums<T> sums(const Strip& strip, Index first_tile, Index column, Index y) const {
    const V* middle = middles_ + (first_tile * columns_ + column) * transform_.middle_size();
    transform_.inverse_rows(middle, columns_, strip.tiles, y, rows_, row_pitch_, steps_[1]);
    const Sums<T> sums{rows_, min(Transform::kRowsAtOnce, strip.rows - y), row_pitch_};
    planes_.restore_outliers(strip, y, sums, packed_ + column, columns_);
    return sums;
  }

 private:
  static Index step(const LayerPlan& plan, int axis) {
    return plan.tile[axis] - phase_kernel(plan.windows[axis + 1]) + 1;
  }
  static Index points(const LayerPlan& plan) { return plan.tile[0] * Transform::columns(plan); }

  // With very large tiles, a single task can take seconds.
  bool interrupted() const { return points_ > 4096 && abandoned(); }

  void compute_by_matrix(Index tiles) {
    const Index height = plan_.tile[0], width = columns_ * kParts, rows = round_up(tiles * kParts, 2);
    if (rows > tiles * kParts) sites_[rows - 1] = sites_[0];
    const Index site_step = kParts * part_step_ * L,
                weight_step = odd_lines(planes_.count * plan_.columns * kParts);
    Product<T> product{.sites = sites_,
                       .rows = rows,
                       .offsets = offsets_,
                       .depth = planes_.count,
                       .weights = spectra_,
                       .columns = width,
                       .out = products_,
                       .spill = spill_,
                       .out_size = height * product_step_,
                       .row_step = width,
                       .column_step = kParts,
                       .points = height,
                       .site_point_step = site_step,
                       .weight_point_step = weight_step,
                       .out_point_step = product_step_};
    for (Index u = 0; u < Transform::columns(plan_) && !interrupted(); ++u) {
      multiply<Operand::scalar, kParts == 2>(product);
      transform_.inverse_columns(products_, product_step_, tiles * columns_, u, middles_);
      product.weights += height * weight_step;
      product.shift += height * site_step;
    }
  }

  const LayerPlan& plan_;
  const Index steps_[2];  // the outputs of one tile, down and across
  const Index most_strips_, strip_inputs_;
  const Transform transform_;
  Planes<T> planes_;
  const Index points_, slot_size_, part_step_, plane_step_, product_step_, row_pitch_;
  T* inputs_;
  V *spectrum_, *own_spectra_, *products_, *spill_, *middles_, *rows_;
  const T** sites_;
  Index* offsets_;
  const Strip* strips_;
  const V *packed_ = nullptr, *spectra_;
  Index columns_;
};

template <class T>
Status run_tiled(const LayerCall& call) {
  return call.plan->algorithm == Algorithm::fft ? run_layer<T, TiledStage<T, Fourier<T>>>(call)
                                                : run_layer<T, TiledStage<T, Winograd<T>>>(call);
}

}  // namespace

Status FC_ISA::tiled_layer(const LayerCall& call) {
  return call.plan->dtype == DType::f32 ? run_tiled<float>(call) : run_tiled<double>(call);
}

}  // namespace fastconv
