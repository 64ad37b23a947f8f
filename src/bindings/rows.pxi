# The kernels whose lanes run along the image row. fastconv/_rows plans them.

cdef extern from "kernels/rows/interface.hpp" namespace "fastconv" nogil:
    ctypedef bint CppBool "bool"

    cdef struct RowProblem:
        Array x, out, weight, bias, fill
        Axis axes[3]
        Index groups
        Boundary boundary
        Activation activation
        DType arithmetic
        int threads
        CppBool* finite_weights

    cdef enum class Summation:
        pass

    cdef struct DirectRows:
        RowProblem problem
        Summation summation
        Index block[4]
        Index runs[3]
        Index tile_rows

    Status correlate_rows_direct(Isa isa, const DirectRows& plan)


cdef class RowKernel:
    """A problem and the instruction set that it was planned for. Calls share nothing that they change."""

    cdef RowProblem problem
    cdef Isa isa
    cdef int spatial, most_threads
    cdef bint channels_last
    cdef readonly double cycles
    cdef readonly Index scratch_bytes

    def __init__(self, problem, double cycles, Index scratch_bytes, int most_threads):
        for a, (kernel, stride, dilation, before) in enumerate(problem.axes):
            self.problem.axes[a] = Axis(kernel, stride, dilation, before)
        self.problem.groups = problem.groups
        self.problem.boundary = <Boundary><int>problem.boundary_code
        self.problem.activation = <Activation><int>problem.activation_code
        self.problem.arithmetic = <DType><int>problem.arithmetic_code
        self.isa, self.spatial, self.channels_last = active_isa, problem.spatial, problem.channels_last
        self.cycles, self.scratch_bytes, self.most_threads = cycles, scratch_bytes, most_threads

    cdef Status run(self, const RowProblem& problem) noexcept nogil:
        return Status.ok

    def __call__(self, x, weight, bias, out, int threads, fill=None):
        """Fill `out`, and return whether the weights are finite."""
        cdef RowProblem problem = self.problem
        cdef CppBool finite = True
        cdef Status status
        view_volumes(x, &problem.x, self.channels_last, self.spatial)
        view_volumes(weight, &problem.weight, False, self.spatial)
        view_volumes(out, &problem.out, self.channels_last, self.spatial, True)
        view(bias, &problem.bias)
        view(fill, &problem.fill)
        problem.threads, problem.finite_weights = min(threads, self.most_threads), &finite
        with nogil:
            status = self.run(problem)
        check(status)
        return finite


cdef class DirectRowKernel(RowKernel):
    cdef DirectRows plan

    def __init__(self, problem, cycles, scratch_bytes, most_threads, int summation, block, runs, tile_rows):
        super().__init__(problem, cycles, scratch_bytes, most_threads)
        self.plan.summation = <Summation>summation
        self.plan.block, self.plan.runs, self.plan.tile_rows = block, runs, tile_rows

    cdef Status run(self, const RowProblem& problem) noexcept nogil:
        cdef DirectRows plan = self.plan
        plan.problem = problem
        return correlate_rows_direct(self.isa, plan)
