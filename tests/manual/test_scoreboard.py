"""The benchmarks' own machinery. Nothing here depends on how long anything takes."""

import csv
import re
import shutil
import threading
from dataclasses import replace
from functools import partial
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
    from benchmarks.measure import enter

    with pytest.raises(AssertionError, match="is wrong"):
        enter("it", ready(wrong.copy), Trial({}, error=error_against(np.ones(3))))


def test_drawn_layers_cover_every_kind_and_give_the_reference():
    from benchmarks.draw import plain_layers
    from benchmarks.measure import measure
    from benchmarks.suites import suite_named

    layers, suite = [layer for layer, _ in plain_layers(3)], suite_named("drawn")
    assert len(set(layers)) == 500 and {layer.stride for layer in layers} == {1, 2, 3, 4}
    assert max(layer.dilation for layer in layers) > 24 and max(layer.batch[1] for layer in layers) > 400
    cases = sorted(suite.cases(3), key=lambda case: -case.flops)
    smallest = {(kind, case.kinds[1]): case for case in cases for kind in case.kinds}
    assert len(smallest) == 18  # eight kinds in both layouts, and the layouts themselves
    for case in set(smallest.values()):
        assert measure(suite, case, 1, 0)[0].ours.error < 1e-4


@pytest.mark.parametrize("spoiled", range(3))
@pytest.mark.parametrize("options", [{"stride": 2, "padding": 1, "groups": 2}, {"dilation": 2, "groups": 6}])
def test_each_gradient_is_checked(options, spoiled):
    from benchmarks.layer import Layer
    from benchmarks.suites.gradients import layer_trial

    trial = layer_trial(Layer((2, 6, 13, 12), 12, 3, **options), 1)
    for way in trial.ways.values():
        gradients = way.setup()()
        assert trial.error(gradients) < 1e-5
        gradients[spoiled][...] *= 1.01
        assert trial.error(gradients) > trial.tolerance


def test_contenders_take_turns_on_one_thread():
    from benchmarks.case import Case, Suite, Trial, Way, ready
    from benchmarks.measure import ROUNDS, measure

    calls = []

    def note(name):
        if calls[-1:] != [call := (name, threading.get_ident())]:
            calls.append(call)

    trial = Trial({"way": Way(ready(note, "ours"))}, [("peer", ready(note, "theirs"))])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("benchmarks.measure.PATIENCE", 1e9)
        [result] = measure(Suite("suite", "", list), Case("case", lambda threads: trial), 1, 1e-3)
    assert calls == [(name, threading.get_ident()) for name in ("ours", "theirs")] * (1 + ROUNDS)
    assert len(result.ours.rounds) == len(result.peers["peer"].rounds) == ROUNDS


def result_of(suite, case, ours, theirs, **fields):
    from benchmarks.result import Figure, Result

    return Result(
        suite, case, "", "way", 1, Figure([ours, 2 * ours]), {"torch": Figure([theirs] * 2)}, **fields
    )


def test_peak_memory_counts_a_result_whatever_ran_before():
    from benchmarks import memory
    from benchmarks.layer import Layer
    from benchmarks.suites.layers import plain_trial

    if not memory.can_measure():
        pytest.skip("needs Linux with glibc")
    gauge, build = memory.MemoryGauge(), partial(plain_trial, Layer((1, 1, 500, 500), 26, 1), False)
    for _ in range(2):
        result = replace(result_of("layers", "26 MB", 1, 1), way="conv2d", peers={})
        gauge.fill_in([result], build)
        assert 25 < result.ours.megabytes < 60


def test_a_loss_is_listed_even_near_the_floor():
    from benchmarks import report
    from benchmarks.case import Case
    from benchmarks.measure import judge
    from benchmarks.suites import suite_named

    results = [result_of("pooling", "lost", 1, 0.9999, met=True), result_of("pooling", "won", 1, 1.01)]
    assert "lost" in report.losses(results) and "won" not in report.losses(results)
    assert "0.99x (0.50 to 0.99)" in report.losses(results)
    case, suite = Case("", list, target=2), suite_named("pooling")
    assert [judge(suite, case, 1, result.peers, floor=1)[1] for result in results] == [False, True]


def test_a_saved_run_is_resumed_and_later_results_replace_earlier_ones(tmp_path):
    from benchmarks.record import Record, save_case
    from benchmarks.run import Run
    from benchmarks.suites import suite_named

    paths, suite = [tmp_path / "a", tmp_path / "b"], suite_named("tiny")
    first, second = ([replace(result_of("tiny", "conv2d", time, 1), threads=2)] for time in (1, 2))
    save_case(paths[0], first)
    save_case(paths[1], second)
    assert Record.load(paths).results == second
    left = [
        [case.name for case, _ in Run(paths[0], seed=n).left_to_do(suite, Record.load(paths))] for n in (0, 1)
    ]
    assert set(left[1]) - set(left[0]) == {"conv2d"}
    save_case(paths[1], other_seed := [result_of("tiny", "FilterBank", 1, 1, seed=1)])
    assert Record.load(paths).results == other_seed


def test_publishing(tmp_path):
    from benchmarks import report
    from benchmarks.publish import publish
    from benchmarks.record import Record
    from benchmarks.result import Figure
    from benchmarks.suites import all_suites

    def record(results, machines=("a machine",)):
        return Record(list(machines), 1e11, {(one.suite, one.case, 1): [one] for one in results})

    suites, page = all_suites(), Path(shutil.copy(ROOT / "docs" / "performance.md", tmp_path))
    reused = measure_a_small_layer({"torch": Figure([1e-9])})
    assert "(saved peers)" in report.table(reused, 1e11)
    with pytest.raises(ValueError, match="saved peers"):
        publish(suites, record(reused), tmp_path)

    results = [result_of(suite.name, f"slow {suite.name}", 2, 1, kinds=["odd"]) for suite in suites]
    with pytest.raises(ValueError, match="one machine"):
        publish(suites, record(results, ["one", "another"]), tmp_path)
    publish(suites, record(results), tmp_path)
    losses = page.read_text("utf-8").partition("## Cases that lose")[2]
    assert all(f"| slow {suite.name} |" in losses for suite in suites)
    pictures = re.findall(r"\((images/\S+)\)", page.read_text("utf-8"))
    assert len(pictures) == 3 and all((tmp_path / name).exists() for name in pictures)
    rows = csv.DictReader((tmp_path / "performance.csv").read_text().splitlines())
    assert [(row["suite"], row["ratio"]) for row in rows] == [(suite.name, "0.5") for suite in suites]

    publish(suites, record(one for one in results if one.suite != "programs"), tmp_path)
    assert "lacks the suites programs" in page.read_text("utf-8") and "slow programs" not in page.read_text(
        "utf-8"
    )
