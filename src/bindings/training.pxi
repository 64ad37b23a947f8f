cdef extern from "kernels/training/interface.hpp" namespace "fastconv" nogil:
    cdef struct ActivationGradient:
        Array gradient, y
        Activation activation
        double gain, slope
        int threads

    cdef struct DescentStep:
        Array value, gradient, mean, square
        double rate, keep, momentum, mean_rate, square_momentum, epsilon

    Status c_activation_gradient "fastconv::activation_gradient" (Isa isa, const ActivationGradient& job)
    Status c_descend "fastconv::descend" (Isa isa, const DescentStep& step)


def activation_gradient(gradient, y, int activation, double gain, double slope, int threads):
    cdef ActivationGradient job
    cdef Status status
    view(gradient, &job.gradient, True)
    view(y, &job.y)
    job.activation, job.gain, job.slope, job.threads = <Activation>activation, gain, slope, threads
    with nogil:
        status = c_activation_gradient(active_isa, job)
    check(status)


def descend(value, gradient, mean, square, double rate, double keep, double momentum, double mean_rate,
            double square_momentum, double epsilon):
    cdef DescentStep step
    view(value, &step.value, True)
    view(gradient, &step.gradient)
    view(mean, &step.mean, True)
    view(square, &step.square, True)
    step.rate, step.keep, step.momentum, step.mean_rate = rate, keep, momentum, mean_rate
    step.square_momentum, step.epsilon = square_momentum, epsilon
    with nogil:
        c_descend(active_isa, step)
