"""The audit log's format, version 1, and its verification. No I/O.

A record is one line of JSON that opens with `v` and `seq` and closes with `prev` and `hash`. The hash is
the SHA-256 of the line's bytes before `,"hash"`, so checking it depends on no JSON library's spelling.
"""

import json
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from typing import Any, NamedTuple

import orjson

from dshgate.gateway.text import clipped

VERSION = 1
MAX_LINE = 1 << 20  # bytes
MAX_FIELD = 4096  # characters: a whole path
_SEAL = b',"hash":"%b"}\n'
_SEAL_BYTES = len(_SEAL % bytes(64))
_TYPES = {"v": int, "seq": int, "time": str, "event": str, "policy": str, "prev": str, "hash": str}


class Head(NamedTuple):
    """The last record of a chain."""

    seq: int
    hash: str


EMPTY = Head(0, "0" * 64)


def encode_fields(fields: dict[str, Any]) -> bytes:
    """The members of a JSON object, without its braces: bounded, and safe to `cat` to a terminal."""
    try:
        data = orjson.dumps(fields, default=str)
        if len(data) <= MAX_FIELD and data.decode().isprintable():
            return data[1:-1]
    except TypeError:
        pass  # a lone surrogate or a huge number
    tamed = {name: _tame(value) for name, value in fields.items()}
    return json.dumps(tamed, separators=(",", ":")).encode()[1:-1]


def _tame(value: object) -> object:
    if value is None or (isinstance(value, int | float) and abs(value) < 2**63):
        return value
    text = value.isoformat() if isinstance(value, datetime) else str(value)
    return clipped(text, MAX_FIELD).encode(errors="backslashreplace").decode()


def seal(head: Head, members: bytes) -> tuple[bytes, Head]:
    """The line that follows `head`, and the new head."""
    body = b'{"v":%d,"seq":%d,%b,"prev":"%b"' % (VERSION, head.seq + 1, members, head.hash.encode())
    own = sha256(body).hexdigest()
    return body + _SEAL % own.encode(), Head(head.seq + 1, own)


def parse_line(line: bytes) -> dict[str, Any]:
    """The record on a line. Raises ValueError if it is none, or is not as it was written."""
    try:
        record = orjson.loads(line)
    except ValueError:
        raise ValueError("it is not JSON") from None
    if not isinstance(record, dict):
        raise ValueError("it is not a record")
    if record.get("v") != VERSION:
        raise ValueError(f"its format is not version {VERSION}, the one that this release reads")
    if any(type(record.get(name)) is not kind for name, kind in _TYPES.items()):
        raise ValueError("a field is missing or of the wrong type")
    if line[-_SEAL_BYTES:] != _SEAL % sha256(line[:-_SEAL_BYTES]).hexdigest().encode():
        raise ValueError("it was altered: its hash does not match its content")
    return record


@dataclass
class Chain:
    """Follows records, oldest first, and raises ValueError at the first that does not belong."""

    head: Head = EMPTY
    first: int = 0
    kept_from: int = 1  # as the latest rotation stated

    def extend(self, line: bytes) -> dict[str, Any]:
        record = parse_line(line)
        if not self.first:
            self.first = record["seq"]
            if self.first > 1:
                self.head = Head(self.first - 1, record["prev"])
        if record["seq"] != self.head.seq + 1:
            raise ValueError(f"record {record['seq']} stands in its place: records were removed or reordered")
        if record["prev"] != self.head.hash:
            raise ValueError("it does not follow the record before it: one of the two was replaced")
        if record["event"] == "rotation" and type(record.get("kept_from")) is int:
            self.kept_from = record["kept_from"]
        self.head = Head(record["seq"], record["hash"])
        return record
