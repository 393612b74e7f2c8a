"""What `cordis_inspect_list` and `cordis_inspect_query` tell the model about the world its plugin runs in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dshgate.gateway.errors import CallFailed
from dshgate.gateway.runtime.messages import Tool
from dshgate.gateway.text import clipped, visible
from dshgate.policy.models import Grants

View = dict[str, Any]

EXAMPLE = """\
return { inject: ['tools'], apply(ctx) {
  harness.registerTool(ctx, harness.defineTool({
    name: 'shout', description: 'Put a text in capitals.',
    parameters: { text: { type: 'string', required: true } },
    output: { schema: { type: 'string' }, render: (_, text) => [{ type: 'text', text }] },
    execute: async ({ text }) => text.toUpperCase(),
  }))
} }"""

_BUILTINS = {
    "ctx": (
        "The Cordis context that apply gets. List the services that you use in `inject`.",
        ["ctx.get(service)", "ctx.on(event, listener)", "ctx.provide(name, value)", "ctx.effect(() => undo)"],
    ),
    "harness": (
        "Makes tools, and offers them to the model.",
        [
            "harness.defineTool({name, description, parameters, output, execute})",
            "harness.registerTool(ctx, tool)",
        ],
    ),
    "console": ("Writes to the plugin's log, which the deployer reads.", ["console.log(...values)"]),
    "process": (
        "Node's globals and modules all work, as far as the grants go (see the Grant provider).",
        ["process.getBuiltinModule('node:fs')", "fetch(url)", "setTimeout(callback, ms)"],
    ),
}
SERVICES = {
    "tools": ("Tools and guards.", ["register(tool)", "guard(exec => reasonToDeny | undefined)"]),
    "commands": ("Slash commands.", ["register({name, description, handler})"]),
    "systemPrompt": ("Adds to the prompt. Needs `host: [prompt]`.", ["section({name, order, text})"]),
}
_HOOK = "Sees the plugin's own calls, and others as far as the `hooks` grant goes."
_HOSTS = "Needs `host: [events]`."
_EVENTS = {
    "tools/pre-execute": (_HOOK, "waterfall", "(exec, next) => next() | {kind: 'deny' | 'ask', reason}"),
    "tools/execute": (_HOOK, "waterfall", "(exec, next) => result"),
    "tools/post-execute": (_HOOK, "waterfall", "(exec, result, next) => next() | {kind: 'accept', content}"),
    "tools/result": (_HOOK, "emit", "(exec, result) => void"),
    "session/event": (_HOSTS, "emit", "(session, event) => void"),
    "agent/status": (_HOSTS, "emit", "({agent, status}) => void"),
}


@dataclass(frozen=True)
class Provider:
    """`field` is the optional input that picks one entry."""

    method: str
    description: str
    answer: Callable[[Any], View]
    field: str = ""


def _services(wanted: Any) -> View:
    rows = [
        {"key": key, "description": description, "methods": [{"signature": each} for each in methods]}
        for key, (description, methods) in SERVICES.items()
    ]
    return _pick(rows, "service", "key", wanted)


def _events(wanted: Any) -> View:
    rows = [
        {"name": name, "description": description, "mode": mode, "signature": signature}
        for name, (description, mode, signature) in _EVENTS.items()
    ]
    return _pick(rows, "event", "name", wanted)


def _pick(rows: Sequence[View], kind: str, key: str, wanted: Any) -> View:
    if wanted is None:
        return {"mode": "catalog", f"{kind}s": rows}
    for row in rows:
        if row[key] == wanted:
            return {"mode": kind, kind: row, "referencedTypes": []}
    raise CallFailed(f"the catalog has no {kind} {visible(clipped(str(wanted), 80))}")


def _builtins(_: Any) -> View:
    rows = [
        {"name": name, "description": description, "signatures": signatures}
        for name, (description, signatures) in _BUILTINS.items()
    ]
    return {"builtins": rows, "referencedTypes": [], "example": EXAMPLE}


def _grants(grants: Grants) -> View:
    """Variables and secrets by name only."""
    return {
        "files": {"read": [*map(str, grants.files.read)], "write": [*map(str, grants.files.write)]},
        "network": [*map(str, grants.network)],
        "listen": [*map(str, grants.listen)],
        "exec": grants.exec,
        "env": [*grants.env, *grants.secrets],
        "hooks": dict(grants.hooks),
        "host": grants.host,
        "limits": dict(grants.limits),
    }


class Providers:
    def __init__(self, tools: Callable[[], Sequence[Tool]], grants: Grants) -> None:
        def list_tools(_: Any) -> View:
            keys = ("name", "description", "parameters")
            return {"tools": [{key: getattr(tool, key) for key in keys} for tool in tools()]}

        self._by_id = {
            "Service": Provider("listService", "The main services to inject.", _services, "service"),
            "Event": Provider("listEvents", "The events that a plugin can listen to.", _events, "event"),
            "Builtin": Provider("listBuiltins", "The code's globals, and an example plugin.", _builtins),
            "Tool": Provider("listTools", "The gateway's tools. Their names are taken.", list_tools),
            "Grant": Provider(
                "listGrants", "All that a dynamic plugin can touch.", lambda _: _grants(grants)
            ),
        }

    def listing(self) -> View:
        return {"providers": [_manifest(name, provider) for name, provider in self._by_id.items()]}

    def query(self, arguments: View) -> View:
        asked = {key: arguments[key] for key in ("platform", "provider", "method")}
        provider, given = self._by_id.get(asked["provider"]), arguments.get("input")
        if asked["platform"] != "host" or provider is None or provider.method != asked["method"]:
            known = ", ".join(f"{name}.{each.method}" for name, each in self._by_id.items())
            raise CallFailed(f'there is no such query; the platform is "host", and it has {known}')
        return asked | {
            "data": provider.answer(given.get(provider.field) if isinstance(given, dict) else None)
        }


def _manifest(name: str, provider: Provider) -> View:
    properties = {provider.field: {"type": "string"}} if provider.field else {}
    method = {
        "name": provider.method,
        "description": provider.description,
        "inputSchema": {"type": "object", "properties": properties},
        "outputSchema": {"type": "object"},
    }
    return {"platform": "host", "id": name, "description": provider.description, "methods": [method]}
