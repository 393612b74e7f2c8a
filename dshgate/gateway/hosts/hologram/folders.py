"""HA's folders: those that no grant may reach, and those that its tools resolve paths against."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from dshgate.gateway.hosts.hologram.link import KernelError, Link
from dshgate.gateway.runtime.grants import HA_KEYS, HA_OWN
from dshgate.gateway.runtime.translation import Folders


async def own_data(link: Link) -> Path:
    """`<data>/plugin_data/<name>`, which outlasts an upgrade."""
    return Path((await link.request("settings.dataDir"))["dir"]).resolve()


def off_limits(installed: Path, own: Path) -> list[Path]:
    data = own.parent.parent
    # A plain name counts even before HA has made it.
    found = {path for name in HA_OWN for path in (data.glob(name) if "*" in name else [data / name])}
    return sorted({installed.parent, Path(HA_KEYS), *found})


async def path_bases(link: Link) -> tuple[Folders, str]:
    """A guard must judge the path that HA will use. The text says why that cannot be promised."""
    files, commands = await asyncio.gather(
        _setting(link, "settings.getPlugin", {"plugin": "files", "key": "dir"}),
        _setting(link, "settings.getCore", {"key": "core.agent.workdir"}),
    )
    process = "/"
    with suppress(OSError):
        process = os.readlink(f"/proc/{os.getppid()}/cwd")
    note = (
        "HologramAgent did not give its `files` folder, so hooks take relative paths to start at /. "
        "If the bundle was made before any plugin had hooks, run `dshgate bundle` and install it again."
    )
    return Folders(os.path.join(process, files or "/"), process, commands or ""), note * (files is None)


async def _setting(link: Link, method: str, params: dict[str, Any]) -> str | None:
    try:
        return str((await link.request(method, params)).get("value") or "")
    except KernelError:
        return None
