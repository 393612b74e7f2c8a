"""For each parser that we wrote: what must hold for any bytes, and valid inputs to start from."""

import asyncio
import json
import re
import ssl
import struct
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

from dshgate.gateway.egress import opening
from dshgate.gateway.errors import CallFailed
from dshgate.gateway.hosts.hologram.memory import Arena, BadMemory, Reference, read_superblock
from dshgate.gateway.hosts.hologram.segment import Field, Segment
from dshgate.gateway.runtime.channel import Breach, Frames
from dshgate.gateway.runtime.exchange import Exchange
from dshgate.gateway.runtime.results import read_result
from dshgate.gateway.runtime.session import Session
from dshgate.gateway.trust import audit_chain, manifest
from dshgate.gateway.trust.lock import Lock, Manifest, Pin, dump_lock, parse_lock
from dshgate.policy import cures, hosts, quantities
from dshgate.policy.parsing import PolicyError, parse_policy

TARGETS = {}


def target(*seeds):
    def register(check):
        TARGETS[check.__name__] = check, [seed.encode() if isinstance(seed, str) else seed for seed in seeds]
        return check

    return register


def messages(*pieces):
    frames, found = Frames(), []
    try:
        for piece in pieces:
            for message in frames.feed(piece):
                found.append(message)  # one by one, since a breach may follow
    except Breach:
        found.append("breach")
    return found


@target('{"id":1,"result":{"isError":false,"content":[]}}\n{"method":"inject","params":{"text":"é"}}\n')
def frames(data):
    """How the stream is cut into reads changes nothing."""
    cut = sum(data) % (len(data) + 1)
    assert messages(data) == messages(data[:cut], data[cut:])


async def one_call(data):
    async def approve(reason):
        assert isinstance(reason, str)
        return False

    def kill(*_):
        session.fail(CallFailed("ended"))

    session = Session("p", {"inject": lambda _: None}, kill, lambda text: text.replace("secret", "*"))
    closed = SimpleNamespace(is_closing=lambda: True, abort=lambda: None)
    session.channel.connection_made(closed)
    reply = session.request("call", {}, 60, "overdue", Exchange("tool", approve))
    session.channel.consume(data + b"\n")
    await asyncio.sleep(0)
    kill()
    with suppress(CallFailed):
        result = read_result("p", await reply, 1000)
        assert len(result.text.encode()) <= 1000 + len(result.content)
        assert all(
            block["type"] in ("text", "image") and "secret" not in block.get("data", "")
            for block in result.content
        )


@target(
    '{"id":1,"result":{"isError":false,"content":["secret",{"type":"text","text":"é"},{"a":[1e3]}]}}',
    '{"id":1,"result":{"isError":true,"content":{"type":"image","data":"AA==","mimeType":"image/png"}}}',
    '{"id":7,"method":"approval","params":{"request":1,"reason":"r"}}\n{"id":1,"error":{"message":"m"}}',
    '{"method":"inject","params":{"text":"t"}}',
)
def replies(data):
    """Whatever a sidecar sends, the call ends in a bounded result or in CallFailed."""
    asyncio.run(one_call(data))


SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"pattern": "^a+$"}}}
NAMED = {"name": "one", "description": "d"}


@target(
    json.dumps({"tools": [NAMED | {"parameters": SCHEMA}], "hooks": ["guard"], "prompt": True}),
    json.dumps({"skills": [NAMED | {"content": "c"}], "commands": [NAMED], "listeners": ["agent/status"]}),
    json.dumps({"rows": [{"id": "r", "name": "n", "config": {"a": [1.5]}}], "settings": {"s": {}}}),
    json.dumps({"needs": ["builtin:dsh-tool-web"], "notes": ["a note"]}),
)
def manifests(data):
    """Whatever is accepted as a reply to `load` can be written to a lock and read back."""
    for reply in messages(data + b"\n"):
        try:
            manifest.sift(reply)
        except ValueError:
            continue
        lock = Lock(plugins={"p": Pin.of(Manifest.model_validate(reply))})
        assert parse_lock(dump_lock(lock), Path("lock")) == lock


def region(version):
    """A superblock, a stage segment at 64, and an arena at 512 with one live block of 16 bytes at 640."""
    memory = bytearray(704)
    struct.pack_into("<I16xII8xII", memory, 0, 0x554D5352, 64, 448, 512, 192)
    struct.pack_into("<IIIIII", memory, 64, 0x48415348, 19, 192, 256, 16, 32)
    struct.pack_into("<II", memory, 96 + 8 * Field.TOOL_CALLS, 1, 9)
    memory[257:266] = b'[{"a":1}]'
    struct.pack_into("<II12xII", memory, 512, 0x41524E41, version, 32, 1)
    struct.pack_into("<II4xI4xI", memory, 544, 640, 16, 7, 1)
    struct.pack_into("<III", memory, 624, 16, 1, 7)
    return bytes(memory) + struct.pack("<HHH", 0 if version == 3 else 640, 2, 8)


@target(region(2), region(3))
def shared_memory(data):
    """Only BadMemory is raised, and a write stays inside its own part."""
    memory, reference = bytearray(data[:-6]), Reference(*struct.unpack("<HHH", data[-6:].ljust(6)))

    def confined(span, use):
        before = bytes(memory)
        with suppress(BadMemory):
            use()
        assert (memory[: span.start], memory[span.end :]) == (before[: span.start], before[span.end :])

    def use_segment():
        segment = Segment(memory, stage)
        segment.respond("no" * reference.length)
        segment.withdraw_response()
        assert not segment.responded
        segment.write(Field.LLM_TEXT, b"x" * reference.inner)
        assert segment.text(Field.LLM_TEXT) == "x" * reference.inner
        segment.objects(Field.TOOL_CALLS)

    def use_arena(version):
        arena = Arena(memory, blocks, version)
        assert len(arena.read(arena.parse(arena.spell(reference)))) == reference.length
        arena.write(reference, b"\xff" * reference.length)

    with suppress(BadMemory):
        stage, blocks = read_superblock(memory)
        confined(stage, use_segment)
        confined(blocks, lambda: use_arena(2))
        confined(blocks, lambda: use_arena(3))


def handshake(context, received=b"", **side):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    incoming.write(received)
    with suppress(ssl.SSLError):
        context.wrap_bio(incoming, outgoing, **side).do_handshake()
    return outgoing.read()


def in_two_records(hello):
    return b"".join(hello[:3] + len(part).to_bytes(2) + part for part in (hello[5:50], hello[50:]))


HELLO = handshake(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), server_hostname="api.example.com")
SERVER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)


@target(HELLO, in_two_records(HELLO), "GET / HTTP/1.1\r\nHost: a\r\n\r\n")
def client_hello(data):
    """Where OpenSSL as a server reads a name, we read the same one or refuse."""
    opening.protocol_of(data, 8443)
    try:
        ours = opening.server_name(data)
    except (opening.Incomplete, opening.Malformed):
        return
    theirs = []
    SERVER.sni_callback = lambda _, name, __: theirs.append(name)
    handshake(SERVER, data, server_side=True)
    assert set(theirs) <= {ours, None}


@target(
    "api.example.com", "*.example.com:8443", "127.0.0.1:4180", "[::ffff:10.0.0.1]:80", "public", "例え.jp."
)
def host_patterns(data):
    """A pattern has one spelling, and what a plugin dialled is never cured by a wider grant."""
    text = data.decode(errors="replace")
    for kind in (hosts.HostGrant, hosts.Endpoint):
        try:
            parsed = kind.parse(text)
        except ValueError:
            continue
        assert kind.parse(str(parsed)) == parsed and re.fullmatch(r"[]a-z0-9_.:*[-]+", str(parsed))
    for cure in cures.grant_keys("host", text).get("network", []):
        assert hosts.HostGrant.parse(cure).exact is not None


@target("512 MB", "1.5GiB", "1h 30min", "30", "30/min", "5 calls per 10s")
def quantities_typed(data):
    """Only ValueError is raised, and no value is zero or endless."""
    text = data.decode(errors="replace")
    for parse in (quantities.parse_size, quantities.parse_time, lambda t: quantities.parse_rate(t).seconds):
        with suppress(ValueError):
            assert 0 < parse(text) < 2**63


POLICY = """version: 1
plugins:
  a: &a
    source: ./a
    with: [builtin:b]
    config: {n: [1, 2.5, null]}
    rows: {r: {disabled: true}}
    tools: {"*": allow, t: {args: {x: {maxLength: 2}}, rate: 3/min, timeout: 5s}}
    files: {read: ~/docs, write: [./w]}
    home: {.gitconfig: ./g}
    network: [a.com]
    listen: 3080
    env: {A: 1}
    secrets: {S: {from_env: S, hosts: [a.com], header: X-Key}}
    hooks: {tools: [b*], may: deny}
    limits: {memory: 512MiB, idle: never, processes: 9}
  b: {<<: *a, prefix: b_}
egress: {proxy: "http://p:1", fake_ip: 198.18.0.0/15}
dynamic: {enabled: true}
"""


@target(POLICY, "version: 1\n")
def policies(data):
    """Any fault is a PolicyError, which has the line."""
    with suppress(PolicyError):
        policy = parse_policy(data, Path("/site/dshgate.yaml"), Path("/home/user"))
        for rules in policy.plugins.values():
            assert all(path.is_absolute() for path in (*rules.files.read, *rules.files.write))


@target(b'{"v":1,"seq":4,"time":"t","event":"rotation","policy":"/p","kept_from":4,"prev":"00"')
def audit_lines(data):
    """With a fitting hash or without, a line is refused or can be followed; any text can be recorded."""
    for line in (data, b'%b,"hash":"%b"}\n' % (data, sha256(data).hexdigest().encode())):
        chain = audit_chain.Chain()
        try:
            chain.extend(line)
        except ValueError:
            continue
        fields = {"time": "t", "event": "e", "policy": data.decode(errors="surrogateescape")}
        following, _ = audit_chain.seal(chain.head, audit_chain.encode_fields(fields))
        assert following[:-1].decode().isprintable()
        chain.extend(following)
