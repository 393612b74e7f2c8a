"""While the gateway cannot start: say why, and keep the guarded calls shut."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dshgate.gateway.files import write_atomically
from dshgate.gateway.hosts.hologram import unit
from dshgate.gateway.hosts.hologram.folders import GUARDS
from dshgate.gateway.hosts.hologram.record import Record
from dshgate.gateway.hosts.hologram.reviewer import (
    UNCHECKED,
    HostCall,
    ending_the_turn_if_unreadable,
    refuse_in_batch,
)
from dshgate.gateway.hosts.hologram.segment import Field, Segment
from dshgate.gateway.hosts.hologram.stages import Steps
from dshgate.gateway.runtime.status import STATUS_TOOL
from dshgate.gateway.runtime.translation import spellings
from dshgate.policy.decisions import matches
from dshgate.policy.models import Policy


def explain(error: Exception, record: Record) -> str:
    hidden = any(
        unit.hides(Path(path)) and not os.path.exists(path) for path in (record.policy, record.state)
    )
    hint = "\nHologramAgent's systemd unit may be hiding it: `dshgate bundle` prints the cure."
    return f"{error}{hint if hidden else ''}"


def guarded_patterns(policy: Policy) -> list[str]:
    hooks = [rules.hooks for rules in policy.plugins.values()]
    return sorted({pattern for grant in hooks if grant.may for pattern in grant.tools})


def remember_guards(folder: Path, policy: Policy) -> None:
    """Otherwise breaking the policy and restarting the plugin would be a way round every guard."""
    if (patterns := guarded_patterns(policy)) != _remembered(folder):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / GUARDS, json.dumps(patterns).encode())


def _remembered(folder: Path) -> list[str] | None:
    try:
        return [str(pattern) for pattern in json.loads((folder / GUARDS).read_bytes())]
    except (OSError, ValueError, TypeError):
        return None


def steps(folder: Path, record: Record, problem: Callable[[], str]) -> Steps:
    """Deny what the last policy that worked had guarded; failing that, the policy as it was bundled."""
    remembered = _remembered(folder)
    patterns = tuple(record.guarded if remembered is None else remembered)

    def refusals(segment: Segment) -> dict[int, str]:
        return {
            n: f"this call is denied, because a plugin guards it and dshgate is not running: {problem()}"
            for n, call in enumerate(map(HostCall.of, segment.objects(Field.TOOL_CALLS)))
            if call.name != STATUS_TOOL.name and any(matches(patterns, name) for name in spellings(call.name))
        }

    async def refuse_batch(segment: Segment) -> None:
        with ending_the_turn_if_unreadable(segment):
            if reasons := refusals(segment):
                refuse_in_batch(segment, segment.objects(Field.TOOL_CALLS), reasons)

    async def refuse_call(segment: Segment) -> None:
        if segment.responded:
            return
        segment.respond(UNCHECKED)
        if reason := refusals(segment).get(0):
            segment.respond(reason)
        else:
            segment.withdraw_response()

    return {"post_action": [refuse_batch], "before_toolcall": [refuse_call]} if patterns else {}
