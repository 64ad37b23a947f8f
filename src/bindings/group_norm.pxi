cdef extern from "kernels/network/group_norm.hpp" namespace "fastconv" nogil:
    cdef struct GroupNorm:
        Array x, out, weight, bias
        Index groups
        double epsilon, activation_parameter
        Activation activation
        int threads

    Status c_group_norm "fastconv::group_norm" (Isa isa, const GroupNorm& job)


def group_norm(x, out, weight, bias, *, Isa isa, Index groups, double epsilon, int activation,
               double activation_parameter, int threads):
    cdef GroupNorm job
    cdef Status status
    view(x, &job.x)
    view(out, &job.out, True)
    view(weight, &job.weight)
    view(bias, &job.bias)
    job.groups, job.epsilon, job.threads = groups, epsilon, threads
    job.activation, job.activation_parameter = <Activation>activation, activation_parameter
    with nogil:
        status = c_group_norm(isa, job)
    check(status)
