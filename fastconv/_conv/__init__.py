"""Convolution: from checked options to a plan, which takes an array straight down to a kernel.

    conv2d, FilterBank
      options    checks the arguments
      choose     finds the input's size class, describes it as a `job`, and takes the cheapest candidate:
        layer/     the fused layer's kernels: direct, Winograd or FFT, with filters in the lanes
        rows/      the kernels for few filters, with pixels in the lanes; the drop-ins stand on them too
      plan       what every choice is: something with `prepare` and `run`
      wrappers, normalize    plans that wrap a plan
      bank       holds filters, and what each plan has prepared from them

`backward/` has the gradients.
"""
