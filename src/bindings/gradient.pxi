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

    cpdef enum class InputMethod:
        by_images, by_rows, by_phases, by_channels

    cdef struct InputGradient:
        Window vertical, horizontal
        Index groups, task_size, channel_parts
        Array dy, weight, dx, packed, bias
        Activation activation
        double activation_parameter
        bint channels_last
        int threads

    cdef struct SwappedFilters:
        Array weight, swapped
        Index groups
        int threads

    cdef struct MergedPhases:
        Array phases[4]
        Array out
        int threads

    cdef struct ChannelGradientPlan:
        Window vertical, horizontal
        bint channels_last
        Index band_rows, bands_per_slice, block_vectors

    cdef struct ChannelGradient:
        ChannelGradientPlan plan
        Array x, dy, dx, weight, bias, sums
        Index first_slice, slices
        int threads

    cpdef enum class UnpoolingMethod:
        blocks, strips, pixels, maps

    cdef struct UnpoolingPlan:
        DType type
        Window vertical, horizontal
        Index planes, channels, rows, columns, output_rows, output_columns
        Index band_planes, band_rows, bands_per_task, row_divisors, windows_per_step, ahead
        bint scatters

    cdef struct Unpooling:
        UnpoolingPlan plan
        const char* x
        const char* dy
        char* dx
        const char* divisors
        char* indices
        int threads

    cdef struct IndexedUnpooling:
        DType type
        Index planes, channels, pixels, outputs, task_planes
        bint compensated
        int threads
        const char* dy
        const char* indices
        char* dx
        int* strayed

    Status c_swap_channels "fastconv::swap_channels" (Isa isa, const SwappedFilters& job)
    Status c_merge_phases "fastconv::merge_phases" (Isa isa, const MergedPhases& job)
    Status unpool_blocks(Isa isa, const Unpooling& job)
    Status unpool_strips(Isa isa, const Unpooling& job)
    Status unpool_pixels(Isa isa, const Unpooling& job)
    Status unpool_maps(Isa isa, const Unpooling& job)
    Status c_unpool_indices "fastconv::unpool_indices" (Isa isa, const IndexedUnpooling& job)
    Status depthwise_gradients(Isa isa, const ChannelGradient& job)
    Status depthwise_gradients_3x3(Isa isa, const ChannelGradient& job)
    Status input_gradient_by_images(Isa isa, const InputGradient& job)
    Status input_gradient_by_channels(Isa isa, const InputGradient& job)
    Status input_gradient_by_rows(Isa isa, const InputGradient& job)
    Status input_gradient_by_phases(Isa isa, const InputGradient& job)
    Status c_filter_gradient "fastconv::filter_gradient" (Isa isa, const FilterGradient& job)


def input_gradient(dy, weight, dx, packed, bias, *, Isa isa, windows, Index groups, InputMethod method, bint channels_last,
                   Index task_size, Index channel_parts, int activation, double activation_parameter, int threads):
    cdef InputGradient job
    cdef Status status
    job.vertical, job.horizontal = window_of(windows[0]), window_of(windows[1])
    job.groups, job.task_size, job.channels_last, job.threads = groups, task_size, channels_last, threads
    view(dy, &job.dy)
    view(weight, &job.weight)
    view(dx, &job.dx, True)
    view(packed, &job.packed, True)
    view(bias, &job.bias)
    job.channel_parts, job.activation, job.activation_parameter = channel_parts, <Activation>activation, activation_parameter
    with nogil:
        if method == InputMethod.by_phases:
            status = input_gradient_by_phases(isa, job)
        elif method == InputMethod.by_channels:
            status = input_gradient_by_channels(isa, job)
        elif method == InputMethod.by_rows:
            status = input_gradient_by_rows(isa, job)
        else:
            status = input_gradient_by_images(isa, job)
    check(status)


def swap_channels(weight, swapped, *, Isa isa, Index groups, int threads):
    cdef SwappedFilters job
    cdef Status status
    view_volumes(weight, &job.weight)
    view(swapped, &job.swapped, True)
    job.groups, job.threads = groups, threads
    with nogil:
        status = c_swap_channels(isa, job)
    check(status)


def merge_phases(phases, out, *, Isa isa, int threads):
    cdef MergedPhases job
    cdef Status status
    for number in range(4):
        view(phases[number], &job.phases[number])
    view(out, &job.out, True)
    job.threads = threads
    with nogil:
        status = c_merge_phases(isa, job)
    check(status)


cdef class UnpoolingKernel:
    cdef Unpooling job
    cdef Isa isa
    cdef UnpoolingMethod method
    cdef object divisors  # keeps the array alive

    def __init__(self, Isa isa, UnpoolingMethod method, int threads, divisors, /, **plan):
        self.job.plan, self.isa, self.method, self.job.threads = plan, isa, method, threads
        self.divisors, self.job.divisors = divisors, first_element(divisors)

    def run(self, x, dy, dx, indices=None):
        cdef Unpooling job = self.job
        cdef Status status
        job.x, job.dy, job.dx, job.indices = first_element(x), first_element(dy), first_element(dx), first_element(indices)
        with nogil:
            if self.method == UnpoolingMethod.blocks:
                status = unpool_blocks(self.isa, job)
            elif self.method == UnpoolingMethod.maps:
                status = unpool_maps(self.isa, job)
            elif self.method == UnpoolingMethod.strips:
                status = unpool_strips(self.isa, job)
            else:
                status = unpool_pixels(self.isa, job)
        check(status)


def unpool_indices(dy, indices, dx, Isa isa, int dtype, Index planes, Index channels, Index pixels, Index outputs,
                   Index task_planes, bint compensated, int threads):
    """Returns whether every index lay in its map."""
    cdef IndexedUnpooling job
    cdef Status status
    cdef int strayed = 0
    job.type, job.planes, job.channels, job.pixels, job.outputs = <DType>dtype, planes, channels, pixels, outputs
    job.task_planes, job.compensated, job.threads, job.strayed = task_planes, compensated, threads, &strayed
    job.dy, job.indices, job.dx = first_element(dy), first_element(indices), first_element(dx)
    with nogil:
        status = c_unpool_indices(isa, job)
    check(status)
    return not strayed


cdef class ChannelGradientKernel:
    cdef ChannelGradientPlan plan
    cdef Isa isa
    cdef bint walks

    def __init__(self, Isa isa, bint walks, **plan):
        self.plan, self.isa, self.walks = plan, isa, walks

    def run(self, x, dy, dx, weight, bias, sums, Index first_slice, Index slices, int threads):
        cdef ChannelGradient job
        cdef Status status
        view_volumes(x, &job.x)
        view(bias, &job.bias)
        view_volumes(dy, &job.dy)
        view_volumes(dx, &job.dx, False, 0, True)
        view(weight, &job.weight)
        view(sums, &job.sums, True)
        job.plan, job.first_slice, job.slices, job.threads = self.plan, first_slice, slices, threads
        with nogil:
            status = depthwise_gradients_3x3(self.isa, job) if self.walks else depthwise_gradients(self.isa, job)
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
