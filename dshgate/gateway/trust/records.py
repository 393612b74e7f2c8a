"""The policies that the deployer has vouched for, and where their plugins have been able to write.

Nothing launches from an unrecorded policy, and none is recorded beneath another's write grant:
otherwise a plugin or a cloned repository could plant one.
"""

import os
from pathlib import Path

from dshgate.gateway.errors import Refused
from dshgate.gateway.files import locked, write_atomically
from dshgate.gateway.state import State
from dshgate.policy.models import Policy
from dshgate.policy.parsing import PolicyError, parse_policy

_RECORD = "path"
WRITABLE, GUARDED = "writable", "guarded"  # lists of real paths, each ended by a NUL


def write_grants(policy: Policy) -> set[Path]:
    return {path for rules in (*policy.plugins.values(), policy.dynamic) for path in rules.files.write}


def recorded_policies(state: State) -> list[Path]:
    return sorted(
        Path(os.fsdecode(record.read_bytes())) for record in state.root.glob(f"policies/*/{_RECORD}")
    )


def require_recorded(state: State, path: Path) -> None:
    if not (state.of_policy(path) / _RECORD).exists():
        raise Refused(
            f"the policy {path} is not recorded on this machine, so nothing launches from it."
            " Read it, then run `dshgate pin`."
        )


def record_policy(state: State, path: Path, policy: Policy) -> None:
    with locked(state.folder("policies")):
        for other in recorded_policies(state):
            for grant in _current_write_grants(state, other) if other != path else ():
                if path.is_relative_to(os.path.realpath(grant)):
                    raise Refused(
                        f"the policy {path} lies beneath {grant}, which a plugin of {other} can write,"
                        " so that plugin could have made it. Move it elsewhere."
                    )
        if not (record := state.of_policy(path) / _RECORD).exists():
            write_atomically(record, os.fsencode(path))


def _current_write_grants(state: State, path: Path) -> set[Path]:
    try:
        return write_grants(parse_policy(path.read_bytes(), path, Path.home()))
    except FileNotFoundError:
        return set()
    except (OSError, PolicyError):  # a gateway may still be running on its last good version
        return set(map(Path, _listed(state.of_policy(path) / WRITABLE)))


def _listed(file: Path) -> set[str]:
    return set(os.fsdecode(file.read_bytes()).split("\0")[:-1]) if file.exists() else set()


def _of_every_policy(state: State, listing: str) -> set[str]:
    return {path for file in state.root.glob(f"policies/*/{listing}") for path in _listed(file)}


def ever_writable(state: State) -> set[str]:
    """Every path that some plugin, of any policy, has been launched with a write grant for."""
    return _of_every_policy(state, WRITABLE)


def ever_guarded(state: State) -> set[str]:
    """Every credential and repository that a launch has found where a plugin can write."""
    return _of_every_policy(state, GUARDED)


def remember(state: State, policy: Path, listing: str, paths: set[str]) -> None:
    file = state.of_policy(policy) / listing
    if paths <= _listed(file):
        return
    with locked(file.parent):
        write_atomically(file, os.fsencode("".join(f"{path}\0" for path in sorted(paths | _listed(file)))))
