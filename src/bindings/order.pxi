# Extremes and ranks. fastconv/_order plans them.

from libc.stdint cimport int32_t

cdef extern from "kernels/filter/order_interface.hpp" namespace "fastconv" nogil:
    cpdef enum class OrderMethod:
        minimum, maximum, network, median_3_rows_of_3, median_3_rows_of_9, median_5_rows_of_5, median_7_rows_of_7
        by_taps

    cpdef enum class ExtremeStep:
        in_block, in_line, result

    cpdef enum class NetworkStep:
        sort, merge, merge_low, merge_high, select

    const int kMostExtremeTaps, kStripRows, kMostPackedRows, kNetworkGroup

    cdef struct OrderFilter:
        Array x, out, fill
        Window windows[8]
        Index block[8]
        Boundary boundary
        Index pixel
        OrderMethod method
        const int32_t* steps
        const int32_t* taps
        Index tap_count, window_taps, rank, row_run, tile_rows, network_vectors, packed_rows
        int threads

    Status filter_by_order(Isa isa, const OrderFilter& job)


MOST_EXTREME_TAPS, NETWORK_GROUP = kMostExtremeTaps, kNetworkGroup
STRIP_ROWS, MOST_PACKED_ROWS = kStripRows, kMostPackedRows


cdef class OrderKernel:
    """A program and the blocks that it runs on. Calls share nothing that they change."""

    cdef OrderFilter job
    cdef Isa isa
    cdef bytes steps, taps
    cdef double outputs_per_thread

    def __init__(self, program, *, windows, block, int boundary, Index pixel, Isa isa, double outputs_per_thread):
        for a, window in enumerate(windows):
            self.job.windows[a], self.job.block[a] = window_of(window), block[a]
        self.steps, self.taps = program.steps.astype("i4").tobytes(), program.taps.astype("i4").tobytes()
        self.job.steps, self.job.taps = <const int32_t*><char*>self.steps, <const int32_t*><char*>self.taps
        self.job.method, self.job.tap_count = program.method, len(program.taps)
        self.job.window_taps, self.job.tile_rows = program.window_taps, program.tile_rows
        self.job.network_vectors, self.job.packed_rows = program.network_vectors, program.packed_rows
        self.job.boundary, self.job.pixel, self.job.row_run = <Boundary>boundary, pixel, program.row_run
        self.isa, self.outputs_per_thread = isa, outputs_per_thread

    def filter(self, x, out, fill, int threads):
        """Fill `out`, which is not empty."""
        cdef OrderFilter job = self.job
        cdef Status status
        view(x, &job.x)
        view(out, &job.out, True)
        view(fill, &job.fill)
        job.threads = <int>min(threads, 1 + <double>out.size / self.outputs_per_thread)
        with nogil:
            status = filter_by_order(self.isa, job)
        check(status)


cdef class TapKernel(OrderKernel):
    """Any rank of any footprint, with no program: one thread takes the whole array as one block."""

    def __init__(self, tuple shape, bytes flags, tuple before, Index rank, int boundary, Isa isa):
        cdef Index a, place, rest, places = 1, count = 0, axes = len(shape)
        for a in range(axes):
            self.job.windows[a] = Window(shape[a], 1, 1, before[a], 0)
            self.job.block[a] = 1 << 40
            places *= self.job.windows[a].kernel
        self.taps = bytes(4 * axes * places)
        cdef int32_t* taps = <int32_t*><char*>self.taps
        cdef const char* chosen = NULL
        if flags is not None:
            chosen = flags
        for place in range(places):
            if chosen == NULL or chosen[place]:
                rest = place
                for a in reversed(range(axes)):
                    taps[count * axes + a] = rest % self.job.windows[a].kernel
                    rest //= self.job.windows[a].kernel
                count += 1
        self.job.method, self.job.taps, self.job.rank = OrderMethod.by_taps, taps, rank
        self.job.tap_count = self.job.window_taps = count
        self.job.tile_rows = self.job.packed_rows = self.job.pixel = 1
        self.job.boundary, self.isa, self.outputs_per_thread = <Boundary>boundary, isa, 1e300
