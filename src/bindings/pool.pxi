# Stand-alone pooling. A plan describes its arrays in full, so only their addresses cross here.

from cpython.buffer cimport PyBUF_STRIDES


cdef extern from "kernels/pool/interface.hpp" namespace "fastconv" nogil:
    cdef struct ReducePlan:
        pass

    cdef struct SelectPlan:
        pass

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

    Status c_reduce_windows "fastconv::reduce_windows" (Isa, const ReduceArguments&)
    Status c_select_in_windows "fastconv::select_in_windows" (Isa, const SelectArguments&)


cdef char* first_element(object array) except? NULL:
    cdef Py_buffer buffer
    if array is None:
        return NULL
    PyObject_GetBuffer(array, &buffer, PyBUF_STRIDES)
    cdef char* data = <char*>buffer.buf
    PyBuffer_Release(&buffer)
    return data


def reduce_windows(plan, x, out, int threads):
    cdef ReduceArguments arguments
    cdef Status status
    arguments.plan = <const ReducePlan*>first_element(plan)
    arguments.input, arguments.output, arguments.threads = first_element(x), first_element(out), threads
    with nogil:
        status = c_reduce_windows(active_isa, arguments)
    check(status)


def select_in_windows(plan, x, given, out, indices, int threads):
    cdef SelectArguments arguments
    cdef Status status
    arguments.plan = <const SelectPlan*>first_element(plan)
    arguments.input, arguments.given = first_element(x), first_element(given)
    arguments.output, arguments.indices, arguments.threads = first_element(out), first_element(indices), threads
    with nogil:
        status = c_select_in_windows(active_isa, arguments)
    check(status)
