# The fused layer.

cdef extern from "kernels/layer/interface.hpp" namespace "fastconv" nogil:
    cpdef enum class Algorithm:
        direct, fft, winograd

    cpdef enum class Lanes:
        filters, groups, images, channels, mixed, outputs

    cpdef enum class SweepTile:
        rows, sharing_rows, folded_row, pixel

    cdef enum class LayerStep:
        measure, prepare, run, prepare_and_run

    cdef struct Regions:
        Index size, stride, extra, pieces, span, extent
        bint grid

    cdef struct LayerPlan:
        Window windows[3]
        Regions regions[3]
        Index groups, channels, filters
        DType dtype
        Algorithm algorithm
        Lanes lanes
        SweepTile sweep_tile
        Boundary boundary
        Activation activation
        double activation_parameter
        Reduction reduction
        bint split, compensated, in_place, joined_taps, mixed_tail, prefetch
        bint fused_product, keep_spectra, stream_filters
        Index most_unpacked, columns, wave, strip, batch, tile_depth
        Index tile[2]
        Index radices[2][5]

    cdef struct LayerCall:
        LayerStep step
        const LayerPlan* plan
        Array x, out, scale, residual, weight, bias
        char* prepared
        int threads
        Index* prepared_bytes
        Index* scratch_bytes

    cdef struct WeightTraits:
        double peakedness, repetition

    cdef struct WeightQuery:
        Array weight
        WeightTraits* traits

    Status survey_weights(Isa isa, const WeightQuery& query)
    Status direct_layer(Isa isa, const LayerCall& call)
    Status tiled_layer(Isa isa, const LayerCall& call)


def weight_traits(Isa isa, weight):
    cdef WeightQuery query
    cdef WeightTraits traits
    view(weight, &query.weight)
    query.traits = &traits
    with nogil:
        survey_weights(isa, query)
    return traits.peakedness, traits.repetition


cdef class LayerKernel:
    """A planned layer. It keeps the instruction set that it was planned for."""

    cdef LayerPlan plan
    cdef Isa isa
    cdef int spatial
    cdef bint channels_last
    cdef double inputs_per_thread
    cdef readonly Index prepared_bytes, scratch_bytes

    def __init__(self, Isa isa, int spatial, bint channels_last, double inputs_per_thread, **plan):
        self.plan, self.inputs_per_thread = plan, inputs_per_thread
        self.isa, self.spatial, self.channels_last = isa, spatial, channels_last
        self.call(LayerStep.measure, None, None, None, None, None, None, None, 1)

    cdef int call(self, LayerStep step, x, out, weight, prepared, bias, scale, residual, int threads) except -1:
        cdef LayerCall call
        cdef Array packed
        cdef Status status
        view_volumes(x, &call.x, self.channels_last, self.spatial)
        view_volumes(out, &call.out, self.channels_last, self.spatial, True)
        view_volumes(scale, &call.scale, False, self.spatial)
        view_volumes(residual, &call.residual, self.channels_last, self.spatial)
        view(weight, &call.weight)
        view(bias, &call.bias)
        view(prepared, &packed, True)
        call.step, call.plan, call.prepared, call.threads = step, &self.plan, packed.data, threads
        if x is not None:
            call.threads = threads_for(&call.x, self.inputs_per_thread, threads)
        call.prepared_bytes, call.scratch_bytes = &self.prepared_bytes, &self.scratch_bytes
        with nogil:
            if self.plan.algorithm == Algorithm.direct:
                status = direct_layer(self.isa, call)
            else:
                status = tiled_layer(self.isa, call)
        return check(status)

    def prepare(self, weight, prepared, int threads):
        self.call(LayerStep.prepare, None, None, weight, prepared, None, None, None, threads)

    def run(self, x, out, tuple prepared, int threads, factors=None, residual=None):
        packed, bias = prepared
        self.call(LayerStep.run, x, out, None, packed, bias, factors, residual, threads)

    def prepare_and_run(self, x, out, tuple filters, int threads, factors=None, residual=None):
        """The prepared filters go in scratch memory, whose pages need no faulting in."""
        weight, bias = filters
        self.call(LayerStep.prepare_and_run, x, out, weight, None, bias, factors, residual, threads)
