"""The shared-memory parsers, against the test kernel's own writer and against damaged memory."""

import struct
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dshgate.gateway.hosts.hologram.memory import Arena, BadMemory, Reference, read_superblock
from dshgate.gateway.hosts.hologram.segment import Field, Segment, SegmentFull
from tests.hologram.kernel.region import ARENA_AT, CAPACITY, FIELDS, KERNEL, STAGE_AT, STAGE_SIZE, Region

ARENA_SIZE = 200_000
versions = st.sampled_from([2, 3])
words = st.sampled_from([0, 1, 2, 3, 19, 64, 224, CAPACITY, ARENA_AT, 2**31, 2**32 - 1]) | st.integers(
    0, 2**32 - 1
)


@given(versions, st.lists(st.binary(min_size=1, max_size=300), min_size=1, max_size=5), st.data())
def test_the_kernel_reads_what_was_written_where_the_reference_says(version, payloads, data):
    with closing(Region(version, ARENA_SIZE)) as region:
        arena = Arena(region.bytes, read_superblock(region.bytes)[1], version)
        written = []
        for payload in payloads:
            skip = data.draw(st.integers(0, 50))
            block = region.arena.allocate(skip + len(payload), KERNEL)
            part = arena.parse(region.arena.reference(block)).part(skip, len(payload))
            if version == 3 and data.draw(st.booleans()):
                region.arena.move(block)
            arena.write(part, payload)
            written.append((block, part, payload))
        for block, part, payload in written:
            assert region.arena.resolve(arena.spell(part)) == (block, payload)
            assert arena.read(part) == payload
            region.arena.free(block)
            with pytest.raises(BadMemory, match="released"):
                arena.read(part)


def test_a_block_that_moves_during_a_copy_is_copied_again():
    with closing(Region(3, ARENA_SIZE)) as region:
        block = region.arena.allocate(5, KERNEL)
        region.bytes[block.at : block.at + 5] = b"right"
        left = block.at

        class Racing(bytearray):
            def __getitem__(self, where):
                if block.at == left:
                    region.arena.move(block)
                    region.bytes[left : left + 5] = b"wrong"
                    self[:] = region.bytes
                return super().__getitem__(where)

        memory = Racing(region.bytes)
        assert Arena(memory, read_superblock(memory)[1], 3).read(Reference(0, 0, 5)) == b"right"


@given(
    st.lists(
        st.tuples(st.sampled_from([Field.RAW_MESSAGE, Field.LLM_TEXT, Field.PHASE]), st.integers(0, 200_000))
    )
)
def test_a_write_changes_one_field_or_nothing_however_full_the_segment(writes):
    with closing(Region(3, ARENA_SIZE)) as region:
        region.segment.write_out({"user_id": "u" * 1000, "bag": {"theirs": 1}, "response": ""})
        segment, expected = Segment(region.bytes, read_superblock(region.bytes)[0]), region.segment.read()
        for number, (field, size) in enumerate(writes):
            text = chr(97 + number % 26) * size
            others = sum(len(region.segment.raw(name) or b"") for name in FIELDS if name != FIELDS[field])
            try:
                segment.write(field, text.encode())
                expected[FIELDS[field]] = text
            except SegmentFull:
                assert 1 + others + size > CAPACITY
            assert region.segment.read() == expected


def test_a_full_segment_still_takes_a_denial():
    with closing(Region(3, ARENA_SIZE)) as region:
        region.segment.write_out({"raw_message": "x" * (CAPACITY - 1)})
        Segment(region.bytes, read_superblock(region.bytes)[0]).respond("denied")
        assert region.segment.read()["response"] is not None


HEADER_WORDS = [*range(0, 44, 4), *range(STAGE_AT, STAGE_AT + 220, 4), *range(ARENA_AT, ARENA_AT + 96, 4)]


@given(
    versions,
    st.dictionaries(st.sampled_from(HEADER_WORDS), words, max_size=4),
    st.tuples(words, words, words),
)
def test_damaged_memory_raises_bad_memory_and_is_never_resized(version, damage, numbers):
    with closing(Region(version, ARENA_SIZE)) as region:
        region.segment.write_out({"phase": "post_action", "tool_calls": [{"id": "a"}]})
        honest = region.arena.reference(region.arena.allocate(100, KERNEL))
        memory = bytearray(region.bytes)
    for at, word in damage.items():
        struct.pack_into("<I", memory, at, word)
    size = len(memory)
    with suppress(BadMemory):
        segment = Segment(memory, read_superblock(memory)[0])
        assert isinstance(segment.text(Field.PHASE), str)
        assert all(isinstance(item, dict) for item in segment.objects(Field.TOOL_CALLS))
        beyond = memory[STAGE_AT + STAGE_SIZE :]
        segment.respond("no" * 500)
        segment.withdraw_response()
        assert 24 in damage or memory[STAGE_AT + STAGE_SIZE :] == beyond
    for pick in (lambda arena: arena.parse(honest), lambda _: Reference(*numbers)):
        with suppress(BadMemory):
            arena = Arena(memory, read_superblock(memory)[1], version)
            reference = pick(arena)
            arena.write(reference, content := arena.read(reference))
            assert len(content) == reference.length
    assert len(memory) == size


@given(
    st.dictionaries(
        st.sampled_from(["handle", "Offset", "LENGTH", "x"]), st.none() | st.floats() | st.integers()
    )
)
def test_a_reference_is_unsigned_integers_or_refused(wire):
    with closing(Region(2, ARENA_SIZE)) as region, suppress(BadMemory):
        reference = Arena(region.bytes, read_superblock(region.bytes)[1], 2).parse(wire)
        assert all(type(number) is int and number >= 0 for number in reference)
