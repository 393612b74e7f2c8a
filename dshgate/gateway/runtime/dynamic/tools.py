"""The `cordis_*` tools as the model sees them. Names and arguments are those of dsh."""

from typing import Any

from dshgate.gateway.runtime.messages import Tool

MAX_CODE = 256 << 10  # bytes
START_SECONDS = 30.0


def _object(properties: dict[str, Any], *optional: str) -> dict[str, Any]:
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def _closed(properties: dict[str, Any], *optional: str) -> dict[str, Any]:
    return _object(properties, *optional) | {"additionalProperties": False}


def _text(description: str, **limits: Any) -> dict[str, Any]:
    return {"type": "string", "description": description, **limits}


def _tool(name: str, description: str, parameters: dict[str, Any]) -> Tool:
    return Tool(name, "", description, parameters, timeout=START_SECONDS + 20)


_PLUGIN_ID = _text("As cordis_define returned it.")
_PACKAGE_ID = _text("One version of that plugin, as cordis_define returned it.")
_PREFIX = _text("3 to 6 lower-case letters, to which a number is added.")
_TARGET = {
    "oneOf": [
        _closed({"kind": {"type": "string", "const": "new"}, "idPrefix": _PREFIX}),
        _closed({"kind": {"type": "string", "const": "existing"}, "pluginId": _PLUGIN_ID}),
    ]
}
_CODE = {
    "host": _text("The body of an async function, in plain JavaScript, that returns {inject, apply(ctx)}."),
    "client": _text("Browser code. It is refused here."),
}

DEFINE = _tool(
    "cordis_define",
    "Store a version (a package) of a plugin that you write. Its syntax is checked and nothing runs; "
    "cordis_run comes next. A package never changes: to fix one, define another with kind 'existing'. "
    "cordis_inspect_query (host, Builtin, listBuiltins) shows what the code can use, with an example.",
    _object(
        {
            "plugin": _TARGET,
            "name": _text("A short name for this version.", maxLength=100),
            "purpose": _text("One sentence for the deployer, who decides whether it runs.", maxLength=1000),
            "code": _closed(_CODE, *_CODE),
        }
    ),
)
RUN = _tool(
    "cordis_run",
    "Start a package in its own sandbox. If the status is 'awaiting-approval', pass the message on to the "
    "user: the package starts once the deployer approves it. An update stops the old run first; if it "
    "fails, nothing runs until you start another package or roll back to currentPackageId.",
    _object(
        {
            "pluginId": _PLUGIN_ID,
            "packageId": _PACKAGE_ID,
            "mode": _text(
                "'run' for a first start, a restart or a rollback; 'update' to leave currentPackageId.",
                enum=["run", "update"],
            ),
        }
    ),
)
STOP = _tool(
    "cordis_stop",
    "Stop a dynamic plugin, or cancel its wait for approval. Its packages and approvals stay.",
    _object({"pluginId": _PLUGIN_ID}),
)
UNDEFINE = _tool(
    "cordis_undefine",
    "Stop a dynamic plugin and delete it for good, with its packages, approvals and home.",
    _object({"pluginId": _PLUGIN_ID}),
)
INSPECT_SELF = _tool(
    "cordis_inspect_self",
    "With no id, list the dynamic plugins. With pluginId, list its packages. With packageId too, show that "
    "package's source, its state, and the error and stack of its last start.",
    _object({"pluginId": _PLUGIN_ID, "packageId": _PACKAGE_ID}, "pluginId", "packageId"),
)
INSPECT_LIST = _tool(
    "cordis_inspect_list", "List the providers and methods that cordis_inspect_query takes.", _object({})
)
INSPECT_QUERY = _tool(
    "cordis_inspect_query",
    "Look up the tools, services, events, globals or grants that a dynamic plugin would find.",
    _object(
        {
            "platform": _text("Only 'host' has providers here.", enum=["host", "client"]),
            "provider": _text("An id from cordis_inspect_list."),
            "method": _text("That provider's method."),
            "input": {"description": "What the method's inputSchema asks for."},
        },
        "input",
    ),
)
