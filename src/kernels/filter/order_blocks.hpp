// Cuts an array of any rank into blocks, packs each with its halo, and hands its planes to a method.
#pragma once

#include "kernels/arena.hpp"
#include "kernels/filter/order_interface.hpp"
#include "kernels/io/pack.hpp"
#include "kernels/io/sink.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

// Some rows of results. Lengths are in bytes, and the width is at least one vector.
struct Plane {
  const char* in;  // the corner of the first window
  Index pitch;
  char* out;
  Index out_pitch, rows, width;
  const Index* offsets;  // of the taps
  char* work;
  bool has_nan;
  const char* upcoming;  // rows that the next task will read, to be fetched meanwhile
  Index upcoming_pitch;

  // The last vector of a row overlaps the one before it.
  template <class Visitor>
  FC_INLINE void for_each_vector(Visitor visit) const {
    for (Index x = 0, end = width; x < end; x += kVectorBytes) visit(min(x, end - kVectorBytes));
  }
};

// A plane with no data is all the fill value. Returns whether it came across a NaN.
using PackPlane = bool (*)(const OrderFilter&, const Array& plane, Samples y, Samples x, char* target,
                           Index pitch, char* spare_row);

struct BlockMethod {
  void (*filter_plane)(const OrderFilter&, const Plane&) = nullptr;
  // The rest may be null.
  void (*prepare_block)(const OrderFilter&, char* block, Index bytes, const Index* offsets,
                        bool has_nan) = nullptr;
  PackPlane pack = nullptr;
  bool takes_any_pitch = false;  // it needs only offsets within a row, so it can read the array itself
};

// Elements are only moved, so one unsigned type serves for each size, and nothing is converted.
template <class Word>
RunReader<Word> word_reader(const Array& array) {
  return array.swapped ? read_run<Word, Word, (sizeof(Word) > 1)> : read_run<Word, Word, false>;
}
#define FC_READ_AS_WORDS(Word)                           \
  template <>                                            \
  RunReader<Word> run_reader<Word>(const Array& array) { \
    return word_reader<Word>(array);                     \
  }
FC_READ_AS_WORDS(std::uint8_t)
FC_READ_AS_WORDS(std::uint16_t)
FC_READ_AS_WORDS(std::uint32_t)
FC_READ_AS_WORDS(std::uint64_t)
#undef FC_READ_AS_WORDS

template <class Visitor>
FC_INLINE auto visit_word(const Array& array, Visitor visit) {
  if (array.itemsize == 1) return visit(std::uint8_t());
  if (array.itemsize == 2) return visit(std::uint16_t());
  return array.itemsize == 4 ? visit(std::uint32_t()) : visit(std::uint64_t());
}

template <class Word>
Word fill_word(const OrderFilter& job) {
  return job.fill.data ? read_element<Word>(job.fill.data) : 0;
}

template <class Word>
bool pack_plainly(const OrderFilter& job, const Array& plane, Samples y, Samples x, char* target, Index pitch,
                  char*) {
  const Source<Word> source(plane, job.boundary, fill_word<Word>(job), job.pixel);
  pack_values(source, plane.data, Box(source, plane.data ? 0 : -1, y, x),
              Target<Word>{reinterpret_cast<Word*>(target), pitch / Index(sizeof(Word))});
  return false;
}

// Packs map(vector) in place of each vector of T, and returns whether any had `nan_lanes`.
template <class T, class Map>
bool pack_mapped(const OrderFilter& job, const Array& plane, Samples y, Samples x, char* target, Index pitch,
                 char*) {
  using Word = std::conditional_t<(sizeof(T) < 4), T, std::make_unsigned_t<Bits<T>>>;
  Vec<int> nan{};
  const auto map_rows = [&](const char* from, Index stride, Index rows, Index count,
                            char* to) __attribute__((noinline)) {
    const Map map(job.x.dtype);
    const Index whole = count / kLanes<T> * kVectorBytes, rest = count % kLanes<T>, step = pitch;
    Vec<int> found{};
    const auto checked = [&](Vec<T> value)
                             FC_LAMBDA_INLINE { return found |= map.nan_lanes(value), map(value); };
    for (; rows > 0; --rows, from += stride, to += step) {
      _Pragma("GCC unroll 2") for (Index i = 0; i < whole; i += kVectorBytes)
          store(to + i, checked(load<T>(from + i)));
      store_first(to + whole, checked(load_first<T>(from + whole, rest)), rest);
    }
    nan |= found;
  };
  if (plane.swapped || plane.strides[4] != sizeof(T)) {
    pack_plainly<Word>(job, plane, y, x, target, pitch, nullptr);
    map_rows(target, pitch, y.count, x.count, target);
  } else {
    Word fill = fill_word<Word>(job);
    map_rows(reinterpret_cast<char*>(&fill), 0, 1, 1, reinterpret_cast<char*>(&fill));
    const Source<Word> source(plane, job.boundary, fill, job.pixel);
    pack(source, Box(source, plane.data ? 0 : -1, y, x),
         Target<Word>{reinterpret_cast<Word*>(target), pitch / Index(sizeof(T))},
         [&](Index offset, Index rows, Index count, Word* to) {
           map_rows(plane.data + offset, plane.strides[3], rows, count, reinterpret_cast<char*>(to));
         });
  }
  return any_bits(nan);
}

template <class Word>
void write_words(const char* source, Index count, char* target, Index stride) {
  write_run<Word, Word>(reinterpret_cast<const Word*>(source), count, target, stride);
}

// Calls visit(index) for each index below `counts`.
template <class Visitor>
FC_INLINE void for_each_index(const Index* counts, int rank, Visitor visit) {
  Index index[kMaxRank] = {};
  for (int a = 0; a >= 0;) {
    visit(index);
    for (a = rank - 1; a >= 0 && ++index[a] == counts[a]; --a) index[a] = 0;
  }
}

class Blocks {
 public:
  Blocks(const OrderFilter& job, BlockMethod method)
      : job_(job), method_(method), y_(job.x.rank - 2), x_(job.x.rank - 1), item_(job.x.itemsize) {
    Index bytes = item_;
    for (int a = x_; a >= 0; --a) {
      const Index unit = a == x_ ? kVectorBytes / item_ : a == y_ ? job.tile_rows : 1;
      size_[a] = even_part(job.out.shape[a], job.block[a], unit);
      tasks_ *= counts_[a] = ceil_div(job.out.shape[a], size_[a]);
      steps_[a] = bytes;
      bytes *=
          reach(job.windows[a], a == y_ && job.packed_rows > 1 ? round_up(size_[a], kStripRows) : size_[a]);
      // An odd number of cache lines spreads the rows over the sets of the cache.
      if (a == x_) bytes = bytes < 512 ? round_up(bytes, kVectorBytes) : round_up(bytes, 64) | 64;
    }
    packed_bytes_ = bytes;
    planes_.swapped = job.x.swapped, planes_.shape[2] = 1;
    planes_.shape[3] = job.x.shape[y_], planes_.strides[3] = job.x.strides[y_];
    planes_.shape[4] = job.x.shape[x_], planes_.strides[4] = job.x.strides[x_];
    planes_.dtype = item_ == 1 ? DType::u8 : item_ == 2 ? DType::u16 : item_ == 4 ? DType::u32 : DType::u64;
    visit_word(job.x, [&](auto word) {
      pack_ = method.pack ? method.pack : pack_plainly<decltype(word)>, write_ = write_words<decltype(word)>;
    });
  }

  Status run() const {
    const Scratch table((job_.tap_count + 1) * sizeof(Index));
    if (!table.data) return Status::no_memory;
    Index* offsets = reinterpret_cast<Index*>(table.data);
    const std::int32_t* place = job_.taps;
    for (Index tap = 0; tap < job_.tap_count; ++tap) {
      Index offset = 0;
      for (int a = 0; a <= x_; ++a) offset += *place++ * steps_[a];
      offsets[tap] = offset;
    }
    Arena sizes;
    carve(sizes);
    return parallel_for(tasks_, job_.threads, sizes.used(), [&](Index task, Worker& worker) {
      Arena arena(worker.scratch);
      filter_block(task, carve(arena), offsets);
    });
  }

 private:
  struct Buffers {
    char *packed, *work, *staged;
  };

  void locate(Index task, Index* first) const {
    for (int a = x_; a >= 0; task /= counts_[a--]) first[a] = task % counts_[a] * size_[a];
  }

  // Whole vectors are read and written past the end of a row.
  Buffers carve(Arena& arena) const {
    return {arena.take<char>(packed_bytes_ + 2 * kVectorBytes),
            arena.take<char>(max(steps_[y_], job_.network_vectors * kVectorBytes) + 2 * kVectorBytes),
            arena.take<char>(size_[y_] * steps_[y_])};
  }

  // Returns whether the block holds a NaN.
  bool pack_block(const Index* first, const Index* outputs, Buffers buffers, const Index* offsets) const {
    char* const packed = buffers.packed;
    Index extents[kMaxRank];
    for (int a = 0; a <= x_; ++a) extents[a] = reach(job_.windows[a], outputs[a]);
    const auto samples = [&](int a) {
      return Samples{input_position(job_.windows[a], first[a]), 1, extents[a]};
    };
    const Index pitch = steps_[y_];
    bool has_nan = false;
    char* target = packed;
    Array plane = planes_;
    for_each_index(extents, y_, [&](const Index* index) {
      plane.data = job_.x.data;
      target = packed;
      for (int a = 0; a < y_; ++a) {
        const Index position = fold(samples(a).start + index[a], job_.x.shape[a], job_.boundary);
        plane.data = plane.data && position >= 0 ? plane.data + position * job_.x.strides[a] : nullptr;
        target += index[a] * steps_[a];
      }
      has_nan |= pack_(job_, plane, samples(y_), samples(x_), target, pitch, buffers.work);
    });
    if (method_.prepare_block)
      method_.prepare_block(job_, packed, target - packed + extents[y_] * pitch, offsets, has_nan);
    return has_nan;
  }

  void filter_block(Index task, Buffers buffers, const Index* offsets) const {
    const Array& out = job_.out;
    Index first[kMaxRank], outputs[kMaxRank], next[kMaxRank];
    locate(task, first), locate(task + 1, next);
    for (int a = 0; a <= x_; ++a) {
      outputs[a] = min(size_[a], out.shape[a] - first[a]);
      // The rows before these are in the cache already.
      if (a < x_)
        next[a] += job_.windows[a].kernel - 1 - job_.windows[a].before + (a == y_) * (job_.packed_rows - 1);
    }
    if (!filter_in_place(first, outputs, next, buffers, offsets))
      filter_packed(first, outputs, next, buffers, offsets);
  }

  // Packs only the frame of a block whose windows reach past the array. Returns false if it does not suit.
  bool filter_in_place(Index* first, Index* outputs, const Index* next, Buffers buffers,
                       const Index* offsets) const {
    const Array &x = job_.x, &out = job_.out;
    if (!method_.takes_any_pitch || x.swapped || x.strides[x_] != item_ || out.strides[x_] != item_)
      return false;
    const char* in = x.data;
    char* target = out.data;
    Inside inner[kMaxRank];
    for (int a = 0; a <= x_; ++a) {
      const Window& window = job_.windows[a];
      const Index unit = a == x_ ? kVectorBytes / item_ : 1, after = window.kernel - 1 - window.before;
      inner[a] = {max(first[a], round_up(window.before, unit)),
                  min(first[a] + outputs[a], x.shape[a] - round_up(after, unit))};
      if (a < y_ ? window.kernel > 1 || outputs[a] > 1 || inner[a].count() < 1 : inner[a].count() < 8 * unit)
        return false;
      in += (inner[a].first - window.before) * x.strides[a], target += inner[a].first * out.strides[a];
    }
    const Index pitch = x.strides[y_];
    method_.filter_plane(
        job_, {in, pitch, target, out.strides[y_], inner[y_].count(), inner[x_].count() * item_, offsets,
               buffers.work, false, in + reach(job_.windows[y_], job_.tile_rows + 1) * pitch - pitch, pitch});
    for (int a = y_; a <= x_; ++a) {
      const Inside sides[] = {{first[a], inner[a].first}, {inner[a].last, first[a] + outputs[a]}};
      for (const Inside side : sides) {
        first[a] = side.first, outputs[a] = side.count();
        if (outputs[a] > 0) filter_packed(first, outputs, next, buffers, offsets);
      }
      first[a] = inner[a].first, outputs[a] = inner[a].count();
    }
    return true;
  }

  void filter_packed(const Index* first, const Index* outputs, const Index* next, Buffers buffers,
                     const Index* offsets) const {
    const Array& out = job_.out;
    const bool has_nan = pack_block(first, outputs, buffers, offsets);
    const Index pitch = steps_[y_], rows = outputs[y_], width = outputs[x_] * item_;
    const bool direct = out.strides[x_] == item_ && width >= kVectorBytes;
    for_each_index(outputs, y_, [&](const Index* index) {
      const char *in = buffers.packed, *upcoming = job_.x.data;
      char* target = out.data;
      for (int a = 0; a <= x_; ++a) {
        in += index[a] * steps_[a], target += (first[a] + index[a]) * out.strides[a];
        upcoming += (next[a] + index[a]) * job_.x.strides[a];
      }
      method_.filter_plane(job_, {in, pitch, direct ? target : buffers.staged,
                                  direct ? out.strides[y_] : pitch, rows, max<Index>(width, kVectorBytes),
                                  offsets, buffers.work, has_nan, upcoming, job_.x.strides[y_]});
      for (Index y = 0; y < rows && !direct; ++y)
        write_(buffers.staged + y * pitch, outputs[x_], target + y * out.strides[y_], out.strides[x_]);
    });
  }

  const OrderFilter& job_;
  const BlockMethod method_;
  const int y_, x_;  // the last two axes
  const Index item_;
  Index size_[kMaxRank], counts_[kMaxRank], steps_[kMaxRank], tasks_ = 1, packed_bytes_;
  Array planes_{};
  PackPlane pack_ = nullptr;
  decltype(&write_words<std::uint8_t>) write_ = nullptr;
};

}  // namespace
}  // namespace fastconv
