"""No command writes over what it reads, and streams are appended to."""

import errno
import os
import re
import shutil
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from pictures import idx_bytes, stripes
from systems import POSIX, SYMLINKS, posix_only

from fastconv import learn

IMAGES, LABELS = stripes(20)
NUMBERS = np.arange(20) % 2


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def arrays(paths):
    for folder in ("npy", "shards", "idx"):
        os.mkdir(folder)
        Path(folder, "class_names.txt").write_text("across\ndown\n")
    np.save("lone.npy", IMAGES)
    for split in ("train", "test"):
        np.save(f"npy/{split}_images.npy", IMAGES)
        np.save(f"npy/{split}_labels.npy", NUMBERS)
        for shard in range(2):
            np.savez(f"shards/{split}_{shard}.npz", images=IMAGES, labels=NUMBERS)
        Path(f"idx/{split}-images-idx3-ubyte").write_bytes(idx_bytes(IMAGES[..., 0]))
        Path(f"idx/{split}-labels-idx1-ubyte").write_bytes(idx_bytes(NUMBERS))


@pytest.mark.parametrize(
    ("command", "victims"),
    [
        ("train npy -o", "npy/train_images.npy npy/train_labels.npy npy/test_labels.npy npy/class_names.txt"),
        ("train npy/train_images.npy -o", "npy/train_labels.npy npy/test_images.npy"),
        ("train shards -o", "shards/train_1.npz shards/test_1.npz shards/class_names.txt"),
        ("train data --test idx -o", "idx/test-labels-idx1-ubyte"),
        ("train lone.npy --labels npy/test_labels.npy -o", "npy/test_labels.npy"),
        ("train data --classes across,down -o", "data/down/001.png"),
        ("predict model.npz shards -o", "shards/test_0.npz model.npz"),
        ("extract model.npz npy -o", "npy/test_images.npy model.npz"),
        ("extract model.npz npy -o f.npy --names", "npy/test_images.npy model.npz"),
    ],
)
def test_inputs_are_safe_under_any_name(arrays, fails, command, victims):
    if SYMLINKS:
        os.symlink(".", "here")
    for index, victim in enumerate(victims.split()):
        os.link(victim, f"hard{index}")
        names = [victim, os.path.abspath(victim), f"hard{index}", *[victim.upper()] * (os.name == "nt")]
        if SYMLINKS:
            os.symlink(victim, f"soft{index}")
            names += [f"data/../here/{victim}", f"soft{index}"]
        before = contents()
        for name in names:
            fails("will not write over it", *command.split(), name)
        assert contents() == before


@pytest.mark.parametrize("side_file", ["f.npy.partial", "f.npy.progress"])
def test_side_files_are_outputs_too(paths, fails, side_file):
    extract = ("data", "-o", "f.npy")
    fails("also writes", "extract", "model.npz", *extract, "--names", side_file)
    shutil.copy("model.npz", side_file)
    fails("will not write over it", "extract", side_file, *extract)
    os.remove(side_file)
    os.link(paths[3], side_file)
    before = contents()
    fails("will not write over it", "extract", "model.npz", *extract)
    assert contents() == before


def test_a_report_spares_the_images_and_the_model(paths, fails):
    paths[0].rename("data/across/loss.png")
    before = contents()
    fails("loss.png: this command reads that file", "train", "data", "-o", "m", "--report", "data/across")
    fails("also writes", "train", "data", "-o", "filters.png", "--report", ".")
    assert contents() == before


def test_an_earlier_output_beside_the_data_is_replaced(arrays, run):
    Path("npy/out.csv").write_text("earlier")
    run("predict", "model.npz", "npy", "-o", "npy/out.csv")
    assert Path("npy/out.csv").read_text().startswith("name,")


@contextmanager
def appending_stdout_to(path):
    saved, python_stdout = os.dup(1), sys.stdout
    with open(path, "a") as sys.stdout:
        os.dup2(sys.stdout.fileno(), 1)
        try:
            yield sys.stdout.fileno()
        finally:
            os.dup2(saved, 1)
            os.close(saved)
            sys.stdout = python_stdout


@pytest.mark.parametrize(
    "name", ["-", "/dev/stdout", "/dev/fd/1", "/dev/fd/{}", "/proc/self/fd/{}", "link", "all.csv"]
)
def test_streams_are_appended_to(paths, run, name):
    if (name.startswith("/proc") and sys.platform != "linux") or (re.search("/fd/|link", name) and not POSIX):
        pytest.skip("this system has no such name")
    rows = run("predict", "model.npz", "data").out
    if POSIX:
        os.symlink("/dev/stdout", "link")
    Path("all.csv").write_text("earlier\n")
    with appending_stdout_to("all.csv") as descriptor:
        run("predict", "model.npz", "data", "-o", name.format(descriptor))
        print("later")
    assert Path("all.csv").read_text() == f"earlier\n{rows}later\n"


@posix_only
def test_a_descriptor_other_than_standard_output_is_appended_to(paths, run):
    Path("all.csv").write_text("earlier\n")
    with open("all.csv", "a") as stream:
        run("extract", "model.npz", "data", "-o", "f.npy", "--names", f"/dev/fd/{stream.fileno()}")
    assert Path("all.csv").read_text().startswith("earlier\nname\nacross/000.png\n")


def test_models_and_features_on_standard_output_are_whole(paths, run):
    with appending_stdout_to("piped.npz"):
        run("train", "data", "-o", "-")
    assert list(learn.load("piped.npz").predict(IMAGES)) == list(LABELS)
    Path("piped").write_bytes(b"earlier")
    with appending_stdout_to("piped"):
        run("extract", "model.npz", "data", "-o", "/dev/stdout")
    run("extract", "model.npz", "data", "-o", "f.npy")
    assert Path("piped").read_bytes() == b"earlier" + Path("f.npy").read_bytes()


def test_standard_output_may_not_be_an_input(paths, fails):
    before = contents()
    with appending_stdout_to("model.npz"):
        fails("standard output: this command reads that file", "predict", "model.npz", "data")
    assert contents() == before


@posix_only
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK])
def test_a_file_system_without_locks_modes_or_fsync(paths, run, monkeypatch, code):
    def unsupported(*args, **options):
        raise OSError(code, os.strerror(code))

    os.chmod("model.npz", 0o600)
    for name in ("fcntl.flock", "os.chmod", "os.fchmod", "os.fsync"):
        monkeypatch.setattr(name, unsupported)
    learn.save(learn.load("model.npz"), "model.npz")
    assert stat.S_IMODE(os.stat("model.npz").st_mode) == 0o600
    run("extract", "model.npz", "data", "-o", "f.npy")
    assert len(np.load("f.npy")) == 20


def test_the_null_device_swallows_an_output(paths, run):
    assert run("predict", "model.npz", "data", "-o", os.devnull).out == ""
    run("extract", "model.npz", "data", "-o", os.devnull, "--names", os.devnull)


def test_names_outside_ascii_and_line_ends_are_the_same_on_every_system(paths, tmp_path):
    os.rename("data/across", "data/横縞 é")
    os.rename("data", "données")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}

    def printed(*arguments):
        command = [sys.executable, "-m", "fastconv", *arguments]
        return subprocess.run(command, capture_output=True, env=environment, check=True).stdout

    assert "\\u6a2a\\u7e1e é".encode("cp1252") in printed("train", "données", "-o", "模型.npz")
    table = printed("predict", "模型.npz", "données")
    assert "\n横縞 é/000.png,横縞 é,".encode() in table and b"\r" not in table
    printed("extract", "模型.npz", "données", "-o", "特徴.npy", "--names", "名前.csv")
    assert len(np.load("特徴.npy")) == Path("名前.csv").read_bytes().count(b".png\n") == 20


windows_only = pytest.mark.skipif(os.name != "nt", reason="tests what only Windows does")


@windows_only
def test_an_output_that_is_open_elsewhere_stays_whole_and_the_work_is_kept(paths, run, fails):
    Path("f.npy").write_text("earlier")
    with open("f.npy"):
        fails("f.npy: it is open in a program", "predict", "model.npz", "data", "-o", "f.npy")
        fails("f.npy: it is open in a program", "extract", "model.npz", "data", "-o", "f.npy")
    assert Path("f.npy").read_text() == "earlier"
    assert "Resuming after 20 of 20" in run("extract", "model.npz", "data", "-o", "f.npy").err
    assert len(np.load("f.npy")) == 20 and not list(Path().glob("*.partial"))


@windows_only
def test_wildcards_are_expanded_where_the_shell_leaves_them(paths, run):
    assert run("predict", "model.npz", "data/*/00?.png").out.count(".png,") == 10
