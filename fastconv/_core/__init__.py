"""What every operation shares, so that each fact is written once.

- `arrays`, `dtypes` and `checks` turn a caller's arguments into checked values.
- `overlap` tells whether an `out` reaches an input, by the `places` where their values lie.
- `window` is the arithmetic of a window along one axis, and `padding` fills its margins.
- `activations` lists what the kernels can apply.
- `machine` describes the processor to the planners, with `prices` and `fft_sizes`.
- `system` holds every call that differs between operating systems.
- `size_classes` lets one plan serve many shapes.
- `extension` loads the kernels, and refuses a binary whose `checksum` is stale.
"""
