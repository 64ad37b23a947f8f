cdef extern from "kernels/gradient/interface.hpp" namespace "fastconv" nogil:
    cdef struct Panel:
        Index images, rows, columns

    cdef struct FilterGradientPlan:
        Axis vertical, horizontal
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
        Axis vertical, horizontal
        Index groups, task_size
        Array dy, weight, dx
        int threads

    Status input_gradient_by_images(Isa isa, const InputGradient& job)
    Status input_gradient_by_rows(Isa isa, const InputGradient& job)
    Status c_filter_gradient "fastconv::filter_gradient" (Isa isa, const FilterGradient& job)


cdef int unpack_axis(object given, Axis* axis) except -1:
    axis.kernel, axis.stride, axis.dilation, axis.before = given
    return 0


def input_gradient(dy, weight, dx, axes, Index groups, bint by_rows, Index task_size, int threads):
    cdef InputGradient job
    cdef Status status
    unpack_axis(axes[0], &job.vertical)
    unpack_axis(axes[1], &job.horizontal)
    job.groups, job.task_size, job.threads = groups, task_size, threads
    view(dy, &job.dy)
    view(weight, &job.weight)
    view(dx, &job.dx, True)
    with nogil:
        status = input_gradient_by_rows(active_isa, job) if by_rows else input_gradient_by_images(active_isa, job)
    check(status)


def filter_gradient(x, dy, sums, plan, Index first_slice, int threads):
    cdef FilterGradient job
    cdef FilterGradientPlan* p = &job.plan
    cdef Status status
    unpack_axis(plan.vertical, &p.vertical)
    unpack_axis(plan.horizontal, &p.horizontal)
    p.panel.images, p.panel.rows, p.panel.columns = plan.panel
    p.groups, p.lanes_hold_filters, p.panels_per_slice = plan.groups, plan.lanes_hold_filters, plan.panels_per_slice
    p.tile_columns, p.tiles_per_task, p.taps_per_task = plan.tile_columns, plan.tiles_per_task, plan.taps_per_task
    view_volumes(x, &job.x)
    view_volumes(dy, &job.dy)
    view(sums, &job.sums, True)
    job.first_slice, job.threads = first_slice, threads
    cdef Isa isa = <Isa><int>plan.isa
    with nogil:
        status = c_filter_gradient(isa, job)
    check(status)
