# What every kernel's binding shares: array views, the instruction set, threads and errors.

import os
import threading

from cpython.buffer cimport PyBUF_RECORDS, PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t
from libc.string cimport memset, strchr, strlen


cdef extern from "Python.h":
    int PY_LITTLE_ENDIAN
    int check_signals "PyErr_CheckSignals" ()
    unsigned long thread_ident "PyThread_get_thread_ident" () nogil

cdef extern from "runtime/types.hpp" namespace "fastconv" nogil:
    ctypedef int64_t Index
    const int kMaxRank

    cdef enum class Status:
        ok, no_memory, interrupted

    cpdef enum class DType:
        b8, i8, u8, i16, u16, i32, u32, i64, u64, f32, f64, f16

    cdef struct Array:
        char* data
        int rank
        DType dtype
        bint swapped
        Index itemsize
        Index shape[8]
        Index strides[8]

cdef extern from "runtime/cpu.hpp" namespace "fastconv" nogil:
    cpdef enum class Isa:
        baseline, avx2, avx512

    Isa c_supported_isa "fastconv::supported_isa" ()

cdef extern from "runtime/parallel.hpp" nogil:
    ctypedef bint (*InterruptCheck)() noexcept nogil
    void set_interrupt_check "fastconv::set_interrupt_check" (InterruptCheck check)
    int fastconv_get_num_threads()
    void fastconv_set_num_threads(int threads)

    cdef struct Worker "fastconv::Worker":
        pass

    ctypedef void (*TaskFunction)(const void* context, Index task, Worker& worker) noexcept nogil
    Status run_tasks "fastconv::run_tasks" (Index tasks, int threads, Index scratch_bytes,
                                            TaskFunction function, const void* context)

cdef extern from "runtime/system.hpp" nogil:
    void add_thread_core "fastconv::os::add_thread_core" (int core)


cdef extern from *:
    """extern "C" unsigned long fastconv_source_checksum;  // written by setup.py"""
    unsigned long fastconv_source_checksum


SOURCE_CHECKSUM = fastconv_source_checksum


cdef int view(object array, Array* target, bint writable=False) except -1:
    """Describe a NumPy array, or None as a null view. The caller keeps the array alive."""
    cdef Py_buffer buffer
    cdef int axis, width
    cdef char order, kind
    memset(target, 0, sizeof(Array))
    if array is None:
        return 0
    PyObject_GetBuffer(array, &buffer, PyBUF_RECORDS if writable else PyBUF_RECORDS_RO)
    try:
        order, kind = buffer.format[0], buffer.format[strlen(buffer.format) - 1]
        if kind == b"g" and buffer.itemsize == 8:  # long double, on Windows and Apple silicon
            kind = b"d"
        if buffer.ndim > kMaxRank or strchr(buffer.format, b"Z") or not strchr(b"?bBhHiIlLqQefd", kind):
            raise TypeError(f"the kernels cannot read a {buffer.ndim}-D array of {array.dtype}")
        if kind == b"?":
            target.dtype = DType.b8
        elif kind == b"f" or kind == b"d" or kind == b"e":
            target.dtype = DType.f32 if kind == b"f" else DType.f64 if kind == b"d" else DType.f16
        else:
            width = (buffer.itemsize > 1) + (buffer.itemsize > 2) + (buffer.itemsize > 4)
            target.dtype = <DType>(<int>DType.i8 + 2 * width + (kind < b"a"))
        target.swapped = order == (b">" if PY_LITTLE_ENDIAN else b"<")[0]
        target.data, target.rank, target.itemsize = <char*>buffer.buf, buffer.ndim, buffer.itemsize
        for axis in range(buffer.ndim):
            target.shape[axis], target.strides[axis] = buffer.shape[axis], buffer.strides[axis]
    finally:
        PyBuffer_Release(&buffer)
    return 0


cdef int view_volumes(object array, Array* target, bint channels_last=False, int spatial=0,
                      bint writable=False) except -1:
    """Describe an array as (image, channel, depth, height, width), without a call to NumPy.

    It has `spatial` spatial axes (by default, all but two). Axes that it lacks get length one: the
    image axis first, then the channel axis.
    """
    cdef Array given
    cdef int axis, position
    view(array, &given, writable)
    target[0] = given
    if array is None:
        return 0
    spatial = spatial or given.rank - 2
    if not 0 < spatial <= 3 or not spatial <= given.rank <= spatial + 2:
        raise ValueError(f"a {given.rank}-D array cannot have {spatial} spatial axes")
    target.rank = 5
    for axis in range(5):
        target.shape[axis], target.strides[axis] = 1, 0
    target.strides[4] = given.itemsize
    channels_last = channels_last and given.rank > spatial
    for axis in range(given.rank):
        position = axis + spatial + 2 - given.rank
        if channels_last and position > 0:
            position = 1 if position == spatial + 1 else position + 1
        if position > 1:
            position += 3 - spatial
        target.shape[position], target.strides[position] = given.shape[axis], given.strides[axis]
    return 0


cdef int threads_for(Array* volumes, double inputs_per_thread, int most) noexcept:
    cdef Index* shape = volumes.shape
    return <int>min(most, 1 + <double>shape[0] * shape[1] * shape[2] * shape[3] * shape[4] / inputs_per_thread)


cdef int check(Status status) except -1:
    if status == Status.no_memory:
        raise MemoryError("fastconv could not allocate its scratch memory")
    # After an interruption, the signal handler's exception is already set.
    return -1 if status == Status.interrupted else 0


cdef bint run_signal_handlers() noexcept with gil:
    return check_signals() != 0


cdef bint interrupted() noexcept nogil:
    # Python runs handlers on its main thread alone. A daemon thread that asked for the GIL while Python
    # exits would be ended on the spot, with the pool still working on its stack.
    return thread_ident() == main_thread and run_signal_handlers()


def _adopt_main_thread():
    global main_thread
    main_thread = thread_ident()


cdef unsigned long main_thread = threading.main_thread().ident
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_adopt_main_thread)
set_interrupt_check(interrupted)


cdef enum:
    HUGE_PAGE = 1 << 21


cdef void touch_huge_page(const void* memory, Index page, Worker& worker) noexcept nogil:
    (<char*>memory)[page * HUGE_PAGE] = 0


def touch_huge_pages(array, int threads):
    """Write a byte in each huge page of a new, contiguous array, each thread taking its own pages."""
    cdef Array memory
    cdef Status status
    cdef Index pages = array.nbytes // HUGE_PAGE
    view(array, &memory, True)
    with nogil:
        status = run_tasks(pages, threads, 0, touch_huge_page, memory.data)
    check(status)


def supported_isa():
    return c_supported_isa()


def get_num_threads():
    return fastconv_get_num_threads()


def set_num_threads(int threads):
    fastconv_set_num_threads(threads)


def set_helper_cores(cores):
    """Before the first call: where the pool's threads may run. With none, where their creator may."""
    for core in cores:
        add_thread_core(core)


cdef extern from "runtime/team.hpp" namespace "fastconv" nogil:
    ctypedef void (*Team)(void (*body)(void*) noexcept, void* data, unsigned threads, unsigned flags) noexcept
    Team c_borrow_team "fastconv::borrow_team" (Team team)


def borrow_team(size_t address):
    """Run this thread's calls through a GOMP_parallel, or with 0 on our own pool. Return the one before."""
    return <size_t>c_borrow_team(<Team>address)
