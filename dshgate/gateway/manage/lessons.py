"""From a plugin's denials to the narrowest grants that would cure them.

A plugin can provoke any denial that it likes, so each is judged as a request from a stranger.
"""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dshgate.gateway.manage.naming import ruled_names
from dshgate.gateway.manage.review import is_interpreter, spelled
from dshgate.gateway.runtime import programs
from dshgate.gateway.runtime.deployment import Deployment
from dshgate.gateway.runtime.grants import why_never
from dshgate.policy.cures import grant_keys
from dshgate.policy.decisions import matches
from dshgate.policy.hosts import Endpoint, HostGrant, is_loopback, is_public

MANY_SIBLINGS = 8  # so many paths in one folder are granted as that folder
_LOCAL_SUFFIXES = (".local", ".internal", ".lan", ".home", ".home.arpa", ".localdomain", ".intranet", ".corp")
# A child's own denials are not seen, and these are of no use without the folder that they start in.
_WORK_ON_THEIR_FOLDER = {"git", "hg", "svn", "rg", "grep", "find", "fd", "ls", "tree", "ctags"}


@dataclass
class Lesson:
    keys: dict[str, Any] = field(default_factory=dict)  # to merge into the plugin's entry
    withheld: list[str] = field(default_factory=list)  # never applied, each with its reason
    remarks: list[str] = field(default_factory=list)


class Learner:
    def __init__(self, deployment: Deployment, name: str) -> None:
        self._deployment, self._name = deployment, name
        self._rules = deployment.policy.plugins[name]
        self._paths: dict[str, set[Path]] = {"read": set(), "write": set()}
        self._lesson = Lesson()

    def learn(self, denials: Iterable[tuple[str, str]]) -> Lesson:
        for kind, target in denials:
            if grant_keys(kind, target):
                self._consider(kind, target)
        written = self._narrowest("write", self._rules.files.write)
        read = self._narrowest("read", [*self._rules.files.read, *self._rules.files.write, *written])
        for kind, paths in (("read", read), ("write", written)):
            for path in paths:
                self._grant(("files", kind), spelled(path, self._deployment.path))
        self._lesson.withheld = list(dict.fromkeys(self._lesson.withheld))
        return self._lesson

    def _consider(self, kind: str, target: str) -> None:
        match kind:
            case "read" | "write":
                self._file(kind, Path("/" + os.path.normpath(target).lstrip("/")))
            case "host":
                self._host(HostGrant.parse(target))
            case "listen":
                self._listen(Endpoint.parse(target))
            case "exec":
                self._program(target)
            case "env" if target not in self._rules.env and target not in self._rules.secrets:
                self._lesson.remarks.append(
                    f"it looked for ${target}; set it under `env` or `secrets` by hand"
                )
            case "tool":
                self._tool(target)
            case "hook" if not matches(self._rules.hooks.tools, target):
                self._withhold(
                    f"hooks on {target}", "`dshgate check` prints the lines, for you to add by hand"
                )
            case "vault" if kind not in self._rules.host:
                self._withhold("host: [vault]", "it would be passed the values of HologramAgent's secrets")
            case "prompt" | "skills" | "events" if kind not in self._rules.host:
                self._grant(("host",), kind)

    def _grant(self, keys: tuple[str, ...], item: str) -> None:
        section = self._lesson.keys
        for key in keys[:-1]:
            section = section.setdefault(key, {})
        if item not in (items := section.setdefault(keys[-1], [])):
            items.append(item)

    def _withhold(self, what: str, why: str) -> None:
        self._lesson.withheld.append(f"{what}: {why}")

    def _file(self, kind: str, path: Path) -> None:
        if path.is_relative_to("/dshgate") or (kind == "read" and not os.path.exists(path)):
            return  # the sandbox's own folder, or a probe that fails outside too
        # Making a file takes the folder that it is made in.
        workspace = self._deployment.policy.workspace  # made at launch, if need be
        place = next(each for each in (path, *path.parents) if each == workspace or os.path.exists(each))
        cause = self._why_not(path, kind) or self._why_not(place, kind)
        granted = self._rules.files.write + (self._rules.files.read if kind == "read" else ())
        covered = any(map(place.is_relative_to, granted))
        if cause and place not in granted:
            self._withhold(f"{kind} {path}", cause if place == path else f"that takes {place}, and {cause}")
        elif not covered:
            self._paths[kind].add(place)

    def _why_not(self, path: Path, kind: str) -> str | None:
        if cause := why_never(self._deployment, path, kind == "write"):
            return cause
        real, home = Path(os.path.realpath(path)), Path.home().resolve()
        if os.path.exists(real) and not (real.is_file() or real.is_dir()):
            return "it is neither a file nor a folder"
        workspace = self._deployment.policy.workspace.resolve()
        if real.is_relative_to(workspace) and not home.is_relative_to(workspace):
            return None
        if real.is_relative_to(home) and str(real.relative_to(home)).startswith("."):
            return "hidden files in a home hold keys, history and start-up scripts"
        return "it is a whole top-level folder" if len(real.parts) <= 2 and real.is_dir() else None

    def _narrowest(self, kind: str, granted: Iterable[Path]) -> list[Path]:
        paths, wider = self._paths[kind], set(granted)
        crowded = Counter(path.parent for path in paths)
        paths |= {
            up for up, count in crowded.items() if count >= MANY_SIBLINGS and not self._why_not(up, kind)
        }
        above = paths | wider
        return sorted(path for path in paths - wider if above.isdisjoint(path.parents))

    def _host(self, wanted: HostGrant) -> None:
        host, network = wanted.host, self._rules.network
        if host is None or any(
            grant.allows(host, wanted.port) if wanted.port else grant.covers(host) for grant in network
        ):
            return
        if isinstance(host, str):
            private = "." not in host or is_loopback(host) or host.endswith(_LOCAL_SUFFIXES)
        else:
            private = not is_public(host)
        if private:
            self._withhold(f"network {wanted}", "it is a private address, on this machine or its network")
        else:
            self._grant(("network",), str(wanted))

    def _listen(self, endpoint: Endpoint) -> None:
        if endpoint not in self._rules.listen:
            self._withhold(f"listen {endpoint}", "a port on this machine is a private address too")

    def _program(self, target: str) -> None:
        name = Path(target).name
        if name in self._rules.exec or target in self._rules.exec:
            return
        if not programs.is_known(name) or not grant_keys("exec", name):
            self._lesson.remarks.append(f"it tried to start {target}, which is not installed on the PATH")
            return
        self._grant(("exec",), name)
        if is_interpreter(name):
            self._lesson.remarks.append(f"{name} is a shell or interpreter: it can use all the other grants")
        if name in _WORK_ON_THEIR_FOLDER:
            self._file("read", self._deployment.policy.workspace)

    def _tool(self, tool: str) -> None:
        pin = self._deployment.lock.plugins.get(self._name)
        if pin and tool in ruled_names(pin) and not matches(self._rules.tools, tool):
            self._lesson.keys.setdefault("tools", {})[tool] = "allow"
