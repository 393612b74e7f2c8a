"""What `approve` and `reject` answer: a call or a dynamic plugin's package, found by its id and shown."""

import json
import re
from pathlib import Path

from dshgate.gateway.cli.signing import owners_state
from dshgate.gateway.errors import BadUsage
from dshgate.gateway.runtime.approvals import ANSWER_LIFETIME, Approvals, WaitingCall
from dshgate.gateway.runtime.dynamic.catalog import Catalog, Package
from dshgate.gateway.runtime.dynamic.consent import Consent
from dshgate.gateway.text import clipped, visible
from dshgate.gateway.trust.audit import Audit
from dshgate.gateway.trust.signatures import Signer

Request = WaitingCall | Package

# As JavaScript ends a line, or code could hide behind `//`. The unusual ends stay, to be shown escaped.
_LINE_END = re.compile(r"\r?\n|(?<=[\r\u2028\u2029])")


class Requests:
    def __init__(self, policy: Path) -> None:
        state = owners_state()
        self._policy = policy
        self._audit = Audit(state, policy)
        self._approvals = Approvals(state, policy, (), self._audit)
        self._catalog = Catalog(state, policy)
        self._consent = Consent(self._approvals.lasting, self._catalog)

    def close(self) -> None:
        self._audit.close()

    def waiting(self) -> list[Request]:
        calls = [
            call for call in self._approvals.waiting() if not self._approvals.once.is_approved(call.subject)
        ]
        packages = [
            self._catalog.package(definition, attempt.package)
            for definition in self._catalog.read().plugins
            if (attempt := definition.attempt_in("awaiting-approval"))
        ]
        return [*calls, *(package for package in packages if not self._consent.covers(package))]

    def find(self, wanted: str) -> Request:
        """A plugin's id stands for the package that it waits with, else the one that it ran last."""
        for call in self._approvals.waiting():
            if call.id == wanted:
                return call
        for definition in self._catalog.read().plugins:
            if wanted in definition.packages:
                return self._catalog.package(definition, wanted)
            if wanted.removeprefix("@") == definition.id:
                return self._catalog.package(definition, definition.target)
        raise BadUsage(
            f"nothing has the id {visible(clipped(wanted, 80))} under {self._policy}: it may have been used "
            "or have expired; `dshgate approve` lists what waits"
        )

    def needs_key(self, request: Request) -> bool:
        if isinstance(request, Package):
            return self._approvals.lasting.needs_signature or self._catalog.read().needs_key
        return self._approvals.once.needs_signature or request.needs_key

    def approve(self, request: Request, signer: Signer | None, *, always: bool) -> str:
        if isinstance(request, WaitingCall):
            self._approvals.once.approve(request.subject, signer)
            self._approvals.record(request, "approved")
            return f"this exact call passes once, within {ANSWER_LIFETIME / 60:.0f} minutes"
        self._consent.approve(request, signer, always=always)
        self._record(request, "approved always" if always else "approved")
        return f"this {'and every other ' if always else ''}package of {request.plugin} may run"

    def reject(self, request: Request) -> str:
        if isinstance(request, WaitingCall):
            self._approvals.once.reject(request.subject)
            self._approvals.forget(request)
            self._approvals.record(request, "rejected")
            return f"for {ANSWER_LIFETIME / 60:.0f} minutes this call is refused without asking again"
        self._consent.reject(request)
        self._record(request, "rejected")
        return f"this code never runs, and each new package of {request.plugin} needs approval"

    def _record(self, package: Package, status: str) -> None:
        self._audit.record("approval", plugin=f"@{package.plugin}", id=package.id, status=status)


def headline(request: Request) -> str:
    if isinstance(request, Package):
        return visible(f"{request.id}  run the dynamic plugin {request.plugin}: {request.name}")
    return visible(f"{request.id}  call {request.tool}, asked for {request.plugin}")


def in_full(request: Request) -> str:
    """Nothing is cut, and no line of untrusted text can pass for one of ours."""
    if isinstance(request, Package):
        source = enumerate(_LINE_END.split(request.code), 1)
        lines = [f"purpose, as the model gives it: {request.purpose}", "source:"]
        lines += [f"{number:>5} | {line}" for number, line in source]
    else:
        lines = [f"reason: {request.reason}"] if request.reason else []
        lines += [f"filled in from the vault: {' '.join(request.vault)}"] if request.vault else []
        lines += f"arguments: {json.dumps(request.arguments, indent=2, ensure_ascii=False)}".split("\n")
    return "\n".join([headline(request), *(f"  {visible(line, keep=chr(9))}" for line in lines)])
