"""Keeps a plugin from rotating the history out of the audit log with records that it can provoke at will."""

from collections import Counter
from dataclasses import dataclass, field

PROVOKED = frozenset({"denial", "connection", "ask"})
WINDOW = 3600.0  # seconds
WINDOW_BYTES = 256 << 10  # for each plugin and event
REPEATS = 50  # of one target, so that a retry loop leaves room for what else the plugin tries
_FRAME_BYTES = 170  # the sequence number and the two hashes


@dataclass
class Allowance:
    """What one plugin has written of one event since `opened`, and how much was only counted."""

    opened: float
    spent: int = 0
    repeats: Counter[str] = field(default_factory=Counter)
    untold: int = 0
    told: int = 0

    def admit(self, target: str, size: int) -> bool:
        if self.spent >= WINDOW_BYTES or self.repeats[target] >= REPEATS:
            self.untold += 1
            return False
        self.repeats[target] += 1
        self.spent += size + _FRAME_BYTES
        return True

    @property
    def worth_telling(self) -> bool:
        """At the 1st, 10th, 100th... so that a flood shows even if the gateway is killed during it."""
        return self.untold >= max(1, 9 * self.told)

    def take_untold(self) -> int:
        count, self.untold = self.untold, 0
        self.told += count
        return count
