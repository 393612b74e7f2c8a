"""What an edit to the policy or the lock means for a plugin that may be running."""

import os
from pathlib import Path

from dshgate.gateway.runtime.supervisor import Plugin
from dshgate.gateway.trust.lock import lock_path
from dshgate.gateway.trust.signatures import signature_path
from dshgate.policy.models import Grants, PluginRules

# Keys that only the gateway reads. A change to any other needs a new sandbox.
_GATEWAY_KEYS = ("prefix", "tools", "hooks", "host", "on_ask", "start")
_GATEWAY_LIMITS = ("timeout", "result", "idle")


class Stamps:
    """Tells whether the deployment's files may have changed. Cheap enough to ask before every call."""

    def __init__(self, policy: Path) -> None:
        self._paths = [str(path) for path in (policy, lock_path(policy), signature_path(policy))]
        self._seen = self._read()

    def _read(self) -> list[tuple[int, int, int] | None]:
        stamps: list[tuple[int, int, int] | None] = []
        for path in self._paths:
            try:
                status = os.stat(path)
                stamps.append((status.st_ino, status.st_size, status.st_ctime_ns))
            except OSError:
                stamps.append(None)
        return stamps

    def changed(self) -> bool:
        before, self._seen = self._seen, self._read()
        return before != self._seen


def _sandbox_keys(rules: PluginRules) -> dict[str, object]:
    limits = {key: value for key, value in rules.limits if key not in _GATEWAY_LIMITS}
    return {key: value for key, value in rules if key not in _GATEWAY_KEYS} | {"limits": limits}


def can_keep_sandbox(old: Plugin, new: Plugin) -> bool:
    if old.fault or new.fault or old.pin != new.pin:
        return False
    return old.rules == new.rules or _sandbox_keys(old.rules) == _sandbox_keys(new.rules)


def _reach(rules: Grants) -> set[object]:
    return {
        *(("read", path) for path in (*rules.files.read, *rules.files.write, *rules.home.values())),
        *(("write", path) for path in rules.files.write),
        *rules.network,
        *rules.listen,
        *rules.exec,
        *rules.secrets.items(),
    }


def loses_reach(old: Plugin, new: Plugin | None) -> bool:
    return bool(_reach(old.rules) - (_reach(new.rules) if new and not new.fault else set()))
