# The kernels whose lanes run along the image row. fastconv/_conv/rows plans them.

cdef extern from "kernels/rows/interface.hpp" namespace "fastconv" nogil:
    ctypedef bint CppBool "bool"

    cdef struct RowProblem:
        Array x, out, weight, bias, fill
        Window windows[3]
        Index groups, cached_bytes
        Boundary boundary
        Activation activation
        double activation_parameter
        DType arithmetic
        int threads
        CppBool* finite_weights

    cpdef enum class Summation:
        fastest, nonzero_in_order, along_line

    cdef struct DirectRows:
        RowProblem problem
        Summation summation
        Index block[4]
        Index tile_rows, pixel, channels_at_once
        bint along_row, one_line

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
    cdef int spatial
    cdef double inputs_per_thread
    cdef bint channels_last

    def __init__(self, problem, *, double inputs_per_thread, Index cached_bytes):
        for a, window in enumerate(problem.volume_windows):
            self.problem.windows[a] = window_of(window)
        self.problem.groups, self.problem.cached_bytes = problem.groups, cached_bytes
        self.problem.boundary, self.problem.activation = problem.boundary_code, problem.activation_code
        self.problem.arithmetic, self.problem.activation_parameter = problem.arithmetic_code, problem.negative_slope
        self.isa, self.spatial, self.channels_last = problem.machine.isa, len(problem.windows), problem.channels_last
        self.inputs_per_thread = inputs_per_thread

    cdef int prepare(self) except -1:
        return 0

    cdef Status run(self, const RowProblem& problem) noexcept nogil:
        return Status.ok

    def correlate(self, x, weight, out, int threads, fill=None, bias=None, before=None, int axis=2):
        """Fill `out`, and return whether the weights are finite.

        Given the padding `before` it on an `axis` (2 is the row), a direct sum takes a kernel of any length.
        A transform fills nothing unless they are.
        """
        cdef RowProblem problem = self.problem
        cdef CppBool finite = True
        cdef Status status
        self.prepare()
        view_volumes(x, &problem.x, self.channels_last, self.spatial)
        view_volumes(weight, &problem.weight, False, self.spatial)
        view_volumes(out, &problem.out, self.channels_last, self.spatial, True)
        view(bias, &problem.bias)
        view(fill, &problem.fill)
        if problem.out.shape[0] == 0:
            return True
        if before is not None:
            problem.windows[axis].kernel, problem.windows[axis].before = problem.weight.shape[2 + axis], before
        problem.threads = threads_for(&problem.x, self.inputs_per_thread, threads)
        problem.finite_weights = &finite
        with nogil:
            status = self.run(problem)
        check(status)
        return finite


cdef class DirectRowKernel(RowKernel):
    cdef DirectRows plan

    def __init__(
        self, problem, *, Summation summation, block, Index tile_rows, bint along_row, bint one_line,
        Index channels_at_once, **common
    ):
        super().__init__(problem, **common)
        self.plan.summation, self.plan.pixel, self.plan.one_line = summation, problem.pixel, one_line
        self.plan.block, self.plan.tile_rows, self.plan.along_row = block, tile_rows, along_row
        self.plan.channels_at_once = channels_at_once

    cdef Status run(self, const RowProblem& problem) noexcept nogil:
        cdef DirectRows plan = self.plan
        plan.problem = problem
        return correlate_rows_direct(self.isa, plan)


cdef class SpectralRowKernel(RowKernel):
    cdef SpectralRows plan
    cdef bytearray tables

    def __init__(self, problem, *, radices, steps, bint folded, bint keep_spectra, bint share_tiles, **common):
        super().__init__(problem, **common)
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
