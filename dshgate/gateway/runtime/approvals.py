"""Puts a call to a person: through the host where it can ask, else by an id for `dshgate approve`."""

import json
import shlex
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from dshgate.gateway.errors import Refused
from dshgate.gateway.files import locked, write_atomically
from dshgate.gateway.runtime.messages import Caller, Question
from dshgate.gateway.runtime.vault import mask, mask_arguments
from dshgate.gateway.state import State
from dshgate.gateway.text import clipped, visible
from dshgate.gateway.trust.answers import ID_DIGITS, Answers, drop_older, subject_of
from dshgate.gateway.trust.audit import Audit

ANSWER_LIFETIME = 30 * 60.0  # seconds
WAITING_LIFETIME = 24 * 3600.0
MAX_WAITING = 20  # for each plugin that asks, so that one cannot push out another's
MAX_CALL_BYTES = 4 << 20
MAX_REASON = 2000  # characters
_ASKS_OF_ONE_CALL = 16


@dataclass(frozen=True)
class WaitingCall:
    """All that the deployer is shown, and so all that an approval covers. It holds no vault value."""

    plugin: str
    tool: str
    arguments: dict[str, Any]
    reason: str
    vault: list[str]  # the aliases in `arguments` that stand for a secret, not for their own spelling
    digest: str  # keyed, so that the id tells nothing about the arguments
    needs_key: bool  # the gateway may trust a key that `approve` does not know of: its bundle's

    @property
    def subject(self) -> str:
        return subject_of(vars(self))

    @property
    def id(self) -> str:
        return self.subject[:ID_DIGITS]


class Approvals:
    def __init__(self, state: State, policy: Path, keys: Sequence[bytes], audit: Audit) -> None:
        self._state, self._policy, self._audit = state, policy, audit
        self.once = Answers(state, policy, keys, ANSWER_LIFETIME)
        self.lasting = Answers(state, policy, keys, None)
        self._passed: deque[WaitingCall] = deque(maxlen=_ASKS_OF_ONE_CALL)

    async def decide(self, question: Question, caller: Caller, on_ask: str = "ask") -> None:
        """Returns if the call may go on, else raises Refused."""
        if on_ask != "ask":
            self._audit.record("ask", plugin=question.plugin, tool=question.tool, status=f"on_ask: {on_ask}")
            if on_ask != "allow":
                raise Refused(f"{question.plugin} asked for approval, and its policy says `on_ask: deny`")
            return
        call = self._as_shown(question, caller)
        if self.once.is_rejected(call.subject):
            raise Refused(f"the deployer rejected this call of {visible(call.tool)}")
        if self.once.spend(call.subject):
            self.forget(call)
            self._passed.append(call)
            self.record(call, "used")
        elif caller.ask:
            allowed = await caller.ask(replace(question, arguments=call.arguments, reason=call.reason))
            self.record(call, "approved" if allowed else "rejected", host=caller.host)
            if not allowed:
                raise Refused(f"the user declined this call of {visible(call.tool)}")
        else:
            raise Refused(self._leave_waiting(call))

    def command_for(self, *ids: str) -> str:
        """What the deployer types, from any folder."""
        key = " --key FILE" if self.once.needs_signature else ""
        return f"dshgate approve {' '.join(ids)} --policy {shlex.quote(str(self._policy))}{key}"

    def waiting(self) -> list[WaitingCall]:
        """Oldest first. Each id is derived from the content, so an edited entry answers to another."""
        calls = []
        with locked(self._folder):
            drop_older(self._folder, WAITING_LIFETIME)
            for path in self._entries("*"):
                with suppress(ValueError, TypeError, RecursionError):
                    calls.append(WaitingCall(**json.loads(path.read_bytes())))
        return calls

    def forget(self, call: WaitingCall) -> None:
        with locked(self._folder):
            self._path(call).unlink(missing_ok=True)

    def record(self, call: WaitingCall, status: str, **more: object) -> None:
        event = "ask" if status == "waiting" else "approval"
        fields = {"plugin": call.plugin, "tool": call.tool, "id": call.id, "arguments": call.digest}
        self._audit.record(event, **fields, status=status, **more)

    def _as_shown(self, question: Question, caller: Caller) -> WaitingCall:
        arguments = mask_arguments(question.arguments, caller.vault)
        text = json.dumps(arguments, sort_keys=True, ensure_ascii=False, separators=(",", ":"))
        data = text.encode(errors="backslashreplace")
        if len(data) > MAX_CALL_BYTES:
            raise Refused(
                f"the call needs approval, but is too large to show: over {MAX_CALL_BYTES >> 20} MiB"
            )
        return WaitingCall(
            question.plugin,
            question.tool,
            arguments,
            clipped(mask(question.reason, caller.vault), MAX_REASON),
            sorted(alias for alias in caller.vault if alias in text),
            self._audit.digest(data),
            self.once.needs_signature,
        )

    def _leave_waiting(self, call: WaitingCall) -> str:
        # A call can meet several asks. Those that it just passed are spent, so its retry needs them again.
        passed = [
            earlier for earlier in self._passed if (earlier.tool, earlier.digest) == (call.tool, call.digest)
        ]
        calls = {each.id: each for each in [*passed, call]}
        for each in calls.values():
            self._file(each)
        reason = f" ({visible(call.reason)})" if call.reason else ""
        return (
            f"{visible(call.tool)} needs a person's approval{reason}. Its id is {call.id}. "
            f"Ask the deployer to run `{self.command_for(*calls)}`, then repeat exactly this call."
        )

    def _file(self, call: WaitingCall) -> None:
        path = self._path(call)
        try:
            with locked(self._folder):
                drop_older(self._folder, WAITING_LIFETIME)
                if path.exists():
                    path.touch()
                    return
                for oldest in self._entries(path.name.partition("-")[0])[: 1 - MAX_WAITING]:
                    oldest.unlink()
                write_atomically(path, json.dumps(asdict(call)).encode(), 0o600)
        except OSError as error:
            raise Refused(f"the call needs approval, but cannot be kept for the deployer: {error}") from None
        self.record(call, "waiting")

    @property
    def _folder(self) -> Path:
        return self._state.of_policy(self._policy, "approvals", "waiting")

    def _path(self, call: WaitingCall) -> Path:
        return self._folder / f"{subject_of(call.plugin)[:16]}-{call.id}.json"

    def _entries(self, asker: str) -> list[Path]:
        return sorted(self._folder.glob(f"{asker}-*.json"), key=lambda path: path.stat().st_mtime_ns)
