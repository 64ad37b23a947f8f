"""FilterBank on Dask arrays, in this process and on a cluster on loopback."""

import os
import signal
import threading

import numpy as np
import pytest
from systems import linux_only
from test_streaming import BANK, IMAGES, WEIGHT

import fastconv as fc
from fastconv._conv.bank import Bank
from fastconv._stream import blocks

da = pytest.importorskip("dask.array")


def test_the_result_is_lazy_and_has_the_same_bits():
    reads = []

    def read(block):
        reads.append(block.shape)
        return block

    lazy = BANK(da.from_array(IMAGES, chunks=(10, 2, 8, 23)).map_blocks(read, meta=IMAGES[:0]))
    assert isinstance(lazy, da.Array) and not reads
    assert (lazy.dtype, lazy.chunks) == (np.float32, ((10,) * 5 + (3,), (10,), (8,), (10,)))
    np.testing.assert_array_equal(lazy.compute(), BANK(IMAGES), strict=True)


@pytest.mark.parametrize("index", [0, slice(0)])
def test_one_image_and_no_image(index):
    np.testing.assert_array_equal(
        BANK(da.from_array(IMAGES[index])).compute(), BANK(IMAGES[index]), strict=True
    )


def test_two_banks_on_one_array_do_not_share_tasks():
    x = da.from_array(IMAGES)
    one, two = da.compute(fc.FilterBank(WEIGHT)(x), fc.FilterBank(2 * WEIGHT)(x))
    np.testing.assert_array_equal(2 * one, two)


def test_a_block_whose_result_would_be_huge_is_split(monkeypatch):
    monkeypatch.setattr(blocks, "LARGEST_BYTES", 100_000)
    lazy = BANK(da.from_array(IMAGES, chunks=-1))
    assert lazy.blocks[0].nbytes < 100_000 < lazy.nbytes
    np.testing.assert_array_equal(lazy.compute(), BANK(IMAGES))


def test_with_out_it_is_computed_at_once():
    out = np.zeros_like(BANK(IMAGES))
    BANK(da.from_array(IMAGES, chunks=(10, -1, -1, -1)), out=out)
    np.testing.assert_array_equal(out, BANK(IMAGES))


def test_each_task_takes_one_thread_unless_asked(monkeypatch):
    asked, apply = set(), Bank.apply
    monkeypatch.setattr(Bank, "apply", lambda *arguments: (asked.add(arguments[4]), apply(*arguments)))
    x = da.from_array(IMAGES, chunks=(10, -1, -1, -1))
    BANK(x).compute()
    assert asked == {1}
    BANK(x, workers=3).compute()
    assert asked == {1, 3}


def test_mistakes_are_refused_before_anything_runs():
    x = da.from_array(IMAGES)
    with pytest.raises(ValueError, match="channels"):
        BANK(x[:, :2])
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        BANK(x[x[:, 0, 0, 0] > 9])
    with pytest.raises(ValueError, match="lazy"):
        BANK(x, progress=print)
    with pytest.raises(TypeError, match="Dask"):
        BANK(x, out=da.zeros((53, 10, 8, 10), dtype=np.float32))


def test_one_image_through_map_overlap():
    image = np.random.default_rng(0).standard_normal((3, 90, 100))
    bank = fc.FilterBank(WEIGHT[..., :3].astype(float), activation="relu")
    x = da.from_array(image, chunks=(3, 30, 50))
    lazy = x.map_overlap(bank, (0, 2, 1), boundary=0, trim=False, chunks=(10, 30, 50), meta=image[:0])
    expected = fc.conv2d(image, bank.weight, padding="same", activation="relu")
    np.testing.assert_allclose(lazy.compute(), expected, atol=1e-15)


@linux_only
def test_a_cluster_survives_a_killed_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (96, 3, 48, 48), np.uint8)
    bank = fc.FilterBank(
        rng.standard_normal((64, 3, 8, 8), np.float32), activation="relu", pool="mean", pool_grid=2
    )
    marker = tmp_path / "killed"

    def read(block, block_id):
        if block_id[0] == 6 and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    def native_threads():
        return len(os.listdir("/proc/self/task")) - threading.active_count()

    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, env={"FASTCONV_NUM_THREADS": "4"}, silence_logs=50, **settings
    )
    with cluster, distributed.Client(cluster) as client:
        x = da.from_array(images, chunks=(8, -1, -1, -1)).map_blocks(read, meta=images[:0])
        np.testing.assert_array_equal(bank(x).compute(), bank(images))
        client.wait_for_workers(2, timeout=120)
        assert int(marker.read_text()) not in client.run(os.getpid).values()

        # Had the tasks above used the default of four threads, asking for two could add none.
        before = client.run(native_threads)
        bank(x, workers=2).compute()
        assert max(count - before[worker] for worker, count in client.run(native_threads).items()) == 1
