# Chains of passes along single axes. fastconv/ndimage/_separable.py describes them.

cdef extern from "kernels/filter/separable.hpp" namespace "fastconv" nogil:
    cpdef enum class LineForm:
        in_order, symmetric, antisymmetric, mean

    cpdef enum class Merge:
        store, add, square, add_square, add_square_and_root

    cdef struct LinePass:
        int axis
        Index size, before
        Boundary boundary
        LineForm form
        const double* weights

    cdef struct SeparableFilter:
        Array x, out
        LinePass passes[8]
        int pass_count
        double fill
        DType arithmetic
        Merge merge
        Index l1_bytes, l2_bytes
        double cycles_worth_a_thread, longest_task_cycles
        int threads

    Status filter_separable(Isa isa, const SeparableFilter& filter)

cdef extern from "kernels/filter/fused.hpp" namespace "fastconv" nogil:
    bint can_fuse(const SeparableFilter& filter)
    Status filter_fused(Isa isa, const SeparableFilter& filter)


VIEW_RANK = kMaxRank


cdef class SeparableKernel:
    """Passes along distinct axes, for arrays of any shape. Their weights are contiguous float64."""

    cdef SeparableFilter filter
    cdef Isa isa
    cdef tuple passes  # keeps the weights alive

    def __init__(self, machine, tuple passes, *, DType arithmetic, Merge merge):
        cdef Array weights
        cdef LinePass* line
        if not 0 < len(passes) <= kMaxRank:
            raise ValueError(f"a chain cannot have {len(passes)} passes")
        self.isa, self.passes, self.filter.pass_count = machine.isa, passes, len(passes)
        for index in range(self.filter.pass_count):
            given, line = passes[index], &self.filter.passes[index]
            view(given.weights, &weights)
            line.axis, line.size, line.before = given.axis, given.size, given.before
            line.boundary, line.form, line.weights = given.boundary_code, given.form, <double*>weights.data
        self.filter.arithmetic, self.filter.merge = arithmetic, merge
        self.filter.l1_bytes, self.filter.l2_bytes = machine.l1_bytes, machine.l2_bytes
        self.filter.cycles_worth_a_thread = machine.cycles_worth_a_thread
        self.filter.longest_task_cycles = machine.longest_task_cycles

    def run(self, x, out, double fill, int threads, bint fused=False):
        """If `fused`, the passes are as can_fuse says, and it returns whether the arrays let them run."""
        cdef SeparableFilter filter = self.filter
        cdef Status status
        view(x, &filter.x)
        view(out, &filter.out, True)
        filter.fill, filter.threads = fill, threads
        if fused and not can_fuse(filter):
            return False
        with nogil:
            status = filter_fused(self.isa, filter) if fused else filter_separable(self.isa, filter)
        check(status)
        return True
