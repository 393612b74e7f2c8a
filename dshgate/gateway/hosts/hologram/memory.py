"""HA's shared memory: the superblock, and the arena that carries tool arguments and results.

No I/O: everything works on a buffer. Every other plugin of HA's can write that buffer, so each
offset is checked where it is used, and whatever does not add up raises BadMemory.
"""

import mmap
import struct
from typing import Any, NamedTuple, TypeAlias

Buffer: TypeAlias = mmap.mmap | bytearray

JSON, EXTRA_BLOCK = 1, 2  # a reference's flags
_REGION_MAGIC, _ARENA_MAGIC = 0x554D5352, 0x41524E41
_SUPERBLOCK = struct.Struct("<I16xII8xII")  # magic, stage offset and size, arena offset and size
_ARENA_HEADER = struct.Struct("<II12xII")  # magic, version, table base, table entries
_TABLE_ENTRY = struct.Struct("<II4xI4xI8x")  # data offset, length, check id, live
_V2_BLOCK = struct.Struct("<II8x")  # size, state
_U32 = struct.Struct("<I")
_MOVES_TOLERATED = 8


class BadMemory(Exception):
    """The shared memory is not laid out as HA lays it out, or a reference into it is dead."""


class Span(NamedTuple):
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size


def unpack(layout: struct.Struct, buffer: Buffer, at: int) -> tuple[int, ...]:
    if not 0 <= at <= len(buffer) - layout.size:
        raise BadMemory(f"offset {at} is outside the shared memory")
    return layout.unpack_from(buffer, at)


def read_superblock(buffer: Buffer) -> tuple[Span, Span]:
    """Where the stage segment and the arena lie."""
    magic, *numbers = unpack(_SUPERBLOCK, buffer, 0)
    if magic != _REGION_MAGIC:
        raise BadMemory("the shared memory does not start with HA's magic number")
    stage, arena = Span(*numbers[:2]), Span(*numbers[2:])
    if max(stage.end, arena.end) > len(buffer):
        raise BadMemory("the superblock describes more memory than is mapped")
    return stage, arena


class Reference(NamedTuple):
    """Bytes in the arena. `block` is a handle in v3 and an address in v2."""

    block: int
    inner: int
    length: int
    generation: int = 0

    def part(self, skip: int, length: int) -> "Reference":
        if skip < 0 or length < 0 or skip + length > self.length:
            raise BadMemory(f"{length} bytes at {skip} do not fit in a block of {self.length}")
        return Reference(self.block, self.inner + skip, length, self.generation)


class Arena:
    """Reads and writes payload bytes. Only the kernel allocates."""

    def __init__(self, buffer: Buffer, span: Span, version: int) -> None:
        magic, found, table, self._handles = unpack(_ARENA_HEADER, buffer, span.start)
        if (magic, found) != (_ARENA_MAGIC, version):
            raise BadMemory(f"the shared memory holds no arena of version {version}")
        self.version = version
        self.size = span.size
        self._buffer, self._start, self._end = buffer, span.start, span.end
        self._table = span.start + table

    def parse(self, wire: Any) -> Reference:
        """v2 capitalises its keys, and a zero may be left out."""
        if not isinstance(wire, dict):
            raise BadMemory("a reference is missing")
        get = {key.lower(): value for key, value in wire.items()}.get
        if self.version == 3:
            reference = Reference(get("handle", 0), get("inner_offset", 0), get("length", 0))
        else:
            reference = Reference(get("offset", 0), 0, get("length", 0), get("generation", 0))
        for number in reference:
            if type(number) is not int or number < 0:
                raise BadMemory("a reference holds something other than unsigned integers")
        return reference

    def spell(self, reference: Reference, flags: int = 0) -> dict[str, int]:
        block, inner, length, generation = reference
        if self.version == 3:
            return {"handle": block, "inner_offset": inner, "length": length, "flags": flags}
        return {"offset": block + inner, "length": length, "generation": generation, "flags": flags}

    def read(self, reference: Reference) -> bytes:
        return self._copy(reference, None)

    def write(self, reference: Reference, data: bytes) -> None:
        self._copy(reference.part(0, len(data)), data)

    def _copy(self, reference: Reference, data: bytes | None) -> bytes:
        """v3 moves blocks with no lock against us, so a copy counts only if the block has stayed put."""
        for _ in range(_MOVES_TOLERATED):
            if (place := self._locate(reference)) is None:
                continue
            where = slice(place[0], place[0] + reference.length)
            if data is not None:
                self._buffer[where] = data
            copied = bytes(self._buffer[where]) if data is None else data
            if self._locate(reference) == place:
                return copied
        raise BadMemory("a block keeps moving")

    def _locate(self, reference: Reference) -> tuple[int, int] | None:
        """The payload's address and the block's check id; None in the middle of a move."""
        block, inner, length, _ = reference
        if self.version == 3:
            if block >= self._handles:
                raise BadMemory(f"there is no handle {block}")
            data, size, check, live = unpack(_TABLE_ENTRY, self._buffer, self._table + 32 * block)
        else:
            data, check = block, 0
            size, live = unpack(_V2_BLOCK, self._buffer, data - _V2_BLOCK.size)
        if not live:
            raise BadMemory("the block has been released")
        if inner + length > size or data < self._start or data + inner + length > self._end:
            raise BadMemory("a reference reaches outside its block")
        if self.version == 3 and unpack(_U32, self._buffer, data - 8)[0] != check:
            return None
        return data + inner, check
