"""HA's folders: those that no grant may reach, and those that its tools resolve paths against."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from dshgate.gateway.hosts.hologram.link import KernelError, Link
from dshgate.gateway.runtime.grants import HA_KEYS, HA_OWN
from dshgate.gateway.runtime.translation import Folders

GUARDS = "guarded.json"  # the one file that the plugin keeps in its data folder
_PLUGIN_DATA = "plugin_data"


async def own_data(link: Link) -> Path:
    """`<data>/plugin_data/<name>`, which outlasts an upgrade. A failed start would leave HA with no guard."""
    if folder := await _ask(link, "settings.dataDir", None, "dir"):
        return Path(folder)
    installed = Path(os.environ["HA_PLUGIN_DIR"])
    return installed.parent.parent / _PLUGIN_DATA / installed.name


def off_limits(installed: Path, own: Path) -> list[Path]:
    """A folder beneath the plugin's own data folder is the deployer's to grant."""
    found = {installed.parent, Path(HA_KEYS), own / GUARDS}
    if own.parent.name == _PLUGIN_DATA:
        data = own.parent.parent
        # A plain name counts even before HA has made it.
        found |= {path for name in HA_OWN for path in (data.glob(name) if "*" in name else [data / name])}
        found |= {own.parent / each.name for folder in (own, installed) for each in folder.parent.glob("*")}
    return sorted(found - {own, own.parent})


async def path_bases(link: Link) -> tuple[Folders, str]:
    """A guard must judge the path that HA will use. The text says why that cannot be promised."""
    files, commands = await asyncio.gather(
        _ask(link, "settings.getPlugin", {"plugin": "files", "key": "dir"}, "value"),
        _ask(link, "settings.getCore", {"key": "core.agent.workdir"}, "value"),
    )
    process = "/"
    with suppress(OSError):
        process = os.readlink(f"/proc/{os.getppid()}/cwd")
    note = (
        "HologramAgent did not give its `files` folder, so hooks take relative paths to start at /. "
        "If the bundle was made before any plugin had hooks, run `dshgate bundle` and install it again."
    )
    return Folders(os.path.join(process, files or "/"), process, commands or ""), note * (files is None)


async def _ask(link: Link, method: str, params: dict[str, Any] | None, key: str) -> str | None:
    try:
        return str((await link.request(method, params) or {}).get(key) or "")
    except KernelError:
        return None
