from collections import Counter

import pytest
from random_calls import run_seed
from random_problems import FAMILIES

from fastconv._core import machine


@pytest.mark.parametrize("family", range(len(FAMILIES)), ids=[family.__name__ for family in FAMILIES])
def test_a_slice_of_the_random_calls(family):
    previous, counts = machine.active.isa.name, Counter()
    try:
        for seed in range(family, 60 * len(FAMILIES), len(FAMILIES)):
            run_seed(seed, counts)
    finally:
        machine.cap_instruction_set(previous)
    assert counts["refused"] > 40
