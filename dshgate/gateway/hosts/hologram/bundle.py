"""Builds the `.hmap` that HA installs: a manifest, a launcher for this installation, and skills."""

import io
import json
import os
import shlex
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path

import dshgate
from dshgate.gateway.hosts.hologram.record import NAME, Record
from dshgate.gateway.hosts.hologram.standby import guarded_patterns
from dshgate.gateway.hosts.hologram.unit import Need
from dshgate.gateway.runtime import programs
from dshgate.gateway.runtime.deployment import Deployment
from dshgate.gateway.runtime.skills import granted_skills
from dshgate.gateway.trust.signatures import trusted_keys
from dshgate.policy.models import Grants
from dshgate.sandbox_node import sidecar

PACKAGE = Path(dshgate.__file__).absolute().parent
GUIDE_SUMMARY = (
    "Read before using dsh_* or cordis_* tools, or when dshgate denies a call."  # HA shows 80 characters
)

_BOOT = (
    "import sys; root = sys.argv[1]; root in sys.path or sys.path.insert(0, root); "
    "from dshgate.gateway.hosts.hologram.entry import main; main(sys.argv[2])"
)
# A shell script, because a `#!` line cannot hold a space. HA restarts the plugin when this file changes.
_LAUNCHER = """\
#!/bin/sh
# Made by `dshgate bundle`, version {version}.
python={python}
root={root}
if [ ! -x "$python" ] || [ ! -d "$root/dshgate" ]; then
    echo "dshgate: cannot see $python or $root/dshgate." \\
        "If it has moved, run 'dshgate bundle' again;" \\
        "if the systemd unit hides it, add the drop-in that the same command prints." >&2
    exit 1
fi
exec "$python" -I -c {boot} "$root" {record}
"""


def build(deployment: Deployment) -> bytes:
    """The same deployment gives the same bytes."""
    files = {"plugin.json": _json(_manifest(deployment)), "plugin.bin": _launcher(deployment)}
    files |= _skill(f"{NAME}-guide", GUIDE_SUMMARY, (PACKAGE / "skill" / "SKILL.md").read_text("utf-8"))
    for skill in granted_skills(deployment):
        files |= _skill(skill.name, skill.description, skill.content, author=skill.plugin)
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if name == "plugin.bin" else 0o100644) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def all_grants(deployment: Deployment) -> dict[str, Grants]:
    policy = deployment.policy
    return {**policy.plugins, **({"dynamic": policy.dynamic} if policy.dynamic.enabled else {})}


def _manifest(deployment: Deployment) -> dict[str, object]:
    # An empty list would mean every capability. plugin_mgr is for reloading itself when a tool's definition
    # changes, and settings_cross for the folders that HA's tools resolve the paths in hooked calls against.
    sees_calls = any(each.hooks.tools or "events" in each.host for each in all_grants(deployment).values())
    return {
        "name": NAME,
        "version": dshgate.__version__,
        "entry": "plugin.bin",
        "description": "DeepSeek Harness plugins, pinned and sandboxed by dshgate",
        "license": "MIT",
        "capabilities": ["core", "plugin_mgr", *["settings_cross"] * sees_calls],
        "handshake_timeout_sec": 60,  # Python's first start competes with the kernel's own for one CPU
    }


def _launcher(deployment: Deployment) -> bytes:
    record = Record(
        policy=str(deployment.path),
        state=str(deployment.state.root),
        home=str(Path.home()),
        search_path=os.pathsep.join(os.get_exec_path()),
        keys=[key.hex() for key in trusted_keys()],
        guarded=guarded_patterns(deployment.policy),
    )
    words = {"python": sys.executable, "root": str(PACKAGE.parent), "boot": _BOOT, "record": record.dumps()}
    quoted = {key: shlex.quote(word) for key, word in words.items()}
    return os.fsencode(_LAUNCHER.format(version=dshgate.__version__, **quoted))


def _skill(name: str, description: str, text: str, author: str = "dshgate") -> dict[str, bytes]:
    """Two files of ours and nothing else: HA's skill loaders run some scripts that they find, unsandboxed."""
    card = {"name": name, "description": description, "version": dshgate.__version__, "author": author}
    return {f"skill/{name}/SKILL.md": text.encode(), f"skill/{name}/skill.json": _json(card)}


def _json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=2).encode() + b"\n"


def needs(deployment: Deployment) -> Iterator[Need]:
    """Each path that the plugin will use, as spelt and with its links followed."""
    for need in _paths(deployment):
        yield need
        yield Need(need.path.resolve(), need.purpose, need.write)


def _paths(deployment: Deployment) -> Iterator[Need]:
    for part in (sys.prefix, sys.base_prefix, PACKAGE, sidecar.RUNTIME, sidecar.NODE):
        yield Need(Path(part), "dshgate's installation")
    # The folder and not the files, since an edit replaces a file and a mount would keep the old one.
    yield Need(deployment.path.parent, "the policy's folder")
    yield Need(deployment.state.root, "the state folder", write=True)
    if ca_file := deployment.policy.egress.ca_file:
        yield Need(ca_file, "egress.ca_file")
    for name, grants in all_grants(deployment).items():
        yield from (Need(path, f"read by {name}") for path in (*grants.files.read, *grants.home.values()))
        yield from (Need(path, f"written by {name}", write=True) for path in grants.files.write)
        found = filter(None, map(programs.find, grants.exec))
        yield from (Need(Path(program), f"run by {name}") for program in found)
        files = (rule.from_file for rule in grants.secrets.values())
        yield from (Need(path, f"a secret of {name}") for path in files if isinstance(path, Path))
