// The FFT and Winograd algorithms: transform tiles of the input, multiply by the transformed filters at
// each point, and transform back. The forward transform has a plane of the input in each lane; from the
// product on, lanes hold filters.
#include "kernels/layer/filter_spectra.hpp"
#include "kernels/layer/fourier.hpp"
#include "kernels/layer/input_spectra.hpp"
#include "kernels/layer/streamed.hpp"
#include "kernels/layer/winograd.hpp"

namespace fastconv {
namespace {

template <class T, class Transform>
class TiledStage {
  using V = Vec<T>;
  using Filters = FilterSpectra<T, Transform>;
  static constexpr Index L = kLanes<T>, kParts = Transform::kParts;

 public:
  TiledStage(const LayerCall& call, Arena& arena)
      : plan_(*call.plan),
        steps_{step(plan_, 0), step(plan_, 1)},
        most_strips_(plan_.wave * strips_per_unit<TiledStage>(plan_)),
        strip_inputs_((plan_.strip - 1) * steps_[1] + plan_.tile[1]),
        transform_(plan_, steps_, arena),
        planes_(call, round_up(plan_.tile[0], kParts), strip_inputs_, arena),
        points_(points(plan_)),
        layout_(plan_, most_strips_, kParts * points_),
        most_tiles_(round_up(plan_.batch, kFewTiles)),
        product_step_(odd_lines(most_tiles_ * plan_.columns * kParts)),
        row_pitch_(odd_lines(strip_inputs_)),
        guard_(call, guarded_tiles(), most_strips_, arena),
        streamed_(plan_, arena),
        filters_(plan_, points_, transform_, planes_, streamed_),
        short_tiles_(plan_, transform_.squares, arena),
        own_spectra_(arena.take<V>(plan_.keep_spectra ? 0 : spectra_size(plan_))),
        products_(arena.take<V>(plan_.fused_product || transform_.squares ? 0 : products_size())),
        spill_(arena.take<V>(planes_.count > kChunk * kChunksInBundle ? products_size() : 0)),
        middles_(arena.take<V>(middles_size(transform_.squares ? most_tiles_ : plan_.batch))),
        rows_(arena.take<V>(most_sums() * (transform_.squares ? strip_depth(plan_) : 1))),
        sites_(arena.take<const T*>(most_tiles_ * kParts)),
        // Last, so that ordinary data never touches the pages of the later passes.
        inputs_(plan_, layout_, {points_, steps_[1], 1 + guarded_tiles().later_passes}, transform_,
                short_tiles_, planes_, guard_, arena),
        later_middles_(arena.take<V>(
            middles_size(transform_.squares ? round_up(plan_.strip, kFewTiles) : plan_.strip))) {}

  static Index strip_rows(const LayerPlan& plan) { return step(plan, 0); }
  static Index strip_width(const LayerPlan& plan) { return plan.strip * step(plan, 1); }
  Index tiles(const Strip& strip) const { return ceil_div(strip.width, steps_[1]); }
  Index most_sums() const { return Transform::kRowsAtOnce * row_pitch_; }

  static Index spectra_size(const LayerPlan& plan) { return Filters::size(plan, points(plan)); }

  void pack_filters(const FilterLayout<T>& layout, const Panel& panel, const T* weight, V* packed) const {
    layout.pack(panel, weight, packed);
  }

  void transform_filters(const Panel& panel, const V* packed, V* spectra) {
    filters_.transform(panel.columns, packed, spectra, [this] { return interrupted(); });
  }

  void load(Index set, const Wave& wave) {
    planes_.select(set, wave);
    guard_.start(set, wave);
    transform_inputs(wave, 0);
    Index later_passes = 0;
    for (Strip* strip = wave.strips; strip < wave.strips + wave.strip_count; ++strip) {
      guard_.judge(*strip);
      const auto& verdict = guard_.verdict(*strip);
      if (!verdict.plain && !verdict.remedies.first_pass) strip->tiles = 0;  // it takes no room in a batch
      later_passes = max(later_passes, verdict.remedies.later_passes);
    }
    for (Index pass = 1; pass <= later_passes; ++pass) transform_inputs(wave, pass);
  }

  void select(const Panel& panel, const V* packed, const V* spectra) {
    const Index first_filter = FilterLayout<T>(plan_).filters(panel.set, panel.first_block).first;
    if (!spectra && std::exchange(transformed_, first_filter) != first_filter)
      transform_filters(panel, packed, own_spectra_);
    packed_ = packed, columns_ = panel.columns;
    spectra_ = spectra ? spectra : own_spectra_;
    traits_ = filters_.traits(spectra_);
    has_floors_ = has_scales_ = false;
    for (Index column = 0; column < columns_; ++column)
      has_floors_ |= any_bits(traits_[column].floor == 0), has_scales_ |= any_bits(traits_[column].root != 1);
  }

  Computed compute(const Strip* strips, Index count, const Output<T>& output) {
    const T** site = sites_;
    bool stores =
        transform_.squares && plan_.tile_depth == 1 && output.one_pass && !has_floors_ && !has_scales_;
    for (const Strip* strip = strips; strip < strips + count; ++strip) {
      site = inputs_.list_sites(*strip, strip->tiles, 0, site);
      stores &= guard_.verdict(*strip).plain;
    }
    short_tiles_.select(strips, count);
    if (site > sites_) multiply_and_invert_columns(site - sites_, middles_);
    if (!stores) return Computed::sums;
    const V* middles = middles_;
    for (const Strip* strip = strips; strip < strips + count;
         middles += strip++->tiles * columns_ * transform_.middle_size())
      store(*strip, middles, output);
    return Computed::stored;
  }

  Sums<T> sums(const Strip& strip, Index first_tile, Index column, Index y) {
    const auto& verdict = guard_.verdict(strip);
    if (!verdict.plain && column == 0 && y == 0) run_remedies(strip);
    const Sums<T> sums = inverse_rows(
        strip, strip.tiles, middles_ + first_tile * columns_ * transform_.middle_size(), column, y, y == 0);
    const bool floored = has_floors_ && !verdict.data.negative;
    if (floored || has_scales_) {
      const V floor = floored ? traits_[column].floor : broadcast(-T(__builtin_inf())),
              root = traits_[column].root;
      for (V *row = sums.values, *end = row + sums.rows * sums.pitch; row < end; row += sums.pitch) {
        for (Index x = 0, width = strip.width; x < width; ++x) row[x] = max(floor, row[x]) * root * root;
      }
    }
    if (!verdict.plain) guard_.mend(strip, column, y, sums);
    return sums;
  }

 private:
  typename StripGuard<T>::Tiles guarded_tiles() const {
    constexpr Index kRoomBytes = 5 << 20;
    constexpr bool kFourier = kParts == 2;
    const Index fit = max<Index>(kRoomBytes / (layout_.size * sizeof(T)), 1);
    return {.rows = steps_[0],
            .step = steps_[1],
            .length = plan_.tile[1],
            .range = kFourier ? Levels<T>::kFourierRange : Levels<T>::kWinogradRange,
            .price = points_ * kParts * (planes_.count * kParts + (kFourier ? 18.0 : 5.0)),
            .later_passes = kFourier ? min(fit, kMostLayerPasses) : 1};
  }

  Index middles_size(Index tiles) const { return tiles * plan_.columns * transform_.middle_size(); }
  Index products_size() const {
    return transform_.squares ? middles_size(most_tiles_)
                              : (plan_.stream_filters ? points_ : column_points(plan_)) * product_step_;
  }

  void transform_inputs(const Wave& wave, Index pass) {
    for (Index first = 0; first < wave.strip_count * planes_.count && !interrupted(); first += L)
      inputs_.transform(wave, first, pass);
  }

  void store(Strip strip, const V* middles, const Output<T>& output) const {
    for (Index z = 0; z < strip.depth; ++z, ++strip.z, middles += transform_.slice_size()) {
      for (Index column = 0; column < columns_; ++column) {
        const auto job = output.pixel_store(strip, 0, {column, column + 1}, {nullptr, strip.rows, 0}, 0);
        (job.residual.first ? store_squares<true, T>
                            : store_squares<false, T>)(middles + column * transform_.middle_size(),
                                                       columns_ * transform_.middle_size(), job);
      }
    }
  }

  void multiply_and_invert_columns(Index sites, V* middles) {
    if (!plan_.fused_product) return multiply_as_matrices(sites / kParts, middles);
    transform_.multiply_and_invert_columns(
        {sites_, sites, planes_.count, layout_.plane_step, spectra_, odd_lines(kParts * points_)}, middles);
  }

  // Squares with a depth make all their slices for the `first` rows that a column is asked for.
  Sums<T> inverse_rows(const Strip& strip, Index tiles, const V* middles, Index column, Index y,
                       bool first) const {
    middles += column * transform_.middle_size();
    if constexpr (kParts == 1) {
      if (transform_.squares && plan_.tile_depth > 1) {
        if (first) transform_.inverse_slices(middles, columns_, tiles, rows_, row_pitch_);
        return {rows_ + y / strip.rows * kSquareOutputs * row_pitch_, strip.rows, row_pitch_};
      }
    }
    for (; y >= strip.rows; y -= strip.rows) middles += transform_.slice_size();
    transform_.inverse_rows(middles, columns_, tiles, y, rows_, row_pitch_, steps_[1]);
    return {rows_, rows_from(strip, y), row_pitch_};
  }

  static Index rows_from(const Strip& strip, Index y) { return min(Transform::kRowsAtOnce, strip.rows - y); }

  FC_NOINLINE void run_remedies(const Strip& strip) {
    const Remedies& remedies = guard_.verdict(strip).remedies;
    short_tiles_.select(nullptr, 0);  // later passes transform whole tiles
    for (Index pass = 1; pass <= remedies.later_passes; ++pass) {
      multiply_and_invert_columns(inputs_.list_sites(strip, tiles(strip), pass, sites_) - sites_,
                                  later_middles_);
      for (Index column = 0; column < columns_; ++column) {
        bool first = true;
        for (Index y = 0; y < strip.depth * strip.rows; y += rows_from(strip, y % strip.rows)) {
          if (!guard_.uses_pass(strip, pass, y, rows_from(strip, y % strip.rows))) continue;
          guard_.keep(
              strip, pass, column, y,
              inverse_rows(strip, tiles(strip), later_middles_, column, y, std::exchange(first, false)),
              traits_[column]);
        }
      }
    }
    if (remedies.direct || remedies.infinities) guard_.sum_directly(strip, packed_, columns_);
  }

  static Index step(const LayerPlan& plan, int axis) {
    return plan.tile[axis] - phase_kernel(plan.windows[axis + 1]) + 1;
  }
  static Index column_points(const LayerPlan& plan) { return plan.tile_depth * plan.tile[0]; }
  static Index points(const LayerPlan& plan) { return column_points(plan) * Transform::columns(plan); }

  // With very large tiles, a single task can take seconds.
  bool interrupted() const { return points_ > 4096 && abandoned(); }

  void multiply_from(Index first_point, const Product<T>& product) const {
    if constexpr (kParts == 1) short_tiles_.multiply_needed(product, first_point, 1);
    if constexpr (kParts == 2) multiply<Operand::scalar, true>(product);
  }

  void multiply_as_matrices(Index tiles, V* middles) {
    const Index height = column_points(plan_), width = columns_ * kParts, rows = tiles * kParts;
    const Index site_step = kParts * layout_.part_step * L,
                weight_step = odd_lines(planes_.count * plan_.columns * kParts);
    Product<T> product{.sites = sites_,
                       .rows = rows,
                       .offsets = inputs_.offsets,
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
    if (transform_
            .squares) {  // their products need no pass before the last, and are made where that reads them
      product.out = middles, product.points = points_, product.out_point_step = 1;
      product.column_step = transform_.middle_size(), product.row_step = columns_ * product.column_step;
      product.out_size = rows * product.row_step;
    }
    const bool streams = kParts == 1 && plan_.stream_filters;
    if (streams) {
      V factors[kMaxColumns];
      for (Index column = 0; column < columns_; ++column)
        factors[column] = 1 / traits_[column].root / traits_[column].root;
      product.weights = packed_;
      streamed_.multiply_all(product, has_scales_ ? factors : nullptr, short_tiles_);
    } else if (transform_.squares) {
      multiply_from(0, product);
    }
    for (Index u = 0; !transform_.squares && u < Transform::columns(plan_) && !interrupted(); ++u) {
      if (!streams) multiply_from(u * height, product);
      transform_.inverse_columns(products_ + (streams ? u * height * product_step_ : 0), product_step_,
                                 tiles * columns_, u, middles);
      product.weights += height * weight_step;
      product.shift += height * site_step;
    }
  }

  const LayerPlan& plan_;
  const Index steps_[2];  // the outputs of one tile, down and across
  const Index most_strips_, strip_inputs_;
  const Transform transform_;
  Planes<T> planes_;
  const Index points_;
  const SpectraLayout<T> layout_;
  const Index most_tiles_;
  const Index product_step_, row_pitch_;
  StripGuard<T> guard_;
  const StreamedFilters<T> streamed_;
  const Filters filters_;
  ShortTiles<T> short_tiles_;
  V *const own_spectra_, *const products_, *const spill_, *const middles_, *const rows_;
  const T** const sites_;
  InputSpectra<T, Transform> inputs_;
  V* const later_middles_;
  const V *packed_, *spectra_;
  Index transformed_ = -1;  // the first filter in own_spectra_
  const FilterTraits<V>* traits_;
  Index columns_;
  bool has_floors_, has_scales_;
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
