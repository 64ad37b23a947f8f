"""The commands' arguments. Nothing heavy is imported here, so that --help and `info` need no extra."""

import argparse

import fastconv as fc
from fastconv._core.system import STDOUT

_MAX_SIDE = 4096
_DATA_HELP = "a folder per class, images with --labels, or .npy, .npz, .mat, IDX or STL-10 files"


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def fraction(text: str) -> float:
    if not 0 <= float(text) < 1:
        raise ValueError(text)
    return float(text)


def size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    sides = count(height), count(width or height)
    if max(sides) > _MAX_SIDE:
        raise argparse.ArgumentTypeError(f"a side may have at most {_MAX_SIDE} pixels")
    return sides


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise ValueError(text)
    return int(text)


def encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise ValueError(text) from None
    return text


def output(text: str) -> str:
    if not text:
        raise ValueError(text)
    return STDOUT if text == "-" else text


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fastconv",
        description="Speed up SciPy's filters in a program, or learn image features and predict with them.",
    )
    parser.add_argument("--version", action="version", version=f"fastconv {fc.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=name != "run")

    run = command("run", "run a Python program with SciPy's filters on fastconv")
    demo = command("demo", "run the whole pipeline on a bundled sample, offline")
    train = command("train", "learn a classifier or a regression, and print its held-out score")
    predict = command("predict", "print a CSV of each image's label and probability, or its values")
    extract = command("extract", "stream pooled features into an .npy file; run it again to resume")
    command("info", "print the version, instruction set and threads")

    run.usage = "%(prog)s [--profile] [--inexact] [--threads N] (SCRIPT | -m MODULE) [ARGS ...]"
    run.add_argument("--profile", action="store_true", help="print which calls ran where, and their time")
    run.add_argument("--inexact", action="store_true", help="let ndimage sum in float32, or by FFT")
    run.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    run.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and its own arguments")

    train.add_argument("data", metavar="DATA", help=_DATA_HELP)
    train.add_argument(
        "-o", "--output", type=output, metavar="MODEL", required=True, help="the model file to write (.npz)"
    )
    train.add_argument(
        "--preset",
        choices=("fast", "accurate", "ufldl", "lenet5"),
        help="default: fast, or ufldl with --filters",
    )
    train.add_argument("--classes", metavar="A,B", help="use only these classes")
    train.add_argument("--filters", metavar="MAT", help="use the filters in the exercise's STL10Features.mat")
    train.add_argument(
        "--labels", metavar="CSV", help="a table of file names and labels, or an .npy of labels"
    )
    train.add_argument("--name-column", metavar="C", help="default: the column that names the images")
    train.add_argument(
        "--label-column",
        metavar="C",
        action="append",
        default=[],
        help="the column of labels, or several targets as A,B",
    )
    train.add_argument("--encoding", type=encoding, help="of the CSV files, such as cp1252 (default: utf-8)")
    train.add_argument("--task", choices=("classify", "regress"), help="default: classify")
    train.add_argument(
        "--class-weight",
        choices=("balanced", "none"),
        help="default: balanced if the classes are very uneven",
    )
    train.add_argument(
        "--test", metavar="DATA", help="images to score on (default: DATA's test split, if any)"
    )
    train.add_argument("--test-labels", metavar="CSV", help="labels of the test images, if not in --labels")
    train.add_argument(
        "--holdout",
        type=fraction,
        default=0.2,
        help="share to score on if there is no test split (default: 0.2)",
    )
    train.add_argument(
        "--size", type=size, metavar="H[xW]", help="resize to this (default: about 96 at most)"
    )
    train.add_argument("--seed", type=seed, default=0, help="default: 0")

    for applying in (predict, extract):
        applying.add_argument("model", metavar="MODEL", help="a file that `fastconv train` wrote")
        applying.add_argument(
            "images", metavar="IMAGES", nargs="+", help="image files, a folder or an array file"
        )
        applying.add_argument(
            "--split", choices=("train", "validation", "test", "unlabeled"), help="if IMAGES has several"
        )
    predict.add_argument(
        "-o", "--output", type=output, metavar="CSV", help="write here instead of standard output"
    )
    extract.add_argument(
        "-o", "--output", type=output, metavar="NPY", required=True, help="the features file to write"
    )
    extract.add_argument(
        "--names", type=output, metavar="CSV", help="also write the name of each row's image"
    )

    for reporting in (demo, train):
        reporting.add_argument("--report", metavar="DIR", help="write pictures of what was learned here")
    for reading in (train, predict, extract):
        reading.add_argument(
            "--layout", choices=("NHWC", "NCHW"), help="of .npy and .npz images (default: NHWC)"
        )
        reading.add_argument(
            "--skip-unreadable",
            action="store_true",
            help="list unreadable image files and go on without them",
        )
        reading.add_argument("--fill-nan", action="store_true", help="take NaN in array files for no data")
        reading.add_argument(
            "--unchecked", action="store_true", help="accept pixels on a scale unlike the training images'"
        )
    for working in (run, demo, train, predict, extract):
        working.add_argument("--threads", type=count, metavar="N", help="default: every usable core")
    return parser
