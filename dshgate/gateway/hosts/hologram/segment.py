"""The stage segment: the context of one stage, which HA shares among all its plugins.

No I/O. The caller holds HA's stage lock. Fields are slices of an append-only data area.
"""

import struct
from enum import IntEnum
from typing import Any

import orjson

from dshgate.gateway.hosts.hologram.memory import BadMemory, Buffer, Span, unpack

FIELD_COUNT = 19
_MAGIC = 0x48415348
_HEADER = struct.Struct("<IIII4xI")  # magic, field count, data base, data capacity, descriptor base
_DESCRIPTOR, _USED, _SEQ = struct.Struct("<II"), struct.Struct("<I"), struct.Struct("<Q")
_USED_AT, _SEQ_AT, _HEADER_SIZE = 16, 24, 32


class Field(IntEnum):
    RAW_MESSAGE = 0
    LLM_TEXT = 3
    RESPONSE = 6
    PHASE = 7
    CONTEXT_MSGS = 8
    TOOL_CALLS = 9
    TOOL_RESULTS = 10


class SegmentFull(BadMemory):
    """The live fields leave no room for a value. Nothing has been changed."""


def parse_objects(data: bytes, field: Field) -> list[dict[str, Any]]:
    try:
        items = orjson.loads(data or b"null") or []
    except orjson.JSONDecodeError as error:
        raise BadMemory(f"{field.name.lower()} is not JSON: {error.msg}") from None
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise BadMemory(f"{field.name.lower()} is not a list of objects")
    return items


class Segment:
    def __init__(self, buffer: Buffer, span: Span) -> None:
        magic, count, data, self._capacity, descriptors = unpack(_HEADER, buffer, span.start)
        if (magic, count) != (_MAGIC, FIELD_COUNT):
            raise BadMemory(f"the shared memory holds no stage segment of {FIELD_COUNT} fields")
        flags = descriptors + FIELD_COUNT * _DESCRIPTOR.size
        if descriptors < _HEADER_SIZE or flags + 2 > data or data + self._capacity > span.size:
            raise BadMemory("the stage segment's parts overlap")
        self._buffer, self._start = buffer, span.start
        self._data, self._descriptors = span.start + data, span.start + descriptors
        self._responded_at = span.start + flags + 1

    @property
    def seq(self) -> int:
        """Rises with every change, the kernel's and each plugin's."""
        return unpack(_SEQ, self._buffer, self._start + _SEQ_AT)[0]

    @property
    def responded(self) -> bool:
        return bool(self._buffer[self._responded_at])

    def read(self, field: int) -> bytes:
        offset, length = unpack(_DESCRIPTOR, self._buffer, self._descriptor_at(field))
        if offset + length > self._capacity:
            raise BadMemory(f"field {field} reaches outside the stage segment")
        return bytes(self._buffer[self._data + offset : self._data + offset + length])

    def text(self, field: Field) -> str:
        return self.read(field).decode(errors="replace")

    def objects(self, field: Field) -> list[dict[str, Any]]:
        return parse_objects(self.read(field), field)

    def write(self, field: Field, value: bytes) -> None:
        used = max(unpack(_USED, self._buffer, self._start + _USED_AT)[0], 1)
        if used + len(value) <= self._capacity:
            self._place({field: value}, used)
        else:
            self._repack(field, value)
        self._advance()

    def respond(self, text: str) -> None:
        """Deny the call, or end the turn. With no room for the text, the flag alone does that."""
        try:
            self.write(Field.RESPONSE, text.encode(errors="replace"))
        except SegmentFull:
            self._advance()
        self._buffer[self._responded_at] = 1

    def withdraw_response(self) -> None:
        self._buffer[self._responded_at] = 0
        _DESCRIPTOR.pack_into(self._buffer, self._descriptor_at(Field.RESPONSE), 0, 0)
        self._advance()

    def _repack(self, field: Field, value: bytes) -> None:
        live = {other: data for other in range(FIELD_COUNT) if (data := self.read(other))} | {field: value}
        if 1 + sum(map(len, live.values())) > self._capacity:
            raise SegmentFull(f"{len(value)} bytes do not fit in HA's stage segment")
        self._place(live, 1)

    def _place(self, values: dict[int, bytes], offset: int) -> None:
        for field, value in values.items():
            self._buffer[self._data + offset : self._data + offset + len(value)] = value
            _DESCRIPTOR.pack_into(
                self._buffer, self._descriptor_at(field), offset if value else 1, len(value)
            )
            offset += len(value)
        _USED.pack_into(self._buffer, self._start + _USED_AT, offset)

    def _descriptor_at(self, field: int) -> int:
        return self._descriptors + field * _DESCRIPTOR.size

    def _advance(self) -> None:
        _SEQ.pack_into(self._buffer, self._start + _SEQ_AT, (self.seq + 1) % 2**64)
