"""The fuzzers' seeds, and every input that once broke a parser, as ordinary tests."""

import pytest

from tests.fuzz.targets import TARGETS

FINDINGS = {}


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_and_their_beginnings_hold(name):
    check, seeds = TARGETS[name]
    for seed in seeds:
        for length in range(len(seed), -1, -7):
            check(seed[:length])


@pytest.mark.parametrize(("name", "data"), FINDINGS.values(), ids=FINDINGS)
def test_finding_stays_fixed(name, data):
    TARGETS[name][0](data)
