# Stand-alone pooling.

from cpython.buffer cimport PyBUF_STRIDES
from libc.string cimport memcpy


cdef extern from "bindings/pool_axes.hpp" namespace "fastconv" nogil:
    cpdef enum class Divisor:
        constant, counted_positions, values_not_nan

    cpdef enum class DirectPass:
        none, across, one_vector, two_vectors, sliding, byte_pairs

    cpdef enum class Selection:
        largest, drawn, expected, largest_gradient, mean_gradient

    cdef struct PoolAxis:
        Index kernel, stride, dilation, size, outputs, input_step, tile

    cdef struct ReduceOperation:
        Reduction reduction
        DType input_type, accumulator_type, output_type
        bint swapped, skip_nan, filled
        Divisor divisor_kind
        double divisor
        unsigned char fill[8]

    cdef struct ReduceMethod:
        Index shared_rows, piece, windows_per_step, ahead_distance, ahead_rate, tiles_per_task
        Index tile_planes, tile_rows, tile_columns
        DirectPass direct

    cdef struct ReducePlan:
        Index rank
        PoolAxis axes[12]

    cdef struct SelectPlan:
        Selection selection
        DType type
        Index planes, planes_per_band, channels, ahead
        double divisor
        PoolAxis axes[3]

    cdef struct ReduceArguments:
        const ReducePlan* plan
        char* input
        char* output
        int threads

    cdef struct SelectArguments:
        const SelectPlan* plan
        char* input
        char* given
        char* output
        char* indices
        int threads

    cdef struct ElementSizes:
        Index input, accumulator, output

    void c_memory_order "fastconv::memory_order" (int rank, Py_ssize_t* shape, Py_ssize_t* strides, int* order)
    PoolAxis pool_axis(Window, Index size, Index outputs, bint counts_padding, Index input_step, Index output_step)
    bint pools(const PoolAxis&)
    void arrange(const PoolAxis* axes, int rank, ElementSizes, ReducePlan&)
    void set_operation(ReducePlan&, const ReduceOperation&)
    void set_method(ReducePlan&, const ReduceMethod&)
    Status reduce_windows(Isa, const ReduceArguments&)
    Status select_in_windows(Isa, const SelectArguments&)


cdef enum:
    MAX_RANK = 64  # NumPy's
    MOST_METHODS = 256


cdef struct Layout:
    char* data
    int rank
    Index bytes, itemsize
    Py_ssize_t shape[MAX_RANK]
    Py_ssize_t strides[MAX_RANK]


cdef int layout_of(object array, Layout* layout) except -1:
    cdef Py_buffer buffer
    cdef int axis
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    layout.data, layout.rank, layout.bytes, layout.itemsize = <char*>buffer.buf, buffer.ndim, buffer.len, buffer.itemsize
    for axis in range(buffer.ndim):
        layout.shape[axis], layout.strides[axis] = buffer.shape[axis], buffer.strides[axis]
    PyBuffer_Release(&buffer)
    return 0


cdef char* first_element(object array) except? NULL:
    cdef Layout layout
    if array is None:
        return NULL
    layout_of(array, &layout)
    return layout.data


def data_address(array):
    """Several times as quick as array.ctypes.data."""
    return <size_t>first_element(array)


def memory_order(array):
    """The array's axes, from the outermost in memory to the innermost."""
    cdef Layout layout
    cdef int order[MAX_RANK]
    layout_of(array, &layout)
    c_memory_order(layout.rank, layout.shape, layout.strides, order)
    return [order[axis] for axis in range(layout.rank)]


cdef struct AxisClass:
    Index size, outputs, kernel, stride, dilation, pools, input_step


cdef class ReduceKernel:
    """One reduction over windows, for arrays of any shape and strides.

    `choose_method` is given the kernel's axes, and returns the fields of a ReduceMethod. For an array under
    `cached_bytes` it sees only their size classes, and no steps but the last, so it is seldom asked. A window
    with a kernel of 0 is as long as its axis, and is then seen by its class too.
    """

    cdef ReduceOperation operation
    cdef Window windows[MAX_RANK]
    cdef bint counts_padding, follows_shape
    cdef Index accumulator_size, cached_bytes
    cdef Isa isa
    cdef object choose_method
    cdef dict methods

    def __init__(self, *, Isa isa, windows, bint counts_padding, Index accumulator_size, Index cached_bytes,
                 choose_method, **operation):
        self.operation, self.isa, self.counts_padding = operation, isa, counts_padding
        self.accumulator_size, self.cached_bytes = accumulator_size, cached_bytes
        self.choose_method, self.methods = choose_method, {}
        for axis, window in enumerate(windows):
            self.windows[axis] = window_of(window)
            self.follows_shape |= window.kernel == 0

    cdef int find_method(self, ReducePlan* plan, bint exact) except -1:
        cdef AxisClass axes[12]
        cdef ReduceMethod method
        cdef PoolAxis* axis
        cdef int a, bits
        for a in range(plan.rank):
            axis, bits = &plan.axes[a], 62 if exact or a == plan.rank - 1 else 0
            axes[a] = AxisClass(round_up_to_class(axis.size, bits), round_up_to_class(axis.outputs, bits),
                                axis.kernel, axis.stride, axis.dilation, pools(axis[0]), axis.input_step if bits else 0)
            if self.follows_shape:
                axes[a].kernel = round_up_to_class(axis.kernel, bits)
                axes[a].stride = round_up_to_class(axis.stride, bits)
        key = (<char*>axes)[:plan.rank * sizeof(AxisClass)]
        cdef bytes known = self.methods.get(key)
        if known is None:
            method = self.choose_method([axes[a] for a in range(plan.rank)])
            if len(self.methods) >= MOST_METHODS:
                self.methods.clear()
            self.methods[key] = (<char*>&method)[:sizeof(method)]
        else:
            memcpy(&method, <const char*>known, sizeof(method))
        set_method(plan[0], method)
        return 0

    def run(self, x, out, int threads):
        cdef Layout source, target
        cdef PoolAxis axes[MAX_RANK]
        cdef int order[MAX_RANK]
        cdef int a, place
        cdef Window window
        cdef ReducePlan plan
        cdef ReduceArguments arguments
        cdef Status status
        layout_of(x, &source)
        layout_of(out, &target)
        if target.bytes == 0:
            return
        c_memory_order(source.rank, source.shape, source.strides, order)
        for place in range(source.rank):
            a = order[place]
            window = self.windows[a]
            if window.kernel == 0:
                window.kernel = window.stride = source.shape[a]
            axes[place] = pool_axis(window, source.shape[a], target.shape[a], self.counts_padding,
                                    source.strides[a], target.strides[a])
        set_operation(plan, self.operation)
        arrange(axes, source.rank, ElementSizes(source.itemsize, self.accumulator_size, target.itemsize), plan)
        self.find_method(&plan, source.bytes >= self.cached_bytes)
        arguments.plan, arguments.input, arguments.output, arguments.threads = &plan, source.data, target.data, threads
        with nogil:
            status = reduce_windows(self.isa, arguments)
        check(status)


cdef class SelectKernel:
    """Singles out a place in each window of dense arrays of one shape."""

    cdef SelectPlan plan
    cdef Isa isa

    def __init__(self, *, Isa isa, Selection selection, DType dtype, windows, sizes, outputs, Index band, Index planes,
                 Index planes_per_band, Index channels, Index ahead, double divisor):
        cdef SelectPlan* plan = &self.plan
        self.isa, plan.selection, plan.type, plan.divisor = isa, selection, dtype, divisor
        plan.planes, plan.planes_per_band, plan.channels, plan.ahead = planes, planes_per_band, channels, ahead
        for a in range(3):
            plan.axes[a] = pool_axis(window_of(windows[a]), sizes[a], outputs[a], False, 0, 0)
            plan.axes[a].tile = min(band, plan.axes[a].outputs)

    def run(self, x, given, out, indices, int threads):
        cdef SelectArguments arguments
        cdef Status status
        arguments.plan, arguments.threads = &self.plan, threads
        arguments.input, arguments.given = first_element(x), first_element(given)
        arguments.output, arguments.indices = first_element(out), first_element(indices)
        with nogil:
            status = select_in_windows(self.isa, arguments)
        check(status)
