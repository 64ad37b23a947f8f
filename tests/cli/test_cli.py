import csv
import errno
import io
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pictures import stripes, write_folder
from PIL import Image
from systems import POSIX

from fastconv import learn
from fastconv._core import system
from fastconv._io import progress
from fastconv.cli import extract, main

IMAGES, LABELS = stripes(20)
ORDER = np.argsort(LABELS, kind="stable")


def table(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def accuracy(text):
    return float(re.search(r"accuracy: ([\d.]+) %", text)[1])


def test_train_report_and_predict(paths, run):
    output = run("train", "data", "-o", "new.npz", "--report", "report")
    assert "16 images (20x20x3) in 2 classes" in output.out
    assert (accuracy(output.out), output.err) == (100, "")
    for name in ("filters", "feature_maps", "loss", "confusion_matrix"):
        assert np.asarray(Image.open(f"report/{name}.png").convert("L")).std() > 10
    header, *rows = table(run("predict", "new.npz", "data").out)
    assert header == ["name", "label", "probability"]
    assert [row[:2] for row in rows] == [[f"{p.parent.name}/{p.name}", p.parent.name] for p in paths]
    assert all(0.5 < float(row[2]) <= 1 for row in rows)


def test_train_on_arrays_with_chosen_classes_and_a_test_split(paths, run):
    images, labels = stripes(36, (16, 16), ("across", "down", "rising"))
    np.savez("a.npz", x_train=images[:27], y_train=labels[:27], x_test=images[27:], y_test=labels[27:])
    assert "100.00 % on 6 images" in run("train", "a.npz", "-o", "m.npz", "--classes", "rising, down").out
    assert list(learn.load("m.npz").classes_) == ["down", "rising"]
    np.save("pixels.npy", images)
    np.save("truth.npy", labels)
    output = run(
        "train", "pixels.npy", "--labels", "truth.npy", "-o", "m.npz", "--holdout", 0, "--size", "18x24"
    )
    assert "36 images (18x24x1)" in output.out
    assert [row[1] for row in table(run("predict", "m.npz", "pixels.npy").out)[1:]] == list(labels)


def test_a_grey_picture_saved_in_colour_changes_nothing(paths, run, tmp_path):
    grey = write_folder(tmp_path / "grey", IMAGES[..., 0], LABELS)
    run("train", "grey", "-o", "clean.npz")
    Image.open(grey[0]).convert("RGBA").save(grey[0])
    run("train", "grey", "-o", "mixed.npz")
    assert_array_equal(learn.load("clean.npz")[1].coef_, learn.load("mixed.npz")[1].coef_)


def test_train_with_the_exercises_filters(data_dir, paths, run):
    filters = data_dir / "ufldl/STL10Features.mat"
    sample = data_dir / "stl10-official-sample"
    run("train", sample, "-o", "m.npz", "--filters", filters, "--size", 64, "--classes", "airplane,dog")
    assert learn.load("m.npz")[0].filters_.shape == (400, 3, 8, 8)
    assert len(table(run("predict", "m.npz", sample / "test_X.bin").out)) == 41


def test_lenet5_trains_reports_and_predicts(paths, run, fails):
    assert (
        accuracy(run("train", "data", "-o", "net.npz", "--preset", "lenet5", "--report", "report").out) == 100
    )
    assert len(os.listdir("report")) == 4
    assert [row[1] for row in table(run("predict", "net.npz", "data").out)[1:]] == list(LABELS[ORDER])
    fails("net.npz: holds a network", "extract", "net.npz", "data", "-o", "f.npy")


def test_names_and_labels_stay_text(paths, run, tmp_path):
    write_folder(tmp_path / "odd", IMAGES, np.where(LABELS == "down", "=1+1", "-é;@b"))
    run("train", "odd", "-o", "odd.npz")
    os.mkdir("new")
    names = ["\t1.png", " =2.png", "+3.png", "@4.png", 'a,"b"\n.png', "c;=5.png"]
    if not POSIX:  # Windows forbids control characters and quotes
        names[0], names[4] = " +1.png", "a,b.png"
    for name in names:
        Image.fromarray(IMAGES[1]).save(f"new/{name}")
    run("predict", "odd.npz", "new", "-o", "out.csv")
    text = (tmp_path / "out.csv").read_text("utf-8")
    assert [row[:2] for row in table(text)[1:]] == [["'" * (i < 4) + n, "'=1+1"] for i, n in enumerate(names)]
    assert '"c;=5.png"' in text


def test_bad_input_gets_one_line_and_earlier_outputs_stay_whole(paths, fails, tmp_path):
    before = (tmp_path / "model.npz").read_bytes()
    train = ("-o", "model.npz")
    fails("absent: No such file", "train", "absent", *train)
    fails("data: has only one class", "train", "data", "--classes", "down", *train)
    fails("down: has no labels", "train", "data/down", *train)
    fails("no/m.npz: its folder does not exist", "train", "data", "-o", "no/m.npz")
    fails("data: a 6x6 kernel does not fit", "train", "data", "--size", 4, *train)
    fails("model.npz: not a readable MATLAB file", "train", "data", "--filters", "model.npz", "-o", "m")
    np.savez("nan.npz", images=np.where(IMAGES[7] == IMAGES, IMAGES / 255, np.nan), labels=LABELS)
    fails("nan.npz: image 0 holds NaN", "train", "nan.npz", *train)
    fails("nan.npz: image 0 holds NaN", "predict", "model.npz", "nan.npz")
    fails("nan.npz: not a fastconv model", "predict", "nan.npz", "data")
    fails("model.npz: .* will not write over it", "predict", "model.npz", "data", *train)
    fails("000.png: that is an image", "predict", "model.npz", "data", "-o", paths[0])
    learn.save(learn.ZCA(), "zca.npz")
    fails("zca.npz: holds a ZCA", "extract", "zca.npz", "data", "-o", "f.npy")
    line_break = "\n" if POSIX else "\N{LINE SEPARATOR}"
    (tmp_path / f"data/down/line{line_break}break.png").write_bytes(paths[0].read_bytes()[:200])
    (tmp_path / "out").write_text("earlier")
    for command in (("train", "data"), ("predict", "model.npz", "data"), ("extract", "model.npz", "data")):
        fails(r"line.(n|u2028)break.png: not a readable image .*truncated", *command, "-o", "out")
    assert ((tmp_path / "model.npz").read_bytes(), (tmp_path / "out").read_text()) == (before, "earlier")


@pytest.mark.parametrize("option", ["--size=100000", "--seed=-1", "--holdout=1", "--threads=0"])
def test_absurd_options_are_refused_at_once(option, capsys):
    with pytest.raises(SystemExit):
        main(["train", "absent", "-o", "model.npz", option])
    assert f"argument {option.partition('=')[0]}" in capsys.readouterr().err


def assert_extracted(images):
    assert_allclose(np.load("f.npy") ** 2, learn.load("model.npz")[0].transform(images) ** 2, atol=1e-5)
    assert [name for name in os.listdir() if "f.npy" in name or "partial" in name] == ["f.npy"]


def test_extract(paths, run):
    run("extract", "model.npz", "data", "-o", "f.npy", "--names", "names.csv")
    assert_extracted(IMAGES[ORDER])
    with open("names.csv") as names:
        assert [row["name"] for row in csv.DictReader(names)] == [f"{p.parent.name}/{p.name}" for p in paths]
    run("extract", "model.npz", paths[12], "data/across", "-o", "f.npy")
    assert_extracted(IMAGES[ORDER[[12, *range(10)]]])


@pytest.mark.parametrize("change", ["nothing", "image", "model"])
def test_extract_resumes_only_what_is_still_valid(paths, run, fails, change):
    paths[13].write_text("broken")
    fails(paths[13].name, "extract", "model.npz", "data", "-o", "f.npy")
    assert not os.path.exists("f.npy")
    paths[13].unlink()
    images = np.delete(IMAGES[ORDER], 13, axis=0)
    if change == "image":
        images[2] = 9
        Image.fromarray(images[2]).save(paths[2])
    elif change == "model":
        learn.save(learn.ConvFeatures(8, 6, "gaussian").fit(IMAGES), "features.npz")
        learn.save(learn.load("model.npz").set_params(features=learn.load("features.npz")), "model.npz")
    output = run("extract", "model.npz", "data", "-o", "f.npy")
    assert ("Resuming after 12 of 19" in output.err) == (change == "nothing")
    assert_extracted(images)


@pytest.mark.parametrize(("signum", "rows"), [(None, 8), (signal.SIGINT, 12), (system.STOP_SIGNAL, 12)])
def test_extract_resumes_after_a_signal(paths, run, signum, rows):
    np.save("images.npy", IMAGES)
    script = f"""
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
from fastconv.cli import extract, main
from fastconv.datasets import dataset
dataset._BATCH_IMAGES, append = 4, extract._Output.append
def append_then_stop(self, *batch):
    extract._CHECKPOINT_SECONDS = -1 if self.rows < 8 else 99
    append(self, *batch)
    if self.rows == 12:
        {f"signal.raise_signal({int(signum)})" if signum else "os._exit(9)"}
extract._Output.append = append_then_stop
sys.exit(main(["extract", "model.npz", "images.npy", "-o", "f.npy"]))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == (
        130 if signum else 9
    )
    assert f"Resuming after {rows} of 20" in run("extract", "model.npz", "images.npy", "-o", "f.npy").err
    assert_extracted(IMAGES)


def test_extract_resumes_after_a_full_disk(paths, run, fails, monkeypatch):
    write = extract._Output._write

    def write_until_full(self, data):
        if self.rows == 8:
            write(self, data[:100])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(self, data)

    with monkeypatch.context() as patch:
        patch.setattr(extract._Output, "_write", write_until_full)
        fails("f.npy: No space left", "extract", "model.npz", "data", "-o", "f.npy")
    assert "Resuming after 8 " in run("extract", "model.npz", "data", "-o", "f.npy").err
    assert_extracted(IMAGES[ORDER])


def test_two_extractions_do_not_share_an_output(paths, fails):
    with system.open_locked("f.npy.partial"):
        fails("another run", "extract", "model.npz", "data", "-o", "f.npy")


def test_progress_shows_on_a_terminal(paths, run, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    assert run("predict", "model.npz", "data").err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "Predicting" in run("predict", "model.npz", "data").err


def test_demo(run):
    output = run("demo").out
    assert accuracy(output) > 85
    assert float(re.search(r"over scipy.signal.*\dx \(largest difference (.*)\)", output)[1]) < 1e-3


def test_without_the_extra_info_works_and_the_rest_names_it():
    script = """
import importlib, sys
sys.modules.update(dict.fromkeys("scipy sklearn PIL tifffile imagecodecs matplotlib tqdm pooch".split()))
from fastconv.cli import main
assert main(["info"]) == 0
assert main(["demo"]) == main(["train", "a", "-o", "b"]) == main(["predict", "a", "b"]) == 1
for name in ("learn", "datasets", "plot"):
    try:
        importlib.import_module("fastconv." + name)
    except ImportError as error:
        print(error, file=sys.stderr)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "instruction set" in result.stdout
    assert [line.endswith('pip install "fastconv[learn]"') for line in result.stderr.splitlines()] == [
        True
    ] * 6
