// A whole small network on one image at a time, with filters in lanes and nothing planned or packed per call.
#include "kernels/io/pack.hpp"
#include "kernels/math/epilogue.hpp"
#include "kernels/math/reducers.hpp"
#include "kernels/network/interface.hpp"
#include "kernels/simd/tile.hpp"
#include "runtime/scratch.hpp"

namespace fastconv {
namespace {

template <class T>
FC_NOINLINE void multiply_dense(const ChainLink& link, const T* x, Vec<T>* sums) {
  const T* weight = static_cast<const T*>(link.weight);
  for (Index block = 0; block < link.blocks; block += kDenseColumns) {
    Vec<T> tile[1][kDenseColumns] = {};
    weight = accumulate<Operand::scalar, Operand::vector>(tile, {x}, link.taps, link.tap_count, weight);
    FC_UNROLL
    for (int c = 0; c < kDenseColumns; ++c) sums[block + c] = tile[0][c];
  }
}

template <class T>
FC_NOINLINE void multiply_sites(const ChainLink link, const T* x, Vec<T>* sums) {
  constexpr int kRows = kRegisters == 32 ? 10 : 6;
  constexpr Operand kData = Operand::scalar, kWeight = Operand::vector;
  const Index shared = link.tap_count - 2 * link.own_taps;
  for (Index block = 0; block < link.blocks; block += 2) {
    for (Index site = 0; site < link.site_count; site += kRows) {
      const T *rows[kRows], *weight = static_cast<const T*>(link.weight) + block * link.tap_count * kLanes<T>;
      Vec<T> tile[kRows][2];
      FC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        rows[r] = x + link.sites[min(site + r, link.site_count - 1)];
        tile[r][0] = tile[r][1] = Vec<T>{};
      }
      const Index own = link.own_taps;
      weight = accumulate<kData, kWeight, kRows, 2, 0, 1>(tile, rows, link.taps, own, weight);
      weight = accumulate<kData, kWeight>(tile, rows, link.taps + own, shared, weight);
      accumulate<kData, kWeight, kRows, 2, 1, 2>(tile, rows, link.taps + own + shared, own, weight);
      Vec<T>* target = sums + site * link.blocks + block;
      FC_UNROLL
      for (int r = 0; r < kRows; ++r, target += link.blocks) {
        if (site + r < link.site_count) target[0] = tile[r][0], target[1] = tile[r][1];
      }
    }
  }
}

template <class T>
void activate(const ChainLink& link, Vec<T>* sums) {
  const Epilogue<T> epilogue(link.activation);
  for (Index block = 0; block < link.blocks; ++block) {
    epilogue.in_place({sums + block, link.site_count, link.blocks}, 1,
                      load<T>(static_cast<const T*>(link.bias) + block * kLanes<T>));
  }
}

template <class Op, class T>
FC_INLINE void pool(const ChainLink link, const T* maps, T* y) {
  const Index window = link.window_size;
  for (Index k = 0; k < link.filters; k += kLanes<T>) {
    const Index count = min<Index>(kLanes<T>, link.filters - k);
    const Index* sources = link.sources;
    for (Index pixel = 0; pixel < link.pixel_count; ++pixel, sources += window) {
      Vec<T> value = load<T>(maps + k + sources[0]);
      for (Index i = 1; i < window; ++i) value = Op::combine(value, load<T>(maps + k + sources[i]));
      store_first(y + link.targets[pixel] + k, value * T(link.factor), count);
    }
  }
}

template <class T>
Status run_chain_as(const Chain& chain) {
  const Scratch scratch(2 * chain.buffer_size * sizeof(T));
  if (!scratch.data) return Status::no_memory;
  T *const values = reinterpret_cast<T*>(scratch.data), *const maps = values + chain.buffer_size;
  Vec<T>* const sums = reinterpret_cast<Vec<T>*>(maps);
  const Source<T> source(chain.x);
  const Index* const shape = chain.x.shape;
  const Box box(source, 0, {-chain.top, 1, chain.height}, {-chain.left, 1, chain.width});
  bool finite = true;
  for (Index image = 0; image < shape[0]; ++image) {
    for (Index c = 0; c < shape[1]; ++c)
      pack_values(source, source.volume(image, c), box,
                  {values + c * chain.height * chain.width, chain.width});
    for (const ChainLink *link = chain.links, *end = link + chain.length; link < end; ++link) {
      link->site_count > 1 ? multiply_sites(*link, values, sums) : multiply_dense(*link, values, sums);
      activate<T>(*link, sums);
      if (link + 1 < end && link[1].zeros) fill_run(values, link[1].zeros, T(0));
      link->largest ? pool<Max<T>>(*link, maps, values) : pool<Sum<T>>(*link, maps, values);
    }
    const ChainLink& last = chain.links[chain.length - 1];
    T* scores = reinterpret_cast<T*>(chain.scores.data + image * chain.scores.strides[0]);
    for (Index pixel = 0; pixel < last.pixel_count; ++pixel) {
      for (Index k = 0; k < last.filters; ++k) {
        const T score = scores[k * last.pixel_count + pixel] = values[last.targets[pixel] + k];
        finite &= score - score == 0;
      }
    }
  }
  *chain.finite = finite;
  return Status::ok;
}

}  // namespace

Status FC_ISA::run_chain(const Chain& chain) {
  return chain.scores.dtype == DType::f32 ? run_chain_as<float>(chain) : run_chain_as<double>(chain);
}

}  // namespace fastconv
