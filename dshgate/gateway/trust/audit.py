"""The audit log: what gateways and commands record, and reading it back."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any

from dshgate.gateway.errors import Refused
from dshgate.gateway.files import locked, write_atomically
from dshgate.gateway.state import State
from dshgate.gateway.trust.audit_chain import Chain, encode_fields, parse_line
from dshgate.gateway.trust.audit_files import LOG_NAME, Appender, Reader
from dshgate.gateway.trust.audit_flood import PROVOKED, WINDOW, Allowance

KEY_NAME = "audit.key"
MAX_BACKLOG = 1000  # records kept in memory while the log cannot be written


class Audit:
    """Opens the log at its first record. Safe across threads; a failing disk never fails the caller."""

    def __init__(self, state: State, policy: Path) -> None:
        self._state = state
        self._policy = str(policy)
        self._mutex = threading.Lock()
        self._appender: Appender | None = None
        self._allowances: dict[tuple[str, str], Allowance] = {}
        self._backlog: deque[bytes] = deque()
        self._lost = 0
        self._failing = False

    def record(self, event: str, **fields: object) -> None:
        members = self._encode(event, **fields)
        with self._mutex:
            if event not in PROVOKED or self._admit(event, fields, len(members)):
                self._append(members)

    def digest(self, data: bytes) -> str:
        """Keyed, so that whoever is given the log cannot try guesses at a short argument."""
        return blake2b(data, key=self._key, digest_size=16).hexdigest()

    def close(self) -> None:
        with self._mutex:
            for (plugin, event), allowance in self._allowances.items():
                self._tell(plugin, event, allowance)
            self._flush()
            if self._appender:
                self._appender.close()
            self._appender = None

    @cached_property
    def _key(self) -> bytes:
        key = os.urandom(32)
        with suppress(OSError):  # with a full disk, digests still hide; they only stop being comparable
            path = self._state.folder() / KEY_NAME
            if not path.exists():
                with locked(self._state.folder("locks", "audit-key")):
                    if not path.exists():
                        write_atomically(path, key, 0o600)
            key = path.read_bytes()[: blake2b.MAX_KEY_SIZE]
        return key

    def _encode(self, event: str, **fields: object) -> bytes:
        now = datetime.now(UTC)
        return encode_fields({"time": now, "event": event, "policy": self._policy, **fields})

    def _admit(self, event: str, fields: dict[str, object], size: int) -> bool:
        plugin, now = str(fields.get("plugin", "")), time.monotonic()
        allowance = self._allowances.get((plugin, event))
        if allowance is None or now - allowance.opened >= WINDOW:
            if allowance:
                self._tell(plugin, event, allowance)
            allowance = self._allowances[plugin, event] = Allowance(now)
        if allowance.admit(f"{fields.get('kind')} {fields.get('target')}", size):
            return True
        if allowance.worth_telling:
            self._tell(plugin, event, allowance)
        return False

    def _tell(self, plugin: str, event: str, allowance: Allowance) -> None:
        if count := allowance.take_untold():
            self._append(self._encode("suppressed", plugin=plugin, of=event, count=count))

    def _append(self, members: bytes) -> None:
        if self._backlog:
            self._flush()
        if len(self._backlog) < MAX_BACKLOG and not self._lost:
            self._backlog.append(members)
            self._flush()
        else:
            self._lost += 1

    def _flush(self) -> None:
        try:
            while self._backlog:
                self._appender = self._appender or Appender(self._state, self._encode)
                self._appender.append(self._backlog[0])
                self._backlog.popleft()
                if self._lost and not self._backlog:
                    self._backlog.append(self._encode("lost", count=self._lost))
                    self._lost = 0
            self._failing = False
        except OSError as error:
            if not self._failing:
                path = self._state.root / LOG_NAME
                logging.getLogger("dshgate").warning("dshgate: cannot write to %s: %s", path, error.strerror)
            self._failing = True


def read_records(state: State) -> Iterator[dict[str, Any]]:
    """Oldest first. Damaged lines are passed over; `dshgate audit --verify` names them."""
    with closing(Reader(state)) as reader:
        for _, _, line in reader.lines():
            try:
                record = parse_line(line)
            except ValueError:
                continue
            yield record


def verify_log(state: State, expected: str | None = None) -> tuple[Chain, int]:
    """The chain and the size of an unfinished last record. Raises Refused, naming the first bad record."""
    chain, found = Chain(), expected is None
    with closing(Reader(state)) as reader:
        for file, number, line in reader.lines():
            try:
                record = chain.extend(line)
            except ValueError as error:
                place = f"record {chain.head.seq + 1} (line {number} of {state.root / file})"
                raise Refused(f"the audit chain is broken at {place}: {error}") from None
            found = found or expected in (record["hash"], record["prev"])
    if chain.first > chain.kept_from:
        missing = f"records before {chain.first} are gone, and no rotation dropped them"
        raise Refused(f"the audit chain is broken at record {chain.kept_from}: the {missing}")
    if not found:
        causes = "the log was cut short or rewritten, or has rotated past it"
        raise Refused(f"no record in the audit chain has the hash {expected}: {causes}")
    return chain, reader.torn_bytes
