"""The fuzzers' seeds as ordinary tests. An input that once broke a parser stays among them."""

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_and_their_beginnings_hold(name):
    check, seeds = TARGETS[name]
    for seed in seeds:
        for length in range(len(seed), -1, -7):
            check(seed[:length])
