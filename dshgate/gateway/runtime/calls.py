"""The one path of a call to a plugin's tool, whichever host it came from.

1. The policy: the tool's rule, the vault grant, the arguments, the rate.
2. Other plugins' hooks, and a person where one is wanted.
3. The sidecar, which gets a fresh serialisation of the values that were checked.
4. The result: validated, bounded, and passed through the hooks.
"""

import time
from collections.abc import Callable
from typing import Any

from dshgate.gateway.errors import CallFailed, GatewayError, Refused
from dshgate.gateway.runtime.approvals import Approvals
from dshgate.gateway.runtime.catalog import Entry
from dshgate.gateway.runtime.conversation import marked
from dshgate.gateway.runtime.denials import explain
from dshgate.gateway.runtime.exchange import Exchange
from dshgate.gateway.runtime.facilities import Facilities
from dshgate.gateway.runtime.hooks import Hooks, Review
from dshgate.gateway.runtime.messages import Caller, CallResult, Question
from dshgate.gateway.runtime.results import read_result
from dshgate.gateway.runtime.vault import mask


class Call:
    def __init__(
        self,
        entry: Entry,
        arguments: dict[str, Any],
        caller: Caller,
        facilities: Facilities,
        hooks: Hooks,
        approvals: Approvals,
    ) -> None:
        self._entry, self._plugin, self._arguments, self._caller = entry, entry.plugin, arguments, caller
        self._facilities, self._hooks, self._approvals = facilities, hooks, approvals
        self._exchange = Exchange(entry.own_name, self._approve_for_plugin)
        self._refusal: Refused | None = None

    async def run(self, current: Callable[[str], Entry | None]) -> CallResult:
        """`current` looks a name up in the policy as it is now."""
        review = None
        try:
            self._admit()
            name, owner = self._entry.tool.name, self._plugin.name
            if self._hooks.covers(name, owner) or self._entry.rule.action == "ask":
                review = await self._consult()
                self._confirm_unchanged(current(name))
            result = await self._forward(review)
        except GatewayError as error:
            result = CallResult.of_error(error)
        finally:
            if review:
                review.abandon()
            self._exchange.approve = None  # the cycle would keep large arguments until a collection
        return await self._with_denials(result) if self._exchange.denials or not result.ok else result

    def _admit(self) -> None:
        entry, plugin, name = self._entry, self._plugin, self._entry.tool.name
        if plugin.fault:
            raise plugin.fault.with_traceback(None)
        if entry.rule.action == "deny":
            raise self._denied("tool", entry.own_name, f"the policy does not permit {name}")
        if self._caller.vault and "vault" not in plugin.rules.host:
            raise self._denied(
                "vault", name, f"the call would pass a vault secret to the plugin {plugin.name}"
            )
        if problem := entry.check.against_policy(self._arguments):
            raise Refused(f"the policy refuses these arguments to {name}: {self._masked(problem)}")
        if problem := entry.check.against_tool(self._arguments):
            raise CallFailed(f"invalid arguments to {name}: {self._masked(problem)}")
        if entry.limiter and (wait := entry.limiter.admit(time.monotonic())):
            raise Refused(f"{name} is over its `rate` of {entry.limiter.rate}; try again in {wait:.1f} s")

    def _masked(self, text: str) -> str:
        return str(mask(text, self._caller.vault))

    def _denied(self, kind: str, target: str, message: str) -> Refused:
        denial = explain(self._facilities.deployment, self._plugin.name, kind, target)
        self._exchange.note(denial)
        self._plugin.record(denial)
        return Refused(message)

    async def _consult(self) -> Review:
        """The hooks first, so that nobody is asked about a call that a guard denies."""
        review = await self._hooks.before(
            self._entry.tool.name, self._arguments, self._caller, self._plugin.name
        )
        try:
            if review.decision == "deny":
                raise Refused(review.reason)
            if self._entry.rule.action == "ask":
                await self._approvals.decide(self._question(""), self._caller)
        except BaseException:
            review.abandon()
            raise
        return review

    def _confirm_unchanged(self, now: Entry | None) -> None:
        if not now or now.plugin is not self._plugin or now.rule != self._entry.rule:
            raise Refused("the policy changed while this call waited; make it again")

    def _question(self, reason: str) -> Question:
        return Question(self._plugin.name, self._entry.tool.name, self._arguments, reason)

    async def _approve_for_plugin(self, reason: str) -> bool:
        try:
            question = self._question(reason or "the plugin gave no reason")
            await self._approvals.decide(question, self._caller, self._plugin.rules.on_ask)
        except Refused as refusal:
            self._refusal = refusal
            return False
        return True

    async def _forward(self, review: Review | None) -> CallResult:
        plugin, name, timeout = self._plugin, self._entry.own_name, self._entry.tool.timeout
        contexts: list[str] = []
        if self._caller.vault:
            plugin.entrust(self._caller.vault)
        try:
            if self._entry.is_command:
                reply = await plugin.request(
                    "command", {"name": name[1:], **self._arguments}, timeout, self._exchange
                )
            else:
                reply = await plugin.request(
                    "call", {"name": name, "arguments": self._arguments}, timeout, self._exchange
                )
            result = read_result(plugin.name, reply, plugin.rules.limits.result)
            contexts = marked(plugin, reply["contexts"]) if reply.get("contexts") else []
        except GatewayError as error:
            result = CallResult.of_error(error)  # it can quote the plugin, so the hooks see it too
        if self._refusal and result.ok:
            contexts.append(f"dshgate: {self._refusal}")
        elif self._refusal:
            result = CallResult.of_error(self._refusal)
        if review:
            outcome = await review.after(result.text, not result.ok)
            if outcome.changed:
                status = (result.status or CallFailed.status) if outcome.failed else 0
                result, contexts = CallResult.of_text(outcome.text, status), []
            contexts += outcome.contexts
        result.content += ({"type": "text", "text": text} for text in contexts)
        return result

    async def _with_denials(self, result: CallResult) -> CallResult:
        denials = self._exchange.denials
        if result.ok:
            result.denials = [denial for denial in denials if denial.kind != "env"]
            return result
        await self._plugin.settle(self._exchange)
        # Code reads many optional variables: name one only if the failure does, or nothing else explains it.
        others = [denial for denial in denials if denial.kind != "env"]
        variables = [denial for denial in denials if denial.kind == "env"]
        variables = [denial for denial in variables if denial.target in result.text] or (
            [] if others else variables
        )
        for denial in variables:
            self._plugin.record(denial)
        result.denials = others + variables
        return result
