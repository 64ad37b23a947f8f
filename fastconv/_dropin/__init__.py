"""What `fastconv.signal` and `fastconv.ndimage` share: one correlation in any number of dimensions.

Each public function describes its call as a `correlation`. `routes.plan` turns that, once for a size class,
into a function of the arrays, which reshapes them step by step until a row kernel can take them.
"""
