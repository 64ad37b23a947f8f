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
        Index tile_rows, pixel

    cdef struct SpectralRows:
        RowProblem problem
        Index radices[3][5]
        Index step[3]
        bint folded, keep_spectra, share_tiles
        char* tables
        Index* table_bytes

    Status correlate_rows_direct(Isa isa, const DirectRows& plan)
    Status prepare_rows_spectral(Isa isa, const SpectralRows& plan)
    Status correlate_rows_spectral(Isa isa, const SpectralRows& plan)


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

    cdef int prepare(self) except -1:
        return 0

    cdef Status run(self, const RowProblem& problem) noexcept nogil:
        return Status.ok

    def __call__(self, x, weight, bias, out, int threads, fill=None):
        """Fill `out`, and return whether the weights are finite.

        A transform also returns False for weights near the ends of the float range, and then fills nothing.
        """
        return self.correlate(x, weight, bias, out, threads, fill)

    def without_bias(self, x, weight, out, int threads, fill):
        """The same, and quicker to call."""
        return self.correlate(x, weight, None, out, threads, fill)

    cdef correlate(self, x, weight, bias, out, int threads, fill):
        cdef RowProblem problem = self.problem
        cdef CppBool finite = True
        cdef Status status
        self.prepare()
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
        self.plan.summation, self.plan.pixel = <Summation>summation, problem.pixel
        self.plan.block, self.plan.runs, self.plan.tile_rows = block, runs, tile_rows

    cdef Status run(self, const RowProblem& problem) noexcept nogil:
        cdef DirectRows plan = self.plan
        plan.problem = problem
        return correlate_rows_direct(self.isa, plan)


cdef class SpectralRowKernel(RowKernel):
    cdef SpectralRows plan
    cdef bytearray tables
    cdef readonly tuple radices

    def __init__(self, problem, cycles, scratch_bytes, most_threads, radices, steps, bint folded,
                 bint keep_spectra, bint share_tiles):
        super().__init__(problem, cycles, scratch_bytes, most_threads)
        self.radices = tuple(radices)
        for a, factors in enumerate(radices):
            for i, radix in enumerate(factors):
                self.plan.radices[a][i] = radix
        self.plan.problem, self.plan.step, self.plan.folded = self.problem, steps, folded
        self.plan.keep_spectra, self.plan.share_tiles = keep_spectra, share_tiles

    cdef int prepare(self) except -1:
        """The tables wait for the first call, because many plans are only asked for their cost."""
        cdef Index size = 0
        cdef char* memory
        if self.tables is None:
            self.plan.table_bytes = &size
            check(prepare_rows_spectral(self.isa, self.plan))
            self.tables = bytearray(size + 64)
            memory = self.tables
            self.plan.tables = memory + (64 - <size_t>memory % 64)
            check(prepare_rows_spectral(self.isa, self.plan))
        return 0

    cdef Status run(self, const RowProblem& problem) noexcept nogil:
        cdef SpectralRows plan = self.plan
        plan.problem = problem
        return correlate_rows_spectral(self.isa, plan)
