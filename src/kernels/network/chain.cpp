// A whole small network on one image at a time, with filters in lanes and nothing planned or packed per call.
#include "kernels/activation.hpp"
#include "kernels/network/interface.hpp"
#include "kernels/source.hpp"
#include "kernels/tile.hpp"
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

template <Activation A, class T>
FC_NOINLINE void squash(const ChainLink& link, Vec<T>* sums) {
  const Index blocks = link.blocks, count = blocks * link.site_count;
  for (Index block = 0; block < blocks; ++block) {
    const Vec<T> bias = load<T>(static_cast<const T*>(link.bias) + block * kLanes<T>) * T(kPrescale<A>);
    for (Index i = block; i < count; i += blocks) sums[i] = activate<A>(sums[i] * T(kPrescale<A>) + bias);
  }
}

template <class T, class Combine>
FC_INLINE void pool(const ChainLink link, const T* maps, T* y, Combine combine) {
  const Index window = link.window_size;
  for (Index k = 0; k < link.filters; k += kLanes<T>) {
    const Index count = min<Index>(kLanes<T>, link.filters - k);
    const Index* sources = link.sources;
    for (Index pixel = 0; pixel < link.pixel_count; ++pixel, sources += window) {
      Vec<T> value = load<T>(maps + k + sources[0]);
      for (Index i = 1; i < window; ++i) value = combine(value, load<T>(maps + k + sources[i]));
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
  bool finite = true;
  for (Index image = 0; image < shape[0]; ++image) {
    if (chain.links[0].zeros) fill_run(values, chain.links[0].zeros, T(0));
    for (Index c = 0; c < shape[1]; ++c) {
      const char* line = source.volume(image, c);
      T* row = values + chain.origin + c * chain.plane;
      for (Index y = 0; y < shape[3]; ++y, line += chain.x.strides[3], row += chain.pitch) {
        source.read(line, chain.x.strides[4], shape[4], row);
      }
    }
    for (const ChainLink *link = chain.links, *end = link + chain.length; link < end; ++link) {
      link->site_count > 1 ? multiply_sites(*link, values, sums) : multiply_dense(*link, values, sums);
      visit_activation(link->activation, [&](auto kind) { squash<decltype(kind)::value, T>(*link, sums); });
      if (link + 1 < end && link[1].zeros) fill_run(values, link[1].zeros, T(0));
      if (link->largest) {
        pool(*link, maps, values, [](Vec<T> a, Vec<T> b) { return max_keeping_nan(a, b); });
      } else {
        pool(*link, maps, values, [](Vec<T> a, Vec<T> b) { return a + b; });
      }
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
