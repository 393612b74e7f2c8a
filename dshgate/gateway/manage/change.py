"""One command's change to a policy and its lock: made alone, and written whole or not at all."""

import glob
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from dshgate.gateway.errors import BadUsage
from dshgate.gateway.files import locked, write_atomically
from dshgate.gateway.packages.store import Store
from dshgate.gateway.runtime.deployment import Deployment, parse, read_deployment
from dshgate.gateway.state import State
from dshgate.gateway.trust.audit import Audit
from dshgate.gateway.trust.lock import NEXT, Lock, Pin, dump_lock, lock_path
from dshgate.policy.editing import EditError, PolicyText
from dshgate.policy.models import PluginRules
from dshgate.policy.values import did_you_mean

_Write = tuple[Path, bytes]


def rules_of(deployment: Deployment, name: str) -> PluginRules:
    plugins = deployment.policy.plugins
    if name not in plugins:
        raise BadUsage(f"{deployment.path} has no plugin named {name}{did_you_mean(name, plugins)}")
    return plugins[name]


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _restore(path: Path, content: bytes | None) -> None:
    with suppress(OSError):
        if content is None:
            path.unlink()
        elif content != _content(path):
            write_atomically(path, content)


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

    def commit(self, first: Sequence[_Write] = ()) -> None:
        """`first` is what else must be written with it, or not at all."""
        plugins = self.deployment.policy.plugins
        lock = Lock(plugins={name: pin for name, pin in self.pins.items() if name in plugins})
        writes = self._writes(lock)
        self._write([*first, *writes])
        self.committed, self.written = True, bool(writes)
        self.deployment = replace(self.deployment, lock=lock)
        with closing(Audit(self.state, self.path)) as audit:
            for event, fields in self._events:
                audit.record(event, **fields)

    def _writes(self, lock: Lock) -> list[_Write]:
        """A kill between two of them may leave a pin that no entry uses, never an entry without its pin."""
        file, text = lock_path(self.path), self._text and bytes(self._text)
        if not text or text == self._read[self.path]:
            return [(file, dump_lock(lock))] if lock != self.before.lock else []
        both = dict(old := self.before.lock.plugins)
        for name, pin in lock.plugins.items():
            replaces = name in self.before.policy.plugins and old.get(name, pin) != pin
            both[name + NEXT if replaces else name] = pin
        before = [(file, dump_lock(Lock(plugins=both)))] if both != old else []
        after = [(file, dump_lock(lock))] if both != lock.plugins else []
        return [*before, (self.path, text), *after]

    def _write(self, writes: list[_Write]) -> None:
        for path in self._read:
            for draft in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 12}.tmp"):
                draft.unlink(missing_ok=True)  # left by a change that was killed
        for path in self._read.keys() & dict(writes):
            if _content(path) != self._read[path]:
                raise BadUsage(f"{path} was edited meanwhile, so nothing was written; run the command again")
        with ExitStack() as undo:
            for path, data in writes:
                undo.callback(_restore, path, _content(path))
                try:
                    write_atomically(path, data)
                except OSError as error:
                    raise BadUsage(f"cannot write {path}: {error.strerror}; nothing was changed") from None
            undo.pop_all()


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
