"""The kernel's side of the shared memory: the superblock, the stage segment and the arena."""

import fcntl
import itertools
import mmap
import os
import struct
import threading
from dataclasses import dataclass

from dshgate.sandbox_node.jail.kernel import memfd_create
from tests.hologram.kernel.wire import Refusal, Violation, go_json, strict_json

STAGE_AT, STAGE_SIZE, RING_SIZE, ARENA_AT = 64, 262_144, 327_700, 589_912
DATA_AT, CAPACITY = STAGE_AT + 224, STAGE_SIZE - 224
USED_AT, SEQ_AT, RESPONSE_SET_AT = STAGE_AT + 16, STAGE_AT + 24, STAGE_AT + 217
TEXTS = [
    "raw_message",
    "user_id",
    "group_id",
    "llm_text",
    "reasoning_content",
    "final_text",
    "response",
    "phase",
]
LISTS = ["context_msgs", "tool_calls", "tool_results", "memory", "token_usage", "errors"]
FIELDS = [*TEXTS, *LISTS, "media_blocks", "media_type", "input_source", "output_channel", "bag"]
SHAPES = {
    "context_msgs": {},
    "tool_calls": {"id": str, "name": str, "arguments": dict},
    "tool_results": {"call_id": str, "name": str, "success": bool},
}
KERNEL, PLUGIN = 0, 1  # owners
GENERATION, HANDLES = 7, 4096


class Region:
    def __init__(self, version, arena_size):
        self.size = ARENA_AT + arena_size
        first = memfd_create("hologram-region")
        self.fd = fcntl.fcntl(first, fcntl.F_DUPFD_CLOEXEC, 10)  # clear of the numbers that a plugin gets
        os.close(first)
        os.ftruncate(self.fd, self.size)
        self.bytes = mmap.mmap(self.fd, self.size)
        ring_at = STAGE_AT + STAGE_SIZE
        self.put(0, 0x554D5352, 0, GENERATION, 0, self.size, STAGE_AT, STAGE_SIZE, ring_at, RING_SIZE)
        self.put(36, ARENA_AT, arena_size)
        self.put(ring_at, 0x48455654, 1, 0, 0, 8192)
        self.segment = StageSegment(self)
        self.arena = Allocator(self, version, arena_size)

    def put(self, at, *numbers):
        struct.pack_into(f"<{len(numbers)}I", self.bytes, at, *numbers)

    def get(self, at, count=1):
        return struct.unpack_from(f"<{count}I", self.bytes, at)

    def close(self):
        self.bytes.close()
        os.close(self.fd)


class StageSegment:
    def __init__(self, region):
        self.region = region
        region.put(STAGE_AT, 0x48415348, len(FIELDS), 224, CAPACITY, 0, 64)

    @property
    def seq(self):
        return self.region.get(SEQ_AT)[0]

    def image(self):
        return self.region.bytes[STAGE_AT : STAGE_AT + STAGE_SIZE]

    def descriptor(self, name):
        return STAGE_AT + 64 + 8 * FIELDS.index(name)

    def raw(self, name):
        offset, length = self.region.get(self.descriptor(name), 2)
        if length and offset + length > min(CAPACITY, self.region.get(USED_AT)[0]):
            raise Violation(f"{name} lies beyond the used part of the segment")
        return self.region.bytes[DATA_AT + offset : DATA_AT + offset + length] if offset else None

    def append(self, name, data):
        if not data:
            return self.region.put(self.descriptor(name), int(data is not None), 0)
        offset = max(self.region.get(USED_AT)[0], 1)
        if offset + len(data) > CAPACITY:
            raise Refusal("the context does not fit")
        self.region.bytes[DATA_AT + offset : DATA_AT + offset + len(data)] = data
        self.region.put(USED_AT, offset + len(data))
        return self.region.put(self.descriptor(name), offset, len(data))

    def write(self, values):
        for name, value in values.items():
            if name == "response":
                self.region.bytes[RESPONSE_SET_AT] = value is not None
            if name in TEXTS:
                self.append(name, None if value is None else value.encode())
            else:
                self.append(name, go_json(value) if value else None)
        self.region.put(SEQ_AT, self.seq + 1)

    def write_out(self, context):
        """After whatever the last stage left. A failure leaves the cursor where it got to."""
        self.write({name: context.get(name) for name in FIELDS})

    def read(self):
        context = {name: (self.raw(name) or b"").decode(errors="replace") for name in TEXTS}
        if not self.region.bytes[RESPONSE_SET_AT]:
            context["response"] = None
        for name in FIELDS[len(TEXTS) :]:
            try:
                context[name] = strict_json(self.raw(name) or b"null")
                for item in (context[name] or []) if name in SHAPES else []:
                    if not all(isinstance(item.get(key), kind | None) for key, kind in SHAPES[name].items()):
                        raise ValueError(item)
            except (ValueError, AttributeError, TypeError) as error:
                raise Violation(f"badly typed {name}, so the stage's changes are lost: {error}") from None
        return context

    def compact(self):
        live = {name: self.raw(name) for name in FIELDS}
        self.region.put(USED_AT, 0)
        for name, data in live.items():
            self.append(name, data)


@dataclass(eq=False)
class Block:
    handle: int
    length: int
    owner: int
    at: int = 0


class Allocator:
    """First fit. Nothing is ever cleared, so a fresh block holds stale bytes."""

    def __init__(self, region, version, size):
        self.region, self.version, self.end = region, version, ARENA_AT + size
        self.terse = False
        self.header = 24 if version == 3 else 16
        self.first = ARENA_AT + 64 + (32 * HANDLES if version == 3 else 0)
        self.blocks, self.checks, self.mutex = {}, itertools.count(101), threading.RLock()
        region.put(ARENA_AT, 0x41524E41, version, size, self.first - ARENA_AT)
        if version == 3:
            region.put(ARENA_AT + 20, 64, HANDLES)
        region.bytes[self.first : self.end] = b"}" * (self.end - self.first)

    def allocate(self, length, owner):
        with self.mutex:
            block = Block(next(n for n in itertools.count() if n not in self.blocks), length, owner)
            self.settle(block, self.gap(length))
            self.blocks[block.handle] = block
            return block

    def gap(self, length):
        at = self.first + self.header
        for block in sorted(self.blocks.values(), key=lambda block: block.at):
            if at + length <= block.at - self.header:
                break
            at = (block.at + block.length + 7) // 8 * 8 + self.header
        if at + length > self.end:
            raise Refusal("the arena has no room")
        return at

    def settle(self, block, at, live=1):
        block.at, check = at, next(self.checks)
        self.region.put(at - self.header, self.header + block.length, live, block.owner, 0)
        if self.version == 3:
            self.region.put(at - 8, check, block.handle)
            self.region.put(
                ARENA_AT + 64 + 32 * block.handle, at, block.length, 1, check, 0, live, block.owner
            )

    def free(self, block):
        with self.mutex:
            self.settle(self.blocks.pop(block.handle), block.at, live=0)

    def move(self, block):
        """As v3 does when it finds no gap. Returns the address that the block left."""
        with self.mutex:
            old, new = block.at, self.gap(block.length)
            self.region.bytes.move(new, old, block.length)
            self.settle(block, new)
            return old

    def reference(self, block):
        if self.version == 3:
            fields = {"handle": block.handle, "inner_offset": 0, "length": block.length, "flags": 0}
        else:
            fields = {"Offset": block.at, "Length": block.length, "Generation": GENERATION, "Flags": 0}
        return {key: number for key, number in fields.items() if number or not self.terse}

    def resolve(self, reference):
        """The live block that a plugin's reference lies in, and the bytes."""
        fields = {key.lower(): value for key, value in reference.items()}
        with self.mutex:
            if self.version == 3:
                block = self.blocks.get(fields.get("handle", 0))
                start = block and block.at + fields.get("inner_offset", 0)
            elif fields.get("generation") != GENERATION:
                raise Violation(f"a reference of another generation: {reference}")
            else:
                start = fields.get("offset", 0)
                block = next((b for b in self.blocks.values() if b.at <= start < b.at + b.length), None)
            if block is None:
                raise Violation(f"a reference to no live block: {reference}")
            if not block.at <= start <= start + fields["length"] <= block.at + block.length:
                raise Violation(f"a reference beyond its block: {reference}")
            return block, self.region.bytes[start : start + fields["length"]]
