"""The benchmarks' own machinery. Nothing here depends on how long anything takes."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # the package unsets them; this puts them back
        monkeypatch.delenv(name, raising=False)


def measure_a_small_layer(saved=None, **options):
    from benchmarks.case import Suite
    from benchmarks.layer import Layer
    from benchmarks.measure import measure
    from benchmarks.suites.layers import case

    small = case(
        Layer((2, 3, 12, 13), 6, 3, **options), 1, "Small", ("FilterBank", "conv2d", "NHWC", "uint8")
    )
    return measure(Suite("layers", "Layers", list), small, 1, 0, saved)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "sigmoid", "pool": "mean", "pool_size": 3},
        {"activation": "split_relu", "pool": "sum", "pool_grid": 2, "normalize": 0.01},
        {"activation": "relu", "pool": "max", "pool_size": 2, "groups": 3, "dilation": 2, "padding": 1},
    ],
)
def test_every_way_in_and_every_installed_peer_gives_the_reference(options):
    results = measure_a_small_layer(**options)
    assert [result.way for result in results] == ["FilterBank", "conv2d", "NHWC", "uint8"]
    assert all(figure.error < 1e-4 for one in results for figure in [one.ours, *one.peers.values()])


@pytest.mark.parametrize("wrong", [np.full(3, 1.01), np.ones(4), np.array([1, np.nan, 1])])
def test_a_wrong_result_is_never_timed(wrong):
    from benchmarks.case import Trial, error_against, ready
    from benchmarks.measure import contend

    with pytest.raises(AssertionError, match="is wrong"):
        contend("it", ready(wrong.copy), Trial({}, error=error_against(np.ones(3))), 0)


def test_saved_peers_are_marked_and_never_published(tmp_path):
    from benchmarks import report
    from benchmarks.measure import Figure
    from benchmarks.publish import publish
    from benchmarks.record import Record
    from benchmarks.suites import all_suites

    results = measure_a_small_layer({"torch": Figure(1e-9, 0, 0)})
    Record("a machine", 1e11, results).save(tmp_path / "run.json")
    record, suites = Record.load(tmp_path / "run.json"), all_suites()
    assert record.results == results and "(saved peers)" in report.table(results, record.peak)
    with pytest.raises(ValueError, match="saved peers"):
        publish(suites, record, tmp_path)

    record.results = [replace(results[0], suite=suite.name, reused=False) for suite in suites]
    pages = [
        Path(shutil.copy(ROOT / "docs" / name, tmp_path)) for name in ("performance.md", "real-programs.md")
    ]
    with pytest.raises(ValueError, match="lacks pooling"):
        publish(
            suites, Record("a machine", 1e11, [r for r in record.results if r.suite != "pooling"]), tmp_path
        )
    publish(suites, record, tmp_path)
    assert all("a machine" in page.read_text() for page in pages) and "1x missed" in pages[0].read_text()
    assert ["| uneven |" in page.read_text() for page in pages] == [False, True]
    assert (tmp_path / "images" / "speed.png").exists()
