// Runs a chain of passes, one stage after another. separable_plan.hpp has the terms.
#include "kernels/filter/separable_block.hpp"
#include "runtime/parallel.hpp"

namespace fastconv {
namespace {

template <class T>
Status run_stage(const SeparableFilter& filter, const StageJob<T>& job) {
  Arena sizes;
  Block<T>{job, sizes};
  const int threads = int(min<double>(filter.threads, 1 + job.stage.cycles / filter.cycles_worth_a_thread));
  return parallel_for(job.stage.tasks(), threads, sizes.used(), [&](Index task, Worker& worker) {
    Arena arena(worker.scratch);
    Block<T> block(job, arena);
    if (worker.holds < 0) block.prepare(), worker.holds = 0;
    block.run(task);
  });
}

// Every stage but the last writes to `between`.
template <class T>
Status run_stages(const SeparableFilter& filter, const int* counts, const Array& between) {
  Status status = Status::ok;
  for (int first = 0; first < filter.pass_count && status == Status::ok; first += counts[first]) {
    const bool is_last = first + counts[first] == filter.pass_count;
    const Array &x = first ? between : filter.x, &out = is_last ? filter.out : between;
    const Stage<T> stage(filter, x, out, first, counts[first], x.data == out.data);
    status = run_stage<T>(filter, {filter, stage, x, out, is_last ? filter.merge : Merge::store});
  }
  return status;
}

template <class T>
Status run_filter(const SeparableFilter& filter) {
  int counts[kMaxRank];
  choose_stages<T>(filter, counts);
  if (filter.merge == Merge::store || counts[0] == filter.pass_count)
    return run_stages<T>(filter, counts, filter.out);
  Array between = filter.out;
  Index bytes = between.itemsize;
  for (int a = between.rank - 1; a >= 0; bytes *= between.shape[a--]) between.strides[a] = bytes;
  const Scratch memory(bytes);
  between.data = memory.data;
  return memory.data ? run_stages<T>(filter, counts, between) : Status::no_memory;
}

}  // namespace

namespace FC_ISA {
Status filter_separable(const SeparableFilter& filter) {
  return filter.arithmetic == DType::f32 ? run_filter<float>(filter) : run_filter<double>(filter);
}
}  // namespace FC_ISA
}  // namespace fastconv
