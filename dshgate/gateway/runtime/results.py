"""Turns whatever a sidecar calls a result into content that any host can take."""

import binascii
from typing import Any

import orjson

from dshgate.gateway.errors import CallFailed
from dshgate.gateway.runtime.messages import CallResult
from dshgate.policy.quantities import format_size

MAX_BLOCKS = 1000
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _block(block: Any) -> dict[str, Any]:
    """A bare string has one clear meaning. Anything else that is unknown is shown as its JSON, not lost."""
    if isinstance(block, str):
        return _text(block)
    fields = block if isinstance(block, dict) else {}
    if fields.get("type") == "text" and isinstance(fields.get("text"), str):
        return _text(fields["text"])
    if fields.get("type") == "image" and isinstance(data := fields.get("data"), str):
        if fields.get("mimeType") not in _IMAGE_TYPES:
            raise ValueError("an image is not PNG, JPEG, GIF or WebP")
        binascii.a2b_base64(data, strict_mode=True)
        return {"type": "image", "data": data, "mimeType": fields["mimeType"]}
    return _text(orjson.dumps(block).decode())


def read_result(plugin: str, reply: Any, limit: int) -> CallResult:
    try:
        if not isinstance(reply, dict) or not isinstance(reply.get("isError"), bool):
            raise ValueError("it does not say whether the call failed")
        given = reply.get("content", reply.get("text", []))  # a command gives text
        blocks = given if isinstance(given, list) else [given]
        if len(blocks) > MAX_BLOCKS:
            raise ValueError(f"it has over {MAX_BLOCKS} blocks")
        content = [_block(block) for block in blocks]
    except (ValueError, orjson.JSONEncodeError) as error:
        raise CallFailed(f"the plugin {plugin} gave a malformed result: {error}") from None
    size = sum(len(block["data"] if "data" in block else block["text"].encode()) for block in content)
    if size > limit:
        raise CallFailed(
            f"the result is {size:,} bytes, over the limit of {format_size(limit)} for the plugin {plugin};"
            " raise `limits.result` to allow more"
        )
    return CallResult(content, CallFailed.status if reply["isError"] else 0)
