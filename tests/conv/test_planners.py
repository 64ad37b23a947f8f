"""The planners alone, on machines that this one is not."""

from dataclasses import replace

import numpy as np
import pytest

import fastconv as fc
from fastconv._conv import choose, rows
from fastconv._conv.backward import filters, scatter
from fastconv._conv.job import Job
from fastconv._conv.layer import direct
from fastconv._conv.layer.cuts import patch_length
from fastconv._conv.options import parse_options
from fastconv._core import machine, system
from fastconv._core.extension import kernels
from fastconv._core.machine import Machine
from fastconv._core.window import Window
from fastconv.pooling._method import choose_method

FLOAT = np.dtype("f")
SMALL_L2 = Machine(kernels.Isa.avx2, 32, 16, l1_bytes=32 << 10, l2_bytes=256 << 10, l3_bytes=8 << 20)
LARGE_L2 = Machine(kernels.Isa.avx512, 64, 32, l2_bytes=2 << 20)
NEON = Machine(kernels.Isa.baseline, 16, 32, l1_bytes=64 << 10)
MACHINES = pytest.mark.parametrize("on", [SMALL_L2, LARGE_L2, NEON], ids=["256 KB", "2 MB", "NEON"])


def job(on, x_shape, weight_shape, **options):
    return Job(parse_options(weight_shape, 2, **options), x_shape[0], x_shape[2:], FLOAT, on, reused=True)


def headline(on):
    return job(on, (16, 3, 64, 64), (400, 3, 8, 8), activation="sigmoid", pool="mean", pool_size=19)


def cheapest(job, thorough=False):
    return min(choose.candidates(job, thorough), key=lambda candidate: candidate.cycles)


@MACHINES
def test_well_known_layers_get_their_algorithms(on):
    assert "fourier_inverse" in cheapest(headline(on)).counts
    assert "winograd_forward" in cheapest(job(on, (8, 256, 14, 14), (256, 256, 3, 3), padding=1)).counts
    assert "direct_multiply" in cheapest(job(on, (8, 256, 56, 56), (64, 256, 1, 1))).counts
    assert "row_direct" in cheapest(job(on, (1, 1, 999, 999), (1, 1, 3, 3))).counts
    assert "row_fft" in cheapest(job(on, (1, 1, 999, 999), (1, 1, 63, 63))).counts


@MACHINES
@pytest.mark.parametrize("seed", range(12))
def test_the_short_search_finds_nearly_what_the_whole_one_does(on, seed):
    rng = np.random.default_rng(seed)
    channels, side = int(rng.choice([1, 3, 16, 64])), int(rng.choice([3, 5, 9]))
    drawn = job(
        on,
        (8, channels, *rng.integers(40, 200, 2).tolist()),
        (int(rng.integers(16, 200)), channels, side, side),
    )
    assert cheapest(drawn).cycles < 1.1 * cheapest(drawn, thorough=True).cycles


def test_a_smaller_cache_gets_a_smaller_tile():
    def tile_area(l2_bytes):
        schedule = cheapest(headline(replace(LARGE_L2, l2_bytes=l2_bytes))).build.args[1]
        return np.prod(schedule.tile)

    assert tile_area(256 << 10) < tile_area(2 << 20)


@MACHINES
def test_direct_blocks_fit_their_caches(on):
    layer = job(on, (4, 32, 300, 300), (64, 32, 3, 3))
    schedule = direct.on_patches(layer, "filters")
    patch = np.prod(
        [patch_length(w, cut.extent) for w, cut in zip(layer.windows, schedule.cuts, strict=True)]
    )
    assert 4 * 32 * patch * schedule.wave <= on.l2_bytes / 2
    assert schedule.columns * 6 + schedule.columns < on.registers
    for side in 3, 15:
        problem = rows.Problem(on, FLOAT, (Window(side),) * 2, (3000, 3000), (3001 - side,) * 2)
        assert rows.plan_direct(problem).scratch_bytes <= on.l2_bytes / 2
        assert rows.plan_spectral(problem).scratch_bytes <= on.l2_bytes


@MACHINES
def test_a_pooling_tile_fits_l1(on):
    def axis(size, kernel, step):
        window = {"kernel": kernel, "stride": kernel, "dilation": 1, "pools": kernel > 1}
        return window | {"size": size, "outputs": size // kernel, "input_step": step}

    axes = [axis(1, 1, 0), axis(4000, 5, 16000), axis(4000, 5, 4), axis(1, 1, 4)]
    method = choose_method(
        axes, machine=on, input_size=4, accumulator_size=4, plain=False, narrow=False, filled=False
    )
    assert 0 < method["tile_rows"] * method["tile_columns"] * 5 * 4 <= on.l1_bytes / 2


@MACHINES
def test_gradients_scatter_only_where_channels_are_few(on):
    windows = (Window(3, before=1, after=1),) * 2
    assert scatter.plan_scatter((1, 64, 56, 56), (1, 1, 112, 112), (Window(7, 2, 1, 3, 3),) * 2, 1, 4, on)
    assert not scatter.plan_scatter((8, 128, 56, 56), (8, 128, 56, 56), windows, 1, 4, on)
    assert filters._plan((8, 64, 56, 56), 64, windows, 1, 4, on, 1, False).lanes_hold_filters


def test_new_shapes_share_a_few_plans(monkeypatch):
    made, plan_job = [], choose.plan_job
    monkeypatch.setattr(choose, "plan_job", lambda job: made.append(job) or plan_job(job))
    weight = np.ones((11, 3, 3, 3), "f")
    for height, width in np.random.default_rng(0).integers(20, 101, (300, 2)):
        assert (fc.conv2d(np.ones((1, 3, height, width), "f"), weight) == 27).all()
    assert 0 < len(made) <= 20


def test_cache_sizes_come_from_the_system(tmp_path):
    caches = [
        ("Data", 1, "32K"),
        ("Instruction", 1, "64K"),
        ("Unified", 2, "256K"),
        ("Unified", 3, "999999K"),
    ]
    for index, cache in enumerate(caches):
        (folder := tmp_path / f"index{index}").mkdir()
        for name, value in zip(("type", "level", "size"), cache, strict=True):
            (folder / name).write_text(f"{value}\n")
    (tmp_path / "index4").mkdir()  # some virtual machines list a cache and nothing about it
    assert machine.cache_sizes(system.listed_caches(str(tmp_path))) == {
        "l1_bytes": 32 << 10,
        "l2_bytes": 256 << 10,
        "l3_bytes": 32 << 20,
    }
    assert machine.cache_sizes(system.listed_caches(str(tmp_path / "missing"))) == {}
