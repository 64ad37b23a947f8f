# The terms that every family of kernels shares: windows, boundaries, activations and size classes.

cdef extern from "kernels/interface.hpp" namespace "fastconv" nogil:
    cdef enum class Boundary:
        pass

    cdef enum class Activation:
        pass

    cpdef enum class Reduction:
        none, sum, mean, max, min

    cdef struct Window:
        Index kernel, stride, dilation, before, after

    cdef struct ActivationTraits:
        const char* name
        bint monotone, homogeneous, differentiable, costly

    cdef struct ActivationQuery:
        Activation activation
        ActivationTraits* traits

    const char** kBoundaryNames
    Index c_fold "fastconv::fold" (Index i, Index size, Boundary boundary)
    Status describe_activation(Isa isa, const ActivationQuery& query)

cdef extern from * nogil:
    int leading_zeros "__builtin_clzll" (unsigned long long)


cdef Window window_of(object window) except *:
    return Window(kernel=window.kernel, stride=window.stride, dilation=window.dilation, before=window.before,
                  after=window.after)


cdef ActivationTraits traits_of(int code) noexcept:
    cdef ActivationTraits traits
    cdef ActivationQuery query
    traits.name = NULL
    query.activation, query.traits = <Activation>code, &traits
    describe_activation(Isa.baseline, query)
    return traits


def activations():
    """The traits of each activation, in the order of their codes."""
    table = []
    while traits_of(len(table)).name:
        table.append(traits_of(len(table)))
    return table


def boundaries():
    """The code of each boundary, by name."""
    codes = {}
    while kBoundaryNames[len(codes)]:
        name = kBoundaryNames[len(codes)].decode()
        codes[name] = len(codes)
    return codes


def fold(Index position, Index size, int boundary):
    """Where a position of an extended axis lies in the array, or -1 for the fill value."""
    return c_fold(position, size, <Boundary>boundary)


cdef inline Index round_up_to_class(Index n, int bits) noexcept nogil:
    cdef int dropped = 0 if n <= 4 or n > <Index>1 << 60 else max(63 - leading_zeros(n - 1) - bits, 0)
    return (((n - 1) >> dropped) + 1) << dropped if dropped else n


def round_up_shape(tuple shape, tuple least, int bits):
    """Round each length, counted from its least, up to one of 2**bits steps in an octave.

    A shape that is shorter than `least` anywhere, or has another rank, comes back as it is.
    """
    cdef Index length, floor
    cdef Py_ssize_t axis
    if len(shape) != len(least):
        return shape
    rounded = []
    for axis in range(len(shape)):
        length, floor = shape[axis], <Index>least[axis] - 1
        if length <= floor:
            return shape
        rounded.append(floor + round_up_to_class(length - floor, bits))
    return tuple(rounded)


cdef bint is_integers(object value) except -1:
    if type(value) is not tuple:
        return type(value) is int
    for item in <tuple>value:
        if type(item) is not int and not (type(item) is tuple and is_integers(item)):
            return False
    return True


def are_plain(tuple values):
    """Whether each is None, a string, one of Python's own numbers, or tuples of its integers."""
    for value in values:
        if not (value is None or type(value) is str or type(value) is float or type(value) is bool or is_integers(value)):
            return False
    return True
