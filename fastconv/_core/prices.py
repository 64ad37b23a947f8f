"""What each thing that a kernel does costs, in cycles of one core.

The planners count these things, and `python -m benchmarks.calibrate` fits the prices to measured times.
Counts are of vectors unless named otherwise, so one table serves every instruction set and both float types.
"""

PRICES = {
    # Any schedule: lines of input and output past L2, the epilogue, and fixed costs.
    "read_line": 5.49,
    "write_line": 3.89,
    "activate": 4.26,
    "pool_row": 6.47,
    "store": 4.56,
    "store_transposed": 4.68,
    "store_line": 23.5,
    "unit": 216.0,
    "strip": 69.5,
    "filter_pack": 8.42,
    # The direct algorithm.
    "direct_groups_last": 1.19,
    "direct_images_last": 33.1,
    "direct_multiply": 0.498,
    "direct_multiply_lanes": 0.018,
    "direct_multiply_narrow": 0.16,
    "direct_overflow": 0.187,
    "direct_pack_lanes": 3.43,
    "direct_pack_line": 0.809,
    # The same, in place.
    "in_place_copy": 6.0,
    "in_place_multiply": 0.5,
    "in_place_pixel": 2.0,
    "in_place_tap": 1.0,
    "in_place_task": 500.0,
    "depthwise_multiply": 0.8,
    "dot_load": 0.3,
    "dot_multiply": 0.5,
    "dot_tap": 0.5,
    "dot_total": 2.0,
    # Tiled algorithms: reading and transforming tiles.
    "setup": 6270.0,
    "gather": 6.54,
    "gather_line": 8.92,
    "gather_staged": 2.63,
    "gather_pixels": 2.0,
    "gather_again": 0.976,
    "fourier_forward": 1.46,
    "fourier_inverse": 0.754,
    "fourier_long": 0.866,
    "winograd_forward": 0.322,
    "winograd_filter": 5.85,
    "winograd_inverse": 0.78,
    "winograd_fused_inverse": 0.55,
    "filter_transform": 1.95,
    # Their products.
    "fused_multiply": 0.692,
    "winograd_fused": 0.753,
    "matrix_multiply": 0.514,
    "matrix_result": 0.962,
    "matrix_call": 26.1,
    # What does not fit in a cache.
    "fused_overflow": 1.83,
    "matrix_overflow": 0.303,
    "l1_overflow": 0.661,
    "middle_overflow": 8.37,
    "far_inputs": 0.498,
    "filters_from_memory": 2.74,
    "filters_unshared": 1.0,
    # The row kernels.
    "row_activate": 5.98,
    "row_deep": 3.14,
    "row_direct": 0.877,
    "row_fft": 1.04,
    "row_read": 0.847,
    "row_scattered": 1.3,
}
