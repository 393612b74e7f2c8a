"""What a client's first bytes say: which protocol it speaks and, for TLS, which server it names.

Pure functions of hostile bytes. They raise nothing but `Incomplete` and `Malformed`.
"""

import re
from enum import Enum, auto

MAX_OPENING = 80 * 1024  # bytes: a ClientHello of 64 KiB in records, or a longer line than servers take
MAX_RECORDS = 128  # that a ClientHello may be cut into
ALERT, HANDSHAKE, CLIENT_HELLO, SERVER_NAME = 21, 22, 1, 0

_HELLO = re.compile(rb"\x16\x03[\x00-\x04]..\x01", re.DOTALL)
# As loose as the most forgiving server, since whatever is not taken for HTTP passes unread.
_WORD_AND_REST = re.compile(rb"\s*+[!-~]*+(?:[^\S\n]([^\n]*+))?(\n|\Z)")
_TARGET = re.compile(rb"\s*+(?:/|[a-z]++://)")  # HTTP/0.9 has no version, yet some servers read its Host


class Incomplete(Exception):
    """More bytes are needed."""


class Malformed(ValueError):
    """Servers might read this in more than one way, or not at all."""


class Protocol(Enum):
    TLS = auto()
    HTTP = auto()
    OTHER = auto()
    UNDECIDED = auto()


def protocol_of(data: bytes, port: int) -> Protocol:
    if data[:1] in (bytes([HANDSHAKE]), bytes([ALERT])):
        if len(data) == 1:
            return Protocol.UNDECIDED
        # Some servers skip an alert or ignore the version; on other ports those bytes may be a length.
        if data[1] == 3 or port == 443:
            return Protocol.TLS
    line = _WORD_AND_REST.match(data)
    if not line:
        return Protocol.OTHER
    rest = (line[1] or b"").lower()
    if b"http/" in rest or _TARGET.match(rest):
        return Protocol.HTTP
    if line[2]:
        return Protocol.OTHER
    if len(data) < MAX_OPENING:
        return Protocol.UNDECIDED
    padded = data[:1].isspace() or rest.isspace()  # servers skip any number of blank lines, or of spaces
    return Protocol.HTTP if padded else Protocol.OTHER


def starts_hello(data: bytes) -> bool:
    """Whether a protocol that began in the clear turns to TLS here."""
    return bool(_HELLO.match(data))


class _Fields:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def __bool__(self) -> bool:
        return self._at < len(self._data)

    def take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._data):
            raise Malformed("a field runs past its end")
        return self._data[self._at - size : self._at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def vector(self, size: int) -> bytes:
        return self.take(self.number(size))

    def last_vector(self, size: int) -> "_Fields":
        inner = self.vector(size)
        if self:
            raise Malformed("bytes follow the last field")
        return _Fields(inner)


def _first_handshake(data: bytes) -> bytes:
    """The ClientHello's body, however it is cut into records."""
    message, at = bytearray(), 0
    for _ in range(MAX_RECORDS):
        end = at + 5 + int.from_bytes(data[at + 3 : at + 5])
        if end > MAX_OPENING:
            raise Malformed(f"it is longer than {MAX_OPENING} bytes")
        if end > len(data):
            raise Incomplete
        message += data[at + 5 : end]
        if data[at] != HANDSHAKE or end == at + 5 or message[0] != CLIENT_HELLO:
            raise Malformed("it does not begin with a ClientHello")
        at, missing = end, 4 + int.from_bytes(message[1:4]) - len(message)
        if missing < 0:
            raise Malformed("another message shares the ClientHello's record")
        if not missing:
            return bytes(message[4:])
    raise Malformed(f"it is cut into more than {MAX_RECORDS} records")


def server_name(data: bytes) -> str | None:
    """The name in the ClientHello that `data` begins with, or None if it has none."""
    hello = _Fields(_first_handshake(data))
    hello.take(2 + 32)  # version, random
    for size in (1, 2, 1):  # session, ciphers, compression
        hello.vector(size)
    extensions, found = hello.last_vector(2) if hello else _Fields(b""), None
    while extensions:
        kind, body = extensions.number(2), extensions.vector(2)
        if kind == SERVER_NAME:
            names = _Fields(body).last_vector(2)
            name_type, name = names.number(1), names.vector(2)
            if found is not None or names or name_type != 0 or not name.isascii():
                raise Malformed("it does not name exactly one server")
            found = name.decode()
    return found
