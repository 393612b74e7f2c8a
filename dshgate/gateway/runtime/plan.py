"""From a plugin's grants to the spec of its jail. Isolation is unconditional: a grant only adds."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dshgate.gateway.errors import LaunchFailed
from dshgate.gateway.runtime import credentials, programs
from dshgate.gateway.runtime.deployment import Deployment
from dshgate.gateway.runtime.grants import guard_of
from dshgate.gateway.runtime.paths import Resolved, enclosing, lineage, resolve, within
from dshgate.gateway.trust import records
from dshgate.policy.models import Grants
from dshgate.policy.quantities import GIB, MIB
from dshgate.sandbox_node import sidecar
from dshgate.sandbox_node.jail.identity import INSIDE_ID
from dshgate.sandbox_node.jail.spec import Kind, Limits, Mount, Spec

OWN = "/dshgate"
HOME = f"{OWN}/home"
_NODE_FOLDER = f"{OWN}/bin"
_NODE = f"{_NODE_FOLDER}/node"
_RUNTIME = f"{OWN}/runtime"
_DEVICES = ("null", "zero", "random", "urandom")
_DEVICE_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/shm": "/tmp",
}
# Node needs none of these, but other programs do.
_PROGRAM_DATA = ("/usr/lib/locale", "/usr/share/zoneinfo")
_PROGRAM_FILES = {
    "/etc/passwd": f"plugin:x:{INSIDE_ID}:{INSIDE_ID}:plugin:{HOME}:/bin/sh\n".encode(),
    "/etc/group": f"plugin:x:{INSIDE_ID}:\n".encode(),
}
_THREAD_STACK = 8 * MIB


def package_root(index: int) -> str:
    return f"{OWN}/packages/{index}"


def _make_workspace(real: str) -> None:
    with suppress(OSError):  # a fresh clone has no empty folders; if this fails, the launch says why
        os.mkdir(real)


class Plan:
    """With `rehearsal`, for code that nobody has reviewed, empty stand-ins take the write grants' places."""

    def __init__(
        self, deployment: Deployment, rules: Grants, home: Path, trees: Mapping[int, Path], rehearsal: bool
    ) -> None:
        self._deployment, self._rules = deployment, rules
        self._mounts: dict[str, Mount] = {}
        self._links = dict(_DEVICE_LINKS)
        self._guard = guard_of(deployment)
        self._tainted = records.ever_writable(deployment.state) | self._guard.writable
        self._add_own(home, trees)
        self._add_files(home if rehearsal else None)  # in the home, where `disk` counts them
        self._search_path = self._add_programs(trees)
        self.workspace = self._add_workspace()
        self._shield_from_scratch()

    def _mount(self, kind: Kind, target: str, source: str = "") -> None:
        self._mounts[target] = {"kind": kind, "target": target, "source": source}

    def _kind_at(self, path: str) -> Kind | None:
        mount = self._mounts.get(enclosing(path, self._mounts) or "")
        return mount["kind"] if mount else None

    def _add_own(self, home: Path, trees: Mapping[int, Path]) -> None:
        self._mount("program", _NODE, os.path.realpath(sidecar.NODE))
        self._mount("library", _RUNTIME, os.path.realpath(sidecar.RUNTIME))
        self._mount("home", HOME, os.path.realpath(home))
        self._mount("scratch", "/tmp")
        for index, tree in trees.items():
            self._mount("library", package_root(index), os.path.realpath(tree))
        for device in _DEVICES:
            self._mount("device", f"/dev/{device}", f"/dev/{device}")

    def _admit(self, path: Path, write: bool) -> Resolved:
        resolved = self._guard.admit(path, write, self._tainted)
        if path == self._deployment.policy.workspace:
            _make_workspace(resolved.real)
        return resolved

    def _add_files(self, stand_ins: Path | None) -> None:
        granted: dict[str, bool] = {}
        for paths, write in ((self._rules.files.read, False), (self._rules.files.write, True)):
            for path in paths:
                resolved = self._admit(path, write)
                granted[resolved.real] = write
                self._links |= resolved.links
        writable = {real for real, write in granted.items() if write}
        # A write grant already covers what is granted beneath it, except for what it leaves out.
        granted = {
            real: write
            for real, write in granted.items()
            if not enclosing(os.path.dirname(real), writable) or credentials.is_left_out(real)
        }
        if stand_ins:
            self._add_stand_ins(stand_ins, writable)
            granted = {
                real: False for real in granted if not enclosing(real, writable) and os.path.exists(real)
            }
        else:
            records.remember(self._deployment.state, self._deployment.path, records.WRITABLE, writable)
        self._bind({real: (real, write) for real, write in granted.items()})
        for name, path in self._rules.home.items():
            real = self._admit(path, False).real
            if not stand_ins or os.path.exists(real):
                self._bind({real: (f"{HOME}/{name}", False)})

    def _add_stand_ins(self, folder: Path, writable: set[str]) -> None:
        for index, real in enumerate(writable):
            if not enclosing(os.path.dirname(real), writable):
                stand_in = folder / f".stand-in-{index}"
                stand_in.touch() if os.path.isfile(real) else stand_in.mkdir()
                self._mount("home", real, os.path.realpath(stand_in))

    def _bind(self, grants: Mapping[str, tuple[str, bool]]) -> None:
        """Mount each source at its target, for writing or not, less what `credentials` leaves out."""
        if not grants:
            return
        for source, (target, write) in grants.items():
            if not os.path.exists(source):
                raise LaunchFailed(
                    f"{source} is granted but does not exist; create it, or take the grant out"
                )
            self._mount("write" if write else "read", target, source)
        hidden, frozen = credentials.carve_outs(set(grants), self._well_known_names(grants))
        for path in sorted({*hidden, *frozen, *grants}):
            source = enclosing(path, grants) or path
            inside = grants[source][0] + path.removeprefix(source)
            self._hold_in_place(os.path.dirname(inside))
            if path in hidden and self._kind_at(inside) != "blank":
                self._mount("blank" if os.path.isdir(path) else "masked", inside)
            elif path in frozen and self._kind_at(inside) == "write":
                self._mount("read", inside, path)

    def _well_known_names(self, grants: Iterable[str]) -> set[str]:
        """What was once found stays guarded: a plugin could bury it beyond the next search."""
        state, policy = self._deployment.state, self._deployment.path
        found = {name for grant in grants for name in credentials.names_near(grant)}
        records.remember(state, policy, records.GUARDED, {n for n in found if enclosing(n, self._tainted)})
        return found | records.ever_guarded(state)

    def _hold_in_place(self, folder: str) -> None:
        """A mount point cannot be renamed. Make one of each writable folder on the way to this one."""
        for parent in lineage(folder):
            if self._kind_at(parent) != "write":
                return
            self._mount("write", parent, parent)

    def _add_programs(self, trees: Mapping[int, Path]) -> list[str]:
        needs = programs.Needs(self._tainted)
        programs.add_libraries(needs, sidecar.NODE)
        needs.add("library", "/etc/ld.so.cache")
        if self._rules.exec:
            self._add_carried_programs(needs, trees)
            needs.paths |= dict.fromkeys(_PROGRAM_DATA, "library")
        for name in self._rules.exec:
            programs.add_program(needs, name)
        for path, kind in sorted(needs.paths.items(), key=lambda need: len(need[0])):
            resolved = resolve(path)
            # A library folder in a home can hold what no grant may reach.
            if os.path.exists(resolved.real) and not self._guard.why_never(resolved.real, False):
                self._links |= resolved.links
                if kind == "program" or self._kind_at(resolved.real) not in ("program", "library"):
                    self._mount("program" if kind == "program" else "library", resolved.real, resolved.real)
        folders = [_NODE_FOLDER if folder == "node" else folder for folder in needs.search_path]
        return list(dict.fromkeys([*folders, "/usr/bin", "/bin"]))

    def _add_carried_programs(self, needs: programs.Needs, trees: Mapping[int, Path]) -> None:
        """A package can bring its own build of a granted program."""
        for root in map(package_root, trees):
            tree = self._mounts[root]["source"]
            for relative in programs.carried_by(tree, frozenset(self._rules.exec)):
                self._mount("program", f"{root}/{relative}", f"{tree}/{relative}")

    def _add_workspace(self) -> str:
        """By itself it grants nothing: where no grant covers it, it is an empty folder."""
        workspace = self._deployment.policy.workspace
        resolved = self._guard.resolve(workspace, self._tainted)
        self._links |= resolved.links
        kind = self._kind_at(resolved.real)
        if kind == "home":  # a stand-in
            holder = self._mounts[enclosing(resolved.real, self._mounts) or ""]
            os.makedirs(holder["source"] + resolved.real.removeprefix(holder["target"]), exist_ok=True)
        elif kind in ("read", "write"):
            _make_workspace(resolved.real)
        elif kind in (None, "scratch", "blank") and resolved.real not in ("/", "/tmp"):
            self._mount("blank", resolved.real)
        return str(workspace)

    def _shield_from_scratch(self) -> None:
        """Beside a grant under /tmp, a write must fail; in the private /tmp it would succeed and be lost."""
        for path in [*self._mounts, *self._links]:
            top = "/".join(path.split("/")[:3])
            if path.startswith("/tmp/") and top not in self._mounts and top not in self._links:
                self._mount("blank", top)

    def allows(self, path: str, write: bool) -> bool:
        """Whether a failure at this path is none of the policy's doing. It never looks at the host."""
        if link := enclosing(path, self._links):
            return self.allows(
                os.path.normpath(os.path.join(link, "..", self._links[link]) + path[len(link) :]), write
            )
        if any(within(path, own) for own in (OWN, "/proc", "/dev", "/sys")):
            return True
        return self._kind_at(path) in (
            "write",
            "home",
            "scratch",
            *(() if write else ("read", "library", "program")),
        )

    def spec(self, network: dict[str, Any], files: Mapping[str, bytes], env: Mapping[str, str]) -> Spec:
        limits = self._rules.limits
        files = {**(_PROGRAM_FILES if self._rules.exec else {}), **files}
        for path in [path for path in files if self._kind_at(path) == "read"]:  # /etc is granted
            if os.path.isfile(path) and os.path.realpath(path) == path:
                self._mount("masked", path)
            else:
                del files[path]
        return Spec(
            argv=sidecar.argv(_NODE, _RUNTIME, limits.memory),
            env=self._environment() | dict(env) | self._rules.env,
            cwd=self.workspace,
            mounts=list(self._mounts.values()),
            files=files,
            links=self._links,
            network=network,
            may_spawn=bool(self._rules.exec),
            limits=Limits(
                processes=limits.processes,
                open_files=limits.open_files,
                file_size=limits.disk,
                # Only a backstop: Node reserves far more than it uses, and the watchdog counts what it uses.
                data=2 * limits.memory + 2 * GIB + limits.processes * _THREAD_STACK,
                scratch=min(limits.disk, limits.memory),
            ),
        )

    def _environment(self) -> dict[str, str]:
        env = {
            "HOME": HOME,
            "DSH_HOME": f"{HOME}/.dsh",
            "PATH": ":".join(self._search_path),
            "LANG": "C.UTF-8",
        }
        if zone := os.path.realpath("/etc/localtime").partition("/zoneinfo/")[2]:
            env["TZ"] = zone
        return env
