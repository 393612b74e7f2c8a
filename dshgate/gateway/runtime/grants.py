"""The file grants that no policy may give, and those that `check` flags."""

import fnmatch
import os
import pwd
import sys
from functools import lru_cache
from pathlib import Path

import dshgate
from dshgate.gateway.egress.secrets import secret_path
from dshgate.gateway.errors import BadUsage
from dshgate.gateway.runtime import credentials, programs
from dshgate.gateway.runtime.deployment import Deployment
from dshgate.gateway.runtime.paths import Resolved, enclosing, lineage, resolve, within
from dshgate.gateway.trust import records, signatures
from dshgate.gateway.trust.lock import lock_path
from dshgate.policy.models import Grants

_KERNEL_FOLDERS = ("/proc", "/sys", "/dev", "/run")
_SYSTEM_FOLDERS = (
    *("/bin", "/boot", "/etc", "/lib", "/lib32", "/lib64", "/nix", "/sbin", "/snap", "/usr"),
    *("/var/spool", "/var/lib/dpkg"),
)
_SYSTEM_PARENTS = ("/opt", "/var/lib", "/var/log", "/var/cache")  # folders beneath these may be granted
# Where HologramAgent's stock unit keeps its own. A running HA adds the folders that it really uses.
_HA_DATA = "/var/lib/hologram"
HA_OWN = (  # other names there may be the deployer's, as that unit can write nowhere else
    *("adapters", "agentfs", "changesets", "knowledge", "log", "memory", "plugin_data", "plugins", "skills"),
    *("snapshots", "heartbeat", "guard.yaml", "*.db", "*.db-*", "*.json", "*.key", "*.sock"),
)
HA_KEYS = "/etc/hologram"


class _Places:
    """Real paths, each with what it is, and a quick answer to "does this path touch one?"."""

    def __init__(self) -> None:
        self._within: dict[str, str] = {}
        self._above: dict[str, str] = {}

    def add(self, what: str, *paths: str | Path, inside_too: bool = True) -> None:
        for path in paths:
            resolved = resolve(str(path))
            # Whoever can replace a link on the way decides what the path names.
            for place in (resolved.real, *resolved.links):
                for parent in lineage(place):
                    self._above.setdefault(parent, f"{what} ({path})")
            if inside_too:
                self._within[resolved.real] = f"{what} ({path})"

    def touched_by(self, real: str) -> str | None:
        return self._above.get(real) or self._within.get(enclosing(real, self._within) or "")


class Guard:
    """Judges paths for one deployment."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        policy = deployment.policy
        entries = (*policy.plugins.values(), policy.dynamic)
        self.writable = {resolve(str(path)).real for path in records.write_grants(policy)}

        self._unreachable = unreachable = _Places()
        unreachable.add("the state folder", deployment.state.root)
        secrets = (secret_path(rule) for entry in entries for rule in entry.secrets.values())
        unreachable.add("a secret's file", *filter(None, secrets))
        unreachable.add("HologramAgent's own files", *deployment.forbidden, f"{_HA_DATA}/plugins")
        unreachable.add("the kernel's view of the machine", *_KERNEL_FOLDERS)
        unreachable.add("the sandbox's own folder", "/dshgate")
        unreachable.add("all of a home", *_homes(), inside_too=False)

        self._unwritable = unwritable = _Places()
        unwritable.add("the policy", deployment.path)
        unwritable.add("the lock", lock_path(deployment.path))
        unwritable.add("the signature", signatures.signature_path(deployment.path))
        others = records.recorded_policies(deployment.state)
        unwritable.add("a recorded policy", *(path for path in others if path.exists()))
        unwritable.add("a trusted key", *signatures.key_paths())
        unwritable.add("`ca_file`", *filter(None, [policy.egress.ca_file]))
        found = (programs.find(name, self.writable) for name in {n for entry in entries for n in entry.exec})
        unwritable.add("a granted program", *filter(None, found))
        unwritable.add("a system folder", *_SYSTEM_FOLDERS)
        unwritable.add("a system folder", *_SYSTEM_PARENTS, inside_too=False)
        unwritable.add("dshgate's installation", *_installation())

    def why_never(self, real: str, write: bool) -> str | None:
        if real == "/":
            return "it is the whole machine"
        if what := self._unreachable.touched_by(real) or _own_to_hologram(real):
            return f"it reaches {what}"
        if os.path.dirname(real) == "/home":
            return "it reaches all of a home"
        if real == "/tmp":
            return "each sandbox has a /tmp of its own; grant a folder beneath it"
        if write and (what := self._unwritable.touched_by(real)):
            return f"it would let a plugin write {what}"
        return None

    def resolve(self, path: Path | str, planted: set[str] | None = None) -> Resolved:
        """Refuses to follow a link that a plugin could have made: beneath a write grant, or in `planted`."""
        try:
            resolved = resolve(str(path))
        except OSError as error:
            raise BadUsage(f"{path} cannot be granted: {error.strerror}") from None
        for link in resolved.links:
            if folder := enclosing(link, self.writable) or enclosing(link, planted or ()):
                raise BadUsage(
                    f"{path} cannot be granted: it leads through the link {link}, and a plugin can write,"
                    f" or once could write, {folder}. Grant the real path, if that is what you mean."
                )
        return resolved

    def admit(self, path: Path | str, write: bool, planted: set[str] | None = None) -> Resolved:
        resolved = self.resolve(path, planted)
        if cause := self.why_never(resolved.real, write):
            raise BadUsage(f"{path} cannot be granted{' for writing' if write else ''}: {cause}")
        return resolved


def _homes() -> set[str]:
    homes = {"/home", "/root", str(Path.home())}
    try:
        return homes | {pwd.getpwuid(os.geteuid()).pw_dir}
    except KeyError:
        return homes


def _installation() -> set[str]:
    return {sys.prefix, sys.base_prefix, sys.executable, *dshgate.__path__, os.path.dirname(programs.NODE)}


def _own_to_hologram(real: str) -> str | None:
    if within(os.path.dirname(real), f"{_HA_DATA}/plugin_data/dshplgadapter") and not real.endswith(".json"):
        return None  # the adapter's own data folder may hold the deployer's
    name = real.removeprefix(f"{_HA_DATA}/").partition("/")[0]
    if within(real, HA_KEYS) or any(fnmatch.fnmatchcase(name, pattern) for pattern in HA_OWN):
        return "HologramAgent's own files"
    return None


@lru_cache(maxsize=1)
def guard_of(deployment: Deployment) -> Guard:
    return Guard(deployment)


def file_grants(rules: Grants) -> list[tuple[Path, bool]]:
    """Each granted path, and whether it is for writing."""
    read = (*rules.files.read, *rules.home.values())
    return [(path, False) for path in read] + [(path, True) for path in rules.files.write]


def refuse_forbidden_grants(deployment: Deployment, rules: Grants) -> None:
    for path, write in file_grants(rules):
        guard_of(deployment).admit(path, write)


def check_grants(deployment: Deployment, name: str, rules: Grants) -> list[str]:
    """Raises BadUsage for a grant that is refused; returns what a reviewer should know about the rest."""
    flags = []
    planted = records.ever_writable(deployment.state)
    for path, write in file_grants(rules):
        try:
            real = guard_of(deployment).admit(path, write, planted).real
        except BadUsage as refusal:
            raise BadUsage(f"{name}: {refusal}") from None
        if credentials.is_credential(real):
            flags.append(f"{path} holds credentials, and is granted by its own path")
        if write and credentials.is_in_repository(real):
            flags.append(
                f"{path} is writable: a hook or setting put there runs, unconfined, at your next git"
            )
        if not os.path.exists(real) and path != deployment.policy.workspace:
            flags.append(f"{path} does not exist, and the plugin will not start until it does")
    return flags + [f"{each} is not installed" for each in rules.exec if not programs.is_known(each)]


def why_never(deployment: Deployment, path: Path, write: bool) -> str | None:
    """Why this path must not be granted on a plugin's say-so."""
    try:
        real = guard_of(deployment).admit(path, write, records.ever_writable(deployment.state)).real
    except BadUsage as refusal:
        return str(refusal).partition(": ")[2]
    if credentials.is_credential(real):
        return "it holds credentials"
    return "it is a repository's .git" if write and credentials.is_in_repository(real) else None
