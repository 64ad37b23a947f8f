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
        Index groups, channels_per_task
        Array dy, weight, dx
        int threads

    Status c_input_gradient "fastconv::input_gradient" (Isa isa, const InputGradient& job)
    Status c_filter_gradient "fastconv::filter_gradient" (Isa isa, const FilterGradient& job)


cdef int unpack_axis(object given, Axis* axis) except -1:
    axis.kernel, axis.stride, axis.dilation, axis.before = given
    return 0


def input_gradient(dy, weight, dx, axes, Index groups, Index channels_per_task, int threads):
    cdef InputGradient job
    cdef Status status
    unpack_axis(axes[0], &job.vertical)
    unpack_axis(axes[1], &job.horizontal)
    job.groups, job.channels_per_task, job.threads = groups, channels_per_task, threads
    view(dy, &job.dy)
    view(weight, &job.weight)
    view(dx, &job.dx, True)
    with nogil:
        status = c_input_gradient(active_isa, job)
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
