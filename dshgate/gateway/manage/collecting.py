"""Frees the store of what no recorded lock, previous pin or running gateway uses."""

from dshgate.gateway.errors import Refused
from dshgate.gateway.manage.change import no_changes
from dshgate.gateway.manage.history import previous_locks
from dshgate.gateway.packages.store import Store
from dshgate.gateway.state import State
from dshgate.gateway.trust.lock import lock_path, parse_lock
from dshgate.gateway.trust.records import recorded_policies


def _pinned_hashes(state: State) -> set[str]:
    hashes = set()
    for policy in recorded_policies(state):
        if not (policy.exists() or lock_path(policy).exists()):
            continue
        for path in (lock_path(policy), *previous_locks(state, policy)):
            if path.exists():
                pins = parse_lock(path.read_bytes(), path).plugins.values()
                hashes |= {package.sha256 for pin in pins for package in pin.packages}
    return hashes


def collect(state: State) -> tuple[int, int]:
    """The entries and the bytes freed."""
    with no_changes(state):
        try:
            keep = _pinned_hashes(state)
        except (Refused, OSError) as error:
            raise Refused(f"nothing was freed, since what one lock uses is unknown: {error}") from None
        return Store(state).collect(keep)
