// Direct sums with the lanes along the row. A task packs the input of one block of outputs, borders
// included, and sweeps each tile of filters over it.
#include "kernels/io/pack.hpp"
#include "kernels/rows/three_by_three.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"

namespace fastconv {
namespace {

constexpr int kOutAxis[4] = {0, 2, 3, 4};

// A pointwise layer need not know where rows end, and long lines are quicker.
void join_lines(Array& x, Array& out) {
  const auto follows = [](const Array& array, int a) {
    return array.shape[a] == 1 || array.strides[a] == array.shape[4] * array.strides[4];
  };
  for (int a = 3;
       a >= 2 && x.shape[4] == out.shape[4] && x.shape[a] == out.shape[a] && follows(x, a) && follows(out, a);
       --a) {
    x.shape[4] *= x.shape[a], out.shape[4] *= out.shape[a];
    x.shape[a] = out.shape[a] = 1;
  }
}

// A plan is made for the largest input of a size class. This is the same plan, cut to the input at hand.
DirectRows fitted(DirectRows plan, Index lanes) {
  if (plan.one_line) join_lines(plan.problem.x, plan.problem.out);
  const Index units[4] = {1, 1, plan.along_row ? 1 : plan.tile_rows, lanes};
  for (int a = 0; a < 4; ++a)
    plan.block[a] = even_part(plan.problem.out.shape[kOutAxis[a]], plan.block[a], units[a]);
  return plan;
}

template <class T>
class Direct {
 public:
  explicit Direct(const DirectRows& plan)
      : plan_(fitted(plan, L)),
        problem_(plan_.problem),
        out_(problem_.out),
        in_place_(reads_in_place()),
        layout_(plan_, L, in_place_),
        program_(plan_, layout_),
        staged_(!stores_in_place()) {
    for (int a = 0; a < 4; ++a) blocks_[a] = ceil_div(out_.shape[kOutAxis[a]], plan_.block[a]);
    for (int a = 0; a < 5; ++a) target_strides_[a] = out_.strides[a];
    const Array& x = problem_.x;
    streams_ = streams_from_memory(x, problem_.cached_bytes) && x.shape[1] == problem_.groups &&
               plan_.block[0] == 1 && (blocks_[3] == 1 || plan_.block[2] == 1);
    if (staged_) {
      target_strides_[4] = sizeof(T);
      target_strides_[3] = round_up(plan_.block[3], L) * sizeof(T);
      target_strides_[2] = target_strides_[3] * plan_.block[2];
      target_strides_[0] = target_strides_[2] * plan_.block[1];
      target_strides_[1] = target_strides_[0] * plan_.block[0];
    }
  }

  Status run() {
    Arena shared_size, own_size;
    program_.allocate(shared_size);
    const Scratch shared(shared_size.used());
    if (!shared.data) return Status::no_memory;
    Arena arena(shared.data);
    program_.allocate(arena);
    *problem_.finite_weights = program_.write(layout_);
    buffers(own_size);
    const Index tasks = problem_.groups * blocks_[0] * blocks_[1] * blocks_[2] * blocks_[3];
    return parallel_for(tasks, problem_.threads, own_size.used(),
                        [this](Index task, Worker& worker) { run_task(task, worker); });
  }

 private:
  static constexpr Index L = kLanes<T>;

  struct Block {
    Index group, start[4], size[4];
  };

  struct Buffers {
    T* packed;
    Slot* slots;
    char* staging;
    Sums<T>* unfinished;
  };

  // A block's last vector then overlaps the one before it, so it must have a whole one.
  bool reads_in_place() const {
    const Array& x = problem_.x;
    const Index last = (out_.shape[4] - 1) % max<Index>(plan_.block[3], 1) + 1;
    const bool aligned = (reinterpret_cast<std::uintptr_t>(x.data) | x.strides[0] | x.strides[1] |
                          x.strides[2] | x.strides[3]) %
                             sizeof(T) ==
                         0;
    return plan_.channels_at_once && holds<T>(x) && x.strides[4] == sizeof(T) && aligned && last >= L;
  }

  // Prefetching what is in L3 takes longer than it saves.
  bool is_far(const Array& array) const { return streams_from_memory(array, 10 * problem_.cached_bytes); }

  Index packed_size() const { return in_place_ ? 0 : problem_.weight.shape[1] * layout_.channel; }

  bool stores_in_place() const {
    const bool same_bits = std::is_integral_v<T> && out_.itemsize == sizeof(T) && out_.dtype < DType::f32;
    const bool narrows = plan_.summation != Summation::fastest && holds<float>(out_);
    return (same_bits || narrows || holds<T>(out_)) &&
           (out_.strides[4] == out_.itemsize || out_.shape[4] == 1);
  }

  Index slot_count(const Index* size) const {
    const Index across = size[3] / layout_.slot_width + ceil_div(size[3] % layout_.slot_width, L);
    return size[0] * size[1] * ceil_div(size[2], layout_.slot_height) * across;
  }

  Buffers buffers(Arena& arena) const {
    T* packed = arena.take<T>(packed_size() + L);
    const Index* block = plan_.block;
    const Index most_slots =
        block[0] * block[1] * ceil_div(block[2], layout_.slot_height) * ceil_div(block[3], L);
    // Shifted so that the first sample of each row is aligned, since packing stores those.
    const Index shift = -problem_.windows[2].before & (L - 1);
    return {packed ? packed + shift : nullptr, arena.take<Slot>(most_slots + kTileVectors),
            arena.take<char>(staged_ ? program_.filters * target_strides_[1] : 0),
            arena.take<Sums<T>>(plan_.channels_at_once ? ceil_div(most_slots, kTileVectors) : 0)};
  }

  Block locate(Index task) const {
    Block block;
    for (int a = 3; a >= 0; --a) {
      if (a == 0) block.group = task % problem_.groups, task /= problem_.groups;
      block.start[a] = task % blocks_[a] * plan_.block[a];
      block.size[a] = min(plan_.block[a], out_.shape[kOutAxis[a]] - block.start[a]);
      task /= blocks_[a];
    }
    return block;
  }

  void run_task(Index task, Worker& worker) const {
    Arena arena(worker.scratch);
    const Buffers own = buffers(arena);
    const Block block = locate(task);
    // This zeroes the borders, and keeps slow subnormal numbers out of the lanes past the edge.
    if (worker.holds < 0) fill_run(own.packed, packed_size(), T(0));
    Index clipped_axes = 0;
    for (int a = 0; a < 4; ++a) clipped_axes |= (block.size[a] < plan_.block[a]) << a;
    if (worker.holds != clipped_axes) list_slots(block.size, own.slots);
    worker.holds = clipped_axes;
    if (!in_place_) pack_block(block, own.packed);
    for (Index tile = 0; tile < program_.tiles; ++tile) filter(block, tile, own);
  }

  void list_slots(const Index* size, Slot* slot) const {
    for (Index n = 0; n < size[0]; ++n) {
      for (Index z = 0; z < size[1]; ++z) {
        for (Index y = 0; y < size[2]; y += layout_.slot_height) {
          const Index packed = n * layout_.image + z * layout_.plane + y * layout_.row;
          const Index target = n * target_strides_[0] + z * target_strides_[2] + y * target_strides_[3];
          for (Index x = 0; x < size[3];) {
            if (in_place_) x = min(x, size[3] - L);
            // What is left at the end of a row takes a slot for each vector.
            const Index rows = !plan_.along_row                    ? min(program_.rows, size[2] - y)
                               : x + layout_.slot_width <= size[3] ? program_.rows
                                                                   : 1;
            *slot++ = {packed + x, target + x * target_strides_[4], std::int32_t(min(L, size[3] - x)),
                       std::int32_t(rows * program_.filters)};
            x += plan_.along_row ? rows * L : L;
          }
        }
      }
    }
    for (int spare = 0; spare < kTileVectors; ++spare) *slot++ = {};
  }

  void pack_block(const Block& block, T* packed) const {
    // Blocks of whole rows all have their zeros in the same places.
    const Ready ready = blocks_[3] == 1 && !problem_.fill.data ? Ready::sides : Ready::none;
    const Index channels = problem_.weight.shape[1];
    for (Index c = 0; c < channels; ++c, packed += layout_.channel) {
      const Index channel = block.group * channels + c;
      const T fill = element_or_zero<T>(problem_.fill, min(channel, problem_.fill.shape[0] - 1));
      const Source<T> source(problem_.x, problem_.boundary, fill, plan_.pixel);
      const Index ahead = c + 2 < channels && is_far(problem_.x) ? 2 * problem_.x.strides[1] : 0;
      const auto copy = [&](Index z, Samples y, Samples x, Index planes, Index rows, Index columns) {
        const Box box(source, z, y, x);
        T* target = packed + planes * layout_.plane + rows * layout_.row + columns;
        for (Index n = 0; n < block.size[0]; ++n, target += layout_.image)
          pack_values(source, source.volume(block.start[0] + n, channel), box,
                      {target, layout_.row, 1, ready}, ahead);
      };
      for_each_rectangle(layout_.axes, block.start + 1, block.size + 1, copy);
    }
  }

  // Where blocks take a large array in its own order, the next one reads on from where this one ends.
  Stream following_input(const Block& block) const {
    const Array& x = problem_.x;
    if (!streams_) return {};
    const auto last = [&](int a) {
      const Samples run =
          layout_.axes[a].samples(layout_.axes[a].runs - 1, block.start[a + 1], block.size[a + 1]);
      return max<Index>(0, min(run.start + run.count * run.step, x.shape[a + 2]) - 1);
    };
    const Index bytes = block.size[1] * block.size[2] * block.size[3] * problem_.windows[1].stride *
                        problem_.windows[2].stride * x.itemsize;
    return {address_of(x, block.start[0], block.group, last(0), last(1), last(2)),
            ceil_div(bytes, 64 * ceil_div(slot_count(block.size), kTileVectors))};
  }

  // A long kernel that hangs far over the ends of a line would mostly multiply padding.
  Inside data_in(const Block& block) const {
    const PackedAxis& across = layout_.axes[2];
    const bool one_line =
        layout_.channel <= layout_.row + L && problem_.weight.shape[1] == 1 && across.runs == 1;
    const bool zeros =
        problem_.boundary == Boundary::constant && !problem_.fill.data && *problem_.finite_weights;
    if (!one_line || !zeros || across.window.kernel <= kChunk) return {};
    return inside(across.samples(0, block.start[3], block.size[3]), problem_.x.shape[4]);
  }

  const T* input_of(const Block& block) const {
    const Index *at = block.start, channel = block.group * problem_.weight.shape[1];
    return reinterpret_cast<const T*>(address_of(problem_.x, at[0], channel, at[1], at[2], at[3]));
  }

  // The processor prefetches only a few streams at once, and each channel is one.
  void sweep_by_channels(Sweep<T> sweep, Sums<T>* unfinished) const {
    for (Index left = problem_.weight.shape[1], count; left > 0; left -= count) {
      count = min(left, plan_.channels_at_once);
      const Segment segments[2] = {{Segment::columns(0, sweep.columns), std::int32_t(count)},
                                   {Segment::kEnd, 0}};
      sweep.segments = segments, sweep.unfinished = count < left ? unfinished : nullptr;
      run_sweep<T, true>(sweep);
      sweep.offsets += count, sweep.weights += count * kMaxColumns, sweep.earlier = unfinished;
    }
  }

  void filter(const Block& block, Index tile, const Buffers& own) const {
    const Index group_filters = out_.shape[1] / problem_.groups;
    const Index first = block.group * group_filters + tile * program_.filters;
    const Index count = min(program_.filters, group_filters - tile * program_.filters);
    char* corner = address_of(out_, block.start[0], first, block.start[1], block.start[2], block.start[3]);
    Sums<T> spare[2];
    Sweep<T> sweep = {program_,
                      program_.segments(tile),
                      program_.offsets,
                      program_.weights(block.group, tile),
                      in_place_ ? input_of(block) : own.packed,
                      own.slots,
                      slot_count(block.size),
                      spare,
                      problem_.activation,
                      problem_.activation_parameter};
    for (Index row = 0; row < program_.rows; ++row) {
      for (Index f = 0; f < count; ++f, ++sweep.columns) {
        sweep.targets[sweep.columns] = (staged_ ? own.staging : corner) + f * target_strides_[1] +
                                       row * (plan_.along_row ? L * target_strides_[4] : target_strides_[3]);
        sweep.bias[sweep.columns] = element_or_zero<T>(problem_.bias, first + f);
      }
    }
    sweep.narrows = !staged_ && out_.itemsize < Index(sizeof(T));
    sweep.data = data_in(block);
    sweep.target_ahead = !staged_ && is_far(out_) ? 2048 : 0;
    if (tile == 0) sweep.next_input = following_input(block);
    constexpr bool kAlwaysFused = !std::is_same_v<T, double>;
    if (plan_.channels_at_once) {
      sweep_by_channels(sweep, own.unfinished);
    } else {
      plan_.summation == Summation::fastest ? sweep_block<true>(sweep, layout_.row)
                                            : sweep_block<kAlwaysFused>(sweep, layout_.row);
    }
    if (staged_) unstage(block.size, count, own.staging, corner);
  }

  void unstage(const Index* size, Index filters, const char* staging, char* corner) const {
    const RunWriter<T> write = run_writer<T>(out_);
    const auto offset = [](const Index* strides, Index n, Index f, Index z, Index y) {
      return n * strides[0] + f * strides[1] + z * strides[2] + y * strides[3];
    };
    for (Index n = 0; n < size[0]; ++n) {
      for (Index z = 0; z < size[1]; ++z) {
        for (Index y = 0; y < size[2]; ++y) {
          for (Index f = 0; f < filters; ++f) {
            write(reinterpret_cast<const T*>(staging + offset(target_strides_, n, f, z, y)), size[3],
                  corner + offset(out_.strides, n, f, z, y), out_.strides[4]);
          }
        }
      }
    }
  }

  const DirectRows plan_;
  const RowProblem& problem_;
  const Array& out_;
  const bool in_place_;
  const PackedLayout layout_;
  Program<T> program_;
  const bool staged_;  // whether sums pass through a buffer, to be cast or scattered
  bool streams_;
  Index blocks_[4], target_strides_[5];
};

}  // namespace

Status FC_ISA::correlate_rows_direct(const DirectRows& plan) {
  switch (plan.problem.arithmetic) {
    case DType::f32:
      return Direct<float>(plan).run();
    case DType::f64:
      return Direct<double>(plan).run();
    case DType::u32:
      return Direct<std::uint32_t>(plan).run();
    default:
      return Direct<std::uint64_t>(plan).run();
  }
}

}  // namespace fastconv
