cdef extern from "kernels/network/interface.hpp" namespace "fastconv" nogil:
    cdef struct ActivationGradient:
        Array gradient, y
        Activation activation
        double gain, slope
        int threads

    cdef struct DescentStep:
        Array value, gradient, mean, square
        double rate, keep, momentum, mean_rate, square_momentum, epsilon

    cdef struct AutoencoderPass:
        Array x, hidden, weight, bias, backward, slope, hidden_sums, visible_sums, encoder_gradient, decoder_gradient
        bint squashes
        double* squares

    cdef struct ChainLink:
        const void* weight
        const void* bias
        const Index* sites
        const Index* taps
        const Index* sources
        const Index* targets
        Index zeros, blocks, filters, site_count, tap_count, own_taps, pixel_count, window_size
        Activation activation
        bint largest
        double factor

    cdef struct CChain "fastconv::Chain":
        const ChainLink* links
        Index length, top, left, height, width, buffer_size
        Array x, scores
        int* finite

    Status c_autoencoder_pass "fastconv::autoencoder_pass" (Isa isa, const AutoencoderPass& job)
    Status run_chain(Isa isa, const CChain& chain)
    Status c_activation_gradient "fastconv::activation_gradient" (Isa isa, const ActivationGradient& job)
    Status c_descend "fastconv::descend" (Isa isa, const DescentStep& step)


def activation_gradient(gradient, y, *, Isa isa, int activation, double gain, double slope, int threads):
    cdef ActivationGradient job
    cdef Status status
    if not traits_of(activation).differentiable:
        raise ValueError("this activation's derivative does not follow from its output")
    view(gradient, &job.gradient, True)
    view(y, &job.y)
    job.activation, job.gain, job.slope, job.threads = <Activation>activation, gain, slope, threads
    with nogil:
        status = c_activation_gradient(isa, job)
    check(status)


def descend(value, gradient, mean, square, *, Isa isa, double rate, double keep, double momentum, double mean_rate,
            double square_momentum, double epsilon):
    cdef DescentStep step
    view(value, &step.value, True)
    view(gradient, &step.gradient)
    view(mean, &step.mean, True)
    view(square, &step.square, True)
    step.rate, step.keep, step.momentum, step.mean_rate = rate, keep, momentum, mean_rate
    step.square_momentum, step.epsilon = square_momentum, epsilon
    with nogil:
        c_descend(isa, step)


def autoencoder_pass(x, hidden, weight, bias, hidden_sums, *, Isa isa, backward=None, slope=None, bint squashes=False,
                     visible_sums=None, encoder_gradient=None, decoder_gradient=None):
    """Return the sum of the squared errors, if the pass decodes."""
    cdef AutoencoderPass job
    cdef Status status
    cdef double squares = 0
    view(x, &job.x)
    view(hidden, &job.hidden, True)
    view(weight, &job.weight)
    view(bias, &job.bias)
    view(backward, &job.backward)
    view(slope, &job.slope)
    view(hidden_sums, &job.hidden_sums, True)
    view(visible_sums, &job.visible_sums, True)
    view(encoder_gradient, &job.encoder_gradient, True)
    view(decoder_gradient, &job.decoder_gradient, True)
    job.squashes, job.squares = squashes, &squares
    with nogil:
        status = c_autoencoder_pass(isa, job)
    check(status)
    return squares


cdef void* address(object array) except NULL:
    cdef Array described
    view(array, &described)
    return described.data


cdef class ChainKernel:
    """A small network, as tables of offsets. It keeps the instruction set that it was planned for."""

    cdef CChain chain
    cdef Isa isa
    cdef bytearray storage
    cdef list tables  # keeps the arrays alive

    def __init__(self, list links, *, Isa isa, Index top, Index left, Index height, Index width, Index buffer_size):
        self.tables, self.storage, self.isa = links, bytearray(len(links) * sizeof(ChainLink)), isa
        cdef ChainLink* link = <ChainLink*>address(self.storage)
        self.chain.links, self.chain.length, self.chain.buffer_size = link, len(links), buffer_size
        self.chain.top, self.chain.left, self.chain.height, self.chain.width = top, left, height, width
        for given in links:
            link.weight, link.bias = address(given["weight"]), address(given["bias"])
            link.blocks, link.filters, link.zeros = given["blocks"], given["filters"], given["zeros"]
            link.sites, link.site_count = <Index*>address(given["sites"]), len(given["sites"])
            link.taps, link.tap_count = <Index*>address(given["taps"]), len(given["taps"])
            link.own_taps = given["own_taps"]
            link.sources, link.targets = <Index*>address(given["sources"]), <Index*>address(given["targets"])
            link.pixel_count, link.window_size = given["sources"].shape
            link.activation = <Activation><int>given["activation"]
            link.largest, link.factor = given["largest"], given["factor"]
            link += 1

    def run(self, x, scores):
        """Fill `scores`, and return whether they are all finite."""
        cdef CChain chain = self.chain
        cdef Status status
        cdef int finite = 0
        view_volumes(x, &chain.x)
        view(scores, &chain.scores, True)
        chain.finite = &finite
        with nogil:
            status = run_chain(self.isa, chain)
        check(status)
        return finite != 0
