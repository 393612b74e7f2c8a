"""What changes between two pins of a plugin, as lines for the person who must accept it."""

import difflib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dshgate.gateway.errors import Refused
from dshgate.gateway.packages.store import Store
from dshgate.gateway.packages.tree import file_digests
from dshgate.gateway.text import clipped, visible
from dshgate.gateway.trust.lock import Pin, PinnedPackage
from dshgate.policy.quantities import KIB

# Of a summary; the full form leaves out nothing.
MAX_FILES = 200
MAX_LINES_OF_ONE = 80
MAX_LINES = 600
MAX_LINE_LENGTH = 240
MAX_COMPARED_BYTES = 256 * KIB
# Beyond this, matching lines could take minutes, so the changed stretch is shown whole.
MAX_MATCHED_LINES = 3000

_FULL_HINT = "--full shows all"
_SCRIPTS = (".js", ".mjs", ".cjs", ".ts", ".mts", ".cts", ".sh", ".py")


def changed_lines(old: str, new: str, context: int = 2) -> list[str]:
    """A unified diff's hunks. Lines end only at \\n, so that no other character can fake one."""
    before, after = (text.removesuffix("\n").split("\n") if text else [] for text in (old, new))
    same = _common(before, after)
    tail = _common(before[same:][::-1], after[same:][::-1])
    gone, come = before[same : len(before) - tail], after[same : len(after) - tail]
    if min(len(gone), len(come)) > MAX_MATCHED_LINES:
        lines = [
            f"@@ from line {same + 1} @@",
            *(f"-{line}" for line in gone),
            *(f"+{line}" for line in come),
        ]
    else:
        lines = list(difflib.unified_diff(before, after, n=context, lineterm=""))[2:]
    return [visible(line.removesuffix("\r"), keep="\t") for line in lines]


def _common(one: list[str], other: list[str]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [
        ("added" if key not in old else "removed" if key not in new else "changed", key)
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]


def _label(package: PinnedPackage) -> str:
    return visible(" ".join(filter(None, (package.name, package.version, package.sha256[:12]))))


def _spread(schema: dict[str, Any]) -> str:
    return json.dumps(schema, indent=2, ensure_ascii=False, sort_keys=True)


def _texts(pin: Pin) -> dict[str, dict[str, str]]:
    """Each kind of registration, by name, as text to compare."""
    return {
        "tool": {tool.name: f"{tool.description}\n{_spread(tool.parameters)}" for tool in pin.tools},
        "hook": dict.fromkeys(pin.hooks, ""),
        "listener": dict.fromkeys(pin.listeners, ""),
        "prompt": {"text": ""} if pin.prompt else {},
        "skill": {skill.name: f"{skill.description}\n{skill.content}" for skill in pin.skills},
        "command": {command.name: command.description for command in pin.commands},
    }


class Differences:
    def __init__(self, store: Store, full: bool) -> None:
        self._store, self._full = store, full
        self._room = MAX_LINES

    def between(self, old: Pin, new: Pin) -> Iterator[str]:
        before, after = _texts(old), _texts(new)
        for kind in before:
            for how, name in _changes(before[kind], after[kind]):
                yield f"{how} {kind} {visible(name)}"
                if how != "removed":
                    yield from self._text(before[kind].get(name, ""), after[kind][name])
        yield from self._package(old.packages[0], new.packages[0])
        was, now = ({package.source: package for package in pin.packages[1:]} for pin in (old, new))
        for how, source in _changes(was, now):
            if how == "changed":
                yield from self._package(was[source], now[source])
            else:
                yield f"{how} package {visible(source)}"

    def _package(self, old: PinnedPackage, new: PinnedPackage) -> Iterator[str]:
        if old.source != new.source:
            yield f"changed source {visible(old.source)} -> {visible(new.source)}"
        if _label(old) == _label(new) and old.sha256 == new.sha256:
            return
        yield f"changed package {_label(old)} -> {_label(new)}"
        if old.sha256 and new.sha256:
            try:
                yield from self._files(self._store.verify(old.sha256), self._store.verify(new.sha256))
            except Refused as error:
                yield f"its files cannot be compared: {error}"

    def _files(self, old: Path, new: Path) -> Iterator[str]:
        changes = _changes(file_digests(old), file_digests(new))
        own = [change for change in changes if self._full or not change[1].startswith("node_modules/")]
        for how, path in own if self._full else own[:MAX_FILES]:
            yield f"{how} file {visible(path)}"
            if how != "removed":
                yield from self._file(old / path if how == "changed" else None, new / path)
        if not self._full:
            if len(own) > MAX_FILES:
                yield f"and {len(own) - MAX_FILES} more files; {_FULL_HINT}"
            counts = Counter(_dependency(path) for _, path in changes if path.startswith("node_modules/"))
            for name, count in counts.items():
                yield f"changed dependency {visible(name)}: {count} of its files differ; {_FULL_HINT}"

    def _file(self, old: Path | None, new: Path) -> Iterator[str]:
        size = max(path.stat().st_size for path in (old, new) if path)
        if not self._full and (size > MAX_COMPARED_BYTES or self._room <= 0):
            yield f"    (not shown; {_FULL_HINT})"
            return
        before, after = old.read_bytes() if old else b"", new.read_bytes()
        # Node runs a script whatever bytes its comments hold, so no byte may hide one.
        if b"\0" in after and new.suffix not in _SCRIPTS and not self._full:
            yield f"    (binary; {_FULL_HINT})"
        else:
            yield from self._text(*(data.decode(errors="backslashreplace") for data in (before, after)))

    def _text(self, old: str, new: str) -> Iterator[str]:
        lines = changed_lines(old, new)
        if not self._full:
            shown = [clipped(line, MAX_LINE_LENGTH) for line in lines[: min(MAX_LINES_OF_ONE, self._room)]]
            self._room -= len(shown)
            lines = shown if shown == lines else [*shown, f"(cut short; {_FULL_HINT})"]
        yield from (f"    {line}" for line in lines)


def _dependency(path: str) -> str:
    parts = path.split("/")
    return "/".join(parts[1 : 3 if parts[1].startswith("@") else 2])
