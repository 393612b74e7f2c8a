"""One command's change to a policy and its lock: made alone, and written whole or not at all."""

import glob
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from dshgate.gateway.errors import BadUsage
from dshgate.gateway.files import locked, write_atomically
from dshgate.gateway.packages.store import Store
from dshgate.gateway.runtime.deployment import Deployment, parse, read_deployment
from dshgate.gateway.state import State
from dshgate.gateway.trust.audit import Audit
from dshgate.gateway.trust.lock import Lock, Pin, dump_lock, lock_path
from dshgate.policy.editing import EditError, PolicyText
from dshgate.policy.models import PluginRules
from dshgate.policy.values import did_you_mean


def rules_of(deployment: Deployment, name: str) -> PluginRules:
    plugins = deployment.policy.plugins
    if name not in plugins:
        raise BadUsage(f"{deployment.path} has no plugin named {name}{did_you_mean(name, plugins)}")
    return plugins[name]


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


class Change:
    """`deployment` shows the edits so far. Nothing reaches the disk before `commit`."""

    def __init__(self, path: Path, state: State) -> None:
        self.path, self.state = path, state
        self.progress: Callable[[str], None] = lambda _: None
        self.store = Store(state)
        self._read = {file: _content(file) for file in (path, lock_path(path))}
        self.deployment = read_deployment(path, state)
        self.before = self.deployment
        self.pins = dict(self.deployment.lock.plugins)
        self.committed = self.written = False
        self._text: PolicyText | None = None
        self._events: list[tuple[str, dict[str, object]]] = []

    @contextmanager
    def editing(self) -> Iterator[PolicyText]:
        self._text = self._text or PolicyText(self._read[self.path] or b"")
        try:
            yield self._text
        except EditError as error:
            raise BadUsage(f"{self.path}: {error}") from None
        self.deployment = replace(self.deployment, policy=parse(bytes(self._text), self.path))

    def pin(self, name: str, pin: Pin, cause: str) -> None:
        if self.pins.get(name) != pin:
            self.pins[name] = pin
            hashes = {"sha256": pin.packages[0].sha256, "tools_sha256": pin.tools_sha256}
            self.audit("pin", plugin=name, cause=cause, source=pin.packages[0].source, **hashes)

    def audit(self, event: str, **fields: object) -> None:
        """Recorded once the change is written."""
        self._events.append((event, fields))

    def commit(self) -> None:
        plugins = self.deployment.policy.plugins
        lock = Lock(plugins={name: pin for name, pin in self.pins.items() if name in plugins})
        files = {lock_path(self.path): dump_lock(lock)} if lock != self.before.lock else {}
        if self._text and bytes(self._text) != self._read[self.path]:
            files[self.path] = bytes(self._text)
        # A kill between the two writes leaves a pin that no entry uses, never an entry without its pin.
        removing = not plugins.keys() >= self.before.policy.plugins.keys()
        self._write(dict(reversed(files.items())) if removing else files)
        self.committed, self.written = True, bool(files)
        self.deployment = replace(self.deployment, lock=lock)
        with closing(Audit(self.state, self.path)) as audit:
            for event, fields in self._events:
                audit.record(event, **fields)

    def _write(self, files: dict[Path, bytes]) -> None:
        for path in self._read:
            for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 12}.tmp"):
                draft.unlink(missing_ok=True)  # left by a change that was killed
        for path in files:
            if _content(path) != self._read[path]:
                raise BadUsage(f"{path} was edited meanwhile, so nothing was written; run the command again")
        done: list[Path] = []
        try:
            for path, data in files.items():
                write_atomically(path, data)
                done.append(path)
        except OSError as error:
            for written in done:
                with suppress(OSError):
                    old = self._read[written]
                    written.unlink() if old is None else write_atomically(written, old)
            raise BadUsage(f"cannot write {path}: {error.strerror}; nothing was changed") from None


@contextmanager
def changing(path: Path, state: State, dry_run: bool = False) -> Iterator[Change]:
    """Other changes to this policy wait, and so does `gc`. What was stored stays only if it is committed."""
    with locked(state.folder("changing"), shared=True), locked(state.of_policy(path, "changing")):
        change, late_failure = Change(path, state), None
        with change.store.transaction(keep=not dry_run):
            try:
                yield change
            except BaseException as error:
                if not change.committed:
                    raise
                late_failure = error  # such as a closed pipe: the lock already names what was stored
        if late_failure:
            raise late_failure


@contextmanager
def no_changes(state: State) -> Iterator[None]:
    with locked(state.folder("changing")):
        yield
