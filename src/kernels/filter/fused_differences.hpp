// Laplacians, and an image's derivatives by Sobel or Prewitt. Each pass is rounded as SciPy rounds it.
#pragma once

#include "kernels/filter/fused_tile.hpp"
#include "kernels/filter/shuffled_runs.hpp"
#include "kernels/io/pack.hpp"

namespace fastconv {
namespace {

// As many stored values as a vector has doubles.
template <class Stored>
using Values = std::conditional_t<sizeof(Stored) == 4, HalfOfFloats, Vec<double>>;

template <class Stored>
FC_INLINE Values<Stored> rounded(Vec<double> sum) {
  if constexpr (sizeof(Stored) == 4) {
    return singles(sum);
  } else {
    return sum;
  }
}

// A product of doubles can overflow where a fused sum would not.
template <class Stored>
FC_INLINE Values<Stored> weigh_centre(Vec<double> before, Vec<double> centre, Vec<double> after,
                                      double weight) {
  return rounded<Stored>(before + after +
                         (sizeof(Stored) == 8 ? in_register(centre * weight) : centre * weight));
}

// One row of outputs, and the rows on either side of its input: along the depth first, if it has one.
template <class Stored>
struct Stencil {
  static constexpr Index L = kLanes<double>, kItem = sizeof(Stored);
  const char *row, *sides[4];
  char* out;
  Index first, end, size, ahead;
  Index outside[2];  // the columns that lie before and after a row, or -1
  Stored fill;

  // The values of a row from x + By on. Only at an `Edge` can they reach past it.
  template <int By, bool Edge>
  FC_INLINE Values<Stored> at(const char* from, Index x) const {
    if (Edge && By && x == (By < 0 ? 0 : size - L)) {
      const Index place = outside[By > 0];
      const Values<Stored> inner = at<0, false>(from, x),
                           past = (place < 0 ? fill : read_element<Stored>(from + place * kItem)) -
                                  Values<Stored>{};
      constexpr auto kAll = std::make_integer_sequence<int, L>{};
      return By < 0 ? shuffle<Shifted<L - 1>>(past, inner, kAll) : shuffle<Shifted<1>>(inner, past, kAll);
    }
    Values<Stored> values;
    __builtin_memcpy(&values, from + (x + By) * kItem, sizeof values);
    return values;
  }

  FC_INLINE void put(Index x, Values<Stored> values) const {
    store(out + x * kItem, values), __builtin_prefetch(sides[1] + ahead + x * kItem);
  }

  // Calls inner(x) for successive vectors that have a whole one on each side, and edge(x) for the rest.
  template <class Inner, class Edge>
  FC_INLINE void for_each_vector(Inner inner, Edge edge) const {
    edge(first);
    Index x = first + L;
    for (const Index stop = min(end, size - 2 * L + 1); x < stop; x += L) inner(x);
    for (; x < end; x += L) edge(min(x, size - L));
  }
};

template <int Axes, class Stored>
void laplacian_row(const Stencil<Stored>& given) {
  constexpr int L = kLanes<double>;
  const Stencil<Stored> s = given;
  const auto at = [&](const char* row, Index x)
                      FC_LAMBDA_INLINE { return doubles(s.template at<0, false>(row, x)); };
  const auto put = [&](Index x, Vec<double> left, Vec<double> centre, Vec<double> right) FC_LAMBDA_INLINE {
    auto sum = weigh_centre<Stored>(at(s.sides[0], x), centre, at(s.sides[1], x), -2);
    if constexpr (Axes == 3) sum += weigh_centre<Stored>(at(s.sides[2], x), centre, at(s.sides[3], x), -2);
    s.put(x, sum + weigh_centre<Stored>(left, centre, right, -2));
  };
  // Conversions are the scarcest resource, so neighbours along the row are shuffled instead.
  Vec<double> earlier = at(s.row, s.first), centre = at(s.row, min(s.first + L, s.size - L));
  s.for_each_vector(
      [&](Index x) FC_LAMBDA_INLINE {
        const Vec<double> later = at(s.row, x + L);
        put(x, shuffle<Shifted<L - 1>>(earlier, centre), centre, shuffle<Shifted<1>>(centre, later));
        earlier = centre, centre = later;
      },
      [&](Index x) FC_LAMBDA_INLINE {
        put(x, doubles(s.template at<-1, true>(s.row, x)), at(s.row, x),
            doubles(s.template at<1, true>(s.row, x)));
      });
}

// A difference of two floats is the same whether or not it is rounded to a double first.
template <bool Across, class Stored>
void derivative_row(const Stencil<Stored>& given, double centre_weight) {
  const Stencil<Stored> s = given;
  const auto put = [&](Index x, auto edge) FC_LAMBDA_INLINE {
    constexpr bool kEdge = decltype(edge)::value;
    const auto difference = [&](auto side) FC_LAMBDA_INLINE {
      constexpr int kSide = decltype(side)::value, kStep = Across ? 1 : 0, kBy = Across ? 0 : kSide;
      const char* const rows[] = {s.sides[0], s.row, s.sides[1]};
      const char* const* middle = rows + 1 + (kSide - kBy);
      return doubles(s.template at<kBy + kStep, kEdge>(middle[1 - kStep], x) -
                     s.template at<kBy - kStep, kEdge>(middle[kStep - 1], x) +
                     s.template at<kBy, kEdge>(*middle, x) * 0);  // which spreads a NaN
    };
    s.put(x, weigh_centre<Stored>(difference(std::integral_constant<int, -1>{}),
                                  difference(std::integral_constant<int, 0>{}),
                                  difference(std::integral_constant<int, 1>{}), centre_weight));
  };
  s.for_each_vector([&](Index x) FC_LAMBDA_INLINE { put(x, std::false_type{}); },
                    [&](Index x) FC_LAMBDA_INLINE { put(x, std::true_type{}); });
}

template <class Stored>
void differences_of_tile(const FusedVolume& volume, const FusedTile& tile, Stored* filled) {
  const FusedAxis deep = volume.axes[0], down = volume.axes[1], across = volume.axes[2];
  const LinePass* passes = volume.filter.passes;
  Stencil<Stored> stencil{nullptr,
                          {},
                          nullptr,
                          tile.first[2],
                          tile.end[2],
                          across.size,
                          (across.block < 512 ? 4 : 1) * down.from,
                          {across.place(-1), across.place(across.size)},
                          Stored(volume.filter.fill)};
  if (deep.boundary == Boundary::constant || down.boundary == Boundary::constant)
    fill_run(filled, stencil.end - stencil.first, stencil.fill);
  for (Index z = tile.first[0]; z < tile.end[0]; ++z) {
    for (Index y = tile.first[1]; y < tile.end[1]; ++y) {
      const auto row = [&](Index dz, Index dy) FC_LAMBDA_INLINE {
        const Index plane = deep.place(z + dz), line = down.place(y + dy);
        return (plane | line) < 0 ? reinterpret_cast<char*>(filled - stencil.first)
                                  : tile.x + plane * deep.from + line * down.from;
      };
      const char** sides = stencil.sides;
      if (deep.taps > 1) *sides++ = row(-1, 0), *sides++ = row(1, 0);
      sides[0] = row(0, -1), sides[1] = row(0, 1);
      stencil.row = row(0, 0), stencil.out = tile.out + z * deep.to + y * down.to;
      if (passes[0].form == LineForm::symmetric) {
        (deep.taps > 1 ? laplacian_row<3, Stored> : laplacian_row<2, Stored>)(stencil);
      } else {
        (passes[0].axis > passes[1].axis ? derivative_row<true, Stored>
                                         : derivative_row<false, Stored>)(stencil, passes[1].weights[1]);
      }
    }
  }
}

template <class Stored>
Status run_differences(const SeparableFilter& filter) {
  FusedVolume volume(filter);
  auto& [deep, down, across] = volume.axes;
  // No strip is shorter than a vector, so that the last one's overlap stays in its own task.
  across.block = even_part(across.size, 2048, kLanes<double>);
  while ((across.size - 1) % across.block + 1 < kLanes<double>) across.block += kLanes<double>;
  down.block = even_part(down.size, 32768 / across.block + 1), deep.block = even_part(deep.size, 4);
  return volume.for_each_tile(across.block * sizeof(Stored), [&volume](const FusedTile& tile, char* scratch) {
    differences_of_tile(volume, tile, reinterpret_cast<Stored*>(scratch));
  });
}

}  // namespace
}  // namespace fastconv
