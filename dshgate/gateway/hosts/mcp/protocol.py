"""MCP's two eras: revisions that open with `initialize`, and those that state themselves in each request."""

from dataclasses import dataclass
from typing import Any

from dshgate import __version__

HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSIONS = ("2026-07-28",)

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
UNSUPPORTED_VERSION = -32022

META = "io.modelcontextprotocol/"
SERVER_INFO = {"name": "dshgate", "version": __version__}
CAPABILITIES = {"tools": {"listChanged": True}, "prompts": {"listChanged": True}}

Json = dict[str, Any]


class RpcError(Exception):
    def __init__(self, code: int, message: str, data: Json | None = None) -> None:
        super().__init__(message)
        self.body = {"code": code, "message": message} | ({"data": data} if data else {})


@dataclass(frozen=True, slots=True)
class Peer:
    """What the host that sent a request can do."""

    stateless: bool = False
    elicits: bool = False


def stateless_peer(params: Json) -> Peer | None:
    """The peer that a request describes, or None if it relies on the handshake."""
    meta = params.get("_meta")
    if not isinstance(meta, dict) or (version := meta.get(META + "protocolVersion")) is None:
        return None
    if version in HANDSHAKE_VERSIONS:
        return None
    if version not in STATELESS_VERSIONS:
        offer = {"supported": [*STATELESS_VERSIONS, *HANDSHAKE_VERSIONS], "requested": version}
        raise RpcError(UNSUPPORTED_VERSION, "dshgate does not speak this protocol version", offer)
    return Peer(stateless=True, elicits=has_forms(meta.get(META + "clientCapabilities")))


def has_forms(capabilities: Any) -> bool:
    modes = capabilities.get("elicitation") if isinstance(capabilities, dict) else None
    return isinstance(modes, dict) and ("form" in modes or "url" not in modes)


def is_id(value: Any) -> bool:
    return type(value) in (str, int)  # not bool, which Python would confuse with 0 and 1


def text_field(params: Json, key: str, default: str | None = None) -> str:
    value = params.get(key, default)
    if not isinstance(value, str):
        raise RpcError(INVALID_PARAMS, f"`{key}` must be a string")
    return value


def object_field(params: Json, key: str) -> Json:
    value = params.get(key)
    if not isinstance(value, dict | None):
        raise RpcError(INVALID_PARAMS, f"`{key}` must be an object")
    return value or {}
