# cython: language_level=3, auto_pickle=False, cdivision=True, freethreading_compatible=True
"""The binding: turns arrays into views, releases the GIL and calls a kernel. It makes no choice by cost.

Kernels trust their arguments. The Python layer checks them, and is the only caller.
"""

include "bindings/runtime.pxi"
include "bindings/common.pxi"
include "bindings/rows.pxi"
include "bindings/polyphase.pxi"
include "bindings/layer.pxi"
include "bindings/pool.pxi"
include "bindings/gradient.pxi"
include "bindings/network.pxi"
include "bindings/group_norm.pxi"
include "bindings/order.pxi"
include "bindings/separable.pxi"
include "bindings/tiny.pxi"
