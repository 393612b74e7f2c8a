"""A deployment as a reviewer needs it: what is broken, what each plugin can touch, and what is risky."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dshgate.gateway.egress.client import egress_flags
from dshgate.gateway.egress.secrets import Secrets
from dshgate.gateway.errors import GatewayError, Refused
from dshgate.gateway.manage.findings import Finding, findings
from dshgate.gateway.manage.naming import ToolNames, ruled_names
from dshgate.gateway.manage.privacy import private_paths
from dshgate.gateway.packages.specs import is_remote, local_path
from dshgate.gateway.packages.store import Store
from dshgate.gateway.runtime.deployment import Deployment
from dshgate.gateway.runtime.grants import check_grants
from dshgate.gateway.trust.lock import Pin, stale_reason
from dshgate.policy.decisions import rule_for
from dshgate.policy.hosts import is_loopback
from dshgate.policy.models import Grants, Limits, PluginRules, SecretRule, ToolRule
from dshgate.policy.quantities import format_size, format_time

DYNAMIC = "(dynamic)"
_INTERPRETER = re.compile(
    r"(ba|da|z|k|c|tc|fi|a)?sh|pwsh|busybox|env|xargs|make|[gm]?awk|node(js)?|deno|bun|np[mx]|pnpm|yarn"
    r"|(python|pypy|perl|ruby|php|lua|tclsh)[\d.]*|uvx?|java|Rscript"
)


@dataclass
class Review:
    """Of one plugin, or of the ceiling for dynamic ones."""

    name: str
    reach: dict[str, list[str]]
    faults: list[GatewayError] = field(default_factory=list)
    risks: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def attempt(self, check: Callable[[], object]) -> None:
        try:
            check()
        except GatewayError as error:
            self.faults.append(error)


def is_interpreter(program: str) -> bool:
    return bool(_INTERPRETER.fullmatch(Path(program).name))


def spelled(path: Path, policy: Path) -> str:
    """As a policy would have it, so that it means the same on another machine."""
    for folder, prefix in ((policy.parent, "./"), (Path.home(), "~/")):
        if path.is_relative_to(folder) and len(folder.parts) > 1:
            return prefix + "/".join(path.relative_to(folder).parts)
    return str(path)


def review_all(deployment: Deployment, progress: Callable[[str], None]) -> Iterator[Review]:
    names = ToolNames(deployment)
    for name in deployment.policy.plugins:
        progress(f"verifying {name}")
        yield review_plugin(deployment, name, names)
    if deployment.policy.dynamic.enabled:
        yield _review_grants(deployment, DYNAMIC, deployment.policy.dynamic)


def review_plugin(deployment: Deployment, name: str, names: ToolNames) -> Review:
    rules, pin = deployment.policy.plugins[name], deployment.lock.plugins.get(name)
    review = _review_grants(deployment, name, rules)
    review.reach = _identity(rules, pin) | review.reach
    review.risks += _source_risks(deployment, rules)
    if reason := stale_reason(pin, rules):
        review.faults.append(Refused(reason))
    elif pin:
        store = Store(deployment.state)
        review.attempt(lambda: [store.verify(package.sha256) for package in pin.packages if package.sha256])
        review.attempt(lambda: names.claim(name, pin))
        review.risks += _stored_secrets(deployment, pin, store)
        review.findings = findings(name, rules, pin)
    return review


def _review_grants(deployment: Deployment, name: str, grants: Grants) -> Review:
    review = Review(name, _reach(grants, deployment.path))
    review.attempt(lambda: review.risks.extend(check_grants(deployment, name, grants)))
    review.attempt(lambda: review.risks.extend(egress_flags(deployment.policy, grants)))
    review.risks += _risks(grants)
    for secret, rule in grants.secrets.items():
        try:
            Secrets.load({secret: rule})
        except Refused as error:
            review.faults.append(error)
        except GatewayError as error:  # the host may well have a variable that this shell lacks
            review.risks.append(f"it would not start from this shell: {error}")
    return review


def _identity(rules: PluginRules, pin: Pin | None) -> dict[str, list[str]]:
    rows = {"source": [package.source for package in rules.packages]}
    for tool in ruled_names(pin) if pin else ():
        rule = rule_for(rules, tool)
        label = {"allow": "tools", "ask": "tools, if asked", "deny": "tools denied"}[rule.action]
        rows.setdefault(label, []).append(tool + _conditions(rule))
    return rows | ({"prefix": [rules.prefix]} if rules.prefix else {})


def _conditions(rule: ToolRule) -> str:
    parts = [f"limits on {' and '.join(rule.args)}" if rule.args else "", str(rule.rate or "")]
    text = "; ".join(filter(None, [*parts, format_time(rule.timeout) if rule.timeout else ""]))
    return text and f" ({text})"


def _reach(grants: Grants, policy: Path) -> dict[str, list[str]]:
    powers = " and ".join(grants.hooks.may) or "watch"
    rows: dict[str, list[str]] = {
        "reads": [spelled(path, policy) for path in grants.files.read],
        "writes": [spelled(path, policy) for path in grants.files.write],
        "home": [f"{name} from {spelled(path, policy)}" for name, path in grants.home.items()],
        "network": [str(grant) for grant in grants.network],
        "listens": [str(endpoint) for endpoint in grants.listen],
        "programs": list(grants.exec),
        "env": list(grants.env),
        "secrets": [_secret(name, rule) for name, rule in grants.secrets.items()],
        "hooks": [f"may {powers}: {', '.join(grants.hooks.tools)}"] if grants.hooks.tools else [],
        "host": list(grants.host),
    }
    rows = {label: items for label, items in rows.items() if items} or {"grants": ["none"]}
    usual = Limits()
    limits = [f"{key} {_limit(key, value)}" for key, value in grants.limits if value != getattr(usual, key)]
    if limits:
        rows["limits"] = limits
    return rows


def _secret(name: str, rule: SecretRule) -> str:
    return f"{name} (revealed)" if rule.reveal else f"{name} for {' and '.join(map(str, rule.hosts))}"


def _limit(key: str, value: float) -> str:
    if key in ("timeout", "idle"):
        return format_time(value)
    return format_size(value) if key in ("memory", "disk", "result") else str(value)


def _risks(grants: Grants) -> Iterator[str]:
    wide = [str(grant) for grant in grants.network if grant.exact is None]
    distant = [str(grant) for grant in grants.network if grant.host is None or not is_loopback(grant.host)]
    if wide and (grants.files.read or grants.files.write or grants.home):
        yield f"it reads private files and has a wide network grant ({', '.join(wide)}), so it can leak them"
    seen = {
        "other tools' calls and results": grants.hooks.tools,
        "the conversation": "events" in grants.host,
        "HologramAgent's vault secrets": "vault" in grants.host,
    }
    if distant and (what := [text for text, granted in seen.items() if granted]):
        yield f"it sees {', '.join(what)}, and can send what it sees to {', '.join(distant)}"
    for program in filter(is_interpreter, grants.exec):
        yield f"{program} is a shell or interpreter: it can do whatever the other grants allow"
    if "vault" in grants.host:
        yield "it is passed the values of HologramAgent's vault secrets"
    if grants.hooks.may and not grants.hooks.tools:
        yield "`hooks.may` guards nothing until `hooks.tools` names some calls"
    if grants.on_ask == "allow":
        yield "whatever it asks approval for is allowed, with nobody asked"


def _source_risks(deployment: Deployment, rules: PluginRules) -> Iterator[str]:
    for package in rules.packages:
        source = _on_disk(deployment, package.source)
        if source and any(source.is_relative_to(p) or p.is_relative_to(source) for p in rules.files.write):
            yield f"it can write {package.source}, which the next `update` would pin"


def _stored_secrets(deployment: Deployment, pin: Pin, store: Store) -> Iterator[str]:
    """Pinning leaves these out, but only those that the policy named by then."""
    for package in pin.packages:
        if not (source := _on_disk(deployment, package.source)):
            continue
        for path in private_paths(deployment):
            if source in path.parents and (store.path(package.sha256) / path.relative_to(source)).exists():
                yield f"its pinned code holds a copy of {path}; `dshgate update` leaves that out"


def _on_disk(deployment: Deployment, source: str) -> Path | None:
    elsewhere = is_remote(source) or source.startswith(("builtin:", "profile:"))
    return None if elsewhere else local_path(source, deployment.path.parent)
