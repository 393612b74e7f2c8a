"""HA's stock systemd unit: which paths it puts out of reach, and the drop-in that cures it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dshgate.gateway.text import visible

DROP_IN = "/etc/systemd/system/hologramagent.service.d/dshgate.conf"
PROCESS_LIMIT = 256
_HOMES = (Path("/home"), Path("/root"), Path("/run/user"))  # ProtectHome=true
_PRIVATE = (Path("/tmp"), Path("/var/tmp"))  # PrivateTmp=true
_WRITABLE = Path("/var/lib/hologram")  # all else is under ProtectSystem=strict


@dataclass(frozen=True)
class Need:
    path: Path
    purpose: str
    write: bool = False

    @property
    def trouble(self) -> str:
        if hides(self.path):
            return "hidden"
        return "read-only" if self.write and not self.path.is_relative_to(_WRITABLE) else ""

    def covers(self, other: "Need") -> bool:
        return other.path.is_relative_to(self.path) and self.write >= other.write


def hides(path: Path) -> bool:
    return any(map(path.is_relative_to, _HOMES + _PRIVATE))


def unmet(needs: Iterable[Need]) -> list[Need]:
    return [need for need in dict.fromkeys(needs) if need.trouble]


def drop_in(needs: Sequence[Need], processes: int) -> str:
    """`processes` is the most that the sandboxes may run between them. Empty if the stock unit will do."""
    lines = []
    if any(need.path.is_relative_to(home) for need in needs for home in _HOMES):
        lines.append("ProtectHome=tmpfs")  # still hides the homes, but lets a path be bound into them
    for need in _outermost(needs):
        key = "ReadWritePaths" if not hides(need.path) else "BindPaths" if need.write else "BindReadOnlyPaths"
        lines.append(f"{key}={_spelt(need.path, key.startswith('Bind'))}")
    if processes > PROCESS_LIMIT:
        lines.append(f"LimitNPROC={PROCESS_LIMIT + processes}")
    return "\n".join(["[Service]", *lines]) if lines else ""


def _outermost(needs: Iterable[Need]) -> list[Need]:
    kept: dict[Path, Need] = {}
    for need in sorted(needs, key=lambda need: (need.path, not need.write)):
        above = (kept[path] for path in (need.path, *need.path.parents) if path in kept)
        if not any(outer.covers(need) for outer in above):
            kept[need.path] = need
    return list(kept.values())


def _spelt(path: Path, bind: bool) -> str:
    """With "-", a path that has gone does not stop the whole service from starting."""
    text = visible(str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%"))
    plain = not any(char in text for char in " '\"\\" + ":" * bind)
    return f"-{text}" if plain else f'"-{text}"'
