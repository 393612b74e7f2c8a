"""Samples taken in turns, and what they come to."""

import time
from dataclasses import dataclass
from statistics import median, quantiles

MIB = 1 << 20
_PAUSE_SECONDS = 0.03  # so that what one contender leaves running is not charged to the next


class Unmeasurable(Exception):
    """A peer is missing, or a contender gave a wrong answer."""


def expect(found, wanted):
    if found != wanted:
        raise Unmeasurable(f"a wrong answer: {found!r:.300}, and not {wanted!r:.100}")


def since(start):
    return 1000 * (time.perf_counter() - start)


def milliseconds(action, *args):
    start = time.perf_counter()
    action(*args)
    return since(start)


def in_turns(contenders, rounds, warm_up=1):
    """{name: samples}, from {name: a function that takes one}. Each round starts with another contender."""
    names, samples = list(contenders), {name: [] for name in contenders}
    for number in range(warm_up + rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(_PAUSE_SECONDS)
            samples[name].append(contenders[name]())
    return {name: taken[warm_up:] for name, taken in samples.items()}


def spread(samples):
    """Half the interquartile range, as a share of the median."""
    if len(samples) < 3 or not median(samples):
        return None
    low, middle, high = quantiles(samples, method="inclusive")
    return (high - low) / 2 / middle


@dataclass(frozen=True)
class Comparison:
    """`wanted` is the least advantage that meets the target, and `limit` the highest figure that does."""

    case: str
    ours: list[float]
    peer: str
    theirs: list[float]
    wanted: float | None = None
    limit: float | None = None
    unit: str = "ms"

    @property
    def advantage(self):
        """How many times better than the peer."""
        ratio = median(self.theirs) / median(self.ours)
        return 1 / ratio if self.unit.endswith("/s") else ratio

    @property
    def goal(self):
        """The target, as an advantage."""
        return median(self.theirs) / self.limit if self.limit else self.wanted

    @property
    def met(self):
        return self.goal and self.advantage >= self.goal


@dataclass(frozen=True)
class Growth:
    """One cost at the usual size and at a larger one, which may be at most `most` times as high."""

    case: str
    usual: list[float]
    large: list[float]
    unit: str = "ms"
    most: float | None = 10

    @property
    def factor(self):
        return median(self.large) / median(self.usual)

    @property
    def met(self):
        return self.most and self.factor <= self.most
