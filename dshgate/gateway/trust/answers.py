"""The deployer's answers, kept as files that `approve` and `reject` write and gateways read.

An answer is about a subject: the digest of exactly what the deployer was shown. Whoever can write to the
state folder can write such a file, so once a key is trusted a yes counts only with its signature.
A no needs none.
"""

import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from dshgate.gateway.files import write_atomically
from dshgate.gateway.state import State
from dshgate.gateway.trust.signatures import Signer, is_signed, signed, trusted_keys

ID_DIGITS = 20  # of a subject, in an id: too many to find two things that share one


def subject_of(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def drop_older(folder: Path, seconds: float) -> None:
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - seconds:
                path.unlink()


class Answers:
    """With a `lifetime` in seconds they lapse; without one they stand until withdrawn."""

    def __init__(self, state: State, policy: Path, keys: Sequence[bytes], lifetime: float | None) -> None:
        self._state, self._policy, self._keys, self._lifetime = state, policy, keys, lifetime
        self._spent: dict[str, float] = {}  # nonce to expiry; out of reach of whoever edits the files

    @property
    def needs_signature(self) -> bool:
        return bool(trusted_keys(self._keys))

    def approve(self, subject: str, signer: Signer | None) -> None:
        statement: dict[str, object] = {
            "policy": str(self._policy),
            "subject": subject,
            "nonce": os.urandom(16).hex(),
            "expires": self._lifetime and time.time() + self._lifetime,
        }
        self._write(f"{subject}.yes", signed("approval", statement, signer) if signer else statement)

    def reject(self, subject: str) -> None:
        self._write(f"{subject}.no", {})
        self.withdraw(subject)

    def withdraw(self, subject: str) -> None:
        self._path(f"{subject}.yes").unlink(missing_ok=True)

    def is_rejected(self, subject: str) -> bool:
        try:
            since = self._path(f"{subject}.no").stat().st_mtime
        except FileNotFoundError:
            return False
        return self._lifetime is None or time.time() < since + self._lifetime

    def is_approved(self, subject: str) -> bool:
        return self._approval(subject) is not None

    def spend(self, subject: str) -> bool:
        """Use an approval up. Of all the gateways that try, one makes its receipt and gets True."""
        approval = self._approval(subject)
        if approval is None or (nonce := subject_of(approval.get("nonce"))) in self._spent:
            return False
        try:
            self._path(f"{nonce}.spent").touch(0o600, exist_ok=False)
        except FileExistsError:
            return False
        self._spent = {used: end for used, end in self._spent.items() if end > time.time()}
        self._spent[nonce] = approval["expires"]
        self.withdraw(subject)
        return True

    def _approval(self, subject: str) -> dict[str, Any] | None:
        try:
            approval = dict(json.loads(self._path(f"{subject}.yes").read_bytes()))
            if self._lifetime and not time.time() < approval["expires"]:
                return None
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            return None
        if (approval.get("policy"), approval.get("subject")) != (str(self._policy), subject):
            return None
        keys = trusted_keys(self._keys)
        return approval if not keys or is_signed("approval", approval, keys) else None

    def _path(self, name: str) -> Path:
        return (
            self._state.of_policy(self._policy, "approvals", "once" if self._lifetime else "lasting") / name
        )

    def _write(self, name: str, document: dict[str, object]) -> None:
        path = self._path(name)
        if self._lifetime:
            drop_older(path.parent, self._lifetime)
        write_atomically(path, json.dumps(document).encode(), 0o600)
