"""The packages that the sidecar carries, and which a stored plugin therefore goes without."""

import json
from functools import cache
from pathlib import Path

from dshgate.gateway.errors import LaunchFailed
from dshgate.sandbox_node import sidecar

SCOPE = "@deepseek-ai/"
_CLIENT_PEERS = ("react", "react-dom")  # for a plugin's browser half, which never runs here


@cache
def _carried() -> dict[str, dict[str, str]]:
    path = Path(sidecar.RUNTIME, "packages.json")
    if not path.exists():
        raise LaunchFailed(f"the sidecar is not built ({path} is missing); install dshgate again")
    carried: dict[str, dict[str, str]] = json.loads(path.read_bytes())
    return carried


def builtins() -> dict[str, str]:
    """The version of each plugin that `builtin:NAME` can name."""
    return _carried()["builtin"]


def replaces(dependency: str) -> bool:
    """A second copy of dsh's framework would not share its classes and symbols with the sidecar's."""
    return dependency.startswith(SCOPE) and dependency in _carried()["shared"]


def meets_peer(peer: str) -> bool:
    """A peer in dsh's scope is the host's to give; one that the sidecar lacks is a service it lacks too."""
    return peer in _CLIENT_PEERS or peer.startswith((SCOPE, "@types/")) or peer in _carried()["shared"]
