// The FFT and Winograd algorithms: transform tiles of the input, multiply by the transformed filters at
// each point, and transform back. The forward transform has a plane of the input in each lane; from the
// product on, lanes hold filters.
#include "kernels/layer/fourier.hpp"
#include "kernels/layer/repair.hpp"
#include "kernels/layer/streamed.hpp"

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
        planes_(call, round_up(plan_.tile[0], kParts), strip_inputs_, arena),
        points_(points(plan_)),
        slot_size_(round_up(most_strips_ * planes_.count, L)),
        blocked_(plan_.stream_filters && planes_.count % L == 0),
        tile_step_(blocked_ ? L : slot_size_),
        block_step_(blocked_ ? odd_lines(most_strips_ * plan_.strip) * L : L),
        part_step_(odd_lines(blocked_ ? planes_.count / L * block_step_ / L : plan_.strip * slot_size_ / L)),
        plane_step_(odd_lines(ceil_div(kParts * points_, L)) * L),
        product_step_(odd_lines(round_up(plan_.batch, kFewTiles) * plan_.columns * kParts)),
        row_pitch_(odd_lines(strip_inputs_)),
        inputs_size_(plan_.fused_product ? plan_.strip * slot_size_ * plane_step_
                                         : points_ * kParts * part_step_ * L),
        guard_(call, guarded_tiles(), most_strips_, arena),
        streamed_(plan_, arena) {
    const bool fused = plan_.fused_product;
    spectrum_ = arena.take<V>(fused ? kParts * points_ : 0);
    own_spectra_ = arena.take<V>(plan_.keep_spectra ? 0 : spectra_size(plan_));
    products_ =
        arena.take<V>(fused ? 0 : (plan_.stream_filters ? points_ : column_points(plan_)) * product_step_);
    spill_ =
        arena.take<V>(planes_.count > kChunk * kChunksInBundle ? column_points(plan_) * product_step_ : 0);
    middles_ = arena.take<V>(plan_.batch * plan_.columns * transform_.middle_size());
    rows_ = arena.take<V>(most_sums());
    sites_ = arena.take<const T*>(round_up(plan_.batch * kParts, 2));
    offsets_ = arena.take<Index>(planes_.count);
    for (Index plane = 0; offsets_ && plane < planes_.count; ++plane)
      offsets_[plane] = plane / L * block_step_ + plane % L;
    // Last, so that ordinary data never touches the pages of the later passes.
    inputs_ = arena.take<T>((1 + guarded_tiles().later_passes) * inputs_size_);
    later_middles_ = arena.take<V>(plan_.strip * plan_.columns * transform_.middle_size());
  }

  static Index strip_rows(const LayerPlan& plan) { return step(plan, 0); }
  static Index strip_width(const LayerPlan& plan) { return plan.strip * step(plan, 1); }
  Index tiles(const Strip& strip) const { return ceil_div(strip.width, steps_[1]); }
  Index most_sums() const { return Transform::kRowsAtOnce * row_pitch_; }

  // A panel's filters: their spectra, and then each column's traits.
  static Index spectra_size(const LayerPlan& plan) {
    return traits_offset(plan) + round_up(2 * plan.columns, 4);
  }

  void pack_filters(const FilterLayout<T>& layout, const Panel& panel, const T* weight, V* packed) const {
    layout.pack(panel, weight, packed);
  }

  void transform_filters(const Panel& panel, const V* packed, V* spectra) {
    const Index size = traits_offset(plan_);
    const Index point_step = plan_.fused_product ? kParts : size / points_;
    const Index plane_step = plan_.fused_product ? size / planes_.count : panel.columns * kParts;
    auto* traits = reinterpret_cast<FilterTraits<V>*>(spectra + size);
    V ordinary[kMaxColumns];
    for (Index column = 0; column < panel.columns; ++column) {
      Screen<T> screen;
      screen.add(packed + column, FilterLayout<T>(plan_).taps, panel.columns);
      for (Index lane = 0; lane < L; ++lane) {
        const Extremes weights = screen.lane(lane);
        const auto [floor, root] = filter_traits<T>({weights.peak, weights.negative || !weights.peak});
        traits[column].floor[lane] = floor, traits[column].root[lane] = root;
      }
      ordinary[column] = 1 / traits[column].root / traits[column].root;
    }
    if (kParts == 1 && StreamedFilters<T>::suits(plan_)) {
      for (Index z = 0; z < plan_.tile_depth && !plan_.stream_filters; ++z)
        streamed_.transform(packed, planes_.count, panel.columns, ordinary, z, spectra + z * point_step,
                            plan_.tile_depth * point_step);
      return;
    }
    for (Index plane = 0; plane < planes_.count && !interrupted(); ++plane) {
      for (Index column = 0; column < panel.columns; ++column) {
        const Index rows = planes_.gather_taps(plane, packed + column, panel.columns, ordinary[column],
                                               transform_.filter_scale());
        transform_.forward_filter(planes_.buffer, planes_.pitch, rows,
                                  spectra + plane * plane_step + column * kParts, point_step);
      }
    }
  }

  void load(Index set, const Wave& wave) {
    strips_ = wave.strips;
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
    traits_ = reinterpret_cast<const FilterTraits<V>*>(spectra_ + traits_offset(plan_));
    has_floors_ = has_scales_ = false;
    for (Index column = 0; column < columns_; ++column)
      has_floors_ |= any_bits(traits_[column].floor == 0), has_scales_ |= any_bits(traits_[column].root != 1);
  }

  Computed compute(const Strip* strips, Index count, const Output<T>&) {
    const T** site = sites_;
    for (const Strip* strip = strips; strip < strips + count; ++strip)
      site = list_sites(*strip, strip->tiles, 0, site);
    if (site > sites_) multiply_and_invert_columns(site - sites_, middles_);
    return Computed::sums;
  }

  Sums<T> sums(const Strip& strip, Index first_tile, Index column, Index y) {
    const auto& verdict = guard_.verdict(strip);
    if (!verdict.plain && column == 0 && y == 0) run_remedies(strip);
    const Sums<T> sums = inverse_rows(strip, strip.tiles,
                                      middles_ + first_tile * columns_ * transform_.middle_size(), column, y);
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
  // Filter spectra are [point][plane][column][part], or [plane][point][part] for the fused product.
  static Index traits_offset(const LayerPlan& plan) {
    if (plan.stream_filters) return 0;
    return plan.fused_product ? plane_count(plan) * odd_lines(kParts * points(plan))
                              : points(plan) * odd_lines(plane_count(plan) * plan.columns * kParts);
  }

  typename StripGuard<T>::Tiles guarded_tiles() const {
    constexpr Index kRoomBytes = 5 << 20;
    constexpr bool kFourier = kParts == 2;
    const Index fit = max<Index>(kRoomBytes / (inputs_size_ * sizeof(T)), 1);
    return {.rows = steps_[0],
            .step = steps_[1],
            .length = plan_.tile[1],
            .range = kFourier ? Levels<T>::kFourierRange : Levels<T>::kWinogradRange,
            .price = points_ * kParts * (planes_.count * kParts + (kFourier ? 18.0 : 5.0)),
            .later_passes = kFourier ? min(fit, kMostLayerPasses) : 1};
  }

  // Input spectra are [point][part][tile of the strip][strip][plane]. The fused product walks one tile
  // alone, so for it they are [tile of the strip][strip][plane][point][part].
  void transform_inputs(const Wave& wave, Index pass) {
    T* const inputs = inputs_ + pass * inputs_size_;
    const Index total = wave.strip_count * planes_.count;
    for (Index first = 0; first < total && !interrupted(); first += L) {
      const Index lanes = min(L, total - first);
      const auto [rows, width] = pass ? gather_limited(first, lanes, pass) : gather_screened(first, lanes);
      const Index tiles = ceil_div(width - plan_.tile[1] + steps_[1], steps_[1]);
      transform_.begin_strip(planes_.buffer, planes_.pitch, width);
      if (!plan_.fused_product) {
        transform_.forward({planes_.buffer, planes_.pitch, steps_[1]}, tiles, rows,
                           {reinterpret_cast<V*>(inputs + (blocked_ ? slot(first / planes_.count, 0) +
                                                                          offsets_[first % planes_.count]
                                                                    : first)),
                            kParts * part_step_, tile_step_ / L},
                           part_step_);
      }
      for (Index tile = 0; plan_.fused_product && tile < tiles; ++tile) {
        transform_.forward({planes_.buffer + tile * steps_[1], planes_.pitch, 0}, 1, rows,
                           {spectrum_, kParts, 0}, 1);
        deinterleave<T>(spectrum_, kParts * points_, lanes,
                        reinterpret_cast<char*>(inputs + (tile * slot_size_ + first) * plane_step_),
                        plane_step_ * sizeof(T), sizeof(T));
      }
    }
  }

  // Calls visit(lane, its strip's verdict) for the planes from `first` on.
  template <class Visitor>
  FC_INLINE void for_each_lane(Index first, Index lanes, Visitor visit) const {
    for (Index lane = 0, strip = first / planes_.count, plane = first % planes_.count; lane < lanes; ++lane) {
      visit(lane, guard_.verdict(strips_[strip]));
      if (++plane == planes_.count) plane = 0, ++strip;
    }
  }

  typename Planes<T>::Gathered gather_screened(Index first, Index lanes) {
    const auto gathered = planes_.gather(first, lanes);
    Screen<T> screen;
    for (Index y = 0; y < gathered.rows; ++y) screen.add(planes_.buffer + y * planes_.pitch, gathered.width);
    if (first % planes_.count + L <= planes_.count) {
      guard_.verdict(strips_[first / planes_.count]).data.add(screen.all());
    } else {
      for_each_lane(first, lanes, [&](Index lane, auto& verdict) { verdict.data.add(screen.lane(lane)); });
    }
    return gathered;
  }

  FC_NOINLINE typename Planes<T>::Gathered gather_limited(Index first, Index lanes, Index pass) {
    Limiter<T> limiter;
    for_each_lane(first, lanes, [&](Index lane, const auto& verdict) {
      if (pass <= verdict.remedies.later_passes) limiter.set(lane, verdict.passes[pass - 1].ceiling);
    });
    if (!any_bits(limiter.scale)) return {};
    const auto gathered = planes_.gather(first, lanes);
    for (V *row = planes_.buffer, *end = row + gathered.rows * planes_.pitch; row < end;
         row += planes_.pitch) {
      for (Index x = 0; x < gathered.width; ++x) row[x] = limiter(row[x]);
    }
    return gathered;
  }

  Index slot(Index strip, Index tile) const {
    return tile * tile_step_ + strip * (blocked_ ? plan_.strip * L : planes_.count);
  }

  const T** list_sites(const Strip& strip, Index tiles, Index pass, const T** site) const {
    const T* inputs = inputs_ + pass * inputs_size_;
    for (Index tile = 0; tile < tiles; ++tile) {
      const Index slot = this->slot(&strip - strips_, tile);
      *site++ = inputs + (plan_.fused_product ? slot * plane_step_ : slot);
      if (kParts == 2 && !plan_.fused_product) *site++ = inputs + slot + part_step_ * L;
    }
    return site;
  }

  void multiply_and_invert_columns(Index sites, V* middles) {
    if (!plan_.fused_product) return multiply_as_matrices(sites / kParts, middles);
    transform_.multiply_and_invert_columns(
        {sites_, sites, planes_.count, plane_step_, spectra_, odd_lines(kParts * points_)}, middles);
  }

  Sums<T> inverse_rows(const Strip& strip, Index tiles, const V* middles, Index column, Index y) const {
    for (; y >= strip.rows; y -= strip.rows) middles += transform_.slice_size();
    transform_.inverse_rows(middles + column * transform_.middle_size(), columns_, tiles, y, rows_,
                            row_pitch_, steps_[1]);
    return {rows_, rows_from(strip, y), row_pitch_};
  }

  static Index rows_from(const Strip& strip, Index y) { return min(Transform::kRowsAtOnce, strip.rows - y); }

  FC_NOINLINE void run_remedies(const Strip& strip) {
    const Remedies& remedies = guard_.verdict(strip).remedies;
    for (Index pass = 1; pass <= remedies.later_passes; ++pass) {
      multiply_and_invert_columns(list_sites(strip, tiles(strip), pass, sites_) - sites_, later_middles_);
      for (Index y = 0; y < strip.depth * strip.rows; y += rows_from(strip, y % strip.rows)) {
        if (!guard_.uses_pass(strip, pass, y, rows_from(strip, y % strip.rows))) continue;
        for (Index column = 0; column < columns_; ++column)
          guard_.keep(strip, pass, column, y, inverse_rows(strip, tiles(strip), later_middles_, column, y),
                      traits_[column]);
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

  void multiply_as_matrices(Index tiles, V* middles) {
    const Index height = column_points(plan_), width = columns_ * kParts, rows = round_up(tiles * kParts, 2);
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
    if (kParts == 1 && plan_.stream_filters) {
      V factors[kMaxColumns];
      for (Index column = 0; column < columns_; ++column)
        factors[column] = 1 / traits_[column].root / traits_[column].root;
      product.weights = packed_;
      streamed_.multiply_all(product, has_scales_ ? factors : nullptr);
      for (Index u = 0; u < Transform::columns(plan_); ++u)
        transform_.inverse_columns(products_ + u * height * product_step_, product_step_, tiles * columns_, u,
                                   middles);
      return;
    }
    for (Index u = 0; u < Transform::columns(plan_) && !interrupted(); ++u) {
      multiply<Operand::scalar, kParts == 2>(product);
      transform_.inverse_columns(products_, product_step_, tiles * columns_, u, middles);
      product.weights += height * weight_step;
      product.shift += height * site_step;
    }
  }

  const LayerPlan& plan_;
  const Index steps_[2];  // the outputs of one tile, down and across
  const Index most_strips_, strip_inputs_;
  const Transform transform_;
  Planes<T> planes_;
  const Index points_, slot_size_;
  const bool blocked_;
  const Index tile_step_, block_step_, part_step_, plane_step_, product_step_, row_pitch_, inputs_size_;
  StripGuard<T> guard_;
  const StreamedFilters<T> streamed_;
  T* inputs_;
  V *spectrum_, *own_spectra_, *products_, *spill_, *middles_, *later_middles_, *rows_;
  const T** sites_;
  Index* offsets_;
  const Strip* strips_;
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
