"""The pure parts: hosts, first bytes, DNS packets and scrubbing."""

import ssl
import subprocess
from contextlib import suppress
from ipaddress import ip_address
from itertools import pairwise

import dns.message
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dshgate.gateway.egress import layout, opening
from dshgate.gateway.egress.addresses import AddressBook
from dshgate.gateway.egress.filling import Scrubber
from dshgate.gateway.egress.names import answer
from dshgate.gateway.egress.opening import Incomplete, Malformed, Protocol, server_name
from dshgate.gateway.egress.proxy import Proxy
from dshgate.gateway.egress.secrets import Secret, Secrets
from dshgate.gateway.egress.websocket import FrameScrubber
from dshgate.gateway.errors import BadUsage
from dshgate.policy.hosts import Endpoint, HostGrant, is_public
from dshgate.sandbox_node.sidecar import NODE


@pytest.mark.parametrize(
    ("text", "spelling"),
    [
        ("API.Example.com.", "api.example.com"),
        ("*.example.com:8443", "*.example.com:8443"),
        ("例子.测试", "xn--fsqu00a.xn--0zwm56d"),
        ("[::ffff:10.0.0.1]:80", "10.0.0.1:80"),
        ("[2001:DB8:0::1]", "[2001:db8::1]"),
        ("public:22", "public:22"),
    ],
)
def test_a_grant_has_one_spelling(text, spelling):
    assert str(HostGrant.parse(text)) == spelling


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "*",
            "a*.test",
            "*.*.test",
            "a..test",
            "a.test..",
            "a\0.test",
            "a b.test",
            "me@a.test",
            "a\n.test",
        ),
        *("127.1:80", "0x7f000001:80", "2130706433:80", "010.0.0.1", "0.0.0.0:80", "*.10.0.0.1", "224.0.0.1"),
        *("[fe80::1%eth0]:80", "::1", "[a.test]", "https://a.test", "10.0.0.0/8", "a" * 64 + ".test"),
        *(
            "a.test:0",
            "a.test:65536",
            "a.test:",
            "a.test:+80",
            "a.test:８０",
            "localhost",
            "[::1]",
            "127.0.0.2",
        ),
        *("localhost:9876", "[::ffff:127.0.0.1]:9876", "public:9876", "*.test:9876", "*.localhost:80"),
    ],
)
def test_what_is_not_plainly_one_host_is_refused(text):
    with pytest.raises(ValueError, match=r"\w+ \w+"):
        HostGrant.parse(text)


@given(st.text("aX1.:*[]-_%f。ß public", max_size=14), st.sampled_from([HostGrant, Endpoint]))
def test_what_parses_round_trips(text, kind):
    try:
        parsed = kind.parse(text)
    except ValueError:
        return
    assert kind.parse(str(parsed)) == parsed


def test_addresses_are_classified_by_where_they_lead():
    near = "0.0.0.0 10.0.0.1 100.64.0.1 127.9.9.9 169.254.7.7 172.16.0.1 192.0.0.100"
    near += " 192.88.99.1 198.18.0.1 224.0.0.1 240.0.0.1 3fff::1"
    near += " :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1:: fc00::1 fe80::1 fec0::1 ff0e::1"
    assert [text for text in near.split() if is_public(ip_address(text))] == []
    assert all(is_public(ip_address(text)) for text in ("44.0.0.1", "2600::1", "64:ff9b::2c00:1"))


def test_no_two_names_share_an_address():
    names = [f"host-{number}.test" for number in range(5000)]
    book = AddressBook([HostGrant.parse(name) for name in names[:2500]])
    assert [book.host_at(book.address_of(name)) for name in names] == names
    assert len({book.address_of(name) for name in names}) == len(names)


def test_many_hosts_share_listeners_and_too_many_ports_are_refused():
    hosts = [HostGrant.parse(f"host-{number}.test") for number in range(500)]
    assert layout.listeners(hosts, [], AddressBook(hosts)) == [("0.0.0.0", 80), ("0.0.0.0", 443)]
    ports = [HostGrant.parse(f"a.test:{port}") for port in range(1, 300)]
    with pytest.raises(BadUsage, match="more than 200 ports"):
        layout.listeners(ports, [], AddressBook(ports))
    with pytest.raises(BadUsage, match="both network and listen"):
        layout.listeners(hosts, [Endpoint.parse("443")], AddressBook(hosts))


@pytest.mark.parametrize("url", ["ftp://me:hunter2@proxy.test", "http://me:hunter2@proxy.test:x", "http://"])
def test_a_bad_proxy_is_refused_without_its_password(url):
    with pytest.raises(BadUsage, match=r"egress\.proxy") as refused:
        Proxy.chosen(url)
    assert "hunter2" not in str(refused.value)


def real_hello(name):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(incoming, outgoing, False, name).do_handshake()
    return outgoing.read()


def vector(size, data):
    return len(data).to_bytes(size) + data


def records(*pieces):
    return b"".join(b"\x16\x03\x01" + vector(2, piece) for piece in pieces)


def hello_naming(*lists):
    entries = (b"".join(b"\0" + vector(2, name) for name in names) for names in lists)
    extensions = b"".join(b"\0\0" + vector(2, vector(2, entry)) for entry in entries)
    return b"\x01" + vector(3, bytes(34) + b"\0\0\x02\x13\x01\x01\0" + vector(2, extensions))


def cut(data, places):
    bounds = sorted({0, len(data), *(place % (len(data) + 1) for place in places)})
    return [data[start:end] for start, end in pairwise(bounds)]


HELLO = real_hello("api.test")
PLACES = st.lists(st.integers(0, 5000), max_size=12)


@given(PLACES, st.integers(0, 5000))
def test_a_hello_is_read_however_it_is_cut(places, end):
    data = records(*cut(HELLO[5:], places))
    assert server_name(data) == "api.test"
    with pytest.raises(Incomplete):
        server_name(data[: end % len(data)])


def test_a_hello_names_one_server_or_none():
    assert server_name(records(hello_naming([b"a.test"]))) == "a.test"
    assert server_name(records(hello_naming())) is None
    for data in (
        records(hello_naming([b"a.test"], [b"b.test"])),
        records(hello_naming([b"a.test", b"b.test"])),
        records(hello_naming([b"a.test"]) + hello_naming([b"b.test"])),
        records(b"", HELLO[5:]),
        b"\x15\x03\x01\0\x02\x01\0" + HELLO,
    ):
        with pytest.raises(Malformed):
            server_name(data)


@given(st.integers(0, 400), st.binary(min_size=1, max_size=4))
def test_a_damaged_hello_raises_nothing_else(at, damage):
    with suppress(Incomplete, Malformed):
        assert isinstance(server_name(HELLO[:at] + damage + HELLO[at + len(damage) :]), str | None)


@pytest.mark.parametrize(
    ("protocol", "openings"),
    [
        (
            Protocol.HTTP,
            [b"GET / HTTP/1.1\r\n", b"\r\nget\t/\thttp/1.0\n", b"GET http://a.test/\r\n", b"GET /long"],
        ),
        (Protocol.HTTP, [b"\n" * 90000, b"GET" + b" " * 90000]),
        (Protocol.TLS, [HELLO, b"\x15\x03\x01"]),
        (Protocol.OTHER, [b"EHLO me\r\n", b"SSH-2.0-x\r\n", b"*1\r\n", b"\0\0\0\x08", b"\x16\x01\0\0"]),
        (Protocol.UNDECIDED, [b"\x16", b"GE", b"GET ", b"\r\n"]),
    ],
    ids=["http", "padded", "tls", "other", "undecided"],
)
def test_first_bytes(protocol, openings):
    assert {opening.protocol_of(data, 8080) for data in openings} == {protocol}


@given(st.integers(0, 30), st.binary(max_size=4))
def test_a_damaged_query_is_answered_or_dropped(at, damage):
    packet = dns.message.make_query("api.test", "A", id=7).to_wire()
    reply = answer(packet[:at] + damage + packet[at + len(damage) :], lambda _: "215.64.0.1")
    assert reply is None or dns.message.from_wire(reply).question


def test_a_query_costs_one_name_whatever_it_holds(monkeypatch):
    """Each further question may point back at the first, so a short packet could hold hundreds."""
    read, real = [], dns.message.from_wire
    monkeypatch.setattr(
        dns.message, "from_wire", lambda data, **how: read.append(len(data)) or real(data, **how)
    )
    packet = dns.message.make_query("api.test", "A").to_wire()
    crowded = packet[:4] + (601).to_bytes(2) + packet[6:] + b"\xc0\x0c\0\1\0\1" * 600
    assert (answer(crowded, lambda _: "215.64.0.1"), read) == (None, [])
    longest = dns.message.make_query(".".join(["a" * 63] * 3 + ["a" * 61]), "A").to_wire()
    assert answer(longest + bytes(3000), lambda _: "215.64.0.1").endswith(ip_address("215.64.0.1").packed)
    assert read == [len(longest)]


TEXT = st.text("abc", max_size=60).map(str.encode)


@given(TEXT, PLACES)
def test_scrubbing_does_not_depend_on_where_a_stream_is_cut(data, places):
    scrubber = Scrubber([b"abab", b"bcb"])
    out = b"".join(map(scrubber.feed, cut(data, places))) + scrubber.feed(b"", last=True)
    assert out == scrubber.whole(data)
    assert (len(out), b"abab" in out, b"bcb" in out) == (len(data), False, False)


@given(st.text("0123456789abcdef", max_size=15))
def test_what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one(guess):
    for secret in (f"key{guess:0<16}", "key" + "z" * 16):
        scrubber = Scrubber([secret.encode()])
        assert scrubber.feed(f"data: key{guess}".encode()) == b"data: "
        assert scrubber.feed(b"\n") == f"key{guess}\n".encode()


@pytest.mark.parametrize(
    "echo", ["a/b c+???>>>", r"a\/b c+???>>>", "a/b%20c%2B%3F%3F%3F%3E%3E%3E", "YS9iIGMrPz8_Pj4-"]
)
def test_common_spellings_are_scrubbed(echo):
    secrets = Secrets({}, (Secret("KEY", "a/b c+???>>>"),))
    assert secrets.scrub(f"<{echo}> <{echo[1:]}>") == f"<[secret KEY]> <{echo[1:]}>"


@pytest.mark.parametrize(
    "spelling",
    [
        "encodeURIComponent(value)",
        "encodeURI(value)",
        "new URLSearchParams({ value }).toString().slice(6)",
        "Object.assign(new URL('imap://me@mail.test'), { password: value }).password",
        "encodeURIComponent(value).replace(/%../g, escape => escape.toLowerCase())",
        "JSON.stringify(value).slice(1, -1).replace('&', '\\\\u0026')",
    ],
)
def test_a_password_is_scrubbed_as_node_and_servers_spell_it(spelling):
    value = "P@ss/w0rd! (é*~'&$)"
    script = f"const value = process.argv[1]; console.log({spelling})"
    echo = subprocess.run([NODE, "-e", script, value], capture_output=True, check=True).stdout.decode()
    assert Secrets({}, (Secret("KEY", value),)).scrub(echo + echo[1:]) == "[secret KEY]\n" + echo[1:]


@given(TEXT, PLACES, PLACES)
def test_websocket_messages_survive_scrubbing_however_they_are_cut(text, frames, reads):
    parts = [b"", *cut(text, frames), b""]
    flags = [0x01, *[0] * (len(parts) - 2), 0x80]
    sent = b"".join(
        bytes([flag]) + vector(1, part) + b"\x89\0" for flag, part in zip(flags, parts, strict=True)
    )
    out, got = b"".join(map(FrameScrubber(Scrubber([b"abab"])).feed, cut(sent, reads))), []
    while out:
        got.append((out[0], out[2 : 2 + out[1]]))
        out = out[2 + out[1] :]
    data = [frame for frame in got if frame[0] != 0x89]
    assert [flag for flag, _ in data] == [0x01, *[0] * (len(data) - 2), 0x80]
    assert b"".join(part for _, part in data) == Scrubber([b"abab"]).whole(text)
