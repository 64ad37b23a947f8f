# The resampling filter whose lanes run along its taps.

cdef extern from "kernels/polyphase/interface.hpp" namespace "fastconv" nogil:
    cdef struct Polyphase:
        Array x, out, taps
        Index up, down, start
        Boundary boundary
        int threads

    Status c_filter_polyphase "fastconv::filter_polyphase" (Isa isa, const Polyphase& plan)


def filter_polyphase(x, taps, out, rate, *, int isa, int boundary, int threads):
    """`x` and `out` have three axes, of which time is the last."""
    cdef Polyphase plan
    cdef Status status
    view_volumes(x, &plan.x, False, 3)
    view_volumes(out, &plan.out, False, 3, True)
    view(taps, &plan.taps)
    plan.up, plan.down, plan.start = rate.up, rate.down, rate.start
    plan.boundary, plan.threads = <Boundary>boundary, threads
    with nogil:
        status = c_filter_polyphase(<Isa>isa, plan)
    check(status)
