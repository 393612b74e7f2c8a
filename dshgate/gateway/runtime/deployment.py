"""A policy with its lock, read at one moment."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dshgate.gateway.errors import BadUsage
from dshgate.gateway.state import State
from dshgate.gateway.trust import records, signatures
from dshgate.gateway.trust.lock import Lock, lock_path, parse_lock, settled
from dshgate.policy.models import Policy
from dshgate.policy.parsing import PolicyError, parse_policy

_MOST_READ = 2 << 20  # past the parser's limit, so that it is the one to refuse


@dataclass(frozen=True, eq=False)
class Deployment:
    path: Path
    policy: Policy
    lock: Lock
    state: State
    forbidden: Sequence[Path] = ()  # the host's own folders, which no grant may reach


def parse(data: bytes, path: Path) -> Policy:
    try:
        return parse_policy(data, path, Path.home())
    except PolicyError as error:
        raise BadUsage(str(error)) from None


def _read(path: Path) -> tuple[bytes, bytes | None]:
    try:
        with path.open("rb") as policy:
            lock = lock_path(path)
            return policy.read(_MOST_READ), lock.read_bytes() if lock.exists() else None
    except OSError as error:
        raise BadUsage(f"cannot read {error.filename}: {error.strerror}") from None


def _parsed(path: Path, policy: bytes, lock: bytes | None) -> tuple[Policy, Lock]:
    parsed = parse(policy, path)
    return parsed, Lock() if lock is None else settled(parse_lock(lock, lock_path(path)), parsed)


def read_deployment(path: Path, state: State) -> Deployment:
    """For looking and editing. Nothing may launch from this alone."""
    return Deployment(path, *_parsed(path, *_read(path)), state)


def open_deployment(
    path: Path, state: State, keys: Sequence[bytes] = (), forbidden: Sequence[Path] = ()
) -> Deployment:
    """For launching: the policy is recorded, and signed if any key is trusted."""
    policy, lock = _read(path)
    deployment = Deployment(path, *_parsed(path, policy, lock), state, forbidden)
    records.require_recorded(state, path)
    signatures.verify(path, policy, lock or b"", signatures.trusted_keys(keys))
    return deployment
