cdef extern from "kernels/gradient/interface.hpp" namespace "fastconv" nogil:
    cdef struct Panel:
        Index images, rows, columns

    cdef struct FilterGradientPlan:
        Window vertical, horizontal
        Index groups
        bint lanes_hold_filters
        Panel panel
        Index panels_per_slice, tile_columns, tiles_per_task, taps_per_task

    cdef struct FilterGradient:
        FilterGradientPlan plan
        Array x, dy, sums
        Index first_slice
        int threads

    cdef struct InputGradient:
        Window vertical, horizontal
        Index groups, task_size
        Array dy, weight, dx
        int threads

    Status input_gradient_by_images(Isa isa, const InputGradient& job)
    Status input_gradient_by_rows(Isa isa, const InputGradient& job)
    Status c_filter_gradient "fastconv::filter_gradient" (Isa isa, const FilterGradient& job)


def input_gradient(dy, weight, dx, *, Isa isa, windows, Index groups, bint by_rows, Index task_size, int threads):
    cdef InputGradient job
    cdef Status status
    job.vertical, job.horizontal = window_of(windows[0]), window_of(windows[1])
    job.groups, job.task_size, job.threads = groups, task_size, threads
    view(dy, &job.dy)
    view(weight, &job.weight)
    view(dx, &job.dx, True)
    with nogil:
        status = input_gradient_by_rows(isa, job) if by_rows else input_gradient_by_images(isa, job)
    check(status)


cdef class FilterGradientKernel:
    cdef FilterGradientPlan plan
    cdef Isa isa

    def __init__(self, Isa isa, **plan):
        self.plan, self.isa = plan, isa

    def run(self, x, dy, sums, Index first_slice, int threads):
        cdef FilterGradient job
        cdef Status status
        view_volumes(x, &job.x)
        view_volumes(dy, &job.dy)
        view(sums, &job.sums, True)
        job.plan, job.first_slice, job.threads = self.plan, first_slice, threads
        with nogil:
            status = c_filter_gradient(self.isa, job)
        check(status)
