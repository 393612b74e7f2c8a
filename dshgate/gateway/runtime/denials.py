"""A denial with its cure. Plugin and model see this, so it says nothing of what exists outside."""

from dshgate.gateway.runtime import credentials
from dshgate.gateway.runtime.deployment import Deployment
from dshgate.gateway.runtime.grants import guard_of
from dshgate.gateway.runtime.messages import Denial
from dshgate.gateway.text import clipped, visible
from dshgate.policy.cures import grant_keys, policy_lines
from dshgate.policy.document import block

MAX_TARGET = 1024  # characters
_DYNAMIC = "@"


def explain(deployment: Deployment, plugin: str, kind: str, target: str) -> Denial:
    shown = clipped(visible(target[: MAX_TARGET + 1]), MAX_TARGET)
    keys = grant_keys(kind, target) if shown == target else {}
    if keys and kind in ("read", "write"):
        never = guard_of(deployment).why_never(target, kind == "write")
        keys = {} if never or credentials.is_credential(target) else keys
    if keys and plugin.startswith(_DYNAMIC):
        return Denial(kind, shown, block({"dynamic": keys}) + "\n")
    return Denial(kind, shown, policy_lines(plugin, keys))
