"""What `fastconv.signal` and `fastconv.ndimage` share: one correlation in any number of dimensions.

Each public function describes its call as a `Job`. `routes.plan` turns that, once, into a function of the
arrays, which reshapes the job step by step until a row kernel can take it.
"""
