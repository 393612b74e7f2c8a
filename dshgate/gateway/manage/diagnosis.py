"""Whether this machine can run a sandbox, found out by building one."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from dshgate.gateway.errors import GatewayError
from dshgate.gateway.runtime import probe
from dshgate.gateway.runtime.deployment import Deployment, parse
from dshgate.gateway.state import State
from dshgate.gateway.trust.lock import Lock
from dshgate.policy.models import PluginRules
from dshgate.sandbox_node.jail import cures, identity, landlock

_NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
_EMPTY_PLUGIN = "return { apply() {} }"


@dataclass(frozen=True)
class Finding:
    ok: bool
    subject: str
    detail: str


def _landlock() -> Finding:
    """Asked apart from the jail, whose first failure would hide this one."""
    try:
        return Finding(True, "Landlock", f"ABI {landlock.usable_abi()}")
    except OSError as error:
        return Finding(False, "Landlock", cures.cure_for("landlock", error.errno or 0))


def _inspect(pid: int) -> list[Finding]:
    """What the kernel says of the running sidecar."""
    status = dict(re.findall(r"^(\w+):\s+(\S+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE))
    own = [
        name
        for name in _NAMESPACES
        if os.readlink(f"/proc/{pid}/ns/{name}") != os.readlink(f"/proc/self/ns/{name}")
    ]
    powerless = not any(int(status[key], 16) for key in ("CapEff", "CapPrm", "CapBnd", "CapAmb"))
    mounts = Path(f"/proc/{pid}/mounts").read_text()
    user = f"uid {status['Uid']} on the host"
    if identity.is_host_root():
        user += ", with id-mapped grants" if "idmapped" in mounts else ", which each grant must be open to"
    return [
        Finding(len(own) == len(_NAMESPACES), "namespaces", ", ".join(own)),
        Finding(True, "user", user),
        Finding(
            powerless and status["NoNewPrivs"] == "1", "privileges", "no capability, and no way to gain one"
        ),
        Finding(status["Seccomp"] == "2", "seccomp", "allow-list"),
        Finding(
            True, "/proc", "its own processes only" if " /proc " in mounts else "none, which is stricter"
        ),
    ]


async def diagnose(state: State) -> list[Finding]:
    findings = [_landlock()]
    path = Path("/doctor/dshgate.yaml")  # never read: it only gives the empty policy a place
    deployment = Deployment(path, parse(b"version: 1", path), Lock(), state)
    try:
        async with probe.throwaway(
            deployment, "doctor", PluginRules(source="dynamic:"), code=_EMPTY_PLUGIN
        ) as sandbox:
            await sandbox.load(describe=False)
            return [
                *findings,
                *_inspect(sandbox.pid),
                Finding(True, "sidecar", "Node and Cordis load a plugin"),
            ]
    except GatewayError as error:
        detail = str(error).removeprefix("the plugin doctor could not start: ")
        return findings if findings[0].detail in detail else [*findings, Finding(False, "sandbox", detail)]
