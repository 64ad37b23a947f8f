# The fused layer.

cdef extern from "kernels/layer/interface.hpp" namespace "fastconv" nogil:
    cdef enum class Algorithm:
        direct

    cdef enum class Lanes:
        pass

    cdef enum class Reduction:
        pass

    cdef struct Regions:
        Index size, stride, extra, pieces, span, extent

    cdef struct LayerPlan:
        Axis axes[3]
        Regions regions[3]
        Index groups, channels, filters
        DType dtype
        Algorithm algorithm
        Lanes lanes
        Activation activation
        Reduction reduction
        bint split, compensated, fused_product, keep_spectra
        Index columns, wave, strip, batch
        Index tile[2]
        Index radices[2][5]

    cdef struct LayerCall:
        const LayerPlan* plan
        Array x, out, scale, weight, bias
        char* prepared
        int threads
        Index* sizes

    Status direct_layer(Isa isa, const LayerCall& call)
    Status tiled_layer(Isa isa, const LayerCall& call)


cdef class Layer:
    """A planned layer. It keeps the instruction set that it was planned for."""

    cdef LayerPlan plan
    cdef Isa isa
    cdef int spatial
    cdef bint channels_last

    def __init__(self, dict plan, int isa, int spatial, bint channels_last):
        self.plan = plan
        self.isa, self.spatial, self.channels_last = <Isa>isa, spatial, channels_last

    cdef int call(self, LayerCall* call) except -1:
        cdef Status status
        call.plan = &self.plan
        with nogil:
            if self.plan.algorithm == Algorithm.direct:
                status = direct_layer(self.isa, call[0])
            else:
                status = tiled_layer(self.isa, call[0])
        return check(status)

    def sizes(self):
        """Bytes of the prepared filters, and of each thread's scratch."""
        cdef LayerCall call
        cdef Index sizes[2]
        memset(&call, 0, sizeof(call))
        call.sizes = sizes
        self.call(&call)
        return sizes[0], sizes[1]

    def run(self, x, out, weight, bias, prepared, scale, int threads):
        """Give `weight`, `prepared`, or both to fill `prepared`; with no `x`, do only that."""
        cdef LayerCall call
        cdef Array packed
        view_volumes(x, &call.x, self.channels_last, self.spatial)
        view_volumes(out, &call.out, self.channels_last, self.spatial, True)
        view_volumes(scale, &call.scale, False, self.spatial)
        view(weight, &call.weight)
        view(bias, &call.bias)
        view(prepared, &packed, True)
        call.prepared, call.threads = packed.data, threads
        call.sizes = NULL
        self.call(&call)
