"""The content-addressed store of read-only packages, from which every plugin runs.

    store/<sha256>/package/   the tree
    store/<sha256>/seal       see seal.py
    staging/<random>/         work in progress, locked by its process and swept once that is gone

An entry arrives and leaves by one rename, so it is whole or absent. A shared lock on its folder means
"in use". The lock on `store/` orders the brief steps that add, hold and remove entries.
"""

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from dshgate.gateway.errors import Refused
from dshgate.gateway.files import locked, write_atomically
from dshgate.gateway.packages import seal
from dshgate.gateway.packages.names import quoted
from dshgate.gateway.packages.removal import delete_folder
from dshgate.gateway.packages.tree import Tree, file_digests, tree_hash, walk
from dshgate.gateway.state import State

_SHA256 = re.compile(r"[0-9a-f]{64}")
_TREE, _SEAL = "package", "seal"
# In an entry that only open transactions of one process have asked for, which may therefore take it back.
_UNSHARED = "unshared"
_PROCESS = os.urandom(16)  # what that file holds; unlike a pid, it is never used again


@dataclass
class _Transaction:
    added: list[Path] = field(default_factory=list)
    held: set[str] = field(default_factory=set)
    holds: ExitStack = field(default_factory=ExitStack)


_transaction: ContextVar[_Transaction | None] = ContextVar("transaction", default=None)


@contextmanager
def _claim(folder: Path) -> Iterator[bool]:
    """Lock the folder unless it is in use or gone. Only under the store's lock."""
    with ExitStack() as stack:
        try:
            stack.callback(os.close, fd := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            claimed = True
        except (BlockingIOError, FileNotFoundError, NotADirectoryError):
            claimed = False
        yield claimed


def _is_unshared(entry: Path) -> bool:
    try:
        return (entry / _UNSHARED).read_bytes() == _PROCESS
    except FileNotFoundError:
        return False


def _discard(folder: Path) -> int:
    """What cannot be deleted now must not fail the work in hand; the next sweep tries again."""
    try:
        return delete_folder(folder)
    except OSError:
        return 0


class Store:
    def __init__(self, state: State) -> None:
        self.state = state

    def path(self, sha256: str) -> Path:
        return self._entry(sha256) / _TREE

    def verify(self, sha256: str) -> Path:
        """The entry's tree, if it holds exactly the pinned bytes."""
        root = self.path(sha256)
        if seal.fits(root.with_name(_SEAL), root, sha256):
            return root
        if root.is_symlink() or not root.is_dir():
            raise Refused(f"the pinned code {sha256[:12]} is not in the store; run `dshgate pin`")
        fresh = None
        with suppress(OSError):  # on a full or read-only disk, the next launch only hashes again
            fresh = seal.make(root, sha256, (path for path, _ in walk(root)))
        if (found := tree_hash(file_digests(root))) != sha256:
            raise Refused(
                f"the stored code was changed: {root} has sha256 {found}, but {sha256} is pinned; "
                "`dshgate pin` restores it from the source"
            )
        if fresh:
            with suppress(OSError):
                write_atomically(root.with_name(_SEAL), fresh)
        return root

    def is_intact(self, sha256: str) -> bool:
        try:
            self.verify(sha256)
        except (Refused, OSError):
            return False
        return True

    def adopt(self, sha256: str) -> bool:
        """Whether the entry is intact. If it is there, no other process can take it back any more."""
        with self._locked(), suppress(FileNotFoundError):
            self._use(self._entry(sha256))
        return self.is_intact(sha256)

    @contextmanager
    def hold(self, sha256: str) -> Iterator[None]:
        """Nothing removes the entry meanwhile. Whether it is there at all is for `verify` to say."""
        with ExitStack() as stack:
            with self._locked(), suppress(FileNotFoundError):
                stack.enter_context(locked(self._entry(sha256), shared=True))
            yield

    @contextmanager
    def transaction(self, *, keep: bool = True) -> Iterator[None]:
        """Entries first added inside are taken back on an exception, or always if `keep` is false."""
        outer, own = _transaction.get(), _Transaction()
        token = _transaction.set(own)
        kept = False
        try:
            yield
            kept = keep
        finally:
            _transaction.reset(token)
            if kept and outer:
                outer.added += own.added
                outer.holds.enter_context(own.holds.pop_all())
            elif kept:
                for entry in own.added:
                    (entry / _UNSHARED).unlink(missing_ok=True)
            own.holds.close()
            if own.added and not kept:
                self._remove(own.added, _is_unshared)

    def add(self, fill: Callable[[Tree], None], expected: str | None = None) -> str:
        """Store what `fill` writes, and give its hash. A tree that is not as `expected` is not stored."""
        with self.scratch() as scratch:
            draft = scratch / "entry"
            (draft / _TREE).mkdir(0o700, parents=True)
            fd = os.open(draft / _TREE, os.O_PATH | os.O_DIRECTORY)
            try:
                tree = Tree(fd)
                fill(tree)
                sha256 = tree.finish()
            finally:
                os.close(fd)
            if expected in (None, sha256):
                (draft / _SEAL).write_bytes(seal.make(draft / _TREE, sha256, (*tree.folders, *tree.digests)))
                self._publish(draft, sha256)
        return sha256

    def collect(self, keep: set[str]) -> tuple[int, int]:
        """Drop every entry that is neither kept nor held. Gives the entries and the bytes freed."""
        return self._remove(list(self.state.folder("store").iterdir()), lambda entry: entry.name not in keep)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private folder on the store's file system, deleted afterwards whatever it holds."""
        self._sweep()
        folder = self._staging_place()
        with ExitStack() as stack:
            with self._locked():
                folder.mkdir(0o700)
                stack.enter_context(locked(folder))
            stack.callback(_discard, folder)
            yield folder

    def _staging_place(self) -> Path:
        return self.state.folder("staging") / os.urandom(8).hex()

    def _sweep(self) -> int:
        """Delete what nobody holds in `staging/`, and give the bytes freed."""
        freed = 0
        for folder in self.state.folder("staging").iterdir():
            with ExitStack() as stack:
                with self._locked():
                    claimed = stack.enter_context(_claim(folder))
                freed += _discard(folder) if claimed else 0
        return freed

    def _publish(self, draft: Path, sha256: str) -> None:
        entry = self._entry(sha256)
        with self._locked():
            if not entry.exists():
                (draft / _UNSHARED).write_bytes(_PROCESS)
                draft.rename(entry)
            elif not self.is_intact(sha256):
                self._repair(entry, draft)
            self._use(entry)

    def _use(self, entry: Path) -> None:
        """Only under the store's lock."""
        transaction = _transaction.get()
        if transaction and _is_unshared(entry):
            transaction.added.append(entry)
        else:
            (entry / _UNSHARED).unlink(missing_ok=True)
        if transaction and entry.name not in transaction.held:
            transaction.holds.enter_context(locked(entry, shared=True))
            transaction.held.add(entry.name)

    def _repair(self, entry: Path, draft: Path) -> None:
        """Swap the trees and keep the entry's folder, on which running gateways have their holds."""
        for old, new in ((entry / _TREE, draft / "damaged"), (draft / _TREE, entry / _TREE)):
            if old.is_dir() and not old.is_symlink():
                old.chmod(0o755)  # a folder that moves has its `..` rewritten
            with suppress(FileNotFoundError):
                old.rename(new)
        (entry / _TREE).chmod(0o555)

    def _remove(self, entries: list[Path], unwanted: Callable[[Path], bool]) -> tuple[int, int]:
        """Makes no file or folder, so that it can free a full disk."""
        removed = 0
        with self._locked():
            for entry in entries:
                with _claim(entry) as claimed:
                    if claimed and _SHA256.fullmatch(entry.name) and unwanted(entry):
                        entry.rename(self._staging_place())
                        removed += 1
        return removed, self._sweep()

    def _entry(self, sha256: str) -> Path:
        if not _SHA256.fullmatch(sha256):
            raise Refused(f"{quoted(sha256)} is not a sha256")
        return self.state.root.joinpath("store", sha256)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with locked(self.state.folder("store")):
            yield
