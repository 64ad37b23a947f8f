"""Random valid and invalid calls to every public kernel, each valid one checked against a reference.

    python tests/support/random_calls.py CALLS [FIRST_SEED]

Each seed draws one problem. It runs on every instruction set, with its arrays laid out anew each time,
and then with one argument spoiled. A failure prints the seed that repeats it.
"""

import sys
import traceback
import warnings
from collections import Counter

import numpy as np
from pooling_reference import VIEWS, stored_as
from random_problems import FAMILIES, Draw
from systems import fenced

from fastconv._core import machine

JUNK = [
    None,
    0,
    -1,
    -2,
    2**31,
    2**40,
    2**63,
    -(2**63),
    2**70,
    1.5,
    np.nan,
    np.inf,
    1j,
    True,
    "",
    "x",
    b"x",
    ...,
]
JUNK += [
    (),
    (0,),
    (1, -1),
    (2**40, 2**40),
    (1,) * 9,
    ((1, 2, 3),),
    [[]],
    {},
    np.ones(3),
    np.ones((0, 2), int),
]
SPOILED_ARRAYS = [
    lambda a: a[None, None],
    lambda a: a[(None,) * 9],
    lambda a: a[:0],
    lambda a: a[..., :0],
    lambda a: a[..., 1:],
    lambda a: a[1:],
    lambda a: a[0],
    lambda a: a.T,
    lambda a: a.flat[0],
    lambda a: np.concatenate([a, a], -1),
    lambda a: np.full(a.shape, np.nan),
    lambda a: np.ma.array(a, mask=True),
    *(lambda a, kind=kind: np.ones(a.shape, kind) for kind in ("f2", "g", "c8", "O", "U1", "m8[s]", "i4,i4")),
    lambda a: None,
    lambda a: "image.png",
    lambda a: [[1, 2], [3]],
]


def laid_out(value, draw):
    if not isinstance(value, np.ndarray):
        return value
    view = draw.pick(*VIEWS, "start", "end", "end")
    return fenced(value, view == "end") if view in ("start", "end") else stored_as(value.copy(), view)


def spoil(name, value, draw):
    if isinstance(value, np.ndarray):
        return draw.pick(*SPOILED_ARRAYS)(value)
    # The largest allowed step is valid, and must neither overflow nor take memory.
    return draw.pick(*JUNK, *[2**31 - 1] * 4 * ("stride" in name or name == "dilation"))


def run_seed(seed, counts):
    draw = Draw(seed)
    with warnings.catch_warnings(action="ignore"):  # the references warn of the NaNs that they are given
        problem = FAMILIES[seed % len(FAMILIES)](draw)
    call = None
    try:
        for supported in machine.SUPPORTED:
            machine.cap_instruction_set(supported.isa.name)
            call = {name: laid_out(value, draw) for name, value in problem.arguments.items()}
            problem.check(problem.function(**call, workers=draw.pick(1, 1, 2, 3)))
            counts["valid"] += 1
            for name, value in problem.arguments.items():
                assert not isinstance(value, np.ndarray) or np.array_equal(
                    call[name], value, equal_nan=True
                ), name
        for _ in range(2):
            call = problem.arguments | {"workers": 1}
            name = draw.pick(*call)
            call[name] = spoil(name, call[name], draw)
            try:
                with warnings.catch_warnings(action="ignore"):
                    problem.function(**call)
                counts["odd but accepted"] += 1
            except problem.refusals:
                counts["refused"] += 1
    except Exception as error:
        shown = {
            k: (v.dtype.str, v.shape, v.strides) if isinstance(v, np.ndarray) else v for k, v in call.items()
        }
        error.add_note(f"seed {seed}, {machine.active.isa.name}: {problem.function.__name__} {shown}")
        raise


def main(calls, seed=0):
    counts = Counter()
    while counts.total() < calls and counts["failed"] < 40:
        try:
            run_seed(seed, counts)
        except Exception as error:
            counts["failed"] += 1
            print("".join(traceback.format_exception(error, limit=-1)), flush=True)
        seed += 1
    print(f"{counts.total()} calls, up to seed {seed}: {dict(counts)}")
    return counts["failed"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
