# Filters of tiny arrays. Python's checks would take longer than all of SciPy's call, so this one binding takes
# the user's own arguments. It accepts only the plainest, and leaves the rest and every error to Python.

import numpy

cdef extern from "kernels/filter/tiny.hpp" namespace "fastconv" nogil:
    const Index kMostTiny, kMostTinyTaps

    cpdef enum class TinyOperation:
        correlate, convolve, mean, minimum, maximum

    cdef struct TinyFilter:
        TinyOperation operation
        Array x, out, weights
        int first_axis, last_axis
        LinePass passes[8]
        double fill
        CppBool* done

    Status c_filter_tiny "fastconv::filter_tiny" (Isa isa, const TinyFilter& filter)


EACH_AXIS = object()

cdef object ndarray = numpy.ndarray, empty = numpy.empty, any_dtype = numpy.dtype
cdef dict boundary_codes = boundaries()
cdef dict plain_types = {numpy.dtype(code): None for code in "bBhHiIlLqQfd"}
cdef dict output_types = {**{each.type: each for each in plain_types}, **{each: each for each in plain_types}}


cdef bint is_tiny(object array, Index most) except -1:
    return type(array) is ndarray and 0 < <Index>array.size <= most and array.dtype in plain_types


cdef bint is_small_integer(object value) except -1:
    return type(value) is int and -kMostTinyTaps <= value <= kMostTinyTaps


cdef object along_axis(object value, int axis, int rank):
    """From one value for all the axes, or a sequence. The rank is zero where no sequence is allowed."""
    return value[axis] if (type(value) is tuple or type(value) is list) and len(value) == rank > 0 else value


cdef bint set_tiny_pass(LinePass* line, object size, object mode, object origin, bint mirrored) except -1:
    if not (is_small_integer(size) and is_small_integer(origin) and type(mode) is str and mode in boundary_codes):
        return False
    line.size, line.boundary = size, <Boundary><int>boundary_codes[mode]
    line.before = (line.size - 1) // 2 - <Index>origin if mirrored else line.size // 2 + <Index>origin
    return line.size > 1 and 0 <= line.before < line.size


def filter_tiny(int operation, machine, x, window, axis, output, mode, cval, origin, workers, Index most):
    """The result, or None. `window` is the weights or a size, and an `axis` of EACH_AXIS is each in turn.

    `x` may have the `most` elements with up to 16 weights, and fewer with more.
    """
    cdef TinyFilter job
    cdef CppBool done = False
    cdef int a, listed = 0
    cdef bint is_extreme = operation >= <int>TinyOperation.minimum
    if not (is_tiny(x, min(most, kMostTiny)) and 0 < <int>x.ndim <= kMaxRank):
        return None
    if not (workers is None or (is_small_integer(workers) and workers > 0)):
        return None
    if not (type(cval) is float or is_small_integer(cval)) or (is_extreme and cval):
        return None
    job.operation, job.fill = <TinyOperation>operation, cval
    if operation >= <int>TinyOperation.mean:
        view(None, &job.weights)
    elif is_tiny(window, 16 * most // <Index>x.size) and window.ndim == 1:
        view(window, &job.weights)
        window = job.weights.shape[0]
    else:
        return None
    view(x, &job.x)
    if axis is EACH_AXIS:
        job.first_axis, job.last_axis, listed = 0, job.x.rank - 1, job.x.rank
    elif is_small_integer(axis) and -job.x.rank <= <int>axis < job.x.rank:
        job.first_axis = job.last_axis = (<int>axis + job.x.rank) % job.x.rank
    else:
        return None
    for a in range(job.first_axis, job.last_axis + 1):
        if not set_tiny_pass(&job.passes[a], along_axis(window, a, listed), along_axis(mode, a, listed),
                             along_axis(origin, a, listed), job.operation == TinyOperation.convolve):
            return None
    if output is None:
        output = empty(x.shape, x.dtype)
    elif (type(output) is type or isinstance(output, any_dtype)) and output in output_types:
        output = empty(x.shape, output)
    elif not (type(output) is ndarray and output.dtype in plain_types):
        return None
    try:
        view(output, &job.out, True)
    except (TypeError, ValueError, BufferError):  # too many axes, or read-only
        return None
    if job.out.rank != job.x.rank or (is_extreme and job.out.dtype != job.x.dtype):
        return None
    for a in range(job.x.rank):
        if job.out.shape[a] != job.x.shape[a]:
            return None
    job.done = &done
    c_filter_tiny(machine.isa, job)
    return output if done else None
